//! Gives an integer product the bytes that the machine's dot product takes.
//!
//! The right operand becomes i8, and the left u8 or i8. Their zero points are then taken out of the sum:
//!
//! ```text
//! sum (a - za)(b - zb) = sum a b - za sum b - zb sum (a - za)
//! ```

use opweld_ir::kernel::Dot;
use opweld_ir::{Binary, DType, Formula, Graph, Node, Op, Reduction, Size, Tensor, Value};

use super::Result;
use super::linear::{Linear, is_zero, range, summed_axes};
use crate::analysis::values::constant;
use crate::passes::canonical::pruned;
use crate::passes::fold::fold;
use crate::target::{Hardware, Machine};

fn is_integer_product(node: &Node) -> bool {
    let is_dense =
        matches!(&node.op, Op::ChannelsLast(conv) if matches!(**conv, Op::Conv { groups: 1, .. }));
    node.ty.dtype == DType::I32 && (node.op == Op::Matmul || is_dense)
}

fn has_integer_products(graph: &Graph) -> bool {
    graph.values().any(|value| is_integer_product(graph.node(value)))
}

/// The graph must be canonical and folded, and stays so.
pub(crate) fn take_out_zeros(source: &Graph, machine: &Machine) -> Result<Graph> {
    if !has_integer_products(source) {
        return Ok(source.clone());
    }
    let left_dtype = match machine.hardware {
        Hardware::Cpu(cpu) if cpu.byte_dot == Dot::Bytes => Some(DType::U8),
        Hardware::Cpu(cpu) if cpu.byte_dot == Dot::Words => None,
        _ => Some(DType::I8),
    };
    fold(source.rebuild(|graph, value, args| {
        let node = source.node(value);
        if is_integer_product(node)
            && let Some(left) = operand(graph, &node.op, 0, args[0])?
            && let Some(right) = operand(graph, &node.op, 1, args[1])?
        {
            let left = left_dtype.map_or(Ok(left), |dtype| recoded(graph, left, dtype))?;
            let right = recoded(graph, right, DType::I8)?;
            return product(graph, &node.op, left, right);
        }
        Result::Ok(graph.copy(node, args))
    })?)
}

fn operand(graph: &mut Graph, op: &Op, position: usize, value: Value) -> Result<Option<Linear>> {
    let axes = summed_axes(op, position, graph.ty(value).rank());
    if position == 1 && constant(graph, value).is_some() {
        return of_weights(graph, value, &axes);
    }
    Ok(Linear::of(graph, value)?.filter(|linear| linear.is_even_along(graph, &axes)))
}

/// Folding has taken the zero points off constants, so those that are no bytes get new ones.
fn of_weights(graph: &mut Graph, weights: Value, axes: &[usize]) -> Result<Option<Linear>> {
    let shape = graph.ty(weights).static_shape().expect("it is a constant");
    let tensor = constant(graph, weights)
        .expect("it is a constant")
        .reshaped(&shape)
        .expect("it has as many");
    if as_bytes(&tensor).is_some() {
        let codes = graph.add(Op::Cast { to: DType::I8 }, &[weights])?;
        return Ok(Some(Linear { codes, zero: None, scale: None }));
    }
    // The sums run down the columns of matrices.
    let rows: usize = axes.iter().map(|&axis| shape[axis]).product();
    let columns = shape[shape.len() - 1];
    let mut bounds = vec![(0, 0); tensor.count() / rows];
    for (offset, level) in integers(&tensor).enumerate() {
        let (least, most) = &mut bounds[offset / (rows * columns) * columns + offset % columns];
        (*least, *most) = (level.min(*least), level.max(*most));
    }
    if bounds.iter().any(|&(least, most)| i64::from(most) - i64::from(least) > 255) {
        return Ok(None);
    }
    let zeros: Vec<_> = bounds.iter().map(|&(least, _)| (-128 - least) as i8).collect();
    let kept =
        shape.iter().enumerate().map(|(axis, &len)| if axes.contains(&axis) { 1 } else { len });
    let zero =
        graph.constant(Tensor::new(&Vec::from_iter(kept), &zeros).expect("each sum has one"));
    let codes = Formula::build(graph, &[weights, zero], |x| {
        (x[0] + x[1].cast(DType::I32)).cast(DType::I8)
    })?;
    Ok(Some(Linear { codes, zero: Some(zero), scale: None }))
}

/// The same levels, with codes and a zero point of the other signedness if `dtype` has that.
fn recoded(graph: &mut Graph, linear: Linear, dtype: DType) -> Result<Linear> {
    let own = graph.ty(linear.codes).dtype;
    if own == dtype {
        return Ok(linear);
    }
    let zero = linear.zero.unwrap_or_else(|| graph.scalar(own, 0.0));
    let top_bit = if own == DType::U8 { 128.0 } else { range(own).0 };
    let mut flipped = |x| {
        Formula::build(graph, &[x], |x| {
            x[0].binary(Binary::Xor, top_bit).map(Op::Bitcast { to: dtype })
        })
    };
    Ok(Linear { codes: flipped(linear.codes)?, zero: Some(flipped(zero)?), scale: None })
}

fn product(graph: &mut Graph, op: &Op, left: Linear, right: Linear) -> Result {
    let a = graph.add(Op::Cast { to: DType::I32 }, &[left.codes])?;
    let b = graph.add(Op::Cast { to: DType::I32 }, &[right.codes])?;
    let down = summed_axes(op, 1, graph.ty(b).rank());
    let mut y = graph.add(op.clone(), &[a, b])?;
    if let Some(zero) = left.zero {
        y = Formula::build(graph, &[y, zero, b], |x| {
            x[0] - x[1].cast(DType::I32) * x[2].sum(&down)
        })?;
    }
    if let Some(zero) = right.zero.filter(|&zero| !is_zero(graph, zero)) {
        let levels = left.levels(graph, DType::I32)?;
        y = Formula::build(graph, &[y, zero, levels, b], |x| {
            x[0] - x[1].cast(DType::I32) * sums_of_rows(op, x[2], x[3].shape())
        })?;
    }
    Ok(y)
}

/// The product of `left` with a single column of ones.
fn sums_of_rows<'t>(op: &Op, left: Formula<'t>, mut right: Vec<Size>) -> Formula<'t> {
    let sums = left.reduce(Reduction::Sum, &[left.rank() - 1]);
    if *op == Op::Matmul {
        return sums;
    }
    let taps = right.len() - 2;
    right[taps..].fill(1.into());
    sums.with(op.clone(), &[sums.number(1.0).broadcast(right)])
}

fn integers(tensor: &Tensor) -> impl Iterator<Item = i32> {
    tensor.bytes().as_chunks().0.iter().copied().map(i32::from_le_bytes)
}

/// An i32 tensor as i8, if that loses nothing.
fn as_bytes(tensor: &Tensor) -> Option<Tensor> {
    let bytes = integers(tensor).map(|x| i8::try_from(x).ok().map(i8::cast_unsigned));
    Tensor::from_bytes(DType::I8, tensor.shape(), bytes.collect::<Option<Vec<_>>>()?).ok()
}

/// Keeps in i8 the weights that folding has widened. The graph must be canonical, and stays so.
pub(crate) fn narrow_bytes(source: &Graph) -> Result<Graph> {
    if !has_integer_products(source) {
        return Ok(source.clone());
    }
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut args = args.to_vec();
        if is_integer_product(node)
            && let Op::Constant(weights) = &graph.node(args[1]).op
            && let Some(bytes) = as_bytes(weights)
        {
            let bytes = graph.constant(bytes);
            args[1] = graph.add(Op::Cast { to: DType::I32 }, &[bytes])?;
        }
        Result::Ok(graph.copy(node, &args))
    })?;
    Ok(pruned(&graph))
}
