//! The online softmax. Each query keeps the greatest score so far, and its sums are scaled down
//! whenever that rises.

use opweld_ir::kernel::{Operand, Scalar, UnaryOp, Val};
use opweld_ir::{NanRows, Size, Value};

use super::{Attention, ScoreTile, Scratch};
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Spread;

/// What multiplies the scores: `given`, or else one over the root of the depth.
pub(super) fn scale<'b>(cx: &Emitter<'b>, given: Option<f64>, depth: &Size, of: Scalar) -> Val<'b> {
    match given {
        Some(scale) => cx.b.float(of, scale),
        None => cx.b.float(of, 1.0) / cx.size(depth).max(1).to(of).unary(UnaryOp::Sqrt),
    }
}

impl Attention<'_> {
    /// Also leaves each row's greatest score in `shifts`.
    pub(super) fn scale_and_mask<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        score_tile: &ScoreTile<'_, 'b>,
    ) {
        let b = cx.b;
        let hidden = cx.b.float(self.held(), f64::NEG_INFINITY);
        let scale = scale(cx, self.scale, self.depth, self.held());
        b.repeat(0, score_tile.rows, 1, |row| {
            let peak = b.variable(hidden.splat(cx.lanes));
            let query = score_tile.query + row;
            let shown = if self.causal {
                (query + 1 - score_tile.key).min(score_tile.keys).max(0)
            } else {
                score_tile.keys
            };
            let visit = |key: Val<'b>, tail: Option<Val<'b>>| {
                let place = scratch.scores.row(row).at(key);
                let mut score =
                    self.masked(cx, score_tile, (query, key), tail, place.load(cx.lanes), scale);
                score = tail.map_or(score, |tail| tail.select(score, hidden));
                place.store(score);
                // A NaN is passed over here, and reaches the sums through its own weight.
                peak.set(peak.get().max(score));
            };
            let whole = shown.floor_div(self.tile.lanes) * self.tile.lanes;
            b.repeat(0, whole, self.tile.lanes, |key| visit(key, None));
            b.repeat(whole, score_tile.keys, self.tile.lanes, |key| {
                let hide = || scratch.scores.row(row).at(key).store(hidden.splat(cx.lanes));
                b.branch(key.lt(shown), || visit(key, Some(cx.first_lanes(shown - key))), hide);
            });
            scratch.shifts.at(row).store(peak.get().fold_lanes(Val::max));
        });
    }

    fn masked<'b>(
        &self,
        cx: &Emitter<'b>,
        score_tile: &ScoreTile<'_, 'b>,
        (query, key): (Val<'b>, Val<'b>),
        tail: Option<Val<'b>>,
        product: Val<'b>,
        scale: Val<'b>,
    ) -> Val<'b> {
        let Some(&mask) = self.args.get(3) else { return product * scale };
        match self.entries_of(cx, mask, score_tile, (query, key), tail) {
            shown if shown.scalar() == Scalar::Bool => {
                shown.select(product * scale, f64::NEG_INFINITY)
            }
            bias => product * scale + bias,
        }
    }

    /// Of an operand that has one for each score. The key is counted from the tile's first.
    fn entries_of<'b>(
        &self,
        cx: &Emitter<'b>,
        operand: Value,
        score_tile: &ScoreTile<'_, 'b>,
        (query, key): (Val<'b>, Val<'b>),
        tail: Option<Val<'b>>,
    ) -> Val<'b> {
        let row = cx.uniform(query, self.queries);
        let column = cx.name(Spread::Consecutive(score_tile.key + key), self.keys);
        cx.point(tail).broadcast_at(operand, &[score_tile.head, &[row, column]].concat())
    }

    /// Dropout. The totals keep what it takes out.
    pub(super) fn drop_weights<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        score_tile: &ScoreTile<'_, 'b>,
        keep: Value,
    ) {
        cx.b.repeat(0, score_tile.rows, 1, |row| {
            Sweep::ragged(self.keys).over(cx, cx.b.index(0), score_tile.keys, |step| {
                let within = (score_tile.query + row, step.first);
                let is_kept = self.entries_of(cx, keep, score_tile, within, step.tail);
                let place = scratch.scores.row(row).at(step.first);
                place.store(is_kept.select(place.load(cx.lanes), 0.0));
            });
        });
    }

    /// What is taken from the scores. While all are -inf, every weight is to be zero, not NaN.
    pub(super) fn shift<'b>(&self, peak: Val<'b>) -> Val<'b> {
        peak.eq(f64::NEG_INFINITY).select(0.0.like(peak), peak)
    }

    pub(super) fn scrubbed<'b>(&self, weight: Val<'b>) -> Val<'b> {
        if self.nan_rows == NanRows::ZeroAll {
            weight.is_nan().select(0.0.like(weight), weight)
        } else {
            weight
        }
    }

    /// Turns scores into weights, and finds what the earlier ones must decay by.
    pub(super) fn weigh<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        score_tile: &ScoreTile<'_, 'b>,
    ) {
        let b = cx.b;
        b.repeat(0, self.tile.rows, self.tile.lanes, |row| {
            let rows = Some(cx.first_lanes(score_tile.rows - row));
            let peaks = scratch.peaks.at(score_tile.row + row);
            let old = peaks.load_masked(cx.lanes, rows);
            let new = old.max(scratch.shifts.at(row).load_masked(cx.lanes, rows));
            let shift = self.shift(new);
            peaks.store_masked(new, rows);
            scratch.shifts.at(row).store(shift);
            scratch.decays.at(row).store(self.scrubbed((old - shift).normal_exp_of_nonpositive()));
        });
        b.repeat(0, score_tile.rows, 1, |row| {
            let shift = scratch.shifts.at(row).load(1);
            let totals = scratch.totals.row(score_tile.row + row);
            let total = b.variable(totals.load(cx.lanes) * scratch.decays.at(row).load(1));
            b.repeat(0, score_tile.keys, self.tile.lanes, |key| {
                let place = scratch.scores.row(row).at(key);
                let weight = (place.load(cx.lanes) - shift).normal_exp_of_nonpositive();
                total.set(total.get() + weight);
                place.store(self.scrubbed(weight));
            });
            totals.store(total.get());
        });
    }
}
