//! A stable radix sort of a scatter's positions, by the lines that their indices name.
//!
//! Each block has a share of the slots, and each of its threads stands for one value of a digit.
//!
//! ```text
//! for each digit of the lines, from the lowest:
//!     count: each thread counts its value in its block's share
//!     move:  each thread adds up the counts that come before its own,
//!            and then numbers the entries of the share that have its value
//! ```

use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val};

use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scatter::Scatter;
use crate::schedule::gpu::{THREADS, WANTED_BLOCKS};
use crate::schedule::{Skeleton, Stage, Task};

const DIGIT_BITS: i64 = THREADS.ilog2() as i64;

/// Enough for 2^40 lines, which no GPU has the memory for.
const MOST_DIGITS: i64 = 5;

/// How far the loops over digits and over blocks are unrolled, so that their loads overlap.
const TOGETHER: i64 = 8;

pub(super) struct Sort<'a> {
    scatter: &'a Scatter,
    blocks: Size,
    /// The slots that each has.
    share: Size,
}

/// For each slot, a position among the indices and its line. An index out of range has the line
/// after the last.
pub(super) struct Order<'b> {
    pub lines: Pointer<'b>,
    pub positions: Pointer<'b>,
}

/// What one thread has of the slots that its block is looking at.
struct Entry<'b> {
    exists: Val<'b>,
    line: Val<'b>,
    position: Val<'b>,
    /// The value of its digit.
    value: Val<'b>,
}

impl<'a> Sort<'a> {
    pub fn of(scatter: &'a Scatter) -> Self {
        let rounds = scatter.count.ceil_div(THREADS);
        let share = rounds.ceil_div(WANTED_BLOCKS) * THREADS;
        Self { scatter, blocks: rounds.minimum(WANTED_BLOCKS), share }
    }

    /// Two orders, which the digits pass back and forth, and then the counts.
    pub fn bytes(&self) -> Size {
        (&self.scatter.count * 4 + &self.blocks * THREADS) * size_of::<i64>() as i64
    }

    pub fn stages(&self, task: Task) -> Vec<Stage> {
        let mut stages = Vec::new();
        for digit in (0..MOST_DIGITS).filter(|&digit| self.needs(digit) != 0) {
            for emit in [Self::count, Self::move_entries] {
                let stage = task.gpu_stage(Skeleton::Sort, THREADS, 1, |cx| {
                    emit(self, cx, digit);
                    self.blocks.clone()
                });
                stages.push(stage.only_if(&self.needs(digit)));
            }
        }
        stages
    }

    /// What the stages leave.
    pub fn order<'b>(&self, cx: &Emitter<'b>) -> Order<'b> {
        let last = (1..MOST_DIGITS).fold(Size::default(), |last, digit| last + self.needs(digit));
        self.order_after(cx, cx.size(&last))
    }

    /// The condition that some line has this digit.
    fn needs(&self, digit: i64) -> Size {
        if digit == 0 {
            return 1.into();
        }
        self.scatter.len.exceeds((1_i64 << (DIGIT_BITS * digit)) - 1)
    }

    fn order_after<'b>(&self, cx: &Emitter<'b>, digit: Val<'b>) -> Order<'b> {
        let count = cx.size(&self.scatter.count);
        let lines = cx.panels(Scalar::I64).at((digit & 1) * count * 2);
        Order { lines, positions: lines.at(count) }
    }

    /// How often a block has found this thread's value.
    fn count_of<'b>(&self, cx: &Emitter<'b>, block: Val<'b>) -> Pointer<'b> {
        let counts = cx.panels(Scalar::I64).at(cx.size(&self.scatter.count) * 4);
        counts.at(block * THREADS + cx.b.thread())
    }

    /// Goes through the block's share, an entry for each thread at a time. `visit` also gets all their
    /// values, in shared memory, and must end with a barrier.
    fn each_round<'b>(
        &self,
        cx: &Emitter<'b>,
        digit: i64,
        visit: impl FnOnce(Entry<'b>, Pointer<'b>),
    ) {
        let Scatter { count, len, .. } = self.scatter;
        let values = cx.scratch(Scalar::I32, THREADS);
        let start = cx.tile() * cx.size(&self.share);
        let end = (start + cx.size(&self.share)).min(cx.size(count));
        cx.b.repeat(start, end, THREADS, |first| {
            let slot = first + cx.b.thread();
            let exists = slot.lt(end);
            let (line, position) = if digit == 0 {
                let line = self.scatter.line(cx.point_if(exists), &cx.uniform(slot, count));
                (line.ge(0).select(line, cx.size(len)), slot)
            } else {
                let order = self.order_after(cx, cx.b.index(digit - 1));
                let load = |array: Pointer<'b>| array.at(slot).load_masked(1, Some(exists));
                (load(order.lines), load(order.positions))
            };
            let value = (line >> (DIGIT_BITS * digit)) & (THREADS - 1);
            values.at(cx.b.thread()).store(exists.select(value, -1).to(Scalar::I32));
            cx.b.barrier();
            visit(Entry { exists, line, position, value }, values);
        });
    }

    fn count(&self, cx: &Emitter, digit: i64) {
        let total = cx.b.variable(cx.b.index(0));
        self.each_round(cx, digit, |_, values| {
            let found = number_own(cx, values, |_, _, _| ());
            total.set(total.get() + found);
            cx.b.barrier();
        });
        self.count_of(cx, cx.tile()).store(total.get());
    }

    fn move_entries(&self, cx: &Emitter, digit: i64) {
        let next = cx.b.variable(self.first_slot(cx));
        let starts = cx.scratch(Scalar::I64, THREADS);
        let ranks = cx.scratch(Scalar::I32, THREADS);
        let to = self.order_after(cx, cx.b.index(digit));
        self.each_round(cx, digit, |Entry { exists, line, position, value }, values| {
            starts.at(cx.b.thread()).store(next.get());
            let found = number_own(cx, values, |entry, rank, is_own| {
                ranks.at(entry).store_masked(rank, Some(is_own))
            });
            next.set(next.get() + found);
            cx.b.barrier();
            let rank = ranks.at(cx.b.thread()).load_masked(1, Some(exists)).to(Scalar::I64);
            let slot = starts.at(value).load_masked(1, Some(exists)) + rank;
            to.lines.at(slot).store_masked(line, Some(exists));
            to.positions.at(slot).store_masked(position, Some(exists));
        });
    }

    /// How many entries have a lower value than this thread's, or the same in an earlier block.
    fn first_slot<'b>(&self, cx: &Emitter<'b>) -> Val<'b> {
        let blocks = cx.size(&self.blocks);
        let total = cx.b.variable(cx.b.index(0));
        let before = cx.b.variable(cx.b.index(0));
        cx.b.repeat(0, blocks, TOGETHER, |first| {
            let load = |step| {
                self.count_of(cx, first + step).load_masked(1, Some((first + step).lt(blocks)))
            };
            for (step, count) in (0_i64..).zip(Vec::from_iter((0..TOGETHER).map(load))) {
                total.set(total.get() + count);
                before.set(before.get() + (first + step).lt(cx.tile()).select(count, 0));
            }
        });

        let totals = cx.scratch(Scalar::I64, THREADS);
        totals.at(cx.b.thread()).store(total.get());
        cx.b.barrier();
        cx.b.repeat(0, THREADS, TOGETHER, |first| {
            let counts = totals.at(first).load(TOGETHER as usize);
            for step in 0..TOGETHER {
                let is_lower = (first + step).lt(cx.b.thread());
                before.set(before.get() + is_lower.select(counts.lane(step as usize), 0));
            }
        });
        before.get()
    }
}

/// Counts the `values` that are this thread's. `visit` gets each entry, the count before it, and
/// whether it is one of them.
fn number_own<'b>(
    cx: &Emitter<'b>,
    values: Pointer<'b>,
    visit: impl Fn(Val<'b>, Val<'b>, Val<'b>),
) -> Val<'b> {
    let own = cx.b.thread().to(Scalar::I32);
    let found = cx.b.variable(cx.b.integer(Scalar::I32, 0));
    cx.b.repeat(0, THREADS, TOGETHER, |first| {
        let values = values.at(first).load(TOGETHER as usize);
        for step in 0..TOGETHER {
            let is_own = values.lane(step as usize).eq(own);
            let rank = found.get();
            visit(first + step, rank, is_own);
            found.set(is_own.select(rank + 1, rank));
        }
    });
    found.get().to(Scalar::I64)
}
