//! Ops that give the same elements another shape or order.

use itertools::{Itertools, interleave};
use opweld_ir::{DType, Size, Value, broadcast_shape};

use super::Table;
use super::Translation::One;
use super::reshape::reshape;
use crate::builder::Builder;
use crate::error::{Fault, Result, refuse};
use crate::node::{self, Node, missing};

pub(super) const OPS: Table = &[
    ("Concat", One(concat)),
    ("DepthToSpace", One(depth_to_space)),
    ("Expand", One(expand)),
    ("Flatten", One(flatten)),
    ("Reshape", One(reshape)),
    ("SpaceToDepth", One(space_to_depth)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(tile)),
    ("Transpose", One(transpose)),
    ("Unsqueeze", One(unsqueeze)),
];

fn concat(g: &mut Builder, n: &Node) -> Result<Value> {
    let parts = n.variadic()?;
    let axis = if n.opset < 4 { n.int("axis")?.unwrap_or(1) } else { n.required_int("axis")? };
    let axis = node::axis(axis, g.rank(parts[0]))?;
    g.concat(parts, axis)
}

fn flatten(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let shape = g.shape(x);
    let axis = match n.int("axis")?.unwrap_or(1) {
        end if end == shape.len() as i64 => shape.len(),
        axis => node::axis(axis, shape.len())?,
    };
    g.reshape(x, [Size::product(&shape[..axis]), Size::product(&shape[axis..])])
}

fn squeeze(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let shape = g.shape(x);
    // While `axes` was an attribute, an empty one counted as left out.
    let listed = n.integers(g, "axes", 1)?.filter(|listed| n.opset >= 13 || !listed.is_empty());
    let axes = match listed {
        Some(listed) => node::axes(&listed, shape.len())?,
        // The rank of the result would depend on whether a symbol is 1.
        None if g.ty(x).static_shape().is_none() => return Err(Fault::needs_sizes(&shape)),
        None => shape.iter().positions(|size| *size == 1).collect(),
    };
    let x = axes.iter().try_fold(x, |x, &axis| g.resize(x, axis, &1.into()))?;
    let kept = shape.into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    g.reshape(x, kept.map(|(_, size)| size).collect_vec())
}

fn unsqueeze(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let listed = n.integers(g, "axes", 1)?.ok_or_else(|| missing("axes"))?;
    let mut shape = g.shape(x);
    for axis in node::axes(&listed, shape.len() + listed.len())?.into_iter().sorted() {
        shape.insert(axis, 1.into());
    }
    g.reshape(x, shape)
}

fn transpose(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let perm = match n.nonempty_ints("perm")? {
        Some(listed) => node::axes(listed, g.rank(x))?,
        None => (0..g.rank(x)).rev().collect(),
    };
    g.transpose(x, perm)
}

/// Broadcasts both ways: a 1 in the requested shape keeps the operand's size.
fn expand(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let requested = g.lengths(n.input(1)?)?;
    let shape = broadcast_shape(&g.shape(x), &requested);
    let x = g.fit(x, &shape)?;
    g.check_broadcast(requested, &shape)?;
    g.broadcast(x, shape)
}

fn tile(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let repeats = if n.opset < 6 { repeats_on_one_axis(g, n)? } else { g.lengths(n.input(1)?)? };
    let shape = g.shape(x);
    if repeats.len() != shape.len() {
        refuse!("expected a repeat for each axis of {}, but found {repeats:?}", g.ty(x));
    }
    let spaced =
        g.reshape(x, interleave(vec![1.into(); shape.len()], shape.clone()).collect_vec())?;
    let copies = g.broadcast(spaced, interleave(&repeats, &shape).cloned().collect_vec())?;
    g.reshape(copies, repeats.iter().zip(&shape).map(|(count, size)| count * size).collect_vec())
}

/// Before opset 6, Tile takes one count and its axis, which may be floats.
fn repeats_on_one_axis(g: &mut Builder, n: &Node) -> Result<Vec<Size>> {
    let [x, count, axis] = n.inputs()?;
    let axis = node::axis(g.number(axis)? as i64, g.rank(x))?;
    let count = g.cast(count, DType::I64)?;
    let count = g.reshape(count, [])?;
    let mut repeats = vec![Size::from(1); g.rank(x)];
    repeats[axis] = g.sizes(count)?.remove(0);
    Ok(repeats)
}

/// The block size, and whether a block's positions are the outer part of the depth.
fn blocks(n: &Node) -> Result<(Size, bool)> {
    Ok((n.positive("blocksize")?.into(), n.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let (block, blocks_first) = blocks(n)?;
    let [batch, depth, height, width] = g.dims(x)?;
    let channels = depth.floor_div(&block * &block);
    let (split, perm) = if blocks_first {
        ([&batch, &block, &block, &channels, &height, &width], [0, 3, 4, 1, 5, 2])
    } else {
        ([&batch, &channels, &block, &block, &height, &width], [0, 1, 4, 2, 5, 3])
    };
    let split = g.reshape(x, split.map(Size::clone))?;
    let moved = g.transpose(split, perm)?;
    g.reshape(moved, [batch, channels, height * &block, width * &block])
}

fn space_to_depth(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let (block, blocks_first) = blocks(n)?;
    let [batch, channels, height, width] = g.dims(x)?;
    let rows = height.floor_div(&block);
    let columns = width.floor_div(&block);
    let split =
        g.reshape(x, [&batch, &channels, &rows, &block, &columns, &block].map(Size::clone))?;
    let moved =
        g.transpose(split, if blocks_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] })?;
    g.reshape(moved, [batch, channels * &block * &block, rows, columns])
}
