//! Recognises norms, activations and attention that arrive as primitives, and merges products.
//!
//! Rules only say what is equal. Whether a rewrite pays, when something else still needs the values
//! that it would absorb, is for the extractor to find.

mod language;
mod price;
mod rules;
#[cfg(test)]
mod tests;

use egg::{Id, Language};
use itertools::Itertools;
use opweld_ir::{Graph, GraphError, Op, Value};
use rustc_hash::FxHashMap;

use crate::search::{Rule, Selection, extract, saturate};
use crate::target::Rates;
use language::{EGraph, Expr, Term, Types};
use price::Unfused;

/// The graph must be canonical.
pub(crate) fn rewrite(graph: &Graph, rates: &Rates) -> Result<Graph, GraphError> {
    apply(&[rules::RECOGNITION, rules::MERGING].concat(), graph, rates)
}

/// The same, but products stay apart.
pub(crate) fn recognise(graph: &Graph, rates: &Rates) -> Result<Graph, GraphError> {
    apply(rules::RECOGNITION, graph, rates)
}

fn apply(
    rules: &[Rule<Term, Types, Expr>],
    graph: &Graph,
    rates: &Rates,
) -> Result<Graph, GraphError> {
    let mut egraph = EGraph::default();
    egraph.analysis.inputs = graph.inputs().iter().map(|&input| graph.ty(input).clone()).collect();
    let mut classes: Vec<Id> = Vec::new();
    for node in graph.values().map(|value| graph.node(value)) {
        let args = node.args.iter().map(|arg| classes[arg.index()]).collect();
        classes.push(
            language::add(&mut egraph, node.op.clone(), args).expect("a graph is well typed"),
        );
    }
    let egraph = saturate(egraph, rules);
    for class in classes.iter_mut() {
        *class = egraph.find(*class);
    }

    let outputs = graph.outputs().iter().map(|(_, value)| classes[value.index()]);
    let start = most_rewritten(&egraph);
    let selection = extract(&mut Unfused::new(&egraph, outputs, &start, rates), start);
    spell(graph, &classes, &egraph, &selection)
}

/// Products of a shared input only pay when all of them merge, so the descent starts there.
fn most_rewritten(egraph: &EGraph) -> Selection {
    let progress = |term: &&Term| match egraph.analysis.op(term) {
        Op::Attention { causal: true, .. } | Op::LayerNorm { .. } | Op::Slice { .. } => 2,
        op => u8::from(op.is_named()),
    };
    let furthest = egraph
        .classes()
        .map(|class| (class.id, class.nodes.iter().position_max_by_key(progress).unwrap_or(0)));
    let mut selection = Selection::new(egraph);
    selection.apply(&furthest.collect_vec());
    selection
}

/// The selected program, in the order of `source` and under its names.
fn spell(
    source: &Graph,
    classes: &[Id],
    egraph: &EGraph,
    selection: &Selection,
) -> Result<Graph, GraphError> {
    fn build(
        graph: &mut Graph,
        built: &mut FxHashMap<Id, Value>,
        class: Id,
        chosen: (&EGraph, &Selection),
    ) -> Result<Value, GraphError> {
        if let Some(&value) = built.get(&class) {
            return Ok(value);
        }
        let term = chosen.1.node(chosen.0, class);
        let args: Vec<_> =
            term.children().iter().map(|&arg| build(graph, built, arg, chosen)).try_collect()?;
        let value = graph.add(chosen.0.analysis.op(term).clone(), &args)?;
        built.insert(class, value);
        Ok(value)
    }
    let mut graph = Graph::new(source.name());
    let inputs = source
        .inputs()
        .iter()
        .map(|&input| (classes[input.index()], graph.copy(source.node(input), &[])));
    let mut built = inputs.collect();
    for (value, &class) in source.values().zip(classes) {
        graph.label(&source.node(value).name);
        build(&mut graph, &mut built, class, (egraph, selection))?;
    }
    for (name, value) in source.outputs().iter() {
        graph.output(name, built[&classes[value.index()]]);
    }
    Ok(graph)
}
