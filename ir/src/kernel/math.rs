//! Elementary functions of f32 and f64, and the narrow float formats, in the kernel IR.
//!
//! The f32 polynomials are minimax fits of the relative error over the ranges given with them. The
//! f64 ones are Taylor series, which are longer than they need be.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::{Conversion, GpuOp, Operand, Scalar, Val};

/// What the f64 nearest to ln 2 leaves over.
pub(super) const LN_2_REST: f64 = 2.3190468138462996e-17;

/// (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2.
const EXP: [f64; 5] = [0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814602];

/// erf(x) / x, in x², for |x| <= 0.75.
const ERF: [f64; 6] =
    [FRAC_2_SQRT_PI, -0.3761262, 0.11283377, -0.026834628, 0.00511435, -0.00067495427];

/// erfc(x) exp(x²) / t, in t = 3 / (3 + x), for 0 <= x <= 10.2.
const ERFC: [f64; 8] = [
    0.18815671,
    0.18616083,
    0.19386284,
    0.08072432,
    0.33931413,
    -0.26621196,
    0.40309128,
    -0.12509832,
];

/// The layout of a float type.
struct Format {
    integer: Scalar,
    mantissa: i64,
    bias: i64,
    /// ln 2 as a float and what that leaves over.
    ln_2: (f64, f64),
}

pub(super) fn factorial(n: u32) -> f64 {
    (1..=n).map(f64::from).product()
}

impl<'b> Val<'b> {
    pub(super) fn is_single(self) -> bool {
        self.scalar() == Scalar::F32
    }

    fn format(self) -> Format {
        const SHORT: f64 = LN_2 as f32 as f64;
        if self.is_single() {
            Format { integer: Scalar::I32, mantissa: 23, bias: 127, ln_2: (SHORT, LN_2 - SHORT) }
        } else {
            Format { integer: Scalar::I64, mantissa: 52, bias: 1023, ln_2: (LN_2, LN_2_REST) }
        }
    }

    /// Coefficients from the constant term up.
    pub(super) fn polynomial(
        self,
        coefficients: impl IntoIterator<Item = f64, IntoIter: DoubleEndedIterator>,
    ) -> Self {
        let terms = coefficients.into_iter().rev().map(|coefficient| coefficient.like(self));
        terms.reduce(|sum, coefficient| sum.mul_add(self, coefficient)).unwrap_or(0.like(self))
    }

    /// `self`, negated where `source` has its sign bit set.
    pub(super) fn flipped_by(self, source: Self) -> Self {
        let integer = self.format().integer;
        let sign = source.bits(integer) & (-0.0).like(source).bits(integer);
        (self.bits(integer) ^ sign).bits(self.scalar())
    }

    /// `(n + offset, p)` such that exp(self) = 2^n (1 + p), the first in the low bits of an integer.
    fn exp_parts(self, offset: i64) -> (Self, Self) {
        let (n, bits) = self.nearest_product(LOG2_E, offset);
        let ln_2 = self.format().ln_2;
        (bits, n.mul_add(-ln_2.1, n.mul_add(-ln_2.0, self)).exp_m1_of_small())
    }

    /// `(2^(n + headroom), p)` likewise, if the first is a normal number.
    fn exp_as_product(self, headroom: i64) -> (Self, Self) {
        let Format { mantissa, bias, .. } = self.format();
        let (exponent, p) = self.exp_parts(bias + headroom);
        ((exponent << mantissa).bits(self.scalar()), p)
    }

    /// The integer nearest to `self * factor`: as a float, and plus `offset` in the low bits of an integer.
    pub(super) fn nearest_product(self, factor: impl Operand<'b>, offset: i64) -> (Self, Self) {
        let Format { integer, mantissa, .. } = self.format();
        // Adding this leaves no room for a fraction in the mantissa.
        let rounder = ((3i64 << (mantissa - 1)) + offset).like(self);
        let shifted = self.mul_add(factor, rounder);
        (shifted - rounder, shifted.bits(integer))
    }

    /// exp(self) - 1, for |self| <= ln(2) / 2.
    fn exp_m1_of_small(self) -> Self {
        let curve = if self.is_single() {
            self.polynomial(EXP)
        } else {
            self.polynomial((2..15).map(|n| 1.0 / factorial(n)))
        };
        curve.mul_add(self * self, self)
    }

    /// 2^n for the n in the low bits of `n`, if that is a normal number of the type of `self`.
    pub(super) fn power_of_two(self, n: Self) -> Self {
        let Format { mantissa, bias, .. } = self.format();
        ((n + bias) << mantissa).bits(self.scalar())
    }

    pub fn exp(self) -> Self {
        let Format { mantissa, bias, .. } = self.format();
        // Underflow is slow on many CPUs, and masks make it common, so it is never computed.
        let vanishes = self.lt(-(bias + mantissa) as f64 * LN_2);
        let (n, p) = vanishes.select(0.like(self), self.min((bias + 2) as f64 * LN_2)).exp_parts(0);
        // Two steps reach the subnormals and infinity.
        let half = n >> 1;
        let scale = self.power_of_two(half);
        vanishes.select(0.like(self), p.mul_add(scale, scale) * self.power_of_two(n - half))
    }

    /// exp of a number that is at most zero.
    pub fn exp_of_nonpositive(self) -> Self {
        let Format { mantissa, bias, .. } = self.format();
        // The exponent is raised until the last product, which reaches the subnormals.
        let headroom = mantissa + 8;
        let vanishes = self.lt(-(bias + mantissa) as f64 * LN_2);
        let (scale, p) = vanishes.select(0.like(self), self).exp_as_product(headroom);
        vanishes.select(0.like(self), p.mul_add(scale, scale) * 2f64.powi(-headroom as i32))
    }

    /// The same, or zero if that would be near the subnormals.
    pub fn normal_exp_of_nonpositive(self) -> Self {
        let Format { mantissa, bias, .. } = self.format();
        let vanishes = self.lt((mantissa + 2 - bias) as f64 * LN_2);
        let (scale, p) = vanishes.select(0.like(self), self).exp_as_product(0);
        vanishes.select(0.like(self), p.mul_add(scale, scale))
    }

    pub fn tanh(self) -> Self {
        let (scale, p) = (self.abs().min(20.0) * 2.0).exp_as_product(0);
        let grown = p.mul_add(scale, scale - 1.0);
        (grown / (grown + 2.0)).flipped_by(self)
    }

    /// `(n, f)` such that a positive `self` is 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    pub(super) fn binade(self) -> (Self, Self) {
        let Format { integer, mantissa, bias, .. } = self.format();
        let subnormal = self.lt(2f64.powi(1 - bias as i32));
        let bits = subnormal.select(self * (1i64 << mantissa), self).bits(integer);
        let n = (bits - FRAC_1_SQRT_2.like(self).bits(integer)) >> mantissa;
        let f = (bits - (n << mantissa)).bits(self.scalar()) - 1.0;
        (subnormal.select(n - mantissa, n).to(Scalar::I32).to(self.scalar()), f)
    }

    pub fn log(self) -> Self {
        let (n, f) = self.binade();
        let ln_2 = self.format().ln_2;
        // log(1 + f) = 2 atanh(s) = f - s (f - tail)
        let s = f / (f + 2.0);
        let terms = 1..if self.is_single() { 5 } else { 11 };
        let tail = s * s * (s * s).polynomial(terms.map(|k| 2.0 / f64::from(2 * k + 1)));
        let log = n.mul_add(ln_2.0, n.mul_add(ln_2.1, s.mul_add(tail - f, f)));
        let special = self
            .eq(0.0)
            .select(f64::NEG_INFINITY.like(self), self.lt(0.0).select(f64::NAN.like(self), self));
        (self.gt(0.0) & self.lt(f64::INFINITY)).select(log, special)
    }

    pub fn log1p(self) -> Self {
        let sum = self + 1.0;
        let lost = (self - (sum - 1.0)) / sum;
        let log = (sum.gt(0.0) & sum.lt(f64::INFINITY)).select(sum.log() + lost, sum.log());
        sum.eq(1.0).select(self, log)
    }

    pub fn erf(self) -> Self {
        let (near, limit) = if self.is_single() {
            (self * (self * self).polynomial(ERF), 0.75)
        } else {
            (self.erf_series(), 1.0)
        };
        self.abs().lt(limit).select(near, (1.like(self) - self.abs().upper_tail()).flipped_by(self))
    }

    pub fn erfc(self) -> Self {
        let tail = self.abs().upper_tail();
        self.lt(0.0).select(2.like(self) - tail, tail)
    }

    /// erfc of a number that is not negative.
    fn upper_tail(self) -> Self {
        if self.is_single() { self.single_upper_tail() } else { self.double_upper_tail() }
    }

    /// GELU's inner loop, so every instruction counts.
    fn single_upper_tail(self) -> Self {
        // The exponent is raised by this much until the last product, which reaches the subnormals.
        const HEADROOM: i32 = 32;
        // With so few bits, its multiples are exact, and x² is never rounded by itself.
        const SHORT_LN_2: f64 = 355.0 / 512.0;
        let vanishes = self.gt(10.06);
        let x = vanishes.select(0.like(self), self);
        let (n, bits) = (x * -LOG2_E).nearest_product(x, x.format().bias + i64::from(HEADROOM));
        let p = n.mul_add(SHORT_LN_2 - LN_2, (-x).mul_add(x, n * -SHORT_LN_2)).exp_m1_of_small();
        let t = 3.like(x) / (x + 3.0);
        let ratio = t * t.polynomial(ERFC.map(|coefficient| coefficient * 2f64.powi(-HEADROOM)));
        vanishes.select(
            0.like(x),
            p.mul_add(ratio, ratio) * (bits << x.format().mantissa).bits(Scalar::F32),
        )
    }

    fn double_upper_tail(self) -> Self {
        let x = self.min(28.0);
        let square = x * x;
        let rounded = (-square).exp();
        let gaussian = rounded.mul_add((-x).mul_add(x, square), rounded);
        // Laplace's continued fraction, from the inside out.
        const DEPTH: i64 = 200;
        let fraction = self.builder.variable(x);
        self.builder.repeat(0, DEPTH, 1, |level| {
            fraction.set(x + (DEPTH.like(level) - level).to(Scalar::F64) * 0.5 / fraction.get());
        });
        x.lt(1.0)
            .select(1.like(x) - x.erf_series(), gaussian * (FRAC_2_SQRT_PI / 2.0) / fraction.get())
    }

    /// For |self| <= 1.
    fn erf_series(self) -> Self {
        let terms = (0..19).map(|k| {
            FRAC_2_SQRT_PI * (-1f64).powi(k as i32) / (factorial(k) * f64::from(2 * k + 1))
        });
        self * (self * self).polynomial(terms)
    }

    /// The bits of the bf16 nearest to an f32.
    pub fn to_bf16(self) -> Self {
        if self.builder.is_for_gpu() {
            return self.on_gpu(GpuOp::ToBf16, Scalar::I16);
        }
        let bits = self.bits(Scalar::I32);
        let rounded = bits + 0x7fff + ((bits >> 16) & 1);
        self.is_nan().select(bits | 0x40_0000, rounded).shift_right_unsigned(16).to(Scalar::I16)
    }

    /// The f32 that the bits of a bf16 stand for.
    pub fn widen_bf16(self) -> Self {
        (self.convert(Conversion::Unsigned, Scalar::I32) << 16).bits(Scalar::F32)
    }
}
