//! The exact remainder of floats, in the kernel IR: long division in f64, with digits so short that
//! nothing rounds.

use super::{Operand, Scalar, UnaryOp, Val};

/// The bits of the quotient that each step finds. It is a multiple of three, and below f64's 53.
const DIGIT_BITS: i64 = 48;

impl<'b> Val<'b> {
    /// C's `fmod`.
    pub fn remainder(self, divisor: Self) -> Self {
        // From the least magnitude of the type to its greatest.
        let binades: i64 = if self.is_single() { 277 } else { 2098 };
        let b = self.builder;
        let dividend = self.to(Scalar::F64);
        let divisor = divisor.to(Scalar::F64).abs();
        let rest = b.variable(dividend.abs().splat(self.lanes().max(divisor.lanes())));
        let is_long = dividend.abs().ge(divisor * 2f64.powi(DIGIT_BITS as i32));
        b.when(is_long.any(), || {
            let digits = binades / DIGIT_BITS;
            b.repeat(0, digits, 1, |step| {
                // The place value can exceed f64, so it is applied in thirds.
                let third = divisor.power_of_two((digits.like(step) - step) * (DIGIT_BITS / 3));
                rest.set(rest.get().less_multiples_of(divisor * third * third * third));
            });
        });
        rest.get().less_multiples_of(divisor).flipped_by(dividend).to(self.scalar())
    }

    /// Both are magnitudes, and their quotient is one digit.
    fn less_multiples_of(self, unit: Self) -> Self {
        let digit = (self / unit).unary(UnaryOp::Floor);
        let rest = (-digit).mul_add(unit, self);
        // The quotient may have been rounded up to a whole number.
        self.lt(unit).select(self, rest.lt(0.0).select(rest + unit, rest))
    }
}
