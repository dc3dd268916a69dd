//! Gradients of convolution and pooling.

use itertools::{Itertools, chain};

use super::Step;
use super::movement::{flip, spread};
use super::product::summed_product;
use super::term::Term;
use crate::Binary::Ne;
use crate::op::{Steps, step_at};
use crate::{Op, Reduction, Size};

impl<'t> Step<'t> {
    pub(super) fn conv(&self, steps: Steps, groups: i64) -> Term<'t> {
        match self.operand {
            0 => self.conv_input(steps, groups),
            1 => self.conv_filters(steps, groups),
            _ => self.summed(self.dy, Some(1)),
        }
    }

    /// A convolution by the mirrored filters, of `dy` with zeros where the strides skipped.
    fn conv_input(&self, (strides, dilations): Steps, groups: i64) -> Term<'t> {
        let (x, shape) = (self.args[0].shape(), self.args[1].shape());
        let (outputs, channels, lens) = (shape[0].floor_div(groups), &shape[1], &shape[2..]);
        let mut filters = self.args[1]
            .reshape([&[groups.into(), outputs.clone()], &shape[1..]].concat())
            .transpose(chain([0, 2, 1], 3..=shape.len()))
            .reshape([&[channels * groups, outputs], lens].concat());
        let mut dy = self.dy;
        for (number, len) in lens.iter().enumerate() {
            let (axis, reach) = (number + 2, (len - 1) * step_at(dilations, number));
            dy = spread(dy, axis, &reach, step_at(strides, number), &(&x[axis] + &reach));
            filters = flip(filters, axis);
        }
        let conv = Op::Conv { strides: Vec::new(), dilations: dilations.to_vec(), groups };
        dy.with(conv, &[filters]).reshape(x)
    }

    /// A product over every window of every sample.
    fn conv_filters(&self, steps: Steps, groups: i64) -> Term<'t> {
        let (x, filters, y) = (self.args[0], self.args[1].shape(), self.dy.shape());
        let [columns] = x.expanding(|e| Ok([e.columns(x.value, &filters, steps, groups)?]));
        let (outputs, depth) = (filters[0].floor_div(groups), Size::product(&filters[1..]));
        let rows = vec![y[0].clone(), groups.into(), outputs.clone(), Size::product(&y[2..])];
        let shape = [groups.into(), outputs, depth];
        summed_product(self.dy.reshape(rows), columns.transposed(), &shape).reshape(filters)
    }

    pub(super) fn pool(&self, op: &Op, lens: &[Size], steps: Steps) -> Term<'t> {
        let (x, shape) = (self.args[0], self.args[0].shape());
        let [windows] = x.expanding(|e| Ok([e.windows(x.value, lens, steps)?]));
        let kept = [self.y.shape(), vec![1.into(); lens.len()]].concat();
        let dy = self.dy.wide().reshape(kept.clone());
        let shares = match op {
            Op::MaxPool { .. } => dy.only_if(is_chosen(windows, self.y.reshape(kept), lens)),
            _ => (dy / dy.size(Size::product(lens))).broadcast(windows.shape()),
        };
        (0..lens.len()).rev().fold(shares, |shares, number| {
            let axis = shape.len() - lens.len() + number;
            let (stride, dilation) = (step_at(steps.0, number), step_at(steps.1, number));
            shares.map(Op::Unwindow { axis, size: shape[axis].clone(), stride, dilation })
        })
    }
}

/// True at one entry of each window, which is PyTorch's: the last NaN, or else the first maximum.
fn is_chosen<'t>(windows: Term<'t>, greatest: Term<'t>, lens: &[Size]) -> Term<'t> {
    let order = windows.offsets(lens);
    let of_numbers = windows.equals(greatest).select(-order, order.number(f64::NEG_INFINITY));
    let priority = windows.binary(Ne, windows).select(order + 1.0, of_numbers);
    let axes = (windows.rank().saturating_sub(lens.len())..windows.rank()).collect_vec();
    priority.equals(priority.reduce(Reduction::Max, &axes))
}
