//! The attention skeleton: a block takes one head's queries past its keys, a tile at a time, with the
//! scores and sums in registers.
//!
//! Wide values are shared out among blocks, each of which makes the scores. For few queries, so are the
//! [keys](key_parts). The loop over the keys runs in [lockstep], or on warpgroups [overlapped].
//!
//! ```text
//! for each head, tile of queries, and share of the values' width, in parallel:
//!     for each tile of keys that some query sees:
//!         scores = q kᵀ, scaled and masked
//!         weights = exp(scores - the greatest score so far); scale the sums down if that rose
//!         sums += weights v
//!     divide the sums by the total of the weights; run the epilogue
//! ```

mod chain;
mod gradient;
mod key_parts;
mod lockstep;
mod overlapped;
mod scores;
mod weights;

use itertools::{Itertools, izip};
use opweld_ir::kernel::{BAND_BYTES, Scalar, Val};
use opweld_ir::{DType, Graph, GraphError, Node, Op, Size, Value, expand};

use super::engine::{Engine, Sums, Tiling};
use super::epilogue::{self, Finished};
use super::hopper::{Roles, WARPGROUP_ROWS, fit_tensor_maps};
use super::shared::SharedTile;
use super::staging::{Operand, Source};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::gpu::variants::{Aligned, Variants};
use crate::schedule::gpu::vectors::{MOST_LANES, full_lanes, lanes_dividing};
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task};
use chain::Rounding;
pub(in crate::schedule::gpu) use gradient::schedule as gradient;
use key_parts::KeyParts;
use scores::{Place, Scores};
use weights::{Decay, Weights};

/// Four warps, as FlashAttention-2 has.
const THREADS: i64 = 128;

/// The widest tile whose sums fit in registers.
const WIDEST: i64 = 128;

/// With a larger head, storing the scores costs less than making them for each tile of values.
const LARGEST_HEAD: i64 = 4 * WIDEST;

/// An attention that no skeleton serves becomes its products and a softmax, and so does a gradient.
pub(crate) fn expand_unserved_attention(source: &Graph) -> Result<Graph, GraphError> {
    source.rebuild(|graph, value, args| match source.node(value) {
        node if node.op.is_attention() && !is_served(source, node) => expand(graph, &node.op, args),
        node => Ok(graph.copy(node, args)),
    })
}

fn is_served(graph: &Graph, node: &Node) -> bool {
    let last_axis = |position: usize| graph.ty(node.args[position]).shape.last()?.as_constant();
    let fits = match node.op {
        Op::Attention { .. } => [1, 2].into_iter().all(|position| {
            last_axis(position).is_none_or(|len| (1..=LARGEST_HEAD).contains(&len))
        }),
        _ if let Op::AttentionGradient { .. } = node.op.plain() => [2, 3]
            .into_iter()
            .all(|position| last_axis(position).is_some_and(|len| (1..=WIDEST).contains(&len))),
        // The log-sum-exp.
        _ => false,
    };
    fits && node.ty.dtype != DType::F64
}

struct Attention<'a> {
    value: Value,
    scores: Scores<'a>,
    /// Whether the keys may be deeper than a tile, and the values wider.
    is_deep: bool,
    is_wide: bool,
    rounding: Rounding,
    parts: KeyParts,
    /// The queries, the keys and the values.
    sources: [Source; 3],
    /// Of the result.
    tiling: Tiling,
    /// A tile of keys has `step` of them, to this `depth`.
    depth: i64,
    step: i64,
}

/// What a block has to do.
struct Job<'b> {
    head: Size,
    /// Its first query, and its first column of the values.
    top: Val<'b>,
    left: Val<'b>,
    part: Val<'b>,
    keys: Range<'b>,
}

pub(in crate::schedule::gpu) fn schedule(task: Task, value: Value) -> Schedule {
    let scores = Scores::of(task.body, value);
    let Scores { queries, keys, depth, width, .. } = scores;
    let is_mapped = fit_tensor_maps(task, &[queries, keys, depth, width]);
    let aligned = Aligned::of(task.body, &[(depth, MOST_LANES), (width, MOST_LANES)]);
    let mut variants = Variants::new();
    for bound in [WIDEST / 2, WIDEST] {
        let fits = aligned.condition.minimum(depth.maximum(width).at_most(bound));
        variants.add(fits.minimum(&is_mapped), || stage(aligned.task(task), value, Some(bound)));
    }
    variants.add(1.into(), || stage(task, value, None));

    let mut schedule = Schedule::from(variants);
    let parts = KeyParts::of(task.body, value);
    if parts.is_cut() != 0 {
        schedule.stages.push(parts.merge(task, |cx| scores.softmax(cx)));
        schedule.panels = Some(PanelSource::Temporary(parts.bytes()));
    }
    schedule
}

/// Neither head size exceeds `bound`, if there is one.
fn stage(task: Task, value: Value, bound: Option<i64>) -> Stage {
    let body = task.body;
    let node = task.body.node(value);
    let scores = Scores::of(body, value);
    let Scores { batch_shape, queries, keys, depth, width, mask, .. } = scores;
    let rounding = Rounding::of(task, &node.args[..3]);

    let format = rounding.format;
    let operand = |position: usize, outer: &Size, depth: &Size| Operand {
        value: node.args[position],
        format,
        batch_shape: batch_shape.to_vec(),
        outer_shape: vec![outer.clone()],
        depth: depth.clone(),
        is_depth_last: position < 2,
    };
    let sources = [
        operand(0, queries, depth).source_along(task, true),
        operand(1, keys, depth).source(task),
        operand(2, width, keys).source(task),
    ];
    let are_lean = format.bytes() == 2 && sources.iter().all(|source| source.is_regular);
    let extent = |size: &Size, most: i64| {
        let len = size.as_constant().or(bound).unwrap_or(WIDEST);
        ((len as u64).next_power_of_two() as i64).clamp(16, most)
    };
    // Depth takes shared memory, and no registers if it is copied there.
    let tile_depth = extent(depth, if are_lean { 2 * WIDEST } else { WIDEST });
    let columns = extent(width, WIDEST);
    let is_deep = bound.is_none() && depth.at_most(tile_depth) != 1;
    // Twice the rows for each warp halve its reads of keys and values, where registers allow.
    let widest = if rounding.is_split { WIDEST / 2 } else { WIDEST };
    let has_room = are_lean && mask.is_none() && bound.is_some() && columns <= widest;
    let rows =
        if has_room && queries.as_constant().is_none_or(|queries| queries > 64) { 128 } else { 64 };
    let is_crowded = is_deep || rows * format.bytes() * tile_depth.max(columns) > 16 << 10;
    let step = if is_crowded { 32 } else { 64 };
    let mut attention = Attention {
        value,
        scores,
        is_deep,
        is_wide: bound.is_none(),
        rounding,
        parts: KeyParts::of(body, value),
        sources,
        tiling: Tiling { rows, columns, threads: THREADS, warp_columns: 1 },
        depth: tile_depth,
        step,
    };
    let roles =
        Roles::of(task, &attention.sources).filter(|_| bound.is_some() && format.bytes() == 2);
    let roles = roles.map(|roles| attention.move_to_warpgroups(task, roles));
    let lanes = lanes_dividing(width, full_lanes(body, &node.ty.count()));
    let threads = roles.map_or(THREADS, Roles::threads);
    let stage = task.gpu_stage(Skeleton::Attention, threads, lanes, |cx| {
        let (job, count) = attention.job(cx);
        match roles {
            Some(roles) => attention.run_overlapped(cx, roles, &job),
            None => attention.run_in_lockstep(cx, &job),
        }
        count
    });
    Stage { speedup: format.speedup(task.machine), ..stage }
}

impl Attention<'_> {
    /// Takes the tiles that suit them, and gives the roles for those.
    fn move_to_warpgroups(&mut self, task: Task, roles: Roles) -> Roles {
        let are_few = self.scores.queries.at_most(WARPGROUP_ROWS) == 1;
        let roles =
            roles.with_consumers(task.knobs.get("consumers", if are_few { 1 } else { 2 }, [1]));
        let band = BAND_BYTES / self.rounding.format.bytes();
        self.depth = self.depth.max(band);
        self.tiling = Tiling {
            rows: roles.consumers * WARPGROUP_ROWS,
            columns: self.tiling.columns.max(band),
            threads: roles.consumer_threads(),
            warp_columns: 1,
        };
        // One tile's scores are made while the last one's weights are still in registers.
        let is_plain = self.scores.mask.is_none() && self.scores.keep.is_none();
        let has_room = roles.uses_only_tma() && is_plain && !self.rounding.is_split;
        self.step = task.knobs.get("keys", if has_room { 128 } else { 64 }, [64]);
        roles
    }

    /// This block's, and how many there are.
    fn job<'b>(&self, cx: &Emitter<'b>) -> (Job<'b>, Size) {
        let Tiling { rows, columns, .. } = self.tiling;
        let heads = Size::product(self.scores.batch_shape);
        let blocks = self.scores.queries.ceil_div(rows);
        let strips = if self.is_wide { self.scores.width.ceil_div(columns) } else { 1.into() };
        let tiles = &heads * &blocks * &strips;
        let (part, tile) = cx.split(cx.tile(), &self.parts.count, &tiles);
        let (block, strip) = cx.split(tile, &(&heads * &blocks), &strips);
        let (head, block) = cx.split(block, &heads, &blocks);
        // Under a causal mask the last queries have the most to do, so they start first.
        let top = (cx.size(&blocks) - 1 - block) * rows;
        let left = if strips == 1 { cx.b.index(0) } else { strip * columns };
        let (first, end) = self.parts.range(cx, part, self.step);
        let end = if self.scores.causal { end.min(top + rows) } else { end };
        let job = Job { head: cx.uniform(head, &heads), top, left, part, keys: (first, end) };
        (job, tiles * &self.parts.count)
    }

    /// Those that make the scores, and that add up the values.
    fn engines<'e, 'b>(
        &self,
        cx: &'e Emitter<'b>,
        [queries, keys, values]: [SharedTile<'b>; 3],
    ) -> [Engine<'e, 'b>; 2] {
        let Self { tiling, step, rounding: Rounding { format, .. }, .. } = *self;
        let scorer = Engine::new(cx, format, Tiling { columns: step, ..tiling }, [queries, keys]);
        [scorer, Engine::new(cx, format, tiling, [queries, values])]
    }

    /// The weights of the tile from `key` on, after dropout.
    fn weigh<'b>(
        &self,
        job: &Job<'b>,
        weights: &Weights<'_, 'b>,
        products: Sums<'b>,
        key: Val<'b>,
    ) -> (Sums<'b>, Decay<'b>) {
        let scorer = weights.scorer;
        let cx = scorer.cx;
        let head = &cx.unflatten(&job.head, self.scores.batch_shape);
        let (mut own, decay) = weights.of(self.masked(cx, scorer, products, head, [job.top, key]));
        if let Some(keep) = self.scores.keep {
            own = scorer.map_sums(own, [job.top, key], |[query, key], weight| {
                self.scores.entry_of(cx, keep, Place { head, query, key }).select(weight, 0)
            });
        }
        (own, decay)
    }

    /// Normalises the sums and runs the epilogue, or sets them aside if they are only a part.
    fn finish<'b>(
        &self,
        job: &Job<'b>,
        weights: &Weights<'_, 'b>,
        adder: &Engine<'_, 'b>,
        mut sums: Sums<'b>,
    ) {
        let &Job { ref head, top, left, part, .. } = job;
        let scorer = weights.scorer;
        let cx = scorer.cx;
        let b = cx.b;
        let softmax = self.scores.softmax(cx);
        let is_whole = cx.size(&self.parts.count).eq(1);
        for (state, (own, constant), sums) in
            izip!(weights.states(), scorer.rows.positions(), &mut sums)
        {
            let [_, total] = state;
            let factor = is_whole.select(softmax.normaliser(total, cx.size(self.scores.keys)), 1);
            for sum in sums.iter_mut() {
                *sum = factor * *sum;
            }
            b.when(!is_whole, || {
                let query = top + own + constant;
                let is_first = scorer.row_mates().member(cx).eq(0) & left.eq(0);
                let place =
                    self.parts.state(cx, part, cx.size(&(head * self.scores.queries)) + query);
                place.store_masked(
                    Val::vector(&state),
                    Some(is_first & query.lt(cx.size(self.scores.queries))),
                );
            });
        }
        let tile = Finished {
            matrix: head,
            m: self.scores.queries,
            n: self.scores.width,
            corner: [top, left],
        };
        epilogue::finish(adder, sums, &tile, |vectors| {
            b.branch(
                is_whole,
                || epilogue::store(cx, self.value, vectors.clone()),
                || epilogue::set_aside(cx, self.parts.sums(cx, part), &vectors),
            )
        });
    }

    /// Masks the products of the queries from `top` on with the keys from `key` on.
    fn masked<'b>(
        &self,
        cx: &Emitter<'b>,
        scorer: &Engine<'_, 'b>,
        products: Sums<'b>,
        head: &[Size],
        [top, key]: [Val<'b>; 2],
    ) -> Sums<'b> {
        let hidden = f64::NEG_INFINITY;
        let keys = cx.size(self.scores.keys);
        let step = scorer.tiling.columns;
        let scores = scorer.map_sums(products, [top, key], |[query, key], product| {
            cx.b.variable(self.scores.masked(cx, Place { head, query, key }, product).0)
        });
        let rows = scorer.rows.places(top).collect_vec();

        let visible = |query: Val<'b>| if self.scores.causal { keys.min(query + 1) } else { keys };
        cx.b.when(visible(top).lt(key + step), || {
            for (&query, scores) in rows.iter().zip(&scores) {
                for ((own, constant), score) in scorer.columns.positions().zip(scores) {
                    let shown = (visible(query) - key - own).max(0).min(step).to(Scalar::I32);
                    score.set(shown.gt(constant).select(score.get(), hidden));
                }
            }
        });
        scores.iter().map(|scores| scores.iter().map(|score| score.get()).collect()).collect()
    }
}
