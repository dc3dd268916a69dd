//! The loop nest of a convolution in one of Winograd's forms.
//!
//! A tile of work is a block of patches by a block of panels, and keeps to its own memory. With too few
//! patches for the threads, each step is instead a [launch of its own](phases).
//!
//! ```text
//! for each patch: transform it, and see whether it is guarded
//! unless all are guarded, for each point and panel: multiply
//! if any is guarded: make the direct sums of those
//! for each patch: unless it is guarded, transform its products back; run the epilogue
//! ```

mod fallback;
mod filters;
mod guard;
mod phases;

use itertools::{Itertools, chain};
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, Op, Size, Value};

use super::Blocking;
use super::blocking::{Block, Limits};
use super::panels::{Panels, Rows};
use crate::analysis::windows::Windows;
use crate::analysis::winograd::Form;
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::cpu::tile::{Operands, Tile};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::{PanelSource, Schedule, Skeleton, Task};
use fallback::DirectSums;
use guard::{Guarded, Meter};
use phases::{Phases, Work};

/// The channels that are summed at a time. Interpolation magnifies the error of a long sum.
const DEPTH: i64 = 128;

/// The most outputs in a block, as in a plain product's.
const COLUMNS: i64 = 576;

pub(super) struct Winograd {
    form: Form,
    extent: Extent,
    /// What the windows slide over, with its channels last, and the convolution.
    image: Value,
    result: Value,
    blocking: Blocking,
}

struct Extent {
    images: Size,
    /// These two are of the result.
    height: Size,
    width: Size,
    channels: Size,
    outputs: Size,
}

/// `result` has 3x3 filters, and neither strides nor dilations.
pub(in crate::schedule::cpu) fn schedule(
    task: Task,
    result: Value,
    windows: &Windows,
    form: Form,
) -> Schedule {
    let node = task.body.node(result);
    let extent = Extent {
        images: windows.images.clone(),
        height: windows.slides[0].output.clone(),
        width: windows.slides[1].output.clone(),
        channels: windows.channels.clone(),
        outputs: windows.outputs.clone(),
    };
    let blocking = blocking(task, form, &extent);
    let layout = Panels { width: blocking.tile.columns() as usize, rows: Rows::Transformed(form) };
    let winograd = Winograd { form, extent, image: node.args[0], result, blocking };
    let lanes = task.lanes(Scalar::F32);
    let phases = Phases::of(&winograd);
    let stages =
        phases.stages(task.stage(Skeleton::Contraction, lanes, |cx| winograd.emit(cx, &phases)));
    let filters = node.args[1];
    if let Op::Input(position) = task.body.node(filters).op
        && task.constants[position]
    {
        return Schedule { stages, panels: Some(PanelSource::Constant(vec![position], layout)) };
    }
    let packs = [
        task.stage(Skeleton::Pack, lanes, |cx| winograd.transform_filters(cx, filters)),
        task.stage(Skeleton::Pack, lanes, |cx| winograd.find_gains(cx)),
    ];
    let stages = chain(packs, stages).collect();
    Schedule { stages, panels: Some(PanelSource::Temporary(winograd.transformed_bytes())) }
}

/// A block fills the second-level cache. If the filters are larger, fetching them costs more than
/// leaving it does.
fn blocking(task: Task, form: Form, extent: &Extent) -> Blocking {
    let channels = extent.channels.expected() as i64;
    let outputs = (extent.outputs.expected() as i64).min(COLUMNS);
    let bytes_per_channel = size_of::<f32>() as i64 * form.points().pow(2);
    let filter_bytes = bytes_per_channel * channels * outputs;
    let block_bytes = (2 * task.machine.cpu().block_bytes).max(filter_bytes / 2);
    let rows = task.knobs.get(
        "rows",
        block_bytes / (bytes_per_channel * (channels + outputs)),
        [12, 24, 48],
    );
    let limits = Limits { rows, depth: DEPTH, columns: Some(COLUMNS), few_rows: 0 };
    let patches = Size::product(&grid(form, extent));
    let tile = Tile::for_product(task, task.lanes(Scalar::F32), &patches, &extent.outputs);
    Blocking::within(task, tile, [&1.into(), &patches, &extent.outputs], limits)
}

impl Winograd {
    fn emit(&self, cx: &Emitter, phases: &Phases) -> Size {
        let b = cx.b;
        let (first, end) = cx.tiles();
        b.repeat(first, end, 1, |number| {
            let work = phases.work(cx, number);
            let Work { ref block, inputs, sums, flags, .. } = work;
            b.repeat(0, work.transformed, 1, |row| {
                flags.at(row).store(self.evaluate(cx, block, row, inputs).select(b.index(1), 0))
            });
            b.repeat(block.height, work.padded, 1, |row| {
                cx.clear(inputs.rows.row(row), inputs.rows.stride, Scalar::F32)
            });
            let guarded = Guarded::among(cx, flags, work.finished, &self.blocking.block_rows);
            b.when(guarded.count().lt(block.height), || {
                b.repeat(work.points.0, work.points.1, 1, |point| {
                    b.repeat(block.panels.0, block.panels.1, 1, |panel| {
                        self.multiply(cx, block, (point, panel), [inputs, sums], work.streamed)
                    })
                })
            });
            b.when(guarded.count().gt(0), || {
                DirectSums { cx, winograd: self, block, guarded: &guarded, sums }.emit()
            });
            b.repeat(0, work.finished, 1, |row| {
                self.finish(cx, block, row, sums, flags.at(row).load(1).ne(0))
            });
        });
        phases.product_tiles()
    }

    /// A patch's image, and its first row and column.
    fn corner<'b>(&self, cx: &Emitter<'b>, patch: Val<'b>) -> (Size, Val<'b>, Val<'b>) {
        let grid = grid(self.form, &self.extent);
        let index = cx.unflatten(&cx.uniform(patch, &Size::product(&grid)), &grid);
        let [image, top, left] = [0, 1, 2].map(|axis| cx.size(&index[axis]));
        (cx.uniform(image, &grid[0]), top * self.form.side(), left * self.form.side())
    }

    /// The nearest position on an axis of the image. What a patch has past the edge counts only for
    /// outputs that are past it too.
    fn clamped<'b>(&self, cx: &Emitter<'b>, position: Val<'b>, axis: usize) -> Size {
        let len = &cx.body.ty(self.image).shape[axis];
        cx.uniform(position.min(cx.size(len) - 1), len)
    }

    /// How many rows and columns of a patch's outputs lie within the result.
    fn outputs_within<'b>(&self, cx: &Emitter<'b>, top: Val<'b>, left: Val<'b>) -> [Val<'b>; 2] {
        let height = cx.size(&self.extent.height) - top;
        let width = cx.size(&self.extent.width) - left;
        [height.min(self.form.side()), width.min(self.form.side())]
    }

    /// Where a panel of one of the filters' matrices has the row of a channel.
    fn packed<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: Val<'b>,
        panel: Val<'b>,
        channel: Val<'b>,
    ) -> Pointer<'b> {
        let panels_before = matrix * cx.size(&self.blocking.panels) + panel;
        let rows_before = panels_before * cx.size(&self.extent.channels) + channel;
        cx.panels(Scalar::F32).at(rows_before * self.blocking.tile.columns())
    }

    /// The channels' gains follow the last matrix.
    fn gains<'b>(&self, cx: &Emitter<'b>) -> Pointer<'b> {
        self.packed(cx, cx.b.index(self.form.matrices()), cx.b.index(0), cx.b.index(0))
    }

    /// Transforms a patch, and gives whether it is guarded.
    fn evaluate<'b>(
        &self,
        cx: &Emitter<'b>,
        block: &Block<'b>,
        row: Val<'b>,
        to: Squares<'b>,
    ) -> Val<'b> {
        let (image, top, left) = self.corner(cx, block.first_row + row);
        let form = self.form;
        let meter = Meter::new(cx, form, self.gains(cx));
        let points = || (0..form.points()).map(|point| cx.b.index(point));
        cx.b.repeat(0, form.points(), 1, |x| {
            let ys = points().map(|y| self.clamped(cx, top + y, 1)).collect_vec();
            let column = self.clamped(cx, left + x, 2);
            Sweep::plain(&self.extent.channels).all(cx, |step| {
                let mut point = cx.point(step.tail);
                let index = |y: &Size| [&image, y, &column, &step.index].map(Size::clone).into();
                let line = ys.iter().map(|y| point.at(self.image, index(y)).splat(cx.lanes));
                let line = line.collect_vec();
                meter.add(&step, &line);
                for (y, value) in points().zip(at_points(form, &line)) {
                    to.at(row, y, x).at(step.first).store(value);
                }
            });
            meter.end_column(x);
        });
        cx.b.repeat(0, form.points(), 1, |y| {
            let places = points().map(|x| to.at(row, y, x)).collect_vec();
            mix(cx, &places, to.len, |line| at_points(form, line));
        });
        let [height, width] = self.outputs_within(cx, top, left);
        meter.is_guarded(height, width)
    }

    /// The thread goes over the `streamed` panels of each point in turn, and fetches the next.
    fn multiply<'b>(
        &self,
        cx: &Emitter<'b>,
        block: &Block<'b>,
        (point, panel): (Val<'b>, Val<'b>),
        [inputs, sums]: [Squares<'b>; 2],
        streamed: Range<'b>,
    ) {
        let Blocking { tile, depth, rows, .. } = &self.blocking;
        let channels = cx.size(&self.extent.channels);
        let row_tiles = block.height.ceil_div(tile.rows);
        let packed = |point, panel, start| self.packed(cx, point, panel, start);
        let is_within = (panel + 1).lt(streamed.1);
        let next_point = is_within.select(point, (point + 1).floor_mod(self.form.points().pow(2)));
        let next_panel = is_within.select(panel + 1, streamed.0);
        cx.b.repeat(0, channels, *depth, |start| {
            let len = (channels - start).min(*depth);
            let next = packed(point, panel, start + len).or_unless(
                (start + len).lt(channels),
                packed(next_point, next_panel, cx.b.index(0)),
            );

            cx.b.repeat(0, row_tiles, 1, |row_tile| {
                let row = row_tile * tile.rows;
                let to = sums.of_point(row, point, (panel - block.panels.0) * tile.columns());
                let ahead = self.blocking.ahead(cx, block, row, Some((next, len * tile.columns())));
                let operands = Operands {
                    left: inputs.of_point(row, point, start),
                    rows: (block.height - row).min(tile.rows),
                    right: packed(point, panel, start),
                    right_dtype: DType::F32,
                    dot: None,
                    depth: len,
                    ahead: Some(ahead),
                };
                let is_deep = self.extent.channels.as_constant() > Some(*depth);
                tile.multiply(cx, operands, rows.as_constant(), |line, column, sum| {
                    let place = to.row(line).at(column);
                    let earlier = || place.load_masked(cx.lanes, Some(start.ne(0)));
                    place.store(if is_deep { sum + earlier() } else { sum });
                });
            });
        });
    }

    /// Interpolates a patch's outputs, unless they are direct sums already, and runs the epilogue.
    fn finish<'b>(
        &self,
        cx: &Emitter<'b>,
        block: &Block<'b>,
        row: Val<'b>,
        sums: Squares<'b>,
        is_guarded: Val<'b>,
    ) {
        let (image, top, left) = self.corner(cx, block.first_row + row);
        let Extent { height, width, outputs, .. } = &self.extent;
        let first = block.panels.0 * self.blocking.tile.columns();
        let end = (block.panels.1 * self.blocking.tile.columns()).min(cx.size(outputs));
        let points = || (0..self.form.points()).map(|point| cx.b.index(point));
        let interpolate = |places: Vec<Pointer<'b>>| {
            cx.b.when(!is_guarded, || {
                mix(cx, &places, end - first, |line| from_points(self.form, line))
            })
        };
        cx.b.repeat(0, self.form.points(), 1, |x| {
            interpolate(points().map(|y| sums.at(row, y, x)).collect())
        });
        let [rows, columns] = self.outputs_within(cx, top, left);
        cx.b.repeat(0, rows, 1, |y| {
            interpolate(points().map(|x| sums.at(row, y, x)).collect());
            cx.b.repeat(0, columns, 1, |x| {
                let line = &image * height + cx.uniform(top + y, height);
                let before = (line * width + cx.uniform(left + x, width)) * outputs;
                Sweep::plain(outputs).over(cx, first, end, |step| {
                    let mut point = cx.point(step.tail);
                    point.give(
                        self.result,
                        sums.at(row, y, x).at(step.first - first).load(cx.lanes),
                    );
                    point.store_all(&(&before + &step.index));
                });
            });
        });
    }
}

/// The images, and the patches down and across each.
fn grid(form: Form, Extent { images, height, width, .. }: &Extent) -> [Size; 3] {
    [images.clone(), height.ceil_div(form.side()), width.ceil_div(form.side())]
}

/// A row for each patch, with `len` channels at each point of its square.
#[derive(Clone, Copy)]
struct Squares<'b> {
    rows: Matrix<'b>,
    side: i64,
    len: Val<'b>,
}

impl<'b> Squares<'b> {
    fn at(self, row: Val<'b>, y: Val<'b>, x: Val<'b>) -> Pointer<'b> {
        self.rows.row(row).at((y * self.side + x) * self.len)
    }

    /// The matrix of one point, from a row and a column on.
    fn of_point(self, row: Val<'b>, point: Val<'b>, column: Val<'b>) -> Matrix<'b> {
        Matrix { start: self.rows.row(row).at(point * self.len + column), ..self.rows }
    }
}

/// Replaces the first of these arrays by what `map` makes of them all, a vector at a time.
fn mix<'b>(
    cx: &Emitter<'b>,
    places: &[Pointer<'b>],
    len: Val<'b>,
    map: impl Fn(&[Val<'b>]) -> Vec<Val<'b>>,
) {
    cx.b.repeat(0, len, cx.lanes as i64, |first| {
        let line = places.iter().map(|place| place.at(first).load(cx.lanes)).collect_vec();
        for (place, value) in places.iter().zip(map(&line)) {
            place.at(first).store(value);
        }
    });
}

fn weighted_sum<'b>(terms: impl Iterator<Item = (f64, Val<'b>)>) -> Val<'b> {
    // A term that needs no multiplying goes first, so that each of the others is one FMA.
    let mut terms = terms.filter(|term| term.0 != 0.0).sorted_by_key(|term| term.0 != 1.0);
    let (weight, first) = terms.next().expect("every point depends on some input");
    let first = if weight == 1.0 { first } else { first * weight };
    terms.fold(first, |sum, (weight, value)| value.mul_add(weight, sum))
}

/// Opposite points differ only in the sign of the odd inputs.
fn at_points<'b>(form: Form, inputs: &[Val<'b>]) -> Vec<Val<'b>> {
    let terms = |point| form.input_weights(point).into_iter().zip(inputs.iter().copied());
    let pairs = form.pairs.iter().flat_map(|&point| {
        let [even, odd] = [0, 1].map(|first| weighted_sum(terms(point).skip(first).step_by(2)));
        [even + odd, even - odd]
    });
    chain!([weighted_sum(terms(0.0))], pairs, [weighted_sum(terms(f64::INFINITY))]).collect()
}

/// Output `i` is the sum of the products, each times its point to the power `i`.
fn from_points<'b>(form: Form, products: &[Val<'b>]) -> Vec<Val<'b>> {
    let at_zero = products[0];
    let pairs = products[1..].as_chunks::<2>().0;
    let at_infinity = products[products.len() - 1];
    let output = |power: i64| {
        let pairs = form.pairs.iter().zip(pairs).map(|(point, &[plus, minus])| {
            (point.powi(power as i32), if power % 2 == 0 { plus + minus } else { plus - minus })
        });
        let ends = [(power == 0, at_zero), (power == form.side() - 1, at_infinity)];
        weighted_sum(chain(ends.map(|(counts, product)| (f64::from(counts), product)), pairs))
    };
    (0..form.side()).map(output).collect()
}
