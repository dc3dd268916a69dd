//! Products: tiles of the operands are staged in shared memory, and an engine multiplies them there.

mod attention;
mod coded;
mod contraction;
mod engine;
mod epilogue;
mod format;
mod fragments;
mod gemv;
mod hopper;
mod pipeline;
mod shared;
mod staging;

pub(crate) use attention::expand_unserved_attention;
pub(super) use attention::{gradient as attention_gradient, schedule as attention};
pub(super) use contraction::schedule as contraction;
