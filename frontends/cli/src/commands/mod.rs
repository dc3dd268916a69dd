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
use opweld::Options;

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

/// Loads a graph that will not be called, the options to compile it with, and any inputs that decided
/// no shape, which must still fit it.
fn load_uncalled(path: &Path, build: &Build) -> Result<(Source, Options, Option<Inputs>)> {
    let (source, unused) = Source::from_args(path, build)?;
    let graph = &source.graph;
    let file = build.inputs.as_deref().zip(unused.filter(|tensors| !tensors.is_empty()));
    let given = file.map(|file| Inputs::new(&graph.signature(), Some(file), &[])).transpose()?;
    let (_, options) = build.settled(graph, given.as_ref(), None)?;
    Ok((source, options, given))
}

fn say_if_random(inputs: &Inputs) -> Result<()> {
    inputs.notice.iter().try_for_each(|notice| say(format!("using {notice}")))
}
