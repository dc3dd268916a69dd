//! Scatters. A thread owns a band of one column of the result, and goes through all the indices for
//! those that fall in it. So no two threads meet, and each entry gets its updates in order.

use opweld_ir::{Size, Update, Value};

use super::THREADS;
use crate::schedule::scatter::Scatter;
use crate::schedule::{Skeleton, Stage, Task};

/// Enough threads to fill a GPU. More would only read the indices more often.
const WANTED_THREADS: i64 = 1 << 16;

pub(super) fn schedule(task: Task, value: Value, axis: usize, update: Update) -> Stage {
    let scatter = Scatter::of(task.body, value, axis, update);
    let Scatter { outer, len, width, .. } = &scatter;
    let bands = Size::from(WANTED_THREADS).floor_div(outer * width).minimum(len).maximum(1);
    let (all_bands, height) = (outer * &bands, len.ceil_div(&bands));

    task.gpu_stage(Skeleton::Scatter, THREADS, 1, |cx| {
        let thread = cx.tile() * THREADS + cx.b.thread();
        let (band, column) = cx.split(thread, &all_bands, width);
        let (matrix, band) = cx.split(band, outer, &bands);
        let (matrix, column) = (cx.uniform(matrix, outer), cx.uniform(column, width));
        let top = band * cx.size(&height);
        let bottom = (top + cx.size(&height)).min(cx.size(len));
        let offset = |line| (&matrix * len + cx.uniform(line, len)) * width + &column;
        let place = |line| cx.result(0).at(cx.size(&offset(line)));
        cx.b.when(thread.lt(cx.size(&(&all_bands * width))), || {
            cx.b.repeat(top, bottom, 1, |line| {
                place(line).store(scatter.initial(cx.point(None), &offset(line)))
            });
            scatter.each_index(cx, &matrix, (top, bottom), |line, updates| {
                scatter.apply(cx, &(updates + &column), place(line), 1, None)
            });
        });
        (&all_bands * width).ceil_div(THREADS)
    })
}
