//! The products of a single query, as in decoding. It uses each key and value once, so it reads
//! them where they are, from [`STREAMS`] places at a time.

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{Size, Value};

use super::{Attention, ScoreTile, Scratch};
use crate::schedule::cpu::STREAMS;
use crate::schedule::cpu::sweep::{Step, Sweep};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Spread;

impl Attention<'_> {
    /// Whether there is one query, and the keys and values lie along their last axes.
    pub(super) fn is_single<'b>(&self, cx: &Emitter<'b>) -> Val<'b> {
        let penalty = cx.rehearse(|cx| {
            for (operand, len) in [(self.args[1], self.depth), (self.args[2], self.width)] {
                let any = |bound| cx.uniform(cx.tiles().0, bound);
                let mut index: Vec<_> =
                    self.batch_shape.iter().chain([self.keys]).map(any).collect();
                index.push(cx.name(Spread::Consecutive(cx.tiles().0), len));
                cx.point(None).broadcast_at(operand, &index);
            }
        });
        if penalty == 0 { cx.size(self.queries).eq(1) } else { cx.b.integer(Scalar::Bool, 0) }
    }

    /// Visits a key of each part at a time, by their places in the block. A part that has run out
    /// gives the last key again, marked as not its own.
    fn each_key<'b>(
        &self,
        cx: &Emitter<'b>,
        score_tile: &ScoreTile<'_, 'b>,
        visit: impl FnOnce(Vec<(Val<'b>, Val<'b>)>),
    ) {
        let part = score_tile.keys.ceil_div(STREAMS);
        cx.b.repeat(0, part, 1, |step| {
            let places = (0..STREAMS).map(|stream| part * stream + step);
            visit(
                places
                    .map(|place| (place.min(score_tile.keys - 1), place.lt(score_tile.keys)))
                    .collect(),
            )
        });
    }

    fn entries<'b>(
        &self,
        cx: &Emitter<'b>,
        score_tile: &ScoreTile<'_, 'b>,
        operand: Value,
        place: Val<'b>,
        step: &Step<'b>,
    ) -> Val<'b> {
        let within: [Size; 2] = [cx.uniform(score_tile.key + place, self.keys), step.index.clone()];
        cx.point(step.tail).broadcast_at(operand, &[score_tile.head, &within].concat())
    }

    pub(super) fn score_single<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        score_tile: &ScoreTile<'_, 'b>,
    ) {
        let zero = cx.b.float(self.held(), 0.0).splat(cx.lanes);
        self.each_key(cx, score_tile, |keys| {
            let sums: Vec<_> =
                keys.iter().map(|&(place, _)| (place, cx.b.variable(zero))).collect();
            Sweep::plain(self.depth).all(cx, |step| {
                let query = scratch.queries.start.at(step.first).load(cx.lanes);
                for &(place, sum) in &sums {
                    let more = query.mul_add(
                        self.entries(cx, score_tile, self.args[1], place, &step),
                        sum.get(),
                    );
                    sum.set(step.tail.map_or(more, |tail| tail.select(more, sum.get())));
                }
            });
            for (place, sum) in sums {
                scratch.scores.start.at(place).store(sum.get().fold_lanes(|a, b| a + b));
            }
        });
    }

    pub(super) fn accumulate_single<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        score_tile: &ScoreTile<'_, 'b>,
    ) {
        let block = scratch.values.start;
        let width = cx.size(self.width);
        cx.clear(block, width, self.held());
        self.each_key(cx, score_tile, |keys| {
            let weight = |&(place, is_own): &(Val<'b>, Val<'b>)| {
                (place, is_own, scratch.scores.start.at(place).load(1))
            };
            let weights: Vec<_> = keys.iter().map(weight).collect();
            Sweep::plain(self.width).all(cx, |step| {
                let add = |sum: Val<'b>, &(place, is_own, weight): &(Val<'b>, Val<'b>, Val<'b>)| {
                    is_own.select(
                        weight
                            .mul_add(self.entries(cx, score_tile, self.args[2], place, &step), sum),
                        sum,
                    )
                };
                block
                    .at(step.first)
                    .store(weights.iter().fold(block.at(step.first).load(cx.lanes), add));
            });
        });
        cx.b.repeat(0, width, cx.lanes as i64, |first| {
            let sums = scratch.sums.start.at(first);
            let decay = scratch.decays.load(1);
            sums.store(sums.load(cx.lanes).mul_add(decay, block.at(first).load(cx.lanes)));
        });
    }
}
