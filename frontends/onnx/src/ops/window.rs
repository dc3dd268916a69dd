//! Convolution and pooling: a product or a reduction over sliding windows, which are never stored.

use itertools::{Itertools, chain};
use opweld_ir::Binary::{Add, Div};
use opweld_ir::{Op, PadMode, Reduction, Size, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{Node, missing};

pub(super) const OPS: Table =
    &[("AveragePool", One(average_pool)), ("Conv", One(conv)), ("MaxPool", One(max_pool))];

/// How a window moves along one spatial axis.
#[derive(Clone)]
struct Slide {
    len: Size,
    stride: i64,
    dilation: i64,
    before: Size,
    after: Size,
    /// What `ceil_mode` adds after that, for a last window that would not fit.
    overhang: Size,
}

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    No,
    Valid,
    SameUpper,
    SameLower,
}

/// An attribute with `count` entries, each `least` or more, which is also the default.
fn list(n: &Node, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    match n.ints(name)? {
        None => Ok(vec![least; count]),
        Some(found)
            if found.len() == count
                && found.iter().all(|entry| (least..1 << 31).contains(entry)) =>
        {
            Ok(found.to_vec())
        }
        Some(found) => refuse!(
            "expected `{name}` to be {count} number(s) from {least} to 2^31, but found {found:?}"
        ),
    }
}

fn slides(n: &Node, sizes: &[Size], lens: &[Size], ceil_mode: bool) -> Result<Vec<Slide>> {
    use AutoPad::{No, SameLower, SameUpper, Valid};
    let auto = n.choice(
        "auto_pad",
        &[("NOTSET", No), ("VALID", Valid), ("SAME_UPPER", SameUpper), ("SAME_LOWER", SameLower)],
    )?;
    let rank = sizes.len();
    let (strides, dilations, pads) = (
        list(n, "strides", rank, 1)?,
        list(n, "dilations", rank, 1)?,
        list(n, "pads", 2 * rank, 0)?,
    );
    if auto != No && pads.iter().any(|&pad| pad != 0) {
        refuse!("expected `pads` or `auto_pad`, but found both");
    }
    let slide = |axis: usize| {
        let (size, len, stride, dilation) =
            (&sizes[axis], lens[axis].clone(), strides[axis], dilations[axis]);
        let covered = |windows: Size| (windows - 1) * stride + (&len - 1) * dilation + 1;
        let same = (covered(size.ceil_div(stride)) - size).maximum(0);
        let (before, after) = match auto {
            No | Valid => (pads[axis].into(), pads[rank + axis].into()),
            SameUpper => (same.floor_div(2), &same - same.floor_div(2)),
            SameLower => (&same - same.floor_div(2), same.floor_div(2)),
        };
        let padded = size + &before + &after;
        // No window may start in the pad at the end.
        let rounded_up = ((&padded - covered(1.into())).ceil_div(stride) + 1)
            .minimum((size + &before).ceil_div(stride));
        let overhang =
            if ceil_mode && auto == No { covered(rounded_up) - padded } else { 0.into() };
        Slide { len: len.clone(), stride, dilation, before, after, overhang }
    };
    Ok((0..rank).map(slide).collect())
}

/// `x` padded with `fill` along its last axes, which become the windows' positions. Their entries
/// are as many axes after those.
fn windows(g: &mut Builder, mut x: Value, slides: &[Slide], fill: f64) -> Result<Value> {
    let first = g.rank(x) - slides.len();
    let amounts = slides.iter().map(|slide| (slide.before.clone(), &slide.after + &slide.overhang));
    let pads = chain(vec![Default::default(); first], amounts).collect_vec();
    if pads.iter().any(|pad| *pad != Default::default()) {
        let fill = g.graph.scalar(g.dtype(x), fill);
        x = g.add(Op::Pad { pads, mode: PadMode::Constant }, &[x, fill])?;
    }
    slides.iter().zip(first..).try_fold(x, |x, (Slide { len, stride, dilation, .. }, axis)| {
        g.add(Op::Window { axis, len: len.clone(), stride: *stride, dilation: *dilation }, &[x])
    })
}

/// For each group, its filters times a matrix with a column for each window.
fn conv(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, w] = n.inputs()?;
    let (shape, filters) = (g.shape_of_rank(x, 3)?, g.shape(w));
    let (rank, groups) = (shape.len(), n.int("group")?.unwrap_or(1));
    let per_group = filters.first().and_then(|outputs| outputs.exact_div(groups));
    let Some(per_group) = per_group.filter(|_| groups > 0 && filters.len() == rank) else {
        refuse!(
            "expected filters of rank {rank} that divide into {groups} group(s), but found {}",
            g.ty(w)
        );
    };
    if let Some(lens) = n.ints("kernel_shape")?
        && !filters[2..].iter().cloned().eq(lens.iter().map(|&len| Size::from(len)))
    {
        refuse!("expected filters of the `kernel_shape` {lens:?}, but found {}", g.ty(w));
    }

    let x = g.resize(x, 1, &(&filters[1] * groups))?;
    let patches = windows(g, x, &slides(n, &shape[2..], &filters[2..], false)?, 0.0)?;
    let positions = g.shape(patches)[2..rank].to_vec();
    let columns = g.transpose(patches, chain!(0..2, rank..2 * rank - 2, 2..rank).collect_vec())?;
    let depth = Size::product(&filters[1..]);
    let columns = g.reshape(
        columns,
        [shape[0].clone(), groups.into(), depth.clone(), Size::product(&positions)],
    )?;
    let rows = g.reshape(w, [groups.into(), per_group, depth])?;
    let mut y = g.matmul(rows, columns)?;
    if let Some(bias) = n.optional(2) {
        let bias = g.reshape(bias, [&g.shape(rows)[..2], &[1.into()]].concat())?;
        y = g.binary(Add, y, bias)?;
    }
    g.reshape(y, [&[shape[0].clone(), filters[0].clone()], &positions[..]].concat())
}

fn pool_slides(g: &Builder, n: &Node, x: Value) -> Result<Vec<Slide>> {
    let shape = g.shape_of_rank(x, 3)?;
    n.ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?;
    let lens =
        list(n, "kernel_shape", shape.len() - 2, 1)?.into_iter().map(Size::from).collect_vec();
    slides(n, &shape[2..], &lens, n.flag("ceil_mode", false)?)
}

fn pool(g: &mut Builder, kind: Reduction, x: Value, slides: &[Slide], fill: f64) -> Result<Value> {
    let patches = windows(g, x, slides, fill)?;
    g.add(
        Op::Reduce { kind, axes: (g.rank(x)..g.rank(patches)).collect(), keep: false },
        &[patches],
    )
}

fn max_pool(g: &mut Builder, n: &Node) -> Result<Value> {
    // It orders only the indices, which are not supported.
    n.ignore(&["storage_order"]);
    let x = n.input(0)?;
    let slides = pool_slides(g, n, x)?;
    pool(g, Reduction::Max, x, &slides, f64::NEG_INFINITY)
}

/// The sum of each window, over the same sum of ones wherever an entry counts.
fn average_pool(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let (slides, dtype) = (pool_slides(g, n, x)?, g.dtype(x));
    let (mut counted, mut extent) = (slides.clone(), g.shape(x)[2..].to_vec());
    if n.flag("count_include_pad", false)? {
        for (slide, size) in counted.iter_mut().zip(&mut extent) {
            *size = &*size + std::mem::take(&mut slide.before) + std::mem::take(&mut slide.after);
        }
    }
    let wide = dtype.widened();
    let (x, one) = (g.cast(x, wide)?, g.graph.scalar(wide, 1.0));
    let ones = g.broadcast(one, extent)?;
    let (sums, counts) =
        (pool(g, Reduction::Sum, x, &slides, 0.0)?, pool(g, Reduction::Sum, ones, &counted, 0.0)?);
    let mean = g.binary(Div, sums, counts)?;
    g.cast(mean, dtype)
}
