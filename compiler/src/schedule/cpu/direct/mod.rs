//! Direct convolution, transposed or not, with the channels last.
//!
//! im2col copies each entry of the image once for every window that has it, which takes as long as the
//! FMAs do when there are few filters. Here a band of the image is copied once, and the register tiles
//! read their windows from that. A transposed convolution is one such convolution for each phase of
//! its strides, by the taps that reach that phase, so no zero is put between the entries.
//!
//! ```text
//! for each tile of work (a group, a block of panels, an image, a band of the result):
//!     copy the block's filters, unless the last tile had them
//!     copy the band of the image, with its pad and its prologue
//!     for each line, panel, phase, and register tile of places in that phase:
//!         for each tap that reaches those places, and each channel: FMAs
//!         run the epilogue
//! ```

mod band;
mod filter_gradient;

use itertools::{Itertools, chain};
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Size, Value};
use opweld_runtime::plan::THREADS;

use super::axis::{Axis, Taps, each_place, known};
use super::pack::Matrix;
use super::sweep::Sweep;
use super::tile::{Run, Tile};
use crate::analysis::windows::{Kind, Windows};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, flatten};
use crate::schedule::{Schedule, Skeleton, Task};
use band::Band;

/// The most places of a line in a band, so that a long signal still has tiles for many threads.
const LONGEST_STRIP: i64 = 512;
/// So many tiles for each thread keep one that is late from holding up the others.
const TILES_PER_THREAD: i64 = 4;

struct Direct<'a> {
    result: Value,
    image: Value,
    /// For the filters' gradient, this is the gradient of the convolution's result.
    filters: Value,
    windows: &'a Windows,
    /// These two are of one group.
    channels: i64,
    outputs: i64,
    axes: Vec<Axis>,
    tile: Tile,
    /// The length of a line, if register tiles run along the whole of it and it is known.
    line_len: Option<i64>,
    panels_per_block: i64,
}

/// What a tile of work covers, and its copies.
struct Work<'a, 'b> {
    group: Val<'b>,
    image: Size,
    panels: Range<'b>,
    /// For each axis, the places of the result.
    places: Vec<Range<'b>>,
    band: &'a Band<'b>,
    /// For each axis, the first place of the image that the band has.
    corner: Vec<Val<'b>>,
    filters: Pointer<'b>,
}

pub(super) fn schedule(task: Task, result: Value, windows: &Windows) -> Schedule {
    let direct = Direct::new(task, result, windows);
    if windows.kind == Kind::FilterGradient {
        return filter_gradient::schedule(task, direct);
    }
    task.stage(Skeleton::Contraction, task.lanes(Scalar::F32), |cx| direct.emit(cx)).into()
}

impl<'a> Direct<'a> {
    fn new(task: Task, result: Value, windows: &'a Windows) -> Self {
        let is_transposed = windows.kind == Kind::Transposed;
        let mut axes =
            windows.slides.iter().map(|slide| Axis::new(slide, is_transposed)).collect_vec();
        let channels = known(&windows.channels);
        let outputs = known(&windows.outputs);
        let across = axes.len() - 1;

        // Tiles of equal height leave none at the end of a line nearly empty.
        let mut tile = Tile::for_product(
            task,
            task.lanes(Scalar::F32),
            &Size::symbol(THREADS),
            &windows.outputs,
        );
        let is_plain = windows.kind == Kind::Convolution;
        let line_len = axes[across].output.as_constant().filter(|&len| is_plain && len > 0);
        if let Some(len) = line_len {
            tile.rows = ceil_div(len, ceil_div(len, tile.rows));
        }

        // The filters and the band share what the left operand of a product would have.
        let budget = task.machine.cpu().block_bytes / size_of::<f32>() as i64;
        let panel_len = known(&windows.taps()) * channels * tile.columns();
        let panels_per_block = (budget / panel_len).clamp(1, ceil_div(outputs, tile.columns()));
        let unit = tile.rows * axes[across].phases();
        grow(&mut axes, across, unit, LONGEST_STRIP, budget / channels / 2);
        if across > 0 {
            grow(&mut axes, across - 1, 1, i64::MAX, budget / channels / 2);
        }

        let args = &task.body.node(result).args;
        Self {
            result,
            image: args[0],
            filters: args[1],
            windows,
            channels,
            outputs,
            axes,
            tile,
            line_len,
            panels_per_block,
        }
    }

    fn panels(&self) -> i64 {
        ceil_div(self.outputs, self.tile.columns())
    }

    /// The blocks of panels, of all groups.
    fn filter_blocks(&self) -> Size {
        &self.windows.groups * ceil_div(self.panels(), self.panels_per_block)
    }

    /// The group of one of those, and its panels.
    fn filter_block<'b>(&self, number: Val<'b>) -> (Val<'b>, Range<'b>) {
        let per_group = ceil_div(self.panels(), self.panels_per_block);
        let first = number.floor_mod(per_group) * self.panels_per_block;
        (number.floor_div(per_group), (first, (first + self.panels_per_block).min(self.panels())))
    }

    /// The entries of one panel of the filters: for each tap and channel, a row of the tile's width.
    fn panel_len(&self) -> i64 {
        known(&self.windows.taps()) * self.channels * self.tile.columns()
    }

    /// For each axis, the most places of the result in a band. The lines are cut for the threads too.
    fn band_shape(&self, filter_blocks: &Size) -> Vec<Size> {
        let mut shape = self.axes.iter().map(|axis| Size::from(axis.most_places)).collect_vec();
        if let Some(down) = self.axes.len().checked_sub(2) {
            let others = (filter_blocks * &self.windows.images).maximum(1);
            let wanted = (Size::symbol(THREADS) * TILES_PER_THREAD).ceil_div(others);
            let lines = &self.axes[down].output;
            let bands = lines.ceil_div(&shape[down]).maximum(wanted).maximum(1);
            shape[down] = lines.ceil_div(bands).maximum(1);
        }
        shape
    }

    /// Gives the number of tiles.
    fn emit(&self, cx: &Emitter) -> Size {
        let filter_blocks = self.filter_blocks();
        let band_shape = self.band_shape(&filter_blocks);
        let bands =
            self.axes.iter().zip(&band_shape).map(|(axis, places)| axis.output.ceil_div(places));
        let grid = chain([filter_blocks, self.windows.images.clone()], bands).collect_vec();

        let band = Band::new(cx, self);
        let filters = cx.scratch(Scalar::F32, self.panels_per_block * self.panel_len());
        let copied_block = cx.b.variable(cx.b.index(-1));
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let index = cx.unflatten(&cx.uniform(number, &Size::product(&grid)), &grid);
            let block = cx.size(&index[0]);
            let (group, panels) = self.filter_block(block);
            let range = |number: usize| {
                let start = cx.size(&index[2 + number]) * cx.size(&band_shape[number]);
                (
                    start,
                    (start + cx.size(&band_shape[number])).min(cx.size(&self.axes[number].output)),
                )
            };
            let places = (0..self.axes.len()).map(range).collect_vec();
            let sources = self
                .axes
                .iter()
                .zip(&places)
                .map(|(axis, &places)| axis.sources(cx, places))
                .collect_vec();
            let work = Work {
                group,
                image: cx.uniform(cx.size(&index[1]), &self.windows.images),
                panels,
                places,
                band: &band,
                corner: sources.iter().map(|range| range.0).collect(),
                filters,
            };
            cx.b.when(copied_block.get().ne(block), || {
                self.copy_filters(cx, &work);
                copied_block.set(block);
            });
            band.copy(cx, self, &work.image, work.group, &sources);
            each_place(cx, &work.places[..self.axes.len() - 1], Vec::new(), &|line| {
                cx.b.repeat(work.panels.0, work.panels.1, 1, |panel| {
                    self.line(cx, &work, line, panel)
                });
            });
        });
        Size::product(&grid)
    }

    /// Each panel ends in zeros, past the group's last output.
    fn copy_filters<'b>(&self, cx: &Emitter<'b>, work: &Work<'_, 'b>) {
        let shape = &cx.body.ty(self.filters).shape;
        let (taps, [summed, all_outputs]) =
            shape.split_last_chunk().expect("filters have two more axes than taps");
        let (first_channel, first_output) = match self.windows.kind {
            Kind::Transposed => (work.group * self.channels, cx.b.index(0)),
            _ => (cx.b.index(0), work.group * self.outputs),
        };
        let columns = self.tile.columns();
        cx.b.repeat(work.panels.0, work.panels.1, 1, |panel| {
            cx.b.repeat(0, columns, cx.lanes as i64, |within| {
                let column = panel * columns + within;
                let is_wanted = cx.first_lanes(cx.b.index(self.outputs) - column);
                let output = cx.consecutive(first_output + column, all_outputs);
                let to = work.filters.at((panel - work.panels.0) * self.panel_len() + within);
                cx.b.repeat(0, known(&self.windows.taps()), 1, |tap| {
                    let place = cx.unflatten(&cx.uniform(tap, &self.windows.taps()), taps);
                    cx.b.repeat(0, self.channels, 1, |channel| {
                        let index =
                            [&place[..], &[cx.uniform(first_channel + channel, summed), output]]
                                .concat();
                        let weights = cx.point(None).only_where(is_wanted).at(self.filters, index);
                        to.at((tap * self.channels + channel) * columns)
                            .store(is_wanted.select(weights, 0.0));
                    });
                });
            });
        });
    }

    /// One panel of the band's places in a line. `line` has a place for each axis but the last.
    fn line<'b>(&self, cx: &Emitter<'b>, work: &Work<'_, 'b>, line: &[Val<'b>], panel: Val<'b>) {
        let across = &self.axes[line.len()];
        let (start, end) = work.places[line.len()];
        let phases = across.phases();
        let sums = cx.matrix(Scalar::F32, self.tile.rows, self.tile.columns());
        cx.b.repeat(start, (start + phases).min(end), 1, |first| {
            let count = (end - first).ceil_div(phases);
            across.each_tile(cx, first, count, self.tile.rows, |number, rows| {
                let places = [line, &[first + number * phases]].concat();
                self.multiply(cx, work, &places, panel, rows, sums);
                cx.b.repeat(0, rows, 1, |row| {
                    let places = [line, &[first + (number + row) * phases]].concat();
                    self.finish(cx, work, &places, panel, sums.row(row));
                });
            });
        });
    }

    /// The sums of `rows` places of one phase, from `places` on, which all have the same taps.
    fn multiply<'b>(
        &self,
        cx: &Emitter<'b>,
        work: &Work<'_, 'b>,
        places: &[Val<'b>],
        panel: Val<'b>,
        rows: Val<'b>,
        sums: Matrix<'b>,
    ) {
        let taps = self
            .axes
            .iter()
            .zip(places)
            .map(|(axis, &place)| axis.taps_at(cx, place))
            .collect_vec();
        let counts = taps.iter().map(|taps| (cx.b.index(0), taps.count)).collect_vec();
        let filters = work.filters.at((panel - work.panels.0) * self.panel_len());
        let across = self.axes.len() - 1;
        let stride = cx.b.index(self.axes[across].advance() * work.band.pitches[across]);

        let run = |numbers: &[Val<'b>]| {
            let mut start = work.band.start;
            let mut tap = cx.b.index(0);
            for (axis, &number) in numbers.iter().enumerate() {
                let Taps { first, step, source, source_step, .. } = taps[axis];
                start = start
                    .at((source - work.corner[axis] + number * source_step)
                        * work.band.pitches[axis]);
                tap = tap * self.axes[axis].taps + first + number * step;
            }
            let right = filters.at(tap * (self.channels * self.tile.columns()));
            Run {
                left: Matrix { start, stride },
                step: work.band.channel_pitch,
                right,
                depth: cx.b.index(self.channels),
            }
        };
        let each_run = |visit: &dyn Fn(Run<'b>)| {
            each_place(cx, &counts, Vec::new(), &|numbers| visit(run(numbers)))
        };
        self.tile.multiply_runs(cx, rows, self.line_len, each_run, |row, column, sum| {
            sums.row(row).at(column).store(sum)
        });
    }

    /// Runs the epilogue on one panel of one place.
    fn finish<'b>(
        &self,
        cx: &Emitter<'b>,
        work: &Work<'_, 'b>,
        places: &[Val<'b>],
        panel: Val<'b>,
        sums: Pointer<'b>,
    ) {
        let shape = &cx.body.ty(self.result).shape;
        let all_outputs = &shape[shape.len() - 1];
        let places =
            places.iter().zip(&self.axes).map(|(&place, axis)| cx.uniform(place, &axis.output));
        let before =
            flatten(&chain!([work.image.clone()], places, [0.into()]).collect_vec(), shape);
        let first = work.group * self.outputs + panel * self.tile.columns();
        let end = (first + self.tile.columns()).min((work.group + 1) * self.outputs);
        let sweep = if self.windows.groups == 1 {
            Sweep::plain(all_outputs)
        } else {
            Sweep::ragged(all_outputs)
        };
        sweep.over(cx, first, end, |step| {
            let mut point = cx.point(step.tail);
            point.give(self.result, sums.at(step.first - first).load(cx.lanes));
            point.store_all(&(&before + &step.index));
        });
    }
}

fn ceil_div(len: i64, unit: i64) -> i64 {
    num_integer::Integer::div_ceil(&len, &unit)
}

/// Lets a band have more places along one axis, in steps of `unit`, while it takes no more than
/// `budget` places of the image.
fn grow(axes: &mut [Axis], number: usize, unit: i64, most: i64, budget: i64) {
    let others: i64 =
        (0..axes.len()).filter(|&other| other != number).map(|other| axes[other].span()).product();
    let axis = &mut axes[number];
    let wanted = axis
        .output
        .as_constant()
        .unwrap_or(i64::MAX)
        .min(most)
        .min(axis.places_within(budget / others));
    axis.most_places = ceil_div(wanted.max(1), unit) * unit;
}
