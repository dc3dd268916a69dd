//! Keeps f32 weights in bf16 where that loses nothing, as when a checkpoint was widened for export.

use itertools::Itertools;
use opweld_codegen::in_parallel;
use opweld_ir::{DType, Graph, GraphError, Op, Size, Tensor, Value};
use rustc_hash::FxHashMap;

use super::narrow::narrowed;
use crate::passes::canonical::pruned;

/// Smaller weights stay in the cache either way.
const LEAST_BYTES: usize = 64 << 10;

/// A product that is known to have more rows waits for its arithmetic, which widening adds to.
const MOST_ROWS: i64 = 48;

/// So many weights are copied side by side, and so are held twice.
const TOGETHER: usize = 8;

/// The graph must be canonical and folded, and stays canonical.
pub(crate) fn narrow_weights(graph: Graph) -> Result<Graph, GraphError> {
    let mut source = narrow_scales(graph)?;
    let narrow = narrow_copies(&mut source);
    if narrow.is_empty() {
        return Ok(source);
    }
    let source = &source;
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut args = args.to_vec();
        let found = weight_position(source, value)
            .and_then(|position| Some((position, narrow.get(&node.args[position])?.clone())));
        let Some((position, tensor)) = found else { return Ok(graph.copy(node, &args)) };
        let widen = Op::Cast { to: DType::F32 };
        args[position] = graph.constant(tensor);
        if node.op != Op::Matmul {
            let picked = graph.add(node.op.clone(), &args)?;
            return graph.add(widen, &[picked]);
        }
        args[position] = graph.add(widen, &[args[position]])?;
        Ok::<_, GraphError>(graph.copy(node, &args))
    })?;
    Ok(pruned(&graph))
}

/// The graph lets go of each weight that has a copy, and no other use.
fn narrow_copies(graph: &mut Graph) -> FxHashMap<Value, Tensor> {
    let as_weight =
        |user| weight_position(graph, user).map(|position| graph.node(user).args[position]);
    let uses_as_weights = graph.values().filter_map(as_weight).counts();
    let outputs = graph.outputs().iter().map(|(_, value)| value);
    let uses =
        graph.values().flat_map(|user| &graph.node(user).args).chain(outputs).copied().counts();

    let mut copies = FxHashMap::default();
    for weights in uses_as_weights.keys().copied().sorted().collect_vec().chunks(TOGETHER) {
        let narrow = in_parallel(weights, |&weight| match &graph.node(weight).op {
            Op::Constant(tensor) if tensor.bytes().len() >= LEAST_BYTES => narrowed(tensor),
            _ => None,
        });
        for (weight, copy) in weights.iter().zip(narrow) {
            let Some(copy) = copy else { continue };
            copies.insert(*weight, copy);
            if uses[weight] == uses_as_weights[weight] {
                graph.release(*weight);
            }
        }
    }
    copies
}

/// Those of blocks of integers, which are an eighth of the bytes or more.
fn narrow_scales(source: Graph) -> Result<Graph, GraphError> {
    let has_scales = |op: &Op| matches!(op, Op::Dequantize { format, .. } if format.is_symmetric());
    if !source.has_op(&has_scales) {
        return Ok(source);
    }
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut args = args.to_vec();
        if has_scales(&node.op)
            && let Op::Constant(scales) = &graph.node(args[1]).op
            && let Some(narrow) = narrowed(scales)
        {
            args[1] = graph.constant(narrow);
        }
        Ok::<_, GraphError>(graph.copy(node, &args))
    })?;
    Ok(pruned(&graph))
}

/// The operand that is a table or a matrix. Filters are left for Winograd's forms.
fn weight_position(graph: &Graph, user: Value) -> Option<usize> {
    let node = graph.node(user);
    let has_many_rows =
        || Size::product(&node.ty.shape[..node.ty.rank() - 1]).as_constant() > Some(MOST_ROWS);
    match node.op {
        Op::Gather { .. } => Some(0),
        Op::Matmul if !has_many_rows() => Some(1),
        _ => None,
    }
}
