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

/// What fusion has no choice about, on the way from memory to the products.
#[derive(Default)]
pub(crate) struct Copies {
    /// What is rounded, or has been [turned](crate::passes::depth_last) for a product.
    pub stored: FxHashSet<Value>,
    /// The transposes and widenings after that, which the tensor cores make at no cost.
    pub inlined: FxHashSet<Value>,
}

impl Copies {
    pub fn of(graph: &Graph) -> Self {
        let mut copies = Self::default();
        let nodes = graph.values().map(|value| graph.node(value));
        for product in nodes.filter(|node| node.op.is_contraction() && !has_few_rows(node)) {
            for &operand in &product.args {
                copies.trace(graph, operand);
            }
        }
        copies
    }

    fn trace(&mut self, graph: &Graph, mut value: Value) {
        loop {
            let node = graph.node(value);
            match &node.op {
                Op::Cast { to } if to.bytes() <= 2 => break,
                Op::Unary(Unary::RoundTf32) => break,
                // No other pass leaves two in a row.
                Op::Transpose { .. } if let Op::Transpose { .. } = graph.node(node.args[0]).op => {
                    self.inlined.insert(value);
                    value = node.args[0];
                    break;
                }
                // The lines in memory are still rows or columns of its matrices.
                Op::Transpose { perm }
                    if perm.iter().rev().take(2).any(|&axis| axis + 1 == perm.len()) =>
                {
                    self.inlined.insert(value);
                }
                _ if only_widens(graph, node) => _ = self.inlined.insert(value),
                op if op.is_view() => {}
                _ => return,
            }
            value = node.args[0];
        }
        self.stored.insert(value);
    }
}
