//! The contraction skeleton: the tiles of a product, and the variants for its sizes.
//!
//! A sum that is long, or whose tiles are too few to fill a GPU, is cut into parts for blocks of
//! their own. A second launch adds the parts in order, in f64, and runs the epilogue.
//!
//! ```text
//! for each matrix, part of the sum, and tile of the result, in parallel:
//!     start fetching the first tiles of both operands to shared memory
//!     for each step along the inner axis:
//!         wait for its tiles; start fetching a later step's; multiply
//!     run the epilogue, or store the part's sums
//! ```

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{DType, Size, Value};

use super::coded::Coded;
use super::engine::Tiling;
use super::epilogue::{self, Finished, Vectors, Waiting};
use super::format::Format;
use super::gemv;
use super::pipeline::{DEPTH_BYTES, Pipeline};
use super::staging::Operand;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::quantized::block;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::map::elementwise;
use crate::schedule::gpu::variants::{Aligned, Variants};
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing};
use crate::schedule::gpu::{THREADS, WANTED_BLOCKS};
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task, batch_rank};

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
    fn tiling(self, format: Format, are_regular: bool) -> Tiling {
        let tiling =
            |rows, columns, threads, warp_columns| Tiling { rows, columns, threads, warp_columns };
        match self {
            Self::Flat => tiling(16, 128, 128, 4),
            Self::Medium => tiling(64, 64, 128, 2),
            // A warp with 64 by 64 sums has no registers left for a prologue or for scales.
            Self::Large if format.mma.is_some() && format.bytes() > 1 && are_regular => {
                tiling(128, 128, 128, 2)
            }
            Self::Large => tiling(128, 128, 256, 4),
        }
    }
}

/// A product of `batch` matrices of `m` by `k` with as many of `k` by `n`.
pub(super) struct Product {
    value: Value,
    pub left: Operand,
    pub right: Operand,
    /// Present if those are codes.
    coded: Option<[Coded; 2]>,
    pub batch: Size,
    m: Size,
    pub k: Size,
    pub n: Size,
    pub parts: Size,
}

pub(in crate::schedule::gpu) fn schedule(task: Task, value: Value) -> Schedule {
    let with_codes = Coded::operands(task, value);
    let (task, coded) = with_codes
        .as_ref()
        .map_or((task, None), |(body, coded)| (Task { body, ..task }, Some(*coded)));
    let product = &Product::of(task, value, coded);
    let Product { left, right, batch, m, n, parts, .. } = product;
    let count = batch * m * n;
    let [(left_axis, unit), (right_axis, _)] = [left, right].map(|operand| operand.alignment(task));
    let aligned = Aligned::of(
        task.body,
        &[(&left_axis, unit), (&right_axis, unit), (n, full_lanes(task.body, &count))],
    );

    let large_tiles = batch * m.ceil_div(128) * n.ceil_div(128) * parts;
    let fits_registers = Size::from(i64::from(left.format.bytes() <= 4));
    let least = task.knobs.get("least_large_tiles", LEAST_LARGE_TILES, [1, i64::from(i32::MAX)]);
    let is_large = m
        .minimum(n)
        .exceeds(64)
        .minimum(Size::from(least).at_most(large_tiles))
        .minimum(fits_registers);
    let mut variants = Variants::new();
    if task.decodes() && coded.is_none() && left.format.wide() == Scalar::F32 {
        let task = aligned.task(task);
        variants.add(aligned.condition.minimum(m.at_most(1)), || {
            gemv::stage(task, &Product::of(task, value, None))
        });
    }
    for (class, condition) in
        [(Class::Flat, m.at_most(16)), (Class::Large, is_large), (Class::Medium, 1.into())]
    {
        let task = aligned.task(task);
        variants.add(aligned.condition.minimum(condition), || {
            Product::of(task, value, coded).stage(task, class)
        });
    }
    variants.add(1.into(), || product.stage(task, Class::Medium));

    let mut schedule = Schedule::from(variants);
    let is_cut = parts.exceeds(1);
    if is_cut != 0 {
        schedule.stages.push(product.merge(task).only_if(&is_cut));
        schedule.panels = Some(PanelSource::Temporary(
            is_cut * parts * count * left.format.wide().bytes() as i64,
        ));
    }
    schedule
}

impl Product {
    fn of(task: Task, value: Value, coded: Option<[Coded; 2]>) -> Self {
        let body = task.body;
        let node = task.body.node(value);
        let (_, [k, n]) =
            body.ty(node.args[1]).shape.split_last_chunk().expect("the graph is canonical");
        let row_shape = &node.ty.shape[..node.ty.rank() - 1];
        let shared = batch_rank(body, value);
        let (batch_shape, row_shape) = row_shape.split_at(shared);
        let batch = Size::product(batch_shape);
        let m = Size::product(row_shape);

        let args = coded.map_or([node.args[0], node.args[1]], |coded| coded.map(|side| side.codes));
        let left = Operand {
            value: args[0],
            format: Format::of(task, &args),
            batch_shape: batch_shape.to_vec(),
            outer_shape: row_shape.to_vec(),
            depth: k.clone(),
            is_depth_last: true,
        };
        let mut right = Operand {
            value: args[1],
            outer_shape: vec![n.clone()],
            is_depth_last: false,
            ..left.clone()
        };
        right.batch_shape.resize(shared + row_shape.len() - 1, 1.into());

        let tiles = &batch * m.ceil_div(128) * n.ceil_div(128);
        let to_fill = Size::from(task.knobs.get("wanted_blocks", WANTED_BLOCKS, [1, 132, 528]))
            .floor_div(tiles)
            .minimum(k.floor_div(SHORTEST_PART));
        let parts = to_fill.maximum(k.ceil_div(LONGEST_PART)).maximum(1);
        Self { value, left, right, coded, batch, m, k: k.clone(), n: n.clone(), parts }
    }

    fn count(&self) -> Size {
        &self.batch * &self.m * &self.n
    }

    fn stage(&self, task: Task, class: Class) -> Stage {
        let operands = [&self.left, &self.right];
        let format = self.left.format;
        let mut sources = Vec::from(operands.map(|operand| operand.clone().source(task)));
        let tiling = class.tiling(format, sources.iter().all(|source| source.is_regular));
        let scales =
            Format::plain(if task.machine.gpu().scales_blocks() { DType::U8 } else { DType::F32 });
        for (side, coded) in self.coded.into_iter().flatten().enumerate() {
            let operand = operands[side];
            let is_along_depth = sources[side].is_along_depth;
            sources.extend(coded.format.block(None).map(|block| {
                Operand {
                    value: coded.scales,
                    format: scales,
                    depth: self.k.ceil_div(block),
                    ..operand.clone()
                }
                .scalar_source(is_along_depth)
            }));
        }
        let pipeline = Pipeline { sources, format, tiling };
        let lanes = lanes_dividing(&self.n, full_lanes(task.body, &self.count()));
        let stage = task
            .gpu_stage(Skeleton::Contraction, tiling.threads, lanes, |cx| self.emit(cx, &pipeline));
        Stage { speedup: format.speedup(task.machine), ..stage }
    }

    fn emit(&self, cx: &Emitter, pipeline: &Pipeline) -> Size {
        let Pipeline { tiling, format, .. } = pipeline;
        let down = self.m.ceil_div(tiling.rows);
        let across = self.n.ceil_div(tiling.columns);
        let (layer, tile) = cx.split(cx.tile(), &(&self.batch * &self.parts), &(&down * &across));
        let (matrix, part) = cx.split(layer, &self.batch, &self.parts);
        let matrix = &cx.uniform(matrix, &self.batch);
        let [row, column] = banded(tile, cx.size(&down), cx.size(&across));
        let corner = [row * tiling.rows, column * tiling.columns];

        let steps = self.k.ceil_div(DEPTH_BYTES / format.bytes());
        let span = cx.size(&steps.ceil_div(&self.parts));
        let first = if self.parts == 1 { cx.b.index(0) } else { part * span };
        let (engine, sums) =
            pipeline.run(cx, matrix, corner, (first, (first + span).min(cx.size(&steps))));
        let tile = Finished { matrix, m: &self.m, n: &self.n, corner };
        Waiting::new(cx, &engine, sums).each(cx, &tile, |mut vectors| {
            for coded in self.coded.into_iter().flatten().filter(|coded| !coded.format.is_mx()) {
                let scale = cx.point(None).at(coded.scales, Vec::new());
                let multiplier = block::multiplier(coded.format, None, Some(scale));
                for (sums, ..) in vectors.iter_mut() {
                    *sums = *sums * multiplier;
                }
            }
            self.finish(cx, part, vectors)
        });
        &self.batch * &self.parts * down * across
    }

    /// Runs the epilogue, or sets the sums aside if they are only a part.
    pub fn finish<'b>(&self, cx: &Emitter<'b>, part: Val<'b>, vectors: Vectors<'b>) {
        let set_aside = || {
            let place = cx.panels(self.left.format.wide()).at(part * cx.size(&self.count()));
            epilogue::set_aside(cx, place, &vectors)
        };
        cx.b.branch(
            cx.size(&self.parts).eq(1),
            || epilogue::store(cx, self.value, vectors.clone()),
            set_aside,
        );
    }

    fn merge(&self, task: Task) -> Stage {
        let count = self.count();
        let wide = self.left.format.wide();
        let dtype = task.body.ty(self.value).dtype;
        let exact = if wide.is_float() { Scalar::F64 } else { wide };
        let lanes = lanes_dividing(&self.n, full_lanes(task.body, &count));
        task.gpu_stage(Skeleton::Merge, THREADS, lanes, |cx| {
            elementwise(cx, &count, 1, |point, offset, is_wanted| {
                let total = cx.b.variable(cx.b.integer(exact, 0).splat(cx.lanes));
                cx.b.repeat(0, cx.size(&self.parts), 1, |part| {
                    let place = cx.panels(wide).at(cx.first_of(offset)).at(part * cx.size(&count));
                    total.set(total.get() + place.load_masked(cx.lanes, Some(is_wanted)).to(exact));
                });
                point.give(self.value, scalar::round(total.get(), dtype));
            })
        })
    }
}

/// The row and column of a tile, which are numbered down each column of a band of rows.
fn banded<'b>(tile: Val<'b>, down: Val<'b>, across: Val<'b>) -> [Val<'b>; 2] {
    let top = tile.unsigned_div(across * BAND) * BAND;
    let within = tile - top * across;
    let height = (down - top).min(BAND);
    let column = within.unsigned_div(height);
    [top + within - column * height, column]
}
