//! Why a graph could not be compiled.

use opweld_ir::{GraphError, RunError};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// There was no memory for the constants.
    #[error(transparent)]
    Constants(#[from] RunError),
    #[error("code generation failed, which is a fault in opweld: {0}")]
    Codegen(String),
}

impl Error {
    pub(crate) fn codegen(error: opweld_codegen::Error) -> Self {
        Self::Codegen(error.to_string())
    }
}
