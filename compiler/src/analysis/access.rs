//! What kind of load an operand gets: how its elements lie across the lanes of a vector.
//!
//! The schedules find that exactly, from indices that are polynomials (`schedule/emit/index.rs`). This
//! is the same question at the expected sizes, which is cheap enough to ask of every candidate fusion.

use itertools::Itertools;
use opweld_ir::{Graph, Node, Op, Size};

/// The greatest distance between lanes for which whole vectors are loaded and shuffled.
pub(crate) const WIDEST_STRIDE: i64 = 4;

/// Where neighbouring lanes find their elements of a value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// `stride` elements apart, for `run` lanes before the pattern starts anew.
    Even {
        stride: i64,
        run: i64,
    },
    Scattered,
    /// Scattered, and then taken apart into an index for each axis, with divisions in every lane.
    Unravelled,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Load {
    Broadcast,
    Vector,
    /// So many vectors, and a shuffle for each.
    Strided(i64),
    Gather,
}

impl Load {
    /// For lanes that are `stride` elements apart.
    pub fn of(stride: i64) -> Self {
        match stride {
            0 => Self::Broadcast,
            1 => Self::Vector,
            -1 | 2..=WIDEST_STRIDE => Self::Strided(stride.abs()),
            _ => Self::Gather,
        }
    }
}

impl Access {
    /// With the lanes along one axis of a row-major array. From the last they go on to the others.
    pub fn along(shape: &[Size], axis: usize) -> Self {
        let lens = expected(shape);
        let stride = product(&lens[axis + 1..]);
        let run = if stride == 1 { product(&lens) } else { lens[axis] };
        Self::Even { stride, run }
    }

    pub fn in_order(shape: &[Size]) -> Self {
        Self::Even { stride: 1, run: product(&expected(shape)) }
    }
}

/// How the elements of a result lie in one operand.
#[derive(Debug, Clone)]
pub(crate) struct IndexMap {
    /// From the innermost. Axes that lie one after another in both are joined.
    axes: Vec<Axis>,
}

#[derive(Debug, Clone, Copy)]
struct Axis {
    len: i64,
    /// In the operand. It has none where data decides the index.
    stride: Option<i64>,
}

impl IndexMap {
    /// For the operand at `position` of an op that is computed an element at a time. `None` if that
    /// has the result's elements in the result's order.
    pub fn of(graph: &Graph, node: &Node, position: usize) -> Option<Self> {
        let lens = expected(&node.ty.shape);
        let source = expected(&graph.ty(node.args[position]).shape);
        let own = (0..source.len()).map(|axis| Some(product(&source[axis + 1..]))).collect_vec();
        let scaled =
            |axis: usize, factor: i64| own[axis].map(|stride| stride.saturating_mul(factor));
        let mut strides = own.clone();
        match (&node.op, position) {
            (Op::Reshape { .. }, _) => return None,
            (Op::Transpose { perm }, _) => strides = perm.iter().map(|&axis| own[axis]).collect(),
            (&Op::Slice { axis, step, .. }, _) => strides[axis] = scaled(axis, step),
            (&Op::Window { axis, stride, dilation, .. }, _) => {
                strides[axis] = scaled(axis, stride);
                strides.push(scaled(axis, dilation));
            }
            (&Op::Unwindow { axis, stride, .. }, _) => {
                strides.pop();
                strides[axis] = own[axis].filter(|_| stride == 1);
            }
            (&(Op::Gather { axis } | Op::Resize { axis }), 0) => {
                let chosen = lens.len() + 1 - source.len();
                strides.splice(axis..=axis, vec![None; chosen]);
            }
            (&(Op::Gather { axis } | Op::Resize { axis }), _) => {
                let taps = usize::from(matches!(node.op, Op::Resize { .. }));
                strides = [&vec![Some(0); axis], &own[taps..]].concat();
                strides.resize(lens.len(), Some(0));
            }
            (Op::Pad { .. } | Op::Unpad { .. }, 0) | (Op::Concat { .. }, _) => {}
            // Codes and their scales are read in step with what they stand for.
            (Op::Dequantize { .. }, _) => return None,
            _ if source == lens => return None,
            _ => {
                let kept = own
                    .iter()
                    .zip(&source)
                    .map(|(&stride, &len)| if len == 1 { Some(0) } else { stride });
                strides = vec![Some(0); lens.len().saturating_sub(source.len())];
                strides.extend(kept);
            }
        }
        Some(Self::joined(&lens, &strides))
    }

    fn joined(lens: &[i64], strides: &[Option<i64>]) -> Self {
        let mut axes: Vec<Axis> = Vec::new();
        for (&len, &stride) in lens.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
            match axes.last_mut() {
                Some(inner) if inner.stride.map(|own| own.saturating_mul(inner.len)) == stride => {
                    inner.len = inner.len.saturating_mul(len);
                }
                _ => axes.push(Axis { len, stride }),
            }
        }
        Self { axes }
    }

    /// The access to the operand, for this one to the result.
    pub fn apply(&self, access: Access) -> Access {
        let Access::Even { stride: mut step, run } = access else {
            let is_repeated = |axis: &Axis| axis.stride == Some(0);
            let divides = self.axes.len() > 1 && self.axes.iter().any(is_repeated);
            return if divides { Access::Unravelled } else { access };
        };
        if step == 0 {
            return access;
        }
        for &Axis { len, stride } in &self.axes {
            if step.saturating_abs() < len {
                let Some(stride) = stride else { return Access::Scattered };
                let run = run.min((len - 1) / step.abs() + 1);
                return Access::Even { stride: stride.saturating_mul(step), run };
            }
            if step % len != 0 {
                return Access::Scattered;
            }
            step /= len;
        }
        Access::Even { stride: 0, run }
    }
}

fn expected(shape: &[Size]) -> Vec<i64> {
    shape.iter().map(|size| size.expected().max(1.0) as i64).collect()
}

fn product(lens: &[i64]) -> i64 {
    lens.iter().fold(1, |product, &len| product.saturating_mul(len))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The access to `x` when the lanes run through `y` in order.
    fn access(formula: &str) -> Access {
        let text = format!("graph g(x: f32[6, 10, 40], i: i64[8]) -> (y) {{ y = {formula} }}");
        let graph: Graph = text.parse().unwrap();
        let mut node = graph.node(graph.outputs()[0].1);
        let mut access = Access::in_order(&node.ty.shape);
        while !node.args.is_empty() {
            access = IndexMap::of(&graph, node, 0).map_or(access, |map| map.apply(access));
            node = graph.node(node.args[0]);
        }
        access
    }

    #[test]
    fn views_decide_the_stride_and_the_run() {
        let cases = [
            ("exp(reshape(x, shape=[2400]))", 1, 2400),
            ("transpose(x, perm=[1, 0, 2])", 1, 40),
            ("transpose(x, perm=[2, 0, 1])", 40, 60),
            ("slice(x, axis=2, start=39, len=40, step=-1)", -1, 40),
            ("slice(x, axis=2, len=20, step=2)", 2, 1200),
            ("window(x, axis=2, len=3)", 1, 3),
            ("transpose(window(x, axis=2, len=4, stride=3), perm=[0, 1, 3, 2])", 3, 13),
            ("pad(x, pads=[[0, 0], [1, 1], [0, 0]])", 1, 480),
            ("gather(x, i, axis=1)", 1, 40),
            ("broadcast(reshape(x, shape=[2400, 1]), shape=[2400, 7])", 0, 7),
        ];
        for (formula, stride, run) in cases {
            assert_eq!(access(formula), Access::Even { stride, run }, "{formula}");
        }
        assert_eq!(access("gather(x, i, axis=2)"), Access::Scattered);
    }
}
