//! Resize and Upsample, one axis at a time.

mod taps;

use itertools::{Itertools, izip};
use opweld_ir::Binary::{self, Max, Min};
use opweld_ir::{DType, Size, Tensor, Value};

pub(super) use taps::cubic;

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};
use taps::Method;

pub(super) const OPS: Table = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// A scale is taken for a fraction if it is what one of at most this denominator rounds to.
const LARGEST_DENOMINATOR: i64 = 1024;

/// What becomes of one axis.
struct Target {
    axis: usize,
    len: Size,
    /// An f32 scalar.
    scale: Value,
    /// Where the region of interest starts and ends, as fractions of the axis.
    region: Option<[Value; 2]>,
}

/// An optional input. An empty one counts as left out.
fn given(g: &Builder, n: &Node, position: usize) -> Option<Value> {
    n.optional(position).filter(|&x| g.ty(x).count() != 0)
}

fn resize(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let method = Method::of(n)?;
    let mut y = x;
    for target in targets(g, n, x, method.crops())? {
        let is_whole = g.constant(target.scale).is_some_and(|scale| scale.to_f64() == [1.0]);
        if !is_whole || target.region.is_some() || target.len != g.ty(y).shape[target.axis] {
            y = method.apply(g, y, &target)?;
        }
    }
    taps::rounded(g, y, g.dtype(x))
}

fn targets(g: &mut Builder, n: &Node, x: Value, crops: bool) -> Result<Vec<Target>> {
    let rank = g.rank(x);
    let axes =
        n.nonempty_ints("axes")?.map_or(Ok((0..rank).collect()), |axes| node::axes(axes, rank))?;
    let own = axes.iter().map(|&axis| g.ty(x).shape[axis].clone()).collect_vec();
    let keeps_ratio = [("stretch", None), ("not_larger", Some(Min)), ("not_smaller", Some(Max))];
    let keeps_ratio = n.choice("keep_aspect_ratio_policy", &keeps_ratio)?;
    let scales = match n.floats("scales")? {
        Some(listed) => Some(g.graph.constant(Tensor::new(&[listed.len()], listed)?)),
        None => given(g, n, if n.opset < 11 { 1 } else { 2 }),
    };
    let (lens, scales) = match (scales, given(g, n, 3)) {
        (Some(scales), None) => by_scales(g, scales, &own)?,
        (None, Some(sizes)) => by_sizes(g, sizes, &own, keeps_ratio)?,
        _ => refuse!("expected either `scales` or `sizes`"),
    };
    let region = given(g, n, 1).filter(|_| crops).map(|roi| g.cast(roi, DType::F32)).transpose()?;
    let mut targets = Vec::new();
    for (number, &axis, len, scale) in izip!(0.., &axes, lens, scales) {
        let region = match region {
            Some(roi) => {
                Some([g.entry(roi, 0, number)?, g.entry(roi, 0, number + axes.len() as i64)?])
            }
            None => None,
        };
        targets.push(Target { axis, len, scale, region });
    }
    Ok(targets)
}

fn by_scales(g: &mut Builder, scales: Value, own: &[Size]) -> Result<(Vec<Size>, Vec<Value>)> {
    let scales = g.reshape(scales, [Size::from(own.len() as i64)])?;
    g.ask_for_values(scales)?;
    let scales = g.cast(scales, DType::F32)?;
    let scales: Vec<_> =
        (0..own.len() as i64).map(|number| g.entry(scales, 0, number)).try_collect()?;
    let mut lens = Vec::new();
    for (size, &scale) in own.iter().zip(&scales) {
        let fraction = g.constant(scale).and_then(|known| as_fraction(known.to_f64()[0] as f32));
        lens.push(match fraction {
            Some((above, below)) => (size * above).floor_div(below),
            None => {
                let len = g.formula([scale], |[scale]| {
                    (scale * scale.size(size.clone())).binary(Max, 0.0).cast(DType::I64)
                })?;
                g.only_size(len)?
            }
        });
    }
    Ok((lens, scales))
}

/// ONNX Runtime truncates a product in f32. A fraction gives the same, unless the scale is just below it.
fn as_fraction(scale: f32) -> Option<(i64, i64)> {
    let nearest = |below: i64| ((f64::from(scale) * below as f64).round(), below as f64);
    let (above, below) = (1..=LARGEST_DENOMINATOR)
        .map(nearest)
        .find(|(above, below)| (above / below) as f32 == scale)?;
    let is_usable = (0.0..1e9).contains(&above) && f64::from(scale) >= above / below;
    is_usable.then_some((above as i64, below as i64))
}

fn by_sizes(
    g: &mut Builder,
    sizes: Value,
    own: &[Size],
    keeps_ratio: Option<Binary>,
) -> Result<(Vec<Size>, Vec<Value>)> {
    let lens = g.lengths(sizes)?;
    if lens.len() != own.len() {
        refuse!("expected {} sizes, but found {lens:?}", own.len());
    }
    let mut scales = Vec::new();
    for (len, size) in lens.iter().zip(own) {
        let one = g.graph.scalar(DType::F32, 1.0);
        let ratio = g.formula([one], |[one]| one.size(len.clone()) / one.size(size.clone()))?;
        scales.push(if len == size { one } else { ratio });
    }
    let Some(choose) = keeps_ratio else { return Ok((lens, scales)) };
    let scale =
        scales[1..].iter().try_fold(scales[0], |best, &scale| g.binary(choose, best, scale))?;
    let mut lens = Vec::new();
    for size in own {
        let len = g.formula([scale], |[scale]| {
            (scale * scale.size(size.clone()) + 0.5).cast(DType::I64)
        })?;
        lens.push(g.only_size(len)?);
    }
    Ok((lens, vec![scale; own.len()]))
}
