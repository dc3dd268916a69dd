//! A reduction along the lanes, while it is being made.

use itertools::Itertools;
use opweld_ir::Value;
use opweld_ir::kernel::{Scalar, Val, Variable};

use crate::analysis::exact::Exact;
use crate::schedule::cpu::sweep::Step;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::reduction::Reducer;
use opweld_ir::{Binary, DType, Graph, Op, Reduction};

/// Sums of more elements than this are made in blocks, which are added up in f64.
pub(super) const BLOCK: i64 = 4096;

pub(super) struct Accumulator<'b> {
    reducer: Reducer<'b>,
    /// One for each vector of an unrolled sweep.
    partials: Vec<Variable<'b>>,
    /// The earlier blocks, if there may be any.
    totals: Option<Variable<'b>>,
}

impl<'b> Accumulator<'b> {
    pub fn new(cx: &Emitter<'b>, reduction: Value, unroll: usize) -> Self {
        let reducer = Reducer::of(cx, reduction);
        let partials =
            (0..unroll).map(|_| cx.b.variable(reducer.identity.splat(cx.lanes))).collect();
        let totals = if reducer.is_sum_beyond(BLOCK) {
            Some(cx.b.variable(cx.b.float(Scalar::F64, 0.0).splat(cx.lanes)))
        } else {
            None
        };
        Self { reducer, partials, totals }
    }

    pub fn slots(&self) -> usize {
        self.partials.len()
    }

    pub fn is_blocked(&self) -> bool {
        self.totals.is_some()
    }

    pub fn take(&self, step: &Step<'b>, terms: Val<'b>) {
        let partial = self.partials[step.slot];
        let terms = step.tail.map_or(terms, |tail| tail.select(terms, self.reducer.identity));
        partial.set(self.reducer.combine(partial.get(), terms));
    }

    /// The same for a sum of products that are exact, so that an FMA gives the same bits.
    pub fn take_products(&self, slot: usize, tail: Option<Val<'b>>, [a, b]: [Val<'b>; 2]) {
        let partial = self.partials[slot];
        let sum = a.mul_add(b, partial.get());
        partial.set(tail.map_or(sum, |tail| tail.select(sum, partial.get())));
    }

    pub fn end_block(&self) {
        if let Some(totals) = self.totals {
            totals.set(totals.get() + self.combined().to(Scalar::F64));
            for partial in self.partials.iter() {
                partial.set(self.reducer.identity);
            }
        }
    }

    pub fn finish(&self) -> Val<'b> {
        self.reducer.finish(match self.totals {
            Some(totals) => totals.get().fold_lanes(|a, b| a + b),
            None => self.combined().fold_lanes(|a, b| self.reducer.combine(a, b)),
        })
    }

    fn combined(&self) -> Val<'b> {
        let partials = self.partials.iter().map(|partial| partial.get());
        partials.tree_reduce(|a, b| self.reducer.combine(a, b)).unwrap_or(self.reducer.identity)
    }
}

/// The factors of a sum's terms, if those are half floats, whose products f32 holds exactly.
pub(super) fn exact_factors(body: &Graph, reduction: Value) -> Option<[Value; 2]> {
    let node = body.node(reduction);
    let terms = body.node(node.args[0]);
    let is_sum_of_products = matches!(node.op, Op::Reduce { kind: Reduction::Sum, .. })
        && terms.op == Binary::Mul.into()
        && terms.ty.dtype == DType::F32;
    if !is_sum_of_products || !Exact::of_all(body, &terms.args, &[]).tf32 {
        return None;
    }
    Some([terms.args[0], terms.args[1]])
}
