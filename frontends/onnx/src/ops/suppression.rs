//! NonMaxSuppression, for all images and classes at once.
//!
//! ```text
//! sort each class's boxes by score, and keep as many as any class has above the threshold
//! while some class has a box left, and not more often than a class may choose:
//!     each class chooses its first box that is left, and drops those that overlap it
//! ```

use opweld_ir::Binary::{And, Eq, Gt, Max, Min, Ne};
use opweld_ir::Unary::Not;
use opweld_ir::{DType, Formula, Loop, Op, Reduction, Size, Value};

use super::Table;
use super::Translation::One;
use super::lookup::take_along;
use crate::builder::Builder;
use crate::error::Result;
use crate::node::Node;
use crate::regions::Trip;

pub(super) const OPS: Table = &[("NonMaxSuppression", One(suppress))];

/// An optional input of one element. An empty one counts as left out.
fn scalar(g: &mut Builder, n: &Node, position: usize) -> Result<Option<Value>> {
    n.optional(position).filter(|&x| g.ty(x).count() != 0).map(|x| g.reshape(x, [])).transpose()
}

fn suppress(g: &mut Builder, n: &Node) -> Result<Value> {
    let [boxes, scores] = n.inputs()?;
    let [images, classes, count] = g.dims(scores)?;
    let boxes = g.reshape(boxes, [&images * &count, 4.into()])?;
    let most = scalar(g, n, 2)?.map_or(Ok(0.into()), |most| g.late_size(most))?;
    let overlap = scalar(g, n, 3)?.unwrap_or_else(|| g.graph.scalar(g.dtype(boxes), 0.0));
    let passes = match scalar(g, n, 4)? {
        Some(least) => g.binary(Gt, scores, least)?,
        None => g.binary(Eq, scores, scores)?,
    };

    let ones = g.cast(passes, DType::I64)?;
    let passing = g.reduce(Reduction::Sum, ones, &[2], false)?;
    let candidates = g.reduce(Reduction::Max, passing, &[0, 1], false)?;
    let candidates = g.late_size(candidates)?;
    let scores = g.select(passes, scores, f64::NEG_INFINITY)?;
    let order =
        g.add(Op::Argsort { axis: 2, descending: true, len: Some(candidates.clone()) }, &[scores])?;
    let is_left = take_along(g, passes, 2, order)?;
    let image = g.positions(&g.shape(order), 0)?;
    let places = g.formula([image, order], |[image, order]| image * image.size(count) + order)?;
    let mut fixed = Vec::new();
    for edge in edges(g, boxes, n.flag("center_point_box", false)?)? {
        fixed.push(g.gather(edge, 0, places)?);
    }
    fixed.push(overlap);

    let shape = [images, classes, candidates];
    let is_chosen = g.full(DType::Bool, 0.0, shape.clone())?;
    let any_left = g.reduce(Reduction::Max, is_left, &[0, 1, 2], false)?;
    let how = Loop { trips: Some(most), carried: 3, conditional: true };
    let is_chosen = g.add_loop(how, &[any_left, is_left, is_chosen], &fixed, choose)?[2];

    let chosen = g.nonzero(is_chosen)?;
    let mut columns = g.unravel(chosen, &shape)?;
    let order = g.flatten(order)?;
    columns[2] = g.gather(order, 0, chosen)?;
    g.stack(&columns, 1)
}

/// The least and the greatest coordinate of each box, along one axis and then the other.
fn edges(g: &mut Builder, boxes: Value, is_centred: bool) -> Result<Vec<Value>> {
    let mut edges = Vec::new();
    for axis in 0..2 {
        let pair = [g.entry(boxes, 1, axis)?, g.entry(boxes, 1, axis + 2)?];
        if is_centred {
            edges.push(g.formula(pair, |[centre, extent]| centre - extent / 2.0)?);
            edges.push(g.formula(pair, |[centre, extent]| centre + extent / 2.0)?);
        } else {
            edges.extend([g.add(Min, &pair)?, g.add(Max, &pair)?]);
        }
    }
    Ok(edges)
}

fn choose(g: &mut Builder, Trip { carried, fixed, .. }: Trip) -> Result<Vec<Value>> {
    let [_, is_left, is_chosen] = carried[..] else { unreachable!("three are carried") };
    let shape: Vec<Size> = g.shape(is_left);
    let places = g.iota(&shape[2])?;
    let left = g.formula([is_left, places], |[is_left, place]| {
        is_left.select(place, place.size(&shape[2] - 1))
    })?;
    let first = g.reduce(Reduction::Min, left, &[2], true)?;
    let mut own = Vec::new();
    for &edge in &fixed[..4] {
        own.push(take_along(g, edge, 2, first)?);
    }

    let operands =
        [fixed[0], fixed[1], fixed[2], fixed[3], own[0], own[1], own[2], own[3], fixed[4]];
    let overlaps = g.formula(operands, |[a0, a1, a2, a3, b0, b1, b2, b3, most]| {
        let height = shared([a0, a1], [b0, b1]);
        let width = shared([a2, a3], [b2, b3]);
        let both = height * width;
        let either = (a1 - a0) * (a3 - a2) + (b1 - b0) * (b3 - b2) - both;
        both.binary(Gt, 0.0).binary(And, (both / either).binary(Gt, most))
    })?;
    let is_chosen =
        g.formula([is_chosen, is_left, places, first], |[is_chosen, is_left, place, first]| {
            place.equals(first).binary(And, is_left).binary(Max, is_chosen)
        })?;
    let is_left =
        g.formula([is_left, overlaps, places, first], |[is_left, overlaps, place, first]| {
            is_left.binary(And, overlaps.map(Not)).binary(And, place.binary(Ne, first))
        })?;
    Ok(vec![g.reduce(Reduction::Max, is_left, &[0, 1, 2], false)?, is_left, is_chosen])
}

/// The length that two intervals have in common.
fn shared<'t>(a: [Formula<'t>; 2], b: [Formula<'t>; 2]) -> Formula<'t> {
    (a[1].binary(Min, b[1]) - a[0].binary(Max, b[0])).binary(Max, 0.0)
}
