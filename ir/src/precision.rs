//! The policies, which say how a contraction's operands are rounded.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::VariantNames;

/// How the two operands of a product are rounded. Sums are made in f32, or exactly.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantNames,
    strum::VariantArray,
)]
#[serde(try_from = "String", into = "String")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// Not at all.
    #[default]
    Fp32,
    /// To 10 bits of mantissa, ties away from zero.
    Tf32,
    /// To bf16.
    Bf32,
    /// To E4M3, with one scale for each operand.
    Fp8,
    /// To E4M3, with a power of two for each block of 32 along the contraction axis.
    Mxfp8,
    /// The same with the OCP's rule for the scales, under which the largest values may clip.
    Mxfp8Floor,
    Mxfp8E5m2,
    Mxfp8E5m2Floor,
    /// To signed bytes: weights with a scale for each output channel, and activations for each block of 32.
    Int8,
}

/// A name that is not a policy's.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("expected a precision policy, one of {all}, but found `{0}`{hint}", all = Precision::VARIANTS.join(", "), hint = self.hint())]
pub struct UnknownPrecision(String);

impl UnknownPrecision {
    /// For a name that other tools have, "; " and its spelling here. Otherwise it is empty.
    pub fn hint(&self) -> &'static str {
        match &*self.0.to_ascii_lowercase() {
            "bf16" | "bfloat16" => "; bf16 operands with f32 sums are spelt `bf32` here",
            "f32" | "float32" => "; that is spelt `fp32` here",
            "f16" | "fp16" | "float16" => "; `tf32` has the mantissa of f16, and `bf32` its size",
            "int4" => "; for 4-bit weights use `--quantize int4`",
            _ => "",
        }
    }
}

impl Precision {
    /// Every policy, in the order above.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;
}

impl FromStr for Precision {
    type Err = UnknownPrecision;

    /// In any letter case.
    fn from_str(name: &str) -> Result<Self, UnknownPrecision> {
        let position = Self::VARIANTS.iter().position(|known| known.eq_ignore_ascii_case(name));
        position.map(|position| Self::ALL[position]).ok_or_else(|| UnknownPrecision(name.into()))
    }
}

impl TryFrom<String> for Precision {
    type Error = UnknownPrecision;

    fn try_from(name: String) -> Result<Self, UnknownPrecision> {
        name.parse()
    }
}

impl From<Precision> for String {
    fn from(precision: Precision) -> Self {
        precision.to_string()
    }
}
