//! Results whose operands lie along another axis than their last.

use itertools::Itertools;
use opweld_ir::Size;

/// The results as `outer` matrices, whose operands lie along their columns.
pub(crate) struct Turned {
    pub outer: Size,
    pub lines: Size,
    pub width: Size,
}

impl Turned {
    /// Every way to see results of this shape as matrices.
    pub fn all(shape: &[Size]) -> impl Iterator<Item = Self> {
        (0..shape.len()).tuple_combinations().map(|(first, last)| {
            let [outer, lines, width] =
                [&shape[..first], &shape[first..last], &shape[last..]].map(Size::product);
            Self { outer, lines, width }
        })
    }

    pub fn offset(&self, outer: &Size, line: &Size, column: &Size) -> Size {
        (outer * &self.lines + line) * &self.width + column
    }
}
