//! Stores the operands of tf32 and 8-bit products with the summed axis last, since a warpgroup can turn
//! only 16-bit elements. So too a convolution's filters, whose taps would otherwise be gathered.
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
        for (position, order) in wanted_orders(source, node) {
            args[position] = in_order(graph, args[position], order)?;
        }
        Ok::<_, GraphError>(graph.copy(node, &args))
    })?;
    Ok(pruned(&deduplicated(&graph)))
}

/// For operands by their positions: their axes, as memory should have them.
fn wanted_orders(graph: &Graph, node: &Node) -> Vec<(usize, Vec<usize>)> {
    let axes = |position: usize| (0..graph.ty(node.args[position]).rank()).collect_vec();
    match &node.op {
        Op::Matmul if !has_few_rows(node) && cannot_be_turned(graph, node) => {
            let mut right = axes(1);
            let rank = right.len();
            right.swap(rank - 2, rank - 1);
            vec![(0, axes(0)), (1, right)]
        }
        Op::ChannelsLast(op)
            if matches!(**op, Op::Conv { groups: 1, .. }) && !has_few_rows(node) =>
        {
            let mut outputs_first = axes(1);
            outputs_first.rotate_right(1);
            vec![(1, outputs_first)]
        }
        _ => Vec::new(),
    }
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

/// The same value, made from elements that lie along the last axis of `order` in memory.
fn in_order(graph: &mut Graph, value: Value, order: Vec<usize>) -> Result<Value, GraphError> {
    let mut node = graph.node(value).clone();
    let inner_order = match &node.op {
        Op::Transpose { perm } => order.iter().map(|&axis| perm[axis]).collect(),
        _ if only_widens(graph, &node) => order,
        _ if order.last() == Some(&(order.len() - 1)) => return Ok(value),
        _ => {
            let back = (0..order.len()).sorted_by_key(|&place| order[place]).collect();
            let turned = graph.add(Op::Transpose { perm: order }, &[value])?;
            let turned = folded(graph, turned)?;
            return graph.add(Op::Transpose { perm: back }, &[turned]);
        }
    };
    let inner = in_order(graph, node.args[0], inner_order)?;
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
