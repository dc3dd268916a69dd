//! The contraction skeleton: matmul, with prologues on its operands and an epilogue on its result.
//!
//! A tile of work is a block of rows by a block of panels. The rows are packed into the
//! second-level cache, and each panel of the right operand streams past them while the next one is
//! fetched. How the work is cut never changes the order of a sum.

mod blocking;
mod nest;
mod right;

use opweld_ir::kernel::Scalar;
use opweld_ir::{DType, Size, Value};

use super::{Schedule, Skeleton, Task, scalar};
use blocking::Blocking;
use nest::Nest;
use right::Right;

/// A product of `batch` matrices of `m` by `k` with as many of `k` by `n`.
struct Product<'a> {
    value: Value,
    left: Value,
    right: Value,
    /// The result's axes but the last, and the right operand's but the last two.
    row_shape: &'a [Size],
    right_batch: &'a [Size],
    batch: Size,
    m: Size,
    k: Size,
    n: Size,
    /// What the sums are made in.
    wide: DType,
}

pub(super) fn schedule(task: Task, value: Value) -> Schedule {
    let product = &Product::of(task, value);
    let blocking = &Blocking::of(task, product);
    let (right, lanes) = (&Right::of(task, product, blocking), task.lanes(product.held()));
    let pack = right
        .is_packed_ahead()
        .then(|| task.stage(Skeleton::Pack, lanes, |cx| right.pack_ahead(cx)));
    let multiply = task
        .stage(Skeleton::Contraction, lanes, |cx| Nest::new(cx, product, blocking, right).emit());
    Schedule { stages: pack.into_iter().chain([multiply]).collect(), panels: right.source() }
}

impl<'a> Product<'a> {
    fn of(task: Task<'a>, value: Value) -> Self {
        let (body, node) = (task.body, task.body.node(value));
        let (left, right, wide) = (node.args[0], node.args[1], node.ty.dtype.widened());
        let (right_batch, [k, n]) =
            body.ty(right).shape.split_last_chunk().expect("the graph is canonical");
        let row_shape = &node.ty.shape[..node.ty.rank() - 1];
        // Matrices that share their right operand are one tall matrix.
        let last_varying = right_batch.iter().rposition(|size| *size != 1);
        let shared = last_varying.map_or(0, |last| row_shape.len() - right_batch.len() + last);
        let (batch, m) = (Size::product(&row_shape[..shared]), Size::product(&row_shape[shared..]));
        let (k, n) = (k.clone(), n.clone());
        Self { value, left, right, row_shape, right_batch, batch, m, k, n, wide }
    }

    fn held(&self) -> Scalar {
        scalar::held_as(self.wide)
    }
}
