//! Stores the operands of tf32 and 8-bit products with the summed axis last, since a warpgroup can turn
//! only 16-bit elements.
//!
//! Such an operand is transposed twice. The first transpose is a constant, or fusion
//! [stores it](crate::analysis::copies). The product reads through the second at no cost.

use itertools::Itertools;
use opweld_ir::{Bindings, DType, Graph, GraphError, Node, Op, Value, evaluate};

use super::canonical::{deduplicated, pruned};
use crate::analysis::copies::{has_few_rows, only_widens};
use crate::analysis::exact::Exact;
use crate::analysis::values::behind;

/// The graph must be canonical and folded. Folding it again would undo this.
pub(crate) fn put_depth_last(source: &Graph) -> Result<Graph, GraphError> {
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut args = args.to_vec();
        if node.op == Op::Matmul && !has_few_rows(node) && cannot_be_turned(source, node) {
            for (side, arg) in args.iter_mut().enumerate() {
                let depth = graph.ty(*arg).rank() - 1 - side;
                *arg = with_axis_last(graph, *arg, depth)?;
            }
        }
        Ok::<_, GraphError>(graph.copy(node, &args))
    })?;
    Ok(pruned(&deduplicated(&graph)))
}

fn cannot_be_turned(graph: &Graph, product: &Node) -> bool {
    let is_of_bytes = |&operand: &Value| {
        let node = graph.node(behind(graph, operand, |op| matches!(op, Op::Transpose { .. })));
        let stored = if only_widens(graph, node) { graph.ty(node.args[0]) } else { &node.ty };
        matches!(stored.dtype, DType::I8 | DType::F8E4M3 | DType::F8E5M2)
    };
    let is_tf32 =
        Exact::of_all(graph, &product.args, &[]) == Exact { tf32: true, ..Exact::default() };
    is_tf32 || product.args.iter().all(is_of_bytes)
}

/// The same value, made from elements that lie along `axis` in memory.
fn with_axis_last(graph: &mut Graph, value: Value, axis: usize) -> Result<Value, GraphError> {
    let mut node = graph.node(value).clone();
    let last = node.ty.rank() - 1;
    let inner_axis = match &node.op {
        Op::Transpose { perm } => perm[axis],
        _ if only_widens(graph, &node) => axis,
        _ if axis == last => return Ok(value),
        _ => {
            let mut perm = (0..=last).collect_vec();
            perm.swap(axis, last);
            let turned = graph.add(Op::Transpose { perm: perm.clone() }, &[value])?;
            let turned = folded(graph, turned)?;
            return graph.add(Op::Transpose { perm }, &[turned]);
        }
    };
    let inner = with_axis_last(graph, node.args[0], inner_axis)?;
    node.args[0] = inner;
    match (&node.op, graph.node(inner).clone()) {
        // Fusion would store the first of these too.
        (Op::Transpose { perm }, Node { op: Op::Transpose { perm: first }, args, .. }) => {
            let perm = perm.iter().map(|&axis| first[axis]).collect();
            graph.add(Op::Transpose { perm }, &args)
        }
        _ => Ok(graph.copy(&node, &node.args)),
    }
}

fn folded(graph: &mut Graph, transpose: Value) -> Result<Value, GraphError> {
    let node = graph.node(transpose);
    let Op::Constant(tensor) = &graph.node(node.args[0]).op else { return Ok(transpose) };
    let turned = evaluate(node, &[tensor], &Bindings::default());
    Ok(graph.constant(turned.map_err(|error| GraphError::Memory(error.to_string()))?))
}
