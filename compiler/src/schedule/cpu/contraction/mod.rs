//! The contraction skeleton: matmul, with prologues on its operands and an epilogue on its result.
//!
//! A tile of work is a block of rows by a block of panels. The rows are packed into the
//! second-level cache, and each panel of the right operand streams past them while the next one is
//! fetched. How the work is cut never changes the order of a sum.
//!
//! ```text
//! for each tile of work (a matrix, a block of rows, a block of panels):
//!     for each k-block:
//!         pack those rows of the left operand, running its prologue
//!         for each panel:
//!             pack it, unless that was done when compiling or by the launch before
//!             for each register tile of rows:
//!                 FMAs along the k-block, fetching a share of the next panel
//!                 add to the sums of the earlier k-blocks; after the last, run the epilogue
//! ```
//!
//! This is BLIS's nest. A panel is NR columns of the right operand, a k-block is KC entries of the inner
//! axis, and a block of rows is MC. [`blocking`] chooses them.

mod blocking;
mod coded;
mod nest;
mod panels;
mod right;
mod winograd;

use opweld_ir::kernel::Scalar;
use opweld_ir::{DType, Size, Value};

use crate::analysis::exact::fits_bf16;
use crate::schedule::Stage;
use crate::schedule::emit::scalar;
use crate::schedule::{Schedule, Skeleton, Task, batch_rank};
use blocking::Blocking;
use coded::Coded;
pub(crate) use coded::is_packable;
use nest::Nest;
use opweld_ir::Precision;
pub(crate) use panels::Panels;
use right::Right;
pub(super) use winograd::schedule as winograd;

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
    /// Whether the operands are packed as pairs of bf16, for the machine's dot product.
    is_paired: bool,
    coded: Option<Coded>,
}

pub(super) fn schedule(task: Task, value: Value) -> Schedule {
    let product = &Product::of(task, value);
    let blocking = &Blocking::of(task, product);
    let right = &Right::of(task, product, blocking);
    let lanes = task.lanes(product.held());
    let pack = if right.is_packed_ahead() {
        Some(task.stage(Skeleton::Pack, lanes, |cx| right.pack_ahead(cx)))
    } else {
        None
    };
    let multiply = task
        .stage(Skeleton::Contraction, lanes, |cx| Nest::new(cx, product, blocking, right).emit());
    let speedup =
        if product.is_paired { task.machine.product_speedup(Precision::Bf32) } else { 1.0 };
    Schedule {
        stages: pack.into_iter().chain([Stage { speedup, ..multiply }]).collect(),
        panels: right.source(),
        is_paired: product.is_paired,
    }
}

impl<'a> Product<'a> {
    fn of(task: Task<'a>, value: Value) -> Self {
        let body = task.body;
        let node = task.body.node(value);
        let left = node.args[0];
        let right = node.args[1];
        let wide = node.ty.dtype.widened();
        let (right_batch, [k, n]) =
            body.ty(right).shape.split_last_chunk().expect("the graph is canonical");
        let row_shape = &node.ty.shape[..node.ty.rank() - 1];
        let shared = batch_rank(body, value);
        let batch = Size::product(&row_shape[..shared]);
        let m = Size::product(&row_shape[shared..]);
        let k = k.clone();
        let n = n.clone();
        let is_paired = task.machine.cpu().dots_pairs
            && wide == DType::F32
            && fits_bf16(body, left)
            && fits_bf16(body, right);
        let coded = Coded::of(task, right);
        Self { value, left, right, row_shape, right_batch, batch, m, k, n, wide, is_paired, coded }
    }

    /// The entries of the inner axis in one packed element.
    fn group(&self) -> i64 {
        1 + i64::from(self.is_paired)
    }

    fn held(&self) -> Scalar {
        scalar::held_as(self.wide)
    }
}
