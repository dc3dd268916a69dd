//! Convolution and pooling: a pad, and then the named op.

use itertools::{Itertools, chain};
use opweld_ir::Binary::{Div, Eq, Ne, Or, Pow};
use opweld_ir::Unary::Abs;
use opweld_ir::{Op, PadMode, Reduction, Size, Value};

use super::Table;
use super::Translation::{Many, One};
use crate::builder::Builder;
use crate::error::{Fault, Result, refuse};
use crate::node::{Node, missing};

pub(super) const OPS: Table = &[
    ("AveragePool", One(|g, n| average_pool(g, n, n.input(0)?))),
    ("CausalConvWithState", Many(causal_conv)),
    ("Conv", One(|g, n| conv(g, n, n.inputs()?, n.optional(2)))),
    ("GlobalLpPool", One(global_lp_pool)),
    ("LpPool", One(lp_pool)),
    ("MaxPool", Many(max_pool)),
];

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
pub(super) enum AutoPad {
    No,
    Valid,
    SameUpper,
    SameLower,
}

/// An attribute with `count` entries, each `least` or more, which is also the default.
pub(super) fn list(n: &Node, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    match n.nonempty_ints(name)? {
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

pub(super) fn auto_pad(n: &Node) -> Result<AutoPad> {
    use AutoPad::{No, SameLower, SameUpper, Valid};
    n.choice(
        "auto_pad",
        &[("NOTSET", No), ("VALID", Valid), ("SAME_UPPER", SameUpper), ("SAME_LOWER", SameLower)],
    )
}

fn slides(n: &Node, sizes: &[Size], lens: &[Size], ceil_mode: bool) -> Result<Vec<Slide>> {
    use AutoPad::{No, SameLower, SameUpper, Valid};
    let auto = auto_pad(n)?;
    let rank = sizes.len();
    let strides = list(n, "strides", rank, 1)?;
    let dilations = list(n, "dilations", rank, 1)?;
    let pads = list(n, "pads", 2 * rank, 0)?;
    let slide = |axis: usize| {
        let size = &sizes[axis];
        let len = lens[axis].clone();
        let stride = strides[axis];
        let dilation = dilations[axis];
        let covered = |windows: Size| (windows - 1) * stride + (&len - 1) * dilation + 1;
        let same = (covered(size.ceil_div(stride)) - size).maximum(0);
        // A pool that has `auto_pad` ignores its `pads`, as in ONNX Runtime.
        let (before, after) = match auto {
            No => (pads[axis].into(), pads[rank + axis].into()),
            Valid => (0.into(), 0.into()),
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

/// `x` padded with `fill` along its last axes.
fn padded(g: &mut Builder, x: Value, slides: &[Slide], fill: f64) -> Result<Value> {
    let amounts = slides.iter().map(|slide| (slide.before.clone(), &slide.after + &slide.overhang));
    let pads = chain(vec![Default::default(); g.rank(x) - slides.len()], amounts).collect_vec();
    if pads.iter().all(|pad| *pad == Default::default()) {
        return Ok(x);
    }
    let fill = g.graph.scalar(g.dtype(x), fill);
    g.add(Op::Pad { pads, mode: PadMode::Constant }, &[x, fill])
}

/// The sizes of the window, its strides and its dilations.
fn attributes(slides: &[Slide]) -> (Vec<Size>, Vec<i64>, Vec<i64>) {
    slides.iter().map(|slide| (slide.len.clone(), slide.stride, slide.dilation)).multiunzip()
}

pub(super) fn conv(
    g: &mut Builder,
    n: &Node,
    [x, w]: [Value; 2],
    bias: Option<Value>,
) -> Result<Value> {
    let shape = g.shape_of_rank(x, 3)?;
    let filters = g.shape(w);
    let rank = shape.len();
    let groups = n.int("group")?.unwrap_or(1);
    if groups < 1 || filters.len() != rank || filters[0].exact_div(groups).is_none() {
        refuse!(
            "expected filters of rank {rank} that divide into {groups} group(s), but found {}",
            g.ty(w)
        );
    }
    if let Some(lens) = n.nonempty_ints("kernel_shape")?
        && !filters[2..].iter().cloned().eq(lens.iter().map(|&len| Size::from(len)))
    {
        refuse!("expected filters of the `kernel_shape` {lens:?}, but found {}", g.ty(w));
    }

    let has_pads = n.ints("pads")?.unwrap_or_default().iter().any(|&pad| pad != 0);
    if has_pads && auto_pad(n)? != AutoPad::No {
        refuse!("expected `pads` or `auto_pad`, but found both");
    }

    let x = g.resize(x, 1, &(&filters[1] * groups))?;
    let slides = slides(n, &shape[2..], &filters[2..], false)?;
    let mut args = vec![padded(g, x, &slides, 0.0)?, w];
    if let Some(bias) = bias {
        args.push(g.reshape(bias, &filters[..1])?);
    }
    let (_, strides, dilations) = attributes(&slides);
    g.add(Op::Conv { strides, dilations, groups }, &args)
}

fn pool_slides(g: &Builder, n: &Node, x: Value) -> Result<Vec<Slide>> {
    let shape = g.shape_of_rank(x, 3)?;
    n.nonempty_ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?;
    let lens =
        list(n, "kernel_shape", shape.len() - 2, 1)?.into_iter().map(Size::from).collect_vec();
    slides(n, &shape[2..], &lens, n.flag("ceil_mode", false)?)
}

fn max_pool(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let x = n.input(0)?;
    let is_column_major = n.flag("storage_order", false)?;
    let slides = pool_slides(g, n, x)?;
    let (window, strides, dilations) = attributes(&slides);
    let extended = padded(g, x, &slides, f64::NEG_INFINITY)?;
    let peaks = g.add(Op::MaxPool { window, strides, dilations }, &[extended])?;
    if !n.has_output(1) {
        return Ok(vec![peaks]);
    }
    let offsets = peak_offsets(g, x, peaks, &slides)?;
    Ok(vec![peaks, if is_column_major { column_major(g, offsets, x)? } else { offsets }])
}

/// The last axes of `x` become the windows' positions. Their entries are as many axes after those.
fn windows(g: &mut Builder, x: Value, slides: &[Slide], fill: f64) -> Result<Value> {
    let x = padded(g, x, slides, fill)?;
    slides.iter().zip(2..).try_fold(x, |x, (Slide { len, stride, dilation, .. }, axis)| {
        g.add(Op::Window { axis, len: len.clone(), stride: *stride, dilation: *dilation }, &[x])
    })
}

/// Each element's row-major offset.
fn offsets(g: &mut Builder, shape: Vec<Size>) -> Result<Value> {
    let flat = g.iota(&Size::product(&shape))?;
    g.reshape(flat, shape)
}

/// The offset in `x` of each window's first peak. The pad has the greatest offset, so that it
/// loses a tie with an entry of the least value.
fn peak_offsets(g: &mut Builder, x: Value, peaks: Value, slides: &[Slide]) -> Result<Value> {
    let entries = windows(g, x, slides, 0.0)?;
    let offsets = offsets(g, g.shape(x))?;
    let offsets = windows(g, offsets, slides, f64::INFINITY)?;
    let peaks = g.append_axes(peaks, slides.len())?;
    let equal = g.binary(Eq, entries, peaks)?;
    let is_nan = g.binary(Ne, entries, entries)?;
    let is_peak = g.binary(Or, equal, is_nan)?;
    let candidates = g.select(is_peak, offsets, f64::INFINITY)?;
    g.reduce(Reduction::Min, candidates, &(g.rank(x)..g.rank(entries)).collect_vec(), false)
}

/// Offsets into `x` as they would be if its spatial axes were stored in reverse order.
fn column_major(g: &mut Builder, row_major: Value, x: Value) -> Result<Value> {
    let shape = g.shape(x);
    let perm = chain(0..2, (2..g.rank(x)).rev()).collect_vec();
    let reversed = offsets(g, perm.iter().map(|&axis| shape[axis].clone()).collect())?;
    let table = g.transpose(reversed, perm)?;
    let table = g.reshape(table, [Size::product(&shape)])?;
    g.add(Op::Gather { axis: 0 }, &[table, row_major])
}

fn mean_pool(g: &mut Builder, x: Value, slides: &[Slide]) -> Result<Value> {
    let (window, strides, dilations) = attributes(slides);
    let x = padded(g, x, slides, 0.0)?;
    g.add(Op::AvgPool { window, strides, dilations }, &[x])
}

/// The mean of each window, over the share of its entries that count.
pub(super) fn average_pool(g: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let slides = pool_slides(g, n, x)?;
    let mut counted = slides.clone();
    let mut extent = g.shape(x)[2..].to_vec();
    if n.flag("count_include_pad", false)? {
        for (slide, size) in counted.iter_mut().zip(&mut extent) {
            *size = &*size + std::mem::take(&mut slide.before) + std::mem::take(&mut slide.after);
        }
    }
    if counted.iter().all(|slide| slide.before == 0 && slide.after == 0 && slide.overhang == 0) {
        return mean_pool(g, x, &slides);
    }
    g.widened(x, |g, x| {
        let one = g.graph.scalar(g.dtype(x), 1.0);
        let ones = g.broadcast(one, extent)?;
        let means = mean_pool(g, x, &slides)?;
        let shares = mean_pool(g, ones, &counted)?;
        g.binary(Div, means, shares)
    })
}

/// The p-th root of what `sum` makes of the magnitudes' p-th powers.
fn lp_norm(
    g: &mut Builder,
    n: &Node,
    sum: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let p = if n.opset < 2 { n.float_or("p", 2.0)? } else { n.int("p")?.unwrap_or(2) as f64 };
    g.widened(n.input(0)?, |g, x| {
        let powers = g.formula([x], |[x]| x.map(Abs).binary(Pow, p))?;
        let sums = sum(g, powers)?;
        g.binary(Pow, sums, 1.0 / p)
    })
}

fn global_lp_pool(g: &mut Builder, n: &Node) -> Result<Value> {
    lp_norm(g, n, |g, x| g.reduce(Reduction::Sum, x, &(2..g.rank(x)).collect_vec(), true))
}

fn lp_pool(g: &mut Builder, n: &Node) -> Result<Value> {
    lp_norm(g, n, |g, x| {
        let slides = pool_slides(g, n, x)?;
        let means = mean_pool(g, x, &slides)?;
        g.formula([means], |[mean]| mean * mean.size(Size::product(&attributes(&slides).0)))
    })
}

fn causal_conv(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, w] = n.inputs()?;
    let [channels, _, taps] = g.dims(w)?;
    let groups = channels.as_constant().ok_or_else(|| Fault::needs_sizes([&channels]))?;
    let [_, _, len] = g.dims(x)?;
    let dilation = n.int("dilation")?.unwrap_or(1);
    let history = (taps - 1) * dilation;
    let x = g.resize(x, 1, &channels)?;
    let whole = match n.optional(3) {
        Some(past) => {
            g.dims::<3>(past)?;
            let past = g.resize(past, 2, &history)?;
            g.concat(vec![past, x], 2)?
        }
        None => g.pad(x, 2, history.clone(), 0.into())?,
    };
    let is_gated = n.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    // A convolution needs one window, even for no samples.
    let padded = g.pad(whole, 2, 0.into(), len.at_most(0))?;
    let y = g.widened(padded, |g, padded| {
        let args: Vec<_> = chain!([padded, w], n.optional(2))
            .map(|arg| g.cast(arg, g.dtype(padded)))
            .try_collect()?;
        let y =
            g.add(Op::Conv { strides: Vec::new(), dilations: vec![dilation], groups }, &args)?;
        let y = g.slice(y, 2, 0.into(), len.clone(), 1)?;
        if is_gated { g.add(Op::Silu, &[y]) } else { Ok(y) }
    })?;
    Ok(vec![y, g.slice(whole, 2, len, history, 1)?])
}
