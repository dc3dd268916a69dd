//! How a product is cut up: the schedule's parameters, as plain data.

use opweld_ir::Size;
use opweld_runtime::plan::THREADS;

use super::Product;
use crate::schedule::Task;
use crate::schedule::tile::Tile;

/// The most of the inner axis that is summed in registers at a time: a stretch.
const DEPTH: i64 = 512;

/// The most rows in a block.
const ROWS: i64 = 192;

/// The most columns in a block whose partial sums have to wait for the next stretch.
const COLUMNS: i64 = 576;

/// Small products are cut into this many tiles for each thread, so that a late thread matters less.
const TILES_PER_THREAD: i64 = 2;

pub(super) struct Blocking {
    pub tile: Tile,
    pub depth: i64,
    pub block_rows: Size,
    pub row_blocks: Size,
    pub panels: Size,
    pub panel_blocks: Size,
    /// The most panels in a block, if a sum may take more than one stretch.
    pub waiting_panels: Option<i64>,
}

/// The size of the fewest equal parts of `len`, each at most `most` and a multiple of `unit`.
fn even_part(len: &Size, most: i64, unit: i64) -> Size {
    len.ceil_div(len.ceil_div(most).maximum(1)).ceil_div(unit) * unit
}

impl Blocking {
    pub fn of(task: Task, product: &Product) -> Self {
        let (Product { batch, m, k, n, .. }, tile) = (product, least_padded_tile(task, product));
        let depth = even_part(&k.maximum(1), DEPTH, tile.lanes).as_constant().unwrap_or(DEPTH);
        let fitting_rows =
            task.machine.block_bytes as i64 / (depth * product.held().bytes() as i64);
        let block_rows = even_part(m, fitting_rows.min(ROWS) / tile.rows * tile.rows, tile.rows);
        let row_blocks = m.ceil_div(block_rows.maximum(1));

        let panels = n.ceil_div(tile.columns());
        let is_deep = k.as_constant().is_none_or(|k| k > depth);
        let waiting_panels = is_deep.then(|| COLUMNS / tile.columns());
        let for_cache = waiting_panels.map_or(1.into(), |most| panels.ceil_div(most));
        let for_threads =
            (Size::symbol(THREADS) * TILES_PER_THREAD).ceil_div((batch * &row_blocks).maximum(1));
        let panel_blocks = for_cache.maximum(for_threads).minimum(&panels);
        Self { tile, depth, block_rows, row_blocks, panels, panel_blocks, waiting_panels }
    }
}

/// The machine's best tile, unless another computes clearly less padding.
fn least_padded_tile(task: Task, product: &Product) -> Tile {
    let padded = |size: &Size, unit| {
        (size.maximum(1).ceil_div(unit) * unit).as_constant().unwrap_or(1) as f64
    };
    let work = |tile: Tile| padded(&product.n, tile.columns()) * padded(&product.m, tile.rows / 2);
    let tiles = task
        .machine
        .product_tiles
        .iter()
        .map(|&shape| Tile::new(shape, task.lanes(product.held())));
    tiles
        .reduce(|best, tile| if work(tile) < 0.95 * work(best) { tile } else { best })
        .expect("a machine has a tile")
}
