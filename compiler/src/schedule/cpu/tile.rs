//! The register tile, where nearly all of a product's time goes.

use itertools::{Itertools, chain};
use opweld_ir::kernel::{Dot, Pointer, Val, Variable};
use opweld_ir::{Buffer, DType, Size};

use super::dot::{TWO_BYTES, unpacked};
use super::pack::Matrix;
use crate::cost::product::{best_tile, least_padded_tile};
use crate::schedule::Task;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;

/// The steps along the inner axis that one iteration takes, as in BLIS's kernels. That spreads the
/// loop's own instructions, and its prefetches, over about 50 to 100 FMAs.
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
    /// Set if each element of both operands is several narrow terms, which follow each other in the sum.
    pub dot: Option<Dot>,
    pub depth: Val<'b>,
    pub ahead: Option<Ahead<'a, 'b>>,
}

/// A part of the inner axis that lies apart from the others, as the channels of one tap do.
#[derive(Clone, Copy)]
pub(super) struct Run<'b> {
    pub left: Matrix<'b>,
    /// The distance between the entries of one of its rows.
    pub step: i64,
    pub right: Pointer<'b>,
    pub depth: Val<'b>,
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
        let shapes = [task.machine.cpu().product_tiles, task.machine.cpu().spare_tiles].concat();
        let position = shapes.iter().position(|&shape| shape == default).unwrap_or(0);
        Self::new(task.knobs.pick("tile", position, &shapes), lanes)
    }

    /// For `m` rows and `n` columns.
    pub fn for_product(task: Task, lanes: usize, m: &Size, n: &Size) -> Self {
        let cpu = task.machine.cpu();
        let shape = best_tile(cpu, &task.machine.rates, lanes, [m.as_constant(), n.as_constant()]);
        if shape == cpu.narrow_tile {
            Self::new(shape, lanes)
        } else {
            Self::tuned(task, shape, lanes)
        }
    }

    /// The same, but never the narrow tile.
    pub fn least_padded(task: Task, lanes: usize, m: &Size, n: &Size) -> Self {
        let sizes = [m.as_constant(), n.as_constant()];
        Self::tuned(
            task,
            least_padded_tile(task.machine.cpu(), &task.machine.rates, lanes, sizes),
            lanes,
        )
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
        let heights = self.heights_for(total_rows);
        by_height(cx, operands.rows, &heights, &|height| self.sum(cx, height, operands, &finish));
    }

    /// Those for a product of so many rows, if that is known.
    pub fn heights_for(self, total_rows: Option<i64>) -> Vec<i64> {
        let Some(total) = total_rows.map(|total| total.max(1)) else { return self.heights() };
        [(total - 1) % self.rows + 1, total.min(self.rows)].into_iter().dedup().collect()
    }

    /// The same for `rows` of f32 whose inner axis is in several runs, which `each_run` visits.
    pub fn multiply_runs<'b>(
        self,
        cx: &Emitter<'b>,
        rows: Val<'b>,
        total_rows: Option<i64>,
        each_run: impl Fn(&dyn Fn(Run<'b>)),
        finish: impl Fn(i64, i64, Val<'b>),
    ) {
        by_height(cx, rows, &self.heights_for(total_rows), &|height| {
            let sums = Sums::zeros(cx, self, DType::F32, height, 1);
            each_run(&|Run { left, step, right, depth }| {
                let factors =
                    Factors { left, step, panels: &[right], dtype: DType::F32, dot: None };
                let whole = depth.floor_div(UNROLL) * UNROLL;
                cx.b.repeat(0, whole, UNROLL, |k| sums.advance(factors, k, UNROLL));
                match (depth - whole).as_integer() {
                    Some(rest) => sums.advance(factors, whole, rest),
                    None => cx.b.repeat(whole, depth, 1, |k| sums.advance(factors, k, 1)),
                }
            });
            for (row, column, sum) in sums.each() {
                finish(row, column, sum.get());
            }
        });
    }

    fn sum<'b>(
        self,
        cx: &Emitter<'b>,
        height: i64,
        operands: Operands<'_, 'b>,
        finish: &dyn Fn(i64, i64, Val<'b>),
    ) {
        let Operands { right, right_dtype, depth, ahead, .. } = operands;
        let sums = Sums::zeros(cx, self, right_dtype, height, 1);
        let panels = [right];
        let factors = operands.with(&panels);
        let line = (Buffer::ALIGNMENT / right_dtype.bytes()) as i64;
        let in_squares = operands.dot == Some(Dot::SignedBytes)
            && cx.task.machine.cpu().matrix_tile.is_some()
            && height % 2 == 0;
        let fetching = |lines: i64, start: Val<'b>, end: Val<'b>| {
            cx.b.repeat(start, end, UNROLL, |k| {
                if let Some((panel, len)) = ahead.and_then(|ahead| ahead.panel) {
                    let first = panel.at(k * len.ceil_div(depth));
                    for number in 0..lines {
                        first.at(number * line).prefetch();
                    }
                }
                if in_squares {
                    sums.advance_squares(operands, k);
                } else {
                    sums.advance(factors, k, UNROLL);
                }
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
                    let start = row * part;
                    let end = (row * part + part).min(whole);
                    meanwhile.inspect(|meanwhile| meanwhile(row));
                    cx.b.branch(
                        sharers.ge(lines_read),
                        || fetching(1, start, end),
                        || unrolled(start, end),
                    );
                })
            }
        }
        if in_squares {
            sums.squares_to_rows();
        }
        cx.b.repeat(whole, depth, 1, |k| sums.advance(factors, k, 1));
        for (row, column, sum) in sums.each() {
            finish(row, column, sum.get());
        }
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
                let sums = Sums::zeros(cx, self, operands.right_dtype, height, panels.len());
                let place = |row, column| to.row(row).at(before * self.columns() + column);
                for (row, column, sum) in sums.each() {
                    sum.set(place(row, column).load(cx.lanes));
                }
                cx.b.repeat(start, (start + turn).min(operands.depth), 1, |k| {
                    sums.advance(operands.with(panels), k, 1)
                });
                for (row, column, sum) in sums.each() {
                    place(row, column).store(sum.get());
                }
            }
        });
    }
}

/// What a step of the sums reads.
#[derive(Clone, Copy)]
struct Factors<'a, 'b> {
    left: Matrix<'b>,
    /// The distance between the entries of one of its rows.
    step: i64,
    panels: &'a [Pointer<'b>],
    dtype: DType,
    dot: Option<Dot>,
}

impl<'b> Operands<'_, 'b> {
    fn with<'a>(self, panels: &'a [Pointer<'b>]) -> Factors<'a, 'b> {
        Factors { left: self.left, step: 1, panels, dtype: self.right_dtype, dot: self.dot }
    }
}

/// Some rows times some panels, while the product is in registers.
struct Sums<'a, 'b> {
    cx: &'a Emitter<'b>,
    tile: Tile,
    rows: Vec<Vec<Variable<'b>>>,
}

impl<'a, 'b> Sums<'a, 'b> {
    fn zeros(cx: &'a Emitter<'b>, tile: Tile, dtype: DType, height: i64, panels: usize) -> Self {
        let held = if dtype == TWO_BYTES { DType::I32 } else { dtype };
        let zero = cx.b.integer(scalar::held_as(held), 0).splat(cx.lanes);
        let row = |_| (0..tile.vectors * panels as i64).map(|_| cx.b.variable(zero)).collect();
        Self { cx, tile, rows: (0..height).map(row).collect() }
    }

    /// Adds the terms from `k` on, for so many `steps`.
    fn advance(&self, factors: Factors<'_, 'b>, k: Val<'b>, steps: i64) {
        let Self { cx, tile, .. } = *self;
        let left = Matrix { start: factors.left.start.at(k * factors.step), ..factors.left };
        let panels = factors.panels.iter().map(|panel| panel.at(k * tile.columns())).collect_vec();
        for step in 0..steps {
            let load = |(panel, vector): (&Pointer<'b>, i64)| {
                let stored = panel.at(step * tile.columns() + vector * tile.lanes).load(cx.lanes);
                unpacked(stored, factors.dtype)
            };
            let vectors = panels.iter().cartesian_product(0..tile.vectors).map(load).collect_vec();
            for (row, sums) in (0_i64..).zip(&self.rows) {
                let factor = left.row(row).at(step * factors.step).load(1);
                for (sum, &vector) in sums.iter().zip(&vectors) {
                    sum.set(cx.add_product(sum.get(), [factor, vector], factors.dot));
                }
            }
        }
    }

    /// Adds [`UNROLL`] steps from `k` on by [`Dot::ByteMatrices`], which takes two steps of two rows and
    /// two columns. Meanwhile the two variables that a pair of rows has for four columns hold a square each.
    fn advance_squares(&self, operands: Operands<'_, 'b>, k: Val<'b>) {
        let Self { cx, tile, .. } = *self;
        for step in (0..UNROLL).step_by(2) {
            let two_rows = |row: i64| {
                let [upper, lower] =
                    [row, row + 1].map(|row| operands.left.row(row).at(k).at(step).load(2));
                upper.shuffle(lower, 0..4)
            };
            let pairs = (0..self.rows.len() as i64).step_by(2).map(two_rows).collect_vec();
            for vector in 0..tile.vectors {
                let first = operands.right.at(k * tile.columns()).at(vector * tile.lanes);
                let [early, late] =
                    [step, step + 1].map(|step| first.at(step * tile.columns()).load(cx.lanes));
                let halves = [[0, 4, 1, 5], [2, 6, 3, 7]].map(|lanes| early.shuffle(late, lanes));
                for (&rows, squares) in pairs.iter().zip(self.rows.chunks(2)) {
                    for (&columns, squares) in halves.iter().zip(squares) {
                        let sum = squares[vector as usize];
                        sum.set(cx.add_product(
                            sum.get(),
                            [rows, columns],
                            Some(Dot::ByteMatrices),
                        ));
                    }
                }
            }
        }
    }

    fn squares_to_rows(&self) {
        for (upper, lower) in self.rows.iter().tuples() {
            for (upper, lower) in upper.iter().zip(lower) {
                let [left, right] = [upper.get(), lower.get()];
                upper.set(left.shuffle(right, [0, 1, 4, 5]));
                lower.set(left.shuffle(right, [2, 3, 6, 7]));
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
