//! What one kernel of a selection reads and computes.

use egg::{Id, Language};
use itertools::Itertools;
use opweld_ir::{Graph, Op, Size, Value};
use rustc_hash::FxHashSet;

use super::space::{EGraph, How, Way};
use crate::analysis::sites::{Site, keeps_order};
use crate::analysis::values::base;
use crate::cost;
use crate::search::Selection;

/// Bounds the code of one kernel, and the recursion that emits it.
pub(super) const MOST_STEPS: usize = 400;

/// Bounds the reductions of one kernel. A pass along a row computes again much of what the earlier
/// ones did, so code and time grow with the square of their number. A layer norm with all its
/// gradients has 8.
pub(super) const MOST_REDUCTIONS: usize = 16;

/// Bounds how often the adjoints of pads, one inside another, repeat the code of what they read.
const MOST_COPIES: f64 = 27.0;

/// A left operand is packed, and its prologue run, once for about this many columns of a product.
const COLUMNS_PER_PACKING: f64 = 512.0;

pub(super) struct Estimator<'e> {
    egraph: &'e EGraph,
    facts: Vec<Facts>,
}

/// Estimates for one value.
struct Facts {
    count: f64,
    element_bytes: f64,
    flops: f64,
    /// For each operand, how many of its elements are evaluated for one of the value's.
    demand: Vec<f64>,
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
    pub flops: f64,
    pub is_too_large: bool,
}

impl Kernel {
    /// However often a value is read, memory serves it once.
    fn read(&mut self, facts: &Facts, elements: f64) {
        let known = self.reads.iter().position(|(read, _)| *read == facts.base);
        let position = known.unwrap_or(self.reads.len());
        self.reads.extend(known.is_none().then_some((facts.base, 0.0)));
        let bytes = &mut self.reads[position].1;
        *bytes = (*bytes + elements * facts.element_bytes).min(facts.count * facts.element_bytes);
    }

    fn too_large(self) -> Self {
        Self { choices: self.choices, is_too_large: true, ..Self::default() }
    }
}

impl Facts {
    fn of(graph: &Graph, value: Value) -> Self {
        let node = graph.node(value);
        let args = node.args.iter().map(|&arg| graph.ty(arg)).collect_vec();
        let count = node.ty.count().expected().max(1.0);
        let queries = || Size::product(&node.ty.shape[..node.ty.rank() - 1]).expected();
        let from_end = |position: usize, back: usize| {
            args[position].shape[args[position].rank() - back].expected()
        };
        let evaluated = |position: usize| match (&node.op, position) {
            (Op::Matmul, 0) => {
                queries() * from_end(0, 1) * (from_end(1, 1) / COLUMNS_PER_PACKING).max(2.0)
            }
            (Op::Attention { .. }, 3) => queries() * from_end(1, 2),
            (Op::Unpad { .. }, _) => 3.0 * count,
            (
                Op::Matmul
                | Op::Attention { .. }
                | Op::Reduce { .. }
                | Op::Unwindow { .. }
                | Op::Quantize { .. }
                | Op::Scatter { .. },
                _,
            ) => args[position].count().expected(),
            _ => count,
        };
        let padded_axes = match &node.op {
            Op::Unpad { pads, .. } => pads.iter().filter(|pad| **pad != Default::default()).count(),
            _ => 0,
        };
        Self {
            count,
            copies: 3f64.powi(padded_axes as i32),
            reductions: reductions(&node.op),
            element_bytes: node.ty.dtype.bytes() as f64,
            flops: cost::summing_flops(&node.op, &args, &node.ty).expected() / count
                + cost::element_flops(graph, value),
            demand: (0..args.len()).map(|position| evaluated(position) / count).collect(),
            base: base(graph, value),
        }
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

impl<'e> Estimator<'e> {
    pub fn new(egraph: &'e EGraph) -> Self {
        let graph = &egraph.analysis.graph;
        Self { egraph, facts: graph.values().map(|value| Facts::of(graph, value)).collect() }
    }

    pub fn bytes(&self, value: Value) -> f64 {
        self.facts[value.index()].count * self.facts[value.index()].element_bytes
    }

    /// A value that is reached through two different views is computed twice, and paid for twice.
    pub fn walk(&self, root: Value, selection: &Selection) -> Kernel {
        let (graph, stored) = (&self.egraph.analysis.graph, &self.egraph.analysis.stored);
        let (mut kernel, mut seen, mut views) = (Kernel::default(), FxHashSet::default(), 0);
        let mut pending = vec![(stored[root.index()], views, self.facts[root.index()].count, 1.0)];
        let limit = MOST_STEPS + graph.node(root).args.len();
        let mut reductions = 0;
        while let Some((class, view, evaluations, copies)) = pending.pop() {
            if !seen.insert((class, view)) {
                continue;
            } else if seen.len() > limit {
                return kernel.too_large();
            }
            kernel.choices.push((class, selection.position(class)));
            let way @ Way { value, how, .. } = selection.node(self.egraph, class);
            let facts = &self.facts[value.index()];
            let (How::Kernel(site) | How::Inline(site)) = how else {
                kernel.read(facts, evaluations);
                continue;
            };
            reductions += facts.reductions;
            let are_copies_nested = facts.copies.min(copies) > 1.0;
            if reductions > MOST_REDUCTIONS
                || are_copies_nested && facts.copies * copies > MOST_COPIES
            {
                return kernel.too_large();
            }
            let evaluations = if site.is_in_step() { facts.count } else { evaluations };
            kernel.storable.extend((site.is_in_step() && *value != root).then_some(*value));
            kernel.flops += evaluations * facts.flops;
            for (&operand, demand) in way.children().iter().zip(&facts.demand) {
                let is_aligned =
                    !matches!(self.egraph[operand].nodes[0].how, How::Load(Site::Anywhere));
                views += 1;
                let view =
                    if is_aligned || keeps_order(&graph.node(*value).op) { view } else { views };
                pending.push((operand, view, evaluations * demand, copies * facts.copies));
            }
        }
        kernel
    }
}
