//! Linear quantisation to and from integers and small floats.

use opweld_ir::Binary::{Add, Div, Max, Min, Mul, Sub};
use opweld_ir::Unary::Round;
use opweld_ir::{DType, Op, Reduction, Value};

use super::Table;
use super::Translation::{Many, One};
use super::elementwise::cast_float8;
use crate::builder::Builder;
use crate::error::Result;
use crate::narrow::Narrow;
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("DequantizeLinear", One(dequantize)),
    ("DynamicQuantizeLinear", Many(|g, n| Ok(by_own_range(g, n.input(0)?)?.to_vec()))),
    ("QuantizeLinear", One(quantize)),
];

/// Makes a scale or a zero point broadcast against `x`, whether it has an entry for the whole
/// tensor, for each position along an axis, or for each block.
fn spread(g: &mut Builder, n: &Node, parameter: Value, x: Value, dtype: DType) -> Result<Value> {
    n.ignore(&["axis"]);
    let parameter = g.cast(parameter, dtype)?;
    let shape = g.shape(x);
    let block = n.int("block_size")?.unwrap_or(0);
    if g.ty(parameter).count() == 1 {
        return g.reshape(parameter, []);
    }
    let axis = n.axis(1, shape.len())?;
    let entries = if block > 0 {
        let mut blocks = shape.clone();
        blocks[axis] = shape[axis].ceil_div(block);
        let parameter = g.fit(parameter, &blocks)?;
        let parameter = g.broadcast(parameter, blocks)?;
        let positions = g.iota(&shape[axis])?;
        let block_of = g.binary(Div, positions, block as f64)?;
        g.add(Op::Gather { axis }, &[parameter, block_of])?
    } else {
        g.dims::<1>(parameter)?;
        g.append_axes(parameter, shape.len() - axis - 1)?
    };
    g.fit(entries, &shape)
}

pub(super) fn quantize(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, scale] = n.inputs()?;
    let zero = n.optional(2);
    let narrow = n.narrow("output_dtype").or(zero.and_then(|zero| g.narrow(zero)));
    let target = match narrow {
        Some(narrow) => narrow.held_as(),
        None => n.dtype("output_dtype")?.or(zero.map(|zero| g.dtype(zero))).unwrap_or(DType::U8),
    };
    let saturates = n.flag("saturate", true)?;
    let precision = n.dtype("precision")?.unwrap_or(g.dtype(scale));
    let x = g.cast(x, precision)?;
    let scale = spread(g, n, scale, x, precision)?;
    let steps = g.binary(Div, x, scale)?;
    let steps = g.cast(steps, precision.widened())?;
    let mut level = if target.is_float() { steps } else { g.add(Round, &[steps])? };
    if let Some(zero) = zero {
        let zero = spread(g, n, zero, x, precision.widened())?;
        level = g.binary(Add, level, zero)?;
    }
    match narrow {
        Some(narrow @ Narrow::Integer { .. }) => {
            let (least, most) = narrow.range();
            let codes = g.formula([level], |[level]| {
                level.binary(Max, least).binary(Min, most).cast(target)
            })?;
            g.mark_narrow(codes, narrow)
        }
        Some(narrow) => narrow.cast(g, level, saturates),
        // A cast to an integer saturates.
        None => cast_float8(g, level, target, saturates),
    }
}

/// The u8 codes of `x`, and the scale and zero point that spread its own range over them.
pub(super) fn by_own_range(g: &mut Builder, x: Value) -> Result<[Value; 3]> {
    // Rows come first, so that threads share them, and the kernel of a norm can take them in.
    let last = g.rank(x).saturating_sub(1);
    let axes = [Vec::from_iter(last..g.rank(x)), Vec::from_iter(0..last)];
    let mut extreme = |kind| axes.iter().try_fold(x, |x, axes| g.reduce(kind, x, axes, false));
    let least = extreme(Reduction::Min)?;
    let most = extreme(Reduction::Max)?;
    let least = g.binary(Min, least, 0.0)?;
    let scale = g.formula([least, most], |[least, most]| {
        let span = most.binary(Max, 0.0) - least;
        span.equals(0.0).select(1.0, span / 255.0)
    })?;
    let zero =
        g.formula([least, scale], |[least, scale]| (-least / scale).map(Round).cast(DType::U8))?;
    Ok([quantized(g, x, scale, Some(zero), DType::U8)?, scale, zero])
}

/// With parameters that broadcast.
pub(super) fn quantized(
    g: &mut Builder,
    x: Value,
    scale: Value,
    zero: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    let steps = g.formula([x, scale], |[x, scale]| x.wide() / scale.wide())?;
    codes(g, steps, zero, dtype)
}

/// The codes of so many steps from the zero point.
pub(super) fn codes(
    g: &mut Builder,
    steps: Value,
    zero: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    let mut level = g.add(Round, &[steps])?;
    if let Some(zero) = zero {
        level = g.formula([level, zero], |[level, zero]| level + zero.cast(level.dtype()))?;
    }
    g.cast(level, dtype)
}

pub(super) fn dequantized(
    g: &mut Builder,
    x: Value,
    scale: Value,
    zero: Option<Value>,
) -> Result<Value> {
    let level = centred(g, x, zero, g.dtype(scale).widened())?;
    g.formula([level, scale], |[level, scale]| level * scale.wide())
}

/// How far each code is from the zero point, in `dtype`.
pub(super) fn centred(
    g: &mut Builder,
    x: Value,
    zero: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    let level = g.cast(x, dtype)?;
    zero.map_or(Ok(level), |zero| {
        g.formula([level, zero], |[level, zero]| level - zero.cast(dtype))
    })
}

pub(super) fn dequantize(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, scale] = n.inputs()?;
    let dtype = n.dtype("output_dtype")?.unwrap_or(g.dtype(scale));
    let mut level = g.cast(x, dtype.widened())?;
    if let Some(zero) = n.optional(2) {
        let zero = spread(g, n, zero, x, dtype.widened())?;
        level = g.binary(Sub, level, zero)?;
    }
    let scale = spread(g, n, scale, x, dtype.widened())?;
    let value = g.binary(Mul, level, scale)?;
    g.cast(value, dtype)
}
