//! The choices within an op: which operator, which reduction, which mode.

use serde::{Deserialize, Serialize};

use super::Op;

/// An elementwise op of one operand, whose type the result has.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Unary {
    Neg,
    Abs,
    Not,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Exp,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Erfc,
    /// To 10 bits of mantissa, ties away from zero.
    RoundTf32,
}

/// An elementwise op of two operands, which have one dtype and broadcast. Comparisons give bool.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round toward zero, and fail the call when divided by zero.
    Div,
    /// Of integers it is exact but for wrapping, and a negative exponent truncates it.
    Pow,
    Min,
    Max,
    And,
    Or,
    Xor,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    /// What a quotient rounded toward zero leaves over, exactly. Integers fail as in `Div`.
    Rem,
}

/// A function of floats that is a formula in the primitives.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Elementary {
    Expm1,
    Tan,
    Asin,
    Acos,
    Atan,
    /// `(y, x)`
    Atan2,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
}

/// How `Op::Reduce` combines elements. A NaN among them makes `Min` and `Max` NaN.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", prefix = "reduce_")]
#[non_exhaustive]
pub enum Reduction {
    Sum,
    Mean,
    Prod,
    Min,
    Max,
}

/// What a pad adds. For the entries `a b c`, each mode shows two more before them.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum PadMode {
    /// The fill, which is zero unless it is given.
    #[default]
    Constant,
    /// `c b`
    Reflect,
    /// `a a`
    Replicate,
    /// `b c`
    Circular,
    /// `b a`
    Symmetric,
}

/// What a scatter does with an entry and its update.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Update {
    #[default]
    Set,
    Add,
    Mul,
    Min,
    Max,
}

impl Update {
    /// What combines the two, unless the update replaces the entry.
    pub fn op(self) -> Option<Binary> {
        match self {
            Self::Set => None,
            Self::Add => Some(Binary::Add),
            Self::Mul => Some(Binary::Mul),
            Self::Min => Some(Binary::Min),
            Self::Max => Some(Binary::Max),
        }
    }
}

/// What attention does with a row whose softmax is NaN.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NanRows {
    /// A row whose scores are all `-inf` has zero weights. Other NaNs stay.
    #[default]
    ZeroMasked,
    /// Every such row has zero weights, whatever made it NaN.
    ZeroAll,
    Keep,
}

impl Binary {
    pub(crate) fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }
}

impl From<Unary> for Op {
    fn from(op: Unary) -> Self {
        Self::Unary(op)
    }
}

impl From<Binary> for Op {
    fn from(op: Binary) -> Self {
        Self::Binary(op)
    }
}

impl From<Elementary> for Op {
    fn from(op: Elementary) -> Self {
        Self::Elementary(op)
    }
}
