//! Products of dequantised FP8, which tensor cores can make of the codes themselves.

use opweld_ir::{DType, Format, Graph, Op, PadMode, Value};

use crate::schedule::Task;

/// An operand's codes, laid out as it is, and its tensor's scale or those of its blocks, likewise.
#[derive(Clone, Copy)]
pub(super) struct Coded {
    pub codes: Value,
    pub scales: Value,
    pub format: Format,
}

impl Task<'_> {
    pub(super) fn decodes(self) -> bool {
        self.body.values().any(|value| matches!(self.body.node(value).op, Op::Dequantize { .. }))
    }
}

impl Coded {
    /// Both operands of a product, in a body that has had these values added.
    pub fn operands(task: Task, product: Value) -> Option<(Graph, [Self; 2])> {
        let mut body = task.body.clone();
        let args = &task.body.node(product).args;
        let [left, right] = [0, 1].map(|side| {
            Self::of(&mut body, args[side], task.body.ty(args[side]).rank() - 1 - side)
        });
        let (left, right) = left.zip(right)?;
        (task.machine.gpu().has_fp8() && left.format == right.format)
            .then_some((body, [left, right]))
    }

    /// Blocks have to lie along `axis`, which is summed over.
    fn of(body: &mut Graph, value: Value, axis: usize) -> Option<Self> {
        let node = body.node(value).clone();
        match &node.op {
            &Op::Dequantize { format, axis: along, to: DType::F32, .. } => {
                let fits = format.word().is_float() && (!format.is_mx() || along == axis);
                fits.then_some(Self { codes: node.args[0], scales: node.args[1], format })
            }
            Op::Transpose { perm } => {
                let inner = Self::of(body, node.args[0], perm[axis])?;
                let mut turned = |value| body.add(node.op.clone(), &[value]).ok();
                let scales =
                    if inner.format.is_mx() { turned(inner.scales)? } else { inner.scales };
                Some(Self { codes: turned(inner.codes)?, scales, ..inner })
            }
            op if op.is_view() || matches!(op, Op::Pad { mode: PadMode::Constant, .. }) => {
                let &[operand] = &node.args[..] else { return None };
                let inner = Self::of(body, operand, 0).filter(|inner| !inner.format.is_mx())?;
                Some(Self { codes: body.add(op.clone(), &[inner.codes]).ok()?, ..inner })
            }
            _ => None,
        }
    }
}
