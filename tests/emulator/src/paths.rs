//! Runs a warp for as long as it can go on, and its lanes one path at a time when they diverge.

use std::array;

use crate::barriers::{Gate, State};
use crate::cluster::{Cluster, unravel};
use crate::device::Launch;
use crate::fault::{Fault, Result, ensure, fault};
use crate::flights::Flights;
use crate::kernel::{Kernel, Members, Op};
use crate::memory::RANK_SHIFT;
use crate::names::Preset;
use crate::warp::{LANES, Mask, Registers, Step, has, lanes};

/// Lanes that poll hold back the rest of their warp, so that they can meet again. After so many idle
/// rounds, it may be the rest that they wait for.
const IDLE_BEFORE_OVERTAKING: u32 = 8;

#[derive(Default)]
pub struct Warp {
    registers: Registers,
    /// Together they hold the lanes that have not exited.
    paths: Vec<Path>,
    /// The instruction that ended its last turn.
    pub stopped_at: usize,
    /// The mbarrier and the parity of its last wait that failed.
    pub awaited: Option<(usize, u64)>,
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: Mask,
    status: Status,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Ready,
    /// For the other members of a collective instruction.
    Waiting,
    /// It has polled in vain, and lets the other paths run.
    Yielding,
}

/// Why a warp's turn has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Blocked,
    /// On an mbarrier, in vain.
    Polled,
    Exited,
}

impl Warp {
    /// `number` counts through the cluster.
    pub fn start(&mut self, kernel: &Kernel, launch: &Launch, cluster: [u32; 3], number: usize) {
        let layout = &kernel.layout;
        let slots = layout.slots as usize;
        let rank = number / launch.warps();
        let number = number % launch.warps();
        let shape = kernel.cluster_shape();
        let block = kernel.block_at(cluster, rank);
        let Registers { values, defined, flights } = &mut self.registers;
        values.resize(values.len().max(slots), [0; LANES]);
        defined.clear();
        defined.resize(slots, 0);
        if layout.has_products {
            *flights = Flights::new(slots);
        }
        for (&preset, &slot) in &layout.presets {
            defined[slot as usize] = Mask::MAX;
            values[slot as usize] = array::from_fn(|lane| match preset {
                Preset::Constant(value) => value,
                Preset::Shared(address) => address | (rank as u64) << RANK_SHIFT,
                Preset::Thread(axis) => unravel(number * LANES + lane, launch.block)[axis].into(),
                Preset::Threads(axis) => launch.block[axis].into(),
                Preset::Block(axis) => block[axis].into(),
                Preset::Blocks(axis) => launch.grid[axis].into(),
                Preset::Cluster(axis) => cluster[axis].into(),
                Preset::Clusters(axis) => (launch.grid[axis] / shape[axis]).into(),
                Preset::BlockInCluster(axis) => (block[axis] % shape[axis]).into(),
                Preset::BlocksInCluster(axis) => shape[axis].into(),
                Preset::Rank => rank as u64,
                Preset::Ranks => kernel.cluster_size() as u64,
                Preset::Lane => lane as u64,
                Preset::Warp => number as u64,
                Preset::DynamicShared => launch.dynamic_shared as u64,
            });
        }
        let absent = ((number + 1) * LANES).saturating_sub(launch.threads());
        self.paths = vec![Path { at: 0, lanes: Mask::MAX >> absent, status: Status::Ready }];
    }
}

impl Cluster<'_> {
    pub fn advance(&mut self, warp: &mut Warp, number: usize) -> Result<Turn> {
        while !warp.paths.is_empty() {
            let chosen = if warp.paths.len() == 1 { 0 } else { self.choose(&mut warp.paths)? };
            let at = warp.paths[chosen].at;
            let end = self.step(warp, number, chosen).map_err(|fault| self.locate(fault, at))?;
            if let Some(turn) = end {
                warp.stopped_at = at;
                return Ok(turn);
            }
        }
        Ok(Turn::Exited)
    }

    /// Joins the paths that have met, and picks the one that is furthest from the end.
    fn choose(&self, paths: &mut Vec<Path>) -> Result<usize> {
        paths.sort_unstable_by_key(|path| path.at);
        paths.dedup_by(|late, early| {
            let met = late.at == early.at;
            if met {
                early.lanes |= late.lanes;
                early.status = Status::Ready;
            }
            met
        });
        if paths.iter().all(|path| path.status != Status::Ready) {
            for path in paths.iter_mut().filter(|path| path.status == Status::Yielding) {
                path.status = Status::Ready;
            }
        }
        let depths = self.kernel.depths();
        let ready = paths.iter().enumerate().filter(|(_, path)| path.status == Status::Ready);
        let deepest = ready.max_by_key(|(_, path)| depths[path.at]).map(|(index, _)| index);
        deepest.ok_or_else(|| {
            let stuck = fault!(Divergence, "the lanes of a warp wait for each other");
            paths.iter().fold(stuck, |fault, path| self.locate(fault, path.at))
        })
    }

    fn step(&mut self, warp: &mut Warp, number: usize, chosen: usize) -> Result<Option<Turn>> {
        ensure!(self.patience > 0, Runaway, "a block has run too many instructions");
        self.patience -= 1;
        let Warp { registers, paths, .. } = warp;
        let Path { at, lanes: here, .. } = paths[chosen];
        let instruction = &self.kernel.code[at];
        let live = paths.iter().fold(0, |live, path| live | path.lanes);
        let mut step = Step {
            registers,
            memory: &mut self.memory,
            operands: &mut self.operands,
            warp: number,
            active: here,
            live,
            awaited: None,
        };
        if let Some(guard) = instruction.guard {
            step.active = step.test(guard)?;
        }
        let active = step.active;
        if active == 0 {
            paths[chosen].at += 1;
            return Ok(None);
        }

        if let Some(members) = instruction.op.members() {
            let needed = lanes_of(&step, members)?;
            if needed & !here != 0 {
                paths[chosen].status = Status::Waiting;
                return Ok(None);
            }
            let skipping = needed & !active;
            ensure!(skipping == 0, Divergence, "lanes {skipping:#010x} of warp {number} skip it");
            let gate = match instruction.op {
                Op::SetRegisters { count, .. } => Gate::Registers(count),
                _ => Gate::Instruction(at),
            };
            if matches!(members, Members::Warpgroup) && !self.barriers.admit(number, gate)? {
                return Ok(Some(Turn::Blocked));
            }
        }
        if self.kernel.layout.has_products {
            step.registers.flights.access(&instruction.uses)?;
        }

        paths[chosen].at += 1;
        let tally = &mut self.tallies[at];
        tally.counts.executions += 1;
        match instruction.op {
            Op::Plain(ref action) | Op::Collective(_, ref action) => {
                action(&mut step)?;
                step.memory.count(tally);
                if step.awaited.is_none() {
                    return Ok(None);
                }
                warp.awaited = step.awaited;
                if self.idle >= IDLE_BEFORE_OVERTAKING && paths.len() > 1 {
                    paths[chosen].status = Status::Yielding;
                }
                return Ok(Some(Turn::Polled));
            }
            Op::Barrier { name, threads, waits } => {
                let name = step.uniform(name, "a barrier")? as usize;
                let threads = threads.map(|slot| step.uniform(slot, "a count")).transpose()?;
                let threads = threads.map(|count| count as usize);
                self.barriers.arrive(number, name, threads, waits, &mut self.memory.clock)?;
                return Ok(Some(Turn::Blocked));
            }
            Op::ClusterArrive { releases } => {
                self.barriers.arrive_in_cluster(number, releases, &mut self.memory.clock)?
            }
            Op::ClusterWait => self.barriers.wait_in_cluster(number)?,
            Op::SetRegisters { count, grows } => {
                self.barriers.resize(number, count, grows, self.kernel.registers())?
            }
            Op::Branch { target, .. } if active == here => paths[chosen].at = target,
            Op::Branch { target, uniform } => {
                ensure!(!uniform, Divergence, "only lanes {active:#010x} take a uniform branch");
                paths[chosen].lanes &= !active;
                paths.push(Path { at: target, lanes: active, status: Status::Ready });
            }
            Op::Exit => paths.retain_mut(|path| {
                path.status = Status::Ready;
                path.lanes &= !active;
                path.lanes != 0
            }),
            Op::Trap => return Err(fault!(Trap, "warp {number} reached it")),
        }
        let goes_on = self.barriers.state(number) == State::Running;
        Ok(if goes_on { None } else { Some(Turn::Blocked) })
    }

    fn locate(&self, fault: Fault, at: usize) -> Fault {
        fault.at(&self.kernel.code[at])
    }
}

fn lanes_of(step: &Step, members: Members) -> Result<Mask> {
    let slot = match members {
        Members::Mask(slot) => slot,
        Members::Live => return Ok(step.live),
        Members::Warp | Members::Warpgroup => {
            let absent = !step.live;
            ensure!(absent == 0, Divergence, "lanes {absent:#010x} of warp {} are gone", step.warp);
            return Ok(Mask::MAX);
        }
    };
    let masks = step.known(slot, "a member mask")?;
    lanes(step.active).try_fold(0, |all, lane| {
        let mask = masks[lane] as Mask;
        ensure!(has(mask, lane), Undefined, "thread {} is not in its own mask", step.thread(lane));
        Ok(all | mask & step.live)
    })
}
