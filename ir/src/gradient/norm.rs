//! Gradients of the norms. Their statistics are the forward expansion's own nodes, and every factor
//! that is constant along a statistic is computed on the statistics' shape.

use super::Step;
use super::reduction::count_along;
use super::term::Term;
use crate::Binary::Gt;
use crate::op::{Norm, all_but};
use crate::{Float, Op, Size};

impl<'t> Step<'t> {
    pub(super) fn norm(&self, op: &Op) -> Term<'t> {
        let x = self.wide(0);
        let norm = Norm::of(op, x.shape());
        let statistics = x.expanding(|e| e.standardise(&norm, x.value));
        let gradient = match op {
            Op::BatchNorm { .. } | Op::InstanceNorm { .. } => self.channel_norm(&norm, statistics),
            _ => self.row_norm(&norm, statistics),
        };
        self.summed(gradient, norm.channels.filter(|_| self.operand > 0))
    }

    /// The parameters vary along a statistic.
    fn row_norm(&self, norm: &Norm, [xc, r, h]: [Term<'t>; 3]) -> Term<'t> {
        let dy = self.dy.cast(xc.dtype());
        match self.operand {
            0 => {
                let g = self.parameter(1, norm.channels).map_or(dy, |w| dy * w).reshape(xc.shape());
                let centred = if norm.is_centred { g - g.mean(&norm.axes) } else { g };
                (r * (centred - xc * (r * r * (g * xc).mean(&norm.axes)))).reshape(dy.shape())
            }
            1 => dy * h,
            _ => dy,
        }
    }

    /// The parameters are constant along a statistic, so two sums serve all three gradients.
    fn channel_norm(&self, norm: &Norm, [xc, r, _]: [Term<'t>; 3]) -> Term<'t> {
        let dy = self.dy.cast(xc.dtype());
        let count = count_along(&norm.shape, &norm.axes);
        let s1 = dy.sum(&norm.axes);
        let s2 = (dy * xc).sum(&norm.axes);
        match self.operand {
            0 => {
                let n = dy.size(count);
                let gain = self.parameter(1, norm.channels).map_or(r, |w| w * r);
                gain * ((dy - s1 / n) - xc * (r * r * s2 / n))
            }
            1 => zero_if_empty(s2 * r, count),
            _ => s1,
        }
    }

    pub(super) fn frozen_norm(&self, axis: usize, eps: Float) -> Term<'t> {
        let x = self.wide(0);
        let dy = self.dy.wide();
        let statistic = |position: usize| self.args[position].cast(x.dtype()).along(axis, x);
        let xc = x - statistic(1);
        let variance = statistic(2);
        let [r] = x.expanding(|e| Ok([e.inverse_deviation(variance.value, eps)?]));
        let gain = self.parameter(3, Some(axis)).map_or(r, |w| w * r);
        let axes = all_but(axis, 0..x.rank());
        let s1 = dy.sum(&axes);
        let s2 = (dy * xc).sum(&axes);
        let gradient = match self.operand {
            0 => return dy * gain,
            1 => -(s1 * gain),
            2 => s2 * gain * (r * r * -0.5),
            3 => s2 * r,
            _ => s1,
        };
        self.summed(gradient, Some(axis))
    }

    pub(super) fn running_statistic(&self, op: &Op, axis: usize, momentum: Float) -> Term<'t> {
        let x = self.wide(0);
        let dy = self.dy.cast(x.dtype());
        let axes = all_but(axis, 0..x.rank());
        let n = x.size(count_along(&x.shape(), &axes));
        if self.operand == 1 {
            return n.binary(Gt, 0.0).select(dy * (1.0 - momentum.get()), dy);
        }
        let share = dy.along(axis, x) * momentum.get();
        let Op::RunningVariance { biased, .. } = *op else {
            return (share / n).broadcast(x.shape());
        };
        (x - x.mean(&axes)) * (share * 2.0 / if biased { n } else { n - 1.0 })
    }

    /// An optional operand, as the expansion places it.
    fn parameter(&self, position: usize, channels: Option<usize>) -> Option<Term<'t>> {
        let x = self.args[0];
        let parameter = self.args.get(position)?.cast(x.dtype().widened());
        Some(channels.map_or(parameter, |axis| parameter.along(axis, x)))
    }

    /// Sums the gradient of an operand that lies along the axis `channels`.
    pub(super) fn summed(&self, gradient: Term<'t>, channels: Option<usize>) -> Term<'t> {
        let Some(axis) = channels else { return gradient };
        let operand = self.args[self.operand];
        let placed = operand.along(axis, self.args[0]).shape();
        gradient.sum_to(&placed).reshape(operand.shape())
    }
}

/// The statistics of no elements are NaN, and must not reach a parameter.
fn zero_if_empty(gradient: Term<'_>, count: Size) -> Term<'_> {
    if (&count - 1).is_never_negative() {
        gradient
    } else {
        gradient.only_if(gradient.size(count).binary(Gt, 0.0))
    }
}
