//! Ops that read an image at coordinates which are data. Each is one `resize` of the image's pixels.

use itertools::{Itertools, izip};
use opweld_ir::Binary::{And, Ge, Gt, Le, Lt, Max, Min, Mul, Rem};
use opweld_ir::Unary::{Abs, Ceil, Floor, Round};
use opweld_ir::{DType, Formula, Op, Reduction, Size, Value};

use super::Table;
use super::Translation::One;
use super::resize::cubic;
use super::window::list;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{Node, missing};

pub(super) const OPS: Table = &[
    ("AffineGrid", One(affine_grid)),
    ("DeformConv", One(deform_conv)),
    ("GridSample", One(grid_sample)),
    ("MaxRoiPool", One(max_roi_pool)),
    ("RoiAlign", One(roi_align)),
];

/// The entries that samples are made from, with a first axis of taps. One outside the image has the index -1.
#[derive(Clone, Copy)]
struct Taps {
    indices: Value,
    weights: Value,
}

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Linear,
    Nearest,
    Cubic,
}

/// What lies outside the image.
#[derive(Clone, Copy, PartialEq)]
enum Outside {
    Zeros,
    Border,
    /// Mirrored about lines that lie so far beyond the outermost centres.
    Reflection(f64),
}

impl Outside {
    /// The coordinate within an axis that `x` stands for.
    fn folded<'t>(self, x: Formula<'t>, size: &Size) -> Formula<'t> {
        let last = x.size(size - 1);
        match self {
            Self::Zeros => x,
            Self::Border => x.binary(Min, last).binary(Max, 0.0),
            Self::Reflection(margin) => {
                let span = last + 2.0 * margin;
                let rest = (x + margin).map(Abs).binary(Rem, span * 2.0);
                (rest.binary(Min, span * 2.0 - rest) - margin).only_if(span.binary(Gt, 0.0))
            }
        }
    }
}

impl Taps {
    /// Those along an axis of `size` entries, for coordinates in pixels.
    fn along(
        g: &mut Builder,
        coordinates: Value,
        size: &Size,
        filter: Filter,
        outside: Outside,
    ) -> Result<Self> {
        let count = match filter {
            Filter::Nearest => 1,
            Filter::Linear => 2,
            Filter::Cubic => 4,
        };
        let mut spaced = vec![Size::from(1); 1 + g.rank(coordinates)];
        spaced[0] = count.into();
        let places = g.formula([coordinates], |[x]| {
            let first = if filter == Filter::Nearest {
                x.map(Round)
            } else {
                x.map(Floor) - (count / 2 - 1) as f64
            };
            first + x.offsets(&spaced).cast(x.dtype())
        })?;
        let weights = g.formula([coordinates, places], |[x, place]| match filter {
            Filter::Nearest => x.number(1.0).broadcast(place.shape()),
            Filter::Linear => 1.0 - (x - place).map(Abs),
            Filter::Cubic => cubic((x - place).map(Abs), -0.75),
        })?;
        let indices = g.formula([places], |[place]| {
            let place = outside.folded(place, size);
            let is_inside =
                place.binary(Ge, 0.0).binary(And, place.binary(Lt, place.size(size.clone())));
            is_inside.select(place, place.number(-1.0)).cast(DType::I64)
        })?;
        Ok(Self { indices, weights })
    }

    /// One tap, which picks an image of the batch.
    fn of_images(g: &mut Builder, images: Value, dtype: DType) -> Result<Self> {
        let indices = g.insert_axis(images, 0)?;
        Ok(Self { indices, weights: g.full(dtype, 1.0, g.shape(indices))? })
    }

    /// Every pair of one of these and one along the next axis, which has `size` entries.
    fn by(self, g: &mut Builder, next: Self, size: &Size) -> Result<Self> {
        let indices = g.insert_axis(self.indices, 1)?;
        let indices = g.formula([indices, next.indices], |[line, index]| {
            let is_inside = line.binary(Min, index).binary(Ge, 0.0);
            is_inside.select(line * line.size(size.clone()) + index, index.number(-1.0))
        })?;
        let weights = g.insert_axis(self.weights, 1)?;
        let weights = g.binary(Mul, weights, next.weights)?;
        let mut shape = g.shape(indices);
        let weights = g.broadcast(weights, shape.clone())?;
        shape[0] = shape.remove(0) * &shape[0];
        Ok(Self {
            indices: g.reshape(indices, shape.clone())?,
            weights: g.reshape(weights, shape)?,
        })
    }

    /// The samples of `[images, channels, ..]`, with their channels last.
    fn sample(self, g: &mut Builder, x: Value) -> Result<Value> {
        let pixels = pixels(g, x)?;
        g.add(Op::Resize { axis: 0 }, &[pixels, self.indices, self.weights])
    }
}

/// A row of channels for each pixel of each image.
fn pixels(g: &mut Builder, x: Value) -> Result<Value> {
    let mut shape = g.shape(x);
    let channels = shape.remove(1);
    let moved = g.move_axis(x, 1, shape.len())?;
    g.reshape(moved, [Size::product(&shape), channels])
}

fn grid_sample(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, grid] = n.inputs()?;
    let shape = g.shape_of_rank(x, 3)?;
    let last = shape.len() - 1;
    if g.rank(grid) != shape.len() {
        refuse!("expected a grid of the rank of {}, but found {}", g.ty(x), g.ty(grid));
    }
    let margin = if n.flag("align_corners", false)? { 0.0 } else { 0.5 };
    let filters = [
        ("linear", Filter::Linear),
        ("bilinear", Filter::Linear),
        ("nearest", Filter::Nearest),
        ("cubic", Filter::Cubic),
        ("bicubic", Filter::Cubic),
    ];
    let filter = n.choice("mode", &filters)?;
    let outsides = [
        ("zeros", Outside::Zeros),
        ("border", Outside::Border),
        ("reflection", Outside::Reflection(margin)),
    ];
    let outside = n.choice("padding_mode", &outsides)?;

    let grid = g.resize(grid, 0, &shape[0])?;
    let grid = g.resize(grid, last, &(last as i64 - 1).into())?;
    let grid = g.cast(grid, g.dtype(grid).widened())?;
    let images = g.positions(&g.shape(grid)[..last], 0)?;
    let mut taps = Taps::of_images(g, images, g.dtype(grid))?;
    for (axis, size) in shape.iter().enumerate().skip(2) {
        let relative = g.entry(grid, last, (last - axis) as i64)?;
        let coordinates = g.formula([relative], |[x]| {
            ((x + 1.0) * (x.size(size - 1) + 2.0 * margin) - 2.0 * margin) / 2.0
        })?;
        let next = Taps::along(g, coordinates, size, filter, outside)?;
        taps = taps.by(g, next, size)?;
    }
    let wide = g.cast(x, g.dtype(grid))?;
    let samples = taps.sample(g, wide)?;
    let samples = g.move_axis(samples, last, 1)?;
    g.cast(samples, g.dtype(x))
}

fn affine_grid(g: &mut Builder, n: &Node) -> Result<Value> {
    let [theta, size] = n.inputs()?;
    let shape = g.lengths(size)?;
    let Some(sides) = shape.get(2..) else {
        refuse!("expected the sizes of an image, but found {shape:?}")
    };
    let rank = sides.len();
    let margin = if n.flag("align_corners", false)? { 0.0 } else { 0.5 };
    let theta = g.reshape(
        theta,
        [&shape[..1], &vec![1.into(); rank], &[(rank as i64).into(), (rank as i64 + 1).into()]]
            .concat(),
    )?;
    g.widened(theta, |g, theta| {
        let mut grid = g.entry(theta, rank + 2, rank as i64)?;
        for (axis, size) in sides.iter().enumerate() {
            let places = g.positions(&[sides, &[1.into()]].concat(), axis)?;
            let slopes = g.entry(theta, rank + 2, (rank - 1 - axis) as i64)?;
            grid = g.formula([grid, places, slopes], |[grid, place, slope]| {
                let span = (slope.size(size - 1) + 2.0 * margin).binary(Max, 1.0);
                grid + slope * ((place.cast(slope.dtype()) + margin) * 2.0 / span - 1.0)
            })?;
        }
        Ok(grid)
    })
}

fn deform_conv(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, w, offsets] = n.inputs()?;
    let [images, channels, height, width] = g.dims(x)?;
    let [outputs, summed, tall, wide] = g.dims(w)?;
    let [_, _, rows, columns] = g.dims(offsets)?;
    n.ignore(&["kernel_shape"]);
    let groups = Size::from(n.int("group")?.unwrap_or(1));
    let shifts = Size::from(n.int("offset_group")?.unwrap_or(1));
    let sampled = [&images * &shifts, tall.clone(), wide.clone(), rows.clone(), columns.clone()];

    let offsets = g.reshape(offsets, [&sampled[..3], &[2.into()], &sampled[3..]].concat())?;
    let which = g.positions(&sampled, 0)?;
    let mut taps = Taps::of_images(g, which, g.dtype(x))?;
    let steps =
        izip!(list(n, "strides", 2, 1)?, list(n, "dilations", 2, 1)?, list(n, "pads", 4, 0)?);
    for (axis, size, (stride, dilation, pad)) in izip!(0.., [&height, &width], steps) {
        let terms = [
            g.positions(&sampled, 1 + axis)?,
            g.positions(&sampled, 3 + axis)?,
            g.entry(offsets, 3, axis as i64)?,
        ];
        let coordinates = g.formula(terms, |[tap, place, offset]| {
            (tap * dilation as f64 + place * stride as f64 - pad as f64).cast(offset.dtype())
                + offset
        })?;
        let next = Taps::along(g, coordinates, size, Filter::Linear, Outside::Zeros)?;
        taps = taps.by(g, next, size)?;
    }
    let parts = g.reshape(x, [sampled[0].clone(), channels.floor_div(&shifts), height, width])?;
    let mut samples = taps.sample(g, parts)?;
    if let Some(mask) = n.optional(4) {
        let mask = g.reshape(mask, [&sampled[..], &[1.into()]].concat())?;
        samples = g.binary(Mul, samples, mask)?;
    }

    let depth = summed * tall * wide;
    let samples = g.move_axis(samples, 5, 1)?;
    let samples =
        g.reshape(samples, [images.clone(), groups.clone(), depth.clone(), &rows * &columns])?;
    let filters = g.reshape(w, [groups.clone(), outputs.floor_div(groups), depth])?;
    let y = g.matmul(filters, samples)?;
    let y = g.reshape(y, [images, outputs, rows, columns])?;
    let Some(bias) = n.optional(3) else { return Ok(y) };
    g.formula([y, bias], |[y, bias]| y + bias.along(1, y))
}

fn roi_align(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, rois, images] = n.inputs()?;
    let [batch, _, height, width] = g.dims(x)?;
    let [count, _] = g.dims(rois)?;
    let bins = [n.int("output_height")?.unwrap_or(1), n.int("output_width")?.unwrap_or(1)];
    let shape = [count.clone(), bins[0].into(), bins[1].into()];
    let dtype = g.dtype(x).widened();
    let rois = g.cast(rois, dtype)?;
    let rois = g.reshape(rois, [count.clone(), 1.into(), 1.into(), 4.into()])?;
    let rois = g.scale(rois, n.float_or("spatial_scale", 1.0)?)?;

    // Looking them up fails the call for an image that is not there.
    let all = g.iota(&batch)?;
    let images = g.reshape(images, [count, 1.into(), 1.into()])?;
    let images = g.gather(all, 0, images)?;
    let mut taps = Taps::of_images(g, images, dtype)?;
    let is_mean = n.choice("mode", &[("avg", true), ("max", false)])?;
    for (axis, size) in [(1, &height), (2, &width)] {
        let edges = [g.entry(rois, 3, 2 - axis as i64)?, g.entry(rois, 3, 4 - axis as i64)?];
        let next = bin_taps(g, n, edges, &shape, axis, size, is_mean)?;
        taps = taps.by(g, next, size)?;
    }
    let wide = g.cast(x, dtype)?;
    let pooled = if is_mean { taps.sample(g, wide)? } else { greatest_term(g, wide, taps)? };
    let pooled = g.move_axis(pooled, 3, 1)?;
    g.cast(pooled, g.dtype(x))
}

/// The taps of all the samples of each bin along one axis. Regions differ in how many they have, so
/// those that a region lacks repeat its last, with no weight in a mean.
fn bin_taps(
    g: &mut Builder,
    n: &Node,
    edges: [Value; 2],
    shape: &[Size],
    axis: usize,
    size: &Size,
    is_mean: bool,
) -> Result<Taps> {
    let shifts = [("half_pixel", 0.5), ("output_half_pixel", 0.0)];
    let shift =
        if n.opset < 16 { 0.0 } else { n.choice("coordinate_transformation_mode", &shifts)? };
    let extent = g.formula(edges, |[start, end]| {
        let extent = if shift == 0.0 { (end - start).binary(Max, 1.0) } else { end - start };
        extent / start.size(shape[axis].clone())
    })?;
    let ratio = n.int("sampling_ratio")?.unwrap_or(0);
    let samples = if ratio > 0 {
        g.graph.scalar(g.dtype(extent), ratio as f64)
    } else {
        g.add(Ceil, &[extent])?
    };
    let most = g.reduce(Reduction::Max, samples, &(0..g.rank(samples)).collect_vec(), false)?;
    let most = g.formula([most], |[most]| most.binary(Max, 1.0).cast(DType::I64))?;
    let most = g.late_size(most)?;

    let sampled = [std::slice::from_ref(&most), shape].concat();
    let numbers = g.positions(&sampled, 0)?;
    let numbers = g.cast(numbers, g.dtype(extent))?;
    let bins = g.positions(shape, axis)?;
    let coordinates = g.formula(
        [edges[0], extent, samples, numbers, bins],
        |[start, extent, samples, number, bin]| {
            let within = (number.binary(Min, samples - 1.0) + 0.5) * extent / samples;
            start - shift + bin.cast(start.dtype()) * extent + within
        },
    )?;
    let inside = g.formula([coordinates], |[x]| Outside::Border.folded(x, size))?;
    let taps = Taps::along(g, inside, size, Filter::Linear, Outside::Border)?;
    let weights = g.formula(
        [taps.weights, coordinates, samples, numbers],
        |[weight, x, samples, number]| {
            let is_near = x.binary(Ge, -1.0).binary(And, x.binary(Le, x.size(size.clone())));
            let share = if is_mean {
                (weight / samples).only_if(number.binary(Lt, samples))
            } else {
                weight
            };
            share.only_if(is_near)
        },
    )?;
    let shape = [&[most * 2], &g.shape(weights)[2..]].concat();
    Ok(Taps {
        indices: g.reshape(taps.indices, shape.clone())?,
        weights: g.reshape(weights, shape)?,
    })
}

/// ONNX's maximum is that of the weighted pixels, and not of the samples.
fn greatest_term(g: &mut Builder, x: Value, taps: Taps) -> Result<Value> {
    let pixels = pixels(g, x)?;
    let entries = g.gather(pixels, 0, taps.indices)?;
    let weights = g.append_axes(taps.weights, 1)?;
    let terms = g.binary(Mul, entries, weights)?;
    g.reduce(Reduction::Max, terms, &[0], false)
}

fn max_roi_pool(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, rois] = n.inputs()?;
    let [count, _] = g.dims(rois)?;
    g.dims::<4>(x)?;
    n.nonempty_ints("pooled_shape")?.ok_or_else(|| missing("pooled_shape"))?;
    let scale = n.float_or("spatial_scale", 1.0)?;
    let images = g.entry(rois, 1, 0)?;
    let images = g.cast(images, DType::I64)?;
    let rois = g.reshape(rois, [count, 1.into(), 1.into(), 1.into(), 1.into(), 5.into()])?;

    // Each axis in turn gets one for its bins before it, and is then reduced.
    let mut y = g.gather(x, 0, images)?;
    for (axis, bins) in (2..).zip(list(n, "pooled_shape", 2, 1)?) {
        y = g.insert_axis(y, axis)?;
        let mut shape = g.shape(y);
        shape[axis] = bins.into();
        let edges = [g.entry(rois, 5, 4 - axis as i64)?, g.entry(rois, 5, 6 - axis as i64)?];
        let terms =
            [edges[0], edges[1], g.positions(&shape, axis)?, g.positions(&shape, axis + 1)?];
        let is_in_bin = g.formula(terms, |[start, end, bin, place]| {
            let [start, end] = [start, end].map(|edge| (edge * scale + 0.5).map(Floor));
            let extent = (end - start + 1.0).binary(Max, 1.0) / bins as f64;
            let bin = bin.cast(start.dtype());
            let place = place.cast(start.dtype()) - start;
            place
                .binary(Ge, (bin * extent).map(Floor))
                .binary(And, place.binary(Lt, ((bin + 1.0) * extent).map(Ceil)))
        })?;
        let entries = g.select(is_in_bin, y, f64::NEG_INFINITY)?;
        y = g.reduce(Reduction::Max, entries, &[axis + 1], false)?;
    }
    g.formula([y], |[y]| y.equals(f64::NEG_INFINITY).select(0.0, y))
}
