//! Signatures under which a part of a program can be called by itself.

use opweld_ir::{Bindings, DType, Graph, Op, Size, Type};

use crate::error::Error;

/// A graph with an empty input to bind each of `source`'s symbols.
pub(crate) fn binders(source: &Graph) -> Graph {
    let mut graph = Graph::new("");
    for symbol in source.symbols() {
        graph.input(symbol, Type::new(DType::U8, [Size::symbol(symbol), 0.into()]));
    }
    graph
}

/// A graph with the signature of `body` when it runs alone: the [`binders`], and then `operands`
/// and the body's results at `sizes`.
pub(crate) fn ports(
    source: &Graph,
    sizes: &Bindings,
    operands: Vec<&Type>,
    body: &Graph,
) -> Result<Graph, Error> {
    let fixed = |ty: &Type| -> Result<Vec<Size>, Error> {
        Ok(sizes.shape(ty)?.into_iter().map(|size| Size::from(size as i64)).collect())
    };
    let mut ports = binders(source);
    for ty in operands {
        ports.input("operand", Type::new(ty.dtype, fixed(ty)?));
    }
    for (name, result) in body.outputs() {
        let zero = ports.scalar(body.ty(*result).dtype, 0.0);
        let port = ports.add(Op::Broadcast { shape: fixed(body.ty(*result))? }, &[zero])?;
        ports.output(name, port);
    }
    Ok(ports)
}
