//! Stages in shared memory, which the producer fills in order and the consumers empty in order.
//!
//! Each stage has two barriers. A phase of `full` ends when its tiles have arrived, and one of `empty`
//! when every consumer warp of the cluster is done with them.
//!
//! ```text
//! producer: wait for empty; start the copies, which count towards full
//! consumer: wait for full; multiply; wait for the product; arrive at empty
//! ```

use itertools::izip;
use opweld_ir::Size;
use opweld_ir::kernel::{
    HopperEffect, PhaseBarrier, Pointer, Scalar, Val, Variable, WARP, WARPGROUP,
};

use super::Roles;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::product::shared::SharedTile;
use crate::schedule::gpu::product::staging::{Pending, Source};

pub(in crate::schedule::gpu::product) struct Ring<'a, 'b> {
    cx: &'a Emitter<'b>,
    roles: Roles,
    sources: &'a [Source],
    /// One for each source, at the first stage.
    pub tiles: Vec<SharedTile<'b>>,
    stages: i64,
    /// Those that are `full`, and then those that are `empty`.
    barriers: Pointer<'b>,
    /// The stage that this thread fills or acquires next, and how often it has gone round, modulo two.
    next: Variable<'b>,
    parity: Variable<'b>,
    /// The stage that it releases next.
    oldest: Variable<'b>,
}

impl<'a, 'b> Ring<'a, 'b> {
    /// `extent` gives that of each source's tiles, by its position. In a cluster, all blocks have the
    /// same tile of the second.
    pub fn new(
        cx: &'a Emitter<'b>,
        roles: Roles,
        sources: &'a [Source],
        extent: impl Fn(usize) -> [i64; 2],
        stages: i64,
    ) -> Self {
        let tile = |(position, source): (usize, &Source)| match source.operand.format {
            format if format.mma.is_some() => SharedTile::banded(
                cx,
                format.stored(),
                extent(position),
                source.is_along_depth,
                stages,
            ),
            _ => source.tile(cx, extent(position), stages),
        };
        let counter = || cx.b.variable(cx.b.integer(Scalar::I32, 0));
        Self {
            cx,
            roles,
            sources,
            tiles: sources.iter().enumerate().map(tile).collect(),
            stages,
            barriers: cx.scratch(Scalar::I64, 2 * stages),
            next: counter(),
            parity: counter(),
            oldest: counter(),
        }
    }

    fn full(&self, stage: Val<'b>) -> PhaseBarrier<'b> {
        PhaseBarrier(self.barriers.at(stage))
    }

    fn empty(&self, stage: Val<'b>) -> PhaseBarrier<'b> {
        PhaseBarrier(self.barriers.at(stage).at(self.stages))
    }

    fn uses_tma(&self) -> bool {
        self.sources.iter().any(|source| source.boxes.is_some())
    }

    fn uses_threads(&self) -> bool {
        self.sources.iter().any(|source| source.boxes.is_none())
    }

    pub(super) fn init(&self) {
        let fillers = i64::from(self.uses_tma()) + i64::from(self.uses_threads()) * WARPGROUP;
        let readers = self.roles.cluster * self.roles.consumer_threads() / WARP;
        for stage in (0..self.stages).map(|stage| self.cx.b.index(stage)) {
            self.full(stage).init(fillers);
            self.empty(stage).init(readers);
        }
    }

    fn after(&self, stage: Val<'b>) -> Val<'b> {
        stage.ne(self.stages - 1).select(stage + 1, 0)
    }

    /// Gives the next stage, and its parity.
    fn advance(&self) -> (Val<'b>, Val<'b>) {
        let stage = self.next.get();
        let parity = self.parity.get();
        self.next.set(self.after(stage));
        self.parity.set(stage.eq(self.stages - 1).select(parity ^ 1, parity));
        (stage.to(Scalar::I64), parity)
    }

    /// The phase before a barrier's first counts as ended, so the first round does not wait.
    fn await_room(&self) -> Val<'b> {
        let (stage, parity) = self.advance();
        self.empty(stage).await_phase(parity ^ 1);
        stage
    }

    /// For the producer. `corner` gives that of each source's tile, by its position. Those that are
    /// not wanted are past the end of the matrix.
    pub fn fill(&self, matrix: &Size, corner: impl Fn(usize) -> [Val<'b>; 2], is_wanted: Val<'b>) {
        let Self { cx, roles, .. } = *self;
        let b = cx.b;
        let always = b.index(0).eq(0);
        // Only threads that a phase waits for may wait for one, or they could miss it.
        let is_leader = if roles.uses_only_tma() { always } else { roles.is_leader(b) };
        b.when(if self.uses_threads() { always } else { is_leader }, || {
            let stage = self.await_room();
            if self.uses_tma() {
                b.when(is_leader, || self.copy_boxes(stage, matrix, &corner));
            }
            if self.uses_threads() {
                self.fetch_with_threads(stage, matrix, &corner, is_wanted);
            }
        });
    }

    fn copy_boxes(&self, stage: Val<'b>, matrix: &Size, corner: impl Fn(usize) -> [Val<'b>; 2]) {
        let all = || izip!(0.., self.sources, &self.tiles);
        let copied = all().filter(|(_, source, _)| source.boxes.is_some());
        let full = self.full(stage);
        full.arrive_expecting(
            copied.map(|(_, source, tile)| source.bytes([tile.outer, tile.depth])).sum(),
        );
        for (position, source, tile) in all() {
            let Some(boxes) = &source.boxes else { continue };
            let sharers = if position == 1 { self.roles.cluster } else { 1 };
            boxes.copy(
                self.cx,
                source,
                tile.stage(stage),
                (matrix, corner(position)),
                full,
                sharers,
            );
        }
    }

    fn fetch_with_threads(
        &self,
        stage: Val<'b>,
        matrix: &Size,
        corner: impl Fn(usize) -> [Val<'b>; 2],
        is_wanted: Val<'b>,
    ) {
        let own =
            izip!(0.., self.sources, &self.tiles).filter(|(_, source, _)| source.boxes.is_none());
        let fetch = |(position, source, tile): (usize, &Source, &SharedTile<'b>)| {
            source.fetch(self.cx, WARPGROUP, tile.stage(stage), matrix, corner(position), is_wanted)
        };
        own.map(fetch).collect::<Pending>().store();
        if self.uses_thread_copies() {
            self.full(stage).expect_copies();
        }
        self.full(stage).arrive_if(self.cx.b.index(0).eq(0));
    }

    fn uses_thread_copies(&self) -> bool {
        self.sources.iter().any(|source| source.is_copied && source.boxes.is_none())
    }

    /// The producer outlasts its own copies, and the arrivals from other blocks.
    pub(super) fn drain(&self) {
        let b = self.cx.b;
        if self.uses_thread_copies() {
            b.commit_copies();
            b.await_copies(0);
        }
        if self.roles.cluster > 1 {
            b.repeat(0, self.stages, 1, |_| _ = self.await_room());
        }
    }

    /// For a consumer: waits for the next stage, and gives its tiles.
    pub fn acquire(&self) -> Vec<SharedTile<'b>> {
        let (stage, parity) = self.advance();
        self.full(stage).await_phase(parity);
        if self.uses_threads() {
            self.cx.b.hopper(HopperEffect::FenceAsync, &[]);
        }
        self.tiles.iter().map(|tile| tile.stage(stage)).collect()
    }

    /// Hands back the oldest stage that this warp holds. Its products must have been awaited.
    pub fn release(&self) {
        self.release_if(self.cx.b.index(0).eq(0));
    }

    pub fn release_if(&self, condition: Val<'b>) {
        let b = self.cx.b;
        let stage = self.oldest.get();
        self.oldest.set(condition.select(self.after(stage), stage));
        let empty = self.empty(stage.to(Scalar::I64));
        let lane = b.thread() & (WARP - 1);
        b.hopper(HopperEffect::WarpBarrier, &[]);
        match self.roles.cluster {
            1 => empty.arrive_if(condition & lane.eq(0)),
            blocks => empty.arrive_in_block_if(lane, condition & lane.lt(blocks)),
        }
    }
}
