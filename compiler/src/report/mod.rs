//! What a compilation does, for people: why, in what code, and whether rightly.

pub(crate) mod anatomy;
pub(crate) mod audit;
mod estimate;
pub(crate) mod explain;
pub(crate) mod ptxas;

use opweld_ir::{Bindings, Graph, Tensor};

use crate::analysis::sizes::sizes_or_hints;
use crate::error::Error;
use crate::options::Options;
use crate::passes::precision::Policies;
use crate::passes::usual::as_called;
use crate::pipeline::{self, Piece, pieces};
use crate::schedule::Scheduled;
use crate::tune::tune;
use explain::Explanation;
use opweld_codegen::Backend;

/// Says what [`compile`](crate::compile()) would fuse for the first target, what it would not, and why.
pub fn explain(graph: &Graph, options: &Options) -> Result<Explanation, Error> {
    explain_call(graph, options, None)
}

/// The same, with the estimates for a call on `inputs` and not for the expected sizes.
pub fn explain_call(
    graph: &Graph,
    options: &Options,
    inputs: Option<&[Tensor]>,
) -> Result<Explanation, Error> {
    options.check(graph)?;
    let mut whole: Option<Explanation> = None;
    for piece in pieces(graph, options, inputs)?.1 {
        let part = Lowered::of(&piece)?.explain(&piece)?;
        whole = Some(part.after(whole));
    }
    Ok(whole.expect("a graph has a part"))
}

/// The kernels of a part, for the call that was asked about.
struct Lowered {
    graph: Graph,
    sizes: Bindings,
    scheduled: Scheduled,
    policies: Policies,
}

impl Lowered {
    fn of(Piece { graph, options, inputs, .. }: &Piece) -> Result<Self, Error> {
        let sizes = sizes_or_hints(&options.hinted(graph.clone()), inputs.as_deref())?;
        let graph = as_called(graph, inputs.as_ref().and(Some(&sizes))).into_owned();
        let (scheduled, policies) = pipeline::lower(&graph, options)?;
        Ok(Self { graph, sizes, scheduled: tune(scheduled, options)?, policies })
    }

    fn explain(&self, piece: &Piece) -> Result<Explanation, Error> {
        let Self { graph, sizes, scheduled, policies } = self;
        let mut explanation =
            Explanation::of(graph, scheduled, policies.clone(), &piece.options.precision, sizes)?;
        for launch in &mut explanation.launches {
            launch.within.clone_from(&piece.within);
        }
        Ok(explanation)
    }
}

/// The kernels of each part, for the first target.
fn schedules(graph: &Graph, options: &Options) -> Result<Vec<Scheduled>, Error> {
    options.check(graph)?;
    pieces(graph, options, None)?.1.iter().map(|piece| Ok(Lowered::of(piece)?.scheduled)).collect()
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
    let parts = schedules(graph, &options.clone().backend(backend))?;
    let texts: Result<Vec<_>, _> = parts.iter().map(|part| text_of(part, stage)).collect();
    Ok(texts?.join("\n"))
}

fn text_of(scheduled: &Scheduled, stage: Stage) -> Result<String, Error> {
    let backend = scheduled.machine.backend;
    let kernels = scheduled.kernels().into_iter();
    let processor = scheduled.machine.processor;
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
pub fn code_generator(
    graph: &Graph,
    options: &Options,
) -> Result<impl Fn() -> Result<usize, Error> + use<>, Error> {
    let parts = schedules(graph, options)?;
    Ok(move || parts.iter().map(|part| Ok(part.generate(None)?.bytes.len())).sum())
}
