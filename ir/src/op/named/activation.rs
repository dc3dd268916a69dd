//! Activations and softmax, in forms that neither overflow nor cancel.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::{Expansion, Result};
use crate::Binary::{Add, Div, Lt, Max, Mul, Sub};
use crate::Unary::{Abs, Erfc, Exp, Log1p, Neg};
use crate::{Op, Reduction, Value};

/// GELU's tanh form is x sigmoid(slope (x + cubic x³)).
pub(crate) const GELU_CUBIC: f64 = 0.044715;

pub(crate) fn gelu_slope() -> f64 {
    2.0 * FRAC_2_PI.sqrt()
}

impl Expansion<'_> {
    /// exp(-|x|), which cannot overflow.
    fn decay(&mut self, x: Value) -> Result {
        let magnitude = self.apply(Abs, [x])?;
        let exponent = self.apply(Neg, [magnitude])?;
        self.apply(Exp, [exponent])
    }

    pub(super) fn sigmoid(&mut self, x: Value) -> Result {
        let decay = self.decay(x)?;
        let one = self.number(1.0);
        let negative = self.with_number(Lt, x, 0.0)?;
        let numerator = self.apply(Op::Select, [negative, decay, one])?;
        let denominator = self.apply(Add, [decay, one])?;
        self.apply(Div, [numerator, denominator])
    }

    pub(super) fn gated(&mut self, x: Value, gate: Value) -> Result {
        let gate = self.sigmoid(gate)?;
        self.apply(Mul, [x, gate])
    }

    pub(super) fn softplus(&mut self, x: Value) -> Result {
        let decay = self.decay(x)?;
        let ramp = self.with_number(Max, x, 0.0)?;
        let bend = self.apply(Log1p, [decay])?;
        self.apply(Add, [ramp, bend])
    }

    /// By erfc, because 1 + erf cancels for negative x.
    pub(super) fn gelu(&mut self, x: Value) -> Result {
        let scaled = self.with_number(Mul, x, -FRAC_1_SQRT_2)?;
        let half = self.with_number(Mul, x, 0.5)?;
        let tail = self.apply(Erfc, [scaled])?;
        self.apply(Mul, [half, tail])
    }

    /// By (1 + tanh u) / 2 = sigmoid 2u, for the same reason.
    pub(super) fn gelu_tanh(&mut self, x: Value) -> Result {
        let slope = gelu_slope();
        let square = self.apply(Mul, [x, x])?;
        let cubic = self.with_number(Mul, square, slope * GELU_CUBIC)?;
        let factor = self.with_number(Add, cubic, slope)?;
        let gate = self.apply(Mul, [x, factor])?;
        self.gated(x, gate)
    }

    pub(super) fn softmax(&mut self, x: Value, axis: usize) -> Result {
        let peak = self.reduce(Reduction::Max, x, vec![axis])?;
        let shifted = self.apply(Sub, [x, peak])?;
        let weights = self.apply(Exp, [shifted])?;
        let total = self.reduce(Reduction::Sum, weights, vec![axis])?;
        let scale = self.reciprocal(total)?;
        self.apply(Mul, [weights, scale])
    }
}
