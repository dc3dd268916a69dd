//! The numeric ops of `ai.onnx.ml`, which stand before and after a network.

use itertools::Itertools;
use opweld_ir::Binary::{Gt, Max, Ne};
use opweld_ir::Unary::{Abs, Exp, Sqrt};
use opweld_ir::{DType, Op, Reduction, Size, Tensor, Value};

use super::Table;
use super::Translation::{Many, One};
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{Node, missing};

pub(super) const OPS: Table = &[
    ("ArrayFeatureExtractor", One(extract)),
    ("Binarizer", One(binarize)),
    ("FeatureVectorizer", One(vectorize)),
    ("Imputer", One(impute)),
    ("LinearClassifier", Many(classify)),
    ("LinearRegressor", One(regress)),
    ("Normalizer", One(normalize)),
    ("OneHotEncoder", One(one_hot)),
    ("Scaler", One(scale)),
];

fn floats(g: &mut Builder, n: &Node, name: &str) -> Result<Option<Value>> {
    let Some(list) = n.floats(name)?.filter(|list| !list.is_empty()) else { return Ok(None) };
    Ok(Some(g.graph.constant(Tensor::new(&[list.len()], list)?)))
}

fn integers(g: &mut Builder, n: &Node, name: &str) -> Result<Value> {
    let Some(list) = n.nonempty_ints(name)? else {
        refuse!("expected `{name}`, since opweld has no strings")
    };
    Ok(g.graph.constant(Tensor::new(&[list.len()], list)?))
}

/// A row of features for each sample. A vector is one sample.
fn samples(g: &mut Builder, x: Value) -> Result<Value> {
    let shape = g.shape_of_rank(x, 1)?;
    let rows = if shape.len() == 1 {
        [1.into(), shape[0].clone()]
    } else {
        [shape[0].clone(), Size::product(&shape[1..])]
    };
    let rows = g.reshape(x, rows)?;
    g.cast(rows, DType::F32)
}

fn extract(g: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, indices] = n.inputs()?;
    if g.shape_of_rank(x, 1)?.len() == 1 {
        x = g.insert_axis(x, 0)?;
    }
    let indices = g.flatten(indices)?;
    g.gather(x, g.rank(x) - 1, indices)
}

fn binarize(g: &mut Builder, n: &Node) -> Result<Value> {
    let threshold = n.float_or("threshold", 0.0)?;
    g.formula([n.input(0)?], |[x]| x.cast(DType::F64).binary(Gt, threshold).cast(x.dtype()))
}

fn vectorize(g: &mut Builder, n: &Node) -> Result<Value> {
    let widths = n.ints("inputdimensions")?.ok_or_else(|| missing("inputdimensions"))?;
    let inputs = n.variadic()?;
    if widths.len() != inputs.len() {
        refuse!("expected a width for each of {} input(s), but found {widths:?}", inputs.len());
    }
    let part = |(x, &width): (Value, &i64)| {
        let rows = samples(g, x)?;
        g.pad(rows, 1, 0.into(), Size::from(width) - &g.ty(rows).shape[1])
    };
    let parts = inputs.into_iter().zip(widths).map(part).try_collect()?;
    g.concat(parts, 1)
}

fn impute(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    n.ignore(&["imputed_value_int64s", "replaced_value_int64", "replaced_value_float"]);
    let (values, replaced) = match floats(g, n, "imputed_value_floats")? {
        Some(values) => (values, n.float_or("replaced_value_float", 0.0)?),
        None => (
            integers(g, n, "imputed_value_int64s")?,
            n.int("replaced_value_int64")?.unwrap_or(0) as f64,
        ),
    };
    g.formula([x, values], |[x, value]| {
        let is_missing = if replaced.is_nan() { x.binary(Ne, x) } else { x.equals(replaced) };
        is_missing.select(value.cast(x.dtype()), x)
    })
}

fn scale(g: &mut Builder, n: &Node) -> Result<Value> {
    let offset = floats(g, n, "offset")?.ok_or_else(|| missing("offset"))?;
    let scale = floats(g, n, "scale")?.ok_or_else(|| missing("scale"))?;
    g.formula([n.input(0)?, offset, scale], |[x, offset, scale]| {
        let dtype = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        ((x.cast(dtype) - offset.cast(dtype)) * scale.cast(dtype)).cast(DType::F32)
    })
}

fn normalize(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let power = n.choice("norm", &[("MAX", None), ("L1", Some(1)), ("L2", Some(2))])?;
    let rows = samples(g, x)?;
    let y = g.formula([rows], |[x]| {
        let length = match power {
            None => x.reduce(Reduction::Max, &[1]),
            Some(1) => x.map(Abs).sum(&[1]),
            Some(_) => (x * x).sum(&[1]).map(Sqrt),
        };
        length.equals(0.0).select(x, x / length)
    })?;
    g.reshape(y, g.shape(x))
}

fn one_hot(g: &mut Builder, n: &Node) -> Result<Value> {
    let categories = integers(g, n, "cats_int64s")?;
    let x = g.cast(n.input(0)?, DType::I64)?;
    let x = g.append_axes(x, 1)?;
    let hot = g.formula([x, categories], |[x, category]| x.equals(category).cast(DType::F32))?;
    if n.flag("zeros", true)? {
        return Ok(hot);
    }
    // An unknown category then fails the call, as an index of 1 into one entry.
    let last = g.rank(hot) - 1;
    let is_unknown = g.formula([hot], |[hot]| hot.sum(&[last]).equals(0.0).cast(DType::I64))?;
    let one = g.full(DType::F32, 1.0, [1.into()])?;
    let one = g.gather(one, 0, is_unknown)?;
    g.formula([hot, one], |[hot, one]| hot * one)
}

/// A score for each of `count` targets.
fn linear(g: &mut Builder, n: &Node, count: Size) -> Result<Value> {
    let x = samples(g, n.input(0)?)?;
    let weights = floats(g, n, "coefficients")?.ok_or_else(|| missing("coefficients"))?;
    let weights = g.reshape(weights, [count.clone(), g.ty(weights).count().floor_div(count)])?;
    let weights = g.transpose(weights, [1, 0])?;
    let y = g.matmul(x, weights)?;
    floats(g, n, "intercepts")?.map_or(Ok(y), |bias| g.formula([y, bias], |[y, bias]| y + bias))
}

fn transformed(g: &mut Builder, n: &Node, scores: Value) -> Result<Value> {
    match n.text("post_transform")?.as_deref() {
        None | Some("" | "NONE") => Ok(scores),
        Some("LOGISTIC") => g.add(Op::Sigmoid, &[scores]),
        Some("SOFTMAX") => g.add(Op::Softmax { axis: 1 }, &[scores]),
        Some("SOFTMAX_ZERO") => g.formula([scores], |[x]| {
            let weights =
                (x - x.reduce(Reduction::Max, &[1])).map(Exp).only_if(x.map(Abs).binary(Gt, 1e-7));
            weights / weights.sum(&[1]).binary(Max, f64::from(f32::MIN_POSITIVE))
        }),
        Some(other) => refuse!("the `post_transform` {other} is not supported"),
    }
}

fn regress(g: &mut Builder, n: &Node) -> Result<Value> {
    let scores = linear(g, n, n.int("targets")?.unwrap_or(1).into())?;
    transformed(g, n, scores)
}

fn classify(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    n.ignore(&["multi_class"]);
    let labels = integers(g, n, "classlabels_ints")?;
    let count =
        n.floats("intercepts")?.map_or(g.ty(labels).count(), |list| (list.len() as i64).into());
    let scores = linear(g, n, count.clone())?;
    if count != 1 {
        let best = g.add(Op::Argmax { axis: 1, keep: false, last: false }, &[scores])?;
        return Ok(vec![g.gather(labels, 0, best)?, transformed(g, n, scores)?]);
    }
    // Two classes may share one score, which is that of the second.
    let is_second = g.formula([scores], |[score]| score.binary(Gt, 0.0).cast(DType::I64))?;
    let is_second = g.entry(is_second, 1, 0)?;
    if n.text("post_transform")?.is_some_and(|name| !["", "NONE"].contains(&&*name)) {
        refuse!("expected a row of `coefficients` for each class, with a `post_transform`");
    }
    let first = g.formula([scores], |[score]| 1.0 - score)?;
    Ok(vec![g.gather(labels, 0, is_second)?, g.concat(vec![first, scores], 1)?])
}
