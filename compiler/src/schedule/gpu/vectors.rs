//! Where a thread's vectors are, and how wide.

use itertools::chain;
use opweld_ir::kernel::{Block, Builder, Val};
use opweld_ir::{Graph, Size};

use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Spread;
use crate::schedule::emit::point::Point;
use crate::schedule::{Skeleton, Stage, Task};

/// The most that a thread moves with one instruction.
pub(super) const VECTOR_BYTES: i64 = 16;

/// More lanes than this would only take registers.
pub(super) const MOST_LANES: i64 = 8;

/// The most kernel IR that unrolling may make.
const UNROLLED_VALUES: i64 = 400;

/// The bytes of an element of each operand and result that has about `count` of them or more.
pub(super) fn streams<'a>(body: &'a Graph, count: &Size) -> impl Iterator<Item = i64> + use<'a> {
    let results = body.outputs().iter().map(|(_, value)| value);
    let least = count.expected() / 2.0;
    let types = chain(body.inputs(), results).map(|&value| body.ty(value));
    types.filter(move |ty| ty.count().expected() >= least).map(|ty| ty.dtype.bytes() as i64)
}

/// The lanes that make one vector of the widest of those, so that a warp's accesses leave no gaps.
pub(super) fn full_lanes(body: &Graph, count: &Size) -> i64 {
    (VECTOR_BYTES / streams(body, count).max().unwrap_or(4)).min(MOST_LANES)
}

/// The most lanes up to `most` that divide `len`.
pub(super) fn lanes_dividing(len: &Size, most: i64) -> i64 {
    let mut candidates = (1..=most.ilog2()).rev().map(|power| 1 << power);
    candidates.find(|&lanes| len.exact_div(lanes).is_some()).unwrap_or(1)
}

impl Task<'_> {
    /// Builds a kernel. `emit` gives its number of blocks.
    pub(super) fn gpu_stage(
        self,
        skeleton: Skeleton,
        threads: i64,
        lanes: i64,
        emit: impl FnOnce(&Emitter) -> Size,
    ) -> Stage {
        self.clustered_stage(skeleton, [threads, 1], lanes, emit)
    }

    /// The same, for clusters of so many blocks.
    pub(super) fn clustered_stage(
        self,
        skeleton: Skeleton,
        [threads, cluster]: [i64; 2],
        lanes: i64,
        emit: impl FnOnce(&Emitter) -> Size,
    ) -> Stage {
        let block = Block {
            capability: self.machine.gpu().capability,
            threads: threads as usize,
            resident: 1,
            sizes: self.symbols.len(),
            cluster: cluster as usize,
        };
        self.stage_with(Builder::new(Some(block)), skeleton, lanes as usize, emit)
    }

    /// Looks at code that is then thrown away.
    pub(super) fn trial<T: Default>(self, lanes: i64, look: impl FnOnce(&Emitter) -> T) -> T {
        let mut found = T::default();
        self.gpu_stage(Skeleton::Map, 1, lanes, |cx| {
            found = look(cx);
            0.into()
        });
        found
    }

    /// How many copies of what `probe` writes can be unrolled: up to `most`, and a power of two.
    /// Long code has registers and latency enough of its own.
    pub(super) fn unrolling(self, lanes: i64, most: i64, probe: impl FnOnce(&Emitter)) -> i64 {
        let length = self.trial(lanes, |cx| {
            probe(cx);
            cx.b.values() as i64
        });
        1 << (UNROLLED_VALUES / length.max(1)).clamp(1, most).ilog2()
    }

    /// How far the accesses of `probe` are from following its [`Emitter::any_run`].
    pub(super) fn scattering(self, probe: impl FnOnce(&Emitter)) -> u32 {
        self.trial(2, |cx| {
            probe(cx);
            cx.penalty.get()
        })
    }
}

impl<'b> Emitter<'b> {
    /// The tile of this block.
    pub(super) fn tile(&self) -> Val<'b> {
        self.tiles().0
    }

    /// Any index below `len`, for a trial. With `is_run`, the lanes lie along it.
    pub(super) fn any_run(&self, len: &Size, is_run: bool) -> Size {
        self.name(if is_run { Spread::Consecutive } else { Spread::Uniform }(self.tile()), len)
    }

    /// How many vectors make up `len` elements.
    pub(super) fn vectors(&self, len: &Size) -> Size {
        len.exact_div(self.lanes as i64).expect("the lanes were chosen to divide it")
    }

    /// The indices in one of them.
    pub(super) fn vector(&self, number: Val<'b>, len: &Size) -> Size {
        let lanes = self.lanes as i64;
        self.uniform(number, &self.vectors(len)) * lanes
            + self.name(Spread::Consecutive(self.b.index(0)), &lanes.into())
    }

    /// The offset of a vector's first element.
    pub(super) fn first_of(&self, offset: &Size) -> Val<'b> {
        let (Spread::Uniform(first)
        | Spread::Consecutive(first)
        | Spread::Strided(first, _)
        | Spread::Scattered(first)) = self.spread(offset);
        first.lane(0)
    }

    /// The row and the column of an entry of a matrix.
    pub(super) fn split(&self, number: Val<'b>, rows: &Size, columns: &Size) -> (Val<'b>, Val<'b>) {
        let row =
            if *rows == 1 { self.b.index(0) } else { number.unsigned_div(self.size(columns)) };
        (row, number - row * self.size(columns))
    }

    /// A point that touches no memory unless `is_wanted`. It takes no branch, so the loads of several
    /// can be in flight together.
    pub(super) fn point_if(&self, is_wanted: Val<'b>) -> Point<'_, 'b> {
        self.point(None).only_where(is_wanted)
    }
}

/// Stores all the results at each point's offset, after all the loads.
pub(super) fn store_all(cx: &Emitter, places: &mut [(Point, Size)]) {
    for (point, offset) in &mut *places {
        for position in cx.epilogue_results() {
            point.encoded(position, offset);
        }
    }
    for (point, offset) in places.iter_mut() {
        point.store_all(offset);
    }
}
