//! Ops that pick elements by position: slices, pads, gathers and triangles.

use itertools::{Itertools, izip};
use opweld_ir::Binary::{Add, Ge, Le, Mul, Sub};
use opweld_ir::{Op, PadMode, Size, Value};

use super::Table;
use super::Translation::{Many, One};
use crate::builder::Builder;
use crate::error::{Fault, Result, refuse};
use crate::known::less;
use crate::node::{self, Node};

pub(super) const OPS: Table = &[
    ("Gather", One(gather)),
    ("GatherElements", One(gather_elements)),
    ("GatherND", One(gather_nd)),
    ("Pad", One(pad)),
    ("Slice", One(slice)),
    ("Split", Many(split)),
    ("Trilu", One(trilu)),
];

/// Longer than any axis, yet far from overflowing a size.
const ENDLESS: i64 = 1 << 48;

fn slice(g: &mut Builder, n: &Node) -> Result<Value> {
    let mut x = n.input(0)?;
    let (starts, ends) = (n.required_sizes(g, "starts", 1)?, n.required_sizes(g, "ends", 2)?);
    let axes = n.integers(g, "axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = n.integers(g, "steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let counts = [starts.len(), ends.len(), axes.len(), steps.len()];
    if !counts.iter().all_equal() {
        refuse!("expected equally many starts, ends, axes and steps, but found {counts:?}");
    }
    for (axis, start, end, step) in izip!(node::axes(&axes, g.rank(x))?, starts, ends, steps) {
        let (size, step) = (&g.ty(x).shape[axis], step.clamp(-ENDLESS, ENDLESS));
        let (start, end) = (position(&start, size), position(&end, size));
        // An empty slice may start anywhere, so each bound needs clamping on one side only.
        let (start, span) = if step > 0 {
            let end = end.minimum(size);
            (start.maximum(0), (&end - start).minimum(end))
        } else {
            let start = start.maximum(0).minimum(size - 1);
            (start.clone(), start - end.maximum(-1))
        };
        x = g.slice(x, axis, start, span.ceil_div(step.abs()).maximum(0), step)?;
    }
    Ok(x)
}

/// A slice's bound, counted from the front. It may lie outside the axis.
fn position(bound: &Size, size: &Size) -> Size {
    // Exporters write "to the end" as an extreme of i64 or of i32.
    let is_extreme = |n: i64| match n.unsigned_abs() {
        0x7fff_ffff | 0x8000_0000 => size.as_constant().is_none(),
        magnitude => magnitude >= ENDLESS as u64,
    };
    match bound.as_constant() {
        Some(n @ 0..) if is_extreme(n) => size.clone(),
        Some(n) if is_extreme(n) => (-1).into(),
        _ => bound + size * less(bound, &0.into()),
    }
}

fn split(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let (x, count) = (n.input(0)?, n.output_count() as i64);
    let axis = n.axis(0, g.rank(x))?;
    let size = g.ty(x).shape[axis].clone();
    let lens = n.sizes(g, "split", 1)?.unwrap_or_else(|| {
        // From opset 18, the last part may be shorter.
        let len = size.ceil_div(count);
        let last = if n.opset < 18 { len.clone() } else { size - &len * (count - 1) };
        (1..count).map(|_| len.clone()).chain([last]).collect()
    });
    let mut stated = n.int("num_outputs")?.into_iter().chain([lens.len() as i64]);
    if let Some(parts) = stated.find(|&parts| parts != count) {
        refuse!("expected {count} parts, one for each output, but found {parts}");
    }
    let x = g.resize(x, axis, &lens.iter().fold(Size::default(), |total, len| total + len))?;
    let mut end = Size::default();
    let part = |len: Size| {
        let start = end.clone();
        end = &start + &len;
        g.slice(x, axis, start, len, 1)
    };
    lens.into_iter().map(part).collect()
}

fn pad(g: &mut Builder, n: &Node) -> Result<Value> {
    let modes = [
        ("constant", PadMode::Constant),
        ("reflect", PadMode::Reflect),
        ("edge", PadMode::Replicate),
        ("wrap", PadMode::Circular),
    ];
    let (mut x, mode) = (n.input(0)?, n.choice("mode", &modes)?);
    let (amounts, rank) = (n.required_sizes(g, "pads", 1)?, g.rank(x));
    let axes = match n.integers(g, "axes", 3)? {
        Some(listed) => node::axes(&listed, rank)?,
        None => (0..rank).collect(),
    };
    if amounts.len() != 2 * axes.len() {
        refuse!("expected {} pads, two for each axis, but found {amounts:?}", 2 * axes.len());
    }
    if amounts.iter().any(Size::overflowed) {
        refuse!("expected pads below 2^62, but found {amounts:?}");
    }
    let mut pads = vec![(Size::default(), Size::default()); rank];
    for (&axis, before, after) in izip!(&axes, &amounts, &amounts[axes.len()..]) {
        pads[axis] = (before.clone(), after.clone());
    }
    // ONNX Runtime crops before it reflects, and the IR reflects what it has not cropped.
    if mode == PadMode::Reflect && !amounts.iter().all(Size::is_never_negative) {
        let crops = pads.iter().map(|(a, b)| (a.minimum(0), b.minimum(0))).collect();
        x = g.add(Op::Pad { pads: crops, mode: PadMode::Constant }, &[x])?;
        pads = pads.iter().map(|(a, b)| (a.maximum(0), b.maximum(0))).collect();
    }
    let fill = match (n.optional(2), n.float("value")?) {
        _ if mode != PadMode::Constant => None,
        (Some(fill), _) => Some(g.reshape(fill, [])?),
        (None, fill) => fill.map(|fill| g.graph.scalar(g.dtype(x), fill)),
    };
    g.add(Op::Pad { pads, mode }, &[x].into_iter().chain(fill).collect_vec())
}

fn gather(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, indices] = n.inputs()?;
    g.add(Op::Gather { axis: n.axis(0, g.rank(x))? }, &[x, indices])
}

/// Indices into an axis of `size`, counted from the front. Looking them up makes one that is out
/// of range an error; once flattened, it would land on another element.
fn checked(g: &mut Builder, indices: Value, size: &Size) -> Result<Value> {
    let positions = g.iota(size)?;
    g.add(Op::Gather { axis: 0 }, &[positions, indices])
}

/// Picks from `x` by a coordinate for each of its leading axes. The coordinates broadcast.
fn gather_at(g: &mut Builder, x: Value, coordinates: &[Value]) -> Result<Value> {
    let shape = g.shape(x);
    let (leading, rest) = shape.split_at(coordinates.len());
    let mut offsets = coordinates[0];
    for (&coordinate, size) in coordinates.iter().zip(leading).skip(1) {
        let stride = g.size(size)?;
        let scaled = g.binary(Mul, offsets, stride)?;
        offsets = g.binary(Add, scaled, coordinate)?;
    }
    let flat = g.reshape(x, [&[Size::product(leading)], rest].concat())?;
    g.add(Op::Gather { axis: 0 }, &[flat, offsets])
}

fn gather_elements(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, indices] = n.inputs()?;
    let (shape, lens) = (g.shape(x), g.shape(indices));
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
    let coordinates: Vec<_> = shape.iter().zip(lens).enumerate().map(coordinate).try_collect()?;
    gather_at(g, x, &coordinates)
}

fn gather_nd(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, mut indices] = n.inputs()?;
    let (shape, last) = (g.shape(x), g.shape_of_rank(indices, 1)?.len() - 1);
    let depth = &g.ty(indices).shape[last];
    let depth = depth.as_constant().ok_or_else(|| Fault::needs_sizes([depth]))?;
    let batch = n.int("batch_dims")?.unwrap_or(0);
    if !(0..=last as i64).contains(&batch) || !(1..=shape.len() as i64 - batch).contains(&depth) {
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
    gather_at(g, x, &coordinates)
}

/// For each entry of a matrix, its column minus its row.
pub(super) fn diagonals(g: &mut Builder, rows: &Size, columns: &Size) -> Result<Value> {
    let (row, column) = (g.iota(rows)?, g.iota(columns)?);
    let row = g.append_axes(row, 1)?;
    g.binary(Sub, column, row)
}

fn trilu(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let shape = g.shape_of_rank(x, 2)?;
    let diagonal = diagonals(g, &shape[shape.len() - 2], &shape[shape.len() - 1])?;
    let edge = match n.optional(1) {
        Some(edge) => g.reshape(edge, [])?,
        None => g.size(&0.into())?,
    };
    let kept = g.binary(if n.flag("upper", true)? { Ge } else { Le }, diagonal, edge)?;
    g.select(kept, x, 0.0)
}
