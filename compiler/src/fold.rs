//! Computes at compile time, with the interpreter, whatever depends on no input.

use itertools::Itertools;
use opweld_ir::{Bindings, Graph, GraphError, Node, Op, Tensor, Value, evaluate};
use rustc_hash::FxHashMap;

use crate::canonical::canonicalise;

/// No op is folded into more elements than this, unless its operands have as many.
const LARGEST_GROWTH: usize = 1 << 22;

/// The results that are held at any time have at most so many elements for each of the graph's own
/// constants, and so many besides. What would take more is left to the call.
const MOST_COPIES: usize = 8;
const MOST_SPARE: usize = 1 << 26;

/// The result is canonical.
pub(crate) fn fold(source: &Graph) -> Result<Graph, GraphError> {
    let source = canonicalise(source)?;
    let known = constants(&source);
    canonicalise(&source.rebuild(|graph, value, args| {
        let node = source.node(value);
        Ok::<_, GraphError>(match known.get(&value).filter(|tensor| !is_free(node, tensor)) {
            Some(tensor) => graph.constant(tensor.clone()),
            None => graph.copy(node, args),
        })
    })?)
}

/// For each value, whether it depends on no input.
pub(crate) fn are_constant(graph: &Graph) -> Vec<bool> {
    let mut is_constant: Vec<bool> = Vec::new();
    for Node { op, args, .. } in graph.values().map(|value| graph.node(value)) {
        let is_fixed = args.iter().all(|arg| is_constant[arg.index()]);
        is_constant.push(is_fixed && !matches!(op, Op::Input(_)));
    }
    is_constant
}

/// These cost a kernel less than reading them would.
fn is_free(node: &Node, value: &Tensor) -> bool {
    matches!(node.op, Op::Broadcast { .. } | Op::Iota { .. }) && value.count() > 1
}

/// The values that are known, less those that only led to others.
fn constants(graph: &Graph) -> FxHashMap<Value, Tensor> {
    let nodes = || graph.values().map(|value| graph.node(value));
    let given = nodes().map(|node| if let Op::Constant(own) = &node.op { own.count() } else { 0 });
    let mut room = MOST_SPARE + MOST_COPIES * given.sum::<usize>();
    let outputs = graph.outputs().iter().map(|(_, value)| value);
    let mut unfolded_uses = nodes().flat_map(|node| &node.args).chain(outputs).counts();
    let mut known = FxHashMap::<Value, Tensor>::default();
    for (value, node) in graph.values().zip(nodes()) {
        let operands: Option<Vec<&Tensor>> = node.args.iter().map(|arg| known.get(arg)).collect();
        let Some(tensor) = operands.and_then(|operands| constant_value(node, &operands, room))
        else {
            continue;
        };
        room = room.saturating_sub(tensor.count());
        for arg in node.args.iter().filter(|_| !is_free(node, &tensor)) {
            if *unfolded_uses.entry(arg).and_modify(|uses| *uses -= 1).or_default() == 0 {
                room += known.remove(arg).map_or(0, |spent| spent.count());
            }
        }
        known.insert(value, tensor);
    }
    known
}

/// An op that fails is left to fail in the call, where the error has a caller to go to.
fn constant_value(node: &Node, operands: &[&Tensor], room: usize) -> Option<Tensor> {
    match &node.op {
        // Quantised weights stay so.
        Op::Input(_) | Op::Dequantize { .. } => None,
        Op::Constant(tensor) => Some(tensor.clone()),
        _ => {
            let count = usize::try_from(node.ty.count().as_constant()?).ok()?;
            let distinct = node.args.iter().zip(operands).unique_by(|(arg, _)| *arg);
            let limit = LARGEST_GROWTH.max(distinct.map(|(_, operand)| operand.count()).sum());
            if count > limit.min(room) {
                return None;
            }
            evaluate(node, operands, &Bindings::default()).ok()
        }
    }
}
