//! Quantised tensors in the kernel IR.

pub(crate) mod block;
pub(crate) mod minifloat;
mod read;
