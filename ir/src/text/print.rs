//! Prints a graph in the text form.

use std::fmt;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::Value as Json;

use super::identifier;
use crate::json::encode_tensor;
use crate::{DType, Graph, Node, Op, Tensor};

/// Longer constants are printed in base64.
const LONGEST_LIST: usize = 64;

/// A distinct name for each value. Inputs keep theirs; of the nodes that share one, the last does.
pub fn unique_names(graph: &Graph) -> Vec<String> {
    let mut names = vec![String::new(); graph.values().len()];
    let wanted: FxHashSet<&str> = graph.values().map(|value| &*graph.node(value).name).collect();
    let mut suffixes = FxHashMap::<&str, usize>::default();
    for value in graph.inputs().iter().copied().chain(graph.values().rev()).unique() {
        let name = &*graph.node(value).name;
        names[value.index()] = match suffixes.get_mut(name) {
            None => {
                suffixes.insert(name, 0);
                name.to_owned()
            }
            Some(suffix) => loop {
                *suffix += 1;
                let candidate = format!("{name}.{suffix}");
                if !wanted.contains(&*candidate) {
                    break candidate;
                }
            },
        };
    }
    names
}

/// Text that parses back to the same graph. `{:#}` leaves out the data of large constants.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names =
            unique_names(self).iter().map(|name| identifier(name).into_owned()).collect_vec();
        let inputs = self
            .inputs()
            .iter()
            .map(|&input| format!("{}: {}", names[input.index()], self.ty(input)));
        let outputs = self.outputs().iter().map(|(name, value)| {
            match (identifier(name), &names[value.index()]) {
                (name, source) if name == **source => name.into_owned(),
                (name, source) => format!("{name} = {source}"),
            }
        });
        writeln!(
            f,
            "graph {}({}) -> ({}) {{",
            identifier(self.name()),
            inputs.format(", "),
            outputs.format(", ")
        )?;
        for (value, name) in self.values().zip(&names) {
            let node @ Node { op, args, ty, .. } = self.node(value);
            match op {
                Op::Input(_) => {}
                Op::Constant(tensor) => {
                    writeln!(f, "  {name} = constant({ty}, {})", data(tensor, f.alternate()))?
                }
                _ => {
                    let operands = args.iter().map(|arg| names[arg.index()].clone());
                    let attributes = attributes(node, f.alternate());
                    writeln!(
                        f,
                        "  {name} = {}({})  # {ty}",
                        op.name(),
                        operands.chain(attributes).format(", ")
                    )?;
                }
            }
        }
        writeln!(f, "}}")
    }
}

fn attributes(node: &Node, abridged: bool) -> Vec<String> {
    let region = |key: &str, region: &Graph| {
        let text = if abridged { format!("{region:#}") } else { region.to_string() };
        format!("{key}={}", text.trim_end().replace('\n', "\n  "))
    };
    let mut spelled = match &node.op {
        Op::Call { body, .. } => vec![region("body", body)],
        Op::If { then, otherwise, .. } => vec![region("then", then), region("else", otherwise)],
        Op::Loop { body, trips, carried, conditional, .. } => {
            let trips = trips.iter().map(|trips| format!("trips={trips}"));
            let others = [format!("carried={carried}"), format!("conditional={conditional}")];
            trips.chain(others).chain([region("body", body)]).collect()
        }
        _ => {
            let all = node.attributes().into_iter();
            return all.map(|(key, value)| format!("{key}={}", attribute(&value))).collect();
        }
    };
    spelled.push(format!("shape={:?}", node.ty.shape));
    spelled
}

fn attribute(value: &Json) -> String {
    match value {
        Json::String(text) => text.clone(),
        Json::Array(items) => format!("[{}]", items.iter().map(attribute).join(", ")),
        other => other.to_string(),
    }
}

fn data(tensor: &Tensor, abridged: bool) -> String {
    if tensor.count() > LONGEST_LIST {
        return if abridged { "...".into() } else { format!("\"{}\"", encode_tensor(tensor)) };
    }
    // The shortest digits of an f32, unless reading them through f64 would round differently.
    let float = |value: f64| match format!("{:?}", value as f32) {
        short
            if tensor.dtype() != DType::F64
                && short.parse().is_ok_and(|read: f64| read as f32 == value as f32) =>
        {
            short
        }
        _ => format!("{value:?}").to_lowercase(),
    };
    let values = match tensor.dtype() {
        DType::Bool => tensor.elements::<bool>().map(|value| value.to_string()).join(", "),
        dtype if dtype.is_float() => tensor.to_f64().into_iter().map(float).join(", "),
        _ => tensor.to_i128().into_iter().join(", "),
    };
    if tensor.shape().is_empty() { values } else { format!("[{values}]") }
}
