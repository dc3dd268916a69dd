//! Values under construction, and the operators on them.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use super::{
    BinaryOp, Builder, Comparison, Conversion, Dot, Instruction, Reg, Scalar, Ty, UnaryOp,
};

/// A scalar or a vector. Where the two meet, the scalar is splat.
#[derive(Clone, Copy)]
pub struct Val<'b> {
    pub(super) builder: &'b Builder,
    pub(super) reg: Reg,
    pub(super) ty: Ty,
}

/// A value, or a Rust number that takes the type of the value that it meets.
pub trait Operand<'b>: Copy {
    fn like(self, other: Val<'b>) -> Val<'b>;
}

impl<'b> Operand<'b> for Val<'b> {
    fn like(self, _: Val<'b>) -> Val<'b> {
        self
    }
}

impl<'b> Operand<'b> for i64 {
    fn like(self, other: Val<'b>) -> Val<'b> {
        other.builder.integer(other.ty.scalar, self)
    }
}

impl<'b> Operand<'b> for f64 {
    fn like(self, other: Val<'b>) -> Val<'b> {
        other.builder.float(other.ty.scalar, self)
    }
}

impl<'b> Val<'b> {
    pub fn scalar(self) -> Scalar {
        self.ty.scalar
    }

    pub fn lanes(self) -> usize {
        self.ty.lanes
    }

    /// The value of an index or a truth value, if it is a constant.
    pub fn as_integer(self) -> Option<i64> {
        let bits = self.builder.constant_bits(self.reg)?;
        matches!(self.ty.scalar, Scalar::I64 | Scalar::Bool).then_some(bits as i64)
    }

    /// The greatest power of two, up to `most`, that an index is sure to be a multiple of.
    pub fn alignment(self, most: i64) -> i64 {
        1 << self.builder.zeros(self.reg).min(most.ilog2())
    }

    /// A scalar in each of `lanes` lanes. A vector stays as it is.
    pub fn splat(self, lanes: usize) -> Self {
        if self.ty.lanes >= lanes {
            return self;
        }
        debug_assert_eq!(self.ty.lanes, 1);
        let instruction = self
            .builder
            .constant_bits(self.reg)
            .map_or(Instruction::Splat(self.reg), Instruction::Constant);
        self.builder.pure(instruction, Ty { lanes, ..self.ty }, &[self])
    }

    /// An instruction over operands brought to the same number of lanes.
    fn lanewise<const N: usize>(
        scalar: Scalar,
        operands: [Self; N],
        make: impl FnOnce([Reg; N]) -> Instruction,
    ) -> Self {
        let lanes = operands.iter().fold(1, |lanes, operand| operand.ty.lanes.max(lanes));
        let operands = operands.map(|operand| operand.splat(lanes));
        operands[0].builder.pure(
            make(operands.map(|operand| operand.reg)),
            Ty { scalar, lanes },
            &operands,
        )
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        Self::lanewise(self.scalar(), [self], |[x]| Instruction::Unary(op, x))
    }

    pub fn binary(self, op: BinaryOp, other: impl Operand<'b>) -> Self {
        let other = other.like(self);
        debug_assert_eq!(self.scalar(), other.scalar());
        self.folded(op, other).unwrap_or_else(|| {
            Self::lanewise(self.scalar(), [self, other], |[a, b]| Instruction::Binary(op, a, b))
        })
    }

    /// Index arithmetic on known sizes folds away, and with it the loops and branches that it decides.
    fn folded(self, op: BinaryOp, other: Self) -> Option<Self> {
        use BinaryOp::{Add, And, Div, Mul, Or, ShiftRight, Sub, Xor};
        let constant = |value| self.builder.integer(self.scalar(), value);
        let result = match (op, self.as_integer(), other.as_integer()) {
            (Add | Sub | Or, _, Some(0)) | (Mul | Div | And, _, Some(1))
                if op != And || self.scalar() == Scalar::Bool =>
            {
                self
            }
            (Add | Or, Some(0), _) | (Mul, Some(1), _) => other,
            (And, Some(1), _) if self.scalar() == Scalar::Bool => other,
            (Mul | And, Some(0), _) | (Mul | And, _, Some(0)) => constant(0),
            (Add, Some(a), Some(b)) => constant(a.wrapping_add(b)),
            (Sub, Some(a), Some(b)) => constant(a.wrapping_sub(b)),
            (Mul, Some(a), Some(b)) => constant(a.wrapping_mul(b)),
            (Div, Some(a), Some(b)) => constant(a.checked_div(b)?),
            (Xor, Some(a), Some(b)) => constant(a ^ b),
            (ShiftRight, Some(a), Some(b)) => constant(a >> b),
            _ => return None,
        };
        Some(result.splat(self.lanes().max(other.lanes())))
    }

    pub fn compare(self, comparison: Comparison, other: impl Operand<'b>) -> Self {
        let other = other.like(self);
        debug_assert_eq!(self.scalar(), other.scalar());
        let known = self.as_integer().zip(other.as_integer()).map(|(a, b)| match comparison {
            Comparison::Eq => a == b,
            Comparison::Ne => a != b,
            Comparison::Lt => a < b,
            Comparison::Le => a <= b,
            Comparison::LtUnsigned => (a as u64) < b as u64,
            Comparison::LeUnsigned => a as u64 <= b as u64,
        });
        match known {
            Some(holds) => self
                .builder
                .integer(Scalar::Bool, holds.into())
                .splat(self.lanes().max(other.lanes())),
            None => Self::lanewise(Scalar::Bool, [self, other], |[a, b]| {
                Instruction::Compare(comparison, a, b)
            }),
        }
    }

    pub fn eq(self, other: impl Operand<'b>) -> Self {
        self.compare(Comparison::Eq, other)
    }

    pub fn ne(self, other: impl Operand<'b>) -> Self {
        self.compare(Comparison::Ne, other)
    }

    pub fn lt(self, other: impl Operand<'b>) -> Self {
        self.compare(Comparison::Lt, other)
    }

    pub fn le(self, other: impl Operand<'b>) -> Self {
        self.compare(Comparison::Le, other)
    }

    pub fn gt(self, other: impl Operand<'b>) -> Self {
        other.like(self).lt(self)
    }

    pub fn ge(self, other: impl Operand<'b>) -> Self {
        other.like(self).le(self)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// `if self { yes } else { no }` in each lane.
    pub fn select(self, yes: Self, no: impl Operand<'b>) -> Self {
        let no = no.like(yes);
        debug_assert_eq!((self.scalar(), yes.scalar()), (Scalar::Bool, no.scalar()));
        match self.as_integer() {
            Some(holds) => if holds != 0 { yes } else { no }
                .splat(self.lanes().max(yes.lanes()).max(no.lanes())),
            None => Self::lanewise(yes.scalar(), [self, yes, no], |[condition, a, b]| {
                Instruction::Select(condition, a, b)
            }),
        }
    }

    /// The lesser, or `self` if either is NaN.
    pub fn min(self, other: impl Operand<'b>) -> Self {
        self.gt(other).select(other.like(self), self)
    }

    /// The greater, or `self` if either is NaN.
    pub fn max(self, other: impl Operand<'b>) -> Self {
        self.lt(other).select(other.like(self), self)
    }

    pub fn abs(self) -> Self {
        self.unary(UnaryOp::Abs)
    }

    /// `self * factor + addend`, rounded once.
    pub fn mul_add(self, factor: impl Operand<'b>, addend: impl Operand<'b>) -> Self {
        let operands = [self, factor.like(self), addend.like(self)];
        if self.scalar().is_float() {
            Self::lanewise(self.scalar(), operands, |[a, b, c]| Instruction::Fma(a, b, c))
        } else {
            self * factor + addend
        }
    }

    /// See [`Instruction::Dot`].
    pub fn dot(self, kind: Dot, other: Self, addend: Self) -> Self {
        Self::lanewise(addend.scalar(), [self, other, addend], |[a, b, c]| {
            Instruction::Dot(kind, a, b, c)
        })
    }

    pub fn shift_right_unsigned(self, bits: i64) -> Self {
        self.binary(BinaryOp::ShiftRightUnsigned, bits)
    }

    /// The quotient of indices rounded down. A divisor below one counts as one.
    pub fn floor_div(self, divisor: impl Operand<'b>) -> Self {
        let divisor = divisor.like(self).max(1);
        match divisor.as_integer().filter(|divisor| divisor.count_ones() == 1) {
            Some(1) => self,
            Some(power) => self >> i64::from(power.ilog2()),
            None => self.lt(0).select(self - divisor + 1, self) / divisor,
        }
    }

    /// The same for an index that is not negative, which is cheaper.
    pub fn unsigned_div(self, divisor: Self) -> Self {
        match divisor.as_integer() {
            Some(known) if known <= 1 || known.count_ones() == 1 || self.as_integer().is_some() => {
                self.floor_div(divisor)
            }
            _ => self.binary(BinaryOp::DivUnsigned, divisor.max(1)),
        }
    }

    pub fn floor_mod(self, divisor: impl Operand<'b>) -> Self {
        self - self.floor_div(divisor) * divisor.like(self).max(1)
    }

    pub fn ceil_div(self, divisor: impl Operand<'b>) -> Self {
        (self + divisor - 1).floor_div(divisor)
    }

    pub fn convert(self, conversion: Conversion, to: Scalar) -> Self {
        if self.scalar() == to {
            self
        } else {
            Self::lanewise(to, [self], |[x]| Instruction::Convert(conversion, x))
        }
    }

    /// The same number in another type, integers being signed.
    pub fn to(self, scalar: Scalar) -> Self {
        self.convert(Conversion::Signed, scalar)
    }

    /// The same bits as another type.
    pub fn bits(self, scalar: Scalar) -> Self {
        self.convert(Conversion::Bits, scalar)
    }

    pub fn any(self) -> Self {
        self.across_lanes(Instruction::Any(self.reg))
    }

    pub fn lane(self, lane: usize) -> Self {
        self.across_lanes(Instruction::Extract(self.reg, lane))
    }

    fn across_lanes(self, instruction: Instruction) -> Self {
        if self.lanes() == 1 {
            self
        } else {
            self.builder.pure(instruction, Ty { lanes: 1, ..self.ty }, &[self])
        }
    }

    pub fn shuffle(self, other: Self, lanes: impl IntoIterator<Item = usize>) -> Self {
        let lanes: Vec<_> = lanes.into_iter().collect();
        let ty = Ty { lanes: lanes.len(), ..self.ty };
        self.builder.pure(Instruction::Shuffle(self.reg, other.reg, lanes), ty, &[self, other])
    }

    /// Combines all lanes into a scalar, half against half.
    pub fn fold_lanes(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        match self.lanes() {
            1 => self,
            2 => combine(self.lane(0), self.lane(1)),
            lanes => {
                combine(self.shuffle(self, 0..lanes / 2), self.shuffle(self, lanes / 2..lanes))
                    .fold_lanes(combine)
            }
        }
    }

    /// Transposes as many vectors as each has lanes, by zipping halves log2(lanes) times.
    pub fn transpose(mut rows: Vec<Self>) -> Vec<Self> {
        let lanes = rows.len();
        let half = rows.len() / 2;
        for _ in 0..lanes.ilog2() {
            let zip = |row: usize| {
                let picks = (0..lanes).map(|lane| row % 2 * half + lane / 2 + lane % 2 * lanes);
                rows[row / 2].shuffle(rows[row / 2 + half], picks)
            };
            rows = (0..lanes).map(zip).collect();
        }
        rows
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: Operand<'b>> $trait<T> for Val<'b> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Shl shl ShiftLeft, Shr shr ShiftRight);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

impl Neg for Val<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        if self.scalar().is_float() { self.unary(UnaryOp::Neg) } else { 0.like(self) - self }
    }
}

impl Not for Val<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self ^ if self.scalar() == Scalar::Bool { 1 } else { -1 }
    }
}
