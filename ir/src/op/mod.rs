//! The ops: primitives, and named ops that mean their expansion into primitives.

mod attributes;
mod families;
mod format;
mod kinds;
mod named;
mod types;

use serde::{Deserialize, Serialize};

pub(crate) use attributes::Attributes;
pub use format::{Blocks, Format, Minifloat, Part, ScaleRule};
pub use kinds::{Binary, Elementary, NanRows, PadMode, Reduction, Unary, Update};
pub(crate) use named::{
    Expansion, GELU_CUBIC, Norm, Steps, all_but, gelu_slope, spliced_lines, step_at,
};
pub use named::{channels_first_orders, expand};
pub(crate) use types::{Condition, broadcast_shapes, infer};

use crate::{DType, Region, Size, Tensor, Type};

/// A float attribute. Make one with `.into()`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Float(ordered_float::OrderedFloat<f64>);

impl Float {
    pub fn get(self) -> f64 {
        self.0.0
    }
}

impl From<f64> for Float {
    fn from(value: f64) -> Self {
        Self(value.into())
    }
}

/// What a node computes. `docs/ir.md` defines each op and its operands.
#[derive(
    Debug,
    Clone,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Op {
    /// The graph's input at this position.
    #[serde(skip)]
    Input(usize),
    #[serde(skip)]
    Constant(Tensor),
    /// A size as an i64 scalar.
    Size {
        of: Size,
    },
    /// The i64 vector 0, 1, ... `len` - 1.
    Iota {
        len: Size,
    },
    /// How many calls the module has had before this one, as an i64 scalar.
    CallNumber,

    #[serde(skip)]
    Unary(Unary),
    #[serde(skip)]
    Binary(Binary),
    /// `(condition, if_true, if_false)`
    Select,
    Cast {
        to: DType,
    },
    /// The same bits, as a dtype of the same width.
    Bitcast {
        to: DType,
    },

    Reduce {
        kind: Reduction,
        axes: Vec<usize>,
        #[serde(default)]
        keep: bool,
    },
    Matmul,

    Reshape {
        shape: Vec<Size>,
    },
    /// Axis `i` of the result is axis `perm[i]` of the operand.
    Transpose {
        perm: Vec<usize>,
    },
    Broadcast {
        shape: Vec<Size>,
    },
    /// Entry `i` along `axis` is the operand's entry `start + i * step`.
    Slice {
        axis: usize,
        #[serde(default)]
        start: Size,
        len: Size,
        #[serde(default = "one")]
        step: i64,
    },
    /// `(x)`, or `(x, fill)` in constant mode. `pads` has a `(before, after)` for each axis.
    Pad {
        pads: Vec<(Size, Size)>,
        #[serde(default)]
        mode: PadMode,
    },
    /// Sliding windows along `axis`, whose entries make a new last axis: entry `j` of window `i` is
    /// the operand's entry `i * stride + j * dilation`.
    Window {
        axis: usize,
        len: Size,
        #[serde(default = "one")]
        stride: i64,
        #[serde(default = "one")]
        dilation: i64,
    },
    /// The adjoint of `Pad`: each entry is the sum of those that such a pad would copy it to.
    Unpad {
        pads: Vec<(Size, Size)>,
        #[serde(default)]
        mode: PadMode,
    },
    /// The adjoint of `Window`: each of `size` entries is the sum of its places in the windows.
    Unwindow {
        axis: usize,
        size: Size,
        #[serde(default = "one")]
        stride: i64,
        #[serde(default = "one")]
        dilation: i64,
    },
    Concat {
        axis: usize,
    },
    /// `(x, indices)`
    Gather {
        #[serde(default)]
        axis: usize,
    },
    /// `(x, indices, updates)`: `x`, with `updates` put where a gather would have taken them from,
    /// in the order of the indices.
    Scatter {
        #[serde(default)]
        axis: usize,
        #[serde(default)]
        update: Update,
    },
    /// Running sums along `axis`, from its start or from its end.
    Cumsum {
        axis: usize,
        #[serde(default)]
        reverse: bool,
    },
    /// The i64 positions that sort `axis`, or the first `len` of them. Equal entries keep their order,
    /// and NaN is greatest.
    Argsort {
        axis: usize,
        #[serde(default)]
        descending: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        len: Option<Size>,
    },

    /// Its operand, an i64 scalar that must not be negative. From here on the symbol `to` stands for it.
    BindSize {
        to: Size,
    },
    /// The first result of `body`, whose inputs are the operands. Here and in the next three ops,
    /// `shape` is that of the result. Its new symbols are bound by it, and its other sizes checked.
    Call {
        body: Region,
        shape: Vec<Size>,
    },
    /// A bool scalar, then the inputs of `then`, and then those of `otherwise`.
    If {
        then: Region,
        #[serde(rename = "else")]
        otherwise: Region,
        shape: Vec<Size>,
    },
    /// Runs `body` on the trip's number and the operands. Its first results replace the `carried`
    /// first operands for the next trip, and the others are stacked along a new first axis.
    Loop {
        body: Region,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        trips: Option<Size>,
        carried: usize,
        /// Whether the first carried value is a bool scalar that ends the loop once it is false.
        #[serde(default)]
        conditional: bool,
        shape: Vec<Size>,
    },
    /// A further result of its operand, which is a `Call`, an `If` or a `Loop`.
    ResultOf {
        position: usize,
        dtype: DType,
        shape: Vec<Size>,
    },

    #[serde(skip)]
    Elementary(Elementary),
    Relu,
    Sigmoid,
    Silu,
    Softplus,
    Gelu,
    GeluTanh,
    /// `(seed, counter)`, both u64: that entry of SplitMix64's stream from that seed.
    RandomBits,
    Softmax {
        axis: usize,
    },
    /// `(x)`, `(x, weight)` or `(x, weight, bias)`, normalised over `axis` and all after it.
    LayerNorm {
        axis: usize,
        eps: Float,
    },
    /// `(x)` or `(x, weight)`, normalised over `axis` and all after it.
    RmsNorm {
        axis: usize,
        eps: Float,
    },
    /// `(q, k, v)`, then perhaps a `mask` of the scores, and then perhaps which weights to `keep`, for
    /// dropout. The scale defaults to 1 / sqrt(depth).
    Attention {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        scale: Option<Float>,
        #[serde(default)]
        causal: bool,
        #[serde(default)]
        nan_rows: NanRows,
    },
    /// `dy`, then an `Attention`'s operands: its gradients by `q`, `k`, `v` and the scores, for each matrix
    /// of its batch. Those of half floats are f32.
    AttentionGradient {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        scale: Option<Float>,
        #[serde(default)]
        causal: bool,
        #[serde(default)]
        nan_rows: NanRows,
    },
    /// The i64 position of the first greatest entry, or of the last. NaN is greatest.
    Argmax {
        axis: usize,
        #[serde(default)]
        keep: bool,
        #[serde(default)]
        last: bool,
    },
    /// Like `Argmax`, but NaN is least.
    Argmin {
        axis: usize,
        #[serde(default)]
        keep: bool,
        #[serde(default)]
        last: bool,
    },

    /// `(x, updates, starts)`: `x`, with `updates` written along `axis` from a start for each entry of the
    /// first axis. That is how a KV cache gets new tokens.
    Splice {
        axis: usize,
    },

    /// The operand with `size` entries along `axis`, where it must have that many or one to repeat.
    Stretch {
        axis: usize,
        size: Size,
    },
    /// The adjoint of `Stretch`: the operand, summed along `axis` if `size` is 1.
    Unstretch {
        axis: usize,
        size: Size,
    },

    /// `(x)`, `(x, weight)` or `(x, weight, bias)`, normalised over each group of each sample's
    /// channels. Here and in the norms that follow, `axis` is that of the channels.
    GroupNorm {
        groups: i64,
        axis: usize,
        eps: Float,
    },
    /// Likewise, over each channel of each sample.
    InstanceNorm {
        axis: usize,
        eps: Float,
    },
    /// Likewise, over each channel of the whole batch.
    BatchNorm {
        axis: usize,
        eps: Float,
    },
    /// `(x, mean, variance)`, then an optional weight and bias: batch norm by given statistics.
    FrozenBatchNorm {
        axis: usize,
        eps: Float,
    },
    /// `(x, old)`: `old`, moved by `momentum` of the way to each channel's mean.
    RunningMean {
        axis: usize,
        momentum: Float,
    },
    /// `(x, old)`: likewise for the variance.
    RunningVariance {
        axis: usize,
        momentum: Float,
        #[serde(default)]
        biased: bool,
    },

    /// `(x, filters)` or `(x, filters, bias)`, channels first and without padding. Here and in
    /// pooling, an empty list of strides or dilations means one for every axis.
    Conv {
        #[serde(default)]
        strides: Vec<i64>,
        #[serde(default)]
        dilations: Vec<i64>,
        #[serde(default = "one")]
        groups: i64,
    },
    /// The adjoint of `Conv`, with its operands. The filters are `[channels, outputs / groups, ..]`.
    /// `crops` takes a `(before, after)` off each axis of the windows; a negative one adds entries.
    ConvTranspose {
        #[serde(default)]
        strides: Vec<i64>,
        #[serde(default)]
        dilations: Vec<i64>,
        #[serde(default = "one")]
        groups: i64,
        #[serde(default)]
        crops: Vec<(Size, Size)>,
    },
    /// `(x, dy)`: the gradient of the filters of that `Conv`, whose windows have the sizes `window`.
    ConvFilterGradient {
        window: Vec<Size>,
        #[serde(default)]
        strides: Vec<i64>,
        #[serde(default)]
        dilations: Vec<i64>,
        #[serde(default = "one")]
        groups: i64,
    },
    /// That `Conv` or `ConvTranspose`, of an image and a result that have their channels last. The
    /// filters have their taps first, then the axis that is summed, and then that of the outputs.
    /// A `ConvFilterGradient` has the second axis last in both operands and in its result.
    #[serde(skip)]
    ChannelsLast(Box<Op>),
    /// `(x, indices, weights)`: along `axis`, each entry is a weighted sum of some of `x`'s. Both tables
    /// are `[taps, ..]`, and their other axes take the place of `axis`. A tap outside `x` is skipped.
    Resize {
        axis: usize,
    },
    /// The greatest entry of each window over the last axes, which has the sizes `window`.
    MaxPool {
        window: Vec<Size>,
        #[serde(default)]
        strides: Vec<i64>,
        #[serde(default)]
        dilations: Vec<i64>,
    },
    /// The mean of each such window.
    AvgPool {
        window: Vec<Size>,
        #[serde(default)]
        strides: Vec<i64>,
        #[serde(default)]
        dilations: Vec<i64>,
    },

    /// The result at `position` of an op that has [several](Op::results), on that op's operands. The
    /// op itself stands for its first. One kernel gives all of them.
    #[serde(skip)]
    Result {
        of: Box<Op>,
        position: usize,
    },
    /// The operand, through which no gradient flows back.
    StopGradient,
    /// Zeros like the operand, which stand for its gradient in a `WithGradient`.
    Upstream,
    /// `(y, upstream, x, grad_x, ...)`: `y`, whose gradient goes to each `x` as that `grad_x`, computed
    /// with `y`'s gradient in place of `upstream`.
    WithGradient,

    /// One `part` of the operand in `format`, with its blocks along `axis`. A format that has a
    /// tensor scale takes that as a second operand, for every other part.
    Quantize {
        format: Format,
        axis: usize,
        /// The size of an affine format's groups: 32, 64 (the default) or 128.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        group: Option<i64>,
        #[serde(default)]
        rule: ScaleRule,
        #[serde(default)]
        part: Part,
    },
    /// The values that a format's parts stand for: its codes, then those of scales, biases and a
    /// tensor scale that it has.
    Dequantize {
        format: Format,
        axis: usize,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        group: Option<i64>,
        /// The size of `axis`, if the last word of packed codes may not be full.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        len: Option<Size>,
        #[serde(default)]
        swizzled: bool,
        to: DType,
    },
}

fn one() -> i64 {
    1
}

impl Op {
    /// The op's name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unary(op) => op.into(),
            Self::Binary(op) => op.into(),
            Self::Elementary(op) => op.into(),
            Self::Reduce { kind, .. } => kind.into(),
            Self::ChannelsLast(op) | Self::Result { of: op, .. } => op.name(),
            other => other.into(),
        }
    }

    /// An op for each of its results, in order. Attention's second is the log-sum-exp of each
    /// query's scores.
    pub fn results(&self) -> Vec<Op> {
        let count = match self {
            Self::Attention { .. } => 2,
            Self::AttentionGradient { .. } => 4,
            _ => 1,
        };
        let further = (1..count).map(|position| Self::Result { of: self.clone().into(), position });
        std::iter::once(self.clone()).chain(further).collect()
    }

    /// Which of its op's results it is.
    pub fn position(&self) -> usize {
        if let Self::Result { position, .. } = self { *position } else { 0 }
    }

    /// The attention whose gradients this op gives, if it gives any.
    pub fn differentiated_attention(&self) -> Option<Op> {
        let &Self::AttentionGradient { scale, causal, nan_rows } = self.plain() else {
            return None;
        };
        Some(Self::Attention { scale, causal, nan_rows })
    }

    /// The op that this one is a form or a further result of, or else itself.
    pub fn plain(&self) -> &Op {
        match self {
            Self::ChannelsLast(op) | Self::Result { of: op, .. } => op,
            _ => self,
        }
    }

    /// The type of the result, or `None` if the op does not accept such operands.
    pub fn result_type(&self, args: &[&Type]) -> Option<Type> {
        infer(self, args).ok().map(|(ty, _)| ty)
    }

    /// The op with `change` applied to each size among its attributes.
    pub fn map_sizes(&self, mut change: impl FnMut(&Size) -> Size) -> Op {
        let mut op = self.clone();
        let plain = match &mut op {
            Self::ChannelsLast(op) | Self::Result { of: op, .. } => op,
            op => op,
        };
        let sizes = match plain {
            Self::Size { of: size }
            | Self::Iota { len: size }
            | Self::Window { len: size, .. }
            | Self::Dequantize { len: Some(size), .. }
            | Self::Argsort { len: Some(size), .. }
            | Self::BindSize { to: size }
            | Self::Stretch { size, .. }
            | Self::Unstretch { size, .. }
            | Self::Unwindow { size, .. } => {
                vec![size]
            }
            Self::Reshape { shape }
            | Self::Broadcast { shape }
            | Self::Call { shape, .. }
            | Self::If { shape, .. }
            | Self::ResultOf { shape, .. }
            | Self::ConvFilterGradient { window: shape, .. }
            | Self::MaxPool { window: shape, .. }
            | Self::AvgPool { window: shape, .. } => shape.iter_mut().collect(),
            Self::Loop { shape, trips, .. } => shape.iter_mut().chain(trips).collect(),
            Self::Slice { start, len, .. } => vec![start, len],
            Self::Pad { pads, .. }
            | Self::Unpad { pads, .. }
            | Self::ConvTranspose { crops: pads, .. } => {
                pads.iter_mut().flat_map(|(before, after)| [before, after]).collect()
            }
            _ => Vec::new(),
        };
        for size in sizes {
            *size = change(size);
        }
        op
    }

    /// The sizes among the op's attributes.
    pub fn sizes(&self) -> Vec<Size> {
        let mut sizes = Vec::new();
        self.map_sizes(|size| {
            sizes.push(size.clone());
            size.clone()
        });
        sizes
    }
}
