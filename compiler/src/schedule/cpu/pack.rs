//! Lays operands out for the register tile, running their prologues on the way.

use opweld_ir::kernel::{Operand, Pointer, Scalar, Val};
use opweld_ir::{Graph, Op, Size, Value};

use super::sweep::{Step, Sweep};
use crate::analysis::values::behind;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::scalar;

/// The most runs of a window whose copying is unrolled: enough for 5x5 and 3x3x3.
const MOST_UNROLLED: i64 = 32;

/// The rows of a transposed operand that are staged at a time: those of a usual block.
const TURNED_ROWS: i64 = 192;

/// Rows at a fixed distance from each other.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'b> {
    pub start: Pointer<'b>,
    pub stride: Val<'b>,
}

impl<'b> Matrix<'b> {
    pub fn row(self, row: impl Operand<'b>) -> Pointer<'b> {
        self.start.at(self.stride * row)
    }

    /// The matrix from `row` on.
    pub fn below(self, row: Val<'b>) -> Self {
        Self { start: self.row(row), ..self }
    }
}

/// Rows that are an odd number of vectors apart fall in different sets of the cache.
pub(super) fn odd_stride(columns: &Size, lanes: i64) -> Size {
    (columns.ceil_div(lanes).floor_div(2) * 2 + 1) * lanes
}

impl<'b> Emitter<'b> {
    /// A matrix in scratch memory. There is room for one more vector after its last row.
    pub(super) fn matrix(
        &self,
        of: Scalar,
        rows: impl Into<Size>,
        columns: impl Into<Size>,
    ) -> Matrix<'b> {
        let lanes = self.lanes as i64;
        let stride = odd_stride(&columns.into(), lanes);
        Matrix {
            start: self.scratch(of, rows.into() * &stride + lanes),
            stride: self.size(&stride),
        }
    }

    /// The columns of a square that starts at `column` of a matrix with a row for each lane.
    pub(super) fn turn(&self, matrix: Matrix<'b>, column: Val<'b>) -> Vec<Val<'b>> {
        let line = |line: i64| matrix.start.at(column).at(matrix.stride * line).load(self.lanes);
        Val::transpose((0..self.lanes as i64).map(line).collect())
    }

    /// Zeroes `count` elements, rounded up to whole vectors.
    pub fn clear(&self, start: Pointer<'b>, count: Val<'b>, of: Scalar) {
        self.b.repeat(0, count, self.lanes as i64, |offset| {
            start.at(offset).store(self.b.integer(of, 0).splat(self.lanes))
        });
    }
}

/// A value of the body, seen as a matrix.
pub(super) struct Source<'s> {
    pub value: Value,
    pub rows: &'s Size,
    pub columns: &'s Size,
    /// The index of the element at a row and a column, before broadcasting.
    pub index: &'s dyn Fn(&Emitter, &Size, &Size) -> Vec<Size>,
}

/// The number of entries in each of the sliding windows that `value` is computed from, if any.
pub(super) fn window_entries(body: &Graph, value: Value) -> Option<Size> {
    let mut entries: Vec<Option<Size>> = Vec::new();
    for node in body.values().map(|value| body.node(value)) {
        let inherited = node.args.iter().find_map(|arg| entries[arg.index()].clone());
        entries.push(match &node.op {
            Op::Window { len, .. } => Some(inherited.unwrap_or(1.into()) * len),
            _ => inherited,
        });
    }
    entries.swap_remove(value.index())
}

/// Only what a narrower type holds exactly is packed in it.
fn as_packed<'b>(values: Val<'b>, to: Pointer<'b>) -> Val<'b> {
    if to.scalar() == values.scalar() || !values.scalar().is_float() {
        return values.to(to.scalar());
    }
    (values.bits(Scalar::I32) >> 16).to(Scalar::I16)
}

impl Source<'_> {
    fn scalar(&self, cx: &Emitter) -> Scalar {
        scalar::held_as(cx.body.ty(self.value).dtype)
    }

    /// The best sweep along a row, and its cost.
    fn sweep(&self, cx: &Emitter) -> (Sweep, f64) {
        Sweep::fitted(cx, self.columns, |cx, column| {
            let row = cx.uniform(cx.tiles().0, self.rows);
            cx.point(None).broadcast_at(self.value, &(self.index)(cx, &row, column));
        })
    }

    /// Whether its rows can be read as whole vectors.
    pub fn lies_in_vectors(&self, cx: &Emitter) -> bool {
        let (sweep, cost) = self.sweep(cx);
        sweep.is_whole(cx) && cost <= 2.0
    }

    /// For a matrix of windows, the innermost of the axes that its rows, and its columns, were
    /// joined from. Along these, no index needs a division.
    fn innermost(&self, cx: &Emitter) -> Option<[Size; 2]> {
        let mut node = cx.body.node(self.value);
        if let Op::Cast { .. } = node.op {
            node = cx.body.node(node.args[0]);
        }
        if !matches!(node.op, Op::Reshape { .. }) || window_entries(cx.body, self.value).is_none() {
            return None;
        }
        let shape = &cx.body.ty(node.args[0]).shape;
        let split =
            (0..shape.len()).find(|&axis| Size::product(&shape[axis..]) == *self.columns)?;
        let last = |axes: &[Size]| axes.iter().rfind(|size| **size != 1).cloned();
        let line = last(&shape[..split]).filter(|line| self.rows.exact_div(line).is_some())?;
        Some([line, last(&shape[split..])?])
    }

    /// Whether it is a matrix of windows whose channels are last, and so in its columns.
    fn has_a_row_for_each_window(&self, cx: &Emitter) -> bool {
        let turned =
            behind(cx.body, self.value, |op| matches!(op, Op::Reshape { .. } | Op::Cast { .. }));
        let Op::Transpose { perm } = &cx.body.node(turned).op else { return false };
        // The last axis of taps comes just before the channels.
        perm.len() > 3 && perm[perm.len() - 2] == perm.len() - 1
    }

    /// `to` is where the row's first column would go. Only the `stored` lanes are written.
    fn copy<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Pointer<'b>,
        row: &Size,
        step: &Step<'b>,
        stored: Option<Val<'b>>,
    ) {
        let values =
            cx.point(step.tail).broadcast_at(self.value, &(self.index)(cx, row, &step.index));
        to.at(step.first).store_masked(as_packed(values, to).splat(cx.lanes), stored);
    }

    /// Copies a block to `to`, and zeroes its rows from there up to `height`. Masked stores are slow,
    /// so up to a vector after each row is overwritten too.
    pub fn pack_rows<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Matrix<'b>,
        rows: Range<'b>,
        columns: Range<'b>,
        height: Val<'b>,
    ) {
        let index = |cx: &Emitter, row: &Size, column: &Size| (self.index)(cx, column, row);
        let transposed =
            Source { value: self.value, rows: self.columns, columns: self.rows, index: &index };
        if !self.is_better_turned(cx, &transposed) {
            return self.copy_block(cx, &self.sweep(cx).0, to, (rows, columns), height, true);
        }

        let lanes = cx.lanes as i64;
        let staged = cx.matrix(self.scalar(cx), lanes, TURNED_ROWS);
        let down = transposed.sweep(cx).0.in_any_part();
        cx.b.repeat(rows.0, rows.1, TURNED_ROWS, |top| {
            let bottom = (top + TURNED_ROWS).min(rows.1);
            cx.b.repeat(columns.0, columns.1, lanes, |left| {
                let band = (left, (left + lanes).min(columns.1));
                transposed.copy_block(
                    cx,
                    &down,
                    staged,
                    (band, (top, bottom)),
                    cx.b.index(lanes),
                    true,
                );
                cx.b.repeat(top, bottom, lanes, |first| {
                    for (line, vector) in
                        (0_i64..).zip(cx.turn(staged, first - top).into_iter().rev())
                    {
                        // Lines past the last go to the first, which is stored after them.
                        let row = first - rows.0 + (lanes - 1 - line);
                        let row = row.lt(bottom - rows.0).select(row, first - rows.0);
                        to.row(row).at(left - columns.0).store(as_packed(vector, to.start));
                    }
                });
            });
        });
        self.clear_below(cx, to, (rows, columns), height);
    }

    /// Whether it lies along its columns. Turning costs about one more load for each vector of a whole
    /// square, however little of that is filled.
    fn is_better_turned(&self, cx: &Emitter, transposed: &Source) -> bool {
        let (_, plain) = self.sweep(cx);
        if plain <= 2.0 {
            return false;
        }
        let (down, turned) = transposed.sweep(cx);
        let emptiness = |len: &Size| (cx.lanes as f64 / len.expected().max(1.0)).max(1.0);
        plain > (turned + emptiness(down.run())) * emptiness(self.columns)
    }

    fn clear_below<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Matrix<'b>,
        (rows, columns): (Range<'b>, Range<'b>),
        height: Val<'b>,
    ) {
        cx.b.repeat(rows.1 - rows.0, height, 1, |row| {
            cx.clear(to.row(row), columns.1 - columns.0, to.start.scalar())
        });
    }

    fn copy_block<'b>(
        &self,
        cx: &Emitter<'b>,
        sweep: &Sweep,
        to: Matrix<'b>,
        (rows, columns): (Range<'b>, Range<'b>),
        height: Val<'b>,
        may_overrun: bool,
    ) {
        let innermost = self.innermost(cx);
        // A run of less than a vector takes longer to find than to copy. Unrolled, the runs of a
        // window share their masks, and their places are found once for a line.
        let short_run = innermost.as_ref().and_then(|[_, run]| run.as_constant());
        let parts = match (short_run, columns.0.as_integer(), columns.1.as_integer()) {
            (Some(run), Some(0), Some(end))
                if (1..cx.lanes as i64).contains(&run)
                    && end <= run * MOST_UNROLLED
                    && !sweep.is_whole(cx) =>
            {
                let bounds = |start| (cx.b.index(start), cx.b.index(end.min(start + run)));
                (0..end).step_by(run as usize).map(bounds).collect()
            }
            _ => vec![columns],
        };
        let pack_row = |row: Val<'b>, index: Size| {
            let to = to.row(row - rows.0).at(-columns.0);
            for &(start, end) in &parts {
                sweep.over(cx, start, end, |step| {
                    self.copy(cx, to, &index, &step, step.tail.filter(|_| !may_overrun))
                });
            }
        };
        match &innermost {
            None => cx.b.repeat(rows.0, rows.1, 1, |row| pack_row(row, cx.uniform(row, self.rows))),
            Some([len, _]) => {
                let lines = self.rows.exact_div(len).unwrap_or_default();
                let step = cx.size(len);
                cx.b.repeat(rows.0.floor_div(step), rows.1.ceil_div(step), 1, |line| {
                    let first = line * step;
                    let index = cx.uniform(line, &lines) * len;
                    cx.b.repeat((rows.0 - first).max(0), (rows.1 - first).min(step), 1, |place| {
                        pack_row(first + place, index + cx.uniform(place, len))
                    });
                })
            }
        }
        self.clear_below(cx, to, (rows, columns), height);
    }

    /// Copies a narrow block that has a column for each window, and `entries` rows for each channel.
    /// The channels are the inner loop, since they all have the pad in the same place.
    fn pack_windows<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Matrix<'b>,
        rows: Range<'b>,
        columns: Range<'b>,
        entries: &Size,
    ) {
        let channels = self.rows.exact_div(entries).unwrap_or_default();
        let period = cx.size(entries);
        self.sweep(cx).0.over(cx, columns.0, columns.1, |step| {
            cx.b.repeat(0, period, 1, |entry| {
                let [first, end] = [rows.0, rows.1].map(|row| (row - entry).ceil_div(period));
                let within = cx.uniform(entry, entries);
                cx.b.repeat(first, end, 1, |channel| {
                    let to = to.row(channel * period + (entry - rows.0)).at(-columns.0);
                    self.copy(
                        cx,
                        to,
                        &(cx.uniform(channel, &channels) * entries + within),
                        &step,
                        step.tail,
                    );
                });
            });
        });
    }

    /// Copies `rows` of the `width` columns from `first` on to a panel, with zeros past the last
    /// column. The panel has room for a whole number of vectors' worth of rows, up to `most_rows`.
    pub fn pack_panel<'b>(
        &self,
        cx: &Emitter<'b>,
        panel: Pointer<'b>,
        rows: Range<'b>,
        most_rows: &Size,
        first: Val<'b>,
        width: i64,
    ) {
        let lanes = cx.lanes as i64;
        let height = rows.1 - rows.0;
        let to = Matrix { start: panel, stride: cx.b.index(width) };
        let end = (first + width).min(cx.size(self.columns));
        let index = |cx: &Emitter, row: &Size, column: &Size| (self.index)(cx, column, row);
        let transposed =
            Source { value: self.value, rows: self.columns, columns: self.rows, index: &index };
        if !self.is_better_turned(cx, &transposed) {
            cx.b.when((end - first).lt(width), || cx.clear(panel, height * width, self.scalar(cx)));
            return match window_entries(cx.body, self.value) {
                Some(entries)
                    if self.rows.exact_div(&entries).is_some()
                        && !self.has_a_row_for_each_window(cx) =>
                {
                    self.pack_windows(cx, to, rows, (first, end), &entries)
                }
                _ => {
                    self.copy_block(cx, &self.sweep(cx).0, to, (rows, (first, end)), height, false)
                }
            };
        }
        let staged = cx.matrix(self.scalar(cx), lanes, most_rows);
        cx.b.repeat(0, width, lanes, |column| {
            let start = (first + column).min(end);
            let band = (start, (start + lanes).min(end));
            transposed.copy_block(
                cx,
                &transposed.sweep(cx).0,
                staged,
                (band, rows),
                cx.b.index(lanes),
                true,
            );
            cx.b.repeat(0, height, lanes, |row| {
                let corner = to.row(row).at(column);
                for (line, vector) in (0..lanes).zip(cx.turn(staged, row)) {
                    corner.at(line * width).store(vector);
                }
            });
        });
    }
}
