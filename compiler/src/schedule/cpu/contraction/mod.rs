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
mod scaled;
mod winograd;

use opweld_ir::kernel::{Dot, Pointer, Scalar, Val};
use opweld_ir::{DType, Size, Value};

use super::dot;
use super::sweep::Sweep;
use crate::schedule::Stage;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::broadcast;
use crate::schedule::emit::scalar;
use crate::schedule::{Schedule, Skeleton, Task, batch_rank};
use blocking::Blocking;
use coded::Coded;
pub(crate) use coded::is_packable;
use nest::Nest;
use opweld_ir::Precision;
pub(crate) use panels::Panels;
use right::Right;
use scaled::Scaled;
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
    /// Set if the operands are packed several entries to a lane, for one of the machine's dot products.
    dot: Option<Dot>,
    coded: Option<Coded>,
}

pub(super) fn schedule(task: Task, value: Value) -> Schedule {
    let product = &Product::of(task, value);
    if let Some(scaled) = Scaled::of(task, product) {
        return scaled.schedule(task);
    }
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
    let speedup = match product.dot {
        None => 1.0,
        Some(Dot::Pairs) => task.machine.product_speedup(Precision::Bf32),
        Some(_) => task.machine.product_speedup(Precision::Int8),
    };
    Schedule {
        stages: pack.into_iter().chain([Stage { speedup, ..multiply }]).collect(),
        panels: right.source(),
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
        let dot = dot::for_operands(task.machine.cpu(), body, [left, right]);
        let coded = Coded::of(task, right);
        Self { value, left, right, row_shape, right_batch, batch, m, k, n, wide, dot, coded }
    }

    /// The entries of the inner axis in one packed element.
    fn group(&self) -> i64 {
        dot::terms(self.dot)
    }

    /// The index in the right operand's batch of the matrix that serves the product's `batch`.
    fn right_matrix(&self, cx: &Emitter, batch: &Size) -> Vec<Size> {
        let index = cx.unflatten(&(batch * &self.m), self.row_shape);
        broadcast(&index[..index.len() - 1], self.right_batch)
    }

    /// Finishes `width` columns of a row from their `sums`. Without them, fetches what that will need.
    /// Rows are numbered through the whole batch.
    fn epilogue<'b>(
        &self,
        cx: &Emitter<'b>,
        [row, column]: [Val<'b>; 2],
        width: i64,
        sums: Option<Pointer<'b>>,
    ) {
        let Self { value, batch, m, n, .. } = self;
        let before = cx.uniform(row, &(batch * m)) * n;
        Sweep::plain(n).over(cx, column, (column + width).min(cx.size(n)), |step| {
            let (mut point, sum) = match sums {
                Some(sums) => (cx.point(step.tail), sums.at(step.first - column).load(cx.lanes)),
                None => (cx.point(None).prefetching(), cx.b.integer(self.held(), 0)),
            };
            point.give(*value, scalar::round(sum, cx.body.ty(*value).dtype));
            point.store_all(&(&before + &step.index));
        });
    }

    fn held(&self) -> Scalar {
        scalar::held_as(self.wide)
    }
}
