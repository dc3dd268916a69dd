//! How a reduction groups the elements of its operand, whichever axes it is over.

use opweld_ir::{Graph, Node, Op, Size};

/// Runs that are shorter than this would leave a row kernel's lanes idle.
const SHORT_RUN: f64 = 32.0;

/// A row-major tensor as `[outer, runs, inner, run]`. A row has one `outer` and one `inner` index.
///
/// | Norm | outer | runs | inner | run |
/// |---|---|---|---|---|
/// | layer | rows | 1 | 1 | width |
/// | batch, channels first | 1 | samples | channels | pixels |
/// | group, channels last | samples | pixels | groups | channels in a group |
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Rows {
    pub outer: Size,
    pub runs: Size,
    pub inner: Size,
    pub run: Size,
}

impl Rows {
    /// `None` if kept and reduced axes alternate more often than that.
    pub fn over(shape: &[Size], is_reduced: impl Fn(usize) -> bool) -> Option<Self> {
        let mut parts = [1, 1, 1, 1].map(Size::from);
        let mut part = 0;
        for (axis, size) in shape.iter().enumerate().filter(|(_, size)| **size != 1) {
            part += usize::from(is_reduced(axis) != (part % 2 == 1));
            *parts.get_mut(part)? = parts.get(part)? * size;
        }
        if part == 1 {
            parts.swap(1, 3);
        }
        let [outer, runs, inner, run] = parts;
        Some(Self { outer, runs, inner, run })
    }

    /// The rows that a node of a canonical graph reduces its first operand along, if it does.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let shape = &graph.ty(*node.args.first()?).shape;
        match &node.op {
            Op::Reduce { axes, .. } => Self::over(shape, |axis| axes.contains(&axis)),
            Op::Softmax { axis } => Self::over(shape, |other| other == *axis),
            Op::LayerNorm { axis, .. } | Op::RmsNorm { axis, .. } => {
                Self::over(shape, |other| other >= *axis)
            }
            _ => None,
        }
    }

    /// The rows that a tensor is taken in to be quantised along `axis`: they lie along it if it is
    /// the last, and otherwise across it.
    pub fn to_quantize(shape: &[Size], axis: usize) -> Self {
        let first = if Size::product(&shape[axis + 1..]) == 1 { axis } else { axis + 1 };
        let outer = Size::product(&shape[..first]);
        let run = Size::product(&shape[first..]);
        Self { outer, runs: 1.into(), inner: 1.into(), run }
    }

    /// The rows that each repeat one element of `operand` when that is broadcast to `shape`.
    pub fn of_broadcast(operand: &[Size], shape: &[Size]) -> Option<Self> {
        let added = shape.len().checked_sub(operand.len())?;
        Self::over(shape, |axis| axis < added || operand[axis - added] == 1)
    }

    pub fn count(&self) -> Size {
        &self.outer * &self.inner
    }

    pub fn len(&self) -> Size {
        &self.runs * &self.run
    }

    pub fn elements(&self) -> Size {
        self.count() * self.len()
    }

    /// Whether each row is contiguous in memory.
    pub fn are_contiguous(&self) -> bool {
        self.runs == 1 && self.inner == 1
    }

    /// Whether the lanes of a vector had better lie across the rows than along one.
    pub fn are_columns(&self) -> bool {
        !self.are_contiguous() && self.run.expected() < SHORT_RUN
    }

    /// The same columns, with each element of a run in a row of its own.
    pub fn ungrouped(&self) -> Self {
        Self { inner: &self.inner * &self.run, run: 1.into(), ..self.clone() }
    }
}
