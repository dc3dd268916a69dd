//! The attention skeleton: softmax(q kᵀ) v a block of keys at a time, with no score matrix.
//!
//! A tile of work is a block of one head's queries. A [`few`] queries take other launches.
//!
//! ```text
//! for each tile of work (a head, a block of queries):
//!     pack the queries; clear their sums
//!     for each block of keys that some query sees:
//!         pack the keys and the values
//!         for each register tile of queries that sees some of them:
//!             scores = q kᵀ, scaled and masked
//!             weights = exp(scores - the greatest score so far); scale the sums down if that rose
//!             sums += weights v
//!     for each query: divide its sums by the total of its weights; run the epilogue
//! ```

mod few;
mod gradient;
mod masks;
mod products;
mod softmax;

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, NanRows, Op, Size, Value};
use opweld_runtime::plan::THREADS;

use super::pack::{Matrix, Source};
use super::sweep::Sweep;
use super::tile::Tile;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::{PanelSource, Schedule, Skeleton, Task};
use few::Few;
pub(super) use gradient::schedule as gradient;

/// The keys in a block. A tile's scores for them stay in the first-level cache.
const KEYS: i64 = 384;

/// The most queries in a block. The keys and values are packed once for each, and a length of 512,
/// rounded up to register tiles, is still one block.
const QUERIES: i64 = 528;

#[derive(Clone, Copy)]
struct Attention<'a> {
    value: Value,
    /// q, k, v, and perhaps a mask and the weights to keep.
    args: &'a [Value],
    batch_shape: &'a [Size],
    queries: &'a Size,
    keys: &'a Size,
    depth: &'a Size,
    width: &'a Size,
    scale: Option<f64>,
    causal: bool,
    nan_rows: NanRows,
    wide: DType,
    tile: Tile,
    block_keys: i64,
}

/// A thread's memory.
struct Scratch<'b> {
    queries: Matrix<'b>,
    /// A row is a panel.
    keys: Matrix<'b>,
    values: Matrix<'b>,
    scores: Matrix<'b>,
    /// For each query: the weighted sum of values, the sum of the weights lane by lane, and the
    /// greatest score.
    sums: Matrix<'b>,
    totals: Matrix<'b>,
    peaks: Pointer<'b>,
    /// For each row of a tile: what to take from its scores, and what to multiply its sums by.
    shifts: Pointer<'b>,
    decays: Pointer<'b>,
}

/// A tile's queries against a block of keys.
struct ScoreTile<'a, 'b> {
    head: &'a [Size],
    /// The first query, its row in the block, and how many there are.
    query: Val<'b>,
    row: Val<'b>,
    rows: Val<'b>,
    /// The first key, and how many there are.
    key: Val<'b>,
    keys: Val<'b>,
}

pub(super) fn schedule(task: Task, value: Value) -> Schedule {
    let node = task.body.node(value);
    let Op::Attention { scale, causal, nan_rows } = node.op else {
        unreachable!("the skeleton was chosen by this op")
    };
    let matrices =
        |value| task.body.ty(value).shape.split_last_chunk().expect("attention is of matrices");
    let (batch_shape, [queries, width]) = matrices(value);
    let (_, [keys, depth]) = matrices(node.args[1]);
    let wide = node.ty.dtype.widened();
    let lanes = task.lanes(scalar::held_as(wide));
    let scale = scale.map(|scale| scale.get());
    let tile = Tile::tuned(task, task.machine.cpu().attention_tile, lanes);
    let attention = Attention {
        value,
        args: &node.args,
        batch_shape,
        queries,
        keys,
        depth,
        width,
        scale,
        causal,
        nan_rows,
        wide,
        tile,
        block_keys: task.knobs.get("keys", KEYS, [192, 768]),
    };
    let many = || task.stage(Skeleton::Attention, lanes, |cx| attention.emit(cx));
    let Some(few) = Few::of(task, &attention) else { return many().into() };
    let mut stages = Vec::from(few.stages(task));
    stages[1].is_variant = true;
    if few.serves != 1 {
        stages[0].is_variant = true;
        stages.insert(0, many().only_if(&(Size::from(1) - &few.serves)));
    }
    Schedule { stages, panels: Some(PanelSource::Temporary(few.bytes())) }
}

impl Attention<'_> {
    fn held(&self) -> Scalar {
        scalar::held_as(self.wide)
    }

    fn emit<'b>(&self, cx: &Emitter<'b>) -> Size {
        let b = cx.b;
        let tile = self.tile;
        let heads = Size::product(self.batch_shape);
        let for_threads = (Size::symbol(THREADS) * 2).ceil_div(heads.maximum(1));
        let most = cx.task.knobs.get("queries", QUERIES, [132, 264, 1056]);
        let wanted = self.queries.ceil_div(most).maximum(for_threads).maximum(1);
        let block_rows = self.queries.ceil_div(wanted).ceil_div(tile.rows) * tile.rows;
        let blocks = self.queries.ceil_div(block_rows.maximum(1));
        let scratch = self.scratch(cx, &block_rows);
        let ends = cx.scratch(Scalar::I64, block_rows.ceil_div(tile.rows));

        let (first, end) = cx.tiles();
        b.repeat(first, end, 1, |work| {
            let number = cx.uniform(work.floor_div(cx.size(&blocks)), &heads);
            let top = work.floor_mod(cx.size(&blocks)) * cx.size(&block_rows);
            let head = &cx.unflatten(&number, self.batch_shape);
            let bottom = (top + cx.size(&block_rows)).min(cx.size(self.queries));
            self.begin(cx, &scratch, head, (top, bottom));
            let end_of_tile = |query: Val<'b>| ends.at((query - top).floor_div(tile.rows));
            let end_of_block = b.variable(b.index(0));
            b.repeat(top, bottom, tile.rows, |query| {
                let below = (query + tile.rows).min(bottom);
                let end = self.end_of_shown(cx, head, (query, below));
                let end = if self.causal { end.min(below) } else { end };
                end_of_tile(query).store(end);
                end_of_block.set(end_of_block.get().max(end));
            });
            let end_of_block = end_of_block.get();
            b.repeat(0, end_of_block, self.block_keys, |key| {
                self.pack_keys_and_values(
                    cx,
                    &scratch,
                    head,
                    (key, (key + self.block_keys).min(end_of_block)),
                );
                b.repeat(top, bottom, tile.rows, |query| {
                    let rows = (bottom - query).min(tile.rows);
                    let row = query - top;
                    let keys = (end_of_tile(query).load(1) - key).min(self.block_keys);
                    let score_tile = ScoreTile { head, query, row, rows, key, keys };
                    b.when(keys.gt(0), || self.attend(cx, &scratch, &score_tile));
                });
            });
            b.repeat(top, bottom, 1, |query| {
                let row = query - top;
                let total = scratch.totals.row(row).load(cx.lanes).fold_lanes(|a, b| a + b);
                let peak = scratch.peaks.at(row).load(1);
                let number = &number * self.queries + cx.uniform(query, self.queries);
                self.finish(cx, scratch.sums.row(row), total, peak, &number);
            });
        });
        heads * blocks
    }

    fn attend<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, score_tile: &ScoreTile<'_, 'b>) {
        self.score(cx, scratch, score_tile);
        self.scale_and_mask(cx, scratch, score_tile);
        self.weigh(cx, scratch, score_tile);
        if let Some(&keep) = self.args.get(4) {
            self.drop_weights(cx, scratch, score_tile, keep);
        }
        self.accumulate(cx, scratch, score_tile);
    }

    fn scratch<'b>(&self, cx: &Emitter<'b>, block_rows: &Size) -> Scratch<'b> {
        let held = self.held();
        let lanes = self.tile.lanes;
        let columns = self.tile.columns();
        let value_panels = self.width.ceil_div(columns);
        // Vectors of per-row figures may reach past a tile's rows.
        let per_row = |rows: Size| cx.scratch(held, rows + lanes);
        Scratch {
            queries: cx.matrix(held, block_rows, self.depth),
            keys: cx.matrix(
                held,
                Size::from(self.block_keys).ceil_div(columns),
                self.depth.ceil_div(lanes) * lanes * columns,
            ),
            values: cx.matrix(held, &value_panels, self.block_keys * columns),
            scores: cx.matrix(held, self.tile.rows, self.block_keys),
            sums: cx.matrix(held, block_rows, value_panels * columns),
            totals: cx.matrix(held, block_rows, lanes),
            peaks: per_row(block_rows.clone()),
            shifts: per_row(self.tile.rows.into()),
            decays: per_row(self.tile.rows.into()),
        }
    }

    fn begin<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        head: &[Size],
        queries: (Val<'b>, Val<'b>),
    ) {
        let height = (queries.1 - queries.0).ceil_div(self.tile.rows) * self.tile.rows;
        let index = |_: &Emitter, row: &Size, column: &Size| {
            [head, &[row.clone(), column.clone()]].concat()
        };
        let source =
            Source { value: self.args[0], rows: self.queries, columns: self.depth, index: &index };
        let whole = (cx.b.index(0), cx.size(self.depth));
        source.pack_rows(cx, scratch.queries, queries, whole, height);
        for matrix in [scratch.sums, scratch.totals] {
            cx.clear(matrix.start, height * matrix.stride, self.held());
        }
        let lowest = cx.b.float(self.held(), f64::NEG_INFINITY).splat(cx.lanes);
        cx.b.repeat(0, height, self.tile.lanes, |row| scratch.peaks.at(row).store(lowest));
    }

    /// Divides a row's sums by its total weight, and runs the epilogue. `number` counts through all heads.
    fn finish<'b>(
        &self,
        cx: &Emitter<'b>,
        sums: Pointer<'b>,
        total: Val<'b>,
        peak: Val<'b>,
        number: &Size,
    ) {
        let is_dropped = match self.nan_rows {
            NanRows::ZeroAll => !total.gt(0.0),
            NanRows::Keep => cx.size(self.keys).eq(0),
            _ => total.eq(0.0),
        };
        let factor =
            is_dropped.select(cx.b.float(self.held(), 0.0), cx.b.float(self.held(), 1.0) / total);
        if let Some(result) = cx.further_result(1) {
            let log_sum_exp = peak + total.log();
            result.at(cx.size(number)).store(log_sum_exp);
        }
        Sweep::plain(self.width).all(cx, |step| {
            let mut point = cx.point(step.tail);
            let sums = sums.at(step.first).load(cx.lanes);
            point.give(self.value, scalar::round(sums * factor, cx.body.ty(self.value).dtype));
            point.store_all(&(number * self.width + &step.index));
        });
    }
}
