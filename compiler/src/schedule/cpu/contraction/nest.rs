//! Emits the [loop nest](super) of a product.

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, Size};

use super::blocking::Block;
use super::{Blocking, Product, Right, coded};
use crate::schedule::cpu::pack::{Matrix, Source};
use crate::schedule::cpu::tile::{Ahead, Operands};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;

/// So many k-blocks are added up in f32, and such spans in f64, so the error stops growing past
/// about 16,000 terms.
const SPAN: i64 = 32;

pub(super) struct Nest<'a, 'b> {
    cx: &'a Emitter<'b>,
    product: &'a Product<'a>,
    blocking: &'a Blocking,
    right: &'a Right<'a>,
    /// Rows are numbered through the whole batch.
    all_rows: Size,
    packed_rows: Matrix<'b>,
    sums: Pointer<'b>,
    /// As many as `sums`, in f64, if the sum may be longer than one span.
    totals: Option<Pointer<'b>>,
}

/// A block's part of the inner axis.
struct KBlock<'b> {
    range: Range<'b>,
    is_last: Val<'b>,
}

impl<'a, 'b> Nest<'a, 'b> {
    pub fn new(
        cx: &'a Emitter<'b>,
        product: &'a Product,
        blocking: &'a Blocking,
        right: &'a Right,
    ) -> Self {
        let Blocking { tile, depth, block_rows, waiting_panels, .. } = blocking;
        let packed_rows = cx.matrix(product.held(), block_rows, depth / product.group());
        let sum_rows = waiting_panels.map_or(tile.rows.into(), |panels| block_rows * panels);
        let sums = cx.scratch(product.held(), &sum_rows * tile.columns());
        let is_long = product.k.exceeds(SPAN * depth);
        let totals = if is_long != 0 && product.wide == DType::F32 {
            Some(cx.scratch(Scalar::F64, is_long * sum_rows * tile.columns()))
        } else {
            None
        };
        Self {
            cx,
            product,
            blocking,
            right,
            all_rows: &product.batch * &product.m,
            packed_rows,
            sums,
            totals,
        }
    }

    /// Gives the number of tiles.
    pub fn emit(&self) -> Size {
        let cx = self.cx;
        let Blocking { tile, depth, row_blocks, panel_blocks, .. } = self.blocking;
        let (first, end) = cx.tiles();
        let k = cx.size(&self.product.k);
        let Product { left, row_shape, .. } = self.product;
        let index = |cx: &Emitter, row: &Size, column: &Size| {
            [cx.unflatten(row, row_shape), vec![column.clone()]].concat()
        };
        let left =
            Source { value: *left, rows: &self.all_rows, columns: &self.product.k, index: &index };
        cx.b.repeat(first, end, 1, |number| {
            let block = self.blocking.block(cx, number);
            let rows = (block.first_row, block.first_row + block.height);
            // Where the rows are known, the last register tile has code for just those that are left.
            let unit = if self.product.m.as_constant().is_some() { 1 } else { tile.rows };
            let padded = block.height.ceil_div(unit) * unit;
            // A sum over nothing still has to be written, so there is always a first k-block.
            cx.b.repeat(0, k.max(1), *depth, |start| {
                let stop = (start + *depth).min(k);
                let k_block = KBlock { range: (start, stop), is_last: stop.eq(k) };
                self.pack_left(&left, rows, k_block.range, padded);
                cx.b.repeat(block.panels.0, block.panels.1, 1, |panel| {
                    self.panel(&block, &k_block, panel)
                });
            });
        });
        &self.product.batch * row_blocks * panel_blocks
    }

    /// Each row ends in zeros, up to the steps that the sum is taken in.
    fn pack_left(&self, left: &Source, rows: Range<'b>, k_block: Range<'b>, height: Val<'b>) {
        let cx = self.cx;
        let Product { k, dot, coded, .. } = self.product;
        let mut to = self.packed_rows;
        if dot.is_some() {
            let group = self.product.group();
            to = Matrix {
                start: to.start.cast(Scalar::integer(4 / group as usize)),
                stride: to.stride * group,
            };
        }
        // Bytes are copied as many at a time as a register holds, if that leaves no vector partly full.
        let is_bytes = self.product.wide == DType::I32;
        let wider = [4, 2]
            .into_iter()
            .filter(|&factor| is_bytes && factor <= self.product.group() as usize);
        let whole = wider
            .map(|factor| cx.with_lanes(factor * cx.lanes))
            .find(|cx| left.lies_in_vectors(cx));
        left.pack_rows(whole.as_ref().unwrap_or(cx), to, rows, k_block, height);
        let len = k_block.1 - k_block.0;
        let steps = if coded.is_some() { coded::STEPS } else { self.product.group() };
        if k.exact_div(steps).is_none() {
            cx.b.repeat(len, len.ceil_div(steps) * steps, 1, |column| {
                cx.b.repeat(0, height, 1, |row| {
                    to.row(row).at(column).store(cx.b.integer(to.start.scalar(), 0))
                })
            });
        }
    }

    /// Multiplies the packed rows by one panel, a register tile at a time.
    fn panel(&self, block: &Block<'b>, k_block: &KBlock<'b>, panel: Val<'b>) {
        let cx = self.cx;
        let tile = self.blocking.tile;
        let (start, stop) = k_block.range;
        let matrix = self.product.right_matrix(cx, &cx.uniform(block.batch, &self.product.batch));
        // After a block's last panel comes its first again, or else the next block's first.
        let is_within = (panel + 1).lt(block.panels.1);
        let exists = (panel + 1).lt(cx.size(&self.blocking.panels));
        let next_panel = (is_within | k_block.is_last & exists).select(panel + 1, block.panels.0);
        let next = (next_panel, is_within.select(start, (!k_block.is_last).select(stop, 0)));
        let ready = self.right.panel(cx, &matrix, (panel, k_block.range), next);
        let depth = (stop - start).ceil_div(self.product.group());
        let row_tiles = block.height.ceil_div(tile.rows);
        let place = panel - block.panels.0;

        cx.b.repeat(0, row_tiles, 1, |row_tile| {
            let row = row_tile * tile.rows;
            let column = panel * tile.columns();
            let waiting = self
                .blocking
                .waiting_panels
                .map(|_| (place * cx.size(&self.blocking.block_rows) + row) * tile.columns());
            let sums = Matrix {
                start: waiting.map_or(self.sums, |offset| self.sums.at(offset)),
                stride: cx.b.index(tile.columns()),
            };
            let meanwhile = |line: Val<'b>| {
                cx.b.when(k_block.is_last, || {
                    self.epilogue(block.first_row + row + line, column, None)
                });
            };
            let ahead = Ahead {
                meanwhile: Some(&meanwhile),
                ..self.blocking.ahead(cx, block, row, ready.next)
            };
            let left = self.packed_rows.below(row);
            let rows = (block.height - row).min(tile.rows);
            let operands = Operands {
                left,
                rows,
                right: ready.panel,
                right_dtype: self.product.wide,
                dot: self.product.dot,
                depth,
                ahead: Some(ahead),
            };
            let around = [place, block.panels.1 - panel - 1];
            self.right.multiply(cx, operands, ready.packed, around, |line, column, sum| {
                let place = sums.row(line).at(column);
                let earlier = || place.load_masked(cx.lanes, Some(self.within_span(start).ne(0)));
                place.store(if waiting.is_some() { sum + earlier() } else { sum });
            });
            if let Some((totals, offset)) = self.totals.zip(waiting) {
                self.end_span(k_block, sums.start, totals.at(offset), rows * tile.columns());
            }
            cx.b.when(k_block.is_last, || {
                cx.b.repeat(0, rows, 1, |line| {
                    self.epilogue(block.first_row + row + line, column, Some(sums.row(line)))
                });
            });
        });
    }

    fn within_span(&self, k: Val<'b>) -> Val<'b> {
        if self.totals.is_some() { k.floor_mod(SPAN * self.blocking.depth) } else { k }
    }

    /// If this k-block ends one of several spans, adds the earlier ones to `len` sums.
    fn end_span(&self, k_block: &KBlock<'b>, sums: Pointer<'b>, totals: Pointer<'b>, len: Val<'b>) {
        let cx = self.cx;
        let (start, stop) = k_block.range;
        let span = SPAN * self.blocking.depth;
        let is_end = k_block.is_last | self.within_span(stop).eq(0);
        cx.b.when(is_end & cx.size(&self.product.k).gt(span), || {
            cx.b.repeat(0, len, cx.lanes as i64, |first| {
                let earlier = totals.at(first).load_masked(cx.lanes, Some(start.ge(span)));
                let total = earlier + sums.at(first).load(cx.lanes).to(Scalar::F64);
                totals.at(first).store(total);
                sums.at(first).store(total.to(Scalar::F32));
            });
        });
    }

    fn epilogue(&self, row: Val<'b>, column: Val<'b>, sums: Option<Pointer<'b>>) {
        self.product.epilogue(self.cx, [row, column], self.blocking.tile.columns(), sums);
    }
}
