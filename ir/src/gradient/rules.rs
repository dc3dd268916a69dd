//! Which rule each op has.

use super::term::Term;
use crate::Op;

/// One op on the way back, and the operand whose gradient is wanted.
pub(super) struct Step<'t> {
    pub args: Vec<Term<'t>>,
    pub operand: usize,
    pub y: Term<'t>,
    pub dy: Term<'t>,
}

impl<'t> Step<'t> {
    /// `None` stands for zeros. The caller sums over broadcast axes and rounds to the operand's dtype.
    pub fn gradient(&self, op: &Op) -> Option<Term<'t>> {
        let dy = self.dy;
        let shape = self.args[self.operand].shape();
        Some(match *op {
            Op::Input(_) | Op::Constant(_) | Op::Size { .. } | Op::Iota { .. } => return None,
            Op::Argmax { .. } | Op::Argmin { .. } | Op::StopGradient | Op::Upstream => return None,
            Op::RandomBits | Op::CallNumber | Op::Bitcast { .. } => return None,
            Op::Argsort { .. } | Op::BindSize { .. } => return None,
            Op::WithGradient
            | Op::Call { .. }
            | Op::If { .. }
            | Op::Loop { .. }
            | Op::ResultOf { .. }
            | Op::Quantize { .. }
            | Op::Dequantize { .. }
            | Op::AttentionGradient { .. }
            | Op::ConvFilterGradient { .. } => {
                unreachable!("the sweep sees to {}", op.name())
            }
            Op::Unary(op) => self.unary(op)?,
            Op::Binary(op) => self.binary(op),
            Op::Elementary(op) => self.elementary(op),
            Op::Select => self.select(),
            Op::Cast { .. } | Op::Broadcast { .. } => dy,
            Op::Reduce { kind, ref axes, .. } => self.reduce(kind, axes),
            Op::Matmul => self.matmul(),

            Op::Reshape { .. } => dy.reshape(shape),
            Op::Transpose { ref perm } => self.transpose(perm),
            Op::Slice { axis, ref start, ref len, step } => self.slice(axis, start, len, step),
            Op::Pad { ref pads, mode } => self.pad(pads, mode),
            Op::Unpad { ref pads, mode } => dy.map(Op::Pad { pads: pads.clone(), mode }),
            Op::Window { axis, stride, dilation, .. } => {
                dy.map(Op::Unwindow { axis, size: shape[axis].clone(), stride, dilation })
            }
            Op::Unwindow { axis, stride, dilation, .. } => {
                let len = shape[shape.len() - 1].clone();
                dy.map(Op::Window { axis, len, stride, dilation }).reshape(shape)
            }
            Op::Stretch { axis, .. } => {
                dy.wide().map(Op::Unstretch { axis, size: shape[axis].clone() })
            }
            Op::Unstretch { axis, .. } => dy.map(Op::Stretch { axis, size: shape[axis].clone() }),
            Op::Concat { axis } => self.concat(axis),
            Op::Gather { axis } => self.gather(axis),
            Op::Scatter { axis, update } => self.scatter(axis, update),
            Op::Splice { axis } => self.splice(axis),
            Op::Cumsum { axis, reverse } => dy.map(Op::Cumsum { axis, reverse: !reverse }),

            Op::Relu | Op::Sigmoid | Op::Silu | Op::Softplus | Op::Gelu | Op::GeluTanh => {
                self.activation(op)
            }
            Op::Softmax { axis } => self.softmax(axis),
            Op::Attention { .. } => self.attention(op),
            Op::LayerNorm { .. }
            | Op::RmsNorm { .. }
            | Op::GroupNorm { .. }
            | Op::InstanceNorm { .. }
            | Op::BatchNorm { .. } => self.norm(op),
            Op::FrozenBatchNorm { axis, eps } => self.frozen_norm(axis, eps),
            Op::RunningMean { axis, momentum } | Op::RunningVariance { axis, momentum, .. } => {
                self.running_statistic(op, axis, momentum)
            }
            Op::Conv { ref strides, ref dilations, groups } => {
                self.conv((strides, dilations), groups)
            }
            Op::ConvTranspose { ref strides, ref dilations, groups, ref crops } => {
                self.conv_transpose((strides, dilations), groups, crops)
            }
            Op::ChannelsLast(ref conv) => self.channels_last(conv)?,
            Op::Resize { axis } => self.resize(axis),
            Op::Result { ref of, .. } => self.log_sum_exp(of)?,
            Op::MaxPool { ref window, ref strides, ref dilations }
            | Op::AvgPool { ref window, ref strides, ref dilations } => {
                self.pool(op, window, (strides, dilations))
            }
        })
    }

    /// An operand, in f32 if it is a half float.
    pub fn wide(&self, position: usize) -> Term<'t> {
        self.args[position].wide()
    }
}
