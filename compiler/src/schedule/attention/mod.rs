//! The attention skeleton: softmax(q kᵀ) v a block of keys at a time, with no score matrix.
//!
//! A tile of work is a block of one head's queries. Each query keeps the greatest score so far, and
//! its sums are scaled down whenever that rises.

mod single;

use opweld_ir::kernel::{Pointer, Scalar, UnaryOp, Val};
use opweld_ir::{DType, NanRows, Op, Size, Value};
use opweld_runtime::plan::THREADS;

use super::emitter::Emitter;
use super::index::Spread;
use super::pack::{Matrix, Source};
use super::sweep::Sweep;
use super::tile::{Operands, Tile};
use super::{Skeleton, Stage, Task, scalar};

/// The keys in a block. A tile's scores for them stay in the first-level cache.
const KEYS: i64 = 384;

/// The most queries in a block. The keys and values are packed once for each.
const QUERIES: i64 = 528;

struct Attention<'a> {
    value: Value,
    /// q, k, v and perhaps a mask.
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
struct Patch<'a, 'b> {
    head: &'a [Size],
    /// The first query, its row in the block, and how many there are.
    query: Val<'b>,
    row: Val<'b>,
    rows: Val<'b>,
    /// The first key, and how many there are.
    key: Val<'b>,
    keys: Val<'b>,
}

pub(super) fn schedule(task: Task, value: Value) -> Stage {
    let node = task.body.node(value);
    let Op::Attention { scale, causal, nan_rows } = node.op else {
        unreachable!("the skeleton was chosen by this op")
    };
    let matrices =
        |value| task.body.ty(value).shape.split_last_chunk().expect("attention is of matrices");
    let ((batch_shape, [queries, width]), (_, [keys, depth])) =
        (matrices(value), matrices(node.args[1]));
    let wide = node.ty.dtype.widened();
    let lanes = task.lanes(scalar::held_as(wide));
    let (scale, tile) =
        (scale.map(|scale| scale.get()), Tile::tuned(task, task.machine.attention_tile, lanes));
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
    task.stage(Skeleton::Attention, lanes, |cx| attention.emit(cx))
}

impl Attention<'_> {
    fn held(&self) -> Scalar {
        scalar::held_as(self.wide)
    }

    fn emit(&self, cx: &Emitter) -> Size {
        let (b, tile, heads) = (cx.b, self.tile, Size::product(self.batch_shape));
        let for_threads = (Size::symbol(THREADS) * 2).ceil_div(heads.maximum(1));
        let block_rows = self
            .queries
            .ceil_div(
                self.queries
                    .ceil_div(cx.task.knobs.get("queries", QUERIES, [132, 264, 1056]))
                    .maximum(for_threads)
                    .maximum(1),
            )
            .ceil_div(tile.rows)
            * tile.rows;
        let blocks = self.queries.ceil_div(block_rows.maximum(1));
        let (scratch, is_single) = (self.scratch(cx, &block_rows), self.is_single(cx));

        let (first, end) = cx.tiles();
        b.repeat(first, end, 1, |work| {
            let (number, top) = (
                cx.uniform(work.floor_div(cx.size(&blocks)), &heads),
                work.floor_mod(cx.size(&blocks)) * cx.size(&block_rows),
            );
            let (head, bottom) = (
                &cx.unflatten(&number, self.batch_shape),
                (top + cx.size(&block_rows)).min(cx.size(self.queries)),
            );
            self.begin(cx, &scratch, head, (top, bottom));
            let visible = |bottom| {
                if self.causal { cx.size(self.keys).min(bottom) } else { cx.size(self.keys) }
            };
            b.repeat(0, visible(bottom), self.block_keys, |key| {
                b.when(!is_single, || {
                    self.pack_keys_and_values(
                        cx,
                        &scratch,
                        head,
                        (key, (key + self.block_keys).min(visible(bottom))),
                    )
                });
                b.repeat(top, bottom, tile.rows, |query| {
                    let rows = (bottom - query).min(tile.rows);
                    let patch = Patch {
                        head,
                        query,
                        row: query - top,
                        rows,
                        key,
                        keys: (visible(query + rows) - key).min(self.block_keys),
                    };
                    b.when(patch.keys.gt(0), || {
                        b.branch(
                            is_single,
                            || self.score_single(cx, &scratch, &patch),
                            || self.score(cx, &scratch, &patch),
                        );
                        self.scale_and_mask(cx, &scratch, &patch);
                        self.weigh(cx, &scratch, &patch);
                        b.branch(
                            is_single,
                            || self.accumulate_single(cx, &scratch, &patch),
                            || self.accumulate(cx, &scratch, &patch),
                        );
                    });
                });
            });
            b.repeat(top, bottom, 1, |query| {
                self.finish(
                    cx,
                    &scratch,
                    query - top,
                    &(&number * self.queries + cx.uniform(query, self.queries)),
                );
            });
        });
        heads * blocks
    }

    fn scratch<'b>(&self, cx: &Emitter<'b>, block_rows: &Size) -> Scratch<'b> {
        let (held, lanes, columns) = (self.held(), self.tile.lanes, self.tile.columns());
        let value_panels = self.width.ceil_div(columns);
        // Vectors of per-row figures may reach past a tile's rows.
        let per_row = |rows: Size| cx.scratch(held, rows + lanes);
        Scratch {
            queries: cx.matrix(held, block_rows, self.depth),
            keys: cx.matrix(
                held,
                self.block_keys / columns,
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
        source.pack_rows(
            cx,
            scratch.queries,
            queries,
            (cx.b.index(0), cx.size(self.depth)),
            height,
        );
        for matrix in [scratch.sums, scratch.totals] {
            cx.clear(matrix.start, height * matrix.stride, self.held());
        }
        let lowest = cx.b.float(self.held(), f64::NEG_INFINITY).splat(cx.lanes);
        cx.b.repeat(0, height, self.tile.lanes, |row| scratch.peaks.at(row).store(lowest));
    }

    fn pack_keys_and_values<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        head: &[Size],
        keys: (Val<'b>, Val<'b>),
    ) {
        let columns = self.tile.columns();
        let index = |_: &Emitter, row: &Size, column: &Size| {
            [head, &[row.clone(), column.clone()]].concat()
        };
        let transposed = |cx: &Emitter, row: &Size, column: &Size| index(cx, column, row);
        let source = Source {
            value: self.args[1],
            rows: self.depth,
            columns: self.keys,
            index: &transposed,
        };
        cx.b.repeat(0, (keys.1 - keys.0).ceil_div(columns), 1, |panel| {
            let whole = (cx.b.index(0), cx.size(self.depth));
            source.pack_panel(
                cx,
                scratch.keys.row(panel),
                whole,
                self.depth,
                keys.0 + panel * columns,
                columns,
            );
        });
        let source =
            Source { value: self.args[2], rows: self.keys, columns: self.width, index: &index };
        cx.b.repeat(0, cx.size(self.width).ceil_div(columns), 1, |panel| {
            // A causal block may stop short of a whole vector of keys, which a sweep may not.
            let end = (keys.1.ceil_div(self.tile.lanes) * self.tile.lanes).min(cx.size(self.keys));
            source.pack_panel(
                cx,
                scratch.values.row(panel),
                (keys.0, end),
                &self.block_keys.into(),
                panel * columns,
                columns,
            );
        });
    }

    fn multiply<'b>(
        &self,
        cx: &Emitter<'b>,
        patch: &Patch<'_, 'b>,
        (left, right): (Matrix<'b>, Pointer<'b>),
        depth: Val<'b>,
        finish: impl Fn(i64, i64, Val<'b>),
    ) {
        let operands = Operands {
            left,
            rows: patch.rows,
            right,
            right_dtype: self.wide,
            is_paired: false,
            depth,
            ahead: None,
        };
        self.tile.multiply(cx, operands, self.queries.as_constant(), finish);
    }

    fn score<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, patch: &Patch<'_, 'b>) {
        let (b, columns) = (cx.b, self.tile.columns());
        b.repeat(0, patch.keys.ceil_div(columns), 1, |panel| {
            let (operands, corner) = (
                (scratch.queries.below(patch.row), scratch.keys.row(panel)),
                scratch.scores.start.at(panel * columns),
            );
            self.multiply(cx, patch, operands, cx.size(self.depth), |row, column, sum| {
                corner.at(scratch.scores.stride * row + column).store(sum)
            });
        });
    }

    /// Also leaves each row's greatest score in `shifts`.
    fn scale_and_mask<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, patch: &Patch<'_, 'b>) {
        let (b, hidden) = (cx.b, cx.b.float(self.held(), f64::NEG_INFINITY));
        let default_scale = || {
            b.float(self.held(), 1.0)
                / cx.size(self.depth).max(1).to(self.held()).unary(UnaryOp::Sqrt)
        };
        let scale = self.scale.map_or_else(default_scale, |scale| b.float(self.held(), scale));
        b.repeat(0, patch.rows, 1, |row| {
            let (peak, query) = (b.variable(hidden.splat(cx.lanes)), patch.query + row);
            let shown = if self.causal {
                (query + 1 - patch.key).min(patch.keys).max(0)
            } else {
                patch.keys
            };
            let visit = |key: Val<'b>, tail: Option<Val<'b>>| {
                let place = scratch.scores.row(row).at(key);
                let mut score =
                    self.masked(cx, patch, (query, key), tail, place.load(cx.lanes), scale);
                score = tail.map_or(score, |tail| tail.select(score, hidden));
                place.store(score);
                // A NaN is passed over here, and reaches the sums through its own weight.
                peak.set(peak.get().max(score));
            };
            let whole = shown.floor_div(self.tile.lanes) * self.tile.lanes;
            b.repeat(0, whole, self.tile.lanes, |key| visit(key, None));
            b.repeat(whole, patch.keys, self.tile.lanes, |key| {
                let hide = || scratch.scores.row(row).at(key).store(hidden.splat(cx.lanes));
                b.branch(key.lt(shown), || visit(key, Some(cx.first_lanes(shown - key))), hide);
            });
            scratch.shifts.at(row).store(peak.get().fold_lanes(Val::max));
        });
    }

    fn masked<'b>(
        &self,
        cx: &Emitter<'b>,
        patch: &Patch<'_, 'b>,
        (query, key): (Val<'b>, Val<'b>),
        tail: Option<Val<'b>>,
        product: Val<'b>,
        scale: Val<'b>,
    ) -> Val<'b> {
        let Some(&mask) = self.args.get(3) else { return product * scale };
        let index = [
            patch.head,
            &[
                cx.uniform(query, self.queries),
                cx.name(Spread::Consecutive(patch.key + key), self.keys),
            ],
        ]
        .concat();
        match cx.point(tail).broadcast_at(mask, &index) {
            shown if shown.scalar() == Scalar::Bool => {
                shown.select(product * scale, f64::NEG_INFINITY)
            }
            bias => product * scale + bias,
        }
    }

    /// Turns scores into weights, and finds what the earlier ones must decay by.
    fn weigh<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, patch: &Patch<'_, 'b>) {
        let (b, zero) = (cx.b, cx.b.float(self.held(), 0.0));
        let scrubbed = |x: Val<'b>| {
            if self.nan_rows == NanRows::ZeroAll { x.is_nan().select(zero, x) } else { x }
        };
        b.repeat(0, self.tile.rows, self.tile.lanes, |row| {
            let (rows, peaks) =
                (Some(cx.first_lanes(patch.rows - row)), scratch.peaks.at(patch.row + row));
            let old = peaks.load_masked(cx.lanes, rows);
            let new = old.max(scratch.shifts.at(row).load_masked(cx.lanes, rows));
            // While every score is -inf, every weight is to be zero, not NaN.
            let shift = new.eq(f64::NEG_INFINITY).select(zero, new);
            peaks.store_masked(new, rows);
            scratch.shifts.at(row).store(shift);
            scratch.decays.at(row).store(scrubbed((old - shift).normal_exp_of_nonpositive()));
        });
        b.repeat(0, patch.rows, 1, |row| {
            let (shift, totals) =
                (scratch.shifts.at(row).load(1), scratch.totals.row(patch.row + row));
            let total = b.variable(totals.load(cx.lanes) * scratch.decays.at(row).load(1));
            b.repeat(0, patch.keys, self.tile.lanes, |key| {
                let place = scratch.scores.row(row).at(key);
                let weight = (place.load(cx.lanes) - shift).normal_exp_of_nonpositive();
                total.set(total.get() + weight);
                place.store(scrubbed(weight));
            });
            totals.store(total.get());
        });
    }

    fn accumulate<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, patch: &Patch<'_, 'b>) {
        let columns = self.tile.columns();
        cx.b.repeat(0, cx.size(self.width).ceil_div(columns), 1, |panel| {
            let corner = scratch.sums.row(patch.row).at(panel * columns);
            self.multiply(
                cx,
                patch,
                (scratch.scores, scratch.values.row(panel)),
                patch.keys,
                |row, column, sum| {
                    let place = corner.at(scratch.sums.stride * row + column);
                    place.store(place.load(cx.lanes).mul_add(scratch.decays.at(row).load(1), sum));
                },
            );
        });
    }

    /// Divides a row's sums by its total weight, and runs the epilogue. `number` counts through all heads.
    fn finish<'b>(&self, cx: &Emitter<'b>, scratch: &Scratch<'b>, row: Val<'b>, number: &Size) {
        let total = scratch.totals.row(row).load(cx.lanes).fold_lanes(|a, b| a + b);
        let is_dropped = match self.nan_rows {
            NanRows::ZeroAll => !total.gt(0.0),
            NanRows::Keep => cx.size(self.keys).eq(0),
            _ => total.eq(0.0),
        };
        let factor =
            is_dropped.select(cx.b.float(self.held(), 0.0), cx.b.float(self.held(), 1.0) / total);
        Sweep::plain(self.width).all(cx, |step| {
            let (mut point, sums) =
                (cx.point(step.tail), scratch.sums.row(row).at(step.first).load(cx.lanes));
            point.give(self.value, scalar::round(sums * factor, cx.body.ty(self.value).dtype));
            point.store_all(&(number * self.width + &step.index));
        });
    }
}
