//! Which of the tensor cores' formats hold a value exactly, going by how it is made.

use opweld_ir::{DType, Graph, Op, Tensor, Unary, Value};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Exact {
    pub f16: bool,
    pub bf16: bool,
    pub tf32: bool,
}

impl Exact {
    const ALL: Self = Self { f16: true, bf16: true, tf32: true };

    /// `inputs` has what is known of the graph's own, if anything is.
    pub fn of(graph: &Graph, value: Value, inputs: &[Self]) -> Self {
        let node = graph.node(value);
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
            (Op::Pad { .. } | Op::Concat { .. }, _) => Self::of_all(graph, &node.args, inputs),
            (op, _) if is_view(op) || matches!(op, Op::Cast { .. } | Op::Gather { .. }) => {
                Self::of(graph, node.args[0], inputs)
            }
            _ => Self::default(),
        }
    }

    pub fn of_all(graph: &Graph, values: &[Value], inputs: &[Self]) -> Self {
        values.iter().map(|&value| Self::of(graph, value, inputs)).fold(Self::ALL, Self::and)
    }

    /// Folding leaves a constant that was rounded, or widened, in f32.
    fn of_numbers(tensor: &Tensor) -> Self {
        let mut numbers =
            tensor.bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let narrowed = |so_far: Self, x: f32| {
            let (tf32, bf16) = (x.to_bits() & 0x1fff == 0, x.to_bits() & 0xffff == 0);
            let f16 = tf32 && x.abs() <= 65504.0 && (x * 2f32.powi(24)).fract() == 0.0;
            tf32.then(|| so_far.and(Self { f16, bf16, tf32 }))
        };
        numbers.try_fold(Self::ALL, narrowed).unwrap_or_default()
    }

    fn and(self, other: Self) -> Self {
        Self {
            f16: self.f16 && other.f16,
            bf16: self.bf16 && other.bf16,
            tf32: self.tf32 && other.tf32,
        }
    }
}

pub(super) fn is_view(op: &Op) -> bool {
    matches!(
        op,
        Op::Reshape { .. }
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Window { .. }
            | Op::Broadcast { .. }
    )
}
