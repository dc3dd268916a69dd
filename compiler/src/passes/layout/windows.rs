//! Sums and maxima over sliding windows, with the lanes across the channels.

use itertools::{Itertools, chain};
use opweld_ir::Binary::{Add, Max, Mul};
use opweld_ir::{Binary, Op, Reduction, Size, Value};

use super::{Mover, Result};
use crate::analysis::windows::Slide;
use crate::target::Machine;

/// A window of up to so many entries can be spelled out as elementwise ops on slices, which keeps
/// its terms in registers. A larger one is a reduction.
const MOST_SPELLED: i64 = 25;

/// How a window moves along each of its axes.
pub(super) struct Slides(Vec<Slide>);

impl Slides {
    pub fn new(
        axes: impl Iterator<Item = usize>,
        lens: &[Size],
        strides: &[i64],
        dilations: &[i64],
    ) -> Self {
        let slide = |(number, (axis, len)): (usize, (usize, &Size))| {
            let [stride, dilation] =
                [strides, dilations].map(|steps| steps.get(number).copied().unwrap_or(1));
            Slide { axis, len: len.clone(), stride, dilation }
        };
        Self(axes.zip(lens).enumerate().map(slide).collect())
    }

    /// The window's lengths, if it is to be spelled out. A CPU has a skeleton for those of lines and planes.
    fn small_lens(&self, machine: &Machine) -> Option<Vec<i64>> {
        let is_stencil = !machine.is_gpu()
            && self.0.len() <= 2
            && self.0.iter().map(|slide| slide.axis).eq(1..=self.0.len());
        let count = Size::product(self.0.iter().map(|slide| &slide.len)).as_constant()?;
        self.0
            .iter()
            .map(|slide| slide.len.as_constant().filter(|_| count <= MOST_SPELLED && !is_stencil))
            .collect()
    }
}

impl Mover<'_> {
    /// The windows' entries follow the axes of `x`.
    pub(super) fn windows(&mut self, x: Value, slides: &Slides) -> Result {
        slides.0.iter().try_fold(x, |x, &Slide { axis, ref len, stride, dilation }| {
            self.graph.add(Op::Window { axis, len: len.clone(), stride, dilation }, &[x])
        })
    }

    /// The same, but as a reshape if each window is one place, which any product can be fused across.
    pub(super) fn windows_or_places(&mut self, x: Value, slides: &Slides) -> Result {
        match slides.0.iter().all(|slide| slide.len == 1 && slide.stride == 1) {
            true => self.reshape(x, [self.shape(x), vec![1.into(); slides.0.len()]].concat()),
            false => self.windows(x, slides),
        }
    }

    /// For each entry of a small window, in row-major order, its values in all the windows.
    fn entries(&mut self, x: Value, slides: &Slides, lens: &[i64]) -> Result<Vec<Value>> {
        let mut entries = vec![x];
        for (&Slide { axis, stride, dilation, .. }, &len) in slides.0.iter().zip(lens) {
            let count = (&self.shape(x)[axis] - (len - 1) * dilation - 1).floor_div(stride) + 1;
            let slice = |(x, entry): (Value, i64)| {
                let (start, len) = ((entry * dilation).into(), count.clone());
                self.graph.add(Op::Slice { axis, start, len, step: stride }, &[x])
            };
            entries = entries.into_iter().cartesian_product(0..len).map(slice).try_collect()?;
        }
        Ok(entries)
    }

    fn combine(&mut self, op: Binary, terms: &[Value]) -> Result {
        terms[1..].iter().try_fold(terms[0], |total, &term| self.graph.add(op, &[total, term]))
    }

    pub(super) fn pool(&mut self, kind: Reduction, x: Value, slides: &Slides) -> Result {
        if let Some(lens) = slides.small_lens(self.machine).filter(|_| kind == Reduction::Max) {
            let entries = self.entries(x, slides, &lens)?;
            return self.combine(Max, &entries);
        }
        let (rank, windows) = (self.graph.ty(x).rank(), self.windows(x, slides)?);
        let axes = (rank..rank + slides.0.len()).collect();
        self.graph.add(Op::Reduce { kind, axes, keep: false }, &[windows])
    }

    /// A convolution with one channel to a group, which as products would have one column each.
    pub(super) fn depthwise(&mut self, x: Value, filters: Value, slides: &Slides) -> Result {
        let (mut shape, filter_shape) = (self.shape(x), self.shape(filters));
        let (rank, channels, taps) = (shape.len(), &filter_shape[0], &filter_shape[2..]);
        shape[rank - 1] = channels.clone();
        let x = self.reshape(x, shape)?;
        // The weights of one entry are to be a vector.
        let weights = self.reshape(filters, vec![channels.clone(), Size::product(taps)])?;
        let weights = self.transpose(weights, [1, 0])?;
        if let Some(lens) = slides.small_lens(self.machine) {
            let mut terms = self.entries(x, slides, &lens)?;
            for (number, term) in (0..).zip(&mut terms) {
                let row = Op::Slice { axis: 0, start: number.into(), len: 1.into(), step: 1 };
                let row = self.graph.add(row, &[weights])?;
                *term = self.graph.add(Mul, &[*term, row])?;
            }
            return self.combine(Add, &terms);
        }
        let weights = self.reshape(weights, [taps, &filter_shape[..1]].concat())?;
        let windows = self.windows(x, slides)?;
        let windows =
            self.transpose(windows, chain!(0..rank - 1, rank..2 * rank - 2, [rank - 1]))?;
        let terms = self.graph.add(Mul, &[windows, weights])?;
        let axes = (rank - 1..2 * rank - 3).collect();
        self.graph.add(Op::Reduce { kind: Reduction::Sum, axes, keep: false }, &[terms])
    }
}
