//! What can go wrong before a module is ready to run.

use std::io;
use std::path::PathBuf;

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
        "expected a target (cpu, cpu:x86-64-v3, cpu:x86-64-v4 or cpu:aarch64), but found `{0}`"
    )]
    UnknownTarget(String),
    #[error("cannot map the artifact's code as executable: {0}")]
    Executable(io::Error),
}
