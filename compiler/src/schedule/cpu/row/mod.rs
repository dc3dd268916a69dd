//! The row skeleton: passes along the row for its reductions, then one for the results.
//!
//! Only the first pass waits for memory. The others find the row in the cache, and fetch the next.
//! Short rows go through each pass a batch at a time, so that none waits for its own statistics.
//!
//! ```text
//! for each batch of rows in the tiles:
//!     for each pass (reductions that need only earlier ones, and last the results):
//!         compute what each row has one of, such as 1 / σ, with a lane for each row
//!         for each row, and each vector of it: accumulate, or else store and add to the block's sums
//!     store the results that have one element for each row
//! ```

mod accumulator;
mod blocks;
mod pairs;
mod pass;
mod plan;

use itertools::{Itertools, izip};
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Graph, Size, Value};
use rustc_hash::FxHashMap;

use super::writer::Writer;
use crate::analysis::rows::Rows;
use crate::fuse::{Band, BlockSum, Frame, Role};
use crate::schedule::cpu::quantize::Quantizers;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, Spread};
use crate::schedule::emit::passes::{Ahead, Array, factors};
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;
use crate::schedule::{Skeleton, Stage, Task};
use blocks::Sums;
use pass::Row;
use plan::{Pass, Work};

/// The elements in a batch of rows, which stay in the first-level cache from pass to pass.
const BATCH: i64 = 2048;

/// What all the rows of a call share.
struct Nest<'e, 'b> {
    cx: &'e Emitter<'b>,
    frame: &'e Frame,
    passes: &'e [Pass],
    /// One of each for each pass.
    emitters: &'e [Emitter<'b>],
    writers: Vec<Option<Writer<'e, 'b>>>,
    kept: FxHashMap<Value, Pointer<'b>>,
    ahead: Ahead<'e, 'b>,
    quantizers: Quantizers<'e, 'b>,
    range: Range<'b>,
    /// The most rows in a batch.
    batch: Size,
    is_norm: bool,
}

pub(super) fn schedule(task: Task, frame: &Frame, is_norm: bool) -> Stage {
    let rows = &frame.rows;
    let passes = &plan::passes(task.body, frame);
    let sums = frame.block_sums(task.body).collect_vec();
    task.stage(Skeleton::Row, task.lanes(Scalar::F32), |cx| {
        let (first, end) = cx.tiles();
        let count = cx.size(&rows.count());
        let cut = sums.first().map(|(_, cut)| cut);
        let band = frame.bands(task.body).next();
        // A tile is a row, a block of them or a band.
        let start = |tile| start_of_tile(cx, tile, cut, band.as_ref()).min(count);
        // The sums of a norm keep their lanes, so that what is fused into it does not change its bits.
        let emitter = |pass: &Pass| match &pass.work {
            Work::Reduce(_) if !is_norm && pass.is_long(task.body) => cx.interleaved(&rows.run),
            Work::Reduce(_) | Work::ReduceParts(..) => cx.clone(),
            Work::Store(_) if frame.roles.contains(&Role::Quantized) => cx.clone(),
            _ => cx.interleaved(&shortest_run(task.body, rows)),
        };
        let emitters = passes.iter().map(emitter).collect_vec();
        let nest = Nest::new(cx, frame, (passes, &emitters), (start(first), start(end)), is_norm);
        if cut.is_none() && band.is_none() {
            nest.rows((first, end), false, None);
        } else {
            cx.b.repeat(first, end, 1, |tile| {
                let range = (start(tile), start(tile + 1));
                nest.rows(
                    range,
                    band.is_some(),
                    Some(&Sums::new(cx, &sums, &rows.run, tile, range)),
                );
                nest.quantizers.end_band(tile, range.1 - range.0);
            });
        }
        nest.finish();
        match (cut, band) {
            (Some(cut), _) => cut.blocks.clone(),
            (_, Some(band)) => band.per_matrix() * &band.matrices,
            _ => rows.count(),
        }
    })
}

/// What a vector along a row may have to stay within: the last axis of some value.
fn shortest_run(body: &Graph, rows: &Rows) -> Size {
    let types = body.values().map(|value| body.ty(value));
    let whole = types.filter(|ty| ty.count() == rows.elements());
    let lens = whole.filter_map(|ty| ty.shape.iter().rfind(|len| **len != 1));
    lens.chain([&rows.run]).min_by_key(|len| len.expected() as i64).cloned().unwrap_or_default()
}

/// The first row of a tile.
fn start_of_tile<'b>(
    cx: &Emitter<'b>,
    tile: Val<'b>,
    cut: Option<&BlockSum>,
    band: Option<&Band>,
) -> Val<'b> {
    match (cut, band) {
        (Some(cut), _) => cx.size(&cut.height) * tile,
        (_, Some(band)) => {
            let per_matrix = cx.size(&band.per_matrix());
            tile.floor_div(per_matrix) * cx.size(&band.rows)
                + tile.floor_mod(per_matrix) * band.height
        }
        _ => tile,
    }
}

impl<'e, 'b> Nest<'e, 'b> {
    fn new(
        cx: &'e Emitter<'b>,
        frame: &'e Frame,
        (passes, emitters): (&'e [Pass], &'e [Emitter<'b>]),
        range: Range<'b>,
        is_norm: bool,
    ) -> Self {
        let is_batched = frame.rows.are_contiguous()
            && passes.len() > 1
            && !frame.roles.contains(&Role::Quantized);
        let most = || Size::from(cx.task.knobs.get("batch", BATCH, [1, 1024, 4096]));
        let batch = if is_batched {
            most().floor_div(frame.rows.len().maximum(1)).minimum(cx.lanes as i64).maximum(1)
        } else {
            1.into()
        };
        let buffer = |&value: &Value| {
            (value, cx.scratch(scalar::held_as(cx.body.ty(value).dtype), frame.rows.len() * &batch))
        };
        let writer = |(pass, cx): (&Pass, _)| match &pass.work {
            Work::Store(results) | Work::StoreResized(results, _) => {
                Some(Writer::new(cx, results.iter().copied()))
            }
            _ => None,
        };
        let writers = passes.iter().zip(emitters).map(writer).collect();
        let kept = passes.iter().flat_map(|pass| &pass.keeps).map(buffer).collect();
        let ahead = Ahead::of(cx, passes.iter().flat_map(|pass| pass.roots.clone()));
        Self {
            cx,
            frame,
            passes,
            emitters,
            writers,
            kept,
            ahead,
            quantizers: Quantizers::new(cx, frame),
            is_norm,
            range,
            batch,
        }
    }

    fn rows(&self, (first, end): Range<'b>, is_band: bool, sums: Option<&Sums<'e, 'b>>) {
        let cx = self.cx;
        let size = self.cx.size(&self.batch);
        cx.b.repeat(first, end, size, |start| {
            let batch = (start, (start + size).min(end));
            let mut reduced = Vec::new();
            for (pass, cx, writer) in izip!(self.passes, self.emitters, &self.writers) {
                let given = [reduced.clone(), self.prepare(&pass.roots, batch, &reduced)].concat();
                let results = match &pass.work {
                    Work::Reduce(reductions) => self.arrays(reductions.clone(), start),
                    _ => Vec::new(),
                };
                cx.b.repeat(batch.0, batch.1, 1, |number| {
                    let in_band = if is_band { number - first } else { cx.b.index(0) };
                    let row = Row::new(self, cx, number, number - start, &given);
                    for (&(_, array), total) in
                        results.iter().zip(row.pass(pass, writer.as_ref(), in_band, sums))
                    {
                        array.store(number, total, None);
                    }
                    if let Work::Store(_) = pass.work {
                        if let Some(sums) = sums {
                            sums.end_row(number);
                        }
                        self.quantizers.end_row(number, in_band);
                    }
                });
                reduced.extend(results);
            }
            let (mut point, numbers, _) = self.across(batch, &reduced);
            for (position, _) in self.frame.results(cx.body, Role::Statistic) {
                point.store(position, &numbers);
            }
        });
    }

    fn arrays(&self, values: Vec<Value>, first: Val<'b>) -> Vec<(Value, Array<'b>)> {
        // Whole vectors are stored.
        let len = (self.cx.lanes as i64).into();
        let array = |value| (value, Array::new(self.cx, self.cx.body.ty(value).dtype, &len, first));
        values.into_iter().map(array).collect()
    }

    /// A point with a lane for each row of a batch, the rows' numbers, and how many lanes it has.
    fn across(
        &self,
        (first, end): Range<'b>,
        reduced: &[(Value, Array<'b>)],
    ) -> (Point<'e, 'b>, Size, usize) {
        let cx = self.cx;
        let count = self.frame.rows.count();
        let (tail, numbers, lanes) = if self.batch == 1 || count == 1 {
            (None, cx.uniform(first, &count), 1)
        } else {
            (
                Some(cx.first_lanes(end - first)),
                cx.name(Spread::Consecutive(first), &count),
                cx.lanes,
            )
        };
        let mut point = cx.point(tail);
        for &(value, array) in reduced.iter() {
            point.give(value, array.load(first, lanes, tail));
        }
        (point, numbers, lanes)
    }

    /// Computes the [`factors`] of `roots` for a whole batch at once.
    fn prepare(
        &self,
        roots: &[Value],
        batch: Range<'b>,
        reduced: &[(Value, Array<'b>)],
    ) -> Vec<(Value, Array<'b>)> {
        let body = self.cx.body;
        let mut values = factors(self.cx.body, roots);
        values.retain(|&value| {
            body.ty(value).count() == self.frame.rows.count()
                && reduced.iter().all(|(done, _)| *done != value)
        });
        let (mut point, numbers, lanes) = self.across(batch, reduced);
        let arrays = self.arrays(values, batch.0);
        for &(value, array) in &arrays {
            array.store(batch.0, point.at_offset(value, &numbers).splat(lanes), None);
        }
        arrays
    }

    fn finish(self) {
        self.writers.into_iter().flatten().for_each(Writer::finish);
    }
}
