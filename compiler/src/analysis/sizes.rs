//! The sizes that a call is expected to have.

use opweld_ir::{Bindings, Graph, Tensor};

use crate::error::Error;

/// The sizes of a call on `inputs`, or without any, those that costs assume.
pub(crate) fn sizes_or_hints(graph: &Graph, inputs: Option<&[Tensor]>) -> Result<Bindings, Error> {
    if let Some(inputs) = inputs {
        return graph.signature().bind(&Vec::from_iter(inputs)).map_err(Error::Calibration);
    }
    let mut sizes = Bindings::default();
    for (symbol, size) in graph.hints() {
        sizes.insert(symbol, size);
    }
    Ok(sizes)
}
