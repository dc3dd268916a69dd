//! The engine's warpgroup products. They read both operands where they lie, and run while the threads
//! go on.

use itertools::{Itertools, iproduct};
use opweld_ir::kernel::{BAND_BYTES, LeftMatrix, Pointer, Swizzled, Val, WARPGROUP};

use crate::schedule::gpu::product::engine::{Engine, Sums, added};
use crate::schedule::gpu::product::shared::SharedTile;

/// Those of one `wgmma`.
pub(in crate::schedule::gpu::product) const WARPGROUP_ROWS: i64 = 64;

/// A thread's sums in the instruction's order. A product may still be adding to them.
#[derive(Clone, Copy)]
pub(in crate::schedule::gpu::product) struct InFlight<'b>(pub(super) Val<'b>);

/// The row and the column of each of so many sums: two columns of each of two rows, and so on.
fn order(count: usize) -> impl Iterator<Item = (usize, usize)> {
    iproduct!(0..count / 4, 0..2, 0..2).map(|(pair, row, column)| (row, 2 * pair + column))
}

impl<'b> InFlight<'b> {
    /// For a product to add to.
    pub fn of(sums: &Sums<'b>) -> Self {
        let lanes = order(2 * sums[0].len()).map(|(row, column)| sums[row][column]);
        Self(Val::vector(&lanes.collect_vec()))
    }

    /// So many products that were started after its own may go on.
    pub fn awaited(self, later: usize) -> Sums<'b> {
        let vector = self.0.awaited(later);
        let mut sums = vec![Vec::new(); 2];
        for (lane, (row, _)) in order(vector.lanes()).enumerate() {
            sums[row].push(vector.lane(lane));
        }
        sums
    }
}

impl<'b> Engine<'_, 'b> {
    /// Starts the product of two tiles, added to any `earlier` sums.
    pub fn start(
        &self,
        earlier: Option<InFlight<'b>>,
        left: SharedTile<'b>,
        right: SharedTile<'b>,
    ) -> InFlight<'b> {
        self.start_steps(earlier, self.own_rows(left), right, self.steps(right))
    }

    /// The same, with a left operand of four words for each step.
    pub fn start_from_registers(
        &self,
        earlier: InFlight<'b>,
        words: Val<'b>,
        right: SharedTile<'b>,
    ) -> InFlight<'b> {
        self.start_steps(Some(earlier), LeftMatrix::Registers(words), right, self.steps(right))
    }

    /// Adds the product of a tile of FP8, whose sums are made apart. With scales, each block's are.
    pub fn add_codes(&self, sums: Sums<'b>, tiles: &[SharedTile<'b>]) -> Sums<'b> {
        let b = self.cx.b;
        let &[left, right, of_left, of_right] = tiles else {
            return added(sums, self.start(None, tiles[0], tiles[1]).awaited(0));
        };
        let steps = self.steps(right);
        self.carry(sums, (b.index(0), b.index(steps), 1), |mut sums, step| {
            let [left, right, of_left, of_right] =
                [left, right, of_left, of_right].map(|tile| tile.at_step(step, steps));
            let products = self.start_steps(None, self.own_rows(left), right, 1);
            let [of_rows, of_columns] = self.scales([of_left, of_right]);
            let products = products.awaited(0);
            for (row, column) in iproduct!(0..of_rows.len(), 0..of_columns.len()) {
                let scale = of_rows[row] * of_columns[column];
                sums[row][column] = products[row][column].mul_add(scale, sums[row][column]);
            }
            sums
        })
    }

    fn start_steps(
        &self,
        earlier: Option<InFlight<'b>>,
        left: LeftMatrix<'b>,
        right: SharedTile<'b>,
        steps: i64,
    ) -> InFlight<'b> {
        let b = self.cx.b;
        let shape = [self.tiling.columns as usize, steps as usize];
        let right = self.matrix(right, b.index(0));
        InFlight(b.start_product(self.mma(), shape, left, right, earlier.map(|sums| sums.0)))
    }

    fn own_rows(&self, tile: SharedTile<'b>) -> LeftMatrix<'b> {
        let top = self.cx.b.thread().floor_div(WARPGROUP) * WARPGROUP_ROWS;
        let (start, layout) = self.matrix(tile, top);
        LeftMatrix::Shared(start, layout)
    }

    /// A tile, from this row or column on.
    fn matrix(&self, tile: SharedTile<'b>, outer: Val<'b>) -> (Pointer<'b>, Swizzled) {
        let [lines, _] = tile.ordered([tile.outer, tile.depth]);
        let layout =
            Swizzled { is_transposed: !tile.is_along_depth, band_stride: lines * BAND_BYTES };
        (tile.at((outer, 0), (self.cx.b.index(0), 0)), layout)
    }
}
