//! Random numbers. Each is a function of the node's seed, the call's number and its own position, so a
//! module gives fresh ones at each call, and the same ones whenever it is loaded anew.

use std::f64::consts::TAU;

use opweld_ir::Binary::{Ge, Le, Lt, Min, Rem};
use opweld_ir::Unary::{Cos, Log, Sqrt};
use opweld_ir::{DType, Op, Reduction, Size, Tensor, Value};

use super::Table;
use super::Translation::{Many, One};
use crate::builder::Builder;
use crate::error::Result;
use crate::node::{Node, missing};

pub(super) const OPS: Table = &[
    ("Bernoulli", One(bernoulli)),
    ("Dropout", Many(dropout)),
    ("Multinomial", One(multinomial)),
    ("RandomNormal", One(|g, n| normal(g, n, stated(n)?))),
    ("RandomNormalLike", One(|g, n| normal(g, n, like(g, n)?))),
    ("RandomUniform", One(|g, n| uniform(g, n, stated(n)?))),
    ("RandomUniformLike", One(|g, n| uniform(g, n, like(g, n)?))),
];

/// As many bits as an f32 holds.
const STEPS: f64 = (1 << 24) as f64;

impl Builder {
    pub fn draw(&mut self) -> Result<Value> {
        if let Some(draw) = self.draw {
            return Ok(draw);
        }
        let number = self.add(Op::CallNumber, &[])?;
        self.cast(number, DType::U64)
    }
}

fn stated(n: &Node) -> Result<(DType, Vec<Size>)> {
    let shape = n.ints("shape")?.ok_or_else(|| missing("shape"))?;
    Ok((n.dtype("dtype")?.unwrap_or(DType::F32), shape.iter().map(|&size| size.into()).collect()))
}

fn like(g: &Builder, n: &Node) -> Result<(DType, Vec<Size>)> {
    let x = n.input(0)?;
    Ok((n.dtype("dtype")?.unwrap_or(g.dtype(x)), g.shape(x)))
}

/// A u64 for each element. A node without a seed has its name for one.
fn bits(g: &mut Builder, n: &Node, seed: Option<f64>, shape: Vec<Size>) -> Result<Value> {
    let of_name = || {
        n.label().bytes().fold(0u64, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()))
    };
    let seed = g.graph.constant(Tensor::new(&[], &[seed.map_or_else(of_name, f64::to_bits)])?);
    let draw = g.draw()?;
    g.formula([seed, draw], |[seed, draw]| {
        seed.with(Op::RandomBits, &[draw])
            .with(Op::RandomBits, &[seed.offsets(&shape).cast(DType::U64)])
    })
}

/// From 0 up to but not including 1.
fn fraction(g: &mut Builder, bits: Value, dtype: DType) -> Result<Value> {
    g.formula([bits], |[bits]| {
        bits.binary(Rem, STEPS).cast(DType::I32).cast(dtype.widened()) / STEPS
    })
}

fn uniform(g: &mut Builder, n: &Node, (dtype, shape): (DType, Vec<Size>)) -> Result<Value> {
    let low = n.float_or("low", 0.0)?;
    let high = n.float_or("high", 1.0)?;
    let bits = bits(g, n, n.float("seed")?, shape)?;
    let fraction = fraction(g, bits, dtype)?;
    g.formula([fraction], |[fraction]| (fraction * (high - low) + low).cast(dtype))
}

/// By Box and Muller's transform.
fn normal(g: &mut Builder, n: &Node, (dtype, shape): (DType, Vec<Size>)) -> Result<Value> {
    let mean = n.float_or("mean", 0.0)?;
    let scale = n.float_or("scale", 1.0)?;
    let bits = bits(g, n, n.float("seed")?, shape)?;
    let higher = g.formula([bits], |[bits]| bits / STEPS)?;
    let pair = [fraction(g, bits, dtype)?, fraction(g, higher, dtype)?];
    g.formula(pair, |[radial, turn]| {
        let radius = ((1.0 - radial).map(Log) * -2.0).map(Sqrt);
        (radius * (turn * TAU).map(Cos) * scale + mean).cast(dtype)
    })
}

fn bernoulli(g: &mut Builder, n: &Node) -> Result<Value> {
    let p = n.input(0)?;
    let (dtype, shape) = like(g, n)?;
    let bits = bits(g, n, n.float("seed")?, shape)?;
    let fraction = fraction(g, bits, g.dtype(p))?;
    g.formula([fraction, p], |[fraction, p]| fraction.binary(Lt, p.wide()).cast(dtype))
}

fn multinomial(g: &mut Builder, n: &Node) -> Result<Value> {
    let logits = n.input(0)?;
    let [batch, classes] = g.dims(logits)?;
    let samples = Size::from(n.int("sample_size")?.unwrap_or(1));
    let dtype = n.dtype("dtype")?.unwrap_or(DType::I32);
    let bits = bits(g, n, n.float("seed")?, vec![batch.clone(), samples, 1.into()])?;
    let fraction = fraction(g, bits, g.dtype(logits))?;
    let below = g.formula([logits, fraction], |[logits, fraction]| {
        let shares =
            logits.wide().map(Op::Softmax { axis: 1 }).map(Op::Cumsum { axis: 1, reverse: false });
        shares.reshape(vec![batch, 1.into(), classes.clone()]).binary(Le, fraction).cast(DType::I64)
    })?;
    let class = g.reduce(Reduction::Sum, below, &[2], false)?;
    g.formula([class], |[class]| class.binary(Min, class.size(classes - 1)).cast(dtype))
}

fn dropout(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let x = n.input(0)?;
    let seed = n.int("seed")?.map(|seed| seed as f64);
    let stated = g.graph.scalar(DType::F32, n.float_or("ratio", 0.5)?);
    let ratio = g.reshape(n.optional(1).unwrap_or(stated), [])?;
    let by_default =
        g.graph.scalar(DType::Bool, f64::from(n.opset < 7 && !n.flag("is_test", false)?));
    let is_training = g.reshape(n.optional(2).unwrap_or(by_default), [])?;
    let mask_type = if n.opset < 10 { g.dtype(x) } else { DType::Bool };
    if g.constant(is_training).is_some_and(|known| known.to_i128() == [0]) {
        return Ok(vec![x, g.full(mask_type, 1.0, g.shape(x))?]);
    }
    let ratio = g.cast(ratio, g.dtype(x).widened())?;
    let ratio = g.select(is_training, ratio, 0.0)?;
    let bits = bits(g, n, seed, g.shape(x))?;
    let fraction = fraction(g, bits, g.dtype(x))?;
    let is_kept = g.binary(Ge, fraction, ratio)?;
    let y = g.formula([x, is_kept, ratio], |[x, is_kept, ratio]| {
        (x.wide() / (1.0 - ratio)).only_if(is_kept).cast(x.dtype())
    })?;
    Ok(vec![y, g.cast(is_kept, mask_type)?])
}
