//! Multiplies tiles in shared memory: on tensor cores, or with a register tile of FMAs.

use itertools::{Itertools, iproduct};
use opweld_ir::kernel::{Scalar, Val, WARP};

use super::format::Format;
use super::shared::{Position, SharedTile};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::team::Team;

/// The threads side by side in a block that uses FMAs.
const FMA_COLUMNS: i64 = 16;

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
    pub origin: Val<'b>,
    pub first: Val<'b>,
    /// It has `count` entries, in runs of neighbours that start `stride` apart.
    pub count: i64,
    pub run: i64,
    pub stride: i64,
}

impl<'b> Share<'b> {
    pub fn position(self, entry: i64) -> Position<'b> {
        (self.first, entry / self.run * self.stride + entry % self.run)
    }

    pub fn positions(self) -> impl Iterator<Item = Position<'b>> + Clone {
        (0..self.count).map(move |entry| self.position(entry))
    }

    /// The same, along an axis that the tile covers from `start` on.
    pub fn places(self, start: Val<'b>) -> impl Iterator<Item = Val<'b>> {
        self.positions().map(move |(own, constant)| start + own + constant)
    }
}

pub(super) struct Engine<'e, 'b> {
    pub cx: &'e Emitter<'b>,
    pub format: Format,
    pub tiling: Tiling,
    pub rows: Share<'b>,
    pub columns: Share<'b>,
    /// Whether whole warpgroups multiply. Each warp then has 16 rows, and all the columns.
    pub is_of_warpgroups: bool,
}

impl<'e, 'b> Engine<'e, 'b> {
    /// The tiles say how the operands lie.
    pub fn new(
        cx: &'e Emitter<'b>,
        format: Format,
        tiling: Tiling,
        [left, right]: [SharedTile<'b>; 2],
    ) -> Self {
        let thread = cx.b.thread();
        let Tiling { rows, columns, threads, warp_columns } = tiling;
        let (rows, columns) = if format.mma.is_some() {
            let warp = thread.floor_div(WARP);
            let lane = thread & (WARP - 1);
            let height = rows * warp_columns * WARP / threads;
            let width = columns / warp_columns;
            let top = warp.floor_div(warp_columns) * height;
            let side = (warp & (warp_columns - 1)) * width;
            (Share::of_rows(left, top, height, lane), Share::of_columns(right, side, width, lane))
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
        Self { cx, format, tiling, rows, columns, is_of_warpgroups: right.is_banded }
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

    /// Gives `change` each of a thread's sums, with its row and its column. The tile starts at `corner`.
    pub fn map_sums<S, T>(
        &self,
        sums: Vec<Vec<S>>,
        corner: [Val<'b>; 2],
        change: impl Fn([Val<'b>; 2], S) -> T,
    ) -> Vec<Vec<T>> {
        let of_row = |(row, sums): (Val<'b>, Vec<S>)| {
            let columns = self.columns.places(corner[1]);
            columns.zip(sums).map(|(column, sum)| change([row, column], sum)).collect()
        };
        self.rows.places(corner[0]).zip(sums).map(of_row).collect()
    }

    /// Adds the product of the first two tiles, whose scales the others are. `meanwhile` is called
    /// once the tensor cores have work to go on with.
    pub fn multiply(
        &self,
        mut sums: Sums<'b>,
        tiles: &[SharedTile<'b>],
        meanwhile: &dyn Fn(),
    ) -> Sums<'b> {
        let left = tiles[0];
        let right = tiles[1];
        if self.format.mma.is_none() {
            meanwhile();
            // A long chain of f32 sums would drift, so each tile's is made apart.
            return match self.format.wide() {
                Scalar::F32 => added(sums, self.with_fma(self.zeros(), left, right)),
                _ => self.with_fma(sums, left, right),
            };
        } else if self.format.bytes() == 1 {
            meanwhile();
            return self.of_codes(sums, tiles);
        }
        for step in 0..self.steps(left) {
            self.add_products(&mut sums, &self.left_fragments(left, step), right, step);
            if step == 0 {
                meanwhile();
            }
        }
        sums
    }

    /// The steps are a loop, since unrolled they would be overlapped until the registers ran out.
    fn of_codes(&self, sums: Sums<'b>, tiles: &[SharedTile<'b>]) -> Sums<'b> {
        let b = self.cx.b;
        let steps = self.steps(tiles[0]);
        let add = |sums| {
            self.carry(sums, (b.index(0), b.index(steps), 1), |mut sums, step| {
                let tiles = tiles.iter().map(|tile| tile.at_step(step, steps)).collect_vec();
                match tiles[..] {
                    [left, right, a, b] => {
                        self.add_scaled_products(&mut sums, [left, right], [a, b])
                    }
                    _ => {
                        self.add_products(&mut sums, &self.left_fragments(tiles[0], 0), tiles[1], 0)
                    }
                }
                sums
            })
        };
        if tiles.len() > 2 {
            return add(sums);
        }
        // Some GPUs keep few bits of a sum of FP8 products, so each tile's is added apart.
        added(sums, add(self.zeros()))
    }

    fn with_fma(&self, sums: Sums<'b>, left: SharedTile<'b>, right: SharedTile<'b>) -> Sums<'b> {
        let lanes = left.lanes();
        self.carry(
            sums,
            (self.cx.b.index(0), self.cx.b.index(left.depth), lanes),
            |mut sums, start| {
                let lefts = entries(left, self.rows, start);
                let rights = entries(right, self.columns, start);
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
            for (variable, sum) in variables.iter().flatten().zip_eq(sums.into_iter().flatten()) {
                variable.set(sum);
            }
        });
        read()
    }
}

pub(super) fn added<'b>(earlier: Sums<'b>, own: Sums<'b>) -> Sums<'b> {
    let rows = earlier.into_iter().zip(own);
    rows.map(|(sums, own)| sums.into_iter().zip(own).map(|(sum, own)| sum + own).collect())
        .collect()
}

/// For each entry of a share, a vector's worth of elements from `start` on.
fn entries<'b>(tile: SharedTile<'b>, share: Share<'b>, start: Val<'b>) -> Vec<Vec<Val<'b>>> {
    let lanes = tile.lanes() as usize;
    let run = share.run as usize;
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
