//! Quantised tensors in the kernel IR.

pub(super) mod block;
pub(super) mod minifloat;
mod read;
mod write;

pub(super) use write::Quantizers;
