//! Chooses where tensors have their channels: first, as graphs come, or last.
//!
//! With the channels last, a window is a few long runs of memory whatever its stride or pad, and
//! constant filters are the operand that is packed at compile time. But a transpose costs a trip
//! through memory. [`choice`] finds the cheapest layout for every op at once, and this rewrites those
//! that move.

mod carry;
mod choice;
mod order;

use opweld_ir::{Graph, GraphError, Value};
use rustc_hash::FxHashMap;

use crate::target::Machine;

type Result<T = Value> = std::result::Result<T, GraphError>;

pub(crate) fn choose_layouts(source: &Graph, machine: &Machine) -> Result<Graph> {
    let is_moved = choice::channels_last(source, machine);
    let mut twins = FxHashMap::default();
    source.rebuild(|graph, value, args| {
        let node = source.node(value);
        if !is_moved[value.index()] {
            return Ok(graph.copy(node, args));
        }
        let mut mover = Mover { graph, twins: &mut twins };
        let result = mover.carry(node, args)?;
        // A reduction may drop its axes.
        mover.reshape(result, node.ty.shape.clone())
    })
}

/// Rewrites ops to work with the channels last. Each still gives its result with them first, as a
/// transpose that is dead unless an op that has not moved uses it.
struct Mover<'a> {
    graph: &'a mut Graph,
    /// For each such transpose, the same value with its channels last.
    twins: &'a mut FxHashMap<Value, Value>,
}
