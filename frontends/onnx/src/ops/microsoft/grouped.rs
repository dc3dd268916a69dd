//! GroupQueryAttention: rotation, the update of a KV cache, and causal attention over what that holds.

use itertools::{Itertools, chain};
use opweld_ir::Binary::{And, Gt, Le, Max, Min};
use opweld_ir::Unary::{Sqrt, Tanh};
use opweld_ir::{DType, NanRows, Op, Size, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;
use crate::ops::Table;
use crate::ops::Translation::Many;
use crate::ops::attention::{in_use, rotated, split_heads};

pub(super) const OPS: Table = &[("GroupQueryAttention", Many(attention))];

/// Where a call's tokens lie in their sequences.
struct Places {
    /// How long the longest sequence is with them.
    total: Size,
    /// For each sequence, its length with them, and the position of the first.
    ends: Value,
    starts: Value,
    /// That of each, as `[batch, tokens]`.
    positions: Value,
}

fn attention(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    for name in ["kv_cache_bit_width", "sliding_window_cache", "qk_output"] {
        if n.flag(name, false)? {
            refuse!("`{name}` is not supported");
        }
    }
    let [mut q, mut k, v] = heads(g, n)?;
    let [batch, heads, tokens, depth] = g.dims(q)?;
    let places = places(g, n, &batch, &tokens)?;
    for (x, position, name) in [(&mut q, 14, "q_norm_epsilon"), (&mut k, 15, "k_norm_epsilon")] {
        let eps = n.float(name)?.unwrap_or(n.float_or("qk_norm_epsilon", 1e-6)?).into();
        if let Some(gain) = n.optional(position) {
            *x = g.add(Op::RmsNorm { axis: 3, eps }, &[*x, gain])?;
        }
    }
    if n.optional(12).or(n.optional(13)).is_some() {
        refuse!("a quantised cache is not supported");
    }
    let is_interleaved = n.flag("rotary_interleaved", false)?;
    if n.flag("do_rotary", false)? {
        let positions = n
            .optional(9)
            .map_or(Ok(places.positions), |given| g.fit(given, &[batch.clone(), tokens.clone()]))?;
        let tables = [g.gather(n.input(7)?, 0, positions)?, g.gather(n.input(8)?, 0, positions)?];
        q = rotated(g, q, tables, is_interleaved)?;
        k = rotated(g, k, tables, is_interleaved)?;
    }
    let keys = updated(g, n.optional(3), k, &places)?;
    let values = updated(g, n.optional(4), v, &places)?;
    let y = attend(g, n, [q, keys, values], &places)?;
    let y = g.reshape(y, [batch.clone(), heads.clone(), tokens.clone(), depth.clone()])?;
    let y = g.transpose(y, [0, 2, 1, 3])?;
    Ok(vec![g.reshape(y, [batch, tokens, heads * depth])?, keys, values])
}

/// The queries, keys and values as `[batch, heads, tokens, depth]`.
fn heads(g: &mut Builder, n: &Node) -> Result<[Value; 3]> {
    let query = n.input(0)?;
    let [batch, tokens, width] = g.dims(query)?;
    let parts = if let (Some(key), Some(value)) = (n.optional(1), n.optional(2)) {
        let mut like_query = |x| {
            g.dims::<3>(x)
                .and_then(|[_, _, own]| g.reshape(x, [batch.clone(), tokens.clone(), own]))
        };
        [query, like_query(key)?, like_query(value)?]
    } else {
        let many = n.positive("num_heads")?;
        let few = n.positive("kv_num_heads")?;
        let depth = width.floor_div(Size::from(many) + few + few);
        let mut part =
            |first: Size, count: i64| g.slice(query, 2, &depth * first, &depth * count, 1);
        [part(0.into(), many)?, part(many.into(), few)?, part(Size::from(many) + few, few)?]
    };
    let mut split = |part: usize, count| split_heads(g, n, parts[part], count);
    Ok([split(0, "num_heads")?, split(1, "kv_num_heads")?, split(2, "kv_num_heads")?])
}

fn places(g: &mut Builder, n: &Node, batch: &Size, tokens: &Size) -> Result<Places> {
    let total = g.late_size(n.input(6)?)?;
    let total = g.abbreviated(total)?;
    let lasts = g.reshape(n.input(5)?, [batch.clone()])?;
    let ends = g.formula([lasts], |[last]| last.cast(DType::I64) + 1.0)?;
    // A first prompt, which is as long as the total, may be padded at its end.
    let starts = g.formula([ends], |[end]| {
        (end - end.size(tokens.clone())).binary(Max, 0.0).binary(Min, end.size(&total - tokens))
    })?;
    let firsts = g.append_axes(starts, 1)?;
    let positions =
        g.formula([firsts], |[first]| first + first.offsets(std::slice::from_ref(tokens)))?;
    Ok(Places { total, ends, starts, positions })
}

/// The cache, with the new entries in it. It keeps its length if that is enough.
fn updated(g: &mut Builder, past: Option<Value>, new: Value, places: &Places) -> Result<Value> {
    let mut shape = g.shape(new);
    shape[2] = 0.into();
    let mut past = past.map_or_else(|| g.full(g.dtype(new), 0.0, shape.clone()), Ok)?;
    let [_, _, len, _] = g.dims(past)?;
    for axis in [0, 1, 3] {
        past = g.resize(past, axis, &shape[axis])?;
    }
    let cache = g.pad(past, 2, 0.into(), places.total.maximum(&len) - len)?;
    g.add(Op::Splice { axis: 2 }, &[cache, new, places.starts])
}

/// The heads of a group are the rows of one matrix, so each key and value is read once for all of them.
fn attend(
    g: &mut Builder,
    n: &Node,
    [q, keys, values]: [Value; 3],
    places: &Places,
) -> Result<Value> {
    let [batch, heads, tokens, depth] = g.dims(q)?;
    let shared = g.ty(keys).shape[1].clone();
    let group = heads.floor_div(&shared);
    let total = &places.total;
    let rows = |last: &Size| [batch.clone(), shared.clone(), &group * &tokens, last.clone()];
    let q = g.reshape(q, rows(&depth))?;
    let k = g.slice(keys, 2, 0.into(), total.clone(), 1)?;
    let v = g.slice(values, 2, 0.into(), total.clone(), 1)?;
    let ends = g.append_axes(places.ends, 3)?;
    let key = g.iota(total)?;
    let v = in_use(g, v, places.ends)?;

    let positions = g.reshape(places.positions, [batch.clone(), 1.into(), tokens.clone()])?;
    let positions = g.broadcast(positions, [batch.clone(), group.clone(), tokens.clone()])?;
    let positions = g.reshape(positions, [batch.clone(), 1.into(), &group * &tokens, 1.into()])?;
    let window = n.int("local_window_size")?.filter(|&window| window > 0);
    let is_causal = n.flag("causal", true)?;
    let mut mask = g.formula([key, positions, ends], |[key, position, end]| {
        let is_seen =
            key.binary(Le, if is_causal { position.binary(Min, end - 1.0) } else { end - 1.0 });
        window
            .map_or(is_seen, |window| is_seen.binary(And, key.binary(Gt, position - window as f64)))
    })?;
    if let Some(bias) = n.optional(10) {
        g.dims::<4>(bias)?;
        let bias = g.slice(bias, 3, 0.into(), total.clone(), 1)?;
        let scores = [batch.clone(), heads, tokens.clone(), total.clone()];
        let bias = g.fit(bias, &scores).and_then(|bias| g.broadcast(bias, scores))?;
        let bias = g.reshape(bias, rows(total))?;
        mask = g.select(mask, bias, f64::NEG_INFINITY)?;
    }

    let [y, log_sum] = weighted(g, n, [q, k, v, mask])?;
    let none = g.full(g.dtype(q), 0.0, [&shared * &group])?;
    let Some(sinks) = n.optional(11).or(n.flag("smooth_softmax", false)?.then_some(none)) else {
        return Ok(y);
    };
    // A sink is one more key, whose value is zero.
    g.formula([y, log_sum, sinks], |[y, log_sum, sink]| {
        let sink = sink.wide().reshape(vec![shared.clone(), group.clone(), 1.into()]);
        let excess =
            log_sum.reshape(vec![batch.clone(), shared.clone(), group.clone(), tokens.clone()])
                - sink;
        (y.wide() * excess.map(Op::Sigmoid).reshape(rows(&1.into()).to_vec())).cast(y.dtype())
    })
}

/// The result, and the log-sum-exp of each query's scores.
fn weighted(g: &mut Builder, n: &Node, [q, k, v, mask]: [Value; 4]) -> Result<[Value; 2]> {
    let mut scale = n.float("scale")?.filter(|&scale| scale != 0.0);
    let mut args = vec![q, k, v, mask];
    let cap = n.float_or("softcap", 0.0)?;
    if cap > 0.0 {
        // The capped scores become the bias of an attention whose own scores are zero.
        let depth = g.ty(q).shape[3].clone();
        args[3] = g.formula([q, k, mask], |[q, k, mask]| {
            let products = q.wide().with(Op::Matmul, &[k.wide().transposed()]);
            let scores = scale.map_or_else(
                || products / products.size(depth).map(Sqrt),
                |scale| products * scale,
            );
            let capped = ((scores / cap).map(Tanh) * cap).cast(q.dtype());
            if mask.dtype() == DType::Bool {
                mask.select(capped, capped.number(f64::NEG_INFINITY))
            } else {
                capped + mask
            }
        })?;
        for operand in &mut args[..2] {
            let shape = chain(g.shape(*operand).into_iter().take(3), [1.into()]).collect_vec();
            *operand = g.full(g.dtype(q), 0.0, shape)?;
        }
        scale = Some(1.0);
    }
    let op = Op::Attention {
        scale: scale.map(Into::into),
        causal: false,
        nan_rows: NanRows::ZeroMasked,
    };
    let results = op.results();
    Ok([g.add(op, &args)?, g.add(results[1].clone(), &args)?])
}
