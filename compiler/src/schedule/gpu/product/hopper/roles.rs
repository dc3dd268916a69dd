//! Splits a block into consumer warpgroups, which come first, and one producer.

use opweld_ir::kernel::{Builder, HopperEffect, Scalar, Val, WARPGROUP};

use super::Ring;
use crate::schedule::Task;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::product::staging::Source;

/// What each of three warpgroups starts with: a multiprocessor's registers, in eights for each thread.
const EQUAL_REGISTERS: i64 = 168;

/// With less in each load, one warpgroup could not keep the others busy.
const LEAST_VECTOR_BYTES: i64 = 8;

/// The most that the producer has to do.
#[derive(Clone, Copy, PartialEq)]
enum Labour {
    /// One thread starts copies by TMA.
    Boxes,
    /// All its threads fetch the scales of MX blocks.
    Scales,
    /// They copy or compute an operand.
    Operands,
}

#[derive(Clone, Copy)]
pub(in crate::schedule::gpu::product) struct Roles {
    pub consumers: i64,
    pub cluster: i64,
    labour: Labour,
}

impl Roles {
    /// With two consumers, if warpgroups can multiply these operands.
    pub fn of<'s>(
        task: Task,
        operands: impl IntoIterator<Item = &'s Source, IntoIter: Clone>,
    ) -> Option<Self> {
        let mut operands = operands.into_iter();
        let is_served = |source: &Source| {
            let format = source.operand.format;
            format.mma.is_some()
                && (source.is_along_depth || format.bytes() == 2)
                && source.lanes * format.bytes() >= LEAST_VECTOR_BYTES
                && !source.is_unrounded
        };
        if !task.machine.has_warpgroups() || !operands.clone().all(is_served) {
            return None;
        }
        let are_boxes = operands.all(|source| source.boxes.is_some());
        let labour = if are_boxes { Labour::Boxes } else { Labour::Operands };
        Some(Self { consumers: 2, cluster: 1, labour })
    }

    pub fn with_consumers(self, consumers: i64) -> Self {
        Self { consumers, ..self }
    }

    pub fn with_cluster(self, cluster: i64) -> Self {
        Self { cluster, ..self }
    }

    pub fn with_scales(self) -> Self {
        if self.uses_only_tma() { Self { labour: Labour::Scales, ..self } } else { self }
    }

    /// If so, the consumers get nearly all the registers.
    pub fn uses_only_tma(self) -> bool {
        self.labour == Labour::Boxes
    }

    pub fn computes_operands(self) -> bool {
        self.labour == Labour::Operands
    }

    pub fn consumer_threads(self) -> i64 {
        self.consumers * WARPGROUP
    }

    pub fn threads(self) -> i64 {
        self.consumer_threads() + WARPGROUP
    }

    /// What the producer keeps, if it gives the others any. Two warpgroups have enough as it is.
    fn producer_registers(self) -> Option<i64> {
        match self.labour {
            _ if self.consumers == 1 => None,
            Labour::Boxes => Some(40),
            Labour::Scales => Some(72),
            Labour::Operands => None,
        }
    }

    /// Whether this is the producer's thread that starts copies by TMA.
    pub fn is_leader(self, b: &Builder) -> Val<'_> {
        b.thread().eq(self.consumer_threads())
    }

    /// The rest of the kernel. The two sides meet only through `rings`.
    pub fn split(
        self,
        cx: &Emitter,
        rings: &[&Ring],
        produce: impl FnOnce(),
        consume: impl FnOnce(),
    ) {
        let b = cx.b;
        b.when(b.thread().eq(0), || {
            rings.iter().for_each(|ring| ring.init());
            b.hopper(HopperEffect::FenceAsync, &[]);
        });
        if self.cluster > 1 {
            b.hopper(HopperEffect::ClusterBarrier, &[]);
        } else {
            b.barrier();
        }

        let kept = self.producer_registers();
        let producer = || {
            if let Some(kept) = kept {
                b.hopper(HopperEffect::GiveUpRegisters(kept), &[]);
            }
            let is_needed = if self.uses_only_tma() { self.is_leader(b) } else { b.index(0).eq(0) };
            b.when(is_needed, || {
                produce();
                rings.iter().for_each(|ring| ring.drain());
            });
        };
        let consumer = || {
            if let Some(kept) = kept {
                let share = (EQUAL_REGISTERS - kept) / self.consumers;
                b.hopper(HopperEffect::TakeRegisters(EQUAL_REGISTERS + share), &[]);
            }
            consume();
        };
        b.branch(warpgroup(b).eq(self.consumers), producer, consumer);
    }
}

/// The number of this thread's. It comes from a shuffle, which tells ptxas that a warp agrees on it.
pub(super) fn warpgroup(b: &Builder) -> Val<'_> {
    b.thread().floor_div(WARPGROUP).to(Scalar::I32).shuffle_from(0).to(Scalar::I64)
}

/// Makes two consumers start their products in turn, so that one has the tensor cores while the other
/// has the exponentials.
pub(in crate::schedule::gpu::product) struct Turns<'b> {
    b: &'b Builder,
    /// This consumer's number, if there is another.
    own: Option<Val<'b>>,
}

impl<'b> Turns<'b> {
    pub fn new(b: &'b Builder, roles: Roles) -> Self {
        let own = if roles.consumers == 2 { Some(warpgroup(b)) } else { None };
        let turns = Self { b, own };
        turns.if_number(1, || turns.pass());
        turns
    }

    pub fn take<T>(&self, start: impl FnOnce() -> T) -> T {
        self.wait();
        let started = start();
        self.pass();
        started
    }

    /// The first consumer takes the turn that was passed to it last.
    pub fn finish(self) {
        self.if_number(0, || self.wait());
    }

    fn if_number(&self, number: i64, then: impl FnOnce()) {
        if let Some(own) = self.own {
            self.b.when(own.eq(number), then);
        }
    }

    fn wait(&self) {
        self.meet(0, true);
    }

    fn pass(&self) {
        self.meet(1, false);
    }

    /// Each consumer has a barrier, after the block's own.
    fn meet(&self, other: i64, waits: bool) {
        if let Some(own) = self.own {
            let effect = HopperEffect::NamedBarrier { threads: 2 * WARPGROUP, waits };
            self.b.hopper(effect, &[(own ^ other) + 1]);
        }
    }
}
