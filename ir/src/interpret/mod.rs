//! The reference interpreter, which is the specification of every op: plain loops, wide
//! accumulators, and no code in common with the schedules.

mod accumulation;
mod arithmetic;
mod control;
mod minifloat;
mod movement;
mod numbers;
mod quantization;
mod sorting;

use arithmetic::Wide;
use control::Walk;

use crate::tensor::byte_length;
use crate::{
    Bindings, Blocks, Buffer, DType, Graph, Node, Op, PadMode, RunError, Size, Tensor, Type,
    checkpoint, expand,
};

/// Runs a verified graph on inputs in the order of its signature.
pub fn interpret(graph: &Graph, inputs: &[&Tensor]) -> Result<Vec<Tensor>, RunError> {
    Walk::new(&mut evaluate).call(graph, inputs)
}

/// What computes a primitive, as [`evaluate`] does.
type Evaluator<'a> = dyn FnMut(&Node, &[&Tensor], &Bindings) -> Result<Tensor, RunError> + 'a;

/// Runs a graph at these sizes, with each of its primitives, and of its named ops', left to `primitive`.
pub fn interpret_with(
    graph: &Graph,
    inputs: &[&Tensor],
    bindings: &Bindings,
    primitive: &mut Evaluator,
) -> Result<Vec<Tensor>, RunError> {
    Walk::new(primitive).through(graph, inputs, &mut bindings.clone())
}

/// The value of any node but an input or a [control op](Op::is_control), given those of its operands.
pub fn evaluate(node: &Node, args: &[&Tensor], bindings: &Bindings) -> Result<Tensor, RunError> {
    checkpoint();
    let shape = &bindings.shape(&node.ty)?;
    check_memory(node, args, shape)?;
    if node.integer_divisor().is_some() && !shape.contains(&0) && args[1].to_i128().contains(&0) {
        return Err(RunError::division(&node.name));
    }
    match &node.op {
        Op::Constant(tensor) => Ok(tensor.clone()),
        Op::Size { of } => Tensor::new(&[], &[bindings.value(of)?]),
        Op::Iota { .. } => Tensor::new(shape, &(0..shape[0] as i64).collect::<Vec<_>>()),
        Op::CallNumber => Tensor::new(&[], &[0i64]),
        Op::Bitcast { to } => Tensor::from_bytes(*to, shape, args[0].clone()),
        Op::Argsort { axis, descending, .. } => {
            sorting::argsort(args[0], *axis, *descending, shape)
        }
        Op::StopGradient | Op::WithGradient => Ok(args[0].clone()),
        Op::Upstream => Tensor::zeros(node.ty.dtype, shape),
        Op::Select => movement::select(args[0], args[1], args[2], shape),
        Op::Reshape { .. } => args[0].reshaped(shape),
        Op::Transpose { perm } => movement::transpose(args[0], perm),
        Op::Broadcast { .. } => movement::broadcast(args[0], shape),
        Op::Slice { axis, start, step, .. } => {
            let start = bindings.value(start)?;
            movement::take(
                args[0],
                *axis,
                (0..shape[*axis]).map(|i| (start + i as i64 * step) as usize),
            )
        }
        Op::Pad { pads, mode } => {
            movement::pad(args[0], args.get(1).copied(), &amounts(pads, bindings)?, *mode, shape)
        }
        // Nothing was copied, so there is nothing to add up.
        Op::Unpad { pads, mode: PadMode::Constant } => {
            let crops =
                amounts(pads, bindings)?.into_iter().map(|(before, after)| (-before, -after));
            movement::pad(args[0], None, &Vec::from_iter(crops), PadMode::Constant, shape)
        }
        // An adjoint adds each entry to the element that the op itself would have taken it from.
        Op::Unpad { pads, mode } => {
            let pads = amounts(pads, bindings)?;
            let nowhere = Tensor::new(&[], &[-1i64])?;
            let sources = movement::pad(
                &movement::offsets(shape)?,
                Some(&nowhere),
                &pads,
                *mode,
                args[0].shape(),
            )?;
            accumulation::add_at(args[0], &sources, shape)
        }
        Op::Unwindow { axis, stride, dilation, .. } => {
            let steps = (*stride as usize, *dilation as usize);
            let sources =
                movement::window(&movement::offsets(shape)?, *axis, steps, args[0].shape())?;
            accumulation::add_at(args[0], &sources, shape)
        }
        Op::Window { axis, stride, dilation, .. } => {
            movement::window(args[0], *axis, (*stride as usize, *dilation as usize), shape)
        }
        Op::Concat { axis } => movement::concat(args, *axis, shape),

        Op::Gather { axis } => gather(node, args[0], args[1], *axis),
        Op::Scatter { axis, update } => {
            let places = gather(node, &movement::offsets(shape)?, args[1], *axis)?;
            accumulation::scatter(
                *update,
                args[0],
                &places,
                &movement::broadcast(args[2], places.shape())?,
            )
        }
        op if op.is_named() => evaluate_expansion(node, args, bindings, &mut evaluate),
        op @ &Op::Quantize { part, .. } => {
            let blocks = Blocks::of(op).expect("what has no blocks is expanded");
            quantization::quantize(blocks, part, args, node.ty.dtype, shape)
        }
        op @ &Op::Dequantize { format, to, .. } => {
            quantization::dequantize(format, Blocks::of(op), args, to, shape)
        }
        op if args[0].dtype().is_float() => compute::<f64>(op, args, node.ty.dtype, shape),
        op => compute::<i128>(op, args, node.ty.dtype, shape),
    }
}

/// Fails with an error where the loops' own allocations would abort. They hold their operands and
/// their result in wide numbers.
fn check_memory(node: &Node, args: &[&Tensor], shape: &[usize]) -> Result<(), RunError> {
    const BYTES_EACH: usize = 32;
    const FEW: usize = 1 << 20;
    let count = byte_length(DType::U8, shape)?;
    let widest = args.iter().map(|arg| arg.count()).fold(count, usize::max);
    if widest > FEW && !matches!(node.op, Op::Constant(_) | Op::Reshape { .. }) {
        let what = |_| {
            RunError::Memory(format!(
                "what the interpreter needs for the {widest} elements of `{}`",
                node.name
            ))
        };
        Buffer::zeroed(widest.saturating_mul(BYTES_EACH)).map_err(what)?;
    }
    Ok(())
}

fn amounts(pads: &[(Size, Size)], bindings: &Bindings) -> Result<Vec<(i64, i64)>, RunError> {
    pads.iter()
        .map(|(before, after)| Ok((bindings.value(before)?, bindings.value(after)?)))
        .collect()
}

/// Indices are checked only if they pick something.
fn gather(node: &Node, x: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor, RunError> {
    let shape = [&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat();
    if shape.contains(&0) {
        return Tensor::zeros(x.dtype(), &shape);
    }
    let len = x.shape()[axis] as i128;
    let least = if indices.dtype().is_signed_integer() { -len } else { 0 };
    let indices = indices.to_i128();
    // Of several, kernels report the one whose bits are greatest, whichever thread meets it.
    let stray = indices.iter().filter(|index| !(least..len).contains(index));
    if let Some(index) = stray.map(|&index| index as u64).max() {
        return Err(RunError::index(&node.name, Some(index as i64), least as i64..len as i64));
    }
    movement::take(x, axis, indices.iter().map(|index| index.rem_euclid(len) as usize))?
        .reshaped(&shape)
}

fn compute<W: Wide>(
    op: &Op,
    args: &[&Tensor],
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor, RunError> {
    match op {
        Op::Unary(op) => arithmetic::unary::<W>(*op, args[0]),
        Op::Binary(op) => arithmetic::binary::<W>(*op, args[0], args[1], dtype, shape),
        Op::Cast { .. } => W::write(dtype, shape, &W::read(args[0])),
        Op::Reduce { kind, axes, .. } => arithmetic::reduce::<W>(*kind, args[0], axes, shape),
        Op::Cumsum { axis, reverse } => accumulation::cumsum::<W>(args[0], *axis, *reverse),
        Op::Matmul => arithmetic::matmul::<W>(args[0], args[1], shape),
        _ => unreachable!("{} does no arithmetic", op.name()),
    }
}

fn evaluate_expansion(
    node: &Node,
    args: &[&Tensor],
    bindings: &Bindings,
    primitive: &mut Evaluator,
) -> Result<Tensor, RunError> {
    check_memory(node, args, &bindings.shape(&node.ty)?)?;
    let op =
        node.op.map_sizes(|size| size.substitute(&|symbol| bindings.get(symbol).map(Size::from)));
    let mut graph = Graph::new(&node.name);
    let inputs: Vec<_> = args.iter().map(|arg| graph.input("", Type::of(arg))).collect();
    let result =
        expand(&mut graph, &op, &inputs).expect("what a named op accepts, its expansion accepts");
    graph.output("", result);
    Ok(interpret_with(&graph, args, &Bindings::default(), primitive)?.remove(0))
}
