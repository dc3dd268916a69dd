//! The map skeleton: each element of the results is computed by itself.

use opweld_ir::Buffer;
use opweld_ir::kernel::Scalar;

use super::sweep::Sweep;
use super::writer::{Destination, Writer};
use crate::schedule::emit::transpose::Turned;
use crate::schedule::{Skeleton, Stage, Task};

/// The elements in a tile.
const TILE: i64 = 1024;

pub(super) fn schedule(task: Task) -> Stage {
    let count = task.body.ty(task.body.outputs()[0].1).count();
    // A vector of narrow results fills a line, where there are registers enough for its arithmetic.
    let is_narrow =
        task.body.outputs().iter().all(|(_, value)| task.body.ty(*value).dtype.bytes() <= 2);
    let fills_line = is_narrow && task.machine.vector_bytes == Buffer::ALIGNMENT;
    let lanes = task.lanes(if fills_line { Scalar::I16 } else { Scalar::F32 });
    task.stage(Skeleton::Map, lanes, |cx| {
        let (sweep, cost) =
            Sweep::fitted(cx, &count, |cx, offset| cx.point(None).store_all(offset));
        if let Some(turned) = Turned::cheaper_than(cx, cost) {
            return turned.emit(cx);
        }
        let cx = &cx.interleaved(sweep.run());
        let writer = Writer::new(cx, 0..task.body.outputs().len());
        let (first, end) = cx.tiles();
        let stretch = (first * TILE, (end * TILE).min(cx.size(&count)));
        writer.write(&sweep, stretch, &Destination { origin: 0.into(), stretch }, |step| {
            cx.point(step.tail).reading_ahead()
        });
        writer.finish();
        count.ceil_div(TILE)
    })
}
