//! A stable merge sort of each column, with a prologue.
//!
//! If only the first `k` entries are wanted, most of the others are never sorted:
//!
//! ```text
//! for each column:
//!     for each entry:
//!         if it comes before the k-th that is known so far, add it to the candidates
//!         if those fill their array, or it was the last: sort them, and keep k
//!     store their positions
//! ```

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Size, Value};

use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::sort::{Entries, Sorting, rounds, run_length};
use crate::schedule::{Skeleton, Stage, Task};

/// Candidates are sorted once there are twice as many as are wanted, and at least so many more.
const LEAST_SPARE: i64 = 32;

pub(super) fn schedule(task: Task, value: Value, axis: usize, descending: bool) -> Stage {
    let sorting = Sorting::of(task.body, value, axis, descending);
    let capacity = sorting.len.minimum(&sorting.kept * 2 + LEAST_SPARE);
    task.stage(Skeleton::Argsort, 1, |cx| {
        let memory = cx.scratch(Scalar::I64, &capacity * 4);
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |column| sort_column(cx, &sorting, column, memory, &capacity));
        sorting.columns()
    })
}

fn sort_column<'b>(
    cx: &Emitter<'b>,
    sorting: &Sorting,
    column: Val<'b>,
    memory: Pointer<'b>,
    capacity: &Size,
) {
    let b = cx.b;
    let capacity = cx.size(capacity);
    let len = cx.size(&sorting.len);
    let kept = cx.size(&sorting.kept);
    let array = |turn| Entries::of_turn(memory, capacity, turn);
    let turn = b.variable(b.index(0));
    let count = b.variable(b.index(0));
    let bound = b.variable(b.index(i64::MAX));

    b.repeat(0, len, 1, |position| {
        let key = sorting.key(cx.point(None), column, position);
        b.when(key.lt(bound.get()) | position.lt(capacity), || {
            array(turn.get()).put(count.get(), key, position);
            count.set(count.get() + 1);
        });
        b.when(count.get().eq(capacity) | position.eq(len - 1), || {
            let count_now = count.get();
            b.repeat(0, rounds(cx, count_now), 1, |round| {
                let turn_now = turn.get();
                merge_runs(
                    cx,
                    array(turn_now),
                    array(turn_now + 1),
                    count_now,
                    run_length(cx, round),
                );
                turn.set(turn_now + 1);
            });
            count.set(kept);
            bound.set(array(turn.get()).keys.at(kept - 1).load(1));
        });
    });
    let sorted = array(turn.get());
    b.repeat(0, kept, 1, |place| {
        sorting.store(cx.point(None), column, place, sorted.positions.at(place).load(1));
    });
}

/// Merges each pair of runs, without a branch on the keys.
fn merge_runs<'b>(
    cx: &Emitter<'b>,
    from: Entries<'b>,
    to: Entries<'b>,
    count: Val<'b>,
    run: Val<'b>,
) {
    let b = cx.b;
    b.repeat(0, count, run * 2, |start| {
        let middle = (start + run).min(count);
        let end = (middle + run).min(count);
        let taken = b.variable(start);
        b.repeat(start, end, 1, |slot| {
            let left = taken.get();
            let right = middle + slot - left;
            let key_at = |place: Val<'b>| from.keys.at(place.min(end - 1)).load(1);
            let takes_left = left.lt(middle) & (right.ge(end) | key_at(left).le(key_at(right)));
            let chosen = takes_left.select(left, right);
            to.put(slot, from.keys.at(chosen).load(1), from.positions.at(chosen).load(1));
            taken.set(takes_left.select(left + 1, left));
        });
    });
}
