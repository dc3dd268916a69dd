//! What a matrix product takes beyond its multiply-adds: padding to register tiles, and packing.

use super::Arithmetic;
use crate::target::{Cpu, Hardware, Machine, Rates, TileShape};

/// Packing a vector that is contiguous in memory, in instructions: a load, a store, and the wait for each.
pub(super) const COPY: f64 = 4.0;
/// A tile of one vector loads a factor for every FMA, and so is this much slower than a wider one.
const NARROW_SLOWDOWN: f64 = 1.25;
/// Another tile is taken only if it leaves this share of the work, since the first is the fastest.
const CLEARLY_LESS: f64 = 0.95;
/// The rows in a block of a product. Where windows are its right operand, each block packs them again.
pub(super) const BLOCK_ROWS: f64 = 192.0;
/// A left operand is packed, and its prologue run, once for about this many columns.
const COLUMNS_PER_PACKING: f64 = 512.0;

/// The side of a tile whose operands a producer warpgroup computes.
const STAGED_SIDE: f64 = 128.0;
/// That warpgroup is a third of its block, and alone hides little latency. This is not measured.
const PRODUCER_SLOWDOWN: f64 = 3.0;

/// The tile with clearly the least padding for `m` rows and `n` columns, as far as they are known.
/// Padding columns are fetched as well as computed, so with few rows they count for more than rows.
pub(crate) fn least_padded_tile(
    cpu: &Cpu,
    rates: &Rates,
    lanes: usize,
    [m, n]: [Option<i64>; 2],
) -> TileShape {
    let padded = |len: Option<i64>, unit: usize| {
        len.map_or(1.0, |len| (len.max(1) as u64).next_multiple_of(unit as u64) as f64)
    };
    let work = |(rows, vectors): TileShape| {
        padded(n, vectors * lanes) * (padded(m, rows / 2) + rates.uses_per_fetch())
    };
    let mut best = cpu.product_tiles[0];
    for &shape in cpu.product_tiles {
        if work(shape) < CLEARLY_LESS * work(best) {
            best = shape;
        }
    }
    best
}

/// The same, or the narrow tile if one vector holds all the columns.
pub(crate) fn best_tile(
    cpu: &Cpu,
    rates: &Rates,
    lanes: usize,
    [m, n]: [Option<i64>; 2],
) -> TileShape {
    if n.is_some_and(|n| n <= lanes as i64) {
        cpu.narrow_tile
    } else {
        least_padded_tile(cpu, rates, lanes, [m, n])
    }
}

impl Machine {
    /// The FMAs that each entry of a left operand takes, against `columns` on the right.
    pub(super) fn fmas_per_entry(&self, columns: f64) -> f64 {
        let vectors = self.rates.vectors(columns);
        let Hardware::Cpu(cpu) = &self.hardware else { return vectors };
        if vectors <= 1.0 {
            return vectors * NARROW_SLOWDOWN;
        }
        let padded = |&(_, width): &TileShape| (vectors / width as f64).ceil() * width as f64;
        cpu.product_tiles.iter().map(padded).fold(f64::INFINITY, f64::min)
    }
}

/// How often each entry of a left operand is evaluated. A few rows are packed by each of several threads.
pub(super) fn packings(columns: f64) -> f64 {
    (columns / COLUMNS_PER_PACKING).max(2.0)
}

/// The same, if it has so many rows. With a block of them for each core, none shares another's.
pub(super) fn packings_of(rows: f64, columns: f64, rates: &Rates) -> f64 {
    if rows >= BLOCK_ROWS * rates.cores {
        (columns / COLUMNS_PER_PACKING).max(1.0)
    } else {
        packings(columns)
    }
}

/// The same for an operand of a warpgroup's product, if the other has so many rows or columns.
pub(super) fn stagings(others: f64) -> f64 {
    (others / STAGED_SIDE).ceil().max(1.0) * PRODUCER_SLOWDOWN
}

/// Of `rows` by `depth` times `depth` by `columns`. `packed` entries of the right operand are not constants.
pub(super) fn arithmetic(
    machine: &Machine,
    [rows, depth, columns]: [f64; 3],
    packed: f64,
) -> Arithmetic {
    let rates = &machine.rates;
    let fmas = rows * depth * machine.fmas_per_entry(columns);
    let copies = rows * (rates.vectors(depth) + rates.vectors(columns)) + packed / rates.lanes;
    Arithmetic { products: fmas, rest: copies * COPY } * rates.flops_per_instruction()
}
