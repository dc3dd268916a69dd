//! What sorting is on any machine: an axis of entries, each with a key that orders it as an integer.

use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{DType, Graph, Size, Value};

use super::emitter::Emitter;
use super::point::Point;
use super::scalar;

/// The operand as matrices of `len` by `width`, whose columns are sorted. Each gives `kept` positions.
pub(crate) struct Sorting {
    value: Value,
    descending: bool,
    outer: Size,
    pub len: Size,
    pub kept: Size,
    width: Size,
}

/// Entries in memory: their keys, and where on the axis each came from.
#[derive(Clone, Copy)]
pub(crate) struct Entries<'b> {
    pub keys: Pointer<'b>,
    pub positions: Pointer<'b>,
}

impl<'b> Entries<'b> {
    /// One of two arrays of `capacity` entries that lie at `start`, by the lowest bit of `turn`.
    pub fn of_turn(start: Pointer<'b>, capacity: Val<'b>, turn: Val<'b>) -> Self {
        let keys = start.at((turn & 1) * capacity * 2);
        Self { keys, positions: keys.at(capacity) }
    }

    pub fn put(self, slot: Val<'b>, key: Val<'b>, position: Val<'b>) {
        self.keys.at(slot).store(key);
        self.positions.at(slot).store(position);
    }
}

impl Sorting {
    pub fn of(body: &Graph, value: Value, axis: usize, descending: bool) -> Self {
        let shape = &body.ty(body.node(value).args[0]).shape;
        Self {
            value,
            descending,
            outer: Size::product(&shape[..axis]),
            len: shape[axis].clone(),
            kept: body.ty(value).shape[axis].clone(),
            width: Size::product(&shape[axis + 1..]),
        }
    }

    pub fn columns(&self) -> Size {
        &self.outer * &self.width
    }

    /// The offset of the entry at `place` of a column that has `len` of them.
    fn offset<'b>(&self, cx: &Emitter<'b>, column: Val<'b>, place: Val<'b>, len: &Size) -> Size {
        let width = cx.size(&self.width);
        let matrix = cx.uniform(column.floor_div(width), &self.outer);
        (matrix * len + cx.uniform(place, len)) * &self.width
            + cx.uniform(column.floor_mod(width), &self.width)
    }

    /// An i64 that is less for an entry that comes earlier.
    pub fn key<'b>(&self, mut point: Point<'_, 'b>, column: Val<'b>, position: Val<'b>) -> Val<'b> {
        let cx = point.cx;
        let operand = cx.body.node(self.value).args[0];
        let dtype = cx.body.ty(operand).dtype;
        let entry = point.at_offset(operand, &self.offset(cx, column, position, &self.len));
        let key = if dtype.is_float() {
            // Sign and magnitude become two's complement, which also makes the zeros equal.
            let magnitude = entry.abs().to(Scalar::F64).bits(Scalar::I64);
            let signed = entry.lt(0).select(-magnitude, magnitude);
            entry.is_nan().select(cx.b.index(i64::MAX), signed)
        } else if dtype == DType::U64 {
            entry ^ i64::MIN
        } else {
            scalar::cast(entry, dtype, DType::I64)
        };
        if self.descending { !key } else { key }
    }

    pub fn store<'b>(
        &self,
        mut point: Point<'_, 'b>,
        column: Val<'b>,
        place: Val<'b>,
        position: Val<'b>,
    ) {
        let offset = self.offset(point.cx, column, place, &self.kept);
        point.give(self.value, position);
        point.store_all(&offset);
    }
}

/// How many rounds of merging pairs of runs sort `count` entries.
pub(crate) fn rounds<'b>(cx: &Emitter<'b>, count: Val<'b>) -> Val<'b> {
    let rounds = cx.b.variable(cx.b.index(0));
    cx.b.repeat(0, 62, 1, |bit| {
        let is_short = run_length(cx, bit).lt(count);
        rounds.set(is_short.select(bit + 1, rounds.get()));
    });
    rounds.get()
}

/// That of the runs that a round merges.
pub(crate) fn run_length<'b>(cx: &Emitter<'b>, round: Val<'b>) -> Val<'b> {
    cx.b.index(1).binary(opweld_ir::kernel::BinaryOp::ShiftLeft, round)
}
