//! Gradients of convolution, pooling and resizing.

use itertools::{Itertools, chain};

use super::Step;
use super::movement::flip;
use super::term::Term;
use crate::Binary::Ne;
use crate::op::{Steps, channels_first_orders, step_at};
use crate::{Op, PadMode, Reduction, Size, Update};

impl<'t> Step<'t> {
    pub(super) fn conv(&self, steps: Steps, groups: i64) -> Term<'t> {
        match self.operand {
            0 => self.conv_input(steps, groups),
            1 => conv_filters(self.args[0], self.dy, self.args[1].shape(), steps, groups),
            _ => self.summed(self.dy, Some(1)),
        }
    }

    fn conv_input(&self, (strides, dilations): Steps, groups: i64) -> Term<'t> {
        let image = self.args[0].shape();
        let filters = self.args[1].shape();
        let windows = self.dy.shape();
        // Mirroring copies the filters, and a transposed convolution at worst stores its windows.
        let count = Size::product(chain(&windows[..1], &windows[2..]));
        let has_few_windows = (filters[0].floor_div(groups) - count).is_never_negative();
        if strides.iter().all(|&stride| stride == 1) && !has_few_windows {
            return self.mirrored_conv(dilations, groups);
        }
        // The last entries of an axis may be in no window.
        let crop = |axis: usize| {
            let reach = (&filters[axis] - 1) * step_at(dilations, axis - 2) + 1;
            let covered = (&windows[axis] - 1) * step_at(strides, axis - 2) + reach;
            (Size::default(), covered - &image[axis])
        };
        let crops = (2..image.len()).map(crop).collect();
        let adjoint = Op::ConvTranspose {
            strides: strides.to_vec(),
            dilations: dilations.to_vec(),
            groups,
            crops,
        };
        self.dy.with(adjoint, &[self.args[1]]).reshape(image)
    }

    /// Without strides, the adjoint is a convolution by the mirrored filters.
    fn mirrored_conv(&self, dilations: &[i64], groups: i64) -> Term<'t> {
        let shape = self.args[1].shape();
        let outputs = shape[0].floor_div(groups);
        let taps = &shape[2..];
        let mut filters = self.args[1]
            .reshape([&[groups.into(), outputs.clone()], &shape[1..]].concat())
            .transpose(chain([0, 2, 1], 3..=shape.len()))
            .reshape([&[&shape[1] * groups, outputs], taps].concat());
        let mut pads = vec![Default::default(); 2];
        for (number, len) in taps.iter().enumerate() {
            let border = (len - 1) * step_at(dilations, number);
            pads.push((border.clone(), border));
            filters = flip(filters, number + 2);
        }
        let padded = self.dy.map(Op::Pad { pads, mode: PadMode::Constant });
        let conv = Op::Conv { strides: Vec::new(), dilations: dilations.to_vec(), groups };
        padded.with(conv, &[filters]).reshape(self.args[0].shape())
    }

    /// It is a convolution's adjoint, so `dy` takes the place of that one's image.
    pub(super) fn conv_transpose(
        &self,
        steps: Steps,
        groups: i64,
        crops: &[(Size, Size)],
    ) -> Term<'t> {
        let mut pads = [&[Default::default(), Default::default()], crops].concat();
        pads.resize(self.dy.rank(), Default::default());
        let image = self.dy.map(Op::Pad { pads, mode: PadMode::Constant });
        let conv = Op::Conv { strides: steps.0.to_vec(), dilations: steps.1.to_vec(), groups };
        match self.operand {
            0 => image.with(conv, &[self.args[1]]).reshape(self.args[0].shape()),
            1 => conv_filters(image, self.args[0], self.args[1].shape(), steps, groups),
            _ => self.summed(self.dy, Some(1)),
        }
    }

    /// By the rule of `conv` itself, between transposes.
    pub(super) fn channels_last(&self, conv: &Op) -> Option<Term<'t>> {
        let orders = channels_first_orders(conv, self.dy.rank());
        let mut args = self.args.clone();
        for (arg, order) in args.iter_mut().zip(&orders) {
            *arg = arg.transpose(order.clone());
        }
        let [y, dy] = [self.y, self.dy].map(|term| term.transpose(orders[0].clone()));
        let gradient = Step { args, operand: self.operand, y, dy }.gradient(conv)?;
        let Some(order) = orders.get(self.operand) else { return Some(gradient) };
        Some(gradient.transpose((0..order.len()).sorted_by_key(|&axis| order[axis])))
    }

    pub(super) fn resize(&self, axis: usize) -> Term<'t> {
        let x = self.wide(0);
        let [places, is_inside] = x.expanding(|e| e.taps(x.value, self.args[1].value, axis));
        let mut for_all_taps = self.dy.shape();
        for_all_taps.insert(axis, 1.into());
        let dy = self.dy.wide().reshape(for_all_taps);
        if self.operand == 0 {
            let weights = self.args[2].cast(x.dtype());
            let [weights] = x.expanding(|e| Ok([e.beside_taps(weights.value, x.value, axis)?]));
            let shares = (dy * weights).only_if(is_inside);
            let zeros = x.number(0.0).broadcast(x.shape());
            return zeros.with(Op::Scatter { axis, update: Update::Add }, &[places, shares]);
        }
        let terms = (dy * x.with(Op::Gather { axis }, &[places])).only_if(is_inside);
        terms.sum_to(&is_inside.shape()).reshape(self.args[2].shape())
    }

    pub(super) fn pool(&self, op: &Op, lens: &[Size], steps: Steps) -> Term<'t> {
        let x = self.args[0];
        let shape = self.args[0].shape();
        let [windows] = x.expanding(|e| Ok([e.windows(x.value, lens, steps)?]));
        let kept = [self.y.shape(), vec![1.into(); lens.len()]].concat();
        let dy = self.dy.wide().reshape(kept.clone());
        let shares = match op {
            Op::MaxPool { .. } => dy.only_if(is_chosen(windows, self.y.reshape(kept), lens)),
            _ => (dy / dy.size(Size::product(lens))).broadcast(windows.shape()),
        };
        (0..lens.len()).rev().fold(shares, |shares, number| {
            let axis = shape.len() - lens.len() + number;
            let stride = step_at(steps.0, number);
            let dilation = step_at(steps.1, number);
            shares.map(Op::Unwindow { axis, size: shape[axis].clone(), stride, dilation })
        })
    }
}

/// The gradient of filters of this shape.
fn conv_filters<'t>(
    image: Term<'t>,
    dy: Term<'t>,
    filters: Vec<Size>,
    steps: Steps,
    groups: i64,
) -> Term<'t> {
    let gradient = Op::ConvFilterGradient {
        window: filters[2..].to_vec(),
        strides: steps.0.to_vec(),
        dilations: steps.1.to_vec(),
        groups,
    };
    image.with(gradient, &[dy]).reshape(filters)
}

/// True at one entry of each window, which is PyTorch's: the last NaN, or else the first maximum.
fn is_chosen<'t>(windows: Term<'t>, greatest: Term<'t>, lens: &[Size]) -> Term<'t> {
    let order = windows.offsets(lens);
    let of_numbers = windows.equals(greatest).select(-order, order.number(f64::NEG_INFINITY));
    let priority = windows.binary(Ne, windows).select(order + 1.0, of_numbers);
    let axes = (windows.rank().saturating_sub(lens.len())..windows.rank()).collect_vec();
    priority.equals(priority.reduce(Reduction::Max, &axes))
}
