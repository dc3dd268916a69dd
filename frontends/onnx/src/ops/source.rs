//! Ops that make a tensor from attributes or sizes.

use opweld_ir::Binary::{Add, Eq, Max, Mul};
use opweld_ir::Unary::Ceil;
use opweld_ir::{DType, Size, Tensor, Type, Value};

use super::Table;
use super::Translation::One;
use super::indexing::diagonals;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("EyeLike", One(eye_like)),
    ("Range", One(range)),
    ("Shape", One(shape)),
    ("Size", One(size)),
];

fn constant(g: &mut Builder, n: &Node) -> Result<Value> {
    if let Some(value) = n.tensor(g, "value")? {
        return Ok(value);
    }
    let tensor = if let Some(value) = n.int("value_int")? {
        Tensor::new(&[], &[value])?
    } else if let Some(values) = n.ints("value_ints")? {
        Tensor::new(&[values.len()], values)?
    } else if let Some(value) = n.float("value_float")? {
        Tensor::scalar(DType::F32, value)
    } else if let Some(values) = n.floats("value_floats")? {
        Tensor::new(&[values.len()], values)?
    } else {
        refuse!("expected a dense tensor of numbers as its value");
    };
    Ok(g.graph.constant(tensor))
}

fn constant_of_shape(g: &mut Builder, n: &Node) -> Result<Value> {
    let fill = n.tensor(g, "value")?.unwrap_or_else(|| g.graph.scalar(DType::F32, 0.0));
    let fill = g.reshape(fill, [])?;
    let shape = g.lengths(n.input(0)?)?;
    g.broadcast(fill, shape)
}

fn shape(g: &mut Builder, n: &Node) -> Result<Value> {
    let shape = g.measure(n.input(0)?);
    let rank = shape.len() as i64;
    let position = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = n.int("start")?.unwrap_or(0);
    let end = n.int("end")?.unwrap_or(rank);
    let sizes = shape.get(position(start)..position(end)).unwrap_or_default();
    g.materialise(Type::new(DType::I64, [Size::from(sizes.len() as i64)]), sizes.to_vec())
}

fn size(g: &mut Builder, n: &Node) -> Result<Value> {
    let count = Size::product(&g.measure(n.input(0)?));
    g.materialise(Type::new(DType::I64, []), vec![count])
}

fn range(g: &mut Builder, n: &Node) -> Result<Value> {
    let [start, limit, delta] = n.inputs()?.map(|operand| g.reshape(operand, []));
    let start = start?;
    let limit = limit?;
    let delta = delta?;
    let dtype = g.dtype(start);
    if dtype != dtype.widened() && n.dtype("stash_type")?.is_some_and(|stash| stash != DType::F32) {
        refuse!("expected a `stash_type` of f32");
    }
    n.ignore(&["stash_type"]);
    let len = range_length(g, [start, limit, delta])?;
    let len = g.abbreviated(len.maximum(0))?;
    let positions = g.iota(&len)?;
    let [from, step] = [start, delta].map(|x| g.constant(x).map(|known| known.to_f64()[0]));
    g.widened(start, |g, start| {
        let mut values = g.cast(positions, dtype.widened())?;
        if step != Some(1.0) {
            let delta = g.cast(delta, dtype.widened())?;
            values = g.binary(Mul, values, delta)?;
        }
        if from == Some(0.0) { Ok(values) } else { g.binary(Add, values, start) }
    })
}

fn range_length(g: &mut Builder, bounds: [Value; 3]) -> Result<Size> {
    let step = g.constant(bounds[2]).map(|known| known.to_f64()[0]);
    if step == Some(0.0) {
        refuse!("`delta` cannot be 0");
    }
    let Some(step) = step.filter(|_| g.dtype(bounds[0]).is_integer()) else {
        let steps = g.formula(bounds, |bounds| {
            let [start, limit, delta] = bounds.map(|bound| bound.cast(DType::F64));
            ((limit - start) / delta).map(Ceil).binary(Max, 0.0).cast(DType::I64)
        })?;
        return g.only_size(steps);
    };
    let [first, end, stride] = bounds.map(|x| g.only_size(x));
    let [first, end, stride] = [first?, end?, stride?];
    if [&first, &end, &stride].into_iter().any(Size::overflowed) {
        refuse!("expected bounds below 2^62, but found {first} to {end} in steps of {stride}");
    }
    let direction = step.signum() as i64;
    Ok(((end - &first) * direction).ceil_div(stride * direction))
}

fn eye_like(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let [rows, columns] = g.dims(x)?;
    let diagonal = diagonals(g, &rows, &columns)?;
    let is_on = g.binary(Eq, diagonal, n.int("k")?.unwrap_or(0) as f64)?;
    g.cast(is_on, n.dtype("dtype")?.unwrap_or(g.dtype(x)))
}
