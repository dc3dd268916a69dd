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
}

macro_rules! missing {
    ($($feature:tt),*) => {{
        #[cfg(target_arch = "x86_64")]
        let present = [$(std::arch::is_x86_feature_detected!($feature)),*];
        #[cfg(not(target_arch = "x86_64"))]
        let present = std::iter::repeat(false);
        [$($feature),*].into_iter().zip(present).filter(|(_, present)| !present).map(|(name, _)| name)
    }};
}

impl Target {
    /// Every target, the fastest first.
    pub const ALL: &[Target] = &[Self::X86_64V4, Self::X86_64V3];

    /// The fastest target that this machine runs, or the plainest if it runs none.
    pub fn host() -> Self {
        Self::ALL.iter().copied().find(|target| target.runs_here()).unwrap_or(Self::X86_64V3)
    }

    pub fn runs_here(self) -> bool {
        self.missing_features().is_empty()
    }

    pub(crate) fn missing_features(self) -> Vec<&'static str> {
        let v3 = missing!("avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt", "movbe");
        match self {
            Self::X86_64V3 => v3.collect(),
            Self::X86_64V4 => v3
                .chain(missing!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"))
                .collect(),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::X86_64V3 => "cpu:x86-64-v3",
            Self::X86_64V4 => "cpu:x86-64-v4",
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
