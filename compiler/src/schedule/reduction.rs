//! The arithmetic of reductions, whichever way the lanes lie.

use opweld_ir::kernel::Val;
use opweld_ir::{Binary, DType, Graph, Op, Reduction, Value};

use super::emitter::Emitter;
use super::scalar;

/// The body's reductions, in order.
pub(super) fn reductions(body: &Graph) -> impl Iterator<Item = Value> {
    body.values().filter(|&value| matches!(body.node(value).op, Op::Reduce { .. }))
}

pub(super) struct Reducer<'b> {
    kind: Reduction,
    dtype: DType,
    op: Binary,
    /// The result for no terms.
    pub identity: Val<'b>,
}

impl<'b> Reducer<'b> {
    pub fn of(cx: &Emitter<'b>, reduction: Value) -> Self {
        let node = cx.body.node(reduction);
        let Op::Reduce { kind, .. } = node.op else {
            unreachable!("{} is not a reduction", node.op.name())
        };
        let (b, dtype) = (cx.b, node.ty.dtype);
        let (held, (least, greatest)) = (scalar::held_as(dtype), dtype.integer_range());
        let extreme = |float, integer: i128| {
            if dtype.is_float() { b.float(held, float) } else { b.integer(held, integer as i64) }
        };
        let (op, identity) = match kind {
            Reduction::Prod => (Binary::Mul, b.integer(held, 1)),
            Reduction::Min => (Binary::Min, extreme(f64::INFINITY, greatest)),
            Reduction::Max => (Binary::Max, extreme(f64::NEG_INFINITY, least)),
            _ => (Binary::Add, b.integer(held, 0)),
        };
        Self { kind, dtype, op, identity }
    }

    pub fn combine(&self, a: Val<'b>, b: Val<'b>) -> Val<'b> {
        scalar::binary(self.op, a, b, self.dtype.widened())
    }

    /// Whether this is a sum of floats that may have more than `block` terms.
    pub fn is_sum_beyond(&self, len: Val<'b>, block: i64) -> bool {
        self.dtype.is_float()
            && self.op == Binary::Add
            && len.as_integer().is_none_or(|len| len > block)
    }

    /// The result, from the combination of `len` terms in any wider type.
    pub fn finish(&self, total: Val<'b>, len: Val<'b>) -> Val<'b> {
        scalar::round(
            if self.kind == Reduction::Mean { total / len.to(total.scalar()) } else { total },
            self.dtype,
        )
    }
}
