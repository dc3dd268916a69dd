//! Copies one graph's ops into another, where they can fuse with their neighbours.

use std::collections::HashMap;

use itertools::Itertools;
use opweld::{Graph, GraphError, Op, Size, Value};

/// The outputs of `callee` for the operands `args`. `sizes` says what each symbol of its inputs
/// stands for in `graph`. The new nodes are named `LABEL.NAME`, after the current label.
pub(crate) fn inline(
    graph: &mut Graph,
    callee: &Graph,
    args: &[Value],
    mut sizes: HashMap<String, Size>,
) -> Result<Vec<Value>, GraphError> {
    // Each call finds the sizes that depend on data anew.
    for (late, _) in callee.late_sizes() {
        let fresh = graph.fresh_symbol(&sizes.values().cloned().collect_vec());
        sizes.insert(late.into(), fresh);
    }
    let outer = |size: &Size| size.substitute(&|symbol| sizes.get(symbol).cloned());

    let label = graph.current_label();
    let mut new: Vec<Value> = Vec::new();
    for node in callee.values().map(|value| callee.node(value)) {
        graph.label(&format!("{label}.{}", node.name));
        graph.precision(node.precision);
        let value = match node.op {
            Op::Input(position) => {
                reshaped(graph, args[position], node.ty.shape.iter().map(outer).collect())?
            }
            _ => {
                let operands = node.args.iter().map(|arg| new[arg.index()]).collect_vec();
                graph.add(node.op.map_sizes(outer), &operands)?
            }
        };
        new.push(value);
    }
    graph.label(&label);
    graph.precision(None);
    Ok(callee.outputs().iter().map(|(_, value)| new[value.index()]).collect())
}

/// This flattens the axes that `...` stands for, and has a call check sizes that are spelled apart.
fn reshaped(graph: &mut Graph, x: Value, shape: Vec<Size>) -> Result<Value, GraphError> {
    if graph.ty(x).shape == shape {
        return Ok(x);
    }
    graph.add(Op::Reshape { shape }, &[x])
}
