//! Type rules: what each op accepts, what it gives, and what it needs of sizes at run time.

mod control;
mod movement;
mod named;
mod quantization;
mod window;

use std::ops::RangeInclusive;

use itertools::{EitherOrBoth, Itertools};
use serde::{Deserialize, Serialize};

use super::{Binary, Elementary, Op, PadMode, Part, Reduction, Unary};
use crate::limits::checked_count;
use crate::{DType, Size, Type};

type Result<T> = std::result::Result<T, String>;

/// Something that an op needs of its sizes and that only a call can settle.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Condition {
    /// Negative when the condition is broken.
    pub slack: Size,
    pub needs: String,
}

/// The type of `op`'s result, and the conditions under which it has one.
pub(crate) fn infer(op: &Op, args: &[&Type]) -> Result<(Type, Vec<Condition>)> {
    let arity = arity(op);
    if !arity.contains(&args.len()) {
        let expected = match arity.into_inner() {
            (least, usize::MAX) => format!("at least {least}"),
            (least, most) if least == most => least.to_string(),
            (least, most) => format!("{least} to {most}"),
        };
        return Err(format!("expected {expected} operand(s), but found {}", args.len()));
    }
    if let Op::Reshape { shape } = op {
        checked_count(shape)?;
    }
    let mut rules = Rules { args, conditions: Vec::new() };
    let ty = rules.result(op)?;
    if op.sizes().iter().chain([&checked_count(&ty.shape)?]).any(Size::overflowed) {
        return Err("a size is too large for 64 bits".into());
    }
    Ok((ty, rules.conditions))
}

fn arity(op: &Op) -> RangeInclusive<usize> {
    match op.plain() {
        Op::Input(_) | Op::Constant(_) | Op::Size { .. } | Op::Iota { .. } | Op::CallNumber => {
            0..=0
        }
        Op::Call { .. } | Op::If { .. } | Op::Loop { .. } => 0..=usize::MAX,
        Op::Binary(_)
        | Op::Matmul
        | Op::RandomBits
        | Op::Elementary(Elementary::Atan2)
        | Op::Gather { .. }
        | Op::ConvFilterGradient { .. }
        | Op::RunningMean { .. }
        | Op::RunningVariance { .. } => 2..=2,
        Op::Select | Op::Scatter { .. } | Op::Splice { .. } | Op::Resize { .. } => 3..=3,
        Op::Quantize { format, part, .. }
            if *part != Part::TensorScale && format.parts().contains(&Part::TensorScale) =>
        {
            2..=2
        }
        Op::Dequantize { format, .. } => format.parts().len()..=format.parts().len(),
        Op::Pad { mode: PadMode::Constant, .. } | Op::RmsNorm { .. } => 1..=2,
        Op::LayerNorm { .. }
        | Op::GroupNorm { .. }
        | Op::InstanceNorm { .. }
        | Op::BatchNorm { .. } => 1..=3,
        Op::FrozenBatchNorm { .. } => 3..=5,
        Op::Conv { .. } | Op::ConvTranspose { .. } => 2..=3,
        Op::Attention { .. } => 3..=5,
        Op::AttentionGradient { .. } => 4..=6,
        Op::Concat { .. } => 1..=usize::MAX,
        Op::WithGradient => 2..=usize::MAX,
        _ => 1..=1,
    }
}

/// NumPy's rule, for operands whose symbolic axes have been stretched already.
pub(crate) fn broadcast_shapes(a: &[Size], b: &[Size]) -> Option<Vec<Size>> {
    let backwards = a.iter().rev().zip_longest(b.iter().rev()).map(|pair| match pair {
        EitherOrBoth::Both(a, b) if *a == 1 => Some(b.clone()),
        EitherOrBoth::Both(a, b) => (a == b || *b == 1).then(|| a.clone()),
        EitherOrBoth::Left(only) | EitherOrBoth::Right(only) => Some(only.clone()),
    });
    backwards.rev().collect()
}

struct Rules<'a> {
    args: &'a [&'a Type],
    conditions: Vec<Condition>,
}

impl Rules<'_> {
    fn result(&mut self, op: &Op) -> Result<Type> {
        let args = self.args;
        match op {
            Op::Input(_) => Err("inputs are made with `Graph::input`".into()),
            Op::Constant(tensor) => Ok(Type::of(tensor)),
            Op::Size { .. } | Op::CallNumber => Ok(Type::new(DType::I64, [])),
            Op::Iota { len } => self.shaped(DType::I64, vec![len.clone()]),
            Op::Unary(Unary::Neg | Unary::Abs) | Op::Relu => numbers(args).map(|_| args[0].clone()),
            Op::Unary(Unary::Not) => bits(args).map(|_| args[0].clone()),
            Op::Unary(Unary::RoundTf32) => {
                of_kind(args, "f32", |dtype| dtype == DType::F32).map(|_| args[0].clone())
            }
            Op::Quantize { format, axis, group, rule, part } => {
                quantization::check_options(*format, *group, *rule)?;
                self.quantize(op, *format, *axis, *part)
            }
            Op::Dequantize { format, axis, group, len, swizzled, to } => {
                quantization::check_options(*format, *group, Default::default())?;
                self.dequantize(op, *format, (*axis, len.as_ref()), *swizzled, *to)
            }
            Op::Unary(_) | Op::Sigmoid | Op::Silu | Op::Softplus | Op::Gelu | Op::GeluTanh => {
                floats(args).map(|_| args[0].clone())
            }
            Op::Binary(op) => {
                let dtype = match op {
                    Binary::Add | Binary::Sub | Binary::Mul => numbers(args)?,
                    Binary::Div | Binary::Rem | Binary::Pow => numbers(args)?,
                    Binary::And | Binary::Or | Binary::Xor => bits(args)?,
                    _ => alike(args)?,
                };
                Ok(Type::new(
                    if op.is_comparison() { DType::Bool } else { dtype },
                    self.broadcast(0)?,
                ))
            }
            Op::RandomBits => {
                let dtype = of_kind(args, "a u64 seed and counter", |dtype| dtype == DType::U64)?;
                Ok(Type::new(dtype, self.broadcast(0)?))
            }
            Op::Select => {
                of_kind(&args[..1], "a bool condition", |dtype| dtype == DType::Bool)?;
                Ok(Type::new(alike(&args[1..])?, self.broadcast(0)?))
            }
            Op::Cast { to } => Ok(Type { dtype: *to, ..args[0].clone() }),
            Op::Bitcast { to } => {
                let is_bool = [*to, args[0].dtype].contains(&DType::Bool);
                if is_bool || to.bytes() != args[0].dtype.bytes() {
                    return Err(format!(
                        "expected numbers of one width, but found {} and {to}",
                        args[0]
                    ));
                }
                Ok(Type { dtype: *to, ..args[0].clone() })
            }
            Op::Elementary(_) => Ok(Type::new(floats(args)?, self.broadcast(0)?)),
            Op::Argsort { axis, len, .. } => self.argsort(*axis, len.as_ref()),
            Op::Splice { axis } => self.splice(*axis),
            Op::BindSize { to } => self.bind_size(to),
            Op::Call { shape, .. } | Op::If { shape, .. } | Op::Loop { shape, .. } => {
                self.first_result(op, shape)
            }
            Op::ResultOf { dtype, shape, .. } => Ok(Type::new(*dtype, shape.clone())),
            Op::Reduce { kind, axes, keep } => self.reduce(*kind, axes, *keep),
            Op::Matmul => self.matmul(),
            Op::StopGradient => Ok(args[0].clone()),
            Op::Upstream => floats(args).map(|_| args[0].clone()),
            Op::WithGradient => self.with_gradient(),
            Op::Reshape { shape } => self.reshape(shape),
            Op::Transpose { perm } => {
                let x = args[0];
                if !perm.iter().copied().sorted().eq(0..x.rank()) {
                    return Err(format!(
                        "expected a permutation of the axes of {x}, but found {perm:?}"
                    ));
                }
                Ok(Type::new(x.dtype, perm.iter().map(|&axis| x.shape[axis].clone())))
            }
            Op::Broadcast { shape } => {
                stretches(args[0], shape)?;
                self.shaped(args[0].dtype, shape.clone())
            }
            Op::Slice { axis, start, len, step } => self.slice(*axis, start, len, *step),
            Op::Pad { pads, mode } => self.pad(args[0], pads, *mode),
            Op::Unpad { pads, mode } => self.unpad(pads, *mode),
            Op::Unwindow { axis, size, stride, dilation } => {
                self.unwindow(*axis, size, *stride, *dilation)
            }
            Op::Window { axis, len, stride, dilation } => {
                self.window(args[0], *axis, len, *stride, *dilation)
            }
            Op::Stretch { axis, size } => {
                self.stretch(*axis, indexable(args[0], *axis)?, size, size)
            }
            Op::Unstretch { axis, size } => {
                numbers(args)?;
                self.stretch(*axis, size, indexable(args[0], *axis)?, size)
            }
            Op::Concat { axis } => self.concat(*axis),
            Op::Gather { axis } => self.gather(*axis),
            Op::Scatter { axis, update } => self.scatter(*axis, *update),
            Op::Cumsum { axis, .. } => {
                numbers(args).and(indexable(args[0], *axis)).map(|_| args[0].clone())
            }
            Op::Argmax { axis, keep, .. } | Op::Argmin { axis, keep, .. } => {
                self.extreme_position(*axis, *keep)
            }
            Op::GroupNorm { groups, axis, eps } => {
                finite("eps", eps.get()).and(self.sample_norm(*axis, Some(*groups)))
            }
            Op::InstanceNorm { axis, eps } => {
                finite("eps", eps.get()).and(self.sample_norm(*axis, None))
            }
            Op::BatchNorm { axis, eps } | Op::FrozenBatchNorm { axis, eps } => {
                finite("eps", eps.get()).and(self.channels(*axis)).map(|_| args[0].clone())
            }
            Op::RunningMean { axis, momentum } | Op::RunningVariance { axis, momentum, .. } => {
                self.running(*axis, momentum.get())
            }
            Op::Conv { strides, dilations, groups } => self.conv(strides, dilations, *groups),
            Op::ConvTranspose { strides, dilations, groups, crops } => {
                self.conv_transpose(strides, dilations, *groups, crops)
            }
            Op::ConvFilterGradient { window, strides, dilations, groups } => {
                self.conv_filter_gradient(window, strides, dilations, *groups)
            }
            Op::ChannelsLast(conv) => self.channels_last(conv),
            Op::Resize { axis } => self.resize(*axis),
            Op::Result { of, position } => self.further_result(of, *position),
            Op::MaxPool { window, strides, dilations }
            | Op::AvgPool { window, strides, dilations } => {
                self.pool(op, window, strides, dilations)
            }
            Op::Softmax { axis } => {
                floats(args).and(size_of_axis(args[0], *axis)).map(|_| args[0].clone())
            }
            Op::LayerNorm { axis, eps } | Op::RmsNorm { axis, eps } => {
                size_of_axis(args[0], *axis)?;
                finite("eps", eps.get())?;
                for arg in args {
                    floats(&[arg])?;
                    stretches(arg, &args[0].shape)?;
                }
                Ok(args[0].clone())
            }
            Op::AttentionGradient { .. } => self.attention_gradient(op, 0),
            Op::Attention { scale, .. } => {
                scale.map_or(Ok(()), |scale| finite("scale", scale.get()))?;
                self.attention()
            }
        }
    }

    fn require(&mut self, slack: Size, needs: impl FnOnce() -> String) -> Result<()> {
        if !slack.is_never_negative() {
            if slack.as_constant().is_some() {
                return Err(format!("needs {}", needs()));
            }
            self.conditions.push(Condition { slack, needs: needs() });
        }
        Ok(())
    }

    fn require_equal(&mut self, a: &Size, b: &Size, needs: impl Fn() -> String) -> Result<()> {
        [b - a, a - b].into_iter().try_for_each(|slack| self.require(slack, &needs))
    }

    fn shaped(&mut self, dtype: DType, shape: Vec<Size>) -> Result<Type> {
        for size in &shape {
            self.require(size.clone(), || format!("sizes of at least 0, not {size}"))?;
        }
        Ok(Type { dtype, shape })
    }

    /// The operands' common shape, leaving out the last `skip` axes of each.
    fn broadcast(&self, skip: usize) -> Result<Vec<Size>> {
        let mut shapes = self.args.iter().map(|arg| &arg.shape[..arg.rank().saturating_sub(skip)]);
        shapes.try_fold(Vec::new(), |common, shape| broadcast_shapes(&common, shape)).ok_or_else(
            || {
                let operands = self.args.iter().join(" and ");
                format!(
                    "{operands} do not broadcast; counted from the last, sizes must be equal or 1"
                )
            },
        )
    }

    fn reduce(&self, kind: Reduction, axes: &[usize], keep: bool) -> Result<Type> {
        let x = self.args[0];
        match kind {
            Reduction::Mean => floats(self.args)?,
            Reduction::Sum | Reduction::Prod => numbers(self.args)?,
            Reduction::Min | Reduction::Max => x.dtype,
        };
        axes.iter().try_for_each(|&axis| size_of_axis(x, axis).map(drop))?;
        if !axes.iter().all_unique() {
            return Err(format!("expected distinct axes, but found {axes:?}"));
        }
        let sizes = x.shape.iter().enumerate().filter_map(|(axis, size)| {
            if axes.contains(&axis) {
                if keep { Some(1.into()) } else { None }
            } else {
                Some(size.clone())
            }
        });
        Ok(Type::new(x.dtype, sizes))
    }

    fn with_gradient(&self) -> Result<Type> {
        let (pairs, []) = self.args.as_chunks::<2>() else {
            return Err(
                "expected a result, its upstream, and pairs of an operand and its gradient".into(),
            );
        };
        let [y, upstream] = pairs[0];
        if y != upstream {
            return Err(format!("expected an upstream of type {y}, but found {upstream}"));
        }
        for [x, gradient] in pairs {
            floats(&[x]).and(floats(&[gradient]))?;
            if broadcast_shapes(&x.shape, &gradient.shape).is_none() {
                return Err(format!(
                    "expected a gradient that broadcasts with {x}, but found {gradient}"
                ));
            }
        }
        Ok(y.clone())
    }

    fn matmul(&self) -> Result<Type> {
        let a = self.args[0];
        let b = self.args[1];
        let dtype = numbers(self.args)?;
        if a.rank() == 0 || b.rank() == 0 {
            return Err(format!("expected operands of rank 1 or more, but found {a} and {b}"));
        }
        let left = &a.shape[a.rank() - 1];
        let right = &b.shape[b.rank().saturating_sub(2)];
        if left != right {
            return Err(format!(
                "cannot multiply {a} by {b}: the inner sizes {left} and {right} must be equal"
            ));
        }
        let mut shape = self.broadcast(2)?;
        if a.rank() > 1 {
            shape.push(a.shape[a.rank() - 2].clone());
        }
        if b.rank() > 1 {
            shape.push(b.shape[b.rank() - 1].clone());
        }
        Ok(Type { dtype, shape })
    }
}

fn alike(args: &[&Type]) -> Result<DType> {
    args.iter().map(|arg| arg.dtype).all_equal_value().map_err(|_| {
        format!(
            "expected operands of one dtype, but found {}; add a cast",
            args.iter().join(" and ")
        )
    })
}

fn of_kind(args: &[&Type], kind: &str, accepts: impl Fn(DType) -> bool) -> Result<DType> {
    let dtype = alike(args)?;
    if accepts(dtype) { Ok(dtype) } else { Err(format!("expected {kind}, but found {}", args[0])) }
}

fn floats(args: &[&Type]) -> Result<DType> {
    of_kind(args, "floats", DType::is_float)
}

fn numbers(args: &[&Type]) -> Result<DType> {
    of_kind(args, "floats or integers", |dtype| dtype != DType::Bool)
}

fn bits(args: &[&Type]) -> Result<DType> {
    of_kind(args, "bools or integers", |dtype| !dtype.is_float())
}

fn finite(attribute: &str, value: f64) -> Result<()> {
    if value.is_finite() {
        Ok(())
    } else {
        Err(format!("expected a finite {attribute}, but found {value}"))
    }
}

fn size_of_axis(x: &Type, axis: usize) -> Result<&Size> {
    x.shape.get(axis).ok_or_else(|| format!("axis {axis} is out of range for {x}"))
}

fn indexable(x: &Type, axis: usize) -> Result<&Size> {
    match size_of_axis(x, axis)? {
        size if size.as_symbol() == Some(Size::ELLIPSIS) => {
            Err(format!("cannot index into the `...` of {x}; give those axes names"))
        }
        size => Ok(size),
    }
}

fn stretches(x: &Type, shape: &[Size]) -> Result<()> {
    match broadcast_shapes(&x.shape, shape) {
        Some(common) if common == shape => Ok(()),
        _ => Err(format!("{x} does not broadcast to {shape:?}")),
    }
}
