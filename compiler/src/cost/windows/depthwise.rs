//! What the methods for a pool or a depthwise convolution cost.

use opweld_ir::{DType, Reduction};

use super::{
    BAND_OVERLAP, MOST_STENCIL_TAPS, Method, Plan, Pricing, RUN, SUMS_IN_FLIGHT, is_at_most, number,
};
use crate::analysis::access::WIDEST_STRIDE;
use crate::analysis::windows::{Kind, Slide, Windows};
use crate::cost::Arithmetic;
use crate::cost::product::COPY;

/// The most taps that are spelled as elementwise ops, each with its own copy of the prologue: 3x3x3.
const MOST_SPELLED_TAPS: i64 = 27;

impl Pricing<'_> {
    /// Taking in one vector of terms. A maximum has to mind NaNs.
    pub(super) fn combining(&self) -> f64 {
        if self.windows.reduction() == Reduction::Max { 3.0 } else { 1.25 }
    }

    pub(super) fn stencil(&self) -> Option<Plan> {
        let Windows { is_channels_last, dtype, groups, slides, .. } = self.windows;
        let across = self.across()?;
        let is_small = |slide: &Slide| {
            is_at_most(&slide.taps, MOST_STENCIL_TAPS)
                && slide.stride.max(slide.dilation) <= MOST_STENCIL_TAPS
        };
        let is_served = !self.machine.is_gpu()
            && self.is_reduction()
            && dtype.widened() == DType::F32
            && slides.len() <= 2
            && slides.iter().all(is_small)
            && if *is_channels_last { *groups != 1 } else { across.stride <= WIDEST_STRIDE };
        if !is_served {
            return None;
        }
        let rest = if *is_channels_last {
            let copies =
                (self.places + self.count) * (self.vectors(self.groups) * COPY + RUN / 2.0);
            copies + self.count * self.vectors(self.groups) * self.taps * self.combining()
        } else {
            // A single line has one sum in flight for each vector, and not one for each of several lines.
            let waiting = if slides.len() == 1 { SUMS_IN_FLIGHT / 2.0 } else { 1.0 };
            let width = number(&across.output);
            let terms = self.vectors(width) / width * self.taps * self.combining().max(waiting);
            let copies = self.places * self.packing(width, across.stride)
                + self.count * self.packing(width, 1);
            self.groups * (self.count * terms + copies + RUN * self.taps)
        };
        Some(Plan {
            method: Method::Stencil,
            arithmetic: Arithmetic { products: 0.0, rest },
            demand: [BAND_OVERLAP, self.images],
        })
    }

    /// For a transposed one, each place has the few taps that reach it, in a loop.
    pub(super) fn transposed_stencil(&self) -> Option<Plan> {
        let Windows { kind, is_channels_last, dtype, .. } = self.windows;
        let is_served = !self.machine.is_gpu()
            && *kind == Kind::Transposed
            && self.windows.is_depthwise()
            && *is_channels_last
            && dtype.widened() == DType::F32
            && is_at_most(&self.windows.taps(), MOST_STENCIL_TAPS.pow(2));
        if !is_served {
            return None;
        }
        let results = number(&self.windows.outputs_per_image());
        let loops = results * (RUN + self.vectors(self.groups) * COPY);
        let rest = loops + self.count * self.taps * self.vectors(self.groups) * COPY;
        Some(Plan {
            method: Method::Stencil,
            arithmetic: Arithmetic { products: 0.0, rest },
            demand: [self.taps, self.images * self.count],
        })
    }

    /// Reading one tap of one window, with the lanes across the channels or else along the line.
    pub(super) fn tap(&self) -> f64 {
        match self.across() {
            Some(across) if !self.windows.is_channels_last => {
                self.packing(number(&across.output), across.stride)
            }
            _ => self.packing(self.groups, 1),
        }
    }

    pub(super) fn elementwise(&self) -> Option<Plan> {
        if !self.is_reduction() || !is_at_most(&self.windows.taps(), MOST_SPELLED_TAPS) {
            return None;
        }
        let rest = self.entries() * (self.tap() + self.combining() / self.machine.rates.lanes);
        let demand = [self.taps * self.count / self.places, self.images * self.count];
        Some(Plan {
            method: Method::Elementwise,
            arithmetic: Arithmetic { products: 0.0, rest },
            demand,
        })
    }
}
