//! Every norm is one formula: they differ in what a statistic spans and where the parameters lie.

use itertools::Itertools;

use super::{Expansion, Result};
use crate::Binary::{Add, Div, Gt, Mul, Sub};
use crate::Reduction::Mean;
use crate::Unary::Sqrt;
use crate::{Float, Op, Size, Value};

/// How a norm sees its operand.
pub(crate) struct Norm {
    /// The operand's shape, with the channels split into groups if it has any.
    pub shape: Vec<Size>,
    /// The axes of that which one statistic spans.
    pub axes: Vec<usize>,
    pub is_centred: bool,
    /// The axis that the parameters lie along, unless they broadcast as they are.
    pub channels: Option<usize>,
    eps: Float,
}

pub(crate) fn all_but(axis: usize, axes: std::ops::Range<usize>) -> Vec<usize> {
    axes.filter(|&other| other != axis).collect()
}

impl Norm {
    pub fn of(op: &Op, mut shape: Vec<Size>) -> Self {
        let rank = shape.len();
        let (axes, channels, eps) = match *op {
            Op::LayerNorm { axis, eps } | Op::RmsNorm { axis, eps } => {
                ((axis..rank).collect(), None, eps)
            }
            Op::InstanceNorm { axis, eps } => (all_but(axis, 1..rank), Some(axis), eps),
            Op::BatchNorm { axis, eps } => (all_but(axis, 0..rank), Some(axis), eps),
            Op::GroupNorm { groups, axis, eps } => {
                shape.splice(axis..=axis, [groups.into(), shape[axis].floor_div(groups)]);
                (all_but(axis, 1..rank + 1), Some(axis), eps)
            }
            _ => unreachable!("{} is not a norm", op.name()),
        };
        Self { shape, axes, is_centred: !matches!(op, Op::RmsNorm { .. }), channels, eps }
    }
}

impl Expansion<'_> {
    pub(super) fn norm(&mut self, op: &Op, x: Value, parameters: &[Value]) -> Result {
        let norm = Norm::of(op, self.shape(x));
        let [_, _, unit] = self.standardise(&norm, x)?;
        self.affine(unit, parameters, norm.channels)
    }

    /// The deviations and their scale, as the norm sees them, and their product in the shape of `x`.
    pub fn standardise(&mut self, norm: &Norm, x: Value) -> Result<[Value; 3]> {
        let mut deviations = self.reshape(x, norm.shape.clone())?;
        if norm.is_centred {
            deviations = self.centred(deviations, &norm.axes)?;
        }
        let variance = self.mean_square(deviations, &norm.axes)?;
        let scale = self.inverse_deviation(variance, norm.eps)?;
        let unit = self.apply(Mul, [deviations, scale])?;
        Ok([deviations, scale, self.reshape(unit, self.shape(x))?])
    }

    pub(super) fn frozen_norm(&mut self, args: &[Value], axis: usize, eps: Float) -> Result {
        let x = args[0];
        let mean = self.along(args[1], axis, x)?;
        let variance = self.along(args[2], axis, x)?;
        let deviations = self.apply(Sub, [x, mean])?;
        let scale = self.inverse_deviation(variance, eps)?;
        let unit = self.apply(Mul, [deviations, scale])?;
        self.affine(unit, &args[3..], Some(axis))
    }

    pub(super) fn running_mean(
        &mut self,
        x: Value,
        old: Value,
        axis: usize,
        momentum: Float,
    ) -> Result {
        let (axes, count) = self.batch(x, axis)?;
        let mean = self.reduce(Mean, x, axes)?;
        self.moved(old, mean, count, momentum)
    }

    pub(super) fn running_variance(
        &mut self,
        x: Value,
        old: Value,
        axis: usize,
        momentum: Float,
        biased: bool,
    ) -> Result {
        let (axes, count) = self.batch(x, axis)?;
        let deviations = self.centred(x, &axes)?;
        let mut variance = self.mean_square(deviations, &axes)?;
        if !biased {
            let freedom = self.with_number(Sub, count, 1.0)?;
            let correction = self.apply(Div, [count, freedom])?;
            variance = self.apply(Mul, [variance, correction])?;
        }
        self.moved(old, variance, count, momentum)
    }

    /// The axes that a channel's statistic spans, and the number of its elements.
    fn batch(&mut self, x: Value, axis: usize) -> Result<(Vec<usize>, Value)> {
        let shape = self.shape(x);
        let axes = all_but(axis, 0..shape.len());
        let count = self.size(Size::product(axes.iter().map(|&axis| &shape[axis])))?;
        Ok((axes, count))
    }

    /// An empty batch has no statistics, and leaves `old` as it is.
    fn moved(&mut self, old: Value, new: Value, count: Value, momentum: Float) -> Result {
        let new = self.reshape(new, vec![self.graph.ty(new).count()])?;
        let kept = self.with_number(Mul, old, 1.0 - momentum.get())?;
        let taken = self.with_number(Mul, new, momentum.get())?;
        let has_elements = self.with_number(Gt, count, 0.0)?;
        let blend = self.apply(Add, [kept, taken])?;
        self.apply(Op::Select, [has_elements, blend, old])
    }

    fn centred(&mut self, x: Value, axes: &[usize]) -> Result {
        let mean = self.reduce(Mean, x, axes.to_vec())?;
        self.apply(Sub, [x, mean])
    }

    fn mean_square(&mut self, x: Value, axes: &[usize]) -> Result {
        let square = self.apply(Mul, [x, x])?;
        self.reduce(Mean, square, axes.to_vec())
    }

    pub fn inverse_deviation(&mut self, variance: Value, eps: Float) -> Result {
        let guarded = self.with_number(Add, variance, eps.get())?;
        let root = self.apply(Sqrt, [guarded])?;
        self.reciprocal(root)
    }

    /// Applies the weight and the bias, if they are there.
    fn affine(&mut self, unit: Value, parameters: &[Value], channels: Option<usize>) -> Result {
        let placed = |&parameter: &Value| {
            channels.map_or(Ok(parameter), |axis| self.along(parameter, axis, unit))
        };
        let placed: Vec<_> = parameters.iter().map(placed).try_collect()?;
        placed
            .into_iter()
            .zip([Mul, Add])
            .try_fold(unit, |y, (parameter, op)| self.apply(op, [y, parameter]))
    }
}
