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
    ("MatMul", One(|g, n| g.matmul(n.input(0)?, n.input(1)?))),
];

fn gemm(g: &mut Builder, n: &Node) -> Result<Value> {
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

fn transposed_if(g: &mut Builder, x: Value, swap: bool) -> Result<Value> {
    let mut perm = (0..g.rank(x)).collect_vec();
    if let (true, [.., rows, columns]) = (swap, &mut perm[..]) {
        std::mem::swap(rows, columns);
    }
    g.transpose(x, perm)
}
