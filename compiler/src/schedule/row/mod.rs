//! The row skeleton: passes along the row for its reductions, then one for the results.
//!
//! Only the first pass waits for memory. The others find the row in the cache, and fetch the next.

mod accumulator;
mod blocks;
mod plan;

use itertools::{Itertools, izip};
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Graph, Size, Value};
use rustc_hash::FxHashMap;

use super::emitter::Emitter;
use super::pack::Range;
use super::passes::Ahead;
use super::point::Point;
use super::quantized::Quantizers;
use super::sweep::{Step, Sweep};
use super::writer::{Destination, Writer};
use super::{Skeleton, Stage, Task, scalar};
use crate::cost::estimate;
use crate::fuse::{Band, BlockSum, Frame, Role};
use crate::rows::Rows;
use accumulator::{Accumulator, BLOCK};
use blocks::Sums;
use plan::{Pass, Work};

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
    is_norm: bool,
}

/// One row being computed.
struct Row<'n, 'e, 'b> {
    nest: &'n Nest<'e, 'b>,
    cx: &'e Emitter<'b>,
    rows: &'e Rows,
    outer: Size,
    inner: Size,
    reduced: Vec<(Value, Val<'b>)>,
}

/// A part of a row whose elements are evenly spaced.
struct Run {
    /// Where it starts in the whole tensor, and in its row.
    origin: Size,
    place: Size,
    len: Size,
    stride: Size,
}

impl Run {
    fn contiguous(origin: Size, place: Size, len: &Size) -> Self {
        Self { origin, place, len: len.clone(), stride: 1.into() }
    }

    fn offset(&self, index: &Size) -> Size {
        &self.origin + index * &self.stride
    }
}

pub(super) fn schedule(task: Task, frame: &Frame, is_norm: bool) -> Stage {
    let (rows, passes) = (&frame.rows, &plan::passes(task.body, frame));
    let sums = frame.block_sums(task.body).collect_vec();
    task.stage(Skeleton::Row, task.lanes(Scalar::F32), |cx| {
        let ((first, end), count) = (cx.tiles(), cx.size(&rows.count()));
        let (cut, band) = (sums.first().map(|(_, cut)| cut), frame.bands(task.body).next());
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
        cx.b.repeat(first, end, 1, |tile| {
            if cut.is_none() && band.is_none() {
                return nest.row(tile, cx.b.index(0), None);
            }
            let range = (start(tile), start(tile + 1));
            let sums = Sums::new(cx, &sums, &rows.run, tile, range);
            cx.b.repeat(range.0, range.1, 1, |row| {
                nest.row(
                    row,
                    if band.is_some() { row - range.0 } else { cx.b.index(0) },
                    Some(&sums),
                )
            });
            nest.quantizers.end_band(tile, range.1 - range.0);
        });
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
    let whole = types.filter(|ty| ty.count() == rows.count() * rows.len());
    let lens = whole.filter_map(|ty| ty.shape.iter().rfind(|len| **len != 1));
    lens.chain([&rows.run]).min_by_key(|len| estimate(len) as i64).cloned().unwrap_or_default()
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
        let buffer = |&value: &Value| {
            (value, cx.scratch(scalar::held_as(cx.body.ty(value).dtype), frame.rows.len()))
        };
        let writer = |(pass, cx): (&Pass, _)| match &pass.work {
            Work::Store(results) | Work::StoreResized(results, _) => {
                Some(Writer::new(cx, results.iter().copied()))
            }
            _ => None,
        };
        let (writers, kept) = (
            passes.iter().zip(emitters).map(writer).collect(),
            passes.iter().flat_map(|pass| &pass.keeps).map(buffer).collect(),
        );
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
        }
    }

    /// `place` is the row's in its band.
    fn row(&self, number: Val<'b>, place: Val<'b>, sums: Option<&Sums<'e, 'b>>) {
        let (cx, rows) = (self.cx, &self.frame.rows);
        let outer = cx.uniform(number.floor_div(cx.size(&rows.inner)), &rows.outer);
        let inner = cx.uniform(number.floor_mod(cx.size(&rows.inner)), &rows.inner);
        let mut row = Row { nest: self, cx, rows, outer, inner, reduced: Vec::new() };
        for (pass, cx, writer) in izip!(self.passes, self.emitters, &self.writers) {
            row.cx = cx;
            match (&pass.work, writer) {
                (Work::Reduce(reductions), _) => {
                    let results = row.reduce(pass, reductions, |visit| row.each_run(visit));
                    row.reduced.extend(reductions.iter().copied().zip(results));
                }
                (Work::ReduceParts(results, len), _) => row.reduce_parts(pass, results, len),
                (Work::Stage, _) => row.each_run(&mut |run| {
                    row.sweep(pass, &pass.roots, &run)
                        .all(cx, |step| _ = row.point_at(pass, &run, &step))
                }),
                (Work::Store(..), Some(writer)) => row.store(pass, writer, place, sums),
                (Work::StoreResized(results, len), Some(writer)) => {
                    row.store_resized(pass, writer, results, len)
                }
                _ => unreachable!("a pass that stores has a writer"),
            }
        }
        for (position, _) in self.frame.results(cx.body, Role::Statistic) {
            row.point(None).store(position, &(&row.outer * &rows.inner + &row.inner));
        }
        sums.into_iter().for_each(|sums| sums.end_row(number));
        self.quantizers.end_row(number, place);
    }

    fn finish(self) {
        self.writers.into_iter().flatten().for_each(Writer::finish);
    }
}

impl<'e, 'b> Row<'_, 'e, 'b> {
    fn each_run(&self, visit: &mut dyn FnMut(Run)) {
        let (cx, Rows { runs, inner, run, .. }) = (self.cx, self.rows);
        let origin = |number: &Size| ((&self.outer * runs + number) * inner + &self.inner) * run;
        // Columns come here only to be reduced, when they are rows of what they are a view of.
        if *run == 1 && *runs != 1 {
            return visit(Run {
                stride: inner.clone(),
                ..Run::contiguous(origin(&0.into()), 0.into(), runs)
            });
        }
        cx.b.repeat(0, cx.size(&(runs * run.minimum(1))), 1, |number| {
            let number = cx.uniform(number, runs);
            visit(Run::contiguous(origin(&number), number * run, run))
        });
    }

    /// The best way along `run` for `roots`.
    fn sweep(&self, pass: &Pass, roots: &[Value], run: &Run) -> Sweep {
        let (sweep, _) = Sweep::fitted(self.cx, &run.len, |cx, column| {
            let (mut point, offset) = (cx.point(None), run.offset(column));
            let any = |value| cx.b.integer(scalar::held_as(cx.body.ty(value).dtype), 0);
            self.reduced.iter().for_each(|&(value, _)| point.give(value, any(value)));
            pass.takes.iter().for_each(|&value| point.give_at(value, &offset, any(value)));
            roots.iter().for_each(|&root| _ = point.at_offset(root, &offset));
        });
        sweep
    }

    fn point(&self, tail: Option<Val<'b>>) -> Point<'e, 'b> {
        let mut point = self.cx.point(tail);
        self.reduced.iter().for_each(|&(value, result)| point.give(value, result));
        point
    }

    /// A point that has done the pass's taking and keeping, and its offset in the whole tensor.
    fn point_at(&self, pass: &Pass, run: &Run, step: &Step<'b>) -> (Point<'e, 'b>, Size) {
        let (cx, mut point, offset) = (self.cx, self.point(step.tail), run.offset(&step.index));
        let kept = |value: &Value| self.nest.kept[value].at(cx.size(&run.place)).at(step.first);
        for value in &pass.takes {
            point.give_at(*value, &offset, kept(value).load_masked(cx.lanes, step.tail));
        }
        for value in &pass.keeps {
            kept(value).store_masked(point.at_offset(*value, &offset).splat(cx.lanes), step.tail);
        }
        self.fetch_ahead(pass, cx.size(&run.origin) + step.first);
        (point, offset)
    }

    /// The last pass asks for the next row, so that memory is busy while it finds its own in the cache.
    fn fetch_ahead(&self, pass: &Pass, offset: Val<'b>) {
        let run = self.cx.size(&self.rows.run);
        match (pass.fetches, self.rows.are_contiguous()) {
            (true, true) => self.nest.ahead.fetch(offset + (run + Ahead::NEAR)),
            (true, false) => self.nest.ahead.fetch(offset + run),
            _ => {}
        }
    }

    /// `runs` visits the runs that are reduced together.
    fn reduce(
        &self,
        pass: &Pass,
        reductions: &[Value],
        runs: impl FnOnce(&mut dyn FnMut(Run)),
    ) -> Vec<Val<'b>> {
        let cx = self.cx;
        // Several accumulators hide the latency of a short loop body. A long one hides its own.
        // A norm takes them in any case, so that what is fused into it does not change its bits.
        let is_short = self.nest.is_norm || !pass.is_long(cx.body);
        let is_long_run = self.rows.run.as_constant().is_none_or(|len| len >= 8 * cx.lanes as i64);
        let unroll = if is_short && is_long_run { (4 / reductions.len()).max(1) } else { 1 };

        let accumulators =
            reductions.iter().map(|&value| Accumulator::new(cx, value, unroll)).collect_vec();
        let is_blocked = accumulators.iter().any(Accumulator::is_blocked);
        runs(&mut |run| {
            let (sweep, len) =
                (self.sweep(pass, &pass.roots, &run).unrolled(unroll), cx.size(&run.len));
            let block = |start, end| {
                sweep.over(cx, start, end, |step| {
                    let (mut point, offset) = self.point_at(pass, &run, &step);
                    for (accumulator, &terms) in accumulators.iter().zip(&pass.roots) {
                        accumulator.take(&step, point.at_offset(terms, &offset));
                    }
                });
                accumulators.iter().for_each(Accumulator::end_block);
            };
            match is_blocked {
                true => cx.b.repeat(0, len, BLOCK, |start| block(start, (start + BLOCK).min(len))),
                false => block(cx.b.index(0), len),
            }
        });
        accumulators.iter().map(Accumulator::finish).collect()
    }

    fn reduce_parts(&self, pass: &Pass, results: &[usize], len: &Size) {
        let (cx, count) = (self.cx, self.rows.run.exact_div(len).expect("the parts are equal"));
        let reductions =
            results.iter().map(|&position| cx.body.outputs()[position].1).collect_vec();
        cx.b.repeat(0, cx.size(&count), 1, |part| {
            let part = cx.uniform(part, &count);
            let number = &self.outer * &count + &part;
            let run = || Run::contiguous(&number * len, &part * len, len);
            let totals = self.reduce(pass, &reductions, |visit| visit(run()));
            for ((&position, &reduction), total) in results.iter().zip(&reductions).zip(totals) {
                let mut point = cx.point(None);
                point.give(reduction, total);
                point.store(position, &number);
            }
        });
    }

    fn store(
        &self,
        pass: &Pass,
        writer: &Writer<'e, 'b>,
        place: Val<'b>,
        sums: Option<&Sums<'e, 'b>>,
    ) {
        let cx = self.cx;
        self.each_run(&mut |run| {
            let (sweep, to) = (self.sweep(pass, &pass.roots, &run), self.destination(&run));
            writer.write(&sweep, (cx.b.index(0), cx.size(&run.len)), &to, |step| {
                let (mut point, offset) = self.point_at(pass, &run, step);
                sums.into_iter().for_each(|sums| sums.add(step, &mut point, &offset));
                self.nest.quantizers.stage(place, step, &mut point, &offset);
                point
            });
        });
    }

    fn store_resized(&self, pass: &Pass, writer: &Writer<'e, 'b>, results: &[usize], len: &Size) {
        let (cx, run) = (self.cx, Run::contiguous(&self.outer * len, 0.into(), len));
        let roots = results.iter().map(|&position| cx.body.outputs()[position].1).collect_vec();
        let source = cx.size(&(&self.outer * &self.rows.run));
        writer.write(
            &self.sweep(pass, &roots, &run),
            (cx.b.index(0), cx.size(len)),
            &self.destination(&run),
            |step| {
                self.fetch_ahead(pass, source + step.first);
                let mut point = self.point(step.tail);
                let stages =
                    self.nest.passes.iter().filter(|pass| matches!(pass.work, Work::Stage));
                for &value in stages.flat_map(|stage| &stage.roots) {
                    point.give_array(value, self.nest.kept[&value], &self.outer * &self.rows.run);
                }
                point
            },
        );
    }

    fn destination(&self, run: &Run) -> Destination<'b> {
        let ((first, end), origin, len) =
            (self.nest.range, self.cx.size(&run.origin), self.cx.size(&run.len));
        let stretch = if self.rows.are_contiguous() {
            (first * len, end * len)
        } else {
            (origin, origin + len)
        };
        Destination { origin: run.origin.clone(), stretch }
    }
}
