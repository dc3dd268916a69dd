//! What a scatter is to both kinds of schedule.

use opweld_ir::kernel::Val;
use opweld_ir::{Graph, Op, Size, Update, Value};

use super::point::Point;
use super::scalar;

/// The operand that a scatter's result starts as a copy of, if the kernel reads it for nothing else.
/// Given the same memory for both, the kernel makes only the updates.
pub(crate) fn updated_operand(body: &Graph) -> Option<usize> {
    let nodes = || body.values().map(|value| body.node(value));
    let mut value = nodes().find(|node| matches!(node.op, Op::Scatter { .. }))?.args[0];
    while nodes().flat_map(|node| &node.args).filter(|&&arg| arg == value).count() == 1 {
        match body.node(value).op {
            Op::Input(position) => return Some(position),
            Op::Reshape { .. } => value = body.node(value).args[0],
            _ => break,
        }
    }
    None
}

/// A scatter of `count` lines into each of `outer` matrices, which have `len` lines of `width`.
pub(crate) struct Scatter {
    pub value: Value,
    pub update: Update,
    /// The shape that the updates are broadcast to.
    gathered: Vec<Size>,
    pub outer: Size,
    pub len: Size,
    pub width: Size,
    pub count: Size,
}

impl Scatter {
    pub fn of(body: &Graph, value: Value, axis: usize, update: Update) -> Self {
        let shape = &body.ty(value).shape;
        let indices = body.ty(body.node(value).args[1]);
        let before = &shape[..axis];
        let after = &shape[axis + 1..];
        Self {
            value,
            update,
            gathered: [before, &indices.shape, after].concat(),
            outer: Size::product(before),
            len: shape[axis].clone(),
            width: Size::product(after),
            count: indices.count(),
        }
    }

    /// The result before any update, as it is stored.
    pub fn initial<'b>(&self, mut point: Point<'_, 'b>, offset: &Size) -> Val<'b> {
        let node = point.cx.body.node(self.value);
        scalar::encode(point.at_offset(node.args[0], offset), node.ty.dtype)
    }

    /// The line of the result that the index at `position` names, or -1 if that is out of range.
    pub fn line<'b>(&self, point: Point<'_, 'b>, position: &Size) -> Val<'b> {
        self.lines(point, position).lane(0)
    }

    /// The same for a vector of positions.
    pub fn lines<'b>(&self, mut point: Point<'_, 'b>, positions: &Size) -> Val<'b> {
        let indices = point.at_offset(point.cx.body.node(self.value).args[1], positions);
        point.checked(self.value, indices, &self.len)
    }

    /// The updates at an offset into all of them.
    pub fn updates<'b>(&self, mut point: Point<'_, 'b>, offset: &Size) -> Val<'b> {
        let index = point.cx.unflatten(offset, &self.gathered);
        point.broadcast_at(point.cx.body.node(self.value).args[2], &index)
    }
}
