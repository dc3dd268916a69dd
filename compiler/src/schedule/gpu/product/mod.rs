//! Products: tiles of the operands are staged in shared memory, and an engine multiplies them there.

mod attention;
mod contraction;
mod engine;
mod epilogue;
mod format;
mod shared;
mod staging;

pub(crate) use attention::expand_unserved_attention;
pub(super) use attention::schedule as attention;
pub(super) use contraction::schedule as contraction;
