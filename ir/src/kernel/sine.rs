//! Sine and cosine, right for any argument.
//!
//! An argument is reduced to a whole number of quarter turns and a rest of at most π/4, whose sine
//! and cosine are short series. An f32 uses no f64, which most GPUs are slow at.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, FRAC_PI_4};

use super::math::factorial;
use super::{Operand, Scalar, UnaryOp, Val};

/// The fraction 2 / π in base 2^24.
const TWO_OVER_PI: [u32; 48] = [
    0xa2f983, 0x6e4e44, 0x1529fc, 0x2757d1, 0xf534dd, 0xc0db62, 0x95993c, 0x439041, 0xfe5163,
    0xabdebb, 0xc561b7, 0x246e3a, 0x424dd2, 0xe00649, 0x2eea09, 0xd1921c, 0xfe1deb, 0x1cb129,
    0xa73ee8, 0x8235f5, 0x2ebb44, 0x84e99c, 0x7026b4, 0x5f7e41, 0x3991d6, 0x398353, 0x39f49c,
    0x845f8b, 0xbdf928, 0x3b1ff8, 0x97ffde, 0x05980f, 0xef2f11, 0x8b5a0a, 0x6d1f6d, 0x367ecf,
    0x27cb09, 0xb74f46, 0x3f669e, 0x5fea2d, 0x7527ba, 0xc7ebe5, 0xf17b3d, 0x0739f7, 0x8a5292,
    0xea6bfb, 0x5fb11f, 0x8d5d08,
];

/// π/2 as the sum of three f32.
const HALF_PI: [f64; 3] = [1.5707963705062866, -4.371138828673793e-8, -1.7151245100058819e-15];

/// Up to here, the 72 bits of those leave a rest that is right to its last bit.
const LARGEST_NEAR: f64 = (1 << 17) as f64;

/// A number as quarter turns, and a rest of `high + low` radians.
struct Reduced<'b> {
    quarters: Val<'b>,
    high: Val<'b>,
    low: Val<'b>,
}

/// The coefficients of (-1)^k x^k / (2k + first)!, for `k` in `powers`.
fn taylor(first: u32, powers: std::ops::Range<u32>) -> impl DoubleEndedIterator<Item = f64> {
    powers.map(move |k| (-1f64).powi(k as i32) / factorial(2 * k + first))
}

/// The 64 bits of 2 / π from bit `first` on, where bit 0 is the one after the point.
fn bits_of_two_over_pi(first: i64) -> i64 {
    let bit = |number: i64| match usize::try_from(number) {
        Ok(number) => i64::from(TWO_OVER_PI[number / 24] >> (23 - number % 24) & 1),
        Err(_) => 0,
    };
    (first..first + 64).fold(0, |bits, number| bits << 1 | bit(number))
}

impl<'b> Val<'b> {
    pub fn sin(self) -> Self {
        self.abs().sine_after(0).flipped_by(self)
    }

    pub fn cos(self) -> Self {
        self.abs().sine_after(1)
    }

    /// sin(self + more * π/2), of a number that is not negative.
    fn sine_after(self, more: i64) -> Self {
        let (quarters, sine, cosine) =
            if self.is_single() { self.single_parts() } else { self.double_parts() };
        let quadrant = quarters + more;
        let value = (quadrant & 1).eq(0).select(sine, cosine);
        (quadrant & 2).eq(0).select(value, -value)
    }

    /// Its quarter turns, and the sine and cosine of the rest.
    fn single_parts(self) -> (Self, Self, Self) {
        let Reduced { quarters, high, low } = self.reduced();
        let square = high * high;
        // 1 - high²/2, and what rounding that has lost.
        let half = high * -0.5;
        let head = half.mul_add(high, 1.0);
        let lost = half.mul_add(high, 1.like(head) - head);
        let sine_tail = (high * square).mul_add(square.polynomial(taylor(1, 1..5)), low * head);
        let cosine_tail = (square * square).mul_add(square.polynomial(taylor(0, 2..6)), lost);
        (quarters, high + sine_tail, head + (-high).mul_add(low, cosine_tail))
    }

    fn reduced(self) -> Reduced<'b> {
        let b = self.builder;
        let near = self.reduced_near();
        let [quarters, high, low] = [near.quarters, near.high, near.low].map(|own| b.variable(own));
        let is_far = self.gt(LARGEST_NEAR) & self.lt(f64::INFINITY);
        // Reading it back keeps the long way inside the branch.
        let argument = b.variable(self);
        b.when(is_far.any(), || {
            let far = argument.get().reduced_far();
            quarters.set(is_far.select(far.quarters, quarters.get()));
            high.set(is_far.select(far.high, high.get()));
            low.set(is_far.select(far.low, low.get()));
        });
        Reduced { quarters: quarters.get(), high: high.get(), low: low.get() }
    }

    /// Cody and Waite's way: the multiple of π/2 is taken off in three steps.
    fn reduced_near(self) -> Reduced<'b> {
        let (turns, quarters) = self.nearest_product(FRAC_2_PI, 0);
        let exact = turns.mul_add(-HALF_PI[0], self);
        let second = turns * HALF_PI[1];
        let high = exact - second;
        let lost = (exact - high - second) - turns.mul_add(HALF_PI[1], -second);
        Reduced { quarters, high, low: turns.mul_add(-HALF_PI[2], lost) }
    }

    /// Payne and Hanek's way: the mantissa is multiplied by the 96 bits of 2 / π that matter at its
    /// exponent. Earlier ones add whole turns, and later ones too little.
    fn reduced_far(self) -> Reduced<'b> {
        let bits = self.bits(Scalar::I32);
        let mantissa = ((bits & 0x7f_ffff) | 0x80_0000).to(Scalar::I64);
        // The first of those bits, counted from 32 before the point.
        let skipped = (bits >> 23) - 120;
        let word = (skipped >> 5).to(Scalar::I64);
        let shift = (((skipped & 31) + 127) << 23).bits(Scalar::F32).to(Scalar::I64);
        let [first, second, third] = [0, 1, 2].map(|later| {
            let pair = |number: i64| bits_of_two_over_pi(32 * (number + later - 1)).like(word);
            let own = (1..5).fold(pair(0), |own, number| word.eq(number).select(pair(number), own));
            (own * shift).shift_right_unsigned(32) * mantissa
        });
        // Two bits of quarter turns, and 62 of a fraction.
        let turns = (first << 32) + second + third.shift_right_unsigned(32);
        let quarters = (turns + (1_i64 << 61)).shift_right_unsigned(62).to(Scalar::I32);
        let fraction = (turns << 2) >> 2;
        let head = fraction.to(Scalar::F32);
        let tail = (fraction - head.to(Scalar::I64)).to(Scalar::F32);

        let [unit, rest] = [HALF_PI[0], HALF_PI[1]].map(|part| part * 2f64.powi(-62));
        let high = head * unit;
        let low = tail.mul_add(unit, head.mul_add(rest, head.mul_add(unit, -high)));
        Reduced { quarters, high, low }
    }

    /// As [`Self::single_parts`], of an f64.
    fn double_parts(self) -> (Self, Self, Self) {
        let is_small = self.le(FRAC_PI_4);
        let (whole, fraction) = is_small.select(1.like(self), self).quarter_turns();
        let rest = is_small.select(self, fraction * FRAC_PI_2);
        let quarters = is_small.select(0.like(self), whole).to(Scalar::I32);
        let series = |first| (rest * rest).polynomial(taylor(first, 0..10));
        (quarters, rest * series(1), series(0))
    }

    /// self * 2/π modulo 4, as an integer and a fraction. Every partial product is exact, and so is
    /// its remainder, which keeps the result accurate however large `self` is.
    fn quarter_turns(self) -> (Self, Self) {
        let nearest = |x: Self| x.unary(UnaryOp::RoundEven);
        let mut scaled = self;
        let [mut whole, mut fraction, mut lost] = [0.like(self); 3];
        for digit in TWO_OVER_PI {
            let digit = f64::from(digit) / f64::from(1 << 24);
            let high = scaled * digit;
            for part in [high, scaled.mul_add(digit, -high)] {
                let part = nearest(part * 0.25).mul_add(-4.0, part);
                let sum = fraction + part;
                let taken = sum - fraction;
                lost = lost + ((fraction - (sum - taken)) + (part - taken));
                whole = whole + nearest(sum);
                fraction = sum - nearest(sum);
            }
            scaled = scaled * 2f64.powi(-24);
        }
        (whole, fraction + lost)
    }
}
