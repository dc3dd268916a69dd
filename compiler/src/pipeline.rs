//! The whole compiler, stage by stage.

use itertools::{Itertools, izip};
use opweld_codegen::{Backend, each_in_parallel};
use opweld_ir::{DType, Graph, GraphError, Tensor};
use opweld_runtime::plan::{Fallback, Flow, Manifest, Program, Routine};
use opweld_runtime::{Artifact, Module, Target};

use crate::analysis::sizes::sizes_or_hints;
use crate::assemble::flow::routine;
use crate::assemble::{Blobs, renumber_blobs};
use crate::error::Error;
use crate::fuse::fuse;
use crate::options::Options;
use crate::options::Tuning;
use crate::passes::canonical::separate_outputs;
use crate::passes::concat::split_long_concats;
use crate::passes::control::{Part, outlined, parts, settled};
use crate::passes::crop::crop_early;
use crate::passes::depth_last::put_depth_last;
use crate::passes::few_filters::split_filters;
use crate::passes::fold::fold;
use crate::passes::gemv::sum_along_rows;
use crate::passes::heads::group_heads;
use crate::passes::integers::{narrow_bytes, take_out_zeros};
use crate::passes::layout::choose_layouts;
use crate::passes::precision::{
    Policies, narrow_operands, narrow_weights, plans_of_parts, resolve,
};
use crate::passes::rewrite::rewrite;
use crate::passes::split::split_sums;
use crate::passes::unserved::expand_unserved;
use crate::passes::usual::Usual;
use crate::schedule::{FastMath, Scheduled, expand_unserved_attention};
use crate::target::Machine;

/// From a graph to kernels in the kernel IR, for the first target.
pub(crate) fn lower(graph: &Graph, options: &Options) -> Result<(Scheduled, Policies), Error> {
    let (rounded, policies) = stage("precision", || resolve(graph, &options.precision))?;
    Ok((lower_for(options.targets()[0], rounded, &policies, options)?, policies))
}

/// Runs `work` in a span of `tracing`, through which a front end can time it or show it.
fn stage<T>(name: &str, work: impl FnOnce() -> T) -> T {
    tracing::info_span!("stage", name).in_scope(work)
}

/// It takes the graph itself, so that folding can free the weights that it replaces.
type Pass<'a> = &'a dyn Fn(Graph) -> Result<Graph, GraphError>;

/// The stages that depend on the target. `graph` has its `policies` spelled as ops.
pub(crate) fn lower_for(
    target: Target,
    graph: Graph,
    policies: &Policies,
    options: &Options,
) -> Result<Scheduled, Error> {
    // Only now, so that no hint changes what a policy rounds.
    let mut graph = options.hinted(graph);
    let machine = Machine::of(target).like(options.schedules_of);
    let fuses = options.fuse;
    let is_gpu = machine.is_gpu();
    if is_gpu && options.backend != Backend::Llvm {
        return Err(Error::NeedsLlvm(target));
    }
    let has_bf16 =
        policies.round() || graph.values().any(|value| graph.ty(value).dtype == DType::BF16);
    let passes: &[(bool, &str, Pass)] = &[
        (fuses, "crop", &|graph| crop_early(&graph)),
        (fuses && !is_gpu, "few filters", &|graph| split_filters(&graph, &machine)),
        (fuses, "layout", &|graph| choose_layouts(&graph, &machine)),
        (fuses, "fold", &fold),
        (fuses, "rewrite", &|graph| rewrite(&graph, &machine.rates)),
        (true, "fold", &fold),
        (fuses, "group heads", &|graph| group_heads(&graph)),
        (fuses, "integer products", &|graph| take_out_zeros(&graph, &machine)),
        (is_gpu, "expand", &|graph| fold(expand_unserved_attention(&graph)?)),
        (true, "expand", &|graph| expand_unserved(&graph, &machine)),
        (fuses && !is_gpu, "single rows", &|graph| sum_along_rows(&graph)),
        (fuses, "split sums", &|graph| split_sums(&graph, &machine)),
        (fuses && has_bf16, "narrow", &|graph| narrow_operands(&graph)),
        (fuses && !is_gpu, "narrow", &narrow_weights),
        (fuses, "narrow", &|graph| narrow_bytes(&graph)),
        (fuses && machine.has_warpgroups(), "depth last", &|graph| put_depth_last(&graph)),
        (true, "split concats", &|graph| split_long_concats(&graph)),
        (true, "separate outputs", &|graph| separate_outputs(&graph)),
    ];
    for (_, name, pass) in passes.iter().filter(|(applies, ..)| *applies) {
        graph = stage(name, || pass(graph))?;
    }
    debug_assert_eq!(graph.verify(), Ok(()));
    let fused = stage("fuse", || fuse(graph, &machine, fuses));
    let fast_math = FastMath { weight_digits: policies.weight_digits(), shifts_rows: fuses };
    let machine = machine.through(options.backend);
    Ok(stage("schedule", || Scheduled::new(fused, target, machine, fast_math, &[]))?)
}

/// What may choose other schedules for the same groups.
pub(crate) type Tuner = fn(Scheduled, &Options) -> Result<Scheduled, Error>;

/// All the stages, for every target.
pub(crate) fn artifact(graph: Graph, options: &Options, tune: Tuner) -> Result<Artifact, Error> {
    options.check(&graph)?;
    if let Some((step, options, state)) = options.for_step(&graph)? {
        drop(graph);
        return Ok(artifact(step, &options, tune)?.with_state(Some(state)));
    }
    let mut blobs = Blobs::default();
    let manifest = if graph.has_control() {
        manifest_of_parts(graph, options, tune, &mut blobs)?
    } else {
        manifest(graph, options, tune, &mut blobs)?
    };
    Ok(Artifact::new(manifest, blobs))
}

/// A graph without control ops.
fn manifest(
    graph: Graph,
    options: &Options,
    tune: Tuner,
    blobs: &mut Blobs,
) -> Result<Manifest, Error> {
    let name = graph.name().to_owned();
    let signature = graph.signature();
    let programs = match Usual::of(&graph) {
        None => programs(graph, options, tune, blobs)?,
        Some(usual) => programs_with_fallbacks(graph, usual, options, tune, blobs)?,
    };
    // Code that has no use for an extension is that of the plain target.
    let programs = programs.into_iter().unique_by(|program| program.target).collect();
    Ok(Manifest::new(&name, signature, programs))
}

fn manifest_of_parts(
    graph: Graph,
    options: &Options,
    tune: Tuner,
    blobs: &mut Blobs,
) -> Result<Manifest, Error> {
    let (flow, pieces) = pieces(&graph, options, None)?;
    drop(graph);
    let mut whole = Manifest::new(flow.name(), flow.signature(), Vec::new());
    let main = routine(&flow);
    drop(flow);
    let compile = |piece: Piece| {
        let mut own = Blobs::default();
        manifest(piece.graph, &piece.options, tune, &mut own).map(|part| (part, own))
    };
    // The tuner needs the cores to itself.
    let compiled = if options.tuning.is_some() {
        pieces.into_iter().map(compile).collect()
    } else {
        each_in_parallel(pieces, compile)
    };
    let mut parts = Vec::new();
    for result in compiled {
        let (mut part, own) = result?;
        let numbers = own.into_iter().map(|blob| blobs.insert_full(blob).0).collect_vec();
        part.programs.iter_mut().for_each(|program| renumber_blobs(program, &numbers));
        parts.push(part);
    }
    if let Routine::Part(_) = main {
        return Ok(parts.remove(0));
    }
    whole.flow = Some(Flow { parts, main });
    Ok(whole)
}

/// A graph without control ops, and what it is compiled with.
pub(crate) struct Piece {
    pub graph: Graph,
    pub options: Options,
    /// The branches and loops that it is in.
    pub within: Vec<String>,
    /// What it gets in the call that was asked about, if that reaches it.
    pub inputs: Option<Vec<Tensor>>,
}

/// Cuts a graph at its control ops, and gives the flow and its parts. One that has none is its only part.
pub(crate) fn pieces(
    graph: &Graph,
    options: &Options,
    inputs: Option<&[Tensor]>,
) -> Result<(Graph, Vec<Piece>), Error> {
    if let Some((step, options, _)) = options.for_step(graph)? {
        return pieces(&step, &options, None);
    }
    let flow = if graph.has_control() {
        stage("control flow", || outlined(&settled(graph)?))?
    } else {
        graph.clone()
    };
    if !flow.has_control() {
        let inputs = inputs.map(<[_]>::to_vec);
        let whole =
            Piece { graph: flow.clone(), options: options.clone(), within: Vec::new(), inputs };
        return Ok((flow, vec![whole]));
    }
    let parts = parts(&flow);
    let plans = plans_of_parts(&parts, &options.precision)?;
    let given = inputs_of_parts(graph, options, inputs, parts.len())?;
    let tuned = options.tuning.as_ref().and_then(Tuning::inputs);
    let tuned = inputs_of_parts(graph, options, tuned, parts.len())?;
    let count = parts.len();
    let piece = |(Part { graph, within }, plan, inputs, tuned)| {
        let options = options.for_part(&graph, count, tuned).precision(plan);
        Piece { graph, options, within, inputs }
    };
    Ok((flow, izip!(parts, plans, given, tuned).map(piece).collect()))
}

/// Only running a graph tells what its parts get.
fn inputs_of_parts(
    graph: &Graph,
    options: &Options,
    inputs: Option<&[Tensor]>,
    count: usize,
) -> Result<Vec<Option<Vec<Tensor>>>, Error> {
    let Some(inputs) = inputs else { return Ok(vec![None; count]) };
    let host = Options::default().backend(options.backend).cache(options.cache.clone());
    let module = Module::new(artifact(graph.clone(), &host, |scheduled, _| Ok(scheduled))?)?;
    module.inputs_of_parts(&inputs.iter().collect_vec()).map_err(Error::Calibration)
}

/// One for each target.
fn programs(
    graph: Graph,
    options: &Options,
    tune: Tuner,
    blobs: &mut Blobs,
) -> Result<Vec<Program>, Error> {
    let (rounded, policies) = stage("precision", || resolve(&graph, &options.precision))?;
    drop(graph);
    let targets = options.targets();
    let mut programs = Vec::new();
    // The last target takes the graph itself, so that no weights are kept that it has replaced.
    for (graph, target) in std::iter::repeat_n(rounded, targets.len()).zip(targets) {
        let scheduled = tune(lower_for(target, graph, &policies, options)?, options)?;
        let unpacked = scheduled.unpacked(options.cache.as_ref())?;
        drop(scheduled);
        programs.push(stage("pack weights", || unpacked.pack(blobs))?);
    }
    Ok(programs)
}

/// The programs for the usual call, each with one behind it for calls in which a size stretches.
fn programs_with_fallbacks(
    graph: Graph,
    usual: Usual,
    options: &Options,
    tune: Tuner,
    blobs: &mut Blobs,
) -> Result<Vec<Program>, Error> {
    // Only the program that the tuner's inputs reach is tuned.
    let untuned = &Options { tuning: None, ..options.clone() };
    let inputs = options.tuning.as_ref().and_then(Tuning::inputs);
    let tunes_usual = inputs.is_none() || usual.serves(&sizes_or_hints(&graph, inputs)?);
    let mut all = programs(usual.graph, if tunes_usual { options } else { untuned }, tune, blobs)?;
    let fallbacks = programs(graph, if tunes_usual { untuned } else { options }, tune, blobs)?;
    for (first, program) in all.iter_mut().zip(fallbacks) {
        first.target = first.target.at_least(program.target);
        first.fallback =
            Some(Box::new(Fallback { unless_zero: usual.assumptions.clone(), program }));
    }
    Ok(all)
}
