//! Values that a narrower type holds exactly.

use opweld_ir::{DType, Graph, GraphError, Op, Tensor, Value};

use crate::canonical::pruned;

/// Whether every element of `value` is a bf16, subnormals aside, going by how it is made.
pub(crate) fn fits_bf16(graph: &Graph, value: Value) -> bool {
    let node = graph.node(value);
    let fits = |&arg: &Value| fits_bf16(graph, arg);
    match &node.op {
        _ if node.ty.dtype != DType::F32 => {
            matches!(node.ty.dtype, DType::BF16 | DType::F8E4M3 | DType::F8E5M2)
        }
        Op::Dequantize { format, .. } => format.is_mx(),
        Op::Constant(tensor) => tensor.count() == 1 && narrowed(tensor).is_some(),
        Op::Cast { .. }
        | Op::Reshape { .. }
        | Op::Transpose { .. }
        | Op::Broadcast { .. }
        | Op::Slice { .. }
        | Op::Window { .. }
        | Op::Gather { .. } => fits(&node.args[0]),
        Op::Pad { .. } => fits(&node.args[0]) && node.args[1..].iter().all(fits),
        _ => false,
    }
}

/// An f32 tensor as bf16, if that loses nothing.
fn narrowed(tensor: &Tensor) -> Option<Tensor> {
    let (elements, _) = tensor.bytes().as_chunks::<4>();
    let is_exact =
        tensor.dtype() == DType::F32 && elements.iter().all(|element| element[..2] == [0, 0]);
    let copy = |bytes: &mut [u8]| {
        bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(elements)
            .for_each(|(to, &[_, _, low, high])| *to = [low, high])
    };
    is_exact.then(|| Tensor::filled(DType::BF16, tensor.shape(), copy).ok())?
}

/// Folding widens a constant that was rounded to bf16, which lets it be merged and laid out like
/// any other. This narrows it again, in each product whose other operand is as narrow.
pub(crate) fn narrow_constants(source: &Graph) -> Result<Graph, GraphError> {
    let graph = source.rebuild(|graph, value, args| {
        let (node, mut args) = (source.node(value), args.to_vec());
        for side in (0..2).filter(|_| node.op == Op::Matmul) {
            if let Op::Constant(tensor) = &graph.node(args[side]).op
                && fits_bf16(graph, args[1 - side])
                && let Some(narrow) = narrowed(tensor)
            {
                let narrow = graph.constant(narrow);
                args[side] = graph.add(Op::Cast { to: DType::F32 }, &[narrow])?;
            }
        }
        Ok::<_, GraphError>(graph.copy(node, &args))
    })?;
    Ok(pruned(&graph))
}
