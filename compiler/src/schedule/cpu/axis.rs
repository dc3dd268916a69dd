//! Which taps, and which places of the image, each place of a result has along one axis.
//!
//! A convolution's place `p` has every tap `t`, on the image's place `p * stride + t * dilation`. A
//! transposed one's has those for which `i * stride + t * dilation = p + crop` at some place `i`.

use num_integer::Integer;
use opweld_ir::Size;
use opweld_ir::kernel::Val;

use crate::analysis::windows::Slide;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;

pub(super) struct Axis {
    pub taps: i64,
    stride: i64,
    dilation: i64,
    is_transposed: bool,
    pub input: Size,
    pub output: Size,
    crop: Size,
    /// The most places of the result in a band.
    pub most_places: i64,
}

/// `count` taps, from `first` on and `step` apart, whose places in the image start at `source`.
#[derive(Clone, Copy)]
pub(super) struct Taps<'b> {
    pub count: Val<'b>,
    pub first: Val<'b>,
    pub step: i64,
    pub source: Val<'b>,
    pub source_step: i64,
}

pub(super) fn known(size: &Size) -> i64 {
    size.as_constant().expect("the method needs it to be known")
}

impl Axis {
    pub fn new(slide: &Slide, is_transposed: bool) -> Self {
        Self {
            taps: known(&slide.taps),
            stride: slide.stride,
            dilation: slide.dilation,
            is_transposed,
            input: slide.input.clone(),
            output: slide.output.clone(),
            crop: slide.crop.0.clone(),
            most_places: 1,
        }
    }

    fn reach(&self) -> i64 {
        (self.taps - 1) * self.dilation + 1
    }

    /// Places of the result that are so far apart have the same taps.
    pub fn phases(&self) -> i64 {
        if self.is_transposed { self.stride } else { 1 }
    }

    /// How far apart in the image the neighbours in one phase are.
    pub fn advance(&self) -> i64 {
        if self.is_transposed { 1 } else { self.stride }
    }

    /// The most places of the image in a band.
    pub fn span(&self) -> i64 {
        ((self.most_places - 1) * self.advance() + self.reach() - 1) / self.phases() + 1
    }

    /// The places of the result that so many of the image are enough for.
    pub fn places_within(&self, span: i64) -> i64 {
        (span * self.phases() - self.reach()) / self.advance() + 1
    }

    /// The places of the image that these of the result need.
    pub fn sources<'b>(&self, cx: &Emitter<'b>, (start, end): Range<'b>) -> Range<'b> {
        if !self.is_transposed {
            return (start * self.stride, (end - 1) * self.stride + self.reach());
        }
        let crop = cx.size(&self.crop);
        let first = (start + crop - (self.reach() - 1)).ceil_div(self.stride);
        let last = (end - 1 + crop).floor_div(self.stride);
        (first.max(0), (last + 1).min(cx.size(&self.input)))
    }

    /// The taps of a place's phase, whether or not the image has a place for each.
    fn taps_of_phase<'b>(&self, cx: &Emitter<'b>, place: Val<'b>) -> Taps<'b> {
        let uncropped = place + cx.size(&self.crop);
        let common = self.dilation.extended_gcd(&self.stride);
        let step = self.stride / common.gcd;
        // The least tap for which `tap * dilation = uncropped`, modulo the stride.
        let first = (uncropped.floor_div(common.gcd) * common.x).floor_mod(step);
        let count = (cx.b.index(self.taps) - first).ceil_div(step);
        Taps {
            count: uncropped.floor_mod(common.gcd).eq(0).select(count, 0),
            first,
            step,
            source: (uncropped - first * self.dilation).floor_div(self.stride),
            source_step: -self.dilation / common.gcd,
        }
    }

    pub fn taps_at<'b>(&self, cx: &Emitter<'b>, place: Val<'b>) -> Taps<'b> {
        if !self.is_transposed {
            let count = cx.b.index(self.taps);
            return Taps {
                count,
                first: cx.b.index(0),
                step: 1,
                source: place * self.stride,
                source_step: self.dilation,
            };
        }
        // Later taps lie earlier in the image, so the first may be past its end, and the last before it.
        let all = self.taps_of_phase(cx, place);
        let skipped = (all.source - cx.size(&self.input) + 1).ceil_div(-all.source_step).max(0);
        let end = (all.source.floor_div(-all.source_step) + 1).min(all.count);
        Taps {
            count: end - skipped,
            first: all.first + skipped * all.step,
            source: all.source + skipped * all.source_step,
            ..all
        }
    }

    /// Cuts `count` places of one phase, from `first` on, into tiles of up to `height` that have the
    /// same taps. `visit` gets the number of a tile's first place among them, and its height.
    pub fn each_tile<'b>(
        &self,
        cx: &Emitter<'b>,
        first: Val<'b>,
        count: Val<'b>,
        height: i64,
        visit: impl FnOnce(Val<'b>, Val<'b>),
    ) {
        if !self.is_transposed {
            return cx
                .b
                .repeat(0, count, height, |number| visit(number, (count - number).min(height)));
        }
        // Near either end of the image each place lacks other taps, and is a tile by itself.
        let all = self.taps_of_phase(cx, first);
        let last_source = all.source + (all.count - 1).max(0) * all.source_step;
        let inner_start = (-last_source).max(0).min(count);
        let inner_end = (cx.size(&self.input) - all.source).min(count).max(inner_start);
        cx.b.repeat(0, 3, 1, |part| {
            let of_part = |[before, inner, after]: [Val<'b>; 3]| {
                part.eq(0).select(before, part.eq(1).select(inner, after))
            };
            let start = of_part([cx.b.index(0), inner_start, inner_end]);
            let end = of_part([inner_start, inner_end, count]);
            let step = part.eq(1).select(cx.b.index(height), 1);
            cx.b.repeat(start, end, step, |number| visit(number, (end - number).min(step)));
        });
    }
}

/// Nested loops over `ranges`. `outer` has the counters of those that are open.
pub(super) fn each_place<'b>(
    cx: &Emitter<'b>,
    ranges: &[Range<'b>],
    outer: Vec<Val<'b>>,
    visit: &dyn Fn(&[Val<'b>]),
) {
    let Some((&(start, end), inner)) = ranges.split_first() else { return visit(&outer) };
    cx.b.repeat(start, end, 1, |counter| {
        each_place(cx, inner, [outer, vec![counter]].concat(), visit)
    });
}
