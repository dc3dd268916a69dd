//! Differentiating a graph. Each op's rule is in `opweld-ir`, beside the op's meaning; what is added
//! here is that norms and attention which arrive as primitives get those ops' rules.

use itertools::Itertools;
use opweld_ir::{Graph, GraphError, Node, Op, Value};
use opweld_runtime::Target;
use rustc_hash::FxHashMap;

use crate::fold::fold;
use crate::machine::Machine;
use crate::rewrite::rewrite;

type Result<T = Graph> = std::result::Result<T, GraphError>;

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
pub fn differentiate(graph: &Graph, wrt: &[&str]) -> Result {
    graph.verify()?;
    opweld_ir::differentiate(recognised(graph)?.as_ref().unwrap_or(graph), wrt)
}

/// `None` if there is nothing to recognise, so that the graph stays as its author wrote it.
fn recognised(source: &Graph) -> Result<Option<Graph>> {
    let (open, sealed) = cut_out_sealed(source);
    // One target's costs, so that every machine writes the same graph.
    let rewritten = rewrite(&fold(&open)?, &Machine::of(Target::X86_64V4).costs)?;
    let has_more = named_op_score(&rewritten) > named_op_score(&open);
    Ok(has_more.then(|| put_back(source, &rewritten, &sealed)))
}

/// Attention counts twice, since it takes in a softmax.
fn named_op_score(graph: &Graph) -> usize {
    let live = graph.liveness();
    let ops = graph.values().filter(|value| live[value.index()]).map(|value| &graph.node(value).op);
    ops.map(|op| usize::from(op.is_named()) + usize::from(matches!(op, Op::Attention { .. }))).sum()
}

/// Ops whose gradient would be lost or be slower if the passes expanded or merged them.
fn is_sealed(op: &Op) -> bool {
    op.is_compound()
        || op.is_gradient_mark()
        || matches!(op, Op::LayerNorm { .. } | Op::RmsNorm { .. } | Op::Attention { .. })
}

/// The graph with each sealed op's operands as further outputs and its result as a further input.
fn cut_out_sealed(source: &Graph) -> (Graph, Vec<&Node>) {
    let (mut open, live) = (Graph::new(source.name()), source.liveness());
    let mut new: FxHashMap<_, _> =
        source.inputs().iter().map(|&input| (input, open.copy(source.node(input), &[]))).collect();
    let mut sealed = Vec::new();
    for value in source.values().filter(|value| live[value.index()]) {
        let node = source.node(value);
        let args = node.args.iter().map(|arg| new[arg]).collect_vec();
        if is_sealed(&node.op) {
            args.iter().for_each(|&arg| open.output(&node.name, arg));
            sealed.push(node);
            new.insert(value, open.input(&node.name, node.ty.clone()));
        } else {
            new.entry(value).or_insert_with(|| open.copy(node, &args));
        }
    }
    source.outputs().iter().for_each(|(name, value)| open.output(name, new[value]));
    (open, sealed)
}

fn put_back(source: &Graph, open: &Graph, sealed: &[&Node]) -> Graph {
    let sealed_at = |value: Value| match open.node(value).op {
        Op::Input(position) => position.checked_sub(source.inputs().len()),
        _ => None,
    };
    // A value goes right after the last sealed op that it depends on.
    let mut stages = Vec::new();
    for value in open.values() {
        let operands = open.node(value).args.iter().map(|arg| stages[arg.index()]);
        stages.push(sealed_at(value).or(operands.max().flatten()));
    }
    let (mut graph, mut new) = (Graph::new(source.name()), FxHashMap::default());
    let (mut outputs, live) = (open.outputs().iter(), open.liveness());
    let is_needed = |value: &Value| live[value.index()] || open.inputs().contains(value);
    for value in open.values().filter(is_needed).sorted_by_key(|value| stages[value.index()]) {
        let node = sealed_at(value).map_or(open.node(value), |position| sealed[position]);
        let args = match sealed_at(value) {
            Some(_) => {
                outputs.by_ref().take(node.args.len()).map(|(_, arg)| new[arg]).collect_vec()
            }
            None => node.args.iter().map(|arg| new[arg]).collect(),
        };
        new.insert(value, graph.copy(node, &args));
    }
    outputs.for_each(|(name, value)| graph.output(name, new[value]));
    graph
}
