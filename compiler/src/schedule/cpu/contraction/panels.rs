//! Packs a constant right operand at compile time.

use itertools::iproduct;
use opweld_ir::{DType, RunError, Tensor};

use crate::analysis::winograd::{Form, gains};

/// The rows that are packed at a time: a cache line of f32, if the operand is transposed.
const BAND: usize = 16;

/// For each matrix, panels of `width` columns, each with all its rows, and zeros past the last column.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Panels {
    pub(super) width: usize,
    pub(super) rows: Rows,
}

/// How a panel holds its rows.
#[derive(Debug, Clone, Copy)]
pub(super) enum Rows {
    /// `group` at a time, entry by entry. The operand is seen as matrices of `shape`.
    Interleaved { shape: [usize; 3], group: usize },
    /// The filters of a convolution, as the form's matrices. The channels' gains follow their panels.
    Transformed(Form),
    /// A record for each block: a row of each parameter, then so many rows of code bytes, interleaved
    /// so many at a time. The operands have the inner axis last if they are transposed. Each byte is xored with `flip`.
    Coded { bytes: usize, interleaved: usize, is_transposed: bool, flip: u8 },
}

/// The count of matrices, and their rows and columns.
fn sizes(tensor: &Tensor) -> [usize; 3] {
    let (batch, &[rows, columns]) =
        tensor.shape().split_last_chunk().expect("a matmul's operands are matrices");
    [batch.iter().product(), rows, columns]
}

impl Panels {
    /// The operands have the shapes that the kernel sees.
    pub fn pack(self, operands: &[Tensor]) -> Result<Tensor, RunError> {
        match self.rows {
            Rows::Interleaved { shape, group } => {
                self.interleave(&operands[0].reshaped(&shape)?, group)
            }
            Rows::Transformed(form) => self.transform(&operands[0], form),
            Rows::Coded { bytes, interleaved, is_transposed, flip } => {
                self.make_records(operands, (bytes, interleaved), is_transposed, flip)
            }
        }
    }

    fn transform(self, filters: &Tensor, form: Form) -> Result<Tensor, RunError> {
        let matrices = form.transform_filters(filters)?;
        let gains = Tensor::new(&[sizes(&matrices)[1]], &gains(filters))?;
        let in_panels: usize = self.interleaved_shape(&matrices, 1).iter().product();
        Tensor::filled(DType::F32, &[in_panels + gains.count()], |bytes| {
            let (panels, rest) = bytes.split_at_mut(in_panels * size_of::<f32>());
            self.write_interleaved(&matrices, 1, panels);
            rest.copy_from_slice(gains.bytes());
        })
    }

    fn interleave(self, matrices: &Tensor, group: usize) -> Result<Tensor, RunError> {
        Tensor::filled(matrices.dtype(), &self.interleaved_shape(matrices, group), |packed| {
            self.write_interleaved(matrices, group, packed)
        })
    }

    /// The matrices, the panels of each, the lines of a panel, and the elements of a line.
    fn interleaved_shape(self, matrices: &Tensor, group: usize) -> [usize; 4] {
        let [count, rows, columns] = sizes(matrices);
        [count, columns.div_ceil(self.width), rows.div_ceil(group), self.width * group]
    }

    fn write_interleaved(self, matrices: &Tensor, group: usize, packed: &mut [u8]) {
        let [count, rows, columns] = sizes(matrices);
        let [_, panels, lines, line_len] = self.interleaved_shape(matrices, group);
        let element = matrices.dtype().bytes();
        let source = matrices.bytes();
        // A band of rows goes to all the panels, so that the source is read once, in order.
        for (matrix, band, panel) in iproduct!(0..count, (0..rows).step_by(BAND), 0..panels) {
            let first = panel * self.width;
            let len = self.width.min(columns - first) * element;
            for row in band..rows.min(band + BAND) {
                let from = &source[((matrix * rows + row) * columns + first) * element..][..len];
                let line = (matrix * panels + panel) * lines + row / group;
                let start = line * line_len + row % group;
                spread(from, element, &mut packed[start * element..], group);
            }
        }
    }

    fn make_records(
        self,
        operands: &[Tensor],
        (code_rows, group): (usize, usize),
        is_transposed: bool,
        flip: u8,
    ) -> Result<Tensor, RunError> {
        let oriented = |tensor: &Tensor| match sizes(tensor) {
            [count, columns, rows] if is_transposed => [count, rows, columns],
            sizes => sizes,
        };
        let offset = |tensor: &Tensor, matrix: usize, row: usize, column: usize| {
            let [_, rows, columns] = oriented(tensor);
            let within = if is_transposed { column * rows + row } else { row * columns + column };
            (matrix * rows * columns + within) * tensor.dtype().bytes()
        };
        let codes = &operands[0];
        let parameters = &operands[1..];
        let [count, words, columns] = oriented(codes);
        let word = codes.dtype().bytes();
        let blocks = (words * word).div_ceil(code_rows);
        let step = offset(codes, 0, 1, 0);
        let header: usize = parameters.iter().map(|tensor| tensor.dtype().bytes()).sum();
        let shape =
            [count, columns.div_ceil(self.width), blocks, (header + code_rows) * self.width];
        Tensor::filled(DType::U8, &shape, |packed| {
            let places = iproduct!(0..count, (0..columns).step_by(self.width), 0..blocks);
            for ((matrix, first, block), record) in places.zip(packed.chunks_exact_mut(shape[3])) {
                let rows = (block * code_rows / word..words).take(code_rows / word);
                for (place, column) in (first..columns).take(self.width).enumerate() {
                    let start = offset(codes, matrix, 0, column);
                    let bytes =
                        rows.clone().flat_map(|row| &codes.bytes()[start + row * step..][..word]);
                    for (row, &byte) in bytes.enumerate() {
                        let within = row & (group - 1);
                        record[(header + row - within) * self.width + place * group + within] =
                            byte ^ flip;
                    }
                    let mut row = 0;
                    for tensor in parameters {
                        let element = tensor.dtype().bytes();
                        record[row * self.width + place * element..][..element].copy_from_slice(
                            &tensor.bytes()[offset(tensor, matrix, block, column)..][..element],
                        );
                        row += element;
                    }
                }
            }
        })
    }
}

/// Copies elements of so many bytes to every `step`th place.
fn spread(from: &[u8], element: usize, to: &mut [u8], step: usize) {
    if step == 1 {
        return to[..from.len()].copy_from_slice(from);
    }
    for (from, to) in from.chunks_exact(element).zip(to.chunks_mut(element * step)) {
        to[..element].copy_from_slice(from);
    }
}
