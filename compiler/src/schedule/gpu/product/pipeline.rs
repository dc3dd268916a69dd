//! The main loop of a product: a block multiplies one stage of tiles while the next ones arrive.

use itertools::Itertools;
use opweld_ir::Size;
use opweld_ir::kernel::Val;

use super::engine::{Engine, Sums, Tiling};
use super::format::Format;
use super::hopper::Roles;
use super::staging::{Pending, Source};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;

/// A tile takes this much of each row of the left operand: one line of the cache.
pub(super) const DEPTH_BYTES: i64 = 128;

/// The shared memory that a block can have on every GPU. An H100 has room for two such blocks.
const SHARED_BYTES: i64 = 99 << 10;

/// The MX blocks in a tile's part of a row.
const BLOCKS: i64 = DEPTH_BYTES / 32;

pub(super) struct Pipeline {
    /// The left operand and the right one, and then their blocks' scales if they have any.
    pub sources: Vec<Source>,
    pub format: Format,
    pub tiling: Tiling,
    /// Present if warpgroups multiply.
    pub roles: Option<Roles>,
}

/// A tile of the result, and the steps along the depth that it takes in one part of the sum.
pub(super) struct Job<'b> {
    pub matrix: Size,
    pub corner: [Val<'b>; 2],
    pub part: Val<'b>,
    pub steps: Range<'b>,
}

impl Pipeline {
    /// The rows or columns, and the depth, of the tiles of one source.
    pub fn extent(&self, number: usize) -> [i64; 2] {
        let depth = if number < 2 { DEPTH_BYTES / self.format.bytes() } else { BLOCKS };
        [[self.tiling.rows, self.tiling.columns][number % 2], depth]
    }

    pub fn stage_bytes(&self) -> i64 {
        let sources = self.sources.iter().enumerate();
        sources.map(|(number, source)| source.bytes(self.extent(number))).sum()
    }

    pub fn cluster(&self) -> i64 {
        self.roles.map_or(1, |roles| roles.cluster)
    }

    /// Gives `finish` the sums of each job that falls to this block, of `count` that `job` numbers.
    pub fn run<'b>(
        &self,
        cx: &Emitter<'b>,
        count: &Size,
        job: impl Fn(Val<'b>) -> Job<'b>,
        finish: impl FnOnce(&Engine<'_, 'b>, &Job<'b>, Sums<'b>),
    ) {
        if let Some(roles) = self.roles {
            return self.run_persistently(cx, roles, count, job, finish);
        }
        let job = job(cx.tile());
        let (engine, sums) = self.run_in_lockstep(cx, &job);
        finish(&engine, &job, sums);
    }

    /// Copies run ahead by themselves. Anything else waits in registers, and so is one tile ahead.
    fn stages(&self) -> i64 {
        if self.sources.iter().any(|source| source.is_copied) {
            (SHARED_BYTES / self.stage_bytes()).min(4)
        } else {
            2
        }
    }

    /// Every thread both fetches and multiplies.
    fn run_in_lockstep<'e, 'b>(
        &self,
        cx: &'e Emitter<'b>,
        job: &Job<'b>,
    ) -> (Engine<'e, 'b>, Sums<'b>) {
        let b = cx.b;
        let &Job { ref matrix, corner, steps: (first, end), .. } = job;
        let stages = self.stages();
        let sources = || self.sources.iter().enumerate();
        let tiles = sources()
            .map(|(number, source)| source.tile(cx, self.extent(number), stages))
            .collect_vec();
        let fetch = |step: Val<'b>, stage: Val<'b>, is_copied: bool| {
            let chosen = sources().filter(|(_, source)| source.is_copied == is_copied);
            let one = |(number, source): (usize, &Source)| {
                let tile = tiles[number].stage(stage);
                let corner = [corner[number % 2], step * tiles[number].depth];
                source.fetch(cx, self.tiling.threads, tile, matrix, corner, step.lt(end))
            };
            chosen.map(one).collect::<Pending>()
        };
        let copy = |step, stage| {
            fetch(step, stage, true).store();
            b.commit_copies();
        };
        b.repeat(0, stages - 1, 1, |stage| {
            copy(first + stage, stage);
            fetch(first + stage, stage, false).store();
        });

        let engine = Engine::new(cx, self.format, self.tiling, [tiles[0], tiles[1]]);
        let ready = b.variable(b.index(0));
        let free = b.variable(b.index(stages - 1));
        let sums = engine.carry(engine.zeros(), (first, end, 1), |sums, step| {
            b.await_copies(stages as usize - 2);
            b.barrier();
            let stage = ready.get();
            let later = step + (stages - 1);
            let room = free.get();
            let pending = fetch(later, room, false);
            let tiles = tiles.iter().map(|tile| tile.stage(stage)).collect_vec();
            let sums = engine.multiply(sums, &tiles, &|| copy(later, room));
            pending.store();
            free.set(stage);
            ready.set(stage.eq(stages - 1).select(b.index(0), stage + 1));
            sums
        });
        (engine, sums)
    }
}
