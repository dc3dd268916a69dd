//! Makes the result of one product the left operand of the next, as attention's weights are.

use itertools::{Itertools, iproduct};
use opweld_ir::kernel::{MmaFormat, Scalar, Val};
use opweld_ir::{DType, Value};

use crate::schedule::Task;
use crate::schedule::gpu::product::engine::{Engine, Sums};
use crate::schedule::gpu::product::format::Format;
use crate::schedule::gpu::product::hopper::InFlight;
use crate::schedule::gpu::product::shared::SharedTile;

/// How the weights are given to the second product.
#[derive(Clone, Copy)]
pub(super) struct Rounding {
    pub format: Format,
    /// Whether each is the sum of two numbers of that format, since no policy lets it be rounded to one.
    pub is_split: bool,
}

impl Rounding {
    /// For a kernel whose products take these `matrices`.
    pub fn of(task: Task, matrices: &[Value]) -> Self {
        let allowed = task.fast_math.weight_digits;
        // Two half floats are enough only where the operands are half floats too.
        if allowed.is_none() && task.body.ty(matrices[0]).dtype == DType::F32 {
            return Self { format: Format::plain(DType::F32), is_split: false };
        }
        let format = match Format::of(task, matrices) {
            codes if codes.bytes() == 1 => {
                Format { dtype: DType::BF16, mma: Some(MmaFormat::Bf16) }
            }
            format => format,
        };
        Self { format, is_split: allowed.is_none_or(|allowed| digits(format) < allowed) }
    }

    /// The same for the gradients of weights, which may be beyond the range of f16.
    pub fn with_any_range(self) -> Self {
        if self.format.dtype != DType::F16 {
            return self;
        }
        Self { format: Format { dtype: DType::F32, mma: Some(MmaFormat::Tf32) }, ..self }
    }

    fn parts(self, weights: Val<'_>) -> Vec<Val<'_>> {
        if !self.is_split {
            return vec![weights];
        }
        // Both parts have the same sign, or an infinite value would give NaN.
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

pub(super) struct Chain<'e, 'b> {
    scorer: &'e Engine<'e, 'b>,
    rounding: Rounding,
    /// Half floats' scores are already where tensor cores want them, and any others go through this.
    shared: Option<SharedTile<'b>>,
}

impl<'e, 'b> Chain<'e, 'b> {
    pub fn new(scorer: &'e Engine<'e, 'b>, rounding: Rounding) -> Self {
        let Engine { cx, format, tiling, .. } = *scorer;
        let shared = if format.bytes() != 2 {
            Some(SharedTile::new(cx, format.stored(), [tiling.rows, tiling.columns], true, 1))
        } else {
            None
        };
        Self { scorer, rounding, shared }
    }

    /// One part of half floats' weights, for one fragment of rows and one step along the keys.
    fn fragment(&self, weights: &Sums<'b>, part: usize, number: usize, step: usize) -> Val<'b> {
        let word = |(down, along): (usize, usize)| {
            let pair = Val::vector(&weights[2 * number + down][4 * step + 2 * along..][..2]);
            self.scorer.format.encode(self.rounding.parts(pair)[part]).packed(Scalar::I32)
        };
        Val::vector(&[(0, 0), (1, 0), (0, 1), (1, 1)].map(word))
    }

    /// The left operands of a warpgroup's products: one for each part of the weights.
    pub fn words(&self, weights: &Sums<'b>) -> Vec<Val<'b>> {
        let of_part = |part| {
            let steps = 0..weights[0].len() / 4;
            Val::vector(&steps.map(|step| self.fragment(weights, part, 0, step)).collect_vec())
        };
        (0..=usize::from(self.rounding.is_split)).map(of_part).collect()
    }

    /// Starts those products.
    pub fn start(
        adder: &Engine<'_, 'b>,
        sums: &Sums<'b>,
        words: &[Val<'b>],
        values: SharedTile<'b>,
    ) -> InFlight<'b> {
        let start = |sums, &words| adder.start_from_registers(sums, words, values);
        words.iter().fold(InFlight::of(sums), start)
    }

    /// Waits until all threads are done with the last product's weights, if they share them.
    pub fn make_room(&self) {
        if self.shared.is_some() {
            self.scorer.cx.b.barrier();
        }
    }

    /// Adds `weights` times `values`. No thread may still be in the last such product.
    pub fn add_product(
        &self,
        adder: &Engine<'_, 'b>,
        mut sums: Sums<'b>,
        weights: Sums<'b>,
        values: SharedTile<'b>,
    ) -> Sums<'b> {
        let Engine { cx, format, rows, columns, .. } = *self.scorer;
        if adder.is_of_warpgroups {
            return Self::start(adder, &sums, &self.words(&weights), values).awaited(0);
        }
        let Some(shared) = self.shared else {
            for step in 0..adder.steps(values) {
                let lefts =
                    iproduct!(0..=usize::from(self.rounding.is_split), 0..weights.len() / 2)
                        .map(|(part, number)| self.fragment(&weights, part, number, step as usize));
                adder.add_products(&mut sums, &lefts.collect_vec(), values, step);
            }
            return sums;
        };
        let run = columns.run as usize;
        for part in 0..=usize::from(self.rounding.is_split) {
            if part > 0 {
                cx.b.barrier();
            }
            for (row, weights) in rows.positions().zip(&weights) {
                for (column, weights) in columns.positions().step_by(run).zip(weights.chunks(run)) {
                    let own = self.rounding.parts(Val::vector(weights))[part];
                    shared.at(row, column).store(format.encode(own));
                }
            }
            cx.b.barrier();
            sums = adder.multiply(sums, &[shared, values], &|| ());
        }
        sums
    }
}
