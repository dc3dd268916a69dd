//! `opweld._native`, on which the Python package is built. `opweld/_native.pyi` gives its types.

mod array;
mod call;
mod dtype;
mod engine;
mod graph;
mod in_flight;
mod inline;
mod interrupt;
mod primal;
mod profile;
mod session;
mod settings;
mod size;
mod source;
mod threads;

use std::ffi::OsString;
use std::fmt::Display;

use opweld::Target;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(opweld, Error, PyRuntimeError, "A bad graph, option, artifact or call.");
pyo3::create_exception!(opweld, Cancelled, Error, "A `Cancellation` has stopped the work.");
pyo3::create_exception!(opweld._native, NeedsValue, Error, "An input's value decides a shape.");

fn error(cause: impl Display) -> PyErr {
    Error::new_err(format!("{cause:#}"))
}

/// Runs the command `opweld`, and says whether it succeeded.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> bool {
    py.detach(|| opweld_cli::run(arguments.into_iter()))
}

/// The latest target that a GPU of this compute capability, times ten, runs. Until its kernels have
/// passed on hardware, sm_90a has to be named.
#[pyfunction]
fn cuda_target(capability: u32) -> Option<String> {
    let fits = |target: &&Target| target.runs_on(capability) && **target != Target::Sm90a;
    Target::CUDA.iter().find(fits).map(Target::to_string)
}

#[pyfunction]
fn is_faster(target: &str, kind: &str, policy: &str) -> PyResult<bool> {
    let target = target.parse().map_err(error)?;
    let kind = kind.parse().map_err(error)?;
    Ok(opweld::is_faster(target, kind, policy.parse().map_err(error)?))
}

#[pyfunction]
fn is_worth_saving(graph: &graph::Graph, target: &str) -> PyResult<bool> {
    Ok(opweld::is_worth_saving(&graph.0, target.parse().map_err(error)?))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::engine::{Engine, Prepared, load, map, prepare, totals};
    #[pymodule_export]
    use super::session::Session;
    #[pymodule_export]
    use super::settings::read_plan;
    #[pymodule_export]
    use super::source::{Onnx, Weight};
    #[pymodule_export]
    use super::threads::borrow_threads;
    #[pymodule_export]
    use super::{
        Cancelled, Error, NeedsValue, command, cuda_target, graph::Graph, is_faster,
        is_worth_saving, size::Size,
    };
    #[pymodule_export]
    use super::{in_flight::synchronize, interrupt::Cancellation, primal::Primal};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
