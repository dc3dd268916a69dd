//! Ops that pick elements by position: slices, pads and triangles.

use itertools::{Itertools, izip};
use opweld_ir::Binary::{Ge, Le, Lt, Sub};
use opweld_ir::{DType, Op, PadMode, Size, Value};

use super::Table;
use super::Translation::{Many, One};
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::known::less;
use crate::late::ENDLESS;
use crate::node::{self, Node};

pub(super) const OPS: Table = &[
    ("CenterCropPad", One(center_crop_pad)),
    ("Pad", One(pad)),
    ("ReverseSequence", One(reverse_sequence)),
    ("Slice", One(slice)),
    ("Split", Many(split)),
    ("Trilu", One(trilu)),
];

fn slice(g: &mut Builder, n: &Node) -> Result<Value> {
    let mut x = n.input(0)?;
    let starts = n.required_sizes(g, "starts", 1)?;
    let ends = n.required_sizes(g, "ends", 2)?;
    let axes = n.integers(g, "axes", 3)?.filter(|axes| !axes.is_empty());
    let axes = axes.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = n.integers(g, "steps", 4)?.filter(|steps| !steps.is_empty());
    let steps = steps.unwrap_or_else(|| vec![1; starts.len()]);
    let counts = [starts.len(), ends.len(), axes.len(), steps.len()];
    if !counts.iter().all_equal() {
        refuse!("expected equally many starts, ends, axes and steps, but found {counts:?}");
    }
    for (axis, start, end, step) in izip!(node::axes(&axes, g.rank(x))?, starts, ends, steps) {
        let size = &g.ty(x).shape[axis];
        let step = step.clamp(-ENDLESS, ENDLESS);
        let start = position(&start, size);
        let end = position(&end, size);
        // An empty slice may start anywhere, so each bound needs clamping on one side only.
        let (start, span) = if step > 0 {
            let end = end.minimum(size);
            (start.maximum(0), (&end - start).minimum(end))
        } else {
            let start = start.maximum(0).minimum(size - 1);
            (start.clone(), start - end.maximum(-1))
        };
        let len = g.abbreviated(span.ceil_div(step.abs()).maximum(0))?;
        let start =
            if g.has_signed_data(&start) { g.abbreviated(start.maximum(0))? } else { start };
        x = g.slice(x, axis, start, len, step)?;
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
    let x = n.input(0)?;
    let count = n.output_count() as i64;
    let axis = n.axis(0, g.rank(x))?;
    let size = g.ty(x).shape[axis].clone();
    let lens = n.sizes(g, "split", 1)?.filter(|lens| !lens.is_empty()).unwrap_or_else(|| {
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
    let mut x = n.input(0)?;
    let mode = n.choice("mode", &modes)?;
    let amounts = n.required_sizes(g, if n.opset < 2 { "paddings" } else { "pads" }, 1)?;
    let rank = g.rank(x);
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

fn center_crop_pad(g: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, shape] = n.inputs()?;
    let axes = n
        .nonempty_ints("axes")?
        .map_or(Ok((0..g.rank(x)).collect()), |axes| node::axes(axes, g.rank(x)))?;
    let sizes = g.lengths(shape)?;
    if sizes.len() != axes.len() {
        refuse!("expected a size for each of {} axes, but found {sizes:?}", axes.len());
    }
    for (axis, size) in axes.into_iter().zip(sizes) {
        let growth = size - &g.ty(x).shape[axis];
        let before = growth.maximum(0).floor_div(2) - (-&growth).maximum(0).floor_div(2);
        x = g.pad(x, axis, before.clone(), growth - before)?;
    }
    Ok(x)
}

fn reverse_sequence(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, lens] = n.inputs()?;
    let axes =
        node::axes(&[n.int("time_axis")?.unwrap_or(0), n.int("batch_axis")?.unwrap_or(1)], 2)?;
    g.shape_of_rank(x, 2)?;
    let by_time = g.move_axis(x, axes[0], 0)?;
    let reversed = reversed_in_time(g, by_time, Some(lens))?;
    g.move_axis(reversed, 0, axes[0])
}

/// `[time, batch, ..]`, with the first `lens` steps of each sequence in reverse order, or else all of them.
pub(super) fn reversed_in_time(g: &mut Builder, x: Value, lens: Option<Value>) -> Result<Value> {
    let Some(lens) = lens else { return g.reverse(x, 0) };
    let shape = g.shape(x);
    let lens = g.reshape(lens, &shape[1..2])?;
    let time = g.positions(&shape[..2], 0)?;
    let places = g.formula([time, lens], |[time, len]| {
        let len = len.cast(DType::I64);
        time.binary(Lt, len).select(len - 1.0 - time, time) * time.size(shape[1].clone())
            + time.offsets(&shape[1..2])
    })?;
    let lines = g.reshape(x, [&[&shape[0] * &shape[1]], &shape[2..]].concat())?;
    g.gather(lines, 0, places)
}

/// For each entry of a matrix, its column minus its row.
pub(super) fn diagonals(g: &mut Builder, rows: &Size, columns: &Size) -> Result<Value> {
    let row = g.iota(rows)?;
    let column = g.iota(columns)?;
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
