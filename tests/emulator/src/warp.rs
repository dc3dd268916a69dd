//! A warp's registers, and the view of them that one instruction has.

use std::{array, iter};

use crate::fault::{Result, ensure};
use crate::flights::Flights;
use crate::instructions::Operands;
use crate::memory::{Memory, Party, Request, Space};
use crate::types::low_bits;

pub const LANES: usize = 32;
/// In warps.
pub const WARPGROUP: usize = 4;

/// A set of lanes.
pub type Mask = u32;
/// A register's value in each lane, with zeros above its width.
pub type Lanes = [u64; LANES];

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub fn has(mask: Mask, lane: usize) -> bool {
    mask >> lane & 1 == 1
}

#[inline]
pub fn mask_where(test: impl Fn(usize) -> bool) -> Mask {
    (0..LANES).fold(0, |mask, lane| mask | Mask::from(test(lane)) << lane)
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub index: u32,
    pub bits: u32,
}

#[derive(Clone, Copy)]
pub struct Condition {
    pub slot: Slot,
    pub negated: bool,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub base: Slot,
    pub offset: u64,
}

/// Compilers copy registers that were never written, and compute with them, where the result is not
/// wanted. So a register is undefined by lanes, and that is a fault only once it could be seen.
#[derive(Default)]
pub struct Registers {
    pub values: Vec<Lanes>,
    pub defined: Vec<Mask>,
    pub flights: Flights,
}

/// One instruction, as some lanes of a warp run it.
pub struct Step<'a, 'b> {
    pub registers: &'a mut Registers,
    pub memory: &'a mut Memory<'b>,
    pub operands: &'a mut [Operands],
    /// Warps and threads are numbered through the cluster.
    pub warp: usize,
    pub active: Mask,
    /// The lanes that have not exited.
    pub live: Mask,
    /// The mbarrier and the parity that the instruction has polled in vain.
    pub awaited: Option<(usize, u64)>,
}

impl Step<'_, '_> {
    pub fn thread(&self, lane: usize) -> usize {
        self.warp * LANES + lane
    }

    /// The number of its first warp.
    pub fn warpgroup(&self) -> u16 {
        (self.warp - self.warp % self.memory.warps_per_block % WARPGROUP) as u16
    }

    pub fn party(&self, lanes: Mask) -> Party {
        Party { warp: self.warp, lanes, is_whole: lanes == self.live }
    }

    pub fn request(&self, lane: usize, space: Space, address: u64, size: usize) -> Request {
        Request { thread: self.thread(lane), space, address, size }
    }

    pub fn values(&self, slot: Slot) -> &Lanes {
        &self.registers.values[slot.index as usize]
    }

    pub fn defined(&self, slot: Slot) -> Mask {
        self.registers.defined[slot.index as usize]
    }

    /// A register that the lanes in `wanted` must have written.
    pub fn known_in(&self, slot: Slot, wanted: Mask, role: &str) -> Result<&Lanes> {
        let missing = wanted & !self.defined(slot);
        let thread = self.thread(missing.trailing_zeros() as usize);
        ensure!(missing == 0, Uninitialised, "thread {thread} has an undefined value as {role}");
        Ok(self.values(slot))
    }

    pub fn known(&self, slot: Slot, role: &str) -> Result<&Lanes> {
        self.known_in(slot, self.active, role)
    }

    /// A value that the active lanes must agree on.
    pub fn uniform(&self, slot: Slot, role: &str) -> Result<u64> {
        let values = self.known(slot, role)?;
        let first = values[self.active.trailing_zeros() as usize];
        let agree = self.active & mask_where(|lane| values[lane] != first) == 0;
        ensure!(agree, Divergence, "the lanes of warp {} disagree on {role}", self.warp);
        Ok(first)
    }

    pub fn truth(&self, condition: Condition) -> Mask {
        let values = self.values(condition.slot);
        mask_where(|lane| (values[lane] != 0) != condition.negated)
    }

    /// The active lanes in which a condition holds.
    pub fn test(&self, condition: Condition) -> Result<Mask> {
        self.known(condition.slot, "a condition")?;
        Ok(self.active & self.truth(condition))
    }

    pub fn addresses(&self, Address { base, offset }: Address, wanted: Mask) -> Result<Lanes> {
        let bases = self.known_in(base, wanted, "an address")?;
        Ok(bases.map(|value| value.wrapping_add(offset) & low_bits(base.bits)))
    }

    /// `f` of every lane, active or not, and the lanes in which that is defined.
    #[inline]
    pub fn compute<const N: usize>(
        &self,
        sources: [Slot; N],
        f: impl Fn([u64; N]) -> u64,
    ) -> (Lanes, Mask) {
        let inputs = sources.map(|slot| self.values(slot));
        let mut results = [0; LANES];
        for (lane, result) in results.iter_mut().enumerate() {
            *result = f(array::from_fn(|source| inputs[source][lane]));
        }
        (results, sources.iter().fold(Mask::MAX, |defined, &slot| defined & self.defined(slot)))
    }

    /// Writes the active lanes, cut to the register's width.
    pub fn write(&mut self, slot: Slot, values: &Lanes, defined: Mask) {
        let index = slot.index as usize;
        let width = low_bits(slot.bits);
        let register = &mut self.registers.values[index];
        if self.active == Mask::MAX {
            for (old, new) in register.iter_mut().zip(values) {
                *old = new & width;
            }
        } else {
            for lane in lanes(self.active) {
                register[lane] = values[lane] & width;
            }
        }
        let before = &mut self.registers.defined[index];
        *before = *before & !self.active | defined & self.active;
    }
}
