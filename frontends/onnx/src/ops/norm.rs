//! Normalisations.

use itertools::Itertools;
use opweld_ir::Binary::{Add, Div, Eq, Mul, Pow, Sub};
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
    ("BatchNormalization", Many(batch_norm)),
    ("GroupNormalization", One(group_norm)),
    ("InstanceNormalization", One(instance_norm)),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(layer_norm)),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", One(rms_norm)),
];

/// LRN has an op for each channel that it looks at, on either side.
const MOST_NEIGHBOURS: i64 = 1024;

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
    let dtype = g.dtype(x);
    let stashed = if stash_type(n)? == DType::F64 { g.cast(x, DType::F64)? } else { x };
    let uniform = affine.iter().chain([&stashed]).all(|&operand| g.dtype(operand) == dtype);
    if uniform && dtype == dtype.widened() {
        return g.add(norm, &[&[x], affine].concat());
    }
    let after_channels = if matches!(norm, Op::GroupNorm { .. }) { g.rank(x) - 2 } else { 0 };
    let affine: Vec<_> =
        affine.iter().map(|&operand| g.append_axes(operand, after_channels)).try_collect()?;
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

/// An operand that must be a vector of `len` entries.
fn vector(g: &mut Builder, operand: Value, len: &Size) -> Result<Value> {
    g.dims::<1>(operand)?;
    g.resize(operand, 0, len)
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
    let affine = [scale].into_iter().chain(n.optional(2));
    let affine: Vec<_> = affine.map(|operand| g.fit(operand, &g.shape(x))).try_collect()?;
    let axis = n.axis(-1, g.rank(x))?;
    let y = normalise(g, n, Op::LayerNorm { axis, eps: epsilon(n)?.into() }, x, &affine)?;

    let stashed = g.cast(x, stash_type(n)?)?;
    let [mean, _, variance] = moments(g, stashed, &(axis..g.rank(x)).collect_vec())?;
    let deviation = deviation(g, n, variance)?;
    Ok(vec![y, mean, g.binary(Div, 1.0, deviation)?])
}

pub(super) fn rms_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, scale] = n.inputs()?;
    let norm = Op::RmsNorm { axis: n.axis(-1, g.rank(x))?, eps: epsilon(n)?.into() };
    let scale = g.fit(scale, &g.shape(x))?;
    normalise(g, n, norm, x, &[scale])
}

fn instance_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, scale, bias] = n.inputs()?;
    let channels = &g.shape_of_rank(x, 3)?[1];
    let args = [x, vector(g, scale, channels)?, vector(g, bias, channels)?];
    g.add(Op::InstanceNorm { axis: 1, eps: epsilon(n)?.into() }, &args)
}

fn group_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let groups = n.positive("num_groups")?;
    let channels = &g.shape_of_rank(x, 2)?[1];
    let mut parameter = |position| {
        if n.opset >= 21 {
            return vector(g, n.input(position)?, channels);
        }
        // Before that, it has an entry for each group.
        let per_group = vector(g, n.input(position)?, &groups.into())?;
        let column = g.append_axes(per_group, 1)?;
        let repeated = g.broadcast(column, [groups.into(), channels.floor_div(groups)])?;
        g.reshape(repeated, [channels.clone()])
    };
    let affine = [parameter(1)?, parameter(2)?];
    normalise(g, n, Op::GroupNorm { groups, axis: 1, eps: epsilon(n)?.into() }, x, &affine)
}

fn batch_norm(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let training = match n.opset {
        ..7 => !n.flag("is_test", false)?,
        7..14 => (1..n.output_count()).any(|position| n.has_output(position)),
        _ => n.flag("training_mode", false)?,
    };
    // ONNX's momentum is the weight of the old statistic, and the IR's that of the new.
    let momentum = (1.0 - n.float_or("momentum", 0.9)?).into();
    let axis = 1;
    let eps = epsilon(n)?.into();
    let x = n.input(0)?;
    let shape = g.shape_of_rank(x, 1)?;
    // Without `spatial`, each element of a sample is a channel of its own. Before opset 7 that
    // concerned only the statistics of training, and the operands still had an entry per channel.
    let has_vectors = n.opset < 7 && !training && g.rank(n.input(1)?) == 1;
    let is_spatial = (n.flag("spatial", true)? || has_vectors) && shape.len() > 1;
    let channels = if is_spatial { shape[1].clone() } else { Size::product(&shape[1..]) };
    let x = if is_spatial { x } else { g.reshape(x, [shape[0].clone(), channels.clone()])? };
    let mut operand = |position| match n.input(position)? {
        operand if is_spatial => vector(g, operand, &channels),
        operand => g.reshape(operand, [channels.clone()]),
    };
    let [scale, bias, mean, variance] = [operand(1)?, operand(2)?, operand(3)?, operand(4)?];
    if !training {
        let y = g.add(Op::FrozenBatchNorm { axis, eps }, &[x, mean, variance, scale, bias])?;
        return Ok(vec![g.reshape(y, shape)?]);
    }
    let y = g.add(Op::BatchNorm { axis, eps }, &[x, scale, bias])?;
    let mean = g.add(Op::RunningMean { axis, momentum }, &[x, mean])?;
    let variance = g.add(Op::RunningVariance { axis, momentum, biased: true }, &[x, variance])?;
    let statistics = g.shape(n.input(3)?);
    Ok(vec![g.reshape(y, shape)?, g.reshape(mean, &*statistics)?, g.reshape(variance, statistics)?])
}

fn lp_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let length: Formula = match n.int("p")?.unwrap_or(2) {
        1 => l1,
        2 => l2,
        other => refuse!("expected a `p` of 1 or 2, but found {other}"),
    };
    g.widened(n.input(0)?, |g, x| {
        let length = length(g, x, &Over { axes: vec![n.axis(-1, g.rank(x))?], keep: true })?;
        let vanishes = g.binary(Eq, length, 0.0)?;
        let unit = g.binary(Div, x, length)?;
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

fn local_response_norm(g: &mut Builder, n: &Node) -> Result<Value> {
    let size = n.positive("size")?;
    let gain = n.float_or("alpha", 1e-4)? / size as f64;
    let beta = n.float_or("beta", 0.75)?;
    let bias = n.float_or("bias", 1.0)?;
    g.widened(n.input(0)?, |g, x| {
        let channels = g.shape_of_rank(x, 2)?.remove(1);
        let squares = g.binary(Mul, x, x)?;
        // Nothing lies further from a channel than there are channels.
        let most = channels.as_constant().unwrap_or(MOST_NEIGHBOURS).min(MOST_NEIGHBOURS);
        if size / 2 > most && channels != most {
            refuse!("expected a `size` of at most {}, but found {size}", 2 * MOST_NEIGHBOURS);
        }
        let mut sums = squares;
        for shift in
            (-((size - 1) / 2).min(most)..=(size / 2).min(most)).filter(|&shift| shift != 0)
        {
            let neighbours = g.pad(squares, 1, (-shift).into(), shift.into())?;
            sums = g.binary(Add, sums, neighbours)?;
        }
        g.formula([x, sums], |[x, sum]| {
            let base = sum * gain + bias;
            // Roots take a fraction of the time that a general power does.
            match beta {
                0.5 => x / base.map(Sqrt),
                0.75 => x / (base * base.map(Sqrt)).map(Sqrt),
                _ => x * base.binary(Pow, -beta),
            }
        })
    })
}
