//! Attention of a few queries, as in decoding.
//!
//! They are too few to pay for packing, so the keys and values are read where they lie. The keys are cut
//! into parts, which gives even one head work for many threads. The cut depends on their number alone.
//!
//! ```text
//! for each tile of work (a head, a part of its keys):
//!     for each group of keys, and each query: their scores
//!     weights = exp(scores - the part's greatest)
//!     for each group of keys, and each query: sums += weights values
//!     store the sums, the total of the weights, and the greatest score
//!
//! for each head and query, in a second launch:
//!     add up the parts, each scaled to the greatest score of all; run the epilogue
//! ```

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Val};
use opweld_ir::{Size, Value};

use super::{Attention, ScoreTile, Scratch};
use crate::schedule::cpu::sweep::{Step, Sweep};
use crate::schedule::cpu::tile::Tile;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Spread;
use crate::schedule::{Skeleton, Stage, Task};

/// The most queries: those of a group of heads, for one token.
const FEW: i64 = 8;

/// The most keys in a part. Storing and merging its sums then takes a few percent of its time.
const PART_KEYS: i64 = 128;

/// So many keys ahead are asked for, in this part or the next.
const AHEAD: i64 = 32;

/// What follows a query's sums in its record of a part.
const PEAK: i64 = 0;
const TOTAL: i64 = 1;
/// Zero if the part was skipped, and then nothing else is stored.
const IS_USED: i64 = 2;
const FIGURES: i64 = 3;

pub(super) struct Few<'a> {
    attention: Attention<'a>,
    heads: Size,
    /// The keys that any query may see, and how many parts they make.
    keys: Size,
    parts: Size,
    /// The elements of a record's sums.
    sums_len: Size,
    /// One in the calls that this serves, and zero in the others.
    pub serves: Size,
}

impl<'a> Few<'a> {
    /// `None` unless the queries can be few, and the keys and values lie along their last axes.
    pub fn of(task: Task, attention: &Attention<'a>) -> Option<Self> {
        let Attention { queries, keys, width, tile, .. } = *attention;
        let serves = queries.at_most(FEW);
        let has_dropout = attention.args.len() > 4;
        let mut penalty = 0;
        task.stage(Skeleton::Attention, tile.lanes as usize, |cx| {
            penalty = cx.rehearse(|cx| attention.read_a_key_and_a_value(cx));
            0.into()
        });
        if serves == 0 || has_dropout || penalty > 0 {
            return None;
        }
        let keys = if attention.causal { keys.minimum(queries) } else { keys.clone() };
        Some(Self {
            attention: Attention {
                tile: Tile { rows: FEW, ..tile },
                block_keys: PART_KEYS,
                ..*attention
            },
            heads: Size::product(attention.batch_shape),
            parts: keys.ceil_div(PART_KEYS),
            keys,
            sums_len: width.ceil_div(tile.lanes) * tile.lanes,
            serves,
        })
    }

    pub fn stages(&self, task: Task) -> [Stage; 2] {
        let lanes = self.attention.tile.lanes as usize;
        let parts = task.stage(Skeleton::Attention, lanes, |cx| self.emit_parts(cx));
        let merge = task.stage(Skeleton::Merge, lanes, |cx| self.emit_merge(cx));
        [parts, merge].map(|stage| stage.only_if(&self.serves))
    }

    fn record_len(&self) -> Size {
        let lanes = self.attention.tile.lanes;
        &self.sums_len + Size::from(FIGURES).ceil_div(lanes) * lanes
    }

    /// Of all the records.
    pub fn bytes(&self) -> Size {
        let records = &self.heads * &self.parts * self.attention.queries * &self.serves;
        records * self.record_len() * self.attention.held().bytes() as i64
    }

    /// The sums of a query, and its other figures. Parts are numbered through all heads.
    fn record<'b>(&self, cx: &Emitter<'b>, part: Val<'b>, query: Val<'b>) -> [Pointer<'b>; 2] {
        let number = part * cx.size(self.attention.queries) + query;
        let sums = cx.panels(self.attention.held()).at(number * cx.size(&self.record_len()));
        [sums, sums.at(cx.size(&self.sums_len))]
    }

    fn emit_parts(&self, cx: &Emitter) -> Size {
        let attention = &self.attention;
        let scratch = &attention.scratch(cx, &FEW.into());
        let [queries, keys, parts] =
            [attention.queries, &self.keys, &self.parts].map(|size| cx.size(size));
        let zero = cx.b.index(0);
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |part| {
            let number = cx.uniform(part.floor_div(parts), &self.heads);
            let head = &cx.unflatten(&number, attention.batch_shape);
            let len = keys.ceil_div(parts).ceil_div(cx.lanes as i64) * cx.lanes as i64;
            let key = (part.floor_mod(parts) * len).min(keys);
            let seen = attention.end_in_part(cx, head, (key, (key + len).min(keys))) - key;
            cx.b.when(seen.gt(0), || {
                let tile =
                    &ScoreTile { head, query: zero, row: zero, rows: queries, key, keys: seen };
                attention.begin(cx, scratch, head, (zero, queries));
                self.score(cx, scratch, tile);
                attention.scale_and_mask(cx, scratch, tile);
                attention.weigh(cx, scratch, tile);
                self.accumulate(cx, scratch, tile);
            });
            cx.b.repeat(0, queries, 1, |query| {
                let [sums, figures] = self.record(cx, part, query);
                let one = cx.b.float(attention.held(), 1.0);
                figures.at(IS_USED).store(seen.gt(0).select(one, 0.0));
                cx.b.when(seen.gt(0), || {
                    cx.b.repeat(0, cx.size(&self.sums_len), cx.lanes as i64, |column| {
                        sums.at(column).store(scratch.sums.row(query).at(column).load(cx.lanes))
                    });
                    figures.at(PEAK).store(scratch.peaks.at(query).load(1));
                    let totals = scratch.totals.row(query).load(cx.lanes);
                    figures.at(TOTAL).store(totals.fold_lanes(|a, b| a + b));
                });
            });
        });
        &self.heads * &self.parts
    }

    /// The elements of the key or the value at a place in the part.
    fn entries<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: &ScoreTile<'_, 'b>,
        operand: Value,
        place: Val<'b>,
        step: &Step<'b>,
    ) -> Val<'b> {
        let within = [cx.uniform(tile.key + place, self.attention.keys), step.index.clone()];
        cx.point(step.tail).broadcast_at(operand, &[tile.head, &within].concat())
    }

    /// Asks for this query's share of a later group, so that memory is busy while each query works.
    fn fetch<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: &ScoreTile<'_, 'b>,
        operand: Value,
        group: Val<'b>,
        query: Val<'b>,
    ) {
        let len = cx.body.ty(operand).shape.last().expect("it is a matrix");
        let start = tile.key + group + AHEAD;
        let end = (start + cx.lanes as i64).min(cx.size(self.attention.keys));
        cx.b.repeat(start + query, end, tile.rows, |key| {
            Sweep::plain(len).all(cx, |step| {
                let within = [cx.uniform(key, self.attention.keys), step.index];
                cx.point(None).prefetching().broadcast_at(operand, &[tile.head, &within].concat());
            });
        });
    }

    /// A group is a key for each lane. Where the last has fewer, it repeats its last key.
    fn score<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, tile: &ScoreTile<'_, 'b>) {
        let Attention { args, depth, .. } = self.attention;
        let zero = cx.b.float(self.attention.held(), 0.0).splat(cx.lanes);
        cx.b.repeat(0, tile.keys, cx.lanes as i64, |group| {
            cx.b.repeat(0, tile.rows, 1, |query| {
                self.fetch(cx, tile, args[1], group, query);
                let sums = (0..cx.lanes).map(|_| cx.b.variable(zero)).collect_vec();
                Sweep::plain(depth).all(cx, |step| {
                    let factors = scratch.queries.row(query).at(step.first).load(cx.lanes);
                    for (lane, sum) in (0_i64..).zip(&sums) {
                        let place = (group + lane).min(tile.keys - 1);
                        let entries = self.entries(cx, tile, args[1], place, &step);
                        let more = factors.mul_add(entries, sum.get());
                        sum.set(step.tail.map_or(more, |tail| tail.select(more, sum.get())));
                    }
                });
                let scores = sums_of_lanes(sums.iter().map(|sum| sum.get()).collect());
                scratch.scores.row(query).at(group).store(scores);
            });
        });
    }

    fn accumulate<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, tile: &ScoreTile<'_, 'b>) {
        let Attention { args, width, .. } = self.attention;
        let add = |first: Val<'b>, count: i64, query: Val<'b>| {
            let weights = (0..count)
                .map(|key| scratch.scores.row(query).at(first + key).load(1))
                .collect_vec();
            Sweep::plain(width).all(cx, |step| {
                let sums = scratch.sums.row(query).at(step.first);
                let mut sum = sums.load(cx.lanes);
                for (key, weight) in (0_i64..).zip(&weights) {
                    sum = weight.mul_add(self.entries(cx, tile, args[2], first + key, &step), sum);
                }
                sums.store(sum);
            });
        };
        let lanes = cx.lanes as i64;
        let whole = tile.keys.floor_div(lanes) * lanes;
        cx.b.repeat(0, whole, lanes, |group| {
            cx.b.repeat(0, tile.rows, 1, |query| {
                self.fetch(cx, tile, args[2], group, query);
                add(group, lanes, query);
            });
        });
        cx.b.repeat(whole, tile.keys, 1, |key| {
            cx.b.repeat(0, tile.rows, 1, |query| add(key, 1, query))
        });
    }

    fn emit_merge(&self, cx: &Emitter) -> Size {
        let attention = &self.attention;
        let held = attention.held();
        let rows = &self.heads * attention.queries;
        let sums = cx.scratch(held, self.sums_len.clone());
        let [queries, parts, len] =
            [attention.queries, &self.parts, &self.sums_len].map(|size| cx.size(size));
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |row| {
            let first_part = row.floor_div(queries) * parts;
            let record = |part| self.record(cx, first_part + part, row.floor_mod(queries));
            let peak = cx.b.variable(cx.b.float(held, f64::NEG_INFINITY));
            cx.b.repeat(0, parts, 1, |part| {
                let [_, figures] = record(part);
                cx.b.when(figures.at(IS_USED).load(1).ne(0.0), || {
                    peak.set(peak.get().max(figures.at(PEAK).load(1)))
                });
            });

            let shift = attention.shift(peak.get());
            let total = cx.b.variable(cx.b.float(held, 0.0));
            cx.clear(sums, len, held);
            cx.b.repeat(0, parts, 1, |part| {
                let [own, figures] = record(part);
                cx.b.when(figures.at(IS_USED).load(1).ne(0.0), || {
                    let decay = attention
                        .scrubbed((figures.at(PEAK).load(1) - shift).normal_exp_of_nonpositive());
                    total.set(figures.at(TOTAL).load(1).mul_add(decay, total.get()));
                    cx.b.repeat(0, len, cx.lanes as i64, |column| {
                        let sum = sums.at(column);
                        sum.store(own.at(column).load(cx.lanes).mul_add(decay, sum.load(cx.lanes)));
                    });
                });
            });
            attention.finish(cx, sums, total.get(), peak.get(), &cx.uniform(row, &rows));
        });
        rows
    }
}

impl Attention<'_> {
    fn read_a_key_and_a_value(&self, cx: &Emitter) {
        for (operand, len) in [(self.args[1], self.depth), (self.args[2], self.width)] {
            let any = |bound| cx.uniform(cx.tiles().0, bound);
            let mut index = self.batch_shape.iter().chain([self.keys]).map(any).collect_vec();
            index.push(cx.name(Spread::Consecutive(cx.tiles().0), len));
            cx.point(None).broadcast_at(operand, &index);
        }
    }
}

/// Of as many vectors as each has lanes: in lane `i`, the sum of vector `i`.
fn sums_of_lanes(mut vectors: Vec<Val>) -> Val {
    let lanes = vectors.len();
    while vectors.len() > 1 {
        let every_other =
            |pair: &[_], first| Val::shuffle(pair[0], pair[1], (first..2 * lanes).step_by(2));
        vectors =
            vectors.chunks(2).map(|pair| every_other(pair, 0) + every_other(pair, 1)).collect();
    }
    vectors[0]
}
