//! What one kernel of a selection reads and computes, and whether it is too large to emit.

use egg::{Id, Language};
use opweld_ir::{Graph, Node, Op, Value};
use rustc_hash::FxHashSet;

use super::space::{EGraph, How, Way};
use crate::analysis::sites::{Site, keeps_order};
use crate::analysis::values::base;
use crate::cost::kernel::{Directions, OpCost, Tally};
use crate::cost::{Arithmetic, Work};
use crate::search::Selection;
use crate::target::Machine;

/// Bounds the code of one kernel, and the recursion that emits it.
pub(super) const MOST_STEPS: usize = 400;
/// Bounds the reductions of one kernel. A pass along a row computes again much of what the earlier
/// ones did, so code and time grow with the square of their number. A layer norm with all its
/// gradients has 8.
pub(super) const MOST_REDUCTIONS: usize = 16;
/// Bounds how often ops that repeat the code of what they read do so, one inside another. The
/// adjoint of a pad of three axes has so many copies.
const MOST_COPIES: f64 = 27.0;

pub(super) struct Estimator<'e> {
    egraph: &'e EGraph,
    machine: &'e Machine,
    facts: Vec<Facts>,
}

/// What is known of one value, whichever kernel has it.
struct Facts {
    cost: OpCost,
    /// How a map kernel can run through it, and how any other does.
    as_map: Directions,
    in_order: Directions,
    /// How often its code holds that of an operand.
    copies: f64,
    reductions: usize,
    /// The value whose memory this one is in, when it is stored.
    base: Value,
}

#[derive(Default)]
pub(super) struct Kernel {
    /// The choices that make it what it is.
    pub choices: Vec<(Id, usize)>,
    /// The stored values that it reads, and how many bytes of each.
    pub reads: Vec<(Value, f64)>,
    /// The values but its root that it computes once for each element, and so could store.
    pub storable: Vec<Value>,
    pub arithmetic: Arithmetic,
    pub tiles: f64,
    pub is_too_large: bool,
}

impl Kernel {
    /// However often a value is read, memory serves it once.
    fn read(&mut self, facts: &Facts, elements: f64) {
        let bytes = elements * facts.cost.element_bytes;
        match self.reads.iter_mut().find(|(read, _)| *read == facts.base) {
            Some((_, earlier)) => *earlier = (*earlier + bytes).min(facts.cost.bytes()),
            None => self.reads.push((facts.base, bytes.min(facts.cost.bytes()))),
        }
    }

    fn too_large(self) -> Self {
        Self { choices: self.choices, is_too_large: true, ..Self::default() }
    }
}

/// How many reductions along rows an op's expansion has.
pub(super) fn reductions(op: &Op) -> usize {
    match op {
        Op::Softmax { .. } | Op::LayerNorm { .. } => 2,
        Op::Reduce { .. } | Op::RmsNorm { .. } => 1,
        _ => 0,
    }
}

/// How often the code of a node holds that of an operand.
pub(super) fn copies(graph: &Graph, node: &Node) -> f64 {
    match &node.op {
        Op::Unpad { pads, .. } => {
            let padded_axes = pads.iter().filter(|pad| **pad != Default::default()).count();
            3f64.powi(padded_axes as i32)
        }
        Op::Resize { .. } => {
            graph.ty(node.args[1]).shape[0].as_constant().unwrap_or(1).max(1) as f64
        }
        _ => 1.0,
    }
}

impl<'e> Estimator<'e> {
    pub fn new(egraph: &'e EGraph, machine: &'e Machine) -> Self {
        let graph = &egraph.analysis.graph;
        let facts = |value: Value| {
            let node = graph.node(value);
            Facts {
                cost: OpCost::of(graph, value, machine),
                as_map: Directions::turnable(&node.ty, usize::MAX, &machine.rates),
                in_order: Directions::in_order(&node.ty),
                copies: copies(graph, node),
                reductions: reductions(&node.op),
                base: base(graph, value),
            }
        };
        Self { egraph, machine, facts: graph.values().map(facts).collect() }
    }

    /// The time of a kernel that stores these values.
    pub fn time_ns(&self, kernel: &Kernel, results: impl Iterator<Item = Value>) -> f64 {
        let written = results.map(|value| self.facts[value.index()].cost.bytes());
        let tensors = kernel.reads.iter().map(|(_, bytes)| *bytes).chain(written);
        let work = Work::moving(tensors, kernel.arithmetic.total(1.0));
        self.machine.rates.shared_ns(work.in_tiles(kernel.tiles))
    }

    /// A value that is reached through two different views is computed twice, and paid for twice.
    pub fn walk(&self, root: Value, selection: &Selection) -> Kernel {
        let program = &self.egraph.analysis;
        let class = program.stored[root.index()];
        let How::Kernel(site) = &selection.node(self.egraph, class).how else {
            unreachable!("only a kernel is walked")
        };
        let mut kernel = Kernel { tiles: self.tiles(site), ..Kernel::default() };
        let mut tally = Tally::new(matches!(site, Site::Row(_) | Site::Within(_)));
        let facts = &self.facts[root.index()];
        let directions = if *site == Site::Aligned { &facts.as_map } else { &facts.in_order };
        let mut pending = vec![(class, 0, tally.start(directions, facts.cost.count), 1.0)];
        let mut seen = FxHashSet::default();
        let mut views = 0;
        let mut reductions = 0;
        let limit = MOST_STEPS + program.graph.node(root).args.len();

        while let Some((class, view, mut cursor, copies)) = pending.pop() {
            if !seen.insert((class, view)) {
                continue;
            }
            if seen.len() > limit {
                return kernel.too_large();
            }
            kernel.choices.push((class, selection.position(class)));
            let way @ Way { value, how, .. } = selection.node(self.egraph, class);
            let facts = &self.facts[value.index()];
            let (How::Kernel(site) | How::Inline(site)) = how else {
                kernel.read(facts, cursor.evaluations);
                tally.load(cursor, &self.machine.rates);
                continue;
            };

            reductions += facts.reductions;
            let are_copies_nested = facts.copies.min(copies) > 1.0;
            if reductions > MOST_REDUCTIONS
                || are_copies_nested && facts.copies * copies > MOST_COPIES
            {
                return kernel.too_large();
            }
            if site.is_in_step() {
                cursor.evaluations = facts.cost.count;
                if *value != root {
                    kernel.storable.push(*value);
                }
                kernel.storable.extend(&program.further_results[value.index()]);
            }
            tally.compute(&facts.cost, cursor);

            for (position, &operand) in way.children().iter().enumerate() {
                let is_aligned = self.egraph[operand].nodes[0].how != How::Load(Site::Anywhere);
                views += 1;
                let view = if is_aligned || keeps_order(&program.graph.node(*value).op) {
                    view
                } else {
                    views
                };
                pending.push((
                    operand,
                    view,
                    tally.operand(&facts.cost, position, cursor),
                    copies * facts.copies,
                ));
            }
        }
        Kernel { arithmetic: tally.total(), ..kernel }
    }

    /// A CPU's thread takes whole rows. Every other skeleton cuts its work to suit the machine.
    fn tiles(&self, site: &Site) -> f64 {
        match site.rows() {
            Some(rows) if !self.machine.is_gpu() => rows.count().expected().max(1.0),
            _ => f64::INFINITY,
        }
    }
}
