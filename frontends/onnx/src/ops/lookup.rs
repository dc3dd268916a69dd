//! Gathers and scatters. Whatever their indices address becomes one offset into flattened data.

use itertools::Itertools;
use opweld_ir::Binary::{Add, Div, Lt, Mul, Rem, Sub};
use opweld_ir::{DType, Op, Size, Update, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Fault, Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("Gather", One(gather)),
    ("GatherElements", One(|g, n| gather_at(g, n, element_coordinates))),
    ("GatherND", One(|g, n| gather_at(g, n, tuple_coordinates))),
    // ScatterElements had this name before opset 11.
    ("Scatter", One(|g, n| scatter_at(g, n, element_coordinates))),
    ("ScatterElements", One(|g, n| scatter_at(g, n, element_coordinates))),
    ("ScatterND", One(|g, n| scatter_at(g, n, tuple_coordinates))),
    ("TensorScatter", One(tensor_scatter)),
];

/// The leading axes of the data that a node indexes, and a coordinate for each, which broadcast to
/// `shape`.
struct Coordinates {
    entries: Vec<Value>,
    shape: Vec<Size>,
}

type Addressing = fn(&mut Builder, &Node) -> Result<Coordinates>;

fn gather(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, indices] = n.inputs()?;
    g.add(Op::Gather { axis: n.axis(0, g.rank(x))? }, &[x, indices])
}

/// Along `axis`, the entries at `indices`, which are in range and have the other sizes of `x`.
pub(super) fn take_along(g: &mut Builder, x: Value, axis: usize, indices: Value) -> Result<Value> {
    let shape = g.shape(x);
    g.formula([x, indices], |[x, indices]| {
        let mut outer = shape[..axis].to_vec();
        outer.resize(shape.len(), 1.into());
        let lines = x.offsets(&outer) * indices.size(shape[axis].clone()) + indices;
        let offsets =
            lines * indices.size(Size::product(&shape[axis + 1..])) + x.offsets(&shape[axis + 1..]);
        x.reshape(vec![Size::product(&shape)]).with(Op::Gather { axis: 0 }, &[offsets])
    })
}

fn tensor_scatter(g: &mut Builder, n: &Node) -> Result<Value> {
    let [cache, mut update] = n.inputs()?;
    let shape = g.shape_of_rank(cache, 2)?;
    let axis = n.axis(-2, shape.len())?;
    if g.rank(update) != shape.len() {
        refuse!("expected an update of the rank of {}, but found {}", g.ty(cache), g.ty(update));
    }
    for other in (0..shape.len()).filter(|&other| other != axis) {
        update = g.resize(update, other, &shape[other])?;
    }
    let starts = match n.optional(2) {
        Some(starts) => g.reshape(starts, &shape[..1])?,
        None => g.full(DType::I64, 0.0, &shape[..1])?,
    };
    if n.choice("mode", &[("linear", true), ("circular", false)])? {
        return g.add(Op::Splice { axis }, &[cache, update, starts]);
    }
    // In a ring, each entry of the cache looks for the update that lands on it.
    let len = g.ty(update).shape[axis].clone();
    let starts = g.append_axes(starts, shape.len() - 1)?;
    let places = g.positions(&shape, axis)?;
    let steps = g.formula([places, starts], |[place, start]| {
        let size = place.size(shape[axis].maximum(1));
        (place - start.binary(Rem, size) + size).binary(Rem, size)
    })?;
    let padded = g.pad(update, axis, 0.into(), &shape[axis] - &len)?;
    let landed = take_along(g, padded, axis, steps)?;
    g.formula([steps, landed, cache], |[step, landed, cache]| {
        step.binary(Lt, step.size(len)).select(landed, cache)
    })
}

/// Indices into an axis of `size`, counted from the front. Looking them up makes one that is out
/// of range an error; once flattened, it would land on another element.
fn checked(g: &mut Builder, indices: Value, size: &Size) -> Result<Value> {
    let positions = g.iota(size)?;
    g.add(Op::Gather { axis: 0 }, &[positions, indices])
}

/// The data with its indexed axes joined, and the offsets into that first axis.
fn flattened(g: &mut Builder, n: &Node, addressing: Addressing) -> Result<[Value; 2]> {
    let x = n.input(0)?;
    let Coordinates { entries, shape: places } = addressing(g, n)?;
    let shape = g.shape(x);
    let (leading, rest) = shape.split_at(entries.len());
    let mut offsets = entries.first().copied().map_or_else(|| g.size(&0.into()), Ok)?;
    for (&coordinate, size) in entries.iter().zip(leading).skip(1) {
        let stride = g.size(size)?;
        let scaled = g.binary(Mul, offsets, stride)?;
        offsets = g.binary(Add, scaled, coordinate)?;
    }
    Ok([g.reshape(x, [&[Size::product(leading)], rest].concat())?, g.broadcast(offsets, places)?])
}

fn gather_at(g: &mut Builder, n: &Node, addressing: Addressing) -> Result<Value> {
    let args = flattened(g, n, addressing)?;
    g.add(Op::Gather { axis: 0 }, &args)
}

fn scatter_at(g: &mut Builder, n: &Node, addressing: Addressing) -> Result<Value> {
    let [x, offsets] = flattened(g, n, addressing)?;
    let mut updates = n.input(2)?;
    let shape = [&g.shape(offsets), &g.shape(x)[1..]].concat();
    if g.rank(updates) != shape.len() || g.dtype(updates) != g.dtype(x) {
        refuse!("expected updates of {}{shape:?}, but found {}", g.dtype(x), g.ty(updates));
    }
    for (axis, size) in shape.iter().enumerate() {
        updates = g.resize(updates, axis, size)?;
    }
    let is_bool = g.dtype(x) == DType::Bool;
    let reductions = [
        ("none", Some(Update::Set)),
        ("add", Some(if is_bool { Update::Max } else { Update::Add })),
        ("mul", Some(if is_bool { Update::Min } else { Update::Mul })),
        ("max", Some(Update::Max)),
        ("min", Some(Update::Min)),
        ("mean", None),
    ];
    let scattered = match n.choice("reduction", &reductions)? {
        Some(update) => g.add(Op::Scatter { axis: 0, update }, &[x, offsets, updates])?,
        None => scatter_mean(g, [x, offsets, updates])?,
    };
    g.reshape(scattered, g.shape(n.input(0)?))
}

/// The mean of each entry and its updates. Integers round down.
fn scatter_mean(g: &mut Builder, [x, offsets, updates]: [Value; 3]) -> Result<Value> {
    let dtype = g.dtype(x);
    let add = Op::Scatter { axis: 0, update: Update::Add };
    let wide = match dtype {
        DType::Bool => refuse!("expected numbers to take the mean of, but found {}", g.ty(x)),
        DType::U64 => dtype,
        _ if dtype.is_float() => DType::F64,
        _ => DType::I64,
    };
    let one = g.graph.scalar(wide, 1.0);
    let ones = g.broadcast(one, &g.shape(x)[..1])?;
    let counts = g.add(add.clone(), &[ones, offsets, one])?;
    let own_counts = g.add(Op::Gather { axis: 0 }, &[counts, offsets])?;
    let spare_axes = g.rank(x) - 1;
    let counts = [g.append_axes(counts, spare_axes)?, g.append_axes(own_counts, spare_axes)?];
    let terms = [g.cast(x, wide)?, g.cast(updates, wide)?];

    // Each term is divided before it is added, since a sum may overflow where its mean does not.
    let shares = [g.binary(Div, terms[0], counts[0])?, g.binary(Div, terms[1], counts[1])?];
    let mut mean = g.add(add.clone(), &[shares[0], offsets, shares[1]])?;
    if dtype.is_integer() {
        let own_rest = g.binary(Rem, terms[0], counts[0])?;
        let other_rests = g.binary(Rem, terms[1], counts[1])?;
        let total = g.add(add, &[own_rest, offsets, other_rests])?;
        let carry = g.binary(Div, total, counts[0])?;
        let left = g.binary(Rem, total, counts[0])?;
        let was_rounded_up = g.binary(Lt, left, 0.0)?;
        let truncated = g.binary(Add, mean, carry)?;
        let excess = g.cast(was_rounded_up, wide)?;
        mean = g.binary(Sub, truncated, excess)?;
    }
    g.cast(mean, dtype)
}

/// An index for one axis, and its own position for the others.
fn element_coordinates(g: &mut Builder, n: &Node) -> Result<Coordinates> {
    let [x, indices] = n.inputs()?;
    let shape = g.shape(x);
    let lens = g.shape(indices);
    let indexed = n.axis(0, shape.len())?;
    if lens.len() != shape.len() {
        refuse!("expected indices of the rank of {}, but found {}", g.ty(x), g.ty(indices));
    }
    let coordinate = |(axis, (size, len))| {
        if axis == indexed {
            return checked(g, indices, size);
        }
        let positions = g.iota(size)?;
        let used = g.slice(positions, 0, 0.into(), len, 1)?;
        g.append_axes(used, shape.len() - axis - 1)
    };
    let entries = shape.iter().zip(lens.clone()).enumerate().map(coordinate).try_collect()?;
    Ok(Coordinates { entries, shape: lens })
}

/// A tuple of indices along the last axis, after the position in any batch axes.
fn tuple_coordinates(g: &mut Builder, n: &Node) -> Result<Coordinates> {
    let [x, mut indices] = n.inputs()?;
    let shape = g.shape(x);
    let last = g.shape_of_rank(indices, 1)?.len() - 1;
    let depth = &g.ty(indices).shape[last];
    let depth = depth.as_constant().ok_or_else(|| Fault::needs_sizes([depth]))?;
    let batch = n.int("batch_dims")?.unwrap_or(0);
    if !(0..=last as i64).contains(&batch) || !(0..=shape.len() as i64 - batch).contains(&depth) {
        refuse!("{} with {batch} batch axes cannot index {}", g.ty(indices), g.ty(x));
    }
    let (batch, indexed) = shape[..(batch + depth) as usize].split_at(batch as usize);
    let mut coordinates = Vec::new();
    for (axis, size) in batch.iter().enumerate() {
        indices = g.resize(indices, axis, size)?;
        let positions = g.iota(size)?;
        coordinates.push(g.append_axes(positions, last - axis - 1)?);
    }
    for (entry, size) in (0..).zip(indexed) {
        let column = g.slice(indices, last, entry.into(), 1.into(), 1)?;
        let column = g.reshape(column, &g.shape(indices)[..last])?;
        let alone = batch.is_empty() && depth == 1;
        coordinates.push(if alone { column } else { checked(g, column, size)? });
    }
    Ok(Coordinates { entries: coordinates, shape: g.shape(indices)[..last].to_vec() })
}
