//! The map skeleton: neighbouring threads compute neighbouring vectors.
//!
//! ```text
//! for each block and thread, in parallel:
//!     compute a few vectors, a block's width apart; then store them
//! ```
//!
//! If the operands lie along another axis than the result, a block turns a square in shared memory.

use itertools::Itertools;
use opweld_ir::Size;
use opweld_ir::kernel::{Val, WARP};

use super::THREADS;
use super::variants::{Aligned, Variants};
use super::vectors::{full_lanes, lanes_dividing, store_all};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;
use crate::schedule::emit::transpose::Turned;
use crate::schedule::{Schedule, Skeleton, Stage, Task};

pub(super) fn schedule(task: Task) -> Schedule {
    let ty = task.body.ty(task.body.outputs()[0].1);
    if let Some(turned) = Turned::for_threads(task, &ty.shape) {
        return task.gpu_stage(Skeleton::Map, THREADS, 1, |cx| turned.emit_block(cx)).into();
    }
    let lanes = full_lanes(task.body, &ty.count());
    let count = ty.count();
    let last = ty.shape.iter().rfind(|size| **size != 1).unwrap_or(&count);
    let aligned = Aligned::of(task.body, &[(last, lanes)]);
    let mut variants = Variants::new();
    variants.add(aligned.condition.clone(), || in_order(aligned.task(task), lanes));
    variants.add(1.into(), || in_order(task, lanes));
    variants.into()
}

fn in_order(task: Task, most_lanes: i64) -> Stage {
    let count = task.body.ty(task.body.outputs()[0].1).count();
    let lanes = lanes_dividing(&count, most_lanes);
    // Several vectors for each thread keep enough loads in flight to fill the memory bus.
    let each = task.unrolling(lanes, if lanes > 2 { 2 } else { 4 }, |cx| {
        cx.point(None).store_all(&cx.vector(cx.tile(), &count))
    });
    task.gpu_stage(Skeleton::Map, THREADS, lanes, |cx| elementwise(cx, &count, each, |_, _, _| ()))
}

/// Stores `count` elements of each result, with `each` vectors for a thread, and gives the number
/// of tiles. `give` sees each point first, with its offset and whether it is in range.
pub(super) fn elementwise<'b>(
    cx: &Emitter<'b>,
    count: &Size,
    each: i64,
    give: impl Fn(&mut Point<'_, 'b>, &Size, Val<'b>),
) -> Size {
    let vectors = cx.vectors(count);
    let place = |slot: i64| {
        let number = cx.tile() * (each * THREADS) + cx.b.thread() + slot * THREADS;
        let is_wanted = number.lt(cx.size(&vectors));
        let offset = cx.vector(number, count);
        let mut point = cx.point_if(is_wanted);
        give(&mut point, &offset, is_wanted);
        (point, offset)
    };
    store_all(cx, &mut (0..each).map(place).collect_vec());
    vectors.ceil_div(each * THREADS)
}

impl Turned {
    /// A way along which the operands are read in order, if they are not otherwise.
    fn for_threads(task: Task, shape: &[Size]) -> Option<Self> {
        // Squares that are mostly empty would cost more than they save.
        let mut ways = Self::all(shape)
            .filter(|way| way.lines.expected().min(way.width.expected()) >= (WARP / 2) as f64);
        let is_in_order = |way: &Self| way.scattering(task, false) == 0;
        ways.find(|way| !is_in_order(way) && way.scattering(task, true) == 0)
    }

    fn scattering(&self, task: Task, is_down: bool) -> u32 {
        task.scattering(|cx| {
            let line = cx.any_run(&self.lines, is_down);
            let column = cx.any_run(&self.width, !is_down);
            let mut point = cx.point(None);
            let offset = self.offset(&cx.any_run(&self.outer, false), &line, &column);
            for position in 0..cx.body.outputs().len() {
                point.encoded(position, &offset);
            }
        })
    }

    /// A block computes a square along the columns, and turns it in shared memory to be stored.
    fn emit_block(&self, cx: &Emitter) -> Size {
        let down = self.lines.ceil_div(WARP);
        let across = self.width.ceil_div(WARP);
        let (band, left) = cx.split(cx.tile(), &(&self.outer * &down), &across);
        let (outer, top) = cx.split(band, &self.outer, &down);
        let outer = cx.uniform(outer, &self.outer);
        let lane = cx.b.thread() & (WARP - 1);
        let warp = cx.b.thread() >> 5;
        let place = |line, column| {
            let line = top * WARP + line;
            let column = left * WARP + column;
            let offset = self.offset(
                &outer,
                &cx.uniform(line, &self.lines),
                &cx.uniform(column, &self.width),
            );
            (line.lt(cx.size(&self.lines)) & column.lt(cx.size(&self.width)), offset)
        };
        let others =
            (0..WARP).step_by((THREADS / WARP) as usize).map(|step| warp + step).collect_vec();
        let mut points = others
            .iter()
            .map(|&column| place(lane, column))
            .map(|(is_wanted, offset)| (cx.point_if(is_wanted), offset))
            .collect_vec();
        for (position, (_, value)) in cx.body.outputs().iter().enumerate() {
            // With one element to spare in each row, a column is spread over all the banks.
            let square =
                cx.reused_scratch(scalar::stored_as(cx.body.ty(*value).dtype), WARP * (WARP + 1));
            let computed = points
                .iter_mut()
                .map(|(point, offset)| point.encoded(position, offset))
                .collect_vec();
            if position > 0 {
                cx.b.barrier();
            }
            for (&column, element) in others.iter().zip(computed) {
                square.at(lane * (WARP + 1) + column).store(element);
            }
            cx.b.barrier();
            for &line in &others {
                let (is_wanted, offset) = place(line, lane);
                cx.result(position)
                    .at(cx.size(&offset))
                    .store_masked(square.at(line * (WARP + 1) + lane).load(1), Some(is_wanted));
            }
        }
        &self.outer * down * across
    }
}
