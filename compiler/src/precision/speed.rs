//! What a policy is estimated to save on a target.

use opweld_ir::{Bindings, DType, Graph, Op, Precision, Size, Value};
use opweld_runtime::Target;

use super::OpKind;
use crate::cost::summing_flops;
use crate::machine::Machine;

/// The policies that the search tries. The other variants of MXFP8 are no faster, and less exact.
pub(super) const CANDIDATES: [Precision; 4] =
    [Precision::Tf32, Precision::Bf32, Precision::Fp8, Precision::Mxfp8];

/// A policy counts as faster if it saves this much of the time, which the estimates may be off by.
const LEAST_GAIN: f64 = 0.15;

/// The flops that quantising and decoding one element take the place of.
const QUANTIZING: f64 = 40.0;
const DECODING: f64 = 4.0;

/// Whether the target's instructions make this kind of op clearly faster under `precision`.
#[doc(hidden)]
pub fn is_faster(target: Target, kind: OpKind, precision: Precision) -> bool {
    Machine::of(target).speedups.iter().any(|speedup| {
        let gain = if kind == OpKind::Attention { speedup.attention } else { speedup.products };
        speedup.precision == precision && 1.0 - 1.0 / gain > LEAST_GAIN
    })
}

/// The time that `precision` saves on a contraction at these sizes, if it clearly saves any.
pub(super) fn saving_ns(
    graph: &Graph,
    value: Value,
    precision: Precision,
    machine: &Machine,
    sizes: &Bindings,
) -> Option<f64> {
    let time = |precision| time_ns(graph, value, precision, machine, sizes);
    // Half floats have what 16 bits give already.
    let base =
        time(if graph.ty(value).dtype == DType::F32 { Precision::Fp32 } else { Precision::Bf32 });
    Some(base - time(precision)).filter(|&saving| saving > LEAST_GAIN * base)
}

fn time_ns(
    graph: &Graph,
    value: Value,
    precision: Precision,
    machine: &Machine,
    sizes: &Bindings,
) -> f64 {
    let (node, number) = (graph.node(value), |size: &Size| sizes.value(size).unwrap_or(0) as f64);
    let (costs, count) = (machine.costs, |value: Value| number(&graph.ty(value).count()));
    let types: Vec<_> = node.args.iter().map(|&arg| graph.ty(arg)).collect();
    let speedup = machine.speedups.iter().find(|speedup| speedup.precision == precision);
    let (products, attention) =
        speedup.map_or((1.0, 1.0), |speedup| (speedup.products, speedup.attention));
    let is_column = types[1].rank() < 2 || types[1].shape[types[1].rank() - 1] == 1;
    let (flops, operands, is_tiled) = match node.op {
        Op::Conv { groups, .. } => {
            (2.0 * count(value) * number(&Size::product(&types[1].shape[1..])), 2, groups == 1)
        }
        Op::Attention { .. } => (number(&summing_flops(&node.op, &types, &node.ty)), 3, false),
        _ => (number(&summing_flops(&node.op, &types, &node.ty)), 2, !is_column),
    };
    let mut flops = flops
        / if is_tiled {
            products
        } else if operands == 3 {
            attention
        } else {
            1.0
        };
    let (mut bytes, mut before_ns) = (4.0 * count(value), 0.0);
    for (position, &arg) in node.args.iter().enumerate().take(operands) {
        let (count, is_weight) = (count(arg), matches!(graph.node(arg).op, Op::Constant(_)));
        let is_packed = is_weight && is_tiled && position == 1;
        match precision {
            Precision::Fp32 | Precision::Tf32 => bytes += 4.0 * count,
            Precision::Bf32 => bytes += if is_packed { 2.0 } else { 4.0 } * count,
            _ if is_packed && node.op == Op::Matmul => {
                (bytes, flops) = (bytes + count, flops + DECODING * count)
            }
            // A tensor scale takes a pass of its own.
            _ => {
                let passes = if precision == Precision::Fp8 { 2.0 } else { 1.0 };
                before_ns += passes * costs.kernel_ns(5.0 * count, QUANTIZING * count);
                (bytes, flops) = (bytes + count, flops + QUANTIZING * count);
            }
        }
    }
    before_ns + costs.kernel_ns(bytes, flops)
}
