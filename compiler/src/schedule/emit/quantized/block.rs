//! The arithmetic of one block, whichever way the lanes lie.

use opweld_ir::kernel::{Operand, Scalar, UnaryOp, Val};
use opweld_ir::{Binary, Blocks, DType, Format, Minifloat, Part, ScaleRule};

use super::minifloat;
use crate::schedule::emit::scalar;

/// The scale byte of an MX block that has a NaN or an infinity.
const NOT_FINITE: i64 = 255;

/// The bits of 2^-127, which is subnormal.
const LEAST_POWER: i64 = 0x40_0000;

/// What a block's scale follows from is the greatest of each of these over its entries.
pub fn measures(format: Format, x: Val<'_>) -> Vec<Val<'_>> {
    match format {
        Format::Affine4 | Format::Affine8 | Format::Int4 => vec![x, -x],
        // As integers, magnitudes keep their order and NaN is greatest.
        _ => vec![x.bits(Scalar::I32) & 0x7fff_ffff],
    }
}

pub fn greater<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    if a.scalar().is_float() { scalar::binary(Binary::Max, a, b, DType::F32) } else { a.max(b) }
}

/// How a block's entries become codes.
pub struct Encoder<'b> {
    format: Format,
    /// As registers hold them.
    scale: Val<'b>,
    bias: Val<'b>,
    /// What entries are multiplied by, if their codes are minifloats.
    factor: Val<'b>,
}

impl<'b> Encoder<'b> {
    pub fn new(blocks: Blocks, greatest: &[Val<'b>], tensor_scale: Option<Val<'b>>) -> Self {
        match (blocks.format.minifloat(), tensor_scale) {
            (Some(kind), None) => Self::mx(blocks, kind, greatest[0]),
            (Some(_), Some(scale)) => Self::nvfp4(greatest[0].bits(Scalar::F32), scale),
            (None, _) if blocks.format.is_symmetric() => Self::symmetric(blocks.format, greatest),
            (None, _) => Self::affine(blocks.format, -greatest[1], greatest[0]),
        }
    }

    fn mx(Blocks { format, rule, .. }: Blocks, kind: Minifloat, amax: Val<'b>) -> Self {
        let byte = match rule {
            ScaleRule::Floor => ((amax >> 23) - i64::from((kind.largest() as u32).ilog2())).max(0),
            _ => {
                let wanted =
                    (amax.bits(Scalar::F32) * f64::from(1.0 / kind.largest())).bits(Scalar::I32);
                wanted.gt(LEAST_POWER).select((wanted + 0x7f_ffff) >> 23, 0)
            }
        };
        let is_finite = amax.lt(i64::from(f32::INFINITY.to_bits()));
        let factor = is_finite.select(((254.like(byte) - byte) << 23).bits(Scalar::F32), f64::NAN);
        Self {
            format,
            scale: is_finite.select(byte, NOT_FINITE).to(Scalar::I8),
            bias: factor,
            factor,
        }
    }

    fn nvfp4(amax: Val<'b>, tensor_scale: Val<'b>) -> Self {
        let wanted = amax / f64::from(Minifloat::E2M1.largest()) / tensor_scale;
        let wanted = wanted.max(1.0 / 64.0).min(f64::from(Minifloat::E4M3.largest()));
        let scale = scalar::round(wanted, DType::F8E4M3);
        Self {
            format: Format::Nvfp4,
            scale,
            bias: scale,
            factor: 1.0.like(scale) / tensor_scale / scale,
        }
    }

    fn affine(format: Format, min: Val<'b>, max: Val<'b>) -> Self {
        let step = ((max - min) / levels(format)).max(1e-7);
        let from_min = min.abs().gt(max.abs());
        let edge = from_min.select(min, max);
        let step = from_min.select(step, -step);
        let steps = (edge / step).unary(UnaryOp::RoundEven);
        let scale = steps.ne(0).select(edge / steps, step);
        let bias = steps.ne(0).select(edge, 0);
        Self { format, scale, bias, factor: scale }
    }

    fn symmetric(format: Format, greatest: &[Val<'b>]) -> Self {
        let scale = match *greatest {
            [above, below] => below.ge(above).select(below.abs() / 8.0, above / -8.0),
            _ => greatest[0].bits(Scalar::F32) / 127.0,
        };
        Self { format, scale, bias: scale, factor: scale }
    }

    /// The block's scale or its bias, as `dtype` is stored.
    pub fn stored(&self, part: Part, dtype: DType) -> Val<'b> {
        scalar::encode(if part == Part::Biases { self.bias } else { self.scale }, dtype)
    }

    /// An i8.
    pub fn code(&self, x: Val<'b>) -> Val<'b> {
        match self.format.minifloat() {
            Some(kind) => minifloat::saturated_code(x * self.factor, kind),
            None if self.format.is_symmetric() => {
                let (least, most) =
                    if self.format == Format::Int8 { (-127.0, 127.0) } else { (-8.0, 7.0) };
                let steps = x / self.scale;
                let steps = (!steps.is_nan()).select(steps.max(least).min(most), 0);
                // Adding this rounds it, and leaves the integer in the last byte.
                let code = (steps + f64::from(3 << 22)).bits(Scalar::I32).to(Scalar::I8);
                if self.format == Format::Int8 { code } else { code & 0xf }
            }
            None => {
                let steps = ((x - self.bias) / self.scale).unary(UnaryOp::RoundEven);
                let steps = steps.gt(0).select(steps.min(levels(self.format)), 0);
                // The integer comes to lie in the last byte.
                (steps + f64::from(1 << 23)).bits(Scalar::I32).to(Scalar::I8)
            }
        }
    }
}

fn levels(format: Format) -> f64 {
    f64::from((1 << format.bits()) - 1)
}

/// What a format multiplies its codes by, from the scales that it has, as registers hold them.
pub fn multiplier<'b>(
    format: Format,
    scale: Option<Val<'b>>,
    tensor_scale: Option<Val<'b>>,
) -> Val<'b> {
    match (scale, tensor_scale) {
        (Some(byte), _) if format.is_mx() => {
            let byte = scalar::cast(byte, DType::U8, DType::I32);
            byte.ne(NOT_FINITE).select((byte << 23).max(LEAST_POWER).bits(Scalar::F32), f64::NAN)
        }
        (Some(scale), Some(tensor_scale)) => scale * tensor_scale,
        (Some(scale), None) => scale,
        (None, Some(tensor_scale)) => 1.0.like(tensor_scale) / tensor_scale,
        (None, None) => unreachable!("every format has a scale"),
    }
}

/// The value of a code, once that is a number.
pub fn decoded<'b>(
    number: Val<'b>,
    multiplier: Val<'b>,
    bias: Option<Val<'b>>,
    to: DType,
) -> Val<'b> {
    scalar::round(
        bias.map_or_else(|| number * multiplier, |bias| number.mul_add(multiplier, bias)),
        to,
    )
}

/// Two codes to a byte, the first in its low half.
pub fn nibbles(codes: Val<'_>) -> Val<'_> {
    let every_other = |first| codes.shuffle(codes, (first..codes.lanes()).step_by(2));
    every_other(0) | (every_other(1) << 4)
}
