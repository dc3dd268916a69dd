//! Norms with the sums that come before them.

use itertools::{Itertools, chain};
use opweld_ir::Binary::{Add, Ne};
use opweld_ir::Unary::Sqrt;
use opweld_ir::{DType, Op, Reduction, Value};

use crate::builder::Builder;
use crate::error::Result;
use crate::node::Node;
use crate::ops::Table;
use crate::ops::Translation::{Many, One};

pub(super) const OPS: Table = &[
    ("EmbedLayerNormalization", Many(embed)),
    ("GroupNorm", One(|g, n| group_norm(g, n, n.input(0)?))),
    ("SkipGroupNorm", Many(skip_group_norm)),
    ("SkipLayerNormalization", Many(|g, n| skip(g, n, true))),
    ("SkipSimplifiedLayerNormalization", Many(|g, n| skip(g, n, false))),
];

fn epsilon(n: &Node) -> Result<f64> {
    n.float_or("epsilon", 1e-12)
}

fn sum(g: &mut Builder, terms: &[Value]) -> Result<Value> {
    g.widened(terms[0], |g, first| {
        terms[1..]
            .iter()
            .try_fold(first, |sum, &term| g.formula([sum, term], |[sum, term]| sum + term.wide()))
    })
}

/// The norm, its mean and inverse deviation, and the sum that it is taken of.
fn skip(g: &mut Builder, n: &Node, is_centred: bool) -> Result<Vec<Value>> {
    let [x, skipped, gain] = n.inputs()?;
    let (shift, bias) =
        if is_centred { (n.optional(3), n.optional(4)) } else { (None, n.optional(3)) };
    let axis = g.shape_of_rank(x, 1)?.len() - 1;
    let skipped = g.fit(skipped, &g.shape(x))?;
    let total = sum(g, &chain!([x], bias, [skipped]).collect_vec())?;
    let eps = epsilon(n)?;
    let op = if is_centred {
        Op::LayerNorm { axis, eps: eps.into() }
    } else {
        Op::RmsNorm { axis, eps: eps.into() }
    };
    let y = g.add(op, &chain([total, gain], shift).collect_vec())?;

    let mean = g.formula([total], |[x]| x.cast(DType::F32).mean(&[axis]))?;
    let mean = if is_centred { mean } else { g.full(DType::F32, 0.0, g.shape(mean))? };
    let inverse = g.formula([total, mean], |[x, mean]| {
        let centred = x.cast(DType::F32) - mean;
        1.0 / ((centred * centred).mean(&[axis]) + eps).map(Sqrt)
    })?;
    Ok(vec![y, mean, inverse, total])
}

/// The norm, each sequence's length, and the sum of the embeddings.
fn embed(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    n.ignore(&["mask_index_type"]);
    let tokens = n.input(0)?;
    let [batch, length] = g.dims(tokens)?;
    let words = g.gather(n.input(2)?, 0, tokens)?;
    let positions = match n.optional(8) {
        Some(given) => g.fit(given, &[batch.clone(), length])?,
        None => g.iota(&length)?,
    };
    let mut terms = vec![words, g.gather(n.input(3)?, 0, positions)?];
    if let (Some(segments), Some(table)) = (n.optional(1), n.optional(4)) {
        let segments = g.reshape(segments, g.shape(tokens))?;
        terms.push(g.gather(table, 0, segments)?);
    }
    let total = sum(g, &terms)?;
    let y = g.add(
        Op::LayerNorm { axis: 2, eps: epsilon(n)?.into() },
        &[total, n.input(5)?, n.input(6)?],
    )?;
    let lengths = match n.optional(7) {
        Some(mask) => {
            g.dims::<2>(mask)?;
            let ones = g.formula([mask], |[mask]| mask.binary(Ne, 0.0).cast(DType::I32))?;
            g.reduce(Reduction::Sum, ones, &[1], false)?
        }
        None => g.full(DType::I32, 0.0, [batch])?,
    };
    Ok(vec![y, lengths, total])
}

fn channels_axis(g: &Builder, n: &Node, x: Value) -> Result<usize> {
    g.dims::<4>(x)?;
    Ok(if n.flag("channels_last", true)? { 3 } else { 1 })
}

fn group_norm(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let op = Op::GroupNorm {
        groups: n.positive("groups")?,
        axis: channels_axis(g, n, x)?,
        eps: n.float_or("epsilon", 1e-5)?.into(),
    };
    let y = g.add(op, &[x, n.input(1)?, n.input(2)?])?;
    if n.flag("activation", false)? { g.add(Op::Silu, &[y]) } else { Ok(y) }
}

fn skip_group_norm(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let x = n.input(0)?;
    let axis = channels_axis(g, n, x)?;
    let mut total = x;
    for term in chain([n.input(3)?], n.optional(4)) {
        // It may have just the channels, or the images and the channels.
        let mut spread = term;
        if g.rank(term) == 2 && axis == 3 {
            spread = g.insert_axis(spread, 1).and_then(|x| g.insert_axis(x, 1))?;
        } else if g.rank(term) <= 2 {
            spread = g.append_axes(spread, 3 - axis)?;
        }
        total = g.binary(Add, total, spread)?;
    }
    Ok(vec![group_norm(g, n, total)?, total])
}
