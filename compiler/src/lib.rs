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

mod anatomy;
mod assemble;
mod audit;
mod cache;
mod canonical;
mod concat;
mod cost;
mod drift;
mod error;
mod explain;
mod fold;
mod fuse;
mod gemv;
mod gradient;
mod layout;
mod machine;
mod options;
mod pipeline;
mod precision;
mod ptxas;
mod rewrite;
mod rows;
mod schedule;
mod sealed;
mod search;
mod split;
mod tune;
mod usual;
mod windows;
mod winograd;

#[doc(hidden)]
pub use anatomy::{Anatomy, KernelText, LaunchWork, anatomy};
#[doc(hidden)]
pub use audit::{Audit, Departure, Reference, audit};
pub use cache::{Cache, CacheUsage};
pub use error::Error;
pub use explain::{Boundary, ContractionReport, Explanation, GpuKernel, LaunchReport};
pub use gradient::differentiate;
pub use options::Options;
pub use opweld_codegen::Backend;
pub use opweld_ir::{
    Binary, DType, Element, Float, Format, Graph, GraphError, NanRows, Node, Op, PadMode, Part,
    Port, Precision, Reduction, RunError, ScaleRule, Signature, Size, Tensor, Type, Unary,
    UnknownPrecision, Update, Value,
};
pub use opweld_runtime::{
    Artifact, ArtifactError, Device, DeviceMemory, DeviceTensor, GpuError, LaunchProfile, Mark,
    Module, Target,
};
pub use pipeline::{Stage, code_generator, compile, compile_owned, emit, explain};
pub use precision::{
    OpKind, PrecisionError, PrecisionPlan, choose_precision, interpret, is_faster, rounded,
};
pub use ptxas::Resources;
pub use tune::Tuning;
