//! Vector loops along a stretch of indices.

use itertools::Itertools;
use opweld_ir::Size;
use opweld_ir::kernel::{Operand, Scalar, Val};

use super::emitter::Emitter;
use super::index::Spread;
use crate::cost::estimate;

/// `len` indices, taken in runs that no vector straddles.
///
/// A reshape may have joined several axes into the one that is swept. Runs as long as the last of
/// them keep each vector within one row of the source, where it can be loaded whole.
#[derive(Clone)]
pub(super) struct Sweep {
    len: Size,
    run: Size,
    /// How many vectors an iteration of the main loop takes.
    unroll: usize,
}

/// One vector of a sweep.
pub(super) struct Step<'b> {
    /// Its indices.
    pub index: Size,
    /// The index in its first lane.
    pub first: Val<'b>,
    /// The lanes that are before the end, if not all are.
    pub tail: Option<Val<'b>>,
    /// Which of the unrolled vectors it is.
    pub slot: usize,
}

impl Sweep {
    /// One run.
    pub fn plain(len: &Size) -> Self {
        Self { len: len.clone(), run: len.clone(), unroll: 1 }
    }

    /// The runs that make the accesses in `probe` cheapest, and that cost for each vector.
    pub fn fitted(cx: &Emitter, len: &Size, probe: impl Fn(&Emitter, &Size)) -> (Self, f64) {
        let shapes = cx.body.values().map(|value| &cx.body.ty(value).shape);
        let suffixes =
            shapes.flat_map(|shape| (0..shape.len()).map(|axis| Size::product(&shape[axis..])));
        let runs = [len.clone()]
            .into_iter()
            .chain(suffixes.filter(|run| len.exact_div(run).is_some()))
            .unique();
        let mut best = (Self::plain(len), f64::INFINITY);
        for run in runs {
            let (sweep, elements) =
                (Self { run: run.clone(), ..Self::plain(len) }, estimate(&run).max(1.0));
            let penalty = cx.rehearse(|cx| {
                let (outer, _) = cx.tiles();
                probe(
                    cx,
                    &(cx.uniform(outer, &sweep.runs()) * &run
                        + cx.name(Spread::Consecutive(outer), &run)),
                );
            });
            // Starting a run costs about as much as a vector does.
            let vectors = (elements / cx.lanes as f64).ceil() + 1.0;
            let cost = f64::from(1 + penalty) * vectors * cx.lanes as f64 / elements;
            if cost < best.1 {
                best = (sweep, cost);
            }
            if penalty == 0 && run == *len {
                break;
            }
        }
        best
    }

    pub fn unrolled(self, unroll: usize) -> Self {
        Self { unroll, ..self }
    }

    fn runs(&self) -> Size {
        self.len.exact_div(&self.run).unwrap_or(1.into())
    }

    /// Whether every vector starts at a multiple of its length, given that the sweep does.
    pub fn stays_aligned(&self, cx: &Emitter) -> bool {
        self.run == self.len || self.run.exact_div(cx.lanes as i64).is_some()
    }

    pub fn all<'b>(&self, cx: &Emitter<'b>, visit: impl FnMut(Step<'b>)) {
        self.over(cx, cx.b.index(0), cx.size(&self.len), visit);
    }

    /// `start` is a multiple of the lane count, and so is `end` unless it is the length.
    pub fn over<'b>(
        &self,
        cx: &Emitter<'b>,
        start: Val<'b>,
        end: Val<'b>,
        mut visit: impl FnMut(Step<'b>),
    ) {
        if self.run == self.len {
            return self.along_run(cx, start, end, &mut visit);
        }
        let run = cx.size(&self.run);
        cx.b.repeat(start.floor_div(run), end.ceil_div(run), 1, |number| {
            let (before, skipped) = (cx.uniform(number, &self.runs()) * &self.run, number * run);
            self.along_run(cx, (start - skipped).max(0), (end - skipped).min(run), &mut |step| {
                visit(Step { index: &before + step.index, first: skipped + step.first, ..step });
            });
        });
    }

    fn along_run<'b>(
        &self,
        cx: &Emitter<'b>,
        start: Val<'b>,
        end: Val<'b>,
        visit: &mut dyn FnMut(Step<'b>),
    ) {
        let lanes = cx.lanes as i64;
        let mut step = |first: Val<'b>, tail, slot| {
            // A run of one has no index to spread, so its other lanes are masked off like any tail.
            visit(Step {
                index: cx.name(Spread::Consecutive(first), &self.run.maximum(2)),
                first,
                tail,
                slot,
            });
        };
        let stride = lanes * self.unroll as i64;
        let is_whole = self.run.exact_div(lanes).is_some();
        let rest = if is_whole && self.unroll == 1 {
            end
        } else {
            start + (end - start).floor_div(stride) * stride
        };
        cx.b.repeat(start, rest, stride, |first| {
            (0..self.unroll).for_each(|slot| step(first + slot as i64 * lanes, None, slot))
        });
        if !is_whole || self.unroll > 1 {
            cx.b.repeat(rest, end, lanes, |first| {
                step(first, (!is_whole).then(|| cx.first_lanes(end - first)), 0)
            });
        }
    }
}

impl<'b> Emitter<'b> {
    /// A mask of the first `count` lanes, or of all if there are fewer.
    pub fn first_lanes(&self, count: impl Operand<'b>) -> Val<'b> {
        let count = count.like(self.b.index(0)).min(self.lanes as i64);
        self.b.lane_numbers(Scalar::I32, self.lanes).lt(count.to(Scalar::I32))
    }
}
