//! Normalisations.

use itertools::Itertools;
use opweld_ir::Binary::{Add, Div, Eq, Mul, Sub};
use opweld_ir::Reduction::Mean;
use opweld_ir::Unary::Sqrt;
use opweld_ir::{DType, Op, Size, Value};

use super::Table;
use super::Translation::{Many, One};
use super::reduction::{Formula, Over, l1, l2};
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};

pub(super) const OPS: Table = &[
    ("BatchNormalization", One(batch_norm)),
    ("GroupNormalization", One(group_norm)),
    ("InstanceNormalization", One(instance_norm)),
    ("LayerNormalization", Many(layer_norm)),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", One(rms_norm)),
];

fn epsilon(n: &Node) -> Result<f64> {
    n.float_or("epsilon", 1e-5)
}

fn stash_type(n: &Node) -> Result<DType> {
    match n.dtype("stash_type")?.unwrap_or(DType::F32) {
        stash @ (DType::F32 | DType::F64) => Ok(stash),
        other => refuse!("expected a `stash_type` of f32 or f64, but found {other}"),
    }
}

/// Applies the named `norm`, then a scale and a bias if `affine` has them. ONNX casts back from
/// the stash type before it scales, whereas a named op given a scale rounds only at its end.
fn normalise(g: &mut Builder, n: &Node, norm: Op, x: Value, affine: &[Value]) -> Result<Value> {
    let (dtype, shape) = (g.dtype(x), g.shape(x));
    let affine: Vec<_> = affine.iter().map(|&operand| g.fit(operand, &shape)).try_collect()?;
    let stashed = if stash_type(n)? == DType::F64 { g.cast(x, DType::F64)? } else { x };
    let uniform = affine.iter().chain([&stashed]).all(|&operand| g.dtype(operand) == dtype);
    if uniform && dtype == dtype.widened() {
        return g.add(norm, &[&[x], &affine[..]].concat());
    }
    let unit = g.add(norm, &[stashed])?;
    let unit = g.cast(unit, dtype)?;
    scale_and_shift(g, unit, &affine)
}

fn scale_and_shift(g: &mut Builder, x: Value, affine: &[Value]) -> Result<Value> {
    affine.iter().zip([Mul, Add]).try_fold(x, |y, (&operand, op)| {
        let y = g.cast(y, g.dtype(operand))?;
        g.binary(op, y, operand)
    })
}

/// Shapes a vector with an entry for each channel so that it broadcasts along axis 1 of `x`.
fn per_channel(g: &mut Builder, vector: Value, x: Value) -> Result<Value> {
    let shape = g.shape_of_rank(x, 2)?;
    g.dims::<1>(vector)?;
    let vector = g.resize(vector, 0, &shape[1])?;
    g.append_axes(vector, shape.len() - 2)
}

/// The mean, the deviations from it, and the biased variance.
fn moments(g: &mut Builder, x: Value, axes: &[usize]) -> Result<[Value; 3]> {
    let mean = g.reduce(Mean, x, axes, true)?;
    let centred = g.binary(Sub, x, mean)?;
    let squares = g.binary(Mul, centred, centred)?;
    Ok([mean, centred, g.reduce(Mean, squares, axes, true)?])
}

fn deviation(g: &mut Builder, n: &Node, variance: Value) -> Result<Value> {
    let guarded = g.binary(Add, variance, epsilon(n)?)?;
    g.add(Sqrt, &[guarded])
}

fn layer_norm(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, scale] = n.inputs()?;
    let affine = [scale].into_iter().chain(n.optional(2)).collect_vec();
    let axis = n.axis(-1, g.rank(x))?;
    let y = normalise(g, n, Op::LayerNorm { axis, eps: epsilon(n)?.into() }, x, &affine)?;

    let stashed = g.cast(x, stash_type(n)?)?;
    let [mean, _, variance] = moments(g, stashed, &(axis..g.rank(x)).collect_vec())?;
    let deviation = deviation(g, n, variance)?;
    Ok(vec![y, mean, g.binary(Div, 1.0, deviation)?])
}

fn rms_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, scale] = n.inputs()?;
    let norm = Op::RmsNorm { axis: n.axis(-1, g.rank(x))?, eps: epsilon(n)?.into() };
    normalise(g, n, norm, x, &[scale])
}

fn instance_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, scale, bias] = n.inputs()?;
    let args = [x, per_channel(g, scale, x)?, per_channel(g, bias, x)?];
    g.add(Op::LayerNorm { axis: 2, eps: epsilon(n)?.into() }, &args)
}

fn group_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let ([x, scale, bias], groups) = (n.inputs()?, n.positive("num_groups")?);
    let shape = g.shape_of_rank(x, 2)?;
    let width = shape[1].floor_div(groups);
    let whole_groups = g.resize(x, 1, &(&width * groups))?;
    let rows = [shape[0].clone(), groups.into(), width * Size::product(&shape[2..])];
    let grouped = g.reshape(whole_groups, rows)?;
    let norm = Op::LayerNorm { axis: 2, eps: epsilon(n)?.into() };
    // Before opset 21, the scale and the bias have an entry for each group.
    if n.opset < 21 {
        let affine = [per_channel(g, scale, grouped)?, per_channel(g, bias, grouped)?];
        let y = normalise(g, n, norm, grouped, &affine)?;
        return g.reshape(y, shape);
    }
    let affine = [per_channel(g, scale, x)?, per_channel(g, bias, x)?];
    let unit = normalise(g, n, norm, grouped, &[])?;
    let unit = g.reshape(unit, shape)?;
    scale_and_shift(g, unit, &affine)
}

fn batch_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    n.ignore(&["momentum"]);
    let training = match n.opset {
        ..7 => !n.flag("is_test", false)?,
        7..14 => (1..n.output_count()).any(|position| n.has_output(position)),
        _ => n.flag("training_mode", false)?,
    };
    if training {
        refuse!("training mode is not supported; export the model for inference");
    }
    if !n.flag("spatial", true)? {
        refuse!("expected statistics for each channel, but found `spatial` = 0");
    }
    g.widened(n.input(0)?, |g, x| {
        let mut operand = |position| {
            let vector = g.cast(n.input(position)?, g.dtype(x))?;
            per_channel(g, vector, x)
        };
        let [scale, bias, mean, variance] = [operand(1)?, operand(2)?, operand(3)?, operand(4)?];
        let (centred, deviation) = (g.binary(Sub, x, mean)?, deviation(g, n, variance)?);
        let unit = g.binary(Div, centred, deviation)?;
        scale_and_shift(g, unit, &[scale, bias])
    })
}

fn lp_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let length: Formula = match n.int("p")?.unwrap_or(2) {
        1 => l1,
        2 => l2,
        other => refuse!("expected a `p` of 1 or 2, but found {other}"),
    };
    g.widened(n.input(0)?, |g, x| {
        let length = length(g, x, &Over { axes: vec![n.axis(-1, g.rank(x))?], keep: true })?;
        let (vanishes, unit) = (g.binary(Eq, length, 0.0)?, g.binary(Div, x, length)?);
        g.select(vanishes, 0.0, unit)
    })
}

fn mean_variance_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    g.widened(n.input(0)?, |g, x| {
        let axes = match n.ints("axes")?.unwrap_or(&[0, 2, 3]) {
            [] => (0..g.rank(x)).collect(),
            listed => node::axes(listed, g.rank(x))?,
        };
        let [_, centred, variance] = moments(g, x, &axes)?;
        let deviation = g.add(Sqrt, &[variance])?;
        let guarded = g.binary(Add, deviation, n.float_or("epsilon", 1e-9)?)?;
        g.binary(Div, centred, guarded)
    })
}
