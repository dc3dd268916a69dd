//! The graph behind a module, from which autograd gets the module's gradients.

use std::num::NonZero;

use itertools::Itertools;
use opweld::{Graph, Op, PrecisionPlan};
use opweld_cli::embed;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::engine::{Engine, counted};
use crate::error;

#[pyclass(frozen, module = "opweld._native")]
pub(crate) struct Primal(pub embed::Primal);

/// Whether a graph has an input to differentiate by, and no more weights than so many bytes.
pub(crate) fn is_worth_keeping(graph: &Graph, most_bytes: usize) -> bool {
    let weights = graph.values().map(|value| match &graph.node(value).op {
        Op::Constant(tensor) => tensor.bytes().len(),
        _ => 0,
    });
    let has_float_input = graph.inputs().iter().any(|&input| graph.ty(input).dtype.is_float());
    has_float_input && weights.sum::<usize>() <= most_bytes
}

#[pymethods]
impl Primal {
    /// The graph and the plan are JSON.
    #[new]
    fn new(graph: &str, plan: &str, flags: Vec<String>) -> PyResult<Self> {
        let graph = Graph::from_json(graph).map_err(error)?;
        let plan = PrecisionPlan::from_json(plan).map_err(error)?;
        Ok(Self(embed::Primal { graph, plan, flags }))
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> (Bound<'py, PyType>, (String, String, Vec<String>)) {
        let embed::Primal { graph, plan, flags } = &self.0;
        (py.get_type::<Self>(), (graph.to_json(), plan.to_json(), flags.clone()))
    }

    /// Compiles [`embed::Primal::gradient`].
    fn gradient(
        &self,
        py: Python<'_>,
        wrt: Vec<String>,
        used: Vec<String>,
        threads: Option<NonZero<usize>>,
    ) -> PyResult<(Engine, Self)> {
        let wrt = wrt.iter().map(String::as_str).collect_vec();
        let used = used.iter().map(String::as_str).collect_vec();
        let (built, primal) = counted(py, || {
            let primal = self.0.gradient(&wrt, &used)?;
            Ok((primal.build()?, primal))
        })?;
        Ok((Engine::of(built, threads), Self(primal)))
    }
}
