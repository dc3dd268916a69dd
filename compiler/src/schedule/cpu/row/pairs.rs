//! Dot products of two bf16 operands, as a gemv has them.
//!
//! Widening a vector of bf16 in order takes a shuffle and a shift. A sum minds no order, so here two
//! neighbours are loaded as one word, and each is widened in place by a single instruction.

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{DType, Op, Size, Value};

use super::accumulator::Accumulator;
use crate::schedule::cpu::dot::halves;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, Spread, broadcast, flatten};

/// A sum of the products of `factors`, along a run of `len`.
pub(super) struct Dot<'a> {
    pub terms: Value,
    pub factors: [Value; 2],
    pub len: &'a Size,
    /// Of the term at an index of the run.
    pub offset: &'a dyn Fn(&Size) -> Size,
}

impl Dot<'_> {
    /// Whether both factors are bf16 that lie in memory in the run's order.
    pub fn is_paired(&self, cx: &Emitter) -> bool {
        self.load(cx, cx.tiles().0).is_some()
    }

    /// Adds as much of the range as fills every partial sum, and gives where the rest starts.
    pub fn add_to<'b>(
        &self,
        cx: &Emitter<'b>,
        sum: &Accumulator<'b>,
        (start, end): Range<'b>,
        fetch_ahead: impl Fn(Val<'b>),
    ) -> Val<'b> {
        let step = 2 * cx.lanes as i64;
        let stride = step * sum.slots() as i64;
        let rest = start + (end - start).floor_div(stride) * stride;
        cx.b.repeat(start, rest, stride, |first| {
            for slot in 0..sum.slots() {
                let first = first + slot as i64 * step;
                fetch_ahead(first);
                let [a, b] = self.load(cx, first).expect("they are paired").map(halves);
                for (a, b) in a.into_iter().zip(b) {
                    sum.take_products(slot, None, [a, b]);
                }
            }
        });
        rest
    }

    /// A vector of pairs of each factor, from the run's index `first` on.
    fn load<'b>(&self, cx: &Emitter<'b>, first: Val<'b>) -> Option<[Val<'b>; 2]> {
        let offset = (self.offset)(&cx.name(Spread::Consecutive(first), self.len));
        let index = cx.unflatten(&offset, &cx.body.ty(self.terms).shape);
        let [a, b] = self
            .factors
            .map(|factor| pairs(cx, factor, broadcast(&index, &cx.body.ty(factor).shape)));
        Some([a?, b?])
    }
}

fn pairs<'b>(cx: &Emitter<'b>, value: Value, index: Vec<Size>) -> Option<Val<'b>> {
    let node = cx.body.node(value);
    match node.op {
        Op::Input(position) if node.ty.dtype == DType::BF16 => {
            let Spread::Consecutive(first) = cx.spread(&flatten(&index, &node.ty.shape)) else {
                return None;
            };
            Some(cx.operand(position).at(first).cast(Scalar::I32).load(cx.lanes))
        }
        Op::Cast { to: DType::F32 } => pairs(cx, node.args[0], index),
        Op::Reshape { .. } | Op::Transpose { .. } | Op::Slice { .. } => {
            pairs(cx, node.args[0], cx.through_view(node, index))
        }
        _ => None,
    }
}
