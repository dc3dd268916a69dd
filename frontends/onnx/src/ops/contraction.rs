//! Matrix products.

use itertools::Itertools;
use opweld_ir::Binary::Add;
use opweld_ir::Value;

use super::Table;
use super::Translation::One;
use super::einsum::einsum;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("Einsum", One(einsum)),
    ("Gemm", One(gemm)),
    ("GroupedMatMul", One(grouped_matmul)),
    ("MatMul", One(|g, n| g.matmul(n.input(0)?, n.input(1)?))),
];

pub(super) fn gemm(g: &mut Builder, n: &Node) -> Result<Value> {
    let [a, b] = n.inputs()?;
    let alpha = n.float_or("alpha", 1.0)?;
    let beta = n.float_or("beta", 1.0)?;
    g.dims::<2>(b)?;
    if !g.dtype(a).is_float() && (alpha.fract() != 0.0 || beta.fract() != 0.0) {
        refuse!("expected whole factors for {}, but found {alpha} and {beta}", g.ty(a));
    }
    let a = transposed_if(g, a, n.flag("transA", false)?)?;
    let b = transposed_if(g, b, n.flag("transB", false)?)?;
    let product = g.matmul(a, b)?;
    let product = g.scale(product, alpha)?;
    // As in BLAS, a zero beta ignores C, NaNs and all.
    let Some(c) = n.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    let c = g.fit(c, &g.shape(product))?;
    let c = g.scale(c, beta)?;
    g.binary(Add, product, c)
}

pub(super) fn transposed_if(g: &mut Builder, x: Value, swap: bool) -> Result<Value> {
    let mut perm = (0..g.rank(x)).collect_vec();
    if let (true, [.., rows, columns]) = (swap, &mut perm[..]) {
        std::mem::swap(rows, columns);
    }
    g.transpose(x, perm)
}

fn grouped_matmul(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, weights, groups] = n.inputs()?;
    let [rows, depth] = g.dims(x)?;
    g.dims::<3>(weights)?;
    g.dims::<2>(groups)?;
    let groups = g.resize(groups, 0, &rows)?;
    let weights = transposed_if(g, weights, n.flag("transB", false)?)?;
    let chosen = g.gather(weights, 0, groups)?;
    let x = g.reshape(x, [rows, 1.into(), 1.into(), depth])?;
    let products = g.matmul(x, chosen)?;
    let y = g.entry(products, 2, 0)?;
    let Some(bias) = n.optional(3) else { return Ok(y) };
    let bias = g.gather(bias, 0, groups)?;
    g.binary(Add, y, bias)
}
