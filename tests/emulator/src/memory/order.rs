//! Finds races. Each byte remembers its last write and its last reads, and an access is a race unless
//! barriers, or being the same thread, put every access that it conflicts with before it.

use super::clock::{Actor, Clock, NEVER, Stamp};
use crate::fault::{Result, ensure, fault};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Through the non-coherent cache, which need not see what this launch has written.
    CachedRead,
    Write,
    /// Of what the bytes hold already, as when every lane stores a row's sum.
    Rewrite,
    Atomic,
    /// A `cp.async` starts, and nothing may touch the bytes until it has landed.
    Issue,
    /// The bytes become an mbarrier, and nothing may touch them until it is invalidated.
    Reserve,
    /// Ends either of those.
    Land,
    /// Through the async proxy. It goes on until this actor is known to have finished.
    AsyncRead(Actor),
    AsyncWrite(Actor),
}

const IN_FLIGHT: u32 = u32::MAX;
const RESERVED: u32 = u32::MAX - 1;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Record {
    write: Stamp,
    read: Stamp,
}

const PAGE: usize = 1024;

/// The records of a region's bytes, in pages that are made as they are touched.
#[derive(Default)]
pub struct History(Vec<Option<Box<[Record; PAGE]>>>);

impl Access {
    pub fn stores(self) -> bool {
        !matches!(self, Self::Read | Self::CachedRead | Self::AsyncRead(_))
    }
}

impl Record {
    /// Checks an access that `actor` makes or starts, and adds it.
    #[inline]
    pub fn after(self, clock: &mut Clock, actor: Actor, access: Access) -> Result<Self> {
        let Self { write, read } = self;
        let stamp = clock.stamp(actor);
        if access == Access::Land {
            return Ok(Self { write: stamp, read });
        }
        ensure!(write.time != IN_FLIGHT, Race, "{} has not waited for its copy to it", write.actor);
        ensure!(write.time != RESERVED, Undefined, "it holds an mbarrier");

        let joins_atomics = access == Access::Atomic && write.actor == Actor::Atomics;
        let joins_writers = access == Access::Rewrite && !write.actor.is_asynchronous();
        if !joins_atomics && !joins_writers {
            require(clock, write, actor, "written")?;
        }
        if access.stores() {
            require(clock, read, actor, "read")?;
        }
        Ok(match access {
            Access::Read | Access::CachedRead => {
                let is_fresh = access == Access::Read || write.time == NEVER;
                ensure!(is_fresh, Race, "`.nc` may miss what this launch has written to it");
                Self { write, read: clock.join(read, actor, actor) }
            }
            Access::AsyncRead(reader) => {
                ensure!(
                    clock.is_fenced(write, actor),
                    Race,
                    "{} has written it, with no `fence.proxy.async` since",
                    write.actor
                );
                Self { write, read: clock.join(read, actor, reader) }
            }
            Access::Write | Access::Land => Self { write: stamp, read },
            Access::Rewrite => Self { write: clock.join(write, actor, actor), read },
            Access::Atomic => Self { write: clock.join_atomics(write, actor), read },
            Access::Issue => Self { write: Stamp { time: IN_FLIGHT, actor }, read },
            Access::Reserve => Self { write: Stamp { time: RESERVED, actor }, read },
            Access::AsyncWrite(writer) => Self { write: clock.stamp(writer), read },
        })
    }
}

#[inline]
fn require(clock: &Clock, earlier: Stamp, actor: Actor, verb: &str) -> Result<()> {
    if clock.precedes(earlier, actor) {
        return Ok(());
    }
    ensure!(!clock.is_foreign(earlier), Race, "another block has {verb} it");
    let culprit = clock.culprit(earlier, actor);
    if culprit.is_asynchronous() {
        return Err(fault!(Race, "{culprit} has {verb} it, and no wait for that comes first"));
    }
    Err(fault!(Race, "{culprit} has {verb} it, with no barrier since"))
}

impl History {
    pub fn forget(&mut self) {
        for page in self.0.iter_mut().flatten() {
            page.fill(Record::default());
        }
    }

    /// Replaces the records of some bytes, calling `update` once for each run of equal ones.
    #[inline]
    pub fn record(
        &mut self,
        mut offset: usize,
        size: usize,
        mut update: impl FnMut(Record) -> Result<Record>,
    ) -> Result<()> {
        let end = offset + size;
        while offset < end {
            let page = offset / PAGE;
            let start = offset % PAGE;
            let fitting = (end - offset).min(PAGE - start);
            if self.0.len() <= page {
                self.0.resize(page + 1, None);
            }
            let records = self.0[page].get_or_insert_with(|| Box::new([Record::default(); PAGE]));
            for same in records[start..start + fitting].chunk_by_mut(|a, b| a == b) {
                same.fill(update(same[0])?);
            }
            offset += fitting;
        }
        Ok(())
    }
}
