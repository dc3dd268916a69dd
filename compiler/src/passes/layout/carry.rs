//! The ops that work as well with the channels last.

use itertools::Itertools;
use opweld_ir::{Node, Op, Reduction, Value};

use super::order::{moved, moved_axis};
use super::windows::Slides;
use super::{Mover, Result, Twin};

/// The operands that an op takes in its own layout. None, if it needs the channels first.
pub(super) fn carried_operands(node: &Node) -> &[Value] {
    match node.op {
        _ if node.op.is_elementwise() => &node.args,
        Op::Concat { .. } => &node.args,
        Op::Conv { .. }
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
    pub(super) fn carry(&mut self, node: &Node, args: &[Value]) -> Result {
        if node.op.is_elementwise() {
            return self.elementwise(node, args);
        }
        let (rank, mut args) = (self.graph.ty(args[0]).rank(), args.to_vec());
        for arg in &mut args[..carried_operands(node).len()] {
            *arg = self.channels_last(*arg, rank)?;
        }
        let value = match &node.op {
            Op::MaxPool { window, strides, dilations }
            | Op::AvgPool { window, strides, dilations } => {
                let is_max = matches!(node.op, Op::MaxPool { .. });
                let axes = (rank - window.len()..rank).map(|axis| moved_axis(axis, rank));
                let slides = Slides::new(axes, window, strides, dilations);
                self.pool(if is_max { Reduction::Max } else { Reduction::Mean }, args[0], &slides)
            }
            op => self.graph.add(with_moved_axes(op.clone(), rank), &args),
        }?;
        if self.graph.ty(value).rank() < rank {
            return Ok(value);
        }
        self.channels_first(Twin { value, groups: 1 })
    }

    /// It follows its latest operand, whose product it may be the epilogue of.
    fn elementwise(&mut self, node: &Node, args: &[Value]) -> Result {
        let whole = args.iter().filter(|&&arg| self.graph.ty(arg).shape == node.ty.shape);
        let latest = whole.filter_map(|arg| self.twins.get(arg)).max_by_key(|twin| twin.value);
        let groups = latest.map_or(1, |twin| twin.groups);
        let arranged = |&arg: &Value| match self.graph.ty(arg).rank() {
            0 => Ok(arg),
            _ => self.grouped(arg, node.ty.rank(), groups),
        };
        let args: Vec<_> = args.iter().map(arranged).try_collect()?;
        let value = self.graph.add(node.op.clone(), &args)?;
        self.channels_first(Twin { value, groups })
    }
}

/// A reduction keeps its axes, so that the others can be put back in order.
fn with_moved_axes(mut op: Op, rank: usize) -> Op {
    match &mut op {
        Op::Pad { pads, .. } => *pads = moved(pads),
        Op::Reduce { axes, keep, .. } => {
            *axes = axes.iter().map(|&axis| moved_axis(axis, rank)).sorted().collect();
            *keep = true;
        }
        Op::Concat { axis }
        | Op::Slice { axis, .. }
        | Op::Softmax { axis }
        | Op::GroupNorm { axis, .. }
        | Op::InstanceNorm { axis, .. }
        | Op::BatchNorm { axis, .. }
        | Op::FrozenBatchNorm { axis, .. }
        | Op::RunningMean { axis, .. }
        | Op::RunningVariance { axis, .. } => *axis = moved_axis(*axis, rank),
        _ => unreachable!("{} does not carry a layout", op.name()),
    }
    op
}
