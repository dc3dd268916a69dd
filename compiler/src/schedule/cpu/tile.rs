//! The register tile, where nearly all of a product's time goes.

use itertools::{Itertools, chain};
use opweld_codegen::Processor;
use opweld_ir::kernel::{Pointer, Scalar, Val, Variable};
use opweld_ir::{Buffer, DType};

use super::pack::Matrix;
use crate::schedule::Task;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;

/// The steps along the inner axis that one iteration takes.
const UNROLL: i64 = 4;

/// A block of sums that stays in registers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tile {
    pub rows: i64,
    pub vectors: i64,
    pub lanes: i64,
}

/// What a tile multiplies.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a, 'b> {
    /// The tile's rows of the left operand, and how many of them are wanted.
    pub left: Matrix<'b>,
    pub rows: Val<'b>,
    /// A panel of the right operand, as wide as the tile, and the dtype that it is stored in.
    pub right: Pointer<'b>,
    pub right_dtype: DType,
    /// Whether each element of both operands is two bf16, which follow each other in the sum.
    pub is_paired: bool,
    pub depth: Val<'b>,
    pub ahead: Option<Ahead<'a, 'b>>,
}

/// What to fetch while the arithmetic leaves memory idle.
#[derive(Clone, Copy)]
pub(super) struct Ahead<'a, 'b> {
    /// So many elements of the next panel, fetched evenly.
    pub panel: Option<(Pointer<'b>, Val<'b>)>,
    /// How many tiles share the fetching of a panel.
    pub sharers: Val<'b>,
    /// Called for each row of a whole tile, at even intervals, since bursts of prefetches stall.
    pub meanwhile: Option<&'a dyn Fn(Val<'b>)>,
}

impl<'b> Emitter<'b> {
    pub fn add_product(&self, sum: Val<'b>, [a, b]: [Val<'b>; 2], is_paired: bool) -> Val<'b> {
        if !is_paired {
            return a.mul_add(b, sum);
        } else if self.task.machine.processor == Processor::X86_64V4 {
            return a.dot_pairs(b, sum);
        }
        // This lets any machine test the schedule.
        let halves = |pair: Val<'b>| {
            [pair.bits(Scalar::I32) & !0xffff, pair.bits(Scalar::I32) << 16]
                .map(|half| half.bits(Scalar::F32))
        };
        halves(a).into_iter().zip(halves(b)).fold(sum, |sum, (a, b)| a.mul_add(b, sum))
    }
}

/// Two values that bf16 holds exactly, in the place of one f32.
pub(super) fn pair<'b>(first: Val<'b>, second: Val<'b>) -> Val<'b> {
    let [first, second] = [first, second].map(|value| value.bits(Scalar::I32));
    (first.shift_right_unsigned(16) | (second & !0xffff)).bits(Scalar::F32)
}

/// Emits code for each of `heights`, and runs that of the first which covers `rows`, or the last.
pub(super) fn by_height<'b>(cx: &Emitter<'b>, rows: Val<'b>, heights: &[i64], emit: &dyn Fn(i64)) {
    let lowest = || emit(heights[0]);
    match &heights[1..] {
        [] => lowest(),
        higher => cx.b.branch(rows.le(heights[0]), lowest, || by_height(cx, rows, higher, emit)),
    }
}

impl Tile {
    pub fn new((rows, vectors): (usize, usize), lanes: usize) -> Self {
        Self { rows: rows as i64, vectors: vectors as i64, lanes: lanes as i64 }
    }

    /// `default`, unless the tuner chooses another of the machine's tiles.
    pub fn tuned(task: Task, default: (usize, usize), lanes: usize) -> Self {
        let shapes = [task.machine.product_tiles, task.machine.spare_tiles].concat();
        let position = shapes.iter().position(|&shape| shape == default).unwrap_or(0);
        Self::new(task.knobs.pick("tile", position, &shapes), lanes)
    }

    pub fn columns(self) -> i64 {
        self.vectors * self.lanes
    }

    /// The heights that there is code for, so that a few last rows do not cost a whole tile.
    fn heights(self) -> Vec<i64> {
        let parts = if self.rows % 3 == 0 { 3 } else { 2 };
        chain([1], (1..=parts).map(|part| self.rows * part / parts)).collect()
    }

    /// A product of up to so many rows waits for its right operand, not for its arithmetic.
    pub fn few_rows(self) -> i64 {
        self.rows / 2
    }

    /// Calls `finish(row, column, sums)` for each vector of the product. `total_rows`, if known,
    /// is what is cut into tiles, and gives the heights that it needs.
    pub fn multiply<'b>(
        self,
        cx: &Emitter<'b>,
        operands: Operands<'_, 'b>,
        total_rows: Option<i64>,
        finish: impl Fn(i64, i64, Val<'b>),
    ) {
        let heights = match total_rows.map(|total| total.max(1)) {
            Some(total) => {
                [(total - 1) % self.rows + 1, total.min(self.rows)].into_iter().dedup().collect()
            }
            None => self.heights(),
        };
        by_height(cx, operands.rows, &heights, &|height| self.sum(cx, height, operands, &finish));
    }

    fn sum<'b>(
        self,
        cx: &Emitter<'b>,
        height: i64,
        operands: Operands<'_, 'b>,
        finish: &dyn Fn(i64, i64, Val<'b>),
    ) {
        let Operands { right, right_dtype, depth, ahead, .. } = operands;
        let sums = Sums::new(cx, self, operands, height, vec![right]);
        let line = (Buffer::ALIGNMENT / right_dtype.bytes()) as i64;
        let fetching = |lines: i64, start: Val<'b>, end: Val<'b>| {
            cx.b.repeat(start, end, UNROLL, |k| {
                if let Some((panel, len)) = ahead.and_then(|ahead| ahead.panel) {
                    let first = panel.at(k * len.ceil_div(depth));
                    (0..lines).for_each(|number| first.at(number * line).prefetch());
                }
                sums.advance(k, UNROLL);
            });
        };
        let whole = depth.floor_div(UNROLL) * UNROLL;
        let lines_read = UNROLL * self.columns() / line;
        // A lone tile has to fetch as fast as it reads. Many need only a line each, and have no slots to spare.
        let unrolled = |start, end| fetching(lines_read, start, end);
        match ahead.filter(|_| self.rows == height) {
            None => unrolled(cx.b.index(0), whole),
            Some(Ahead { meanwhile, sharers, .. }) => {
                let parts = if meanwhile.is_some() { height } else { 1 };
                cx.b.repeat(0, parts, 1, |row| {
                    let part = depth.ceil_div(parts * UNROLL) * UNROLL;
                    let (start, end) = (row * part, (row * part + part).min(whole));
                    meanwhile.inspect(|meanwhile| meanwhile(row));
                    cx.b.branch(
                        sharers.ge(lines_read),
                        || fetching(1, start, end),
                        || unrolled(start, end),
                    );
                })
            }
        }
        cx.b.repeat(whole, depth, 1, |k| sums.advance(k, 1));
        sums.each().for_each(|(row, column, sum)| finish(row, column, sum.get()));
    }

    /// The product of a few rows with several panels at once, side by side in `to`.
    /// Prefetches would only slow those streams down.
    pub fn multiply_abreast<'b>(
        self,
        cx: &Emitter<'b>,
        operands: Operands<'_, 'b>,
        height: i64,
        panels: Vec<Pointer<'b>>,
        to: Matrix<'b>,
    ) {
        // Panels that do not fit the registers together take short turns.
        let together = (self.rows / height) as usize;
        let turn =
            if panels.len() > together { cx.b.index(2 * UNROLL) } else { operands.depth.max(1) };
        cx.clear(to.start, to.stride * height, to.start.scalar());
        cx.b.repeat(0, operands.depth, turn, |start| {
            for (before, panels) in (0..).step_by(together).zip(panels.chunks(together)) {
                let sums = Sums::new(cx, self, operands, height, panels.to_vec());
                let place = |row, column| to.row(row).at(before * self.columns() + column);
                sums.each()
                    .for_each(|(row, column, sum)| sum.set(place(row, column).load(cx.lanes)));
                cx.b.repeat(start, (start + turn).min(operands.depth), 1, |k| sums.advance(k, 1));
                sums.each().for_each(|(row, column, sum)| place(row, column).store(sum.get()));
            }
        });
    }
}

/// Some rows times some panels, while the product is in registers.
struct Sums<'a, 'b> {
    cx: &'a Emitter<'b>,
    tile: Tile,
    operands: Operands<'a, 'b>,
    panels: Vec<Pointer<'b>>,
    rows: Vec<Vec<Variable<'b>>>,
}

impl<'a, 'b> Sums<'a, 'b> {
    fn new(
        cx: &'a Emitter<'b>,
        tile: Tile,
        operands: Operands<'a, 'b>,
        height: i64,
        panels: Vec<Pointer<'b>>,
    ) -> Self {
        let zero = cx.b.integer(scalar::held_as(operands.right_dtype), 0).splat(cx.lanes);
        let row =
            |_| (0..tile.vectors * panels.len() as i64).map(|_| cx.b.variable(zero)).collect();
        Self { cx, tile, operands, rows: (0..height).map(row).collect(), panels }
    }

    fn advance(&self, k: Val<'b>, steps: i64) {
        let (cx, tile, Operands { left, right_dtype, is_paired, .. }) =
            (self.cx, self.tile, self.operands);
        let left = Matrix { start: left.start.at(k), ..left };
        let panels = self.panels.iter().map(|panel| panel.at(k * tile.columns())).collect_vec();
        for step in 0..steps {
            let load = |(panel, vector): (&Pointer<'b>, i64)| {
                let stored = panel.at(step * tile.columns() + vector * tile.lanes).load(cx.lanes);
                scalar::decode(stored, right_dtype)
            };
            let vectors = panels.iter().cartesian_product(0..tile.vectors).map(load).collect_vec();
            for (row, sums) in (0_i64..).zip(&self.rows) {
                let factor = left.row(row).at(step).load(1);
                for (sum, &vector) in sums.iter().zip(&vectors) {
                    sum.set(cx.add_product(sum.get(), [factor, vector], is_paired));
                }
            }
        }
    }

    /// Each sum, with its row and its first column.
    fn each(&self) -> impl Iterator<Item = (i64, i64, Variable<'b>)> {
        let columns = || (0..).step_by(self.tile.lanes as usize);
        (0..).zip(&self.rows).flat_map(move |(row, sums)| {
            columns().zip(sums).map(move |(column, &sum)| (row, column, sum))
        })
    }
}
