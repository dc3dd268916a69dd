//! The graph behind a module: for its gradients, for its explanation, and to inline it in another.

use itertools::Itertools;
use opweld::{Graph, GraphError, Op, PrecisionPlan, Size};
use opweld_driver::{Origin, Prepared, Request, Settings};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::engine::{Engine, counted, timed};
use crate::error;
use crate::graph::{self, TypedPorts, typed_ports};
use crate::settings::settings;

type Hints = Vec<(String, usize)>;

#[pyclass(frozen, module = "opweld._native")]
pub(crate) struct Primal {
    graph: Graph,
    /// What the module's settings came to, which its gradients are compiled with too.
    plan: PrecisionPlan,
    settings: Py<PyAny>,
    /// The sizes of the samples that the module was compiled with.
    sample_sizes: Hints,
}

#[pymethods]
impl Primal {
    /// The graph and the plan are JSON.
    #[new]
    #[pyo3(signature = (graph, plan, settings, sample_sizes = Vec::new()))]
    fn new(graph: &str, plan: &str, settings: Py<PyAny>, sample_sizes: Hints) -> PyResult<Self> {
        let graph = Graph::from_json(graph).map_err(error)?;
        let plan = PrecisionPlan::from_json(plan).map_err(error)?;
        Ok(Self { graph, plan, settings, sample_sizes })
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> (Bound<'py, PyType>, (String, String, Py<PyAny>, Hints)) {
        let settings = self.settings.clone_ref(py);
        let parts =
            (self.graph.to_json(), self.plan.to_json(), settings, self.sample_sizes.clone());
        (py.get_type::<Self>(), parts)
    }

    fn typed_ports(&self) -> TypedPorts {
        typed_ports(&self.graph.signature())
    }

    fn weight_bytes(&self) -> usize {
        weight_bytes(&self.graph)
    }

    fn has_float_input(&self) -> bool {
        self.graph.input_types().any(|ty| ty.dtype.is_float())
    }

    /// That of [`Self::gradient_graph`]. Nothing is compiled yet.
    fn gradient(&self, py: Python<'_>, wrt: Vec<String>, used: Vec<String>) -> PyResult<Self> {
        Ok(Self {
            graph: timed(py, || Ok(self.gradient_graph(&wrt, &used)?))?,
            plan: self.plan.clone(),
            settings: self.settings.clone_ref(py),
            sample_sizes: self.sample_sizes.clone(),
        })
    }

    fn build(&self, py: Python<'_>) -> PyResult<Engine> {
        let settings = self.settled(py)?;
        let threads = settings.threads;
        let request = || Request::new(Origin::Built(&self.graph), settings);
        let built = counted(py, || Ok(request().prepare()?.build()?))?;
        Ok(Engine::of(built, threads))
    }

    /// What `opweld explain` prints, without `--json` and with it.
    fn explain(&self, py: Python<'_>) -> PyResult<(String, String)> {
        let settings = self.settled(py)?;
        timed(py, || {
            let prepared = Request::new(Origin::Built(&self.graph), settings).prepare()?;
            let explanation = prepared.explain()?;
            Ok((explanation.to_string(), serde_json::to_string_pretty(&explanation)?))
        })
    }

    /// The graph with its plan spelled as ops, so that it means the same inside any other.
    fn rounded(&self, py: Python<'_>) -> PyResult<graph::Graph> {
        if self.plan == PrecisionPlan::default() {
            return Ok(graph::Graph(self.graph.clone()));
        }
        timed(py, || Ok(graph::Graph(opweld::rounded(&self.graph, &self.plan)?)))
    }
}

impl Primal {
    pub fn of(prepared: &Prepared, settings: Py<PyAny>) -> PyResult<Self> {
        let graph = prepared.graph.clone();
        let mut sample_sizes = Vec::new();
        if let Some(samples) = &prepared.samples {
            let sizes = graph.signature().bind(&samples.refs()).map_err(error)?;
            for symbol in graph.symbols() {
                let size = sizes.len(&Size::symbol(symbol)).map_err(error)?;
                sample_sizes.push((symbol.into(), size));
            }
        }
        Ok(Self { graph, plan: prepared.plan.clone(), settings, sample_sizes })
    }

    /// The module's settings, without what has been done to the graph or searched for already.
    fn settled(&self, py: Python<'_>) -> PyResult<Settings> {
        let mut settings = settings(self.settings.bind(py))?;
        settings.sizes.clear();
        settings.precision.clear();
        settings.last_position.clear();
        settings.plan = self.plan.clone();
        settings.tolerance = None;
        settings.save_plan = None;
        settings.tune = false;
        settings.tune_budget = None;
        let hints = settings.hints.iter().chain(&self.sample_sizes);
        settings.hints = hints.unique_by(|(symbol, _)| symbol).cloned().collect();
        Ok(settings)
    }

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

fn weight_bytes(graph: &Graph) -> usize {
    let bytes = graph.values().map(|value| match &graph.node(value).op {
        Op::Constant(tensor) => tensor.bytes().len(),
        op => op.regions().into_iter().map(|region| weight_bytes(region)).sum(),
    });
    bytes.sum()
}
