//! Sums across rows, as a weight's gradient is: each tile is a block of rows with sums of its own.

use opweld_ir::kernel::{Pointer, Scalar, Val, Variable};
use opweld_ir::{DType, Graph, Size};

use super::plan::Plan;
use super::ragged::SECTOR_BYTES;
use super::row::Slot;
use super::stash::stash_bytes;
use crate::fuse::{BlockSum, Frame};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::team::Team;

/// The most teams that a block has for ragged rows.
const MOST_TEAMS: i64 = 32;

pub(super) struct Sums<'e, 'b> {
    cx: &'e Emitter<'b>,
    plan: &'e Plan,
    team: Team<'b>,
    /// The threads that have this one's place in each team.
    teams: Team<'b>,
    len: Val<'b>,
    pub rows: Range<'b>,
    /// Each with its position among the results.
    sums: Vec<(usize, BlockSum, Totals<'b>)>,
}

/// Where a sum is kept while the rows go by.
enum Totals<'b> {
    /// One for each of the thread's vectors.
    Registers(Vec<Variable<'b>>),
    /// For ragged rows, whose columns change hands from row to row. Each team has its own.
    Shared(Pointer<'b>),
    /// What fits in neither, as this 64-bit type.
    Memory(Pointer<'b>, Scalar),
}

/// The most vectors that a thread can have of a ragged row, if shared memory has room for any sums.
pub(super) fn most_shared_turns(body: &Graph, frame: &Frame, plan: &Plan) -> Option<i64> {
    let dtypes = frame.block_sums(body).map(|(_, sum)| body.ty(sum.terms).dtype);
    let bytes: usize = dtypes.map(|dtype| scalar::held_as(dtype).bytes()).sum();
    let entries = stash_bytes(plan.threads).checked_div(bytes as i64 * plan.lanes)?;
    Some((entries - MOST_TEAMS) / plan.threads).filter(|&turns| turns > 0)
}

/// The entries that shared memory has for each lane of a sum. A row may end in part of a vector.
fn shared_stride(plan: &Plan) -> i64 {
    plan.held * plan.threads + MOST_TEAMS
}

impl<'e, 'b> Sums<'e, 'b> {
    pub fn new(
        cx: &'e Emitter<'b>,
        frame: &Frame,
        plan: &'e Plan,
        [team, teams]: [Team<'b>; 2],
    ) -> Self {
        let len = cx.size(&frame.rows.run);
        let sums = Vec::from_iter(frame.block_sums(cx.body));
        let count = sums.len() as i64;
        let height = cx.size(&sums[0].1.height);
        let with_totals = |((position, sum), number): ((usize, BlockSum), i64)| {
            let dtype = cx.body.ty(sum.terms).dtype;
            let zero = cx.b.integer(scalar::held_as(dtype), 0);
            let totals = match plan.turns {
                Some(_) if plan.sector.is_some() => {
                    let entries = shared_stride(plan) * plan.lanes;
                    cx.reused_scratch(Scalar::I64, plan.threads);
                    let shared = cx.scratch(zero.scalar(), entries);
                    cx.b.repeat(cx.b.thread(), entries, plan.threads, |entry| {
                        shared.at(entry).store(zero)
                    });
                    Totals::Shared(shared)
                }
                Some(turns) => Totals::Registers(
                    (0..turns).map(|_| cx.b.variable(zero.splat(cx.lanes))).collect(),
                ),
                None => {
                    let wide = if dtype.is_float() { Scalar::F64 } else { Scalar::I64 };
                    Totals::Memory(cx.panels(wide).at((cx.tile() * count + number) * len), wide)
                }
            };
            (position, sum, totals)
        };
        let start = |block| (height * block).min(cx.size(&frame.rows.count()));
        let rows = (start(cx.tile()), start(cx.tile() + 1));
        Self {
            cx,
            plan,
            team,
            teams,
            len,
            rows,
            sums: sums.into_iter().zip(0..).map(with_totals).collect(),
        }
    }

    /// Where a team has a column's sum. The same lane of neighbouring vectors is in neighbouring banks.
    fn shared_entry(&self, team: Val<'b>, column: Val<'b>) -> Val<'b> {
        let lanes = self.plan.lanes;
        let vector =
            team * (self.team.size(self.cx) * self.plan.held + 1) + column.floor_div(lanes);
        (column & (lanes - 1)) * shared_stride(self.plan) + vector
    }

    pub fn add(&self, row: Val<'b>, slots: &mut [Slot<'_, 'b>]) {
        let cx = self.cx;
        if self.plan.sector.is_some() {
            cx.b.barrier();
        }
        for (_, sum, totals) in &self.sums {
            for Slot { point, offset, is_wanted, column, turn, .. } in &mut *slots {
                let terms = point.at_offset(sum.terms, offset);
                let is_wanted = *is_wanted;
                match totals {
                    Totals::Registers(held) => {
                        held[*turn].set(held[*turn].get() + is_wanted.select(terms, 0))
                    }
                    Totals::Shared(shared) => {
                        self.add_shared(*shared, *column, terms.splat(point.cx.lanes), is_wanted)
                    }
                    Totals::Memory(line, wide) => {
                        let total = line.at(*column);
                        let earlier =
                            total.load_masked(cx.lanes, Some(is_wanted & row.gt(self.rows.0)));
                        total.store_masked(earlier + terms.to(*wide), Some(is_wanted));
                    }
                }
            }
        }
    }

    fn add_shared(&self, shared: Pointer<'b>, column: Val<'b>, terms: Val<'b>, is_wanted: Val<'b>) {
        let team = self.teams.member(self.cx);
        for lane in 0..terms.lanes() {
            let total = shared.at(self.shared_entry(team, column + lane as i64));
            let earlier = total.load_masked(1, Some(is_wanted));
            total.store_masked(earlier + terms.lane(lane), Some(is_wanted));
        }
    }

    /// Adds up the sums of all the teams and stores them. It gives the number of tiles.
    pub fn finish(&self) -> Size {
        let cx = self.cx;
        if self.plan.sector.is_some() {
            cx.b.barrier();
        }
        for (position, sum, totals) in &self.sums {
            let dtype = cx.body.ty(sum.terms).dtype;
            let line = cx.result(*position).at(cx.tile() * self.len);
            match totals {
                Totals::Registers(held) => self.store_registers(held, dtype, line),
                Totals::Shared(shared) => self.store_shared(*shared, line),
                Totals::Memory(totals, _) => self.store_memory(*totals, dtype, line),
            }
        }
        self.sums[0].1.blocks.clone()
    }

    fn store_shared(&self, shared: Pointer<'b>, line: Pointer<'b>) {
        let cx = self.cx;
        cx.b.repeat(cx.b.thread(), self.len, self.plan.threads, |column| {
            let of = |team| shared.at(self.shared_entry(team, column)).load(1);
            let total = cx.b.variable(of(cx.b.index(0)));
            cx.b.repeat(1, self.teams.size(cx), 1, |team| total.set(total.get() + of(team)));
            line.at(column).store(total.get());
        });
    }

    fn store_memory(&self, totals: Pointer<'b>, dtype: DType, line: Pointer<'b>) {
        let cx = self.cx;
        let lanes = self.plan.lanes;
        let has_rows = self.rows.0.lt(self.rows.1);
        cx.b.repeat(
            self.team.member(cx),
            self.len.floor_div(lanes),
            self.team.size(cx),
            |vector| {
                let total = totals.at(vector * lanes).load_masked(cx.lanes, Some(has_rows));
                line.at(vector * lanes).store(total.to(scalar::held_as(dtype)));
            },
        );
    }

    fn store_registers(&self, held: &[Variable<'b>], dtype: DType, line: Pointer<'b>) {
        let cx = self.cx;
        let lanes = self.plan.lanes;
        let member = self.team.member(cx);
        let members = self.team.size(cx);
        let is_wanted =
            |vector: Val<'b>| vector.lt(self.len.floor_div(lanes)) & self.teams.member(cx).eq(0);
        for (turn, own) in (0_i64..).zip(held) {
            let total = self.teams.combine(cx, self.plan.threads, (own.get(), dtype), |a, b| a + b);
            let vector = member + members * turn;
            if lanes * dtype.bytes() as i64 != SECTOR_BYTES {
                line.at(vector * lanes).store_masked(total, Some(is_wanted(vector)));
                continue;
            }
            // No instruction stores a whole sector, so two neighbours take half of each other's.
            let half = cx.lanes / 2;
            let side = member & 1;
            let low = total.shuffle(total, 0..half);
            let high = total.shuffle(total, half..cx.lanes);
            let is_even = side.eq(0);
            let other = is_even.select(high, low).shuffle_xor(1);
            let pair = [is_even.select(low, other), is_even.select(other, high)];
            for (which, part) in (0_i64..).zip(pair) {
                let vector = vector - side + which;
                line.at(vector * lanes)
                    .at(side * half as i64)
                    .store_masked(part, Some(is_wanted(vector)));
            }
        }
    }
}
