//! The other ops that go one step at a time, each a loop.

use itertools::Itertools;
use opweld_ir::Binary::{Ge, Gt, Lt, Max, Min, Mul};
use opweld_ir::Unary::{Abs, Exp, Log1p, Sqrt};
use opweld_ir::{DType, Op, Size, Value};

use super::Table;
use super::Translation::{Many, One};
use super::attention::share_heads;
use super::lookup::take_along;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};

pub(super) const OPS: Table = &[
    ("CumProd", One(cumulative_product)),
    ("Det", One(|g, n| g.widened(n.input(0)?, determinant))),
    ("LinearAttention", Many(linear_attention)),
    ("LogCumSumExp", One(log_cumsum_exp)),
];

/// What `combine` has made of the entries along `axis` so far: up to each, or before it if `is_exclusive`.
fn running(
    g: &mut Builder,
    x: Value,
    axis: usize,
    (start, is_exclusive): (f64, bool),
    combine: impl Fn(&mut Builder, Value, Value) -> Result<Value>,
) -> Result<Value> {
    g.widened(x, |g, x| {
        let mut shape = g.shape(x);
        let len = shape.remove(axis);
        let initial = g.full(g.dtype(x), start, shape)?;
        let results = g.repeat(&len, &[initial], &[x], |g, trip| {
            let entry = g.gather(trip.fixed[0], axis, trip.number)?;
            let next = combine(g, trip.carried[0], entry)?;
            Ok(vec![next, if is_exclusive { trip.carried[0] } else { next }])
        })?;
        g.move_axis(results[1], 0, axis)
    })
}

fn cumulative_product(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, axis] = n.inputs()?;
    let axis = node::axis(g.number(axis)? as i64, g.rank(x))?;
    let is_reversed = n.flag("reverse", false)?;
    let in_order = |g: &mut Builder, x| if is_reversed { g.reverse(x, axis) } else { Ok(x) };
    let x = in_order(g, x)?;
    let y = running(g, x, axis, (1.0, n.flag("exclusive", false)?), |g, a, b| g.binary(Mul, a, b))?;
    in_order(g, y)
}

fn log_cumsum_exp(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    running(g, x, n.axis(0, g.rank(x))?, (f64::NEG_INFINITY, false), |g, a, b| {
        g.formula([a, b], |[a, b]| {
            let peak = a.binary(Max, b);
            let excess = (a.binary(Min, b) - peak).map(Exp).map(Log1p);
            peak + excess.only_if(peak.map(Abs).binary(Lt, f64::INFINITY))
        })
    })
}

/// By Gaussian elimination, with each column's largest entry for its pivot.
fn determinant(g: &mut Builder, x: Value) -> Result<Value> {
    let shape = g.shape_of_rank(x, 2)?;
    let (batch, [len, _]) = shape.split_last_chunk().expect("its rank was checked");
    let matrices = g.reshape(x, [Size::product(batch), len.clone(), len.clone()])?;
    let ones = g.full(g.dtype(x), 1.0, [Size::product(batch), 1.into(), 1.into()])?;
    let results = g.repeat(len, &[matrices, ones], &[], |g, trip| {
        let step = g.append_axes(trip.number, 1)?;
        let rows = g.positions(&g.shape(trip.carried[0]), 1)?;
        let column = g.gather(trip.carried[0], 2, step)?;
        let best = g.formula([column, rows, step], |[entry, row, step]| {
            row.binary(Ge, step).select(entry.map(Abs), entry.number(-1.0)).map(Op::Argmax {
                axis: 1,
                keep: true,
                last: false,
            })
        })?;
        let order = g.formula([rows, step, best], |[row, step, best]| {
            row.equals(step).select(best, row.equals(best).select(step, row))
        })?;
        let swapped = take_along(g, trip.carried[0], 1, order)?;

        let column = g.gather(swapped, 2, step)?;
        let pivot_row = g.gather(swapped, 1, step)?;
        let pivot = g.gather(column, 1, step)?;
        let reduced = g.formula(
            [swapped, column, pivot_row, pivot, rows, step],
            |[entry, lead, above, pivot, row, step]| {
                entry
                    - pivot.equals(0.0).select(0.0, lead / pivot).only_if(row.binary(Gt, step))
                        * above
            },
        )?;
        let product = g
            .formula([trip.carried[1], pivot, best, step], |[product, pivot, best, step]| {
                product * best.equals(step).select(pivot, -pivot)
            })?;
        Ok(vec![reduced, product])
    })?;
    g.reshape(results[1], batch)
}

fn linear_attention(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    n.ignore(&["chunk_size"]);
    let rules = [
        ("gated_delta", [true, true]),
        ("gated", [true, false]),
        ("delta", [false, true]),
        ("linear", [false, false]),
    ];
    if n.choice("update_rule", &rules)? != [4, 5].map(|position| n.optional(position).is_some()) {
        refuse!("expected `decay` for just the gated rules, and `beta` for just the delta rules");
    }
    let query_heads = n.positive("q_num_heads")?;
    let key_heads = n.positive("kv_num_heads")?;
    let state_heads = n.int("v_num_heads")?.filter(|&heads| heads > 0).unwrap_or(key_heads);
    let output_heads = Size::from(query_heads.max(state_heads));
    let [batch, time, _] = g.dims(n.input(0)?)?;
    // Each is [batch, heads, time, width], with heads for all that use it.
    let mut by_heads = |position: usize, own: i64, wanted: &Size| {
        let x = n.input(position)?;
        let [_, _, width] = g.dims(x)?;
        let own = if width == 1 { 1 } else { own };
        let x = g.reshape(x, [batch.clone(), time.clone(), own.into(), width.floor_div(own)])?;
        let x = g.transpose(x, [0, 2, 1, 3])?;
        let x = g.cast(x, DType::F32)?;
        share_heads(g, x, wanted)
    };
    let heads = Size::from(state_heads);
    let mut fixed = vec![
        by_heads(0, query_heads, &output_heads)?,
        by_heads(1, key_heads, &heads)?,
        by_heads(2, state_heads, &heads)?,
    ];
    for position in [4, 5].into_iter().filter(|&position| n.optional(position).is_some()) {
        fixed.push(by_heads(position, state_heads, &heads)?);
    }
    let [depth, width] = [1, 2].map(|position| g.ty(fixed[position]).shape[3].clone());
    let shape = [batch.clone(), heads, depth.clone(), width.clone()];
    let zeros = g.full(g.dtype(n.input(0)?), 0.0, shape.clone())?;
    let past = g.reshape(n.optional(3).unwrap_or(zeros), shape)?;
    let initial = g.cast(past, DType::F32)?;

    let results = g.repeat(&time, &[initial], &fixed, |g, trip| {
        let step = g.append_axes(trip.number, 1)?;
        let rows: Vec<_> = trip.fixed.iter().map(|&x| g.gather(x, 2, step)).try_collect()?;
        let mut state = trip.carried[0];
        let mut update = rows[2];
        if n.optional(4).is_some() {
            state =
                g.formula([state, rows[3]], |[state, decay]| state * decay.transposed().map(Exp))?;
        }
        if n.optional(5).is_some() {
            let terms = [state, rows[1], update, rows[rows.len() - 1]];
            update = g.formula(terms, |[state, key, value, beta]| {
                beta * (value - key.with(Op::Matmul, &[state]))
            })?;
        }
        state = g.formula([state, rows[1], update], |[state, key, update]| {
            state + key.transposed() * update
        })?;
        let shared = share_heads(g, state, &output_heads)?;
        Ok([state, g.matmul(rows[0], shared)?]
            .into_iter()
            .chain(n.has_output(2).then_some(state))
            .collect())
    })?;

    let scale = n.float_or("scale", 0.0)?;
    let y = g.formula([results[1]], |[y]| {
        if scale == 0.0 { y / y.size(depth).map(Sqrt) } else { y * scale }
    })?;
    let y = g.move_axis(y, 0, 1)?;
    let y = g.reshape(y, [batch, time, output_heads * width])?;
    let mut outputs = vec![g.cast(y, g.dtype(n.input(0)?))?, g.cast(results[0], g.dtype(past))?];
    if let Some(&states) = results.get(2) {
        let states = g.move_axis(states, 0, 1)?;
        outputs.push(g.cast(states, g.dtype(past))?);
    }
    Ok(outputs)
}
