//! Computes at compile time, with the interpreter, whatever depends on no input.

use itertools::Itertools;
use opweld_ir::{Bindings, Graph, GraphError, Node, Op, RunError, Size, Tensor, Value, evaluate};
use rustc_hash::FxHashMap;

use super::canonical::canonicalise;
use crate::analysis::values::base;
use crate::analysis::windows::Windows;
use crate::cost::summing_flops;

/// No op is folded into more elements than this, unless its operands have as many.
const LARGEST_GROWTH: usize = 1 << 22;

/// The results that are held at any time have at most so many elements for each of the graph's own
/// constants, and so many besides. What would take more is left to the call.
const MOST_COPIES: usize = 8;
const MOST_SPARE: usize = 1 << 26;

/// The interpreter's work is counted in elements, each about as slow as so many multiply-adds.
const TERMS_PER_ELEMENT: usize = 16;

/// The primitives of attention's expansion that go over all its scores.
const OPS_PER_SCORE: f64 = 8.0;

/// No op is folded that takes more work than this, unless its operands have as many elements. That
/// is a product of two matrices of about 800 by 800, and under a second.
const LONGEST_OP: usize = 1 << 25;

/// A pass does at most so much work for each element of the graph's own constants, and so much
/// besides, which keeps its time linear in the size of the model.
const MOST_VISITS: usize = 32;
const MOST_SPARE_WORK: usize = 1 << 26;

/// What a pass may still hold, and do.
struct Budget {
    elements: usize,
    work: usize,
}

/// The result is canonical. A weight that nothing else holds is freed as soon as it is used up.
pub(crate) fn fold(graph: Graph) -> Result<Graph, GraphError> {
    let mut source = canonicalise(&graph)?;
    drop(graph);
    let known = constants(&mut source)?;
    canonicalise(&source.rebuild(|graph, value, args| {
        let node = source.node(value);
        Ok::<_, GraphError>(match known.get(&value).filter(|_| !is_free(&source, value)) {
            Some(tensor) => graph.constant(tensor.clone()),
            None => graph.copy(node, args),
        })
    })?)
}

/// These cost a kernel less than reading them would.
fn is_free(graph: &Graph, value: Value) -> bool {
    let source = graph.node(base(graph, value));
    match source.op {
        _ if graph.ty(value).count().expected() <= 1.0 => false,
        Op::Broadcast { .. } if graph.ty(source.args[0]).count() == 1 => true,
        // A reshape of these would take divisions.
        _ => matches!(graph.node(value).op, Op::Broadcast { .. } | Op::Iota { .. }),
    }
}

/// The values that are known, less those that only led to others, which the graph lets go of too.
fn constants(graph: &mut Graph) -> Result<FxHashMap<Value, Tensor>, GraphError> {
    let nodes = || graph.values().map(|value| graph.node(value));
    let given = nodes().map(|node| if let Op::Constant(own) = &node.op { own.count() } else { 0 });
    let given: usize = given.sum();
    let mut budget = Budget {
        elements: MOST_SPARE + MOST_COPIES * given,
        work: MOST_SPARE_WORK + MOST_VISITS * given,
    };
    let outputs = graph.outputs().iter().map(|(_, value)| value);
    let mut unfolded_uses = nodes().flat_map(|node| &node.args).chain(outputs).copied().counts();
    let mut known = FxHashMap::<Value, Tensor>::default();
    for value in graph.values() {
        let node = graph.node(value);
        let operands: Option<Vec<&Tensor>> = node.args.iter().map(|arg| known.get(arg)).collect();
        let Some(operands) = operands else { continue };
        if !budget.spend_on(graph, node, &operands) {
            continue;
        }
        let tensor = match evaluate(node, &operands, &Bindings::default()) {
            Ok(tensor) => tensor,
            // Going on without it would make the artifact depend on the machine's free memory.
            Err(RunError::Memory(what)) => return Err(GraphError::Memory(what)),
            // Any other failure is left to the call, where the error has a caller to go to.
            Err(_) => continue,
        };
        budget.elements = budget.elements.saturating_sub(tensor.count());
        let used = if is_free(graph, value) { Vec::new() } else { node.args.clone() };
        for arg in used {
            if *unfolded_uses.entry(arg).and_modify(|uses| *uses -= 1).or_default() == 0 {
                budget.elements += known.remove(&arg).map_or(0, |spent| spent.count());
                graph.release(arg);
            }
        }
        known.insert(value, tensor);
    }
    Ok(known)
}

impl Budget {
    /// Whether an op on these constants is to be folded. If so, its work is taken off.
    fn spend_on(&mut self, graph: &Graph, node: &Node, operands: &[&Tensor]) -> bool {
        match node.op {
            // Quantised weights stay so.
            Op::Input(_) | Op::CallNumber | Op::Dequantize { .. } => return false,
            Op::Constant(_) => return true,
            _ => {}
        }
        let is_symbolic = node.op.sizes().into_iter().any(|size| size.as_constant().is_none());
        let Some(count) = node.ty.count().as_constant().filter(|_| !is_symbolic) else {
            return false;
        };
        let distinct = node.args.iter().zip(operands).unique_by(|(arg, _)| *arg);
        let read: usize = distinct.map(|(_, operand)| operand.count()).sum();
        let work = work(graph, node);
        let is_too_large = count as usize > LARGEST_GROWTH.max(read).min(self.elements);
        let is_too_slow = work > LONGEST_OP.max(read).min(self.work);
        if is_too_large || is_too_slow {
            return false;
        }
        self.work -= work;
        true
    }
}

/// The elements that the interpreter goes over for an op, or what its sums are worth if that is more.
fn work(graph: &Graph, node: &Node) -> usize {
    let args = node.args.iter().map(|&arg| graph.ty(arg)).collect_vec();
    let count = node.ty.count().expected();
    let flops = summing_flops(&node.op, &args, &node.ty).expected();
    let products = flops / (2 * TERMS_PER_ELEMENT) as f64;
    let work = match node.op {
        Op::Reshape { .. } => 0.0,
        Op::Matmul => count.max(products),
        // Its windows are spelled out first.
        _ if let Some(windows) = Windows::of(graph, node) => {
            let entries = windows.terms().expected()
                / windows.outputs.expected().min(windows.channels.expected()).max(1.0);
            count.max(products).max(entries)
        }
        Op::Attention { .. } | Op::AttentionGradient { .. } | Op::Result { .. } => {
            let keys = args[2];
            let queries = Size::product(&args[0].shape[..args[0].rank() - 1]);
            let scores = queries * &keys.shape[keys.rank() - 2];
            products + scores.expected() * OPS_PER_SCORE
        }
        _ => count.max(flops),
    };
    work as usize
}
