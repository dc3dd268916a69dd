//! Gradients of the ops that move elements: each is moved back, and copies are summed.

use itertools::Itertools;

use super::Step;
use super::term::Term;
use crate::op::spliced_lines;
use crate::{DType, Op, PadMode, Size};

impl<'t> Step<'t> {
    pub(super) fn splice(&self, axis: usize) -> Term<'t> {
        let [_, updates, starts] = self.args[..] else { unreachable!("it has three operands") };
        if self.operand == 0 {
            let zeros = self.dy.number(0.0).broadcast(updates.shape());
            return self.dy.with(Op::Splice { axis }, &[zeros, starts]);
        }
        let [lines, places] = spliced_lines(&[self.dy, updates, starts], axis);
        lines.with(Op::Gather { axis: 0 }, &[places]).reshape(updates.shape())
    }

    pub(super) fn transpose(&self, perm: &[usize]) -> Term<'t> {
        self.dy.transpose((0..perm.len()).sorted_by_key(|&axis| perm[axis]))
    }

    pub(super) fn slice(&self, axis: usize, start: &Size, len: &Size, step: i64) -> Term<'t> {
        let size = &self.args[0].shape()[axis];
        match step {
            1.. => spread(self.dy, axis, start, step, size),
            _ => {
                let first = start + (len - 1) * step;
                spread(flip(self.dy, axis), axis, &first, step.saturating_neg(), size)
            }
        }
    }

    pub(super) fn concat(&self, axis: usize) -> Term<'t> {
        let len = |part: &Term| part.shape().swap_remove(axis);
        let start = self.args[..self.operand].iter().fold(Size::default(), |sum, x| sum + len(x));
        self.dy.map(Op::Slice { axis, start, len: len(&self.args[self.operand]), step: 1 })
    }

    pub(super) fn pad(&self, pads: &[(Size, Size)], mode: PadMode) -> Term<'t> {
        match (mode, self.operand) {
            (PadMode::Constant, 0) => {
                let pads = pads.iter().map(|(before, after)| (-before, -after)).collect();
                self.dy.map(Op::Pad { pads, mode })
            }
            (_, 0) => self.dy.map(Op::Unpad { pads: pads.to_vec(), mode }),
            _ => {
                let yes = self.dy.number(1.0).cast(DType::Bool).broadcast(self.args[0].shape());
                yes.map(Op::Pad { pads: pads.to_vec(), mode }).select(0.0, self.dy)
            }
        }
    }
}

pub(super) fn flip(x: Term<'_>, axis: usize) -> Term<'_> {
    match x.shape().get(axis) {
        Some(len) if *len != 1 => {
            x.map(Op::Slice { axis, start: len - 1, len: len.clone(), step: -1 })
        }
        _ => x,
    }
}

/// `size` zeros along `axis`, with entry `i` of `x` at `start + i * step`.
fn spread<'t>(mut x: Term<'t>, axis: usize, start: &Size, step: i64, size: &Size) -> Term<'t> {
    let mut shape = x.shape();
    let Some(count) = shape.get(axis) else { return x };
    let step = if *count == 1 { 1 } else { step };
    let len = count * step;
    if step > 1 {
        let mut singles = shape.clone();
        singles.insert(axis + 1, 1.into());
        shape[axis] = len.clone();
        x = x.reshape(singles).pad(axis + 1, 0.into(), (step - 1).into()).reshape(shape);
    }
    x.pad(axis, start.clone(), size - start - len)
}
