//! Stores a model's constant weights in a narrower format.

use std::collections::hash_map::Entry;

use opweld_ir::{Binary, DType, Format, Graph, GraphError, Op, Part, Precision, ScaleRule, Value};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::PrecisionPlan;
use super::round::{along, cast};
use crate::analysis::values::constant;

type Result<T = Value> = std::result::Result<T, GraphError>;

/// Where sums are shorter, as in a depthwise convolution, the scales would outweigh what the codes save.
const SHORTEST_SUM: i64 = 16;

/// What [`Options::quantize`](crate::Options::quantize) stores weights as.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum WeightFormat {
    /// In blocks of 128.
    Int8,
    /// In blocks of 32, with bf16 scales.
    Int4,
    Bf16,
    Mxfp8,
    #[strum(serialize = "mxfp8_e5m2")]
    Mxfp8E5m2,
    Mxfp4,
    Nvfp4,
    Fp8,
    #[strum(serialize = "fp8_e5m2")]
    Fp8E5m2,
    Affine4,
    Affine8,
}

impl WeightFormat {
    /// Their names, which they parse from.
    pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;

    fn codes(self) -> Option<Format> {
        Some(match self {
            Self::Bf16 => return None,
            Self::Int8 => Format::Int8,
            Self::Int4 => Format::Int4,
            Self::Mxfp8 => Format::Mxfp8,
            Self::Mxfp8E5m2 => Format::Mxfp8E5m2,
            Self::Mxfp4 => Format::Mxfp4,
            Self::Nvfp4 => Format::Nvfp4,
            Self::Fp8 => Format::Fp8,
            Self::Fp8E5m2 => Format::Fp8E5m2,
            Self::Affine4 => Format::Affine4,
            Self::Affine8 => Format::Affine8,
        })
    }
}

/// The graph must be folded.
pub(super) fn quantize_weights(source: Graph, plan: &PrecisionPlan) -> Result<Graph> {
    let Some(format) = plan.weights else { return Ok(source) };
    let is_factor = factors(&source);
    // That policy has the same bytes in a form that convolutions multiply as integers.
    let leaves_filters = format == WeightFormat::Int8 && plan.default == Precision::Int8;
    let mut done = FxHashMap::default();
    source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut args = args.to_vec();
        let weights = match node.op {
            Op::Gather { axis } if !is_factor[value.index()] => {
                let last = graph.ty(args[0]).rank() - 1;
                (axis < last).then_some((0, last))
            }
            _ if node.op.is_attention() || node.op.is_convolution() && leaves_filters => None,
            _ if node.op.is_contraction() => {
                let position = usize::from(constant(graph, args[1]).is_some());
                along(&node.op, position, graph.ty(args[position]))
                    .map(|along| (position, along.axis))
            }
            _ => None,
        };
        if let Some((position, axis)) =
            weights.filter(|&(position, axis)| is_worth_it(graph, args[position], axis))
        {
            args[position] = match done.entry((args[position], axis)) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(place) => {
                    *place.insert(through(graph, args[position], axis, format)?)
                }
            };
        }
        Ok(graph.copy(node, &args))
    })
}

fn is_worth_it(graph: &Graph, weights: Value, axis: usize) -> bool {
    let ty = graph.ty(weights);
    constant(graph, weights).is_some()
        && matches!(ty.dtype, DType::F32 | DType::F16 | DType::BF16)
        && ty.shape[axis].as_constant() >= Some(SHORTEST_SUM)
}

/// For each value, whether its elements multiply those of another tensor. A table of such rows has the
/// cosines of a rotary embedding or the like, and no weights.
fn factors(graph: &Graph) -> Vec<bool> {
    let mut is_factor = vec![false; graph.values().len()];
    for value in graph.values().rev() {
        let node = graph.node(value);
        let multiplies = node.op == Binary::Mul.into()
            && node.args.iter().all(|&arg| {
                graph.ty(arg).shape.last().is_some_and(|len| *len != 1)
                    && constant(graph, arg).is_none()
            });
        let moves = node.op.is_view()
            || matches!(node.op, Op::Concat { .. } | Op::Cast { .. } | Op::Stretch { .. });
        if multiplies || moves && is_factor[value.index()] {
            node.args.iter().for_each(|arg| is_factor[arg.index()] = true);
        }
    }
    is_factor
}

/// `weights`, quantised with blocks along `axis`, and back.
fn through(graph: &mut Graph, weights: Value, axis: usize, wanted: WeightFormat) -> Result {
    let to = graph.ty(weights).dtype;
    // Scales have the dtype of what is quantised, and beside codes of four bits their size counts.
    let is_narrowed = matches!(wanted, WeightFormat::Bf16 | WeightFormat::Int4) && to == DType::F32;
    let weights = if is_narrowed { cast(graph, weights, DType::BF16)? } else { weights };
    let Some(format) = wanted.codes() else { return cast(graph, weights, to) };
    let group = (format == Format::Int8).then_some(128);
    let len = Some(graph.ty(weights).shape[axis].clone());
    let quantize = Op::Quantize { format, axis, group, rule: ScaleRule::Ceil, part: Part::Codes };
    let parts = graph.add_parts(&quantize, &[weights], false)?;
    graph.add(Op::Dequantize { format, axis, group, len, swizzled: false, to }, &parts)
}
