//! The contraction skeleton: a block multiplies one pair of tiles while the next ones arrive.
//!
//! A sum that is long, or whose tiles are too few to fill a GPU, is cut into parts for blocks of
//! their own. A second launch adds the parts in order, in f64, and runs the epilogue.

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{Size, Value};

use super::engine::{Engine, Tiling};
use super::epilogue::{Finished, Waiting};
use super::format::Format;
use super::staging::{Operand, Source};
use crate::schedule::emitter::Emitter;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::map::elementwise;
use crate::schedule::gpu::variants::{Aligned, Variants, at_most, exceeds};
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing};
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task, scalar};

/// A tile takes this much of each row of the left operand: one line of the cache.
const DEPTH_BYTES: i64 = 128;

/// Two blocks for each multiprocessor of an H100.
const WANTED_BLOCKS: i64 = 264;

/// With fewer large tiles than this, smaller ones do better.
const LEAST_LARGE_TILES: i64 = 64;

/// A part of a sum is at least long enough to pay for its launch, and never too long for f32.
const SHORTEST_PART: i64 = 512;
const LONGEST_PART: i64 = 16384;

/// Successive blocks go down so many rows of tiles, so that they share both operands in the cache.
const BAND: i64 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Class {
    /// For a few rows, which memory limits.
    Flat,
    Medium,
    Large,
}

impl Class {
    fn tiling(self, format: Format, are_copied: bool) -> Tiling {
        let tiling =
            |rows, columns, threads, warp_columns| Tiling { rows, columns, threads, warp_columns };
        match self {
            Self::Flat => tiling(16, 128, 128, 4),
            Self::Medium => tiling(64, 64, 128, 2),
            // A warp with 64 by 64 sums has no registers left for a prologue.
            Self::Large if format.mma.is_some() && are_copied => tiling(128, 128, 128, 2),
            Self::Large => tiling(128, 128, 256, 4),
        }
    }
}

/// A product of `batch` matrices of `m` by `k` with as many of `k` by `n`.
struct Product {
    value: Value,
    left: Operand,
    right: Operand,
    batch: Size,
    m: Size,
    k: Size,
    n: Size,
    parts: Size,
}

pub(in crate::schedule::gpu) fn schedule(task: Task, value: Value) -> Schedule {
    let product = &Product::of(task, value);
    let Product { left, right, batch, m, n, parts, .. } = product;
    let (count, [(left_axis, unit), (right_axis, _)]) =
        (batch * m * n, [left, right].map(|operand| operand.alignment(task)));
    let aligned = Aligned::of(
        task.body,
        &[(&left_axis, unit), (&right_axis, unit), (n, full_lanes(task.body, &count))],
    );

    let large_tiles = batch * m.ceil_div(128) * n.ceil_div(128) * parts;
    let fits_registers = Size::from(i64::from(left.format.bytes() <= 4));
    let is_large = exceeds(&m.minimum(n), 64)
        .minimum(at_most(&LEAST_LARGE_TILES.into(), large_tiles))
        .minimum(fits_registers);
    let mut variants = Variants::new();
    for (class, condition) in
        [(Class::Flat, at_most(m, 16)), (Class::Large, is_large), (Class::Medium, 1.into())]
    {
        let task = aligned.task(task);
        variants.add(aligned.condition.minimum(condition), || {
            Product::of(task, value).stage(task, class)
        });
    }
    variants.add(1.into(), || product.stage(task, Class::Medium));

    let (mut schedule, is_cut) = (Schedule::from(variants), exceeds(parts, 1));
    if is_cut != 0 {
        let merge = product.merge(task);
        schedule.stages.push(Stage { tiles: &merge.tiles * &is_cut, ..merge });
        schedule.panels = Some(PanelSource::Temporary(
            is_cut * parts * count * left.format.wide().bytes() as i64,
        ));
    }
    schedule
}

impl Product {
    fn of(task: Task, value: Value) -> Self {
        let (body, node) = (task.body, task.body.node(value));
        let (right_batch, [k, n]) =
            body.ty(node.args[1]).shape.split_last_chunk().expect("the graph is canonical");
        let row_shape = &node.ty.shape[..node.ty.rank() - 1];
        // Matrices that share their right operand are one tall matrix.
        let last_varying = right_batch.iter().rposition(|size| *size != 1);
        let shared = last_varying.map_or(0, |last| row_shape.len() - right_batch.len() + last);
        let (batch_shape, row_shape) = row_shape.split_at(shared);
        let (batch, m) = (Size::product(batch_shape), Size::product(row_shape));

        let left = Operand {
            value: node.args[0],
            format: Format::of(body, &node.args),
            batch_shape: batch_shape.to_vec(),
            outer_shape: row_shape.to_vec(),
            depth: k.clone(),
            is_depth_last: true,
        };
        let mut right = Operand {
            value: node.args[1],
            outer_shape: vec![n.clone()],
            is_depth_last: false,
            ..left.clone()
        };
        right.batch_shape.resize(shared + row_shape.len() - 1, 1.into());

        let tiles = &batch * m.ceil_div(128) * n.ceil_div(128);
        let to_fill =
            Size::from(WANTED_BLOCKS).floor_div(tiles).minimum(k.floor_div(SHORTEST_PART));
        let parts = to_fill.maximum(k.ceil_div(LONGEST_PART)).maximum(1);
        Self { value, left, right, batch, m, k: k.clone(), n: n.clone(), parts }
    }

    fn count(&self) -> Size {
        &self.batch * &self.m * &self.n
    }

    fn stage(&self, task: Task, class: Class) -> Stage {
        let sources = [&self.left, &self.right].map(|operand| operand.clone().source(task));
        let tiling = class.tiling(self.left.format, sources.iter().all(|source| source.is_copied));
        let lanes = lanes_dividing(&self.n, full_lanes(task.body, &self.count()));
        // Three large stages are all that the smallest shared memory holds.
        let stages = match class {
            _ if !sources.iter().any(|source| source.is_copied) => 2,
            Class::Large => 3,
            _ => 4,
        };
        task.gpu_stage(Skeleton::Contraction, tiling.threads, lanes, |cx| {
            self.emit(cx, &sources, tiling, stages)
        })
    }

    fn emit(&self, cx: &Emitter, sources: &[Source; 2], tiling: Tiling, stages: i64) -> Size {
        let (b, format) = (cx.b, self.left.format);
        let (down, across) = (self.m.ceil_div(tiling.rows), self.n.ceil_div(tiling.columns));
        let (layer, tile) = cx.split(cx.tile(), &(&self.batch * &self.parts), &(&down * &across));
        let (matrix, part) = cx.split(layer, &self.batch, &self.parts);
        let (matrix, [row, column]) =
            (&cx.uniform(matrix, &self.batch), banded(tile, cx.size(&down), cx.size(&across)));
        let corner = [row * tiling.rows, column * tiling.columns];

        let depth = DEPTH_BYTES / format.bytes();
        let steps = self.k.ceil_div(depth);
        let span = cx.size(&steps.ceil_div(&self.parts));
        let first = if self.parts == 1 { b.index(0) } else { part * span };
        let end = (first + span).min(cx.size(&steps));

        let tiles = [0, 1].map(|side| {
            sources[side].tile(cx, [[tiling.rows, tiling.columns][side], depth], stages)
        });
        let fetch = |step, stage| {
            let step: Val = step;
            // Past its end, a part reads nothing.
            let start = step.lt(end).select(step, cx.size(&steps)) * depth;
            let pending = [0, 1].map(|side| {
                sources[side].fetch(
                    cx,
                    tiling.threads,
                    tiles[side].stage(stage),
                    matrix,
                    [corner[side], start],
                )
            });
            b.commit_copies();
            pending
        };
        b.repeat(0, stages - 1, 1, |stage| {
            fetch(first + stage, stage).into_iter().for_each(|pending| pending.store())
        });

        let engine = Engine::new(cx, format, tiling, tiles);
        let (ready, free) = (b.variable(b.index(0)), b.variable(b.index(stages - 1)));
        let sums = engine.carry(engine.zeros(), (first, end, 1), |sums, step| {
            b.await_copies(stages as usize - 2);
            b.barrier();
            let (stage, pending) = (ready.get(), fetch(step + (stages - 1), free.get()));
            let sums = engine.multiply(sums, tiles[0].stage(stage), tiles[1].stage(stage));
            pending.into_iter().for_each(|pending| pending.store());
            free.set(stage);
            ready.set(stage.eq(stages - 1).select(b.index(0), stage + 1));
            sums
        });

        let (sums, tile) = (
            Waiting::new(cx, &engine, sums),
            &Finished { value: self.value, matrix, m: &self.m, n: &self.n, corner },
        );
        let set_aside = || {
            let place = cx.panels(format.wide()).at(part * cx.size(&self.count()));
            sums.each(cx, tile, |vectors| {
                for (sums, offset, is_wanted) in vectors {
                    place.at(cx.first_of(&offset)).store_masked(sums, Some(is_wanted));
                }
            })
        };
        b.branch(cx.size(&self.parts).eq(1), || sums.store(cx, tile), set_aside);
        &self.batch * &self.parts * down * across
    }

    fn merge(&self, task: Task) -> Stage {
        let (count, wide, dtype) =
            (self.count(), self.left.format.wide(), task.body.ty(self.value).dtype);
        let exact = if wide.is_float() { Scalar::F64 } else { wide };
        task.gpu_stage(
            Skeleton::Merge,
            THREADS,
            lanes_dividing(&self.n, full_lanes(task.body, &count)),
            |cx| {
                elementwise(cx, &count, |point, offset, is_wanted| {
                    let total = cx.b.variable(cx.b.integer(exact, 0).splat(cx.lanes));
                    cx.b.repeat(0, cx.size(&self.parts), 1, |part| {
                        let place =
                            cx.panels(wide).at(cx.first_of(offset)).at(part * cx.size(&count));
                        total.set(
                            total.get() + place.load_masked(cx.lanes, Some(is_wanted)).to(exact),
                        );
                    });
                    point.give(self.value, scalar::round(total.get(), dtype));
                })
            },
        )
    }
}

/// The row and column of a tile, which are numbered down each column of a band of rows.
fn banded<'b>(tile: Val<'b>, down: Val<'b>, across: Val<'b>) -> [Val<'b>; 2] {
    let top = tile.unsigned_div(across * BAND) * BAND;
    let (within, height) = (tile - top * across, (down - top).min(BAND));
    let column = within.unsigned_div(height);
    [top + within - column * height, column]
}
