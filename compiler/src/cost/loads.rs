//! What reading an operand costs, by the kind of load that it gets, in vector instructions.
//!
//! The figures are fitted to transposes, pads and strided copies that stay in the second-level cache.

use crate::analysis::access::{Access, Load};
use crate::target::Rates;

/// A gather, for each lane, with the arithmetic of that lane's address.
pub(super) const GATHER: f64 = 3.0;
/// The same if the lanes are [`FAR`] elements apart, or more. They then span many pages,
/// and often share a set of the cache.
const FAR_GATHER: f64 = 10.0;
const FAR: i64 = 256;
/// The same if the address takes a division, as where a vector straddles several short runs.
const DIVIDED_GATHER: f64 = 6.0;
/// The same if that address is data, and is divided in 64 bits for each axis of a broadcast.
const UNRAVELLED_GATHER: f64 = 30.0;
/// Finding where a run starts, and masking its end.
const RUN: f64 = 4.0;
/// Turning a square of elements in registers, for each element.
const TURN: f64 = 0.5;

/// In flops.
#[derive(Clone, Copy)]
pub(crate) struct AccessCost {
    /// Of its shuffles, or its gather.
    pub own: f64,
    /// Of cutting the loop into its runs. A loop pays for that once, by its shortest.
    pub of_loop: f64,
}

impl AccessCost {
    pub fn total(self) -> f64 {
        self.own + self.of_loop
    }
}

impl Rates {
    /// The instructions that load one vector.
    pub fn loading(&self, load: Load) -> f64 {
        match load {
            Load::Broadcast => 0.0,
            Load::Vector => 1.0,
            Load::Strided(vectors) => 2.0 * vectors as f64,
            Load::Gather => GATHER * self.lanes,
        }
    }

    /// What one element costs beyond its share of a plain vector load.
    pub fn access(&self, access: Access) -> AccessCost {
        let flops = self.flops_per_instruction();
        let plain = 1.0 / self.lanes;
        match access {
            Access::Even { stride, run } if Load::of(stride) != Load::Gather => {
                let run = run as f64;
                let swept = ((self.vectors(run) + RUN) / run).min(DIVIDED_GATHER);
                let shuffling = (self.loading(Load::of(stride)) - 1.0).max(0.0) / self.lanes;
                AccessCost { own: shuffling * flops, of_loop: (swept - plain) * flops }
            }
            Access::Even { stride, .. } if stride.saturating_abs() >= FAR => {
                AccessCost { own: (FAR_GATHER - plain) * flops, of_loop: 0.0 }
            }
            Access::Unravelled => AccessCost { own: UNRAVELLED_GATHER * flops, of_loop: 0.0 },
            _ => AccessCost { own: (GATHER - plain) * flops, of_loop: 0.0 },
        }
    }

    /// Turning one element of a matrix, in flops. Squares are turned whole, however few lines are in them.
    pub fn turning_flops(&self, lines: f64, width: f64) -> f64 {
        let padding = |len: f64| self.vectors(len.max(1.0)) * self.lanes / len.max(1.0);
        TURN * padding(lines) * padding(width) * self.flops_per_instruction()
    }
}
