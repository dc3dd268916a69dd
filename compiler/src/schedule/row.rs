//! The row skeleton: a pass along the row for each reduction, then one for the results.
//!
//! Only the first pass waits for memory. The others find the row in the cache, and what is worth
//! keeping of an earlier pass in scratch memory.

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, Graph, Op, Size, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::emitter::Emitter;
use super::map::{finish_streaming, is_streaming};
use super::point::Point;
use super::reduction::{Reducer, reductions};
use super::sweep::{Step, Sweep};
use super::{Skeleton, Stage, Task, scalar};
use crate::cost;
use crate::fuse::{Rows, keeps_order};

/// Sums of more elements than this are made in blocks, which are added up in f64.
const BLOCK: i64 = 4096;

/// A value is kept if computing it again would take this many instructions.
const WORTH_KEEPING: f64 = 3.0;

/// One trip along the row.
struct Pass {
    /// The reduction that it computes, or `None` if it stores the results.
    reduction: Option<Value>,
    roots: Vec<Value>,
    /// The values that it keeps for later passes, and those that it takes from earlier ones.
    keeps: Vec<Value>,
    takes: Vec<Value>,
}

/// One row being computed.
struct Row<'e, 'b> {
    cx: &'e Emitter<'b>,
    rows: &'e Rows,
    number: Size,
    kept: &'e FxHashMap<Value, Pointer<'b>>,
    reduced: Vec<(Value, Val<'b>)>,
}

pub(super) fn schedule(task: Task, rows: &Rows) -> Stage {
    let body = task.body;
    let is_full =
        |&result: &usize| body.ty(body.outputs()[result].1).count() == &rows.count * &rows.len;
    let (full, per_row): (Vec<_>, Vec<_>) = (0..body.outputs().len()).partition(is_full);
    let passes = passes(body, full.iter().map(|&result| body.outputs()[result].1).collect());

    task.stage(Skeleton::Row, task.lanes(Scalar::F32), |cx| {
        let buffer = |&value: &Value| {
            (value, cx.scratch(scalar::held_as(body.ty(value).dtype), rows.len.clone()))
        };
        let kept = passes.iter().flat_map(|pass| &pass.keeps).map(buffer).collect();
        let mut streaming = None;
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let mut row = Row {
                cx,
                rows,
                number: cx.uniform(number, &rows.count),
                kept: &kept,
                reduced: Vec::new(),
            };
            for pass in &passes {
                let sweep = row.sweep(pass);
                if let Some(reduction) = pass.reduction {
                    row.reduced
                        .push((reduction, row.reduce(pass, sweep, &Reducer::of(cx, reduction))));
                    continue;
                }
                let is_aligned = (cx.size(&rows.len) & (cx.lanes as i64 - 1)).eq(0);
                streaming = sweep.stays_aligned(cx).then(|| is_streaming(cx) & is_aligned);
                sweep.all(cx, |step| {
                    let (mut point, offset) = row.point_at(pass, &step);
                    full.iter().for_each(|&result| point.store(result, &offset, streaming));
                });
            }
            per_row.iter().for_each(|&result| row.point(None).store(result, &row.number, None));
        });
        finish_streaming(cx, streaming);
        rows.count.clone()
    })
}

impl<'e, 'b> Row<'e, 'b> {
    fn sweep(&self, pass: &Pass) -> Sweep {
        let (sweep, _) = Sweep::fitted(self.cx, &self.rows.len, |cx, column| {
            let (mut point, offset) = (cx.point(None), &self.number * &self.rows.len + column);
            let any = |value| cx.b.integer(scalar::held_as(cx.body.ty(value).dtype), 0);
            self.reduced.iter().for_each(|&(value, _)| point.give(value, any(value)));
            pass.takes.iter().for_each(|&value| point.give_at(value, &offset, any(value)));
            pass.roots.iter().for_each(|&root| _ = point.at_offset(root, &offset));
        });
        sweep
    }

    fn point(&self, tail: Option<Val<'b>>) -> Point<'e, 'b> {
        let mut point = self.cx.point(tail);
        self.reduced.iter().for_each(|&(value, result)| point.give(value, result));
        point
    }

    /// A point that has done the pass's taking and keeping, and its offset in the whole tensor.
    fn point_at(&self, pass: &Pass, step: &Step<'b>) -> (Point<'e, 'b>, Size) {
        let (mut point, lanes) = (self.point(step.tail), self.cx.lanes);
        let offset = &self.number * &self.rows.len + &step.index;
        for value in &pass.takes {
            point.give_at(
                *value,
                &offset,
                self.kept[value].at(step.first).load_masked(lanes, step.tail),
            );
        }
        for value in &pass.keeps {
            self.kept[value]
                .at(step.first)
                .store_masked(point.at_offset(*value, &offset).splat(lanes), step.tail);
        }
        (point, offset)
    }

    fn reduce(&self, pass: &Pass, sweep: Sweep, reducer: &Reducer<'b>) -> Val<'b> {
        let (cx, len, identity) = (self.cx, self.cx.size(&self.rows.len), reducer.identity);
        let combine = |a, b| reducer.combine(a, b);

        // Several accumulators hide the latency of a short loop body. A long one hides its own.
        let is_short = instructions(cx.body, pass.roots[0], &pass.takes) < 16.0;
        let unroll = if is_short
            && self.rows.len.as_constant().is_none_or(|len| len >= 8 * cx.lanes as i64)
        {
            4
        } else {
            1
        };
        let sweep = sweep.unrolled(unroll);
        let block = |start, end| {
            let partials =
                (0..unroll).map(|_| cx.b.variable(identity.splat(cx.lanes))).collect_vec();
            sweep.over(cx, start, end, |step| {
                let (mut point, offset) = self.point_at(pass, &step);
                let (x, partial) = (point.at_offset(pass.roots[0], &offset), partials[step.slot]);
                partial.set(combine(
                    partial.get(),
                    step.tail.map_or(x, |tail| tail.select(x, identity)),
                ));
            });
            partials
                .iter()
                .map(|partial| partial.get())
                .tree_reduce(combine)
                .unwrap_or(identity)
                .fold_lanes(combine)
        };

        let total = if reducer.is_sum_beyond(len, BLOCK) {
            let total = cx.b.variable(cx.b.float(Scalar::F64, 0.0));
            cx.b.repeat(0, len, BLOCK, |start| {
                total.set(block(start, (start + BLOCK).min(len)).to(Scalar::F64) + total.get())
            });
            total.get()
        } else {
            block(cx.b.index(0), len)
        };
        reducer.finish(total, len)
    }
}

/// The operands that are computed along the row as `value` is.
fn aligned_operands(body: &Graph, value: Value) -> impl Iterator<Item = Value> {
    let node = body.node(value);
    node.args
        .iter()
        .copied()
        .filter(|&arg| keeps_order(&node.op) && body.ty(arg).count() == node.ty.count())
}

/// What computing `value` takes, loads included, if those in `kept` are loaded.
fn instructions(body: &Graph, value: Value, kept: &[Value]) -> f64 {
    let (mut pending, mut seen, mut total) = (vec![value], FxHashSet::default(), 0.0);
    while let Some(value) = pending.pop() {
        let op = &body.node(value).op;
        if !seen.insert(value) {
            continue;
        } else if kept.contains(&value) || !keeps_order(op) {
            total += if kept.contains(&value) || matches!(op, Op::Input(_)) {
                1.0
            } else {
                WORTH_KEEPING
            };
        } else {
            total += cost::instructions(op);
            pending.extend(aligned_operands(body, value));
        }
    }
    total
}

fn passes(body: &Graph, results: Vec<Value>) -> Vec<Pass> {
    let is_reduction = |value: &Value| matches!(body.node(*value).op, Op::Reduce { .. });
    let sums = reductions(body).map(|value| (Some(value), body.node(value).args.clone()));
    let mut passes: Vec<Pass> = Vec::new();
    // The pass that first computes each value.
    let (mut origin, mut kept) = (FxHashMap::default(), Vec::new());
    for (reduction, roots) in sums.chain((!results.is_empty()).then_some((None, results))) {
        let (mut pending, mut seen, mut takes) = (roots.clone(), FxHashSet::default(), Vec::new());
        while let Some(value) = pending.pop() {
            if !seen.insert(value) || body.node(value).args.is_empty() || is_reduction(&value) {
                continue;
            }
            let first = *origin.entry(value).or_insert(passes.len());
            let pays = || {
                body.ty(value).dtype != DType::Bool
                    && instructions(body, value, &kept) >= WORTH_KEEPING
            };
            if first < passes.len() && !kept.contains(&value) && pays() {
                kept.push(value);
                passes[first].keeps.push(value);
            }
            if kept.contains(&value) {
                takes.push(value)
            } else {
                pending.extend(aligned_operands(body, value))
            }
        }
        passes.push(Pass { reduction, roots, keeps: Vec::new(), takes });
    }
    passes
}
