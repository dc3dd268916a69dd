//! The whole compiler, stage by stage.

use itertools::Itertools;
use opweld_ir::{Graph, GraphError};
use opweld_runtime::plan::{Manifest, Program};
use opweld_runtime::{Artifact, Target};

use crate::assemble::{Blobs, Scheduled};
use crate::canonical::separate_outputs;
use crate::explain::Explanation;
use crate::fold::fold;
use crate::fuse::fuse;
use crate::gemv::sum_along_rows;
use crate::layout::choose_layouts;
use crate::machine::Machine;
use crate::precision::{Contractions, narrow_operands, narrow_weights};
use crate::rewrite::rewrite;
use crate::schedule::expand_unserved_attention;
use crate::split::split_sums;
use crate::tune::tune;
use crate::{Backend, Error, Options};

/// Compiles a graph, for every size of its symbols. Untuned, the same graph and options give the
/// same bytes.
pub fn compile(graph: &Graph, options: &Options) -> Result<Artifact, Error> {
    let mut blobs = Blobs::default();
    let program =
        |target| lower(graph, options, target)?.assemble(&mut blobs, options.cache.as_ref());
    let programs: Vec<Program> = options.targets().into_iter().map(program).try_collect()?;
    // Code that has no use for an extension is that of the plain target.
    let programs = programs.into_iter().unique_by(|program| program.target).collect();
    Ok(Artifact::new(
        Manifest { name: graph.name().into(), signature: graph.signature(), programs },
        blobs,
    ))
}

/// From a graph to kernels in the kernel IR.
pub(crate) fn lower(graph: &Graph, options: &Options, target: Target) -> Result<Scheduled, Error> {
    let mut machine = Machine::of(target).like(options.schedules_of).through(options.backend);
    if machine.is_gpu() && options.backend != Backend::Llvm {
        return Err(Error::NeedsLlvm(target));
    }
    graph.verify()?;
    let graph = graph.without_gradient_marks()?;
    let contractions = Contractions::unless_plain(&graph, &options.precision)?;
    machine.weight_digits = contractions.as_ref().and_then(Contractions::weight_digits);
    machine.shifts_rows = options.fuse;
    let rounded = contractions.map(|contractions| contractions.rounded()).transpose()?.flatten();
    let (is_rounded, graph) = (rounded.is_some(), rounded.unwrap_or(graph));
    let mut graph = match options.fuse {
        true => fold(&rewrite(&fold(&choose_layouts(&graph, &machine)?)?, &machine.costs)?)?,
        false => fold(&graph)?,
    };
    if machine.is_gpu() {
        graph = fold(&expand_unserved_attention(&graph)?)?;
    }
    if options.fuse {
        graph = shape_for_schedules(graph, &machine, is_rounded)?;
    }
    let graph = separate_outputs(&graph)?;
    debug_assert_eq!(graph.verify(), Ok(()));
    tune(Scheduled::new(fuse(graph, &machine.costs, options.fuse), target, machine, &[])?, options)
}

/// Chooses how sums are cut, and how narrowly the operands of products are stored.
fn shape_for_schedules(
    mut graph: Graph,
    machine: &Machine,
    is_rounded: bool,
) -> Result<Graph, GraphError> {
    if !machine.is_gpu() {
        graph = sum_along_rows(&graph)?;
    }
    graph = split_sums(&graph, machine)?;
    if is_rounded {
        graph = narrow_operands(&graph)?;
    }
    if machine.is_gpu() { Ok(graph) } else { narrow_weights(&graph) }
}

/// Says what [`compile`] would fuse for the first target, what it would not, and why.
pub fn explain(graph: &Graph, options: &Options) -> Result<Explanation, Error> {
    Explanation::of(graph, &lower(graph, options, options.targets()[0])?, &options.precision)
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
    let scheduled = lower(graph, &options.clone().backend(backend), options.targets()[0])?;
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
    let scheduled = lower(graph, options, options.targets()[0])?;
    Ok(move || Ok(scheduled.generate(None)?.bytes.len()))
}
