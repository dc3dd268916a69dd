//! The column skeleton: reductions whose results, not whose terms, lie side by side in memory.
//!
//! Each lane has a reduction of its own. A tile is a strip of results, whose running values stay in
//! the first-level cache while the terms stream past in the order that they are stored.

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, Size, Value};

use super::emitter::Emitter;
use super::point::Point;
use super::reduction::{Reducer, reductions};
use super::sweep::{Step, Sweep};
use super::{Skeleton, Stage, Task};
use crate::fuse::Rows;

/// The results in a tile.
const STRIP: i64 = 256;

/// Sums of more terms than this are made in blocks, which are added up in f64.
const BLOCK: i64 = 64;

/// One strip being computed.
struct Strip<'e, 'b> {
    cx: &'e Emitter<'b>,
    rows: &'e Rows,
    start: Val<'b>,
    end: Val<'b>,
    /// The reductions that are done, and where their values are.
    reduced: Vec<(Value, Pointer<'b>)>,
}

/// `None` unless all results are one for each row, and this is cheaper than going along the rows.
pub(super) fn schedule(task: Task, rows: &Rows) -> Option<Stage> {
    let is_per_row = |&(_, value): &(String, Value)| task.body.ty(value).count() == rows.count;
    // Bools have no vector form in memory.
    let has_bools = reductions(task.body).any(|value| task.body.ty(value).dtype == DType::Bool);
    let fits = task.body.outputs().iter().all(is_per_row) && !has_bools;
    let first = reductions(task.body).next().filter(|_| fits)?;
    let (term, mut pays) = (task.body.node(first).args[0], false);
    let stage = task.stage(Skeleton::Column, task.lanes(Scalar::F32), |cx| {
        let probe = |cx: &Emitter, row: &Size, column: &Size| {
            _ = cx.point(None).at_offset(term, &(row * &rows.len + column))
        };
        let any = |cx: &Emitter, bound| cx.uniform(cx.tiles().0, bound);
        let (_, along) =
            Sweep::fitted(cx, &rows.len, |cx, column| probe(cx, &any(cx, &rows.count), column));
        let (sweep, across) =
            Sweep::fitted(cx, &rows.count, |cx, row| probe(cx, row, &any(cx, &rows.len)));
        pays = across < along;
        if !pays {
            return 0.into();
        }

        let (first, end) = cx.tiles();
        cx.b.repeat(first * STRIP, end * STRIP, STRIP, |start| {
            let mut strip = Strip {
                cx,
                rows,
                start,
                end: (start + STRIP).min(cx.size(&rows.count)),
                reduced: Vec::new(),
            };
            reductions(cx.body).for_each(|value| strip.reduce(value, &sweep));
            sweep.over(cx, strip.start, strip.end, |step| {
                strip.point(&step).store_all(&step.index, None)
            });
        });
        rows.count.ceil_div(STRIP)
    });
    pays.then_some(stage)
}

impl<'e, 'b> Strip<'e, 'b> {
    fn point(&self, step: &Step<'b>) -> Point<'e, 'b> {
        let mut point = self.cx.point(step.tail);
        for &(value, results) in &self.reduced {
            point.give(value, self.load(results, step));
        }
        point
    }

    fn load(&self, from: Pointer<'b>, step: &Step<'b>) -> Val<'b> {
        from.at(step.first - self.start).load_masked(self.cx.lanes, step.tail)
    }

    /// Calls `visit` with the place of each vector of the strip in `arrays`.
    fn each<const N: usize>(&self, arrays: [Pointer<'b>; N], visit: impl Fn([Pointer<'b>; N])) {
        self.cx.b.repeat(0, self.end - self.start, self.cx.lanes as i64, |first| {
            visit(arrays.map(|array| array.at(first)))
        });
    }

    fn reduce(&mut self, value: Value, sweep: &Sweep) {
        let (cx, lanes, len) = (self.cx, self.cx.lanes, self.cx.size(&self.rows.len));
        let (reducer, term) = (Reducer::of(cx, value), cx.body.node(value).args[0]);
        let partials = cx.scratch(reducer.identity.scalar(), STRIP);
        let block = |first, end| {
            self.each([partials], |[partial]| partial.store(reducer.identity.splat(lanes)));
            cx.b.repeat(first, end, 1, |column| {
                let column = cx.uniform(column, &self.rows.len);
                sweep.over(cx, self.start, self.end, |step| {
                    let x = self
                        .point(&step)
                        .at_offset(term, &(&step.index * &self.rows.len + &column));
                    partials
                        .at(step.first - self.start)
                        .store_masked(reducer.combine(self.load(partials, &step), x), step.tail);
                });
            });
        };

        let totals = if reducer.is_sum_beyond(len, BLOCK) {
            let totals = cx.scratch(Scalar::F64, STRIP);
            cx.clear(totals, self.end - self.start, Scalar::F64);
            cx.b.repeat(0, len, BLOCK, |first| {
                block(first, (first + BLOCK).min(len));
                self.each([totals, partials], |[total, partial]| {
                    total.store(total.load(lanes) + partial.load(lanes).to(Scalar::F64))
                });
            });
            totals
        } else {
            block(cx.b.index(0), len);
            partials
        };
        self.each([totals, partials], |[total, result]| {
            result.store(reducer.finish(total.load(lanes), len))
        });
        self.reduced.push((value, partials));
    }
}
