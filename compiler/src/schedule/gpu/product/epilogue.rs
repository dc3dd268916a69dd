//! Finishes a tile of sums. They pass through shared memory, so that the epilogue is written once,
//! and its loads and stores are whole vectors in the order of the result.

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Val};
use opweld_ir::{Size, Value};

use super::engine::{Engine, Sums, Tiling};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::vectors::store_all;

/// What a row has to spare, so that the rows which a warp writes together are in different banks.
const SKEW: i64 = 8;

/// The vectors that a thread finishes at a time.
const TOGETHER: i64 = 4;

/// Sums, each with its offset in the result and whether it is in range.
pub(super) type Vectors<'b> = Vec<(Val<'b>, Size, Val<'b>)>;

/// A tile of one of the result's matrices, which are `m` by `n`.
pub(super) struct Finished<'a, 'b> {
    pub matrix: &'a Size,
    pub m: &'a Size,
    pub n: &'a Size,
    pub corner: [Val<'b>; 2],
}

/// Sums that wait in shared memory.
pub(super) struct Waiting<'b> {
    sums: Pointer<'b>,
    tiling: Tiling,
}

impl<'b> Waiting<'b> {
    /// They take the place of the operands.
    pub fn new(cx: &Emitter<'b>, engine: &Engine<'_, 'b>, sums: Sums<'b>) -> Self {
        let tiling = engine.tiling;
        let run = engine.columns.run as usize;
        let stride = tiling.columns + SKEW;
        let start = cx.reused_scratch(engine.format.wide(), tiling.rows * stride);
        cx.b.await_copies(0);
        cx.b.barrier();
        for (row, sums) in engine.rows.positions().zip(sums) {
            for (column, sums) in engine.columns.positions().step_by(run).zip(sums.chunks(run)) {
                start
                    .at(row.0 * stride + column.0)
                    .at(row.1 * stride + column.1)
                    .store(Val::vector(sums));
            }
        }
        cx.b.barrier();
        Self { sums: start, tiling }
    }

    /// Visits a few vectors at a time.
    pub fn each(&self, cx: &Emitter<'b>, tile: &Finished<'_, 'b>, visit: impl FnOnce(Vectors<'b>)) {
        let Tiling { rows, columns, threads, .. } = self.tiling;
        let lanes = cx.lanes as i64;
        let across = columns / lanes;
        let thread = cx.b.thread();
        let step = threads / across;
        let own = (thread & (across - 1)) * lanes;
        let count = (rows / step).clamp(1, TOGETHER);
        let column = tile.corner[1] + own;
        let place = cx.vector(column.floor_div(lanes), tile.n);
        let height = (cx.size(tile.m) - tile.corner[0]).min(rows);
        cx.b.repeat(0, height, count * step, |skipped| {
            let vector = |slot| {
                let row = skipped + thread.floor_div(across) + slot * step;
                let is_wanted = row.lt(height) & column.lt(cx.size(tile.n));
                let sums = self
                    .sums
                    .at(row * (columns + SKEW) + own)
                    .load_masked(cx.lanes, Some(is_wanted));
                (
                    sums,
                    (tile.matrix * tile.m + cx.uniform(tile.corner[0] + row, tile.m)) * tile.n
                        + &place,
                    is_wanted,
                )
            };
            visit((0..count).map(vector).collect());
        });
    }
}

/// Runs the epilogue of `value` on vectors of its sums.
pub(super) fn store<'b>(cx: &Emitter<'b>, value: Value, vectors: Vectors<'b>) {
    let place = |(sums, offset, is_wanted)| {
        let mut point = cx.point_if(is_wanted);
        point.give(value, scalar::round(sums, cx.body.ty(value).dtype));
        (point, offset)
    };
    store_all(cx, &mut vectors.into_iter().map(place).collect_vec());
}

/// Stores the sums of a part as they are, laid out as the result is.
pub(super) fn set_aside<'b>(cx: &Emitter<'b>, place: Pointer<'b>, vectors: &Vectors<'b>) {
    for (sums, offset, is_wanted) in vectors {
        place.at(cx.first_of(offset)).store_masked(*sums, Some(*is_wanted));
    }
}
