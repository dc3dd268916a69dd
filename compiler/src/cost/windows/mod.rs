//! The methods for a convolution or a pool, and what each costs.
//!
//! The layout pass, fusion and the schedules all ask here, so the method that was priced is the one
//! that is emitted. Work is counted in vector instructions for one image.

mod dense;
mod depthwise;
mod filter_gradient;

use opweld_ir::{Graph, Node, Precision, Size};

use super::Arithmetic;
use super::loads::GATHER;
use super::product::COPY;
use crate::analysis::access::Load;
use crate::analysis::exact::{Exact, fits_bf16};
use crate::analysis::windows::{Kind, Slide, Windows};
use crate::analysis::winograd::{FORMS, Form};
use crate::target::Machine;

/// Finding where a run of a window starts, and whether it lies in a pad. Fitted to im2col's packing.
const RUN: f64 = 12.0;
/// Winograd's forms make the weights larger and the result less exact, so one has to be clearly faster.
const LEAST_WINOGRAD_GAIN: f64 = 1.2;
/// The sums that keep two FMA units with a latency of four cycles busy.
const SUMS_IN_FLIGHT: f64 = 8.0;
/// What neighbouring bands of an image copy twice.
const BAND_OVERLAP: f64 = 1.25;
/// Adding up the lanes of one reduction, and storing that.
const LANE_SUM: f64 = 12.0;

/// The most taps of a stencil along an axis, and the longest step. Those of one axis are unrolled.
const MOST_STENCIL_TAPS: i64 = 32;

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
    /// One matrix product for the windows of all images, which are stored before it.
    BatchedIm2col,
    /// The same for a transposed convolution, whose windows are added up after it.
    BatchedCol2im,
    /// Its primitives, which are fused like any others.
    Expansion,
}

impl Method {
    pub fn is_one_kernel(self) -> bool {
        !matches!(self, Self::BatchedIm2col | Self::BatchedCol2im | Self::Expansion)
    }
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
            .cheapest(pricing.kernels().chain(pricing.expansion()).chain(pricing.batched()))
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
            plans.extend([
                self.filter_gradient(),
                self.direct_filter_gradient(),
                self.depthwise_filter_gradient(),
            ]);
        } else {
            plans.extend([self.im2col(), self.direct(), self.stencil(), self.elementwise()]);
            plans.push(self.transposed_stencil());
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

    fn is_reduction(&self) -> bool {
        self.windows.is_depthwise() && self.windows.kind != Kind::Transposed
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
