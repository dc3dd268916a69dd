//! The meaning of each named op, as primitives. Half floats are widened to f32 and rounded once.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::Binary::{Add, Div, Eq, Le, Lt, Max, Mul, Ne, Sub};
use super::Unary::{Abs, Erfc, Exp, Log1p, Neg, Sqrt};
use super::{Float, NanRows, Op, Reduction};
use crate::{DType, Graph, GraphError, Size, Value};

type Result<T = Value> = std::result::Result<T, GraphError>;

/// Adds the primitives that `op` stands for to `graph`. A primitive stands for itself.
pub fn expand(graph: &mut Graph, op: &Op, args: &[Value]) -> Result {
    if !op.is_named() {
        return graph.add(op.clone(), args);
    }
    let dtype = graph.ty(args[0]).dtype;
    let mut e = Expansion { graph, dtype: dtype.widened() };
    let widen =
        |&arg| if e.graph.ty(arg).dtype == DType::Bool { Ok(arg) } else { e.cast(arg, e.dtype) };
    let args = args.iter().map(widen).collect::<Result<Vec<_>>>()?;
    let x = args[0];
    let result = match *op {
        Op::Relu => e.with_number(Max, x, 0.0),
        Op::Sigmoid => e.sigmoid(x),
        Op::Silu => e.gated(x, x),
        Op::Softplus => e.softplus(x),
        Op::Gelu => e.gelu(x),
        Op::GeluTanh => e.gelu_tanh(x),
        Op::Softmax { axis } => e.softmax(x, axis),
        Op::LayerNorm { axis, eps } => {
            let mean = e.mean_from(x, axis)?;
            let centred = e.apply(Sub, [x, mean])?;
            e.normalise(centred, &args[1..], axis, eps)
        }
        Op::RmsNorm { axis, eps } => e.normalise(x, &args[1..], axis, eps),
        Op::Attention { scale, causal, nan_rows } => e.attention(&args, scale, causal, nan_rows),
        _ => unreachable!("{} is not a named op", op.name()),
    }?;
    e.cast(result, dtype)
}

struct Expansion<'g> {
    graph: &'g mut Graph,
    dtype: DType,
}

impl Expansion<'_> {
    fn apply<const N: usize>(&mut self, op: impl Into<Op>, args: [Value; N]) -> Result {
        self.graph.add(op, &args)
    }

    fn number(&mut self, value: f64) -> Value {
        self.graph.scalar(self.dtype, value)
    }

    fn with_number(&mut self, op: impl Into<Op>, x: Value, number: f64) -> Result {
        let number = self.number(number);
        self.apply(op, [x, number])
    }

    fn cast(&mut self, x: Value, to: DType) -> Result {
        if self.graph.ty(x).dtype == to { Ok(x) } else { self.apply(Op::Cast { to }, [x]) }
    }

    fn reciprocal(&mut self, x: Value) -> Result {
        let one = self.number(1.0);
        self.apply(Div, [one, x])
    }

    fn reduce(&mut self, kind: Reduction, x: Value, axes: Vec<usize>) -> Result {
        self.apply(Op::Reduce { kind, axes, keep: true }, [x])
    }

    fn mean_from(&mut self, x: Value, axis: usize) -> Result {
        self.reduce(Reduction::Mean, x, (axis..self.graph.ty(x).rank()).collect())
    }

    /// exp(-|x|), which cannot overflow.
    fn decay(&mut self, x: Value) -> Result {
        let magnitude = self.apply(Abs, [x])?;
        let exponent = self.apply(Neg, [magnitude])?;
        self.apply(Exp, [exponent])
    }

    fn sigmoid(&mut self, x: Value) -> Result {
        let (decay, one) = (self.decay(x)?, self.number(1.0));
        let negative = self.with_number(Lt, x, 0.0)?;
        let numerator = self.apply(Op::Select, [negative, decay, one])?;
        let denominator = self.apply(Add, [decay, one])?;
        self.apply(Div, [numerator, denominator])
    }

    fn gated(&mut self, x: Value, gate: Value) -> Result {
        let gate = self.sigmoid(gate)?;
        self.apply(Mul, [x, gate])
    }

    fn softplus(&mut self, x: Value) -> Result {
        let (decay, ramp) = (self.decay(x)?, self.with_number(Max, x, 0.0)?);
        let bend = self.apply(Log1p, [decay])?;
        self.apply(Add, [ramp, bend])
    }

    /// By erfc, because 1 + erf cancels for negative x.
    fn gelu(&mut self, x: Value) -> Result {
        let scaled = self.with_number(Mul, x, -FRAC_1_SQRT_2)?;
        let (half, tail) = (self.with_number(Mul, x, 0.5)?, self.apply(Erfc, [scaled])?);
        self.apply(Mul, [half, tail])
    }

    /// By (1 + tanh u) / 2 = sigmoid 2u, for the same reason.
    fn gelu_tanh(&mut self, x: Value) -> Result {
        let slope = 2.0 * FRAC_2_PI.sqrt();
        let square = self.apply(Mul, [x, x])?;
        let cubic = self.with_number(Mul, square, slope * 0.044715)?;
        let factor = self.with_number(Add, cubic, slope)?;
        let gate = self.apply(Mul, [x, factor])?;
        self.gated(x, gate)
    }

    fn softmax(&mut self, x: Value, axis: usize) -> Result {
        let peak = self.reduce(Reduction::Max, x, vec![axis])?;
        let shifted = self.apply(Sub, [x, peak])?;
        let weights = self.apply(Exp, [shifted])?;
        let total = self.reduce(Reduction::Sum, weights, vec![axis])?;
        let scale = self.reciprocal(total)?;
        self.apply(Mul, [weights, scale])
    }

    /// Divides by the root mean square, then applies the weight and the bias if they are there.
    fn normalise(&mut self, x: Value, affine: &[Value], axis: usize, eps: Float) -> Result {
        let square = self.apply(Mul, [x, x])?;
        let power = self.mean_from(square, axis)?;
        let guarded = self.with_number(Add, power, eps.get())?;
        let root = self.apply(Sqrt, [guarded])?;
        let scale = self.reciprocal(root)?;
        let unit = self.apply(Mul, [x, scale])?;
        affine
            .iter()
            .zip([Mul, Add])
            .try_fold(unit, |y, (&operand, op)| self.apply(op, [y, operand]))
    }

    fn attention(
        &mut self,
        args: &[Value],
        scale: Option<Float>,
        causal: bool,
        nan_rows: NanRows,
    ) -> Result {
        let (q, k, v) = (args[0], args[1], args[2]);
        let rank = self.graph.ty(k).rank();
        let scale = match scale {
            Some(scale) => self.number(scale.get()),
            None => self.inverse_root(self.graph.ty(k).shape[rank - 1].maximum(1))?,
        };
        let perm = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        let keys = self.apply(Op::Transpose { perm }, [k])?;
        let products = self.apply(Op::Matmul, [q, keys])?;
        let mut scores = self.apply(Mul, [products, scale])?;

        let (zero, hidden) = (self.number(0.0), self.number(f64::NEG_INFINITY));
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

        let axis = self.graph.ty(scores).rank() - 1;
        let weights = self.softmax(scores, axis)?;
        let dropped = match nan_rows {
            NanRows::Keep => return self.apply(Op::Matmul, [weights, v]),
            NanRows::ZeroAll => self.apply(Ne, [weights, weights])?,
            NanRows::ZeroMasked => {
                let peak = self.reduce(Reduction::Max, scores, vec![axis])?;
                self.apply(Eq, [peak, hidden])?
            }
        };
        let weights = self.apply(Op::Select, [dropped, zero, weights])?;
        self.apply(Op::Matmul, [weights, v])
    }

    fn inverse_root(&mut self, of: Size) -> Result {
        let size = self.apply(Op::Size { of }, [])?;
        let size = self.cast(size, self.dtype)?;
        let root = self.apply(Sqrt, [size])?;
        self.reciprocal(root)
    }

    /// True where a matrix of `like` has column <= row.
    fn lower_triangle(&mut self, like: Value) -> Result {
        let shape = &self.graph.ty(like).shape;
        let (rows, columns) = (shape[shape.len() - 2].clone(), shape[shape.len() - 1].clone());
        let row = self.apply(Op::Iota { len: rows.clone() }, [])?;
        let row = self.apply(Op::Reshape { shape: vec![rows, 1.into()] }, [row])?;
        let column = self.apply(Op::Iota { len: columns }, [])?;
        self.apply(Le, [column, row])
    }
}
