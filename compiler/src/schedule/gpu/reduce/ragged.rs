//! Rows whose width is no multiple of a vector.
//!
//! Such a row starts anywhere in a sector of memory. The sectors that it fills are moved as vectors
//! all the same, and the few elements before and after them go one to a thread.

use opweld_ir::Size;
use opweld_ir::kernel::Val;

use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Spread;

/// Memory moves in aligned pieces of this size.
pub(super) const SECTOR_BYTES: i64 = 32;

#[derive(Clone, Copy)]
pub(super) struct Ragged<'b> {
    /// The elements in a sector.
    sector: i64,
    /// The offset of the first whole sector.
    start: Val<'b>,
    /// The elements before it, and those in whole sectors.
    head: Val<'b>,
    body: Val<'b>,
}

impl<'b> Ragged<'b> {
    /// For `len` elements from the offset `first` on.
    pub fn new(sector: i64, first: Val<'b>, len: Val<'b>) -> Self {
        let start = (first + (sector - 1)) & -sector;
        let head = (start - first).min(len);
        Self { sector, start, head, body: (len - head) & -sector }
    }

    pub fn vectors(self, cx: &Emitter<'b>) -> Val<'b> {
        self.body.floor_div(cx.lanes as i64)
    }

    /// As many as any row of this length has.
    pub fn least_vectors(self, cx: &Emitter<'b>, len: &Size) -> Val<'b> {
        cx.size(&(len - 2 * (self.sector - 1))).floor_div(cx.lanes as i64)
    }

    pub fn first_column(self, cx: &Emitter<'b>, number: Val<'b>) -> Val<'b> {
        self.head + number * cx.lanes as i64
    }

    /// The columns of a vector, and its offset in a form that shows its alignment.
    pub fn vector(self, cx: &Emitter<'b>, number: Val<'b>, len: &Size) -> (Size, Val<'b>) {
        let lanes = cx.lanes as i64;
        let columns = cx.uniform(self.first_column(cx, number), &(len - (lanes - 1)))
            + cx.name(Spread::Consecutive(cx.b.index(0)), &lanes.into());
        (columns, self.start + number * lanes)
    }

    /// The column that a member has outside the vectors, and whether it has one. It takes two
    /// sectors' worth of members to cover them.
    pub fn edge(self, member: Val<'b>, len: Val<'b>) -> (Val<'b>, Val<'b>) {
        let column = member.lt(self.head).select(member, member + self.body);
        (column, column.lt(len))
    }
}
