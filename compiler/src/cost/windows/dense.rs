//! What the methods for a convolution that sums over channels cost.

use itertools::Itertools;
use opweld_ir::{DType, Size};

use super::{
    BAND_OVERLAP, MOST_STENCIL_TAPS, Method, Plan, Pricing, SUMS_IN_FLIGHT, is_at_most, number,
};
use crate::analysis::windows::{Kind, Slide, Windows};
use crate::analysis::winograd::{Form, TAPS};
use crate::cost::Arithmetic;
use crate::cost::loads::GATHER;
use crate::cost::product::{BLOCK_ROWS, COPY, best_tile, packings};

/// Transforming one vector at one of Winograd's points, with the guard's measurements.
const TRANSFORM: f64 = 8.0;
/// Transforming a vector of filters during a call takes as long as fetching so many weights. Fitted to
/// ResNet's deepest layers, whose transformed filters are written to memory and read back.
const FETCHES_PER_TRANSFORMED: f64 = 3.0;
/// A direct convolution copies its filters at each call of its kernel, of which a thread makes a few.
const FILTER_COPIES: f64 = 4.0;

/// Waiting for a line of the result. Fitted to the first layers of mobile networks.
const SCATTERED_LINE: f64 = 8.0;

/// Integer products are priced as the dot products that they are with the channels last. Those take
/// four terms at a time, and a plain multiplication of integers takes two instructions.
const WITHOUT_DOTS: f64 = 8.0;

/// With more, Winograd's sums would have to be blocked again to keep their error.
const MOST_WINOGRAD_CHANNELS: i64 = 4096;
/// A direct convolution makes each sum in one go. So many terms, 3x3 by 256, keep its error near 1e-6.
const MOST_DIRECT_TERMS: i64 = 2304;
/// The most entries of one filter, and of the image under one window, that it keeps in scratch memory.
const MOST_DIRECT_ENTRIES: i64 = 1 << 14;

impl Pricing<'_> {
    pub(super) fn im2col(&self) -> Option<Plan> {
        let Windows { is_channels_last, groups, outputs, .. } = self.windows;
        let columns =
            if *is_channels_last { outputs.clone() } else { self.windows.outputs_per_image() };
        // A product with one column is a reduction, and a grouped one has its groups outermost.
        if !self.is_dense() || columns == 1 || *is_channels_last && *groups != 1 {
            return None;
        }
        Some(if *is_channels_last { self.windows_as_rows() } else { self.windows_as_columns() })
    }

    /// The filters times a column for each window. The filters are packed for each image.
    pub(super) fn windows_as_columns(&self) -> Plan {
        let blocks = (self.outputs / BLOCK_ROWS).ceil();
        let packing = match self.across() {
            Some(across) if !self.windows.slides.iter().all(Slide::is_still) => {
                self.packing(number(&across.output), across.stride)
            }
            _ => self.packing(self.count, 1),
        };
        // Filters that no core's cache holds are fetched again for each image.
        let are_kept = self.fits_cache(number(&self.windows.weights()));
        let uses = if are_kept { self.count } else { self.count / self.images };
        let fmas = self.machine.fmas_per_entry(self.count) * self.with_fetching(uses);
        let slowdown = if self.windows.dtype.is_integer() { WITHOUT_DOTS } else { 1.0 };
        let products = self.groups * self.outputs * self.channels * self.taps * fmas * slowdown;
        let rest = self.entries() * packing * blocks
            + self.copying_filters() * self.images
            + self.scattering_planes();
        let demand =
            [blocks * self.taps * self.count / self.places, self.images * packings(self.count)];
        Plan { method: Method::Im2col, arithmetic: Arithmetic { products, rest }, demand }
    }

    fn fits_cache(&self, entries: f64) -> bool {
        let bytes = entries * size_of::<f32>() as f64;
        self.machine.rates.private_cache.is_none_or(|cache| bytes <= cache.bytes)
    }

    /// With the channels first, a panel writes a few lines of every plane. Where those have left the
    /// cache, they are too many streams for it to fetch ahead.
    fn scattering_planes(&self) -> f64 {
        let results = self.count * self.groups * self.outputs;
        if self.fits_cache(results) { 0.0 } else { self.vectors(results) * SCATTERED_LINE }
    }

    /// The same for all images at once, which has enough columns where each image has few. It takes
    /// launches of its own to make the windows or to add them up, and to put the images in order.
    pub(super) fn batched(&self) -> Option<Plan> {
        let Windows { kind, is_channels_last, groups, .. } = self.windows;
        let method = match kind {
            _ if *is_channels_last || *groups != 1 || self.images == 1.0 => return None,
            _ if self.windows.dtype.is_integer() => return None,
            Kind::Convolution => Method::BatchedIm2col,
            Kind::Transposed => Method::BatchedCol2im,
            Kind::FilterGradient | Kind::Pool(_) => return None,
        };
        let across = self.across()?;
        let rates = &self.machine.rates;
        let fmas = self.machine.fmas_per_entry(self.count * self.images) / self.images;
        let products =
            self.outputs * self.channels * self.taps * fmas * self.with_fetching(self.count);
        let storing = rates.uses_per_fetch() / rates.lanes + COPY / rates.lanes;
        let (windowed, plain, each_entry) = if *kind == Kind::Convolution {
            (self.channels, self.outputs, self.packing(number(&across.output), across.stride))
        } else if across.stride == 1 {
            (self.outputs, self.channels, 2.0 * self.packing(number(&across.input), 1))
        } else {
            (self.outputs, self.channels, 2.0 * GATHER)
        };
        let rest = self.count * windowed * self.taps * (each_entry + storing)
            + self.count * plain * (self.packing(self.count, 1) + storing)
            + self.copying_filters();
        Some(Plan { method, arithmetic: Arithmetic { products, rest }, demand: [1.0, 1.0] })
    }

    /// A row for each window times the filters, which are packed at compile time if they are constants.
    fn windows_as_rows(&self) -> Plan {
        let fmas = self.machine.fmas_per_entry(self.outputs) * self.with_fetching(self.count);
        let filters = if self.operands.has_constant_filters { 0.0 } else { self.copying_filters() };
        // With a single channel, a window's runs are its lines.
        let packing = match self.across() {
            Some(across) if self.channels == 1.0 => {
                self.packing(number(&across.taps), across.dilation)
            }
            _ => self.packing(self.channels, 1),
        };
        let arithmetic = Arithmetic {
            products: self.entries() * fmas,
            rest: self.entries() * packing + filters,
        };
        Plan {
            method: Method::Im2col,
            arithmetic,
            demand: [packings(self.outputs) * self.taps * self.count / self.places, 1.0],
        }
    }

    /// Whether bands of the image, and panels of the filters, can be kept in scratch memory.
    pub(super) fn fits_bands(&self) -> bool {
        let Windows { channels, outputs, slides, .. } = self.windows;
        let reach = Size::product(&slides.iter().map(Slide::reach).collect_vec());
        !self.machine.is_gpu()
            && self.windows.is_channels_last
            && self.windows.dtype.widened() == DType::F32
            && !self.windows.is_depthwise()
            && is_at_most(outputs, i64::from(i32::MAX))
            && is_at_most(&(self.windows.taps() * channels), MOST_DIRECT_ENTRIES)
            && is_at_most(&(reach * channels), 16 * MOST_DIRECT_ENTRIES)
            && slides.iter().all(|slide| slide.stride.max(slide.dilation) <= 2 * MOST_STENCIL_TAPS)
    }

    pub(super) fn direct(&self) -> Option<Plan> {
        let Windows { kind, channels, outputs, slides, .. } = self.windows;
        let across = self.across()?;
        let is_transposed = *kind == Kind::Transposed;
        // A transposed convolution's taps take turns along each axis.
        let turns = |slide: &Slide| {
            if is_transposed {
                slide.stride / num_integer::gcd(slide.stride, slide.dilation)
            } else {
                1
            }
        };
        let terms = Size::product(
            &slides.iter().map(|slide| slide.taps.ceil_div(turns(slide))).collect_vec(),
        );
        let is_served = self.fits_bands() && is_at_most(&(terms * channels), MOST_DIRECT_TERMS);
        if !is_served {
            return None;
        }

        let rates = &self.machine.rates;
        let (rows, vectors) = best_tile(
            self.machine.cpu(),
            rates,
            rates.lanes as usize,
            [None, outputs.as_constant()],
        );
        // Tiles run along a line. At its ends a transposed convolution takes a place at a time.
        let width = number(if is_transposed { &across.input } else { &across.output });
        let edges = if is_transposed {
            (number(&across.reach()) / across.stride as f64).ceil() - 1.0
        } else {
            0.0
        };
        let tiles = (width / rows as f64).ceil();
        let least_rows = SUMS_IN_FLIGHT / vectors as f64;
        let idleness = (tiles * (width / tiles).max(least_rows) + edges * least_rows / 2.0) / width;
        let fmas = self.entries() * self.machine.fmas_per_entry(self.outputs) * idleness;

        let packing = self.packing(self.channels, 1).min(self.packing(number(&across.input), 1));
        let band = self.places * self.groups * self.channels * packing * BAND_OVERLAP;
        let filters = self.copying_filters() * (FILTER_COPIES + rates.uses_per_fetch() / COPY);
        let arithmetic = Arithmetic { products: 0.0, rest: fmas + band + filters };
        Some(Plan { method: Method::Direct, arithmetic, demand: [BAND_OVERLAP, FILTER_COPIES] })
    }

    pub(super) fn winograd(&self, form: Form) -> Option<Plan> {
        let Windows { is_channels_last, dtype, groups, channels, outputs, slides, .. } =
            self.windows;
        let is_plain =
            |slide: &Slide| slide.taps == TAPS && slide.stride == 1 && slide.dilation == 1;
        let is_served = !self.machine.is_gpu()
            && self.is_dense()
            && *is_channels_last
            && *dtype == DType::F32
            && *groups == 1
            && is_at_most(channels, MOST_WINOGRAD_CHANNELS)
            && is_at_most(outputs, i64::from(i32::MAX))
            && slides.len() == 2
            && slides.iter().all(is_plain)
            && !self.operands.are_rounded;
        if !is_served {
            return None;
        }
        let patches: f64 =
            slides.iter().map(|slide| number(&slide.output.ceil_div(form.side()))).product();
        let points = form.points().pow(2) as f64 * patches;
        let fmas =
            self.channels * self.machine.fmas_per_entry(self.outputs) * self.with_fetching(patches);
        let transforms = TRANSFORM * (self.vectors(self.channels) + self.vectors(self.outputs));
        let mut rest = points * (fmas + transforms);
        if !self.operands.has_constant_filters {
            let stored = form.matrices() as f64 * self.channels * self.vectors(self.outputs);
            rest += stored * FETCHES_PER_TRANSFORMED * self.machine.rates.uses_per_fetch()
                / self.images;
        }
        let arithmetic = Arithmetic { products: 0.0, rest };
        Some(Plan {
            method: Method::Winograd(form),
            arithmetic,
            demand: [points / self.places, 1.0],
        })
    }
}
