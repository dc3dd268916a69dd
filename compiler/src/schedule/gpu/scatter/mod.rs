//! Scatters. All the updates of one line of the result go to one thread for each vector of columns.
//! So there are no atomics, and each entry gets its updates in order.
//!
//! ```text
//! copy:    result = operand                        skipped if they are the same memory
//! sort:    order the positions by their lines      skipped for a few indices
//! scatter: for each matrix, slot of that order, and vector of columns, in parallel:
//!              if the slot is the first of its line:
//!                  for each slot of the line: apply the updates at its position
//! ```

mod sort;

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Val};
use opweld_ir::{DType, Size, Update, Value};

use super::THREADS;
use super::variants::Variants;
use super::vectors::{full_lanes, lanes_dividing};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::emit::scatter::Scatter;
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task};
use sort::{Order, Sort};

/// Up to so many indices, comparing each with all is quicker than the launches of a sort.
const FEW_INDICES: i64 = 32;

/// The updates of one line that are fetched together, since they must be applied one by one.
const TOGETHER: i64 = 8;

/// No GPU has the memory for more indices.
const MOST_INDICES: i64 = 1 << 40;

pub(super) fn schedule(task: Task, value: Value, axis: usize, update: Update) -> Schedule {
    let scatter = &Scatter::of(task.body, value, axis, update);
    let sort = Sort::of(scatter);
    let mut variants = Variants::new();
    variants
        .add(scatter.count.at_most(FEW_INDICES), || updating(task, scatter, |own| own.by_search()));
    let is_sorted =
        variants.add(1.into(), || updating(task, scatter, |own| own.in_order(&sort.order(own.cx))));

    let mut stages = vec![copy(task, scatter)];
    let mut panels = None;
    if is_sorted != 0 {
        stages.extend(sort.stages(task).into_iter().map(|stage| stage.only_if(&is_sorted)));
        panels = Some(PanelSource::Temporary(is_sorted * sort.bytes()));
    }
    stages.extend(Schedule::from(variants).stages);
    Schedule { stages, panels }
}

fn copy(task: Task, scatter: &Scatter) -> Stage {
    let count = &scatter.outer * &scatter.len * &scatter.width;
    let lanes = lanes_dividing(&count, full_lanes(task.body, &count));
    task.gpu_stage(Skeleton::Copy, THREADS, lanes, |cx| {
        let number = cx.tile() * THREADS + cx.b.thread();
        let is_wanted = number.lt(cx.size(&cx.vectors(&count)));
        let offset = cx.vector(number, &count);
        let initial = scatter.initial(cx.point_if(is_wanted), &offset).splat(cx.lanes);
        cx.result(0).at(cx.first_of(&offset)).store_masked(initial, Some(is_wanted));
        cx.vectors(&count).ceil_div(THREADS)
    })
}

fn updating(task: Task, scatter: &Scatter, work: impl FnOnce(&Updater)) -> Stage {
    let Scatter { outer, count, width, .. } = scatter;
    let lanes = lanes_dividing(width, full_lanes(task.body, &(outer * count * width)));
    task.gpu_stage(Skeleton::Scatter, THREADS, lanes, |cx| {
        let slots = outer * count;
        let threads = &slots * cx.vectors(width);
        let thread = cx.tile() * THREADS + cx.b.thread();
        let (slot, vector) = cx.split(thread, &slots, &cx.vectors(width));
        let (matrix, slot) = cx.split(slot, outer, count);
        let updater = Updater {
            cx,
            scatter,
            dtype: cx.body.ty(cx.body.outputs()[0].1).dtype,
            matrix: cx.uniform(matrix, outer),
            slot,
            columns: cx.vector(vector, width),
        };
        cx.b.when(thread.lt(cx.size(&threads)), || work(&updater));
        threads.ceil_div(THREADS)
    })
}

/// One thread of the last launch.
struct Updater<'e, 'b> {
    cx: &'e Emitter<'b>,
    scatter: &'e Scatter,
    dtype: DType,
    matrix: Size,
    slot: Val<'b>,
    columns: Size,
}

impl<'b> Updater<'_, 'b> {
    /// With the indices as they are, each slot being a position.
    fn by_search(&self) {
        let Self { cx, scatter, slot, .. } = *self;
        let line_at =
            |position| scatter.line(cx.point(None), &cx.uniform(position, &scatter.count));
        let line = line_at(slot);
        let is_first = cx.b.variable(line.ge(0));
        cx.b.repeat(0, slot, 1, |earlier| is_first.set(is_first.get() & line_at(earlier).ne(line)));
        cx.b.when(is_first.get(), || {
            let entries = cx.b.variable(self.load(line));
            cx.b.repeat(slot, cx.size(&scatter.count), 1, |position| {
                let is_own = line_at(position).eq(line);
                entries.set(self.updated(entries.get(), self.fetch(position, is_own), is_own));
            });
            self.store(line, entries.get());
        });
    }

    fn in_order(&self, order: &Order<'b>) {
        let Self { cx, scatter, slot, .. } = *self;
        let line = order.lines.at(slot).load(1);
        let is_valid = line.lt(cx.size(&scatter.len));
        let is_own = |other: Val<'b>| {
            let exists = other.ge(0) & other.lt(cx.size(&scatter.count));
            exists & order.lines.at(other).load_masked(1, Some(exists)).eq(line)
        };
        let fetch = |other: Val<'b>, is_wanted: Val<'b>| {
            self.fetch(order.positions.at(other).load_masked(1, Some(is_wanted)), is_wanted)
        };
        // Only the last update of a line is kept.
        if scatter.update == Update::Set {
            let is_last = is_valid & !is_own(slot + 1);
            return cx.b.when(is_last, || self.store(line, fetch(slot, is_last)));
        }
        let together = cx.task.unrolling(cx.lanes as i64, TOGETHER, |trial| {
            let all = &scatter.outer * &scatter.count * &scatter.width;
            scatter.updates(trial.point(None), &trial.vector(trial.tile(), &all));
        });
        cx.b.when(is_valid & !is_own(slot - 1), || {
            let end = cx.b.variable(slot + together);
            cx.b.when(is_own(slot + together), || end.set(self.end_of_run(is_own)));
            let entries = cx.b.variable(self.load(line));
            cx.b.repeat(slot, end.get(), together, |first| {
                let wanted = (0..together).map(|step| (first + step, is_own(first + step)));
                let wanted = wanted.collect_vec();
                let all = wanted.iter().map(|&(other, is_own)| fetch(other, is_own)).collect_vec();
                for (updates, (_, is_own)) in all.into_iter().zip(wanted) {
                    entries.set(self.updated(entries.get(), updates, is_own));
                }
            });
            self.store(line, entries.get());
        });
    }

    /// The first slot after this thread's that is not its own, by bisection.
    fn end_of_run(&self, is_own: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
        let cx = self.cx;
        let inside = cx.b.variable(self.slot);
        let outside = cx.b.variable(cx.size(&self.scatter.count));
        cx.b.repeat(0, cx.exponent(&self.scatter.count, MOST_INDICES), 1, |_| {
            let middle = (inside.get() + outside.get()) >> 1;
            let is_inside = is_own(middle);
            inside.set(is_inside.select(middle, inside.get()));
            outside.set(is_inside.select(outside.get(), middle));
        });
        outside.get()
    }

    fn fetch(&self, position: Val<'b>, is_wanted: Val<'b>) -> Val<'b> {
        let Scatter { count, width, .. } = self.scatter;
        let line = &self.matrix * count + self.cx.uniform(position, count);
        let offset = line * width + &self.columns;
        self.scatter.updates(self.cx.point_if(is_wanted), &offset).splat(self.cx.lanes)
    }

    fn updated(&self, old: Val<'b>, updates: Val<'b>, is_wanted: Val<'b>) -> Val<'b> {
        let new = match self.scatter.update.op() {
            Some(op) => scalar::binary(op, old, updates, self.dtype),
            None => updates,
        };
        is_wanted.select(new, old)
    }

    fn place(&self, line: Val<'b>) -> Pointer<'b> {
        let Scatter { len, width, .. } = self.scatter;
        let offset = (&self.matrix * len + self.cx.uniform(line, len)) * width + &self.columns;
        self.cx.result(0).at(self.cx.first_of(&offset))
    }

    /// The entries before any update, if they matter.
    fn load(&self, line: Val<'b>) -> Val<'b> {
        if self.scatter.update == Update::Set {
            return self.cx.point(None).zero(self.dtype).splat(self.cx.lanes);
        }
        scalar::decode(self.place(line).load(self.cx.lanes), self.dtype)
    }

    fn store(&self, line: Val<'b>, entries: Val<'b>) {
        self.place(line).store(scalar::encode(entries, self.dtype));
    }
}
