//! Resizing, as a gather of each entry's taps and their weighted sum.

use super::{Expansion, Result};
use crate::Binary::{And, Ge, Lt, Mul};
use crate::{DType, Op, Reduction, Size, Value};

impl Expansion<'_> {
    pub(super) fn resize(&mut self, args: &[Value], axis: usize) -> Result {
        let x = self.cast(args[0], self.dtype)?;
        let [places, is_inside] = self.taps(x, args[1], axis)?;
        let entries = self.apply(Op::Gather { axis }, [x, places])?;
        let weights = self.cast(args[2], self.dtype)?;
        let weights = self.beside_taps(weights, x, axis)?;
        let terms = self.apply(Mul, [entries, weights])?;
        let zero = self.number(0.0);
        let terms = self.apply(Op::Select, [is_inside, terms, zero])?;
        self.apply(Op::Reduce { kind: Reduction::Sum, axes: vec![axis], keep: false }, [terms])
    }

    /// Indices that are safe to gather `x` by, and which of the gathered entries are real taps.
    pub fn taps(&mut self, x: Value, indices: Value, axis: usize) -> Result<[Value; 2]> {
        let indices = self.cast(indices, DType::I64)?;
        let first = self.graph.scalar(DType::I64, 0.0);
        let end = self.apply(Op::Size { of: self.shape(x).swap_remove(axis) }, [])?;
        let has_begun = self.apply(Ge, [indices, first])?;
        let has_not_ended = self.apply(Lt, [indices, end])?;
        let is_inside = self.apply(And, [has_begun, has_not_ended])?;
        let places = self.apply(Op::Select, [is_inside, indices, first])?;
        Ok([places, self.beside_taps(is_inside, x, axis)?])
    }

    /// A table, shaped to broadcast over the entries that are gathered along `axis` of `x`.
    pub fn beside_taps(&mut self, table: Value, x: Value, axis: usize) -> Result {
        let trailing = vec![Size::from(1); self.graph.ty(x).rank() - axis - 1];
        self.reshape(table, [self.shape(table), trailing].concat())
    }
}
