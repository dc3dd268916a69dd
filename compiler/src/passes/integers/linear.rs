//! Recognises values that are `(codes - zero) * scale`, however they have been moved since.

use opweld_ir::{Binary, DType, Formula, Graph, Node, Op, PadMode, Size, Tensor, Value};

use super::Result;
use crate::analysis::values::behind;

/// The parameters broadcast against the codes.
#[derive(Clone, Copy)]
pub(super) struct Linear {
    /// These two are both u8, or both i8.
    pub codes: Value,
    pub zero: Option<Value>,
    pub scale: Option<Value>,
}

/// What may still stand between a value and its codes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Steps {
    Cast,
    Zero,
    Scale,
}

pub(super) fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

/// The least and the greatest number of a byte's dtype.
pub(super) fn range(dtype: DType) -> (f64, f64) {
    if dtype == DType::U8 { (0.0, 255.0) } else { (-128.0, 127.0) }
}

/// The constant whose elements `value` has, unless a cast has changed them.
pub(super) fn source_constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    let source = behind(graph, value, |op| {
        op.is_view() || matches!(op, Op::Cast { .. } | Op::Gather { .. })
    });
    if let Op::Constant(tensor) = &graph.node(source).op { Some(tensor) } else { None }
}

pub(super) fn is_zero(graph: &Graph, value: Value) -> bool {
    source_constant(graph, value).is_some_and(|tensor| tensor.bytes().iter().all(|&byte| byte == 0))
}

impl Linear {
    /// It adds to `graph` the same moves of the codes.
    pub fn of(graph: &mut Graph, value: Value) -> Result<Option<Self>> {
        Self::within(graph, value, Steps::Scale)
    }

    fn within(graph: &mut Graph, value: Value, steps: Steps) -> Result<Option<Self>> {
        let Node { op, args, ty, .. } = graph.node(value).clone();
        let has_the_shape = |graph: &Graph, arg: Value| graph.ty(arg).shape == ty.shape;
        match op {
            Op::Cast { to: DType::F32 | DType::I32 } if is_byte(graph.ty(args[0]).dtype) => {
                Ok(Some(Self { codes: args[0], zero: None, scale: None }))
            }
            Op::Binary(Binary::Sub) if steps >= Steps::Zero && has_the_shape(graph, args[0]) => {
                let Some(plain) = Self::within(graph, args[0], Steps::Cast)? else {
                    return Ok(None);
                };
                plain.with_zero(graph, args[1])
            }
            Op::Binary(Binary::Mul) if steps == Steps::Scale && ty.dtype == DType::F32 => {
                for (levels, scale) in [(args[0], args[1]), (args[1], args[0])] {
                    if has_the_shape(graph, levels)
                        && let Some(centred) = Self::within(graph, levels, Steps::Zero)?
                    {
                        return Ok(Some(Self { scale: Some(scale), ..centred }));
                    }
                }
                Ok(None)
            }
            // The zeros of a pad before the zero point is taken off are not zeros afterwards.
            Op::Pad { .. } if steps == Steps::Cast => Ok(None),
            Op::Reshape { .. } | Op::Transpose { .. } | Op::Slice { .. } | Op::Pad { .. } => {
                let Some(inner) = Self::within(graph, args[0], steps)? else { return Ok(None) };
                inner.moved(graph, op, args.get(1).copied())
            }
            _ => Ok(None),
        }
    }

    /// `None` unless `zero` is sure to be one of the codes.
    fn with_zero(self, graph: &mut Graph, zero: Value) -> Result<Option<Self>> {
        let dtype = graph.ty(self.codes).dtype;
        let (least, most) = range(dtype);
        let source =
            graph.node(behind(graph, zero, |op| op.is_view() || matches!(op, Op::Gather { .. })));
        let is_code = match &source.op {
            Op::Cast { .. } => graph.ty(source.args[0]).dtype == dtype,
            Op::Constant(tensor) => {
                tensor.to_f64().iter().all(|x| x.fract() == 0.0 && (least..=most).contains(x))
            }
            _ => false,
        };
        if !is_code || is_zero(graph, zero) {
            return Ok(is_code.then_some(self));
        }
        Ok(Some(Self { zero: Some(graph.add(Op::Cast { to: dtype }, &[zero])?), ..self }))
    }

    fn moved(self, graph: &mut Graph, op: Op, fill: Option<Value>) -> Result<Option<Self>> {
        let rank = graph.ty(self.codes).rank();
        let mut parameters = [self.zero, self.scale];
        for parameter in parameters.iter_mut().flatten() {
            let mut shape = vec![Size::from(1); rank - graph.ty(*parameter).rank()];
            shape.extend(graph.ty(*parameter).shape.clone());
            *parameter = match op {
                _ if graph.ty(*parameter).count() == 1 => {
                    graph.add(Op::Reshape { shape: Vec::new() }, &[*parameter])?
                }
                Op::Transpose { .. } => {
                    Formula::build(graph, &[*parameter], |x| x[0].reshape(shape).map(op.clone()))?
                }
                _ => return Ok(None),
            };
        }
        let [zero, scale] = parameters;
        if fill.is_some_and(|fill| !is_zero(graph, fill)) {
            return Ok(None);
        }
        let is_filled = matches!(op, Op::Pad { mode: PadMode::Constant, .. });
        let args = Vec::from_iter([self.codes].into_iter().chain(zero.filter(|_| is_filled)));
        Ok(Some(Self { codes: graph.add(op, &args)?, zero, scale }))
    }

    /// Whether both parameters are the same all along each of these axes of the codes.
    pub fn is_even_along(self, graph: &Graph, axes: &[usize]) -> bool {
        let rank = graph.ty(self.codes).rank();
        [self.zero, self.scale].into_iter().flatten().all(|parameter| {
            let shape = &graph.ty(parameter).shape;
            axes.iter().all(|axis| {
                (axis + shape.len()).checked_sub(rank).is_none_or(|own| shape[own] == 1)
            })
        })
    }

    /// How far each code is from the zero point.
    pub fn levels(self, graph: &mut Graph, to: DType) -> Result {
        let codes = graph.add(Op::Cast { to }, &[self.codes])?;
        let Some(zero) = self.zero else { return Ok(codes) };
        Formula::build(graph, &[codes, zero], |x| x[0] - x[1].cast(to))
    }
}

/// The axes of an operand that each sum of a matmul or a convolution runs along. Those of an image
/// are all but its first, since its windows overlap.
pub(super) fn summed_axes(op: &Op, position: usize, rank: usize) -> Vec<usize> {
    match (op, position) {
        (Op::Matmul, _) => vec![rank.saturating_sub(position + 1)],
        (Op::ChannelsLast(_), 1) => (0..rank - 1).collect(),
        _ => (1..rank).collect(),
    }
}
