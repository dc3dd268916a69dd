//! Where the values of a graph come from.

use opweld_ir::{DType, Graph, Node, Op, Tensor, Value};
use rustc_hash::FxHashMap;

/// The first value that `is_passed` stops at, going back from `value` by first operands.
pub(crate) fn behind(graph: &Graph, mut value: Value, is_passed: impl Fn(&Op) -> bool) -> Value {
    while is_passed(&graph.node(value).op) {
        value = graph.node(value).args[0];
    }
    value
}

/// The value whose memory holds `value`.
pub(crate) fn base(graph: &Graph, value: Value) -> Value {
    behind(graph, value, |op| matches!(op, Op::Reshape { .. }))
}

/// The data of `value`, if that and its shape are known now.
pub(crate) fn constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    let Op::Constant(tensor) = &graph.node(base(graph, value)).op else { return None };
    graph.ty(value).static_shape().and(Some(tensor))
}

/// For each value, whether it depends on no input.
pub(crate) fn are_constant(graph: &Graph) -> Vec<bool> {
    let mut is_constant: Vec<bool> = Vec::new();
    for Node { op, args, .. } in graph.values().map(|value| graph.node(value)) {
        let is_fixed = args.iter().all(|arg| is_constant[arg.index()]);
        is_constant.push(is_fixed && !matches!(op, Op::Input(_) | Op::CallNumber));
    }
    is_constant
}

/// Whether it is a matmul of more than one column. Any other becomes a reduction.
pub(crate) fn is_tiled(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Matmul
        && matches!(&graph.ty(node.args[1]).shape[..], [.., _, columns] if *columns != 1)
}

/// For each value, the further results that its op gives. They come after it.
pub(crate) fn further_results(graph: &Graph) -> Vec<Vec<Value>> {
    let mut further = vec![Vec::new(); graph.values().len()];
    let mut firsts = FxHashMap::default();
    let is_live = graph.liveness();
    for value in graph.values().filter(|value| is_live[value.index()]) {
        let Node { op, args, precision, .. } = graph.node(value);
        match op {
            Op::Attention { .. } | Op::AttentionGradient { .. } => {
                _ = firsts.insert((op, args, precision), value)
            }
            Op::Result { of, .. } if let Some(first) = firsts.get(&(of, args, precision)) => {
                further[first.index()].push(value)
            }
            _ => {}
        }
    }
    further
}

/// Whether it casts 8-bit integers to the i32 that their products are summed in.
pub(crate) fn widens_bytes(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Cast { to: DType::I32 }
        && matches!(graph.ty(node.args[0]).dtype, DType::U8 | DType::I8)
}

/// The dtype of the elements that an i32 `value` is a cast of, however they have been moved since.
pub(crate) fn widened_from(graph: &Graph, value: Value) -> Option<DType> {
    let node = graph.node(behind(graph, value, Op::is_view));
    if node.op == (Op::Cast { to: DType::I32 }) { Some(graph.ty(node.args[0]).dtype) } else { None }
}
