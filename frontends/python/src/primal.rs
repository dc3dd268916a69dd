//! The graph behind a module, from which autograd gets the module's gradients.

use itertools::Itertools;
use opweld::{Graph, GraphError, Op, PrecisionPlan};
use opweld_driver::{Origin, Request};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::engine::{Engine, counted};
use crate::error;
use crate::settings::settings;

#[pyclass(frozen, module = "opweld._native")]
pub(crate) struct Primal {
    pub graph: Graph,
    /// What the module's settings came to, which its gradients are compiled with too.
    pub plan: PrecisionPlan,
    pub settings: Py<PyAny>,
}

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
    fn new(graph: &str, plan: &str, settings: Py<PyAny>) -> PyResult<Self> {
        let graph = Graph::from_json(graph).map_err(error)?;
        let plan = PrecisionPlan::from_json(plan).map_err(error)?;
        Ok(Self { graph, plan, settings })
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> (Bound<'py, PyType>, (String, String, Py<PyAny>)) {
        (
            py.get_type::<Self>(),
            (self.graph.to_json(), self.plan.to_json(), self.settings.clone_ref(py)),
        )
    }

    /// Compiles [`Self::gradient_graph`].
    fn gradient(
        &self,
        py: Python<'_>,
        wrt: Vec<String>,
        used: Vec<String>,
    ) -> PyResult<(Engine, Self)> {
        let mut settings = settings(self.settings.bind(py))?;
        // The sizes are fixed already, and the searches were for the forward pass.
        settings.sizes.clear();
        settings.precision.clear();
        settings.last_position.clear();
        settings.plan = self.plan.clone();
        settings.tolerance = None;
        settings.save_plan = None;
        settings.tune = false;
        settings.tune_budget = None;
        let threads = settings.threads;
        let (built, graph) = counted(py, || {
            let graph = self.gradient_graph(&wrt, &used)?;
            let built = Request::new(Origin::Built(&graph), settings).prepare()?.build()?;
            Ok((built, graph))
        })?;
        let primal = Self { graph, plan: self.plan.clone(), settings: self.settings.clone_ref(py) };
        Ok((Engine::of(built, threads), primal))
    }
}

impl Primal {
    /// The graph that takes the inputs and then a gradient for each float output, and whose last
    /// outputs are the gradients of the inputs `wrt`. Only the `used` outputs count.
    fn gradient_graph(&self, wrt: &[String], used: &[String]) -> Result<Graph, GraphError> {
        // The slope of an unused output may be infinite, and zero times that would be NaN.
        let mut forward = without_outputs(&self.graph);
        for (name, value) in self.graph.outputs() {
            if used.contains(name) || !forward.ty(*value).dtype.is_float() {
                forward.output(name, *value);
            } else {
                let stopped = forward.add(Op::StopGradient, &[*value])?;
                forward.output(name, stopped);
            }
        }
        let both = opweld::differentiate(&forward, &wrt.iter().map(String::as_str).collect_vec())?;
        // A plan finds the products of a gradient by the forward ones, so those have to stay.
        let is_planned = self.plan != PrecisionPlan::default();
        let skipped = if is_planned { 0 } else { forward.outputs().len() };
        let mut graph = without_outputs(&both);
        for (name, value) in &both.outputs()[skipped..] {
            graph.output(name, *value);
        }
        Ok(graph)
    }
}

fn without_outputs(source: &Graph) -> Graph {
    let mut graph = Graph::new(source.name());
    for node in source.values().map(|value| source.node(value)) {
        graph.copy(node, &node.args);
    }
    graph
}
