//! The formats that tensors are quantised to. `docs/quantization.md` defines them.

use serde::{Deserialize, Serialize};

use super::Op;
use crate::{DType, Size};

/// How a tensor is held as narrow codes and the scales that they share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// E4M3 codes, with a power of two for each block of 32.
    Mxfp8,
    #[strum(serialize = "mxfp8_e5m2")]
    Mxfp8E5m2,
    /// E2M1 codes, with a power of two for each block of 32.
    Mxfp4,
    /// E2M1 codes, with an E4M3 scale for each block of 16 and an f32 scale for the tensor.
    Nvfp4,
    /// E4M3 codes, with an f32 scale for the tensor.
    Fp8,
    #[strum(serialize = "fp8_e5m2")]
    Fp8E5m2,
    /// Integer codes, with a scale and a bias for each group.
    Affine4,
    Affine8,
    /// Signed integer codes, with a scale for each group.
    Int4,
    Int8,
}

/// How an MX block's power of two follows from its greatest magnitude.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScaleRule {
    /// The least under which nothing clips.
    #[default]
    Ceil,
    /// The OCP's rule, which looks at the exponent alone.
    Floor,
}

/// One of the tensors that a quantised tensor is held as.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    #[default]
    Codes,
    Scales,
    /// The scales in the tiles of 128 by 4 that tensor cores read.
    SwizzledScales,
    Biases,
    TensorScale,
}

/// A float of eight bits or fewer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Minifloat {
    E4M3,
    E5M2,
    E2M1,
}

impl Minifloat {
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F8E4M3 => Some(Self::E4M3),
            DType::F8E5M2 => Some(Self::E5M2),
            _ => None,
        }
    }

    pub fn bits(self) -> i64 {
        if self == Self::E2M1 { 4 } else { 8 }
    }

    pub fn mantissa_bits(self) -> i64 {
        match self {
            Self::E4M3 => 3,
            Self::E5M2 => 2,
            Self::E2M1 => 1,
        }
    }

    /// That of the least normal number.
    pub fn least_exponent(self) -> i64 {
        2 - (1 << (self.bits() - self.mantissa_bits() - 2))
    }

    pub fn largest(self) -> f32 {
        match self {
            Self::E4M3 => 448.0,
            Self::E5M2 => 57344.0,
            Self::E2M1 => 6.0,
        }
    }
}

impl Format {
    /// What a code is, unless it is an integer.
    pub fn minifloat(self) -> Option<Minifloat> {
        match self {
            Self::Mxfp8 | Self::Fp8 => Some(Minifloat::E4M3),
            Self::Mxfp8E5m2 | Self::Fp8E5m2 => Some(Minifloat::E5M2),
            Self::Mxfp4 | Self::Nvfp4 => Some(Minifloat::E2M1),
            Self::Affine4 | Self::Affine8 | Self::Int4 | Self::Int8 => None,
        }
    }

    pub fn bits(self) -> i64 {
        self.minifloat()
            .map_or(if matches!(self, Self::Affine4 | Self::Int4) { 4 } else { 8 }, Minifloat::bits)
    }

    /// The dtype that holds the codes, the first in its lowest bits.
    pub fn word(self) -> DType {
        match self.minifloat() {
            Some(Minifloat::E4M3) => DType::F8E4M3,
            Some(Minifloat::E5M2) => DType::F8E5M2,
            Some(Minifloat::E2M1) => DType::U8,
            None if self == Self::Int8 => DType::I8,
            None => DType::U32,
        }
    }

    pub fn codes_per_word(self) -> i64 {
        8 * self.word().bytes() as i64 / self.bits()
    }

    pub fn is_mx(self) -> bool {
        matches!(self, Self::Mxfp8 | Self::Mxfp8E5m2 | Self::Mxfp4)
    }

    /// Whether its codes are signed integers, with no bias.
    pub fn is_symmetric(self) -> bool {
        matches!(self, Self::Int4 | Self::Int8)
    }

    /// The operands of `dequantize`, in order.
    pub fn parts(self) -> &'static [Part] {
        match self {
            Self::Mxfp8 | Self::Mxfp8E5m2 | Self::Mxfp4 | Self::Int4 | Self::Int8 => {
                &[Part::Codes, Part::Scales]
            }
            Self::Nvfp4 => &[Part::Codes, Part::Scales, Part::TensorScale],
            Self::Fp8 | Self::Fp8E5m2 => &[Part::Codes, Part::TensorScale],
            Self::Affine4 | Self::Affine8 => &[Part::Codes, Part::Scales, Part::Biases],
        }
    }

    /// How many entries share a scale, unless all do. Only the integer formats heed `group`.
    pub fn block(self, group: Option<i64>) -> Option<i64> {
        match self {
            Self::Mxfp8 | Self::Mxfp8E5m2 | Self::Mxfp4 => Some(32),
            Self::Nvfp4 => Some(16),
            Self::Fp8 | Self::Fp8E5m2 => None,
            Self::Affine4 | Self::Affine8 => Some(group.unwrap_or(64)),
            Self::Int4 | Self::Int8 => Some(group.unwrap_or(32)),
        }
    }
}

/// How a tensor is cut into blocks, and each is quantised.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Blocks {
    pub format: Format,
    pub rule: ScaleRule,
    pub axis: usize,
    /// The entries in a block. The last one may have fewer.
    pub len: i64,
}

impl Blocks {
    /// Those of a `quantize` or a `dequantize` that works block by block.
    pub fn of(op: &Op) -> Option<Self> {
        let (format, rule, axis, group) = match *op {
            Op::Quantize { part: Part::TensorScale, .. } => return None,
            Op::Quantize { format, rule, axis, group, .. } => (format, rule, axis, group),
            Op::Dequantize { format, axis, group, .. } => (format, ScaleRule::Ceil, axis, group),
            _ => return None,
        };
        Some(Self { format, rule, axis, len: format.block(group)? })
    }

    /// The shape of the scales of a tensor of `shape`.
    pub(crate) fn scales_shape(self, shape: &[Size]) -> Vec<Size> {
        let mut shape = shape.to_vec();
        shape[self.axis] = shape[self.axis].ceil_div(self.len);
        shape
    }
}
