//! The views between a value and its twins.

use itertools::{Itertools, chain};
use opweld_ir::{Graph, Op, Size, Value};

use super::{Mover, Result};
use crate::analysis::values::behind;

/// Where an axis is once the channels are last.
pub(super) fn moved_axis(axis: usize, rank: usize) -> usize {
    match axis {
        0 => 0,
        1 => rank - 1,
        _ => axis - 1,
    }
}

/// An entry for each axis, in the order that has the channels last.
pub(super) fn moved<T: Clone>(entries: &[T]) -> Vec<T> {
    [&entries[..1], &entries[2..], &entries[1..2]].concat()
}

/// Whether both orders are the same in memory.
pub(super) fn is_either_order(shape: &[Size]) -> bool {
    shape[1] == 1 || shape[2..].iter().all(|size| *size == 1)
}

/// Whether the graph itself has transposed `x` from that order, as one from TensorFlow does.
pub(super) fn is_held_last(graph: &Graph, x: Value) -> bool {
    let unpadded = behind(graph, x, |op| matches!(op, Op::Pad { .. }));
    matches!(&graph.node(unpadded).op, Op::Transpose { perm } if moved(perm).is_sorted())
}

impl Mover<'_> {
    pub(super) fn shape(&self, x: Value) -> Vec<Size> {
        self.graph.ty(x).shape.clone()
    }

    pub(super) fn reshape(&mut self, x: Value, shape: Vec<Size>) -> Result {
        if self.graph.ty(x).shape == shape {
            Ok(x)
        } else {
            self.graph.add(Op::Reshape { shape }, &[x])
        }
    }

    /// A reshape, which costs nothing, if only axes of size one change places.
    pub(super) fn transpose(&mut self, x: Value, perm: impl IntoIterator<Item = usize>) -> Result {
        let shape = self.shape(x);
        let perm = perm.into_iter().collect_vec();
        if perm.iter().filter(|&&axis| shape[axis] != 1).is_sorted() {
            self.reshape(x, perm.iter().map(|&axis| shape[axis].clone()).collect())
        } else {
            self.graph.add(Op::Transpose { perm }, &[x])
        }
    }

    /// The value that `twin` stands for.
    pub(super) fn channels_first(&mut self, twin: Value) -> Result {
        let rank = self.graph.ty(twin).rank();
        let first = self.transpose(twin, (0..rank).map(|axis| moved_axis(axis, rank)))?;
        self.twins.insert(first, twin);
        Ok(first)
    }

    /// `x`, at the rank that it is broadcast to, with its channels last.
    pub(super) fn channels_last(&mut self, x: Value, rank: usize) -> Result {
        let node = self.graph.node(x).clone();
        match (self.twins.get(&x).filter(|_| node.ty.rank() == rank), node.op) {
            (Some(&twin), _) => Ok(twin),
            // The transpose goes first, so that the pad can fuse into whatever reads it.
            (None, Op::Pad { pads, mode }) if pads.len() == rank => {
                let args = [&[self.channels_last(node.args[0], rank)?], &node.args[1..]].concat();
                self.graph.add(Op::Pad { pads: moved(&pads), mode }, &args)
            }
            _ => {
                let ones = vec![1.into(); rank - node.ty.rank()];
                let x = self.reshape(x, [ones, node.ty.shape].concat())?;
                self.transpose(x, chain!([0], 2..rank, [1]))
            }
        }
    }
}
