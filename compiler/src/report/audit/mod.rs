//! Holds each kernel by itself to the interpreter.
//!
//! A kernel gets the interpreter's values as its operands, so it inherits no error from those
//! before it, and can be held tightly even where roundings make whole programs drift apart.

mod isolate;
mod reference;

use itertools::{Itertools, izip};
use opweld_ir::{Bindings, DType, Graph, Op, Tensor, Value};
use rustc_hash::FxHashMap;

pub use reference::Reference;

use super::Lowered;
use crate::analysis::values::base;
use crate::error::Error;
use crate::options::Options;
use crate::pipeline::{Piece, pieces};
use crate::report::explain::Explanation;
use crate::report::explain::LaunchReport;
use crate::schedule::Scheduled;
use isolate::Parts;

pub enum Audit {
    /// So many kernels were run, and each gave what the interpreter does.
    Agrees(usize),
    Departs(Box<Departure>),
}

/// The first kernel whose result is not the interpreter's.
pub struct Departure {
    /// Its position among the launches that [`explain`](crate::explain) lists.
    pub number: usize,
    pub launch: LaunchReport,
    pub kernel: String,
    /// The result, and how it differs.
    pub difference: String,
}

/// Runs the kernels that [`compile`](crate::compile) gives for the first target, one at a time.
pub fn audit(graph: &Graph, options: &Options, inputs: &[&Tensor]) -> Result<Audit, Error> {
    graph.signature().bind(inputs)?;
    let inputs = inputs.iter().copied().cloned().collect_vec();
    let mut kernels = 0;
    let mut launches = 0;
    for piece in pieces(graph, options, Some(&inputs))?.1 {
        let lowered = Lowered::of(&piece)?;
        match audit_part(&piece, &lowered)? {
            Audit::Agrees(count) => kernels += count,
            Audit::Departs(mut departure) => {
                departure.number += launches;
                return Ok(Audit::Departs(departure));
            }
        }
        launches += lowered.scheduled.launches().count();
    }
    Ok(Audit::Agrees(kernels))
}

fn audit_part(piece: &Piece, lowered: &Lowered) -> Result<Audit, Error> {
    let Some(inputs) = &piece.inputs else { return Ok(Audit::Agrees(0)) };
    let Lowered { sizes, scheduled, .. } = lowered;
    let options = &piece.options;
    let fused = &scheduled.fused;
    let parts = Parts::of(scheduled, options.cache.as_ref())?;
    let reads = |number: usize| {
        fused.groups[number].operands.iter().map(|&operand| base(&fused.graph, operand))
    };
    let numbers = 0..fused.groups.len();
    let last_readers: FxHashMap<_, _> =
        numbers.flat_map(|number| reads(number).map(move |read| (read, number))).collect();
    let mut stored = FxHashMap::default();
    for (number, group) in fused.groups.iter().enumerate() {
        let operand = |&value: &Value| fetch(&fused.graph, value, inputs, &stored, sizes);
        let operands: Vec<_> = group.operands.iter().map(operand).try_collect()?;
        let found = parts.run(number, &operands, sizes)?;
        let mut reference = Reference::at_sizes(group.body.clone(), operands, sizes.clone())?;
        if rounds_weights(&group.body, scheduled) {
            reference = reference.with_rounded_weights();
        }
        if let Some(difference) = reference.difference(&found)? {
            let explanation = lowered.explain(piece)?;
            return Ok(Audit::Departs(
                departure(scheduled, explanation, number, difference).into(),
            ));
        }
        stored.extend(izip!(group.results.iter().copied(), reference.into_outputs()));
        for read in reads(number).filter(|read| last_readers[read] == number) {
            stored.remove(&read);
        }
    }
    Ok(Audit::Agrees(fused.groups.len()))
}

/// A value that is in memory, in the shape that `value` sees it in.
fn fetch(
    graph: &Graph,
    value: Value,
    inputs: &[Tensor],
    stored: &FxHashMap<Value, Tensor>,
    sizes: &Bindings,
) -> Result<Tensor, Error> {
    let tensor = match &graph.node(base(graph, value)).op {
        Op::Input(position) => &inputs[*position],
        Op::Constant(tensor) => tensor,
        _ => &stored[&base(graph, value)],
    };
    Ok(tensor.reshaped(&sizes.shape(graph.ty(value))?)?)
}

/// Whether the kernel is an attention that may take tensor cores.
fn rounds_weights(body: &Graph, Scheduled { machine, fast_math, .. }: &Scheduled) -> bool {
    let nodes = body.values().map(|value| body.node(value));
    let mut attention = nodes.filter(|node| node.op.is_attention());
    machine.is_gpu()
        && attention.any(|node| {
            fast_math.weight_digits.is_some() || body.ty(node.args[0]).dtype != DType::F32
        })
}

fn departure(
    scheduled: &Scheduled,
    mut explanation: Explanation,
    group: usize,
    difference: String,
) -> Departure {
    let (number, (_, variants)) = scheduled
        .launches()
        .find_position(|(own, variants)| *own == group && !variants[0].skeleton.is_auxiliary())
        .expect("a group does more than pack");
    let launch = explanation.launches.remove(number);
    let kernel = variants.iter().map(|stage| &stage.kernel.name).join(" or ");
    Departure { number, launch, kernel, difference }
}
