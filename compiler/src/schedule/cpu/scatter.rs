//! Scatters. A tile owns a band of the result, and goes through all the indices for those that
//! fall in it. So no two threads meet, and each entry gets its updates in order.

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Size, Update, Value};
use opweld_runtime::plan::THREADS;

use super::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::scalar;
use crate::schedule::{Skeleton, Stage, Task};

use crate::schedule::emit::scatter::{Scatter, updated_operand};

impl Scatter {
    /// Goes through the indices in order, and visits each that falls in the band, with the line of
    /// the result that it names and the offset of its line of updates.
    fn each_index<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &Size,
        (top, bottom): Range<'b>,
        visit: impl FnOnce(Val<'b>, Size),
    ) {
        cx.b.repeat(0, cx.size(&self.count), 1, |position| {
            let position = cx.uniform(position, &self.count);
            let line = self.line(cx.point(None), &position);
            cx.b.when(line.ge(top) & line.lt(bottom), || {
                visit(line, (matrix * &self.count + &position) * &self.width)
            });
        });
    }

    /// Applies the updates at `offset` to so many `lanes` of the result at `place`.
    fn apply<'b>(
        &self,
        cx: &Emitter<'b>,
        offset: &Size,
        place: Pointer<'b>,
        lanes: usize,
        tail: Option<Val<'b>>,
    ) {
        let dtype = cx.body.ty(self.value).dtype;
        let mut new = self.updates(cx.point(tail), offset);
        new = if lanes == 1 { new.lane(0) } else { new.splat(lanes) };
        if let Some(op) = self.update.op() {
            let old = scalar::decode(place.load_masked(lanes, tail), dtype);
            new = scalar::binary(op, old, new, dtype);
        }
        place.store_masked(scalar::encode(new, dtype), tail);
    }
}

pub(super) fn schedule(task: Task, value: Value, axis: usize, update: Update) -> Stage {
    let (body, scatter) = (task.body, Scatter::of(task.body, value, axis, update));
    let Scatter { outer, len, width, .. } = &scatter;
    let bands = Size::symbol(THREADS).ceil_div(outer.maximum(1)).maximum(1);

    task.stage(Skeleton::Scatter, task.lanes(Scalar::F32), |cx| {
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |tile| {
            let number = cx.uniform(tile.floor_div(cx.size(&bands)), outer);
            let band = tile.floor_mod(cx.size(&bands));
            let [top, bottom] =
                [band, band + 1].map(|band| (band * cx.size(len)).floor_div(cx.size(&bands)));
            let (matrix, stride) = (len * width, cx.size(width));
            let result = cx.result(0).at(cx.size(&(&number * &matrix)));
            let copied = match updated_operand(body) {
                Some(operand) => cx.operand(operand).is(cx.result(0)).select(top, bottom),
                None => bottom,
            };
            Sweep::ragged(&matrix).over(cx, top * stride, copied * stride, |step| {
                let old = scatter.initial(cx.point(step.tail), &(&number * &matrix + &step.index));
                result.at(step.first).store_masked(old.splat(cx.lanes), step.tail);
            });
            scatter.each_index(cx, &number, (top, bottom), |line, updates| match *width == 1 {
                true => scatter.apply(cx, &updates, result.at(line), 1, None),
                false => Sweep::plain(width).all(cx, |step| {
                    let place = result.at(line * stride + step.first);
                    scatter.apply(cx, &(&updates + &step.index), place, cx.lanes, step.tail)
                }),
            });
        });
        outer * &bands * width.minimum(1)
    })
}
