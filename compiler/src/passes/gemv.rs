//! A single row times a transposed matrix, as the sums along that matrix's own rows.
//!
//! A product would turn every element of the matrix in registers, to use it once. Weights that are
//! known now are turned at compile time instead.

use opweld_ir::{Graph, GraphError, Op, Size, Value};

use super::canonical::{Canonical, Known, pruned};
use crate::analysis::values::behind;

/// Shorter sums spend their time adding up the lanes.
const SHORTEST_SUM: f64 = 64.0;

/// The graph must be canonical and folded, and stays so.
pub(crate) fn sum_along_rows(source: &Graph) -> Result<Graph, GraphError> {
    let known = &mut Known::default();
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut builder = Canonical { graph, known };
        let matrix = if node.op == Op::Matmul { untransposed(builder.graph, args) } else { None };
        let Some(matrix) = matrix else {
            return Ok(builder.copy(node, args));
        };
        let mut shape = builder.graph.ty(args[0]).shape.clone();
        let rank = shape.len();
        shape.swap(rank - 2, rank - 1);
        let column = builder.reshape(args[0], shape)?;
        let sums = builder.row_sums(matrix, column)?;
        builder.reshape(sums, node.ty.shape.clone())
    })?;
    Ok(pruned(&graph))
}

/// What the right operand is the transpose of, if the product is better made from that.
fn untransposed(graph: &Graph, args: &[Value]) -> Option<Value> {
    let right = graph.node(args[1]);
    let [rows, len] = graph.ty(args[0]).shape.last_chunk()?;
    let Op::Transpose { perm } = &right.op else { return None };
    let last = perm.len() - 1;
    let is_turned = perm.iter().copied().eq((0..last - 1).chain([last, last - 1]));
    // Rows that share the matrix are one tall operand, however they are shaped.
    let shares = graph.ty(args[0]).count() != Size::product(&right.ty.shape[..last]);
    let pays =
        *rows == 1 && !shares && len.expected() >= SHORTEST_SUM && !is_weight(graph, right.args[0]);
    (is_turned && pays && right.ty.dtype.is_float()).then_some(right.args[0])
}

fn is_weight(graph: &Graph, value: Value) -> bool {
    let picks = |op: &Op| matches!(op, Op::Dequantize { .. } | Op::Gather { .. } | Op::Cast { .. });
    matches!(graph.node(behind(graph, value, picks)).op, Op::Constant(_))
}
