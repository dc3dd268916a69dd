//! Why a graph could not be compiled.

use opweld_ir::{GraphError, RunError};
use opweld_runtime::{ArtifactError, Target};

/// Why a graph could not be compiled, or measured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// There was no memory for the constants.
    #[error(transparent)]
    Constants(#[from] RunError),
    #[error(
        "this opweld was built without LLVM; choose the Cranelift back end, or build it with the `llvm` feature"
    )]
    NoLlvm,
    #[error(
        "only LLVM generates code for {0}; choose that back end, in a build with the `llvm` feature"
    )]
    NeedsLlvm(Target),
    #[error("expected a CUDA target to write PTX for, such as cuda:sm_90, but found {0}")]
    NoPtx(Target),
    #[error("code generation failed, which is a fault in opweld: {0}")]
    Codegen(String),
    #[error(transparent)]
    Precision(#[from] PrecisionError),
    #[error("cannot measure on these inputs: {0}; give some that the graph can run on")]
    Calibration(RunError),
    #[error(
        "cannot tune for {0}, since this machine runs none of the targets; tune where the code is to run"
    )]
    CannotTune(Target),
    /// Code that was compiled to be measured could not be loaded.
    #[error(transparent)]
    Load(#[from] ArtifactError),
}

/// A plan that cannot be read, applied or found.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum PrecisionError {
    #[error("not a precision plan: {0}")]
    Malformed(String),
    #[error("the graph has no matmul, convolution or attention of floats named `{name}`; {advice}")]
    #[non_exhaustive]
    UnknownOp { name: String, advice: String },
    #[error("expected a tolerance that is a positive number, such as 1e-2, but found {0}")]
    Tolerance(f64),
    #[error(
        "output `{0}` has a NaN in fp32, so no error can be measured; calibrate on inputs that give none"
    )]
    NotANumber(String),
    #[error(
        "every output is empty or zero in fp32, so no error can be measured; calibrate on real inputs"
    )]
    NothingToMeasure,
    #[error(
        "the policies that are set give an error of {error:.1e} by themselves, above the tolerance of {tolerance:.1e}; raise it, or set fewer"
    )]
    #[non_exhaustive]
    Unreachable { error: f64, tolerance: f64 },
}

impl Error {
    pub(crate) fn codegen(error: opweld_codegen::Error) -> Self {
        match error {
            opweld_codegen::Error::NoLlvm => Self::NoLlvm,
            fault => Self::Codegen(fault.to_string()),
        }
    }
}
