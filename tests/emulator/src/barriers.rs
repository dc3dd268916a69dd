//! What the warps of a cluster block on: named barriers, the cluster's barrier, the rest of a
//! warpgroup, and a block's pool of registers. Waiting on an mbarrier is a loop, and is not here.

use std::fmt;
use std::ops::Range;

use crate::fault::{Result, ensure, fault};
use crate::memory::{Actor, Clock, Party, Stamp, View};
use crate::warp::{LANES, Mask, WARPGROUP, has, lanes};

const NAMES: usize = 16;

/// What all four warps of a warpgroup must reach before any goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Instruction(usize),
    /// Any `setmaxnreg` with this count, since Triton's warps each have their own.
    Registers(u32),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Running,
    AtBarrier(usize),
    AtClusterBarrier,
    AtGate(Gate),
    /// Through a gate, whose instruction it has yet to run.
    Admitted,
    /// So many more for each thread.
    WantsRegisters(u32),
    Exited,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Running | Self::Admitted => write!(f, "runs"),
            Self::AtBarrier(name) => write!(f, "waits at barrier {name}"),
            Self::AtClusterBarrier => write!(f, "waits at the cluster's barrier"),
            Self::AtGate(_) => write!(f, "waits for the rest of its warpgroup"),
            Self::WantsRegisters(count) => write!(f, "waits for {count} more registers a thread"),
            Self::Exited => write!(f, "has exited"),
        }
    }
}

#[derive(Clone, Default)]
struct Member {
    state: State,
    /// For each thread, once `setmaxnreg` has changed it.
    registers: Option<u32>,
    /// The round of the cluster's barrier that it has arrived at and not waited for.
    arrival: Option<u32>,
}

#[derive(Clone, Default)]
struct Named {
    /// A bit for each warp of the block.
    arrived: Mask,
    /// What those said it was waiting for. With no count, that is all that have not exited.
    threads: Option<usize>,
    released: View,
    last_round: Stamp,
}

#[derive(Clone, Default)]
struct Block {
    named: [Named; NAMES],
    exited: Mask,
    /// Registers that warps have given up, as a count for each thread of one warp.
    pool: u32,
}

pub struct Barriers {
    warps_per_block: usize,
    warps: Vec<Member>,
    blocks: Vec<Block>,
    /// Of the cluster's barrier: its round, what arrivals have released, and what ended rounds did.
    round: u32,
    arriving: View,
    passed: View,
}

impl Barriers {
    pub fn new(blocks: usize, warps_per_block: usize) -> Self {
        Self {
            warps_per_block,
            warps: vec![Member::default(); blocks * warps_per_block],
            blocks: vec![Block::default(); blocks],
            round: 0,
            arriving: View::default(),
            passed: View::default(),
        }
    }

    pub fn state(&self, warp: usize) -> State {
        self.warps[warp].state
    }

    fn warps_of(&self, block: usize) -> Range<usize> {
        block * self.warps_per_block..(block + 1) * self.warps_per_block
    }

    fn whole_block(&self) -> Mask {
        Mask::MAX >> (LANES - self.warps_per_block)
    }

    /// Whether a warp can run, now that what it waits for may have come.
    pub fn wake(&mut self, warp: usize, clock: &mut Clock) -> bool {
        let member = &mut self.warps[warp];
        let pool = &mut self.blocks[warp / self.warps_per_block].pool;
        match member.state {
            State::Running | State::Admitted => return true,
            State::WantsRegisters(count) if count <= *pool => *pool -= count,
            State::AtClusterBarrier if member.arrival != Some(self.round) => {
                member.arrival = None;
                clock.acquire(Party::warp(warp), &self.passed);
            }
            _ => return false,
        }
        member.state = State::Running;
        true
    }

    /// `bar.sync` if it `waits`, and otherwise `bar.arrive`.
    pub fn arrive(
        &mut self,
        warp: usize,
        name: usize,
        threads: Option<usize>,
        waits: bool,
        clock: &mut Clock,
    ) -> Result<()> {
        ensure!(name < NAMES, Undefined, "there is no barrier {name}");
        let block = warp / self.warps_per_block;
        let position = warp % self.warps_per_block;
        let barrier = &mut self.blocks[block].named[name];
        let agrees = barrier.arrived == 0 || barrier.threads == threads;
        ensure!(agrees, Undefined, "warps disagree on how many threads barrier {name} is for");
        ensure!(!has(barrier.arrived, position), Undefined, "warp {warp} arrives twice");
        if let Some(threads) = threads {
            let is_sound =
                threads % LANES == 0 && (1..=self.warps_per_block).contains(&(threads / LANES));
            ensure!(is_sound, Undefined, "a barrier cannot be for {threads} threads");
            ensure!(
                clock.precedes(barrier.last_round, Actor::Warp(warp as u16)),
                Race,
                "warp {warp} could have been counted in the last round of barrier {name}"
            );
            clock.release(Party::warp(warp), &mut barrier.released);
        }
        barrier.threads = threads;
        barrier.arrived |= 1 << position;
        if waits {
            self.warps[warp].state = State::AtBarrier(name);
        }
        self.open_if_full(block, name, clock);
        Ok(())
    }

    fn open_if_full(&mut self, block: usize, name: usize, clock: &mut Clock) {
        let warps = self.warps_of(block);
        let live = self.whole_block() & !self.blocks[block].exited;
        let barrier = &mut self.blocks[block].named[name];
        match barrier.threads {
            None if barrier.arrived == live && live != 0 => clock.pass_barrier(warps.clone()),
            Some(threads) if barrier.arrived.count_ones() as usize * LANES == threads => {
                barrier.last_round = clock.close(Actor::Barrier((block * NAMES + name) as u16));
                clock.publish(barrier.last_round, &mut barrier.released);
            }
            _ => return,
        }
        let released = std::mem::take(&mut barrier.released);
        for warp in lanes(barrier.arrived).map(|position| warps.start + position) {
            if self.warps[warp].state != State::AtBarrier(name) {
                continue;
            }
            self.warps[warp].state = State::Running;
            if barrier.threads.is_some() {
                clock.acquire(Party::warp(warp), &released);
            }
        }
        barrier.arrived = 0;
    }

    pub fn arrive_in_cluster(
        &mut self,
        warp: usize,
        releases: bool,
        clock: &mut Clock,
    ) -> Result<()> {
        let earlier = self.warps[warp].arrival.replace(self.round);
        ensure!(earlier.is_none(), Undefined, "warp {warp} arrives again before it has waited");
        if releases {
            clock.release(Party::warp(warp), &mut self.arriving);
        } else {
            clock.release_relaxed(Party::warp(warp), &mut self.arriving);
        }
        self.open_cluster_if_full();
        Ok(())
    }

    pub fn wait_in_cluster(&mut self, warp: usize) -> Result<()> {
        let member = &mut self.warps[warp];
        ensure!(member.arrival.is_some(), Undefined, "warp {warp} waits before it has arrived");
        member.state = State::AtClusterBarrier;
        Ok(())
    }

    fn open_cluster_if_full(&mut self) {
        let is_done =
            |warp: &Member| warp.state == State::Exited || warp.arrival == Some(self.round);
        if self.warps.iter().all(is_done) {
            self.round += 1;
            self.passed.clone_from(&self.arriving);
        }
    }

    /// Whether a warp may pass. A gate orders no accesses.
    pub fn admit(&mut self, warp: usize, gate: Gate) -> Result<bool> {
        if self.state(warp) == State::Admitted {
            self.warps[warp].state = State::Running;
            return Ok(true);
        }
        let position = warp % self.warps_per_block;
        let is_whole = (position / WARPGROUP + 1) * WARPGROUP <= self.warps_per_block;
        ensure!(is_whole, Divergence, "the block has only part of warp {warp}'s warpgroup");
        self.warps[warp].state = State::AtGate(gate);
        let group = &mut self.warps[warp - position % WARPGROUP..][..WARPGROUP];
        if group.iter().any(|member| member.state != State::AtGate(gate)) {
            return Ok(false);
        }
        for member in group {
            member.state = State::Admitted;
        }
        self.admit(warp, gate)
    }

    /// `setmaxnreg`. A block has only the registers that it starts with, `initial` for each thread.
    pub fn resize(
        &mut self,
        warp: usize,
        count: u32,
        grows: bool,
        initial: Option<u32>,
    ) -> Result<()> {
        let member = &mut self.warps[warp];
        let old = member.registers.replace(count).or(initial).ok_or_else(|| {
            fault!(Undefined, "it needs `.maxnreg`, or `.minnctapersm` and a bound on the threads")
        })?;
        let is_sound = if grows { count >= old } else { count <= old };
        ensure!(is_sound, Undefined, "warp {warp} has {old} registers a thread");
        if grows {
            member.state = State::WantsRegisters(count - old);
        } else {
            self.blocks[warp / self.warps_per_block].pool += old - count;
        }
        Ok(())
    }

    /// Returns whether it was the last of its block.
    pub fn exit(&mut self, warp: usize, clock: &mut Clock) -> bool {
        let block = warp / self.warps_per_block;
        self.warps[warp].state = State::Exited;
        self.blocks[block].exited |= 1 << (warp % self.warps_per_block);
        for name in 0..NAMES {
            if self.blocks[block].named[name].arrived != 0 {
                self.open_if_full(block, name, clock);
            }
        }
        self.open_cluster_if_full();
        self.blocks[block].exited == self.whole_block()
    }
}
