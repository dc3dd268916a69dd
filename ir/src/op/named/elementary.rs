//! The functions that are formulas in the primitives, in forms that neither overflow nor cancel.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, FRAC_PI_8, LN_2, PI};

use super::{Expansion, Result};
use crate::Binary::{Eq, Gt, Lt, Max, Min};
use crate::Unary::{Abs, Cos, Exp, Log, Log1p, Sin, Sqrt, Tanh};
use crate::gradient::Term;
use crate::{DType, Elementary, Value};

/// Above this, 1 is lost beside a number's square, which may overflow.
const HUGE: f64 = (1 << 28) as f64;

impl Expansion<'_> {
    pub(super) fn elementary(&mut self, op: Elementary, args: &[Value]) -> Result {
        Term::build(self.graph, args, |args| {
            let x = args[0];
            match op {
                Elementary::Expm1 => (x * 0.5).map(Tanh) * (x.map(Exp) + 1.0),
                Elementary::Tan => x.map(Sin) / x.map(Cos),
                Elementary::Asin => atan2(x, other_side(x)),
                Elementary::Acos => atan2(other_side(x), x),
                Elementary::Atan => atan2(x, x.number(1.0)),
                Elementary::Atan2 => atan2(x, args[1]),
                Elementary::Sinh => x.map(Tanh) * cosh(x),
                Elementary::Cosh => cosh(x),
                Elementary::Asinh => asinh(x),
                Elementary::Acosh => acosh(x),
                Elementary::Atanh => atanh(x),
            }
        })
    }
}

/// True for -0 too, whose reciprocal tells it from +0.
fn is_negative(x: Term) -> Term {
    (x + x.number(1.0) / x).binary(Lt, 0.0)
}

fn with_sign<'t>(magnitude: Term<'t>, x: Term<'t>) -> Term<'t> {
    is_negative(x).select(-magnitude, magnitude)
}

/// Of a right triangle whose longest side is 1.
fn other_side(x: Term) -> Term {
    ((1.0 - x) * (x + 1.0)).map(Sqrt)
}

fn cosh(x: Term) -> Term {
    let root = (x.map(Abs) * 0.5).map(Exp);
    root * 0.5 * root + x.number(0.5) / root / root
}

fn asinh(x: Term) -> Term {
    let a = x.map(Abs);
    let near = (a + a * a / ((a * a + 1.0).map(Sqrt) + 1.0)).map(Log1p);
    with_sign(a.binary(Gt, HUGE).select(a.map(Log) + LN_2, near), x)
}

fn acosh(x: Term) -> Term {
    let above = x - 1.0;
    let near = (above + above.map(Sqrt) * (x + 1.0).map(Sqrt)).map(Log1p);
    x.binary(Gt, HUGE).select(x.map(Log) + LN_2, near)
}

fn atanh(x: Term) -> Term {
    let a = x.map(Abs);
    with_sign((a * 2.0 / (1.0 - a)).map(Log1p) * 0.5, x)
}

fn atan2<'t>(y: Term<'t>, x: Term<'t>) -> Term<'t> {
    let rise = y.map(Abs);
    let run = x.map(Abs);
    let low = rise.binary(Min, run);
    let high = rise.binary(Max, run);
    let slope = high.binary(Eq, 0.0).select(0.0, low.binary(Eq, high).select(1.0, low / high));

    // Turning by an eighth leaves a slope below tan(pi / 8), where the series is short.
    let is_turned = slope.binary(Gt, FRAC_PI_8.tan());
    let t = is_turned.select((slope - 1.0) / (slope + 1.0), slope);
    let terms = if x.dtype() == DType::F64 { 20 } else { 9 };
    let square = t * t;
    let mut series = x.number(0.0);
    for n in (1..=terms).rev() {
        series = (1.0 / f64::from(2 * n + 1) - series) * square;
    }

    let angle = t - t * series;
    let angle = is_turned.select(angle + FRAC_PI_4, angle);
    let angle = rise.binary(Gt, run).select(FRAC_PI_2 - angle, angle);
    with_sign(is_negative(x).select(PI - angle, angle), y)
}
