//! Remainders, which are exact for floats too.

use itertools::izip;
use opweld_ir::Binary::{Add, And, Div, Eq, Lt, Mul, Ne, Sub, Xor};
use opweld_ir::Unary::{Abs, Floor};
use opweld_ir::{DType, Size, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[("Mod", One(modulo))];

fn modulo(g: &mut Builder, n: &Node) -> Result<Value> {
    let ([a, b], truncates) = (n.inputs()?, n.flag("fmod", false)?);
    if g.dtype(a).is_float() {
        return modulo_of_floats(g, a, b, truncates);
    }
    let quotient = g.binary(Div, a, b)?;
    let multiple = g.binary(Mul, quotient, b)?;
    let rest = g.binary(Sub, a, multiple)?;
    if truncates || !g.dtype(a).is_signed_integer() {
        return Ok(rest);
    }
    match modulo_of_sizes(g, a, b, rest) {
        Some(sizes) => g.materialise(g.ty(rest).clone(), sizes),
        None => with_sign_of_divisor(g, rest, b),
    }
}

/// From the remainder of a quotient rounded toward zero to that of one rounded down.
fn with_sign_of_divisor(g: &mut Builder, rest: Value, b: Value) -> Result<Value> {
    let (rest_negative, divisor_negative) = (g.binary(Lt, rest, 0.0)?, g.binary(Lt, b, 0.0)?);
    let opposed = g.binary(Xor, rest_negative, divisor_negative)?;
    let inexact = g.binary(Ne, rest, 0.0)?;
    let (wraps, wrapped) = (g.binary(And, opposed, inexact)?, g.binary(Add, rest, b)?);
    g.select(wraps, wrapped, rest)
}

fn modulo_of_floats(g: &mut Builder, a: Value, b: Value, truncates: bool) -> Result<Value> {
    let magnitude = magnitude_of_rest(g, a, b)?;
    // The reciprocal tells the two zeros apart.
    let signed_like = |g: &mut Builder, x: Value| {
        let reciprocal = g.binary(Div, 1.0, x)?;
        let nonzero = g.binary(Add, x, reciprocal)?;
        let (is_negative, negated) = (g.binary(Lt, nonzero, 0.0)?, g.scale(magnitude, -1.0)?);
        g.select(is_negative, negated, magnitude)
    };
    let rest = signed_like(g, a)?;
    if truncates {
        return Ok(rest);
    }
    let (is_exact, zero) = (g.binary(Eq, rest, 0.0)?, signed_like(g, b)?);
    let rest = with_sign_of_divisor(g, rest, b)?;
    g.select(is_exact, zero, rest)
}

/// Long division in f64. Each step takes so few bits of the quotient that nothing rounds.
fn magnitude_of_rest(g: &mut Builder, a: Value, b: Value) -> Result<Value> {
    let dtype = g.dtype(a);
    // The bits of a significand, and the binades from the least magnitude to the greatest.
    let (precision, span): (usize, usize) = match dtype {
        _ if g.dtype(b) != dtype => {
            refuse!("expected operands of one dtype, but found {} and {}", g.ty(a), g.ty(b))
        }
        DType::F16 => (11, 40),
        DType::BF16 => (8, 261),
        DType::F32 => (24, 277),
        _ => refuse!("opweld has no exact remainder of {dtype}; cast the operands to f32"),
    };
    let (a, b) = (g.add(Abs, &[a])?, g.add(Abs, &[b])?);
    let (mut rest, divisor) = (g.cast(a, DType::F64)?, g.cast(b, DType::F64)?);
    // Any finite divisor above the dividend leaves it whole, as an infinite one has to.
    let is_infinite = g.binary(Eq, divisor, f64::INFINITY)?;
    let divisor = g.select(is_infinite, 2f64.powi(128), divisor)?;
    for shift in (0..span).step_by(52 - precision).rev() {
        let unit = g.scale(divisor, 2f64.powi(shift as i32))?;
        let quotient = g.binary(Div, rest, unit)?;
        let digit = g.add(Floor, &[quotient])?;
        let multiple = g.binary(Mul, digit, unit)?;
        rest = g.binary(Sub, rest, multiple)?;
    }
    g.cast(rest, dtype)
}

/// Sizes divide rounding down, which gives a far shorter expression than the general formula.
fn modulo_of_sizes(g: &mut Builder, a: Value, b: Value, like: Value) -> Option<Vec<Size>> {
    if !g.is_from_a_shape(a) && !g.is_from_a_shape(b) {
        return None;
    }
    let [a, b] = [a, b].map(|x| g.broadcast(x, g.shape(like)).and_then(|x| g.sizes(x)).ok());
    let rest = |(a, b): (Size, Size)| {
        let quotient = a.exact_div(&b).unwrap_or_else(|| a.floor_div(&b));
        let usable = b.is_never_negative() && b != 0 && !a.overflowed() && !b.overflowed();
        usable.then(|| a - quotient * b)
    };
    izip!(a?, b?).map(rest).collect()
}
