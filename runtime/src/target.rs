//! The kinds of machine that code is generated for.

#[cfg(target_arch = "aarch64")]
use std::arch::is_aarch64_feature_detected as has_feature;
#[cfg(target_arch = "x86_64")]
use std::arch::is_x86_feature_detected as has_feature;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{ArtifactError, cuda};

/// An instruction set to compile for. It prints and parses as `cpu:x86-64-v3` or `cuda:sm_80`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Target {
    /// AVX2 and FMA.
    #[serde(rename = "cpu:x86-64-v3")]
    X86_64V3,
    /// AVX-512.
    #[serde(rename = "cpu:x86-64-v4")]
    X86_64V4,
    /// Armv8-A with NEON.
    #[serde(rename = "cpu:aarch64")]
    Aarch64,
    /// AVX-512 with the dot products of bytes and of bf16.
    #[serde(rename = "cpu:x86-64-v4-bf16")]
    X86_64V4Bf16,
    /// AVX-512 with the dot product of bytes.
    #[serde(rename = "cpu:x86-64-v4-vnni")]
    X86_64V4Vnni,
    /// Armv8-A with the dot product of bytes.
    #[serde(rename = "cpu:aarch64-dotprod")]
    Aarch64Dotprod,
    /// The same, with the product of small matrices of bytes.
    #[serde(rename = "cpu:aarch64-i8mm")]
    Aarch64I8mm,
    /// NVIDIA's A100, and every later GPU.
    #[serde(rename = "cuda:sm_80")]
    Sm80,
    /// Ada, such as the L4 and the RTX 4090, and later.
    #[serde(rename = "cuda:sm_89")]
    Sm89,
    /// Hopper, such as the H100, and later.
    #[serde(rename = "cuda:sm_90")]
    Sm90,
    /// Blackwell for data centres, such as the B200, and later.
    #[serde(rename = "cuda:sm_100")]
    Sm100,
    /// Blackwell for desktops, such as the RTX 5090, and later.
    #[serde(rename = "cuda:sm_120")]
    Sm120,
    /// Hopper alone, with its warpgroup products and its tensor memory accelerator.
    #[serde(rename = "cuda:sm_90a")]
    Sm90a,
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! missing {
    ($($feature:tt),*) => {
        [$((!has_feature!($feature)).then_some($feature)),*]
            .into_iter()
            .flatten()
            .collect()
    };
}

impl Target {
    /// Every CPU target, the fastest of each architecture first. Any machine can compile for all.
    pub const ALL: &[Target] = &[
        Self::X86_64V4Bf16,
        Self::X86_64V4Vnni,
        Self::X86_64V4,
        Self::X86_64V3,
        Self::Aarch64I8mm,
        Self::Aarch64Dotprod,
        Self::Aarch64,
    ];

    /// Every GPU target, the latest first. Compiling for them takes LLVM, but no GPU or toolkit.
    pub const CUDA: &[Target] =
        &[Self::Sm120, Self::Sm100, Self::Sm90a, Self::Sm90, Self::Sm89, Self::Sm80];

    /// The fastest CPU target that this machine runs, or the plainest if it runs none.
    pub fn host() -> Self {
        Self::ALL.iter().copied().find(|target| target.runs_here()).unwrap_or(Self::X86_64V3)
    }

    /// Whether this machine's CPU, or else its first GPU, runs it.
    pub fn runs_here(self) -> bool {
        match self.capability() {
            Some(_) => cuda::capability(0).is_ok_and(|found| self.runs_on(found)),
            None => self.missing_features().is_empty(),
        }
    }

    /// Whether a GPU of this compute capability, times ten, runs it.
    pub fn runs_on(self, capability: u32) -> bool {
        match self {
            Self::Sm90a => capability == 90,
            _ => self.capability().is_some_and(|needed| needed <= capability),
        }
    }

    /// For a GPU target, the least compute capability that runs it, times ten.
    pub fn capability(self) -> Option<u32> {
        match self {
            Self::Sm80 => Some(80),
            Self::Sm89 => Some(89),
            Self::Sm90 | Self::Sm90a => Some(90),
            Self::Sm100 => Some(100),
            Self::Sm120 => Some(120),
            _ => None,
        }
    }

    /// The same without dot products. Code that has no use for them is stored for that.
    pub fn plain(self) -> Self {
        match self {
            Self::X86_64V4Bf16 | Self::X86_64V4Vnni => Self::X86_64V4,
            Self::Aarch64I8mm | Self::Aarch64Dotprod => Self::Aarch64,
            _ => self,
        }
    }

    /// Of two forms of one target, the one that needs more of a CPU.
    pub fn at_least(self, other: Self) -> Self {
        Self::ALL.iter().copied().find(|&target| target == self || target == other).unwrap_or(self)
    }

    /// Whether it is of this machine's architecture.
    pub(crate) fn is_native(self) -> bool {
        match self.plain() {
            Self::X86_64V3 | Self::X86_64V4 => cfg!(target_arch = "x86_64"),
            Self::Aarch64 => cfg!(target_arch = "aarch64"),
            _ => false,
        }
    }

    pub(crate) fn missing_features(self) -> Vec<&'static str> {
        match self {
            #[cfg(not(target_arch = "aarch64"))]
            Self::Aarch64 | Self::Aarch64Dotprod | Self::Aarch64I8mm => {
                vec!["the AArch64 instruction set"]
            }
            // Rust's own code needs NEON there, so there is nothing to detect.
            #[cfg(target_arch = "aarch64")]
            Self::Aarch64 => vec![],
            #[cfg(target_arch = "aarch64")]
            Self::Aarch64Dotprod => missing!("dotprod"),
            #[cfg(target_arch = "aarch64")]
            Self::Aarch64I8mm => missing!("dotprod", "i8mm"),
            #[cfg(not(target_arch = "x86_64"))]
            Self::X86_64V3 | Self::X86_64V4 | Self::X86_64V4Vnni | Self::X86_64V4Bf16 => {
                vec!["the x86-64 instruction set"]
            }
            #[cfg(target_arch = "x86_64")]
            Self::X86_64V3 => missing!("avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt", "movbe"),
            #[cfg(target_arch = "x86_64")]
            Self::X86_64V4 => [
                Self::X86_64V3.missing_features(),
                missing!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
            ]
            .concat(),
            #[cfg(target_arch = "x86_64")]
            Self::X86_64V4Vnni => {
                [Self::X86_64V4.missing_features(), missing!("avx512vnni")].concat()
            }
            #[cfg(target_arch = "x86_64")]
            Self::X86_64V4Bf16 => {
                [Self::X86_64V4Vnni.missing_features(), missing!("avx512bf16")].concat()
            }
            _ => vec!["a GPU"],
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::X86_64V3 => "cpu:x86-64-v3",
            Self::X86_64V4 => "cpu:x86-64-v4",
            Self::X86_64V4Bf16 => "cpu:x86-64-v4-bf16",
            Self::X86_64V4Vnni => "cpu:x86-64-v4-vnni",
            Self::Aarch64 => "cpu:aarch64",
            Self::Aarch64Dotprod => "cpu:aarch64-dotprod",
            Self::Aarch64I8mm => "cpu:aarch64-i8mm",
            Self::Sm80 => "cuda:sm_80",
            Self::Sm89 => "cuda:sm_89",
            Self::Sm90 => "cuda:sm_90",
            Self::Sm90a => "cuda:sm_90a",
            Self::Sm100 => "cuda:sm_100",
            Self::Sm120 => "cuda:sm_120",
        })
    }
}

impl FromStr for Target {
    type Err = ArtifactError;

    /// `cpu` is [`Target::host`].
    fn from_str(name: &str) -> Result<Self, ArtifactError> {
        let named =
            Self::ALL.iter().chain(Self::CUDA).copied().find(|target| target.to_string() == name);
        match named {
            Some(target) => Ok(target),
            None if name == "cpu" => Ok(Self::host()),
            None => Err(ArtifactError::UnknownTarget(name.into())),
        }
    }
}
