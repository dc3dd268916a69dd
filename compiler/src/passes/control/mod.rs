//! Control flow and sizes that depend on data. [`settled`] folds away what is known now, and
//! [`outlined`] cuts the rest into parts that have neither. No other pass meets a control op.

mod outline;
mod settle;

use opweld_ir::{Graph, Op};

pub(crate) use outline::outlined;
pub(crate) use settle::settled;

/// A graph that is compiled by itself.
pub(crate) struct Part {
    pub graph: Graph,
    /// The branches and loops that it is in, outermost first.
    pub within: Vec<String>,
}

/// Those of an outlined graph, in the order of its ops and of their regions.
pub(crate) fn parts(flow: &Graph) -> Vec<Part> {
    if !flow.has_control() {
        return vec![Part { graph: flow.clone(), within: Vec::new() }];
    }
    let is_live = flow.liveness();
    let mut found = Vec::new();
    for node in flow.values().filter(|value| is_live[value.index()]).map(|value| flow.node(value)) {
        for (number, region) in node.op.regions().into_iter().enumerate() {
            let place = match node.op {
                Op::If { .. } => Some(format!("{} of `{}`", ["then", "else"][number], node.name)),
                Op::Loop { .. } => Some(format!("loop `{}`", node.name)),
                _ => None,
            };
            for mut part in parts(region) {
                part.within.splice(..0, place.clone());
                found.push(part);
            }
        }
    }
    found
}
