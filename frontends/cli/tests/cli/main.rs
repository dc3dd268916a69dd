//! Tests of the `opweld` binary, as a user runs it.

mod cache;
mod check;
mod commands;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod cuda;
mod elsewhere;
mod files;
mod grad;
mod manual;
mod onnx;
mod options;
mod page;
mod precision;
mod sandbox;
mod saved;
