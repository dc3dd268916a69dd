//! Linear quantisation to and from integers.

use opweld_ir::Binary::{Add, Div, Mul, Sub};
use opweld_ir::{DType, Op, Unary, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table =
    &[("DequantizeLinear", One(dequantize)), ("QuantizeLinear", One(quantize))];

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

fn quantize(g: &mut Builder, n: &Node) -> Result<Value> {
    // It concerns only 8-bit floats.
    n.ignore(&["saturate"]);
    let [x, scale] = n.inputs()?;
    let zero = n.optional(2);
    let target = n.dtype("output_dtype")?.or(zero.map(|zero| g.dtype(zero)));
    let precision = n.dtype("precision")?.unwrap_or(g.dtype(scale));
    if target.is_some_and(|target| !target.is_integer()) {
        refuse!("expected to quantise to an integer type");
    }
    let x = g.cast(x, precision)?;
    let scale = spread(g, n, scale, x, precision)?;
    let steps = g.binary(Div, x, scale)?;
    let steps = g.cast(steps, precision.widened())?;
    let mut level = g.add(Unary::Round, &[steps])?;
    if let Some(zero) = zero {
        let zero = spread(g, n, zero, x, precision.widened())?;
        level = g.binary(Add, level, zero)?;
    }
    // The cast saturates.
    g.cast(level, target.unwrap_or(DType::U8))
}

fn dequantize(g: &mut Builder, n: &Node) -> Result<Value> {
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
