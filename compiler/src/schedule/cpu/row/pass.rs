//! One pass along one row.

use itertools::{Itertools, izip};
use opweld_ir::kernel::{Pointer, Val};
use opweld_ir::{Size, Value};

use super::Nest;
use super::accumulator::{Accumulator, BLOCK, exact_factors};
use super::blocks::Sums;
use super::pairs::Dot;
use super::plan::{Pass, Work};
use crate::analysis::rows::Rows;
use crate::schedule::cpu::sweep::{Step, Sweep};
use crate::schedule::cpu::writer::{Destination, Writer};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::passes::{Ahead, Array};
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;

/// One row being computed.
pub(super) struct Row<'n, 'e, 'b> {
    nest: &'n Nest<'e, 'b>,
    cx: &'e Emitter<'b>,
    rows: &'e Rows,
    outer: Size,
    inner: Size,
    /// Its place in its batch.
    place: Val<'b>,
    /// The reductions that are done, and what has been worked out from them.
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

impl<'n, 'e, 'b> Row<'n, 'e, 'b> {
    pub fn new(
        nest: &'n Nest<'e, 'b>,
        cx: &'e Emitter<'b>,
        number: Val<'b>,
        place: Val<'b>,
        given: &[(Value, Array<'b>)],
    ) -> Self {
        let rows = &nest.frame.rows;
        let outer = cx.uniform(number.floor_div(cx.size(&rows.inner)), &rows.outer);
        let inner = cx.uniform(number.floor_mod(cx.size(&rows.inner)), &rows.inner);
        let reduced =
            given.iter().map(|&(value, array)| (value, array.load(number, 1, None))).collect();
        Self { nest, cx, rows, outer, inner, place, reduced }
    }

    /// Gives the results of the pass's reductions of the row. `in_band` is the row's place there.
    pub fn pass(
        &self,
        pass: &Pass,
        writer: Option<&Writer<'e, 'b>>,
        in_band: Val<'b>,
        sums: Option<&Sums<'e, 'b>>,
    ) -> Vec<Val<'b>> {
        match (&pass.work, writer) {
            (Work::Reduce(reductions), _) => {
                return self.reduce(pass, reductions, |visit| self.each_run(visit));
            }
            (Work::ReduceParts(results, len), _) => self.reduce_parts(pass, results, len),
            (Work::Stage, _) => self.each_run(&mut |run| {
                self.sweep(pass, &pass.roots, &run)
                    .all(self.cx, |step| _ = self.point_at(pass, &run, &step))
            }),
            (Work::Store(..), Some(writer)) => self.store(pass, writer, in_band, sums),
            (Work::StoreResized(results, len), Some(writer)) => {
                self.store_resized(pass, writer, results, len)
            }
            _ => unreachable!("a pass that stores has a writer"),
        }
        Vec::new()
    }

    fn kept(&self, value: &Value) -> Pointer<'b> {
        self.nest.kept[value].at(self.place * self.cx.size(&self.rows.len()))
    }

    fn each_run(&self, visit: &mut dyn FnMut(Run)) {
        let cx = self.cx;
        let Rows { runs, inner, run, .. } = self.rows;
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
            let mut point = cx.point(None);
            let offset = run.offset(column);
            let any = |value| cx.b.integer(scalar::held_as(cx.body.ty(value).dtype), 0);
            for &(value, _) in self.reduced.iter() {
                point.give(value, any(value));
            }
            for &value in pass.takes.iter() {
                point.give_at(value, &offset, any(value));
            }
            for &root in roots.iter() {
                point.at_offset(root, &offset);
            }
        });
        sweep
    }

    fn point(&self, tail: Option<Val<'b>>) -> Point<'e, 'b> {
        let mut point = self.cx.point(tail);
        for &(value, result) in self.reduced.iter() {
            point.give(value, result);
        }
        point
    }

    /// A point that has done the pass's taking and keeping, and its offset in the whole tensor.
    fn point_at(&self, pass: &Pass, run: &Run, step: &Step<'b>) -> (Point<'e, 'b>, Size) {
        let cx = self.cx;
        let mut point = self.point(step.tail);
        let offset = run.offset(&step.index);
        let kept = |value: &Value| self.kept(value).at(cx.size(&run.place)).at(step.first);
        for value in &pass.takes {
            point.give_at(*value, &offset, kept(value).load_masked(cx.lanes, step.tail));
        }
        for value in &pass.keeps {
            kept(value).store_masked(point.at_offset(*value, &offset).splat(cx.lanes), step.tail);
        }
        self.fetch_ahead(pass, cx.size(&run.origin) + step.first);
        (point, offset)
    }

    /// The last pass asks for the next batch, so that memory is busy while it finds its own in the cache.
    fn fetch_ahead(&self, pass: &Pass, offset: Val<'b>) {
        let run = self.cx.size(&self.rows.run);
        let distance = if self.rows.are_contiguous() {
            run * self.cx.size(&self.nest.batch) + Ahead::NEAR
        } else {
            run
        };
        if pass.fetches {
            self.nest.ahead.fetch(offset + distance);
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
        let factors = reductions.iter().map(|&value| exact_factors(cx.body, value)).collect_vec();
        let is_blocked = accumulators.iter().any(Accumulator::is_blocked);
        runs(&mut |run| {
            let sweep = self.sweep(pass, &pass.roots, &run).unrolled(unroll);
            let len = cx.size(&run.len);
            let offset = &|index: &Size| run.offset(index);
            let mut dot = None;
            if let [Some(factors)] = factors[..]
                && pass.keeps.is_empty()
                && *sweep.run() == run.len
            {
                dot = Some(Dot { terms: pass.roots[0], factors, len: &run.len, offset })
                    .filter(|dot| dot.is_paired(cx));
            }
            let block = |mut start, end| {
                if let Some(dot) = &dot {
                    let fetch_ahead = |first| self.fetch_ahead(pass, cx.size(&run.origin) + first);
                    start = dot.add_to(cx, &accumulators[0], (start, end), fetch_ahead);
                }
                sweep.over(cx, start, end, |step| {
                    let (mut point, offset) = self.point_at(pass, &run, &step);
                    for (accumulator, &terms, factors) in
                        izip!(&accumulators, &pass.roots, &factors)
                    {
                        let index = cx.unflatten(&offset, &cx.body.ty(terms).shape);
                        match factors {
                            Some(factors) => accumulator.take_products(
                                step.slot,
                                step.tail,
                                factors.map(|factor| point.broadcast_at(factor, &index)),
                            ),
                            None => accumulator.take(&step, point.at(terms, index)),
                        }
                    }
                });
                accumulators.iter().for_each(Accumulator::end_block);
            };
            if is_blocked {
                cx.b.repeat(0, len, BLOCK, |start| block(start, (start + BLOCK).min(len)))
            } else {
                block(cx.b.index(0), len)
            }
        });
        accumulators.iter().map(Accumulator::finish).collect()
    }

    fn reduce_parts(&self, pass: &Pass, results: &[usize], len: &Size) {
        let cx = self.cx;
        let count = self.rows.run.exact_div(len).expect("the parts are equal");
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
            let sweep = self.sweep(pass, &pass.roots, &run);
            let to = self.destination(&run);
            writer.write(&sweep, (cx.b.index(0), cx.size(&run.len)), &to, |step| {
                let (mut point, offset) = self.point_at(pass, &run, step);
                if let Some(sums) = sums {
                    sums.add(step, &mut point, &offset);
                }
                self.nest.quantizers.stage(place, step, &mut point, &offset);
                point
            });
        });
    }

    fn store_resized(&self, pass: &Pass, writer: &Writer<'e, 'b>, results: &[usize], len: &Size) {
        let cx = self.cx;
        let run = Run::contiguous(&self.outer * len, 0.into(), len);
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
                    point.give_array(value, self.kept(&value), &self.outer * &self.rows.run);
                }
                point
            },
        );
    }

    fn destination(&self, run: &Run) -> Destination<'b> {
        let (first, end) = self.nest.range;
        let origin = self.cx.size(&run.origin);
        let len = self.cx.size(&run.len);
        let extent = if self.rows.are_contiguous() {
            (first * len, end * len)
        } else {
            (origin, origin + len)
        };
        Destination { origin: run.origin.clone(), extent }
    }
}
