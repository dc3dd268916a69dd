//! Gradients of the elementwise ops and activations, with PyTorch's values at their corners.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Step;
use super::term::Term;
use crate::Binary::{self, And, Ge, Gt, Le, Lt, Ne, Pow};
use crate::Unary::{self, Cos, Erfc, Exp, Log, Sin, Sqrt};
use crate::op::{GELU_CUBIC, gelu_slope};
use crate::{Elementary, Op};

impl<'t> Step<'t> {
    /// A step function has no slope, which saves computing whatever would multiply it.
    pub(super) fn unary(&self, op: Unary) -> Option<Term<'t>> {
        let x = self.wide(0);
        let y = self.y.wide();
        let dy = self.dy.wide();
        let indicator = |op| x.binary(op, 0.0).cast(x.dtype());
        Some(match op {
            Unary::Floor | Unary::Ceil | Unary::Round | Unary::Not => return None,
            Unary::Neg => -dy,
            Unary::Abs => dy * (indicator(Gt) - indicator(Lt)),
            Unary::Sqrt => dy / (y * 2.0),
            Unary::Exp => dy * y,
            Unary::Log => dy / x,
            Unary::Log1p => dy / (x + 1.0),
            Unary::Sin => dy * x.map(Cos),
            Unary::Cos => dy * -x.map(Sin),
            Unary::Tanh => dy * (1.0 - y * y),
            Unary::Erf => dy * ((-(x * x)).map(Exp) * FRAC_2_SQRT_PI),
            Unary::RoundTf32 => dy,
            Unary::Erfc => dy * ((-(x * x)).map(Exp) * -FRAC_2_SQRT_PI),
        })
    }

    pub(super) fn binary(&self, op: Binary) -> Term<'t> {
        let a = self.wide(0);
        let b = self.wide(1);
        let dy = self.dy.wide();
        let (own, other) = if self.operand == 0 { (a, b) } else { (b, a) };
        let tie_halved = || a.equals(b).select(dy * 0.5, dy);
        match (op, self.operand) {
            (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => dy,
            (Binary::Sub, _) => -dy.sum_to(&b.shape()),
            (Binary::Mul, _) => dy * other,
            (Binary::Div, 0) => dy / b,
            (Binary::Div, _) => -dy * (a / b / b),
            // The remainder is exact, and so tells the quotient better than `a / b` would.
            (Binary::Rem, _) => -dy * ((a - self.y.wide()) / b).map(Unary::Round),
            (Pow, 0) if self.args[1].is_scalar(2.0) => dy * (a * 2.0),
            (Pow, 0) => (dy * (b * a.binary(Pow, b - 1.0))).only_if(b.binary(Ne, 0.0)),
            (Pow, _) => {
                let is_flat = a.equals(0.0).binary(And, b.binary(Ge, 0.0));
                dy * is_flat.select(0.0, a.binary(Pow, b) * a.map(Log))
            }
            (Binary::Max, _) => own.binary(Lt, other).select(0.0, tie_halved()),
            (Binary::Min, _) => own.binary(Gt, other).select(0.0, tie_halved()),
            _ => unreachable!("{op:?} gives no floats"),
        }
    }

    pub(super) fn elementary(&self, op: Elementary) -> Term<'t> {
        let x = self.wide(0);
        let y = self.y.wide();
        let dy = self.dy.wide();
        match op {
            Elementary::Expm1 => dy * x.map(Exp),
            Elementary::Tan => dy * (y * y + 1.0),
            Elementary::Asin => dy / (1.0 - x * x).map(Sqrt),
            Elementary::Acos => -dy / (1.0 - x * x).map(Sqrt),
            Elementary::Atan => dy / (x * x + 1.0),
            Elementary::Atan2 => {
                let run = self.wide(1);
                dy * if self.operand == 0 { run } else { -x } / (x * x + run * run)
            }
            Elementary::Sinh => dy * x.map(Elementary::Cosh),
            Elementary::Cosh => dy * x.map(Elementary::Sinh),
            Elementary::Asinh => dy / (x * x + 1.0).map(Sqrt),
            Elementary::Acosh => dy / (x * x - 1.0).map(Sqrt),
            Elementary::Atanh => dy / (1.0 - x * x),
        }
    }

    pub(super) fn select(&self) -> Term<'t> {
        match self.operand {
            1 => self.dy.only_if(self.args[0]),
            _ => self.args[0].select(0.0, self.dy),
        }
    }

    pub(super) fn activation(&self, op: &Op) -> Term<'t> {
        let x = self.wide(0);
        let dy = self.dy.wide();
        let slope = match op {
            Op::Relu => return self.y.binary(Le, 0.0).select(0.0, self.dy),
            Op::Softplus => x.map(Op::Sigmoid),
            Op::Sigmoid => {
                let y = x.map(Op::Sigmoid);
                y * (1.0 - y)
            }
            Op::Silu => {
                let gate = x.map(Op::Sigmoid);
                gate * (1.0 + x * (1.0 - gate))
            }
            Op::Gelu => {
                let density = (x * x * -0.5).map(Exp) * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
                (x * -FRAC_1_SQRT_2).map(Erfc) * 0.5 + x * density
            }
            Op::GeluTanh => {
                let cubic = x * x * (gelu_slope() * GELU_CUBIC);
                let gate = (x * (cubic + gelu_slope())).map(Op::Sigmoid);
                gate * (1.0 + x * (1.0 - gate) * (cubic * 3.0 + gelu_slope()))
            }
            _ => unreachable!("{} is not an activation", op.name()),
        };
        dy * slope
    }
}
