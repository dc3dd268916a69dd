//! Attention's online softmax. Each query keeps the greatest score so far, and its sums are scaled
//! down whenever that rises.

use itertools::{Itertools, iproduct, izip};
use opweld_ir::kernel::{GpuOp, MmaFormat, Operand, Scalar, Val, Variable};
use opweld_ir::{DType, NanRows, Value};

use super::engine::{Engine, Sums};
use super::format::Format;
use super::shared::SharedTile;
use crate::schedule::Task;

/// Weights in f16 are scaled up by two to this power, so that small ones do not vanish.
const F16_LIFT: f64 = 15.0;

/// How the weights are given to the second product.
#[derive(Clone, Copy)]
pub(super) struct Rounding {
    pub format: Format,
    /// Whether each is the sum of two half floats, since no policy lets it be rounded to one.
    pub is_split: bool,
}

impl Rounding {
    pub fn of(task: Task, attention: Value) -> Self {
        let node = task.body.node(attention);
        let allowed = task.fast_math.weight_digits;
        // Two half floats are enough only for a result that is one.
        if allowed.is_none() && node.ty.dtype == DType::F32 {
            return Self { format: Format::plain(DType::F32), is_split: false };
        }
        let format = match Format::of(task, &node.args[..3]) {
            codes if codes.bytes() == 1 => {
                Format { dtype: DType::BF16, mma: Some(MmaFormat::Bf16) }
            }
            format => format,
        };
        Self { format, is_split: allowed.is_none_or(|allowed| digits(format) < allowed) }
    }

    fn parts(self, weights: Val<'_>) -> Vec<Val<'_>> {
        if !self.is_split {
            return vec![weights];
        }
        // Both parts are positive, or an infinite value would give NaN.
        let dropped = f32::MANTISSA_DIGITS - digits(self.format);
        let below = (weights * (1.0 - 2f64.powi(-12))).bits(Scalar::I32);
        let high = (below & (-1_i64 << dropped)).bits(Scalar::F32);
        vec![high, weights - high]
    }
}

/// The significant bits that a tensor core's format has at least.
fn digits(format: Format) -> u32 {
    if format.dtype == DType::BF16 { 8 } else { 11 }
}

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

    /// What sums are multiplied by when the peak rises from `old` to `new`.
    pub fn decay(self, old: Val<'b>, new: Val<'b>) -> Val<'b> {
        self.scrubbed(power_of_two((old - Self::shift(new)) * self.scale))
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

/// What a thread knows of one of its queries.
struct Query<'b> {
    peak: Variable<'b>,
    /// The sum of this thread's own weights.
    total: Variable<'b>,
}

pub(super) struct Weights<'e, 'b> {
    scorer: &'e Engine<'e, 'b>,
    rounding: Rounding,
    softmax: Softmax<'b>,
    queries: Vec<Query<'b>>,
    /// Half floats' scores are already where tensor cores want them, and any others go through this.
    shared: Option<SharedTile<'b>>,
}

impl<'e, 'b> Weights<'e, 'b> {
    pub fn new(scorer: &'e Engine<'e, 'b>, rounding: Rounding, softmax: Softmax<'b>) -> Self {
        let Engine { cx, format, tiling, .. } = *scorer;
        let float = |number| cx.b.variable(cx.b.float(Scalar::F32, number));
        let query = |_| Query { peak: float(f64::NEG_INFINITY), total: float(0.0) };
        let queries = scorer.rows.positions().map(query).collect();
        let shared = if format.bytes() != 2 {
            Some(SharedTile::new(cx, format.stored(), [tiling.rows, tiling.columns], true, 1))
        } else {
            None
        };
        Self { scorer, rounding, softmax, queries, shared }
    }

    /// Turns scores into weights, and makes the earlier sums decay to match.
    pub fn of(&self, mut scores: Sums<'b>, sums: &mut Sums<'b>) -> Sums<'b> {
        for (query, scores, sums) in izip!(&self.queries, &mut scores, sums) {
            // A NaN is passed over here, and reaches the sums through its own weight.
            let old = query.peak.get();
            let greater = Val::greatest_number;
            let own = scores.iter().copied().fold(old, greater);
            let new = self.scorer.row_mates().combine_in_warp(own, greater);
            let shift = Softmax::shift(new);
            let scale = self.softmax.scale;
            let weight = |score: Val<'b>| match self.rounding.format.dtype {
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
            for sum in sums.iter_mut() {
                *sum = *sum * decay;
            }
        }
        scores
    }

    pub fn add_values(
        &self,
        adder: &Engine<'_, 'b>,
        mut sums: Sums<'b>,
        weights: Sums<'b>,
        values: SharedTile<'b>,
    ) -> Sums<'b> {
        let Engine { cx, format, rows, columns, .. } = *self.scorer;
        let Some(shared) = self.shared else {
            let fragment = |part: usize, number: usize, step: usize| {
                let word = |(down, along): (usize, usize)| {
                    let pair =
                        Val::vector(&weights[2 * number + down][4 * step + 2 * along..][..2]);
                    format.encode(self.rounding.parts(pair)[part]).packed(Scalar::I32)
                };
                Val::vector(&[(0, 0), (1, 0), (0, 1), (1, 1)].map(word))
            };
            for step in 0..adder.steps(values) {
                let lefts =
                    iproduct!(0..=usize::from(self.rounding.is_split), 0..weights.len() / 2)
                        .map(|(part, number)| fragment(part, number, step as usize));
                adder.add_products(&mut sums, &lefts.collect_vec(), values, step);
            }
            return sums;
        };
        let run = columns.run as usize;
        for (row, weights) in rows.positions().zip(weights) {
            for (column, weights) in columns.positions().step_by(run).zip(weights.chunks(run)) {
                shared.at(row, column).store(format.encode(Val::vector(weights)));
            }
        }
        cx.b.barrier();
        adder.multiply(sums, &[shared, values], &|| ())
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
