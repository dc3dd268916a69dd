//! What the operands of a product are multiplied as, and whether they can be copied as they are.

use opweld_ir::kernel::{GpuOp, MmaFormat, Scalar, Val};
use opweld_ir::{DType, Op, PadMode, Precision, Size, Unary, Value};

use crate::analysis::exact::Exact;
use crate::analysis::values::widened_from;
use crate::schedule::Task;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Spread, broadcast, flatten};
use crate::schedule::emit::quantized::block;
use crate::schedule::emit::scalar;
use crate::target::Machine;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Format {
    /// The type of an operand in shared memory.
    pub dtype: DType,
    /// Absent if no tensor core has it.
    pub mma: Option<MmaFormat>,
}

/// Where a value's elements are stored.
pub(super) struct Stored {
    pub input: usize,
    pub offset: Size,
    /// Whether they have still to be rounded to tf32.
    pub is_unrounded: bool,
    /// They are zeros of a pad unless each of these positions is below its size.
    pub bounds: Vec<(Size, Size)>,
}

impl Format {
    /// The fastest that holds all of `operands` exactly.
    pub fn of(task: Task, operands: &[Value]) -> Self {
        let exact = Exact::of_all(task.body, operands, task.exact);
        let own = task.body.ty(operands[0]).dtype;
        let are_bytes =
            operands.iter().all(|&operand| widened_from(task.body, operand) == Some(DType::I8));
        let (dtype, mma) = match exact {
            _ if are_bytes => (DType::I8, MmaFormat::S8),
            _ if own == DType::F8E4M3 && task.machine.gpu().has_fp8() => (own, MmaFormat::E4M3),
            _ if own == DType::F8E5M2 && task.machine.gpu().has_fp8() => (own, MmaFormat::E5M2),
            Exact { bf16: true, .. } => (DType::BF16, MmaFormat::Bf16),
            Exact { f16: true, .. } => (DType::F16, MmaFormat::F16),
            Exact { tf32: true, .. } => (DType::F32, MmaFormat::Tf32),
            _ => return Self::plain(own),
        };
        Self { dtype, mma: Some(mma) }
    }

    pub fn plain(dtype: DType) -> Self {
        Self { dtype: dtype.widened(), mma: None }
    }

    /// How much faster than FMAs its products are.
    pub fn speedup(self, machine: &Machine) -> f64 {
        let precision = match self.mma {
            None => Precision::Fp32,
            Some(MmaFormat::Tf32) => Precision::Tf32,
            Some(MmaFormat::F16 | MmaFormat::Bf16 | MmaFormat::S8) => Precision::Bf32,
            Some(MmaFormat::E4M3 | MmaFormat::E5M2) => Precision::Fp8,
        };
        machine.product_speedup(precision)
    }

    pub fn stored(self) -> Scalar {
        scalar::stored_as(self.dtype)
    }

    pub fn bytes(self) -> i64 {
        self.dtype.bytes() as i64
    }

    /// The type of the sums.
    pub fn wide(self) -> Scalar {
        if self.mma == Some(MmaFormat::S8) { Scalar::I32 } else { scalar::held_as(self.dtype) }
    }

    pub fn encode(self, held: Val<'_>) -> Val<'_> {
        match (self.mma, held.scalar(), self.dtype) {
            (Some(MmaFormat::Tf32), ..) => held.on_gpu(GpuOp::ToTf32, Scalar::F32),
            (Some(MmaFormat::S8), ..) => held.to(Scalar::I8),
            // Only the scales of MX blocks are bytes that are wanted as floats.
            (_, Scalar::I8, DType::F32) => {
                block::multiplier(opweld_ir::Format::Mxfp8, Some(held), None)
            }
            _ => scalar::encode(held, self.dtype),
        }
    }

    /// Where `value` at `index` is, if it is stored in this format.
    pub fn locate(self, cx: &Emitter, value: Value, index: &[Size]) -> Option<Stored> {
        let node = cx.body.node(value);
        let index = broadcast(index, &node.ty.shape);
        let inner = |index: &[Size]| self.locate(cx, node.args[0], index);
        match node.op {
            Op::Input(input) if node.ty.dtype == self.dtype => Some(Stored {
                input,
                offset: flatten(&index, &node.ty.shape),
                is_unrounded: false,
                bounds: Vec::new(),
            }),
            Op::Cast { to } if to == cx.body.ty(node.args[0]).dtype.widened() => inner(&index),
            Op::Cast { to: DType::I32 } if self.mma == Some(MmaFormat::S8) => inner(&index),
            Op::Unary(Unary::RoundTf32) if self.mma == Some(MmaFormat::Tf32) => {
                Some(Stored { is_unrounded: true, ..inner(&index)? })
            }
            Op::Pad { ref pads, mode: PadMode::Constant } if node.args.len() == 1 => {
                let mut index = index;
                let mut bounds = Vec::new();
                for (axis, (before, _)) in
                    pads.iter().enumerate().filter(|(_, pad)| **pad != Default::default())
                {
                    let position = &index[axis] - before;
                    let size = &cx.body.ty(node.args[0]).shape[axis];
                    let Spread::Uniform(entry) = cx.spread(&position) else { return None };
                    index[axis] = cx.uniform(entry, size);
                    bounds.push((position, size.clone()));
                }
                let stored = inner(&index)?;
                Some(Stored { bounds: [bounds, stored.bounds].concat(), ..stored })
            }
            Op::Broadcast { .. } => inner(&index),
            ref op if op.is_view() => inner(&cx.through_view(node, index)),
            _ => None,
        }
    }
}
