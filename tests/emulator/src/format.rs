//! Floating-point formats. Every value of each is an f64, so one rounding routine serves them all.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent: u32,
    mantissa: u32,
    specials: Specials,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Specials {
    Ieee,
    /// No infinity, and all ones for NaN.
    Nan,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    NearestAway,
    Zero,
    Down,
    Up,
}

/// A real number, as the nearest f64 and a number with the sign of what that leaves out.
#[derive(Clone, Copy)]
pub struct Real {
    pub nearest: f64,
    pub rest: f64,
}

impl Rounding {
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    fn shrinks(self, value: f64) -> bool {
        self == Self::Zero || self == if value < 0.0 { Self::Up } else { Self::Down }
    }
}

impl From<f64> for Real {
    fn from(nearest: f64) -> Self {
        Self { nearest, rest: 0.0 }
    }
}

impl Real {
    pub fn integer(value: i128) -> Self {
        let nearest = value as f64;
        Self { nearest, rest: (value - nearest as i128) as f64 }
    }

    pub fn sum(a: f64, b: f64, rounding: Rounding) -> Self {
        let nearest = if rounding == Rounding::Down { -(-a - b) } else { a + b };
        let share = nearest - a;
        Self { nearest, rest: (a - (nearest - share)) + (b - share) }
    }

    /// An f64 from which rounding to `format` gives what rounding the real number would.
    pub fn for_rounding(self, format: Format, rounding: Rounding) -> f64 {
        let Self { nearest, rest } = self;
        if rest == 0.0 || !rest.is_finite() {
            return nearest;
        }
        let other = if rest > 0.0 { nearest.next_up() } else { nearest.next_down() };
        let take_other = match rounding {
            // Rounding to odd leaves a mark of inexactness below every narrower format's bits.
            _ if format != Format::F64 => nearest.to_bits() & 1 == 0,
            Rounding::Nearest | Rounding::NearestAway => false,
            _ => rounding.shrinks(nearest) == (other.abs() < nearest.abs()),
        };
        if take_other { other } else { nearest }
    }
}

pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

pub fn exponent_of(value: f64) -> i32 {
    (value.to_bits() >> 52 & 0x7ff) as i32 - 1023
}

impl Format {
    pub const F64: Self = Self { exponent: 11, mantissa: 52, specials: Specials::Ieee };
    pub const F32: Self = Self { exponent: 8, mantissa: 23, specials: Specials::Ieee };
    pub const TF32: Self = Self { exponent: 8, mantissa: 10, specials: Specials::Ieee };
    pub const F16: Self = Self { exponent: 5, mantissa: 10, specials: Specials::Ieee };
    pub const BF16: Self = Self { exponent: 8, mantissa: 7, specials: Specials::Ieee };
    pub const E5M2: Self = Self { exponent: 5, mantissa: 2, specials: Specials::Ieee };
    pub const E4M3: Self = Self { exponent: 4, mantissa: 3, specials: Specials::Nan };
    pub const E2M1: Self = Self { exponent: 2, mantissa: 1, specials: Specials::None };

    pub fn bits(self) -> u32 {
        1 + self.exponent + self.mantissa
    }

    pub fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    /// The code of the largest finite value.
    fn largest(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.sign() - 1 - (1 << self.mantissa),
            Specials::Nan => self.sign() - 2,
            Specials::None => self.sign() - 1,
        }
    }

    pub fn is_subnormal(self, code: u64) -> bool {
        (1..1 << self.mantissa).contains(&(code & (self.sign() - 1)))
    }

    /// Replaces a subnormal with a zero of its sign.
    pub fn flush(self, code: u64) -> u64 {
        if self.is_subnormal(code) { code & self.sign() } else { code }
    }

    /// The value of the low bits of `code`.
    #[inline]
    pub fn decode(self, code: u64) -> f64 {
        if self == Self::F64 {
            return f64::from_bits(code);
        }
        if self.exponent == 8 {
            return f32::from_bits((code as u32) << (23 - self.mantissa)).into();
        }
        let magnitude = code & (self.sign() - 1);
        let value = if magnitude <= self.largest() {
            let binade = (magnitude >> self.mantissa).max(1) - 1;
            let quantum = binade as i32 + self.least_exponent() - self.mantissa as i32;
            (magnitude - (binade << self.mantissa)) as i32 as f64 * power_of_two(quantum)
        } else if self.specials == Specials::Ieee && magnitude == self.largest() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if code & self.sign() == 0 { value } else { -value }
    }

    /// NaN becomes the canonical one: all ones but the sign.
    pub fn encode(self, value: f64, rounding: Rounding) -> u64 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        if self == Self::F64 {
            return value.to_bits();
        }
        let sign = if value.is_sign_negative() { self.sign() } else { 0 };
        if value.is_infinite() {
            return sign | (self.largest() + 1).min(self.sign() - 1);
        }
        let exponent = exponent_of(value).max(self.least_exponent());
        let quanta = rounding.to_integer(value * power_of_two(self.mantissa as i32 - exponent));
        let binade = (exponent - self.least_exponent()) as u64;
        let limit = self.largest() + u64::from(!rounding.shrinks(value));
        sign | ((binade << self.mantissa) + quanta.abs() as u64).min(limit).min(self.sign() - 1)
    }

    /// The nearest value to `value` in the finite range, or NaN.
    pub fn saturate(self, value: f64) -> f64 {
        let largest = self.decode(self.largest());
        value.clamp(-largest, largest)
    }
}

/// The value of an E8M0 scale.
pub fn scale(code: u8) -> f64 {
    if code == u8::MAX { f64::NAN } else { power_of_two(i32::from(code) - 127) }
}
