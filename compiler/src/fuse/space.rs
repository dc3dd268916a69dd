//! Every legal fusion of a graph, as one e-graph.
//!
//! There are two sorts of class: a value in memory, and a use of a value at a site in some kernel.
//! The e-graph starts as the unfused program, and three rules say what else would do as well.

use egg::{Analysis, DidMerge, Id, Language};
use opweld_ir::{Graph, Op, Value};

use crate::analysis::copies::Copies;
use crate::analysis::sites::{Site, hosts, operand_sites, own_site};
use crate::analysis::values::further_results;
use crate::search::{Proposal, Rule, saturate};
use crate::target::Machine;

pub(super) type EGraph = egg::EGraph<Way, Program>;

/// One way to get a value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Way {
    pub value: Value,
    pub how: How,
    operands: Vec<Id>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum How {
    /// In memory as an input or a constant.
    Given,
    /// In memory because its operand is: a reshape.
    Alias,
    /// In memory as the result of a kernel, in which it is at this site.
    Kernel(Site),
    /// In memory as a further result of the first kernel that computes it anyway.
    Beside,
    /// Used by reading it from memory.
    Load(Site),
    /// Used by computing it on the spot.
    Inline(Site),
}

impl Language for Way {
    type Discriminant = Value;

    fn discriminant(&self) -> Value {
        self.value
    }

    fn matches(&self, other: &Self) -> bool {
        (self.value, &self.how) == (other.value, &other.how)
    }

    fn children(&self) -> &[Id] {
        &self.operands
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.operands
    }
}

/// What the rules need to know.
pub(super) struct Program {
    pub graph: Graph,
    /// For each value, its class in memory.
    pub stored: Vec<Id>,
    pub further_results: Vec<Vec<Value>>,
    hosts: Vec<[Option<Site>; 2]>,
    /// Empty unless TMA feeds the products.
    pub copies: Copies,
}

impl Default for Program {
    fn default() -> Self {
        Self::of(&Graph::new(""), Copies::default())
    }
}

impl Program {
    fn of(graph: &Graph, copies: Copies) -> Self {
        Self {
            graph: graph.clone(),
            stored: Vec::new(),
            further_results: further_results(graph),
            hosts: hosts(graph),
            copies,
        }
    }

    /// Why `value` cannot be computed at `site`, if it cannot.
    pub fn obstacle(&self, value: Value, site: &Site) -> Option<&'static str> {
        if *site == Site::Anywhere && self.copies.stored.contains(&value) {
            return Some("TMA copies it to the product, and can neither round nor transpose");
        }
        operand_sites(&self.graph, value, site).err()
    }
}

impl Analysis<Way> for Program {
    type Data = ();

    fn make(_: &mut EGraph, _: &Way, _: Id) {}

    fn merge(&mut self, _: &mut (), _: ()) -> DidMerge {
        DidMerge(false, false)
    }
}

type Offer = (Value, How);

const RULES: &[Rule<Way, Program, Offer>] =
    &[("inline", inline), ("join", join), ("beside", beside)];

/// Loading a value equals computing it where it is used.
fn inline(egraph: &EGraph, class: Id) -> Vec<Offer> {
    match &egraph[class].nodes[..] {
        [Way { value, how: How::Load(site), .. }]
            if egraph.analysis.obstacle(*value, site).is_none() =>
        {
            vec![(*value, How::Inline(site.clone()))]
        }
        _ => Vec::new(),
    }
}

/// A map kernel equals the kernel of a product or a row op that it depends on, carried on to it.
fn join(egraph: &EGraph, class: Id) -> Vec<Offer> {
    let maps = egraph[class].nodes.iter().filter(|way| way.how == How::Kernel(Site::Aligned));
    let hosts = |way: &Way| egraph.analysis.hosts[way.value.index()].clone();
    maps.flat_map(|way| hosts(way).into_iter().flatten().map(|site| (way.value, How::Kernel(site))))
        .collect()
}

/// A kernel for a value equals storing it from a kernel that computes it on the way.
fn beside(egraph: &EGraph, class: Id) -> Vec<Offer> {
    let kernel = egraph[class].nodes.iter().find(|way| matches!(way.how, How::Kernel(_)));
    kernel.map(|way| (way.value, How::Beside)).into_iter().collect()
}

impl Proposal<Way, Program> for Offer {
    fn add(self, egraph: &mut EGraph, _: Id) -> Option<Id> {
        add(egraph, self.0, self.1)
    }
}

/// Operands that are computed in a kernel start out as loads.
fn add(egraph: &mut EGraph, value: Value, how: How) -> Option<Id> {
    let Program { graph, stored, .. } = &egraph.analysis;
    let args = graph.node(value).args.clone();
    let operands = match &how {
        How::Given | How::Beside => Vec::new(),
        How::Alias => vec![stored[args[0].index()]],
        How::Load(_) => vec![stored[value.index()]],
        How::Kernel(site) | How::Inline(site) => {
            let uses = args.into_iter().zip(operand_sites(graph, value, site).ok()?);
            uses.map(|(arg, site)| add(egraph, arg, How::Load(site))).collect::<Option<_>>()?
        }
    };
    Some(egraph.add(Way { value, how, operands }))
}

/// With `fuse` off, each class has one node: the program with a kernel for each op.
pub(super) fn space(graph: &Graph, machine: &Machine, fuse: bool) -> EGraph {
    let copies = if machine.has_warpgroups() { Copies::of(graph) } else { Copies::default() };
    let mut egraph = EGraph::new(Program::of(graph, copies));
    for value in graph.values() {
        let how = match graph.node(value).op {
            Op::Input(_) | Op::Constant(_) => How::Given,
            Op::Reshape { .. } => How::Alias,
            Op::Result { .. } => How::Beside,
            _ => How::Kernel(own_site(graph, value)),
        };
        let class = add(&mut egraph, value, how).expect("every op can have a kernel of its own");
        egraph.analysis.stored.push(class);
    }
    let mut egraph = saturate(egraph, if fuse { RULES } else { &[] });
    egraph.analysis.stored =
        egraph.analysis.stored.iter().map(|&class| egraph.find(class)).collect();
    egraph
}
