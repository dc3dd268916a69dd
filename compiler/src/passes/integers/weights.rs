//! Keeps quantised weights as codes where what they meet is in floats.

use opweld_ir::{Binary, DType, Format, Formula, Graph, Node, Op, Reduction, Size, Tensor, Value};

use super::Result;
use super::linear::{Linear, range, source_constant};
use crate::analysis::values::behind;

/// The groups that the formats have. A parameter of a whole column is repeated for each of the longest.
const GROUPS: [i64; 3] = [32, 64, 128];

/// Picks the codes, and then dequantises only those.
pub(super) fn gather(graph: &mut Graph, node: &Node, args: &[Value]) -> Result<Option<Value>> {
    let Some(mut table) = Linear::of(graph, args[0])? else { return Ok(None) };
    let shape = graph.ty(table.codes).shape.clone();
    for part in
        [Some(&mut table.codes), table.zero.as_mut(), table.scale.as_mut()].into_iter().flatten()
    {
        if graph.ty(*part).rank() > 0 {
            *part = Formula::build(graph, &[*part, args[1]], |x| {
                x[0].broadcast(shape.clone()).with(node.op.clone(), &x[1..])
            })?;
        }
    }
    let levels = table.levels(graph, DType::F32)?;
    table.scale.map_or(Ok(levels), |scale| graph.add(Binary::Mul, &[levels, scale])).map(Some)
}

/// Puts the right operand in one of the integer formats.
pub(super) fn matmul(graph: &mut Graph, node: &Node, args: &[Value]) -> Result<Option<Value>> {
    let Some(Linear { codes, zero, scale: Some(scale) }) = Linear::of(graph, args[1])? else {
        return Ok(None);
    };
    let [depth, columns] = &graph.ty(codes).shape.clone()[..] else { return Ok(None) };
    let Some((scale, group)) = by_group(graph, scale) else { return Ok(None) };
    let zero = match zero.map(|zero| by_group(graph, zero)) {
        None => None,
        Some(Some((zero, own))) if own == group || graph.ty(zero).count() == 1 => Some(zero),
        Some(_) => return Ok(None),
    };
    let dtype = graph.ty(codes).dtype;
    let is_narrow = is_of_four_bits(graph, codes);
    let format = match (zero.is_none() && dtype == DType::I8, is_narrow) {
        (true, true) => Format::Int4,
        (true, false) => Format::Int8,
        (false, true) => Format::Affine4,
        (false, false) => Format::Affine8,
    };
    let group = group.unwrap_or(GROUPS[2]);
    let shape = vec![depth.ceil_div(group), columns.clone()];
    let scale = repeated(graph, scale, shape)?;
    // An affine format's codes start at zero.
    let least = if format.is_symmetric() {
        0.0
    } else {
        range(dtype).0 / if is_narrow { 16.0 } else { 1.0 }
    };
    let mut parts = vec![packed(graph, codes, least, format)?, scale];
    if !format.is_symmetric() {
        let zero = zero.unwrap_or_else(|| graph.scalar(dtype, 0.0));
        parts.push(Formula::build(graph, &[zero, scale], |x| {
            (least - x[0].cast(DType::F32)) * x[1]
        })?);
    }
    let len = Some(depth.clone());
    let decode = Op::Dequantize {
        format,
        axis: 0,
        group: Some(group),
        len,
        swizzled: false,
        to: DType::F32,
    };
    let weights = graph.add(decode, &parts)?;
    Ok(Some(graph.copy(node, &[args[0], weights])))
}

/// Scales that a kernel can pack. Folding would leave a plain broadcast as it is.
pub(crate) fn repeated(graph: &mut Graph, scales: Value, shape: Vec<Size>) -> Result {
    Formula::build(graph, &[scales], |x| {
        x[0].with(Binary::Mul, &[x[0].number(1.0).broadcast(shape)])
    })
}

/// A parameter that is the same down each column, or else the one of each group of rows, and their number.
fn by_group(graph: &Graph, parameter: Value) -> Option<(Value, Option<i64>)> {
    let shape = &graph.ty(parameter).shape;
    if shape.len() < 2 || shape[0] == 1 {
        return Some((parameter, None));
    }
    let gather = graph.node(behind(graph, parameter, |op| matches!(op, Op::Cast { .. })));
    let quotient = graph.node(*gather.args.get(1).filter(|_| gather.op == Op::Gather { axis: 0 })?);
    let is_of_rows = quotient.op == Binary::Div.into()
        && matches!(graph.node(quotient.args[0]).op, Op::Iota { .. });
    let divisor = source_constant(graph, *quotient.args.get(1).filter(|_| is_of_rows)?)?.to_f64();
    let group = GROUPS.into_iter().find(|&group| divisor == [group as f64])?;
    let has_just_those =
        graph.ty(gather.args[0]).shape == [shape[0].ceil_div(group), shape[1].clone()];
    has_just_those.then_some((gather.args[0], Some(group)))
}

fn is_of_four_bits(graph: &Graph, codes: Value) -> bool {
    let dtype = graph.ty(codes).dtype;
    let offset = if dtype == DType::I8 { 8 } else { 0 };
    let fits = |tensor: &Tensor| {
        tensor.dtype() == dtype && tensor.bytes().iter().all(|byte| byte.wrapping_add(offset) < 16)
    };
    matches!(&graph.node(behind(graph, codes, Op::is_view)).op, Op::Constant(tensor) if fits(tensor))
}

/// The words of `format` that hold `codes - least`, down each column.
fn packed(graph: &mut Graph, codes: Value, least: f64, format: Format) -> Result {
    let per_word = format.codes_per_word();
    if per_word == 1 {
        return Ok(codes);
    }
    let places: Vec<u32> = (0..per_word).map(|place| 1 << (place * format.bits())).collect();
    let places =
        graph.constant(Tensor::new(&[places.len(), 1], &places).expect("it has that many"));
    Formula::build(graph, &[codes, places], |x| {
        let [depth, columns]: [Size; 2] = x[0].shape().try_into().expect("it is a matrix");
        let words = depth.ceil_div(per_word);
        let fields = (x[0].cast(DType::I32) - least)
            .binary(Binary::And, f64::from((1 << format.bits()) - 1));
        let fields = fields.cast(DType::U32).pad(0, 0.into(), &words * per_word - depth);
        let shifted = fields.reshape(vec![words, per_word.into(), columns]) * x[1];
        shifted.map(Op::Reduce { kind: Reduction::Sum, axes: vec![1], keep: false })
    })
}
