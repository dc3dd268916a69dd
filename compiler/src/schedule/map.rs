//! The map skeleton: each element of the results is computed by itself.

use opweld_ir::Size;
use opweld_ir::kernel::{Scalar, Val};

use super::emitter::Emitter;
use super::sweep::Sweep;
use super::{Skeleton, Stage, Task};
use crate::cost;

/// The elements in a tile.
const TILE: i64 = 1024;

pub(super) fn schedule(task: Task) -> Stage {
    let count = task.body.ty(task.body.outputs()[0].1).count();
    task.stage(Skeleton::Map, task.lanes(Scalar::F32), |cx| {
        let (sweep, _) =
            Sweep::fitted(cx, &count, |cx, offset| cx.point(None).store_all(offset, None));
        let streaming = sweep.stays_aligned(cx).then(|| is_streaming(cx));
        let (first, end) = cx.tiles();
        sweep.over(cx, first * TILE, (end * TILE).min(cx.size(&count)), |step| {
            cx.point(step.tail).store_all(&step.index, streaming)
        });
        finish_streaming(cx, streaming);
        count.ceil_div(TILE)
    })
}

/// Whether the results are too large to be worth caching.
pub(super) fn is_streaming<'b>(cx: &Emitter<'b>) -> Val<'b> {
    let bytes = cx
        .body
        .outputs()
        .iter()
        .fold(Size::default(), |bytes, (_, value)| bytes + cost::bytes(cx.body.ty(*value)));
    cx.size(&bytes).ge(cx.task.machine.streaming_bytes)
}

pub(super) fn finish_streaming<'b>(cx: &Emitter<'b>, streaming: Option<Val<'b>>) {
    if let Some(streaming) = streaming {
        cx.b.when(streaming, || cx.b.fence());
    }
}
