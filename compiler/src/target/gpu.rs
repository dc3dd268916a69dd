//! The GPUs: what each compute capability has.

use opweld_codegen::{Backend, Processor};
use opweld_ir::Precision;

use super::{Hardware, Machine, Rates, Speedup};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Gpu {
    /// Times ten.
    pub capability: u32,
    /// Whether it has Hopper's warpgroup products, and TMA to feed them.
    pub has_warpgroups: bool,
}

/// An H100 without its tensor cores, at about three quarters of NVIDIA's peak rates. None is measured.
const H100: Rates = Rates {
    cores: 132.0,
    lanes: 4.0,
    launch_ns: 3000.0,
    wake_ns: 0.0,
    flops_per_ns: 380.0,
    private_cache: None,
    shared_cache: None,
    memory_bytes_per_ns: 19.0,
};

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

/// `wgmma` has the whole peak, of which `mma.sync` has two thirds, and takes FP8 as it is. MXFP8 waits
/// for the FMAs that apply its scales.
const WARPGROUPS: &[Speedup] = &[
    Speedup { precision: Precision::Tf32, products: 4.5, attention: 2.0 },
    Speedup { precision: Precision::Bf32, products: 7.5, attention: 6.0 },
    Speedup { precision: Precision::Mxfp8, products: 5.0, attention: 2.0 },
    Speedup { precision: Precision::Fp8, products: 11.0, attention: 1.0 },
];

impl Gpu {
    pub(super) fn machine(self) -> Machine {
        let speedups = match self.capability {
            _ if self.has_warpgroups => WARPGROUPS,
            80 => WITHOUT_FP8,
            90 | 100 => CONVERTED_FP8,
            _ => NATIVE_FP8,
        };
        let processor =
            Processor::Cuda { capability: self.capability, is_specific: self.has_warpgroups };
        Machine {
            backend: Backend::Llvm,
            processor,
            hardware: Hardware::Gpu(self),
            rates: H100,
            speedups,
        }
    }

    pub fn has_fp8(self) -> bool {
        self.capability >= 89
    }

    /// Whether its `mma` applies the scales of MX blocks.
    pub fn scales_blocks(self) -> bool {
        self.capability == 120
    }
}
