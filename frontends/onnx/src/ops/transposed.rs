//! The adjoints of windows: transposed convolution, Col2Im and MaxUnpool.

use itertools::{Itertools, izip};
use opweld_ir::{Op, Size, Update, Value};

use super::Table;
use super::Translation::One;
use super::window::{AutoPad, auto_pad, list};
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("Col2Im", One(col2im)),
    ("ConvTranspose", One(conv_transpose)),
    ("MaxUnpool", One(max_unpool)),
];

fn conv_transpose(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, w] = n.inputs()?;
    let shape = g.shape_of_rank(x, 3)?;
    let filters = g.shape(w);
    if filters.len() != shape.len() {
        refuse!("expected filters of the rank of {}, but found {}", g.ty(x), g.ty(w));
    }
    n.ignore(&["kernel_shape"]);
    let rank = shape.len() - 2;
    let groups = n.int("group")?.unwrap_or(1);
    let strides = list(n, "strides", rank, 1)?;
    let dilations = list(n, "dilations", rank, 1)?;
    let pads = list(n, "pads", 2 * rank, 0)?;
    let extras = list(n, "output_padding", rank, 0)?;
    let auto = auto_pad(n)?;
    let stated =
        n.nonempty_ints("output_shape")?.map(|sizes| &sizes[sizes.len().saturating_sub(rank)..]);

    let mut crops = Vec::new();
    for (axis, size, taps) in izip!(0.., &shape[2..], &filters[2..]) {
        let full = (size - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 + extras[axis];
        let wanted = match stated.and_then(|sizes| sizes.get(axis)) {
            Some(&wanted) => wanted.into(),
            None if matches!(auto, AutoPad::SameUpper | AutoPad::SameLower) => size * strides[axis],
            None => {
                crops.push((pads[axis].into(), Size::from(pads[rank + axis] - extras[axis])));
                continue;
            }
        };
        let excess = (&full - &wanted).maximum(0);
        let before =
            if auto == AutoPad::SameUpper { excess.floor_div(2) } else { excess.ceil_div(2) };
        crops.push((before.clone(), full - wanted - before - extras[axis]));
    }
    let mut args = vec![g.resize(x, 1, &filters[0])?, w];
    if let Some(bias) = n.optional(2) {
        args.push(g.reshape(bias, [&filters[1] * groups])?);
    }
    g.add(Op::ConvTranspose { strides, dilations, groups, crops }, &args)
}

fn col2im(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, image, block] = n.inputs()?;
    let [batch, rows, _] = g.dims(x)?;
    let image = g.lengths(image)?;
    let block = g.lengths(block)?;
    let rank = image.len();
    if block.len() != rank {
        refuse!("expected a block of the rank of the image {image:?}, but found {block:?}");
    }
    let strides = list(n, "strides", rank, 1)?;
    let dilations = list(n, "dilations", rank, 1)?;
    let pads = list(n, "pads", 2 * rank, 0)?;
    let padded = (0..rank).map(|axis| &image[axis] + pads[axis] + pads[rank + axis]).collect_vec();
    let count = |axis: usize| {
        (&padded[axis] - (&block[axis] - 1) * dilations[axis] - 1).floor_div(strides[axis]) + 1
    };

    let channels = rows.floor_div(Size::product(&block));
    let split = g.reshape(
        x,
        [vec![batch, channels], block.clone(), (0..rank).map(count).collect()].concat(),
    )?;
    let mut y =
        g.transpose(split, (0..2).chain(2 + rank..2 + 2 * rank).chain(2..2 + rank).collect_vec())?;
    for axis in (0..rank).rev() {
        let sum = Op::Unwindow {
            axis: 2 + axis,
            size: padded[axis].clone(),
            stride: strides[axis],
            dilation: dilations[axis],
        };
        y = g.add(sum, &[y])?;
        y = g.pad(y, 2 + axis, (-pads[axis]).into(), (-pads[rank + axis]).into())?;
    }
    Ok(y)
}

fn max_unpool(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, indices] = n.inputs()?;
    let mut shape = g.shape_of_rank(x, 3)?;
    let rank = shape.len() - 2;
    let pads = list(n, "pads", 2 * rank, 0)?;
    for (axis, taps, stride) in
        izip!(0.., list(n, "kernel_shape", rank, 1)?, list(n, "strides", rank, 1)?)
    {
        shape[2 + axis] = (&shape[2 + axis] - 1) * stride + taps - pads[axis] - pads[rank + axis];
    }
    if let Some(stated) = n.optional(2) {
        shape = g.lengths(stated)?;
    }
    let zeros = g.full(g.dtype(x), 0.0, [Size::product(&shape)])?;
    let indices = g.reshape(indices, g.shape(x))?;
    let y = g.add(Op::Scatter { axis: 0, update: Update::Set }, &[zeros, indices, x])?;
    g.reshape(y, shape)
}
