//! A strict emulator of PTX, NVIDIA's virtual instruction set. It is a test oracle: whatever the ISA
//! leaves undefined, or a GPU would get right only by luck, is a [`Fault`].
//!
//! Loading decodes each instruction into a closure over the 32 lanes of a warp. A launch runs its
//! clusters one after another, and a cluster runs each warp in turn until it has to wait. Asynchronous
//! work is done as it is issued. Races are found from what the barriers and waits order, not from the
//! order in which things happened to run.
//!
//! It follows the PTX ISA, version 9.1, and shares no code with the compiler.

mod barriers;
mod cluster;
mod decoder;
mod device;
mod fault;
mod flights;
mod format;
mod instructions;
mod kernel;
mod memory;
mod names;
mod paths;
mod swizzle;
mod syntax;
mod tensor_map;
mod traffic;
mod types;
mod warp;

pub use device::{Device, Launch, Model, Module};
pub use fault::{Cause, Fault};
pub use kernel::Kernel;
pub use swizzle::Swizzle;
pub use tensor_map::{Axis, TensorMap};
pub use traffic::{BufferTraffic, Counts, LineTraffic, Traffic};
