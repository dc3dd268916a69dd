//! Broadcasting along an axis that may or may not be 1 in a call, and its adjoint.

use super::{Expansion, Result};
use crate::Binary::Min;
use crate::{Op, Reduction, Size, Value};

impl Expansion<'_> {
    /// Entry `i` is the operand's entry `i`, or its last if it has no more.
    pub(super) fn stretch(&mut self, x: Value, axis: usize, shape: Vec<Size>) -> Result {
        let own = self.shape(x).swap_remove(axis);
        if own == 1 || own == shape[axis] {
            return self.apply(Op::Broadcast { shape }, [x]);
        }
        let positions = self.apply(Op::Iota { len: shape[axis].clone() }, [])?;
        let last = self.size(own - 1)?;
        let sources = self.apply(Min, [positions, last])?;
        self.apply(Op::Gather { axis }, [x, sources])
    }

    /// The axis is so many copies of the result's: one, or all that it has.
    pub(super) fn unstretch(&mut self, x: Value, axis: usize, shape: Vec<Size>) -> Result {
        let mut split = shape.clone();
        split.insert(axis, self.shape(x)[axis].floor_div(&shape[axis]));
        let copies = self.reshape(x, split)?;
        let sum = self.reduce(Reduction::Sum, copies, vec![axis])?;
        self.reshape(sum, shape)
    }
}
