//! The roundings of the `int8` policy that have one scale for a whole channel or image.

use opweld_ir::{Binary, DType, Format, Formula, Graph, GraphError, Op, Reduction, Unary, Value};

use crate::passes::integers::repeated;

type Result<T = Value> = std::result::Result<T, GraphError>;

/// The longest group of [`Format::Int8`].
const GROUP: i64 = 128;

/// The codes of `x`, and a scale for each place on the axes that are not among `axes`.
fn quantized(graph: &mut Graph, x: Value, axes: &[usize]) -> Result<[Value; 2]> {
    let scale = Formula::build(graph, &[x], |x| {
        x[0].wide().map(Unary::Abs).reduce(Reduction::Max, axes).binary(Binary::Max, 0.0) / 127.0
    })?;
    let codes = Formula::build(graph, &[x, scale], |x| {
        (x[0].wide() / x[1]).map(Unary::Round).cast(DType::I8)
    })?;
    Ok([codes, scale])
}

/// An image or the filters of a convolution, with a scale for each place on the axis that is `kept`.
pub(super) fn whole(graph: &mut Graph, x: Value, kept: usize) -> Result {
    let axes = Vec::from_iter((0..graph.ty(x).rank()).filter(|&axis| axis != kept));
    let parts = quantized(graph, x, &axes)?;
    Formula::build(graph, &parts, |x| x[0].cast(DType::F32) * x[1])
}

/// The weights of a matmul, with a scale for each line along `axis`, which all its groups repeat.
pub(super) fn by_channel(graph: &mut Graph, weights: Value, axis: usize) -> Result {
    let [codes, scale] = quantized(graph, weights, &[axis])?;
    let mut shape = graph.ty(weights).shape.clone();
    shape[axis] = shape[axis].ceil_div(GROUP);
    let scales = repeated(graph, scale, shape)?;
    let format = Format::Int8;
    graph.add(
        Op::Dequantize {
            format,
            axis,
            group: Some(GROUP),
            len: None,
            swizzled: false,
            to: DType::F32,
        },
        &[codes, scales],
    )
}
