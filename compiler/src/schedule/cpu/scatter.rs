//! Scatters. A tile owns a band of the result, and goes through all the indices for those that
//! fall in it. So no two threads meet, and each entry gets its updates in order.
//!
//! ```text
//! for each tile (a matrix, a band of its lines):
//!     copy the band's first values, unless the result is its operand's memory
//!     for each index whose line is in the band: apply that line of updates
//! ```

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, Size, Update, Value};
use opweld_runtime::plan::THREADS;

use super::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, Spread};
use crate::schedule::emit::passes::Array;
use crate::schedule::emit::scalar;
use crate::schedule::{Skeleton, Stage, Task};

use crate::schedule::emit::scatter::{Scatter, updated_operand};

/// The indices of single elements that are computed at a time: 3 KB, with their updates.
const BATCH: i64 = 256;
/// The updates in a round of the loop that applies them, whose own count and jump would be a third of it.
const UNROLL: i64 = 4;

impl Scatter {
    /// Applies the updates of `matrix` that fall in a band of it, a line at a time.
    fn update_lines<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &Size,
        result: Pointer<'b>,
        (top, bottom): Range<'b>,
    ) {
        cx.b.repeat(0, cx.size(&self.count), 1, |position| {
            let position = cx.uniform(position, &self.count);
            let line = self.line(cx.point(None), &position);
            let before = (matrix * &self.count + &position) * &self.width;
            cx.b.when(line.ge(top) & line.lt(bottom), || {
                Sweep::plain(&self.width).all(cx, |step| {
                    let updates = self.updates(cx.point(step.tail), &(&before + &step.index));
                    let place = result.at(line * cx.size(&self.width) + step.first);
                    self.apply(cx, updates.splat(cx.lanes), place, step.tail);
                });
            });
        });
    }

    /// The same where a line is one element. Indices and updates are still computed as vectors.
    fn update_elements<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &Size,
        result: Pointer<'b>,
        band: Range<'b>,
    ) {
        let dtype = cx.body.ty(self.value).dtype;
        let room = Size::from(BATCH + cx.lanes as i64);
        let (sweep, _) = Sweep::fitted(cx, &self.count, |cx, positions| {
            self.lines(cx.point(None), positions);
            self.updates(cx.point(None), positions);
        });
        cx.b.repeat(0, cx.size(&self.count), BATCH, |start| {
            let end = (start + BATCH).min(cx.size(&self.count));
            let lines = Array::new(cx, DType::I64, &room, start);
            let updates = Array::new(cx, dtype, &room, start);
            sweep.over(cx, start, end, |step| {
                lines.store(
                    step.first,
                    self.lines(cx.point(step.tail), &step.index).splat(cx.lanes),
                    None,
                );
                let offset = matrix * &self.count + &step.index;
                updates.store(
                    step.first,
                    self.updates(cx.point(step.tail), &offset).splat(cx.lanes),
                    None,
                );
            });
            // No band has these, so the last round can be whole.
            lines.store(end, cx.b.index(-1).splat(UNROLL as usize), None);
            cx.b.repeat(start, end, UNROLL, |first| {
                // A load that follows a store may have to wait for that store's address.
                let own_lines = (0..UNROLL).map(|step| lines.load(first + step, 1, None));
                for (step, line) in (0..UNROLL).zip(own_lines.collect_vec()) {
                    let position = first + step;
                    let is_own = cx.is_between(Spread::Uniform(line), band);
                    cx.b.when(is_own, || {
                        self.apply(cx, updates.load(position, 1, None), result.at(line), None)
                    });
                }
            });
        });
    }

    fn apply<'b>(
        &self,
        cx: &Emitter<'b>,
        updates: Val<'b>,
        place: Pointer<'b>,
        tail: Option<Val<'b>>,
    ) {
        let dtype = cx.body.ty(self.value).dtype;
        let mut new = updates;
        if let Some(op) = self.update.op() {
            let old = scalar::decode(place.load_masked(updates.lanes(), tail), dtype);
            new = scalar::binary(op, old, updates, dtype);
        }
        place.store_masked(scalar::encode(new, dtype), tail);
    }
}

pub(super) fn schedule(task: Task, value: Value, axis: usize, update: Update) -> Stage {
    let body = task.body;
    let scatter = Scatter::of(task.body, value, axis, update);
    let Scatter { outer, len, width, .. } = &scatter;
    let bands = Size::symbol(THREADS).ceil_div(outer.maximum(1)).maximum(1);

    task.stage(Skeleton::Scatter, task.lanes(Scalar::F32), |cx| {
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |tile| {
            let number = cx.uniform(tile.floor_div(cx.size(&bands)), outer);
            let band = tile.floor_mod(cx.size(&bands));
            let [top, bottom] =
                [band, band + 1].map(|band| (band * cx.size(len)).floor_div(cx.size(&bands)));
            let matrix = len * width;
            let stride = cx.size(width);
            let result = cx.result(0).at(cx.size(&(&number * &matrix)));
            let copied = match updated_operand(body) {
                Some(operand) => cx.operand(operand).is(cx.result(0)).select(top, bottom),
                None => bottom,
            };
            let (sweep, _) = Sweep::fitted(cx, &matrix, |cx, offset| {
                let number = cx.uniform(cx.tiles().0, outer);
                scatter.initial(cx.point(None), &(number * &matrix + offset));
            });
            sweep.in_any_part().over(cx, top * stride, copied * stride, |step| {
                let old = scatter.initial(cx.point(step.tail), &(&number * &matrix + &step.index));
                result.at(step.first).store_masked(old.splat(cx.lanes), step.tail);
            });
            if *width == 1 {
                scatter.update_elements(cx, &number, result, (top, bottom));
            } else {
                scatter.update_lines(cx, &number, result, (top, bottom));
            }
        });
        outer * &bands * width.minimum(1)
    })
}
