//! A model's own functions. Each call is replaced by the function's nodes, before anything is translated.

use std::collections::HashMap;
use std::mem::take;

use crate::scope::label;
use crate::{Error, ops, proto};

/// A few functions that call each other can double the nodes at every level. These stop that early.
const MOST_NODES: usize = 1 << 20;
const DEEPEST: usize = 64;

pub(crate) fn inline_all(model: &mut proto::Model) -> Result<(), Error> {
    let functions = take(&mut model.functions);
    for opset in functions.iter().flat_map(|function| &function.opset_import) {
        if !model.opset_import.iter().any(|own| own.domain == opset.domain) {
            model.opset_import.push(opset.clone());
        }
    }
    let by_name = functions.iter().map(|own| (key(&own.domain, &own.name, &own.overload), own));
    let mut inliner = Inliner { functions: by_name.collect(), calls: 0, nodes: 0 };
    match &mut model.graph {
        Some(graph) if !functions.is_empty() => inliner.expand(&mut graph.node, 0),
        _ => Ok(()),
    }
}

fn key(domain: &str, name: &str, overload: &str) -> [String; 3] {
    [domain, name, overload].map(String::from)
}

struct Inliner<'f> {
    functions: HashMap<[String; 3], &'f proto::Function>,
    calls: usize,
    nodes: usize,
}

impl Inliner<'_> {
    fn expand(&mut self, nodes: &mut Vec<proto::Node>, depth: usize) -> Result<(), Error> {
        if depth > DEEPEST || self.nodes > MOST_NODES {
            return Err(Error::Malformed(format!(
                "its functions call each other more than {DEEPEST} deep, or expand to more than {MOST_NODES} nodes"
            )));
        }
        for mut node in take(nodes) {
            let function =
                self.functions.get(&key(&node.domain, &node.op_type, &node.overload)).copied();
            let Some(function) = function.filter(|_| ops::find(&node).is_none()) else {
                for graph in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut())
                {
                    self.expand(&mut graph.node, depth + 1)?;
                }
                nodes.push(node);
                continue;
            };
            self.calls += 1;
            let mut body = Call { node: &node, function, number: self.calls }.body();
            self.nodes += body
                .iter()
                .flat_map(proto::Node::subgraphs)
                .map(|own| own.all_nodes().len())
                .sum::<usize>();
            self.nodes += body.len() + 1;
            self.expand(&mut body, depth + 1)?;
            nodes.append(&mut body);
        }
        Ok(())
    }
}

struct Call<'a> {
    node: &'a proto::Node,
    function: &'a proto::Function,
    /// It keeps this call's values apart from those of others.
    number: usize,
}

impl Call<'_> {
    fn body(&self) -> Vec<proto::Node> {
        let mut nodes = self.function.node.clone();
        nodes.iter_mut().for_each(|node| self.adapt(node));
        let results = self.function.output.iter().zip(&self.node.output);
        for (own, name) in results.filter(|(_, name)| !name.is_empty()) {
            nodes.push(proto::Node {
                op_type: "Identity".into(),
                input: vec![self.renamed(own)],
                output: vec![name.clone()],
                ..Default::default()
            });
        }
        nodes
    }

    fn renamed(&self, name: &str) -> String {
        match self.function.input.iter().position(|input| input == name) {
            Some(position) => self.node.input.get(position).cloned().unwrap_or_default(),
            None if name.is_empty() => String::new(),
            None => format!("{}#{}/{name}", self.function.name, self.number),
        }
    }

    fn adapt(&self, node: &mut proto::Node) {
        node.name = format!("{}/{}", label(self.node), label(node));
        for name in node.input.iter_mut().chain(&mut node.output) {
            *name = self.renamed(name);
        }
        for mut attribute in take(&mut node.attribute) {
            if attribute.ref_attr_name.is_empty() {
                attribute.g.iter_mut().for_each(|graph| self.adapt_graph(graph));
                node.attribute.push(attribute);
                continue;
            }
            let mut values = self.node.attribute.iter().chain(&self.function.attribute_proto);
            if let Some(value) = values.find(|value| value.name == attribute.ref_attr_name) {
                node.attribute.push(proto::Attribute { name: attribute.name, ..value.clone() });
            }
        }
    }

    fn adapt_graph(&self, graph: &mut proto::Graph) {
        let ports = graph.input.iter_mut().chain(&mut graph.output).map(|port| &mut port.name);
        for name in ports.chain(graph.initializer.iter_mut().map(|tensor| &mut tensor.name)) {
            *name = self.renamed(name);
        }
        graph.node.iter_mut().for_each(|node| self.adapt(node));
    }
}
