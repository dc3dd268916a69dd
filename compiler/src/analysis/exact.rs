//! Values that a narrower type holds exactly.

use opweld_ir::{DType, Graph, Node, Op, Tensor, Unary, Value};
use rustc_hash::FxHashSet;

use super::values::behind;

/// Which narrow formats hold every element of a value, subnormals aside, going by how it is made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Exact {
    pub f16: bool,
    pub bf16: bool,
    pub tf32: bool,
}

impl Exact {
    const ALL: Self = Self { f16: true, bf16: true, tf32: true };

    /// `inputs` has what is known of the graph's own, if anything is.
    pub fn of_all(graph: &Graph, values: &[Value], inputs: &[Self]) -> Self {
        let mut all = Self::ALL;
        let mut pending = values.to_vec();
        let mut seen = FxHashSet::default();
        while let Some(value) = pending.pop() {
            let node = graph.node(value);
            let sources = match node.op {
                _ if node.ty.dtype != DType::F32 => &[],
                Op::Cast { .. } => &node.args[..],
                _ => moved_operands(&node.op, &node.args),
            };
            pending.extend(sources.iter().filter(|&&source| seen.insert(source)));
            if sources.is_empty() {
                let Self { f16, bf16, tf32 } = Self::of_source(node, inputs);
                all = Self { f16: all.f16 && f16, bf16: all.bf16 && bf16, tf32: all.tf32 && tf32 };
            }
        }
        all
    }

    pub fn of(graph: &Graph, value: Value) -> Self {
        Self::of_all(graph, &[value], &[])
    }

    /// Of a node that does not merely pass on its operands' elements.
    fn of_source(node: &Node, inputs: &[Self]) -> Self {
        match (&node.op, node.ty.dtype) {
            (_, DType::F16) => Self { bf16: false, ..Self::ALL },
            (_, DType::BF16) => Self { f16: false, ..Self::ALL },
            (_, DType::F8E4M3 | DType::F8E5M2) => Self::ALL,
            (_, dtype) if dtype != DType::F32 => Self::default(),
            (Op::Input(position), _) => inputs.get(*position).copied().unwrap_or_default(),
            (Op::Constant(tensor), _) => Self::of_numbers(tensor),
            (Op::Unary(Unary::RoundTf32), _) => Self { tf32: true, ..Self::default() },
            (Op::Dequantize { format, .. }, _) if format.is_mx() => {
                Self { f16: false, ..Self::ALL }
            }
            _ => Self::default(),
        }
    }

    /// Folding leaves a constant that was rounded, or widened, in f32.
    fn of_numbers(tensor: &Tensor) -> Self {
        let numbers = || tensor.bytes().as_chunks().0.iter().copied().map(f32::from_le_bytes);
        let lack = |bits: u32| numbers().all(|x| x.to_bits() & bits == 0);
        let is_in_range = |x: f32| x.abs() <= 65504.0 && (x * 2f32.powi(24)).fract() == 0.0;
        let bf16 = lack(0xffff);
        let tf32 = bf16 || lack(0x1fff);
        Self { f16: tf32 && numbers().all(is_in_range), bf16, tf32 }
    }
}

pub(crate) fn fits_bf16(graph: &Graph, value: Value) -> bool {
    Exact::of(graph, value).bf16
}

/// Whether `value` is the elements of a `dequantize`, however they are moved and rounded.
pub(crate) fn is_decoded(graph: &Graph, value: Value) -> bool {
    let rounds = |op: &Op| matches!(op, Op::Cast { .. } | Op::Unary(Unary::RoundTf32));
    let moves = |op: &Op| op.is_view() || matches!(op, Op::Gather { .. } | Op::Pad { .. });
    let source = behind(graph, value, |op| rounds(op) || moves(op));
    matches!(graph.node(source).op, Op::Dequantize { .. })
}

/// The operands whose elements an op only moves. Other ops have none.
pub(crate) fn moved_operands<'a>(op: &Op, args: &'a [Value]) -> &'a [Value] {
    match op {
        Op::Pad { .. } | Op::Concat { .. } => args,
        _ if op.is_view() || matches!(op, Op::Gather { .. }) => &args[..1],
        _ => &[],
    }
}
