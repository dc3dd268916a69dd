//! Vector clocks: how much of each actor's past each thread knows of.

use rustc_hash::FxHashMap;

use super::clock::{Actor, Party, Stamp};
use crate::warp::{LANES, Mask};

/// The times before which an actor's accesses are known.
#[derive(Clone, Copy, Default)]
struct Horizon {
    ordered: u32,
    /// A `fence.proxy.async` has followed them.
    fenced: u32,
}

/// A horizon for each actor, by its column. Those past the end are zero.
#[derive(Clone, Default)]
pub struct View(Vec<Horizon>);

impl View {
    fn get(&self, column: usize) -> Horizon {
        self.0.get(column).copied().unwrap_or_default()
    }

    fn widened(&mut self, columns: usize) -> &mut [Horizon] {
        self.0.resize(self.0.len().max(columns), Horizon::default());
        &mut self.0
    }

    fn join(&mut self, other: &Self) {
        for (own, other) in self.widened(other.0.len()).iter_mut().zip(&other.0) {
            own.ordered = own.ordered.max(other.ordered);
            own.fenced = own.fenced.max(other.fenced);
        }
    }
}

pub struct Views {
    /// A warp's lanes share one view until some of them learn what the rest do not.
    warps: Vec<Vec<(Mask, View)>>,
    /// Each warp has the column of its number. Other actors get one when they first need it.
    columns: FxHashMap<Actor, usize>,
}

impl Views {
    pub fn new(warps: usize) -> Self {
        Self {
            warps: vec![vec![(Mask::MAX, View::default())]; warps],
            columns: (0..warps).map(|warp| (Actor::Warp(warp as u16), warp)).collect(),
        }
    }

    pub fn is_ordered(&self, stamp: Stamp, party: Party) -> bool {
        self.all_see(stamp, party, |horizon| horizon.ordered)
    }

    pub fn is_fenced(&self, stamp: Stamp, party: Party) -> bool {
        self.all_see(stamp, party, |horizon| horizon.fenced)
    }

    fn all_see(&self, stamp: Stamp, party: Party, time: impl Fn(Horizon) -> u32) -> bool {
        // What is known of a warp is known of its threads, and an mbarrier's phases end its copies.
        let wider = match stamp.actor {
            Actor::Thread(thread) => Actor::Warp(thread / LANES as u16),
            Actor::Copies(mbarrier) => Actor::Mbarrier(mbarrier),
            actor => actor,
        };
        self.of(party).all(|view| {
            let mut columns = [wider, stamp.actor].into_iter().filter_map(|a| self.columns.get(&a));
            columns.any(|&column| stamp.time < time(view.get(column)))
        })
    }

    fn of(&self, party: Party) -> impl Iterator<Item = &View> {
        let groups = self.warps[party.warp].iter();
        groups.filter(move |(lanes, _)| lanes & party.lanes != 0).map(|(_, view)| view)
    }

    /// The views of a party, which no other lane then shares.
    fn of_alone(&mut self, party: Party) -> impl Iterator<Item = &mut View> {
        let groups = &mut self.warps[party.warp];
        for index in 0..groups.len() {
            let inside = groups[index].0 & party.lanes;
            if inside != 0 && inside != groups[index].0 {
                groups[index].0 &= !inside;
                groups.push((inside, groups[index].1.clone()));
            }
        }
        groups.iter_mut().filter(move |(lanes, _)| lanes & party.lanes != 0).map(|(_, view)| view)
    }

    pub fn add(&mut self, stamp: Stamp, view: &mut View) {
        let next = self.columns.len();
        let column = *self.columns.entry(stamp.actor).or_insert(next);
        let horizon = &mut view.widened(column + 1)[column];
        horizon.ordered = horizon.ordered.max(stamp.time + 1);
    }

    pub fn share(&self, party: Party, into: &mut View) {
        for view in self.of(party) {
            into.join(view);
        }
    }

    pub fn share_only(&self, party: Party, into: &mut View, is_chosen: impl Fn(Actor) -> bool) {
        let horizons = into.widened(self.columns.len());
        for view in self.of(party) {
            for (_, &column) in self.columns.iter().filter(|&(&actor, _)| is_chosen(actor)) {
                horizons[column].ordered = horizons[column].ordered.max(view.get(column).ordered);
            }
        }
    }

    pub fn acquire(&mut self, party: Party, from: &View) {
        for view in self.of_alone(party) {
            view.join(from);
        }
    }

    /// With a view that holds all that the warp's lanes knew.
    pub fn replace(&mut self, warp: usize, view: &View) {
        let groups = &mut self.warps[warp];
        groups.truncate(1);
        groups[0].0 = Mask::MAX;
        groups[0].1.0.clone_from(&view.0);
    }

    /// Marks as fenced what a party knows of, and what is in `own`.
    pub fn fence(&mut self, party: Party, own: &View) {
        for view in self.of_alone(party) {
            for (column, horizon) in view.widened(own.0.len()).iter_mut().enumerate() {
                horizon.fenced = horizon.fenced.max(horizon.ordered).max(own.get(column).ordered);
            }
        }
    }
}
