//! A product of blocks of int8 with constant blocks of 4 or 8 bits. The codes are multiplied as integers,
//! and each exact sum over 32 of them is then scaled into an f32 one.
//!
//! ```text
//! for each tile of work (a matrix, a block of rows, a block of panels):
//!     copy those rows' codes, and with each 32 their scale and their sum
//!     for each panel, and each register tile of rows:
//!         for each 32 entries:
//!             sums = dot products of the codes
//!             totals += sums * the row's scale * the column's scale
//!         run the epilogue
//! ```
//!
//! The weights' codes are offset into the range that the machine's dot product takes. The sums start from
//! that offset times the sum of the row's codes, which takes it out again.

use itertools::{Itertools, iproduct};
use opweld_ir::kernel::{Dot, Pointer, Scalar, Val, Variable};
use opweld_ir::{Blocks, Buffer, DType, Format, Op, Precision, Size, Value};

use super::Product;
use super::blocking::{Block, Blocking, FEW_ROWS, Limits, ROWS};
use super::coded::Coded;
use crate::analysis::values::base;
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::cpu::tile::{Tile, by_height};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{broadcast, flatten};
use crate::schedule::{Schedule, Skeleton, Stage, Task};

/// The entries that are summed as integers. Every block is a whole number of these, and with codes of four
/// bits no half of a lane can pass 16 bits.
const CHUNK: i64 = 32;

/// A chunk of a packed row is eight words of codes, and then these.
const START: i64 = 8;
const SCALE: i64 = 9;
const SCALED_SUM: i64 = 10;
const CHUNK_WORDS: i64 = 12;

/// How many bytes ahead the weights are asked for: what memory serves during one miss, with a margin.
const AHEAD: i64 = 4096;

pub(super) struct Scaled<'a> {
    product: &'a Product<'a>,
    weights: &'a Coded,
    /// The `dequantize` that the left operand is, and the entries in its blocks.
    left: Value,
    left_block: i64,
    depth: i64,
    dot: Dot,
    blocking: Blocking,
}

/// What one chunk of a register tile reads.
#[derive(Clone, Copy)]
struct Chunk<'b> {
    rows: Matrix<'b>,
    record: Pointer<'b>,
    codes: Pointer<'b>,
}

/// Each sum of a register tile, with its row and its first column.
type Sums<'b> = Vec<(i64, i64, Variable<'b>)>;

impl<'a> Scaled<'a> {
    /// `None` unless the operands are such blocks, and the machine gains by it.
    pub fn of(task: Task, product: &'a Product<'a>) -> Option<Self> {
        let cpu = task.machine.cpu();
        let weights = product.coded.as_ref().filter(|coded| coded.is_linear())?;
        let left = base(task.body, product.left);
        let node = task.body.node(left);
        let blocks = Blocks::of(&node.op)?;
        let is_served =
            matches!(node.op, Op::Dequantize { format: Format::Int8, to: DType::F32, .. })
                && blocks.axis == node.ty.rank() - 1
                && node.ty.shape[blocks.axis] == product.k
                && task.body.ty(product.value).dtype == DType::F32;
        if !is_served {
            return None;
        }
        let depth = product.k.as_constant()?;
        let row_bytes = chunks(depth) * CHUNK_WORDS * 4;
        let rows = (cpu.block_bytes / row_bytes).clamp(FEW_ROWS, ROWS);
        let tile = Tile::least_padded(task, task.lanes(Scalar::F32), &product.m, &product.n);
        let limits = Limits { rows, depth, columns: None, few_rows: FEW_ROWS };
        let blocking =
            Blocking::within(task, tile, [&product.batch, &product.m, &product.n], limits);
        Some(Self {
            product,
            weights,
            left,
            left_block: blocks.len,
            depth,
            dot: cpu.nibble_dot?,
            blocking,
        })
    }

    pub fn schedule(&self, task: Task) -> Schedule {
        let tile = self.blocking.tile;
        let stage = task.stage(Skeleton::Contraction, tile.lanes as usize, |cx| self.emit(cx));
        let flip = match (self.offset(), self.bits()) {
            (0, _) => 0,
            (_, 4) => 0x88,
            _ => 0x80,
        };
        Schedule {
            stages: vec![Stage { speedup: task.machine.product_speedup(Precision::Int8), ..stage }],
            panels: Some(self.weights.records(tile, 4, flip)),
        }
    }

    fn bits(&self) -> i64 {
        self.weights.format.bits()
    }

    /// What is added to each weight's code as it is packed.
    fn offset(&self) -> i64 {
        let half = 1 << (self.bits() - 1);
        let takes_signed = self.dot == Dot::SignedBytes && self.bits() == 8;
        match (self.weights.format.is_symmetric(), takes_signed) {
            (true, false) => half,
            (false, true) => -half,
            _ => 0,
        }
    }

    fn emit(&self, cx: &Emitter) -> Size {
        let Blocking { tile, block_rows, row_blocks, panels, panel_blocks, .. } = &self.blocking;
        let packed = cx.matrix(Scalar::I32, block_rows, chunks(self.depth) * CHUNK_WORDS);
        let totals = Matrix {
            start: cx.scratch(Scalar::F32, tile.rows * tile.columns()),
            stride: cx.b.index(tile.columns()),
        };
        let records = self.product.k.ceil_div(self.weights.block);
        let panel_len = cx.size(&(records * self.weights.record_len(*tile)));
        let heights = tile.heights_for(self.product.m.as_constant());
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let block = self.blocking.block(cx, number);
            self.pack_left(cx, &block, packed);
            let matrix =
                self.product.right_matrix(cx, &cx.uniform(block.batch, &self.product.batch));
            let first_panel = self.weights.matrix(cx, &matrix) * cx.size(panels);
            cx.b.repeat(block.panels.0, block.panels.1, 1, |panel| {
                let records = cx.panels(Scalar::I8).at((first_panel + panel) * panel_len);
                cx.b.repeat(0, block.height, tile.rows, |top| {
                    let rows = (block.height - top).min(tile.rows);
                    by_height(cx, rows, &heights, &|height| {
                        self.multiply(cx, packed.below(top), height, records, totals)
                    });
                    cx.b.repeat(0, rows, 1, |row| {
                        let corner = [block.first_row + top + row, panel * tile.columns()];
                        self.product.epilogue(cx, corner, tile.columns(), Some(totals.row(row)));
                    });
                });
            });
        });
        &self.product.batch * row_blocks * panel_blocks
    }

    /// Rows past the block's last keep whatever they held, and their sums are not used.
    fn pack_left<'b>(&self, cx: &Emitter<'b>, block: &Block<'b>, to: Matrix<'b>) {
        let Product { row_shape, batch, m, k, .. } = self.product;
        let cx = &cx.with_lanes(CHUNK as usize);
        let [codes, scales] = [0, 1].map(|part| cx.body.node(self.left).args[part]);
        let own_rows = &cx.body.ty(self.product.left).shape;
        let own_rows = &own_rows[..own_rows.len() - 1];
        let blocks = k.ceil_div(self.left_block);
        cx.b.repeat(0, block.height, 1, |row| {
            let index = cx.unflatten(&cx.uniform(block.first_row + row, &(batch * m)), row_shape);
            let line = flatten(&broadcast(&index, own_rows), own_rows);
            Sweep::plain(k).all(cx, |step| {
                let codes = cx.point(step.tail).at_offset(codes, &(&line * k + &step.index));
                let codes = step.tail.map_or(codes, |tail| tail.select(codes, 0)).splat(cx.lanes);
                let block = cx.uniform(step.first.floor_div(self.left_block), &blocks);
                let scale = cx.point(None).at_offset(scales, &(&line * &blocks + block));
                let sum = codes.to(Scalar::I16).fold_lanes(|a, b| a + b).to(Scalar::I32);

                let chunk = to.row(row).at(step.first.floor_div(CHUNK) * CHUNK_WORDS);
                chunk.cast(Scalar::I8).store(self.in_order_of_use(codes));
                chunk.at(START).store(sum * -self.offset());
                chunk.at(SCALE).cast(Scalar::F32).store(scale);
                if !self.weights.format.is_symmetric() {
                    chunk.at(SCALED_SUM).cast(Scalar::F32).store(sum.to(Scalar::F32) * scale);
                }
            });
        });
    }

    /// The low halves of a word of weights are its even entries, and the high halves its odd ones.
    fn in_order_of_use<'b>(&self, codes: Val<'b>) -> Val<'b> {
        if self.bits() == 8 {
            return codes;
        }
        codes.shuffle(
            codes,
            (0..codes.lanes()).map(|lane| lane / 8 * 8 + lane % 4 * 2 + lane % 8 / 4),
        )
    }

    /// Leaves in `totals` the product of `height` rows with a panel.
    fn multiply<'b>(
        &self,
        cx: &Emitter<'b>,
        rows: Matrix<'b>,
        height: i64,
        records: Pointer<'b>,
        totals: Matrix<'b>,
    ) {
        let tile = self.blocking.tile;
        let per_record = self.weights.block / CHUNK;
        let chunk_bytes = CHUNK * self.bits() / 8 * tile.columns();
        cx.clear(totals.start, totals.stride * height, Scalar::F32);
        cx.b.repeat(0, chunks(self.depth), 1, |number| {
            let record = records.at(number.floor_div(per_record) * self.weights.record_len(tile));
            let codes = record
                .at(number.floor_mod(per_record) * chunk_bytes + self.weights.header_len(tile));
            let fetched = chunk_bytes + self.weights.header_len(tile) / per_record;
            for byte in (0..fetched).step_by(Buffer::ALIGNMENT) {
                codes.at(AHEAD + byte).prefetch();
            }
            let rows = Matrix { start: rows.start.at(number * CHUNK_WORDS), ..rows };
            let chunk = Chunk { rows, record, codes: codes.cast(Scalar::I32) };
            self.add_scaled(cx, chunk, &self.sums(cx, chunk, height), totals);
        });
    }

    /// The exact sums of one chunk.
    fn sums<'b>(&self, cx: &Emitter<'b>, chunk: Chunk<'b>, height: i64) -> Sums<'b> {
        let start = |row| chunk.rows.row(row).at(START).load(1);
        let places = iproduct!(0..height, (0..self.blocking.tile.columns()).step_by(cx.lanes));
        let zero = cx.b.integer(Scalar::I32, 0).splat(cx.lanes);
        let sums: Sums = places.map(|(row, column)| (row, column, cx.b.variable(zero))).collect();
        if self.dot != Dot::BytesToWords {
            sums.iter().for_each(|&(row, _, sum)| sum.set(start(row)));
            self.add_terms(cx, chunk, &sums, None);
            return sums;
        }

        // Whole bytes would overflow this instruction, so each of their halves takes a pass.
        let passes: &[_] = if self.bits() == 8 { &[Some(4), Some(0)] } else { &[None] };
        let earlier = cx.scratch(Scalar::I32, (sums.len() * cx.lanes) as i64);
        for (pass, &shift) in passes.iter().enumerate() {
            sums.iter().for_each(|&(_, _, sum)| sum.set(zero));
            self.add_terms(cx, chunk, &sums, shift);
            let weight = cx.b.integer(Scalar::I32, 0x1_0001 << shift.unwrap_or(0));
            for (place, &(row, _, sum)) in (0_i64..).step_by(cx.lanes).zip(&sums) {
                let before = if pass == 0 { start(row) } else { earlier.at(place).load(cx.lanes) };
                sum.set(cx.add_product(before, [sum.get(), weight], Some(Dot::Words)));
                if pass + 1 < passes.len() {
                    earlier.at(place).store(sum.get());
                }
            }
        }
        sums
    }

    /// With `shift`, only for the half of each byte that starts at that bit.
    fn add_terms<'b>(
        &self,
        cx: &Emitter<'b>,
        chunk: Chunk<'b>,
        sums: &Sums<'b>,
        shift: Option<i64>,
    ) {
        let tile = self.blocking.tile;
        let half = |codes: Val<'b>, shift| codes.shift_right_unsigned(shift) & 0x0f0f_0f0f;
        // Eight entries: a word of weights of four bits, or two of eight.
        let advance = |pair: Val<'b>| {
            let codes = chunk.codes.at(pair * (self.bits() / 4 * tile.columns()));
            let rows = Matrix { start: chunk.rows.start.at(pair * 2), ..chunk.rows };
            for step in 0..2 {
                let load = |column: i64| {
                    if self.bits() == 4 {
                        return half(codes.at(column).load(cx.lanes), 4 * step);
                    }
                    let bytes = codes.at(step * tile.columns() + column).load(cx.lanes);
                    shift.map_or(bytes, |shift| half(bytes, shift))
                };
                let weights = (0..tile.columns()).step_by(cx.lanes).map(load).collect_vec();
                for (row, sums) in (0_i64..).zip(sums.chunks(weights.len())) {
                    let entries = rows.row(row).at(step).load(1);
                    for (&(_, _, sum), &weights) in sums.iter().zip(&weights) {
                        sum.set(cx.add_product(sum.get(), [weights, entries], Some(self.dot)));
                    }
                }
            }
        };
        // A single row has too little work in each step to pay for a loop.
        if sums.len() as i64 == tile.vectors {
            (0..CHUNK / 8).for_each(|pair| advance(cx.b.index(pair)));
        } else {
            cx.b.repeat(0, CHUNK / 8, 1, advance);
        }
    }

    fn add_scaled<'b>(
        &self,
        cx: &Emitter<'b>,
        chunk: Chunk<'b>,
        sums: &Sums<'b>,
        totals: Matrix<'b>,
    ) {
        let width = self.blocking.tile.columns();
        let of_row = |row: i64, word: i64| chunk.rows.row(row).at(word).cast(Scalar::F32).load(1);
        for column in (0..width).step_by(cx.lanes) {
            let [scale, bias] = self.weights.parameters(chunk.record, (width, column, cx.lanes));
            let scale = scale.expect("integer codes have scales");
            for &(row, _, sum) in sums.iter().filter(|(_, own, _)| *own == column) {
                let total = totals.row(row).at(column);
                let mut new = (sum.get().to(Scalar::F32) * scale)
                    .mul_add(of_row(row, SCALE), total.load(cx.lanes));
                if let Some(bias) = bias {
                    new = bias.mul_add(of_row(row, SCALED_SUM), new);
                }
                total.store(new);
            }
        }
    }
}

fn chunks(depth: i64) -> i64 {
    (depth + CHUNK - 1) / CHUNK
}
