//! What opweld's programs are: types, symbolic sizes, ops and graphs, their text and JSON forms,
//! and the reference interpreter that specifies them.
//!
//! Programs should use these types through the crates `opweld` and `opweld-runtime`. What only this
//! crate exports is shared between opweld's own crates and may change in any release.

mod broadcast;
mod cancel;
mod conditions;
mod control;
mod dtype;
mod error;
mod gradient;
mod graph;
mod interpret;
mod json;
pub mod kernel;
mod lfs;
mod limits;
mod op;
mod precision;
mod read;
mod signature;
mod size;
mod symbol;
mod tensor;
mod text;

pub use broadcast::broadcast_shape;
pub use cancel::{Cancellation, checkpoint};
pub use control::{Loop, MOST_TRIPS, Region};
pub use dtype::{DType, Element};
pub use error::{GraphError, RunError, suggestion};
pub use gradient::{Term as Formula, differentiate};
pub use graph::{Graph, Node, Type, Value};
pub use interpret::{evaluate, interpret, interpret_with};
pub use lfs::refuse_lfs_pointer;
pub use op::{
    Binary, Blocks, Elementary, Float, Format, Minifloat, NanRows, Op, PadMode, Part, Reduction,
    ScaleRule, Unary, Update, channels_first_orders, expand,
};
pub use precision::{Precision, UnknownPrecision};
pub use read::read_bytes;
pub use signature::{Bindings, Port, Signature};
pub use size::{Atom, Size, Term};
pub use symbol::Symbol;
pub use tensor::{Buffer, Tensor, byte_length, check_length};
pub use text::unique_names;
