//! Arithmetic, comparisons, logic and casts.

use opweld_ir::Binary::{self, *};
use opweld_ir::Unary::*;
use opweld_ir::{DType, Elementary, Op, Value};

use super::Table;
use super::Translation::One;
use super::activation::{inlined_log_softmax, log_softmax};
use crate::builder::Builder;
use crate::error::Result;
use crate::narrow::Narrow;
use crate::node::{Node, missing};
use crate::tensors::dtype_named;

pub(super) const OPS: Table = &[
    ("Abs", One(|g, n| unary(g, n, Abs))),
    ("Acos", One(|g, n| unary(g, n, Elementary::Acos))),
    ("Acosh", One(|g, n| unary(g, n, Elementary::Acosh))),
    ("Add", One(|g, n| binary(g, n, Add))),
    ("And", One(|g, n| binary(g, n, And))),
    ("Asin", One(|g, n| unary(g, n, Elementary::Asin))),
    ("Asinh", One(|g, n| unary(g, n, Elementary::Asinh))),
    ("Atan", One(|g, n| unary(g, n, Elementary::Atan))),
    ("Atanh", One(|g, n| unary(g, n, Elementary::Atanh))),
    ("BitwiseAnd", One(|g, n| binary(g, n, And))),
    ("BitwiseNot", One(|g, n| unary(g, n, Not))),
    ("BitwiseOr", One(|g, n| binary(g, n, Or))),
    ("BitwiseXor", One(|g, n| binary(g, n, Xor))),
    ("Cast", One(cast)),
    ("CastLike", One(cast_like)),
    ("Ceil", One(|g, n| unary(g, n, Ceil))),
    ("Clip", One(clip)),
    ("Cos", One(|g, n| unary(g, n, Cos))),
    ("Cosh", One(|g, n| unary(g, n, Elementary::Cosh))),
    ("Equal", One(|g, n| binary(g, n, Eq))),
    ("Erf", One(|g, n| unary(g, n, Erf))),
    ("Exp", One(|g, n| unary(g, n, Exp))),
    ("Expm1", One(|g, n| unary(g, n, Elementary::Expm1))),
    ("Floor", One(|g, n| unary(g, n, Floor))),
    ("Greater", One(|g, n| binary(g, n, Gt))),
    ("GreaterOrEqual", One(|g, n| binary(g, n, Ge))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|g, n| g.binary(Ne, n.input(0)?, n.input(0)?))),
    ("Less", One(|g, n| binary(g, n, Lt))),
    ("LessOrEqual", One(|g, n| binary(g, n, Le))),
    ("Log", One(|g, n| unary(g, n, Log))),
    ("Log1p", One(|g, n| unary(g, n, Log1p))),
    ("Max", One(|g, n| fold(g, Max, &n.variadic()?))),
    ("Mean", One(|g, n| sum(g, n, true))),
    ("Min", One(|g, n| fold(g, Min, &n.variadic()?))),
    ("Mul", One(|g, n| binary(g, n, Mul))),
    ("Neg", One(|g, n| unary(g, n, Neg))),
    ("Not", One(|g, n| unary(g, n, Not))),
    ("Or", One(|g, n| binary(g, n, Or))),
    ("Reciprocal", One(|g, n| g.binary(Div, 1.0, n.input(0)?))),
    ("Round", One(|g, n| unary(g, n, Round))),
    ("Sign", One(sign)),
    ("Sin", One(|g, n| unary(g, n, Sin))),
    ("Sinh", One(|g, n| unary(g, n, Elementary::Sinh))),
    ("Sqrt", One(|g, n| unary(g, n, Sqrt))),
    ("Sub", One(subtract)),
    ("Sum", One(|g, n| sum(g, n, false))),
    ("Tan", One(|g, n| unary(g, n, Elementary::Tan))),
    ("Tanh", One(|g, n| unary(g, n, Tanh))),
    ("Where", One(|g, n| g.select(n.input(0)?, n.input(1)?, n.input(2)?))),
    ("Xor", One(|g, n| binary(g, n, Xor))),
];

pub(super) fn unary(g: &mut Builder, n: &Node, op: impl Into<Op>) -> Result<Value> {
    g.add(op, &[n.input(0)?])
}

fn binary(g: &mut Builder, n: &Node, op: Binary) -> Result<Value> {
    g.binary(op, n.input(0)?, n.input(1)?)
}

/// A LogSoftmax keeps its accuracy when a tool has inlined it. Taken step by step, its body rounds
/// the log of a probability near one to zero.
fn subtract(g: &mut Builder, n: &Node) -> Result<Value> {
    let [a, b] = n.inputs()?;
    match inlined_log_softmax(g, a, b) {
        Some((x, axis)) => log_softmax(g, x, axis),
        None => g.binary(Sub, a, b),
    }
}

fn fold(g: &mut Builder, op: Binary, args: &[Value]) -> Result<Value> {
    args[1..].iter().try_fold(args[0], |total, &arg| g.binary(op, total, arg))
}

fn sum(g: &mut Builder, n: &Node, average: bool) -> Result<Value> {
    let args = n.variadic()?;
    g.widened(args[0], |g, mut total| {
        for &arg in &args[1..] {
            let arg = g.cast(arg, g.dtype(arg).widened())?;
            total = g.binary(Add, total, arg)?;
        }
        if average { g.binary(Div, total, args.len() as f64) } else { Ok(total) }
    })
}

fn cast_target(n: &Node) -> Result<DType> {
    // Before opset 6 it is a name, though some exporters wrote the number already.
    if n.opset < 6
        && let Ok(Some(name)) = n.text("to")
    {
        return Ok(dtype_named(&name)?);
    }
    n.dtype("to")?.ok_or_else(|| missing("to"))
}

fn cast(g: &mut Builder, n: &Node) -> Result<Value> {
    match n.narrow("to") {
        Some(narrow) => cast_to_narrow(g, n, narrow),
        None => cast_to(g, n, cast_target(n)?),
    }
}

fn cast_like(g: &mut Builder, n: &Node) -> Result<Value> {
    let like = n.input(1)?;
    match g.narrow(like) {
        Some(narrow) => cast_to_narrow(g, n, narrow),
        None => cast_to(g, n, g.dtype(like)),
    }
}

fn cast_to_narrow(g: &mut Builder, n: &Node, narrow: Narrow) -> Result<Value> {
    n.choice("round_mode", &[("up", ())])?;
    narrow.cast(g, n.input(0)?, n.flag("saturate", true)?)
}

fn cast_to(g: &mut Builder, n: &Node, to: DType) -> Result<Value> {
    n.ignore(&["round_mode"]);
    let x = n.input(0)?;
    let y = cast_float8(g, x, to, n.flag("saturate", true)?)?;
    // A cast that changes nothing here still changes what the model takes the value for.
    if y == x && g.narrow(x).is_some() { g.add(Op::Cast { to }, &[x]) } else { Ok(y) }
}

/// A cast to any dtype. Beyond the range of an 8-bit float it gives the largest value if it
/// `saturates`, and otherwise an infinity or NaN.
pub(super) fn cast_float8(g: &mut Builder, x: Value, to: DType, saturates: bool) -> Result<Value> {
    // The largest value, and from where on a number would round to one beyond it.
    let (most, overflow) = match to {
        DType::F8E4M3 => (448.0, f64::from(464f32.next_up())),
        DType::F8E5M2 => (57344.0, 61440.0),
        _ => return g.cast(x, to),
    };
    let x = g.cast(x, DType::F32)?;
    g.formula([x], |[x]| {
        let bounded = x.binary(Min, most).binary(Max, -most).cast(to);
        if saturates {
            return bounded;
        }
        let code = if to == DType::F8E4M3 { 0x7f } else { 0x7c };
        let beyond = x.binary(Lt, 0.0).cast(DType::U8) * 128.0 + f64::from(code);
        let codes = x
            .map(Abs)
            .binary(Ge, overflow)
            .select(beyond, bounded.map(Op::Bitcast { to: DType::U8 }));
        codes.map(Op::Bitcast { to })
    })
}

fn clip(g: &mut Builder, n: &Node) -> Result<Value> {
    let mut x = n.input(0)?;
    for (op, name, position, default) in [(Max, "min", 1, f32::MIN), (Min, "max", 2, f32::MAX)] {
        if n.opset < 6 && n.float(name)?.is_none() {
            // The bounds had no defaults yet.
            continue;
        }
        if n.opset < 11 {
            x = g.binary(op, x, n.float_or(name, default)?)?;
        } else if let Some(bound) = n.optional(position) {
            let bound = g.reshape(bound, [])?;
            x = g.binary(op, x, bound)?;
        }
    }
    Ok(x)
}

fn is_inf(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    match (n.flag("detect_negative", true)?, n.flag("detect_positive", true)?) {
        (true, true) => {
            let magnitude = g.add(Abs, &[x])?;
            g.binary(Eq, magnitude, f64::INFINITY)
        }
        (true, false) => g.binary(Eq, x, f64::NEG_INFINITY),
        (false, true) => g.binary(Eq, x, f64::INFINITY),
        (false, false) => g.binary(Lt, x, x),
    }
}

/// Zeros and NaN pass through.
fn sign(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let negative = g.binary(Lt, x, 0.0)?;
    let positive = g.binary(Gt, x, 0.0)?;
    // Only a NaN is passed on, so that zero has no gradient.
    let is_zero = g.binary(Eq, x, 0.0)?;
    let rest = g.select(is_zero, 0.0, x)?;
    let bounded = g.select(negative, -1.0, rest)?;
    g.select(positive, 1.0, bounded)
}
