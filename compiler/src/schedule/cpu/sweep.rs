//! Vector loops along a range of indices.

use itertools::Itertools;
use opweld_ir::Size;
use opweld_ir::kernel::{Comparison, Operand, Scalar, Val};

use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, Spread};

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
    /// Whether it may start and end anywhere.
    is_ragged: bool,
}

/// One vector of a sweep.
pub(super) struct Step<'b> {
    /// Its indices.
    pub index: Size,
    /// The index in its first lane.
    pub first: Val<'b>,
    /// The lanes that are in range, if not all are.
    pub tail: Option<Val<'b>>,
    /// Which of the unrolled vectors it is.
    pub slot: usize,
}

impl Sweep {
    /// One run.
    pub fn plain(len: &Size) -> Self {
        Self { len: len.clone(), run: len.clone(), unroll: 1, is_ragged: false }
    }

    /// One run, any part of which can be taken.
    pub fn ragged(len: &Size) -> Self {
        Self::plain(len).in_any_part()
    }

    /// The same runs, for a range that may start and end anywhere.
    pub fn in_any_part(self) -> Self {
        Self { is_ragged: true, ..self }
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
            let sweep = Self { run: run.clone(), ..Self::plain(len) };
            let penalty = cx.rehearse(|cx| {
                let (outer, _) = cx.tiles();
                probe(
                    cx,
                    &(cx.uniform(outer, &sweep.runs()) * &run
                        + cx.name(Spread::Consecutive(outer), &run)),
                );
            });
            let cost = f64::from(1 + penalty) * Self::idleness(cx, &run);
            if cost < best.1 {
                best = (sweep, cost);
            }
            if penalty == 0 && run == *len {
                break;
            }
        }
        best
    }

    /// The vectors that runs of this length take, over those that they would fill.
    pub fn idleness(cx: &Emitter, run: &Size) -> f64 {
        let vectors = run.expected().max(1.0) / cx.lanes as f64;
        // Starting a run costs about as much as a vector does.
        (vectors.ceil() + 1.0) / vectors
    }

    pub fn unrolled(self, unroll: usize) -> Self {
        Self { unroll, ..self }
    }

    pub fn run(&self) -> &Size {
        &self.run
    }

    fn runs(&self) -> Size {
        self.len.exact_div(&self.run).unwrap_or(1.into())
    }

    /// Whether all its vectors are full, and start at a multiple of their length.
    pub fn is_whole(&self, cx: &Emitter) -> bool {
        !self.is_ragged && self.run.exact_div(cx.lanes as i64).is_some()
    }

    pub fn all<'b>(&self, cx: &Emitter<'b>, visit: impl FnMut(Step<'b>)) {
        self.over(cx, cx.b.index(0), cx.size(&self.len), visit);
    }

    /// Unless the sweep is ragged, `start` is a multiple of the lane count, and so is `end` unless it
    /// is the length.
    pub fn over<'b>(
        &self,
        cx: &Emitter<'b>,
        start: Val<'b>,
        end: Val<'b>,
        mut visit: impl FnMut(Step<'b>),
    ) {
        let lanes = cx.lanes as i64;
        let is_whole = self.is_whole(cx);
        let stride = lanes * self.unroll as i64;
        self.each_run(cx, (start, end), |step, (start, end)| {
            let rest = if is_whole && self.unroll == 1 {
                end
            } else {
                start + (end - start).floor_div(stride) * stride
            };
            cx.b.repeat(start, rest, stride, |first| {
                for slot in 0..self.unroll {
                    visit(Step { slot, ..step(first + slot as i64 * lanes, None) })
                }
            });
            if !is_whole || self.unroll > 1 {
                cx.b.repeat(rest, end, lanes, |first| {
                    let tail = if is_whole { None } else { Some(cx.first_lanes(end - first)) };
                    visit(step(first, tail))
                });
            }
        });
    }

    /// Starts each run `lead(index)` lanes before its first index. `visit` is also told whether the
    /// vector's last lane is in the run.
    pub fn over_shifted<'b>(
        &self,
        cx: &Emitter<'b>,
        range: Range<'b>,
        lead: impl Fn(Val<'b>) -> Val<'b>,
        mut visit: impl FnMut(Step<'b>, Val<'b>),
    ) {
        let lanes = cx.lanes as i64;
        self.each_run(cx, range, |step, (start, end)| {
            let lead = start.lt(end).select(lead(step(start, None).first), 0);
            let body = (start - lead) + lead.min(1) * lanes;
            let rest = body + (end - body).max(0).floor_div(lanes) * lanes;
            // Both ends share their code: the first round is the head, the second the rest.
            cx.b.repeat(lead.eq(0).select(cx.b.index(1), 0), 2, 1, |round| {
                cx.b.repeat(body, round.eq(0).select(body, rest), lanes, |first| {
                    visit(step(first, None), cx.b.integer(Scalar::Bool, 1))
                });
                let first = round.eq(0).select(start - lead, rest);
                cx.b.when(first.lt(end), || {
                    visit(
                        step(first, Some(cx.is_between(Spread::Consecutive(first), (start, end)))),
                        first.le(end - lanes),
                    )
                });
            });
        });
    }

    /// `visit` gets the means to make a step from a position in the run, and the positions to cover.
    fn each_run<'b>(
        &self,
        cx: &Emitter<'b>,
        (start, end): Range<'b>,
        visit: impl FnOnce(&dyn Fn(Val<'b>, Option<Val<'b>>) -> Step<'b>, Range<'b>),
    ) {
        let one = |before: Size, skipped: Val<'b>, range| {
            let index = |first| &before + cx.consecutive(first, &self.run);
            visit(
                &|first, tail| Step { index: index(first), first: skipped + first, tail, slot: 0 },
                range,
            )
        };
        if self.run == self.len {
            return one(0.into(), cx.b.index(0), (start, end));
        }
        let run = cx.size(&self.run);
        let is_all = start.as_integer() == Some(0)
            && end.as_integer().is_some()
            && end.as_integer() == self.len.as_constant();
        cx.b.repeat(start.floor_div(run), end.ceil_div(run), 1, |number| {
            let skipped = number * run;
            let range = if is_all {
                (start, run)
            } else {
                ((start - skipped).max(0), (end - skipped).min(run))
            };
            one(cx.uniform(number, &self.runs()) * &self.run, skipped, range);
        });
    }
}

impl<'b> Emitter<'b> {
    /// A mask of the first `count` lanes, or of all if there are fewer.
    pub fn first_lanes(&self, count: impl Operand<'b>) -> Val<'b> {
        let count = count.like(self.b.index(0)).min(self.lanes as i64);
        self.b.lane_numbers(Scalar::I32, self.lanes).lt(count.to(Scalar::I32))
    }

    /// Whether an index lies in `start..end`, in each lane.
    pub fn is_between(&self, index: Spread<'b>, (start, end): Range<'b>) -> Val<'b> {
        self.lanes_of(index.plus(-start)).compare(Comparison::LtUnsigned, (end - start).max(0))
    }

    /// A mask of one lane, or of none if `lane` is a little outside the vector.
    pub fn lane_is(&self, lane: Val<'b>) -> Val<'b> {
        self.b.lane_numbers(Scalar::I32, self.lanes).eq(lane.to(Scalar::I32))
    }
}
