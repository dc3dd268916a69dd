//! What the compiler knows of each target.

use opweld_codegen::{Backend, Processor};
use opweld_ir::Precision;
use opweld_runtime::Target;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Machine {
    pub backend: Backend,
    pub processor: Processor,
    pub vector_bytes: usize,
    /// How many registers go through a formula together. A narrow one alone would wait at each
    /// step, and would fetch and stream parts of lines.
    pub interleave: i64,
    /// Register tiles, as rows by vectors, that keep the FMA units busy without spilling. The
    /// first is the best, padding aside.
    pub product_tiles: &'static [(usize, usize)],
    /// Narrow, since heads are.
    pub attention_tile: (usize, usize),
    /// Further tiles that fit the registers, for the tuner to try.
    pub spare_tiles: &'static [(usize, usize)],
    /// The part of the second-level cache that a packed block of the left operand may take.
    pub block_bytes: i64,
    /// How much of the inner axis such a block spans.
    pub stretch: i64,
    /// Results larger than this would only evict other data, and are written past the caches.
    pub streaming_bytes: i64,
    /// Whether one instruction adds two products of bf16 to each lane.
    pub dots_pairs: bool,
    /// How much faster than in f32 products are under the policies that the hardware serves.
    pub speedups: &'static [Speedup],
    pub rates: Rates,
}

/// How fast it is, for the [cost model](crate::cost).
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rates {
    /// The cores, or multiprocessors, that the other rates are of.
    pub cores: f64,
    pub launch_ns: f64,
    pub bytes_per_ns: f64,
    pub flops_per_ns: f64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Speedup {
    pub precision: Precision,
    pub products: f64,
    pub attention: f64,
}

/// MXFP8 takes the same instruction, once it is decoded.
const BF16_DOTS: &[Speedup] = &[
    Speedup { precision: Precision::Bf32, products: 1.8, attention: 1.0 },
    Speedup { precision: Precision::Mxfp8, products: 1.8, attention: 1.0 },
];

/// Estimates for tensor cores, from NVIDIA's peak rates.
const TF32_CORES: Speedup = Speedup { precision: Precision::Tf32, products: 3.0, attention: 2.0 };
const BF16_CORES: Speedup = Speedup { precision: Precision::Bf32, products: 5.0, attention: 4.0 };

/// MXFP8 is decoded to bf16.
const WITHOUT_FP8: &[Speedup] = &[
    TF32_CORES,
    BF16_CORES,
    Speedup { precision: Precision::Mxfp8, products: 4.0, attention: 2.0 },
];

const NATIVE_FP8: &[Speedup] = &[
    TF32_CORES,
    BF16_CORES,
    Speedup { precision: Precision::Mxfp8, products: 4.0, attention: 2.0 },
    Speedup { precision: Precision::Fp8, products: 7.0, attention: 1.0 },
];

/// For sm_90 and sm_100, ptxas makes each `mma.sync` of FP8 into two of f16, after converting the
/// operands in registers. That is all of bf16's work and more.
const CONVERTED_FP8: &[Speedup] = &[
    TF32_CORES,
    BF16_CORES,
    Speedup { precision: Precision::Mxfp8, products: 3.0, attention: 2.0 },
    Speedup { precision: Precision::Fp8, products: 4.0, attention: 1.0 },
];

impl Machine {
    /// As LLVM serves it.
    pub fn of(target: Target) -> Self {
        let avx2 = Self {
            backend: Backend::Llvm,
            processor: Processor::X86_64V3,
            vector_bytes: 32,
            interleave: 2,
            product_tiles: &[(6, 2)],
            attention_tile: (6, 2),
            spare_tiles: &[(4, 3)],
            block_bytes: 144 << 10,
            stretch: 384,
            streaming_bytes: 24 << 20,
            dots_pairs: false,
            speedups: &[],
            rates: Rates { cores: 2.0, launch_ns: 1000.0, bytes_per_ns: 30.0, flops_per_ns: 150.0 },
        };
        if let Some(capability) = target.capability() {
            // Roughly an H100 without its tensor cores. The CPUs' tiles and caches play no part.
            let rates = Rates {
                cores: 132.0,
                launch_ns: 3000.0,
                bytes_per_ns: 2500.0,
                flops_per_ns: 50_000.0,
            };
            let speedups = match capability {
                80 => WITHOUT_FP8,
                90 | 100 => CONVERTED_FP8,
                _ => NATIVE_FP8,
            };
            return Self { processor: Processor::Cuda(capability), speedups, rates, ..avx2 };
        }
        match target {
            Target::X86_64V4 => Self {
                processor: Processor::X86_64V4,
                vector_bytes: 64,
                interleave: 1,
                product_tiles: &[(8, 3), (12, 2)],
                attention_tile: (12, 2),
                spare_tiles: &[(6, 4)],
                block_bytes: 256 << 10,
                stretch: 512,
                rates: Rates { flops_per_ns: 300.0, ..avx2.rates },
                ..avx2
            },
            Target::X86_64V4Bf16 => {
                Self { dots_pairs: true, speedups: BF16_DOTS, ..Self::of(Target::X86_64V4) }
            }
            // NEON has 32 registers, but no FMA with an operand in memory.
            Target::Aarch64 => Self {
                processor: Processor::Aarch64,
                vector_bytes: 16,
                interleave: 1,
                product_tiles: &[(6, 4), (8, 2)],
                attention_tile: (6, 4),
                spare_tiles: &[(8, 3)],
                rates: Rates { flops_per_ns: 75.0, ..avx2.rates },
                ..avx2
            },
            _ => avx2,
        }
    }

    /// That of a GPU, times ten, and otherwise zero.
    pub fn capability(&self) -> u32 {
        if let Processor::Cuda(capability) = self.processor { capability } else { 0 }
    }

    pub fn is_gpu(&self) -> bool {
        self.capability() > 0
    }

    pub fn speedup(&self, precision: Precision) -> Option<&Speedup> {
        self.speedups.iter().find(|speedup| speedup.precision == precision)
    }

    pub fn has_fp8(&self) -> bool {
        self.capability() >= 89
    }

    /// Whether its `mma` applies the scales of MX blocks.
    pub fn scales_blocks(&self) -> bool {
        self.capability() == 120
    }

    /// With the schedules of another target, if one is given.
    pub fn like(self, other: Option<Target>) -> Self {
        other.map_or(self, |other| Self { processor: self.processor, ..Self::of(other) })
    }

    /// The costs stay, so that what is fused does not depend on the back end.
    pub fn through(self, backend: Backend) -> Self {
        match backend {
            // Small tiles leave its register allocator room, and are less code to generate.
            Backend::Cranelift => Self {
                backend,
                vector_bytes: 16,
                interleave: 1,
                product_tiles: &[(4, 2)],
                attention_tile: (4, 2),
                spare_tiles: &[],
                dots_pairs: false,
                speedups: &[],
                ..self
            },
            _ => self,
        }
    }
}
