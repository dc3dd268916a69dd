//! Finds the patches that Winograd's forms would get wrong.
//!
//! The transforms mix all the pixels of a patch, so each output gets rounding errors from pixels
//! outside its window, and their NaNs. A pixel's *energy* is the sum of the squares of its channels,
//! each times the channel's [gain](crate::analysis::winograd::gains). A patch is *guarded*, and gets direct
//! sums, if its energy is not finite or dwarfs that of one of its windows. That depends on the
//! patch alone, and so not on how threads share the work.

use itertools::Itertools;
use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val, Variable};

use crate::analysis::winograd::{Form, TAPS};
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::sweep::Step;
use crate::schedule::emit::emitter::Emitter;

/// The most energy that a patch may have, over that of its weakest window. The error of F(4x4) is
/// about 1e-6 where that ratio is 4, and grows with its root, so this keeps it under 1e-5.
const MOST_CONTRAST: f64 = 256.0;

/// Measures one patch, a column of pixels at a time, as it is read.
pub(super) struct Meter<'e, 'b> {
    cx: &'e Emitter<'b>,
    gains: Pointer<'b>,
    /// For each pixel of the column, its energy so far, lane by lane.
    pixels: Vec<Variable<'b>>,
    total: Variable<'b>,
    /// For each row of outputs and each column of pixels, the energy that their windows have there.
    strips: Matrix<'b>,
}

impl<'e, 'b> Meter<'e, 'b> {
    pub fn new(cx: &'e Emitter<'b>, form: Form, gains: Pointer<'b>) -> Self {
        let zero = cx.b.float(Scalar::F32, 0.0).splat(cx.lanes);
        Self {
            cx,
            gains,
            pixels: (0..form.points()).map(|_| cx.b.variable(zero)).collect(),
            total: cx.b.variable(zero),
            strips: cx.matrix(Scalar::F32, form.side(), form.points() * cx.lanes as i64),
        }
    }

    /// Counts a vector of channels of each pixel in the column.
    pub fn add(&self, step: &Step<'b>, column: &[Val<'b>]) {
        let gains = self.gains.at(step.first).load_masked(self.cx.lanes, step.tail);
        for (energy, &channels) in self.pixels.iter().zip(column) {
            let mut scaled = channels * gains;
            if let Some(tail) = step.tail {
                scaled = tail.select(scaled, 0.0);
            }
            energy.set(scaled.mul_add(scaled, energy.get()));
        }
    }

    pub fn end_column(&self, x: Val<'b>) {
        let energies = self.pixels.iter().map(|pixel| pixel.get()).collect_vec();
        self.total.set(self.total.get() + sum(&energies));
        for (y, strip) in (0..).zip(energies.windows(TAPS as usize)) {
            self.strip(self.cx.b.index(y), x).store(sum(strip));
        }
        for pixel in &self.pixels {
            pixel.set(self.cx.b.float(Scalar::F32, 0.0));
        }
    }

    /// Whether the patch needs direct sums, given how many of its outputs lie within the result.
    pub fn is_guarded(&self, height: Val<'b>, width: Val<'b>) -> Val<'b> {
        let cx = self.cx;
        let total = self.total.get().fold_lanes(|a, b| a + b);
        let weakest = cx.b.variable(total);
        cx.b.repeat(0, height, 1, |y| {
            cx.b.repeat(0, width, 1, |x| {
                let strips = (0..TAPS).map(|tap| self.strip(y, x + tap).load(cx.lanes));
                let window = sum(&strips.collect_vec()).fold_lanes(|a, b| a + b);
                weakest.set(weakest.get().min(window));
            });
        });
        let is_finite = total.lt(f64::INFINITY);
        let is_even = total.le(weakest.get() * MOST_CONTRAST);
        !(is_finite & is_even)
    }

    fn strip(&self, y: Val<'b>, x: Val<'b>) -> Pointer<'b> {
        self.strips.row(y).at(x * self.cx.lanes as i64)
    }
}

fn sum<'b>(terms: &[Val<'b>]) -> Val<'b> {
    terms[1..].iter().fold(terms[0], |sum, &term| sum + term)
}

/// The guarded patches of a block, by their rows in it.
pub(super) struct Guarded<'b> {
    rows: Pointer<'b>,
    count: Val<'b>,
}

impl<'b> Guarded<'b> {
    /// Those of the first `len` rows whose flags are one. There are never more than `most`.
    pub fn among(cx: &Emitter<'b>, flags: Pointer<'b>, len: Val<'b>, most: &Size) -> Self {
        let rows = cx.scratch(Scalar::I64, most.clone());
        let count = cx.b.variable(cx.b.index(0));
        cx.b.repeat(0, len, 1, |row| {
            // The next row overwrites this one, unless it is counted.
            rows.at(count.get()).store(row);
            count.set(count.get() + flags.at(row).load(1));
        });
        Self { rows, count: count.get() }
    }

    pub fn count(&self) -> Val<'b> {
        self.count
    }

    pub fn row(&self, position: Val<'b>) -> Val<'b> {
        self.rows.at(position).load(1)
    }
}
