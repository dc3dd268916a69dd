//! Expands the ops that are cheaper as primitives, or that no one kernel of the machine serves.
//!
//! Those are the odd cases: a pool over a whole image is a reduction, and a deep transposed convolution
//! of a small image is a matmul whose windows are added up afterwards (col2im).

use itertools::{Itertools, chain};
use opweld_ir::{Binary, Graph, GraphError, Node, Op, PadMode, Reduction, Size, Value, expand};

use super::fold::fold;
use crate::analysis::values::{constant, further_results};
use crate::analysis::windows::{Kind, Slide, Windows};
use crate::cost::windows::{Method, Operands, Plan};
use crate::target::Machine;

type Result<T = Value> = std::result::Result<T, GraphError>;

/// The graph must be canonical and folded, and stays so.
pub(crate) fn expand_unserved(source: &Graph, machine: &Machine) -> Result<Graph> {
    let stored_beside = further_results(source).concat();
    let is_unserved = |value: Value| {
        let node = source.node(value);
        let Some(windows) = Windows::of(source, node) else {
            // A further result is stored only beside its op's first.
            return matches!(node.op, Op::Result { .. }) && !stored_beside.contains(&value);
        };
        let has_constant_filters =
            node.args.get(1).is_some_and(|&filters| constant(source, filters).is_some());
        let operands = Operands::of(source, node, machine, has_constant_filters, &[]);
        matches!(Plan::best(&windows, operands, machine).method, Method::Expansion)
    };
    let is_unserved = source.values().map(is_unserved).collect_vec();
    if !is_unserved.contains(&true) {
        return Ok(source.clone());
    }
    let expanded = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        if !is_unserved[value.index()] {
            return Ok(graph.copy(node, args));
        }
        let result = match Windows::of(source, node).filter(|windows| windows.is_channels_last) {
            Some(windows) if windows.kind == Kind::Transposed => col2im(graph, &windows, args)?,
            Some(windows) if windows.is_depthwise() && windows.kind == Kind::FilterGradient => {
                depthwise_filter_gradient(graph, &windows, args)?
            }
            Some(windows) if windows.is_depthwise() => reduction(graph, node, &windows, args)?,
            _ => expand(graph, &node.op, args)?,
        };
        graph.add(Op::Reshape { shape: node.ty.shape.clone() }, &[result])
    })?;
    // A channels-last convolution has become one with its channels first, which is judged in turn.
    expand_unserved(&fold(&expanded)?, machine)
}

/// The windows of an image with its channels last, as `[.., places, taps, channels]`.
fn entries(graph: &mut Graph, windows: &Windows, image: Value) -> Result {
    let rank = graph.ty(image).rank();
    let mut shape = graph.ty(image).shape.clone();
    shape[rank - 1] = windows.groups.clone();
    let mut entries = graph.add(Op::Reshape { shape }, &[image])?;
    for (axis, Slide { taps, stride, dilation, .. }) in
        (windows.first_axis(rank)..).zip(windows.slides.clone())
    {
        entries = graph.add(Op::Window { axis, len: taps, stride, dilation }, &[entries])?;
    }
    let perm = chain!(0..rank - 1, rank..rank + windows.slides.len(), [rank - 1]).collect();
    graph.add(Op::Transpose { perm }, &[entries])
}

/// With the channels last, which stay the innermost axis of its terms.
fn depthwise_filter_gradient(graph: &mut Graph, windows: &Windows, args: &[Value]) -> Result {
    let entries = entries(graph, windows, args[0])?;
    let places = windows.slides.len() + 1;
    let mut shape = graph.ty(entries).shape.clone();
    shape[places..2 * places - 1].fill(1.into());
    let dy = graph.add(Op::Reshape { shape }, &args[1..])?;
    let terms = graph.add(Binary::Mul, &[entries, dy])?;
    let sums = graph.add(
        Op::Reduce { kind: Reduction::Sum, axes: (0..places).collect(), keep: false },
        &[terms],
    )?;
    graph.add(Op::Transpose { perm: chain([places - 1], 0..places - 1).collect() }, &[sums])
}

/// A pool or a depthwise convolution, likewise.
fn reduction(graph: &mut Graph, node: &Node, windows: &Windows, args: &[Value]) -> Result {
    let rank = node.ty.rank();
    let count = windows.slides.len();
    let mut terms = entries(graph, windows, args[0])?;
    if let Some(&filters) = args.get(1) {
        let shape = chain(taps(windows), [windows.groups.clone()]).collect();
        let weights = graph.add(Op::Reshape { shape }, &[filters])?;
        terms = graph.add(Binary::Mul, &[terms, weights])?;
    }
    let axes = (rank - 1..rank - 1 + count).collect();
    graph.add(Op::Reduce { kind: windows.reduction(), axes, keep: false }, &[terms])
}

fn taps(windows: &Windows) -> Vec<Size> {
    windows.slides.iter().map(|slide| slide.taps.clone()).collect()
}

/// A transposed convolution with its channels last: a window for each place of the image, and their sum.
fn col2im(graph: &mut Graph, windows: &Windows, args: &[Value]) -> Result {
    let Windows { images, groups, channels, outputs, slides, .. } = windows;
    let count = slides.len();
    let places = chain([images], slides.iter().map(|slide| &slide.input)).cloned().collect_vec();
    let rows = Size::product(&places);
    let mut add = |op: Op, args: &[Value]| graph.add(op, args);
    let reshape = |shape: &[&Size]| Op::Reshape { shape: shape.iter().copied().cloned().collect() };
    let transpose = |perm: &[usize]| Op::Transpose { perm: perm.to_vec() };

    // Either way the terms are [rows, taps, groups, outputs].
    let terms = if windows.is_depthwise() {
        let image = add(reshape(&[&rows, &1.into(), groups]), &args[..1])?;
        let filters = add(reshape(&[&windows.taps(), groups]), &args[1..])?;
        add(Binary::Mul.into(), &[image, filters])?
    } else {
        let image = add(reshape(&[&rows, groups, channels]), &args[..1])?;
        let image = add(transpose(&[1, 0, 2]), &[image])?;
        let filters = add(reshape(&[&windows.taps(), groups, channels, outputs]), &args[1..])?;
        let filters = add(transpose(&[1, 2, 0, 3]), &[filters])?;
        let filters = add(reshape(&[groups, channels, &(windows.taps() * outputs)]), &[filters])?;
        let product = add(Op::Matmul, &[image, filters])?;
        let product = add(reshape(&[groups, &rows, &windows.taps(), outputs]), &[product])?;
        add(transpose(&[1, 2, 0, 3]), &[product])?
    };
    let terms = add(
        Op::Reshape { shape: chain!(places, taps(windows), [groups * outputs]).collect() },
        &[terms],
    )?;
    let perm = chain!(0..=count, [2 * count + 1], count + 1..=2 * count).collect_vec();
    let mut sums = add(transpose(&perm), &[terms])?;

    let mut pads = vec![Default::default(); count + 2];
    for (number, slide) in slides.iter().enumerate().rev() {
        let Slide { stride, dilation, ref input, crop: (ref before, ref after), .. } = *slide;
        let size = (input - 1) * stride + slide.reach();
        sums = add(Op::Unwindow { axis: number + 1, size, stride, dilation }, &[sums])?;
        pads[number + 1] = (-before, -after);
    }
    add(Op::Pad { pads, mode: PadMode::Constant }, &[sums])
}
