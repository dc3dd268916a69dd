//! Convolution and pooling: a product or a reduction over sliding windows.

use itertools::chain;

use super::{Expansion, Result};
use crate::Binary::Add;
use crate::{Op, PadMode, Reduction, Size, Value};

/// The strides and the dilations.
pub(crate) type Steps<'a> = (&'a [i64], &'a [i64]);

/// An empty list of strides or dilations has one for every axis.
pub(crate) fn step_at(steps: &[i64], axis: usize) -> i64 {
    steps.get(axis).copied().unwrap_or(1)
}

/// The transposes that give `conv` its two operands, from those of its channels-last form.
pub fn channels_first_orders(conv: &Op, rank: usize) -> [Vec<usize>; 2] {
    let image = chain([0, rank - 1], 1..rank - 1).collect();
    if let Op::ConvFilterGradient { .. } = conv {
        return [Vec::clone(&image), image];
    }
    let summed = rank - 2;
    let outputs = rank - 1;
    let leading = if matches!(conv, Op::ConvTranspose { .. }) {
        [summed, outputs]
    } else {
        [outputs, summed]
    };
    [image, chain(leading, 0..rank - 2).collect()]
}

impl Expansion<'_> {
    /// The last axes of `x` become the windows' positions. Their entries are as many axes after those.
    pub fn windows(&mut self, x: Value, lens: &[Size], (strides, dilations): Steps) -> Result {
        let first = self.graph.ty(x).rank() - lens.len();
        lens.iter().enumerate().try_fold(x, |x, (number, len)| {
            let stride = step_at(strides, number);
            let dilation = step_at(dilations, number);
            self.apply(Op::Window { axis: first + number, len: len.clone(), stride, dilation }, [x])
        })
    }

    pub(super) fn pool(
        &mut self,
        kind: Reduction,
        x: Value,
        lens: &[Size],
        steps: Steps,
    ) -> Result {
        let rank = self.graph.ty(x).rank();
        let windows = self.windows(x, lens, steps)?;
        self.apply(
            Op::Reduce { kind, axes: (rank..rank + lens.len()).collect(), keep: false },
            [windows],
        )
    }

    /// For each sample and group, a matrix with a column for each window that `filters` meet.
    pub fn columns(&mut self, x: Value, filters: &[Size], steps: Steps, groups: i64) -> Result {
        let rank = filters.len();
        let windows = self.windows(x, &filters[2..], steps)?;
        let shape = self.shape(windows);
        let depth = Size::product(&filters[1..]);
        let positions = Size::product(&shape[2..rank]);
        let perm = chain!(0..2, rank..2 * rank - 2, 2..rank).collect();
        let columns = self.apply(Op::Transpose { perm }, [windows])?;
        self.reshape(columns, vec![shape[0].clone(), groups.into(), depth, positions])
    }

    /// For each group, its filters times those columns. The result has `shape`.
    pub(super) fn conv(
        &mut self,
        args: &[Value],
        steps: Steps,
        groups: i64,
        shape: Vec<Size>,
    ) -> Result {
        let filters = self.shape(args[1]);
        let depth = Size::product(&filters[1..]);
        let columns = self.columns(args[0], &filters, steps, groups)?;
        let rows =
            self.reshape(args[1], vec![groups.into(), filters[0].floor_div(groups), depth])?;
        let product = self.apply(Op::Matmul, [rows, columns])?;
        let y = self.reshape(product, shape)?;
        self.with_bias(y, args.get(2))
    }

    /// Each entry of the image times the filters is a window, and the windows are added up in their
    /// places. So no zero is ever put between the entries.
    pub(super) fn conv_transpose(
        &mut self,
        args: &[Value],
        (strides, dilations): Steps,
        groups: i64,
        crops: &[(Size, Size)],
    ) -> Result {
        let image = self.shape(args[0]);
        let filters = self.shape(args[1]);
        let rank = image.len();
        let channels = filters[0].floor_div(groups);
        let columns =
            vec![image[0].clone(), groups.into(), channels.clone(), Size::product(&image[2..])];
        let columns = self.reshape(args[0], columns)?;
        let rows =
            self.reshape(args[1], vec![groups.into(), channels, Size::product(&filters[1..])])?;
        let rows = self.apply(Op::Transpose { perm: vec![0, 2, 1] }, [rows])?;
        let product = self.apply(Op::Matmul, [rows, columns])?;

        let outputs = [image[0].clone(), &filters[1] * groups];
        let windows = self.reshape(product, [&outputs, &filters[2..], &image[2..]].concat())?;
        let perm = chain!(0..2, rank..2 * rank - 2, 2..rank).collect();
        let mut y = self.apply(Op::Transpose { perm }, [windows])?;
        let mut pads = vec![Default::default(); rank];
        for axis in (2..rank).rev() {
            let stride = step_at(strides, axis - 2);
            let dilation = step_at(dilations, axis - 2);
            let size = (&image[axis] - 1) * stride + (&filters[axis] - 1) * dilation + 1;
            y = self.apply(Op::Unwindow { axis, size, stride, dilation }, [y])?;
            if let Some((before, after)) = crops.get(axis - 2) {
                pads[axis] = (-before, -after);
            }
        }
        let y = self.apply(Op::Pad { pads, mode: PadMode::Constant }, [y])?;
        self.with_bias(y, args.get(2))
    }

    /// For each group, a product over every window of every sample. The filters have `shape`.
    pub(super) fn conv_filter_gradient(
        &mut self,
        args: &[Value],
        steps: Steps,
        groups: i64,
        shape: Vec<Size>,
    ) -> Result {
        let columns = self.columns(args[0], &shape, steps, groups)?;
        let [images, _, depth, places] =
            self.shape(columns).try_into().expect("they are matrices for each sample and group");
        let terms = &images * &places;
        let outputs = shape[0].floor_div(groups);
        let windows = self.apply(Op::Transpose { perm: vec![1, 0, 3, 2] }, [columns])?;
        let windows = self.reshape(windows, vec![groups.into(), terms.clone(), depth])?;
        let dy = self.reshape(args[1], vec![images, groups.into(), outputs.clone(), places])?;
        let dy = self.apply(Op::Transpose { perm: vec![1, 2, 0, 3] }, [dy])?;
        let dy = self.reshape(dy, vec![groups.into(), outputs, terms])?;
        let product = self.apply(Op::Matmul, [dy, windows])?;
        self.reshape(product, shape)
    }

    /// `conv` itself, between transposes.
    pub(super) fn channels_last(&mut self, conv: &Op, args: &[Value]) -> Result {
        let rank = self.graph.ty(args[0]).rank();
        let mut args = args.to_vec();
        for (arg, perm) in args.iter_mut().zip(channels_first_orders(conv, rank)) {
            *arg = self.apply(Op::Transpose { perm }, [*arg])?;
        }
        let y = self.graph.add(conv.clone(), &args)?;
        self.apply(Op::Transpose { perm: chain!([0], 2..rank, [1]).collect() }, [y])
    }

    fn with_bias(&mut self, y: Value, bias: Option<&Value>) -> Result {
        let Some(&bias) = bias else { return Ok(y) };
        let bias = self.along(bias, 1, y)?;
        self.apply(Add, [y, bias])
    }
}
