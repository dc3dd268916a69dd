//! The kinds of machine that code is generated for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ArtifactError;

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
}

#[cfg(target_arch = "x86_64")]
macro_rules! missing {
    ($($feature:tt),*) => {
        [$((!std::arch::is_x86_feature_detected!($feature)).then_some($feature)),*]
            .into_iter()
            .flatten()
            .collect()
    };
}

impl Target {
    /// Every target, the fastest of each architecture first. Any machine can compile for all of them.
    pub const ALL: &[Target] = &[Self::X86_64V4, Self::X86_64V3, Self::Aarch64];

    /// The fastest target that this machine runs, or the plainest if it runs none.
    pub fn host() -> Self {
        Self::ALL.iter().copied().find(|target| target.runs_here()).unwrap_or(Self::X86_64V3)
    }

    pub fn runs_here(self) -> bool {
        self.missing_features().is_empty()
    }

    /// Whether it is of this machine's architecture.
    pub(crate) fn is_native(self) -> bool {
        match self {
            Self::X86_64V3 | Self::X86_64V4 => cfg!(target_arch = "x86_64"),
            Self::Aarch64 => cfg!(target_arch = "aarch64"),
        }
    }

    pub(crate) fn missing_features(self) -> Vec<&'static str> {
        match self {
            // Rust's own code needs NEON there, so there is nothing to detect.
            Self::Aarch64 if self.is_native() => vec![],
            Self::Aarch64 => vec!["the AArch64 instruction set"],
            #[cfg(not(target_arch = "x86_64"))]
            Self::X86_64V3 | Self::X86_64V4 => vec!["the x86-64 instruction set"],
            #[cfg(target_arch = "x86_64")]
            Self::X86_64V3 => missing!("avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt", "movbe"),
            #[cfg(target_arch = "x86_64")]
            Self::X86_64V4 => [
                Self::X86_64V3.missing_features(),
                missing!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
            ]
            .concat(),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::X86_64V3 => "cpu:x86-64-v3",
            Self::X86_64V4 => "cpu:x86-64-v4",
            Self::Aarch64 => "cpu:aarch64",
        })
    }
}

impl FromStr for Target {
    type Err = ArtifactError;

    /// `cpu` is [`Target::host`].
    fn from_str(name: &str) -> Result<Self, ArtifactError> {
        let named = Self::ALL.iter().copied().find(|target| target.to_string() == name);
        named
            .or((name == "cpu").then(Self::host))
            .ok_or_else(|| ArtifactError::UnknownTarget(name.into()))
    }
}
