//! A stencil with the channels first, whose lanes lie along a line.
//!
//! A line is copied as one array for each phase of its stride, so that every tap is a plain load.
//!
//! ```text
//! for each tile (a plane, a band of lines, a strip of them):
//!     copy the weights, and the lines of the image
//!     for each four lines of the band:
//!         for each vector of windows, and each column of taps: reduce all four in registers
//!         for each of those lines: run the epilogue
//! ```

use itertools::{Itertools, chain};
use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_runtime::plan::THREADS;

use super::Stencil;
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;

/// The most windows across a strip. A band of a few such lines stays in the first-level cache.
const STRIP: i64 = 512;
/// The entries of the image in a band: 24 KB of that cache.
const BAND_ENTRIES: i64 = 6 << 10;
/// The lines that are reduced together, which is enough sums to hide an FMA's latency.
const ABREAST: i64 = 4;
/// Up to so many columns of taps are unrolled, as a 7x7 window has.
const MOST_UNROLLED: i64 = 7;

/// What a tile covers, and its memory.
struct Tile<'b> {
    plane: Size,
    lines: Range<'b>,
    columns: Range<'b>,
    /// A row for each phase of each line of the image.
    copy: Matrix<'b>,
    weights: Pointer<'b>,
    totals: Matrix<'b>,
}

impl Stencil<'_> {
    /// The phases of the stride that any tap is in.
    fn phases(&self) -> i64 {
        self.across.stride.min(self.across.reach())
    }

    fn abreast(&self) -> i64 {
        self.height.as_constant().map_or(ABREAST, |height| height.clamp(1, ABREAST))
    }

    /// Gives the number of tiles.
    pub(super) fn by_planes(&self, cx: &Emitter) -> Size {
        let Self { down, across, height, width, .. } = self;
        let lanes = cx.lanes as i64;
        let abreast = self.abreast();
        let planes = Size::product(self.leading(cx));
        let strip = width.as_constant().map_or(STRIP, |width| width.clamp(1, STRIP));
        let line_len = strip + lanes + (across.reach() - 1) / across.stride;
        let lines_in_budget = BAND_ENTRIES / (line_len * self.phases() * down.stride);
        let most_lines = (lines_in_budget / abreast).max(1) * abreast;
        let for_threads = Size::symbol(THREADS).ceil_div(planes.maximum(1));
        let bands = height.ceil_div(most_lines).maximum(for_threads).maximum(1);
        let band = height.ceil_div(bands).ceil_div(abreast).maximum(1) * abreast;
        let grid = [planes, height.ceil_div(&band), width.ceil_div(strip)];

        let rows = down
            .span(height.ceil_div(abreast).minimum(most_lines / abreast).maximum(1) * abreast)
            * self.phases();
        let copy = cx.matrix(Scalar::F32, &rows, line_len);
        // Windows past a tile's end read whatever is there, which could be slow subnormals.
        cx.clear(copy.start, cx.size(&rows) * copy.stride, Scalar::F32);
        let weights = cx.scratch(Scalar::F32, down.taps * across.taps);
        let totals = cx.matrix(Scalar::F32, abreast, strip);

        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let index = cx.unflatten(&cx.uniform(number, &Size::product(&grid)), &grid);
            let range = |axis: usize, part: &Size, len: &Size| {
                let start = cx.size(&index[axis]) * cx.size(part);
                (start, (start + cx.size(part)).min(cx.size(len)))
            };
            let plane = cx.uniform(cx.size(&index[0]), &grid[0]);
            let tile = Tile {
                plane,
                lines: range(1, &band, height),
                columns: range(2, &strip.into(), width),
                copy,
                weights,
                totals,
            };
            self.copy_plane_weights(cx, &tile);
            self.copy_band(cx, &tile);
            cx.b.repeat(tile.lines.0, tile.lines.1, abreast, |top| {
                cx.b.repeat(0, tile.columns.1 - tile.columns.0, lanes, |column| {
                    self.reduce_lines(cx, &tile, top - tile.lines.0, column)
                });
                cx.b.repeat(top, (top + abreast).min(tile.lines.1), 1, |line| {
                    self.finish_line(cx, &tile, line, totals.row(line - top))
                });
            });
        });
        Size::product(&grid)
    }

    fn copy_plane_weights<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>) {
        let Some(filters) = self.filters else { return };
        let taps = self.windows.taps();
        let groups = &self.windows.groups;
        let channel = cx.uniform(cx.size(&tile.plane).floor_mod(cx.size(groups)), groups);
        cx.b.repeat(0, cx.size(&taps), 1, |tap| {
            let weight =
                cx.point(None).at_offset(filters, &(channel * &taps + cx.uniform(tap, &taps)));
            tile.weights.at(tap).store(weight.lane(0));
        });
    }

    fn copy_band<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>) {
        let Self { down, across, .. } = self;
        let plane = cx.unflatten(&tile.plane, self.leading(cx));
        let top = tile.lines.0 * down.stride;
        let bottom = (tile.lines.1 - 1) * down.stride + down.reach();
        let (left, right) = tile.columns;
        cx.b.repeat(top, bottom, 1, |line| {
            let line_index = chain(plane, self.line(cx, line)).collect_vec();
            cx.b.repeat(0, self.phases(), 1, |phase| {
                let to = tile.copy.row((line - top) * self.phases() + phase).at(-left);
                let end = right + (cx.b.index(across.reach() - 1) - phase).floor_div(across.stride);
                let phase = cx.uniform(phase, &self.phases().into());
                let most = self.source_width().ceil_div(across.stride);
                Sweep::ragged(&most).over(cx, left, end, |step| {
                    let index = [&line_index[..], &[step.index * across.stride + &phase]].concat();
                    to.at(step.first)
                        .store(cx.point(step.tail).at(self.image, index).splat(cx.lanes));
                });
            });
        });
    }

    /// Leaves the totals of a vector of windows in several lines. Both are counted from the tile's first.
    fn reduce_lines<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, top: Val<'b>, column: Val<'b>) {
        let Self { down, across, .. } = self;
        let reducer = self.reducer(cx);
        let totals = (0..self.abreast())
            .map(|_| cx.b.variable(reducer.identity.splat(cx.lanes)))
            .collect_vec();
        // For each line of the image, the windows that have it and the tap that it is in each.
        let uses = (0..self.abreast()).cartesian_product(0..down.taps);
        let lines =
            uses.into_group_map_by(|(window, tap)| window * down.stride + tap * down.dilation);
        let corner = tile.copy.row(top * down.stride * self.phases()).at(column);

        let take_column = |tap: Val<'b>| {
            let offset = tap * across.dilation;
            let from = corner.at(offset.floor_mod(across.stride) * tile.copy.stride
                + offset.floor_div(across.stride));
            let weight = |row: i64| tile.weights.at(tap + row * across.taps).load(1);
            let weights = self.filters.map(|_| (0..down.taps).map(weight).collect_vec());
            for (&line, uses) in lines.iter().sorted() {
                let x = from.at(tile.copy.stride * (line * self.phases())).load(cx.lanes);
                for &(window, row) in uses {
                    let total = totals[window as usize];
                    total.set(match &weights {
                        Some(weights) => x.mul_add(weights[row as usize], total.get()),
                        None => reducer.combine(total.get(), x),
                    });
                }
            }
        };
        if across.taps <= MOST_UNROLLED {
            for tap in 0..across.taps {
                take_column(cx.b.index(tap));
            }
        } else {
            cx.b.repeat(0, across.taps, 1, take_column);
        }
        for (line, total) in (0_i64..).zip(&totals) {
            tile.totals.row(line).at(column).store(total.get());
        }
    }

    fn finish_line<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: &Tile<'b>,
        line: Val<'b>,
        totals: Pointer<'b>,
    ) {
        let reducer = self.reducer(cx);
        let before = (&tile.plane * &self.height + cx.uniform(line, &self.height)) * self.width;
        let (left, right) = tile.columns;
        Sweep::plain(self.width).over(cx, left, right, |step| {
            let mut point = cx.point(step.tail);
            point.give(self.result, reducer.finish(totals.at(step.first - left).load(cx.lanes)));
            point.store_all(&(&before + &step.index));
        });
    }
}
