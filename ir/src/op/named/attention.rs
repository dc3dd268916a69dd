//! Attention, as two products and a softmax.

use super::{Expansion, Result};
use crate::Binary::{Add, Eq, Le, Mul, Ne, Sub};
use crate::Unary::{Exp, Log, Sqrt};
use crate::{DType, Float, NanRows, Op, Reduction, Size, Value};

impl Expansion<'_> {
    pub(super) fn attention(
        &mut self,
        args: &[Value],
        scale: Option<Float>,
        causal: bool,
        nan_rows: NanRows,
    ) -> Result {
        let [scores, _] = self.scores(args, scale, causal)?;
        let mut weights = self.attention_weights(scores, nan_rows)?;
        if let Some(&keep) = args.get(4) {
            let factors = self.cast(keep, self.dtype)?;
            weights = self.apply(Mul, [weights, factors])?;
        }
        self.apply(Op::Matmul, [weights, args[2]])
    }

    fn attention_weights(&mut self, scores: Value, nan_rows: NanRows) -> Result {
        let zero = self.number(0.0);
        let hidden = self.number(f64::NEG_INFINITY);
        let axis = self.graph.ty(scores).rank() - 1;
        let weights = self.softmax(scores, axis)?;
        let is_zeroed = match nan_rows {
            NanRows::Keep => return Ok(weights),
            NanRows::ZeroAll => self.apply(Ne, [weights, weights])?,
            NanRows::ZeroMasked => {
                let peak = self.reduce(Reduction::Max, scores, vec![axis])?;
                self.apply(Eq, [peak, hidden])?
            }
        };
        self.apply(Op::Select, [is_zeroed, zero, weights])
    }

    /// Of each query's scores, which is `-inf` if all are hidden. The result has `shape`.
    pub(super) fn log_sum_exp(
        &mut self,
        args: &[Value],
        scale: Option<Float>,
        causal: bool,
        shape: Vec<Size>,
    ) -> Result {
        let [scores, _] = self.scores(args, scale, causal)?;
        let axes = vec![self.graph.ty(scores).rank() - 1];
        let peak = self.reduce(Reduction::Max, scores, axes.clone())?;
        let is_hidden = self.with_number(Eq, peak, f64::NEG_INFINITY)?;
        let zero = self.number(0.0);
        let shift = self.apply(Op::Select, [is_hidden, zero, peak])?;
        let shifted = self.apply(Sub, [scores, shift])?;
        let weights = self.apply(Exp, [shifted])?;
        let total = self.reduce(Reduction::Sum, weights, axes)?;
        let logarithm = self.apply(Log, [total])?;
        let result = self.apply(Add, [shift, logarithm])?;
        // The values may have batch axes that the scores lack.
        let mut queries = self.shape(result);
        queries.pop();
        let result = self.reshape(result, queries)?;
        self.apply(Op::Broadcast { shape }, [result])
    }

    /// What the softmax takes, and the scale in that.
    pub fn scores(
        &mut self,
        args: &[Value],
        scale: Option<Float>,
        causal: bool,
    ) -> Result<[Value; 2]> {
        let q = args[0];
        let k = args[1];
        let rank = self.graph.ty(k).rank();
        let scale = match scale {
            Some(scale) => self.number(scale.get()),
            None => self.inverse_root(self.graph.ty(k).shape[rank - 1].maximum(1))?,
        };
        let perm = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        let keys = self.apply(Op::Transpose { perm }, [k])?;
        let products = self.apply(Op::Matmul, [q, keys])?;
        let mut scores = self.apply(Mul, [products, scale])?;

        let hidden = self.number(f64::NEG_INFINITY);
        if let Some(&mask) = args.get(3) {
            scores = match self.graph.ty(mask).dtype {
                DType::Bool => self.apply(Op::Select, [mask, scores, hidden])?,
                _ => self.apply(Add, [scores, mask])?,
            };
        }
        if causal {
            let visible = self.lower_triangle(scores)?;
            scores = self.apply(Op::Select, [visible, scores, hidden])?;
        }
        Ok([scores, scale])
    }

    fn inverse_root(&mut self, of: Size) -> Result {
        let size = self.size(of)?;
        let root = self.apply(Sqrt, [size])?;
        self.reciprocal(root)
    }

    /// True where a matrix of `like` has column <= row.
    pub fn lower_triangle(&mut self, like: Value) -> Result {
        let shape = &self.graph.ty(like).shape;
        let rows = shape[shape.len() - 2].clone();
        let columns = shape[shape.len() - 1].clone();
        let row = self.apply(Op::Iota { len: rows.clone() }, [])?;
        let row = self.apply(Op::Reshape { shape: vec![rows, 1.into()] }, [row])?;
        let column = self.apply(Op::Iota { len: columns }, [])?;
        self.apply(Le, [column, row])
    }
}
