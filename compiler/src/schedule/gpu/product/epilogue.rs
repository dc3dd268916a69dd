//! Finishes a tile of sums. They pass through shared memory, so that the epilogue is written once,
//! and its loads and stores are whole vectors in the order of the result.

use itertools::Itertools;
use opweld_ir::kernel::{HopperEffect, Pointer, Val, WARP};
use opweld_ir::{Size, Value};

use super::engine::{Engine, Share, Sums, Tiling};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::vectors::{MOST_LANES, store_all};

/// What a row has to spare, so that the rows which a warp writes together are in different banks.
const SKEW: i64 = 8;

/// The vectors that a thread finishes at a time.
const TOGETHER: i64 = 4;

/// The columns that a warp finishes at a time, if it does so alone: two sectors of half floats.
const STRIP: i64 = 32;

/// Sums, each with its offset in the result and whether it is in range.
pub(super) type Vectors<'b> = Vec<(Val<'b>, Size, Val<'b>)>;

/// A tile of one of the result's matrices, which are `m` by `n`.
pub(super) struct Finished<'a, 'b> {
    pub matrix: &'a Size,
    pub m: &'a Size,
    pub n: &'a Size,
    pub corner: [Val<'b>; 2],
}

/// Gives `visit` the sums of a tile, a few vectors at a time.
pub(super) fn finish<'b>(
    engine: &Engine<'_, 'b>,
    sums: Sums<'b>,
    tile: &Finished<'_, 'b>,
    visit: impl FnOnce(Vectors<'b>),
) {
    if engine.is_of_warpgroups {
        return finish_by_warps(engine, sums, tile, visit);
    }
    // They take the place of the operands.
    let Engine { cx, format, tiling, .. } = *engine;
    let room = cx.reused_scratch(format.wide(), tiling.rows * (tiling.columns + SKEW));
    let waiting = Waiting { sums: room, tiling, together: TOGETHER };
    cx.b.await_copies(0);
    cx.b.barrier();
    waiting.put([engine.rows, engine.columns], &sums);
    cx.b.barrier();
    waiting.each(cx, tile, visit);
}

/// The stages are being filled again, so each warp has a little room of its own, for a strip of its rows.
fn finish_by_warps<'b>(
    engine: &Engine<'_, 'b>,
    sums: Sums<'b>,
    tile: &Finished<'_, 'b>,
    visit: impl FnOnce(Vectors<'b>),
) {
    let Engine { cx, format, tiling, rows, columns, .. } = *engine;
    let b = cx.b;
    let stride = STRIP + SKEW;
    let room = cx.scratch(format.wide(), tiling.rows * stride).at(rows.origin * stride);
    let height = tiling.rows * WARP / tiling.threads;
    let own = Tiling { rows: height, columns: STRIP, threads: WARP, ..tiling };
    // The other strips are still in registers.
    let together = if tiling.columns > 128 { MOST_LANES / cx.lanes as i64 } else { TOGETHER };
    let waiting = Waiting { sums: room, tiling: own, together };
    let count = columns.count * STRIP / tiling.columns;
    let shares = [Share { first: rows.first - rows.origin, ..rows }, Share { count, ..columns }];

    let [top, left] = tile.corner;
    b.repeat(0, (cx.size(tile.n) - left).min(tiling.columns), STRIP, |skipped| {
        // Registers cannot be indexed, and the epilogue is too long to unroll.
        for strip in 0..tiling.columns / STRIP {
            let of_row = |row: &Vec<_>| row[(strip * count) as usize..][..count as usize].to_vec();
            let sums = sums.iter().map(of_row).collect();
            b.when(skipped.eq(strip * STRIP), || waiting.put(shares, &sums));
        }
        b.hopper(HopperEffect::WarpBarrier, &[]);
        waiting.each(cx, &Finished { corner: [top + rows.origin, left + skipped], ..*tile }, visit);
        b.hopper(HopperEffect::WarpBarrier, &[]);
    });
}

/// Sums that wait in shared memory, for the threads of a block or of a warp.
struct Waiting<'b> {
    sums: Pointer<'b>,
    tiling: Tiling,
    /// The most vectors that a thread finishes at a time.
    together: i64,
}

impl<'b> Waiting<'b> {
    fn put(&self, [rows, columns]: [Share<'b>; 2], sums: &Sums<'b>) {
        let run = columns.run as usize;
        let stride = self.tiling.columns + SKEW;
        for (row, sums) in rows.positions().zip(sums) {
            for (column, sums) in columns.positions().step_by(run).zip(sums.chunks(run)) {
                let place = self.sums.at(row.0 * stride + column.0).at(row.1 * stride + column.1);
                place.store(Val::vector(sums));
            }
        }
    }

    fn each(&self, cx: &Emitter<'b>, tile: &Finished<'_, 'b>, visit: impl FnOnce(Vectors<'b>)) {
        let Tiling { rows, columns, threads, .. } = self.tiling;
        let lanes = cx.lanes as i64;
        let across = columns / lanes;
        let thread = cx.b.thread() & (threads - 1);
        let step = threads / across;
        let own = (thread & (across - 1)) * lanes;
        let count = (rows / step).clamp(1, self.together);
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
