//! Products and convolutions of 8-bit integers, whose sums are exact in i32.

use opweld_ir::Binary::Add;
use opweld_ir::{DType, Value};

use super::Table;
use super::Translation::One;
use super::quantization::{centred, codes};
use super::window::conv;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("ConvInteger", One(|g, n| conv_sums(g, n, n.inputs()?, [n.optional(2), n.optional(3)]))),
    ("MatMulInteger", One(|g, n| matmul_sums(g, n.inputs()?, [n.optional(2), n.optional(3)]))),
    ("QLinearConv", One(linear_conv)),
    ("QLinearMatMul", One(linear_matmul)),
];

/// A scale or a zero point that has one entry, or a vector of them for the axis with `after` axes behind it.
pub(super) fn along(g: &mut Builder, parameter: Value, after: usize) -> Result<Value> {
    match g.rank(parameter) {
        _ if g.ty(parameter).count() == 1 => g.reshape(parameter, []),
        1 => g.append_axes(parameter, after),
        _ => Ok(parameter),
    }
}

fn levels(g: &mut Builder, x: Value, zero: Option<Value>, after: usize) -> Result<Value> {
    if !g.dtype(x).is_integer() {
        refuse!("expected integers, but found {}", g.ty(x));
    }
    let zero = zero.map(|zero| along(g, zero, after)).transpose()?;
    centred(g, x, zero, DType::I32)
}

/// The left operand may have a zero point for each row, and the right for each column.
pub(super) fn matmul_sums(
    g: &mut Builder,
    [a, b]: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Value> {
    let a = levels(g, a, zeros[0], 1)?;
    let b = levels(g, b, zeros[1], 0)?;
    g.matmul(a, b)
}

/// The image is padded after its zero point is taken off, and so with that.
fn conv_sums(
    g: &mut Builder,
    n: &Node,
    [x, w]: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Value> {
    let x = levels(g, x, zeros[0], 0)?;
    let w = levels(g, w, zeros[1], g.rank(w).saturating_sub(1))?;
    conv(g, n, [x, w], None)
}

/// The codes of `sums`, given the scales of both operands and of the result.
pub(super) fn requantized(
    g: &mut Builder,
    sums: Value,
    [a, b, y]: [Value; 3],
    zero: Value,
) -> Result<Value> {
    let steps = g.formula([sums, a, b, y], |[sum, a, b, y]| {
        sum.cast(DType::F32) * (a.wide() * b.wide() / y.wide())
    })?;
    codes(g, steps, Some(zero), g.dtype(zero))
}

fn linear_matmul(g: &mut Builder, n: &Node) -> Result<Value> {
    let [a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero] = n.inputs()?;
    let sums = matmul_sums(g, [a, b], [Some(a_zero), Some(b_zero)])?;
    let scales = [along(g, a_scale, 1)?, along(g, b_scale, 0)?, along(g, y_scale, 1)?];
    let zero = along(g, y_zero, 1)?;
    requantized(g, sums, scales, zero)
}

fn linear_conv(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero] = n.inputs()?;
    let mut sums = conv_sums(g, n, [x, w], [Some(x_zero), Some(w_zero)])?;
    let after = g.rank(sums) - 2;
    if let Some(bias) = n.optional(8) {
        let bias = along(g, bias, after)?;
        sums = g.binary(Add, sums, bias)?;
    }
    let scales = [g.reshape(x_scale, [])?, along(g, w_scale, after)?, g.reshape(y_scale, [])?];
    let zero = g.reshape(y_zero, [])?;
    requantized(g, sums, scales, zero)
}
