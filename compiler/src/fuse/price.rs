//! The cost of a fusion: the sum, over the kernels that the outputs need, of each kernel's time.

use std::rc::Rc;

use egg::{Id, Language};
use itertools::Itertools;
use opweld_ir::{Graph, Op, Size, Value};
use rustc_hash::FxHashSet;

use super::site::{Site, keeps_order};
use super::space::{EGraph, How, Way};
use crate::canonical::base;
use crate::cost::{self, CostModel, estimate};
use crate::search::Selection;

/// Bounds the code of one kernel, and the recursion that emits it.
pub(super) const MOST_STEPS: usize = 400;

/// A left operand is packed, and its prologue run, once for about this many columns of a product.
const COLUMNS_PER_PACKING: f64 = 512.0;

pub(super) struct Pricing<'e> {
    pub egraph: &'e EGraph,
    costs: CostModel,
    facts: Vec<Facts>,
    /// For each value, the last kernel that was priced for it. Most moves leave most of them valid.
    kernels: Vec<Option<Rc<Kernel>>>,
}

/// Estimates for one value.
struct Facts {
    count: f64,
    element_bytes: f64,
    flops: f64,
    /// For each operand, how many of its elements are evaluated for one of the value's.
    demand: Vec<f64>,
    /// The value whose memory this one is in, when it is stored.
    base: Value,
}

#[derive(Default)]
pub(super) struct Kernel {
    /// The choices that make it what it is.
    choices: Vec<(Id, usize)>,
    /// The stored values that it reads, and how many bytes of each.
    reads: Vec<(Value, f64)>,
    /// The values that it computes once for each element, and so could store.
    storable: Vec<Value>,
    flops: f64,
}

/// A kernel that runs.
pub(super) struct Launch {
    pub root: Value,
    pub beside: Vec<Value>,
    kernel: Rc<Kernel>,
}

impl Facts {
    fn of(graph: &Graph, value: Value) -> Self {
        let node = graph.node(value);
        let args = node.args.iter().map(|&arg| graph.ty(arg)).collect_vec();
        let count = estimate(&node.ty.count()).max(1.0);
        let queries = || estimate(&Size::product(&node.ty.shape[..node.ty.rank() - 1]));
        let from_end = |position: usize, back: usize| {
            estimate(&args[position].shape[args[position].rank() - back])
        };
        let evaluated = |position: usize| match (&node.op, position) {
            (Op::Matmul, 0) => {
                queries() * from_end(0, 1) * (from_end(1, 1) / COLUMNS_PER_PACKING).max(2.0)
            }
            (Op::Attention { .. }, 3) => queries() * from_end(1, 2),
            (Op::Matmul | Op::Attention { .. } | Op::Reduce { .. }, _) => {
                estimate(&args[position].count())
            }
            _ => count,
        };
        Self {
            count,
            element_bytes: node.ty.dtype.bytes() as f64,
            flops: cost::flops(&node.op, &args, &node.ty) / count,
            demand: (0..args.len()).map(|position| evaluated(position) / count).collect(),
            base: base(graph, value),
        }
    }
}

impl<'e> Pricing<'e> {
    pub fn new(egraph: &'e EGraph, costs: &CostModel) -> Self {
        let graph = &egraph.analysis.graph;
        let facts = graph.values().map(|value| Facts::of(graph, value)).collect();
        Self { egraph, costs: *costs, facts, kernels: vec![None; graph.values().len()] }
    }

    pub fn total_ns(&mut self, selection: &Selection) -> f64 {
        let bytes = |facts: &[Facts], value: &Value| {
            facts[value.index()].count * facts[value.index()].element_bytes
        };
        self.launches(selection).map_or(f64::INFINITY, |launches| {
            let time = |Launch { root, beside, kernel }: &Launch| {
                let written: f64 =
                    beside.iter().chain([root]).map(|value| bytes(&self.facts, value)).sum();
                self.costs.kernel_ns(
                    written + kernel.reads.iter().map(|(_, bytes)| bytes).sum::<f64>(),
                    kernel.flops,
                )
            };
            launches.iter().map(time).sum()
        })
    }

    /// The kernels that run, in order, or `None` if the selection cannot be carried out.
    pub fn launches(&mut self, selection: &Selection) -> Option<Vec<Launch>> {
        let (egraph, graph) = (self.egraph, &self.egraph.analysis.graph);
        // For each stored value, the first kernel that reads it. Outputs are read after all kernels.
        let mut first_reader = vec![None; self.facts.len()];
        graph.outputs().iter().for_each(|(_, value)| {
            first_reader[self.facts[value.index()].base.index()] = Some(usize::MAX)
        });

        let mut launches: Vec<Launch> = Vec::new();
        for root in graph.values().rev() {
            let Some(reader) = first_reader[root.index()] else { continue };
            match selection.node(egraph, egraph.analysis.stored[root.index()]).how {
                How::Kernel(_) => {
                    let kernel = self.kernel(root, selection)?;
                    for (read, _) in &kernel.reads {
                        first_reader[read.index()] = Some(root.index());
                    }
                    launches.push(Launch { root, beside: Vec::new(), kernel });
                }
                How::Beside => {
                    let mut in_time =
                        launches.iter_mut().rev().take_while(|host| host.root.index() < reader);
                    in_time.find(|host| host.kernel.storable.contains(&root))?.beside.push(root);
                }
                _ => {}
            }
        }
        launches.reverse();
        Some(launches)
    }

    fn kernel(&mut self, root: Value, selection: &Selection) -> Option<Rc<Kernel>> {
        let is_current = |kernel: &&Rc<Kernel>| {
            kernel.choices.iter().all(|&(class, choice)| selection.position(class) == choice)
        };
        if let Some(kernel) = self.kernels[root.index()].as_ref().filter(is_current) {
            return Some(kernel.clone());
        }
        let kernel = Rc::new(self.walk(root, selection)?);
        self.kernels[root.index()] = Some(kernel.clone());
        Some(kernel)
    }

    /// A value that is reached through two different views is computed twice, and paid for twice.
    fn walk(&self, root: Value, selection: &Selection) -> Option<Kernel> {
        let (graph, stored) = (&self.egraph.analysis.graph, &self.egraph.analysis.stored);
        let (mut kernel, mut seen, mut views) = (Kernel::default(), FxHashSet::default(), 0);
        let mut pending = vec![(stored[root.index()], views, self.facts[root.index()].count)];
        let limit = MOST_STEPS + graph.node(root).args.len();
        while let Some((class, view, evaluations)) = pending.pop() {
            if !seen.insert((class, view)) {
                continue;
            } else if seen.len() > limit {
                return None;
            }
            kernel.choices.push((class, selection.position(class)));
            let way @ Way { value, how, .. } = selection.node(self.egraph, class);
            let facts = &self.facts[value.index()];
            let (How::Kernel(site) | How::Inline(site)) = how else {
                let position =
                    kernel.reads.iter().position(|(read, _)| *read == facts.base).unwrap_or_else(
                        || {
                            kernel.reads.push((facts.base, 0.0));
                            kernel.reads.len() - 1
                        },
                    );
                let bytes = &mut kernel.reads[position].1;
                *bytes = (*bytes + evaluations * facts.element_bytes)
                    .min(facts.count * facts.element_bytes);
                continue;
            };
            let evaluations = if *site == Site::Anywhere { evaluations } else { facts.count };
            kernel.storable.extend((*site != Site::Anywhere).then_some(value));
            kernel.flops += evaluations * facts.flops;
            for (&operand, demand) in way.children().iter().zip(&facts.demand) {
                let is_aligned =
                    !matches!(self.egraph[operand].nodes[0].how, How::Load(Site::Anywhere));
                views += 1;
                let view =
                    if is_aligned || keeps_order(&graph.node(*value).op) { view } else { views };
                pending.push((operand, view, evaluations * demand));
            }
        }
        Some(kernel)
    }
}
