//! Products of 8-bit codes. [`exact_sums`] finds them in a quantised model, on any target.
//! [`take_out_zeros`] and [`narrow_bytes`] then give them the operands that a dot product takes.

mod bytes;
mod linear;
mod sums;
mod weights;

pub(crate) use bytes::{narrow_bytes, take_out_zeros};
pub(crate) use sums::{exact_sums, has_codes};
pub(crate) use weights::repeated;

type Result<T = opweld_ir::Value> = std::result::Result<T, opweld_ir::GraphError>;
