//! Lays operands out for the register tile, running their prologues on the way.

use opweld_ir::kernel::{Operand, Pointer, Scalar, Val};
use opweld_ir::{RunError, Size, Tensor, Value};

use super::emitter::Emitter;
use super::scalar;
use super::sweep::Sweep;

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

impl<'b> Emitter<'b> {
    /// A matrix in scratch memory. Its rows are an odd number of vectors apart, and so fall in
    /// different sets of the cache.
    pub fn matrix(
        &self,
        of: Scalar,
        rows: impl Into<Size>,
        columns: impl Into<Size>,
    ) -> Matrix<'b> {
        let lanes = self.lanes as i64;
        let stride = (columns.into().ceil_div(lanes).floor_div(2) * 2 + 1) * lanes;
        Matrix { start: self.scratch(of, rows.into() * &stride), stride: self.size(&stride) }
    }

    /// Zeroes `count` elements, rounded up to whole vectors.
    pub fn clear(&self, start: Pointer<'b>, count: Val<'b>, of: Scalar) {
        self.b.repeat(0, count, self.lanes as i64, |offset| {
            start.at(offset).store(self.b.integer(of, 0).splat(self.lanes))
        });
    }
}

/// A start and an end.
pub(super) type Range<'b> = (Val<'b>, Val<'b>);

/// A value of the body, seen as a matrix.
pub(super) struct Source<'s> {
    pub value: Value,
    pub rows: &'s Size,
    pub columns: &'s Size,
    /// The index of the element at a row and a column, before broadcasting.
    pub index: &'s dyn Fn(&Emitter, &Size, &Size) -> Vec<Size>,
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

    /// Copies a block to `to`, and zeroes its rows from there up to `height`.
    pub fn pack_rows<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Matrix<'b>,
        rows: Range<'b>,
        columns: Range<'b>,
        height: Val<'b>,
    ) {
        let (sweep, _) = self.sweep(cx);
        cx.b.repeat(rows.0, rows.1, 1, |row| {
            let (line, row) = (to.row(row - rows.0).at(-columns.0), cx.uniform(row, self.rows));
            sweep.over(cx, columns.0, columns.1, |step| {
                let values = cx
                    .point(step.tail)
                    .broadcast_at(self.value, &(self.index)(cx, &row, &step.index));
                line.at(step.first).store_masked(values.splat(cx.lanes), step.tail);
            });
        });
        cx.b.repeat(rows.1 - rows.0, height, 1, |row| {
            cx.clear(to.row(row), columns.1 - columns.0, self.scalar(cx))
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
        let (lanes, height) = (cx.lanes as i64, rows.1 - rows.0);
        let (to, end) = (
            Matrix { start: panel, stride: cx.b.index(width) },
            (first + width).min(cx.size(self.columns)),
        );
        let index = |cx: &Emitter, row: &Size, column: &Size| (self.index)(cx, column, row);
        let transposed =
            Source { value: self.value, rows: self.columns, columns: self.rows, index: &index };
        // Transposing in registers costs about as much as one more load for each vector.
        if self.sweep(cx).1 <= transposed.sweep(cx).1 + 1.0 {
            cx.b.when((end - first).lt(width), || cx.clear(panel, height * width, self.scalar(cx)));
            return self.pack_rows(cx, to, rows, (first, end), height);
        }
        let staged = cx.matrix(self.scalar(cx), lanes, most_rows);
        cx.b.repeat(0, width, lanes, |column| {
            let start = (first + column).min(end);
            transposed.pack_rows(
                cx,
                staged,
                (start, (start + lanes).min(end)),
                rows,
                cx.b.index(lanes),
            );
            cx.b.repeat(0, height, lanes, |row| {
                let block = (0..lanes)
                    .map(|line| staged.start.at(row).at(staged.stride * line).load(cx.lanes))
                    .collect();
                let corner = to.row(row).at(column);
                (0..lanes)
                    .zip(Val::transpose(block))
                    .for_each(|(line, vector)| corner.at(line * width).store(vector));
            });
        });
    }
}

/// The layout of a packed right operand: for each matrix, panels of `width` columns, each a
/// row-major block of all its rows, with zeros past the last column.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Panels {
    pub width: usize,
}

impl Panels {
    /// `shape` is the one that the product sees.
    pub fn pack(self, matrices: &Tensor, shape: &[usize]) -> Result<Tensor, RunError> {
        let (batch, &[rows, columns]) =
            shape.split_last_chunk().expect("a matmul's operands are matrices");
        let (element, panels) = (matrices.dtype().bytes(), columns.div_ceil(self.width));
        Tensor::filled(
            matrices.dtype(),
            &[batch.iter().product(), panels, rows, self.width],
            |packed| {
                for (line, to) in packed.chunks_exact_mut(self.width * element).enumerate() {
                    let (matrix, first, row) =
                        (line / rows / panels, line / rows % panels * self.width, line % rows);
                    let len = self.width.min(columns - first) * element;
                    to[..len].copy_from_slice(
                        &matrices.bytes()[((matrix * rows + row) * columns + first) * element..]
                            [..len],
                    );
                }
            },
        )
    }
}
