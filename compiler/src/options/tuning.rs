//! How long the tuner may search, and for which call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opweld_ir::Tensor;

type Progress = dyn Fn(usize, usize) + Send + Sync;

/// How [`Options::tune`](crate::Options::tune) is to search. By default it takes up to 30 seconds, for the expected sizes.
///
/// What it chooses depends on timings, and may change the last bits of a sum. The code still serves
/// every size.
#[derive(Clone)]
pub struct Tuning {
    pub(crate) budget: Duration,
    pub(crate) inputs: Option<Vec<Tensor>>,
    pub(crate) threads: Option<usize>,
    pub(crate) progress: Option<Arc<Progress>>,
    pub(crate) blind_turn: Option<usize>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            budget: Duration::from_secs(30),
            inputs: None,
            threads: None,
            progress: None,
            blind_turn: None,
        }
    }
}

impl fmt::Debug for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tuning")
            .field("budget", &self.budget)
            .field("inputs", &self.inputs)
            .finish_non_exhaustive()
    }
}

impl Tuning {
    /// No candidate is started once this time has passed, for each target.
    pub fn within(self, budget: Duration) -> Self {
        Self { budget, ..self }
    }

    /// Tunes for the sizes of these inputs, which are in the order of the graph's signature.
    pub fn on(self, inputs: Vec<Tensor>) -> Self {
        Self { inputs: Some(inputs), ..self }
    }

    pub(crate) fn inputs(&self) -> Option<&[Tensor]> {
        self.inputs.as_deref()
    }

    /// Tunes for so many threads, and not for all the cores.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// `progress` is called with the kernels that are done, and all that there are to tune.
    pub fn progress(self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    /// Times nothing, and turns each knob by so many steps, so that tests can reach every schedule.
    pub fn blindly(self, steps: usize) -> Self {
        Self { blind_turn: Some(steps), ..self }
    }
}
