//! Gradients of matmul.

use itertools::{Itertools, chain};

use super::Step;
use super::term::{Term, stretched_axes};
use crate::op::broadcast_shapes;
use crate::{Op, Size};

impl<'t> Step<'t> {
    pub(super) fn matmul(&self) -> Term<'t> {
        let mut a = self.args[0].shape();
        let mut b = self.args[1].shape();
        let mut dy = self.dy.shape();
        if b.len() == 1 {
            b.push(1.into());
            dy.push(1.into());
        }
        if a.len() == 1 {
            a.insert(0, 1.into());
            dy.insert(dy.len() - 1, 1.into());
        }
        let a = self.args[0].reshape(a);
        let b = self.args[1].reshape(b);
        let dy = self.dy.reshape(dy);
        let gradient = match self.operand {
            0 => summed_product(dy, b.transposed(), &a.shape()),
            _ => summed_product(a.transposed(), dy, &b.shape()),
        };
        gradient.reshape(self.args[self.operand].shape())
    }
}

/// The product of two batches of matrices, summed to `shape`. The batch axes that are summed join
/// the contraction, so a shared weight's gradient is one product and is rounded once.
pub(super) fn summed_product<'t>(a: Term<'t>, b: Term<'t>, shape: &[Size]) -> Term<'t> {
    let batch_of = |shape: &[Size]| shape[..shape.len().saturating_sub(2)].to_vec();
    let batch = broadcast_shapes(&batch_of(&a.shape()), &batch_of(&b.shape())).unwrap_or_default();
    let summed = stretched_axes(&batch_of(shape), &batch);
    if summed.is_empty() {
        return a.with(Op::Matmul, &[b]).reshape(shape.to_vec());
    }
    let kept = (0..batch.len()).filter(|axis| !summed.contains(axis)).collect_vec();
    let stacked = |x: Term<'t>| {
        let mut full =
            [vec![1.into(); (batch.len() + 2).saturating_sub(x.rank())], x.shape()].concat();
        for &axis in summed.iter() {
            full[axis] = batch[axis].clone();
        }
        let rows = batch.len();
        let columns = batch.len() + 1;
        let height = Size::product(chain(&summed, [&rows]).map(|&axis| &full[axis]));
        let sizes = kept.iter().map(|&axis| full[axis].clone());
        let stack = chain(sizes, [height, full[columns].clone()]).collect();
        x.broadcast(full)
            .transpose(chain!(kept.clone(), summed.clone(), [rows, columns]))
            .reshape(stack)
    };
    stacked(a.transposed()).transposed().with(Op::Matmul, &[stacked(b)]).reshape(shape.to_vec())
}
