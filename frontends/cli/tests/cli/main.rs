//! Tests of the `opweld` binary, as a user runs it.

mod check;
mod commands;
mod files;
mod grad;
mod onnx;
mod options;
mod sandbox;
