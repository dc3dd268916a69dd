//! Gradients of the ops that combine many elements into one: reductions, scatters and softmax.

use super::Step;
use super::term::Term;
use crate::{DType, Op, Reduction, Size, Update};

impl<'t> Step<'t> {
    pub(super) fn reduce(&self, kind: Reduction, axes: &[usize]) -> Term<'t> {
        let x = self.wide(0);
        let shape = x.shape();
        let mut kept = x.shape();
        for &axis in axes.iter() {
            kept[axis] = 1.into();
        }
        let dy = self.dy.wide().reshape(kept.clone());
        match kind {
            Reduction::Sum => self.dy.reshape(kept).broadcast(shape),
            Reduction::Mean => (dy / x.size(count_along(&shape, axes))).broadcast(shape),
            Reduction::Min | Reduction::Max => {
                let ties = self.args[0].equals(self.y.reshape(kept)).cast(x.dtype());
                dy / ties.sum(axes) * ties
            }
            Reduction::Prod => {
                let product = Product {
                    whole: x.reduce(kind, axes),
                    without_zeros: one_for_zero(x).reduce(kind, axes),
                    zero_count: zero_indicator(x).sum(axes),
                    zero_sum: x.only_if(x.equals(0.0)).sum(axes),
                };
                dy * product.without(x)
            }
        }
    }

    pub(super) fn softmax(&self, axis: usize) -> Term<'t> {
        through_softmax(self.wide(0).map(Op::Softmax { axis }), self.dy.wide(), axis)
    }

    pub(super) fn gather(&self, axis: usize) -> Term<'t> {
        let dy = self.dy.wide();
        let zeros = dy.number(0.0).broadcast(self.args[0].shape());
        zeros.with(Op::Scatter { axis, update: Update::Add }, &[self.args[1], dy])
    }

    pub(super) fn scatter(&self, axis: usize, update: Update) -> Term<'t> {
        let x = self.wide(0);
        let indices = self.args[1];
        let updates = self.wide(2);
        let dy = self.dy.wide();
        let scatter = |update, x: Term<'t>, updates| {
            x.with(Op::Scatter { axis, update }, &[indices, updates])
        };
        // A value for each entry of the result, as the wanted operand's entries see it.
        let seen = |value: Term<'t>| match self.operand {
            0 => value,
            _ => value.with(Op::Gather { axis }, &[indices]),
        };
        let total = |of: &dyn Fn(Term<'t>) -> Term<'t>| scatter(Update::Add, of(x), of(updates));
        let own = self.wide(self.operand);
        match (update, self.operand) {
            (Update::Add, _) => seen(self.dy),
            (Update::Set, 0) => scatter(update, self.dy, self.dy.number(0.0)),
            (Update::Set, _) => seen(self.dy).only_if(is_last_update(x, indices, axis)),
            (Update::Min | Update::Max, _) => {
                let y = self.y.wide();
                let ties = |x: Term<'t>, y| x.equals(y).cast(dy.dtype());
                let tied_updates = ties(updates, y.with(Op::Gather { axis }, &[indices]));
                seen(dy / scatter(Update::Add, ties(x, y), tied_updates)) * ties(own, seen(y))
            }
            (Update::Mul, _) => {
                let product = Product {
                    whole: seen(scatter(update, x, updates)),
                    without_zeros: seen(scatter(update, one_for_zero(x), one_for_zero(updates))),
                    zero_count: seen(total(&zero_indicator)),
                    zero_sum: seen(total(&|x| x.only_if(x.equals(0.0)))),
                };
                seen(dy) * product.without(own)
            }
        }
    }
}

/// Whether no later index names the same entry, shaped to broadcast over the updates.
fn is_last_update<'t>(x: Term<'t>, indices: Term<'t>, axis: usize) -> Term<'t> {
    let order = x.offsets(&indices.shape());
    let last = (x.number(0.0).cast(DType::I64).broadcast(vec![x.shape()[axis].clone()]))
        .with(Op::Scatter { axis: 0, update: Update::Set }, &[indices, order])
        .with(Op::Gather { axis: 0 }, &[indices]);
    let mut shape = indices.shape();
    shape.resize(shape.len() + x.rank() - axis - 1, 1.into());
    last.equals(order).reshape(shape)
}

pub(super) fn through_softmax<'t>(y: Term<'t>, dy: Term<'t>, axis: usize) -> Term<'t> {
    y * (dy - (dy * y).sum(&[axis]))
}

pub(super) fn count_along(shape: &[Size], axes: &[usize]) -> Size {
    Size::product(axes.iter().map(|&axis| &shape[axis]))
}

/// What it takes to leave a factor out of a product without dividing by zero.
struct Product<'t> {
    whole: Term<'t>,
    without_zeros: Term<'t>,
    zero_count: Term<'t>,
    /// Always zero, but it carries the second derivative between two zero factors.
    zero_sum: Term<'t>,
}

impl<'t> Product<'t> {
    fn without(&self, factor: Term<'t>) -> Term<'t> {
        let other_zero = (self.zero_sum - factor).only_if(self.zero_count.equals(2.0));
        let other_zeros = self.zero_count.equals(1.0).select(1.0, other_zero);
        let quotient = self.whole / one_for_zero(factor);
        factor.equals(0.0).select(self.without_zeros * other_zeros, quotient)
    }
}

fn one_for_zero(x: Term<'_>) -> Term<'_> {
    x.equals(0.0).select(1.0, x)
}

fn zero_indicator(x: Term<'_>) -> Term<'_> {
    x.equals(0.0).cast(x.dtype())
}
