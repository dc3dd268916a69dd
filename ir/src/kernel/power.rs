//! Powers of floats and of integers, in the kernel IR.
//!
//! `exp(y log x)` magnifies the error of the logarithm by up to 745, so it is computed in twice the
//! precision of the result: f32 in f64, and f64 in pairs. A power that the type can hold is exact.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::{Add, Mul};

use super::math::{LN_2_REST, factorial};
use super::{Operand, Scalar, UnaryOp, Val};

/// What the f64 nearest to 2/3 leaves over.
const TWO_THIRDS_REST: f64 = f64::EPSILON / 6.0;

/// The exponential of anything further from zero is 0 or infinite in f64.
const EXP_RANGE: f64 = 750.0;

impl<'b> Val<'b> {
    /// Of floats, with C's special cases.
    pub fn pow(self, exponent: Self) -> Self {
        let x = self.to(Scalar::F64);
        let y = exponent.to(Scalar::F64);
        let magnitude =
            if self.is_single() { (y * x.abs().log()).exp() } else { precise_power(x.abs(), y) };
        let is_whole = |y: Self| y.unary(UnaryOp::Floor).eq(y);
        let signed = (is_whole(y) & !is_whole(y * 0.5)).select(magnitude.flipped_by(x), magnitude);
        let complex = x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !is_whole(y);
        let is_one = y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & y.abs().eq(f64::INFINITY));
        is_one.select(1.like(x), complex.select(f64::NAN.like(x), signed)).to(self.scalar())
    }

    /// Of integers, with an unsigned exponent: a square and a product for each of its bits.
    pub fn wrapping_pow(self, exponent: Self) -> Self {
        let b = self.builder;
        let lanes = self.lanes().max(exponent.lanes());
        let product = b.variable(1.like(self).splat(lanes));
        let square = b.variable(self);
        let bits = b.variable(exponent);
        // Most exponents are small, so a byte of them that is zero in every lane is passed over.
        b.repeat(0, self.scalar().bytes() as i64, 1, |_| {
            b.when(bits.get().ne(0).any(), || {
                b.repeat(0, 8, 1, |_| {
                    let is_odd = (bits.get() & 1).ne(0);
                    product.set(product.get() * is_odd.select(square.get(), 1));
                    square.set(square.get() * square.get());
                    bits.set(bits.get().shift_right_unsigned(1));
                });
            });
        });
        product.get()
    }

    /// The same for an exponent that is known now.
    pub fn wrapping_pow_by(self, exponent: u64) -> Self {
        match exponent {
            0 => 1.like(self),
            1 => self,
            _ if exponent % 2 == 1 => self * self.wrapping_pow_by(exponent - 1),
            _ => (self * self).wrapping_pow_by(exponent / 2),
        }
    }
}

/// x^y in f64, for an x that is not negative.
fn precise_power<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let log = Pair::log(x);
    let is_ordinary = x.gt(0.0) & x.lt(f64::INFINITY);
    // Zero, infinity and NaN are their own logarithms, but for the first.
    let rough = y * is_ordinary.select(log.high, x.eq(0.0).select(f64::NEG_INFINITY.like(x), x));
    let beyond = rough.lt(0.0).select(0.like(x), rough * f64::INFINITY);
    rough.abs().lt(EXP_RANGE).select((log * Pair::from(y)).exp(), beyond)
}

/// A number held as the sum of two f64, the second far smaller than the first.
#[derive(Clone, Copy)]
struct Pair<'b> {
    high: Val<'b>,
    low: Val<'b>,
}

impl<'b> Pair<'b> {
    /// `a + b`, with its rounding error (Knuth's two-sum).
    fn sum(a: Val<'b>, b: Val<'b>) -> Self {
        let high = a + b;
        let taken = high - a;
        Self { high, low: (a - (high - taken)) + (b - taken) }
    }

    fn constant(high: f64, low: f64, like: Val<'b>) -> Self {
        Self { high: high.like(like), low: low.like(like) }
    }

    /// log(2^n (1 + f)) = n log 2 + 2 (s + s³/3 + s⁵/5 + ...), where s = f / (2 + f).
    fn log(x: Val<'b>) -> Self {
        let (n, f) = x.binade();
        let divisor = Self::sum(f, 2.like(x));
        let high = f / divisor.high;
        let rest = (-high).mul_add(divisor.high, f) - high * divisor.low;
        let s = Self { high, low: rest / divisor.high };
        let square = s * s;
        let cube = square * s;
        // The later terms are below 2^-12 of the first, so one f64 holds them well enough.
        let series = square.high.polynomial((2..14).map(|k| 2.0 / f64::from(2 * k + 1)));
        let tail = Self::from(cube.high * square.high * series);
        let fraction = (s + s) + (cube * Self::constant(2.0 / 3.0, TWO_THIRDS_REST, x) + tail);
        Self::from(n) * Self::constant(LN_2, LN_2_REST, x) + fraction
    }

    /// exp(n log 2 + r) = 2^n (1 + r + r²/2 + ...), rounded once.
    fn exp(self) -> Val<'b> {
        let (n, bits) = self.high.nearest_product(LOG2_E, 0);
        let r = Self::sum(n.mul_add(-LN_2, self.high), n.mul_add(-LN_2_REST, self.low));
        let curve = r.high.polynomial((2..15).map(|n| 1.0 / factorial(n)));
        let line = Self::sum(1.like(n), r.high);
        let rest = curve.mul_add(r.high * r.high, r.low.mul_add(line.high, line.low));
        // Two steps reach the subnormals and infinity.
        let half = bits >> 1;
        (line.high + rest) * n.power_of_two(half) * n.power_of_two(bits - half)
    }
}

impl<'b> From<Val<'b>> for Pair<'b> {
    fn from(high: Val<'b>) -> Self {
        Self { high, low: 0.like(high) }
    }
}

impl Add for Pair<'_> {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        let Self { high, low } = Self::sum(self.high, other.high);
        Self::sum(high, low + (self.low + other.low))
    }
}

impl Mul for Pair<'_> {
    type Output = Self;
    fn mul(self, other: Self) -> Self {
        let high = self.high * other.high;
        let lost = self.high.mul_add(other.high, -high);
        Self { high, low: self.high.mul_add(other.low, self.low.mul_add(other.high, lost)) }
    }
}
