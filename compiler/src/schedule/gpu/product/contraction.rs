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

use opweld_ir::kernel::{Scalar, Val, WARPGROUP};
use opweld_ir::{DType, Size, Value};

use super::coded::Coded;
use super::engine::Tiling;
use super::epilogue::{self, Finished, Vectors};
use super::format::Format;
use super::gemv;
use super::hopper::{Roles, WARPGROUP_ROWS, fit_tensor_maps};
use super::pipeline::{DEPTH_BYTES, Job, Pipeline};
use super::staging::Operand;
use crate::analysis::copies::FEW_ROWS;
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

/// A warpgroup's large tile is as two of those, and its block has a multiprocessor to itself.
const LEAST_LARGE_TILES_ON_WARPGROUPS: i64 = 192;

/// The rows and columns that the tuner tries there. The defaults are first.
const LARGE_TILES: [[i64; 2]; 4] = [[128, 256], [128, 128], [64, 256], [128, 64]];
const MEDIUM_TILES: [[i64; 2]; 4] = [[64, 128], [64, 64], [128, 64], [128, 128]];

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
    /// For whatever sizes the others leave.
    Any,
}

impl Class {
    fn tiling(self, format: Format, are_regular: bool) -> Tiling {
        let tiling =
            |rows, columns, threads, warp_columns| Tiling { rows, columns, threads, warp_columns };
        match self {
            Self::Flat => tiling(16, 128, 128, 4),
            Self::Medium | Self::Any => tiling(64, 64, 128, 2),
            // A warp with 64 by 64 sums has no registers left for a prologue or for scales.
            Self::Large if format.mma.is_some() && format.bytes() > 1 && are_regular => {
                tiling(128, 128, 128, 2)
            }
            Self::Large => tiling(128, 128, 256, 4),
        }
    }

    /// Absent if this class is left to single warps.
    fn on_warpgroups(self, task: Task, product: &Product, roles: Roles) -> Option<(Tiling, Roles)> {
        let [rows, mut columns] = match self {
            Self::Flat | Self::Any => return None,
            Self::Medium => task.knobs.pick("medium_tile", 0, &MEDIUM_TILES),
            Self::Large => task.knobs.pick("large_tile", 0, &LARGE_TILES),
        };
        // FP8 has its sums twice, and a producer with work to do keeps its registers.
        let format = product.left.format;
        let is_fp8 = format.dtype.is_float() && format.bytes() == 1;
        let halvings = u32::from(is_fp8) + u32::from(roles.computes_operands());
        columns = columns.min(256 >> halvings);
        while columns > 64 && product.n.at_most(columns / 2) == 1 {
            columns /= 2;
        }
        let cluster = if roles.uses_only_tma() { task.knobs.get("cluster", 1, [2]) } else { 1 };
        let consumers = rows / WARPGROUP_ROWS;
        let tiling = Tiling { rows, columns, threads: consumers * WARPGROUP, warp_columns: 1 };
        Some((tiling, roles.with_consumers(consumers).with_cluster(cluster)))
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
    let Product { left, right, batch, m, k, n, parts, .. } = product;
    let count = batch * m * n;
    let [(left_axis, unit), (right_axis, _)] = [left, right].map(|operand| operand.alignment(task));
    let aligned = Aligned::of(
        task.body,
        &[(&left_axis, unit), (&right_axis, unit), (n, full_lanes(task.body, &count))],
    );

    let large_tiles = batch * m.ceil_div(128) * n.ceil_div(128) * parts;
    let fits_registers = Size::from(i64::from(left.format.bytes() <= 4));
    let has_warpgroups = task.machine.has_warpgroups() && left.format.mma.is_some();
    let least = if has_warpgroups { LEAST_LARGE_TILES_ON_WARPGROUPS } else { LEAST_LARGE_TILES };
    let least = task.knobs.get("least_large_tiles", least, [1, i64::from(i32::MAX)]);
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
    let fits = fit_tensor_maps(task, &[m, k, n]);
    for (class, condition) in [
        (Class::Flat, m.at_most(FEW_ROWS)),
        (Class::Large, is_large.minimum(&fits)),
        (Class::Medium, fits),
    ] {
        let task = aligned.task(task);
        variants.add(aligned.condition.minimum(condition), || {
            Product::of(task, value, coded).stage(task, class)
        });
    }
    variants.add(1.into(), || product.stage(task, Class::Any));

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
        let mut roles = Roles::of(task, &sources);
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
        if sources.len() > operands.len() {
            roles = roles.map(Roles::with_scales);
        }
        let pipeline = match roles.and_then(|roles| class.on_warpgroups(task, self, roles)) {
            Some((tiling, roles)) => Pipeline { sources, format, tiling, roles: Some(roles) },
            None => Pipeline { sources, format, tiling, roles: None },
        };
        let lanes = lanes_dividing(&self.n, full_lanes(task.body, &self.count()));
        let block = [pipeline.roles.map_or(tiling.threads, Roles::threads), pipeline.cluster()];
        let stage = task
            .clustered_stage(Skeleton::Contraction, block, lanes, |cx| self.emit(cx, &pipeline));
        let is_persistent = pipeline.roles.is_some();
        Stage { speedup: format.speedup(task.machine), is_persistent, ..stage }
    }

    fn emit<'b>(&self, cx: &Emitter<'b>, pipeline: &Pipeline) -> Size {
        let rows = pipeline.tiling.rows * pipeline.cluster();
        let columns = pipeline.tiling.columns;
        let down = self.m.ceil_div(rows);
        let across = self.n.ceil_div(columns);
        let layers = &self.batch * &self.parts;
        let count = &layers * &down * &across;
        let steps = self.k.ceil_div(DEPTH_BYTES / pipeline.format.bytes());
        let job = |number: Val<'b>| {
            let (layer, tile) = cx.split(number, &layers, &(&down * &across));
            let (matrix, part) = cx.split(layer, &self.batch, &self.parts);
            let [row, column] = banded(tile, cx.size(&down), cx.size(&across));
            let span = cx.size(&steps.ceil_div(&self.parts));
            let first = if self.parts == 1 { cx.b.index(0) } else { part * span };
            Job {
                matrix: cx.uniform(matrix, &self.batch),
                corner: [row * rows, column * columns],
                part,
                steps: (first, (first + span).min(cx.size(&steps))),
            }
        };
        pipeline.run(cx, &count, job, |engine, job, sums| {
            let tile = Finished { matrix: &job.matrix, m: &self.m, n: &self.n, corner: job.corner };
            epilogue::finish(engine, sums, &tile, |vectors| {
                self.finish(cx, job.part, self.with_tensor_scales(cx, vectors))
            });
        });
        count * pipeline.cluster()
    }

    fn with_tensor_scales<'b>(&self, cx: &Emitter<'b>, mut vectors: Vectors<'b>) -> Vectors<'b> {
        for coded in self.coded.into_iter().flatten().filter(|coded| !coded.format.is_mx()) {
            let scale = cx.point(None).at(coded.scales, Vec::new());
            let multiplier = block::multiplier(coded.format, None, Some(scale));
            for (sums, ..) in vectors.iter_mut() {
                *sums = *sums * multiplier;
            }
        }
        vectors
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
