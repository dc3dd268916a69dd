//! Keeps in shared memory what a block's registers cannot hold of a row.
//!
//! The first pass puts each vector there, and the same thread takes it out in every later one, so it
//! needs no barrier. What does not fit is read again.

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Graph, Op, Size};

use super::plan::Plan;
use crate::analysis::rows::Rows;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::passes::{in_step, is_reduction};
use crate::schedule::emit::scalar;

/// All the shared memory that a block can have on every GPU, less a word for each thread, in which
/// teams combine their results.
pub(super) fn stash_bytes(threads: i64) -> i64 {
    (98 << 10) - threads * size_of::<u64>() as i64
}

/// The positions of the operands that the reductions read in order.
pub(super) fn reduced_operands(body: &Graph, rows: &Rows) -> Vec<usize> {
    let terms = body.values().filter(|&value| is_reduction(body, value));
    let operand = |value| match body.node(value).op {
        Op::Input(position) if body.ty(value).count() == rows.elements() => Some(position),
        _ => None,
    };
    in_step(body, terms.map(|value| body.node(value).args[0]))
        .into_iter()
        .filter_map(operand)
        .collect()
}

pub(super) struct Stash<'b> {
    /// For each operand, by its position.
    arrays: Vec<(usize, Pointer<'b>)>,
    /// The numbers of the vectors that it has, and whether the row ends among them.
    first: i64,
    end: i64,
    is_enough: bool,
    pub is_filled: bool,
}

impl<'b> Stash<'b> {
    pub fn new(cx: &Emitter<'b>, plan: &Plan, rows: &Rows) -> Self {
        let first = plan.held * plan.threads;
        let len = plan.stashed * plan.threads;
        cx.reused_scratch(Scalar::I64, plan.threads);
        let array = |position: usize| {
            let of = scalar::stored_as(cx.body.ty(cx.body.inputs()[position]).dtype);
            (position, cx.scratch(of, len * plan.lanes))
        };
        Self {
            arrays: reduced_operands(cx.body, rows).into_iter().map(array).collect_vec(),
            first,
            end: first + len,
            is_enough: plan.turns == Some(plan.held + plan.stashed)
                || (Size::from(first + len) - rows.len().floor_div(plan.lanes)).is_never_negative(),
            is_filled: false,
        }
    }

    /// Where it has a vector of an operand, if that is one of its own, and whether it has room for it.
    pub fn place(
        &self,
        cx: &Emitter<'b>,
        operand: usize,
        number: Val<'b>,
    ) -> Option<(Pointer<'b>, Val<'b>)> {
        let (_, array) = self.arrays.iter().find(|(position, _)| *position == operand)?;
        let has_room =
            if self.is_enough { cx.b.integer(Scalar::Bool, 1) } else { number.lt(self.end) };
        Some((array.at((number - self.first) * cx.lanes as i64), has_room))
    }
}
