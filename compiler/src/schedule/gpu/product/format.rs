//! What the operands of a product are multiplied as, and whether they can be copied as they are.

use opweld_ir::kernel::{MmaFormat, Scalar, Val};
use opweld_ir::{DType, Graph, Op, Size, Value};

use crate::schedule::emitter::Emitter;
use crate::schedule::index::{broadcast, flatten};
use crate::schedule::scalar;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Format {
    /// The type of an operand in shared memory.
    pub dtype: DType,
    /// Absent if no tensor core has it.
    pub mma: Option<MmaFormat>,
}

impl Format {
    /// The narrowest that holds all of `operands` exactly.
    pub fn of(body: &Graph, operands: &[Value]) -> Self {
        let plain = Self { dtype: body.ty(operands[0]).dtype.widened(), mma: None };
        let first = Self::narrow(body, operands[0]);
        first
            .filter(|_| operands.iter().all(|&operand| Self::narrow(body, operand) == first))
            .unwrap_or(plain)
    }

    fn narrow(body: &Graph, value: Value) -> Option<Self> {
        let node = body.node(value);
        match (&node.op, node.ty.dtype) {
            (_, dtype @ DType::F16) => Some(Self { dtype, mma: Some(MmaFormat::F16) }),
            (_, dtype @ DType::BF16) => Some(Self { dtype, mma: Some(MmaFormat::Bf16) }),
            (op, DType::F32) if is_view(op) || matches!(op, Op::Cast { .. }) => {
                Self::narrow(body, node.args[0])
            }
            _ => None,
        }
    }

    pub fn stored(self) -> Scalar {
        scalar::stored_as(self.dtype)
    }

    pub fn bytes(self) -> i64 {
        self.dtype.bytes() as i64
    }

    /// The type of the sums.
    pub fn wide(self) -> Scalar {
        scalar::held_as(self.dtype)
    }

    pub fn encode(self, held: Val<'_>) -> Val<'_> {
        scalar::encode(held, self.dtype)
    }

    /// The input and the offset in it that `value` at `index` is, if it is stored in this format.
    pub fn locate(self, cx: &Emitter, value: Value, index: &[Size]) -> Option<(usize, Size)> {
        let node = cx.body.node(value);
        let mut index = broadcast(index, &node.ty.shape);
        match &node.op {
            Op::Input(position) if node.ty.dtype == self.dtype => {
                return Some((*position, flatten(&index, &node.ty.shape)));
            }
            Op::Cast { to } if *to == cx.body.ty(node.args[0]).dtype.widened() => {}
            Op::Broadcast { .. } => {}
            op if is_view(op) => index = cx.through_view(node, index),
            _ => return None,
        }
        self.locate(cx, node.args[0], &index)
    }
}

fn is_view(op: &Op) -> bool {
    matches!(
        op,
        Op::Reshape { .. }
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Window { .. }
            | Op::Broadcast { .. }
    )
}
