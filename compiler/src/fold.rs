//! Computes at compile time, with the interpreter, whatever depends on no input.

use opweld_ir::{Bindings, Graph, GraphError, Node, Op, Tensor, evaluate};
use rustc_hash::FxHashMap;

use crate::canonical::canonicalise;

/// No op is folded into more elements than this, unless its operands have as many.
const LARGEST_GROWTH: usize = 1 << 22;

/// The result is canonical.
pub(crate) fn fold(source: &Graph) -> Result<Graph, GraphError> {
    let source = canonicalise(source)?;
    let mut known = FxHashMap::default();
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let operands: Option<Vec<&Tensor>> = node.args.iter().map(|arg| known.get(arg)).collect();
        let Some(tensor) = operands.and_then(|operands| constant_value(node, &operands)) else {
            return Ok::<_, GraphError>(graph.copy(node, args));
        };
        known.insert(value, tensor.clone());
        // These cost a kernel less than reading them would.
        let is_free =
            matches!(node.op, Op::Broadcast { .. } | Op::Iota { .. }) && tensor.count() > 1;
        Ok(if is_free { graph.copy(node, args) } else { graph.constant(tensor) })
    })?;
    canonicalise(&graph)
}

/// An op that fails is left to fail in the call, where the error has a caller to go to.
fn constant_value(node: &Node, operands: &[&Tensor]) -> Option<Tensor> {
    match &node.op {
        // Quantised weights stay so.
        Op::Input(_) | Op::Dequantize { .. } => None,
        Op::Constant(tensor) => Some(tensor.clone()),
        _ => {
            let count = usize::try_from(node.ty.count().as_constant()?).ok()?;
            let limit = LARGEST_GROWTH.max(operands.iter().map(|operand| operand.count()).sum());
            (count <= limit)
                .then(|| evaluate(node, operands, &Bindings::default()).ok())?
                .inspect(|_| operands.iter().for_each(|operand| operand.set_aside()))
        }
    }
}
