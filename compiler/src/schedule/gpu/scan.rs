//! Running sums: along a row by a warp, or down a column by a thread. Floats are summed in f64.
//!
//! If those teams are too few to fill a GPU, each sum is cut into parts:
//!
//! ```text
//! partial: for each part of each sum, in parallel: add up its terms
//! scan:    for each part of each sum, in parallel: start from the earlier parts, and run through it
//! ```

use opweld_ir::kernel::{Pointer, Scalar, Val, WARP};
use opweld_ir::{Size, Value};

use super::team::Team;
use super::{THREADS, WANTED_BLOCKS};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task};

/// A thread takes at least so many terms of a part, which pays for the launch before it.
const LEAST_TERMS: i64 = 32;

/// It adds up at most so many of the earlier parts.
const MOST_EARLIER: i64 = 256;

struct Scan<'a> {
    value: Value,
    reverse: bool,
    /// The result as `[outer, len, width]`.
    outer: Size,
    len: &'a Size,
    width: Size,
    wide: Scalar,
    /// The threads that share a sum.
    team: i64,
    parts: Size,
}

/// One thread, with its team's part of a sum.
struct Member<'e, 'b> {
    cx: &'e Emitter<'b>,
    scan: &'e Scan<'e>,
    number: Val<'b>,
    sum: Val<'b>,
    part: Val<'b>,
}

pub(super) fn schedule(task: Task, value: Value, axis: usize, reverse: bool) -> Schedule {
    let ty = task.body.ty(value);
    let outer = Size::product(&ty.shape[..axis]);
    let len = &ty.shape[axis];
    let width = Size::product(&ty.shape[axis + 1..]);
    let wide = if ty.dtype.is_float() { Scalar::F64 } else { scalar::held_as(ty.dtype) };
    let team = if width == 1 { WARP } else { 1 };
    let to_fill = Size::from(WANTED_BLOCKS * THREADS / team).floor_div(&outer * &width);
    let parts =
        to_fill.minimum(len.floor_div(team * LEAST_TERMS)).minimum(team * MOST_EARLIER).maximum(1);
    let scan = Scan { value, reverse, outer, len, width, wide, team, parts };

    let mut schedule = Schedule::from(scan.stage(task, Skeleton::Scan, |member| member.run()));
    let is_cut = scan.parts.exceeds(1);
    if is_cut != 0 {
        let partial = scan.stage(task, Skeleton::Partial, |member| member.add_up());
        schedule.stages.insert(0, partial.only_if(&is_cut));
        let bytes = is_cut * &scan.parts * scan.sums() * wide.bytes() as i64;
        schedule.panels = Some(PanelSource::Temporary(bytes));
    }
    schedule
}

impl Scan<'_> {
    fn sums(&self) -> Size {
        &self.outer * &self.width
    }

    fn stage(&self, task: Task, skeleton: Skeleton, work: impl FnOnce(&Member)) -> Stage {
        let teams = &self.parts * self.sums();
        task.gpu_stage(skeleton, THREADS, 1, |cx| {
            let team = (cx.tile() * THREADS + cx.b.thread()).floor_div(self.team);
            let (part, sum) = cx.split(team, &self.parts, &self.sums());
            let number = cx.b.thread() & (self.team - 1);
            cx.b.when(team.lt(cx.size(&teams)), || {
                work(&Member { cx, scan: self, number, sum, part })
            });
            (&teams * self.team).ceil_div(THREADS)
        })
    }
}

impl<'e, 'b> Member<'e, 'b> {
    /// Visits this thread's terms in order, each with its point and offset. Past the end they are zero.
    fn each_term(&self, visit: impl FnOnce(Val<'b>, Point<'e, 'b>, Size)) {
        let cx = self.cx;
        let Scan { value, reverse, outer, len, width, wide, team, parts } = self.scan;
        let (matrix, column) = cx.split(self.sum, outer, width);
        let origin = cx.uniform(matrix, outer) * *len * width + cx.uniform(column, width);
        let span = cx.size(&len.ceil_div(parts));
        let start = self.part * span;
        let end = (start + span).min(cx.size(len));
        cx.b.repeat(start, end, *team, |first| {
            let step = first + self.number;
            let position = if *reverse { cx.size(len) - 1 - step } else { step };
            let offset = &origin + cx.uniform(position, len) * width;
            let mut point = cx.point_if(step.lt(end));
            let term = point.at_offset(cx.body.node(*value).args[0], &offset).to(*wide);
            visit(step.lt(end).select(term, 0), point, offset);
        });
    }

    fn total_of(&self, part: Val<'b>) -> Pointer<'b> {
        self.cx.panels(self.scan.wide).at(part * self.cx.size(&self.scan.sums()) + self.sum)
    }

    fn sum_of_team(&self, own: Val<'b>) -> Val<'b> {
        let b = self.cx.b;
        let team = Team { low: b.index(0), high: b.index(self.scan.team.ilog2().into()) };
        team.combine_in_warp(own, |a, b| a + b)
    }

    fn add_up(&self) {
        let total = self.cx.b.variable(self.cx.b.integer(self.scan.wide, 0));
        self.each_term(|term, _, _| total.set(total.get() + term));
        let total = self.sum_of_team(total.get());
        self.total_of(self.part).store_masked(total, Some(self.number.eq(0)));
    }

    fn run(&self) {
        let Self { cx, scan, number, .. } = *self;
        let carried = cx.b.variable(cx.b.integer(scan.wide, 0));
        if scan.parts != 1 {
            cx.b.repeat(number, self.part, scan.team, |earlier| {
                carried.set(carried.get() + self.total_of(earlier).load(1))
            });
            carried.set(self.sum_of_team(carried.get()));
        }
        self.each_term(|term, mut point, offset| {
            // Each round adds the threads twice as far back as the last did.
            let mut own = term;
            for back in (0..scan.team.ilog2()).map(|round| 1_i64 << round) {
                let earlier = own.shuffle_from((number - back) & (WARP - 1));
                own = number.ge(back).select(own + earlier, own);
            }
            let sum = carried.get() + own;
            carried.set(if scan.team == 1 { sum } else { sum.shuffle_from(scan.team - 1) });
            point.give(scan.value, scalar::round(sum, cx.body.ty(scan.value).dtype));
            point.store_all(&offset);
        });
    }
}
