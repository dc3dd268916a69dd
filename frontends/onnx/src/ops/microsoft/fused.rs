//! Activations and products with their neighbours folded in.

use itertools::Itertools;
use opweld_ir::Binary::{Add, Max, Min, Mul};
use opweld_ir::Unary::Tanh;
use opweld_ir::{Op, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;
use crate::ops::Table;
use crate::ops::Translation::One;
use crate::ops::activation::{leaky, ramp};
use crate::ops::contraction::{gemm, transposed_if};
use crate::ops::window::conv;

pub(super) const OPS: Table = &[
    ("BiasAdd", One(|g, n| g.formula(n.inputs()?, |[x, bias, skip]| x + bias + skip))),
    ("BiasGelu", One(|g, n| after_bias(g, n, |g, x| g.add(Op::Gelu, &[x])))),
    ("BiasSplitGelu", One(|g, n| after_bias(g, n, split_gelu))),
    ("FastGelu", One(|g, n| after_bias(g, n, |g, x| g.add(Op::GeluTanh, &[x])))),
    ("FusedConv", One(fused_conv)),
    ("FusedGemm", One(fused_gemm)),
    ("FusedMatMul", One(fused_matmul)),
    ("Gelu", One(|g, n| g.add(Op::Gelu, &[n.input(0)?]))),
    ("QuickGelu", One(quick_gelu)),
];

fn after_bias(
    g: &mut Builder,
    n: &Node,
    activation: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    g.widened(n.input(0)?, |g, x| {
        let sum = n
            .optional(1)
            .map_or(Ok(x), |bias| g.formula([x, bias], |[x, bias]| x + bias.wide()))?;
        activation(g, sum)
    })
}

fn split_gelu(g: &mut Builder, x: Value) -> Result<Value> {
    let halves = g.chunks(x, g.rank(x).saturating_sub(1), 2)?;
    let gate = g.add(Op::Gelu, &halves[1..])?;
    g.binary(Mul, halves[0], gate)
}

fn quick_gelu(g: &mut Builder, n: &Node) -> Result<Value> {
    let alpha = n.float_or("alpha", 1.702)?;
    g.widened(n.input(0)?, |g, x| {
        let scaled = g.scale(x, alpha)?;
        g.formula([x, scaled], |[x, scaled]| x * scaled.map(Op::Sigmoid))
    })
}

fn activated(g: &mut Builder, n: &Node, x: Value, parameters: &[f64]) -> Result<Value> {
    match (n.text("activation")?.as_deref(), parameters) {
        (None | Some(""), _) => Ok(x),
        (Some("Relu"), _) => g.add(Op::Relu, &[x]),
        (Some("Sigmoid"), _) => g.add(Op::Sigmoid, &[x]),
        (Some("Tanh"), _) => g.add(Tanh, &[x]),
        (Some("LeakyRelu"), &[slope, ..]) => leaky(g, x, slope),
        (Some("HardSigmoid"), &[slope, offset, ..]) => ramp(g, x, slope, offset),
        (Some("Clip"), &[least, most, ..]) => {
            g.formula([x], |[x]| x.binary(Max, least).binary(Min, most))
        }
        (Some(other), _) => {
            refuse!("the activation `{other}` with the parameters {parameters:?} is not supported")
        }
    }
}

fn fused_conv(g: &mut Builder, n: &Node) -> Result<Value> {
    let y = conv(g, n, n.inputs()?, n.optional(2))?;
    let y = n.optional(3).map_or(Ok(y), |skip| g.binary(Add, y, skip))?;
    let parameters =
        n.floats("activation_params")?.unwrap_or_default().iter().map(|&own| own.into());
    activated(g, n, y, &parameters.collect_vec())
}

fn fused_gemm(g: &mut Builder, n: &Node) -> Result<Value> {
    let y = gemm(g, n)?;
    let parameters = [n.float("activation_alpha")?, n.float("activation_beta")?];
    activated(g, n, y, &parameters.into_iter().flatten().collect_vec())
}

fn fused_matmul(g: &mut Builder, n: &Node) -> Result<Value> {
    let mut operand = |position: usize, letter: char| {
        let mut x = n.input(position)?;
        if n.flag(&format!("transBatch{letter}"), false)? {
            x = g.move_axis(x, 0, g.shape_of_rank(x, 3)?.len() - 2)?;
        }
        transposed_if(g, x, n.flag(&format!("trans{letter}"), false)?)
    };
    let [a, b] = [operand(0, 'A')?, operand(1, 'B')?];
    let product = g.matmul(a, b)?;
    g.scale(product, n.float_or("alpha", 1.0)?)
}
