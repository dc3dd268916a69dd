//! Keeps a convolution from computing what is then cropped.
//!
//! The gradient of a padded convolution's image is that of the padded one, less its border. For a 3x3
//! filter on 4x4 pixels, the border is more than half of it.

use itertools::Itertools;
use opweld_ir::{Graph, GraphError, Node, Op, PadMode, Size, Value};

type Result<T = Value> = std::result::Result<T, GraphError>;
type Pads = Vec<(Size, Size)>;

/// It also drops reshapes that change nothing, which would hide a value's layout from the next pass.
pub(crate) fn crop_early(source: &Graph) -> Result<Graph> {
    let outputs = source.outputs().iter().map(|(_, value)| value);
    let is_live = source.liveness();
    let users = source.values().filter(|value| is_live[value.index()]);
    let uses = users.flat_map(|user| &source.node(user).args).chain(outputs).counts();
    source.rebuild(|graph, value, args| {
        let node = source.node(value);
        match &node.op {
            Op::Reshape { shape } if graph.ty(args[0]).shape == *shape => return Ok(args[0]),
            Op::Pad { pads, mode: PadMode::Constant }
                if uses[&node.args[0]] == 1
                    && let Some(cropped) = crop(graph, args[0], pads)? =>
            {
                // The same sizes may be spelled otherwise.
                if *graph.ty(cropped) == node.ty {
                    return Ok(cropped);
                }
                return graph.add(Op::Reshape { shape: node.ty.shape.clone() }, &[cropped]);
            }
            _ => {}
        }
        Ok(graph.copy(node, args))
    })
}

/// `None` unless `x` is a convolution, and `pads` only take from the axes of its windows.
fn crop(graph: &mut Graph, x: Value, pads: &Pads) -> Result<Option<Value>> {
    let Node { mut op, mut args, ty, .. } = graph.node(x).clone();
    let only_takes = |(before, after): &(Size, Size)| {
        (-before).is_never_negative() && (-after).is_never_negative()
    };
    let is_crop = op.is_convolution()
        && pads.iter().all(only_takes)
        && pads[..2].iter().all(|pad| *pad == Default::default());
    if !is_crop {
        return Ok(None);
    }
    match &mut op {
        Op::ConvTranspose { crops, .. } => {
            crops.resize(ty.rank() - 2, Default::default());
            for ((before, after), pad) in crops.iter_mut().zip(&pads[2..]) {
                *before = &*before - &pad.0;
                *after = &*after - &pad.1;
            }
        }
        Op::Conv { strides, .. } if strides.iter().all(|&stride| stride == 1) => {
            let Some(image) = padded_less(graph, args[0], pads)? else { return Ok(None) };
            args[0] = image;
        }
        _ => return Ok(None),
    }
    // A convolution cannot be empty, as a crop can.
    let lens = ty.shape.iter().zip(pads).skip(2).map(|(len, (before, after))| len + before + after);
    if lens.into_iter().any(|len| len.as_constant().is_some_and(|len| len < 1)) {
        return Ok(None);
    }
    graph.add(op, &args).map(Some)
}

/// `None` unless `image` has a pad of constants that is at least as wide as `crops`.
fn padded_less(graph: &mut Graph, image: Value, crops: &Pads) -> Result<Option<Value>> {
    let Node { op: Op::Pad { pads, mode: PadMode::Constant }, args, .. } =
        graph.node(image).clone()
    else {
        return Ok(None);
    };
    let left = pads
        .iter()
        .zip(crops)
        .map(|(pad, crop)| (&pad.0 + &crop.0, &pad.1 + &crop.1))
        .collect_vec();
    if !left.iter().all(|(before, after)| before.is_never_negative() && after.is_never_negative()) {
        return Ok(None);
    }
    graph.add(Op::Pad { pads: left, mode: PadMode::Constant }, &args).map(Some)
}
