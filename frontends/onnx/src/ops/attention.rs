//! Attention and rotary embeddings.

use opweld_ir::Binary::{Add, And, Div, Eq, Ge, Le, Lt, Mul, Sub};
use opweld_ir::Unary::{Sqrt, Tanh};
use opweld_ir::{DType, NanRows, Op, PadMode, Reduction, Size, Value};

use super::Table;
use super::Translation::{Many, One};
use super::indexing::diagonals;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;
use crate::scope::Item;

pub(super) const OPS: Table =
    &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary_embedding))];

pub(super) const PREVIEW: Table = &[("FlexAttention", One(flex_attention))];

/// `x` as `[batch, heads, length, depth]`. At rank 3, the attribute `count` gives its heads.
pub(super) fn split_heads(g: &mut Builder, n: &Node, x: Value, count: &str) -> Result<Value> {
    n.ignore(&[count]);
    let Ok([batch, length, width]) = g.dims(x) else { return g.dims::<4>(x).map(|_| x) };
    let heads = n.positive(count)?;
    let split = g.reshape(x, [batch, length, heads.into(), width.floor_div(heads)])?;
    g.transpose(split, [0, 2, 1, 3])
}

/// Undoes [`split_heads`] for a result that has the rank of `like`.
pub(super) fn join_heads(g: &mut Builder, x: Value, like: Value) -> Result<Value> {
    if g.rank(like) == 4 {
        return Ok(x);
    }
    let [batch, heads, length, depth] = g.dims(x)?;
    let moved = g.transpose(x, [0, 2, 1, 3])?;
    g.reshape(moved, [batch, length, heads * depth])
}

/// Repeats each head of keys or values for the group of query heads that shares it.
pub(super) fn share_heads(g: &mut Builder, x: Value, heads: &Size) -> Result<Value> {
    let [batch, own, length, depth] = g.dims(x)?;
    let group = heads.exact_div(&own).unwrap_or_else(|| heads.floor_div(&own));
    if group == 1 {
        return g.resize(x, 1, heads);
    }
    let spaced = g.reshape(x, [&batch, &own, &1.into(), &length, &depth].map(Size::clone))?;
    let copies = g.broadcast(spaced, [&batch, &own, &group, &length, &depth].map(Size::clone))?;
    g.reshape(copies, [batch, heads.clone(), length, depth])
}

/// The values, with zeros past each sequence's end. Anything may lie there, and zero times NaN is NaN.
pub(super) fn in_use(g: &mut Builder, values: Value, ends: Value) -> Result<Value> {
    let [batch, _, len, _] = g.dims(values)?;
    g.formula([values, ends], |[values, ends]| {
        let ends = ends.cast(DType::I64).reshape(vec![batch, 1.into(), 1.into(), 1.into()]);
        values.only_if(ends.offsets(&[len, 1.into()]).binary(Lt, ends))
    })
}

fn attention(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let q = split_heads(g, n, n.input(0)?, "q_num_heads")?;
    let mut present = |position, past| {
        let new = split_heads(g, n, n.input(position)?, "kv_num_heads")?;
        g.concat(n.optional(past).into_iter().chain([new]).collect(), 2)
    };
    let keys = present(1, 4)?;
    let values = present(2, 5)?;

    let [batch, heads, queries, depth] = g.dims(q)?;
    let length = g.ty(keys).shape[2].clone();
    let k = g.resize(keys, 3, &depth)?;
    let v = g.resize(values, 2, &length)?;
    let k = g.resize(k, 0, &batch)?;
    let v = g.resize(v, 0, &batch)?;
    let v = n.optional(6).map_or(Ok(v), |filled| in_use(g, v, filled))?;
    let k = share_heads(g, k, &heads)?;
    let v = share_heads(g, v, &heads)?;
    let scores = [batch, heads, queries, length];

    let dtype = g.dtype(q);
    let is_plain = n.float_or("softcap", 0.0)? == 0.0
        && n.dtype("softmax_precision")?.is_none_or(|precision| precision == dtype.widened())
        && g.dtype(v) == dtype
        && !n.has_output(3);
    let wants_causal = n.flag("is_causal", false)?;
    // The named op knows only the triangle that starts in the corner.
    let causal = wants_causal && is_plain && n.optional(4).or(n.optional(6)).is_none();
    let mask = mask(g, n, &scores, wants_causal && !causal)?;
    let (y, stage) = if is_plain {
        n.ignore(&["qk_matmul_output_mode"]);
        let scale = n.float("scale")?.map(Into::into);
        let op = Op::Attention { scale, causal, nan_rows: NanRows::ZeroMasked };
        (g.add(op, &[q, k, v].into_iter().chain(mask).collect::<Vec<_>>())?, None)
    } else {
        attend_in_stages(g, n, [q, k, v], mask).map(|(y, stage)| (y, Some(stage)))?
    };
    Ok([join_heads(g, y, n.input(0)?)?, keys, values].into_iter().chain(stage).collect())
}

/// The given mask, narrowed by every rule on which keys a query may see.
fn mask(g: &mut Builder, n: &Node, scores: &[Size; 4], causal: bool) -> Result<Option<Value>> {
    let mut mask = n.optional(3).map(|mask| lengthened(g, n, mask, scores)).transpose()?;
    for visible in visibility(g, n, scores, causal)? {
        mask = Some(match mask {
            None => visible,
            Some(mask) if g.dtype(mask) == DType::Bool => g.binary(And, mask, visible)?,
            Some(mask) => g.select(visible, mask, f64::NEG_INFINITY)?,
        });
    }
    Ok(mask)
}

/// A mask may stop short of the last keys, which hides them.
fn lengthened(g: &mut Builder, n: &Node, mut mask: Value, scores: &[Size; 4]) -> Result<Value> {
    let shape = g.shape_of_rank(mask, 1)?;
    let last = shape.len() - 1;
    let lacking = (&scores[3] - &shape[last]).maximum(0);
    if n.opset >= 24 && lacking != 0 {
        let mut pads = vec![(Size::default(), Size::default()); shape.len()];
        pads[last].1 = lacking;
        let hidden = if g.dtype(mask) == DType::Bool { 0.0 } else { f64::NEG_INFINITY };
        let hidden = g.graph.scalar(g.dtype(mask), hidden);
        mask = g.add(Op::Pad { pads, mode: PadMode::Constant }, &[mask, hidden])?;
    }
    g.fit(mask, scores)
}

fn visibility(g: &mut Builder, n: &Node, scores: &[Size; 4], causal: bool) -> Result<Vec<Value>> {
    let [batch, _, queries, keys] = scores;
    let mut rules = Vec::new();
    // How many keys come before the first query.
    let offset = match (n.optional(4), n.optional(6)) {
        (Some(_), Some(_)) => refuse!("expected `past_key` or `nonpad_kv_seqlen`, but found both"),
        (Some(past), None) => g.size(&g.dims::<4>(past)?[2])?,
        (None, None) => g.size(&0.into())?,
        (None, Some(filled)) => {
            let filled = g.reshape(filled, [batch.clone(), 1.into(), 1.into(), 1.into()])?;
            let key = g.iota(keys)?;
            let queries = g.size(queries)?;
            rules.push(g.binary(Lt, key, filled)?);
            g.binary(Sub, filled, queries)?
        }
    };
    let diagonal = diagonals(g, queries, keys)?;
    let ahead = g.binary(Sub, diagonal, offset)?;
    if causal {
        rules.push(g.binary(Le, ahead, 0.0)?);
    }
    for (name, op, side) in [("left_window_size", Ge, -1), ("right_window_size", Le, 1)] {
        if let Some(reach @ 0..) = n.int(name)? {
            rules.push(g.binary(op, ahead, (side * reach) as f64)?);
        }
    }
    Ok(rules)
}

/// The result, and the stage of the scores that the fourth output asks for.
fn attend_in_stages(
    g: &mut Builder,
    n: &Node,
    [q, k, v]: [Value; 3],
    mask: Option<Value>,
) -> Result<(Value, Value)> {
    let dtype = g.dtype(q);
    let wide = g.dtype(q).widened();
    let q = g.cast(q, wide)?;
    let k = g.cast(k, wide)?;
    let v = g.cast(v, wide)?;
    let k = g.transpose(k, [0, 1, 3, 2])?;
    let products = g.matmul(q, k)?;
    let raw = match n.float("scale")? {
        Some(scale) => g.scale(products, scale)?,
        None => {
            let depth = g.size(&g.shape(q)[3])?;
            let depth = g.cast(depth, wide)?;
            let root = g.add(Sqrt, &[depth])?;
            g.binary(Div, products, root)?
        }
    };
    let mut capped = raw;
    let cap = n.float_or("softcap", 0.0)?;
    if cap != 0.0 {
        let relative = g.binary(Div, raw, cap)?;
        let bounded = g.add(Tanh, &[relative])?;
        capped = g.scale(bounded, cap)?;
    }
    let masked = match mask {
        None => capped,
        Some(mask) if g.dtype(mask) == DType::Bool => g.select(mask, capped, f64::NEG_INFINITY)?,
        Some(mask) => g.cast(mask, wide).and_then(|bias| g.binary(Add, capped, bias))?,
    };
    let logits = g.cast(masked, n.dtype("softmax_precision")?.unwrap_or(wide))?;
    let weights = g.add(Op::Softmax { axis: 3 }, &[logits])?;
    let peak = g.reduce(Reduction::Max, logits, &[3], true)?;
    let sees_nothing = g.binary(Eq, peak, f64::NEG_INFINITY)?;
    let weights = g.select(sees_nothing, 0.0, weights)?;
    let weights = g.cast(weights, wide)?;
    let stage = match n.int("qk_matmul_output_mode")?.unwrap_or(0) {
        mode @ 0..4 => [raw, capped, masked, weights][mode as usize],
        other => refuse!("expected a `qk_matmul_output_mode` of 0 to 3, but found {other}"),
    };
    let y = g.matmul(weights, v)?;
    Ok((g.cast(y, dtype)?, g.cast(stage, dtype)?))
}

fn flex_attention(g: &mut Builder, n: &Node) -> Result<Value> {
    let [q, k, v] = n.inputs()?;
    let [_, heads, _, depth] = g.dims(q)?;
    let dtype = g.dtype(q);
    let wide = n.dtype("softmax_precision")?.unwrap_or(dtype.widened());
    let k = share_heads(g, k, &heads)?;
    let v = share_heads(g, v, &heads)?;
    let scale = n.float("scale")?;
    let modified = |g: &mut Builder, name: &str, x: Value| {
        let Some(graph) = n.subgraph(name)? else { return Ok(x) };
        match &graph.translate(g, vec![Item::Tensor(x)], &graph.captured())?[..] {
            [Item::Tensor(y)] => g.reshape(*y, g.shape(x)),
            _ => refuse!("expected `{name}` to give one tensor"),
        }
    };
    let scores = g.formula([q, k], |[q, k]| {
        let products = q.cast(wide).with(Op::Matmul, &[k.cast(wide).transposed()]);
        scale.map_or_else(|| products / products.size(depth).map(Sqrt), |scale| products * scale)
    })?;
    let scores = modified(g, "score_mod", scores)?;
    let weights = g.add(Op::Softmax { axis: 3 }, &[scores])?;
    let weights = modified(g, "prob_mod", weights)?;
    g.formula([weights, v], |[weights, v]| weights.with(Op::Matmul, &[v.cast(wide)]).cast(dtype))
}

fn rotary_embedding(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = split_heads(g, n, n.input(0)?, "num_heads")?;
    let pairs = match n.int("rotary_embedding_dim")?.unwrap_or(0) {
        0 => g.ty(x).shape[3].floor_div(2),
        rotated => Size::from(rotated).floor_div(2),
    };
    let mut table = |position| {
        let table = n.input(position)?;
        let rows = n.optional(3).map_or(Ok(table), |positions| g.gather(table, 0, positions))?;
        g.dims::<3>(rows)?;
        g.resize(rows, 2, &pairs)
    };
    let tables = [table(1)?, table(2)?];
    let y = rotated(g, x, tables, n.flag("interleaved", false)?)?;
    join_heads(g, y, n.input(0)?)
}

/// Rotates the first pairs of each head by cosines and sines, which are `[batch, length, pairs]`.
pub(super) fn rotated(
    g: &mut Builder,
    x: Value,
    tables: [Value; 2],
    interleaved: bool,
) -> Result<Value> {
    let [_, _, pairs] = g.dims(tables[0])?;
    g.widened(x, |g, x| {
        let depth = g.ty(x).shape[3].clone();
        let turned = rotate(g, x, tables, &pairs, interleaved)?;
        let rest = g.slice(x, 3, &pairs * 2, depth - &pairs * 2, 1)?;
        if g.ty(rest).shape[3] == 0 { Ok(turned) } else { g.concat(vec![turned, rest], 3) }
    })
}

fn rotate(
    g: &mut Builder,
    x: Value,
    tables: [Value; 2],
    pairs: &Size,
    interleaved: bool,
) -> Result<Value> {
    let [batch, heads, length, _] = g.dims(x)?;
    let [cos, sin] =
        tables.map(|table| g.insert_axis(table, 1).and_then(|table| g.cast(table, g.dtype(x))));
    let [cos, sin] = [cos?, sin?];
    let (second, step) = if interleaved { (1.into(), 2) } else { (pairs.clone(), 1) };
    let a = g.slice(x, 3, 0.into(), pairs.clone(), step)?;
    let b = g.slice(x, 3, second, pairs.clone(), step)?;
    let mut parts = Vec::new();
    for (op, of_a, of_b) in [(Sub, cos, sin), (Add, sin, cos)] {
        let a = g.binary(Mul, a, of_a)?;
        let b = g.binary(Mul, b, of_b)?;
        let part = g.binary(op, a, b)?;
        parts.push(g.append_axes(part, interleaved.into())?);
    }
    let joined = g.concat(parts, 3 + usize::from(interleaved))?;
    g.reshape(joined, [batch, heads, length, pairs * 2])
}
