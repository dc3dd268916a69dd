//! The meaning of each named op, as primitives. Half floats are widened to f32 and rounded once.

mod activation;
mod attention;
mod elementary;
mod norm;
mod quantization;
mod random;
mod resize;
mod splice;
mod stretch;
mod window;

pub(crate) use activation::{GELU_CUBIC, gelu_slope};
pub(crate) use norm::{Norm, all_but};
pub(crate) use quantization::Swizzle;
pub(crate) use splice::spliced_lines;
pub use window::channels_first_orders;
pub(crate) use window::{Steps, step_at};

use super::Binary::{Div, Eq, Max, Ne, Or};
use super::{Op, Reduction};
use crate::gradient::attention_gradients;
use crate::{DType, Graph, GraphError, Size, Type, Value};

type Result<T = Value> = std::result::Result<T, GraphError>;

/// Adds the primitives that `op` stands for to `graph`. A primitive stands for itself.
pub fn expand(graph: &mut Graph, op: &Op, args: &[Value]) -> Result {
    if !op.is_named() {
        return graph.add(op.clone(), args);
    }
    let (Type { dtype, shape }, _) = graph.infer(op, args)?;
    if let Op::Quantize { .. } | Op::Dequantize { .. } = op {
        return Expansion { graph, dtype: DType::F32 }.quantization(op, args, shape);
    }
    if let Op::Stretch { axis, .. } = *op {
        return Expansion { graph, dtype: DType::I64 }.stretch(args[0], axis, shape);
    }
    if let Op::Splice { axis } = *op {
        return splice::splice(graph, args, axis);
    }
    let wide = graph.ty(args[0]).dtype.widened();
    let mut e = Expansion { graph, dtype: wide };
    if let Op::Resize { axis } = *op {
        let result = e.resize(args, axis)?;
        return e.cast(result, dtype);
    }
    let widen =
        |&arg| if e.graph.ty(arg).dtype == DType::Bool { Ok(arg) } else { e.cast(arg, e.dtype) };
    let args = args.iter().map(widen).collect::<Result<Vec<_>>>()?;
    let x = args[0];
    let result = match *op {
        Op::Relu => e.with_number(Max, x, 0.0),
        Op::Elementary(op) => e.elementary(op, &args),
        Op::Sigmoid => e.sigmoid(x),
        Op::Silu => e.gated(x, x),
        Op::Softplus => e.softplus(x),
        Op::Gelu => e.gelu(x),
        Op::GeluTanh => e.gelu_tanh(x),
        Op::RandomBits => e.random_bits(x, args[1]),
        Op::Softmax { axis } => e.softmax(x, axis),
        Op::LayerNorm { .. }
        | Op::RmsNorm { .. }
        | Op::GroupNorm { .. }
        | Op::InstanceNorm { .. }
        | Op::BatchNorm { .. } => e.norm(op, x, &args[1..]),
        Op::FrozenBatchNorm { axis, eps } => e.frozen_norm(&args, axis, eps),
        Op::RunningMean { axis, momentum } => e.running_mean(x, args[1], axis, momentum),
        Op::RunningVariance { axis, momentum, biased } => {
            e.running_variance(x, args[1], axis, momentum, biased)
        }
        Op::Argmax { axis, keep, last } => e.position_of(Reduction::Max, x, axis, keep, last),
        Op::Argmin { axis, keep, last } => e.position_of(Reduction::Min, x, axis, keep, last),
        Op::Unstretch { axis, .. } => e.unstretch(x, axis, shape),
        Op::Conv { ref strides, ref dilations, groups } => {
            e.conv(&args, (strides, dilations), groups, shape)
        }
        Op::ConvTranspose { ref strides, ref dilations, groups, ref crops } => {
            e.conv_transpose(&args, (strides, dilations), groups, crops)
        }
        Op::ConvFilterGradient { ref strides, ref dilations, groups, .. } => {
            e.conv_filter_gradient(&args, (strides, dilations), groups, shape)
        }
        Op::ChannelsLast(ref conv) => e.channels_last(conv, &args),
        Op::MaxPool { ref window, ref strides, ref dilations } => {
            e.pool(Reduction::Max, x, window, (strides, dilations))
        }
        Op::AvgPool { ref window, ref strides, ref dilations } => {
            e.pool(Reduction::Mean, x, window, (strides, dilations))
        }
        Op::Attention { scale, causal, nan_rows } => e.attention(&args, scale, causal, nan_rows),
        Op::Result { ref of, .. } if let Op::Attention { scale, causal, .. } = **of => {
            e.log_sum_exp(&args, scale, causal, shape)
        }
        _ if let Some(attention) = op.differentiated_attention() => {
            Ok(attention_gradients(e.graph, &attention, &args)?[op.position()])
        }
        _ => unreachable!("{} is not a named op", op.name()),
    }?;
    e.cast(result, dtype)
}

/// Adds primitives that compute in `dtype`. The gradients build with it too.
pub(crate) struct Expansion<'g> {
    pub graph: &'g mut Graph,
    pub dtype: DType,
}

impl Expansion<'_> {
    fn apply<const N: usize>(&mut self, op: impl Into<Op>, args: [Value; N]) -> Result {
        self.graph.add(op, &args)
    }

    pub fn number(&mut self, value: f64) -> Value {
        self.graph.scalar(self.dtype, value)
    }

    fn with_number(&mut self, op: impl Into<Op>, x: Value, number: f64) -> Result {
        let number = self.number(number);
        self.apply(op, [x, number])
    }

    fn cast(&mut self, x: Value, to: DType) -> Result {
        if self.graph.ty(x).dtype == to { Ok(x) } else { self.apply(Op::Cast { to }, [x]) }
    }

    fn reciprocal(&mut self, x: Value) -> Result {
        let one = self.number(1.0);
        self.apply(Div, [one, x])
    }

    fn reduce(&mut self, kind: Reduction, x: Value, axes: Vec<usize>) -> Result {
        self.apply(Op::Reduce { kind, axes, keep: true }, [x])
    }

    pub fn size(&mut self, of: Size) -> Result {
        let size = self.apply(Op::Size { of }, [])?;
        self.cast(size, self.dtype)
    }

    fn shape(&self, x: Value) -> Vec<Size> {
        self.graph.ty(x).shape.clone()
    }

    fn reshape(&mut self, x: Value, shape: Vec<Size>) -> Result {
        if self.shape(x) == shape { Ok(x) } else { self.apply(Op::Reshape { shape }, [x]) }
    }

    /// Shapes a vector so that it broadcasts along `axis` of `like`. A scalar stays as it is.
    pub fn along(&mut self, vector: Value, axis: usize, like: Value) -> Result {
        let mut shape = self.shape(vector);
        if !shape.is_empty() {
            shape.resize(self.graph.ty(like).rank() - axis, 1.into());
        }
        self.reshape(vector, shape)
    }

    fn position_of(
        &mut self,
        extreme: Reduction,
        x: Value,
        axis: usize,
        keep: bool,
        last: bool,
    ) -> Result {
        let best = self.reduce(extreme, x, vec![axis])?;
        let equal = self.apply(Eq, [x, best])?;
        let is_nan = self.apply(Ne, [x, x])?;
        let is_best = self.apply(Or, [equal, is_nan])?;
        let positions = self.apply(Op::Iota { len: self.shape(x)[axis].clone() }, [])?;
        let positions = self.along(positions, axis, x)?;
        let (kind, never) =
            if last { (Reduction::Max, -1.0) } else { (Reduction::Min, f64::INFINITY) };
        let never = self.graph.scalar(DType::I64, never);
        let candidates = self.apply(Op::Select, [is_best, positions, never])?;
        self.apply(Op::Reduce { kind, axes: vec![axis], keep }, [candidates])
    }
}
