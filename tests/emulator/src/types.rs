//! The types that instructions name.

use crate::format::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub kind: Kind,
    /// Of one element.
    pub bits: u32,
    /// How many elements a register holds, low bits first.
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bits,
    Unsigned,
    Signed,
    Float(Format),
    /// E8M0.
    Scale,
}

pub fn low_bits(count: u32) -> u64 {
    u64::MAX.checked_shr(64 - count).unwrap_or(0)
}

impl Type {
    pub const PREDICATE: Self = Self::untyped(1);
    pub const WORD: Self = Self::untyped(32);

    pub const fn untyped(bits: u32) -> Self {
        Self { kind: Kind::Bits, bits, count: 1 }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (element, count) = name.strip_suffix("x2").map_or((name, 1), |element| (element, 2));
        let float = |format: Format| (Kind::Float(format), format.bits());
        let (kind, bits) = match element {
            "pred" => (Kind::Bits, 1),
            "f64" => float(Format::F64),
            "f32" => float(Format::F32),
            "f16" => float(Format::F16),
            "bf16" => float(Format::BF16),
            "e5m2" => float(Format::E5M2),
            "e4m3" => float(Format::E4M3),
            "e2m1" => float(Format::E2M1),
            "tf32" => (Kind::Float(Format::TF32), 32),
            "ue8m0" => (Kind::Scale, 8),
            _ => {
                let (kind, bits) = element.split_at_checked(1)?;
                let kind = match kind {
                    "b" => Kind::Bits,
                    "u" => Kind::Unsigned,
                    "s" => Kind::Signed,
                    _ => return None,
                };
                (kind, bits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?)
            }
        };
        (bits * count <= 64).then_some(Self { kind, bits, count })
    }

    /// Of the whole register.
    pub fn width(self) -> u32 {
        self.bits * self.count
    }

    pub fn format(self) -> Option<Format> {
        match self.kind {
            Kind::Float(format) => Some(format),
            _ => None,
        }
    }

    pub fn is_signed(self) -> bool {
        self.kind == Kind::Signed
    }

    /// The low bits of `code`, extended to 64 as their sign demands.
    #[inline]
    pub fn extend(self, code: u64) -> u64 {
        let sign = u64::from(self.is_signed()) << (self.bits - 1);
        ((code & low_bits(self.bits)) ^ sign).wrapping_sub(sign)
    }

    #[inline]
    pub fn integer(self, code: u64) -> i128 {
        let extended = self.extend(code);
        if self.is_signed() { (extended as i64).into() } else { extended.into() }
    }

    pub fn clamp(self, value: i128) -> i128 {
        let least = if self.is_signed() { -1 << (self.bits - 1) } else { 0 };
        value.clamp(least, least + i128::from(low_bits(self.bits)))
    }

    #[inline]
    pub fn element(self, code: u64, index: u32) -> u64 {
        code >> (index * self.bits) & low_bits(self.bits)
    }

    /// Applies `f` to each element of packed operands.
    #[inline]
    pub fn each<const N: usize>(self, codes: [u64; N], f: impl Fn([u64; N]) -> u64) -> u64 {
        (0..self.count).fold(0, |packed, index| {
            let result = f(codes.map(|code| self.element(code, index)));
            packed | (result & low_bits(self.bits)) << (index * self.bits)
        })
    }
}
