//! The ops that work as well with the channels last.

use itertools::{Itertools, chain};
use opweld_ir::{Graph, Node, Op, Size, Value, channels_first_orders};

use super::order::{moved, moved_axis};
use super::{Mover, Result};

/// The operands that an op takes in its own layout. None, if it needs the channels first.
pub(super) fn carried_operands<'n>(graph: &Graph, node: &'n Node) -> &'n [Value] {
    match node.op {
        _ if node.op.is_elementwise() => &node.args,
        Op::Concat { .. } | Op::ConvFilterGradient { .. } => &node.args,
        Op::Resize { axis } if axis > 1 && graph.ty(node.args[1]).rank() == 2 => &node.args[..1],
        Op::Conv { .. }
        | Op::ConvTranspose { .. }
        | Op::MaxPool { .. }
        | Op::AvgPool { .. }
        | Op::Pad { .. }
        | Op::Slice { .. }
        | Op::Reduce { .. }
        | Op::Softmax { .. }
        | Op::GroupNorm { axis: 1, .. }
        | Op::InstanceNorm { axis: 1, .. }
        | Op::BatchNorm { .. }
        | Op::FrozenBatchNorm { .. }
        | Op::RunningMean { .. }
        | Op::RunningVariance { .. } => &node.args[..1],
        _ => &[],
    }
}

/// Whether the result of an op that carries the layout has it too.
pub(super) fn has_twin(op: &Op) -> bool {
    !matches!(
        op,
        Op::Reduce { keep: false, .. } | Op::RunningMean { .. } | Op::RunningVariance { .. }
    )
}

impl Mover<'_> {
    /// `args` are the operands of `node` in the new graph, with their channels first.
    pub(super) fn carry(&mut self, node: &Node, args: &[Value]) -> Result {
        let is_elementwise = node.op.is_elementwise();
        let rank = if is_elementwise { node.ty.rank() } else { self.graph.ty(args[0]).rank() };
        let carried = if is_elementwise
            || matches!(node.op, Op::Concat { .. } | Op::ConvFilterGradient { .. })
        {
            args.len()
        } else {
            1
        };
        let mut args = args.to_vec();
        for arg in &mut args[..carried] {
            if self.graph.ty(*arg).rank() > 0 {
                *arg = self.channels_last(*arg, rank)?;
            }
        }
        if node.op.is_convolution() && carried == 1 {
            let [_, order] = channels_first_orders(&node.op, rank);
            args[1] = self.transpose(args[1], (0..rank).sorted_by_key(|&axis| order[axis]))?;
        }
        let value = self.graph.add(with_moved_axes(node.op.clone(), rank), &args)?;
        if self.graph.ty(value).rank() < rank {
            return Ok(value);
        }
        self.channels_first(value)
    }
}

/// A pool's setting for its last axes, for all of them with the channels last.
fn moved_setting<T: Clone>(setting: &[T], still: T, rank: usize) -> Vec<T> {
    moved(&chain(vec![still; rank - setting.len()], setting.iter().cloned()).collect_vec())
}

/// A reduction keeps its axes, so that the others can be put back in order.
fn with_moved_axes(mut op: Op, rank: usize) -> Op {
    match &mut op {
        Op::Conv { .. } | Op::ConvTranspose { .. } | Op::ConvFilterGradient { .. } => {
            return Op::ChannelsLast(op.into());
        }
        Op::MaxPool { window, strides, dilations } | Op::AvgPool { window, strides, dilations } => {
            // The first axis may be `...`, which no window can slide along.
            let skipped = usize::from(window.len() < rank);
            *window = moved_setting(window, Size::from(1), rank).split_off(skipped);
            *strides = moved_setting(strides, 1, rank).split_off(skipped);
            *dilations = moved_setting(dilations, 1, rank).split_off(skipped);
        }
        Op::Pad { pads, .. } => *pads = moved(pads),
        Op::Reduce { axes, keep, .. } => {
            *axes = axes.iter().map(|&axis| moved_axis(axis, rank)).sorted().collect();
            *keep = true;
        }
        Op::Concat { axis }
        | Op::Slice { axis, .. }
        | Op::Resize { axis }
        | Op::Softmax { axis }
        | Op::GroupNorm { axis, .. }
        | Op::InstanceNorm { axis, .. }
        | Op::BatchNorm { axis, .. }
        | Op::FrozenBatchNorm { axis, .. }
        | Op::RunningMean { axis, .. }
        | Op::RunningVariance { axis, .. } => *axis = moved_axis(*axis, rank),
        _ => debug_assert!(op.is_elementwise()),
    }
    op
}
