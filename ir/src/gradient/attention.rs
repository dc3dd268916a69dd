//! Gradients of attention. Its weights are computed again, since the forward kernel never stores them.

use std::mem;

use itertools::Itertools;

use super::product::summed_product;
use super::reduction::through_softmax;
use super::term::{Tape, Term};
use super::{Result, Step};
use crate::Binary::Ne;
use crate::{DType, Graph, NanRows, Op, Reduction, Value};

impl<'t> Step<'t> {
    pub(super) fn attention(&self, attention: &Op) -> Term<'t> {
        let &Op::Attention { scale, causal, nan_rows } = attention else {
            unreachable!("the rule is attention's")
        };
        // A float mask is added to the scores, and so has their gradient.
        let gradient =
            Op::AttentionGradient { scale, causal, nan_rows }.results().swap_remove(self.operand);
        self.dy.with(gradient, &self.args)
    }

    /// Of attention's second result, whose slope by each score is that score's weight.
    pub(super) fn log_sum_exp(&self, attention: &Op) -> Option<Term<'t>> {
        let &Op::Attention { scale, causal, .. } = attention else {
            unreachable!("{} has one result", attention.name())
        };
        let args = self.args.iter().map(|arg| arg.wide()).collect_vec();
        let q = args[0];
        let k = args[1];
        let values = args.iter().map(|arg| arg.value).collect_vec();
        let [scores, scale] = q.expanding(|e| e.scores(&values, scale, causal));
        let dy = self.dy.reshape([self.dy.shape(), vec![1.into()]].concat());
        let d_scores = attention_weights(scores, NanRows::ZeroMasked) * dy;
        match self.operand {
            0 => Some(summed_product(d_scores, k, &q.shape()) * scale),
            1 => Some(summed_product(d_scores.transposed(), q, &k.shape()) * scale),
            2 => None,
            _ => Some(d_scores),
        }
    }
}

/// What all the gradients are made from.
struct Backward<'t> {
    weights: Term<'t>,
    d_scores: Term<'t>,
    scale: Term<'t>,
}

impl<'t> Backward<'t> {
    fn of(attention: &Op, dy: Term<'t>, args: &[Term<'t>]) -> Self {
        let &Op::Attention { scale, causal, nan_rows } = attention else {
            unreachable!("the rule is attention's")
        };
        let values = args.iter().map(|arg| arg.value).collect_vec();
        let [scores, scale] = dy.expanding(|e| e.scores(&values, scale, causal));
        let weights = attention_weights(scores, nan_rows);
        let kept = |term: Term<'t>| args.get(4).map_or(term, |&keep| term.only_if(keep));
        let d_weights = kept(dy.with(Op::Matmul, &[args[2].transposed()]));
        let mut d_scores = through_softmax(weights, d_weights, d_weights.rank().saturating_sub(1));
        // A hidden score has no gradient. Its zero weight sees to that, unless the row is NaN.
        if nan_rows == NanRows::Keep {
            if causal {
                let [triangle] = dy.expanding(|e| Ok([e.lower_triangle(scores.value)?]));
                d_scores = d_scores.only_if(triangle);
            }
            if let Some(&mask) = args.get(3).filter(|mask| mask.dtype() == DType::Bool) {
                d_scores = d_scores.only_if(mask);
            }
        }
        Self { weights: kept(weights), d_scores, scale }
    }
}

/// The expansion of `attention_gradient`: all its results.
pub(crate) fn attention_gradients(
    graph: &mut Graph,
    attention: &Op,
    args: &[Value],
) -> Result<[Value; 4]> {
    let tape =
        Tape { graph: mem::replace(graph, Graph::new("")).into(), error: Default::default() };
    let terms = args.iter().map(|&arg| tape.term(arg).wide()).collect_vec();
    let [dy, q, k] = [terms[0], terms[1], terms[2]];
    let Backward { weights, d_scores, scale } = Backward::of(attention, dy, &terms[1..]);
    let gradients = [
        d_scores.with(Op::Matmul, &[k]) * scale,
        d_scores.transposed().with(Op::Matmul, &[q]) * scale,
        weights.transposed().with(Op::Matmul, &[dy]),
        d_scores,
    ];
    let gradients = gradients.map(|gradient| gradient.value);
    *graph = tape.graph.into_inner();
    tape.error.into_inner().map_or(Ok(gradients), Err)
}

/// A dropped row never reaches the softmax, whose NaNs would spoil the second derivatives.
fn attention_weights(scores: Term<'_>, nan_rows: NanRows) -> Term<'_> {
    let axis = scores.rank().saturating_sub(1);
    let peak = scores.reduce(Reduction::Max, &[axis]);
    let is_dropped = match nan_rows {
        NanRows::Keep => return scores.map(Op::Softmax { axis }),
        NanRows::ZeroMasked => peak.equals(f64::NEG_INFINITY),
        NanRows::ZeroAll => (peak * 0.0).binary(Ne, 0.0),
    };
    is_dropped.select(0.0, is_dropped.select(0.0, scores).map(Op::Softmax { axis }))
}
