//! Gradients of matmul and attention.

use itertools::{Itertools, chain};

use super::Step;
use super::reduction::through_softmax;
use super::term::{Term, stretched_axes};
use crate::Binary::Ne;
use crate::op::broadcast_shapes;
use crate::{DType, Float, NanRows, Op, Reduction, Size};

impl<'t> Step<'t> {
    pub(super) fn matmul(&self) -> Term<'t> {
        let mut a = self.args[0].shape();
        let mut b = self.args[1].shape();
        let mut dy = self.dy.shape();
        if b.len() == 1 {
            b.push(1.into());
            dy.push(1.into());
        }
        if a.len() == 1 {
            a.insert(0, 1.into());
            dy.insert(dy.len() - 1, 1.into());
        }
        let a = self.args[0].reshape(a);
        let b = self.args[1].reshape(b);
        let dy = self.dy.reshape(dy);
        let gradient = match self.operand {
            0 => summed_product(dy, b.transposed(), &a.shape()),
            _ => summed_product(a.transposed(), dy, &b.shape()),
        };
        gradient.reshape(self.args[self.operand].shape())
    }

    /// The weights are computed again, since the forward kernel never stores them.
    pub(super) fn attention(&self, scale: Option<Float>, causal: bool, nan: NanRows) -> Term<'t> {
        let args = self.args.iter().map(|arg| arg.wide()).collect_vec();
        let q = args[0];
        let k = args[1];
        let v = args[2];
        let dy = self.dy.wide();
        let values = args.iter().map(|arg| arg.value).collect_vec();
        let [scores, scale] = q.expanding(|e| e.scores(&values, scale, causal));
        let weights = attention_weights(scores, nan);
        if self.operand == 2 {
            return summed_product(weights.transposed(), dy, &v.shape());
        }

        let d_weights = summed_product(dy, v.transposed(), &weights.shape());
        let mut d_scores = through_softmax(weights, d_weights, weights.rank().saturating_sub(1));
        // A hidden score has no gradient. Its zero weight sees to that, unless the row is NaN.
        if nan == NanRows::Keep {
            let triangle = if causal {
                Some(q.expanding(|e| Ok([e.lower_triangle(scores.value)?]))[0])
            } else {
                None
            };
            let mask = args.get(3).copied().filter(|mask| mask.dtype() == DType::Bool);
            d_scores = chain(triangle, mask).fold(d_scores, Term::only_if);
        }
        match self.operand {
            0 => summed_product(d_scores, k, &q.shape()) * scale,
            1 => summed_product(d_scores.transposed(), q, &k.shape()) * scale,
            _ => d_scores,
        }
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

/// The product of two batches of matrices, summed to `shape`. The batch axes that are summed join
/// the contraction, so a shared weight's gradient is one product and is rounded once.
pub(super) fn summed_product<'t>(a: Term<'t>, b: Term<'t>, shape: &[Size]) -> Term<'t> {
    let batch_of = |shape: &[Size]| shape[..shape.len().saturating_sub(2)].to_vec();
    let batch = broadcast_shapes(&batch_of(&a.shape()), &batch_of(&b.shape())).unwrap_or_default();
    let summed = stretched_axes(&batch_of(shape), &batch);
    if summed.is_empty() {
        return a.with(Op::Matmul, &[b]).reshape(shape.to_vec());
    }
    let kept = (0..batch.len()).filter(|axis| !summed.contains(axis)).collect_vec();
    let stacked = |x: Term<'t>| {
        let mut full =
            [vec![1.into(); (batch.len() + 2).saturating_sub(x.rank())], x.shape()].concat();
        for &axis in summed.iter() {
            full[axis] = batch[axis].clone();
        }
        let rows = batch.len();
        let columns = batch.len() + 1;
        let height = Size::product(chain(&summed, [&rows]).map(|&axis| &full[axis]));
        let sizes = kept.iter().map(|&axis| full[axis].clone());
        let stack = chain(sizes, [height, full[columns].clone()]).collect();
        x.broadcast(full)
            .transpose(chain!(kept.clone(), summed.clone(), [rows, columns]))
            .reshape(stack)
    };
    stacked(a.transposed()).transposed().with(Op::Matmul, &[stacked(b)]).reshape(shape.to_vec())
}
