//! The element types that the IR lacks. Within a model their values are held in a wider dtype.

use opweld_ir::Binary::{Ge, Gt, Lt, Max, Min, Ne, Rem};
use opweld_ir::Unary::{Abs, Round};
use opweld_ir::{DType, Op, Tensor, Value};

use crate::builder::Builder;
use crate::error::Result;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Narrow {
    Integer {
        bits: usize,
        is_signed: bool,
    },
    /// A sign, an exponent and a mantissa, with no infinity. In 8 bits, -0 stands for NaN.
    Float {
        exponent: usize,
        mantissa: usize,
        bias: i32,
    },
    /// E8M0: a power of two.
    Scale,
}

impl Narrow {
    pub fn of(code: i64) -> Option<Self> {
        Some(match code {
            18 => Self::Float { exponent: 4, mantissa: 3, bias: 8 },
            20 => Self::Float { exponent: 5, mantissa: 2, bias: 16 },
            21 | 22 => Self::Integer { bits: 4, is_signed: code == 22 },
            23 => Self::Float { exponent: 2, mantissa: 1, bias: 1 },
            24 => Self::Scale,
            25 | 26 => Self::Integer { bits: 2, is_signed: code == 26 },
            _ => return None,
        })
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Float { exponent, mantissa, .. } => 1 + exponent + mantissa,
            Self::Scale => 8,
        }
    }

    pub fn held_as(self) -> DType {
        match self {
            Self::Integer { is_signed: true, .. } => DType::I8,
            Self::Integer { .. } => DType::U8,
            _ => DType::F32,
        }
    }

    fn value(self, code: u8) -> f64 {
        let sign = 1 << (self.bits() - 1);
        match self {
            Self::Integer { is_signed: true, .. } if code >= sign => {
                f64::from(code) - 2.0 * f64::from(sign)
            }
            Self::Integer { .. } => code.into(),
            Self::Scale if code == u8::MAX => f64::NAN,
            Self::Scale => 2f64.powi(i32::from(code) - 127),
            Self::Float { .. } if code == 0x80 => f64::NAN,
            Self::Float { mantissa, bias, .. } => {
                let exponent = i32::from((code & (sign - 1)) >> mantissa);
                let digits = code % (1 << mantissa) + (u8::from(exponent > 0) << mantissa);
                let magnitude =
                    f64::from(digits) * 2f64.powi(exponent.max(1) - bias - mantissa as i32);
                if code >= sign { -magnitude } else { magnitude }
            }
        }
    }

    /// The least and the greatest value.
    pub fn range(self) -> (f64, f64) {
        let values = (0..=u8::MAX >> (8 - self.bits())).map(|code| self.value(code));
        (values.clone().fold(f64::INFINITY, f64::min), values.fold(0.0, f64::max))
    }

    /// The first element of a byte is in its low bits.
    pub fn unpacked(self, bytes: &[u8], shape: &[usize]) -> Result<Tensor, String> {
        let bits = self.bits();
        let expected = shape.iter().fold(bits, |bits, &size| bits.saturating_mul(size)).div_ceil(8);
        if bytes.len() != expected {
            return Err(format!(
                "{shape:?} elements of {bits} bits take {expected} bytes, but found {}",
                bytes.len()
            ));
        }
        let dtype = self.held_as();
        let table = Vec::from_iter(
            (0..=u8::MAX >> (8 - bits)).map(|code| Tensor::scalar(dtype, self.value(code))),
        );
        let filled = Tensor::filled(dtype, shape, |data| {
            for (position, element) in data.chunks_exact_mut(dtype.bytes()).enumerate() {
                let code =
                    usize::from(bytes[position * bits / 8] >> (position * bits % 8)) % table.len();
                element.copy_from_slice(table[code].bytes());
            }
        });
        filled.map_err(|error| error.to_string())
    }

    /// What a cast makes of `x`. An integer keeps its low bits, and a float is rounded to nearest even.
    pub fn cast(self, g: &mut Builder, x: Value, saturates: bool) -> Result<Value> {
        let (least, most) = self.range();
        let held = match self {
            Self::Integer { bits, .. } => {
                let span = f64::from(1 << bits);
                let x = g.cast(x, DType::I64)?;
                g.formula([x], |[x]| {
                    (((x - least).binary(Rem, span) + span).binary(Rem, span) + least)
                        .cast(self.held_as())
                })?
            }
            Self::Float { mantissa, bias, .. } => {
                let x = g.cast(x, DType::F32)?;
                g.formula([x], |[x]| {
                    let bounded = x.binary(Min, 2.0 * most).binary(Max, 2.0 * least);
                    let step = power_below(bounded).binary(Max, 2f64.powi(1 - bias))
                        / f64::from(1 << mantissa);
                    let rounded = (bounded / step).map(Round) * step;
                    if saturates || self.bits() < 8 {
                        return rounded.binary(Min, most).binary(Max, least);
                    }
                    rounded.map(Abs).binary(Gt, most).select(f64::NAN, rounded)
                })?
            }
            Self::Scale => {
                let x = g.cast(x, DType::F32)?;
                g.formula([x], |[x]| {
                    let below = power_below(x);
                    let above = x.map(Abs).binary(Gt, below).select(below * 2.0, below);
                    let bounded =
                        x.map(Abs).binary(Lt, least).select(least, above.binary(Min, most));
                    x.binary(Ne, x).select(f64::NAN, x.binary(Ge, most).select(most, bounded))
                })?
            }
        };
        g.mark_narrow(held, self)
    }
}

/// The greatest power of two that is at most an f32's magnitude, or zero for a subnormal.
fn power_below(x: opweld_ir::Formula) -> opweld_ir::Formula {
    let exponent = x
        .map(Op::Bitcast { to: DType::I32 })
        .binary(opweld_ir::Binary::And, f64::from(0x7f80_0000));
    exponent.map(Op::Bitcast { to: DType::F32 })
}
