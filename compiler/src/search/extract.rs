//! Extraction that knows about sharing.
//!
//! egg's own extractor prices trees, so a value with two users is paid for twice, and a residual
//! network exponentially often. Here an objective prices the whole program that a selection spells,
//! and a descent changes the selection while that gets cheaper.

use egg::{Analysis, EGraph, Id, Language};
use opweld_ir::checkpoint;

/// Bounds the descent by work. It normally ends by itself in the third sweep.
const SWEEPS: usize = 8;

/// For each class, the position of the chosen one among its nodes.
#[derive(Debug, Clone)]
pub(crate) struct Selection {
    positions: Vec<usize>,
    changes: Vec<Id>,
}

/// Choices that are made together.
pub(crate) type Move = Vec<(Id, usize)>;

pub(crate) trait Objective {
    /// Infinite if the selection is not a program.
    fn cost(&mut self, selection: &mut Selection) -> f64;

    /// The moves to try, in groups: the best of each group is taken.
    fn neighbourhoods(&self) -> Vec<Vec<Move>>;
}

impl Selection {
    /// The first node of every class.
    pub fn new<L: Language, N: Analysis<L>>(egraph: &EGraph<L, N>) -> Self {
        Self { positions: vec![0; egraph.nodes().len()], changes: Vec::new() }
    }

    /// The classes that moves have touched since the last call, for objectives that keep a running sum.
    pub fn take_changes(&mut self) -> Vec<Id> {
        std::mem::take(&mut self.changes)
    }

    /// `class` is canonical, as the children of a rebuilt e-graph's nodes are.
    pub fn position(&self, class: Id) -> usize {
        self.positions[usize::from(class)]
    }

    pub fn node<'e, L: Language, N: Analysis<L>>(
        &self,
        egraph: &'e EGraph<L, N>,
        class: Id,
    ) -> &'e L {
        &egraph[class].nodes[self.position(class)]
    }

    /// Makes a move, and gives the move that undoes it: an empty one if nothing changed.
    pub fn apply(&mut self, choices: &[(Id, usize)]) -> Move {
        let change = |&(class, choice): &(Id, usize)| {
            let old = std::mem::replace(&mut self.positions[usize::from(class)], choice);
            (old != choice).then_some((class, old))
        };
        let mut undo: Move = choices.iter().filter_map(change).collect();
        undo.reverse();
        self.changes.extend(undo.iter().map(|(class, _)| class));
        undo
    }
}

/// Improves a selection of finite cost until no move makes it cheaper.
pub(crate) fn extract(objective: &mut impl Objective, mut selection: Selection) -> Selection {
    let neighbourhoods = objective.neighbourhoods();
    let mut cost = objective.cost(&mut selection);
    debug_assert!(cost.is_finite());
    for _ in 0..SWEEPS {
        let before = cost;
        for moves in &neighbourhoods {
            checkpoint();
            let mut best = None;
            for candidate in moves {
                let undo = selection.apply(candidate);
                if !undo.is_empty() {
                    let trial = objective.cost(&mut selection);
                    // Sums in a different order differ in their last bits, which is no gain.
                    if trial < cost * (1.0 - 1e-12) {
                        (cost, best) = (trial, Some(candidate));
                    }
                    selection.apply(&undo);
                }
            }
            selection.apply(best.map_or(&[], |best| best));
        }
        if cost == before {
            break;
        }
    }
    selection
}
