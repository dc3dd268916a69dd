//! Which ops are to have their channels last.
//!
//! A region is convolutions and the ops between them that can carry a layout. It moves as a whole,
//! if its convolutions gain more than the transposes at its edges cost.

use std::collections::BTreeSet;

use itertools::Itertools;
use opweld_ir::{Graph, Op, Value};
use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;

use super::carry::{carried_operands, has_twin};
use super::order::{is_held_last, moved, transposing};
use crate::analysis::values::are_constant;
use crate::cost::convolution::{Geometry, saving};
use crate::target::Machine;

/// For each value, whether its op moves.
pub(super) fn worth_moving(graph: &Graph, machine: &Machine) -> Vec<bool> {
    let (regions, is_constant, live) = (Regions::of(graph), are_constant(graph), graph.liveness());
    let mut gains: FxHashMap<usize, f64> = FxHashMap::default();
    // Each region, and a value whose order it changes, which is done once for all who want that.
    let mut edges = BTreeSet::new();
    for value in graph.values().filter(|value| live[value.index()]) {
        let (node, region) = (graph.node(value), regions.of_op(value));
        let mut carried = if region.is_some() { carried_operands(node) } else { &[] };
        for &arg in &node.args[carried.len()..] {
            let Some(source) = regions.of_twin(arg) else { continue };
            match &node.op {
                Op::Transpose { perm } if *perm == moved(&(0..perm.len()).collect_vec()) => {
                    *gains.entry(source).or_default() += transposing(&node.ty)
                }
                _ => _ = edges.insert((source, arg)),
            }
        }
        let Some(region) = region else { continue };
        *gains.entry(region).or_default() += saving(node);
        if let Op::Conv { .. } = node.op {
            let geometry = Geometry::of(node, &graph.ty(node.args[1]).shape, machine);
            let cost = geometry.channels_last(is_constant[node.args[1].index()]);
            *gains.entry(region).or_default() += geometry.channels_first() - cost;
            if geometry.is_best_read_in_place() {
                carried = &[];
            }
        }
        let entering = carried.iter().filter(|&&arg| {
            regions.of_twin(arg).is_none() && !is_constant[arg.index()] && graph.ty(arg).rank() > 2
        });
        edges.extend(entering.filter(|&&arg| !is_held_last(graph, arg)).map(|&arg| (region, arg)));
    }
    edges.extend(graph.outputs().iter().filter_map(|&(_, y)| Some((regions.of_twin(y)?, y))));
    for (region, value) in edges {
        *gains.entry(region).or_default() -= transposing(graph.ty(value));
    }
    let gains_time = |region| gains.get(&region).is_some_and(|&gain| gain > 0.0);
    graph.values().map(|value| regions.of_op(value).is_some_and(gains_time)).collect()
}

/// A region is named by one of its ops.
struct Regions<'g> {
    graph: &'g Graph,
    is_member: Vec<bool>,
    sets: UnionFind<usize>,
}

impl<'g> Regions<'g> {
    fn of(graph: &'g Graph) -> Self {
        let sets = UnionFind::new(graph.values().len());
        let mut regions = Self { graph, is_member: Vec::new(), sets };
        for value in graph.values() {
            let node = graph.node(value);
            let mut is_member = matches!(node.op, Op::Conv { .. });
            for &arg in carried_operands(node) {
                // An operand that is broadcast to a higher rank no longer has its channels on axis 1.
                if graph.ty(arg).rank() >= node.ty.rank() && regions.of_twin(arg).is_some() {
                    regions.sets.union(arg.index(), value.index());
                    is_member = true;
                }
            }
            regions.is_member.push(is_member);
        }
        regions
    }

    fn of_op(&self, value: Value) -> Option<usize> {
        self.is_member[value.index()].then(|| self.sets.find(value.index()))
    }

    /// The region that would make `value` with its channels last.
    fn of_twin(&self, value: Value) -> Option<usize> {
        self.of_op(value).filter(|_| has_twin(&self.graph.node(value).op))
    }
}
