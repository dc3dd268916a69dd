//! What a policy is estimated to save on a target.

use itertools::Itertools;
use opweld_ir::{Bindings, DType, Graph, Node, Op, Precision, Size, Value};

use super::windows::{Operands, Plan};
use super::{Work, summing_flops};
use crate::analysis::exact::is_decoded;
use crate::analysis::values::is_tiled;
use crate::analysis::windows::Windows;
use crate::target::Machine;

/// The policies that the search tries. The other variants of MXFP8 are no faster, and less exact.
pub(crate) const CANDIDATES: [Precision; 5] =
    [Precision::Tf32, Precision::Bf32, Precision::Fp8, Precision::Mxfp8, Precision::Int8];

/// A policy counts as faster if it saves this much of the time, which the estimates may be off by.
pub(crate) const LEAST_GAIN: f64 = 0.15;

/// The flops that quantising and decoding one element take the place of.
const QUANTIZING: f64 = 40.0;
const DECODING: f64 = 4.0;

/// The rows that are packed and decoded together.
const RECORD: i64 = 32;

pub(crate) struct Speeds<'a> {
    graph: &'a Graph,
    machine: &'a Machine,
    sizes: &'a Bindings,
    /// Whether the weights come from memory at each call. From a cache, narrow ones are no quicker.
    streams_weights: bool,
}

impl<'a> Speeds<'a> {
    pub fn new(
        graph: &'a Graph,
        contractions: &[Value],
        machine: &'a Machine,
        sizes: &'a Bindings,
    ) -> Self {
        let operands = contractions.iter().flat_map(|&value| &graph.node(value).args).unique();
        let bytes = operands.map(|&arg| match &graph.node(arg).op {
            Op::Constant(tensor) => tensor.bytes().len() as i64,
            _ => 0,
        });
        Self {
            graph,
            machine,
            sizes,
            streams_weights: machine.is_gpu()
                || bytes.sum::<i64>() >= machine.cpu().streaming_bytes,
        }
    }

    /// The time that `precision` saves on a contraction, if it clearly saves any.
    pub fn saving_ns(&self, value: Value, precision: Precision) -> Option<f64> {
        let Node { args, ty, .. } = self.graph.node(value);
        // Half floats have what 16 bits give already.
        let base = self
            .time_ns(value, if ty.dtype == DType::F32 { Precision::Fp32 } else { Precision::Bf32 });
        // Quantised operands are narrow as it is, and rounding them again is work.
        let is_open = match precision {
            // Its dot products need constants on the right, as they are or in any integer format.
            Precision::Int8 => self.has_integer_kernel(value),
            _ => !args.iter().any(|&arg| is_decoded(self.graph, arg)),
        };
        Some(base - self.time_ns(value, precision))
            .filter(|&saving| is_open && saving > LEAST_GAIN * base)
    }

    fn has_integer_kernel(&self, value: Value) -> bool {
        let node = self.graph.node(value);
        let is_served = match (&node.op, &self.graph.node(node.args[1]).op) {
            (Op::Matmul | Op::Conv { groups: 1, .. }, Op::Constant(_)) => true,
            (Op::Matmul, Op::Dequantize { format, .. }) => format.minifloat().is_none(),
            _ => false,
        };
        is_served && self.machine.speedup(Precision::Int8).is_some()
    }

    fn number(&self, size: &Size) -> f64 {
        self.sizes.value(size).unwrap_or(0) as f64
    }

    /// A contraction's flops, over how much faster than f32's they are.
    fn flops(&self, value: Value, precision: Precision) -> f64 {
        let node = self.graph.node(value);
        let types = node.args.iter().map(|&arg| self.graph.ty(arg)).collect_vec();
        let speedup = self.machine.speedup(precision);
        let (products, attention) =
            speedup.map_or((1.0, 1.0), |speedup| (speedup.products, speedup.attention));
        let flops = self.number(&summing_flops(&node.op, &types, &node.ty));
        match node.op {
            _ if let Some(windows) = Windows::of(self.graph, node) => {
                let operands = Operands {
                    has_constant_filters: matches!(
                        self.graph.node(node.args[1]).op,
                        Op::Constant(_)
                    ),
                    are_rounded: precision != Precision::Fp32,
                    speedup: if matches!(
                        precision,
                        Precision::Tf32 | Precision::Bf32 | Precision::Int8
                    ) {
                        products
                    } else {
                        1.0
                    },
                };
                let price = |is_channels_last| {
                    let plan = Plan::best(
                        &Windows { is_channels_last, ..windows.clone() },
                        operands,
                        self.machine,
                    );
                    plan.arithmetic.total(operands.speedup)
                };
                // A plan is for the expected sizes, and this is for those of the call.
                flops * price(true).min(price(false)) / (2.0 * windows.terms().expected()).max(1.0)
            }
            _ if node.op.is_attention() => flops / attention,
            _ if is_tiled(self.graph, node) => flops / products,
            _ => flops,
        }
    }

    fn time_ns(&self, value: Value, precision: Precision) -> f64 {
        let node = self.graph.node(value);
        let rates = self.machine.rates;
        let mut bytes = 4.0 * self.number(&node.ty.count());
        let mut flops = self.flops(value, precision);
        let mut before_ns = 0.0;
        let operands = match node.op {
            Op::Attention { .. } => 3,
            Op::AttentionGradient { .. } => 4,
            _ => 2,
        };
        for (position, &arg) in node.args.iter().enumerate().take(operands) {
            let ty = self.graph.ty(arg);
            let is_weight = matches!(self.graph.node(arg).op, Op::Constant(_));
            let count = self.number(&ty.count());
            let read = if is_weight && !self.streams_weights { 0.0 } else { count };
            match precision {
                _ if let Op::Dequantize { format, .. } = self.graph.node(arg).op => {
                    bytes += count * format.bits() as f64 / 8.0
                }
                Precision::Int8 if is_weight => bytes += read,
                Precision::Fp32 | Precision::Tf32 => bytes += 4.0 * read,
                Precision::Bf32 => {
                    bytes += if is_weight && operands == 2 { 2.0 } else { 4.0 } * read
                }
                _ if is_weight && position == 1 && is_tiled(self.graph, node) => {
                    let rows = &ty.shape[ty.rank() - 2];
                    bytes += read * self.number(&(rows.ceil_div(RECORD) * RECORD))
                        / self.number(rows).max(1.0);
                    flops += DECODING * count;
                }
                // A tensor scale takes a pass of its own.
                _ => {
                    let passes = if precision == Precision::Fp8 { 2.0 } else { 1.0 };
                    before_ns +=
                        passes * rates.shared_ns(Work::streamed(5.0 * count, QUANTIZING * count));
                    (bytes, flops) = (bytes + read, flops + QUANTIZING * count);
                }
            }
        }
        before_ns + rates.shared_ns(Work::streamed(bytes, flops))
    }
}
