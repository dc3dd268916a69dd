//! The order in which nodes are translated. ONNX asks for a sorted graph, but tools that insert
//! nodes often just append them, and ONNX Runtime takes any order.

use std::collections::{HashMap, HashSet};

use itertools::{Itertools, chain};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;

use crate::scope::label;
use crate::{Error, proto};

/// The nodes in the model's own order, except that each is preceded by all that it depends on.
pub(crate) fn sorted(model: &proto::Graph) -> Result<Vec<&proto::Node>, Error> {
    let graph = dependencies(model);
    if let Some(cycle) = first_cycle(&graph) {
        return Err(Error::Cycle { nodes: cycle.iter().map(|&node| label(graph[node])).collect() });
    }
    let mut sorted = Vec::new();
    let mut search = DfsPostOrder::empty(&graph);
    for start in graph.node_indices() {
        search.move_to(start);
        while let Some(node) = search.next(&graph) {
            sorted.push(graph[node]);
        }
    }
    Ok(sorted)
}

/// An edge leads from a node to each that computes one of its operands.
fn dependencies(model: &proto::Graph) -> DiGraph<&proto::Node, ()> {
    let inputs = model.input.iter().map(|input| &input.name);
    let given: HashSet<_> =
        inputs.chain(model.initializer.iter().map(|tensor| &tensor.name)).collect();
    let mut graph = DiGraph::new();
    // A name's first definition counts here. Translating refuses a second.
    let mut producers = HashMap::new();
    for node in &model.node {
        let index = graph.add_node(node);
        for name in node.output.iter().filter(|name| !name.is_empty() && !given.contains(name)) {
            producers.entry(name).or_insert(index);
        }
    }
    for (user, node) in graph.node_indices().zip(&model.node) {
        for &producer in operands(node).into_iter().filter_map(|name| producers.get(name)) {
            graph.add_edge(user, producer, ());
        }
    }
    graph
}

/// A node's inputs, and the outer values that its subgraphs read.
fn operands(node: &proto::Node) -> Vec<&String> {
    node.input.iter().chain(node.subgraphs().flat_map(free_names)).collect()
}

/// The names that a subgraph reads and does not define.
pub(crate) fn free_names(graph: &proto::Graph) -> Vec<&String> {
    let defined: HashSet<_> = chain!(
        graph.input.iter().map(|input| &input.name),
        graph.initializer.iter().map(|tensor| &tensor.name),
        graph.node.iter().flat_map(|node| &node.output),
    )
    .collect();
    let read =
        chain(graph.node.iter().flat_map(operands), graph.output.iter().map(|output| &output.name));
    read.filter(|name| !name.is_empty() && !defined.contains(name)).unique().collect()
}

fn first_cycle(graph: &DiGraph<&proto::Node, ()>) -> Option<Vec<NodeIndex>> {
    let is_cycle = |nodes: &Vec<_>| nodes.len() > 1 || graph.contains_edge(nodes[0], nodes[0]);
    let mut cycle = kosaraju_scc(graph).into_iter().find(is_cycle)?;
    cycle.sort();
    Some(cycle)
}

impl proto::Node {
    pub fn subgraphs(&self) -> impl Iterator<Item = &proto::Graph> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_ref())
    }
}

impl proto::Graph {
    /// Those of its subgraphs too.
    pub fn all_nodes(&self) -> Vec<&proto::Node> {
        let nested = self.node.iter().flat_map(proto::Node::subgraphs).flat_map(Self::all_nodes);
        self.node.iter().chain(nested).collect()
    }
}
