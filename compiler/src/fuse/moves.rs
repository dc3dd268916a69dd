//! Where the search for a fusion starts, and the steps that it can take.

use egg::Id;
use itertools::Itertools;
use opweld_ir::{Graph, Node, Value};

use super::estimate::{MOST_REDUCTIONS, MOST_STEPS, copies, reductions};
use super::price::Pricing;
use super::space::{EGraph, How, Way};
use crate::analysis::sites::Site;
use crate::analysis::values::widens_bytes;
use crate::search::{Move, Objective, Selection};

/// Where a value is computed on the spot, given that it can be.
#[derive(Clone, Copy)]
enum Inlined {
    Nowhere,
    WhereAligned,
    Everywhere,
}

/// The most that computing a value on the spot adds to a kernel.
#[derive(Clone, Copy, Default)]
struct Footprint {
    steps: usize,
    reductions: usize,
    repeats_code: bool,
}

impl Footprint {
    const LOAD: Self = Self { steps: 1, reductions: 0, repeats_code: false };

    fn of(graph: &Graph, node: &Node) -> Self {
        Self { steps: 1, reductions: reductions(&node.op), repeats_code: copies(graph, node) > 1.0 }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            reductions: self.reductions + other.reductions,
            repeats_code: self.repeats_code || other.repeats_code,
        }
    }
}

/// The classes of each value.
pub(super) struct Classes<'e> {
    egraph: &'e EGraph,
    uses: Vec<Vec<Id>>,
    /// The uses that are always inlined, and that no move has. Only by those that widen its bytes does a
    /// product's kernel see that a dot product serves. The others lie between TMA and a product.
    fixed: Vec<Id>,
}

impl<'e> Classes<'e> {
    pub fn of(egraph: &'e EGraph) -> Self {
        let mut uses = vec![Vec::new(); egraph.analysis.stored.len()];
        for class in egraph
            .classes()
            .filter(|class| matches!(class.nodes[0].how, How::Load(_)) && class.len() > 1)
        {
            uses[class.nodes[0].value.index()].push(class.id);
        }
        let graph = &egraph.analysis.graph;
        let products =
            graph.values().map(|value| graph.node(value)).filter(|node| node.op.is_contraction());
        let widened = products
            .flat_map(|node| &node.args)
            .filter(|&&arg| widens_bytes(graph, graph.node(arg)));
        let is_operand = |class: &mut Id| egraph[*class].nodes[0].how == How::Load(Site::Anywhere);
        let fixed = widened
            .chain(egraph.analysis.copies.inlined.iter().sorted())
            .flat_map(|arg| uses[arg.index()].extract_if(.., is_operand).collect_vec())
            .collect();
        Self { egraph, uses, fixed }
    }

    fn graph(&self) -> &'e Graph {
        &self.egraph.analysis.graph
    }

    /// Nodes are sorted, so a use's first node is its load and its second the inline form.
    fn inlining(&self, value: Value, inlined: Inlined) -> Move {
        let choice = |&class: &Id| match inlined {
            Inlined::Nowhere => (class, 0),
            Inlined::WhereAligned => {
                (class, usize::from(self.egraph[class].nodes[0].how != How::Load(Site::Anywhere)))
            }
            Inlined::Everywhere => (class, 1),
        };
        self.uses[value.index()].iter().map(choice).collect()
    }

    /// The last kernel in a class is the one that can take in most: a product's, if there is one.
    fn widest_kernel(&self, value: Value) -> (Id, usize) {
        let class = self.egraph.analysis.stored[value.index()];
        let is_kernel = |way: &Way| matches!(way.how, How::Kernel(_));
        (class, self.egraph[class].nodes.iter().rposition(is_kernel).unwrap_or(0))
    }

    /// Inlines what has one user, as long as the kernels stay well within their size.
    pub fn start(&self) -> Selection {
        let graph = self.graph();
        let outputs = graph.outputs().iter().map(|(_, value)| value);
        let users = graph
            .values()
            .flat_map(|user| graph.node(user).args.iter().unique())
            .chain(outputs)
            .counts();
        let mut selection = Selection::new(self.egraph);
        selection.apply(&self.fixed.iter().map(|&class| (class, 1)).collect_vec());
        let mut footprints: Vec<Footprint> = Vec::new();
        for value in graph.values() {
            let args = &graph.node(value).args;
            let own = Footprint::of(graph, graph.node(value));
            let operands = args.iter().map(|arg| footprints[arg.index()]);
            let operands = operands.fold(Footprint::default(), Footprint::plus);
            let mut whole = own.plus(operands);
            // One op that repeats code inside another may be too large already.
            if whole.steps > MOST_STEPS
                || whole.reductions > MOST_REDUCTIONS
                || own.repeats_code && operands.repeats_code
            {
                for &arg in args {
                    selection.apply(&self.inlining(arg, Inlined::Nowhere));
                }
                whole.reductions = own.reductions;
            }
            // In a later kernel it would give its further results too late.
            let has_one_result = self.egraph.analysis.further_results[value.index()].is_empty();
            let is_inlined =
                has_one_result && users.get(&value) == Some(&1) && whole.steps < MOST_STEPS / 4;
            footprints.push(if is_inlined || widens_bytes(graph, graph.node(value)) {
                whole
            } else {
                Footprint::LOAD
            });
            let inlined = if is_inlined { Inlined::Everywhere } else { Inlined::Nowhere };
            selection.apply(&self.inlining(value, inlined));
            selection.apply(&[self.widest_kernel(value)]);
        }
        selection
    }

    /// Every way to treat one value, and the ways to shift a kernel's edge to or from its operands.
    fn moves(&self, value: Value) -> Vec<Move> {
        let graph = self.graph();
        let stored = self.egraph.analysis.stored[value.index()];
        let computed = graph.node(value).args.iter().filter(|&&arg| !graph.node(arg).op.is_given());
        let operands = computed.copied().unique().collect_vec();
        let mut moves = Vec::new();
        for way in 0..self.egraph[stored].len() {
            let with = |inlined| [vec![(stored, way)], self.inlining(value, inlined)].concat();
            moves.extend([Inlined::Nowhere, Inlined::WhereAligned, Inlined::Everywhere].map(with));
            for &class in &self.uses[value.index()] {
                moves.push([with(Inlined::Nowhere), vec![(class, 1)]].concat());
            }
            for &operand in &operands {
                moves.push(
                    [with(Inlined::Nowhere), self.inlining(operand, Inlined::Everywhere)].concat(),
                );
            }
        }
        for &operand in &operands {
            let cut = [self.inlining(operand, Inlined::Nowhere), vec![self.widest_kernel(operand)]]
                .concat();
            moves.push([self.inlining(value, Inlined::Everywhere), cut].concat());
        }
        moves.extend(
            self.uses[value.index()].iter().flat_map(|&class| [vec![(class, 0)], vec![(class, 1)]]),
        );
        moves.into_iter().unique().collect()
    }
}

impl Objective for Pricing<'_> {
    fn cost(&mut self, selection: &mut Selection) -> f64 {
        self.total_ns(selection)
    }

    fn neighbourhoods(&self) -> Vec<Vec<Move>> {
        let classes = Classes::of(self.egraph);
        classes.graph().values().rev().map(|value| classes.moves(value)).collect()
    }
}
