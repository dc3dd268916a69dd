//! The methods for a convolution or a pool, and what each costs.
//!
//! The layout pass, fusion and the schedules all ask here, so the method that was priced is the one
//! that is emitted. Work is counted in vector instructions for one image.

use itertools::Itertools;
use opweld_ir::{DType, Graph, Node, Precision, Reduction, Size};

use super::Arithmetic;
use super::loads::GATHER;
use super::product::{COPY, best_tile, packings};
use crate::analysis::access::{Load, WIDEST_STRIDE};
use crate::analysis::exact::{Exact, fits_bf16};
use crate::analysis::windows::{Kind, Slide, Windows};
use crate::analysis::winograd::{FORMS, Form, TAPS};
use crate::target::Machine;

/// Finding where a run of a window starts, and whether it lies in a pad. Fitted to im2col's packing.
const RUN: f64 = 12.0;
/// The rows in a block of a product. Where windows are its right operand, each block packs them again.
const BLOCK_ROWS: f64 = 192.0;
/// Transforming one vector at one of Winograd's points, with the guard's measurements.
const TRANSFORM: f64 = 8.0;
/// Transforming a vector of filters during a call takes as long as fetching so many weights. Fitted to
/// ResNet's deepest layers, whose transformed filters are written to memory and read back.
const FETCHES_PER_TRANSFORMED: f64 = 3.0;
/// Winograd's forms make the weights larger and the result less exact, so one has to be clearly faster.
const LEAST_WINOGRAD_GAIN: f64 = 1.2;
/// The sums that keep two FMA units with a latency of four cycles busy.
const SUMS_IN_FLIGHT: f64 = 8.0;
/// A direct convolution copies its filters at each call of its kernel, of which a thread makes a few.
const FILTER_COPIES: f64 = 4.0;
/// What neighbouring bands of an image copy twice.
const BAND_OVERLAP: f64 = 1.25;
/// Adding up the lanes of one reduction, and storing that.
const LANE_SUM: f64 = 12.0;

/// With more, Winograd's sums would have to be blocked again to keep their error.
const MOST_WINOGRAD_CHANNELS: i64 = 4096;
/// A direct convolution makes each sum in one go. So many terms, 3x3 by 256, keep its error near 1e-6.
const MOST_DIRECT_TERMS: i64 = 2304;
/// The most entries of one filter, and of the image under one window, that it keeps in scratch memory.
const MOST_DIRECT_ENTRIES: i64 = 1 << 14;
/// The most taps of a stencil along an axis, and the longest step. Those of one axis are unrolled.
const MOST_STENCIL_TAPS: i64 = 32;
/// The most taps that are spelled as elementwise ops, each with its own copy of the prologue: 3x3x3.
const MOST_SPELLED_TAPS: i64 = 27;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Method {
    /// A matrix product, with the windows packed as it goes.
    Im2col,
    /// Register tiles that read a band of the image where it lies.
    Direct,
    Winograd(Form),
    /// A reduction over each window, for pools and depthwise convolutions.
    Stencil,
    /// The same, as a map with a term for each tap.
    Elementwise,
    /// No one kernel: its primitives are fused like any others.
    Expansion,
}

/// What the choice depends on besides the geometry.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Operands {
    pub has_constant_filters: bool,
    /// Whether a policy has rounded them. The result is then to be their own product.
    pub are_rounded: bool,
    /// How much faster than f32's their matrix product is.
    pub speedup: f64,
}

impl Operands {
    /// `inputs` has what is known of the graph's own, if anything is.
    pub fn of(
        graph: &Graph,
        node: &Node,
        machine: &Machine,
        has_constant_filters: bool,
        inputs: &[Exact],
    ) -> Self {
        let factors = &node.args[..node.args.len().min(2)];
        let is_paired = !machine.is_gpu() && factors.iter().all(|&arg| fits_bf16(graph, arg));
        Self {
            has_constant_filters,
            are_rounded: Exact::of_all(graph, factors, inputs).tf32,
            speedup: if is_paired { machine.product_speedup(Precision::Bf32) } else { 1.0 },
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Plan {
    pub method: Method,
    pub arithmetic: Arithmetic,
    /// How often each element of the image is evaluated, and each of the filters.
    pub demand: [f64; 2],
}

impl Plan {
    /// The cheapest.
    pub fn best(windows: &Windows, operands: Operands, machine: &Machine) -> Self {
        let pricing = Pricing::new(windows, operands, machine);
        pricing
            .cheapest(pricing.kernels().chain(pricing.expansion()))
            .expect("every op has its expansion")
    }

    /// The cheapest that is one kernel. An op that has none is expanded before fusion.
    pub fn best_kernel(windows: &Windows, operands: Operands, machine: &Machine) -> Self {
        let pricing = Pricing::new(windows, operands, machine);
        pricing.cheapest(pricing.kernels()).expect("the op would have been expanded")
    }
}

/// The geometry, as numbers.
struct Pricing<'a> {
    windows: &'a Windows,
    operands: Operands,
    machine: &'a Machine,
    /// A batch of unknown size is priced as one image, since more only favour the same method further.
    images: f64,
    groups: f64,
    channels: f64,
    outputs: f64,
    taps: f64,
    /// The places of one image, and its windows.
    places: f64,
    count: f64,
}

fn number(size: &Size) -> f64 {
    size.expected().max(1.0)
}

fn is_at_most(size: &Size, most: i64) -> bool {
    size.as_constant().is_some_and(|size| (1..=most).contains(&size))
}

impl<'a> Pricing<'a> {
    fn new(windows: &'a Windows, operands: Operands, machine: &'a Machine) -> Self {
        Self {
            windows,
            operands,
            machine,
            images: windows.images.hinted().unwrap_or(1).max(1) as f64,
            groups: number(&windows.groups),
            channels: number(&windows.channels),
            outputs: number(&windows.outputs),
            taps: number(&windows.taps()),
            places: number(&windows.inputs_per_image()),
            count: number(&windows.windows_per_image()),
        }
    }

    fn kernels(&self) -> impl Iterator<Item = Plan> {
        let mut plans = Vec::new();
        if self.windows.kind == Kind::FilterGradient {
            plans.extend([self.filter_gradient(), self.depthwise_filter_gradient()]);
        } else {
            plans.extend([self.im2col(), self.direct(), self.stencil(), self.elementwise()]);
            plans.extend(FORMS.map(|form| self.winograd(form)));
        }
        plans.into_iter().flatten()
    }

    /// In flops for all images.
    fn cheapest(&self, plans: impl Iterator<Item = Plan>) -> Option<Plan> {
        let price = |plan: &Plan| match plan.method {
            Method::Winograd(_) => plan.arithmetic.rest * LEAST_WINOGRAD_GAIN,
            _ => plan.arithmetic.total(self.operands.speedup),
        };
        let best = plans.min_by(|a, b| price(a).total_cmp(&price(b)))?;
        let scale = self.windows.images.expected() * self.machine.rates.flops_per_instruction();
        Some(Plan { arithmetic: best.arithmetic * scale, ..best })
    }

    fn vectors(&self, len: f64) -> f64 {
        self.machine.rates.vectors(len)
    }

    /// The last axis that the windows slide along.
    fn across(&self) -> Option<&Slide> {
        self.windows.slides.last()
    }

    /// Copying one element of a run of `len`, whose entries are `stride` apart.
    fn packing(&self, len: f64, stride: i64) -> f64 {
        let per_vector = COPY - 1.0 + self.machine.rates.loading(Load::of(stride));
        (RUN + self.vectors(len) * per_vector) / len
    }

    /// What one of `uses` of a weight counts for, given that the weight has to be fetched first.
    fn with_fetching(&self, uses: f64) -> f64 {
        let uses = uses * self.images;
        let fetching = self.machine.rates.uses_per_fetch();
        (uses.max(fetching) + uses.min(fetching) / 2.0) / uses
    }

    /// Copying all the filters once, shared among the images.
    fn copying_filters(&self) -> f64 {
        number(&self.windows.weights()) / self.machine.rates.lanes * COPY / self.images
    }

    /// The entries of all windows.
    fn entries(&self) -> f64 {
        self.count * self.groups * self.channels * self.taps
    }

    fn is_dense(&self) -> bool {
        self.windows.kind == Kind::Convolution && !self.windows.is_depthwise()
    }

    fn im2col(&self) -> Option<Plan> {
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
    fn windows_as_columns(&self) -> Plan {
        let blocks = (self.outputs / BLOCK_ROWS).ceil();
        let packing = match self.across() {
            Some(across) if !self.windows.slides.iter().all(Slide::is_still) => {
                self.packing(number(&across.output), across.stride)
            }
            _ => self.packing(self.count, 1),
        };
        // Filters that no core's cache holds are fetched again for each image.
        let bytes = number(&self.windows.weights()) * size_of::<f32>() as f64;
        let are_kept = self.machine.rates.private_cache.is_none_or(|cache| bytes <= cache.bytes);
        let uses = if are_kept { self.count } else { self.count / self.images };
        let fmas = self.machine.fmas_per_entry(self.count) * self.with_fetching(uses);
        let products = self.groups * self.outputs * self.channels * self.taps * fmas;
        let rest = self.entries() * packing * blocks + self.copying_filters() * self.images;
        let demand =
            [blocks * self.taps * self.count / self.places, self.images * packings(self.count)];
        Plan { method: Method::Im2col, arithmetic: Arithmetic { products, rest }, demand }
    }

    /// A row for each window times the filters, which are packed at compile time if they are constants.
    fn windows_as_rows(&self) -> Plan {
        let fmas = self.machine.fmas_per_entry(self.outputs) * self.with_fetching(self.count);
        let filters = if self.operands.has_constant_filters { 0.0 } else { self.copying_filters() };
        let arithmetic = Arithmetic {
            products: self.entries() * fmas,
            rest: self.entries() * self.packing(self.channels, 1) + filters,
        };
        Plan {
            method: Method::Im2col,
            arithmetic,
            demand: [packings(self.outputs) * self.taps * self.count / self.places, 1.0],
        }
    }

    /// The gradient of the result, turned, times a row for each window.
    fn filter_gradient(&self) -> Option<Plan> {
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

    fn depthwise_filter_gradient(&self) -> Option<Plan> {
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
    fn expanded_filter_gradient(&self) -> Arithmetic {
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
        let copying = if self.windows.is_channels_last { GATHER } else { packing + turning };
        Arithmetic {
            products: self.count
                * self.groups
                * self.outputs
                * self.machine.fmas_per_entry(self.taps * self.channels),
            rest: self.entries() * copying * (self.outputs / BLOCK_ROWS).ceil(),
        }
    }

    fn direct(&self) -> Option<Plan> {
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
        let reach = Size::product(&slides.iter().map(Slide::reach).collect_vec());
        let is_served = !self.machine.is_gpu()
            && self.windows.is_channels_last
            && self.windows.dtype.widened() == DType::F32
            && !self.windows.is_depthwise()
            && is_at_most(outputs, i64::from(i32::MAX))
            && is_at_most(&(terms * channels), MOST_DIRECT_TERMS)
            && is_at_most(&(self.windows.taps() * channels), MOST_DIRECT_ENTRIES)
            && is_at_most(&(reach * channels), 16 * MOST_DIRECT_ENTRIES)
            && slides.iter().all(|slide| slide.stride.max(slide.dilation) <= 2 * MOST_STENCIL_TAPS);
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

    fn winograd(&self, form: Form) -> Option<Plan> {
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

    fn is_reduction(&self) -> bool {
        self.windows.is_depthwise() && self.windows.kind != Kind::Transposed
    }

    /// Taking in one vector of terms. A maximum has to mind NaNs.
    fn combining(&self) -> f64 {
        if self.windows.reduction() == Reduction::Max { 3.0 } else { 1.25 }
    }

    fn stencil(&self) -> Option<Plan> {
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

    /// Reading one tap of one window, with the lanes across the channels or else along the line.
    fn tap(&self) -> f64 {
        match self.across() {
            Some(across) if !self.windows.is_channels_last => {
                self.packing(number(&across.output), across.stride)
            }
            _ => self.packing(self.groups, 1),
        }
    }

    fn elementwise(&self) -> Option<Plan> {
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

    /// `None` for a dense convolution that has a kernel, since that is its expansion, kept together.
    fn expansion(&self) -> Option<Plan> {
        let is_channels_last = self.windows.is_channels_last;
        let arithmetic = if self.windows.kind == Kind::FilterGradient {
            if self.kernels().next().is_some() {
                return None;
            }
            self.expanded_filter_gradient()
        } else if self.windows.kind == Kind::Transposed {
            // The windows are stored, and then read back to be added up.
            let terms = self.count * self.groups * self.outputs * self.taps;
            let rates = &self.machine.rates;
            // Each is written and read, as two weights would be fetched from a cache twice as fast as memory.
            let storing = rates.uses_per_fetch() / rates.lanes;
            let adding = if is_channels_last {
                self.packing(self.groups * self.outputs, 1)
            } else {
                2.0 * GATHER
            };
            let columns = if is_channels_last { self.outputs * self.taps } else { self.count };
            let fmas =
                self.machine.fmas_per_entry(columns) / columns * self.with_fetching(self.count);
            let products = if self.windows.is_depthwise() && is_channels_last {
                0.0
            } else {
                terms * self.channels * fmas
            };
            Arithmetic { products, rest: terms * (storing + adding) }
        } else if self.is_reduction()
            && (is_channels_last || self.windows.kind != Kind::Convolution)
        {
            // A reduction's lanes lie across its results, or along the last axis of each window.
            let along = self.across().filter(|_| !is_channels_last).map(|across| {
                let run = number(&across.taps);
                (self.vectors(run) * self.machine.rates.loading(Load::of(across.dilation)) + COPY)
                    / run
                    + LANE_SUM / self.taps
            });
            let across_results = self.tap() * self.combining();
            Arithmetic {
                products: 0.0,
                rest: self.entries()
                    * along.map_or(across_results, |along| along.min(across_results)),
            }
        } else if self.is_dense() && self.kernels().next().is_some() {
            return None;
        } else {
            // With the channels last, that is the channels-first product between transposes.
            let turning = if is_channels_last {
                (self.places * self.channels + self.count * self.outputs) * self.groups * GATHER
            } else {
                0.0
            };
            self.windows_as_columns().arithmetic + Arithmetic { products: 0.0, rest: turning }
        };
        Some(Plan { method: Method::Expansion, arithmetic, demand: [1.0, 1.0] })
    }
}
