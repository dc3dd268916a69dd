//! Recognises sliding windows, which convolutions and pools are expanded to.

use opweld_ir::{Graph, Op, Size, Value};

use super::values::base;

/// How a window moves along one axis.
#[derive(PartialEq)]
pub(crate) struct Slide {
    pub axis: usize,
    pub len: Size,
    pub stride: i64,
    pub dilation: i64,
}

/// If `windows` is made by `count` slides: what they go over, and those slides in order.
pub(crate) fn slides(graph: &Graph, windows: Value, count: usize) -> Option<(Value, Vec<Slide>)> {
    let (mut image, mut slides) = (windows, Vec::new());
    for _ in 0..count {
        let node = graph.node(image);
        let Op::Window { axis, ref len, stride, dilation } = node.op else { return None };
        slides.insert(0, Slide { axis, len: len.clone(), stride, dilation });
        image = node.args[0];
    }
    Some((image, slides))
}

/// A transpose of windows, with any reshapes before and after it.
pub(crate) struct TransposedWindows<'g> {
    pub windows: Value,
    /// The shape that they are seen in, and the order that its axes are given.
    pub shape: &'g [Size],
    pub perm: &'g [usize],
}

impl<'g> TransposedWindows<'g> {
    pub fn of(graph: &'g Graph, value: Value) -> Option<Self> {
        let node = graph.node(base(graph, value));
        let Op::Transpose { perm } = &node.op else { return None };
        let (windows, shape) = (base(graph, node.args[0]), &graph.ty(node.args[0]).shape);
        matches!(graph.node(windows).op, Op::Window { .. }).then_some(Self { windows, shape, perm })
    }
}
