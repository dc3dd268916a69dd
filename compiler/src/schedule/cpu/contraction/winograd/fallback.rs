//! Direct sums for the guarded patches of a block: a product with a row for each of their outputs.
//!
//! ```text
//! for each tap of the filters:
//!     for each output: copy the pixel under that tap to its row
//!     for each panel, block of channels and register tile:
//!         add the product to the outputs, where interpolation would have left them
//! ```

use opweld_ir::DType;
use opweld_ir::kernel::{Scalar, Val};

use super::guard::Guarded;
use super::{Squares, Winograd};
use crate::analysis::winograd::TAPS;
use crate::schedule::cpu::contraction::blocking::Block;
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::cpu::tile::Operands;
use crate::schedule::emit::emitter::Emitter;

pub(super) struct DirectSums<'a, 'b> {
    pub cx: &'a Emitter<'b>,
    pub winograd: &'a Winograd,
    pub block: &'a Block<'b>,
    pub guarded: &'a Guarded<'b>,
    pub sums: Squares<'b>,
}

impl<'b> DirectSums<'_, 'b> {
    pub fn emit(&self) {
        let Self { cx, winograd, block, .. } = *self;
        let most_outputs = &winograd.blocking.block_rows * winograd.form.side().pow(2);
        let pixels = cx.matrix(Scalar::F32, most_outputs, winograd.extent.channels.clone());
        cx.b.repeat(0, TAPS.pow(2), 1, |tap| {
            self.copy_pixels(tap, pixels);
            cx.b.repeat(block.panels.0, block.panels.1, 1, |panel| {
                self.multiply(tap, panel, pixels)
            });
        });
    }

    fn outputs(&self) -> Val<'b> {
        self.guarded.count() * self.winograd.form.side().pow(2)
    }

    /// An output's patch, as a row of the block, and its row and column in that patch.
    fn locate(&self, output: Val<'b>) -> [Val<'b>; 3] {
        let side = self.winograd.form.side();
        let line = output.floor_div(side);
        [self.guarded.row(line.floor_div(side)), line.floor_mod(side), output.floor_mod(side)]
    }

    fn copy_pixels(&self, tap: Val<'b>, to: Matrix<'b>) {
        let Self { cx, winograd, block, .. } = *self;
        cx.b.repeat(0, self.outputs(), 1, |output| {
            let [row, y, x] = self.locate(output);
            let (image, top, left) = winograd.corner(cx, block.first_row + row);
            let y = winograd.clamped(cx, top + y + tap.floor_div(TAPS), 1);
            let x = winograd.clamped(cx, left + x + tap.floor_mod(TAPS), 2);
            Sweep::plain(&winograd.extent.channels).all(cx, |step| {
                let index = vec![image.clone(), y.clone(), x.clone(), step.index];
                let channels = cx.point(step.tail).at(winograd.image, index);
                to.row(output).at(step.first).store(channels.splat(cx.lanes));
            });
        });
    }

    /// Only a whole register tile has code. What it makes of rows past the last output is dropped.
    fn multiply(&self, tap: Val<'b>, panel: Val<'b>, pixels: Matrix<'b>) {
        let Self { cx, winograd, .. } = *self;
        let tile = winograd.blocking.tile;
        let depth = winograd.blocking.depth;
        let channels = cx.size(&winograd.extent.channels);
        let matrix = self.matrix_of(tap);
        let product = cx.matrix(Scalar::F32, tile.rows, tile.columns());
        cx.b.repeat(0, channels, depth, |start| {
            let has_earlier = tap.ne(0) | start.ne(0);
            cx.b.repeat(0, self.outputs(), tile.rows, |first| {
                let operands = Operands {
                    left: Matrix { start: pixels.row(first).at(start), ..pixels },
                    rows: cx.b.index(tile.rows),
                    right: winograd.packed(cx, matrix, panel, start),
                    right_dtype: DType::F32,
                    dot: None,
                    depth: (channels - start).min(depth),
                    ahead: None,
                };
                tile.multiply(cx, operands, Some(tile.rows), |line, column, sum| {
                    product.row(line).at(column).store(sum)
                });
                cx.b.repeat(0, (self.outputs() - first).min(tile.rows), 1, |line| {
                    let [row, y, x] = self.locate(first + line);
                    let before = (panel - self.block.panels.0) * tile.columns();
                    let sums = self.sums.at(row, y, x).at(before);
                    for column in (0..tile.columns()).step_by(cx.lanes) {
                        let earlier = sums.at(column).load(cx.lanes);
                        let more = product.row(line).at(column).load(cx.lanes);
                        sums.at(column).store(has_earlier.select(earlier + more, more));
                    }
                });
            });
        });
    }

    /// Which of the stored matrices holds this tap of the filters.
    fn matrix_of(&self, tap: Val<'b>) -> Val<'b> {
        let mut found = self.cx.b.index(0);
        for (own, matrix) in (0_i64..).zip(self.winograd.form.matrices_of_taps()) {
            found = tap.eq(own).select(self.cx.b.index(matrix), found);
        }
        found
    }
}
