//! Differentiating a graph. Each op's rule is in `opweld-ir`, beside the op's meaning.

use opweld_ir::{Graph, GraphError};

/// The graph with its backward pass. After its inputs comes `grad_Y` for each float output `Y`, and
/// after its outputs `grad_X` for each input `X` in `wrt`. A name that is taken gets `_2` added.
///
/// ```
/// use opweld::{Graph, Tensor};
///
/// let graph: Graph = "graph f(x: f32[n]) -> (y) { y = mul(x, x) }".parse()?;
/// let graph = opweld::differentiate(&graph, &["x"])?;
/// let (x, grad_y) = (Tensor::new(&[2], &[3f32, 4.0])?, Tensor::new(&[2], &[1f32, 1.0])?);
/// let outputs = opweld::interpret(&graph, &[&x, &grad_y])?;
/// assert_eq!(outputs[1].to_vec::<f32>(), Some(vec![6.0, 8.0]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn differentiate(graph: &Graph, wrt: &[&str]) -> Result<Graph, GraphError> {
    opweld_ir::differentiate(graph, wrt)
}
