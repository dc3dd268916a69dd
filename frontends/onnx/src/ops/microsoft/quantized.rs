//! Ops on 8-bit codes. All but the products are their float ops, between a dequantisation and a quantisation.

use itertools::Itertools;
use opweld_ir::Binary::{self, Add, Mul};
use opweld_ir::{DType, Op, Reduction, Size, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};
use crate::ops::Table;
use crate::ops::Translation::{Many, One};
use crate::ops::activation::leaky;
use crate::ops::contraction::transposed_if;
use crate::ops::integer::{along, matmul_sums, requantized};
use crate::ops::quantization::{by_own_range, dequantize, dequantized, quantize, quantized};
use crate::ops::recurrent::{Cell, layer};
use crate::ops::window::average_pool;

pub(super) const OPS: Table = &[
    ("DequantizeLinear", One(dequantize)),
    ("DynamicQuantizeLSTM", Many(lstm)),
    ("DynamicQuantizeMatMul", One(dynamic_matmul)),
    ("MatMulIntegerToFloat", One(matmul_to_float)),
    ("QGemm", One(gemm)),
    ("QLinearAdd", One(|g, n| binary(g, n, Add))),
    ("QLinearAveragePool", One(|g, n| pool(g, n, |g, x| average_pool(g, n, x)))),
    ("QLinearConcat", One(concat)),
    ("QLinearGlobalAveragePool", One(|g, n| pool(g, n, global_mean))),
    ("QLinearLeakyRelu", One(|g, n| unary(g, n, |g, x| leaky(g, x, n.float_or("alpha", 0.01)?)))),
    ("QLinearMul", One(|g, n| binary(g, n, Mul))),
    ("QLinearSigmoid", One(|g, n| unary(g, n, |g, x| g.add(Op::Sigmoid, &[x])))),
    ("QLinearSoftmax", One(|g, n| unary(g, n, |g, x| softmax(g, n, x)))),
    ("QLinearWhere", One(select)),
    ("QuantizeLinear", One(quantize)),
];

/// The scale at `position`, and the zero point after it.
fn parameters(g: &mut Builder, n: &Node, position: usize) -> Result<(Value, Option<Value>)> {
    let scale = g.reshape(n.input(position)?, [])?;
    Ok((scale, n.optional(position + 1).map(|zero| g.reshape(zero, [])).transpose()?))
}

/// The values of the codes at `position`, whose parameters follow them.
fn operand(g: &mut Builder, n: &Node, position: usize) -> Result<Value> {
    let (scale, zero) = parameters(g, n, position + 1)?;
    dequantized(g, n.input(position)?, scale, zero)
}

/// The codes of `y` by the parameters at `position`, in the dtype of the input `like`.
fn result(g: &mut Builder, n: &Node, y: Value, position: usize, like: usize) -> Result<Value> {
    let (scale, zero) = parameters(g, n, position)?;
    quantized(g, y, scale, zero, g.dtype(n.input(like)?))
}

fn unary(
    g: &mut Builder,
    n: &Node,
    op: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let x = operand(g, n, 0)?;
    let y = op(g, x)?;
    result(g, n, y, 3, 0)
}

fn binary(g: &mut Builder, n: &Node, op: Binary) -> Result<Value> {
    let args = [operand(g, n, 0)?, operand(g, n, 3)?];
    let y = g.add(op, &args)?;
    result(g, n, y, 6, 0)
}

fn select(g: &mut Builder, n: &Node) -> Result<Value> {
    let args = [n.input(0)?, operand(g, n, 1)?, operand(g, n, 4)?];
    let y = g.add(Op::Select, &args)?;
    result(g, n, y, 7, 1)
}

fn concat(g: &mut Builder, n: &Node) -> Result<Value> {
    let positions = (2..n.variadic()?.len().max(3)).step_by(3);
    let parts: Vec<_> = positions.map(|position| operand(g, n, position)).try_collect()?;
    let axis = node::axis(n.required_int("axis")?, g.rank(parts[0]))?;
    let y = g.concat(parts, axis)?;
    result(g, n, y, 0, 2)
}

fn global_mean(g: &mut Builder, x: Value) -> Result<Value> {
    g.reduce(Reduction::Mean, x, &(2..g.rank(x)).collect_vec(), true)
}

fn pool(
    g: &mut Builder,
    n: &Node,
    op: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    unary(g, n, |g, x| {
        let last = g.shape_of_rank(x, 3)?.len() - 1;
        let channels = if n.flag("channels_last", false)? { last } else { 1 };
        let x = g.move_axis(x, channels, 1)?;
        let y = op(g, x)?;
        g.move_axis(y, 1, channels)
    })
}

fn softmax(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let shape = g.shape(x);
    let axis = n.axis(-1, shape.len())?;
    let is_flat = n.required_int("opset")? < 13;
    let rows = if is_flat {
        g.reshape(x, [&shape[..axis], &[Size::product(&shape[axis..])]].concat())?
    } else {
        x
    };
    let y = g.add(Op::Softmax { axis }, &[rows])?;
    g.reshape(y, shape)
}

/// The float product of two matrices of codes.
pub(super) fn product(
    g: &mut Builder,
    codes: [Value; 2],
    scales: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Value> {
    let sums = matmul_sums(g, codes, zeros)?;
    let terms = [sums, along(g, scales[0], 1)?, along(g, scales[1], 0)?];
    g.formula(terms, |[sum, a, b]| (sum.cast(DType::F32) * (a.wide() * b.wide())).cast(b.dtype()))
}

fn matmul_to_float(g: &mut Builder, n: &Node) -> Result<Value> {
    let [a, b, a_scale, b_scale] = n.inputs()?;
    let y = product(g, [a, b], [a_scale, b_scale], [n.optional(4), n.optional(5)])?;
    n.optional(6).map_or(Ok(y), |bias| g.binary(Add, y, bias))
}

fn dynamic_matmul(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, b, b_scale] = n.inputs()?;
    let [a, a_scale, a_zero] = by_own_range(g, x)?;
    let y = product(g, [a, b], [a_scale, b_scale], [Some(a_zero), n.optional(3)])?;
    n.optional(4).map_or(Ok(y), |bias| g.binary(Add, y, bias))
}

fn gemm(g: &mut Builder, n: &Node) -> Result<Value> {
    let [a, a_scale, a_zero, b, b_scale, b_zero] = n.inputs()?;
    let a = transposed_if(g, a, n.flag("transA", false)?)?;
    let b = transposed_if(g, b, n.flag("transB", false)?)?;
    let mut sums = matmul_sums(g, [a, b], [Some(a_zero), Some(b_zero)])?;
    if let Some(bias) = n.optional(6) {
        sums = g.binary(Add, sums, bias)?;
    }
    let a_scale = g.reshape(a_scale, [])?;
    let a_scale = g.scale(a_scale, n.float_or("alpha", 1.0)?)?;
    let b_scale = along(g, b_scale, 0)?;
    if n.optional(7).is_none() {
        return g.formula([sums, a_scale, b_scale], |[sum, a, b]| sum.cast(DType::F32) * (a * b));
    }
    let (y_scale, Some(y_zero)) = parameters(g, n, 7)? else {
        refuse!("expected a `y_zero_point` with its `y_scale`")
    };
    requantized(g, sums, [a_scale, b_scale, y_scale], y_zero)
}

/// Its activations stay floats, which is closer to the model than ONNX Runtime's codes of them are.
fn lstm(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let mut matrix = |position: usize, first: usize| {
        let [directions, _, _] = g.dims(n.input(position)?)?;
        let mut by_column = |x: Value| {
            g.reshape(x, [directions.clone(), 1.into(), g.ty(x).count().floor_div(&directions)])
        };
        let [scale, zero] = [by_column(n.input(first)?)?, by_column(n.input(first + 1)?)?];
        let values = dequantized(g, n.input(position)?, scale, Some(zero))?;
        g.transpose(values, [0, 2, 1])
    };
    let weights = [matrix(1, 8)?, matrix(2, 10)?];
    layer(g, n, Cell::Lstm, weights)
}
