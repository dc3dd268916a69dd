//! What a caller can choose about a compilation.

mod tuning;

use opweld_codegen::Backend;
use opweld_ir::{DType, Graph, GraphError, Tensor};
use opweld_runtime::{Target, plan};

use crate::analysis::sizes::guess_image_sizes;
use crate::assemble::cache::Cache;
use crate::passes::precision::{PrecisionPlan, WeightFormat};
use crate::passes::state::{State, with_state};

pub use tuning::Tuning;

/// By default, fused code for this machine.
#[derive(Debug, Clone)]
pub struct Options {
    pub(crate) targets: Vec<Target>,
    pub(crate) backend: Backend,
    pub(crate) fuse: bool,
    pub(crate) precision: PrecisionPlan,
    pub(crate) state: Vec<State>,
    pub(crate) state_dtype: Option<DType>,
    pub(crate) hints: Vec<(String, usize)>,
    pub(crate) cache: Option<Cache>,
    pub(crate) tuning: Option<Tuning>,
    pub(crate) schedules_of: Option<Target>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            targets: Vec::new(),
            backend: Backend::default(),
            fuse: true,
            precision: PrecisionPlan::default(),
            schedules_of: None,
            state: Vec::new(),
            state_dtype: None,
            hints: Vec::new(),
            cache: None,
            tuning: None,
        }
    }
}

impl Options {
    /// Adds a target. The artifact serves each one that is added, or this machine if none is.
    pub fn target(mut self, target: Target) -> Self {
        if !self.targets.contains(&target) {
            self.targets.push(target);
        }
        self
    }

    /// Chooses what generates the code, for every target.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// With `false`, nothing is rewritten or fused: each op is a launch.
    pub fn fuse(self, fuse: bool) -> Self {
        Self { fuse, ..self }
    }

    /// Sets how contractions round their operands: one [`Precision`](opweld_ir::Precision), or a plan.
    pub fn precision(self, plan: impl Into<PrecisionPlan>) -> Self {
        let mut precision = plan.into();
        precision.weights = precision.weights.or(self.precision.weights);
        Self { precision, ..self }
    }

    /// Stores the constant weights of contractions and gathers in `format`. Activations stay as they are.
    pub fn quantize(self, format: WeightFormat) -> Self {
        Self { precision: self.precision.quantize(format), ..self }
    }

    /// Makes an output the next call's input, which a [`Session`](opweld_runtime::Session) then keeps.
    pub fn state(mut self, state: State) -> Self {
        self.state.push(state);
        self
    }

    /// Holds the f32 state that grows, as a KV cache does, in f16 or bf16.
    pub fn state_dtype(self, dtype: DType) -> Self {
        Self { state_dtype: Some(dtype), ..self }
    }

    /// Says what size to expect of a symbol. That changes choices, and the code still serves every
    /// size. Of two hints for one symbol, the first stands.
    pub fn hint(mut self, symbol: &str, size: usize) -> Self {
        self.hints.push((symbol.into(), size));
        self
    }

    /// Keeps generated code and tuning results in `cache`, and takes them from it. By default,
    /// nothing is read or written.
    pub fn cache(self, cache: Option<Cache>) -> Self {
        Self { cache, ..self }
    }

    /// Times other schedules for each kernel, and takes those that are clearly faster.
    pub fn tune(self, tuning: Tuning) -> Self {
        Self { tuning: Some(tuning), ..self }
    }

    /// Takes the vectors and tiles of another CPU, so that a machine can test schedules whose own
    /// instructions it lacks.
    pub fn schedules_of(self, target: Target) -> Self {
        Self { schedules_of: Some(target), ..self }
    }

    /// Verifies a graph that is to be compiled with these options.
    pub(crate) fn check(&self, graph: &Graph) -> Result<(), GraphError> {
        graph.verify()?;
        self.hints.iter().try_for_each(|(symbol, _)| graph.check_symbol(symbol))
    }

    /// If these have state: the graph of one step, the options for it, and what a session keeps.
    pub(crate) fn for_step(
        &self,
        graph: &Graph,
    ) -> Result<Option<(Graph, Self, plan::State)>, GraphError> {
        match self.state_dtype {
            None if self.state.is_empty() => return Ok(None),
            Some(dtype) if self.state.is_empty() || !matches!(dtype, DType::F16 | DType::BF16) => {
                return Err(GraphError::Signature(format!(
                    "expected some state, and f16 or bf16 to hold it in, but found {} pair(s) and {dtype}",
                    self.state.len()
                )));
            }
            _ => {}
        }
        let (step, state) = with_state(graph, &self.state, self.state_dtype)?;
        let mut options = Self { state: Vec::new(), state_dtype: None, ..self.clone() };
        let hinted = self.hinted(graph.clone());
        for slot in &state.slots {
            let Some(growth) = slot.growth() else { continue };
            let capacity = step.ty(step.inputs()[slot.input]).shape[growth.axis].to_string();
            let needed = hinted.ty(hinted.outputs()[slot.output].1).shape[growth.axis].expected();
            options.hints.push((capacity, needed as usize));
        }
        // Samples have no buffers, but they have given their hints.
        if let Some(tuning) = &mut options.tuning {
            tuning.inputs = None;
        }
        Ok(Some((step, options, state)))
    }

    /// The graph with these hints, and with guesses for the sizes of its images that have none.
    pub(crate) fn hinted(&self, graph: Graph) -> Graph {
        let graph = with_hints(graph, &self.hints);
        let guesses = guess_image_sizes(&graph);
        with_hints(graph, &guesses)
    }

    /// Those for one of a graph's `count` parts, with what the tuner's inputs give that part.
    pub(crate) fn for_part(&self, part: &Graph, count: usize, inputs: Option<Vec<Tensor>>) -> Self {
        let mut options = self.clone();
        options.hints.retain(|(symbol, _)| part.check_symbol(symbol).is_ok());
        if let Some(tuning) = &mut options.tuning {
            tuning.budget /= count as u32;
            tuning.inputs = inputs;
        }
        options
    }

    /// Never empty.
    pub(crate) fn targets(&self) -> Vec<Target> {
        if self.targets.is_empty() { vec![Target::host()] } else { self.targets.clone() }
    }
}

fn with_hints(graph: Graph, hints: &[(String, usize)]) -> Graph {
    if hints.is_empty() {
        return graph;
    }
    graph.with_hints(&Vec::from_iter(hints.iter().map(|(name, size)| (&**name, *size))))
}
