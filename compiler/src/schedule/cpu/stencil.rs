//! The stencil skeleton: a reduction over each sliding window, with the lanes across the channels.
//!
//! That is a depthwise convolution or a pool. A tile of work is a band of lines, a strip of them
//! wide, in a block of channels. It copies each line that it needs once, pad and prologue included,
//! to a ring. Neighbouring windows are then reduced together in registers, and share their loads.

use itertools::{Itertools, chain};
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Binary, DType, Graph, Op, Reduction, Size, Value};
use opweld_runtime::plan::THREADS;

use super::sweep::Sweep;
use crate::analysis::windows;
use crate::fuse::{Frame, Role};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::passes::is_reduction;
use crate::schedule::emit::reduction::Reducer;
use crate::schedule::{Skeleton, Stage, Task};

/// The most entries of a window along an axis. Those of one line are unrolled.
const MOST_TAPS: i64 = 32;

/// The most windows across a strip, and how many are reduced together.
const STRIP: i64 = 128;
const ABREAST: i64 = 7;

/// The fewest lines in a band, since each band copies the lines that it shares with the next.
const BAND: i64 = 7;

/// How a window of known length moves along an axis.
#[derive(Clone, Copy)]
struct Slide {
    taps: i64,
    stride: i64,
    dilation: i64,
}

impl Slide {
    /// Along an axis that is not there.
    const STILL: Self = Self { taps: 1, stride: 1, dilation: 1 };

    /// The entries that so many windows span.
    fn span(self, windows: impl Into<Size>) -> Size {
        (windows.into() - 1) * self.stride + self.reach()
    }

    fn reach(self) -> i64 {
        (self.taps - 1) * self.dilation + 1
    }
}

struct Stencil<'a> {
    reduction: Value,
    /// What the windows slide over: images of one or two axes, with their channels last.
    image: Value,
    /// For each entry of a window and each channel.
    weights: Option<Value>,
    down: Slide,
    across: Slide,
    images: &'a Size,
    /// These two are of the result.
    height: Size,
    width: &'a Size,
    channels: &'a Size,
}

/// What a tile covers, and its memory, which has `pitch` channels at each place.
struct Tile<'b> {
    image: Size,
    columns: Range<'b>,
    channels: Range<'b>,
    pitch: Val<'b>,
    ring: Pointer<'b>,
    ring_pitch: Val<'b>,
    weights: Pointer<'b>,
    totals: Pointer<'b>,
}

/// `None` if the kernel is no such reduction.
pub(super) fn schedule(task: Task, frame: &Frame) -> Option<Stage> {
    let stencil = Stencil::of(task.body)
        .filter(|_| frame.roles.iter().all(|&role| role == Role::Statistic))?;
    Some(task.stage(Skeleton::Stencil, task.lanes(Scalar::F32), |cx| stencil.emit(cx)))
}

/// The image under `windows`, which must slide along all its axes but the first and the last.
fn slides(body: &Graph, windows: Value) -> Option<(Value, Vec<Slide>)> {
    let count = (body.ty(windows).rank() / 2).checked_sub(1)?;
    let (image, slides) = windows::slides(body, windows, count)?;
    let small = |(expected, windows::Slide { axis, len, stride, dilation })| {
        let taps = len.as_constant().filter(|taps| (1..=MOST_TAPS).contains(taps))?;
        (axis == expected && stride.max(dilation) <= MOST_TAPS).then_some(Slide {
            taps,
            stride,
            dilation,
        })
    };
    let slides = (1..).zip(slides).map(small).collect::<Option<_>>()?;
    (body.ty(image).rank() == count + 2).then_some((image, slides))
}

impl<'a> Stencil<'a> {
    fn of(body: &'a Graph) -> Option<Self> {
        let reduction =
            body.values().filter(|&value| is_reduction(body, value)).exactly_one().ok()?;
        let (node, terms) = (body.node(reduction), body.node(reduction).args[0]);
        let Op::Reduce { kind, ref axes, keep: false } = node.op else { return None };
        let (rank, shape) = (node.ty.rank(), &body.ty(terms).shape);
        let (windows, weights, first) = match (&body.node(terms).op, &body.node(terms).args[..]) {
            (Op::Binary(Binary::Mul), &[turned, weights])
                if kind == Reduction::Sum && (3..=4).contains(&rank) =>
            {
                let perm = chain!(0..rank - 1, rank..2 * rank - 2, [rank - 1]).collect();
                let is_turned = body.node(turned).op == Op::Transpose { perm }
                    && body.ty(turned).shape == *shape
                    && body.ty(weights).shape == shape[rank - 1..];
                (is_turned.then(|| body.node(turned).args[0])?, Some(weights), rank - 1)
            }
            _ => (terms, None, rank),
        };
        let (image, slides) = slides(body, windows)?;
        let (down, across, height) = match slides[..] {
            [across] if rank == 3 => (Slide::STILL, across, 1.into()),
            [down, across] if rank == 4 => (down, across, node.ty.shape[1].clone()),
            _ => return None,
        };
        // Products of half floats would each have to be rounded.
        let dtype = if weights.is_some() { node.ty.dtype } else { node.ty.dtype.widened() };
        let [images, width, channels] = [0, rank - 2, rank - 1].map(|axis| &node.ty.shape[axis]);
        let is_served = dtype == DType::F32
            && *channels != 1
            && axes.iter().copied().eq(first..first + slides.len());
        let stencil =
            Self { reduction, image, weights, down, across, images, height, width, channels };
        is_served.then_some(stencil)
    }

    fn emit(&self, cx: &Emitter) -> Size {
        let Self { down, across, images, height, width, channels, .. } = self;
        let lanes = cx.lanes as i64;
        let part = |len: &Size, count: &Size| len.ceil_div(count.maximum(1)).maximum(1);
        let strips = width.ceil_div(STRIP);
        let strip = part(width, &strips).ceil_div(ABREAST) * ABREAST;
        let ring_bytes =
            cx.task.knobs.get("ring_bytes", cx.task.machine.block_bytes, [32 << 10, 512 << 10]);
        // Whole cache lines of channels, where there are so many.
        let most = Size::from(ring_bytes)
            .floor_div(across.span(&strip).maximum(1) * down.reach() * 64)
            .maximum(2)
            * 16;
        let block = (part(channels, &channels.ceil_div(most)).ceil_div(16) * 16)
            .minimum(channels.ceil_div(lanes).maximum(1) * lanes);
        let for_threads = (Size::symbol(THREADS) * 2).ceil_div((*images * &strips).maximum(1));
        let band = part(height, &height.floor_div(BAND).minimum(for_threads));
        let grid = [(*images).clone(), height.ceil_div(&band), strips, channels.ceil_div(&block)];

        let ring_pitch = across.span(&strip) * &block;
        let [ring, weights, totals] =
            [&ring_pitch * down.reach(), &block * down.taps * across.taps, &block * &strip]
                .map(|len| cx.scratch(Scalar::F32, len));
        // Windows past a strip's end read whatever the ring holds, which could be slow subnormals.
        cx.clear(ring, cx.size(&ring_pitch) * down.reach(), Scalar::F32);
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let index = cx.unflatten(&cx.uniform(number, &Size::product(&grid)), &grid);
            let range = |axis: usize, part: &Size, len: &Size| {
                let start = cx.size(&index[axis]) * cx.size(part);
                (start, (start + cx.size(part)).min(cx.size(len)))
            };
            let tile = Tile {
                image: cx.uniform(cx.size(&index[0]), images),
                columns: range(2, &strip, width),
                channels: range(3, &block, channels),
                pitch: cx.size(&block),
                ring,
                ring_pitch: cx.size(&ring_pitch),
                weights,
                totals,
            };
            self.copy_weights(cx, &tile);
            let (top, bottom) = range(1, &band, height);
            cx.b.repeat(top, bottom, 1, |line| {
                let (start, stop) = (line * down.stride, line * down.stride + down.reach());
                let copied = line.eq(top).select(start, (stop - down.stride).max(start));
                cx.b.repeat(copied, stop, 1, |source| self.copy_line(cx, &tile, source));
                self.reduce(cx, &tile, start);
                self.finish(cx, &tile, line);
            });
        });
        Size::product(&grid)
    }

    /// Copies a tile's channels of `value` at a place, which has an index for each of its other axes.
    fn copy<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: &Tile<'b>,
        value: Value,
        place: &[Size],
        to: Pointer<'b>,
    ) {
        let (first, end) = tile.channels;
        Sweep::plain(self.channels).over(cx, first, end, |step| {
            let found = cx.point(step.tail).at(value, [place, &[step.index]].concat());
            to.at(step.first - first).store(found.splat(cx.lanes));
        });
    }

    fn copy_weights<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>) {
        let Some(weights) = self.weights else { return };
        let (_, window) = cx.body.ty(weights).shape.split_last().expect("they have channels");
        let taps = Size::product(window);
        cx.b.repeat(0, cx.size(&taps), 1, |tap| {
            let place = cx.unflatten(&cx.uniform(tap, &taps), window);
            self.copy(cx, tile, weights, &place, tile.weights.at(tap * tile.pitch));
        });
    }

    fn copy_line<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, line: Val<'b>) {
        let shape = &cx.body.ty(self.image).shape;
        let to = tile.ring.at(line.floor_mod(self.down.reach()) * tile.ring_pitch);
        let line = (shape.len() == 4).then(|| cx.uniform(line, &shape[1]));
        let first = tile.columns.0 * self.across.stride;
        let last = (tile.columns.1 - 1) * self.across.stride;
        cx.b.repeat(first, last + self.across.reach(), 1, |column| {
            let place =
                chain!([tile.image.clone()], line, [cx.uniform(column, &shape[shape.len() - 2])]);
            self.copy(
                cx,
                tile,
                self.image,
                &place.collect_vec(),
                to.at((column - first) * tile.pitch),
            );
        });
    }

    /// Leaves the totals of the windows that start at line `top` of the image.
    fn reduce<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, top: Val<'b>) {
        let (Self { down, across, .. }, reducer) = (self, Reducer::of(cx, self.reduction));
        // In the order of the ring, so that each entry is loaded once and is soon done with.
        let uses = (0..ABREAST).cartesian_product(0..across.taps);
        let entries =
            uses.into_group_map_by(|(window, tap)| window * across.stride + tap * across.dilation);
        let lines = cx.scratch(Scalar::I64, down.taps);
        cx.b.repeat(0, down.taps, 1, |tap| {
            lines
                .at(tap)
                .store((top + tap * down.dilation).floor_mod(down.reach()) * tile.ring_pitch)
        });
        cx.b.repeat(0, tile.columns.1 - tile.columns.0, ABREAST, |column| {
            cx.b.repeat(0, tile.channels.1 - tile.channels.0, cx.lanes as i64, |channel| {
                let totals = (0..ABREAST)
                    .map(|_| cx.b.variable(reducer.identity.splat(cx.lanes)))
                    .collect_vec();
                cx.b.repeat(0, down.taps, 1, |line| {
                    let from = tile
                        .ring
                        .at(column * across.stride * tile.pitch + channel)
                        .at(lines.at(line).load(1));
                    let weights = tile.weights.at(channel).at(line * across.taps * tile.pitch);
                    for (&entry, uses) in entries.iter().sorted() {
                        let x = from.at(tile.pitch * entry).load(cx.lanes);
                        for &(window, tap) in uses {
                            let total = totals[window as usize];
                            total.set(match self.weights {
                                Some(_) => x.mul_add(
                                    weights.at(tile.pitch * tap).load(cx.lanes),
                                    total.get(),
                                ),
                                None => reducer.combine(total.get(), x),
                            });
                        }
                    }
                });
                let to = tile.totals.at(column * tile.pitch + channel);
                (0..ABREAST)
                    .zip(totals)
                    .for_each(|(window, total)| to.at(tile.pitch * window).store(total.get()));
            });
        });
    }

    fn finish<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, line: Val<'b>) {
        let ((first, end), reducer) = (tile.channels, Reducer::of(cx, self.reduction));
        let line = &tile.image * &self.height + cx.uniform(line, &self.height);
        cx.b.repeat(tile.columns.0, tile.columns.1, 1, |column| {
            let totals = tile.totals.at((column - tile.columns.0) * tile.pitch - first);
            let before = (line * self.width + cx.uniform(column, self.width)) * self.channels;
            Sweep::plain(self.channels).over(cx, first, end, |step| {
                let mut point = cx.point(step.tail);
                point.give(self.reduction, reducer.finish(totals.at(step.first).load(cx.lanes)));
                point.store_all(&(&before + &step.index));
            });
        });
    }
}
