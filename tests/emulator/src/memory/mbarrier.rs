//! Barriers in shared memory. A phase ends when its arrivals and its bytes have all come.
//!
//! Copies here finish as they start, and one schedule is run out of many. So that neither hides a
//! fault, a thread may count towards a phase, or wait for it, only once it knows that the phase before
//! has ended. Otherwise a GPU might take the one phase for the other.

use std::fmt;

use super::clock::{Actor, Party, Stamp};
use super::views::View;
use super::{Access, Memory, RANK_SHIFT, Request, Space};
use crate::fault::{Result, ensure, fault};

/// The ISA's limit on arrivals and on bytes.
const MOST: i64 = (1 << 20) - 1;
const SIZE: usize = 8;

pub struct Mbarrier {
    block: usize,
    address: u64,
    /// Between `init` and `inval`.
    is_valid: bool,
    initialised: Stamp,
    expected: i64,
    /// How many phases have ended.
    phase: u64,
    pending: i64,
    bytes: i64,
    /// The ends of the last phase and of the one before. Where there is none, it is the default.
    ends: [Stamp; 2],
    last_copy: Stamp,
    /// What the arrivals have released: all so far, and those of phases that have ended.
    arriving: View,
    passed: View,
    /// The warps whose last wait failed.
    refused: Vec<usize>,
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { phase, pending, expected, bytes, .. } = self;
        write!(f, "whose phase {phase} lacks {pending} of {expected} arrivals and {bytes} bytes")
    }
}

impl Memory<'_> {
    pub fn describe_mbarrier(&self, id: usize) -> String {
        let mbarrier = &self.mbarriers[id];
        let place = self.blocks[mbarrier.block].shared.describe(mbarrier.address);
        format!("the mbarrier at {place} in the block of rank {}, {mbarrier}", mbarrier.block)
    }

    pub(super) fn forget_mbarriers(&mut self) {
        for mbarrier in &mut self.mbarriers {
            mbarrier.is_valid = false;
        }
    }

    fn own_mbarrier(&self, thread: usize, address: u64) -> Request {
        let address = address | (self.block as u64) << RANK_SHIFT;
        Request { thread, space: Space::Shared, address, size: SIZE }
    }

    pub fn init_mbarrier(&mut self, thread: usize, at: (usize, u64), count: u64) -> Result<()> {
        let (block, address) = at;
        let count = count as i64;
        ensure!((1..=MOST).contains(&count), Undefined, "an mbarrier cannot count to {count}");
        let request = self.own_mbarrier(thread, address);
        let (region, span) = self.touch(request, request.actor(), |_, _| Access::Reserve)?;
        region.written[span].fill(0);
        let mbarrier = Mbarrier {
            block,
            address,
            is_valid: true,
            initialised: self.clock.close(request.actor()),
            expected: count,
            phase: 0,
            pending: count,
            bytes: 0,
            ends: Default::default(),
            last_copy: Stamp::default(),
            arriving: View::default(),
            passed: View::default(),
            refused: Vec::new(),
        };
        match self.mbarriers.iter().position(|old| (old.block, old.address) == at) {
            Some(id) => self.mbarriers[id] = mbarrier,
            None => self.mbarriers.push(mbarrier),
        }
        Ok(())
    }

    pub fn invalidate_mbarrier(&mut self, thread: usize, id: usize) -> Result<()> {
        let Mbarrier { address, last_copy, .. } = self.mbarriers[id];
        let request = self.own_mbarrier(thread, address);
        ensure!(
            self.clock.precedes(last_copy, request.actor()),
            Race,
            "thread {thread} has not waited for a copy that signals {}",
            self.describe_mbarrier(id)
        );
        self.mbarriers[id].is_valid = false;
        self.touch(request, request.actor(), |_, _| Access::Land)?;
        Ok(())
    }

    /// `fence.mbarrier_init` lets even a relaxed arrival pass on the news of each `init` before it.
    pub fn fence_mbarriers(&mut self, party: Party) {
        for (id, Mbarrier { is_valid, initialised, .. }) in self.mbarriers.iter().enumerate() {
            let knows = |thread| self.clock.precedes(*initialised, Actor::Thread(thread as u16));
            if *is_valid && party.threads().any(knows) {
                self.clock
                    .learn(party, Stamp { actor: Actor::Mbarrier(id as u16), ..*initialised });
            }
        }
    }

    /// The mbarrier at an address in a block, for a party to use.
    pub fn find_mbarrier(&self, party: Party, (block, address): (usize, u64)) -> Result<usize> {
        let is_it = |own: &Mbarrier| own.is_valid && (own.block, own.address) == (block, address);
        let Some(id) = self.mbarriers.iter().position(is_it) else {
            let place = self.blocks[block].shared.describe(address);
            return Err(fault!(
                Uninitialised,
                "no mbarrier is at {place} in the block of rank {block}"
            ));
        };
        let initialised = self.mbarriers[id].initialised;
        let fenced = Stamp { actor: Actor::Mbarrier(id as u16), ..initialised };
        ensure!(
            self.clock.precedes_all(initialised, party) || self.clock.precedes_all(fenced, party),
            Race,
            "with no barrier since, {} has initialised {}",
            initialised.actor,
            self.describe_mbarrier(id)
        );
        Ok(id)
    }

    /// Passes on what a party has done, to whoever waits for the phase.
    pub fn release_to(&mut self, party: Party, id: usize) -> Result<()> {
        for actor in party.actors() {
            self.visit(self.mbarriers[id].block, actor)?;
        }
        self.clock.release(party, &mut self.mbarriers[id].arriving);
        Ok(())
    }

    /// Changes the bytes that the phase lacks, and then counts arrivals. Returns the phase.
    pub fn signal(&mut self, thread: usize, id: usize, bytes: i64, arrivals: i64) -> Result<u64> {
        let Mbarrier { phase, pending, bytes: lacking, ends, .. } = self.mbarriers[id];
        ensure!(
            self.clock.precedes(ends[0], Actor::Thread(thread as u16)),
            Race,
            "thread {thread} brings too many arrivals or bytes for phase {}, or brings them before \
             any wait for it, to {}",
            phase - 1,
            self.describe_mbarrier(id)
        );
        ensure!(
            arrivals <= pending && (lacking + bytes).abs() <= MOST,
            Undefined,
            "thread {thread} brings {arrivals} arrivals and expects {bytes} bytes at {}",
            self.describe_mbarrier(id)
        );
        let mbarrier = &mut self.mbarriers[id];
        mbarrier.bytes += bytes;
        mbarrier.pending -= arrivals;
        if mbarrier.pending == 0 && mbarrier.bytes == 0 {
            let end = self.clock.close(Actor::Mbarrier(id as u16));
            self.clock.publish(end, &mut mbarrier.arriving);
            mbarrier.passed.clone_from(&mbarrier.arriving);
            mbarrier.ends = [end, ends[0]];
            mbarrier.phase += 1;
            mbarrier.pending = mbarrier.expected;
        }
        Ok(phase)
    }

    /// The end of a copy that `thread` started.
    pub fn complete_copy(
        &mut self,
        thread: usize,
        id: usize,
        bytes: i64,
        arrivals: i64,
    ) -> Result<()> {
        let mbarrier = &mut self.mbarriers[id];
        mbarrier.last_copy = self.clock.stamp(Actor::Mbarrier(id as u16));
        self.clock.release_relaxed(Party::thread(thread), &mut mbarrier.arriving);
        self.blocks[mbarrier.block].owe(mbarrier.last_copy);
        self.signal(thread, id, -bytes, arrivals)?;
        Ok(())
    }

    /// Whether the phase of this parity has ended. A GPU may not have got so far, so unless the party
    /// knows that it has, the first answer is no.
    pub fn poll(&mut self, party: Party, id: usize, parity: u64) -> Result<bool> {
        let Mbarrier { phase, ends: [last, before], .. } = self.mbarriers[id];
        let is_known = self.clock.precedes_all(last, party);
        let refused = &mut self.mbarriers[id].refused;
        let has_asked = refused.contains(&party.warp);
        refused.retain(|&warp| warp != party.warp);
        if phase % 2 == parity || !(is_known || has_asked) {
            refused.push(party.warp);
            return Ok(false);
        }
        ensure!(
            self.clock.precedes_all(before, party),
            Race,
            "warp {} may run two phases ahead of {}",
            party.warp,
            self.describe_mbarrier(id)
        );
        self.clock.acquire(party, &self.mbarriers[id].passed);
        Ok(true)
    }
}
