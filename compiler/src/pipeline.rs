//! The whole compiler, stage by stage.

use itertools::Itertools;
use opweld_ir::{Graph, GraphError};
use opweld_runtime::plan::{Fallback, Manifest, Program};
use opweld_runtime::{Artifact, Target};

use crate::assemble::Blobs;
use crate::canonical::separate_outputs;
use crate::concat::split_long_concats;
use crate::cost::sizes_or_hints;
use crate::explain::Explanation;
use crate::fold::fold;
use crate::fuse::fuse;
use crate::gemv::sum_along_rows;
use crate::layout::choose_layouts;
use crate::machine::Machine;
use crate::precision::{Policies, narrow_operands, narrow_weights, resolve};
use crate::rewrite::rewrite;
use crate::schedule::{Leeway, Scheduled, expand_unserved_attention};
use crate::split::split_sums;
use crate::tune::tune;
use crate::usual::{Usual, as_called};
use crate::{Backend, Error, Options, Tuning};

/// Compiles a graph, for every size of its symbols. Untuned, the same graph and options give the
/// same bytes.
pub fn compile(graph: &Graph, options: &Options) -> Result<Artifact, Error> {
    compile_owned(graph.clone(), options)
}

/// Like [`compile`], in less memory: a weight that nothing else holds is freed once it is packed.
pub fn compile_owned(graph: Graph, options: &Options) -> Result<Artifact, Error> {
    graph.verify()?;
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
        let scheduled = lower_for(target, graph, &policies, options)?;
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

/// From a graph to kernels in the kernel IR, for the first target.
pub(crate) fn lower(graph: &Graph, options: &Options) -> Result<(Scheduled, Policies), Error> {
    let (rounded, policies) = resolve(graph, &options.precision)?;
    Ok((lower_for(options.targets()[0], rounded, &policies, options)?, policies))
}

type Pass<'a> = &'a dyn Fn(&Graph) -> Result<Graph, GraphError>;

/// The stages that depend on the target. `graph` has its `policies` spelled as ops.
fn lower_for(
    target: Target,
    mut graph: Graph,
    policies: &Policies,
    options: &Options,
) -> Result<Scheduled, Error> {
    let machine = Machine::of(target).like(options.schedules_of).through(options.backend);
    let (fuses, is_gpu) = (options.fuse, machine.is_gpu());
    if is_gpu && options.backend != Backend::Llvm {
        return Err(Error::NeedsLlvm(target));
    }
    let passes: &[(bool, Pass)] = &[
        (fuses, &|graph| fold(&choose_layouts(graph, &machine)?)),
        (fuses, &|graph| rewrite(graph, &machine.costs)),
        (true, &fold),
        (is_gpu, &|graph| fold(&expand_unserved_attention(graph)?)),
        (fuses && !is_gpu, &sum_along_rows),
        (fuses, &|graph| split_sums(graph, &machine)),
        (fuses && policies.round(), &narrow_operands),
        (fuses && !is_gpu, &narrow_weights),
        (true, &split_long_concats),
        (true, &separate_outputs),
    ];
    for (_, pass) in passes.iter().filter(|(applies, _)| *applies) {
        graph = pass(&graph)?;
    }
    debug_assert_eq!(graph.verify(), Ok(()));
    let fused = fuse(graph, &machine.costs, fuses);
    let leeway = Leeway { weight_digits: policies.weight_digits(), shifts_rows: fuses };
    tune(Scheduled::new(fused, target, machine, leeway, &[])?, options)
}

/// Says what [`compile`] would fuse for the first target, what it would not, and why.
pub fn explain(graph: &Graph, options: &Options) -> Result<Explanation, Error> {
    graph.verify()?;
    let graph = &as_called(graph, None);
    let (scheduled, policies) = lower(graph, options)?;
    Explanation::of(graph, &scheduled, policies, &options.precision)
}

/// A point in the pipeline whose result can be printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// One graph for each kernel.
    Fused,
    /// The kernel IR.
    Kernel,
    /// LLVM IR, whichever back end the options choose.
    Llvm,
    /// The back end's assembly, or PTX for a CUDA target.
    Assembly,
    /// Cranelift's IR, whichever back end the options choose.
    Clif,
    /// One module with all the kernels, for a CUDA target.
    Ptx,
}

/// The result of a stage for the first target, as text for people to read.
pub fn emit(graph: &Graph, options: &Options, stage: Stage) -> Result<String, Error> {
    let backend = match stage {
        Stage::Llvm => Backend::Llvm,
        Stage::Clif => Backend::Cranelift,
        _ => options.backend,
    };
    graph.verify()?;
    let (scheduled, _) = lower(&as_called(graph, None), &options.clone().backend(backend))?;
    let (kernels, processor) = (scheduled.kernels().into_iter(), scheduled.machine.processor);
    let parts: Result<Vec<_>, _> = match stage {
        Stage::Fused => Ok(scheduled.groups().map(|(group, _)| group.body.to_string()).collect()),
        Stage::Kernel => Ok(kernels.map(ToString::to_string).collect()),
        Stage::Llvm => kernels.map(|kernel| opweld_codegen::llvm_ir(kernel, processor)).collect(),
        Stage::Clif => kernels.map(|kernel| opweld_codegen::clif(kernel, processor)).collect(),
        Stage::Ptx if !scheduled.machine.is_gpu() => return Err(Error::NoPtx(scheduled.target)),
        Stage::Ptx | Stage::Assembly if scheduled.machine.is_gpu() => return scheduled.ptx(),
        Stage::Ptx | Stage::Assembly => {
            kernels.map(|kernel| opweld_codegen::assembly(kernel, backend, processor)).collect()
        }
    };
    Ok(parts.map_err(Error::codegen)?.join("\n"))
}

/// The back end's step alone, for the first target, to be timed. It gives the size of the code.
#[doc(hidden)]
pub fn code_generator(
    graph: &Graph,
    options: &Options,
) -> Result<impl Fn() -> Result<usize, Error> + use<>, Error> {
    let (scheduled, _) = lower(&as_called(graph, None), options)?;
    Ok(move || Ok(scheduled.generate(None)?.bytes.len()))
}
