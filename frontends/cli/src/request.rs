//! From the command's options to the driver's request.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use opweld::Cache;
use opweld_driver::inputs::Inputs;
use opweld_driver::policies::read_plan;
use opweld_driver::source::{Fixed, Source};
use opweld_driver::tensors::{self, Named};
use opweld_driver::{Origin, Prepared, Request, Settings, Stderr};

use crate::args::{Backend, Build};

impl Build {
    /// All that needs no file to be read.
    pub fn plain_settings(&self, threads: Option<NonZero<usize>>) -> Settings {
        let mut settings = Settings::default();
        settings.sizes = self.sizes.clone();
        settings.hints = self.hints.clone();
        settings.targets = self.targets.clone();
        settings.backend = self.backend.map(|backend| match backend {
            Backend::Llvm => opweld_driver::Backend::Llvm,
            Backend::Cranelift => opweld_driver::Backend::Cranelift,
            Backend::Interp => opweld_driver::Backend::Interpreter,
        });
        settings.precision = self.policies.precision.clone();
        settings.tolerance = self.policies.tolerance;
        settings.save_plan = self.policies.save_plan.clone();
        settings.quantize = self.policies.quantize;
        settings.state = self.state.clone();
        settings.state_dtype = self.state_dtype;
        settings.last_position = self.last_position.clone();
        settings.kept = self.keep.clone();
        settings.fuse = !self.no_fuse;
        settings.tune = self.tune;
        settings.tune_budget = self.tune_seconds;
        settings.threads = threads;
        settings.observer = Arc::new(Stderr);
        settings
    }

    pub fn settings(&self, threads: Option<NonZero<usize>>) -> Result<Settings> {
        let mut settings = self.plain_settings(threads);
        settings.cache = Cache::of_user().filter(|_| !self.no_cache);
        if let Some(path) = &self.policies.plan {
            settings.plan = read_plan(path)?;
        }
        Ok(settings)
    }

    fn request<'a>(&self, graph: &'a Path, threads: Option<NonZero<usize>>) -> Result<Request<'a>> {
        let mut request = Request::new(Origin::File(graph), self.settings(threads)?);
        request.weights = read(self.weights.as_deref())?;
        request.inputs = read(self.inputs.as_deref())?;
        Ok(request)
    }

    /// For a graph that is to be called, on `--inputs` or else on random inputs.
    pub fn prepare_call(&self, graph: &Path, threads: Option<NonZero<usize>>) -> Result<Prepared> {
        let prepared = self.request(graph, threads)?.prepare_with(|graph, tensors| {
            let file = self.inputs.as_deref().map(|path| (path, tensors));
            Inputs::new(&graph.signature(), file, &[]).map(Some)
        });
        Ok(prepared?)
    }

    /// For a graph that will not be called. Any inputs that decide no shape must still fit it.
    pub fn prepare(&self, graph: &Path) -> Result<Prepared> {
        let prepared = self.request(graph, None)?.prepare_with(|graph, tensors| {
            // Those of a session's call lack its state, and so are no samples of the graph.
            let is_partial = !self.state.is_empty() && tensors.len() < graph.inputs().len();
            let Some(path) = self.inputs.as_deref().filter(|_| !tensors.is_empty() && !is_partial)
            else {
                return Ok(None);
            };
            Inputs::new(&graph.signature(), Some((path, tensors)), &[]).map(Some)
        });
        Ok(prepared?)
    }

    /// Only loads the graph, and gives what is left of `--inputs`.
    pub fn source(&self, graph: &Path) -> Result<(Source, Option<Named>)> {
        let fixed = Fixed {
            sizes: self.sizes.clone(),
            weights: read(self.weights.as_deref())?,
            ..Fixed::default()
        };
        let mut inputs = read(self.inputs.as_deref())?;
        let source = Source::load(graph, fixed, &mut inputs)?;
        Ok((source, self.inputs.as_ref().map(|_| inputs)))
    }
}

fn read(path: Option<&Path>) -> Result<Named> {
    path.map_or(Ok(Named::new()), tensors::read)
}
