//! Sums across rows, as a weight's gradient is: each tile is a block of rows with sums of its own.

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Size, Value};

use crate::fuse::BlockSum;
use crate::schedule::cpu::sweep::{Step, Sweep};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;

/// So many rows are added up in f32, and such spans in f64.
const SPAN: i64 = 256;

/// One block's sums, which are made where they are to be stored.
pub(super) struct Sums<'e, 'b> {
    cx: &'e Emitter<'b>,
    len: &'e Size,
    rows: Range<'b>,
    sums: Vec<Sum<'b>>,
}

struct Sum<'b> {
    terms: Value,
    place: Pointer<'b>,
    /// The earlier spans, if there may be any.
    totals: Option<Pointer<'b>>,
}

impl<'e, 'b> Sums<'e, 'b> {
    pub fn new(
        cx: &'e Emitter<'b>,
        sums: &[(usize, BlockSum)],
        len: &'e Size,
        block: Val<'b>,
        rows: Range<'b>,
    ) -> Self {
        let sum = |(position, BlockSum { terms, height, .. }): &(usize, BlockSum)| {
            let place = cx.result(*position).at(block * cx.size(len));
            let held = scalar::held_as(cx.body.ty(*terms).dtype);
            Sweep::plain(len).all(cx, |step| {
                place.at(step.first).store_masked(cx.b.integer(held, 0).splat(cx.lanes), step.tail)
            });
            let is_long = height.exceeds(SPAN);
            let totals = if is_long != 0 && held == Scalar::F32 {
                Some(cx.scratch(Scalar::F64, is_long * len))
            } else {
                None
            };
            Sum { terms: *terms, place, totals }
        };
        Self { cx, len, rows, sums: sums.iter().map(sum).collect() }
    }

    /// Adds one vector of a row, which is at `offset` in the whole tensor.
    pub fn add(&self, step: &Step<'b>, point: &mut Point<'_, 'b>, offset: &Size) {
        for Sum { terms, place, .. } in &self.sums {
            let earlier = place.at(step.first).load_masked(point.cx.lanes, step.tail);
            place.at(step.first).store_masked(earlier + point.at_offset(*terms, offset), step.tail);
        }
    }

    /// If `row` ends one of several spans, moves its sums to the totals. The last row moves them back.
    pub fn end_row(&self, row: Val<'b>) {
        let cx = self.cx;
        let (first, end) = self.rows;
        let done = row + 1 - self.rows.0;
        for (place, totals) in self.sums.iter().filter_map(|sum| Some((sum.place, sum.totals?))) {
            let is_end = done.floor_mod(SPAN).eq(0) | (row + 1).eq(end);
            cx.b.when(is_end & (end - first).gt(SPAN), || {
                Sweep::plain(self.len).all(cx, |step| {
                    let place = place.at(step.first);
                    let totals = totals.at(step.first);
                    let has_earlier = step.tail.map_or(done.gt(SPAN), |tail| tail & done.gt(SPAN));
                    let total = totals.load_masked(cx.lanes, Some(has_earlier))
                        + place.load_masked(cx.lanes, step.tail).to(Scalar::F64);
                    totals.store_masked(total, step.tail);
                    let left = (row + 1).eq(end).select(total.to(Scalar::F32), 0.0);
                    place.store_masked(left, step.tail);
                });
            });
        }
    }
}
