//! Runs passes on a graph but for some ops, which are to stay as they are.

use itertools::Itertools;
use opweld_ir::{Graph, Node, Op, Value};
use rustc_hash::FxHashMap;

/// The graph with each sealed op's operands as further outputs and its result as a further input.
pub(crate) fn cut_out(source: &Graph, is_sealed: impl Fn(&Node) -> bool) -> (Graph, Vec<&Node>) {
    let mut open = Graph::new(source.name());
    let live = source.liveness();
    let mut new: FxHashMap<_, _> =
        source.inputs().iter().map(|&input| (input, open.copy(source.node(input), &[]))).collect();
    let mut sealed = Vec::new();
    for value in source.values().filter(|value| live[value.index()]) {
        let node = source.node(value);
        let args = node.args.iter().map(|arg| new[arg]).collect_vec();
        if is_sealed(node) {
            for &arg in args.iter() {
                open.output(&node.name, arg);
            }
            sealed.push(node);
            new.insert(value, open.input(&node.name, node.ty.clone()));
        } else {
            new.entry(value).or_insert_with(|| open.copy(node, &args));
        }
    }
    for (name, value) in source.outputs().iter() {
        open.output(name, new[value]);
    }
    (open, sealed)
}

/// `open` is what `cut_out` gave, after any passes.
pub(crate) fn put_back(source: &Graph, open: &Graph, sealed: &[&Node]) -> Graph {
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
    let mut graph = Graph::new(source.name());
    let mut new = FxHashMap::default();
    let mut outputs = open.outputs().iter();
    let live = open.liveness();
    let is_needed =
        |value: &Value| live[value.index()] || matches!(open.node(*value).op, Op::Input(_));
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
    for (name, value) in outputs {
        graph.output(name, new[value]);
    }
    graph
}
