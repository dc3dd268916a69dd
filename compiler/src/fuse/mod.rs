//! Decides which ops share a kernel.

mod estimate;
mod frame;
mod moves;
mod price;
mod siblings;
mod space;
#[cfg(test)]
mod tests;

use egg::{Id, Language};
use itertools::Itertools;
use opweld_ir::{Graph, Op, Value};
use rustc_hash::FxHashMap;

pub(crate) use frame::{Band, BlockSum, Frame, Role};

use crate::analysis::sites::{Site, own_site};
use crate::analysis::values::base;
use crate::cost::Arithmetic;
use crate::passes::canonical::deduplicated;
use crate::search::{Selection, extract};
use crate::target::Machine;
use price::{Launch, Pricing};
use space::{EGraph, How, Way};

/// A graph, cut into kernels.
#[derive(Clone)]
pub(crate) struct Fused {
    pub graph: Graph,
    /// In the order that they run.
    pub groups: Vec<Group>,
}

/// The ops of one kernel.
#[derive(Clone)]
pub(crate) struct Group {
    /// Reads `operands` as its inputs, and gives `results` as its outputs.
    pub body: Graph,
    pub operands: Vec<Value>,
    pub results: Vec<Value>,
    /// Set for a kernel that works by rows.
    pub frame: Option<Frame>,
    /// At the expected sizes.
    pub arithmetic: Arithmetic,
    /// The computed values that it reads, each with the reason why it does not compute them itself.
    pub refusals: Vec<(Value, String)>,
}

/// The graph must be canonical. With `enabled` off, each op but a reshape gets a kernel.
pub(crate) fn fuse(graph: Graph, machine: &Machine, enabled: bool) -> Fused {
    let egraph = space::space(&graph, machine, enabled);
    let mut pricing = Pricing::new(&egraph, machine);
    let mut selection = extract(&mut pricing, moves::Classes::of(&egraph).start());
    let best_ns = pricing.total_ns(&mut selection);
    let launches = pricing.launches();

    let mut group = |launch: &Launch| {
        let (mut group, loads) = Body::of(&egraph, &selection, launch);
        for (class, value, site) in
            loads.into_iter().filter(|&(_, value, _)| !is_given(&graph, value))
        {
            let reason = match egraph.analysis.obstacle(base(&graph, value), &site) {
                _ if !enabled => "fusion is off".into(),
                Some(reason) => reason.into(),
                None => {
                    let undo = selection.apply(&[(class, egraph[class].len() - 1)]);
                    let loss_ns = pricing.total_ns(&mut selection) - best_ns;
                    selection.apply(&undo);
                    reason_of_cost(loss_ns)
                }
            };
            if group.refusals.iter().all(|(known, _)| *known != base(&graph, value)) {
                group.refusals.push((base(&graph, value), reason));
            }
        }
        group
    };
    let groups = launches.iter().map(&mut group).collect();
    Fused {
        groups: if enabled { siblings::join_siblings(&graph, machine, groups) } else { groups },
        graph,
    }
}

fn is_given(graph: &Graph, value: Value) -> bool {
    graph.node(base(graph, value)).op.is_given()
}

fn reason_of_cost(loss_ns: f64) -> String {
    match loss_ns {
        f64::INFINITY => "the kernel would be too large".into(),
        ..1.0 => "computing it here would gain nothing".into(),
        _ => format!("computing it here is estimated to take {:.3} us longer", loss_ns / 1000.0),
    }
}

/// Copies a kernel's ops out of the e-graph.
struct Body<'e> {
    egraph: &'e EGraph,
    selection: &'e Selection,
    group: Group,
    built: FxHashMap<Id, Value>,
    /// The body's values that line up with its result, under the graph's.
    aligned: FxHashMap<Value, Value>,
    loads: Vec<(Id, Value, Site)>,
}

impl<'e> Body<'e> {
    fn of(
        egraph: &'e EGraph,
        selection: &'e Selection,
        launch: &Launch,
    ) -> (Group, Vec<(Id, Value, Site)>) {
        let graph = &egraph.analysis.graph;
        let results = [&[launch.root], &launch.beside[..]].concat();
        let root = egraph.analysis.stored[launch.root.index()];
        let group = Group {
            frame: None,
            body: Graph::new(&graph.node(launch.root).name),
            operands: Vec::new(),
            results,
            arithmetic: launch.arithmetic,
            refusals: Vec::new(),
        };
        let mut body = Self {
            egraph,
            selection,
            group,
            built: FxHashMap::default(),
            aligned: FxHashMap::default(),
            loads: Vec::new(),
        };
        let built = body.build(root);
        body.aligned.insert(launch.root, built);
        let Group { body: ops, results, frame, .. } = &mut body.group;
        for result in results.iter() {
            ops.output(&graph.node(*result).name, body.aligned[result]);
        }

        *ops = deduplicated(ops);
        let is_map = ops.values().all(|value| own_site(ops, value).rows().is_none())
            && results.iter().map(|&result| graph.ty(result).count()).all_equal();
        if let How::Kernel(site) = &selection.node(egraph, root).how
            && let Some(rows) = site.rows().filter(|_| !is_map)
        {
            *frame =
                Some(Frame::of(ops, rows, &[]).expect("the sites that made the body hold for it"));
        }
        (body.group, body.loads)
    }

    fn build(&mut self, class: Id) -> Value {
        if let Some(&built) = self.built.get(&class) {
            return built;
        }
        let way @ Way { value, how, .. } = self.selection.node(self.egraph, class);
        let node = self.egraph.analysis.graph.node(*value);
        let built = match how {
            How::Kernel(site) | How::Inline(site) => {
                let args: Vec<_> =
                    way.children().iter().map(|&operand| self.build(operand)).collect();
                let built = self.group.body.copy(node, &args);
                if site.is_in_step() {
                    self.aligned.insert(*value, built);
                }
                let program = &self.egraph.analysis;
                for &result in &program.further_results[value.index()] {
                    if self.group.results.contains(&result) {
                        self.aligned.insert(
                            result,
                            self.group.body.copy(program.graph.node(result), &args),
                        );
                    }
                }
                built
            }
            _ if matches!(&node.op, Op::Constant(tensor) if tensor.count() == 1) => {
                self.group.body.copy(node, &[])
            }
            How::Load(site) => {
                self.loads.push((class, *value, site.clone()));
                self.operand(*value)
            }
            _ => unreachable!("a kernel's operands are uses"),
        };
        self.built.insert(class, built);
        built
    }

    fn operand(&mut self, value: Value) -> Value {
        let Group { body, operands, .. } = &mut self.group;
        if let Some(position) = operands.iter().position(|&known| known == value) {
            return body.inputs()[position];
        }
        operands.push(value);
        let node = self.egraph.analysis.graph.node(value);
        body.input(&node.name, node.ty.clone())
    }
}
