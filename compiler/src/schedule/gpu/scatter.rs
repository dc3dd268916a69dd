//! Scatters. A thread owns a band of one column of the result, and goes through all the indices for
//! those that fall in it. So no two threads meet, and each entry gets its updates in order.

use opweld_ir::{Size, Update, Value};

use super::THREADS;
use crate::schedule::{Skeleton, Stage, Task, scalar};

/// Enough threads to fill a GPU. More would only read the indices more often.
const WANTED_THREADS: i64 = 1 << 16;

pub(super) fn schedule(task: Task, value: Value, axis: usize, update: Update) -> Stage {
    let (body, node) = (task.body, task.body.node(value));
    let &[x, indices, updates] = &node.args[..] else {
        unreachable!("a scatter has three operands")
    };
    let (shape, dtype, count) = (&node.ty.shape, node.ty.dtype, body.ty(indices).count());
    let (outer, len, width) =
        (Size::product(&shape[..axis]), &shape[axis], Size::product(&shape[axis + 1..]));
    let gathered = [&shape[..axis], &body.ty(indices).shape, &shape[axis + 1..]].concat();
    let bands = Size::from(WANTED_THREADS).floor_div(&outer * &width).minimum(len).maximum(1);
    let (all_bands, height) = (&outer * &bands, len.ceil_div(&bands));

    task.gpu_stage(Skeleton::Scatter, THREADS, 1, |cx| {
        let thread = cx.tile() * THREADS + cx.b.thread();
        let (band, column) = cx.split(thread, &all_bands, &width);
        let (matrix, band) = cx.split(band, &outer, &bands);
        let (matrix, column) = (cx.uniform(matrix, &outer), cx.uniform(column, &width));
        let top = band * cx.size(&height);
        let bottom = (top + cx.size(&height)).min(cx.size(len));
        let offset = |entry| (&matrix * len + cx.uniform(entry, len)) * &width + &column;
        let place = |entry| cx.result(0).at(cx.size(&offset(entry)));
        cx.b.when(thread.lt(cx.size(&(&all_bands * &width))), || {
            cx.b.repeat(top, bottom, 1, |entry| {
                place(entry)
                    .store(scalar::encode(cx.point(None).at_offset(x, &offset(entry)), dtype));
            });
            cx.b.repeat(0, cx.size(&count), 1, |position| {
                let (mut point, position) = (cx.point(None), cx.uniform(position, &count));
                let index = point.at_offset(indices, &position);
                let entry = point.checked(value, index, len);
                cx.b.when(entry.ge(top) & entry.lt(bottom), || {
                    let index = cx
                        .unflatten(&((&matrix * &count + &position) * &width + &column), &gathered);
                    let new = cx.point(None).broadcast_at(updates, &index);
                    let old = || scalar::decode(place(entry).load(1), dtype);
                    let new = update.op().map_or(new, |op| scalar::binary(op, old(), new, dtype));
                    place(entry).store(scalar::encode(new, dtype));
                });
            });
        });
        (&all_bands * &width).ceil_div(THREADS)
    })
}
