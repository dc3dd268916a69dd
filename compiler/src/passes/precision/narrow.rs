//! Keeps in bf16 what a product takes in bf16.

use opweld_ir::{Binary, DType, Graph, GraphError, Node, Op, Tensor, Value};
use rustc_hash::FxHashMap;

use crate::analysis::exact::{fits_bf16, moved_operands};
use crate::passes::canonical::{Canonical, Known, pruned};

/// An f32 tensor as bf16, if that loses nothing.
pub(super) fn narrowed(tensor: &Tensor) -> Option<Tensor> {
    let (elements, _) = tensor.bytes().as_chunks::<4>();
    if tensor.dtype() != DType::F32 || elements.iter().any(|element| element[..2] != [0, 0]) {
        return None;
    }
    let copy = |bytes: &mut [u8]| {
        for (to, &[_, _, low, high]) in bytes.as_chunks_mut().0.iter_mut().zip(elements) {
            *to = [low, high];
        }
    };
    Tensor::filled(DType::BF16, tensor.shape(), copy).ok()
}

/// Widens what a product takes in bf16 as late as it can be, so that whatever is stored of it is narrow.
///
/// That includes constants. Folding has widened those that were rounded, which lets them be merged and
/// laid out like any other.
pub(crate) fn narrow_operands(source: &Graph) -> Result<Graph, GraphError> {
    let known = &mut Known::default();
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut args = args.to_vec();
        let mut builder = Canonical { graph, known };
        // A product with one column has become a sum of products.
        let is_product =
            node.op == Op::Matmul || node.op.is_convolution() || node.op == Binary::Mul.into();
        for side in [0, 1].into_iter().filter(|_| is_product) {
            if builder.graph.ty(args[side]).dtype == DType::F32
                && builder.graph.ty(args[side]).count() != 1
                && fits_bf16(builder.graph, args[1 - side])
                && let Some(narrow) = as_bf16(&mut builder, args[side], &mut FxHashMap::default())?
            {
                args[side] = builder.cast(narrow, DType::F32)?;
            }
        }
        Ok::<_, GraphError>(builder.copy(node, &args))
    })?;
    Ok(pruned(&graph))
}

/// The same elements as bf16, if they are moved from ones that are, or from constants that can be.
fn as_bf16(
    builder: &mut Canonical,
    value: Value,
    done: &mut FxHashMap<Value, Value>,
) -> Result<Option<Value>, GraphError> {
    let Node { op, mut args, ty, .. } = builder.graph.node(value).clone();
    let moved = match op {
        _ if let Some(&narrow) = done.get(&value) => return Ok(Some(narrow)),
        _ if ty.dtype != DType::F32 => return Ok((ty.dtype == DType::BF16).then_some(value)),
        Op::Constant(tensor) => {
            return narrowed(&tensor)
                .map(|narrow| builder.add(Op::Constant(narrow), &[]))
                .transpose();
        }
        Op::Cast { .. } => return as_bf16(builder, args[0], done),
        _ => moved_operands(&op, &args).len(),
    };
    for arg in &mut args[..moved] {
        let Some(narrow) = as_bf16(builder, *arg, done)? else { return Ok(None) };
        done.insert(std::mem::replace(arg, narrow), narrow);
    }
    if moved == 0 {
        return Ok(None);
    }
    builder.add(op, &args).map(Some)
}
