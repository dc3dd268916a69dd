//! What has to be in memory for TMA to feed a product. It copies, and can neither round nor transpose.

use opweld_ir::{Graph, Node, Op, Size, Unary, Value};
use rustc_hash::FxHashSet;

use super::values::widens_bytes;

/// A product with no more rows waits for memory, and reads each operand about once.
pub(crate) const FEW_ROWS: i64 = 16;

pub(crate) fn has_few_rows(product: &Node) -> bool {
    let shape = &product.ty.shape;
    Size::product(&shape[..shape.len() - 1]).expected() <= FEW_ROWS as f64
}

/// Whether an op gives its first operand's elements as a wider type, as a tensor core takes them.
pub(crate) fn only_widens(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Cast { to } => {
            widens_bytes(graph, node) || to == graph.ty(node.args[0]).dtype.widened()
        }
        Op::Dequantize { format, .. } => format.word().is_float(),
        _ => false,
    }
}

/// The operands that no product is to compute itself: those that are rounded, and those that have been
/// [turned](crate::passes::depth_last) for it.
pub(crate) fn to_be_copied(graph: &Graph) -> FxHashSet<Value> {
    let nodes = graph.values().map(|value| graph.node(value));
    let products = nodes.filter(|node| node.op.is_contraction() && !has_few_rows(node));
    products.flat_map(|node| &node.args).filter_map(|&operand| copied(graph, operand)).collect()
}

fn copied(graph: &Graph, value: Value) -> Option<Value> {
    let node = graph.node(value);
    let is_transpose = |value| matches!(graph.node(value).op, Op::Transpose { .. });
    match &node.op {
        Op::Cast { to } if to.bytes() <= 2 => Some(value),
        Op::Unary(Unary::RoundTf32) => Some(value),
        // No other pass leaves two in a row.
        Op::Transpose { .. } if is_transpose(node.args[0]) => Some(node.args[0]),
        op if op.is_view() || only_widens(graph, node) => copied(graph, node.args[0]),
        _ => None,
    }
}
