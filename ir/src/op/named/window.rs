//! Convolution and pooling: a product or a reduction over sliding windows.

use itertools::chain;

use super::{Expansion, Result};
use crate::Binary::Add;
use crate::{Op, Reduction, Size, Value};

/// The strides and the dilations.
pub(crate) type Steps<'a> = (&'a [i64], &'a [i64]);

/// An empty list of strides or dilations has one for every axis.
pub(crate) fn step_at(steps: &[i64], axis: usize) -> i64 {
    steps.get(axis).copied().unwrap_or(1)
}

impl Expansion<'_> {
    /// The last axes of `x` become the windows' positions. Their entries are as many axes after those.
    pub fn windows(&mut self, x: Value, lens: &[Size], (strides, dilations): Steps) -> Result {
        let first = self.graph.ty(x).rank() - lens.len();
        lens.iter().enumerate().try_fold(x, |x, (number, len)| {
            let (stride, dilation) = (step_at(strides, number), step_at(dilations, number));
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
        let (rank, windows) = (self.graph.ty(x).rank(), self.windows(x, lens, steps)?);
        self.apply(
            Op::Reduce { kind, axes: (rank..rank + lens.len()).collect(), keep: false },
            [windows],
        )
    }

    /// For each sample and group, a matrix with a column for each window that `filters` meet.
    pub fn columns(&mut self, x: Value, filters: &[Size], steps: Steps, groups: i64) -> Result {
        let (rank, windows) = (filters.len(), self.windows(x, &filters[2..], steps)?);
        let shape = self.shape(windows);
        let (depth, positions) = (Size::product(&filters[1..]), Size::product(&shape[2..rank]));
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
        let Some(&bias) = args.get(2) else { return Ok(y) };
        let bias = self.along(bias, 1, y)?;
        self.apply(Add, [y, bias])
    }
}
