//! A tensor op-graph compiler: fused, vectorised, threaded kernels, compiled once for all shapes.
//!
//! ```
//! use opweld::{Graph, Module, Options, Tensor};
//!
//! let graph: Graph = "graph f(x: f32[..., n]) -> (y) { y = softmax(mul(x, 0.5)) }".parse()?;
//! let module = Module::new(opweld::compile(&graph, &Options::default())?)?;
//! let outputs = module.run(&[&Tensor::new(&[1, 2], &[3f32, 3.0])?])?;
//! assert_eq!(outputs[0].to_vec::<f32>(), Some(vec![0.5, 0.5]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod analysis;
mod assemble;
mod compile;
mod cost;
mod error;
mod fuse;
mod options;
mod passes;
mod pipeline;
mod report;
mod schedule;
mod search;
mod target;
mod tune;

pub use assemble::cache::{Cache, CacheUsage};
pub use compile::{compile, compile_owned};
pub use cost::estimated_ms;
pub use cost::saving::is_worth_saving;
pub use error::{Error, PrecisionError};
pub use options::{Options, Tuning};
pub use opweld_codegen::Backend;
pub use opweld_ir::{
    Binary, Cancellation, DType, Element, Elementary, Float, Format, Graph, GraphError, Loop,
    NanRows, Node, Op, PadMode, Part, Port, Precision, Reduction, Region, RunError, ScaleRule,
    Signature, Size, Tensor, Type, Unary, UnknownPrecision, Update, Value,
};
pub use opweld_runtime::{
    Artifact, ArtifactError, Device, DeviceMemory, DeviceTensor, GpuError, LaunchProfile, Mark,
    Module, Session, Target, View, ViewMut,
};
pub use passes::gradient::differentiate;
pub use passes::last::last_position;
pub use passes::precision::{OpKind, PrecisionPlan, WeightFormat, interpret, is_faster, rounded};
pub use passes::state::State;
pub use report::anatomy::{Anatomy, KernelText, LaunchWork, anatomy};
pub use report::audit::{Audit, Departure, Reference, audit};
pub use report::explain::{Boundary, ContractionReport, Explanation, GpuKernel, LaunchReport};
pub use report::ptxas::Resources;
pub use report::{Stage, code_generator, emit, explain, explain_call};
pub use tune::choose_precision;
