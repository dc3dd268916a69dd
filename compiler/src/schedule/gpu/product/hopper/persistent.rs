//! The main loop of a product on warpgroups. Blocks stay, so the producer fetches the next tile's
//! operands during this one's epilogue.
//!
//! ```text
//! for each of this block's tiles:
//!     producer: for each step along the inner axis: fill a stage
//!     consumer: for each step: start its stage's product; wait for the one before, and release its stage
//!               wait for the last product; run the epilogue
//! ```

use opweld_ir::Size;
use opweld_ir::kernel::{HopperEffect, MmaFormat, Val};

use super::{InFlight, Ring, Roles};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::gpu::product::engine::{Engine, Sums};
use crate::schedule::gpu::product::pipeline::{Job, Pipeline};

/// What an H100 gives a block, less the barriers and the room in which each warp's sums wait.
const RING_BYTES: i64 = (227 - 23) << 10;

const MOST_STAGES: i64 = 8;

impl Pipeline {
    /// See [`Pipeline::run`]. Each block of a cluster has its own rows of the cluster's tile.
    pub fn run_persistently<'b>(
        &self,
        cx: &Emitter<'b>,
        roles: Roles,
        count: &Size,
        job: impl Fn(Val<'b>) -> Job<'b>,
        finish: impl FnOnce(&Engine<'_, 'b>, &Job<'b>, Sums<'b>),
    ) {
        let b = cx.b;
        let wanted = cx.task.knobs.get("stages", MOST_STAGES, [2, 3, 4, 6]);
        let stages = wanted.min(RING_BYTES / self.stage_bytes());
        let ring = Ring::new(cx, roles, &self.sources, |position| self.extent(position), stages);
        let first = cx.tile().floor_div(roles.cluster);
        let clusters = b.blocks().floor_div(roles.cluster);
        let own_job = |number| {
            let mut job = job(number);
            job.corner[0] = job.corner[0] + (cx.tile() & (roles.cluster - 1)) * self.tiling.rows;
            job
        };

        let produce = |number| {
            let Job { matrix, corner, steps, .. } = own_job(number);
            b.repeat(steps.0, steps.1, 1, |step| {
                let corner =
                    |position: usize| [corner[position % 2], step * self.extent(position)[1]];
                ring.fill(&matrix, corner, b.index(0).eq(0));
            });
        };
        let consume = |number| {
            let job = own_job(number);
            let engine = Engine::new(cx, self.format, self.tiling, [ring.tiles[0], ring.tiles[1]]);
            let sums = match self.format.mma {
                Some(MmaFormat::E4M3 | MmaFormat::E5M2) => sum_apart(&engine, &ring, job.steps),
                _ => sum_in_place(&engine, &ring, job.steps),
            };
            finish(&engine, &job, sums);
        };
        roles.split(
            cx,
            &[&ring],
            || b.repeat(first, cx.size(count), clusters, |number| b.afresh(|| produce(number))),
            || b.repeat(first, cx.size(count), clusters, |number| b.afresh(|| consume(number))),
        );
    }
}

/// One product is always queued behind the one that runs.
fn sum_in_place<'b>(
    engine: &Engine<'_, 'b>,
    ring: &Ring<'_, 'b>,
    (first, end): Range<'b>,
) -> Sums<'b> {
    let b = engine.cx.b;
    let sums = b.variable(InFlight::of(&engine.zeros()).0);
    b.repeat(first, end, 1, |step| {
        let tiles = ring.acquire();
        sums.set(engine.start(Some(InFlight(sums.get())), tiles[0], tiles[1]).0);
        b.hopper(HopperEffect::AwaitProducts(1), &[]);
        ring.release_if(step.gt(first));
    });
    let sums = InFlight(sums.get()).awaited(0);
    ring.release_if(first.lt(end));
    sums
}

/// The tensor cores keep few bits of a sum of FP8 products. While one consumer adds a stage's in f32,
/// the other's product runs.
fn sum_apart<'b>(
    engine: &Engine<'_, 'b>,
    ring: &Ring<'_, 'b>,
    (first, end): Range<'b>,
) -> Sums<'b> {
    engine.carry(engine.zeros(), (first, end, 1), |sums, _| {
        let sums = engine.add_codes(sums, &ring.acquire());
        ring.release();
        sums
    })
}
