//! The families of ops that passes treat alike.

use super::{Format, Op, Part};

impl Op {
    /// Whether each element of the result depends on one element of each (broadcast) operand.
    pub fn is_elementwise(&self) -> bool {
        self.is_activation()
            || matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast { .. })
            || matches!(self, Self::Bitcast { .. } | Self::Elementary(_) | Self::RandomBits)
    }

    /// Whether each element of the result is one of the operand's, found from the sizes alone.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Self::Reshape { .. }
                | Self::Transpose { .. }
                | Self::Broadcast { .. }
                | Self::Slice { .. }
                | Self::Window { .. }
        )
    }

    /// Whether the value is there from the start, as an input or a constant, and not computed.
    pub fn is_given(&self) -> bool {
        matches!(self, Self::Input(_) | Self::Constant(_))
    }

    /// Whether the runtime carries it out between kernels: it runs a region, or binds a size.
    pub fn is_control(&self) -> bool {
        matches!(
            self,
            Self::BindSize { .. }
                | Self::Call { .. }
                | Self::If { .. }
                | Self::Loop { .. }
                | Self::ResultOf { .. }
        )
    }

    /// Whether a precision policy rounds its operands.
    pub fn is_contraction(&self) -> bool {
        self.is_convolution() || self.is_attention() || *self == Self::Matmul
    }

    /// Whether it is a convolution or either of its gradients, in either layout.
    pub fn is_convolution(&self) -> bool {
        matches!(
            self.plain(),
            Self::Conv { .. } | Self::ConvTranspose { .. } | Self::ConvFilterGradient { .. }
        )
    }

    /// Whether it is the gradient of a convolution's filters, in either layout.
    pub fn is_filter_gradient(&self) -> bool {
        matches!(self.plain(), Self::ConvFilterGradient { .. })
    }

    /// Whether it is a result of attention or of its gradient.
    pub fn is_attention(&self) -> bool {
        matches!(self.plain(), Self::Attention { .. } | Self::AttentionGradient { .. })
    }

    /// Whether it is a convolution or a pool.
    pub fn has_windows(&self) -> bool {
        self.is_convolution() || matches!(self, Self::MaxPool { .. } | Self::AvgPool { .. })
    }

    /// Whether the op is defined by an expansion into primitives.
    pub fn is_named(&self) -> bool {
        self.is_activation()
            || self.is_compound()
            || self.has_windows()
            || matches!(
                self,
                Self::Softmax { .. }
                    | Self::Elementary(_)
                    | Self::RandomBits
                    | Self::LayerNorm { .. }
                    | Self::RmsNorm { .. }
                    | Self::Attention { .. }
                    | Self::AttentionGradient { .. }
                    | Self::Resize { .. }
                    | Self::Result { .. }
            )
    }

    /// Whether the op is a named one that no single kernel need hold: it is expanded before fusion.
    pub fn is_compound(&self) -> bool {
        matches!(
            self,
            Self::Argmax { .. }
                | Self::Argmin { .. }
                | Self::Splice { .. }
                | Self::Stretch { .. }
                | Self::Unstretch { .. }
                | Self::GroupNorm { .. }
                | Self::InstanceNorm { .. }
                | Self::BatchNorm { .. }
                | Self::FrozenBatchNorm { .. }
                | Self::RunningMean { .. }
                | Self::RunningVariance { .. }
                | Self::Quantize { part: Part::SwizzledScales | Part::TensorScale, .. }
                | Self::Quantize { format: Format::Fp8 | Format::Fp8E5m2, .. }
                | Self::Dequantize { swizzled: true, .. }
        )
    }

    fn is_activation(&self) -> bool {
        matches!(
            self,
            Self::Relu | Self::Sigmoid | Self::Silu | Self::Softplus | Self::Gelu | Self::GeluTanh
        )
    }

    /// Whether the op changes only a gradient.
    pub fn is_gradient_mark(&self) -> bool {
        matches!(self, Self::StopGradient | Self::WithGradient | Self::Upstream)
    }
}
