//! The contraction skeleton: matmul, with prologues on its operands and an epilogue on its result.
//!
//! A tile of work is a block of rows by a block of panels. The rows are packed into the
//! second-level cache, and each panel of the right operand streams past them while the next one is
//! fetched. How the work is cut never changes the order of a sum.

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, Op, Size, Value};
use opweld_runtime::plan::THREADS;

use super::emitter::Emitter;
use super::index::{broadcast, flatten};
use super::pack::{Matrix, Panels, Source};
use super::point::Point;
use super::sweep::Sweep;
use super::tile::{Operands, Tile};
use super::{PanelSource, Schedule, Skeleton, Task, scalar};

/// The most of the inner axis that is summed in registers at a time.
const DEPTH: i64 = 512;

/// The most rows in a block.
const ROWS: i64 = 192;

/// The most columns in a block whose partial sums have to wait for the next stretch of depth.
const COLUMNS: i64 = 576;

/// Small products are cut into this many tiles for each thread, so that a late thread matters less.
const TILES_PER_THREAD: i64 = 2;

/// A product of `batch` matrices of `m` by `k` with as many of `k` by `n`.
struct Product<'a> {
    value: Value,
    left: Value,
    right: Value,
    /// The result's leading axes, and those of the right operand.
    row_shape: &'a [Size],
    right_batch: &'a [Size],
    batch: Size,
    m: Size,
    k: Size,
    n: Size,
    /// What the sums are made in.
    wide: DType,
}

/// The schedule's parameters.
struct Blocking {
    tile: Tile,
    depth: i64,
    block_rows: Size,
    row_blocks: Size,
    panels: Size,
    panel_blocks: Size,
}

/// Where the panels of the right operand come from.
#[derive(Clone)]
enum Packing {
    /// The compiler packed them, in the operand's own dtype.
    Constant(DType),
    /// Each tile packs its own, which is best while there is one block of rows to use them on.
    /// When this size is 1 and not 0, a launch of its own has packed them all instead.
    Runtime { ahead: Size },
}

pub(super) fn schedule(task: Task, value: Value) -> Schedule {
    let product = Product::of(task, value);
    let (held, right) = (scalar::held_as(product.wide), task.body.node(product.right));
    let (lanes, blocking) = (task.lanes(held), Blocking::of(task, &product));
    let mut schedule = Schedule { stages: Vec::new(), panels: None };
    let packing = match right.op {
        Op::Input(position) if task.constants[position] => {
            schedule.panels = Some(PanelSource::Constant(
                position,
                Panels { width: blocking.tile.columns() as usize },
            ));
            Packing::Constant(right.ty.dtype)
        }
        _ => Packing::Runtime { ahead: (&blocking.row_blocks - 1).maximum(0).minimum(1) },
    };
    let nest = Nest { product, blocking, packing, lanes: lanes as i64 };
    if let Packing::Runtime { ahead } = &nest.packing
        && *ahead != 0
    {
        let panels = ahead * Size::product(nest.product.right_batch) * &nest.blocking.panels;
        schedule.panels =
            Some(PanelSource::Temporary(&panels * nest.panel_len() * held.bytes() as i64));
        schedule.stages.push(task.stage(Skeleton::Pack, lanes, |cx| {
            nest.pack_ahead(cx);
            panels
        }));
    }
    schedule.stages.push(task.stage(Skeleton::Contraction, lanes, |cx| nest.multiply(cx)));
    schedule
}

impl<'a> Product<'a> {
    fn of(task: Task<'a>, value: Value) -> Self {
        let (body, node) = (task.body, task.body.node(value));
        let (left, right) = (node.args[0], node.args[1]);
        let (right_batch, [k, n]) =
            body.ty(right).shape.split_last_chunk().expect("the graph is canonical");
        let row_shape = &node.ty.shape[..node.ty.rank() - 1];
        // Matrices that share their right operand are one tall matrix.
        let shared = right_batch
            .iter()
            .rposition(|size| *size != 1)
            .map_or(0, |last| row_shape.len() - right_batch.len() + last);
        let (batch, m) = (Size::product(&row_shape[..shared]), Size::product(&row_shape[shared..]));
        Self {
            value,
            left,
            right,
            row_shape,
            right_batch,
            batch,
            m,
            k: k.clone(),
            n: n.clone(),
            wide: node.ty.dtype.widened(),
        }
    }

    /// The index in the right operand's batch of the matrix that serves `batch`.
    fn right_matrix(&self, cx: &Emitter, batch: &Size) -> Vec<Size> {
        let index = cx.unflatten(&(batch * &self.m), self.row_shape);
        broadcast(&index[..index.len() - 1], self.right_batch)
    }
}

impl Blocking {
    fn of(task: Task, product: &Product) -> Self {
        let held = scalar::held_as(product.wide);
        let padded = |size: &Size, unit: i64| {
            size.as_constant()
                .map_or(1.0, |size| (size.max(1) as f64 / unit as f64).ceil() * unit as f64)
        };
        let waste =
            |tile: &Tile| padded(&product.n, tile.columns()) * padded(&product.m, tile.rows / 2);
        let mut tiles =
            task.machine.product_tiles.iter().map(|&shape| Tile::new(shape, task.lanes(held)));
        let first = tiles.next().expect("a machine has a tile");
        let tile = tiles
            .fold(first, |best, tile| if waste(&tile) < 0.95 * waste(&best) { tile } else { best });

        let even = |k: i64| {
            (k as u64)
                .div_ceil((k as u64).div_ceil(DEPTH as u64))
                .next_multiple_of(tile.lanes as u64) as i64
        };
        let depth = product.k.as_constant().map_or(DEPTH, |k| even(k.max(1)));
        let most_rows = (task.machine.block_bytes as i64 / (depth * held.bytes() as i64)).min(ROWS)
            / tile.rows
            * tile.rows;
        let block_rows =
            product.m.ceil_div(product.m.ceil_div(most_rows).maximum(1)).ceil_div(tile.rows)
                * tile.rows;
        let row_blocks = product.m.ceil_div(block_rows.maximum(1));

        let panels = product.n.ceil_div(tile.columns());
        let mut blocking =
            Self { tile, depth, block_rows, row_blocks, panels, panel_blocks: 1.into() };
        if !blocking.is_shallow(product) {
            blocking.panel_blocks = blocking.panels.ceil_div(COLUMNS / tile.columns());
        }
        let for_threads = (Size::symbol(THREADS) * TILES_PER_THREAD)
            .ceil_div((&product.batch * &blocking.row_blocks).maximum(1));
        blocking.panel_blocks =
            blocking.panel_blocks.maximum(for_threads).minimum(&blocking.panels);
        blocking
    }

    /// Whether one stretch of depth is the whole sum.
    fn is_shallow(&self, product: &Product) -> bool {
        product.k.as_constant().is_some_and(|k| k <= self.depth)
    }
}

struct Nest<'a> {
    product: Product<'a>,
    blocking: Blocking,
    packing: Packing,
    lanes: i64,
}

/// The part of a tile of work that one register tile computes.
struct Patch<'b> {
    /// The number of its first row, counted through the whole batch, and how many it has.
    row: Val<'b>,
    rows: Val<'b>,
    column: Val<'b>,
}

impl Nest<'_> {
    fn held(&self) -> Scalar {
        scalar::held_as(self.product.wide)
    }

    /// The elements in one whole panel of a packed operand.
    fn panel_len(&self) -> Size {
        let rows = match self.packing {
            Packing::Constant(_) => self.product.k.clone(),
            Packing::Runtime { .. } => self.product.k.ceil_div(self.lanes) * self.lanes,
        };
        rows * self.blocking.tile.columns()
    }

    fn pack_right<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Pointer<'b>,
        matrix: &[Size],
        stretch: (Val<'b>, Val<'b>),
        panel: Val<'b>,
    ) {
        let (Product { right, k, n, .. }, width) = (&self.product, self.blocking.tile.columns());
        let index = |_: &Emitter, row: &Size, column: &Size| {
            [matrix, &[row.clone(), column.clone()]].concat()
        };
        let source = Source { value: *right, rows: k, columns: n, index: &index };
        source.pack_panel(cx, to, stretch, &self.blocking.depth.into(), panel * width, width);
    }

    /// A tile is a panel. They are packed a few rows at a time, which reads the source in order.
    fn pack_ahead(&self, cx: &Emitter) {
        let (Product { right_batch, k, .. }, width) = (&self.product, self.blocking.tile.columns());
        let ((first, end), panels, k) = (cx.tiles(), cx.size(&self.blocking.panels), cx.size(k));
        cx.b.repeat(0, k, 2 * self.lanes, |start| {
            cx.b.repeat(first, end, 1, |tile| {
                let matrix = cx.unflatten(
                    &cx.uniform(tile.floor_div(panels), &Size::product(*right_batch)),
                    right_batch,
                );
                let to =
                    cx.panels(self.held()).at(tile * cx.size(&self.panel_len()) + start * width);
                self.pack_right(
                    cx,
                    to,
                    &matrix,
                    (start, (start + 2 * self.lanes).min(k)),
                    tile.floor_mod(panels),
                );
            });
        });
    }

    fn multiply(&self, cx: &Emitter) -> Size {
        let (product, Blocking { tile, depth, block_rows, row_blocks, panels, panel_blocks }) =
            (&self.product, &self.blocking);
        let (b, width, is_shallow) = (cx.b, tile.columns(), self.blocking.is_shallow(product));
        let (m, k, all_rows) =
            (cx.size(&product.m), cx.size(&product.k), &product.batch * &product.m);
        let packed_rows = cx.matrix(self.held(), block_rows, *depth);
        let all_sums = cx.scratch(
            self.held(),
            if is_shallow { tile.rows.into() } else { block_rows * (COLUMNS / width) } * width,
        );
        let index = |cx: &Emitter, row: &Size, column: &Size| {
            [cx.unflatten(row, product.row_shape), vec![column.clone()]].concat()
        };
        let left =
            Source { value: product.left, rows: &all_rows, columns: &product.k, index: &index };

        let (first, end) = cx.tiles();
        b.repeat(first, end, 1, |work| {
            let (row_block, panel_block) =
                (work.floor_div(cx.size(panel_blocks)), work.floor_mod(cx.size(panel_blocks)));
            let (batch, top) = (
                row_block.floor_div(cx.size(row_blocks)),
                row_block.floor_mod(cx.size(row_blocks)) * cx.size(block_rows),
            );
            let (first_row, height) = (batch * m + top, (m - top).min(cx.size(block_rows)));
            let [first_panel, end_panel] = [panel_block, panel_block + 1]
                .map(|block| (block * cx.size(panels)).floor_div(cx.size(panel_blocks)));
            let matrix = product.right_matrix(cx, &cx.uniform(batch, &product.batch));
            let row_tiles = height.ceil_div(tile.rows);

            // A sum over nothing still has to be written, so there is always a first stretch.
            b.repeat(0, k.max(1), *depth, |start| {
                let stop = (start + *depth).min(k);
                left.pack_rows(
                    cx,
                    packed_rows,
                    (first_row, first_row + height),
                    (start, stop),
                    row_tiles * tile.rows,
                );
                b.repeat(first_panel, end_panel, 1, |panel| {
                    let next = (panel + 1).lt(end_panel);
                    let next = (
                        next.select(panel + 1, first_panel),
                        next.select(start, stop.lt(k).select(stop, 0)),
                    );
                    let (right, right_dtype, ahead) =
                        self.panel(cx, &matrix, panel, (start, stop), next);
                    let share =
                        ((stop - start) * (width * right_dtype.bytes() as i64)).ceil_div(row_tiles);
                    b.repeat(0, row_tiles, 1, |row_tile| {
                        let row = row_tile * tile.rows;
                        let patch = Patch {
                            row: first_row + row,
                            rows: (height - row).min(tile.rows),
                            column: panel * width,
                        };
                        let sums = if is_shallow {
                            all_sums
                        } else {
                            all_sums.at(((panel - first_panel) * cx.size(block_rows) + row) * width)
                        };
                        let ahead =
                            ahead.map(|ahead| (ahead.cast(Scalar::I8).at(row_tile * share), share));
                        let operands = Operands {
                            left: packed_rows.from_row(row),
                            rows: patch.rows,
                            right,
                            right_dtype,
                            depth: stop - start,
                            ahead,
                        };
                        self.patch(
                            cx,
                            &patch,
                            operands,
                            Matrix { start: sums, stride: b.index(width) },
                            (start.eq(0), stop.eq(k)),
                        );
                    });
                });
            });
        });
        &product.batch * row_blocks * panel_blocks
    }

    /// A stretch of a panel, its dtype, and the stretch that will be wanted `next`.
    fn panel<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &[Size],
        panel: Val<'b>,
        stretch: (Val<'b>, Val<'b>),
        next: (Val<'b>, Val<'b>),
    ) -> (Pointer<'b>, DType, Option<Pointer<'b>>) {
        let (width, wide) = (self.blocking.tile.columns(), self.product.wide);
        let packed = |dtype, (panel, start): (Val<'b>, Val<'b>)| {
            let first =
                cx.size(&(flatten(matrix, self.product.right_batch) * &self.blocking.panels));
            cx.panels(scalar::stored_as(dtype))
                .at((first + panel) * cx.size(&self.panel_len()) + start * width)
        };
        match &self.packing {
            &Packing::Constant(dtype) => {
                (packed(dtype, (panel, stretch.0)), dtype, Some(packed(dtype, next)))
            }
            Packing::Runtime { ahead } => {
                let (own, is_ahead) =
                    (cx.scratch(self.held(), self.blocking.depth * width), cx.size(ahead).ne(0));
                cx.b.when(!is_ahead, || self.pack_right(cx, own, matrix, stretch, panel));
                let choose = |place| packed(wide, place).or_unless(is_ahead, own);
                if *ahead == 0 {
                    (own, wide, None)
                } else {
                    (choose((panel, stretch.0)), wide, Some(choose(next)))
                }
            }
        }
    }

    /// Adds one stretch to the patch's sums, and runs the epilogue after the last.
    fn patch<'b>(
        &self,
        cx: &Emitter<'b>,
        patch: &Patch<'b>,
        operands: Operands<'b>,
        sums: Matrix<'b>,
        (is_first, is_last): (Val<'b>, Val<'b>),
    ) {
        let zero = cx.b.integer(self.held(), 0);
        cx.b.when(is_last, || self.epilogue(cx, patch, |point, _, _| (point.prefetching(), zero)));
        self.blocking.tile.multiply(
            cx,
            operands,
            self.product.m.as_constant(),
            |row, column, sum| {
                let (place, is_later) = (sums.row(row).at(column), !is_first);
                place.store(if is_later.as_integer() == Some(0) {
                    sum
                } else {
                    sum + place.load_masked(cx.lanes, Some(is_later))
                });
            },
        );
        cx.b.when(is_last, || {
            self.epilogue(cx, patch, |point, row, column| {
                (point, sums.row(row).at(column).load(cx.lanes))
            });
        });
    }

    fn epilogue<'e, 'b>(
        &self,
        cx: &'e Emitter<'b>,
        patch: &Patch<'b>,
        sum: impl Fn(Point<'e, 'b>, Val<'b>, Val<'b>) -> (Point<'e, 'b>, Val<'b>),
    ) {
        let Product { value, batch, m, n, .. } = &self.product;
        let end = (patch.column + self.blocking.tile.columns()).min(cx.size(n));
        cx.b.repeat(0, patch.rows, 1, |row| {
            let before = cx.uniform(patch.row + row, &(batch * m)) * n;
            Sweep::plain(n).over(cx, patch.column, end, |step| {
                let (mut point, sum) = sum(cx.point(step.tail), row, step.first - patch.column);
                point.give(*value, scalar::round(sum, cx.body.ty(*value).dtype));
                (0..cx.body.outputs().len())
                    .for_each(|result| point.store(result, &(&before + &step.index), None));
            });
        });
    }
}
