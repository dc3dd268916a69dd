//! From a graph to an artifact: the pipeline for each target, and the tuner if that is asked for.

use itertools::Itertools;
use opweld_ir::Graph;
use opweld_runtime::plan::{Fallback, Manifest, Program};
use opweld_runtime::{Artifact, Target};

use crate::analysis::sizes::sizes_or_hints;
use crate::assemble::Blobs;
use crate::passes::precision::resolve;
use crate::passes::usual::Usual;
use crate::pipeline::lower_for;
use crate::tune::tune;
use crate::{Error, Options, Tuning};

/// Compiles a graph, for every size of its symbols. Untuned, the same graph and options give the
/// same bytes.
pub fn compile(graph: &Graph, options: &Options) -> Result<Artifact, Error> {
    compile_owned(graph.clone(), options)
}

/// Like [`compile`], in less memory: a weight that nothing else holds is freed once it is packed.
pub fn compile_owned(graph: Graph, options: &Options) -> Result<Artifact, Error> {
    options.check(&graph)?;
    let name = graph.name().into();
    let signature = graph.signature();
    let mut blobs = Blobs::default();
    let programs = match Usual::of(&graph) {
        None => programs(graph, options, &mut blobs)?,
        Some(usual) => programs_with_fallbacks(graph, usual, options, &mut blobs)?,
    };
    // Code that has no use for an extension is that of the plain target.
    let programs = programs.into_iter().unique_by(|program| program.target).collect();
    Ok(Artifact::new(Manifest { name, signature, programs }, blobs))
}

/// One for each target.
fn programs(graph: Graph, options: &Options, blobs: &mut Blobs) -> Result<Vec<Program>, Error> {
    let (rounded, policies) = resolve(&graph, &options.precision)?;
    drop(graph);
    let targets = options.targets();
    let mut programs = Vec::new();
    // The last target takes the graph itself, so that no weights are kept that it has replaced.
    for (graph, target) in std::iter::repeat_n(rounded, targets.len()).zip(targets) {
        let scheduled = tune(lower_for(target, graph, &policies, options)?, options)?;
        let unpacked = scheduled.unpacked(options.cache.as_ref())?;
        drop(scheduled);
        programs.push(unpacked.pack(blobs)?);
    }
    Ok(programs)
}

/// The programs for the usual call, each with one behind it for calls in which a size stretches.
fn programs_with_fallbacks(
    graph: Graph,
    usual: Usual,
    options: &Options,
    blobs: &mut Blobs,
) -> Result<Vec<Program>, Error> {
    // Only the program that the tuner's inputs reach is tuned.
    let untuned = &Options { tuning: None, ..options.clone() };
    let inputs = options.tuning.as_ref().and_then(Tuning::inputs);
    let tunes_usual = inputs.is_none() || usual.serves(&sizes_or_hints(&graph, inputs)?);
    let mut all = programs(usual.graph, if tunes_usual { options } else { untuned }, blobs)?;
    let fallbacks = programs(graph, if tunes_usual { untuned } else { options }, blobs)?;
    for (first, program) in all.iter_mut().zip(fallbacks) {
        if program.target == Target::X86_64V4Bf16 {
            first.target = program.target;
        }
        first.fallback =
            Some(Box::new(Fallback { unless_zero: usual.assumptions.clone(), program }));
    }
    Ok(all)
}
