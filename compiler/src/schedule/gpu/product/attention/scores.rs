//! How the products of queries and keys become scores, for attention and for its gradient.

use std::f64::consts::LOG2_E;

use opweld_ir::kernel::{Scalar, UnaryOp, Val};
use opweld_ir::{DType, Graph, NanRows, Op, Size, Value};

use super::weights::Softmax;
use crate::schedule::emit::emitter::Emitter;

pub(super) struct Scores<'a> {
    pub batch_shape: &'a [Size],
    pub queries: &'a Size,
    pub keys: &'a Size,
    /// The last axes of the keys and of the values.
    pub depth: &'a Size,
    pub width: &'a Size,
    pub mask: Option<Value>,
    pub keep: Option<Value>,
    pub causal: bool,
    pub nan_rows: NanRows,
    /// Absent if it is the usual one, of a depth that is symbolic.
    scale: Option<f64>,
    /// Whether it multiplies the scores' differences, and not the products before the mask.
    can_wait: bool,
}

/// Where one score is. `head` is its index in the batch.
#[derive(Clone, Copy)]
pub(super) struct Place<'a, 'b> {
    pub head: &'a [Size],
    pub query: Val<'b>,
    pub key: Val<'b>,
}

impl<'a> Scores<'a> {
    /// `value` is attention, or its gradient.
    pub fn of(body: &'a Graph, value: Value) -> Self {
        let node = body.node(value);
        let (args, scale, causal, nan_rows) = match node.op {
            Op::Attention { scale, causal, nan_rows } => (&node.args[..], scale, causal, nan_rows),
            Op::AttentionGradient { scale, causal, nan_rows } => {
                (&node.args[1..], scale, causal, nan_rows)
            }
            _ => unreachable!("{} has no scores", node.op.name()),
        };
        let [[queries, depth], [keys, _], [_, width]] = [0, 1, 2].map(|position| {
            body.ty(args[position]).shape.last_chunk().expect("attention is of matrices")
        });
        let batch_shape = &node.ty.shape[..node.ty.rank() - 2];
        let mask = args.get(3).copied();

        let usual = depth.as_constant().map(|depth| 1.0 / (depth as f64).sqrt());
        let scale = scale.map(|scale| scale.get()).or(usual);
        // A scale that can neither reorder the scores nor overflow them can wait for the exponential.
        let is_mild =
            scale.is_none_or(|scale| (f64::from(f32::MIN_POSITIVE)..=1.0).contains(&scale));
        let has_bias = mask.is_some_and(|mask| body.ty(mask).dtype != DType::Bool);
        Self {
            batch_shape,
            queries,
            keys,
            depth,
            width,
            mask,
            keep: args.get(4).copied(),
            causal,
            nan_rows,
            scale,
            can_wait: is_mild && !has_bias,
        }
    }

    /// The scale of the scores, times `factor`.
    pub fn scale_times<'b>(&self, cx: &Emitter<'b>, factor: f64) -> Val<'b> {
        let number = |number| cx.b.float(Scalar::F32, number);
        let root = || cx.size(self.depth).max(1).to(Scalar::F32).unary(UnaryOp::Sqrt);
        self.scale.map_or_else(|| number(factor) / root(), |scale| number(scale * factor))
    }

    pub fn softmax<'b>(&self, cx: &Emitter<'b>) -> Softmax<'b> {
        let scale = if self.can_wait {
            self.scale_times(cx, LOG2_E)
        } else {
            cx.b.float(Scalar::F32, LOG2_E)
        };
        Softmax { scale, nan_rows: self.nan_rows }
    }

    /// The score of a product, and whether the mask shows it, if that is of bools.
    pub fn masked<'b>(
        &self,
        cx: &Emitter<'b>,
        place: Place<'_, 'b>,
        product: Val<'b>,
    ) -> (Val<'b>, Option<Val<'b>>) {
        let score = if self.can_wait { product } else { product * self.scale_times(cx, 1.0) };
        let Some(mask) = self.mask else { return (score, None) };
        match self.entry_of(cx, mask, place) {
            shown if shown.scalar() == Scalar::Bool => {
                (shown.select(score, f64::NEG_INFINITY), Some(shown))
            }
            bias => (score + bias, None),
        }
    }

    /// Of an operand that has one for each score.
    pub fn entry_of<'b>(&self, cx: &Emitter<'b>, operand: Value, place: Place<'_, 'b>) -> Val<'b> {
        let cx = &cx.with_lanes(1);
        let Place { head, query, key } = place;
        let index = [head, &[cx.uniform(query, self.queries), cx.uniform(key, self.keys)]].concat();
        cx.point_if(self.exists(cx, place)).broadcast_at(operand, &index)
    }

    pub fn exists<'b>(&self, cx: &Emitter<'b>, place: Place<'_, 'b>) -> Val<'b> {
        place.query.lt(cx.size(self.queries)) & place.key.lt(cx.size(self.keys))
    }
}
