//! A stencil with the channels last, whose lanes lie across the channels.
//!
//! ```text
//! for each tile (an image, a band of lines, a strip of them, a block of channels):
//!     copy the weights
//!     for each line of the band:
//!         copy the lines of the image that are new to a ring
//!         for each seven windows, and each vector of channels: reduce them in registers
//!         for each window: run the epilogue
//! ```

use itertools::{Itertools, chain};
use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_runtime::plan::THREADS;

use super::Stencil;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::point::Point;

/// The most windows across a strip, so that a ring of a few cache lines of channels stays small.
const STRIP: i64 = 128;
/// The windows that are reduced together. It divides the sides of ImageNet's feature maps.
const ABREAST: i64 = 7;
/// The usual fewest lines in a band, since each band copies the lines that it shares with the next.
const BAND: i64 = 7;

/// Channels in eight cache lines, which still are read as a stream.
const SMALL_IMAGE_BLOCK: i64 = 128;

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

impl Stencil<'_> {
    /// Gives the number of tiles.
    pub(super) fn by_pixels(&self, cx: &Emitter) -> Size {
        let Self { down, across, height, width, .. } = self;
        let images = &self.windows.images;
        let channels = &self.windows.groups;
        let lanes = cx.lanes as i64;
        let part = |len: &Size, count: &Size| len.ceil_div(count.maximum(1)).maximum(1);
        let strips = width.ceil_div(STRIP);
        let strip = part(width, &strips).ceil_div(ABREAST) * ABREAST;
        let ring_bytes = cx.task.knobs.get(
            "ring_bytes",
            cx.task.machine.cpu().block_bytes,
            [32 << 10, 512 << 10],
        );
        // Whole cache lines of channels, where there are so many.
        let most = Size::from(ring_bytes)
            .floor_div(across.span(&strip).maximum(1) * down.reach() * 64)
            .maximum(2)
            * 16;
        // An image of few bands is cut by its channels instead.
        let is_small = height.as_constant().is_some_and(|height| height < 4 * BAND);
        let most = if is_small { most.minimum(SMALL_IMAGE_BLOCK) } else { most };
        let block = (part(channels, &channels.ceil_div(most)).ceil_div(16) * 16)
            .minimum(channels.ceil_div(lanes).maximum(1) * lanes);
        let for_threads = (Size::symbol(THREADS) * 2).ceil_div((images * &strips).maximum(1));
        // Thinner bands are still better than idle threads.
        let others = images * &strips * channels.ceil_div(&block);
        let thin = Size::symbol(THREADS).floor_div(others.maximum(1)).minimum(height.floor_div(2));
        let band = part(height, &height.floor_div(BAND).minimum(for_threads).maximum(thin));
        let grid = [images.clone(), height.ceil_div(&band), strips, channels.ceil_div(&block)];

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
                let start = line * down.stride;
                let stop = line * down.stride + down.reach();
                let copied = line.eq(top).select(start, (stop - down.stride).max(start));
                cx.b.repeat(copied, stop, 1, |source| self.copy_line(cx, &tile, source));
                self.reduce(cx, &tile, start);
                self.finish(cx, &tile, line);
            });
        });
        Size::product(&grid)
    }

    /// Copies a tile's channels. `entries` gives those of one step.
    fn copy<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: &Tile<'b>,
        to: Pointer<'b>,
        entries: impl Fn(Point<'_, 'b>, Size) -> Val<'b>,
    ) {
        let (first, end) = tile.channels;
        Sweep::plain(&self.windows.groups).over(cx, first, end, |step| {
            to.at(step.first - first)
                .store(entries(cx.point(step.tail), step.index).splat(cx.lanes));
        });
    }

    fn copy_weights<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>) {
        let Some(filters) = self.filters else { return };
        let taps = self.windows.taps();
        cx.b.repeat(0, cx.size(&taps), 1, |tap| {
            let before = cx.uniform(tap, &taps) * &self.windows.groups;
            self.copy(cx, tile, tile.weights.at(tap * tile.pitch), |mut point, channel| {
                point.at_offset(filters, &(&before + channel))
            });
        });
    }

    fn copy_line<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, line: Val<'b>) {
        let to = tile.ring.at(line.floor_mod(self.down.reach()) * tile.ring_pitch);
        let line =
            chain(cx.unflatten(&tile.image, self.leading(cx)), self.line(cx, line)).collect_vec();
        let first = tile.columns.0 * self.across.stride;
        let last = (tile.columns.1 - 1) * self.across.stride;
        cx.b.repeat(first, last + self.across.reach(), 1, |column| {
            let place = [line, vec![cx.uniform(column, self.source_width())]].concat();
            let to = to.at((column - first) * tile.pitch);
            self.copy(cx, tile, to, |mut point, channel| {
                point.at(self.image, [&place[..], &[channel]].concat())
            });
        });
    }

    /// Leaves the totals of the windows that start at line `top` of the image.
    fn reduce<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, top: Val<'b>) {
        let Self { down, across, .. } = self;
        let reducer = self.reducer(cx);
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
                            total.set(match self.filters {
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
                for (window, total) in (0..ABREAST).zip(totals) {
                    to.at(tile.pitch * window).store(total.get());
                }
            });
        });
    }

    fn finish<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, line: Val<'b>) {
        let (first, end) = tile.channels;
        let reducer = self.reducer(cx);
        let line = &tile.image * &self.height + cx.uniform(line, &self.height);
        cx.b.repeat(tile.columns.0, tile.columns.1, 1, |column| {
            let totals = tile.totals.at((column - tile.columns.0) * tile.pitch - first);
            let before =
                (line * self.width + cx.uniform(column, self.width)) * &self.windows.groups;
            Sweep::plain(&self.windows.groups).over(cx, first, end, |step| {
                let mut point = cx.point(step.tail);
                point.give(self.result, reducer.finish(totals.at(step.first).load(cx.lanes)));
                point.store_all(&(&before + &step.index));
            });
        });
    }
}
