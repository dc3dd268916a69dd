//! What happens before what, among the threads of a cluster and the work that they start.
//!
//! An access is stamped with its actor and the time, which ticks at each synchronisation. If a kernel
//! synchronises only whole blocks and whole warps, the time of the last barrier of each settles every
//! question. Any other kernel needs vector clocks, which are in [`Views`].

use std::fmt;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::views::{View, Views};
use crate::warp::{LANES, Mask, WARPGROUP, lanes};

/// Who made an access. Threads and warps are numbered through the whole cluster.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Actor {
    Thread(u16),
    Warp(u16),
    /// By the number of its first warp.
    Warpgroup(u16),
    /// Those whom no barrier separates.
    #[default]
    Several,
    Atomics,
    /// The `wgmma`s of a warpgroup.
    Products(u16),
    /// The phases of an mbarrier, and the tensor loads that they wait for.
    Mbarrier(u16),
    /// The `cp.async`s that an mbarrier waits for. Unlike tensor loads, they use the generic proxy.
    Copies(u16),
    /// A thread's tensor stores, as they read shared memory and as they write global memory.
    StoreReads(u16),
    StoreWrites(u16),
    /// The rounds of a named barrier.
    Barrier(u16),
    /// The start of the block of this rank.
    Start(u16),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Stamp {
    pub time: u32,
    pub actor: Actor,
}

pub const NEVER: u32 = 0;

/// Some lanes of a warp.
#[derive(Clone, Copy)]
pub struct Party {
    pub warp: usize,
    pub lanes: Mask,
    /// They are all that have not exited.
    pub is_whole: bool,
}

pub struct Clock {
    now: u32,
    cluster_start: u32,
    /// All that the cluster did before this comes before all that it does from now on.
    settled: u32,
    warp_barriers: Vec<u32>,
    keeps_views: bool,
    views: Views,
    /// With views, what each stamp of several actors stands for, by its time.
    crowds: FxHashMap<u32, Vec<Stamp>>,
}

impl Actor {
    fn warp(self) -> Option<usize> {
        match self {
            Self::Thread(thread) => Some(usize::from(thread) / LANES),
            Self::Warp(warp) => Some(warp.into()),
            _ => None,
        }
    }

    /// Whether its accesses outlast the instruction that starts them.
    pub fn is_asynchronous(self) -> bool {
        use Actor::{Copies, Mbarrier, Products, StoreReads, StoreWrites};
        matches!(self, Products(_) | Mbarrier(_) | Copies(_) | StoreReads(_) | StoreWrites(_))
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Thread(thread) => write!(f, "thread {thread}"),
            Self::Warp(warp) => write!(f, "warp {warp}"),
            Self::Warpgroup(warp) => write!(f, "the warpgroup from warp {warp}"),
            Self::Several => write!(f, "several warps"),
            Self::Atomics => write!(f, "an atomic"),
            Self::Products(warp) => write!(f, "a `wgmma` of the warpgroup from warp {warp}"),
            Self::Mbarrier(_) => write!(f, "a tensor load"),
            Self::Copies(_) => write!(f, "a `cp.async`"),
            Self::StoreReads(thread) | Self::StoreWrites(thread) => {
                write!(f, "a tensor store of thread {thread}")
            }
            Self::Barrier(_) => write!(f, "a barrier"),
            Self::Start(rank) => write!(f, "the block of rank {rank}"),
        }
    }
}

impl Party {
    pub fn warp(warp: usize) -> Self {
        Self { warp, lanes: Mask::MAX, is_whole: true }
    }

    pub fn thread(thread: usize) -> Self {
        Self { warp: thread / LANES, lanes: 1 << (thread % LANES), is_whole: false }
    }

    pub fn threads(self) -> impl Iterator<Item = usize> {
        lanes(self.lanes).map(move |lane| self.warp * LANES + lane)
    }

    /// The warp if it is whole, and otherwise each thread.
    pub fn actors(self) -> Vec<Actor> {
        if self.is_whole {
            return vec![Actor::Warp(self.warp as u16)];
        }
        self.threads().map(|thread| Actor::Thread(thread as u16)).collect()
    }
}

/// Asking what is in order.
impl Clock {
    pub fn now(&self) -> u32 {
        self.now
    }

    pub fn stamp(&self, actor: Actor) -> Stamp {
        Stamp { time: self.now, actor }
    }

    /// Whether it is from an earlier cluster, which nothing orders.
    pub fn is_foreign(&self, stamp: Stamp) -> bool {
        stamp.time != NEVER && stamp.time < self.cluster_start
    }

    /// Whether `earlier` comes before what a thread, a warp or a warpgroup does now.
    #[inline]
    pub fn precedes(&self, earlier: Stamp, actor: Actor) -> bool {
        if earlier.time < self.settled {
            return !self.is_foreign(earlier);
        }
        if earlier.actor == actor && matches!(actor, Actor::Thread(_)) {
            return true;
        }
        if self.keeps_views {
            return self.is_in_view(earlier, actor);
        }
        let warp = actor.warp().filter(|&warp| earlier.actor.warp() == Some(warp));
        warp.is_some_and(|warp| earlier.time < self.warp_barriers[warp])
    }

    fn is_in_view(&self, earlier: Stamp, actor: Actor) -> bool {
        match self.crowd(earlier) {
            Some(crowd) => crowd.iter().all(|&one| self.precedes(one, actor)),
            None => parties(actor).all(|party| self.views.is_ordered(earlier, party)),
        }
    }

    /// Whether it comes before what each thread of a party does now.
    pub fn precedes_all(&self, earlier: Stamp, party: Party) -> bool {
        let mut threads = party.threads().map(|thread| Actor::Thread(thread as u16));
        self.precedes(earlier, Actor::Warp(party.warp as u16))
            || threads.all(|thread| self.precedes(earlier, thread))
    }

    /// Whether it comes before what some thread of these warps does now.
    pub fn precedes_any(&self, earlier: Stamp, warps: Range<usize>) -> bool {
        let mut threads = warps.start * LANES..warps.end * LANES;
        threads.any(|thread| self.precedes(earlier, Actor::Thread(thread as u16)))
    }

    /// Whether the async proxy can see a write, in work that `actor` starts now.
    pub fn is_fenced(&self, write: Stamp, actor: Actor) -> bool {
        if write.time == NEVER || matches!(write.actor, Actor::Mbarrier(_) | Actor::StoreWrites(_))
        {
            return true;
        }
        match self.crowd(write) {
            Some(crowd) => crowd.iter().all(|&one| self.is_fenced(one, actor)),
            None => parties(actor).all(|party| self.views.is_fenced(write, party)),
        }
    }

    /// Who of `earlier` does not come before `actor`.
    pub fn culprit(&self, earlier: Stamp, actor: Actor) -> Actor {
        let mut crowd = self.crowd(earlier).into_iter().flatten();
        crowd.find(|&&one| !self.precedes(one, actor)).unwrap_or(&earlier).actor
    }

    fn crowd(&self, stamp: Stamp) -> Option<&Vec<Stamp>> {
        match stamp.actor {
            Actor::Several | Actor::Atomics => self.crowds.get(&stamp.time),
            _ => None,
        }
    }
}

/// The lanes that must all know of something for `actor` to.
fn parties(actor: Actor) -> impl Iterator<Item = Party> {
    let (first, count) = match actor {
        Actor::Thread(thread) => (Party::thread(thread.into()), 1),
        Actor::Warp(warp) => (Party::warp(warp.into()), 1),
        Actor::Warpgroup(warp) => (Party::warp(warp.into()), WARPGROUP),
        _ => unreachable!("{actor} runs no instructions"),
    };
    (0..count).map(move |index| Party { warp: first.warp + index, ..first })
}

/// Summing up accesses that are in no order.
impl Clock {
    /// A stamp that precedes only what both `earlier` and a new access precede. `issuer` starts that
    /// access, and `actor` makes it.
    #[inline]
    pub fn join(&mut self, earlier: Stamp, issuer: Actor, actor: Actor) -> Stamp {
        if self.precedes(earlier, issuer) {
            return self.stamp(actor);
        }
        if self.is_foreign(earlier) {
            return earlier;
        }
        match merge(earlier.actor, actor) {
            Some(both) => self.stamp(both),
            None => self.add_to_crowd(earlier, issuer, actor, Actor::Several),
        }
    }

    pub fn join_atomics(&mut self, earlier: Stamp, actor: Actor) -> Stamp {
        if self.is_foreign(earlier) {
            return earlier;
        }
        self.add_to_crowd(earlier, actor, actor, Actor::Atomics)
    }

    fn add_to_crowd(&mut self, earlier: Stamp, issuer: Actor, actor: Actor, name: Actor) -> Stamp {
        if !self.keeps_views {
            return self.stamp(name);
        }
        let mut latest = self.stamp(actor);
        let mut crowd = self.crowd(earlier).cloned().unwrap_or_else(|| vec![earlier]);
        crowd.retain(|&one| {
            if self.precedes(one, issuer) {
                return false;
            }
            let both = merge(one.actor, latest.actor);
            latest.actor = both.unwrap_or(latest.actor);
            both.is_none()
        });
        crowd.push(latest);
        let stamp = self.close(name);
        self.crowds.insert(stamp.time, crowd);
        stamp
    }
}

/// One actor whose latest access stands for those of two, if there is one.
#[inline]
fn merge(earlier: Actor, later: Actor) -> Option<Actor> {
    match later.warp() {
        Some(warp) if earlier.warp() == Some(warp) => Some(Actor::Warp(warp as u16)),
        None if earlier == later => Some(later),
        _ => None,
    }
}

/// Synchronising.
impl Clock {
    pub fn new(warps: usize, keeps_views: bool) -> Self {
        Self {
            now: NEVER,
            cluster_start: NEVER,
            settled: NEVER,
            warp_barriers: vec![NEVER; warps],
            keeps_views,
            views: Views::new(if keeps_views { warps } else { 0 }),
            crowds: FxHashMap::default(),
        }
    }

    /// The views need no clearing, since all that they hold is earlier than this.
    pub fn start_cluster(&mut self) {
        self.now += 1;
        self.cluster_start = self.now;
        self.settled = self.now;
        self.crowds.clear();
    }

    /// A stamp for all that `actor` has done so far, and for nothing that it does later.
    pub fn close(&mut self, actor: Actor) -> Stamp {
        let stamp = self.stamp(actor);
        self.now += 1;
        stamp
    }

    /// For all the warps of a block.
    pub fn pass_barrier(&mut self, warps: Range<usize>) {
        if !self.keeps_views {
            self.now += 1;
            self.settled = self.now;
            return;
        }
        let mut view = View::default();
        for warp in warps.clone() {
            self.release(Party::warp(warp), &mut view);
        }
        for warp in warps {
            self.views.replace(warp, &view);
        }
    }

    pub fn pass_warp_barrier(&mut self, warp: usize) {
        if self.keeps_views {
            return self.pass_barrier(warp..warp + 1);
        }
        self.now += 1;
        self.warp_barriers[warp] = self.now;
    }

    /// Adds to `view` all that a party has done or knows of.
    pub fn release(&mut self, party: Party, view: &mut View) {
        self.views.share(party, view);
        for actor in party.actors() {
            self.publish(self.stamp(actor), view);
        }
        self.now += 1;
    }

    /// A relaxed arrival orders no thread's accesses, but what had finished before it stays finished.
    pub fn release_relaxed(&mut self, party: Party, view: &mut View) {
        self.views.share_only(party, view, |actor| actor.warp().is_none());
    }

    pub fn acquire(&mut self, party: Party, view: &View) {
        self.views.acquire(party, view);
    }

    pub fn publish(&mut self, stamp: Stamp, view: &mut View) {
        self.views.add(stamp, view);
    }

    /// Puts `stamp` before all that a party does from now on.
    pub fn learn(&mut self, party: Party, stamp: Stamp) {
        let mut view = View::default();
        self.publish(stamp, &mut view);
        self.acquire(party, &view);
    }

    /// `fence.proxy.async` covers the party's own writes, and those that come before it.
    pub fn fence_proxy(&mut self, party: Party) {
        let mut own = View::default();
        for actor in party.actors() {
            self.publish(self.stamp(actor), &mut own);
        }
        self.now += 1;
        self.views.fence(party, &own);
    }
}
