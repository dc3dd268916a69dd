//! What a caller can choose about a compilation.

use opweld_codegen::Backend;
use opweld_runtime::Target;

/// By default, fused code for this machine.
#[derive(Debug, Clone)]
pub struct Options {
    targets: Vec<Target>,
    pub(crate) backend: Backend,
    pub(crate) fuse: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { targets: Vec::new(), backend: Backend::default(), fuse: true }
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

    /// Never empty.
    pub(crate) fn targets(&self) -> Vec<Target> {
        if self.targets.is_empty() { vec![Target::host()] } else { self.targets.clone() }
    }
}
