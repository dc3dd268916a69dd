//! The classification losses.

use itertools::Itertools;
use opweld_ir::Binary::{Div, Ne};
use opweld_ir::Reduction::Sum;
use opweld_ir::{DType, Value};

use super::Table;
use super::Translation::{Many, One};
use super::activation::log_softmax;
use super::lookup::take_along;
use crate::builder::Builder;
use crate::error::Result;
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("NegativeLogLikelihoodLoss", One(|g, n| g.widened(n.input(0)?, |g, x| likelihood(g, n, x)))),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

#[derive(Clone, Copy, PartialEq)]
enum Total {
    Mean,
    Sum,
    None,
}

fn cross_entropy(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let scores = n.input(0)?;
    g.shape_of_rank(scores, 2)?;
    let wide = g.cast(scores, g.dtype(scores).widened())?;
    let logs = log_softmax(g, wide, 1)?;
    let loss = likelihood(g, n, logs)?;
    [loss, logs].into_iter().map(|y| g.cast(y, g.dtype(scores))).collect()
}

fn likelihood(g: &mut Builder, n: &Node, logs: Value) -> Result<Value> {
    let mut shape = g.shape_of_rank(logs, 2)?;
    let classes = shape.remove(1);
    let labels = g.reshape(n.input(1)?, shape)?;
    let labels = g.cast(labels, DType::I64)?;
    let counts = match n.int("ignore_index")? {
        Some(ignored) => g.binary(Ne, labels, ignored as f64)?,
        None => g.full(DType::Bool, 1.0, g.shape(labels))?,
    };
    // Looking them up fails the call for a label that is no class.
    let labels = g.select(counts, labels, 0.0)?;
    let all = g.iota(&classes)?;
    let labels = g.gather(all, 0, labels)?;

    let places = g.insert_axis(labels, 1)?;
    let chosen = take_along(g, logs, 1, places)?;
    let chosen = g.entry(chosen, 1, 0)?;
    let weights = match n.optional(2) {
        Some(weights) => g.gather(weights, 0, labels)?,
        None => counts,
    };
    let weights = g.formula([weights, counts, logs], |[weight, counts, logs]| {
        weight.cast(logs.dtype()).only_if(counts)
    })?;
    let losses = g.formula([chosen, weights, counts], |[log, weight, counts]| {
        (-log * weight).only_if(counts)
    })?;
    let total = n.choice(
        "reduction",
        &[("mean", Total::Mean), ("sum", Total::Sum), ("none", Total::None)],
    )?;
    if total == Total::None {
        return Ok(losses);
    }
    let axes = (0..g.rank(losses)).collect_vec();
    let sum = g.reduce(Sum, losses, &axes, false)?;
    let weight = g.reduce(Sum, weights, &axes, false)?;
    if total == Total::Sum { Ok(sum) } else { g.binary(Div, sum, weight) }
}
