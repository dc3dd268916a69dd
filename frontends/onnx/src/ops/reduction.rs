//! Reductions, running sums, and the poolings that cover whole axes.

use itertools::Itertools;
use opweld_ir::Binary::{Add, Div, Eq, Lt, Mul, Sub};
use opweld_ir::Reduction::{self, Max, Mean, Min, Prod, Sum};
use opweld_ir::Unary::{Abs, Exp, Log, Sqrt};
use opweld_ir::{DType, Op, PadMode, Size, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::Result;
use crate::node::{self, Node};

pub(super) const OPS: Table = &[
    ("ArgMax", One(|g, n| position(g, n, |axis, keep, last| Op::Argmax { axis, keep, last }))),
    ("ArgMin", One(|g, n| position(g, n, |axis, keep, last| Op::Argmin { axis, keep, last }))),
    ("CumSum", One(cumsum)),
    ("GlobalAveragePool", One(|g, n| global_pool(g, n, Mean))),
    ("GlobalMaxPool", One(|g, n| global_pool(g, n, Max))),
    ("ReduceL1", One(|g, n| reduce(g, n, l1))),
    ("ReduceL2", One(|g, n| reduce(g, n, |g, x, over| in_floats(g, x, over, l2)))),
    ("ReduceLogSum", One(|g, n| reduce(g, n, |g, x, over| in_floats(g, x, over, log_sum)))),
    ("ReduceLogSumExp", One(|g, n| reduce(g, n, |g, x, over| in_floats(g, x, over, log_sum_exp)))),
    ("ReduceMax", One(|g, n| reduce(g, n, |g, x, over| over.reduce(g, Max, x)))),
    ("ReduceMean", One(|g, n| reduce(g, n, mean))),
    ("ReduceMin", One(|g, n| reduce(g, n, |g, x, over| over.reduce(g, Min, x)))),
    ("ReduceProd", One(|g, n| reduce(g, n, |g, x, over| over.reduce(g, Prod, x)))),
    ("ReduceSum", One(|g, n| reduce(g, n, |g, x, over| over.reduce(g, Sum, x)))),
    ("ReduceSumSquare", One(|g, n| reduce(g, n, sum_square))),
];

pub(super) struct Over {
    pub axes: Vec<usize>,
    pub keep: bool,
}

impl Over {
    fn reduce(&self, g: &mut Builder, kind: Reduction, x: Value) -> Result<Value> {
        g.reduce(kind, x, &self.axes, self.keep)
    }
}

pub(super) type Formula = fn(&mut Builder, Value, &Over) -> Result<Value>;

fn reduce(g: &mut Builder, n: &Node, formula: Formula) -> Result<Value> {
    let x = n.input(0)?;
    let mut axes = node::axes(&n.integers(g, "axes", 1)?.unwrap_or_default(), g.rank(x))?;
    if !n.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes.extend(0..g.rank(x));
    }
    formula(g, x, &Over { axes, keep: n.flag("keepdims", true)? })
}

fn position(g: &mut Builder, n: &Node, op: fn(usize, bool, bool) -> Op) -> Result<Value> {
    let x = n.input(0)?;
    let keep = n.flag("keepdims", true)?;
    let last = n.flag("select_last_index", false)?;
    g.add(op(n.axis(0, g.rank(x))?, keep, last), &[x])
}

fn cumsum(g: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, axis] = n.inputs()?;
    let reverse = n.flag("reverse", false)?;
    let axis = node::axis(g.number(axis)? as i64, g.rank(x))?;
    // The terms are shifted, since subtracting each from its sum would round, or make NaN.
    if n.flag("exclusive", false)? {
        let mut pads = vec![Default::default(); g.rank(x)];
        let shift = if reverse { -1 } else { 1 };
        pads[axis] = (shift.into(), (-shift).into());
        x = g.add(Op::Pad { pads, mode: PadMode::Constant }, &[x])?;
    }
    g.add(Op::Cumsum { axis, reverse }, &[x])
}

fn global_pool(g: &mut Builder, n: &Node, kind: Reduction) -> Result<Value> {
    let x = n.input(0)?;
    g.reduce(kind, x, &(2..g.rank(x)).collect_vec(), true)
}

fn in_floats(g: &mut Builder, x: Value, over: &Over, formula: Formula) -> Result<Value> {
    let dtype = g.dtype(x);
    let wide = g.cast(x, if dtype.is_integer() { DType::F64 } else { dtype.widened() })?;
    let result = formula(g, wide, over)?;
    g.cast(result, dtype)
}

fn mean(g: &mut Builder, x: Value, over: &Over) -> Result<Value> {
    let Some(dtype) = Some(g.dtype(x)).filter(|dtype| dtype.is_integer()) else {
        return over.reduce(g, Mean, x);
    };
    let count = Size::product(over.axes.iter().map(|&axis| &g.ty(x).shape[axis]));
    // The total and the count may not fit the dtype, although their quotient does.
    let wide = if dtype == DType::U64 { dtype } else { DType::I64 };
    let x = g.cast(x, wide)?;
    let count = g.size(&count.maximum(1))?;
    let total = over.reduce(g, Sum, x)?;
    let count = g.cast(count, wide)?;
    let mean = g.binary(Div, total, count)?;
    g.cast(mean, dtype)
}

pub(super) fn l1(g: &mut Builder, x: Value, over: &Over) -> Result<Value> {
    let magnitudes = g.add(Abs, &[x])?;
    over.reduce(g, Sum, magnitudes)
}

fn sum_square(g: &mut Builder, x: Value, over: &Over) -> Result<Value> {
    g.widened(x, |g, x| {
        let squares = g.binary(Mul, x, x)?;
        over.reduce(g, Sum, squares)
    })
}

pub(super) fn l2(g: &mut Builder, x: Value, over: &Over) -> Result<Value> {
    let total = sum_square(g, x, over)?;
    // This keeps the root's infinite slope out of the gradient of a vector of zeros.
    let is_zero = g.binary(Eq, total, 0.0)?;
    let total = g.select(is_zero, 0.0, total)?;
    g.add(Sqrt, &[total])
}

fn log_sum(g: &mut Builder, x: Value, over: &Over) -> Result<Value> {
    let total = over.reduce(g, Sum, x)?;
    g.add(Log, &[total])
}

fn log_sum_exp(g: &mut Builder, x: Value, over: &Over) -> Result<Value> {
    let peak = g.reduce(Max, x, &over.axes, true)?;
    // Subtracting an infinite peak would make NaN of a result that is infinite.
    let magnitude = g.add(Abs, &[peak])?;
    let finite = g.binary(Lt, magnitude, f64::INFINITY)?;
    let shift = g.select(finite, peak, 0.0)?;
    let shifted = g.binary(Sub, x, shift)?;
    let weights = g.add(Exp, &[shifted])?;
    let excess = log_sum(g, weights, over)?;
    let shift = g.reshape(shift, g.shape(excess))?;
    g.binary(Add, excess, shift)
}
