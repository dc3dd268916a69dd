//! The passes over a row, and its results.

use itertools::Itertools;
use opweld_ir::Value;
use opweld_ir::kernel::{Scalar, Val, Variable};

use super::plan::{IN_FLIGHT, NEIGHBOURS};
use super::quantize::{Quantizer, handed_over};
use super::row::{Row, Slot, store};
use super::sums::Sums;
use crate::analysis::rows::Rows;
use crate::fuse::{Frame, Role};
use crate::schedule::emit::passes::reduction_passes;
use crate::schedule::emit::reduction::Reducer;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::team::Team;
use crate::schedule::gpu::vectors::lanes_dividing;

/// A sum that may be longer than this is kept in f64.
const LONG_SUM: i64 = 4096;

impl<'e, 'b> Row<'e, 'b> {
    /// `sums` comes with the first row that any team has in this round.
    pub fn compute(mut self, frame: &Frame, sums: Option<(&Sums<'e, 'b>, Val<'b>)>) {
        let body = self.cx.body;
        for pass in reduction_passes(body, |value| {
            Rows::of(body, body.node(value)).as_ref() == Some(&frame.rows)
        }) {
            self.reduce(&pass);
        }
        let full = frame.results(body, Role::Elements).map(|(position, _)| position).collect_vec();
        let along = Quantizer::all(body, frame).into_iter().filter(|own| own.band.is_none());
        let (spanning, others): (Vec<_>, Vec<_>) =
            along.partition(|own| own.spans(&frame.rows.run));
        if !full.is_empty() || sums.is_some() || !spanning.is_empty() {
            let quantize = self.quantizing(&spanning);
            self.last_sweep(|slots| {
                if let Some((sums, row)) = sums {
                    sums.add(row, slots);
                }
                store(slots, &full);
                quantize(slots);
            });
        }
        for own in others.chunks(1) {
            self.quantize_lines(own);
        }
        self.hand_over(frame);
        self.store_statistics(frame.results(body, Role::Statistic).map(|(position, _)| position));

        let own_rows = |(position, value)| Some((Rows::of(body, body.node(value))?, position));
        for (own, results) in frame
            .results(body, Role::Parts)
            .filter_map(own_rows)
            .into_group_map()
            .into_iter()
            .sorted()
        {
            self.reduce_parts(own, &results);
        }
        let share = |(position, value)| {
            Some((body.ty(value).count().exact_div(frame.rows.count())?, position))
        };
        for (len, results) in frame
            .results(body, Role::Resized)
            .filter_map(share)
            .into_group_map()
            .into_iter()
            .sorted()
        {
            let cx = &self.cx.with_lanes(lanes_dividing(&len, self.plan.lanes) as usize);
            self.beside(cx, Rows { run: len, ..self.rows.clone() })
                .sweep(|slots| store(slots, &results));
        }
    }

    fn reduce(&mut self, reductions: &[Value]) {
        for (&value, total) in reductions.iter().zip(self.totals(reductions)) {
            self.give(value, Reducer::of(self.cx, value).finish(total));
        }
    }

    /// For each reduction, all the team's terms combined, and not yet divided or rounded.
    pub fn totals(&mut self, reductions: &[Value]) -> Vec<Val<'b>> {
        let cx = self.cx;
        let is_across = self.plan.is_across;
        let is_held = self.is_held;
        let reducers = reductions.iter().map(|&value| Reducer::of(cx, value)).collect_vec();
        let lanes = if is_across { cx.lanes } else { 1 };
        let start = |reducer: &Reducer<'b>| {
            if !is_held && reducer.is_sum_beyond(LONG_SUM) {
                cx.b.variable(cx.b.float(Scalar::F64, 0.0).splat(lanes))
            } else {
                cx.b.variable(reducer.identity.splat(lanes))
            }
        };
        let totals = reducers.iter().map(start).collect_vec();
        self.sweep(|slots| {
            for ((&value, reducer), total) in reductions.iter().zip(&reducers).zip(&totals) {
                let combine = |a, b| reducer.combine(a, b);
                let terms = slots.iter_mut().map(|slot| {
                    let terms = slot
                        .point
                        .at_offset(cx.body.node(value).args[0], &slot.offset)
                        .splat(slot.point.cx.lanes);
                    slot.is_wanted.select(
                        if is_across { terms } else { terms.fold_lanes(combine) },
                        reducer.identity,
                    )
                });
                if let Some(part) = terms.tree_reduce(combine) {
                    let earlier = total.get();
                    total.set(combine(earlier, part.to(earlier.scalar())));
                }
            }
        });
        let of_team = |(reducer, total): (&Reducer<'b>, Variable<'b>)| {
            let own = (total.get().to(reducer.identity.scalar()), reducer.dtype.widened());
            self.team.combine(cx, self.plan.threads, own, |a, b| reducer.combine(a, b))
        };
        reducers.iter().zip(totals).map(of_team).collect()
    }

    pub fn store_statistics(&self, results: impl Iterator<Item = usize>) {
        let mut point = self.point(self.exists & self.team.member(self.cx).eq(0));
        for position in results {
            point.store(position, &self.number());
        }
    }

    /// What quantises vectors of this row as one line.
    fn quantizing<'q>(
        &self,
        quantizers: &'q [Quantizer],
    ) -> impl Fn(&mut [Slot<'e, 'b>]) + use<'q, 'e, 'b> {
        let cx = self.cx;
        let threads = self.plan.threads;
        let exists = self.exists;
        let number = self.index[0].clone();
        let len = self.rows.run.clone();
        move |slots| {
            for quantizer in quantizers {
                for slot in slots.iter_mut() {
                    quantizer.along(cx, threads, (cx.size(&number), &len), exists, slot)
                }
            }
        }
    }

    /// For quantizers that see several lines of one length in the row, each with a short last block.
    fn quantize_lines(&self, quantizers: &[Quantizer]) {
        let len = &quantizers[0].len;
        let cx = &self.cx.with_lanes(lanes_dividing(len, self.plan.lanes) as usize);
        let count = self.rows.run.exact_div(len).expect("the lines are equal");
        cx.b.repeat(0, cx.size(&count), 1, |number| {
            let mut line = self.beside(cx, Rows { run: len.clone(), ..self.rows.clone() });
            line.index[0] = &self.index[0] * &count + cx.uniform(number, &count);
            line.sweep(line.quantizing(quantizers));
        });
    }

    /// Leaves the reductions for the launches that quantise across the rows.
    fn hand_over(&self, frame: &Frame) {
        let cx = self.cx;
        let is_first = self.exists & self.team.member(self.cx).eq(0);
        for (value, place) in handed_over(cx, frame) {
            if let Some(&(_, result)) = self.reduced.iter().find(|(own, _)| *own == value) {
                place
                    .at(cx.size(&self.index[0]))
                    .store_masked(scalar::encode(result, cx.body.ty(value).dtype), Some(is_first));
            }
        }
    }

    /// Each part of the row is one of the rows `own`, and smaller teams take them in turn.
    fn reduce_parts(&self, own: Rows, results: &[usize]) {
        let cx = &self.cx.with_lanes(lanes_dividing(&own.run, self.plan.lanes) as usize);
        let count = self.rows.run.exact_div(&own.run).expect("the parts are equal");
        let vectors = cx.vectors(&own.len());
        let wanted = vectors.ceil_div(IN_FLIGHT).maximum(vectors.minimum(NEIGHBOURS));
        let border =
            (self.team.low + cx.exponent(&wanted, self.plan.most_members)).min(self.team.high);
        let team = Team { high: border, ..self.team };
        let teams = Team { low: border, ..self.team };
        let reductions =
            results.iter().map(|&position| cx.body.outputs()[position].1).collect_vec();
        cx.b.repeat(0, cx.size(&count), teams.size(cx), |start| {
            let number = start + teams.member(cx);
            let mut part = self.beside(cx, own.clone());
            let axis = usize::from(!own.are_contiguous());
            part.index[axis] = &self.index[axis] * &count + cx.uniform(number, &count);
            (part.team, part.exists) = (team, self.exists & number.lt(cx.size(&count)));
            part.reduce(&reductions);
            part.store_statistics(results.iter().copied());
        });
    }
}
