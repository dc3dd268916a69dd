//! Spells a group's named ops as primitives, but for those that a skeleton takes whole.
//!
//! A convolution or a pool is still one op here. The cost model says by which method it is made, and
//! two of those are other skeletons' work: im2col is a matmul, and a few taps are a map.

use itertools::{Itertools, chain};
use opweld_ir::{Binary, Graph, GraphError, Node, Op, Reduction, Size, Value, expand};

use super::Task;
use super::emit::checks;
use crate::analysis::windows::{Kind, Slide, Windows};
use crate::cost::windows::{Method, Operands, Plan};
use crate::passes::canonical::deduplicated;

type Result<T = Value> = std::result::Result<T, GraphError>;

/// That of the body's convolution or pool, if it has one.
pub(super) fn method(task: Task) -> Option<Method> {
    let body = task.body;
    let node = body.values().map(|value| body.node(value)).find(|node| node.op.has_windows())?;
    let filters = node.args.get(1).map(|&filters| &body.node(filters).op);
    let has_constant_filters =
        matches!(filters, Some(&Op::Input(position)) if task.constants[position]);
    let operands = Operands::of(body, node, task.machine, has_constant_filters, task.exact);
    Some(Plan::best_kernel(&Windows::of(body, node)?, operands, task.machine).method)
}

pub(super) fn lowered(body: &Graph, method: Option<Method>) -> Result<Graph> {
    let source = checks::numbered(body);
    let lowered = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        match (Windows::of(&source, node), method) {
            (Some(windows), Some(Method::Im2col)) => im2col(graph, node, &windows, args),
            (Some(windows), Some(Method::Elementwise)) => tap_by_tap(graph, node, &windows, args),
            (Some(_), _) => Ok(graph.copy(node, args)),
            _ if !node.op.is_named()
                || matches!(
                    node.op.plain(),
                    Op::Attention { .. } | Op::AttentionGradient { .. } | Op::Resize { .. }
                ) =>
            {
                Ok(graph.copy(node, args))
            }
            _ => expand(graph, &node.op, args),
        }
    })?;
    // A norm and its gradient share their statistics from here on.
    Ok(deduplicated(&lowered))
}

fn reshape(graph: &mut Graph, x: Value, shape: Vec<Size>) -> Result {
    if graph.ty(x).shape == shape { Ok(x) } else { graph.add(Op::Reshape { shape }, &[x]) }
}

/// A product with the windows, which are a view: they are made as they are packed.
fn im2col(graph: &mut Graph, node: &Node, windows: &Windows, args: &[Value]) -> Result {
    let Windows { images, groups, channels, outputs, .. } = windows;
    let depth = windows.taps() * channels;
    let entries = windows_in_order(graph, windows, args[0])?;
    let factors = if windows.kind == Kind::FilterGradient {
        let terms = images * windows.outputs_per_image();
        let dy = reshape(graph, args[1], vec![terms.clone(), outputs.clone()])?;
        [
            graph.add(Op::Transpose { perm: vec![1, 0] }, &[dy])?,
            reshape(graph, entries, vec![terms, depth])?,
        ]
    } else if windows.is_channels_last {
        let rows =
            reshape(graph, entries, vec![images * windows.outputs_per_image(), depth.clone()])?;
        [rows, reshape(graph, args[1], vec![depth, outputs.clone()])?]
    } else {
        let columns =
            vec![images.clone(), groups.clone(), depth.clone(), windows.outputs_per_image()];
        let columns = reshape(graph, entries, columns)?;
        [reshape(graph, args[1], vec![groups.clone(), outputs.clone(), depth])?, columns]
    };
    let product = graph.add(Op::Matmul, &factors)?;
    reshape(graph, product, node.ty.shape.clone())
}

/// `[n, places, taps, channels]` with the channels last, and otherwise `[n, channels, taps, places]`.
fn windows_in_order(graph: &mut Graph, windows: &Windows, image: Value) -> Result {
    if windows.slides.iter().all(Slide::is_still) {
        return Ok(image);
    }
    let rank = graph.ty(image).rank();
    let entries = windows.view(graph, image)?;
    let taps = rank..rank + windows.slides.len();
    let perm = if windows.is_channels_last {
        chain!(0..rank - 1, taps, [rank - 1]).collect()
    } else {
        chain!(0..2, taps, 2..rank).collect()
    };
    graph.add(Op::Transpose { perm }, &[entries])
}

/// A pool or a depthwise convolution, as elementwise ops on a slice for each tap.
fn tap_by_tap(graph: &mut Graph, node: &Node, windows: &Windows, args: &[Value]) -> Result {
    let wide = node.ty.dtype.widened();
    let rank = node.ty.rank();
    let mut terms = vec![graph.add(Op::Cast { to: wide }, &args[..1])?];
    for (axis, slide) in (windows.first_axis(rank)..).zip(&windows.slides) {
        let taps = slide.taps.as_constant().expect("they were counted");
        let slice = |(x, tap): (Value, i64)| {
            let start = (tap * slide.dilation).into();
            graph
                .add(Op::Slice { axis, start, len: slide.output.clone(), step: slide.stride }, &[x])
        };
        terms = terms.into_iter().cartesian_product(0..taps).map(slice).try_collect()?;
    }
    if let Some(&filters) = args.get(1) {
        for (tap, term) in (0..).zip(&mut terms) {
            let entries = reshape(graph, *term, node.ty.shape.clone())?;
            let weights = weights_of_tap(graph, windows, filters, tap)?;
            *term = graph.add(Binary::Mul, &[entries, weights])?;
        }
    }

    let combine = if windows.reduction() == Reduction::Max { Binary::Max } else { Binary::Add };
    let mut total = terms[0];
    for &term in &terms[1..] {
        total = graph.add(combine, &[total, term])?;
    }
    if windows.reduction() == Reduction::Mean {
        let count = graph.scalar(wide, terms.len() as f64);
        total = graph.add(Binary::Div, &[total, count])?;
    }
    let total = graph.add(Op::Cast { to: node.ty.dtype }, &[total])?;
    reshape(graph, total, node.ty.shape.clone())
}

/// One for each channel, shaped to broadcast over the result.
fn weights_of_tap(graph: &mut Graph, windows: &Windows, filters: Value, tap: i64) -> Result {
    let channels = windows.groups.clone();
    let (matrix, axis) = if windows.is_channels_last {
        (vec![windows.taps(), channels], 0)
    } else {
        (chain([channels, windows.taps()], vec![1.into(); windows.slides.len() - 1]).collect(), 1)
    };
    let matrix = reshape(graph, filters, matrix)?;
    graph.add(Op::Slice { axis, start: tap.into(), len: 1.into(), step: 1 }, &[matrix])
}
