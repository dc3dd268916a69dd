//! Expands the ops that are cheaper as primitives, or that no one kernel of the machine serves.
//!
//! Those are the odd cases: a pool over a whole image is a reduction, and a deep transposed convolution
//! of a small image is a matmul whose windows are added up afterwards (col2im). Small images
//! with their channels first share one matmul.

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
    let method = |value: Value| {
        let node = source.node(value);
        let Some(windows) = Windows::of(source, node) else {
            // A further result is stored only beside its op's first.
            let is_alone = matches!(node.op, Op::Result { .. }) && !stored_beside.contains(&value);
            return is_alone.then_some(Method::Expansion);
        };
        let has_constant_filters =
            node.args.get(1).is_some_and(|&filters| constant(source, filters).is_some());
        let operands = Operands::of(source, node, machine, has_constant_filters, &[]);
        let method = Plan::best(&windows, operands, machine).method;
        (!method.is_one_kernel()).then_some(method)
    };
    let methods = source.values().map(method).collect_vec();
    if methods.iter().all(Option::is_none) {
        return Ok(source.clone());
    }
    let expanded = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let Some(method) = methods[value.index()] else { return Ok(graph.copy(node, args)) };
        let result = match Windows::of(source, node) {
            Some(windows) if matches!(method, Method::BatchedIm2col) => {
                batched_im2col(graph, &windows, args)?
            }
            Some(windows) if matches!(method, Method::BatchedCol2im) => {
                batched_col2im(graph, &windows, args)?
            }
            Some(windows) if !windows.is_channels_last => expand(graph, &node.op, args)?,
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
    expand_unserved(&fold(expanded)?, machine)
}

/// A convolution with its channels first, as the filters times a column for each window of each image.
fn batched_im2col(graph: &mut Graph, windows: &Windows, args: &[Value]) -> Result {
    let Windows { images, channels, outputs, slides, .. } = windows;
    let rank = slides.len() + 2;
    let entries = windows.view(graph, args[0])?;
    let perm = chain!([1], rank..rank + slides.len(), [0], 2..rank).collect();
    let entries = graph.add(Op::Transpose { perm }, &[entries])?;

    let depth = channels * windows.taps();
    let places = windows.outputs_per_image();
    let mut reshape = |x, shape: Vec<Size>| graph.add(Op::Reshape { shape }, &[x]);
    let factors = [
        reshape(args[1], vec![outputs.clone(), depth.clone()])?,
        reshape(entries, vec![depth, images * &places])?,
    ];
    let product = graph.add(Op::Matmul, &factors)?;
    let shape = vec![outputs.clone(), images.clone(), places];
    let product = graph.add(Op::Reshape { shape }, &[product])?;
    graph.add(Op::Transpose { perm: vec![1, 0, 2] }, &[product])
}

/// The windows of an image with its channels last, as `[.., places, taps, channels]`.
fn entries(graph: &mut Graph, windows: &Windows, image: Value) -> Result {
    let rank = graph.ty(image).rank();
    let mut shape = graph.ty(image).shape.clone();
    shape[rank - 1] = windows.groups.clone();
    let image = graph.add(Op::Reshape { shape }, &[image])?;
    let entries = windows.view(graph, image)?;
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
    let terms = add(transpose(&perm), &[terms])?;
    add_up_windows(graph, windows, terms)
}

/// The same with the channels first: the filters, turned, times a column for each place of each image.
fn batched_col2im(graph: &mut Graph, windows: &Windows, args: &[Value]) -> Result {
    let Windows { images, channels, outputs, slides, .. } = windows;
    let count = slides.len();
    let places = chain([images], slides.iter().map(|slide| &slide.input)).cloned().collect_vec();
    let mut add = |op: Op, args: &[Value]| graph.add(op, args);

    let filters =
        add(Op::Reshape { shape: vec![channels.clone(), outputs * windows.taps()] }, &args[1..])?;
    let filters = add(Op::Transpose { perm: vec![1, 0] }, &[filters])?;
    let image = add(Op::Transpose { perm: chain([1, 0], 2..count + 2).collect() }, &args[..1])?;
    let image =
        add(Op::Reshape { shape: vec![channels.clone(), Size::product(&places)] }, &[image])?;
    let product = add(Op::Matmul, &[filters, image])?;

    let shape = chain!([outputs.clone()], taps(windows), places).collect();
    let terms = add(Op::Reshape { shape }, &[product])?;
    let perm = chain!([count + 1, 0], count + 2..2 * count + 2, 1..=count).collect();
    let terms = add(Op::Transpose { perm }, &[terms])?;
    add_up_windows(graph, windows, terms)
}

/// `terms` are laid out as a transposed convolution's image is, with a window's axes after all others.
fn add_up_windows(graph: &mut Graph, windows: &Windows, terms: Value) -> Result {
    let rank = windows.slides.len() + 2;
    let mut sums = terms;
    let mut pads = vec![Default::default(); rank];
    for (number, slide) in windows.slides.iter().enumerate().rev() {
        let Slide { stride, dilation, ref input, crop: (ref before, ref after), .. } = *slide;
        let axis = windows.first_axis(rank) + number;
        let size = (input - 1) * stride + slide.reach();
        sums = graph.add(Op::Unwindow { axis, size, stride, dilation }, &[sums])?;
        pads[axis] = (-before, -after);
    }
    graph.add(Op::Pad { pads, mode: PadMode::Constant }, &[sums])
}
