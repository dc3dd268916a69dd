//! The map skeleton: each element of the results is computed by itself.
//!
//! ```text
//! for each run of elements in the tiles, and each vector of it: compute and store every result
//! ```

use itertools::Itertools;
use opweld_ir::kernel::Scalar;
use opweld_ir::{Buffer, Graph, Op, Size};

use super::sweep::Sweep;
use super::writer::{Destination, Writer};
use crate::cost;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Spread;
use crate::schedule::emit::passes::aligned_operands;
use crate::schedule::emit::transpose::Turned;
use crate::schedule::{Skeleton, Stage, Task};

/// The elements in a tile: a page of f32, and little enough to share out the smallest launch that pays.
const TILE: i64 = 1024;
/// A line is unrolled if it has no more vectors than this for each of its borders, and its formula no
/// more instructions than that. Beyond either, the borders are too small a part to pay for the code.
const VECTORS_PER_BORDER: i64 = 4;
const LONGEST_UNROLLED: f64 = 8.0;

pub(super) fn schedule(task: Task) -> Stage {
    let count = task.body.ty(task.body.outputs()[0].1).count();
    // A vector of narrow results fills a line, where there are registers enough for its arithmetic.
    let is_narrow =
        task.body.outputs().iter().all(|(_, value)| task.body.ty(*value).dtype.bytes() <= 2);
    let fills_line = is_narrow && task.machine.cpu().vector_bytes == Buffer::ALIGNMENT;
    let lanes = task.lanes(if fills_line { Scalar::I16 } else { Scalar::F32 });
    let mut overwritable = Vec::new();
    let stage = task.stage(Skeleton::Map, lanes, |cx| {
        let (sweep, cost) =
            Sweep::fitted(cx, &count, |cx, offset| cx.point(None).store_all(offset));
        if let Some(turned) = Turned::cheaper_than(cx, cost) {
            return turned.emit(cx);
        }
        let results = 0..task.body.outputs().len();
        if let Some(len) = short_line(cx, sweep.run())
            && !Writer::new(cx, results.clone()).may_stream()
        {
            return by_lines(cx, &count, len);
        }
        let cx = &cx.interleaved(sweep.run());
        let writer = Writer::new(cx, results);
        let (first, end) = cx.tiles();
        let extent = (first * TILE, (end * TILE).min(cx.size(&count)));
        writer.write(&sweep, extent, &Destination { origin: 0.into(), extent }, |step| {
            cx.point(step.tail).reading_ahead()
        });
        writer.finish();
        // A writer computes all of a vector's results before it stores any.
        overwritable = operands_in_step(task.body);
        count.ceil_div(TILE)
    });
    Stage { overwritable, ..stage }
}

/// The positions of the operands that are read only where the results are at.
fn operands_in_step(body: &Graph) -> Vec<usize> {
    let mut is_read_elsewhere = vec![false; body.values().len()];
    for value in body.values().rev() {
        for &arg in &body.node(value).args {
            let is_aligned = aligned_operands(body, value).any(|own| own == arg);
            is_read_elsewhere[arg.index()] |= !is_aligned || is_read_elsewhere[value.index()];
        }
    }
    body.inputs().iter().positions(|input| !is_read_elsewhere[input.index()]).collect()
}

/// The length of `run`, if it is so short that finding the borders of its pads and its parts would
/// take as long as copying it.
fn short_line(cx: &Emitter, run: &Size) -> Option<i64> {
    let mut borders = 0;
    let mut instructions = 0.0;
    for node in cx.body.values().map(|value| cx.body.node(value)) {
        match &node.op {
            Op::Pad { pads, .. } if pads.last() != Some(&Default::default()) => borders += 2,
            Op::Concat { axis } if axis + 1 == node.ty.rank() => borders += node.args.len() as i64,
            op => instructions += cost::instructions(op),
        }
    }
    let lens = cx.lanes as i64..=borders * VECTORS_PER_BORDER * cx.lanes as i64;
    run.as_constant().filter(|len| lens.contains(len) && instructions <= LONGEST_UNROLLED)
}

/// A tile is whole lines, and each vector of a line has code of its own, in which its borders are
/// known. Gives the number of tiles.
fn by_lines(cx: &Emitter, count: &Size, len: i64) -> Size {
    let lanes = cx.lanes as i64;
    let lines = count.floor_div(len);
    let lines_per_tile = (TILE / len).max(1);
    let (first, end) = cx.tiles();
    cx.b.repeat(first * lines_per_tile, (end * lines_per_tile).min(cx.size(&lines)), 1, |line| {
        let before = cx.uniform(line, &lines) * len;
        for start in (0..len).step_by(cx.lanes) {
            // The last vector overlaps the one before it, which is quicker than a mask.
            let start = cx.b.index(start.min(len - lanes));
            cx.point(None).store_all(&(&before + cx.name(Spread::Consecutive(start), &len.into())));
        }
    });
    lines.ceil_div(lines_per_tile)
}
