//! Runs the clusters of a launch one after another, and the warps of each in turn. A block that is in
//! no cluster is a cluster of one.

use std::cell::Cell;
use std::fmt::Write;

use crate::barriers::{Barriers, State};
use crate::device::{Launch, Model};
use crate::fault::{Cause, Fault, Result};
use crate::instructions::Operands;
use crate::kernel::Kernel;
use crate::memory::Memory;
use crate::paths::{Turn, Warp};
use crate::traffic::Tally;
use crate::warp::LANES;

thread_local! {
    /// Register files run to megabytes, and fresh pages would cost more than most launches do.
    static SPARE: Cell<Vec<Warp>> = const { Cell::new(Vec::new()) };
}

/// After so many rounds in which warps only poll, nothing is going to change.
const IDLE_LIMIT: u32 = 256;

pub struct Cluster<'a> {
    pub kernel: &'a Kernel,
    launch: &'a Launch<'a>,
    pub memory: Memory<'a>,
    pub barriers: Barriers,
    /// For each warpgroup, by its first warp.
    pub operands: Vec<Operands>,
    /// For each instruction.
    pub tallies: Vec<Tally>,
    /// How many more instructions this cluster may run.
    pub patience: u64,
    /// For how many rounds its warps have only polled.
    pub idle: u32,
}

/// The place of the `index`th of some things that fill `extent`, with the first axis fastest.
pub fn unravel(index: usize, extent: [u32; 3]) -> [u32; 3] {
    let index = index as u32;
    [index % extent[0], index / extent[0] % extent[1], index / (extent[0] * extent[1]) % extent[2]]
}

impl<'a> Cluster<'a> {
    pub fn new(kernel: &'a Kernel, launch: &'a Launch, memory: Memory<'a>) -> Self {
        Self {
            kernel,
            launch,
            memory,
            barriers: Barriers::new(0, 0),
            operands: vec![Operands::default(); kernel.cluster_size() * launch.warps()],
            tallies: vec![Tally::default(); kernel.code.len()],
            patience: 0,
            idle: 0,
        }
    }

    pub fn run_all(&mut self, model: &Model) -> Result<()> {
        let blocks = self.kernel.cluster_size();
        let count = blocks * self.launch.warps();
        let mut warps = SPARE.take();
        warps.resize_with(count.max(warps.len()), Warp::default);
        let shape = self.kernel.cluster_shape();
        let [across, down, deep] = [0, 1, 2].map(|axis| self.launch.grid[axis] / shape[axis]);
        let ends = model.ends.map_or(across, |ends| ends.div_ceil(shape[0])).min(across);
        for z in 0..deep {
            for y in 0..down {
                for x in (0..ends).chain((across - ends).max(ends)..across) {
                    self.patience = model.patience.saturating_mul(blocks as u64);
                    let cluster = [x, y, z];
                    self.run(cluster, &mut warps[..count])
                        .map_err(|fault| fault.at(self.describe_block(cluster)))?;
                }
            }
        }
        SPARE.set(warps);
        Ok(())
    }

    /// The block that is running.
    fn describe_block(&self, cluster: [u32; 3]) -> String {
        let rank = self.memory.block;
        let [x, y, z] = self.kernel.block_at(cluster, rank);
        let block = format!("block ({x}, {y}, {z}) of `{}`", self.kernel.name);
        if rank == 0 {
            return block;
        }
        let first = rank * self.launch.warps() * LANES;
        format!("{block}, whose threads are numbered from {first} in its cluster")
    }

    fn run(&mut self, cluster: [u32; 3], warps: &mut [Warp]) -> Result<()> {
        let per_block = self.launch.warps();
        self.memory.start_cluster();
        self.barriers = Barriers::new(self.kernel.cluster_size(), per_block);
        for (number, warp) in warps.iter_mut().enumerate() {
            warp.start(self.kernel, self.launch, cluster, number);
        }
        let mut running = warps.len();
        self.idle = 0;
        while running > 0 {
            let start = self.memory.clock.now();
            let mut has_moved = false;
            for (number, warp) in warps.iter_mut().enumerate() {
                if !self.barriers.wake(number, &mut self.memory.clock) {
                    continue;
                }
                self.memory.block = number / per_block;
                let turn = self.advance(warp, number)?;
                has_moved |= turn != Turn::Polled;
                if turn == Turn::Exited {
                    running -= 1;
                    if self.barriers.exit(number, &mut self.memory.clock) {
                        self.memory.end_block(number / per_block)?;
                    }
                }
            }
            has_moved |= self.memory.clock.now() != start;
            self.idle = if has_moved { 0 } else { self.idle + 1 };
            if self.idle == IDLE_LIMIT {
                return Err(self.stuck(warps));
            }
        }
        Ok(())
    }

    /// Says what each warp waits for. If that is only other warps, they have gone different ways.
    fn stuck(&self, warps: &[Warp]) -> Fault {
        let mut cause = Cause::Divergence;
        let mut message = String::from("no warp can go on");
        let mut last = String::new();
        for (number, warp) in warps.iter().enumerate() {
            let state = self.barriers.state(number);
            if matches!(state, State::Running | State::WantsRegisters(_)) {
                cause = Cause::Deadlock;
            }
            let mut plight = match (state, warp.awaited) {
                (State::Running, Some((id, parity))) => {
                    format!("waits for parity {parity} of {}", self.memory.describe_mbarrier(id))
                }
                _ => state.to_string(),
            };
            if state != State::Exited {
                _ = write!(plight, ", at {}", self.kernel.code[warp.stopped_at]);
            }
            if plight == last {
                _ = write!(message, "; so does warp {number}");
            } else {
                _ = write!(message, "\n  warp {number} {plight}");
            }
            last = plight;
        }
        Fault { cause, message }
    }
}
