//! The shared memory of a cluster's blocks, which lasts only while its block runs.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::clock::{Actor, Party, Stamp};
use super::{Memory, Regions, Space};
use crate::fault::{Result, ensure};
use crate::types::low_bits;

/// In a cluster, an address of shared memory has its block's rank from this bit up, even if the block
/// took it of its own variable. The ISA does not say so, but GPUs do it and Triton counts on it.
pub const RANK_SHIFT: u32 = 24;

pub struct Block {
    pub shared: Regions,
    started: Stamp,
    has_exited: bool,
    /// The latest use of its memory by each actor that could outlive it.
    debts: FxHashMap<Actor, u32>,
}

impl Block {
    pub fn new(shared: Regions) -> Self {
        Self { shared, started: Stamp::default(), has_exited: false, debts: FxHashMap::default() }
    }

    /// The block may not exit before it knows of this.
    pub fn owe(&mut self, stamp: Stamp) {
        self.debts.insert(stamp.actor, stamp.time);
    }
}

/// `mapa`: the same place in the block of another rank.
pub fn in_block(address: u64, rank: u64) -> u64 {
    address & !(0xff << RANK_SHIFT) | rank << RANK_SHIFT
}

impl Memory<'_> {
    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    fn warps_of(&self, block: usize) -> Range<usize> {
        block * self.warps_per_block..(block + 1) * self.warps_per_block
    }

    pub(super) fn start_block(&mut self, rank: usize) {
        let block = &mut self.blocks[rank];
        block.shared.forget();
        block.has_exited = false;
        if self.blocks.len() > 1 {
            let started = self.clock.close(Actor::Start(rank as u16));
            self.blocks[rank].started = started;
            for warp in self.warps_of(rank) {
                self.clock.learn(Party::warp(warp), started);
            }
        }
    }

    pub fn end_block(&mut self, rank: usize) -> Result<()> {
        let warps = self.warps_of(rank);
        let block = &mut self.blocks[rank];
        block.has_exited = true;
        for (actor, time) in block.debts.drain() {
            ensure!(
                self.clock.precedes_any(Stamp { time, actor }, warps.clone()),
                Race,
                "the block may exit while {actor} uses its shared memory"
            );
        }
        Ok(())
    }

    /// The block that an address of shared memory is in, and the address there.
    pub fn locate(&self, space: Space, address: u64) -> Result<(usize, u64)> {
        let (resolved, address) = space.resolve(address);
        let is_shared = matches!(resolved, Space::Shared | Space::Cluster);
        ensure!(is_shared, OutOfBounds, "address {address:#x} is not in shared memory");
        if self.blocks.len() == 1 {
            return Ok((0, address));
        }
        let rank = (address >> RANK_SHIFT) as usize;
        ensure!(rank < self.blocks.len(), OutOfBounds, "no block has rank {rank}");
        let is_reached = resolved == Space::Cluster || rank == self.block;
        ensure!(
            is_reached,
            OutOfBounds,
            "only `.shared::cluster` reaches the block of rank {rank}"
        );
        Ok((rank, address & low_bits(RANK_SHIFT)))
    }

    /// Another block must be known to have started, and must not have exited.
    pub(super) fn require_running(&self, rank: usize, actor: Actor) -> Result<()> {
        let Block { started, has_exited, .. } = self.blocks[rank];
        ensure!(!has_exited, Race, "the block of rank {rank} has exited");
        let has_started = self.clock.precedes(started, actor);
        ensure!(has_started, Race, "the block of rank {rank} may not have started");
        Ok(())
    }

    /// Checks and notes an access to a block's memory, if that is not the actor's own.
    pub(super) fn visit(&mut self, rank: usize, actor: Actor) -> Result<()> {
        if rank != self.block {
            self.require_running(rank, actor)?;
            self.blocks[rank].owe(self.clock.stamp(actor));
        }
        Ok(())
    }
}
