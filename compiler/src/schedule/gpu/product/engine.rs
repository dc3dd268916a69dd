//! Multiplies tiles in shared memory: on tensor cores, or with a register tile of FMAs.

use itertools::{Itertools, iproduct};
use opweld_ir::kernel::{MmaFormat, Scalar, Val, WARP};

use super::format::Format;
use super::shared::{Position, SharedTile};
use crate::schedule::emitter::Emitter;
use crate::schedule::gpu::team::Team;

/// The threads side by side in a block that uses FMAs.
const FMA_COLUMNS: i64 = 16;

/// The rows or columns that one `ldmatrix` serves.
const FRAGMENT: i64 = 16;

/// A thread's sums, by its rows and then its columns.
pub(super) type Sums<'b> = Vec<Vec<Val<'b>>>;

/// How a block's threads share a tile of the result.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub rows: i64,
    pub columns: i64,
    pub threads: i64,
    /// The warps side by side, on tensor cores.
    pub warp_columns: i64,
}

/// A thread's part of one axis of a tile.
#[derive(Clone, Copy)]
pub(super) struct Share<'b> {
    /// Where its warp's part starts, and where its own does.
    origin: Val<'b>,
    first: Val<'b>,
    /// It has `count` entries, in runs of neighbours that start `stride` apart.
    pub count: i64,
    pub run: i64,
    stride: i64,
}

impl<'b> Share<'b> {
    pub fn position(self, entry: i64) -> Position<'b> {
        (self.first, entry / self.run * self.stride + entry % self.run)
    }

    pub fn positions(self) -> impl Iterator<Item = Position<'b>> + Clone {
        (0..self.count).map(move |entry| self.position(entry))
    }
}

pub(super) struct Engine<'e, 'b> {
    cx: &'e Emitter<'b>,
    pub format: Format,
    pub tiling: Tiling,
    pub rows: Share<'b>,
    pub columns: Share<'b>,
}

impl<'e, 'b> Engine<'e, 'b> {
    /// The tiles say how the operands lie.
    pub fn new(
        cx: &'e Emitter<'b>,
        format: Format,
        tiling: Tiling,
        [left, right]: [SharedTile<'b>; 2],
    ) -> Self {
        let (thread, Tiling { rows, columns, threads, warp_columns }) = (cx.b.thread(), tiling);
        let (rows, columns) = if format.mma.is_some() {
            let (warp, lane) = (thread.floor_div(WARP), thread & (WARP - 1));
            let (height, width) = (rows * warp_columns * WARP / threads, columns / warp_columns);
            let (top, left) =
                (warp.floor_div(warp_columns) * height, (warp & (warp_columns - 1)) * width);
            (
                Share {
                    origin: top,
                    first: top + (lane >> 2),
                    count: height / 8,
                    run: 1,
                    stride: 8,
                },
                Share {
                    origin: left,
                    first: left + (lane & 3) * 2,
                    count: width / 4,
                    run: 2,
                    stride: 8,
                },
            )
        } else {
            // Each load is a vector, and neighbouring threads take neighbouring ones.
            let share = |tile: SharedTile<'b>, len: i64, sharers: i64, own: Val<'b>| {
                let run = if tile.is_along_depth { 1 } else { tile.lanes().min(len / sharers) };
                Share {
                    origin: cx.b.index(0),
                    first: own * run,
                    count: len / sharers,
                    run,
                    stride: sharers * run,
                }
            };
            (
                share(left, rows, threads / FMA_COLUMNS, thread.floor_div(FMA_COLUMNS)),
                share(right, columns, FMA_COLUMNS, thread & (FMA_COLUMNS - 1)),
            )
        };
        Self { cx, format, tiling, rows, columns }
    }

    /// The threads of a warp that have the same rows.
    pub fn row_mates(&self) -> Team<'b> {
        let mates = if self.format.mma.is_some() { 4 } else { FMA_COLUMNS };
        Team { low: self.cx.b.index(0), high: self.cx.b.index(mates.ilog2().into()) }
    }

    pub fn zeros(&self) -> Sums<'b> {
        vec![
            vec![self.cx.b.integer(self.format.wide(), 0); self.columns.count as usize];
            self.rows.count as usize
        ]
    }

    pub fn multiply(
        &self,
        sums: Sums<'b>,
        left: SharedTile<'b>,
        right: SharedTile<'b>,
    ) -> Sums<'b> {
        match self.format.mma {
            Some(_) => self.multiply_fragments(
                sums,
                |number, step| self.fragment(left, self.rows, number, step, true),
                right,
            ),
            None => self.with_fma(sums, left, right),
        }
    }

    /// `left` gives the fragment for each 16 rows and each step of 32 bytes.
    pub fn multiply_fragments(
        &self,
        mut sums: Sums<'b>,
        left: impl Fn(i64, i64) -> Val<'b>,
        right: SharedTile<'b>,
    ) -> Sums<'b> {
        let format = self.format.mma.expect("only tensor cores have fragments");
        for step in 0..right.depth / (2 * right.lanes()) {
            let lefts = (0..self.rows.count / 2).map(|number| left(number, step)).collect_vec();
            for number in 0..self.columns.count / 4 {
                let both = self.fragment(right, self.columns, number, step, false);
                for (half, (pair, &left)) in iproduct!(0..2, lefts.iter().enumerate()) {
                    let column = 4 * number as usize + 2 * half;
                    let places = [(0, 0), (0, 1), (1, 0), (1, 1)]
                        .map(|(down, across)| (2 * pair + down, column + across));
                    let before = Val::vector(&places.map(|(row, column)| sums[row][column]));
                    let after = before.plus_product(
                        format,
                        left,
                        both.shuffle(both, 2 * half..2 * half + 2),
                    );
                    places
                        .into_iter()
                        .enumerate()
                        .for_each(|(lane, (row, column))| sums[row][column] = after.lane(lane));
                }
            }
        }
        sums
    }

    /// Four matrices of 8 by 16 bytes: for the left operand the rows change first, and for the right
    /// one the depth does.
    fn fragment(
        &self,
        tile: SharedTile<'b>,
        share: Share<'b>,
        number: i64,
        step: i64,
        is_left: bool,
    ) -> Val<'b> {
        let (lane, half_step) = (self.cx.b.thread() & (WARP - 1), tile.lanes());
        let (outer, depth) = (number * FRAGMENT, step * 2 * half_step);
        if !tile.is_along_depth && self.format.mma == Some(MmaFormat::Tf32) {
            let word = |matrix: i64| {
                let (down, along) =
                    if is_left { (matrix % 2, matrix / 2) } else { (matrix / 2, matrix % 2) };
                tile.at(
                    (share.origin + (lane >> 2), outer + 8 * down),
                    (lane & 3, depth + half_step * along),
                )
                .load(1)
            };
            return Val::vector(&[0, 1, 2, 3].map(word)).bits(Scalar::I32);
        }
        let (low, high, line) = ((lane >> 3) & 1, lane >> 4, lane & 7);
        let (down, along) = if is_left { (low, high) } else { (high, low) };
        let [own_outer, own_depth] = tile.ordered([line, self.cx.b.index(0)]);
        let place = tile.at(
            (share.origin + down * 8 + own_outer, outer),
            (along * half_step + own_depth, depth),
        );
        place.load_matrices(!tile.is_along_depth)
    }

    fn with_fma(&self, sums: Sums<'b>, left: SharedTile<'b>, right: SharedTile<'b>) -> Sums<'b> {
        let lanes = left.lanes();
        self.carry(
            sums,
            (self.cx.b.index(0), self.cx.b.index(left.depth), lanes),
            |mut sums, start| {
                let (lefts, rights) =
                    (entries(left, self.rows, start), entries(right, self.columns, start));
                for (step, (row, left), (column, right)) in iproduct!(
                    0..lanes as usize,
                    lefts.iter().enumerate(),
                    rights.iter().enumerate()
                ) {
                    sums[row][column] = left[step].mul_add(right[step], sums[row][column]);
                }
                sums
            },
        )
    }

    /// A loop from a start to an end by a step, with sums that each round passes to the next.
    pub fn carry(
        &self,
        sums: Sums<'b>,
        (start, end, step): (Val<'b>, Val<'b>, i64),
        round: impl FnOnce(Sums<'b>, Val<'b>) -> Sums<'b>,
    ) -> Sums<'b> {
        let b = self.cx.b;
        let variables = sums
            .into_iter()
            .map(|row| row.into_iter().map(|sum| b.variable(sum)).collect_vec())
            .collect_vec();
        let read =
            || variables.iter().map(|row| row.iter().map(|sum| sum.get()).collect()).collect();
        b.repeat(start, end, step, |counter| {
            let sums = round(read(), counter);
            variables
                .iter()
                .flatten()
                .zip_eq(sums.into_iter().flatten())
                .for_each(|(variable, sum)| variable.set(sum));
        });
        read()
    }
}

/// For each entry of a share, a vector's worth of elements from `start` on.
fn entries<'b>(tile: SharedTile<'b>, share: Share<'b>, start: Val<'b>) -> Vec<Vec<Val<'b>>> {
    let (lanes, run) = (tile.lanes() as usize, share.run as usize);
    let of_run = |position| -> Vec<Vec<_>> {
        if tile.is_along_depth {
            let vector = tile.at(position, (start, 0)).load(lanes);
            return vec![(0..lanes).map(|step| vector.lane(step)).collect()];
        }
        let lines =
            (0..tile.lanes()).map(|step| tile.at(position, (start, step)).load(run)).collect_vec();
        (0..run).map(|entry| lines.iter().map(|line| line.lane(entry)).collect()).collect()
    };
    share.positions().step_by(run).flat_map(of_run).collect()
}
