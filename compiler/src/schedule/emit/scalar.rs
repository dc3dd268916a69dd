//! The elementwise primitives in the kernel IR. Half floats are held as f32 and rounded after each op.

use opweld_ir::kernel::{BinaryOp, Builder, Comparison, Conversion, Operand, Scalar, UnaryOp, Val};
use opweld_ir::{Binary, DType, Minifloat, Tensor, Unary};

use super::quantized::minifloat;

/// The type of an element in memory.
pub(crate) fn stored_as(dtype: DType) -> Scalar {
    match dtype {
        DType::F32 => Scalar::F32,
        DType::F64 => Scalar::F64,
        _ => Scalar::integer(dtype.bytes()),
    }
}

/// The type of an element in a register.
pub(crate) fn held_as(dtype: DType) -> Scalar {
    if dtype == DType::Bool { Scalar::Bool } else { stored_as(dtype.widened()) }
}

pub(crate) fn decode(stored: Val<'_>, dtype: DType) -> Val<'_> {
    match dtype {
        DType::Bool => stored.ne(0),
        DType::F16 => stored.bits(Scalar::F16).to(Scalar::F32),
        DType::BF16 => stored.widen_bf16(),
        _ if let Some(kind) = Minifloat::of(dtype) => minifloat::value(stored, kind),
        _ => stored,
    }
}

pub(crate) fn encode(held: Val<'_>, dtype: DType) -> Val<'_> {
    match dtype {
        DType::Bool => held.convert(Conversion::Unsigned, Scalar::I8),
        DType::F16 => held.to(Scalar::F16).bits(Scalar::I16),
        DType::BF16 => held.to_bf16(),
        _ if let Some(kind) = Minifloat::of(dtype) => minifloat::code(held, kind),
        _ => held,
    }
}

/// A result of any wider type as a value of `dtype`.
pub(crate) fn round(exact: Val<'_>, dtype: DType) -> Val<'_> {
    let held = exact.to(held_as(dtype));
    if dtype == dtype.widened() { held } else { decode(encode(held, dtype), dtype) }
}

/// The first element of `tensor`.
pub(crate) fn constant<'b>(b: &'b Builder, tensor: &Tensor) -> Val<'b> {
    match held_as(tensor.dtype()) {
        scalar if scalar.is_float() => b.float(scalar, tensor.to_f64()[0]),
        scalar => b.integer(scalar, tensor.to_i128()[0] as i64),
    }
}

pub(crate) fn cast(x: Val<'_>, from: DType, to: DType) -> Val<'_> {
    let integer = if from.is_float() { to } else { from };
    let conversion = if integer.is_float() || integer.is_signed_integer() {
        Conversion::Signed
    } else {
        Conversion::Unsigned
    };
    if to == DType::Bool { x.ne(0) } else { round(x.convert(conversion, held_as(to)), to) }
}

pub(crate) fn unary(op: Unary, x: Val<'_>, dtype: DType) -> Val<'_> {
    let exact = match op {
        Unary::Neg => -x,
        Unary::Abs if dtype.is_float() => x.abs(),
        Unary::Abs => less(x, 0.like(x), dtype).select(-x, x),
        Unary::Not => !x,
        Unary::Floor => x.unary(UnaryOp::Floor),
        Unary::Ceil => x.unary(UnaryOp::Ceil),
        Unary::Round => x.unary(UnaryOp::RoundEven),
        Unary::Sqrt => x.unary(UnaryOp::Sqrt),
        Unary::Exp => x.exp(),
        Unary::Log => x.log(),
        Unary::Log1p => x.log1p(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => x.erf(),
        Unary::Erfc => x.erfc(),
        Unary::RoundTf32 => {
            x.is_nan().select(x, ((x.bits(Scalar::I32) + 0x1000) & !0x1fff).bits(Scalar::F32))
        }
        _ => unreachable!("{op:?} has no lowering"),
    };
    round(exact, dtype)
}

/// `dtype` is that of the operands.
pub(crate) fn binary<'b>(op: Binary, a: Val<'b>, b: Val<'b>, dtype: DType) -> Val<'b> {
    let or_nan = |keeps_a: Val<'b>| if dtype.is_float() { keeps_a | a.is_nan() } else { keeps_a };
    let at_most = |a: Val<'b>, b| if dtype.is_float() { a.le(b) } else { !less(b, a, dtype) };
    match op {
        Binary::Add => round(a + b, dtype),
        Binary::Sub => round(a - b, dtype),
        Binary::Mul => round(a * b, dtype),
        Binary::Div if dtype.is_float() => round(a / b, dtype),
        Binary::Div => quotient(a, b, dtype),
        Binary::Rem if dtype.is_float() => a.remainder(b),
        Binary::Rem => a - quotient(a, b, dtype) * b,
        Binary::Pow if dtype.is_float() => round(a.pow(b), dtype),
        Binary::Pow => integer_power(a, b, dtype),
        Binary::Min => or_nan(less(a, b, dtype)).select(a, b),
        Binary::Max => or_nan(less(b, a, dtype)).select(a, b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::Eq => a.eq(b),
        Binary::Ne => a.ne(b),
        Binary::Lt => less(a, b, dtype),
        Binary::Gt => less(b, a, dtype),
        Binary::Le => at_most(a, b),
        Binary::Ge => at_most(b, a),
        _ => unreachable!("{op:?} has no lowering"),
    }
}

/// A minimum or maximum with a constant, which needs no test for NaN.
pub(crate) fn bounded<'b>(op: Binary, x: Val<'b>, bound: f64) -> Option<Val<'b>> {
    match op {
        _ if bound.is_nan() => None,
        // Of two zeros, the second is the result.
        Binary::Max if bound == 0.0 => Some(x.le(bound).select(bound.like(x), x)),
        Binary::Max => Some(x.max(bound)),
        Binary::Min if bound != 0.0 => Some(x.min(bound)),
        _ => None,
    }
}

/// A power that a few multiplications give: exactly for integers, and for floats to within two
/// roundings, special cases included.
pub(crate) fn constant_power<'b>(x: Val<'b>, exponent: &Tensor) -> Option<Val<'b>> {
    let dtype = exponent.dtype();
    if dtype.is_integer() {
        return Some(x.wrapping_pow_by(exponent.to_i128()[0].try_into().ok()?));
    }
    let exact = match exponent.to_f64()[0] {
        1.0 => x,
        2.0 => x * x,
        3.0 => x * x * x,
        // In f64 the products are exact enough to round once, and overflow only if the result does.
        n if x.scalar() == Scalar::F32 && n.fract() == 0.0 && (1.0..=16.0).contains(&n.abs()) => {
            let base = x.to(Scalar::F64);
            let power = (1..n.abs() as i64).fold(base, |power, _| power * base);
            if n > 0.0 { power } else { 1.0.like(power) / power }
        }
        _ => return None,
    };
    Some(round(exact, dtype))
}

fn integer_power<'b>(base: Val<'b>, exponent: Val<'b>, dtype: DType) -> Val<'b> {
    let power = base.wrapping_pow(exponent);
    if !dtype.is_signed_integer() {
        return power;
    }
    // Only 1 and -1 have a whole reciprocal, and their powers depend on the lowest bit alone.
    let is_fraction = exponent.lt(0) & base.ne(1) & base.ne(-1);
    is_fraction.select(0.like(power), power)
}

fn less<'b>(a: Val<'b>, b: Val<'b>, dtype: DType) -> Val<'b> {
    a.compare(
        if dtype.is_float() || dtype.is_signed_integer() {
            Comparison::Lt
        } else {
            Comparison::LtUnsigned
        },
        b,
    )
}

/// The processor traps on a divisor of zero, and of -1 under the least integer. The first fails the
/// call, so any result will do.
fn quotient<'b>(a: Val<'b>, b: Val<'b>, dtype: DType) -> Val<'b> {
    let one = 1.like(b);
    if dtype.is_signed_integer() {
        b.eq(-1).select(-a, a / (b.eq(0) | b.eq(-1)).select(one, b))
    } else {
        a.binary(BinaryOp::DivUnsigned, b.eq(0).select(one, b))
    }
}
