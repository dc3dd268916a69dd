//! Runs the warps of a block, and the lanes of a warp when they diverge.

use std::array;
use std::cell::Cell;

use crate::device::{Launch, Model};
use crate::fault::{Fault, Result, ensure, fault};
use crate::kernel::{Kernel, Members, Op};
use crate::memory::Memory;
use crate::names::Preset;
use crate::traffic::Tally;
use crate::warp::{LANES, Mask, Registers, Step, has, lanes};

thread_local! {
    /// Register files run to megabytes, and fresh pages would cost more than most launches do.
    static SPARE: Cell<Vec<Warp>> = const { Cell::new(Vec::new()) };
}

#[derive(Default)]
struct Warp {
    registers: Registers,
    /// Together they hold the lanes that have not exited.
    paths: Vec<Path>,
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: Mask,
    /// For the other members of a collective instruction.
    waiting: bool,
}

pub struct Blocks<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch<'a>,
    pub memory: Memory<'a>,
    /// For each instruction.
    pub tallies: Vec<Tally>,
    /// How many more instructions this block may run.
    patience: u64,
}

impl<'a> Blocks<'a> {
    pub fn new(kernel: &'a Kernel, launch: &'a Launch, memory: Memory<'a>) -> Self {
        Self {
            kernel,
            launch,
            memory,
            tallies: vec![Tally::default(); kernel.code.len()],
            patience: 0,
        }
    }

    pub fn run(&mut self, model: &Model) -> Result<()> {
        let mut warps = SPARE.take();
        let count = self.launch.threads().div_ceil(LANES);
        warps.resize_with(count.max(warps.len()), Warp::default);
        let [across, down, deep] = self.launch.grid;
        let ends = model.ends.unwrap_or(across).min(across);
        for z in 0..deep {
            for y in 0..down {
                for x in (0..ends).chain((across - ends).max(ends)..across) {
                    self.patience = model.patience;
                    let place = || format!("block ({x}, {y}, {z}) of `{}`", self.kernel.name);
                    self.block([x, y, z], &mut warps[..count])
                        .map_err(|fault| fault.at(place()))?;
                }
            }
        }
        SPARE.set(warps);
        Ok(())
    }

    fn block(&mut self, block: [u32; 3], warps: &mut [Warp]) -> Result<()> {
        self.memory.start_block();
        for (number, warp) in warps.iter_mut().enumerate() {
            self.start(warp, number, block);
        }
        loop {
            let mut awaited = None;
            for (number, warp) in warps.iter_mut().enumerate() {
                let Some(barrier) = self.advance(warp, number)? else { continue };
                let first = *awaited.get_or_insert(barrier);
                ensure!(
                    barrier == first,
                    Divergence,
                    "warps wait at barriers {first} and {barrier}"
                );
            }
            if awaited.is_none() {
                return Ok(());
            }
            self.memory.clock.pass_barrier();
        }
    }

    fn start(&self, warp: &mut Warp, number: usize, block: [u32; 3]) {
        let layout = &self.kernel.layout;
        let launch = self.launch;
        let Registers { values, defined } = &mut warp.registers;
        values.resize(values.len().max(layout.slots as usize), [0; LANES]);
        defined.clear();
        defined.resize(layout.slots as usize, 0);
        for (&preset, &slot) in &layout.presets {
            defined[slot as usize] = Mask::MAX;
            values[slot as usize] = array::from_fn(|lane| match preset {
                Preset::Constant(value) => value,
                Preset::Thread(axis) => {
                    let stride: u32 = launch.block[..axis].iter().product();
                    ((number * LANES + lane) as u32 / stride % launch.block[axis]).into()
                }
                Preset::Threads(axis) => launch.block[axis].into(),
                Preset::Block(axis) => block[axis].into(),
                Preset::Blocks(axis) => launch.grid[axis].into(),
                Preset::Lane => lane as u64,
                Preset::Warp => number as u64,
                Preset::DynamicShared => launch.dynamic_shared as u64,
            });
        }
        let absent = ((number + 1) * LANES).saturating_sub(launch.threads());
        warp.paths = vec![Path { at: 0, lanes: Mask::MAX >> absent, waiting: false }];
    }

    /// Runs a warp until it exits, or reaches a barrier, whose number is returned.
    fn advance(&mut self, warp: &mut Warp, number: usize) -> Result<Option<u64>> {
        while !warp.paths.is_empty() {
            let chosen = if warp.paths.len() == 1 { 0 } else { self.choose(&mut warp.paths)? };
            let at = warp.paths[chosen].at;
            let barrier =
                self.step(warp, number, chosen).map_err(|fault| self.locate(fault, at))?;
            if barrier.is_some() {
                return Ok(barrier);
            }
        }
        Ok(None)
    }

    /// Joins the paths that have met, and picks the one that is furthest from the end.
    fn choose(&self, paths: &mut Vec<Path>) -> Result<usize> {
        paths.sort_unstable_by_key(|path| path.at);
        paths.dedup_by(|late, early| {
            let met = late.at == early.at;
            if met {
                *early = Path { at: early.at, lanes: early.lanes | late.lanes, waiting: false };
            }
            met
        });
        let depths = self.kernel.depths();
        let ready = paths.iter().enumerate().filter(|(_, path)| !path.waiting);
        let deepest = ready.max_by_key(|(_, path)| depths[path.at]).map(|(index, _)| index);
        deepest.ok_or_else(|| {
            let stuck = fault!(Divergence, "the lanes of a warp wait for each other");
            paths.iter().fold(stuck, |fault, path| self.locate(fault, path.at))
        })
    }

    fn step(&mut self, warp: &mut Warp, number: usize, chosen: usize) -> Result<Option<u64>> {
        ensure!(self.patience > 0, Runaway, "a block has run too many instructions");
        self.patience -= 1;
        let Warp { registers, paths } = warp;
        let Path { at, lanes: here, .. } = paths[chosen];
        let instruction = &self.kernel.code[at];
        let live = paths.iter().fold(0, |live, path| live | path.lanes);
        let mut step =
            Step { registers, memory: &mut self.memory, warp: number, active: here, live };
        if let Some(guard) = instruction.guard {
            step.active = step.test(guard)?;
        }
        let active = step.active;
        if active == 0 {
            paths[chosen].at += 1;
            return Ok(None);
        }

        let members = match instruction.op {
            Op::Collective(members, _) => members_of(&step, members)?,
            Op::Barrier(_) => live,
            _ => 0,
        };
        if members & !here != 0 {
            paths[chosen].waiting = true;
            return Ok(None);
        }
        let skipping = members & !active;
        ensure!(skipping == 0, Divergence, "lanes {skipping:#010x} of warp {number} skip it");

        paths[chosen].at += 1;
        let tally = &mut self.tallies[at];
        tally.counts.executions += 1;
        match instruction.op {
            Op::Plain(ref action) | Op::Collective(_, ref action) => {
                action(&mut step)?;
                self.memory.count(tally);
            }
            Op::Barrier(barrier) => return Ok(Some(barrier)),
            Op::Branch { target, .. } if active == here => paths[chosen].at = target,
            Op::Branch { target, uniform } => {
                ensure!(!uniform, Divergence, "only lanes {active:#010x} take a uniform branch");
                paths[chosen].lanes &= !active;
                paths.push(Path { at: target, lanes: active, waiting: false });
            }
            Op::Exit => paths.retain_mut(|path| {
                path.waiting = false;
                path.lanes &= !active;
                path.lanes != 0
            }),
            Op::Trap => return Err(fault!(Trap, "warp {number} reached it")),
        }
        Ok(None)
    }

    fn locate(&self, fault: Fault, at: usize) -> Fault {
        let instruction = &self.kernel.code[at];
        fault.at(format!("line {}: {}", instruction.line, instruction.text))
    }
}

fn members_of(step: &Step, members: Members) -> Result<Mask> {
    let Members::Mask(slot) = members else {
        let absent = !step.live;
        ensure!(absent == 0, Divergence, "lanes {absent:#010x} of warp {} are gone", step.warp);
        return Ok(Mask::MAX);
    };
    let masks = step.known(slot, "a member mask")?;
    lanes(step.active).try_fold(0, |all, lane| {
        let mask = masks[lane] as Mask;
        ensure!(has(mask, lane), Undefined, "thread {} is not in its own mask", step.thread(lane));
        Ok(all | mask & step.live)
    })
}
