//! The engine's tensor cores. A fragment is a warp's 16 rows or columns by 32 bytes of the depth.

use itertools::{Itertools, iproduct};
use opweld_ir::kernel::{GpuOp, MmaFormat, Scalar, Val, WARP};

use super::engine::{Engine, Share, Sums};
use super::shared::SharedTile;

/// The rows of one `mma.m16n8`.
const FRAGMENT: i64 = 16;

/// One instruction's part of a thread's sums.
#[derive(Clone, Copy)]
struct Patch {
    /// Which fragment of each operand, and which half of the right one.
    left: i64,
    right: i64,
    half: i64,
    rows: [usize; 2],
    columns: [usize; 2],
}

impl Patch {
    fn places(self) -> [(usize, usize); 4] {
        [(0, 0), (0, 1), (1, 0), (1, 1)]
            .map(|(down, across)| (self.rows[down], self.columns[across]))
    }
}

/// Bytes that lie across the depth are turned in pairs, which leaves a fragment's even rows or
/// columns in its first half and the odd ones in its second.
fn is_dealt(tile: SharedTile) -> bool {
    !tile.is_along_depth && tile.of.bytes() == 1
}

impl<'b> Share<'b> {
    /// A thread's rows, and its columns, of the `len` that its warp has from `origin` on.
    pub fn of_rows(tile: SharedTile<'b>, origin: Val<'b>, len: i64, lane: Val<'b>) -> Self {
        let run = if is_dealt(tile) { 2 } else { 1 };
        Self { origin, first: origin + (lane >> 2) * run, count: len / 8, run, stride: 8 * run }
    }

    pub fn of_columns(tile: SharedTile<'b>, origin: Val<'b>, len: i64, lane: Val<'b>) -> Self {
        let run = if is_dealt(tile) { 4 } else { 2 };
        Self { origin, first: origin + (lane & 3) * run, count: len / 4, run, stride: 4 * run }
    }
}

impl<'b> Engine<'_, 'b> {
    pub fn mma(&self) -> MmaFormat {
        self.format.mma.expect("only tensor cores have fragments")
    }

    fn lane(&self) -> Val<'b> {
        self.cx.b.thread() & (WARP - 1)
    }

    pub fn steps(&self, tile: SharedTile) -> i64 {
        tile.depth / (2 * tile.lanes())
    }

    pub fn left_fragments(&self, tile: SharedTile<'b>, step: i64) -> Vec<Val<'b>> {
        (0..self.rows.count / 2)
            .map(|number| self.fragment(tile, self.rows, number, step, true))
            .collect()
    }

    /// Adds one step's products. `lefts` may go on with further operands, for the same right one.
    pub fn add_products(
        &self,
        sums: &mut Sums<'b>,
        lefts: &[Val<'b>],
        right: SharedTile<'b>,
        step: i64,
    ) {
        self.each_patch(sums, right, step, |sums, patch, right| {
            let lefts =
                lefts.iter().skip(patch.left as usize).step_by(self.rows.count as usize / 2);
            lefts.fold(sums, |sums, &left| sums.plus_product(self.mma(), left, right))
        });
    }

    /// The same for the first step of MX codes, which is one block. Scales that are still bytes go to the
    /// instruction, and any others multiply its result.
    pub fn add_scaled_products(
        &self,
        sums: &mut Sums<'b>,
        [left, right]: [SharedTile<'b>; 2],
        scales: [SharedTile<'b>; 2],
    ) {
        let lefts = self.left_fragments(left, 0);
        let lane = self.lane();
        let zero = self.cx.b.index(0);
        let scale = |side: usize, outer| scales[side].at(outer, (zero, 0)).load(1);
        if scales[0].of == Scalar::I8 {
            // The first two threads of each four give the scales of their two rows.
            let own_row = self.rows.first + (lane & 1) * self.rows.position(1).1;
            let of_rows = (0..self.rows.count / 2)
                .map(|number| scale(0, (own_row, number * FRAGMENT)))
                .collect_vec();
            let (spacing, shift) = if is_dealt(right) { (2, 1) } else { (1, 8) };
            let own_column = self.columns.origin + (lane >> 2) * spacing;
            let halves = iproduct!(0..self.columns.count / 4, 0..2);
            let of_columns = halves
                .map(|(number, half)| scale(1, (own_column, number * FRAGMENT + half * shift)))
                .collect_vec();
            return self.each_patch(sums, right, 0, |sums, patch, right| {
                let scales = [
                    of_rows[patch.left as usize],
                    of_columns[(2 * patch.right + patch.half) as usize],
                ];
                sums.plus_scaled_product(self.mma(), [lefts[patch.left as usize], right], scales)
            });
        }
        let [of_rows, of_columns] = self.scales(scales);
        let nothing = self.cx.b.float(Scalar::F32, 0.0).splat(4);
        self.each_patch(sums, right, 0, |sums, patch, right| {
            let factors =
                Val::vector(&patch.places().map(|(row, column)| of_rows[row] * of_columns[column]));
            nothing
                .plus_product(self.mma(), lefts[patch.left as usize], right)
                .mul_add(factors, sums)
        });
    }

    /// Those of this thread's rows, and of its columns, for the first block.
    pub fn scales(&self, [left, right]: [SharedTile<'b>; 2]) -> [Vec<Val<'b>>; 2] {
        let first = (self.cx.b.index(0), 0);
        [(left, self.rows), (right, self.columns)].map(|(tile, share)| {
            share.positions().map(|outer| tile.at(outer, first).load(1)).collect()
        })
    }

    /// `update` gets a patch's four sums and its half of a right fragment.
    fn each_patch(
        &self,
        sums: &mut Sums<'b>,
        right: SharedTile<'b>,
        step: i64,
        update: impl Fn(Val<'b>, Patch, Val<'b>) -> Val<'b>,
    ) {
        for number in 0..self.columns.count / 4 {
            let both = self.fragment(right, self.columns, number, step, false);
            for (half, left) in iproduct!(0..2, 0..self.rows.count / 2) {
                let column = |entry| {
                    4 * number + if is_dealt(right) { 2 * entry + half } else { 2 * half + entry }
                };
                let rows = [0, 1].map(|entry| (2 * left + entry) as usize);
                let columns = [0, 1].map(|entry| column(entry) as usize);
                let patch = Patch { left, right: number, half, rows, columns };
                let before = Val::vector(&patch.places().map(|(row, column)| sums[row][column]));
                let after =
                    update(before, patch, both.shuffle(both, (2 * half as usize..).take(2)));
                for (lane, (row, column)) in patch.places().into_iter().enumerate() {
                    sums[row][column] = after.lane(lane);
                }
            }
        }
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
        let lane = self.lane();
        let half_step = tile.lanes();
        let outer = number * FRAGMENT;
        let depth = step * 2 * half_step;
        let low = (lane >> 3) & 1;
        let high = lane >> 4;
        let line = lane & 7;
        let each_matrix = |word: &dyn Fn(i64, i64) -> Val<'b>| {
            let words = [(0, 0), (1, 0), (0, 1), (1, 1)]
                .map(|(fast, slow)| if is_left { word(fast, slow) } else { word(slow, fast) });
            Val::vector(&words)
        };
        let words = match (tile.is_along_depth, tile.of.bytes()) {
            // No instruction turns words, so they are read one by one.
            (false, 4) => each_matrix(&|down, along| {
                let place = tile.at(
                    (share.origin + (lane >> 2), outer + 8 * down),
                    (lane & 3, depth + half_step * along),
                );
                place.load(1).bits(Scalar::I32)
            }),
            // A thread gets two lines of two columns from each matrix, and so four from a pair.
            (false, 1) => {
                let own = high * half_step + (line >> 1) * 4 + low * 2 + (line & 1);
                let pairs = tile.at((share.origin, outer), (own, depth)).load_matrices(true);
                each_matrix(&|down, along| {
                    let picks = if down == 0 { [0, 2, 4, 6] } else { [1, 3, 5, 7] };
                    pairs
                        .lane(2 * along as usize)
                        .pick_bytes(pairs.lane(2 * along as usize + 1), picks)
                })
            }
            _ => {
                let (down, along) = if is_left { (low, high) } else { (high, low) };
                let [own_outer, own_depth] = tile.ordered([line, self.cx.b.index(0)]);
                let place = tile.at(
                    (share.origin + down * 8 + own_outer, outer),
                    (along * half_step + own_depth, depth),
                );
                place.load_matrices(!tile.is_along_depth)
            }
        };
        if tile.is_unrounded {
            words.bits(Scalar::F32).on_gpu(GpuOp::ToTf32, Scalar::F32).bits(Scalar::I32)
        } else {
            words
        }
    }
}
