//! The attention skeleton: a block takes one head's queries past its keys, a tile at a time, with the
//! scores and sums in registers.
//!
//! Each query keeps the greatest score so far, and its sums are scaled down whenever that rises. The
//! values arrive while the scores are made, and the next keys while the values are weighed.

use std::f64::consts::LOG2_E;

use itertools::{Itertools, izip};
use opweld_ir::kernel::{GpuOp, Scalar, Val, Variable};
use opweld_ir::{DType, Graph, GraphError, NanRows, Op, Size, Value, expand};

use super::engine::{Engine, Sums, Tiling};
use super::epilogue::{self, Finished, Waiting};
use super::format::Format;
use super::shared::SharedTile;
use super::staging::{Operand, Source};
use crate::schedule::emitter::Emitter;
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing};
use crate::schedule::{Skeleton, Stage, Task};

const THREADS: i64 = 128;

/// The widest head whose sums fit in registers.
const WIDEST: i64 = 128;

/// The depth of the keys and the width of the values, if the skeleton serves them.
fn head_sizes(graph: &Graph, args: &[Value]) -> Option<[i64; 2]> {
    let last = |value| {
        graph.ty(value).shape.last()?.as_constant().filter(|len| (1..=WIDEST).contains(len))
    };
    (graph.ty(args[0]).dtype.widened() == DType::F32).then_some([last(args[1])?, last(args[2])?])
}

/// Any other attention becomes two products and a softmax.
pub(crate) fn expand_unserved_attention(source: &Graph) -> Result<Graph, GraphError> {
    source.rebuild(|graph, value, args| match source.node(value) {
        node if matches!(node.op, Op::Attention { .. }) && head_sizes(graph, args).is_none() => {
            expand(graph, &node.op, args)
        }
        node => Ok(graph.copy(node, args)),
    })
}

struct Attention<'a> {
    value: Value,
    mask: Option<Value>,
    batch_shape: &'a [Size],
    queries: &'a Size,
    keys: &'a Size,
    width: &'a Size,
    /// What the products are multiplied by before the mask, and what their differences are after.
    early_scale: Option<f64>,
    late_scale: f64,
    causal: bool,
    nan_rows: NanRows,
    format: Format,
}

/// What a thread knows of one of its queries.
struct Query<'b> {
    peak: Variable<'b>,
    /// The sum of this thread's own weights.
    total: Variable<'b>,
}

pub(in crate::schedule::gpu) fn schedule(task: Task, value: Value) -> Stage {
    let (body, node) = (task.body, task.body.node(value));
    let Op::Attention { scale, causal, nan_rows } = node.op else {
        unreachable!("the skeleton was chosen by this op")
    };
    let matrices =
        |value| body.ty(value).shape.split_last_chunk().expect("attention is of matrices");
    let ((batch_shape, [queries, width]), (_, [keys, depth])) =
        (matrices(value), matrices(node.args[1]));
    let sizes = head_sizes(body, &node.args).expect("any other was expanded");
    // Tensor cores round the weights, which a result in f32 allows only under a policy.
    let may_round = node.ty.dtype != DType::F32 || task.machine.rounds_weights;
    let format =
        if may_round { Format::of(task, &node.args[..3]) } else { Format::plain(DType::F32) };
    let mask = node.args.get(3).copied();

    // A scale that can neither reorder the scores nor overflow them can wait for the exponential.
    let scale = scale.map_or(1.0 / (sizes[0] as f64).sqrt(), |scale| scale.get());
    let can_wait = (f64::from(f32::MIN_POSITIVE)..=1.0).contains(&scale)
        && mask.is_none_or(|mask| body.ty(mask).dtype == DType::Bool);
    let (early_scale, late_scale) =
        if can_wait { (None, scale * LOG2_E) } else { (Some(scale), LOG2_E) };
    let attention = Attention {
        value,
        mask,
        batch_shape,
        queries,
        keys,
        width,
        early_scale,
        late_scale,
        causal,
        nan_rows,
        format,
    };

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
    let [depth, columns] = sizes.map(|len| (len as u64).next_power_of_two().max(16) as i64);
    // Twice the rows for each warp halve its reads of keys and values, where registers allow.
    let is_lean =
        format.bytes() == 2 && mask.is_none() && sources.iter().all(|source| source.is_regular);
    let rows =
        if is_lean && queries.as_constant().is_none_or(|queries| queries > 64) { 128 } else { 64 };
    let step = if rows * format.bytes() * depth.max(columns) > 16 << 10 { 32 } else { 64 };
    let tiling = Tiling { rows, columns, threads: THREADS, warp_columns: 1 };
    let lanes = lanes_dividing(width, full_lanes(body, &node.ty.count()));
    task.gpu_stage(Skeleton::Attention, THREADS, lanes, |cx| {
        attention.emit(cx, &sources, tiling, [depth, step])
    })
}

impl Attention<'_> {
    /// `step` is the keys in a tile.
    fn emit(
        &self,
        cx: &Emitter,
        [q, k, v]: &[Source; 3],
        tiling: Tiling,
        [depth, step]: [i64; 2],
    ) -> Size {
        let (b, heads, blocks) =
            (cx.b, Size::product(self.batch_shape), self.queries.ceil_div(tiling.rows));
        let (head, block) = cx.split(cx.tile(), &heads, &blocks);
        // Under a causal mask the last queries have the most to do, so they start first.
        let (head, top, zero) =
            (&cx.uniform(head, &heads), (cx.size(&blocks) - 1 - block) * tiling.rows, b.index(0));
        let end = if self.causal {
            cx.size(self.keys).min(top + tiling.rows)
        } else {
            cx.size(self.keys)
        };

        let [queries, keys, values] = [
            q.tile(cx, [tiling.rows, depth], 1),
            k.tile(cx, [step, depth], 1),
            v.tile(cx, [tiling.columns, step], 1),
        ];
        let weights = (self.format.bytes() != 2)
            .then(|| SharedTile::new(cx, self.format.stored(), [tiling.rows, step], true, 1));
        let scorer =
            Engine::new(cx, self.format, Tiling { columns: step, ..tiling }, [queries, keys]);
        let adder = Engine::new(cx, self.format, tiling, [queries, values]);
        let fetch = |source: &Source, tile, corner, is_wanted| {
            let pending = source.fetch(cx, THREADS, tile, head, corner, is_wanted);
            b.commit_copies();
            pending
        };
        let arrive = || {
            b.await_copies(0);
            b.barrier();
        };
        let float = |number| b.variable(b.float(Scalar::F32, number));
        let state = scorer
            .rows
            .positions()
            .map(|_| Query { peak: float(f64::NEG_INFINITY), total: float(0.0) })
            .collect_vec();

        fetch(q, queries, [top, zero], zero.eq(0)).store();
        fetch(k, keys, [zero, zero], zero.lt(end)).store();
        let sums = adder.carry(adder.zeros(), (zero, end, step), |mut sums, key| {
            arrive();
            let pending = fetch(v, values, [zero, key], zero.eq(0));
            let products = scorer.multiply(scorer.zeros(), &[queries, keys], &|| ());
            pending.store();
            arrive();
            let pending = fetch(k, keys, [key + step, zero], (key + step).lt(end));
            let mut scores = self.scores(cx, &scorer, products, head, [top, key]);
            for (query, scores, sums) in izip!(&state, &mut scores, &mut sums) {
                self.weigh(&scorer, query, scores, sums);
            }
            let sums = self.accumulate(cx, [&scorer, &adder], sums, scores, weights, values);
            pending.store();
            sums
        });

        let sums = state.iter().zip(sums).map(|(query, sums)| {
            let total = scorer.row_mates().combine_in_warp(query.total.get(), |a, b| a + b);
            let is_dropped = match self.nan_rows {
                NanRows::ZeroAll => !total.gt(0.0),
                NanRows::Keep => cx.size(self.keys).eq(0),
                _ => total.eq(0.0),
            };
            let factor = (!is_dropped).select(b.float(Scalar::F32, 1.0) / total, 0);
            sums.into_iter().map(|sum| factor * sum).collect()
        });
        let tile = Finished { matrix: head, m: self.queries, n: self.width, corner: [top, zero] };
        Waiting::new(cx, &adder, sums.collect())
            .each(cx, &tile, |vectors| epilogue::store(cx, self.value, vectors));
        heads * blocks
    }

    /// Masks the products of the queries from `top` on with the keys from `key` on.
    fn scores<'b>(
        &self,
        cx: &Emitter<'b>,
        scorer: &Engine<'_, 'b>,
        products: Sums<'b>,
        head: &Size,
        [top, key]: [Val<'b>; 2],
    ) -> Sums<'b> {
        let (cx, hidden) = (&cx.with_lanes(1), f64::NEG_INFINITY);
        let (head, keys, step) =
            (cx.unflatten(head, self.batch_shape), cx.size(self.keys), scorer.tiling.columns);
        let masked = |query: Val<'b>, key: Val<'b>, product: Val<'b>| {
            let score = self.early_scale.map_or(product, |scale| product * scale);
            let Some(mask) = self.mask else { return score };
            let index = [&head[..], &[cx.uniform(query, self.queries), cx.uniform(key, self.keys)]]
                .concat();
            match cx
                .point_if(query.lt(cx.size(self.queries)) & key.lt(keys))
                .broadcast_at(mask, &index)
            {
                shown if shown.scalar() == Scalar::Bool => shown.select(score, hidden),
                bias => score + bias,
            }
        };
        let rows =
            scorer.rows.positions().map(|(own, constant)| top + own + constant).collect_vec();
        let of_query = |(&query, products): (&Val<'b>, Vec<_>)| {
            let columns = scorer.columns.positions().map(|(own, constant)| key + own + constant);
            columns
                .zip(products)
                .map(|(key, product)| cx.b.variable(masked(query, key, product)))
                .collect_vec()
        };
        let scores = rows.iter().zip(products).map(of_query).collect_vec();

        let visible = |query: Val<'b>| if self.causal { keys.min(query + 1) } else { keys };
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

    /// Turns a query's scores into weights, and makes its earlier sums decay to match.
    fn weigh<'b>(
        &self,
        scorer: &Engine<'_, 'b>,
        query: &Query<'b>,
        scores: &mut [Val<'b>],
        sums: &mut [Val<'b>],
    ) {
        // A NaN is passed over here, and reaches the sums through its own weight.
        let (old, greater) = (query.peak.get(), Val::greatest_number);
        let new =
            scorer.row_mates().combine_in_warp(scores.iter().copied().fold(old, greater), greater);
        // While every score is -inf, every weight is to be zero, not NaN.
        let shift = new.ne(f64::NEG_INFINITY).select(new, 0);
        let weight =
            |score: Val<'b>| ((score - shift) * self.late_scale).on_gpu(GpuOp::Exp2, Scalar::F32);
        let scrubbed =
            |x: Val<'b>| if self.nan_rows == NanRows::ZeroAll { x.eq(x).select(x, 0) } else { x };

        let decay = scrubbed(weight(old));
        query.peak.set(new);
        query.total.set(
            scores.iter().fold(query.total.get() * decay, |total, &score| total + weight(score)),
        );
        scores.iter_mut().for_each(|score| *score = scrubbed(weight(*score)));
        sums.iter_mut().for_each(|sum| *sum = *sum * decay);
    }

    /// Adds the weighted values. Half floats' scores are already where tensor cores want them, and
    /// any others go through `shared`.
    fn accumulate<'b>(
        &self,
        cx: &Emitter<'b>,
        [scorer, adder]: [&Engine<'_, 'b>; 2],
        mut sums: Sums<'b>,
        weights: Sums<'b>,
        shared: Option<SharedTile<'b>>,
        values: SharedTile<'b>,
    ) -> Sums<'b> {
        let Some(shared) = shared else {
            let fragment = |number: i64, step: i64| {
                let word = |(down, along): (usize, usize)| {
                    let pair =
                        &weights[2 * number as usize + down][4 * step as usize + 2 * along..][..2];
                    self.format.encode(Val::vector(pair)).packed(Scalar::I32)
                };
                Val::vector(&[(0, 0), (1, 0), (0, 1), (1, 1)].map(word))
            };
            for step in 0..adder.steps(values) {
                let lefts =
                    (0..adder.rows.count / 2).map(|number| fragment(number, step)).collect_vec();
                adder.add_products(&mut sums, &lefts, values, step);
            }
            return sums;
        };
        let run = scorer.columns.run as usize;
        for (row, weights) in scorer.rows.positions().zip(weights) {
            for (column, weights) in
                scorer.columns.positions().step_by(run).zip(weights.chunks(run))
            {
                shared.at(row, column).store(self.format.encode(Val::vector(weights)));
            }
        }
        cx.b.barrier();
        adder.multiply(sums, &[shared, values], &|| ())
    }
}
