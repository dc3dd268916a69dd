//! Loads and runs opweld's artifacts, with no compiler, LLVM or linker.
//!
//! ```no_run
//! use opweld_runtime::{Module, Tensor};
//!
//! let module = Module::load("block.owa")?;
//! let x = Tensor::new(&[2, 4], &[0.5f32; 8])?;
//! let outputs = module.run(&[&x])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An artifact holds native code. Loading one is like loading a shared library: trust its source.

mod artifact;
mod budget;
mod call;
mod code;
mod cores;
#[cfg_attr(not(feature = "cuda"), path = "cuda/absent.rs")]
mod cuda;
mod device;
mod error;
mod executable;
mod flow;
mod memory;
mod module;
pub mod plan;
mod pool;
mod replace;
mod session;
mod target;
mod view;
mod workspace;

pub use artifact::Artifact;
pub use call::{Call, Destination};
pub use device::{Device, DeviceMemory, DeviceTensor, Mark};
pub use error::{ArtifactError, GpuError};
pub use executable::Interrupt;
pub use module::{LaunchProfile, Module};
pub use opweld_ir::{Cancellation, DType, Element, Port, RunError, Signature, Size, Tensor, Type};
pub use pool::ThreadProvider;
pub use replace::replace_file;
pub use session::{Input, Session};
pub use target::Target;
pub use view::{View, ViewMut};
