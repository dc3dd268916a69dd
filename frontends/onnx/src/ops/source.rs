//! Ops that make a tensor from attributes or sizes.

use opweld_ir::Binary::{Add, Mul};
use opweld_ir::{DType, Size, Tensor, Type, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("Range", One(range)),
    ("Shape", One(shape)),
    ("Size", One(size)),
];

fn constant(g: &mut Builder, n: &Node) -> Result<Value> {
    let tensor = if let Some(tensor) = n.tensor("value")? {
        tensor
    } else if let Some(value) = n.int("value_int")? {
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
    let fill = n.tensor("value")?.unwrap_or_else(|| Tensor::scalar(DType::F32, 0.0));
    let fill = g.graph.constant(fill.reshaped(&[])?);
    let shape = g.sizes(n.input(0)?)?;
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
    let step = g.number(delta)?;
    if step == 0.0 {
        refuse!("`delta` cannot be 0");
    }
    if dtype != dtype.widened() && n.dtype("stash_type")?.is_some_and(|stash| stash != DType::F32) {
        refuse!("expected a `stash_type` of f32");
    }
    n.ignore(&["stash_type"]);
    let (len, from_zero) = if dtype.is_float() {
        let steps = (g.number(limit)? - g.number(start)?) / step;
        (Size::from(steps.ceil() as i64), g.number(start)? == 0.0)
    } else {
        let [first, end, stride] = [start, limit, delta].map(|x| g.sizes(x));
        let [first, end, stride] = [first?, end?, stride?].map(|mut only| only.remove(0));
        if [&first, &end, &stride].into_iter().any(Size::overflowed) {
            refuse!("expected bounds below 2^62, but found {first} to {end} in steps of {stride}");
        }
        let direction = step.signum() as i64;
        (((end - &first) * direction).ceil_div(stride * direction), first == 0)
    };
    let positions = g.iota(&len.maximum(0))?;
    g.widened(start, |g, start| {
        let mut values = g.cast(positions, dtype.widened())?;
        if step != 1.0 {
            let delta = g.cast(delta, dtype.widened())?;
            values = g.binary(Mul, values, delta)?;
        }
        if from_zero { Ok(values) } else { g.binary(Add, values, start) }
    })
}
