//! Divisions, remainders and powers, which are exact for integers.

use itertools::izip;
use opweld_ir::Binary::{self, Add, And, Div, Eq, Lt, Ne, Pow, Rem, Xor};
use opweld_ir::Unary::{Abs, Floor, Neg};
use opweld_ir::{DType, Size, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::Result;
use crate::node::Node;

pub(super) const OPS: Table =
    &[("Div", One(|g, n| divide(g, n, Div))), ("Mod", One(modulo)), ("Pow", One(pow))];

fn divide(g: &mut Builder, n: &Node, op: Binary) -> Result<Value> {
    let [a, b] = n.inputs()?;
    if g.dtype(b).is_integer() && g.is_from_a_shape(b) && g.known(a).is_ok() {
        for divisor in g.sizes(b)? {
            g.check_divisor(&divisor)?;
        }
    }
    g.binary(op, a, b)
}

fn modulo(g: &mut Builder, n: &Node) -> Result<Value> {
    let [a, b] = n.inputs()?;
    let rest = divide(g, n, Rem)?;
    if n.flag("fmod", false)? {
        return Ok(rest);
    }
    if g.dtype(a).is_float() {
        let is_exact = g.binary(Eq, rest, 0.0)?;
        let zero = zero_with_sign_of(g, rest, b)?;
        let rest = with_sign_of_divisor(g, rest, b)?;
        return g.select(is_exact, zero, rest);
    }
    if !g.dtype(a).is_signed_integer() {
        return Ok(rest);
    }
    match modulo_of_sizes(g, a, b, rest) {
        Some(sizes) => g.materialise(g.ty(rest).clone(), sizes),
        None => with_sign_of_divisor(g, rest, b),
    }
}

fn zero_with_sign_of(g: &mut Builder, zero: Value, b: Value) -> Result<Value> {
    let positive = g.add(Abs, &[zero])?;
    let negative = g.add(Neg, &[positive])?;
    let is_negative = g.binary(Lt, b, 0.0)?;
    g.select(is_negative, negative, positive)
}

/// From the remainder of a quotient rounded toward zero to that of one rounded down.
fn with_sign_of_divisor(g: &mut Builder, rest: Value, b: Value) -> Result<Value> {
    let rest_negative = g.binary(Lt, rest, 0.0)?;
    let divisor_negative = g.binary(Lt, b, 0.0)?;
    let opposed = g.binary(Xor, rest_negative, divisor_negative)?;
    let inexact = g.binary(Ne, rest, 0.0)?;
    let wraps = g.binary(And, opposed, inexact)?;
    let wrapped = g.binary(Add, rest, b)?;
    g.select(wraps, wrapped, rest)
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
        if usable { Some(a - quotient * b) } else { None }
    };
    izip!(a?, b?).map(rest).collect()
}

/// ONNX lets the base and the exponent differ in type, and either be an integer.
fn pow(g: &mut Builder, n: &Node) -> Result<Value> {
    let [base, exponent] = n.inputs()?;
    let dtype = g.dtype(base);
    let given = g.known(exponent).and_then(|known| Ok(known.constant()?.to_f64())).ok();
    let always = |holds: fn(&f64) -> bool| given.as_ref().is_some_and(|all| all.iter().all(holds));
    if dtype.is_float() {
        let fits_f32 = g.dtype(exponent).bytes() < 4
            || g.dtype(exponent) == DType::F32
            || always(|&y| f64::from(y as f32) == y);
        let common = match dtype {
            _ if g.dtype(exponent) == dtype => dtype,
            _ if fits_f32 => dtype.widened(),
            _ => DType::F64,
        };
        return power_in(g, common, base, exponent);
    }
    let exact = power_in(g, DType::I64, base, exponent)?;
    if g.dtype(exponent).is_integer() || always(|y| y.fract() == 0.0) {
        return Ok(exact);
    }
    let floor = g.add(Floor, &[exponent])?;
    let is_whole = g.binary(Eq, floor, exponent)?;
    let root = power_in(g, DType::F64, base, exponent)?;
    g.select(is_whole, exact, root)
}

/// The power as it is computed in `common`, in the dtype of the base.
fn power_in(g: &mut Builder, common: DType, base: Value, exponent: Value) -> Result<Value> {
    let wide = g.cast(base, common)?;
    let exponent = g.cast(exponent, common)?;
    let power = g.binary(Pow, wide, exponent)?;
    g.cast(power, g.dtype(base))
}
