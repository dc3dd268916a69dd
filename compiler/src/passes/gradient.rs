//! Differentiating a graph. Each op's rule is in `opweld-ir`, beside the op's meaning; what is added
//! here is that norms and attention which arrive as primitives get those ops' rules.

use opweld_ir::{Graph, GraphError, Node, Op};
use opweld_runtime::Target;

use super::fold::fold;
use super::rewrite::rewrite;
use super::sealed::{cut_out, put_back};
use crate::target::Machine;

type Result<T = Graph> = std::result::Result<T, GraphError>;

/// The graph with its backward pass. After its inputs comes `grad_Y` for each float output `Y`, and
/// after its outputs `grad_X` for each input `X` in `wrt`. A name that is taken gets `_2` added.
///
/// ```
/// use opweld::{Graph, Tensor};
///
/// let graph: Graph = "graph f(x: f32[n]) -> (y) { y = mul(x, x) }".parse()?;
/// let graph = opweld::differentiate(&graph, &["x"])?;
/// let x = Tensor::new(&[2], &[3f32, 4.0])?;
/// let grad_y = Tensor::new(&[2], &[1f32, 1.0])?;
/// let outputs = opweld::interpret(&graph, &[&x, &grad_y])?;
/// assert_eq!(outputs[1].to_vec::<f32>(), Some(vec![6.0, 8.0]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn differentiate(graph: &Graph, wrt: &[&str]) -> Result {
    graph.verify()?;
    opweld_ir::differentiate(recognised(graph)?.as_ref().unwrap_or(graph), wrt)
}

/// `None` if there is nothing to recognise, so that the graph stays as its author wrote it.
fn recognised(source: &Graph) -> Result<Option<Graph>> {
    if source.has_control() {
        return Ok(None);
    }
    let (open, sealed) = cut_out(source, is_sealed);
    // One target's costs, so that every machine writes the same graph.
    let rewritten = rewrite(&fold(open.clone())?, &Machine::of(Target::X86_64V4).rates)?;
    if named_op_score(&rewritten) <= named_op_score(&open) {
        return Ok(None);
    }
    Ok(Some(put_back(source, &rewritten, &sealed)))
}

/// Attention counts twice, since it takes in a softmax.
fn named_op_score(graph: &Graph) -> usize {
    let live = graph.liveness();
    let ops = graph.values().filter(|value| live[value.index()]).map(|value| &graph.node(value).op);
    ops.map(|op| usize::from(op.is_named()) + usize::from(matches!(op, Op::Attention { .. }))).sum()
}

/// Ops whose gradient would be lost or be slower if the passes expanded or merged them.
fn is_sealed(Node { op, precision, .. }: &Node) -> bool {
    op.is_compound()
        || op.has_windows()
        || precision.is_some()
        || op.is_gradient_mark()
        || matches!(op.plain(), Op::LayerNorm { .. } | Op::RmsNorm { .. } | Op::Attention { .. })
}
