//! Which ops are to have their channels last.
//!
//! Each op has a price in either layout, and a value that is wanted in both costs one transpose.
//! That is a minimum cut: the ops on the source's side have their channels last. A descent that moves
//! one op at a time cannot find it, since the first op of a chain pays for two transposes alone.

use opweld_ir::{Graph, Node, Op, Size, Type, Value};
use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef};
use rustc_hash::FxHashSet;

use super::carry::{carried_operands, has_twin};
use super::order::{is_either_order, is_held_last, moved};
use crate::analysis::access::Access;
use crate::analysis::values::are_constant;
use crate::analysis::windows::{Kind, Windows};
use crate::cost::windows::{Method, Operands, Plan};
use crate::cost::{self, Work};
use crate::target::Machine;

/// Capacities are whole tenths of a nanosecond. No price is above the first, and no cut has the second.
const DEAREST: u64 = 1 << 40;
const UNCUTTABLE: u64 = 1 << 62;

/// For each value, whether its op is to have its channels last.
pub(super) fn channels_last(graph: &Graph, machine: &Machine) -> Vec<bool> {
    let mut network = Network::new(graph, machine);
    if network.ops.iter().all(Option::is_none) {
        return vec![false; network.ops.len()];
    }
    network.add_prices();
    network.add_transposes();
    network.source_side()
}

struct Network<'g> {
    graph: &'g Graph,
    machine: &'g Machine,
    is_constant: Vec<bool>,
    edges: DiGraph<(), u64>,
    /// The source, and the sink.
    last: NodeIndex,
    first: NodeIndex,
    /// For each value, the vertex of its op, if that can have either layout.
    ops: Vec<Option<NodeIndex>>,
    /// For each value, whether its op reads an image of either layout when its own is channels last.
    reads_either: Vec<bool>,
}

impl<'g> Network<'g> {
    /// An op can move if it has windows, or follows one that can, or reads what has its channels last.
    fn new(graph: &'g Graph, machine: &'g Machine) -> Self {
        let mut edges = DiGraph::new();
        let last = edges.add_node(());
        let first = edges.add_node(());
        let count = graph.values().len();
        let is_constant = are_constant(graph);
        let mut network = Self {
            graph,
            machine,
            is_constant,
            edges,
            last,
            first,
            ops: vec![None; count],
            reads_either: vec![false; count],
        };
        let is_live = graph.liveness();
        let windowed =
            graph.values().map(|value| graph.node(value)).filter(|node| node.op.has_windows());
        let images: FxHashSet<_> =
            windowed.flat_map(|node| carried_operands(graph, node)).collect();
        for value in graph.values().filter(|value| is_live[value.index()]) {
            let node = graph.node(value);
            let leads = |&arg: &Value| {
                let rank = graph.ty(arg).rank();
                // With three axes, any transposed matrix would pass for an image.
                let is_image = rank > 3 || node.op.is_compound() || images.contains(&arg);
                // An operand that is broadcast to a higher rank no longer has its channels on axis 1.
                rank > 2
                    && rank >= node.ty.rank()
                    && (node.op.has_windows()
                        || network.twin(arg).is_some()
                        || is_image && is_held_last(graph, arg))
            };
            if carried_operands(graph, node).iter().any(leads) {
                network.ops[value.index()] = Some(network.edges.add_node(()));
            }
        }
        network
    }

    /// The vertex that decides whether `value` is made with its channels last, if any does.
    fn twin(&self, value: Value) -> Option<NodeIndex> {
        self.ops[value.index()].filter(|_| has_twin(&self.graph.node(value).op))
    }

    fn capacity(&self, work: Work) -> u64 {
        ((10.0 * self.machine.rates.shared_ns(work)) as u64).min(DEAREST)
    }

    fn add_prices(&mut self) {
        let mut follows_windows: Vec<bool> = Vec::new();
        for value in self.graph.values() {
            let node = self.graph.node(value);
            let inherits = node.args.iter().any(|arg| follows_windows[arg.index()]);
            let vertex = self.ops[value.index()];
            follows_windows.push(vertex.is_some() && (inherits || node.op.has_windows()));
            let Some(vertex) = vertex else { continue };

            let [if_first, if_last] = match Windows::of(self.graph, node) {
                Some(windows) => self.window_prices(value, &windows),
                // At equal cost an op stays with the convolution before it, whose epilogue it can be.
                None => [u64::from(inherits) + self.resizing_price(node), 0],
            };
            if if_first > if_last {
                self.edges.add_edge(self.last, vertex, if_first - if_last);
            } else {
                self.edges.add_edge(vertex, self.first, if_last - if_first);
            }
        }
    }

    /// With the channels first, and with them last.
    fn window_prices(&mut self, value: Value, windows: &Windows) -> [u64; 2] {
        let node = self.graph.node(value);
        let filters = node.args.get(1).filter(|_| windows.kind != Kind::FilterGradient);
        let has_constant_filters = filters.is_some_and(|filters| self.is_constant[filters.index()]);
        let operands = Operands::of(self.graph, node, self.machine, has_constant_filters, &[]);
        let [first, last] = [false, true].map(|is_channels_last| {
            Plan::best(&Windows { is_channels_last, ..windows.clone() }, operands, self.machine)
        });
        self.reads_either[value.index()] =
            matches!(last.method, Method::Direct) && windows.kind != Kind::FilterGradient;
        let price =
            |plan: Plan| self.capacity(Work::new(0.0, plan.arithmetic.total(operands.speedup)));
        let turning_filters = match filters {
            Some(&filters) if !has_constant_filters => self.transposing(self.graph.ty(filters)),
            _ => 0,
        };
        [price(first), price(last) + turning_filters]
    }

    /// What resizing the last axis costs more, by its gathers, than it would with the channels last.
    fn resizing_price(&self, node: &Node) -> u64 {
        if node.op != (Op::Resize { axis: node.ty.rank() - 1 }) {
            return 0;
        }
        let rates = &self.machine.rates;
        let loads = (node.ty.count() * &self.graph.ty(node.args[1]).shape[0]).expected();
        let across_channels =
            Access::Even { stride: 1, run: node.ty.shape[1].expected().max(1.0) as i64 };
        let [first, last] = [Access::Scattered, across_channels]
            .map(|access| self.capacity(Work::new(0.0, loads * rates.access(access).total())));
        first.saturating_sub(last)
    }

    /// A launch that changes the order of a value of type `ty`.
    fn transposing(&self, ty: &Type) -> u64 {
        if is_either_order(&ty.shape) {
            return 0;
        }
        let places = Size::product(&ty.shape[2..]).expected();
        let turning = self.machine.rates.turning_flops(ty.shape[1].expected(), places);
        self.capacity(Work::new(2.0 * cost::bytes(ty).expected(), ty.count().expected() * turning))
    }

    /// For each value, an edge that is cut if those who make it and read it do not all agree.
    fn add_transposes(&mut self) {
        let graph = self.graph;
        // Each vertex that wants the value in its own layout, and whether it does so on both sides.
        let mut readers = vec![Vec::new(); self.ops.len()];
        let is_live = graph.liveness();
        for value in graph.values().filter(|value| is_live[value.index()]) {
            let node = graph.node(value);
            let carried = carried_operands(graph, node).len();
            for (position, &arg) in node.args.iter().enumerate() {
                let keeps_rank = graph.ty(arg).rank() >= node.ty.rank() || self.twin(arg).is_none();
                let reader = match (self.ops[value.index()], &node.op) {
                    (Some(vertex), _) if position < carried && keeps_rank => vertex,
                    (_, Op::Transpose { perm })
                        if perm.len() > 2 && *perm == moved(&Vec::from_iter(0..perm.len())) =>
                    {
                        self.last
                    }
                    _ => self.first,
                };
                readers[arg.index()].push((reader, !self.reads_either[value.index()]));
            }
        }
        for (_, output) in graph.outputs() {
            readers[output.index()].push((self.first, true));
        }

        for (value, mut ends) in graph.values().zip(readers) {
            let given = if is_held_last(graph, value) { self.last } else { self.first };
            ends.push((self.twin(value).unwrap_or(given), true));
            let is_open = ends.iter().any(|&(end, _)| end != self.first && end != self.last);
            if !is_open || self.is_constant[value.index()] || graph.ty(value).rank() < 3 {
                continue;
            }
            let any_last = self.edges.add_node(());
            let any_first = self.edges.add_node(());
            self.edges.add_edge(any_last, any_first, self.transposing(graph.ty(value)));
            for (end, minds_when_last) in ends {
                if minds_when_last && end != self.first {
                    self.edges.add_edge(end, any_last, UNCUTTABLE);
                }
                if end != self.last {
                    self.edges.add_edge(any_first, end, UNCUTTABLE);
                }
            }
        }
    }

    /// The ops that the source still reaches once the most has flowed from it.
    fn source_side(&self) -> Vec<bool> {
        let (_, flows) = dinics(&self.edges, self.last, self.first);
        let mut residual: DiGraph<(), ()> = self.edges.filter_map(|_, ()| Some(()), |_, _| None);
        for (edge, flow) in self.edges.edge_references().zip(flows) {
            if flow < *edge.weight() {
                residual.add_edge(edge.source(), edge.target(), ());
            }
            if flow > 0 {
                residual.add_edge(edge.target(), edge.source(), ());
            }
        }
        let mut search = Dfs::new(&residual, self.last);
        while search.next(&residual).is_some() {}
        let is_reached = |vertex: NodeIndex| search.discovered.contains(vertex.index());
        self.ops.iter().map(|vertex| vertex.is_some_and(is_reached)).collect()
    }
}
