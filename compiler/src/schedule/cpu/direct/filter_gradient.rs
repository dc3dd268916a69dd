//! The gradient of a convolution's filters, from the same bands of the image as a direct convolution.
//!
//! Each entry of a filter sums over all places. A register tile has a row for each of a few entries that
//! lie side by side in the band, and a column for each output, so no window is ever copied.
//!
//! ```text
//! for each tile of work (a group, a block of panels, a part of all images' bands):
//!     for each band of the part:
//!         copy it, with its pad and its prologue
//!         for each panel:
//!             copy its columns of dy
//!             for each run of neighbouring entries of a filter, and each register tile of those:
//!                 for each place of the band: FMAs
//!                 add to the part's sums
//! a second launch adds up the parts in f64, turns the sums, and runs the epilogue
//! ```

use itertools::{Itertools, chain, izip};
use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val};

use super::band::Band;
use super::{Direct, ceil_div};
use crate::analysis::windows::BAND_PLACES;
use crate::schedule::cpu::axis::{each_place, known};
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::tile::{Run, Tile};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::scalar;
use crate::schedule::{PanelSource, Schedule, Skeleton, Task};

/// The tiles of work that there are to be, for a large machine.
const WANTED_TILES: i64 = 64;
/// A part has so many places or more, so that adding up the parts is a few percent of the work.
const LEAST_PART: i64 = 1024;

struct Gradient<'a> {
    direct: Direct<'a>,
    /// Of one filter.
    entries: i64,
    /// The images, and the bands along each axis.
    grid: Vec<Size>,
    /// They change the sums, so they do not depend on the threads.
    parts: Size,
}

pub(super) fn schedule(task: Task, mut direct: Direct) -> Schedule {
    let mut room = BAND_PLACES;
    for axis in direct.axes.iter_mut().rev() {
        let len = axis.output.as_constant().unwrap_or(axis.most_places).max(1);
        axis.most_places = ceil_div(len, ceil_div(len, axis.most_places.min(room)));
        room = (room / axis.most_places).max(1);
    }
    let windows = direct.windows;
    let bands = direct.axes.iter().map(|axis| axis.output.ceil_div(axis.most_places));
    let grid = chain([windows.images.clone()], bands).collect_vec();
    let places = &windows.images * windows.outputs_per_image();
    let parts = Size::from(WANTED_TILES)
        .ceil_div(direct.filter_blocks())
        .minimum(places.floor_div(LEAST_PART))
        .minimum(Size::product(&grid))
        .maximum(1);
    let entries = known(&windows.taps()) * direct.channels;
    let gradient = Gradient { direct, entries, grid, parts };

    let lanes = task.lanes(Scalar::F32);
    let bytes = &gradient.parts * gradient.part_len() * size_of::<f32>() as i64;
    Schedule {
        stages: vec![
            task.stage(Skeleton::Contraction, lanes, |cx| gradient.emit(cx)),
            task.stage(Skeleton::Merge, lanes, |cx| gradient.merge(cx)),
        ],
        panels: Some(PanelSource::Temporary(bytes)),
    }
}

impl Gradient<'_> {
    /// A part's sums: a panel after another, each with a row for each entry of a filter.
    fn part_len(&self) -> Size {
        &self.direct.windows.groups * self.direct.panels() * self.direct.panel_len()
    }

    fn sums<'b>(
        &self,
        cx: &Emitter<'b>,
        part: Val<'b>,
        group: Val<'b>,
        panel: Val<'b>,
    ) -> Matrix<'b> {
        let before = (group * self.direct.panels() + panel) * self.direct.panel_len();
        Matrix {
            start: cx.panels(Scalar::F32).at(part * cx.size(&self.part_len()) + before),
            stride: cx.b.index(self.direct.tile.columns()),
        }
    }

    /// Gives the number of tiles.
    fn emit(&self, cx: &Emitter) -> Size {
        let direct = &self.direct;
        let band = Band::new(cx, direct);
        let dy = cx.scratch(Scalar::F32, BAND_PLACES * direct.tile.columns());
        let all_bands = Size::product(&self.grid);
        let parts = cx.size(&self.parts);
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let part = number.floor_mod(parts);
            let (group, panels) = direct.filter_block(number.floor_div(parts));
            let len = (panels.1 - panels.0) * direct.panel_len();
            cx.clear(self.sums(cx, part, group, panels.0).start, len, Scalar::F32);

            let [start, stop] =
                [part, part + 1].map(|part| (part * cx.size(&all_bands)).floor_div(parts));
            cx.b.repeat(start, stop, 1, |number| {
                let index = cx.unflatten(&cx.uniform(number, &all_bands), &self.grid);
                let image = cx.uniform(cx.size(&index[0]), &direct.windows.images);
                let mut places = Vec::new();
                let mut sources = Vec::new();
                for (axis, number) in direct.axes.iter().zip(&index[1..]) {
                    let start = cx.size(number) * axis.most_places;
                    let range = (start, (start + axis.most_places).min(cx.size(&axis.output)));
                    places.push(range);
                    sources.push(axis.sources(cx, range));
                }
                band.copy(cx, direct, &image, group, &sources);
                cx.b.repeat(panels.0, panels.1, 1, |panel| {
                    self.copy_dy(cx, dy, &image, &places, [group, panel]);
                    self.add_band(cx, &band, dy, &places, self.sums(cx, part, group, panel));
                });
            });
        });
        direct.filter_blocks() * &self.parts
    }

    /// The row of the copy of dy that a place has. `offsets` are from the band's corner.
    fn row_of<'b>(&self, cx: &Emitter<'b>, dy: Pointer<'b>, offsets: &[Val<'b>]) -> Pointer<'b> {
        let axes = offsets.iter().zip(&self.direct.axes);
        let row = axes.fold(cx.b.index(0), |row, (&offset, axis)| row * axis.most_places + offset);
        dy.at(row * self.direct.tile.columns())
    }

    /// Each row ends in zeros, past the group's last output.
    fn copy_dy<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Pointer<'b>,
        image: &Size,
        places: &[Range<'b>],
        [group, panel]: [Val<'b>; 2],
    ) {
        let Direct { filters: dy, outputs, tile, axes, windows, .. } = &self.direct;
        let all_outputs = &windows.groups * *outputs;
        each_place(cx, places, Vec::new(), &|place| {
            let offsets = izip!(place, places).map(|(&own, range)| own - range.0).collect_vec();
            let to = self.row_of(cx, to, &offsets);
            let place = izip!(place, axes).map(|(&own, axis)| cx.uniform(own, &axis.output));
            let before = chain([image.clone()], place).collect_vec();
            for within in (0..tile.columns()).step_by(cx.lanes) {
                let column = panel * tile.columns() + within;
                let output = cx.consecutive(group * *outputs + column, &all_outputs);
                let index = [&before[..], &[output]].concat();
                if outputs % tile.columns() == 0 {
                    to.at(within).store(cx.point(None).at(*dy, index).splat(cx.lanes));
                    continue;
                }
                let is_wanted = cx.first_lanes(cx.b.index(*outputs) - column);
                let entries = cx.point(None).only_where(is_wanted).at(*dy, index);
                to.at(within).store(is_wanted.select(entries, 0.0));
            }
        });
    }

    /// Adds one band's terms to the `sums` of one panel.
    fn add_band<'b>(
        &self,
        cx: &Emitter<'b>,
        band: &Band<'b>,
        dy: Pointer<'b>,
        places: &[Range<'b>],
        sums: Matrix<'b>,
    ) {
        let Direct { axes, channels, tile, windows, .. } = &self.direct;
        let across = axes.len() - 1;
        // The taps of a line are one run, unless something lies between them.
        let is_joined = band.pitches[across] * windows.slides[across].dilation == *channels;
        let joined_taps = if is_joined { axes[across].taps } else { 1 };
        let run_len = joined_taps * channels;
        let tile = Tile { rows: ceil_div(run_len, ceil_div(run_len, tile.rows)), ..*tile };
        let lens = places.iter().map(|&(start, end)| (cx.b.index(0), end - start)).collect_vec();
        let taps = windows.slides.iter().map(|slide| slide.taps.clone()).collect_vec();

        cx.b.repeat(0, known(&windows.taps()), joined_taps, |tap| {
            let index = cx.unflatten(&cx.uniform(tap, &windows.taps()), &taps);
            let mut corner = band.start;
            for (tap, slide, pitch) in izip!(&index, &windows.slides, &band.pitches) {
                corner = corner.at(cx.size(tap) * (slide.dilation * pitch));
            }
            cx.b.repeat(0, run_len, tile.rows, |entry| {
                let run_of_line = |line: &[Val<'b>]| {
                    let mut start = corner.at(entry);
                    for (&offset, axis, pitch) in izip!(line, axes, &band.pitches) {
                        start = start.at(offset * (axis.advance() * pitch));
                    }
                    Run {
                        left: Matrix { start, stride: cx.b.index(1) },
                        step: axes[across].advance() * band.pitches[across],
                        right: self.row_of(cx, dy, &[line, &[cx.b.index(0)]].concat()),
                        depth: lens[across].1,
                    }
                };
                let each_run = |visit: &dyn Fn(Run<'b>)| {
                    each_place(cx, &lens[..across], Vec::new(), &|line| visit(run_of_line(line)))
                };
                let rows = (cx.b.index(run_len) - entry).min(tile.rows);
                let sums = sums.below(tap * *channels + entry);
                tile.multiply_runs(cx, rows, Some(run_len), each_run, |row, column, sum| {
                    let place = sums.row(row).at(column);
                    place.store(place.load(cx.lanes) + sum);
                });
            });
        });
    }

    /// A tile is a square of a vector of outputs by a vector of entries. Gives the number of tiles.
    fn merge(&self, cx: &Emitter) -> Size {
        let Direct { result, outputs, tile, windows, .. } = &self.direct;
        let lanes = tile.lanes;
        let across = ceil_div(self.entries, lanes);
        let down = ceil_div(*outputs, lanes);
        let square = cx.matrix(Scalar::F32, lanes, lanes);
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let entry = number.floor_mod(across) * lanes;
            let output = number.floor_div(across).floor_mod(down) * lanes;
            let group = number.floor_div(across * down);
            let count = (cx.b.index(self.entries) - entry).min(lanes);
            cx.b.repeat(0, count, 1, |row| {
                let total = cx.b.variable(cx.b.float(Scalar::F64, 0.0).splat(cx.lanes));
                cx.b.repeat(0, cx.size(&self.parts), 1, |part| {
                    let sums = self.sums(cx, part, group, output.floor_div(tile.columns()));
                    let place = sums.row(entry + row).at(output.floor_mod(tile.columns()));
                    total.set(total.get() + place.load(cx.lanes).to(Scalar::F64));
                });
                square.row(row).store(total.get().to(Scalar::F32));
            });
            for (row, vector) in (0_i64..).zip(cx.turn(square, cx.b.index(0))) {
                square.row(row).store(vector);
            }
            cx.b.repeat(0, (cx.b.index(*outputs) - output).min(lanes), 1, |row| {
                let filter =
                    cx.uniform(group * *outputs + output + row, &(&windows.groups * *outputs));
                let entries = cx.consecutive(entry, &self.entries.into());
                let mut point = cx.point(Some(cx.first_lanes(count)));
                point.give(*result, scalar::round(square.row(row).load(cx.lanes), windows.dtype));
                point.store_all(&(filter * self.entries + entries));
            });
        });
        &windows.groups * (across * down)
    }
}
