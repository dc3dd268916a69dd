//! The three passes of a block of queries over the keys that it sees.

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{NanRows, Size, Value};

use super::{Gradient, Head, Operand};
use crate::schedule::cpu::attention::softmax::scale;
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::cpu::tile::Operands;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, Spread};

pub(super) struct Block<'a, 'b> {
    cx: &'a Emitter<'b>,
    gradient: &'a Gradient<'a>,
    head: &'a Head<'b>,
    queries: Range<'b>,
    /// How many keys it goes over.
    keys: Val<'b>,
    scale: Val<'b>,
    /// A row is a panel: of S, then E, then P; and of dP, then dS.
    weights: Matrix<'b>,
    slopes: Matrix<'b>,
    /// A vector for each query. Each pass leaves its lanes to be combined, and then they are all equal.
    peaks: Matrix<'b>,
    totals: Matrix<'b>,
    means: Matrix<'b>,
}

/// One vector of a panel.
struct Place<'b> {
    /// Its query's row in the block, and its first key.
    row: Val<'b>,
    key: Val<'b>,
    weights: Pointer<'b>,
    slopes: Pointer<'b>,
}

impl<'a, 'b> Block<'a, 'b> {
    pub fn new(
        cx: &'a Emitter<'b>,
        gradient: &'a Gradient,
        head: &'a Head<'b>,
        queries: Range<'b>,
    ) -> Self {
        let Gradient { k, tile, block_rows, .. } = gradient;
        let held = gradient.held();
        let panels =
            || cx.matrix(held, k.rows.ceil_div(tile.columns()), block_rows * tile.columns());
        let for_queries = || cx.matrix(held, block_rows, tile.lanes);
        // The gradient of a hidden score is zero, but that has to be stored too.
        let skips_hidden = gradient.causal && cx.further_result(3).is_none();
        Self {
            cx,
            gradient,
            head,
            queries,
            keys: if skips_hidden { cx.size(k.rows).min(queries.1) } else { cx.size(k.rows) },
            scale: scale(cx, gradient.scale, k.columns, held),
            weights: panels(),
            slopes: panels(),
            peaks: for_queries(),
            totals: for_queries(),
            means: for_queries(),
        }
    }

    pub fn emit(&self) {
        let cx = self.cx;
        let Gradient { q, tile, block_rows, .. } = self.gradient;
        let query_sums = cx.matrix(
            self.gradient.held(),
            block_rows,
            q.columns.ceil_div(tile.columns()) * tile.columns(),
        );
        cx.clear(query_sums.start, query_sums.stride * self.height(), self.gradient.held());

        self.find_scores();
        self.find_weights();
        self.add_gradients(query_sums);

        self.each_query(|row| {
            let before = self.query_number(row) * q.columns;
            Sweep::plain(q.columns).all(cx, |step| {
                let mut point = cx.point(step.tail);
                point.give(self.gradient.value, query_sums.row(row).at(step.first).load(cx.lanes));
                point.store_all(&(&before + &step.index));
            });
        });
    }

    fn find_scores(&self) {
        let cx = self.cx;
        let Gradient { q, .. } = *self.gradient;
        let hidden = self.number(f64::NEG_INFINITY);
        let queries = self.pack(q);
        self.each_query(|row| self.peaks.row(row).store(hidden));
        self.each_panel(|panel| {
            self.multiply_into(
                queries,
                self.head.keys_turned.row(panel),
                q.columns,
                self.weights.row(panel),
            );
            let visit = |place: &Place<'b>, is_edge: bool| {
                let (bias, is_shown) = self.mask(place, is_edge);
                let mut score = place.weights.load(cx.lanes) * self.scale;
                score = bias.map_or(score, |bias| score + bias);
                score = is_shown.map_or(score, |is_shown| is_shown.select(score, hidden));
                place.weights.store(score);
                // A NaN is passed over here, and reaches the total through its own weight.
                let peak = self.peaks.row(place.row);
                peak.store(peak.load(cx.lanes).max(score));
            };
            cx.b.branch(
                self.is_edge(panel),
                || self.each_place(panel, |place| visit(place, true)),
                || self.each_place(panel, |place| visit(place, false)),
            );
        });
        self.each_query(|row| {
            let peak = self.peaks.row(row).load(cx.lanes).fold_lanes(Val::max);
            // Where every score is -inf, every weight is to be zero, not NaN.
            self.peaks.row(row).store(peak.eq(f64::NEG_INFINITY).select(self.number(0.0), peak));
            self.totals.row(row).store(self.number(0.0));
            self.means.row(row).store(self.number(0.0));
        });
    }

    /// Leaves one over each query's total in `totals`, or zero if the query is dropped.
    fn find_weights(&self) {
        let cx = self.cx;
        let Gradient { dy, nan_rows, .. } = *self.gradient;
        let upstream = self.pack(dy);
        self.each_panel(|panel| {
            self.multiply_into(
                upstream,
                self.head.values_turned.row(panel),
                dy.columns,
                self.slopes.row(panel),
            );
            self.each_place(panel, |place| {
                let [peak, total, mean] =
                    [self.peaks, self.totals, self.means].map(|all| all.row(place.row));
                let weight = (place.weights.load(cx.lanes) - peak.load(cx.lanes))
                    .normal_exp_of_nonpositive();
                let mut slope = place.slopes.load(cx.lanes);
                if let Some(keep) = self.gradient.keep {
                    let is_kept = self.entries_of(keep, place, Some(self.is_seen(place)));
                    slope = is_kept.select(slope, 0.0);
                    place.slopes.store(slope);
                    // The sign says which were dropped, so that no random number is drawn twice.
                    place.weights.store(is_kept.select(weight.abs(), -weight.abs()));
                } else {
                    place.weights.store(weight);
                }
                total.store(total.load(cx.lanes) + weight);
                mean.store(weight.mul_add(slope, mean.load(cx.lanes)));
            });
        });
        self.each_query(|row| {
            let [total, mean] = [self.totals, self.means]
                .map(|all| all.row(row).load(cx.lanes).fold_lanes(|a, b| a + b));
            let is_dropped = match nan_rows {
                NanRows::ZeroAll => !total.gt(0.0),
                NanRows::Keep => cx.b.integer(Scalar::Bool, 0),
                _ => total.eq(0.0),
            };
            let zero = self.number(0.0);
            self.totals.row(row).store(is_dropped.select(zero, self.number(1.0) / total));
            self.means.row(row).store(is_dropped.select(zero, mean / total));
        });
    }

    fn add_gradients(&self, query_sums: Matrix<'b>) {
        let cx = self.cx;
        let Gradient { q, dy, tile, .. } = *self.gradient;
        let columns = tile.columns();
        let [queries, upstream] = [q, dy].map(|operand| self.pack_turned(operand));
        self.each_panel(|panel| {
            self.each_place(panel, |place| self.normalise(place));
            for (left, rows, right, sums) in [
                (upstream, dy.columns, self.weights, self.head.value_sums),
                (queries, q.columns, self.slopes, self.head.key_sums),
            ] {
                let sums = self.panel(sums.row(panel));
                self.multiply(
                    left,
                    (cx.size(rows), rows.as_constant()),
                    right.row(panel),
                    self.height(),
                    sums,
                    true,
                );
            }
            let first_key = panel * columns;
            let keys = (self.keys - first_key).min(columns);
            cx.b.repeat(0, cx.size(q.columns).ceil_div(columns), 1, |across| {
                let right = self.head.keys.row(across).at(first_key * columns);
                let sums = Matrix { start: query_sums.start.at(across * columns), ..query_sums };
                self.multiply(
                    self.panel(self.slopes.row(panel)),
                    self.rows(),
                    right,
                    keys,
                    sums,
                    true,
                );
            });
        });
    }

    /// Turns E into the P that dv takes, and dP into dS.
    fn normalise(&self, place: &Place<'b>) {
        let cx = self.cx;
        let Gradient { k, keep, nan_rows, .. } = *self.gradient;
        let [factor, mean] = [self.totals, self.means].map(|all| all.row(place.row).load(cx.lanes));
        let signed = place.weights.load(cx.lanes);
        let mut weight = if keep.is_some() { signed.abs() } else { signed } * factor;
        if nan_rows == NanRows::ZeroAll {
            weight = factor.eq(0.0).select(factor, weight);
        }
        let mut slope = weight * (place.slopes.load(cx.lanes) - mean);
        if nan_rows == NanRows::Keep
            && let (_, Some(is_shown)) = self.mask(place, true)
        {
            slope = is_shown.select(slope, 0.0);
        }
        if let Some(result) = cx.further_result(3) {
            let row = result.at(cx.size(&(self.query_number(place.row) * k.rows)));
            let exists = cx.first_lanes((self.keys - place.key).max(0));
            row.at(place.key).store_masked(slope, Some(exists));
        }
        if keep.is_some() {
            let sign = signed.bits(Scalar::integer(signed.scalar().bytes()));
            weight = sign.ge(0).select(weight, 0.0);
        }
        place.weights.store(weight);
        place.slopes.store(slope * self.scale);
    }

    /// Counted through all the heads.
    fn query_number(&self, row: Val<'b>) -> Size {
        let queries = self.gradient.q.rows;
        &self.head.number * queries + self.cx.uniform(self.queries.0 + row, queries)
    }

    fn number(&self, value: f64) -> Val<'b> {
        self.cx.b.float(self.gradient.held(), value).splat(self.cx.lanes)
    }

    fn height(&self) -> Val<'b> {
        self.queries.1 - self.queries.0
    }

    /// Its height, and the rows that all blocks cut into register tiles, if those are known.
    fn rows(&self) -> (Val<'b>, Option<i64>) {
        (self.height(), self.gradient.q.rows.as_constant())
    }

    fn panel(&self, start: Pointer<'b>) -> Matrix<'b> {
        Matrix { start, stride: self.cx.b.index(self.gradient.tile.columns()) }
    }

    fn each_query(&self, visit: impl FnOnce(Val<'b>)) {
        self.cx.b.repeat(0, self.height(), 1, visit);
    }

    fn each_panel(&self, visit: impl FnOnce(Val<'b>)) {
        self.cx.b.repeat(0, self.keys.ceil_div(self.gradient.tile.columns()), 1, visit);
    }

    fn each_place(&self, panel: Val<'b>, visit: impl Fn(&Place<'b>)) {
        let columns = self.gradient.tile.columns();
        self.each_query(|row| {
            for column in (0..columns).step_by(self.cx.lanes) {
                let [weights, slopes] = [self.weights, self.slopes]
                    .map(|all| all.row(panel).at(row * columns + column));
                visit(&Place { row, key: panel * columns + column, weights, slopes });
            }
        });
    }

    /// Whether a panel goes past the last key, or past the last that some query sees.
    fn is_edge(&self, panel: Val<'b>) -> Val<'b> {
        ((panel + 1) * self.gradient.tile.columns()).gt(self.seen_by(self.queries.0))
    }

    fn seen_by(&self, query: Val<'b>) -> Val<'b> {
        if self.gradient.causal { self.keys.min(query + 1) } else { self.keys }
    }

    /// The lanes of a place whose keys its query sees.
    fn is_seen(&self, place: &Place<'b>) -> Val<'b> {
        self.cx.first_lanes((self.seen_by(self.queries.0 + place.row) - place.key).max(0))
    }

    /// Of an operand that has one for each score.
    fn entries_of(&self, operand: Value, place: &Place<'b>, is_seen: Option<Val<'b>>) -> Val<'b> {
        let cx = self.cx;
        let Gradient { q, k, .. } = *self.gradient;
        let query = cx.uniform(self.queries.0 + place.row, q.rows);
        let keys = cx.name(Spread::Consecutive(place.key), k.rows);
        let mut point = cx.point(None);
        if let Some(is_seen) = is_seen {
            point = point.only_where(is_seen);
        }
        point.broadcast_at(operand, &[&self.head.index[..], &[query, keys]].concat())
    }

    /// What a float mask adds at a place, and the lanes that are shown, unless all are.
    fn mask(&self, place: &Place<'b>, is_edge: bool) -> (Option<Val<'b>>, Option<Val<'b>>) {
        let is_seen = if is_edge { Some(self.is_seen(place)) } else { None };
        let Some(mask) = self.gradient.mask else { return (None, is_seen) };
        match self.entries_of(mask, place, is_seen) {
            shown if shown.scalar() == Scalar::Bool => {
                (None, Some(is_seen.map_or(shown, |is_seen| is_seen & shown)))
            }
            bias => (Some(bias), is_seen),
        }
    }

    /// The block's rows of `q` or `dy`, as a left operand.
    fn pack(&self, operand: Operand) -> Matrix<'b> {
        let cx = self.cx;
        let Gradient { tile, block_rows, .. } = self.gradient;
        let to = cx.matrix(self.gradient.held(), block_rows, operand.columns);
        let height = self.height().ceil_div(tile.rows) * tile.rows;
        operand.as_source(&self.head.index, false, |source| {
            source.pack_rows(
                cx,
                to,
                self.queries,
                (cx.b.index(0), cx.size(operand.columns)),
                height,
            )
        });
        to
    }

    /// The same, transposed.
    fn pack_turned(&self, operand: Operand) -> Matrix<'b> {
        let cx = self.cx;
        let Gradient { tile, block_rows, .. } = self.gradient;
        let height = operand.columns.ceil_div(tile.rows) * tile.rows;
        let to = cx.matrix(self.gradient.held(), &height, block_rows);
        operand.as_source(&self.head.index, true, |source| {
            source.pack_rows(
                cx,
                to,
                (cx.b.index(0), cx.size(operand.columns)),
                self.queries,
                cx.size(&height),
            )
        });
        to
    }

    /// A panel of scores, or of their weights' gradients.
    fn multiply_into(&self, left: Matrix<'b>, right: Pointer<'b>, depth: &Size, to: Pointer<'b>) {
        self.multiply(left, self.rows(), right, self.cx.size(depth), self.panel(to), false);
    }

    /// `rows` of `left` times a panel, which replaces `sums`, or is added to them.
    fn multiply(
        &self,
        left: Matrix<'b>,
        (rows, all_rows): (Val<'b>, Option<i64>),
        right: Pointer<'b>,
        depth: Val<'b>,
        sums: Matrix<'b>,
        adds: bool,
    ) {
        let cx = self.cx;
        let Gradient { tile, dtype, .. } = *self.gradient;
        cx.b.repeat(0, rows, tile.rows, |top| {
            let rows = (rows - top).min(tile.rows);
            let operands = Operands {
                left: left.below(top),
                rows,
                right,
                right_dtype: dtype,
                dot: None,
                depth,
                ahead: None,
            };
            tile.multiply(cx, operands, all_rows, |row, column, sum| {
                let place = sums.below(top).row(row).at(column);
                place.store(if adds { sum + place.load(cx.lanes) } else { sum });
            });
        });
    }
}
