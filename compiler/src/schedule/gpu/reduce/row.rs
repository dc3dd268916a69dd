//! The vectors that one thread has of one row, and where each pass finds them.

use std::ops::Range;

use itertools::Itertools;
use opweld_ir::kernel::Val;
use opweld_ir::{Size, Value};

use super::plan::Plan;
use super::ragged::Ragged;
use super::stash::Stash;
use crate::analysis::rows::Rows;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::team::Team;

/// The offset of the element at `[runs, run]` in the row at `[outer, inner]`.
pub(super) fn offset(rows: &Rows, row: &[Size; 2], place: &[Size; 2]) -> Size {
    ((&row[0] * &rows.runs + &place[0]) * &rows.inner + &row[1]) * &rows.run + &place[1]
}

/// One vector of a row. Its point remembers what it has computed, and so holds the vector.
pub(super) struct Slot<'e, 'b> {
    pub point: Point<'e, 'b>,
    pub offset: Size,
    /// In a ragged row, the same offset in a form that shows its alignment.
    aligned: Option<Val<'b>>,
    /// Which of the row's vectors it is, and whether there is such a one.
    pub number: Val<'b>,
    pub is_wanted: Val<'b>,
    /// The column of its first lane.
    pub column: Val<'b>,
    /// Which of this thread's vectors it is, outside a loop.
    pub turn: usize,
}

pub(super) struct Row<'e, 'b> {
    pub cx: &'e Emitter<'b>,
    pub plan: &'e Plan,
    pub team: Team<'b>,
    pub rows: Rows,
    pub index: [Size; 2],
    /// A team without a row still takes part in the block's barriers.
    pub exists: Val<'b>,
    pub reduced: Vec<(Value, Val<'b>)>,
    /// The numbers of this team's vectors, if it has only some, and holds none.
    pub part: Option<(Val<'b>, Val<'b>)>,
    ragged: Option<Ragged<'b>>,
    /// Those that stay in registers, how many of them are vectors, and whether there are no others.
    held: Vec<Slot<'e, 'b>>,
    held_vectors: i64,
    pub is_held: bool,
    stash: Option<Stash<'b>>,
}

impl<'e, 'b> Row<'e, 'b> {
    /// `single` is the emitter with one lane.
    pub fn new(
        [cx, single]: [&'e Emitter<'b>; 2],
        plan: &'e Plan,
        team: Team<'b>,
        rows: Rows,
        (number, exists): (Val<'b>, Val<'b>),
    ) -> Self {
        let index = if plan.is_across && rows.inner == 1 {
            [cx.vector(number, &rows.outer), 0.into()]
        } else {
            matrix_index(cx, number, [&rows.outer, &rows.inner], plan.is_across)
        };
        let len = cx.size(&rows.run);
        let ragged = plan.sector.map(|sector| Ragged::new(sector, cx.size(&index[0]) * len, len));
        let mut all = Self {
            cx,
            plan,
            team,
            rows,
            index,
            exists,
            reduced: Vec::new(),
            part: None,
            ragged,
            held: Vec::new(),
            held_vectors: plan.held,
            is_held: plan.turns == Some(plan.held),
            stash: None,
        };
        all.held = all.slots(cx.b.index(0), 0..plan.held);
        all.held.extend(ragged.map(|ragged| {
            let (column, is_own) = ragged.edge(team.member(cx), len);
            let offset =
                offset(&all.rows, &all.index, &[0.into(), cx.uniform(column, &all.rows.run)]);
            let is_wanted = exists & is_own;
            let point = single.point_if(is_wanted);
            Slot { point, offset, aligned: None, number: column, is_wanted, column, turn: 0 }
        }));
        if plan.stashed > 0 {
            all.stash = Some(Stash::new(cx, plan, &all.rows));
        }
        all
    }

    /// The same team and reductions, for a row of another tensor.
    pub fn beside<'c>(&self, cx: &'c Emitter<'b>, rows: Rows) -> Row<'c, 'b>
    where
        'e: 'c,
    {
        Row {
            cx,
            plan: self.plan,
            team: self.team,
            rows,
            index: self.index.clone(),
            exists: self.exists,
            reduced: self.reduced.clone(),
            part: None,
            ragged: None,
            held: Vec::new(),
            held_vectors: 0,
            is_held: false,
            stash: None,
        }
    }

    /// Which of the rows it is.
    pub fn number(&self) -> Size {
        &self.index[0] * &self.rows.inner + &self.index[1]
    }

    /// Supplies the result of a reduction to all that follows.
    pub fn give(&mut self, value: Value, result: Val<'b>) {
        for slot in self.held.iter_mut() {
            slot.point.give(value, result);
        }
        self.reduced.push((value, result));
    }

    pub fn point(&self, is_wanted: Val<'b>) -> Point<'e, 'b> {
        let mut point = self.cx.point_if(is_wanted);
        for &(value, result) in self.reduced.iter() {
            point.give(value, result);
        }
        point
    }

    /// Visits them all, several at a time.
    pub fn sweep(&mut self, mut visit: impl FnMut(&mut [Slot<'e, 'b>])) {
        visit(&mut self.held);
        if self.is_held {
            return;
        }
        let b = self.cx.b;
        let members = self.team.size(self.cx);
        let most = self.plan.in_flight;
        let turns = self.most_vectors().ceil_div(members).as_integer();
        let count = turns.map_or(most, |turns| (turns - self.held_vectors).clamp(1, most));
        let start = self.part.map_or(members * self.held_vectors, |(start, _)| start);
        b.repeat(start, self.vectors(), members * count, |skipped| {
            visit(&mut self.slots(skipped, 0..count))
        });
        for stash in self.stash.iter_mut() {
            stash.is_filled = true;
        }
    }

    /// The same for the last pass, with no loop if each turn has sums in registers.
    pub fn last_sweep(&mut self, mut visit: impl FnMut(&mut [Slot<'e, 'b>])) {
        let Some(turns) = self.plan.turns else { return self.sweep(visit) };
        visit(&mut self.held);
        for turn in self.held_vectors..turns {
            visit(&mut self.slots(self.cx.b.index(0), turn..turn + 1));
        }
    }

    fn most_vectors(&self) -> Val<'b> {
        let lanes = if self.plan.is_across { 1 } else { self.cx.lanes as i64 };
        self.cx.size(&self.rows.len().floor_div(lanes))
    }

    fn vectors(&self) -> Val<'b> {
        if let Some((_, end)) = self.part {
            return end;
        }
        self.ragged.map_or_else(|| self.most_vectors(), |ragged| ragged.vectors(self.cx))
    }

    /// This member's vectors at these turns, counted after the first `skipped` of the row.
    fn slots(&self, skipped: Val<'b>, turns: Range<i64>) -> Vec<Slot<'e, 'b>> {
        let cx = self.cx;
        let rows = &self.rows;
        let members = self.team.size(self.cx);
        let least =
            self.ragged.map_or(self.vectors(), |ragged| ragged.least_vectors(cx, &rows.run));
        let slot = |turn: i64| {
            let first = skipped + members * turn;
            let number = first + self.team.member(cx);
            let is_surely_in = (first + members).le(least).as_integer() == Some(1);
            let is_wanted =
                if is_surely_in { self.exists } else { self.exists & number.lt(self.vectors()) };
            let (place, aligned) = match self.ragged.map(|own| own.vector(cx, number, &rows.run)) {
                Some((columns, aligned)) => ([0.into(), columns], Some(aligned)),
                None => {
                    (matrix_index(cx, number, [&rows.runs, &rows.run], !self.plan.is_across), None)
                }
            };
            let point = self.point(is_wanted);
            let offset = offset(rows, &self.index, &place);
            let column =
                self.ragged.map_or(number * cx.lanes as i64, |own| own.first_column(cx, number));
            Slot { point, offset, aligned, number, is_wanted, column, turn: turn as usize }
        };
        let mut slots = turns.map(slot).collect_vec();
        if self.ragged.is_some() || self.stash.is_some() {
            self.load(&mut slots);
        }
        slots
    }

    /// Gives each point the operands that are as large as the rows. What it does not use is dead code.
    fn load(&self, slots: &mut [Slot<'e, 'b>]) {
        let cx = self.cx;
        let mut stores = Vec::new();
        let operands = cx.body.inputs().iter().map(|&input| (input, cx.body.ty(input))).enumerate();
        let operands = operands.filter(|(_, (_, ty))| ty.count() == self.rows.elements());
        for slot in slots {
            let start = slot.aligned.unwrap_or_else(|| cx.first_of(&slot.offset));
            for (position, (input, ty)) in operands.clone() {
                let read = |is_wanted| {
                    cx.operand(position).at(start).load_masked(cx.lanes, Some(is_wanted))
                };
                let kept = self.stash.as_ref().and_then(|stash| {
                    Some((stash.place(cx, position, slot.number)?, stash.is_filled))
                });
                let stored = match kept {
                    Some(((place, has_room), true)) => has_room.select(
                        place.load_masked(cx.lanes, Some(slot.is_wanted & has_room)),
                        read(slot.is_wanted & !has_room),
                    ),
                    Some(((place, has_room), false)) => {
                        let stored = read(slot.is_wanted);
                        stores.push((place, stored, slot.is_wanted & has_room));
                        stored
                    }
                    None => read(slot.is_wanted),
                };
                slot.point.give_at(input, &slot.offset, scalar::decode(stored, ty.dtype));
            }
        }
        for (place, stored, mask) in stores {
            place.store_masked(stored, Some(mask));
        }
    }
}

/// Stores these results, after all the loads.
pub(super) fn store(slots: &mut [Slot], results: &[usize]) {
    for slot in &mut *slots {
        for &position in results.iter() {
            slot.point.encoded(position, &slot.offset);
        }
    }
    for Slot { point, offset, aligned, is_wanted, .. } in slots {
        for &position in results {
            let Some(start) = *aligned else {
                point.store(position, offset);
                continue;
            };
            let stored = point.encoded(position, offset).splat(point.cx.lanes);
            point.cx.result(position).at(start).store_masked(stored, Some(*is_wanted));
        }
    }
}

/// The index of an entry of a matrix, or of one of its vectors.
fn matrix_index<'b>(
    cx: &Emitter<'b>,
    number: Val<'b>,
    [rows, columns]: [&Size; 2],
    is_vector: bool,
) -> [Size; 2] {
    let (row, column) =
        cx.split(number, rows, &if is_vector { cx.vectors(columns) } else { columns.clone() });
    [
        cx.uniform(row, rows),
        if is_vector { cx.vector(column, columns) } else { cx.uniform(column, columns) },
    ]
}
