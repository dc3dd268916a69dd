//! Activation functions.

use opweld_ir::Binary::{Add, Div, Eq, Gt, Le, Lt, Max, Min, Mul, Sub};
use opweld_ir::Unary::{Abs, Exp, Log, Log1p, Tanh};
use opweld_ir::{DType, Op, Reduction, Size, Value};

use super::Table;
use super::Translation::One;
use super::elementwise::unary;
use crate::builder::{Builder, Operand};
use crate::error::Result;
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("Celu", One(|g, n| formula(g, n, celu))),
    ("Elu", One(|g, n| formula(g, n, |g, n, x| elu(g, x, n.float_or("alpha", 1.0)?)))),
    ("GeGLU", One(|g, n| gated(g, n, gelu))),
    ("Gelu", One(|g, n| gelu(g, n, n.input(0)?))),
    ("HardSigmoid", One(|g, n| formula(g, n, hard_sigmoid))),
    ("HardSwish", One(|g, n| formula(g, n, hard_swish))),
    ("Hardmax", One(|g, n| along_axis(g, n, hardmax))),
    ("LeakyRelu", One(|g, n| formula(g, n, |g, n, x| leaky(g, x, n.float_or("alpha", 0.01)?)))),
    ("LogSoftmax", One(|g, n| along_axis(g, n, log_softmax))),
    ("Mish", One(|g, n| formula(g, n, mish))),
    ("PRelu", One(prelu)),
    ("Relu", One(|g, n| unary(g, n, Op::Relu))),
    ("Selu", One(|g, n| formula(g, n, selu))),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|g, n| unary(g, n, Op::Sigmoid))),
    ("Softmax", One(|g, n| along_axis(g, n, |g, x, axis| g.add(Op::Softmax { axis }, &[x])))),
    ("Softplus", One(|g, n| unary(g, n, Op::Softplus))),
    ("Softsign", One(|g, n| formula(g, n, softsign))),
    ("SwiGLU", One(|g, n| gated(g, n, swish))),
    ("Swish", One(|g, n| formula(g, n, swish))),
    ("ThresholdedRelu", One(|g, n| formula(g, n, thresholded_relu))),
];

fn formula(
    g: &mut Builder,
    n: &Node,
    steps: fn(&mut Builder, &Node, Value) -> Result<Value>,
) -> Result<Value> {
    g.widened(n.input(0)?, |g, x| steps(g, n, x))
}

fn gelu(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    g.add(n.choice("approximate", &[("none", Op::Gelu), ("tanh", Op::GeluTanh)])?, &[x])
}

fn gated(
    g: &mut Builder,
    n: &Node,
    activation: fn(&mut Builder, &Node, Value) -> Result<Value>,
) -> Result<Value> {
    g.widened(n.input(0)?, |g, gate| {
        let gate = activation(g, n, gate)?;
        g.formula([gate, n.input(1)?], |[gate, value]| gate * value.wide())
    })
}

fn shrink(g: &mut Builder, n: &Node) -> Result<Value> {
    let edge = n.float_or("lambd", 0.5)?;
    let bias = n.float_or("bias", 0.0)?;
    g.formula([n.input(0)?], |[given]| {
        let x = if given.dtype().is_float() { given.wide() } else { given.cast(DType::F64) };
        x.binary(Lt, -edge)
            .select(x + bias, (x - bias).only_if(x.binary(Gt, edge)))
            .cast(given.dtype())
    })
}

fn hardmax(g: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let peak = g.add(Op::Argmax { axis, keep: true, last: false }, &[x])?;
    let positions = g.positions(&g.shape(x), axis)?;
    let is_peak = g.binary(Eq, positions, peak)?;
    g.cast(is_peak, g.dtype(x))
}

/// Zero counts as negative, here and in the ELUs, which gives it PyTorch's gradient.
pub(super) fn leaky(g: &mut Builder, x: Value, slope: impl Into<Operand>) -> Result<Value> {
    let negative = g.binary(Le, x, 0.0)?;
    let scaled = g.binary(Mul, x, slope)?;
    g.select(negative, scaled, x)
}

fn prelu(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, mut slope] = n.inputs()?;
    // Before opset 7, a vector has a slope for each channel. Since then it lies along the last axis.
    if n.opset < 7 && g.rank(slope) == 1 && g.rank(x) > 2 {
        slope = g.append_axes(slope, g.rank(x) - 2)?;
    }
    let slope = g.fit(slope, &g.shape(x))?;
    leaky(g, x, slope)
}

/// `x`, but `alpha * (exp(exponent) - 1)` where it is negative.
fn saturating(g: &mut Builder, x: Value, exponent: Value, alpha: f64) -> Result<Value> {
    let negative = g.binary(Le, x, 0.0)?;
    // An overflow on the side that is not taken would make the gradient NaN.
    let exponent = g.select(negative, exponent, 0.0)?;
    let growth = g.add(Exp, &[exponent])?;
    let drop = g.binary(Sub, growth, 1.0)?;
    let tail = g.scale(drop, alpha)?;
    g.select(negative, tail, x)
}

pub(super) fn elu(g: &mut Builder, x: Value, alpha: f64) -> Result<Value> {
    saturating(g, x, x, alpha)
}

fn celu(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let alpha = n.float_or("alpha", 1.0)?;
    let exponent = g.binary(Div, x, alpha)?;
    saturating(g, x, exponent, alpha)
}

fn selu(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    // The defaults had five digits before opset 6.
    let alpha = n.float_or("alpha", if n.opset < 6 { 1.6732 } else { 1.673_263_2 })?;
    let gamma = n.float_or("gamma", if n.opset < 6 { 1.0507 } else { 1.050_701 })?;
    let unscaled = elu(g, x, alpha)?;
    g.scale(unscaled, gamma)
}

/// `slope * x + offset`, held between 0 and 1.
pub(super) fn ramp(g: &mut Builder, x: Value, slope: f64, offset: f64) -> Result<Value> {
    let scaled = g.scale(x, slope)?;
    let line = g.binary(Add, scaled, offset)?;
    let capped = g.binary(Min, line, 1.0)?;
    g.binary(Max, capped, 0.0)
}

fn hard_sigmoid(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    ramp(g, x, n.float_or("alpha", 0.2)?, n.float_or("beta", 0.5)?)
}

fn hard_swish(g: &mut Builder, _: &Node, x: Value) -> Result<Value> {
    let gate = ramp(g, x, 1.0 / 6.0, 0.5)?;
    g.binary(Mul, x, gate)
}

fn mish(g: &mut Builder, _: &Node, x: Value) -> Result<Value> {
    let smooth = g.add(Op::Softplus, &[x])?;
    let gate = g.add(Tanh, &[smooth])?;
    g.binary(Mul, x, gate)
}

fn softsign(g: &mut Builder, _: &Node, x: Value) -> Result<Value> {
    let magnitude = g.add(Abs, &[x])?;
    let denominator = g.binary(Add, magnitude, 1.0)?;
    g.binary(Div, x, denominator)
}

pub(super) fn swish(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let scaled = g.scale(x, n.float_or("alpha", 1.0)?)?;
    let gate = g.add(Op::Sigmoid, &[scaled])?;
    g.binary(Mul, x, gate)
}

fn thresholded_relu(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let passes = g.binary(Gt, x, n.float_or("alpha", 1.0)?)?;
    g.select(passes, x, 0.0)
}

/// Before opset 13, the softmax ops treat `axis` and all after it as one.
fn along_axis(
    g: &mut Builder,
    n: &Node,
    apply: fn(&mut Builder, Value, usize) -> Result<Value>,
) -> Result<Value> {
    let x = n.input(0)?;
    let shape = g.shape(x);
    if n.opset >= 13 {
        return apply(g, x, n.axis(-1, shape.len())?);
    }
    let axis = n.axis(1, shape.len())?;
    let rows = g.reshape(x, [&shape[..axis], &[Size::product(&shape[axis..])]].concat())?;
    let result = apply(g, rows, axis)?;
    g.reshape(result, shape)
}

/// The operand and the axis if `shifted - offset` is the function body that ONNX gives LogSoftmax.
pub(super) fn inlined_log_softmax(
    g: &Builder,
    shifted: Value,
    offset: Value,
) -> Option<(Value, usize)> {
    let operands = |y: Value, op: Op| Some(g.graph.node(y)).filter(|y| y.op == op).map(|y| &y.args);
    let total = operands(offset, Log.into())?[0];
    let difference = operands(shifted, Sub.into())?;
    let Op::Reduce { axes, .. } = &g.graph.node(total).op else { return None };
    let (&[axis], &[x, peak]) = (&axes[..], &difference[..]) else { return None };
    let reduced =
        |y, kind| Some(operands(y, Op::Reduce { kind, axes: vec![axis], keep: true })?[0]);
    let exponent = operands(reduced(total, Reduction::Sum)?, Exp.into())?[0];
    (exponent == shifted && reduced(peak, Reduction::Max)? == x).then_some((x, axis))
}

pub(super) fn log_softmax(g: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    g.widened(x, |g, x| {
        let peak = g.reduce(Reduction::Max, x, &[axis], true)?;
        let shifted = g.binary(Sub, x, peak)?;
        let weights = g.add(Exp, &[shifted])?;
        // A peak's weight of 1 is summed apart, or it would absorb the small weights on which
        // its own result depends.
        let is_peak = g.binary(Eq, shifted, 0.0)?;
        let ones = g.cast(is_peak, g.dtype(x))?;
        let lesser = g.binary(Sub, weights, ones)?;
        let [peaks, rest] = [ones, lesser].map(|x| g.reduce(Reduction::Sum, x, &[axis], true));
        let ties = g.binary(Sub, peaks?, 1.0)?;
        let excess = g.binary(Add, ties, rest?)?;
        let offset = g.add(Log1p, &[excess])?;
        g.binary(Sub, shifted, offset)
    })
}
