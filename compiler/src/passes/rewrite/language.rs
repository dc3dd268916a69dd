//! Graphs as e-graphs, and the means for rules to read and add to one.

use egg::{Analysis, DidMerge, Id, Language};
use indexmap::IndexSet;
use opweld_ir::{Binary, DType, Op, Tensor, Type};
use rustc_hash::FxBuildHasher;

use crate::search::Proposal;

pub(super) type EGraph = egg::EGraph<Term, Types>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Term {
    /// A position in [`Types::ops`].
    op: usize,
    args: Vec<Id>,
}

impl Language for Term {
    type Discriminant = usize;

    fn discriminant(&self) -> usize {
        self.op
    }

    fn matches(&self, other: &Self) -> bool {
        (self.op, self.args.len()) == (other.op, other.args.len())
    }

    fn children(&self) -> &[Id] {
        &self.args
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.args
    }
}

/// Gives each class its type.
#[derive(Default)]
pub(super) struct Types {
    ops: IndexSet<Op, FxBuildHasher>,
    pub inputs: Vec<Type>,
}

impl Types {
    pub fn op(&self, term: &Term) -> &Op {
        &self.ops[term.op]
    }
}

impl Analysis<Term> for Types {
    type Data = Type;

    fn make(egraph: &mut EGraph, term: &Term, _: Id) -> Type {
        result_type(egraph, egraph.analysis.op(term), &term.args)
            .expect("`add` admits only well-typed terms")
    }

    fn merge(&mut self, a: &mut Type, b: Type) -> DidMerge {
        debug_assert_eq!(*a, b);
        DidMerge(false, false)
    }
}

fn result_type(egraph: &EGraph, op: &Op, args: &[Id]) -> Option<Type> {
    match op {
        Op::Input(position) => Some(egraph.analysis.inputs[*position].clone()),
        _ => op.result_type(&args.iter().map(|&arg| &egraph[arg].data).collect::<Vec<_>>()),
    }
}

/// `None` if the op does not accept these operands.
pub(super) fn add(egraph: &mut EGraph, op: Op, args: Vec<Id>) -> Option<Id> {
    result_type(egraph, &op, &args)?;
    let (op, _) = egraph.analysis.ops.insert_full(op);
    Some(egraph.add(Term { op, args }))
}

/// What a rule builds.
#[derive(Clone)]
pub(super) enum Expr {
    Class(Id),
    Apply(Op, Vec<Expr>),
}

impl Expr {
    pub fn apply(op: impl Into<Op>, args: impl IntoIterator<Item = impl Into<Expr>>) -> Self {
        Self::Apply(op.into(), args.into_iter().map(Into::into).collect())
    }

    fn build(self, egraph: &mut EGraph) -> Option<Id> {
        match self {
            Self::Class(id) => Some(id),
            Self::Apply(op, args) => {
                let args = args.into_iter().map(|arg| arg.build(egraph)).collect::<Option<_>>()?;
                add(egraph, op, args)
            }
        }
    }
}

impl Proposal<Term, Types> for Expr {
    /// The types must agree, which guards every rule against a broadcast that widens the result.
    fn add(self, egraph: &mut EGraph, class: Id) -> Option<Id> {
        self.build(egraph).filter(|&built| egraph[built].data == egraph[class].data)
    }
}

/// A class, for rules to match on.
#[derive(Clone, Copy)]
pub(super) struct Class<'e> {
    egraph: &'e EGraph,
    id: Id,
}

impl PartialEq for Class<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl From<Class<'_>> for Expr {
    fn from(class: Class<'_>) -> Self {
        Self::Class(class.id)
    }
}

impl<'e> Class<'e> {
    pub fn new(egraph: &'e EGraph, id: Id) -> Self {
        Self { egraph, id: egraph.find(id) }
    }

    pub fn ty(self) -> &'e Type {
        &self.egraph[self.id].data
    }

    /// Each way to compute the class, as an op and its operands.
    pub fn forms(self) -> impl Iterator<Item = (&'e Op, Vec<Self>)> {
        let form = move |term: &'e Term| {
            (
                self.egraph.analysis.op(term),
                term.args.iter().map(|&arg| Self::new(self.egraph, arg)).collect(),
            )
        };
        self.egraph[self.id].nodes.iter().map(form)
    }

    /// The classes that have this one as an operand, oldest first.
    pub fn users(self) -> Vec<Self> {
        let mut users: Vec<_> =
            self.egraph[self.id].parents().map(|user| Self::new(self.egraph, user)).collect();
        users.sort_by_key(|user| user.id);
        users.dedup();
        users
    }

    /// The operands, if the class is `op` of `N` of them.
    pub fn of<const N: usize>(self, op: impl Into<Op>) -> Option<[Self; N]> {
        let op = op.into();
        let term = self.egraph[self.id]
            .nodes
            .iter()
            .find(|term| term.args.len() == N && *self.egraph.analysis.op(term) == op)?;
        Some(std::array::from_fn(|position| Self::new(self.egraph, term.args[position])))
    }

    /// Tries `matches` on the operands of a commutative op, in both orders.
    pub fn either<T>(self, op: Binary, matches: impl Fn(Self, Self) -> Option<T>) -> Option<T> {
        let [a, b] = self.of(op)?;
        matches(a, b).or_else(|| matches(b, a))
    }

    pub fn constant(self) -> Option<&'e Tensor> {
        self.egraph[self.id].nodes.iter().find_map(|term| match self.egraph.analysis.op(term) {
            Op::Constant(tensor) => Some(tensor),
            _ => None,
        })
    }

    /// The value of a finite or infinite constant with one element.
    pub fn number(self) -> Option<f64> {
        self.constant()
            .filter(|tensor| tensor.count() == 1)
            .map(|tensor| tensor.to_f64()[0])
            .filter(|number| !number.is_nan())
    }

    /// Whether the class is `expected`, to within a rounding or two of its dtype.
    pub fn is_about(self, expected: f64) -> bool {
        let epsilon =
            if self.ty().dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        self.number().is_some_and(|number| (number - expected).abs() <= expected.abs() * epsilon)
    }

    pub fn is(self, expected: f64) -> bool {
        self.number() == Some(expected)
    }

    /// Half floats round after every op, and a rewrite may not drop a rounding.
    pub fn is_full_float(self) -> bool {
        matches!(self.ty().dtype, DType::F32 | DType::F64)
    }
}
