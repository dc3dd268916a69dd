//! Type rules of convolution, pooling and resizing.

use itertools::Itertools;

use super::{Result, Rules, floats, indexable, numbers, of_kind, stretches};
use crate::op::named::{channels_first_orders, step_at};
use crate::{DType, Op, Size, Type};

impl<'a> Rules<'a> {
    /// The first operand's type, with the number of windows on each of its last axes.
    fn slide(&mut self, lens: &[Size], strides: &[i64], dilations: &[i64]) -> Result<Type> {
        let mut ty = self.args[0].clone();
        let Some(first) = ty.rank().checked_sub(lens.len()) else {
            return Err(format!("a window of {lens:?} has more axes than {ty}"));
        };
        one_step_each(lens.len(), strides, dilations)?;
        for (number, len) in lens.iter().enumerate() {
            let axis = first + number;
            let stride = step_at(strides, number);
            let dilation = step_at(dilations, number);
            ty.shape[axis] =
                self.window(self.args[0], axis, len, stride, dilation)?.shape.swap_remove(axis);
        }
        Ok(ty)
    }

    pub(super) fn pool(
        &mut self,
        op: &Op,
        window: &[Size],
        strides: &[i64],
        dilations: &[i64],
    ) -> Result<Type> {
        if let Op::AvgPool { .. } = op {
            floats(self.args)?;
        }
        self.slide(window, strides, dilations)
    }

    pub(super) fn conv(&mut self, strides: &[i64], dilations: &[i64], groups: i64) -> Result<Type> {
        let [x, filters] =
            self.image_and_filters("[n, channels, ..] and [outputs, channels / groups, ..]")?;
        let outputs = indexable(filters, 0)?;
        self.divisible(outputs, groups, "filters")?;
        self.require_equal(&x.shape[1], &(&filters.shape[1] * groups), || {
            format!(
                "{groups} group(s) of the {} channels that {filters} takes on axis 1 of {x}",
                filters.shape[1]
            )
        })?;
        self.args.get(2).map_or(Ok(()), |bias| stretches(bias, std::slice::from_ref(outputs)))?;
        let mut ty = self.slide(&filters.shape[2..], strides, dilations)?;
        ty.shape[1] = outputs.clone();
        Ok(ty)
    }

    pub(super) fn conv_filter_gradient(
        &mut self,
        window: &[Size],
        strides: &[i64],
        dilations: &[i64],
        groups: i64,
    ) -> Result<Type> {
        let [x, dy] = self.image_and_filters("[n, channels, ..] and [n, outputs, ..]")?;
        if window.len() != x.rank() - 2 {
            return Err(format!(
                "expected a window of {} sizes, but found {window:?}",
                x.rank() - 2
            ));
        }
        self.divisible(&x.shape[1], groups, "channels")?;
        self.divisible(&dy.shape[1], groups, "outputs")?;
        let mut y = self.slide(window, strides, dilations)?;
        y.shape[1] = dy.shape[1].clone();
        for (own, expected) in dy.shape.iter().zip(&y.shape) {
            self.require_equal(own, expected, || format!("the gradient of a {y}, not {dy}"))?;
        }
        let shape = [&[dy.shape[1].clone(), x.shape[1].floor_div(groups)], window].concat();
        self.shaped(x.dtype, shape)
    }

    /// `shapes` says what they are to be.
    fn image_and_filters(&self, shapes: &str) -> Result<[&'a Type; 2]> {
        numbers(self.args)?;
        let x = self.args[0];
        let filters = self.args[1];
        if x.rank() < 3 || filters.rank() != x.rank() {
            return Err(format!(
                "expected {shapes} of one rank, 3 or more, but found {x} and {filters}"
            ));
        }
        Ok([x, filters])
    }

    pub(super) fn conv_transpose(
        &mut self,
        strides: &[i64],
        dilations: &[i64],
        groups: i64,
        crops: &[(Size, Size)],
    ) -> Result<Type> {
        let [x, filters] =
            self.image_and_filters("[n, channels, ..] and [channels, outputs / groups, ..]")?;
        let channels = indexable(filters, 0)?;
        self.divisible(channels, groups, "channels")?;
        self.require_equal(&x.shape[1], channels, || {
            format!("the {channels} channels that {filters} takes on axis 1 of {x}")
        })?;
        let outputs = &filters.shape[1] * groups;
        if let Some(bias) = self.args.get(2) {
            stretches(bias, std::slice::from_ref(&outputs))?;
        }

        let axes = x.rank() - 2;
        one_step_each(axes, strides, dilations)?;
        if ![0, axes].contains(&crops.len()) {
            return Err(format!("expected {axes} crops, but found {}", crops.len()));
        }
        let mut shape = vec![x.shape[0].clone(), outputs];
        for number in 0..axes {
            let axis = number + 2;
            let stride = step_at(strides, number);
            let dilation = step_at(dilations, number);
            let taps = &filters.shape[axis];
            let full = (&x.shape[axis] - 1) * stride + (taps - 1) * dilation + 1;
            if stride < 1 || dilation < 1 || full.overflowed() {
                return Err(format!(
                    "expected a positive stride and dilation within 64 bits, but found {stride} and {dilation}"
                ));
            }
            self.require(taps - 1, || format!("a window of at least one entry, not {taps}"))?;
            self.require(&x.shape[axis] - 1, || {
                format!("at least one entry along axis {axis} of {x}")
            })?;
            let (before, after) = crops.get(number).cloned().unwrap_or_default();
            shape.push(full - before - after);
        }
        self.shaped(x.dtype, shape)
    }

    /// By the rule of `conv` itself, on the operands with their channels first.
    pub(super) fn channels_last(&mut self, conv: &Op) -> Result<Type> {
        if !conv.is_convolution() || conv.plain() != conv {
            return Err("only a convolution can have its channels last".into());
        }
        let [x, _] = self.image_and_filters("[n, .., channels] and [.., channels, outputs]")?;
        if !conv.is_filter_gradient() {
            indexable(self.args[1], 0)?;
        }
        let mut args = self.args.iter().map(|&arg| arg.clone()).collect_vec();
        for (arg, perm) in args.iter_mut().zip(channels_first_orders(conv, x.rank())) {
            arg.shape = perm.iter().map(|&axis| arg.shape[axis].clone()).collect();
        }
        let mut rules = Rules { args: &args.iter().collect_vec(), conditions: Vec::new() };
        let mut ty =
            rules.result(conv).map_err(|message| format!("with the channels first, {message}"))?;
        self.conditions.append(&mut rules.conditions);
        ty.shape[1..].rotate_left(1);
        Ok(ty)
    }

    pub(super) fn resize(&mut self, axis: usize) -> Result<Type> {
        let &[x, indices, weights] = self.args else { unreachable!("it has three operands") };
        floats(&[x])?;
        floats(&[weights])?;
        of_kind(&[indices], "integer indices", DType::is_integer)?;
        if indices.rank() == 0 || indices.shape != weights.shape {
            return Err(format!(
                "expected indices and weights of one shape, [taps, ..], but found {indices} and {weights}"
            ));
        }
        indexable(indices, 0)?;
        self.require(indexable(x, axis)? - 1, || {
            format!("at least one entry along axis {axis} of {x}")
        })?;
        let mut ty = x.clone();
        ty.shape.splice(axis..=axis, indices.shape[1..].iter().cloned());
        Ok(ty)
    }
}

fn one_step_each(axes: usize, strides: &[i64], dilations: &[i64]) -> Result<()> {
    for steps in [strides, dilations] {
        if ![0, axes].contains(&steps.len()) {
            return Err(format!("expected {axes} strides and dilations, but found {steps:?}"));
        }
    }
    Ok(())
}
