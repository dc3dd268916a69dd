//! Attention's backward pass, with no score matrix and no atomic sums, so that it is deterministic.
//!
//! In one launch a block owns a tile of queries, and in the next a tile of keys. Both make the scores,
//! and the gradients of the weights, for each tile of the other side that they meet.
//!
//! ```text
//! for each head and tile of queries, in parallel:
//!     for each tile of keys that it sees: S = q kᵀ; dP = dy vᵀ; go on with the softmax, and with Σ P dP
//!     store those statistics
//!     for each of those tiles again: S; dP; dS = P (dP - Σ P dP); dq += dS k
//! for each head and tile of keys, in parallel:
//!     for each tile of queries that sees it: Sᵀ; dPᵀ; dSᵀ; dv += Pᵀ dy; dk += dSᵀ q
//! ```

mod block;

use itertools::{Itertools, chain, izip};
use opweld_ir::kernel::{BAND_BYTES, Pointer, Scalar, Val};
use opweld_ir::{Size, Value};

use super::THREADS;
use super::chain::{Chain, Rounding};
use super::scores::Scores;
use super::weights::Weights;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::gpu::product::engine::{Sums, Tiling};
use crate::schedule::gpu::product::epilogue;
use crate::schedule::gpu::product::hopper::{Roles, WARPGROUP_ROWS, fit_tensor_maps};
use crate::schedule::gpu::product::staging::{Operand, Source};
use crate::schedule::gpu::variants::Variants;
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing};
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task};
use block::{Block, Entry, Side, Statistics};

/// The entries of a tile of FMAs' operands. Five such tiles of f32 fit in any GPU's shared memory.
const FMA_TILE: i64 = 4096;

/// A query's statistics are padded to a vector.
const STATISTICS_LEN: i64 = 4;

struct Gradient<'a> {
    /// The gradient of the queries.
    value: Value,
    scores: Scores<'a>,
    rounding: Rounding,
    /// Of the gradients that a block owns. Its columns cover a key, and a value.
    tiling: Tiling,
    /// The rows in a tile of the other side.
    step: i64,
    /// q and dy, which have a row for each query; and k and v.
    by_query: [Source; 2],
    by_key: [Source; 2],
    /// Present if warpgroups multiply.
    roles: Option<Roles>,
}

pub(in crate::schedule::gpu) fn schedule(task: Task, value: Value) -> Schedule {
    let gradient = Gradient::of(task, value);
    let on_warpgroups = Gradient::of(task, value).on_warpgroups(task);
    let Scores { batch_shape, queries, keys, .. } = gradient.scores;
    let mut stages = Vec::new();
    for emit in [of_queries, of_keys] {
        let mut variants = Variants::new();
        if let Some(gradient) = &on_warpgroups {
            variants.add(fit_tensor_maps(task, &[queries, keys]), || gradient.stage(task, emit));
        }
        variants.add(1.into(), || gradient.stage(task, emit));
        stages.extend(Schedule::from(variants).stages);
    }
    let bytes = Size::product(batch_shape) * queries * STATISTICS_LEN * size_of::<f32>() as i64;
    Schedule { stages, panels: Some(PanelSource::Temporary(bytes)) }
}

impl<'a> Gradient<'a> {
    fn of(task: Task<'a>, value: Value) -> Self {
        let args = &task.body.node(value).args;
        let scores = Scores::of(task.body, value);
        let Scores { batch_shape, queries, keys, depth, width, .. } = scores;
        let rounding = Rounding::of(task, &args[..4]).with_any_range();
        let format = rounding.format;
        let source = |position: usize, rows: &Size, columns: &Size| {
            let operand = Operand {
                value: args[position],
                format,
                batch_shape: batch_shape.to_vec(),
                outer_shape: vec![rows.clone()],
                depth: columns.clone(),
                is_depth_last: true,
            };
            operand.source_along(task, true)
        };

        let head = depth.maximum(width).as_constant().expect("the op would have been expanded");
        let columns = (head as u64).next_power_of_two().max(16) as i64;
        let (rows, step, threads) = if format.mma.is_some() {
            // A wide head leaves fewer registers for scores, and tf32 less shared memory.
            (64, (2 * FMA_TILE / (columns * format.bytes())).min(64), THREADS)
        } else {
            let side = (FMA_TILE / columns).min(64);
            (side, side, 4 * side)
        };
        Self {
            value,
            scores,
            rounding,
            tiling: Tiling { rows, columns, threads, warp_columns: 1 },
            step,
            by_query: [source(1, queries, depth), source(0, queries, width)],
            by_key: [source(2, keys, depth), source(3, keys, width)],
            roles: None,
        }
    }

    /// The same with the tiles that suit warpgroups, if those can make it.
    fn on_warpgroups(self, task: Task) -> Option<Self> {
        let format = self.rounding.format;
        let roles = Roles::of(task, chain(&self.by_query, &self.by_key));
        let roles = roles.filter(|_| format.bytes() == 2)?;
        // Two consumers need the registers that a producer with work to do would keep.
        let most = if roles.uses_only_tma() { 2 } else { 1 };
        let roles = roles.with_consumers(task.knobs.get("consumers", most, [1]));
        let tiling = Tiling {
            rows: roles.consumers * WARPGROUP_ROWS,
            columns: self.tiling.columns.max(BAND_BYTES / format.bytes()),
            threads: roles.consumer_threads(),
            warp_columns: 1,
        };
        // Each entry of a mask takes registers for its address.
        let has_masks = self.scores.mask.is_some() || self.scores.keep.is_some();
        let step = if has_masks { self.step / 2 } else { self.step };
        Some(Self { tiling, step, roles: Some(roles), ..self })
    }

    fn stage(&self, task: Task, emit: fn(&Gradient, &Emitter) -> Size) -> Stage {
        let Scores { depth, width, .. } = self.scores;
        let most_lanes = full_lanes(task.body, &task.body.ty(self.value).count());
        let lanes = lanes_dividing(depth, lanes_dividing(width, most_lanes));
        let threads = self.roles.map_or(self.tiling.threads, Roles::threads);
        let stage = task.gpu_stage(Skeleton::Attention, threads, lanes, |cx| emit(self, cx));
        Stage { speedup: self.rounding.format.speedup(task.machine), ..stage }
    }
}

/// The first launch. Gives its number of blocks.
fn of_queries(gradient: &Gradient, cx: &Emitter) -> Size {
    let Gradient { scores, tiling, .. } = gradient;
    let block = Block::new(cx, gradient, Side::Queries);
    let mut end = cx.size(scores.keys);
    // The gradient of a hidden score is zero, but if those are wanted it has to be stored too.
    if scores.causal && cx.further_result(3).is_none() {
        end = end.min(block.top + tiling.rows);
    }
    block.run((cx.b.index(0), end), 2, || sum_over_keys(cx, gradient, &block, end));
    block.count
}

fn sum_over_keys<'b>(cx: &Emitter<'b>, gradient: &Gradient, block: &Block<'_, 'b>, end: Val<'b>) {
    let scores = &gradient.scores;
    let chain = Chain::new(&block.scorer, gradient.rounding);
    let statistics = find_statistics(cx, gradient, block, end);
    let range = (cx.b.index(0), end);
    let sums = block.each_tile(block.adder.zeros(), range, |sums, entries, [keys, _]| {
        let of_query = |(entries, &statistics): (Vec<_>, &Statistics<'b>)| {
            entries.into_iter().map(|entry| block.weigh(entry, statistics).1).collect_vec()
        };
        let places = entries.iter().flatten().map(|entry| entry.place).collect_vec();
        let slopes = entries.into_iter().zip(&statistics).map(of_query).collect_vec();
        if let Some(result) = cx.further_result(3) {
            for (&place, &slope) in places.iter().zip(slopes.iter().flatten()) {
                let row = result.at(block.query_number(place.query) * cx.size(scores.keys));
                row.at(place.key).store_masked(slope, Some(scores.exists(cx, place)));
            }
        }
        chain.add_product(&block.adder, sums, slopes, keys)
    });
    block.finish(scaled(cx, scores, sums), scores.depth, |vectors| {
        epilogue::store(cx, gradient.value, vectors)
    });
}

/// Those of each of a thread's queries, which are also left for the second launch.
fn find_statistics<'b>(
    cx: &Emitter<'b>,
    gradient: &Gradient,
    block: &Block<'_, 'b>,
    end: Val<'b>,
) -> Vec<Statistics<'b>> {
    let scores = &gradient.scores;
    let scorer = &block.scorer;
    let softmax = scores.softmax(cx);
    let online = Weights::new(scorer, softmax);
    let zeros = vec![vec![cx.b.float(Scalar::F32, 0.0)]; scorer.rows.count as usize];
    let sums = block.each_tile(zeros, (cx.b.index(0), end), |sums, entries, _| {
        let all_scores = entries.iter().map(|row| row.iter().map(|entry| entry.score).collect());
        let (weights, decay) = online.of(all_scores.collect());
        let mut sums = decay.of(sums);
        for (sum, weights, entries) in izip!(&mut sums, weights, entries) {
            for (weight, entry) in weights.into_iter().zip(entries) {
                sum[0] = weight.mul_add(entry.d_weight, sum[0]);
            }
        }
        sums
    });

    let mut all = Vec::new();
    for ([peak, total], sum, query) in izip!(online.states(), sums, scorer.rows.places(block.top)) {
        let factor = softmax.normaliser(total, cx.size(scores.keys));
        let sum = scorer.row_mates().combine_in_warp(sum[0], |a, b| a + b);
        let mean = factor.eq(0.0).select(factor, sum * factor);
        let is_first = scorer.row_mates().member(cx).eq(0) & query.lt(cx.size(scores.queries));
        statistics_at(cx, block, query)
            .store_masked(Val::vector(&[peak, factor, mean, mean]), Some(is_first));
        all.push(Statistics { peak, factor, mean });
    }
    all
}

/// The second launch. Gives its number of blocks.
fn of_keys(gradient: &Gradient, cx: &Emitter) -> Size {
    let scores = &gradient.scores;
    let block = Block::new(cx, gradient, Side::Keys);
    let first = if scores.causal { block.top } else { cx.b.index(0) };
    let range = (first, cx.size(scores.queries));
    block.run(range, 1, || sum_over_queries(cx, gradient, &block, range));
    block.count
}

fn sum_over_queries<'b>(
    cx: &Emitter<'b>,
    gradient: &Gradient,
    block: &Block<'_, 'b>,
    range: Range<'b>,
) {
    let scores = &gradient.scores;
    let chain = Chain::new(&block.scorer, gradient.rounding);
    // The rows of dk, and then those of dv.
    let zeros = [block.adder.zeros(), block.adder.zeros()].concat();
    let mut key_sums =
        block.each_tile(zeros, range, |mut key_sums, entries, [queries, upstream]| {
            let value_sums = key_sums.split_off(key_sums.len() / 2);
            let statistics =
                entries[0].iter().map(|entry| stored_statistics(cx, scores, block, entry));
            let statistics = statistics.collect_vec();
            let of_key = |entries: Vec<_>| -> (Vec<_>, Vec<_>) {
                izip!(entries, &statistics).map(|(entry, &own)| block.weigh(entry, own)).unzip()
            };
            let (weights, slopes) = entries.into_iter().map(of_key).unzip();
            let value_sums = chain.add_product(&block.adder, value_sums, weights, upstream);
            chain.make_room();
            [chain.add_product(&block.adder, key_sums, slopes, queries), value_sums].concat()
        });
    let value_sums = key_sums.split_off(key_sums.len() / 2);

    let results = [(1, scaled(cx, scores, key_sums), scores.depth), (2, value_sums, scores.width)];
    for (number, sums, columns) in results {
        if let Some(result) = cx.further_result(number) {
            block.finish(sums, columns, |vectors| epilogue::set_aside(cx, result, &vectors));
        }
    }
}

fn statistics_at<'b>(cx: &Emitter<'b>, block: &Block<'_, 'b>, query: Val<'b>) -> Pointer<'b> {
    cx.panels(Scalar::F32).at(block.query_number(query) * STATISTICS_LEN)
}

/// Those of an entry's query.
fn stored_statistics<'b>(
    cx: &Emitter<'b>,
    scores: &Scores,
    block: &Block<'_, 'b>,
    entry: &Entry<'_, 'b>,
) -> Statistics<'b> {
    let query = entry.place.query;
    let exists = query.lt(cx.size(scores.queries));
    let all = statistics_at(cx, block, query).load_masked(STATISTICS_LEN as usize, Some(exists));
    Statistics { peak: all.lane(0), factor: all.lane(1), mean: all.lane(2) }
}

fn scaled<'b>(cx: &Emitter<'b>, scores: &Scores, mut sums: Sums<'b>) -> Sums<'b> {
    for sum in sums.iter_mut().flatten() {
        *sum = *sum * scores.scale_times(cx, 1.0);
    }
    sums
}
