//! The gradient of a depthwise convolution's filters: for each channel and tap, a sum over all places.
//!
//! The lanes lie across the channels if those are last, and otherwise along a line.
//!
//! ```text
//! for each tile (a vector of channels or one, a tap of each outer axis, some taps along a line):
//!     for each line of each image:
//!         for each place of it, or vector of them: load dy once; for each of those taps: FMA
//!         add those sums to totals in f64
//!     for each tap and channel: run the epilogue
//! ```

use itertools::{Itertools, chain, izip};
use num_integer::Integer;
use opweld_ir::kernel::{Scalar, Val, Variable};
use opweld_ir::{Size, Value};

use crate::analysis::windows::{Slide, Windows};
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Spread, flatten};
use crate::schedule::{Skeleton, Stage, Task};

/// The most taps that a tile sums at once. With their totals, they fill the registers of AVX-512.
const MOST_TAPS: i64 = 8;

/// The most places of a line that are summed in f32, as in a k-block of a product.
const LONGEST_RUN: i64 = 512;

struct Gradient<'a> {
    result: Value,
    windows: &'a Windows,
    outer: &'a [Slide],
    across: &'a Slide,
    /// The taps along a line that one tile has.
    together: i64,
}

/// What a tile sums.
struct Tile<'b> {
    first_channel: Val<'b>,
    channels: Size,
    /// The lanes that have a channel, if the lanes lie across them.
    tail: Option<Val<'b>>,
    outer_taps: Vec<Size>,
    first_tap: Val<'b>,
}

pub(super) fn schedule(task: Task, result: Value, windows: &Windows) -> Stage {
    let (across, outer) =
        windows.slides.split_last().expect("a convolution slides along some axis");
    let taps = across.taps.as_constant().expect("the method needs it to be known");
    let together = Integer::div_ceil(&taps, &Integer::div_ceil(&taps, &MOST_TAPS));
    let gradient = Gradient { result, windows, outer, across, together };
    task.stage(Skeleton::Stencil, task.lanes(Scalar::F32), |cx| gradient.emit(cx))
}

impl Gradient<'_> {
    /// Gives the number of tiles.
    fn emit(&self, cx: &Emitter) -> Size {
        let Windows { groups, is_channels_last, .. } = self.windows;
        let width = if *is_channels_last { cx.lanes as i64 } else { 1 };
        let outer_taps = self.outer.iter().map(|slide| slide.taps.clone());
        let grid = chain!(
            [groups.ceil_div(width)],
            outer_taps,
            [self.across.taps.ceil_div(self.together)]
        )
        .collect_vec();
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let index = cx.unflatten(&cx.uniform(number, &Size::product(&grid)), &grid);
            let first_channel = cx.size(&index[0]) * width;
            let spread = if *is_channels_last {
                Spread::Consecutive(first_channel)
            } else {
                Spread::Uniform(first_channel)
            };
            let is_whole = groups.exact_div(width).is_some();
            let tile = Tile {
                first_channel,
                channels: cx.name(spread, groups),
                tail: if is_whole {
                    None
                } else {
                    Some(cx.first_lanes(cx.size(groups) - first_channel))
                },
                outer_taps: index[1..grid.len() - 1].to_vec(),
                first_tap: cx.size(&index[grid.len() - 1]) * self.together,
            };
            self.finish(cx, &tile, &self.sum(cx, &tile));
        });
        Size::product(&grid)
    }

    fn zeros<'b>(&self, cx: &Emitter<'b>, of: Scalar) -> Vec<Variable<'b>> {
        (0..self.together).map(|_| cx.b.variable(cx.b.float(of, 0.0).splat(cx.lanes))).collect()
    }

    fn sum<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>) -> Vec<Variable<'b>> {
        let totals = self.zeros(cx, Scalar::F64);
        let lines = chain([&self.windows.images], self.outer.iter().map(|slide| &slide.output))
            .cloned()
            .collect_vec();
        let len = &self.across.output;
        cx.b.repeat(0, cx.size(&Size::product(&lines)), 1, |line| {
            let line = cx.unflatten(&cx.uniform(line, &Size::product(&lines)), &lines);
            let line = izip!(&line, &lines)
                .map(|(place, len)| cx.uniform(cx.size(place), len))
                .collect_vec();
            cx.b.repeat(0, cx.size(len), LONGEST_RUN, |start| {
                let end = (start + LONGEST_RUN).min(cx.size(len));
                let sums = self.zeros(cx, Scalar::F32);
                if self.windows.is_channels_last {
                    cx.b.repeat(start, end, 1, |place| {
                        self.add(cx, tile, &line, &cx.uniform(place, len), tile.tail, &sums)
                    });
                } else {
                    Sweep::plain(len).over(cx, start, end, |step| {
                        self.add(cx, tile, &line, &step.index, step.tail, &sums)
                    });
                }
                for (total, sum) in totals.iter().zip(sums) {
                    total.set(total.get() + sum.get().to(Scalar::F64));
                }
            });
        });
        totals
    }

    /// The terms of one place, or of a vector of them. `line` has its image, and its other places.
    fn add<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: &Tile<'b>,
        line: &[Size],
        place: &Size,
        tail: Option<Val<'b>>,
        sums: &[Variable<'b>],
    ) {
        let args = &cx.body.node(self.result).args;
        let mut point = cx.point(tail);
        let dy =
            point.at(args[1], self.index(&tile.channels, chain(line, [place]).cloned().collect()));
        let source =
            |slide: &Slide, place: &Size, tap: &Size| place * slide.stride + tap * slide.dilation;
        for (number, sum) in (0..).zip(sums) {
            let outer = izip!(self.outer, &line[1..], &tile.outer_taps)
                .map(|(slide, place, tap)| source(slide, place, tap));
            let places = chain!(
                [line[0].clone()],
                outer,
                [source(self.across, place, &self.tap(cx, tile, number))]
            );
            let more = point
                .at(args[0], self.index(&tile.channels, places.collect()))
                .mul_add(dy, sum.get());
            sum.set(tail.map_or(more, |tail| tail.select(more, sum.get())));
        }
    }

    /// One of the tile's taps along a line. The last tile may repeat the last.
    fn tap<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, number: i64) -> Size {
        let taps = &self.across.taps;
        if *taps == self.together {
            return number.into();
        }
        cx.uniform((tile.first_tap + number).min(cx.size(taps) - 1), taps)
    }

    /// In either operand, from its image and its places.
    fn index(&self, channels: &Size, mut index: Vec<Size>) -> Vec<Size> {
        index.insert(if self.windows.is_channels_last { index.len() } else { 1 }, channels.clone());
        index
    }

    /// In either layout the result is a row of taps for each channel.
    fn finish<'b>(&self, cx: &Emitter<'b>, tile: &Tile<'b>, totals: &[Variable<'b>]) {
        let Windows { groups, is_channels_last, slides, .. } = self.windows;
        let lanes = cx.lanes as i64;
        let results = cx.scratch(Scalar::F32, self.together * lanes);
        for (number, total) in (0..).zip(totals) {
            let total =
                if *is_channels_last { total.get() } else { total.get().fold_lanes(|a, b| a + b) };
            results.at(number * lanes).store(total.to(Scalar::F32));
        }
        let shape = chain([groups], slides.iter().map(|slide| &slide.taps)).cloned().collect_vec();
        let channels = if *is_channels_last {
            (cx.size(groups) - tile.first_channel).min(lanes)
        } else {
            cx.b.index(1)
        };
        let taps = (cx.size(&self.across.taps) - tile.first_tap).min(self.together);
        cx.b.repeat(0, channels, 1, |lane| {
            cx.b.repeat(0, taps, 1, |number| {
                let channel = cx.uniform(tile.first_channel + lane, groups);
                let tap = cx.uniform(tile.first_tap + number, &self.across.taps);
                let index = chain!([channel], tile.outer_taps.clone(), [tap]).collect_vec();
                let mut point = cx.point(None);
                point.give(self.result, results.at(number * lanes + lane).load(1));
                point.store_all(&flatten(&index, &shape));
            });
        });
    }
}
