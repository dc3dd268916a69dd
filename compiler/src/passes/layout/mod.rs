//! Chooses the order of axes between convolutions.
//!
//! A graph has its channels first. With them last, a window is a few long runs of memory whatever
//! its stride or pad, and constant filters are the operand that is packed at compile time. This pass
//! moves whole regions to that order, so that transposes remain only at their edges.

mod carry;
mod convolution;
mod order;
mod regions;
mod windows;

use opweld_ir::{Graph, GraphError, Op, Value};
use rustc_hash::FxHashMap;

use crate::target::Machine;

type Result<T = Value> = std::result::Result<T, GraphError>;

pub(crate) fn choose_layouts(source: &Graph, machine: &Machine) -> Result<Graph> {
    let is_moved = regions::worth_moving(source, machine);
    let mut twins = FxHashMap::default();
    source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut mover = Mover { graph, twins: &mut twins, machine };
        let result = match node.op {
            _ if !is_moved[value.index()] => return Ok(mover.graph.copy(node, args)),
            Op::Conv { .. } => mover.convolution(node, args),
            _ => mover.carry(node, args),
        }?;
        // A reduction may drop its axes, and symbolic channels are spelled anew by their groups.
        mover.reshape(result, node.ty.shape.clone())
    })
}

/// Rewrites ops to work on twins. Each still gives its result with the channels first, as a view of
/// its twin, which is dead unless something outside the region uses it.
struct Mover<'a> {
    graph: &'a mut Graph,
    twins: &'a mut FxHashMap<Value, Twin>,
    machine: &'a Machine,
}

/// A value with its channels last. With several groups, each is an array of its own on a new first
/// axis, as a grouped product makes them.
#[derive(Clone, Copy)]
struct Twin {
    value: Value,
    groups: i64,
}
