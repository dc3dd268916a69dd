//! What a caller can choose about a compilation.

mod tuning;

use opweld_codegen::Backend;
use opweld_ir::{Graph, GraphError, Tensor};
use opweld_runtime::Target;

use crate::assemble::cache::Cache;
use crate::passes::precision::PrecisionPlan;

pub use tuning::Tuning;

/// By default, fused code for this machine.
#[derive(Debug, Clone)]
pub struct Options {
    pub(crate) targets: Vec<Target>,
    pub(crate) backend: Backend,
    pub(crate) fuse: bool,
    pub(crate) precision: PrecisionPlan,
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
        Self { precision: plan.into(), ..self }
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

    pub(crate) fn hinted(&self, graph: Graph) -> Graph {
        if self.hints.is_empty() {
            return graph;
        }
        graph.with_hints(&Vec::from_iter(self.hints.iter().map(|(name, size)| (&**name, *size))))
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
