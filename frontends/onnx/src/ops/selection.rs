//! Ops that choose elements by their values.

use opweld_ir::Binary::{Eq, Lt, Ne, Or};
use opweld_ir::{DType, Op, Reduction, Size, Update, Value};

use super::Table;
use super::Translation::{Many, One};
use super::lookup::take_along;
use crate::builder::Builder;
use crate::error::Result;
use crate::node::{self, Node};

pub(super) const OPS: Table = &[
    ("Compress", One(compress)),
    ("NonZero", One(nonzero)),
    ("OneHot", One(one_hot)),
    ("TopK", Many(top_k)),
    ("Unique", Many(unique)),
];

fn nonzero(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let offsets = g.nonzero(x)?;
    if g.rank(x) == 0 {
        return g.insert_axis(offsets, 0);
    }
    let coordinates = g.unravel(offsets, &g.shape(x))?;
    g.stack(&coordinates, 0)
}

/// The operand and its `axis`, or if there is none, all its elements in a row.
fn along_or_flat(g: &mut Builder, n: &Node) -> Result<(Value, usize)> {
    let x = n.input(0)?;
    match n.int("axis")? {
        Some(axis) => Ok((x, node::axis(axis, g.rank(x))?)),
        None => Ok((g.flatten(x)?, 0)),
    }
}

fn compress(g: &mut Builder, n: &Node) -> Result<Value> {
    let (x, axis) = along_or_flat(g, n)?;
    let condition = n.input(1)?;
    let [len] = g.dims(condition)?;
    let used = g.slice(condition, 0, 0.into(), len.minimum(&g.ty(x).shape[axis]), 1)?;
    let chosen = g.nonzero(used)?;
    g.gather(x, axis, chosen)
}

fn one_hot(g: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, depth, values] = n.inputs()?;
    let depth = g.cast(depth, DType::I64)?;
    let depth = g.only_size(depth)?;
    let depth = g.abbreviated(depth)?;
    let axis = n.axis(-1, g.rank(indices) + 1)?;
    let indices = g.cast(indices, DType::I64)?;
    let indices = g.insert_axis(indices, axis)?;
    let mut shape = g.shape(indices);
    shape[axis] = depth.clone();
    let classes = g.positions(&shape, axis)?;
    let values = g.reshape(values, [2.into()])?;
    let [off, on] = [g.entry(values, 0, 0)?, g.entry(values, 0, 1)?];
    g.formula([indices, classes, off, on], |[index, class, off, on]| {
        let from_front = index.binary(Lt, 0.0).select(index + index.size(depth), index);
        from_front.equals(class).select(on, off)
    })
}

fn top_k(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let x = n.input(0)?;
    let axis = n.axis(-1, g.rank(x))?;
    // An order that is not asked for is as good as any.
    n.ignore(&["sorted"]);
    let k = if n.opset < 10 { n.required_int("k")?.into() } else { g.only_size(n.input(1)?)? };
    let len = Some(g.abbreviated(k)?);
    let indices = g.add(Op::Argsort { axis, descending: n.flag("largest", true)?, len }, &[x])?;
    Ok(vec![take_along(g, x, axis, indices)?, indices])
}

fn argsort(g: &mut Builder, x: Value) -> Result<Value> {
    g.add(Op::Argsort { axis: 0, descending: false, len: None }, &[x])
}

/// The order of a matrix's rows, by a stable sort for each column from the last.
fn lexicographic_order(g: &mut Builder, rows: Value) -> Result<Value> {
    let [len, width] = g.dims(rows)?;
    if width == 1 {
        let column = g.flatten(rows)?;
        return argsort(g, column);
    }
    let unsorted = g.iota(&len)?;
    let sorted = g.repeat(&width, &[unsorted], &[rows], |g, trip| {
        let from_the_end = g.formula([trip.number], |[number]| -1.0 - number)?;
        let column = g.gather(trip.fixed[0], 1, from_the_end)?;
        let keys = g.gather(column, 0, trip.carried[0])?;
        let order = argsort(g, keys)?;
        Ok(vec![g.gather(trip.carried[0], 0, order)?])
    });
    Ok(sorted?[0])
}

/// The permutation that undoes `order`, with `values` in place of the positions.
fn scattered(g: &mut Builder, order: Value, values: Value) -> Result<Value> {
    g.add(Op::Scatter { axis: 0, update: Update::Set }, &[order, order, values])
}

fn unique(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let (x, axis) = along_or_flat(g, n)?;
    let mut shape = g.shape(x);
    let len = shape.remove(axis);
    let rows = g.move_axis(x, axis, 0)?;
    let rows = g.reshape(rows, [len.clone(), Size::product(&shape)])?;
    let order = lexicographic_order(g, rows)?;

    // Equal rows are now a run, whose first is the earliest of them.
    let sorted = g.gather(rows, 0, order)?;
    let before = g.pad(sorted, 0, 1.into(), (-1).into())?;
    let differs = g.binary(Ne, sorted, before)?;
    let differs = g.reduce(Reduction::Max, differs, &[1], false)?;
    let places = g.iota(&len)?;
    let is_first = g.binary(Eq, places, 0.0)?;
    let starts_run = g.binary(Or, is_first, differs)?;
    let starts = g.nonzero(starts_run)?;
    let runs = g.formula([starts_run], |[starts]| {
        starts.cast(DType::I64).map(Op::Cumsum { axis: 0, reverse: false }) - 1.0
    })?;

    let [count] = g.dims(starts)?;
    let mut firsts = g.gather(order, 0, starts)?;
    let mut inverse = scattered(g, order, runs)?;
    let zeros = g.full(DType::I64, 0.0, [count.clone()])?;
    let one = g.graph.scalar(DType::I64, 1.0);
    let mut counts = g.add(Op::Scatter { axis: 0, update: Update::Add }, &[zeros, runs, one])?;
    if !n.flag("sorted", true)? {
        let as_met = argsort(g, firsts)?;
        let numbers = g.iota(&count)?;
        let renumbered = scattered(g, as_met, numbers)?;
        inverse = g.gather(renumbered, 0, inverse)?;
        firsts = g.gather(firsts, 0, as_met)?;
        counts = g.gather(counts, 0, as_met)?;
    }
    Ok(vec![g.gather(x, axis, firsts)?, firsts, inverse, counts])
}
