//! Attention's online softmax. Each query keeps the greatest score so far, and its sums are scaled
//! down whenever that rises.

use itertools::izip;
use opweld_ir::kernel::{GpuOp, Operand, Scalar, Val, Variable};
use opweld_ir::{DType, NanRows};

use crate::schedule::gpu::product::engine::{Engine, Sums};

/// Weights in f16 are scaled up by two to this power, so that small ones do not vanish.
const F16_LIFT: f64 = 15.0;

/// The arithmetic of the online softmax.
#[derive(Clone, Copy)]
pub(super) struct Softmax<'b> {
    /// What makes a difference of scores a power of two.
    pub scale: Val<'b>,
    pub nan_rows: NanRows,
}

impl<'b> Softmax<'b> {
    /// What scores are measured from. While all are -inf, every weight is to be zero, not NaN.
    fn shift(peak: Val<'b>) -> Val<'b> {
        peak.ne(f64::NEG_INFINITY).select(peak, 0)
    }

    fn scrubbed(self, weight: Val<'b>) -> Val<'b> {
        match self.nan_rows {
            NanRows::ZeroAll => weight.eq(weight).select(weight, 0),
            _ => weight,
        }
    }

    /// That of a score, before it is divided by the total.
    pub fn weight(self, score: Val<'b>, peak: Val<'b>) -> Val<'b> {
        self.scrubbed(power_of_two((score - Self::shift(peak)) * self.scale))
    }

    /// What sums are multiplied by when the peak rises from `old` to `new`.
    pub fn decay(self, old: Val<'b>, new: Val<'b>) -> Val<'b> {
        self.weight(old, new)
    }

    /// What a query's sums are multiplied by at the end.
    pub fn normaliser(self, total: Val<'b>, keys: Val<'b>) -> Val<'b> {
        let is_dropped = match self.nan_rows {
            NanRows::ZeroAll => !total.gt(0.0),
            NanRows::Keep => keys.eq(0),
            _ => total.eq(0.0),
        };
        (!is_dropped).select(1.like(total) / total, 0)
    }
}

fn power_of_two(exponent: Val<'_>) -> Val<'_> {
    exponent.on_gpu(GpuOp::Exp2, Scalar::F32)
}

/// A factor for each of a thread's queries.
pub(super) struct Decay<'b>(Vec<Val<'b>>);

impl<'b> Decay<'b> {
    pub fn of(&self, sums: Sums<'b>) -> Sums<'b> {
        let of_query = |(sums, &decay): (Vec<Val<'b>>, &Val<'b>)| {
            sums.into_iter().map(|sum| sum * decay).collect()
        };
        sums.into_iter().zip(&self.0).map(of_query).collect()
    }
}

/// What a thread knows of one of its queries.
struct Query<'b> {
    peak: Variable<'b>,
    /// The sum of this thread's own weights.
    total: Variable<'b>,
}

pub(super) struct Weights<'e, 'b> {
    pub scorer: &'e Engine<'e, 'b>,
    softmax: Softmax<'b>,
    queries: Vec<Query<'b>>,
}

impl<'e, 'b> Weights<'e, 'b> {
    pub fn new(scorer: &'e Engine<'e, 'b>, softmax: Softmax<'b>) -> Self {
        let cx = scorer.cx;
        let float = |number| cx.b.variable(cx.b.float(Scalar::F32, number));
        let query = |_| Query { peak: float(f64::NEG_INFINITY), total: float(0.0) };
        let queries = scorer.rows.positions().map(query).collect();
        Self { scorer, softmax, queries }
    }

    /// Turns scores into weights. The earlier sums have to decay to match.
    pub fn of(&self, mut scores: Sums<'b>) -> (Sums<'b>, Decay<'b>) {
        let mut decays = Vec::new();
        for (query, scores) in izip!(&self.queries, &mut scores) {
            // A NaN is passed over here, and reaches the sums through its own weight.
            let old = query.peak.get();
            let greater = Val::greatest_number;
            let own = scores.iter().copied().fold(old, greater);
            let new = self.scorer.row_mates().combine_in_warp(own, greater);
            let shift = Softmax::shift(new);
            let scale = self.softmax.scale;
            let weight = |score: Val<'b>| match self.scorer.format.dtype {
                DType::F16 => power_of_two((score - shift).mul_add(scale, F16_LIFT)),
                _ => power_of_two((score - shift) * scale),
            };

            let decay = self.softmax.decay(old, new);
            query.peak.set(new);
            query.total.set(
                scores.iter().fold(query.total.get() * decay, |sum, &score| sum + weight(score)),
            );
            for score in scores.iter_mut() {
                *score = self.softmax.scrubbed(weight(*score));
            }
            decays.push(decay);
        }
        (scores, Decay(decays))
    }

    /// The peak and the total of each of this thread's queries.
    pub fn states(&self) -> Vec<[Val<'b>; 2]> {
        let state = |query: &Query<'b>| {
            let total = self.scorer.row_mates().combine_in_warp(query.total.get(), |a, b| a + b);
            [query.peak.get(), total]
        };
        self.queries.iter().map(state).collect()
    }
}
