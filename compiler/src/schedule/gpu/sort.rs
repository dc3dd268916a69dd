//! A stable merge sort of each column by one block, through global memory.
//!
//! ```text
//! for each column, in parallel:
//!     store each entry's key
//!     for runs of 1, 2, 4, ... entries:
//!         for each entry, in parallel:
//!             find by bisection how many of the neighbouring run come before it, and move it there
//!     store the first positions
//! ```

use opweld_ir::Value;
use opweld_ir::kernel::{Scalar, Val};

use super::THREADS;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::sort::{Entries, Sorting, rounds, run_length};
use crate::schedule::{PanelSource, Schedule, Skeleton, Task};

pub(super) fn schedule(task: Task, value: Value, axis: usize, descending: bool) -> Schedule {
    let sorting = Sorting::of(task.body, value, axis, descending);
    let stage = task.gpu_stage(Skeleton::Argsort, THREADS, 1, |cx| {
        sort_column(cx, &sorting);
        sorting.columns()
    });
    let bytes = sorting.columns() * &sorting.len * 4 * size_of::<i64>() as i64;
    Schedule { panels: Some(PanelSource::Temporary(bytes)), ..stage.into() }
}

fn sort_column(cx: &Emitter, sorting: &Sorting) {
    let b = cx.b;
    let column = cx.tile();
    let len = cx.size(&sorting.len);
    let memory = cx.panels(Scalar::I64).at(column * len * 4);
    let array = |turn| Entries::of_turn(memory, len, turn);

    b.repeat(b.thread(), len, THREADS, |position| {
        array(b.index(0)).put(position, sorting.key(cx.point(None), column, position), position);
    });
    b.barrier();
    let rounds = rounds(cx, len);
    b.repeat(0, rounds, 1, |round| {
        let from = array(round);
        b.repeat(b.thread(), len, THREADS, |slot| {
            let key = from.keys.at(slot).load(1);
            let place = merged_place(cx, from, len, round, slot, key);
            array(round + 1).put(place, key, from.positions.at(slot).load(1));
        });
        b.barrier();
    });
    b.repeat(b.thread(), cx.size(&sorting.kept), THREADS, |place| {
        sorting.store(cx.point(None), column, place, array(rounds).positions.at(place).load(1));
    });
}

/// Where an entry goes when its run is merged with its neighbour. Of equal keys, the left run's are first.
fn merged_place<'b>(
    cx: &Emitter<'b>,
    from: Entries<'b>,
    len: Val<'b>,
    round: Val<'b>,
    slot: Val<'b>,
    key: Val<'b>,
) -> Val<'b> {
    let run = run_length(cx, round);
    let own = slot & -run;
    let other = own ^ run;
    let other_len = (len - other).min(run);
    let before = cx.b.variable(cx.b.index(0));
    cx.b.repeat(0, round + 1, 1, |step| {
        let more = before.get() + run_length(cx, round - step);
        let exists = more.le(other_len);
        let rival = from.keys.at(other + more - 1).load_masked(1, Some(exists));
        let is_before = rival.lt(key) | (rival.eq(key) & other.lt(own));
        before.set((exists & is_before).select(more, before.get()));
    });
    own.min(other) + slot - own + before.get()
}
