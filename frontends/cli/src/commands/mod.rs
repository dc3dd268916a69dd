//! One module for each subcommand.

mod against;
mod bench;
mod cache;
mod check;
mod compile;
mod explain;
mod grad;
mod inspect;
mod run;

use std::path::Path;

use anyhow::Result;
use opweld::{Graph, Options};

pub use bench::bench;
pub use cache::cache;
pub use check::check;
pub use compile::compile;
pub use explain::explain;
pub use grad::grad;
pub use inspect::inspect;
pub use run::run;

use crate::args::Build;
use crate::inputs::Inputs;
use crate::report::say;
use crate::source::Source;

/// Loads a graph that will not be called, and the options to compile it with. Inputs that decided no
/// shape must still fit it.
fn load_uncalled(path: &Path, build: &Build) -> Result<(Graph, Options)> {
    let (Source { graph, .. }, unused) = Source::from_args(path, build)?;
    let file = build.inputs.as_deref().zip(unused.filter(|tensors| !tensors.is_empty()));
    let given = file.map(|file| Inputs::new(&graph.signature(), Some(file), &[])).transpose()?;
    let inputs = || given.clone().map_or_else(|| Inputs::new(&graph.signature(), None, &[]), Ok);
    let plan = build.policies.plan(&graph, &build.options(), inputs)?;
    Ok((graph, build.tuned(build.options().precision(plan), given.as_ref(), None)))
}

fn say_if_random(inputs: &Inputs) -> Result<()> {
    inputs.notice.iter().try_for_each(|notice| say(format!("using {notice}")))
}
