//! What can go wrong before a module is ready to run.

use std::io;
use std::path::PathBuf;

use opweld_ir::RunError;

/// Why an artifact cannot be read, written, or made ready on this machine.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArtifactError {
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("not an opweld artifact: expected it to start with {expected:?}, but found {found:?}")]
    #[non_exhaustive]
    Magic { expected: String, found: String },
    #[error(
        "the artifact has format version {found}, but this opweld reads up to {newest}; upgrade opweld"
    )]
    #[non_exhaustive]
    Version { newest: u32, found: u32 },
    #[error("the artifact is damaged: {0}; copy or compile it again")]
    Damaged(String),
    #[error(
        "the artifact is for {targets}, and this CPU lacks {missing}; compile it for a target that the CPU has"
    )]
    #[non_exhaustive]
    Unsupported { targets: String, missing: String },
    #[error(
        "expected a target (cpu, cpu:x86-64-v3, cpu:x86-64-v4, cpu:x86-64-v4-vnni, cpu:x86-64-v4-bf16, cpu:aarch64, cpu:aarch64-dotprod, cpu:aarch64-i8mm, or cuda:sm_80, sm_89, sm_90, sm_90a, sm_100 or sm_120), but found `{0}`"
    )]
    UnknownTarget(String),
    #[error("cannot map the artifact's code as executable: {0}")]
    Executable(io::Error),
    #[error("the artifact is for {targets}, so it cannot run on {device}; compile it for that too")]
    #[non_exhaustive]
    OtherDevice { targets: String, device: crate::Device },
    #[error(transparent)]
    Gpu(GpuError),
}

/// Why a GPU cannot be used.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum GpuError {
    #[error("this opweld cannot run CUDA code; build it with the `cuda` feature")]
    NotBuilt,
    #[error("cannot load NVIDIA's driver, libcuda; install it, or compile for a CPU target")]
    NoDriver,
    #[error("NVIDIA's driver is too old for this artifact; install one for CUDA 12.8 or later")]
    OldDriver,
    #[error(
        "there is no GPU cuda:{ordinal}, since the driver shows {count}; check CUDA_VISIBLE_DEVICES, or compile for a CPU target"
    )]
    #[non_exhaustive]
    NoDevice { ordinal: usize, count: usize },
    #[error(
        "cuda:{ordinal} is sm_{found}, but the artifact needs sm_{needed} or later; {}",
        if *found < 80 { "opweld serves no GPU before sm_80, so compile for a CPU target" } else { "compile it for an earlier target, such as cuda:sm_80" }
    )]
    #[non_exhaustive]
    OldDevice { ordinal: usize, found: u32, needed: u32 },
    #[error(
        "cuda:{ordinal} is sm_{found}, but only sm_90 runs code for sm_90a; compile it for cuda:sm_90 too"
    )]
    #[non_exhaustive]
    NotHopper { ordinal: usize, found: u32 },
    #[error(
        "cuda:{ordinal} has no room for {bytes} bytes; free some of its memory, or use smaller inputs or weights"
    )]
    #[non_exhaustive]
    OutOfMemory { ordinal: usize, bytes: usize },
    #[error("NVIDIA's driver cannot compile the artifact's code: {cause}\n{log}")]
    #[non_exhaustive]
    Compile { cause: String, log: String },
    #[error("NVIDIA's driver failed: {0}")]
    Driver(String),
}

impl From<GpuError> for RunError {
    fn from(error: GpuError) -> Self {
        match error {
            GpuError::OutOfMemory { ordinal, bytes } => {
                Self::Memory(format!("{bytes} bytes on cuda:{ordinal}"))
            }
            _ => Self::Device(error.to_string()),
        }
    }
}
