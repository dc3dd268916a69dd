//! The numbers that the codes of a minifloat stand for, and the nearest code to a number.

use crate::Minifloat;

/// The code of every NaN in eight bits.
const NAN: u8 = 0x7f;

const E5M2_INFINITY: u8 = 0x7c;

/// `exponent` is that of a normal f32.
fn power_of_two(exponent: i64) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

impl Minifloat {
    fn sign_bit(self) -> u8 {
        1 << (self.bits() - 1)
    }

    pub(super) fn value(self, code: u8) -> f32 {
        let magnitude = code & (self.sign_bit() - 1);
        let mantissa_bits = self.mantissa_bits();
        // The subnormals and the first binade have the same spacing.
        let binade = (i64::from(magnitude) >> mantissa_bits).max(1) - 1;
        let units = i64::from(magnitude) - (binade << mantissa_bits);
        let value = match (self, magnitude) {
            (Self::E4M3, NAN) => f32::NAN,
            (Self::E5M2, E5M2_INFINITY) => f32::INFINITY,
            (Self::E5M2, E5M2_INFINITY..) => f32::NAN,
            _ => units as f32 * power_of_two(binade + self.least_exponent() - mantissa_bits),
        };
        if code & self.sign_bit() == 0 { value } else { -value }
    }

    /// Ties go to the even code. What is too large becomes the last code that the format has: NaN,
    /// infinity or 6. NaN has no sign, and in E2M1 is 6.
    pub(super) fn code(self, x: f32) -> u8 {
        let last = if self == Self::E5M2 { E5M2_INFINITY } else { self.sign_bit() - 1 };
        if x.is_nan() {
            return self.sign_bit() - 1;
        }
        let exponent = (i64::from(x.abs().to_bits() >> 23) - 127).clamp(self.least_exponent(), 16);
        let units = (x.abs() * power_of_two(self.mantissa_bits() - exponent)).round_ties_even();
        let earlier = (exponent - self.least_exponent()) << self.mantissa_bits();
        let magnitude = (earlier as f32 + units).min(last.into()) as u8;
        if x.is_sign_negative() { magnitude | self.sign_bit() } else { magnitude }
    }

    /// The same, but what is too large becomes the largest number.
    pub(super) fn saturated_code(self, x: f32) -> u8 {
        self.code(x.clamp(-self.largest(), self.largest()))
    }
}
