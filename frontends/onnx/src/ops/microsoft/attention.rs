//! Attention with its projections or its biases, and rotary embeddings.

use itertools::{Itertools, chain};
use opweld_ir::Binary::{Add, And, Ge, Gt, Le, Lt};
use opweld_ir::{DType, NanRows, Op, Size, Value};

use super::quantized::product;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;
use crate::ops::Table;
use crate::ops::Translation::{Many, One};
use crate::ops::attention::{join_heads, rotated, split_heads};
use crate::ops::indexing::diagonals;

pub(super) const OPS: Table = &[
    ("Attention", Many(attention)),
    ("MultiHeadAttention", Many(multi_head)),
    ("QAttention", Many(quantized_attention)),
    ("RotaryEmbedding", One(rotary_embedding)),
];

/// What hides keys from queries, or weighs them.
struct Masks {
    padding: Option<Value>,
    bias: Option<Value>,
}

fn attention(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let projected = g.matmul(n.input(0)?, n.input(1)?)?;
    self_attention(
        g,
        n,
        projected,
        Masks { padding: n.optional(3), bias: n.optional(5) },
        n.optional(4),
    )
}

fn quantized_attention(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let scales = [n.input(3)?, n.input(4)?];
    let projected = product(g, n.inputs()?, scales, [n.optional(6), n.optional(7)])?;
    self_attention(g, n, projected, Masks { padding: n.optional(5), bias: None }, n.optional(8))
}

/// `projected` has the queries, keys and values side by side, and `past` the keys and values stacked.
fn self_attention(
    g: &mut Builder,
    n: &Node,
    projected: Value,
    masks: Masks,
    past: Option<Value>,
) -> Result<Vec<Value>> {
    for name in ["do_rotary", "past_present_share_buffer"] {
        if n.flag(name, false)? {
            refuse!("`{name}` is not supported");
        }
    }
    n.ignore(&["rotary_embedding_dim"]);
    let [_, _, width] = g.dims(projected)?;
    let projected = n.optional(2).map_or(Ok(projected), |bias| g.binary(Add, projected, bias))?;
    let widths = match n.nonempty_ints("qkv_hidden_sizes")? {
        Some(&[q, k, v]) => [q, k, v].map(Size::from),
        Some(other) => refuse!("expected three `qkv_hidden_sizes`, but found {other:?}"),
        None => std::array::repeat(width.floor_div(3)),
    };
    let mut parts = [projected; 3];
    let mut start = Size::default();
    for (position, width) in widths.into_iter().enumerate() {
        let part = g.slice(projected, 2, start.clone(), width.clone(), 1)?;
        parts[position] = split_heads(g, n, part, "num_heads")?;
        start = start + width;
        if let Some(past) = past.filter(|_| position > 0) {
            g.dims::<5>(past)?;
            let own = g.entry(past, 0, position as i64 - 1)?;
            parts[position] = g.concat(vec![own, parts[position]], 2)?;
        }
    }
    let mut outputs = vec![attend(g, n, parts, masks, projected)?];
    if n.has_output(1) {
        outputs.push(g.stack(&parts[1..], 0)?);
    }
    Ok(outputs)
}

fn multi_head(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let query = n.input(0)?;
    // Tensors of rank 5 hold several of the three, as [batch, length, heads, which, depth].
    let mut parts = Vec::new();
    for given in chain!([query], n.optional(1), n.optional(2)) {
        let Ok([batch, length, heads, count, depth]) = g.dims(given) else {
            parts.push(given);
            continue;
        };
        for which in 0..count.as_constant().unwrap_or(0).min(3) {
            let part = g.entry(given, 3, which)?;
            parts.push(g.reshape(part, [batch.clone(), length.clone(), &heads * &depth])?);
        }
    }
    let Ok(mut parts) = <[Value; 3]>::try_from(parts) else {
        refuse!("expected a query, a key and a value")
    };
    let like = parts[0];
    let [_, _, width] = g.dims(like)?;
    for (position, part) in parts.iter_mut().enumerate() {
        // Keys and values that come in heads have had their bias.
        if let (Some(bias), Ok([_, _, own])) = (n.optional(3), g.dims(*part)) {
            let bias = g.slice(bias, 0, &width * position as i64, own, 1)?;
            *part = g.binary(Add, *part, bias)?;
        }
        *part = split_heads(g, n, *part, "num_heads")?;
        if let Some(past) = n.optional(5 + position).filter(|_| position > 0) {
            *part = g.concat(vec![past, *part], 2)?;
        }
    }
    let y = attend(g, n, parts, Masks { padding: n.optional(4), bias: n.optional(5) }, like)?;
    Ok(vec![y, parts[1], parts[2]])
}

/// The result has its heads joined, as `like` has.
fn attend(
    g: &mut Builder,
    n: &Node,
    [q, k, v]: [Value; 3],
    masks: Masks,
    like: Value,
) -> Result<Value> {
    let [batch, heads, queries, depth] = g.dims(q)?;
    let keys = g.ty(k).shape[2].clone();
    let k = g.resize(k, 3, &depth).and_then(|k| g.resize(k, 0, &batch))?;
    let v = g.resize(v, 2, &keys).and_then(|v| g.resize(v, 0, &batch))?;
    let scores = [batch, heads, queries.clone(), keys.clone()];

    let penalty = n.float_or("mask_filter_value", -10000.0)?;
    let mut mask = masks.bias.map(|bias| g.fit(bias, &scores)).transpose()?;
    if let Some(padding) = masks.padding {
        let is_seen = unpadded(g, padding, &scores)?;
        let none = g.graph.scalar(g.dtype(q), 0.0);
        // A penalty that a half float cannot hold is to be its least number, and not an infinity.
        let penalty = if g.dtype(q) == DType::F16 { penalty.max(-65504.0) } else { penalty };
        let penalties = g.select(is_seen, none, penalty)?;
        mask = Some(mask.map_or(Ok(penalties), |bias| g.binary(Add, bias, penalties))?);
    }
    let is_causal = n.flag("unidirectional", false)?;
    // The named op knows only the triangle that starts in the corner.
    let causal = is_causal && queries == keys;
    if is_causal && !causal {
        let ahead = diagonals(g, &queries, &keys)?;
        let is_seen = g.formula([ahead], |[ahead]| ahead.binary(Le, ahead.size(keys - queries)))?;
        mask = Some(mask.map_or(Ok(is_seen), |bias| g.select(is_seen, bias, f64::NEG_INFINITY))?);
    }
    let scale = n.float("scale")?.filter(|&scale| scale != 0.0).map(Into::into);
    let op = Op::Attention { scale, causal, nan_rows: NanRows::ZeroMasked };
    let y = g.add(op, &chain([q, k, v], mask).collect_vec())?;
    join_heads(g, y, like)
}

/// Which keys a mask shows. It has each sequence's end, the ends and then the starts, or a number for each key.
fn unpadded(g: &mut Builder, mask: Value, [batch, _, queries, keys]: &[Size; 4]) -> Result<Value> {
    let one = || Size::from(1);
    if g.rank(mask) > 1 {
        let rows = if g.rank(mask) == 2 { one() } else { queries.clone() };
        let mask = g.reshape(mask, [batch.clone(), one(), rows, keys.clone()])?;
        return g.binary(Gt, mask, 0.0);
    }
    let has_starts = g.ty(mask).count() == batch * 2;
    let count = Size::from(1 + i64::from(has_starts));
    let bounds = g.reshape(mask, [count, batch.clone(), one(), one(), one()])?;
    let bounds = g.cast(bounds, DType::I64)?;
    let key = g.iota(keys)?;
    let ends = g.entry(bounds, 0, 0)?;
    let is_before_end = g.binary(Lt, key, ends)?;
    if !has_starts {
        return Ok(is_before_end);
    }
    let starts = g.entry(bounds, 0, 1)?;
    g.formula([key, starts, is_before_end], |[key, start, is_before_end]| {
        key.binary(Ge, start).binary(And, is_before_end)
    })
}

fn rotary_embedding(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, positions, cos, sin] = n.inputs()?;
    n.ignore(&["scale", "rotary_embedding_dim"]);
    if n.flag("is_packed_batching", false)? {
        refuse!("`is_packed_batching` is not supported");
    }
    let [_, pairs] = g.dims(cos)?;
    let heads = match (g.dims(x), n.int("num_heads")?.unwrap_or(0)) {
        (Ok([batch, length, width]), 0) => {
            let split = g.reshape(x, [batch, length, width.floor_div(&pairs * 2), pairs * 2])?;
            g.transpose(split, [0, 2, 1, 3])?
        }
        _ => split_heads(g, n, x, "num_heads")?,
    };
    let [batch, _, length, _] = g.dims(heads)?;
    let positions = if g.rank(positions) < 2 {
        let first = g.reshape(positions, [1.into(), 1.into()])?;
        g.formula([first], |[first]| first + first.offsets(&[length]))?
    } else {
        g.fit(positions, &[batch, length])?
    };
    let tables = [g.gather(cos, 0, positions)?, g.gather(sin, 0, positions)?];
    let y = rotated(g, heads, tables, n.flag("interleaved", false)?)?;
    join_heads(g, y, x)
}
