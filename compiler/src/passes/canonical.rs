//! Brings a graph to the form that the later passes expect: nothing computed twice, no view that
//! does nothing, matmuls of matrices only, convolutions without a bias, and reductions whose axes make [`Rows`].

use std::convert::Infallible;

use itertools::{Itertools, chain};
use opweld_ir::{
    Binary, DType, Graph, GraphError, Node, Op, PadMode, Reduction, Size, Tensor, Type, Value,
    expand,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::rows::Rows;
use crate::analysis::values::base;

type Result<T = Value> = std::result::Result<T, GraphError>;

pub(crate) fn canonicalise(source: &Graph) -> Result<Graph> {
    let mut known = FxHashMap::default();
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        match &node.op {
            Op::Input(_) => Ok(graph.copy(node, args)),
            op => Canonical { graph, known: &mut known }.rewrite(op, args, &node.ty.shape),
        }
    })?;
    Ok(pruned(&graph))
}

/// Without what no output depends on.
pub(crate) fn pruned(source: &Graph) -> Graph {
    let Ok::<_, Infallible>(graph) =
        source.rebuild(|graph, value, args| Ok(graph.copy(source.node(value), args)));
    graph
}

/// With nothing computed twice.
pub(crate) fn deduplicated(source: &Graph) -> Graph {
    let known = &mut Known::default();
    let Ok::<_, Infallible>(graph) = source.rebuild(|graph, value, args| {
        Ok(Canonical { graph, known }.copy(source.node(value), args))
    });
    graph
}

pub(crate) type Known = FxHashMap<(Op, Vec<Value>), Value>;

/// Adds to a graph only what it lacks.
pub(crate) struct Canonical<'a> {
    pub graph: &'a mut Graph,
    pub known: &'a mut Known,
}

impl Canonical<'_> {
    fn rewrite(&mut self, op: &Op, args: &[Value], shape: &[Size]) -> Result {
        let Some(&x) = args.first() else { return self.add(op.clone(), args) };
        let ty = self.graph.ty(x).clone();
        let rank = self.graph.ty(x).rank();
        match op {
            op if op.is_compound() => self.expansion(op, args),
            op if op.is_convolution() => self.convolution(op, args),
            Op::Reshape { .. } => self.reshape(x, shape.to_vec()),
            Op::Transpose { perm } => self.transpose(x, perm.clone()),
            Op::Cast { to } => self.cast(x, *to),
            Op::Pad { pads, .. } if pads.iter().all(|pad| *pad == Default::default()) => Ok(x),
            // It is a pad that takes away what was added, and is cheaper as one.
            Op::Unpad { pads, mode: PadMode::Constant } => {
                let pads = pads.iter().map(|(before, after)| (-before, -after)).collect();
                self.rewrite(&Op::Pad { pads, mode: PadMode::Constant }, args, shape)
            }
            &Op::Unwindow { axis, stride, dilation: 1, .. }
                if ty.shape[rank - 1] == stride
                    && ty.dtype.is_float()
                    && ty.shape[axis].as_constant().is_some() =>
            {
                self.windows_end_to_end(x, axis, shape)
            }
            Op::Broadcast { .. } | Op::Slice { step: 1, .. } | Op::Concat { .. }
                if ty.shape == shape =>
            {
                Ok(x)
            }
            Op::Reduce { kind, axes, .. } if axes.iter().all(|&axis| ty.shape[axis] == 1) => {
                let is_sum = matches!(kind, Reduction::Sum | Reduction::Mean);
                let x = if is_sum && ty.dtype.is_float() { self.plus_zero(x)? } else { x };
                self.reshape(x, shape.to_vec())
            }
            Op::LayerNorm { axis, .. } | Op::RmsNorm { axis, .. }
                if Size::product(&shape[*axis..]) == 1 =>
            {
                self.expansion(op, args)
            }
            Op::Reduce { kind, axes, keep }
                if Rows::over(&ty.shape, |axis| axes.contains(&axis)).is_some() =>
            {
                let axes = axes.iter().copied().sorted().collect();
                self.add(Op::Reduce { kind: *kind, axes, keep: *keep }, args)
            }
            Op::Reduce { kind, axes, keep } => {
                let perm = (0..rank).sorted_by_key(|axis| axes.contains(axis)).collect_vec();
                let x = self.transpose(x, perm)?;
                let axes = (rank - axes.len()..rank).collect();
                let reduced = self.add(Op::Reduce { kind: *kind, axes, keep: *keep }, &[x])?;
                self.reshape(reduced, shape.to_vec())
            }
            // The low bits of a sum of products are the same in a wider type, which has better instructions.
            Op::Matmul if ty.dtype.is_integer() && ty.dtype.bytes() < 4 => {
                let wide: Vec<_> =
                    args.iter().map(|&arg| self.cast(arg, DType::I32)).try_collect()?;
                let product = self.rewrite(op, &wide, shape)?;
                self.cast(product, ty.dtype)
            }
            Op::Matmul => {
                let a = self.matrix(x, 0)?;
                let b = self.matrix(args[1], 1)?;
                let is_column = self.graph.ty(b).shape.last().is_some_and(|columns| *columns == 1);
                let product =
                    if is_column { self.row_sums(a, b)? } else { self.add(Op::Matmul, &[a, b])? };
                self.reshape(product, shape.to_vec())
            }
            _ => self.add(op.clone(), args),
        }
    }

    /// With its bias and its roundings as ops of their own, which are its prologues and its epilogue.
    fn convolution(&mut self, op: &Op, args: &[Value]) -> Result {
        let dtype = self.graph.ty(args[0]).dtype;
        let wide =
            if dtype.is_integer() && dtype.bytes() < 4 { DType::I32 } else { dtype.widened() };
        let args: Vec<_> = args.iter().map(|&arg| self.cast(arg, wide)).try_collect()?;
        let mut y = self.add(op.clone(), &args[..2])?;
        if let Some(&bias) = args.get(2) {
            let mut shape = vec![self.graph.ty(bias).count()];
            if !matches!(op, Op::ChannelsLast(_)) {
                shape.resize(self.graph.ty(y).rank() - 1, 1.into());
            }
            let bias = self.reshape(bias, shape)?;
            y = self.add(Binary::Add.into(), &[y, bias])?;
        }
        self.cast(y, dtype)
    }

    /// The adjoint of windows that neither overlap nor leave gaps only moves their entries.
    fn windows_end_to_end(&mut self, windows: Value, axis: usize, shape: &[Size]) -> Result {
        let own = self.graph.ty(windows).shape.clone();
        let last = own.len() - 1;
        let entries =
            self.transpose(windows, chain!(0..=axis, [last], axis + 1..last).collect())?;
        let mut joined = shape.to_vec();
        joined[axis] = &own[axis] * &own[last];
        let mut pads = vec![Default::default(); shape.len()];
        pads[axis] = (0.into(), &shape[axis] - &joined[axis]);
        let entries = self.reshape(entries, joined)?;
        let entries = self.plus_zero(entries)?;
        let padded = self.rewrite(&Op::Pad { pads, mode: PadMode::Constant }, &[entries], shape)?;
        self.reshape(padded, shape.to_vec())
    }

    /// A sum starts from zero, so it is never -0, even if its one term is.
    fn plus_zero(&mut self, x: Value) -> Result {
        let zero = self.add(Op::Constant(Tensor::scalar(self.graph.ty(x).dtype, 0.0)), &[])?;
        self.add(Binary::Add.into(), &[x, zero])
    }

    /// The primitives of a named op, each made canonical in turn.
    fn expansion(&mut self, op: &Op, args: &[Value]) -> Result {
        let mut parts = Graph::new("");
        let inputs =
            args.iter().map(|&arg| parts.input("", self.graph.ty(arg).clone())).collect_vec();
        let result = expand(&mut parts, op, &inputs)?;
        let mut values = args.to_vec();
        for node in parts.values().skip(args.len()).map(|value| parts.node(value)) {
            let args = node.args.iter().map(|arg| values[arg.index()]).collect_vec();
            values.push(self.rewrite(&node.op, &args, &node.ty.shape)?);
        }
        Ok(values[result.index()])
    }

    /// A product with one column would use one lane of a register tile, and as a reduction uses all.
    pub fn row_sums(&mut self, a: Value, column: Value) -> Result {
        let Type { dtype, mut shape, .. } = self.graph.ty(column).clone();
        let rank = shape.len();
        shape.swap(rank - 2, rank - 1);
        let row = self.reshape(column, shape)?;
        let operands = [self.cast(a, dtype.widened())?, self.cast(row, dtype.widened())?];
        let terms = self.add(Binary::Mul.into(), &operands)?;
        let axes = vec![self.graph.ty(terms).rank() - 1];
        let sums = self.add(Op::Reduce { kind: Reduction::Sum, axes, keep: true }, &[terms])?;
        self.cast(sums, dtype)
    }

    pub fn cast(&mut self, x: Value, to: DType) -> Result {
        if self.graph.ty(x).dtype == to { Ok(x) } else { self.add(Op::Cast { to }, &[x]) }
    }

    /// Makes a vector a matrix, with size one along `axis`.
    fn matrix(&mut self, x: Value, axis: usize) -> Result {
        let mut shape = self.graph.ty(x).shape.clone();
        if shape.len() == 1 {
            shape.insert(axis, 1.into());
        }
        self.reshape(x, shape)
    }

    pub fn reshape(&mut self, mut x: Value, shape: Vec<Size>) -> Result {
        if let Op::Reshape { .. } = self.graph.node(x).op {
            x = self.graph.node(x).args[0];
        }
        if self.graph.ty(x).shape == shape { Ok(x) } else { self.add(Op::Reshape { shape }, &[x]) }
    }

    fn transpose(&mut self, mut x: Value, mut perm: Vec<usize>) -> Result {
        if let Op::Transpose { perm: first } = &self.graph.node(x).op {
            perm = perm.iter().map(|&axis| first[axis]).collect();
            x = self.graph.node(x).args[0];
        }
        if perm.is_sorted() { Ok(x) } else { self.add(Op::Transpose { perm }, &[x]) }
    }

    /// Adds a node of another graph, on operands of the types that it had there.
    pub fn copy(&mut self, node: &Node, args: &[Value]) -> Value {
        *self
            .known
            .entry((node.op.clone(), args.to_vec()))
            .or_insert_with(|| self.graph.copy(node, args))
    }

    pub fn add(&mut self, op: Op, args: &[Value]) -> Result {
        let key = (op, args.to_vec());
        if let Some(&value) = self.known.get(&key) {
            return Ok(value);
        }
        let value = self.graph.add(key.0.clone(), args)?;
        self.known.insert(key, value);
        Ok(value)
    }
}

/// Gives each output memory of its own, by copying those that are given or returned twice.
pub(crate) fn separate_outputs(source: &Graph) -> Result<Graph> {
    let mut graph = Graph::new(source.name());
    for value in source.values() {
        graph.copy(source.node(value), &source.node(value).args);
    }
    let mut taken = FxHashSet::default();
    for (name, value) in source.outputs() {
        let memory = base(source, *value);
        let is_free = !source.node(memory).op.is_given() && taken.insert(memory);
        graph.label(name);
        let value = if is_free {
            *value
        } else {
            graph.add(Op::Cast { to: source.ty(*value).dtype }, &[*value])?
        };
        graph.output(name, value);
    }
    Ok(graph)
}
