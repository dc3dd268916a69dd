//! Keeps only the last position of an output, and drops the work that the others alone needed.
//!
//! A backward sweep finds the values of which nothing else is wanted. Those are then computed from the
//! last positions of their operands.

use itertools::Itertools;
use opweld_ir::{Formula, Graph, GraphError, Node, Op, Size, Value};

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Nothing,
    /// The last position of each sequence on this axis, which has one or several end to end.
    Last(usize),
    All,
}

/// `source`, with only the last entry on the second to last axis of `output`. That axis stays, with size 1.
///
/// ```
/// let graph = "graph f(x: f32[n, 8], w: f32[8, 1000]) -> (logits) { logits = matmul(x, w) }".parse()?;
/// let last = opweld::last_position(&graph, "logits")?;
/// assert_eq!(last.signature().outputs()[0].ty.to_string(), "f32[1, 1000]");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn last_position(source: &Graph, output: &str) -> Result<Graph, GraphError> {
    source.verify()?;
    let names = || source.outputs().iter().map(|(name, _)| name);
    let Some(&(_, root)) = source.outputs().iter().find(|(name, _)| name == output) else {
        return Err(GraphError::Signature(format!(
            "there is no output `{output}`; the outputs are [{}]",
            names().join(", ")
        )));
    };
    let ty = source.ty(root);
    let axis = ty
        .rank()
        .checked_sub(2)
        .filter(|&axis| !ty.shape[axis].symbols().contains(&Size::ELLIPSIS));
    let Some(axis) = axis else {
        return Err(GraphError::Signature(format!(
            "output `{output}` is {ty}, but a last position needs an axis of positions before the last one"
        )));
    };
    let positions = Positions::wanted_for(source, output, root, axis);
    positions.rebuilt(output, axis)
}

/// What the backward sweep has found, for each value.
struct Positions<'g> {
    source: &'g Graph,
    /// The positions in a sequence.
    len: &'g Size,
    wanted: Vec<Wanted>,
    /// If its last positions can be computed by themselves, what that takes of each operand.
    operands: Vec<Option<Vec<Wanted>>>,
}

impl<'g> Positions<'g> {
    fn wanted_for(source: &'g Graph, output: &str, root: Value, axis: usize) -> Self {
        let len = &source.ty(root).shape[axis];
        let mut wanted = vec![Wanted::Nothing; source.values().len()];
        wanted[root.index()] = Wanted::Last(axis);
        for (_, value) in source.outputs().iter().filter(|(name, _)| name != output) {
            wanted[value.index()] = Wanted::All;
        }
        let mut operands = vec![None; wanted.len()];
        for value in source.values().rev() {
            let node = source.node(value);
            // What binds a size is kept whole, whoever wants that size.
            for binder in source.binders_of(&node.op) {
                wanted[binder.index()] = Wanted::All;
            }
            let wishes = match wanted[value.index()] {
                Wanted::Nothing => continue,
                Wanted::Last(axis) => wanted_of_operands(source, node, axis, len),
                Wanted::All => None,
            };
            for (position, arg) in node.args.iter().enumerate() {
                let wish = wishes.as_ref().map_or(Wanted::All, |wishes| wishes[position]);
                let known = &mut wanted[arg.index()];
                *known = if [Wanted::Nothing, wish].contains(known) { wish } else { Wanted::All };
            }
            operands[value.index()] = wishes;
        }
        Self { source, len, wanted, operands }
    }

    fn rebuilt(&self, output: &str, axis: usize) -> Result<Graph, GraphError> {
        let Self { source, len, wanted, operands } = self;
        let mut graph = Graph::new(source.name());
        let mut new = Vec::new();
        for value in source.values() {
            let node = source.node(value);
            graph.label(&node.name);
            graph.precision(node.precision);
            let mut args = node.args.iter().map(|arg| new[arg.index()]).collect_vec();
            new.push(match (wanted[value.index()], &operands[value.index()]) {
                // Nothing will read it, so any value can hold its place.
                (Wanted::Nothing, _) if !node.op.is_given() => new[0],
                (Wanted::Last(axis), Some(wishes)) => {
                    for (position, &wish) in wishes.iter().enumerate() {
                        if let Wanted::Last(own) = wish {
                            args[position] =
                                self.last(&mut graph, node.args[position], args[position], own)?;
                        }
                    }
                    graph.add(narrowed(&node.op, axis, len), &args)?
                }
                _ => graph.copy(node, &args),
            });
        }
        for (name, value) in source.outputs() {
            let copy = new[value.index()];
            let result =
                if name == output { self.last(&mut graph, *value, copy, axis)? } else { copy };
            graph.output(name, result);
        }
        Ok(graph)
    }

    /// The last positions of `value`, whose `copy` may have only those already.
    fn last(
        &self,
        graph: &mut Graph,
        value: Value,
        copy: Value,
        axis: usize,
    ) -> Result<Value, GraphError> {
        if self.operands[value.index()].is_some() {
            Ok(copy)
        } else {
            cut(graph, copy, axis, self.len)
        }
    }
}

/// `None` if the op mixes positions, or is not known to keep them apart.
fn wanted_of_operands(graph: &Graph, node: &Node, axis: usize, len: &Size) -> Option<Vec<Wanted>> {
    let shape = &node.ty.shape;
    let own_shape = |position: usize| &graph.ty(node.args[position]).shape;
    let aligned = |position: usize| {
        let own = (axis + own_shape(position).len()).checked_sub(shape.len());
        own.filter(|&own| own_shape(position)[own] != 1).map_or(Wanted::All, Wanted::Last)
    };
    let all = || (0..node.args.len()).map(aligned).collect();
    let first = |own: usize| {
        (0..node.args.len())
            .map(|position| if position == 0 { Wanted::Last(own) } else { Wanted::All })
            .collect()
    };
    if *len == 1 {
        return None;
    }
    match &node.op {
        op if op.is_elementwise() => Some(all()),
        Op::Broadcast { .. } => Some(all()),
        Op::LayerNorm { axis: own, .. } | Op::RmsNorm { axis: own, .. } if *own > axis => {
            Some(all())
        }
        Op::Softmax { axis: own }
        | Op::Slice { axis: own, .. }
        | Op::Concat { axis: own }
        | Op::Stretch { axis: own, .. }
            if *own != axis =>
        {
            Some(all())
        }
        Op::Quantize { axis: own, .. } | Op::Dequantize { axis: own, swizzled: false, .. }
            if *own > axis && is_by_rows(&node.op) =>
        {
            Some(all())
        }
        Op::Reduce { axes, .. } if axes.iter().all(|&own| own > axis) => Some(first(axis)),
        Op::Matmul if axis < shape.len() - 1 && own_shape(1).len() == 2 => Some(first(axis)),
        Op::Transpose { perm } => Some(first(perm[axis])),
        Op::Reshape { .. } => {
            let stride = Size::product(&shape[axis + 1..]);
            let from = own_shape(0);
            let holds_sequences = |&own: &usize| {
                Size::product(&from[own + 1..]) == stride && from[own].exact_div(len).is_some()
            };
            (0..from.len()).find(holds_sequences).map(first)
        }
        _ => None,
    }
}

/// Whether no scale is shared by the whole tensor, or laid out in tiles.
fn is_by_rows(op: &Op) -> bool {
    !op.is_compound() && opweld_ir::Blocks::of(op).is_some()
}

/// The op for a result that has one position of each sequence.
fn narrowed(op: &Op, axis: usize, len: &Size) -> Op {
    let mut op = op.clone();
    if let Op::Reshape { shape } | Op::Broadcast { shape } = &mut op {
        shape[axis] = sequences(&shape[axis], len);
    }
    op
}

fn sequences(positions: &Size, len: &Size) -> Size {
    positions.exact_div(len).expect("the axis was chosen for its whole sequences")
}

fn cut(graph: &mut Graph, x: Value, axis: usize, len: &Size) -> Result<Value, GraphError> {
    let mut shape = graph.ty(x).shape.clone();
    shape[axis] = sequences(&shape[axis], len);
    let mut apart = shape.clone();
    apart.insert(axis + 1, len.clone());
    let slice = Op::Slice { axis: axis + 1, start: len - 1, len: 1.into(), step: 1 };
    Formula::build(graph, &[x], |x| x[0].reshape(apart).map(slice).reshape(shape))
}
