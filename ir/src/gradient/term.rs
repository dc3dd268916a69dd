//! Values with arithmetic, so that a rule reads like its formula.

use std::cell::{OnceCell, RefCell};
use std::ops::{Add, Div, Mul, Neg, Sub};

use itertools::{Itertools, chain};

use crate::op::{Expansion, broadcast_shapes};
use crate::{Binary, DType, Graph, GraphError, Node, Op, PadMode, Reduction, Size, Unary, Value};

/// A graph that terms add to. It keeps the first error, so that formulas need no `?`.
pub(super) struct Tape {
    pub graph: RefCell<Graph>,
    pub error: OnceCell<GraphError>,
}

impl Tape {
    pub fn term(&self, value: Value) -> Term<'_> {
        Term { tape: self, value }
    }
}

/// A value of a graph that is being built.
#[derive(Clone, Copy)]
pub struct Term<'t> {
    tape: &'t Tape,
    pub value: Value,
}

/// A term, or a number that takes the dtype of the term beside it.
pub trait Operand<'t> {
    fn beside(self, other: Term<'t>) -> Term<'t>;
}

impl<'t> Operand<'t> for Term<'t> {
    fn beside(self, _: Term<'t>) -> Term<'t> {
        self
    }
}

impl<'t> Operand<'t> for f64 {
    fn beside(self, other: Term<'t>) -> Term<'t> {
        other.number(self)
    }
}

impl<'t> Term<'t> {
    /// Adds to `graph` what `build` makes of `args`.
    pub fn build(
        graph: &mut Graph,
        args: &[Value],
        build: impl for<'a> FnOnce(&[Term<'a>]) -> Term<'a>,
    ) -> Result<Value, GraphError> {
        let tape =
            Tape { graph: std::mem::replace(graph, Graph::new("")).into(), error: OnceCell::new() };
        let result = build(&args.iter().map(|&arg| tape.term(arg)).collect_vec()).value;
        *graph = tape.graph.into_inner();
        tape.error.into_inner().map_or(Ok(result), Err)
    }

    fn node(self) -> Node {
        self.tape.graph.borrow().node(self.value).clone()
    }

    pub fn dtype(self) -> DType {
        self.tape.graph.borrow().ty(self.value).dtype
    }

    pub fn shape(self) -> Vec<Size> {
        self.tape.graph.borrow().ty(self.value).shape.clone()
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    pub fn is_scalar(self, number: f64) -> bool {
        matches!(self.node().op, Op::Constant(x) if x.shape().is_empty() && x.to_f64() == [number])
    }

    /// Builds with the code that expands the named ops, so that the nodes equal the forward ones.
    pub(crate) fn expanding<const N: usize>(
        self,
        build: impl FnOnce(&mut Expansion) -> Result<[Value; N], GraphError>,
    ) -> [Self; N] {
        let dtype = self.dtype();
        let graph = &self.tape.graph;
        let values = build(&mut Expansion { graph: &mut graph.borrow_mut(), dtype });
        let values = values.map_err(|error| self.tape.error.set(error));
        values.unwrap_or([self.value; N]).map(|value| self.tape.term(value))
    }

    fn node_of(self, op: impl Into<Op>, args: &[Value]) -> Self {
        self.expanding(|e| Ok([e.graph.add(op, args)?]))[0]
    }

    /// `op` of this term and `others`.
    pub fn with(self, op: impl Into<Op>, others: &[Self]) -> Self {
        self.node_of(op, &chain([&self], others).map(|term| term.value).collect_vec())
    }

    pub fn map(self, op: impl Into<Op>) -> Self {
        self.with(op, &[])
    }

    pub fn binary(self, op: Binary, other: impl Operand<'t>) -> Self {
        let other = other.beside(self);
        let a = self.unstretched();
        let b = other.unstretched();
        let shape = |a: Self, b: Self| broadcast_shapes(&a.shape(), &b.shape());
        let fits = |&(a, b): &(Self, Self)| shape(a, b) == shape(self, other);
        let (a, b) = [(a, other), (self, b)].into_iter().find(fits).unwrap_or((self, other));
        a.with(op, &[b])
    }

    fn unstretched(self) -> Self {
        match self.node() {
            Node { op: Op::Broadcast { .. }, args, .. } => self.tape.term(args[0]),
            _ => self,
        }
    }

    pub fn equals(self, other: impl Operand<'t>) -> Self {
        self.binary(Binary::Eq, other)
    }

    pub fn select(self, if_true: impl Operand<'t>, if_false: Self) -> Self {
        self.with(Op::Select, &[if_true.beside(if_false), if_false])
    }

    /// Zero where `condition` fails, even if this is NaN there.
    pub fn only_if(self, condition: Self) -> Self {
        condition.select(self, self.number(0.0))
    }

    pub fn number(self, value: f64) -> Self {
        self.expanding(|e| Ok([e.number(value)]))[0]
    }

    /// `size` as a scalar of this term's dtype.
    pub fn size(self, size: Size) -> Self {
        match size.as_constant() {
            Some(size) => self.number(size as f64),
            None => self.expanding(|e| Ok([e.size(size)?]))[0],
        }
    }

    /// Each element's offset in a tensor of `shape`, as i64.
    pub fn offsets(self, shape: &[Size]) -> Self {
        self.node_of(Op::Iota { len: Size::product(shape) }, &[]).reshape(shape.to_vec())
    }

    pub fn cast(self, to: DType) -> Self {
        let Node { op, args, ty, .. } = self.node();
        let source = args.first().map(|&arg| self.tape.term(arg));
        match (op, source) {
            _ if ty.dtype == to => self,
            (Op::Cast { .. }, Some(x)) if x.dtype() == to && to.widened() == ty.dtype => x,
            _ => self.map(Op::Cast { to }),
        }
    }

    pub fn wide(self) -> Self {
        self.cast(self.dtype().widened())
    }

    pub fn reshape(self, shape: Vec<Size>) -> Self {
        match self.node() {
            Node { ty, .. } if ty.shape == shape => self,
            Node { op: Op::Reshape { .. }, args, .. } => self.tape.term(args[0]).reshape(shape),
            _ => self.map(Op::Reshape { shape }),
        }
    }

    pub fn broadcast(self, shape: Vec<Size>) -> Self {
        if self.shape() == shape { self } else { self.map(Op::Broadcast { shape }) }
    }

    pub fn transpose(self, perm: impl IntoIterator<Item = usize>) -> Self {
        let perm = perm.into_iter().collect_vec();
        match self.node() {
            _ if perm.is_sorted() => self,
            Node { op: Op::Transpose { perm: first }, args, .. } if first.len() == perm.len() => {
                self.tape.term(args[0]).transpose(perm.iter().map(|&i| first[i]).collect_vec())
            }
            _ => self.map(Op::Transpose { perm }),
        }
    }

    /// Swaps the last two axes.
    pub fn transposed(self) -> Self {
        let batch = self.rank().saturating_sub(2);
        self.transpose(chain(0..batch, [batch + 1, batch]))
    }

    /// Pads one axis with zeros.
    pub fn pad(self, axis: usize, before: Size, after: Size) -> Self {
        if before == 0 && after == 0 {
            return self;
        }
        let mut pads = vec![Default::default(); self.rank().max(axis + 1)];
        pads[axis] = (before, after);
        self.map(Op::Pad { pads, mode: PadMode::Constant })
    }

    /// Shapes a vector so that it broadcasts along `axis` of `like`.
    pub fn along(self, axis: usize, like: Self) -> Self {
        self.expanding(|e| Ok([e.along(self.value, axis, like.value)?]))[0]
    }

    /// Keeps the reduced axes.
    pub fn reduce(self, kind: Reduction, axes: &[usize]) -> Self {
        self.map(Op::Reduce { kind, axes: axes.to_vec(), keep: true })
    }

    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    pub fn mean(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Mean, axes)
    }

    /// The adjoint of broadcasting from `shape`: one sum, which is not rounded to a half float.
    pub fn sum_to(self, shape: &[Size]) -> Self {
        let axes = stretched_axes(shape, &self.shape());
        let sum = if axes.is_empty() {
            self
        } else {
            self.wide().map(Op::Reduce { kind: Reduction::Sum, axes, keep: false })
        };
        sum.reshape(shape.to_vec())
    }
}

/// The axes of `full` along which `shape` is repeated when it is broadcast.
pub(super) fn stretched_axes(shape: &[Size], full: &[Size]) -> Vec<usize> {
    let own = |axis: usize| shape.get((axis + shape.len()).checked_sub(full.len())?);
    (0..full.len()).filter(|&i| full[i] != 1 && own(i).is_none_or(|size| *size == 1)).collect()
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<'t, T: Operand<'t>> $op<T> for Term<'t> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
        impl<'t> $op<Term<'t>> for f64 {
            type Output = Term<'t>;
            fn $method(self, other: Term<'t>) -> Term<'t> {
                other.number(self).binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Term<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.map(Unary::Neg)
    }
}
