//! Values that a narrower type holds exactly.

use opweld_ir::{Binary, DType, Graph, GraphError, Node, Op, Tensor, Unary, Value};

use crate::canonical::{Canonical, Known, pruned};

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
        Op::Cast { .. } => fits(&node.args[0]),
        op => matches!(moved_operands(op, &node.args), moved @ [_, ..] if moved.iter().all(fits)),
    }
}

/// Whether `value` is the elements of a `dequantize`, however they are moved and rounded.
pub(crate) fn is_decoded(graph: &Graph, value: Value) -> bool {
    let Node { op, args, .. } = graph.node(value);
    let passes_on = matches!(op, Op::Cast { .. } | Op::Unary(Unary::RoundTf32))
        || !moved_operands(op, args).is_empty();
    matches!(op, Op::Dequantize { .. }) || passes_on && is_decoded(graph, args[0])
}

/// An f32 tensor as bf16, if that loses nothing.
pub(super) fn narrowed(tensor: &Tensor) -> Option<Tensor> {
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

/// Widens what a product takes in bf16 as late as it can be, so that whatever is stored of it is narrow.
///
/// That includes constants. Folding has widened those that were rounded, which lets them be merged and
/// laid out like any other.
pub(crate) fn narrow_operands(source: &Graph) -> Result<Graph, GraphError> {
    let known = &mut Known::default();
    let graph = source.rebuild(|graph, value, args| {
        let (node, mut args, mut builder) =
            (source.node(value), args.to_vec(), Canonical { graph, known });
        // A product with one column has become a sum of products.
        let is_product = node.op == Op::Matmul || node.op == Binary::Mul.into();
        // A constant is known to be narrow only once it has had its turn.
        for side in [0, 1, 0].into_iter().filter(|_| is_product) {
            if builder.graph.ty(args[side]).dtype == DType::F32
                && builder.graph.ty(args[side]).count() != 1
                && fits_bf16(builder.graph, args[1 - side])
                && let Some(narrow) = as_bf16(&mut builder, args[side])?
            {
                args[side] = builder.cast(narrow, DType::F32)?;
            }
        }
        Ok::<_, GraphError>(builder.copy(node, &args))
    })?;
    Ok(pruned(&graph))
}

/// The same elements as bf16, if they are moved from ones that are, or from constants that can be.
fn as_bf16(builder: &mut Canonical, value: Value) -> Result<Option<Value>, GraphError> {
    let Node { op, mut args, ty, .. } = builder.graph.node(value).clone();
    let moved = match op {
        _ if ty.dtype != DType::F32 => return Ok((ty.dtype == DType::BF16).then_some(value)),
        Op::Constant(tensor) => {
            return narrowed(&tensor)
                .map(|narrow| builder.add(Op::Constant(narrow), &[]))
                .transpose();
        }
        Op::Cast { .. } => return as_bf16(builder, args[0]),
        _ => moved_operands(&op, &args).len(),
    };
    for arg in &mut args[..moved] {
        let Some(narrow) = as_bf16(builder, *arg)? else { return Ok(None) };
        *arg = narrow;
    }
    (moved > 0).then(|| builder.add(op, &args)).transpose()
}

/// The operands that a view takes all its elements from. Other ops have none.
fn moved_operands<'a>(op: &Op, args: &'a [Value]) -> &'a [Value] {
    match op {
        Op::Reshape { .. }
        | Op::Transpose { .. }
        | Op::Broadcast { .. }
        | Op::Slice { .. }
        | Op::Window { .. }
        | Op::Gather { .. } => &args[..1],
        Op::Pad { .. } => args,
        _ => &[],
    }
}
