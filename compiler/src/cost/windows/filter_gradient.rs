//! What the methods for the gradient of a convolution's filters cost.

use opweld_ir::DType;

use super::{BAND_OVERLAP, Method, Plan, Pricing, RUN, SUMS_IN_FLIGHT, is_at_most, number};
use crate::analysis::access::Load;
use crate::analysis::windows::{BAND_PLACES, Windows};
use crate::cost::Arithmetic;
use crate::cost::loads::GATHER;
use crate::cost::product::{BLOCK_ROWS, COPY, packings};

/// Starting a register tile on another line takes about as long as so many places do.
const LINE_START: f64 = 0.5;
/// Its sums are cleared, read back, turned and stored, which takes as long as so many copies.
const MERGING: f64 = 6.0;

impl Pricing<'_> {
    /// The gradient of the result, turned, times a row for each window.
    pub(super) fn filter_gradient(&self) -> Option<Plan> {
        let Windows { is_channels_last, groups, .. } = self.windows;
        // A product with one column is a reduction.
        if !is_channels_last || *groups != 1 || self.windows.taps() * &self.windows.channels == 1 {
            return None;
        }
        let columns = self.taps * self.channels;
        let blocks = (self.outputs / BLOCK_ROWS).ceil();
        let gradients = self.count * self.outputs;
        let rates = &self.machine.rates;
        let turning = rates.turning_flops(self.count, self.outputs) / rates.flops_per_instruction();
        let arithmetic = Arithmetic {
            products: gradients * self.machine.fmas_per_entry(columns),
            rest: self.entries() * self.packing(self.channels, 1) * blocks
                + gradients * turning * packings(columns),
        };
        let demand = [blocks * self.taps * self.count / self.places, packings(columns)];
        Some(Plan { method: Method::Im2col, arithmetic, demand })
    }

    /// Register tiles of entries of a filter by outputs, which run along each line of a band.
    pub(super) fn direct_filter_gradient(&self) -> Option<Plan> {
        let across = self.across().filter(|_| self.fits_bands())?;
        let run = self.channels * if across.dilation == 1 { number(&across.taps) } else { 1.0 };
        let least_rows = SUMS_IN_FLIGHT / self.vectors(self.outputs);
        let idleness = (least_rows / run).max(1.0) * (1.0 + LINE_START / number(&across.output));
        let fmas = self.entries() * self.machine.fmas_per_entry(self.outputs) * idleness;

        let band = self.places * self.channels * self.packing(self.channels, 1) * BAND_OVERLAP;
        let dy = self.count * self.vectors(self.outputs) * COPY;
        // Each band adds to all the sums, and the second launch goes over those of each part.
        let sums = self.taps * self.channels * self.vectors(self.outputs) * COPY;
        let adding = sums * ((self.count / BAND_PLACES as f64).ceil() + MERGING / self.images);
        let rest = fmas + self.groups * (band + dy + adding);
        let arithmetic = Arithmetic { products: 0.0, rest };
        Some(Plan { method: Method::Direct, arithmetic, demand: [BAND_OVERLAP, 1.0] })
    }

    pub(super) fn depthwise_filter_gradient(&self) -> Option<Plan> {
        let Windows { is_channels_last, dtype, .. } = self.windows;
        let across = self.across()?;
        let is_served = !self.machine.is_gpu()
            && self.windows.is_depthwise()
            && dtype.widened() == DType::F32
            && is_at_most(&across.taps, i64::from(i32::MAX));
        if !is_served {
            return None;
        }
        let (len, stride) = if *is_channels_last {
            (self.groups, 1)
        } else {
            (number(&across.output), across.stride)
        };
        let each = (self.machine.rates.loading(Load::of(stride)) + 1.0) * self.vectors(len) / len;
        let ends = if *is_channels_last { 0.0 } else { RUN / 2.0 / len };
        let arithmetic = Arithmetic { products: 0.0, rest: self.entries() * (each + ends) };
        let demand = [self.taps * self.count / self.places, self.taps / number(&across.taps)];
        Some(Plan { method: Method::Stencil, arithmetic, demand })
    }

    /// As primitives, which for a depthwise convolution with its channels last are a reduction.
    pub(super) fn expanded_filter_gradient(&self) -> Arithmetic {
        if self.windows.is_channels_last && self.windows.is_depthwise() {
            return Arithmetic { products: 0.0, rest: self.entries() * self.tap() };
        }
        // The windows lie along the sum, a line at a time, so they are packed and then turned.
        let packing = self
            .across()
            .map_or(GATHER, |across| self.packing(number(&across.output), across.stride));
        let rates = &self.machine.rates;
        let turning = rates.turning_flops(self.taps * self.channels, self.count)
            / rates.flops_per_instruction();
        // They are packed once for all blocks of rows if the result is twice their size.
        let are_few = self.groups == 1.0 && 2.0 * self.count * self.images <= self.outputs;
        let packings = if are_few { 1.0 } else { (self.outputs / BLOCK_ROWS).ceil() };
        let copying = if self.windows.is_channels_last { GATHER } else { packing + turning };
        Arithmetic {
            products: self.count
                * self.groups
                * self.outputs
                * self.machine.fmas_per_entry(self.taps * self.channels),
            rest: self.entries() * copying * packings,
        }
    }
}
