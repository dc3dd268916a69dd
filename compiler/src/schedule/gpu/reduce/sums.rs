//! Sums across rows, as a weight's gradient is: each tile is a block of rows with sums of its own.
//!
//! They are held in registers if they fit, and otherwise kept in memory, in f64.

use opweld_ir::kernel::{Pointer, Scalar, Val, Variable};
use opweld_ir::{DType, Size};

use super::plan::Plan;
use super::ragged::SECTOR_BYTES;
use super::row::Slot;
use crate::fuse::{BlockSum, Frame};
use crate::schedule::emitter::Emitter;
use crate::schedule::gpu::team::Team;
use crate::schedule::pack::Range;
use crate::schedule::scalar;

pub(super) struct Sums<'e, 'b> {
    cx: &'e Emitter<'b>,
    plan: &'e Plan,
    team: Team<'b>,
    len: &'e Size,
    pub rows: Range<'b>,
    /// Each with its position among the results, and a variable for each vector that is held.
    sums: Vec<(usize, BlockSum, Vec<Variable<'b>>)>,
}

impl<'e, 'b> Sums<'e, 'b> {
    pub fn new(cx: &'e Emitter<'b>, frame: &'e Frame, plan: &'e Plan, team: Team<'b>) -> Self {
        let with_variables = |(position, sum): (usize, BlockSum)| {
            let zero =
                cx.b.integer(scalar::held_as(cx.body.ty(sum.terms).dtype), 0).splat(cx.lanes);
            (position, sum, (0..plan.turns.unwrap_or(0)).map(|_| cx.b.variable(zero)).collect())
        };
        let sums: Vec<_> = frame.block_sums(cx.body).map(with_variables).collect();
        let start = |block| (cx.size(&sums[0].1.height) * block).min(cx.size(&frame.rows.count()));
        Self {
            cx,
            plan,
            team,
            len: &frame.rows.run,
            rows: (start(cx.tile()), start(cx.tile() + 1)),
            sums,
        }
    }

    /// Where one vector of a sum is kept in memory, and as what.
    fn total(&self, sum: usize, dtype: DType, vector: Val<'b>) -> (Pointer<'b>, Scalar) {
        let (cx, wide) = (self.cx, if dtype.is_float() { Scalar::F64 } else { Scalar::I64 });
        let line = cx.tile() * self.sums.len() as i64 + sum as i64;
        (cx.panels(wide).at(line * cx.size(self.len) + vector * cx.lanes as i64), wide)
    }

    pub fn add(&self, row: Val<'b>, slots: &mut [Slot<'_, 'b>]) {
        let cx = self.cx;
        for (number, (_, sum, held)) in self.sums.iter().enumerate() {
            for slot in &mut *slots {
                let terms = slot.point.at_offset(sum.terms, &slot.offset);
                if let Some(total) = held.get(slot.turn) {
                    total.set(total.get() + slot.is_wanted.select(terms, 0));
                    continue;
                }
                let (total, wide) = self.total(number, cx.body.ty(sum.terms).dtype, slot.number);
                let earlier =
                    total.load_masked(cx.lanes, Some(slot.is_wanted & row.gt(self.rows.0)));
                total.store_masked(earlier + terms.to(wide), Some(slot.is_wanted));
            }
        }
    }

    /// Adds up the sums of all the `teams` and stores them. It gives the number of tiles.
    pub fn finish(&self, teams: Team<'b>) -> Size {
        let (cx, vectors) = (self.cx, self.cx.size(&self.cx.vectors(self.len)));
        let (member, members) = (self.team.member(cx), self.team.size(cx));
        for (number, (position, sum, held)) in self.sums.iter().enumerate() {
            let dtype = cx.body.ty(sum.terms).dtype;
            let place = |vector: Val<'b>| {
                cx.result(*position).at(cx.tile() * cx.size(self.len) + vector * cx.lanes as i64)
            };
            for (slot, own) in (0..).zip(held) {
                let total = teams.combine(cx, self.plan.threads, (own.get(), dtype), |a, b| a + b);
                let vector = member + members * slot as i64;
                let is_wanted = |vector: Val<'b>| vector.lt(vectors) & teams.member(cx).eq(0);
                if (cx.lanes * dtype.bytes()) as i64 != SECTOR_BYTES {
                    place(vector).store_masked(total, Some(is_wanted(vector)));
                    continue;
                }
                // No instruction stores a whole sector, so two neighbours take half of each other's.
                let (half, side) = (cx.lanes / 2, member & 1);
                let (low, high) =
                    (total.shuffle(total, 0..half), total.shuffle(total, half..cx.lanes));
                let is_even = side.eq(0);
                let other = is_even.select(high, low).shuffle_xor(1);
                let pair = [is_even.select(low, other), is_even.select(other, high)];
                for (which, part) in (0_i64..).zip(pair) {
                    let vector = vector - side + which;
                    place(vector)
                        .at(side * half as i64)
                        .store_masked(part, Some(is_wanted(vector)));
                }
            }
            if self.plan.turns.is_none() {
                cx.b.repeat(member, vectors, members, |vector| {
                    let (total, _) = self.total(number, dtype, vector);
                    let total = total.load_masked(cx.lanes, Some(self.rows.0.lt(self.rows.1)));
                    place(vector).store(total.to(scalar::held_as(dtype)));
                });
            }
        }
        self.sums[0].1.blocks.clone()
    }
}
