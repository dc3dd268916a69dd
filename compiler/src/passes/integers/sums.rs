//! Turns a product of dequantised operands into one of their codes, which is scaled afterwards.

use opweld_ir::{DType, Formula, Graph, Node, Op, Size, Value};

use super::linear::{Linear, is_byte, summed_axes};
use super::{Result, weights};
use crate::analysis::values::are_constant;

/// A term is at most 255 squared. So many of them fit in an i32, and so many in an f32's mantissa.
const MOST_TERMS: i64 = i32::MAX as i64 / (255 * 255);
const MOST_TERMS_IN_F32: i64 = (1 << 24) / (255 * 255);

/// Whether it, or a region of it, may have something for [`exact_sums`] to find.
pub(crate) fn has_codes(graph: &Graph) -> bool {
    graph.values().map(|value| graph.node(value)).any(|node| match node.op {
        Op::Cast { .. } => is_byte(graph.ty(node.args[0]).dtype),
        _ => node.op.regions().into_iter().any(|region| has_codes(region)),
    })
}

/// It must come before folding, which would dequantise the weights. Ops for which `stays` holds are left alone.
pub(crate) fn exact_sums(source: Graph, stays: impl Fn(&Node) -> bool) -> Result<Graph> {
    if !has_codes(&source) {
        return Ok(source);
    }
    let is_constant = are_constant(&source);
    source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let has_weights = |position: usize| {
            is_constant[node.args[position].index()] && !is_constant[value.index()]
        };
        let exact = match (&node.op, node.ty.dtype) {
            _ if stays(node) => None,
            (Op::Conv { groups: 2.., .. }, DType::I32) => in_floats(graph, node, args)?,
            (Op::Conv { groups: 1, .. }, DType::F32) if has_weights(1) => {
                of_codes(graph, node, args)?
            }
            (Op::Matmul, DType::F32) if has_weights(1) => match of_codes(graph, node, args)? {
                None => weights::matmul(graph, node, args)?,
                exact => exact,
            },
            (Op::Gather { .. }, DType::F32) if has_weights(0) => {
                weights::gather(graph, node, args)?
            }
            _ => None,
        };
        Ok(exact.unwrap_or_else(|| graph.copy(node, args)))
    })
}

/// Both operands, if each sum has at most so many terms and no parameter changes within it.
fn operands(
    graph: &mut Graph,
    op: &Op,
    args: &[Value],
    most_terms: i64,
) -> Result<Option<[Linear; 2]>> {
    let axes = [0, 1].map(|position| summed_axes(op, position, graph.ty(args[position]).rank()));
    let terms = Size::product(axes[1].iter().map(|&axis| &graph.ty(args[1]).shape[axis]));
    let are_matrices = args[..2].iter().all(|&arg| graph.ty(arg).rank() >= 2);
    if !are_matrices || terms.as_constant().is_none_or(|terms| terms > most_terms) {
        return Ok(None);
    }
    let (Some(left), Some(right)) = (Linear::of(graph, args[0])?, Linear::of(graph, args[1])?)
    else {
        return Ok(None);
    };
    Ok((left.is_even_along(graph, &axes[0]) && right.is_even_along(graph, &axes[1]))
        .then_some([left, right]))
}

fn of_codes(graph: &mut Graph, node: &Node, args: &[Value]) -> Result<Option<Value>> {
    let Some([left, right]) = operands(graph, &node.op, args, MOST_TERMS)? else { return Ok(None) };
    let levels = [left.levels(graph, DType::I32)?, right.levels(graph, DType::I32)?];
    let one = graph.scalar(DType::F32, 1.0);
    let mut terms = vec![
        graph.add(node.op.clone(), &levels)?,
        left.scale.unwrap_or(one),
        right.scale.unwrap_or(one),
    ];
    terms.extend(args.get(2));
    let scaled = Formula::build(graph, &terms, |terms| {
        let [sums, left, right] = [terms[0], terms[1], terms[2]];
        if node.op == Op::Matmul {
            return sums.cast(DType::F32) * (left * right);
        }
        let y = sums.cast(DType::F32) * (left * by_channel(right, sums));
        terms.get(3).map_or(y, |&bias| y + by_channel(bias, sums))
    });
    scaled.map(Some)
}

/// An entry for each channel or one for all, shaped to broadcast over a convolution's result.
fn by_channel<'t>(parameter: Formula<'t>, result: Formula<'t>) -> Formula<'t> {
    let mut shape = vec![Size::from(1); result.rank() - 1];
    shape[0] = Size::product(&parameter.shape());
    parameter.reshape(shape)
}

/// No dot product serves a grouped convolution, but its sums are short, and so exact in f32.
fn in_floats(graph: &mut Graph, node: &Node, args: &[Value]) -> Result<Option<Value>> {
    let found = operands(graph, &node.op, args, MOST_TERMS_IN_F32)?;
    let Some([left, right]) = found.filter(|_| args.len() == 2) else { return Ok(None) };
    let levels = [left.levels(graph, DType::F32)?, right.levels(graph, DType::F32)?];
    let sums = graph.add(node.op.clone(), &levels)?;
    graph.add(Op::Cast { to: DType::I32 }, &[sums]).map(Some)
}
