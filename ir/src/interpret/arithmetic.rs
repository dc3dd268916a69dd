//! The ops that compute: in f64 or i128, rounded to the result's dtype at the end.

use super::movement::{broadcast, transpose};
use crate::{Binary, DType, Reduction, RunError, Tensor, Unary, checkpoint};

type Result = std::result::Result<Tensor, RunError>;

/// f64 for the float dtypes, and i128 for the rest.
pub(super) trait Wide: Copy + PartialOrd + From<bool> {
    fn read(tensor: &Tensor) -> Vec<Self>;
    fn write(dtype: DType, shape: &[usize], values: &[Self]) -> Result;
    fn range(dtype: DType) -> (Self, Self);
    fn from_count(count: usize) -> Self;
    fn unary(self, op: Unary) -> Self;
    fn arithmetic(self, op: Binary, other: Self) -> Self;

    fn binary(self, op: Binary, other: Self) -> Self {
        let is_nan = self.partial_cmp(&self).is_none();
        match op {
            Binary::Eq => (self == other).into(),
            Binary::Ne => (self != other).into(),
            Binary::Lt => (self < other).into(),
            Binary::Le => (self <= other).into(),
            Binary::Gt => (self > other).into(),
            Binary::Ge => (self >= other).into(),
            Binary::Min if is_nan || self < other => self,
            Binary::Max if is_nan || self > other => self,
            Binary::Min | Binary::Max => other,
            _ => self.arithmetic(op, other),
        }
    }
}

impl Wide for f64 {
    fn read(tensor: &Tensor) -> Vec<Self> {
        tensor.to_f64()
    }

    fn write(dtype: DType, shape: &[usize], values: &[Self]) -> Result {
        Tensor::from_f64(dtype, shape, values)
    }

    fn range(_: DType) -> (Self, Self) {
        (f64::NEG_INFINITY, f64::INFINITY)
    }

    fn from_count(count: usize) -> Self {
        count as f64
    }

    fn unary(self, op: Unary) -> Self {
        match op {
            Unary::Neg => -self,
            Unary::Abs => self.abs(),
            Unary::Floor => self.floor(),
            Unary::Ceil => self.ceil(),
            Unary::Round => self.round_ties_even(),
            Unary::Sqrt => self.sqrt(),
            Unary::Exp => libm::exp(self),
            Unary::Log => libm::log(self),
            Unary::Log1p => libm::log1p(self),
            Unary::Sin => libm::sin(self),
            Unary::Cos => libm::cos(self),
            Unary::Tanh => libm::tanh(self),
            Unary::Erf => libm::erf(self),
            Unary::Erfc => libm::erfc(self),
            Unary::RoundTf32 => {
                let unit = libm::ldexp(1.0, libm::ilogb(self).clamp(-126, 127) - 10);
                (self / unit).round() * unit
            }
            Unary::Not => unreachable!("the type rules refuse `not` of a float"),
        }
    }

    #[inline]
    fn arithmetic(self, op: Binary, other: Self) -> Self {
        match op {
            Binary::Add => self + other,
            Binary::Sub => self - other,
            Binary::Mul => self * other,
            Binary::Div => self / other,
            Binary::Rem => libm::fmod(self, other),
            Binary::Pow => libm::pow(self, other),
            _ => unreachable!("the type rules refuse {op:?} of floats"),
        }
    }
}

impl Wide for i128 {
    fn read(tensor: &Tensor) -> Vec<Self> {
        tensor.to_i128()
    }

    fn write(dtype: DType, shape: &[usize], values: &[Self]) -> Result {
        Tensor::from_i128(dtype, shape, values)
    }

    fn range(dtype: DType) -> (Self, Self) {
        dtype.integer_range()
    }

    fn from_count(count: usize) -> Self {
        count as i128
    }

    fn unary(self, op: Unary) -> Self {
        match op {
            Unary::Neg => -self,
            Unary::Abs => self.abs(),
            Unary::Not => !self,
            _ => unreachable!("the type rules refuse {op:?} of an integer"),
        }
    }

    #[inline]
    fn arithmetic(self, op: Binary, other: Self) -> Self {
        match op {
            Binary::Add => self.wrapping_add(other),
            Binary::Sub => self.wrapping_sub(other),
            Binary::Mul => self.wrapping_mul(other),
            Binary::Div => self / other,
            Binary::Rem => self % other,
            Binary::Pow => integer_power(self, other),
            Binary::And => self & other,
            Binary::Or => self | other,
            Binary::Xor => self ^ other,
            _ => unreachable!("the type rules refuse {op:?} of integers"),
        }
    }
}

/// Right in its low bits, which are all that any dtype keeps.
fn integer_power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let exponent = exponent.unsigned_abs();
    let high =
        base.wrapping_pow(1 << 16).wrapping_pow(1 << 16).wrapping_pow((exponent >> 32) as u32);
    high.wrapping_mul(base.wrapping_pow(exponent as u32))
}

pub(super) fn unary<W: Wide>(op: Unary, x: &Tensor) -> Result {
    let apply = |value: W| match x.dtype() {
        DType::Bool => W::from(value == false.into()),
        _ => value.unary(op),
    };
    W::write(x.dtype(), x.shape(), &W::read(x).into_iter().map(apply).collect::<Vec<_>>())
}

pub(super) fn binary<W: Wide>(
    op: Binary,
    a: &Tensor,
    b: &Tensor,
    dtype: DType,
    shape: &[usize],
) -> Result {
    let a = W::read(&broadcast(a, shape)?);
    let b = W::read(&broadcast(b, shape)?);
    W::write(dtype, shape, &a.into_iter().zip(b).map(|(a, b)| a.binary(op, b)).collect::<Vec<_>>())
}

pub(super) fn reduce<W: Wide>(
    kind: Reduction,
    x: &Tensor,
    axes: &[usize],
    shape: &[usize],
) -> Result {
    let kept = (0..x.shape().len()).filter(|axis| !axes.contains(axis));
    let values = W::read(&transpose(x, &kept.chain(axes.iter().copied()).collect::<Vec<_>>())?);
    let len: usize = axes.iter().map(|&axis| x.shape()[axis]).product();
    let (lowest, highest) = W::range(x.dtype());
    let (op, identity) = match kind {
        Reduction::Sum | Reduction::Mean => (Binary::Add, false.into()),
        Reduction::Prod => (Binary::Mul, true.into()),
        Reduction::Min => (Binary::Min, highest),
        Reduction::Max => (Binary::Max, lowest),
    };
    let results = (0..shape.iter().product()).map(|row: usize| {
        let total = values[row * len..][..len]
            .iter()
            .fold(identity, |total, &value| total.binary(op, value));
        if kind == Reduction::Mean { total.binary(Binary::Div, W::from_count(len)) } else { total }
    });
    W::write(x.dtype(), shape, &results.collect::<Vec<_>>())
}

pub(super) fn matmul<W: Wide>(a: &Tensor, b: &Tensor, shape: &[usize]) -> Result {
    let a_is_matrix = a.shape().len() > 1;
    let b_is_matrix = b.shape().len() > 1;
    let batch = &shape[..shape.len() - usize::from(a_is_matrix) - usize::from(b_is_matrix)];
    let m = if a_is_matrix { shape[batch.len()] } else { 1 };
    let n = if b_is_matrix { shape[shape.len() - 1] } else { 1 };
    let k = a.shape()[a.shape().len() - 1];
    let b = if b_is_matrix { b.clone() } else { b.reshaped(&[k, 1])? };
    let left = W::read(&broadcast(a, &[batch, &[m, k]].concat())?);
    let right = W::read(&broadcast(&b, &[batch, &[k, n]].concat())?);

    let mut sums = vec![W::from(false); shape.iter().product()];
    for (row, sums) in sums.chunks_exact_mut(n.max(1)).enumerate() {
        checkpoint();
        for inner in 0..k {
            let factor = left[row * k + inner];
            for (sum, &value) in sums.iter_mut().zip(&right[(row / m * k + inner) * n..]) {
                *sum = sum.arithmetic(Binary::Add, factor.arithmetic(Binary::Mul, value));
            }
        }
    }
    W::write(a.dtype(), shape, &sums)
}
