//! A strict emulator of PTX, NVIDIA's virtual instruction set. It is a test oracle: whatever the ISA
//! leaves undefined, or a GPU would get right only by luck, is a [`Fault`].
//!
//! Loading decodes each instruction into a closure over the 32 lanes of a warp. A launch runs its
//! blocks one after another, and a block runs each warp as far as the next barrier. Races are found
//! from what the barriers order, not from the order in which the warps happened to run.
//!
//! It follows the PTX ISA, version 9.1, and shares no code with the compiler.

mod block;
mod decoder;
mod device;
mod fault;
mod format;
mod instructions;
mod kernel;
mod memory;
mod names;
mod syntax;
mod traffic;
mod types;
mod warp;

pub use device::{Device, Launch, Model, Module};
pub use fault::{Cause, Fault};
pub use kernel::Kernel;
pub use traffic::{BufferTraffic, Counts, LineTraffic, Traffic};
