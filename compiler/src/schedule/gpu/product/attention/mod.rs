//! The attention skeleton: a block takes one head's queries past its keys, a tile at a time, with the
//! scores and sums in registers.
//!
//! The values arrive while the scores are made, and the next keys while the values are weighed. Keys
//! that are deeper than a tile take several turns, and wider values are shared out among blocks, each
//! of which makes the scores. For few queries, so are the [keys](key_parts).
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
mod scores;
mod weights;

use itertools::{Itertools, izip};
use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{DType, Graph, GraphError, Node, Op, Size, Value, expand};

use super::engine::{Engine, Sums, Tiling};
use super::epilogue::{self, Finished, Waiting};
use super::staging::{Operand, Source};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::variants::{Aligned, Variants};
use crate::schedule::gpu::vectors::{MOST_LANES, full_lanes, lanes_dividing};
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task};
use chain::{Chain, Rounding};
pub(in crate::schedule::gpu) use gradient::schedule as gradient;
use key_parts::KeyParts;
use scores::{Place, Scores};
use weights::Weights;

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
}

pub(in crate::schedule::gpu) fn schedule(task: Task, value: Value) -> Schedule {
    let scores = Scores::of(task.body, value);
    let Scores { depth, width, .. } = scores;
    let aligned = Aligned::of(task.body, &[(depth, MOST_LANES), (width, MOST_LANES)]);
    let mut variants = Variants::new();
    for bound in [WIDEST / 2, WIDEST] {
        let fits = aligned.condition.minimum(depth.maximum(width).at_most(bound));
        variants.add(fits, || stage(aligned.task(task), value, Some(bound)));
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
    let attention = Attention {
        value,
        scores,
        is_deep,
        is_wide: bound.is_none(),
        rounding,
        parts: KeyParts::of(body, value),
    };
    let tiling = Tiling { rows, columns, threads: THREADS, warp_columns: 1 };
    let lanes = lanes_dividing(width, full_lanes(body, &node.ty.count()));
    let stage = task.gpu_stage(Skeleton::Attention, THREADS, lanes, |cx| {
        attention.emit(cx, &sources, tiling, [tile_depth, step])
    });
    Stage { speedup: format.speedup(task.machine), ..stage }
}

impl Attention<'_> {
    /// A tile of keys has `step` of them, to this `depth`.
    fn emit(
        &self,
        cx: &Emitter,
        [q, k, v]: &[Source; 3],
        tiling: Tiling,
        [depth, step]: [i64; 2],
    ) -> Size {
        let b = cx.b;
        let heads = Size::product(self.scores.batch_shape);
        let blocks = self.scores.queries.ceil_div(tiling.rows);
        let strips =
            if self.is_wide { self.scores.width.ceil_div(tiling.columns) } else { 1.into() };
        let tiles = &heads * &blocks * &strips;
        let (part, tile) = cx.split(cx.tile(), &self.parts.count, &tiles);
        let (block, strip) = cx.split(tile, &(&heads * &blocks), &strips);
        let (head, block) = cx.split(block, &heads, &blocks);
        // Under a causal mask the last queries have the most to do, so they start first.
        let head = &cx.uniform(head, &heads);
        let top = (cx.size(&blocks) - 1 - block) * tiling.rows;
        let zero = b.index(0);
        let left = if strips == 1 { zero } else { strip * tiling.columns };
        let (first, end) = self.parts.range(cx, part, step);
        let end = if self.scores.causal { end.min(top + tiling.rows) } else { end };
        let whole_depth = if self.is_deep { cx.size(self.scores.depth) } else { b.index(depth) };
        let always = zero.eq(0);
        let has_depth = cx.size(self.scores.depth).gt(0);

        let [queries, keys, values] = [
            q.tile(cx, [tiling.rows, depth], 1),
            k.tile(cx, [step, depth], 1),
            v.tile(cx, [tiling.columns, step], 1),
        ];
        let format = self.rounding.format;
        let scorer = Engine::new(cx, format, Tiling { columns: step, ..tiling }, [queries, keys]);
        let adder = Engine::new(cx, format, tiling, [queries, values]);
        let softmax = self.scores.softmax(cx);
        let weights = Weights::new(&scorer, softmax);
        let chain = Chain::new(&scorer, self.rounding);
        let fetch = |source: &Source, tile, corner, is_wanted| {
            let pending = source.fetch(cx, THREADS, tile, head, corner, is_wanted);
            b.commit_copies();
            pending
        };
        let arrive = || {
            b.await_copies(0);
            b.barrier();
        };
        let multiply = |products| scorer.multiply(products, &[queries, keys], &|| ());

        fetch(q, queries, [top, zero], has_depth).store();
        fetch(k, keys, [first, zero], first.lt(end) & has_depth).store();
        let mut sums = adder.carry(adder.zeros(), (first, end, step), |mut sums, key| {
            arrive();
            let pending = fetch(v, values, [left, key], always);
            let products = multiply(scorer.zeros());
            pending.store();
            let rest = (b.index(depth), whole_depth, depth);
            let products = scorer.carry(products, rest, |products, start| {
                b.barrier();
                fetch(q, queries, [top, start], always).store();
                fetch(k, keys, [key, start], always).store();
                arrive();
                multiply(products)
            });
            arrive();
            let has_more = (key + step).lt(end) & has_depth;
            b.when(whole_depth.gt(depth), || fetch(q, queries, [top, zero], has_more).store());
            let pending = fetch(k, keys, [key + step, zero], has_more);
            let head = &cx.unflatten(head, self.scores.batch_shape);
            let mut own =
                weights.of(self.masked(cx, &scorer, products, head, [top, key]), &mut sums);
            if let Some(keep) = self.scores.keep {
                own = scorer.map_sums(own, [top, key], |[query, key], weight| {
                    self.scores.entry_of(cx, keep, Place { head, query, key }).select(weight, 0)
                });
            }
            let sums = chain.add_product(&adder, sums, own, values);
            pending.store();
            sums
        });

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
        Waiting::new(cx, &adder, sums).each(cx, &tile, |vectors| {
            b.branch(
                is_whole,
                || epilogue::store(cx, self.value, vectors.clone()),
                || epilogue::set_aside(cx, self.parts.sums(cx, part), &vectors),
            )
        });
        tiles * &self.parts.count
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
