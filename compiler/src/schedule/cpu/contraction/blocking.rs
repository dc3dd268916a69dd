//! How a product is cut up: the schedule's parameters, as plain data.

use opweld_ir::Size;
use opweld_ir::kernel::{Dot, Pointer, Val};
use opweld_runtime::plan::{PRIVATE_CACHE, THREADS};

use super::Product;
use crate::schedule::Task;
use crate::schedule::cpu::tile::{Ahead, Tile};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;

/// The most rows in a block, BLIS's MC. Every register tile's height divides it.
pub(super) const ROWS: i64 = 192;

/// The most columns in a block whose partial sums have to wait for the next k-block. Every register
/// tile's width divides it, and those sums stay in the second-level cache.
const COLUMNS: i64 = 576;

/// Blocks of up to this many rows are cheap to pack again, so each thread gets two, and a thread
/// that is late matters less.
pub(super) const FEW_ROWS: i64 = 48;

pub(super) struct Blocking {
    pub tile: Tile,
    /// The most of the inner axis that is summed in registers at a time: a k-block.
    pub depth: i64,
    /// The rows of one matrix of the batch.
    pub rows: Size,
    /// The most in a block. Blocks differ by at most one register tile.
    pub block_rows: Size,
    pub row_blocks: Size,
    /// As many as the cache calls for, whatever the threads.
    pub fewest_blocks: Size,
    /// 1 if the rows do not fit in one block, and otherwise 0.
    pub is_tall: Size,
    pub panels: Size,
    pub panel_blocks: Size,
    /// The most panels in a block, if a sum may take more than one k-block.
    pub waiting_panels: Option<i64>,
}

/// How large a block may be.
pub(super) struct Limits {
    /// With the target's usual cache.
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
pub(super) fn even_part(len: &Size, parts: &Size, unit: i64) -> Size {
    len.ceil_div(parts).ceil_div(unit) * unit
}

/// The least multiple of `unit` that is at least `count`.
fn round_up(count: &Size, unit: &Size) -> Size {
    count.ceil_div(unit) * unit
}

/// Into how many to cut each of some `parts`, for about so many tiles. A few too many would take a
/// round of their own.
fn sharers(wanted: &Size, parts: &Size) -> Size {
    wanted.floor_div(parts).maximum(wanted.ceil_div(parts).minimum(2))
}

/// The `usual` rows of a block, scaled to the second-level cache of the machine that runs it.
fn rows_in_cache(task: Task, tile: Tile, usual: i64) -> Size {
    let scaled =
        (Size::symbol(PRIVATE_CACHE) * usual).floor_div(task.machine.cpu().usual_cache_bytes);
    let rows = scaled.maximum(usual / 2).minimum(usual.max(ROWS));
    rows.floor_div(tile.rows).maximum(1) * tile.rows
}

impl Blocking {
    pub fn of(task: Task, product: &Product) -> Self {
        let Product { batch, m, k, n, .. } = product;
        let lanes = task.lanes(product.held());
        let cpu = task.machine.cpu();
        let usual_depth = task.knobs.get("depth", cpu.block_depth, [128, 256, 384, 512, 768, 1024])
            * product.group();
        let block_bytes = task.knobs.get(
            "block_bytes",
            cpu.block_bytes,
            [64, 96, 144, 256, 384, 640].map(|kib| kib << 10),
        );

        // A sum a little longer than a k-block is better done whole than in two short halves.
        let (most_depth, block_bytes) = match k.as_constant() {
            Some(k) if k > usual_depth && 2 * k <= 3 * usual_depth => (k, block_bytes * 3 / 2),
            _ => (usual_depth, block_bytes),
        };
        let unit = product
            .coded
            .as_ref()
            .map_or(1, |coded| coded.block)
            .max(lanes as i64 * product.group());
        let k_blocks = k.ceil_div(most_depth).maximum(1);
        let depth = even_part(&k.maximum(1), &k_blocks, unit).as_constant().unwrap_or(usual_depth);

        let element_bytes = product.held().bytes() as i64 / product.group();
        let rows =
            task.knobs.get("rows", ROWS, [48, 96, 384]).min(block_bytes / (depth * element_bytes));
        let is_deep = k.as_constant().is_none_or(|k| k > depth);
        let columns = if is_deep {
            Some(task.knobs.get("columns", COLUMNS, [192, 1152, 2304]))
        } else {
            None
        };
        // Codes are decoded a whole panel at a time, which a narrow tile would not fill.
        let tile = if product.coded.is_some() {
            Tile::least_padded(task, lanes, m, n)
        } else if let (Some(Dot::SignedBytes), Some(shape)) = (product.dot, cpu.matrix_tile) {
            Tile::new(shape, lanes)
        } else {
            Tile::for_product(task, lanes, m, n)
        };
        Self::within(task, tile, [batch, m, n], Limits { rows, depth, columns, few_rows: FEW_ROWS })
    }

    /// Blocks as large as `limits` allow, in a number that gives each thread as many as any other.
    pub fn within(task: Task, tile: Tile, [batch, m, n]: [&Size; 3], limits: Limits) -> Self {
        let threads = Size::symbol(THREADS);

        // Rows that need several blocks anyway are cut for the threads that each matrix has. So are
        // any, where there are not two panels for each of those.
        let panels = n.ceil_div(tile.columns());
        let usual_rows = (limits.rows / tile.rows).max(1) * tile.rows;
        let is_tall = m.exceeds(usual_rows);
        let fewest_blocks = m.ceil_div(rows_in_cache(task, tile, usual_rows));
        let threads_per_matrix = threads.ceil_div(batch.maximum(1));
        let for_panels = sharers(&(&threads_per_matrix * 2), &panels.maximum(4));
        let row_sharers =
            (&is_tall * threads_per_matrix.minimum(&fewest_blocks)).maximum(for_panels).maximum(1);
        let row_blocks = round_up(&fewest_blocks, &row_sharers).minimum(m.ceil_div(tile.rows));
        let block_rows = even_part(m, &row_blocks.maximum(1), tile.rows);

        // The columns are cut for the cache, and for the threads that the rows leave without work.
        let waiting_panels = limits.columns.map(|columns| columns / tile.columns());
        let for_cache = waiting_panels.map_or(1.into(), |most| panels.ceil_div(most));
        let tiles_per_thread = Size::from(2) - block_rows.exceeds(limits.few_rows);
        let wanted = threads * tiles_per_thread;
        let blocks = (batch * &row_blocks).maximum(1);
        let panel_blocks = round_up(&for_cache, &sharers(&wanted, &blocks)).minimum(&panels);

        Self {
            tile,
            depth: limits.depth,
            rows: m.clone(),
            block_rows,
            row_blocks,
            fewest_blocks,
            is_tall,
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
        let Self { tile, rows, row_blocks, panels, panel_blocks, .. } = self;
        let [rows, row_blocks, panels, panel_blocks] =
            [rows, row_blocks, panels, panel_blocks].map(|size| cx.size(size));
        let down = number.floor_div(panel_blocks);
        let across = number.floor_mod(panel_blocks);
        let batch = down.floor_div(row_blocks);
        let row_tiles = rows.ceil_div(tile.rows);
        let start = |block: Val<'b>| (block * row_tiles).floor_div(row_blocks) * tile.rows;
        let top = start(down.floor_mod(row_blocks));
        let bottom = start(down.floor_mod(row_blocks) + 1).min(rows);
        let boundary = |block: Val<'b>| (block * panels).floor_div(panel_blocks);
        Block {
            batch,
            first_row: batch * rows + top,
            height: bottom - top,
            panels: (boundary(across), boundary(across + 1)),
        }
    }
}
