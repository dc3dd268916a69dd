//! How the work of Winograd's forms is cut for the threads.
//!
//! Threads that share a block's panels would each transform its patches, and threads that share its
//! patches would each read the filters. So where blocks are few, the one kernel is launched three times,
//! and its steps pass their squares on in shared memory. The sums are the same either way.
//!
//! | Phase | A tile of work |
//! |---|---|
//! | transform | a patch |
//! | multiply | a point, a panel and a block of patches |
//! | finish | a patch and a few panels |

use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_runtime::plan::{PHASE, THREADS};

use super::{COLUMNS, Squares, Winograd};
use crate::schedule::cpu::contraction::blocking::{Block, ROWS, even_part};
use crate::schedule::cpu::pack::{Matrix, odd_stride};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::{Skeleton, Stage};

const TRANSFORM: i64 = 1;
const FINISH: i64 = 2;

/// The outputs that a tile of the last phase has: a few microseconds of work.
const FINISHED_COLUMNS: i64 = 128;

pub(super) struct Phases<'w> {
    winograd: &'w Winograd,
    /// One in the calls that take three launches, and otherwise zero.
    are_apart: Size,
    /// The patches in a block of the second phase.
    block_rows: Size,
    /// The panels in a tile of the third.
    finished_panels: i64,
}

/// What a tile of work does, and where. All are counted from its block's corner.
pub(super) struct Work<'b> {
    pub block: Block<'b>,
    /// How many patches it transforms, and the end of the rows of zeros after them.
    pub transformed: Val<'b>,
    pub padded: Val<'b>,
    /// Those at which it multiplies, and the panels that its thread reads of each.
    pub points: Range<'b>,
    pub streamed: Range<'b>,
    /// How many patches it finishes.
    pub finished: Val<'b>,
    pub inputs: Squares<'b>,
    pub sums: Squares<'b>,
    /// For each patch, one if it is guarded.
    pub flags: Pointer<'b>,
}

impl<'w> Phases<'w> {
    pub fn of(winograd: &'w Winograd) -> Self {
        let blocking = &winograd.blocking;
        let blocks = blocking.rows.ceil_div(ROWS).maximum(1);
        Self {
            winograd,
            // Squares that pass from core to core take twice as long, so a block for each thread is enough.
            are_apart: Size::symbol(THREADS).exceeds(blocking.fewest_blocks.maximum(1)),
            block_rows: even_part(&blocking.rows, &blocks, blocking.tile.rows).maximum(1),
            finished_panels: (FINISHED_COLUMNS / blocking.tile.columns()).max(1),
        }
    }

    fn points(&self) -> i64 {
        self.winograd.form.points().pow(2)
    }

    /// Those of the launch that multiplies, which may do all the work.
    pub fn product_tiles(&self) -> Size {
        let blocking = &self.winograd.blocking;
        let apart = blocking.rows.ceil_div(&self.block_rows) * &blocking.panels * self.points();
        self.either(apart, &blocking.row_blocks * &blocking.panel_blocks)
    }

    fn either(&self, apart: Size, together: Size) -> Size {
        &self.are_apart * (apart - &together) + together
    }

    /// That launch, between those of the other phases.
    pub fn stages(&self, product: Stage) -> Vec<Stage> {
        let blocking = &self.winograd.blocking;
        let product = Stage { shared_bytes: self.shared_bytes(), ..product };
        let other = |phase, tiles: Size| Stage {
            skeleton: Skeleton::Transform,
            phase,
            tiles: tiles * &self.are_apart,
            ..product.clone()
        };
        let transform = other(TRANSFORM, blocking.rows.clone());
        let finish = other(FINISH, &blocking.rows * blocking.panels.ceil_div(self.finished_panels));
        vec![transform, product, finish]
    }

    /// The channels at each point of a patch's inputs, and of its sums.
    fn lens(&self) -> [Size; 2] {
        let Winograd { blocking, extent, .. } = self.winograd;
        let tile = blocking.tile;
        let panels =
            self.either(blocking.panels.clone(), blocking.panels.minimum(COLUMNS / tile.columns()));
        [extent.channels.ceil_div(tile.lanes) * tile.lanes, panels * tile.columns()]
    }

    fn stride(&self, len: &Size) -> Size {
        odd_stride(&(len * self.points()), self.winograd.blocking.tile.lanes)
    }

    /// The patches, up to a whole register tile, and a row that a last vector may reach into.
    fn shared_rows(&self) -> Size {
        let blocking = &self.winograd.blocking;
        blocking.rows.ceil_div(blocking.tile.rows) * blocking.tile.rows + 1
    }

    /// The inputs, then the sums, then the flags.
    fn shared_bytes(&self) -> Size {
        let [inputs, sums] = self.lens().map(|len| self.stride(&len));
        let row_bytes = (inputs + sums) * size_of::<f32>() as i64 + size_of::<i64>() as i64;
        &self.are_apart * self.shared_rows() * row_bytes
    }

    pub fn work<'b>(&self, cx: &Emitter<'b>, number: Val<'b>) -> Work<'b> {
        let b = cx.b;
        let blocking = &self.winograd.blocking;
        let tile = blocking.tile;
        let are_apart = cx.size(&self.are_apart).ne(0);
        let phase = cx.size(&Size::symbol(PHASE));
        let does = |own: i64| !are_apart | phase.eq(own);

        let (apart, point) = self.block_apart(cx, phase, number);
        let together = blocking.block(cx, number);
        let either = |apart, together| are_apart.select(apart, together);
        let either_range = |a: Range<'b>, b: Range<'b>| (either(a.0, b.0), either(a.1, b.1));
        let block = Block {
            batch: b.index(0),
            first_row: either(apart.first_row, together.first_row),
            height: either(apart.height, together.height),
            panels: either_range(apart.panels, together.panels),
        };
        let points = either_range((point, point + 1), (b.index(0), b.index(self.points())));
        let end = block.first_row + block.height;
        let is_padded = does(TRANSFORM) & end.eq(cx.size(&blocking.rows));
        let (squares, flags) = self.memory(cx, &block);
        Work {
            transformed: does(TRANSFORM).select(block.height, 0),
            padded: is_padded.select(end.ceil_div(tile.rows) * tile.rows - block.first_row, 0),
            points: (points.0, does(0).select(points.1, 0)),
            streamed: either_range((b.index(0), cx.size(&blocking.panels)), together.panels),
            finished: does(FINISH).select(block.height, 0),
            inputs: squares[0],
            sums: squares[1],
            flags,
            block,
        }
    }

    /// That of a tile of any phase, and the point at which one of the second multiplies.
    fn block_apart<'b>(
        &self,
        cx: &Emitter<'b>,
        phase: Val<'b>,
        number: Val<'b>,
    ) -> (Block<'b>, Val<'b>) {
        let blocking = &self.winograd.blocking;
        let rows = cx.size(&blocking.rows);
        let panels = cx.size(&blocking.panels);
        let by_phase = |transform: Val<'b>, multiply: Val<'b>, finish: Val<'b>| {
            phase.eq(TRANSFORM).select(transform, phase.eq(FINISH).select(finish, multiply))
        };
        let one = cx.b.index(1);
        let height = by_phase(one, cx.size(&self.block_rows), one);
        let width = by_phase(panels, one, cx.b.index(self.finished_panels));
        let across = panels.ceil_div(width);
        let layers = by_phase(one, cx.b.index(self.points()), one);

        let first_panel = number.floor_mod(across) * width;
        let line = number.floor_div(across);
        let first_row = line.floor_div(layers) * height;
        let block = Block {
            batch: cx.b.index(0),
            first_row,
            height: (rows - first_row).min(height),
            panels: (first_panel, (first_panel + width).min(panels)),
        };
        (block, line.floor_mod(layers))
    }

    /// The block's inputs, sums and flags: in the thread's own memory, or among those of all blocks.
    fn memory<'b>(&self, cx: &Emitter<'b>, block: &Block<'b>) -> ([Squares<'b>; 2], Pointer<'b>) {
        let Winograd { blocking, form, .. } = self.winograd;
        let are_apart = cx.size(&self.are_apart).ne(0);
        let own_rows = self.either(0.into(), blocking.block_rows.clone());
        let mut shared = cx.shared(Scalar::F32);
        let mut squares = |len: &Size, column: Val<'b>| {
            let own = cx.matrix(Scalar::F32, &own_rows, len * self.points());
            let start =
                shared.at(block.first_row * own.stride + column).or_unless(are_apart, own.start);
            shared = shared.at(cx.size(&self.shared_rows()) * own.stride);
            Squares { rows: Matrix { start, ..own }, side: form.points(), len: cx.size(len) }
        };
        let [channels, outputs] = self.lens();
        let inputs = squares(&channels, cx.b.index(0));
        let sums = squares(&outputs, block.panels.0 * blocking.tile.columns());
        let own_flags = cx.scratch(Scalar::I64, own_rows);
        let flags = shared.cast(Scalar::I64).at(block.first_row).or_unless(are_apart, own_flags);
        ([inputs, sums], flags)
    }
}
