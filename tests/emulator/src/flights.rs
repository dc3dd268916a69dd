//! Which of a warp's registers belong to a `wgmma` in flight, and which need a `wgmma.fence`.
//!
//! A product is computed as it is issued, so these checks are all that stands between a kernel and a
//! result that a GPU would not have yet.

use crate::fault::{Result, ensure};
use crate::memory::Stamp;
use crate::warp::Slot;

/// The registers that an instruction names.
#[derive(Default)]
pub struct Uses {
    pub reads: Vec<Slot>,
    pub writes: Vec<Slot>,
    /// A `mov` from one register to another. ptxas makes them one register, so this is no access.
    pub is_rename: bool,
}

/// What last used a register.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Ordinary,
    Multiplicand,
    /// One of the accumulators of a product of this width and depth.
    Sum {
        columns: u16,
        depth: u16,
        index: u16,
    },
}

#[derive(Clone, Copy, Default)]
struct LastUse {
    role: Role,
    /// How many groups must have finished for it to have.
    groups: usize,
    /// How many fences came before it.
    fences: usize,
}

#[derive(Default)]
pub struct Flights {
    registers: Vec<LastUse>,
    fences: usize,
    /// The end of each group that has been committed.
    groups: Vec<Stamp>,
    finished: usize,
}

impl Flights {
    pub fn new(slots: usize) -> Self {
        Self { registers: vec![LastUse::default(); slots], ..Self::default() }
    }

    fn last_use(&self, slot: Slot) -> LastUse {
        self.registers[slot.index as usize]
    }

    fn is_in_flight(&self, slot: Slot) -> bool {
        self.last_use(slot).groups > self.finished
    }

    /// For any instruction but a product.
    pub fn access(&mut self, uses: &Uses) -> Result<()> {
        if uses.is_rename {
            return self.rename(uses.reads[0], uses.writes[0]);
        }
        let ordinary = LastUse { role: Role::Ordinary, groups: 0, fences: self.fences };
        for &slot in &uses.reads {
            ensure!(!self.is_in_flight(slot), Race, "it reads a register of a `wgmma` in flight");
            if self.last_use(slot).role != Role::Ordinary {
                self.registers[slot.index as usize] = ordinary;
            }
        }
        for &slot in &uses.writes {
            ensure!(!self.is_in_flight(slot), Race, "it writes a register of a `wgmma` in flight");
            self.registers[slot.index as usize] = ordinary;
        }
        Ok(())
    }

    fn rename(&mut self, from: Slot, to: Slot) -> Result<()> {
        let is_same = self.is_in_flight(from) && self.last_use(from).role == self.last_use(to).role;
        let is_free = is_same || !self.is_in_flight(to);
        ensure!(is_free, Race, "it writes a register of a `wgmma` in flight");
        self.registers[to.index as usize] = self.last_use(from);
        Ok(())
    }

    /// Products that use a register in the same way follow each other with no fence and no wait.
    pub fn issue(&mut self, slot: Slot, role: Role) -> Result<()> {
        let last = self.last_use(slot);
        if last.role != role {
            let is_free = !self.is_in_flight(slot);
            ensure!(is_free, Race, "another `wgmma` in flight has a different use for a register");
            let is_fenced = last.fences < self.fences;
            ensure!(is_fenced, Race, "no `wgmma.fence` has followed the last use of a register");
        }
        let groups = self.groups.len() + 1;
        self.registers[slot.index as usize] = LastUse { role, groups, fences: self.fences };
        Ok(())
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }

    pub fn commit(&mut self, end: Stamp) {
        self.groups.push(end);
    }

    /// Finishes all but the `latest` groups, and returns the end of the last of them.
    pub fn wait(&mut self, latest: usize) -> Option<Stamp> {
        self.finished = self.finished.max(self.groups.len().saturating_sub(latest));
        self.groups[..self.finished].last().copied()
    }
}
