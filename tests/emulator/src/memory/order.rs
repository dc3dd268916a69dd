//! Finds races. Each byte remembers its last write and its last reads, and an access is a race unless
//! barriers, or being the same thread, put every access that it conflicts with before it.

use std::fmt;

use crate::fault::{Result, ensure, fault};
use crate::warp::LANES;

/// Who made an access, or several that no barrier separates.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Actor {
    Thread(u16),
    Warp(u16),
    #[default]
    Block,
    Atomics,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Through the non-coherent cache, which need not see what this launch has written.
    CachedRead,
    Write,
    /// Of what the bytes hold already, as when every lane stores a row's sum.
    Rewrite,
    Atomic,
    /// An asynchronous copy starts, and nothing may touch the bytes until it has landed.
    Issue,
    Land,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Stamp {
    time: u32,
    actor: Actor,
}

const NEVER: u32 = 0;
const IN_FLIGHT: u32 = u32::MAX;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Record {
    write: Stamp,
    read: Stamp,
}

/// Ticks at each barrier of a launch.
#[derive(Default)]
pub struct Clock {
    now: u32,
    block_start: u32,
    barrier: u32,
    warp_barriers: [u32; 32],
}

const PAGE: usize = 1024;

/// The records of a region's bytes, in pages that are made as they are touched.
#[derive(Default)]
pub struct History(Vec<Option<Box<[Record; PAGE]>>>);

impl Actor {
    fn warp(self) -> Option<usize> {
        match self {
            Self::Thread(thread) => Some(usize::from(thread) / LANES),
            Self::Warp(warp) => Some(warp.into()),
            Self::Block | Self::Atomics => None,
        }
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Thread(thread) => write!(f, "thread {thread}"),
            Self::Warp(warp) => write!(f, "warp {warp}"),
            Self::Block => write!(f, "several warps"),
            Self::Atomics => write!(f, "an atomic"),
        }
    }
}

impl Clock {
    pub fn start_block(&mut self) {
        self.pass_barrier();
        self.block_start = self.now;
    }

    pub fn pass_barrier(&mut self) {
        self.now += 1;
        self.barrier = self.now;
    }

    pub fn pass_warp_barrier(&mut self, warp: usize) {
        self.now += 1;
        self.warp_barriers[warp] = self.now;
    }

    fn precedes(&self, earlier: Stamp, actor: Actor) -> bool {
        if earlier.time < self.barrier {
            return earlier.time == NEVER || earlier.time >= self.block_start;
        }
        let Some(warp) = actor.warp().filter(|&warp| earlier.actor.warp() == Some(warp)) else {
            return false;
        };
        earlier.time < self.warp_barriers[warp]
            || earlier.actor == actor && matches!(actor, Actor::Thread(_))
    }

    fn require(&self, earlier: Stamp, actor: Actor, verb: &str) -> Result<()> {
        if self.precedes(earlier, actor) {
            Ok(())
        } else if earlier.time < self.block_start {
            Err(fault!(Race, "another block has {verb} it"))
        } else {
            Err(fault!(Race, "{} has {verb} it, with no barrier since", earlier.actor))
        }
    }

    /// A stamp that precedes only what both `earlier` and an access by `actor` precede.
    fn join(&self, earlier: Stamp, actor: Actor) -> Stamp {
        let actor = match actor.warp() {
            _ if self.precedes(earlier, actor) => actor,
            _ if earlier.time < self.block_start => return earlier,
            Some(warp) if earlier.actor.warp() == Some(warp) => Actor::Warp(warp as u16),
            _ => Actor::Block,
        };
        Stamp { time: self.now, actor }
    }

    fn apply(
        &self,
        Record { write, read }: Record,
        actor: Actor,
        access: Access,
    ) -> Result<Record> {
        let stamp = Stamp { time: self.now, actor };
        let awaited = write.time != IN_FLIGHT || access == Access::Land;
        ensure!(awaited, Race, "{} has not waited for its copy to it", write.actor);
        let write = match access {
            Access::Land => return Ok(Record { write: stamp, read }),
            Access::Read | Access::CachedRead => {
                self.require(write, actor, "written")?;
                let is_fresh = access == Access::Read || write.time == NEVER;
                ensure!(is_fresh, Race, "`.nc` may miss what this launch has written to it");
                return Ok(Record { write, read: self.join(read, actor) });
            }
            Access::Rewrite => self.join(write, actor),
            Access::Atomic if write.actor == Actor::Atomics && write.time < self.block_start => {
                write
            }
            Access::Atomic if write.actor == Actor::Atomics => Stamp { time: self.now, ..write },
            Access::Write | Access::Issue | Access::Atomic => {
                self.require(write, actor, "written")?;
                match access {
                    Access::Issue => Stamp { time: IN_FLIGHT, actor },
                    Access::Atomic => Stamp { actor: Actor::Atomics, ..stamp },
                    _ => stamp,
                }
            }
        };
        self.require(read, actor, "read")?;
        Ok(Record { write, read })
    }
}

impl History {
    pub fn forget(&mut self) {
        for page in self.0.iter_mut().flatten() {
            page.fill(Record::default());
        }
    }

    pub fn record(
        &mut self,
        offset: usize,
        size: usize,
        clock: &Clock,
        actor: Actor,
        access: Access,
    ) -> Result<()> {
        let page = offset / PAGE;
        let start = offset % PAGE;
        let fitting = size.min(PAGE - start);
        if self.0.len() <= page {
            self.0.resize(page + 1, None);
        }
        let records = self.0[page].get_or_insert_with(|| Box::new([Record::default(); PAGE]));
        for same in records[start..start + fitting].chunk_by_mut(|a, b| a == b) {
            same.fill(clock.apply(same[0], actor, access)?);
        }
        if fitting < size {
            self.record(offset + fitting, size - fitting, clock, actor, access)
        } else {
            Ok(())
        }
    }
}
