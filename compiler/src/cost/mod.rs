//! The one cost model. Every pass that chooses asks it, and reports show its figures.
//!
//! A launch is so much [`Work`], and [`Rates::time_ns`] says how long that takes. The other files
//! count work. Arithmetic is in flops, and any other instruction counts as the FMA that it displaces.
//!
//! | File | Counts |
//! |---|---|
//! | [`ops`] | the arithmetic of one op |
//! | [`loads`] | what each kind of load adds |
//! | [`kernel`] | a fused kernel, op by op |
//! | [`product`] | a matmul's padding and packing |
//! | [`windows`] | each method for a convolution or a pool |
//! | [`policies`] | what a precision policy saves |
//! | [`saving`] | a value that is saved for a backward pass, or computed again |

pub(crate) mod kernel;
pub(crate) mod loads;
mod ops;
pub(crate) mod policies;
pub(crate) mod product;
pub(crate) mod saving;
pub(crate) mod windows;

use std::ops::{Add, Mul};

use opweld_runtime::{LaunchProfile, Target};

pub(crate) use ops::{bytes, flops, instructions, summing_flops};

use crate::target::{CacheLevel, Machine, Rates};

/// What a launch does.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Work {
    pub bytes: f64,
    pub flops: f64,
    /// The bytes that have to stay in a cache for it to serve them.
    pub footprint: f64,
    /// The pieces that cores can share.
    pub tiles: f64,
}

impl Work {
    /// With tiles for any number of cores.
    pub fn new(bytes: f64, flops: f64) -> Self {
        Self { bytes, flops, footprint: bytes, tiles: f64::INFINITY }
    }

    /// For a kernel that moves tensors of these sizes. Its largest, and as much again for its result,
    /// decide the cache, so that joining two kernels does not make either one's data dearer.
    pub fn moving(tensors: impl IntoIterator<Item = f64>, flops: f64) -> Self {
        let mut work = Self::new(0.0, flops);
        for bytes in tensors {
            work.bytes += bytes;
            work.footprint = work.footprint.max(2.0 * bytes);
        }
        work
    }

    /// For data that comes from memory, however little of it one launch has.
    pub fn streamed(bytes: f64, flops: f64) -> Self {
        Self { footprint: f64::INFINITY, ..Self::new(bytes, flops) }
    }

    pub fn in_tiles(self, tiles: f64) -> Self {
        Self { tiles, ..self }
    }
}

/// In flops.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Arithmetic {
    /// What narrower operands can make faster, counted as in f32.
    pub products: f64,
    pub rest: f64,
}

impl Arithmetic {
    pub fn total(self, speedup: f64) -> f64 {
        self.products / speedup + self.rest
    }
}

impl Add for Arithmetic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { products: self.products + other.products, rest: self.rest + other.rest }
    }
}

impl Mul<f64> for Arithmetic {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self { products: self.products * times, rest: self.rest * times }
    }
}

/// How much of its memory's time a kernel pays when its arithmetic is the limit. Loads and stores take
/// slots of their own, and wait. With less, fusion would store what one or two instructions make.
const MEMORY_EXPOSED: f64 = 1.0 / 2.0;
/// The converse. It is small, but waste that hides under the traffic is still to lose a tie.
const ARITHMETIC_EXPOSED: f64 = 1.0 / 8.0;

impl Rates {
    /// On one core or on all, whichever is sooner.
    pub fn time_ns(&self, work: Work) -> f64 {
        if work.tiles == 0.0 {
            return 0.0;
        }
        let alone = self.launch_ns + self.core_ns(work, self.private_cache);
        alone.min(self.wake_ns + self.shared_ns(work))
    }

    /// On all cores, if they are awake. Unlike [`Self::time_ns`] it prices the same work the same
    /// in a small launch and a large one, so what it favours at the expected sizes holds at others.
    pub fn shared_ns(&self, work: Work) -> f64 {
        // Cores idle while the last round of tiles is worked on.
        let rounds = (work.tiles / self.cores).ceil();
        let busy_cores = if work.tiles.is_finite() { work.tiles / rounds } else { self.cores };
        // What one core wrote, another reads, so no core's own cache serves.
        self.launch_ns + self.core_ns(work, None) / busy_cores
    }

    /// What it takes of one core's time.
    fn core_ns(&self, work: Work, private_cache: Option<CacheLevel>) -> f64 {
        let mut caches = private_cache.into_iter().chain(self.shared_cache);
        let cache = caches.find(|cache| work.footprint <= cache.bytes);
        let memory =
            work.bytes / cache.map_or(self.memory_bytes_per_ns, |cache| cache.bytes_per_ns);
        let arithmetic = work.flops / self.flops_per_ns;
        (arithmetic + memory * MEMORY_EXPOSED).max(memory + arithmetic * ARITHMETIC_EXPOSED)
    }

    /// The flops that one instruction on a whole vector displaces.
    pub fn flops_per_instruction(&self) -> f64 {
        2.0 * self.lanes
    }

    /// How many vectors hold `len` elements.
    pub fn vectors(&self, len: f64) -> f64 {
        (len / self.lanes).ceil()
    }

    /// Fetching an f32 weight from memory takes as long as using it so many times.
    pub fn uses_per_fetch(&self) -> f64 {
        let fetching_ns = size_of::<f32>() as f64 / self.memory_bytes_per_ns;
        let multiply_add_ns = 2.0 / self.flops_per_ns;
        fetching_ns / multiply_add_ns
    }
}

/// How long the cost model takes a launch to be, in milliseconds, on the machine that `target` stands
/// for. A real one is faster or slower by about the same factor for all launches. A CPU's launch is
/// shared among `threads`.
pub fn estimated_ms(target: Target, threads: usize, launch: &LaunchProfile) -> f64 {
    let machine = Machine::of(target);
    let cores = if machine.is_gpu() { machine.rates.cores } else { threads.max(1) as f64 };
    let work = Work::new(launch.bytes, launch.cost).in_tiles(launch.tiles as f64);
    Rates { cores, ..machine.rates }.time_ns(work) / 1e6
}
