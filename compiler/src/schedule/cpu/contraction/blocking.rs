//! How a product is cut up: the schedule's parameters, as plain data.

use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_runtime::plan::THREADS;

use super::Product;
use crate::schedule::Task;
use crate::schedule::cpu::tile::{Ahead, Tile};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::target::Machine;

/// The most rows in a block.
const ROWS: i64 = 192;

/// The most columns in a block whose partial sums have to wait for the next stretch.
const COLUMNS: i64 = 576;

/// Blocks of up to this many rows are cheap to pack again, so each thread gets two, and a thread
/// that is late matters less.
const FEW_ROWS: i64 = 48;

pub(super) struct Blocking {
    pub tile: Tile,
    /// The most of the inner axis that is summed in registers at a time: a stretch.
    pub depth: i64,
    /// The rows of one matrix of the batch.
    pub rows: Size,
    pub block_rows: Size,
    pub row_blocks: Size,
    /// 1 if the rows do not fit in one block, and otherwise 0.
    pub is_tall: Size,
    pub panels: Size,
    pub panel_blocks: Size,
    /// The most panels in a block, if a sum may take more than one stretch.
    pub waiting_panels: Option<i64>,
}

/// How large a block may be.
pub(super) struct Limits {
    pub rows: i64,
    pub depth: i64,
    pub columns: Option<i64>,
    /// Blocks of up to so many rows are cut so that each thread gets two.
    pub few_rows: i64,
}

/// A tile of work.
pub(super) struct Block<'b> {
    pub batch: Val<'b>,
    /// Rows are numbered through the whole batch.
    pub first_row: Val<'b>,
    pub height: Val<'b>,
    pub panels: Range<'b>,
}

/// The least multiple of `unit` that covers `len` when taken `parts` times.
fn even_part(len: &Size, parts: &Size, unit: i64) -> Size {
    len.ceil_div(parts).ceil_div(unit) * unit
}

impl Blocking {
    pub fn of(task: Task, product: &Product) -> Self {
        let (Product { batch, m, k, n, .. }, lanes) = (product, task.lanes(product.held()) as i64);
        let Machine { stretch, block_bytes, .. } = *task.machine;
        let stretch = task.knobs.get("stretch", stretch, [128, 256, 384, 512, 768, 1024]);
        let block_bytes = task.knobs.get(
            "block_bytes",
            block_bytes,
            [64, 96, 144, 256, 384, 640].map(|kib| kib << 10),
        );
        let stretch = stretch * product.group();
        let element = product.held().bytes() as i64 / product.group();
        let unit =
            product.coded.as_ref().map_or(1, |coded| coded.block).max(lanes * product.group());
        // A sum a little longer than a stretch is better done whole than in two short halves.
        let (most_depth, block_bytes) = match k.as_constant() {
            Some(k) if k > stretch && 2 * k <= 3 * stretch => (k, block_bytes * 3 / 2),
            _ => (stretch, block_bytes),
        };
        let depth = even_part(&k.maximum(1), &k.ceil_div(most_depth).maximum(1), unit)
            .as_constant()
            .unwrap_or(stretch);
        let rows =
            (block_bytes / (depth * element)).min(task.knobs.get("rows", ROWS, [48, 96, 384]));
        let is_deep = k.as_constant().is_none_or(|k| k > depth);
        let columns = is_deep.then(|| task.knobs.get("columns", COLUMNS, [192, 1152, 2304]));
        Self::within(
            task,
            product.held(),
            [batch, m, n],
            Limits { rows, depth, columns, few_rows: FEW_ROWS },
        )
    }

    pub fn within(task: Task, held: Scalar, [batch, m, n]: [&Size; 3], limits: Limits) -> Self {
        let tile = least_padded_tile(task, task.lanes(held), m, n);
        let most_rows = (limits.rows / tile.rows).max(1) * tile.rows;

        // Each thread is to get the same number of tiles.
        let threads = Size::symbol(THREADS);
        let fewest = m.ceil_div(most_rows);
        let is_tall = (&fewest - 1).maximum(0).minimum(1);
        let sharing = (&is_tall * threads.ceil_div(batch.maximum(1)).minimum(&fewest)).maximum(1);
        let block_rows = even_part(m, &(fewest.ceil_div(&sharing) * sharing), tile.rows);
        let row_blocks = m.ceil_div(block_rows.maximum(1));

        let panels = n.ceil_div(tile.columns());
        let waiting_panels = limits.columns.map(|columns| columns / tile.columns());
        let for_cache = waiting_panels.map_or(1.into(), |most| panels.ceil_div(most));
        let per_thread = Size::from(limits.few_rows).floor_div(&block_rows).minimum(1) + 1;
        let sharing = (threads * per_thread).ceil_div((batch * &row_blocks).maximum(1));
        let panel_blocks = (for_cache.ceil_div(&sharing) * sharing).minimum(&panels);
        let (depth, rows) = (limits.depth, m.clone());
        Self {
            is_tall,
            tile,
            depth,
            rows,
            block_rows,
            row_blocks,
            panels,
            panel_blocks,
            waiting_panels,
        }
    }

    /// What the register tile at `row` of a block is to fetch of the `next` panel: its rows' share.
    pub fn ahead<'b>(
        &self,
        cx: &Emitter<'b>,
        block: &Block<'b>,
        row: Val<'b>,
        next: Option<(Pointer<'b>, Val<'b>)>,
    ) -> Ahead<'b, 'b> {
        let share = |(next, len): (Pointer<'b>, Val<'b>)| {
            let each = len.ceil_div(block.height);
            (next.at(each * row), each * (block.height - row).min(self.tile.rows))
        };
        Ahead {
            panel: next.map(share),
            sharers: cx.size(&self.block_rows).floor_div(self.tile.rows),
            meanwhile: None,
        }
    }

    pub fn block<'b>(&self, cx: &Emitter<'b>, number: Val<'b>) -> Block<'b> {
        let Self { rows, block_rows, row_blocks, panels, panel_blocks, .. } = self;
        let [rows, block_rows, row_blocks, panels, panel_blocks] =
            [rows, block_rows, row_blocks, panels, panel_blocks].map(|size| cx.size(size));
        let (down, across) = (number.floor_div(panel_blocks), number.floor_mod(panel_blocks));
        let (batch, top) = (down.floor_div(row_blocks), down.floor_mod(row_blocks) * block_rows);
        let boundary = |block: Val<'b>| (block * panels).floor_div(panel_blocks);
        Block {
            batch,
            first_row: batch * rows + top,
            height: (rows - top).min(block_rows),
            panels: (boundary(across), boundary(across + 1)),
        }
    }
}

/// The machine's best tile, unless another has clearly less padding. Padding columns are stored and
/// fetched as well as computed, so with few rows they count for more than padding rows.
fn least_padded_tile(task: Task, lanes: usize, m: &Size, n: &Size) -> Tile {
    let padded = |size: &Size, unit| {
        (size.maximum(1).ceil_div(unit) * unit).as_constant().unwrap_or(1) as f64
    };
    let work = |shape| {
        let tile = Tile::new(shape, lanes);
        let uses = padded(m, tile.rows / 2) + task.machine.rates.uses_per_fetch();
        padded(n, tile.columns()) * uses
    };
    let shapes = task.machine.product_tiles.iter().copied();
    let best =
        shapes.reduce(|best, shape| if work(shape) < 0.95 * work(best) { shape } else { best });
    Tile::tuned(task, best.expect("a machine has a tile"), lanes)
}
