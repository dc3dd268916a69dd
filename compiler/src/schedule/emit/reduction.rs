//! The arithmetic of reductions, whichever way the lanes lie.

use opweld_ir::kernel::Val;
use opweld_ir::{Binary, DType, Op, Reduction, Size, Value};

use super::emitter::Emitter;
use super::scalar;
use crate::analysis::rows::Rows;

pub(crate) struct Reducer<'b> {
    kind: Reduction,
    pub dtype: DType,
    op: Binary,
    /// The number of terms.
    len: Val<'b>,
    /// The result for no terms.
    pub identity: Val<'b>,
}

impl<'b> Reducer<'b> {
    pub fn of(cx: &Emitter<'b>, reduction: Value) -> Self {
        let node = cx.body.node(reduction);
        let Op::Reduce { kind, .. } = node.op else {
            unreachable!("{} is not a reduction", node.op.name())
        };
        let rows = Rows::of(cx.body, node).expect("the graph is canonical");
        Self::new(cx, kind, node.ty.dtype, &rows.len())
    }

    pub fn new(cx: &Emitter<'b>, kind: Reduction, dtype: DType, len: &Size) -> Self {
        let b = cx.b;
        let held = scalar::held_as(dtype);
        let (least, greatest) = dtype.integer_range();
        let extreme = |float, integer: i128| {
            if dtype.is_float() { b.float(held, float) } else { b.integer(held, integer as i64) }
        };
        let (op, identity) = match kind {
            Reduction::Prod => (Binary::Mul, b.integer(held, 1)),
            Reduction::Min => (Binary::Min, extreme(f64::INFINITY, greatest)),
            Reduction::Max => (Binary::Max, extreme(f64::NEG_INFINITY, least)),
            _ => (Binary::Add, b.integer(held, 0)),
        };
        Self { kind, dtype, op, len: cx.size(len), identity }
    }

    /// Of values as they are held, or of the f64 totals of a long sum.
    pub fn combine(&self, a: Val<'b>, b: Val<'b>) -> Val<'b> {
        if self.op == Binary::Add {
            a + b
        } else {
            scalar::binary(self.op, a, b, self.dtype.widened())
        }
    }

    /// Whether this is a sum of floats that may have more than `block` terms.
    pub fn is_sum_beyond(&self, block: i64) -> bool {
        self.dtype.is_float()
            && self.op == Binary::Add
            && self.len.as_integer().is_none_or(|len| len > block)
    }

    /// The result, from the combination of all terms in any wider type.
    pub fn finish(&self, total: Val<'b>) -> Val<'b> {
        scalar::round(
            if self.kind == Reduction::Mean { total / self.len.to(total.scalar()) } else { total },
            self.dtype,
        )
    }
}
