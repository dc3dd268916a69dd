//! Finds a graph's contractions, and the policy of each. This is the one place that resolves them.

use itertools::Itertools;
use opweld_ir::{DType, Graph, Node, Op, Precision, Value, suggestion};
use opweld_runtime::Target;
use rustc_hash::FxHashMap;

use super::{OpKind, PrecisionError, PrecisionPlan};
use crate::Error;
use crate::fold::fold;
use crate::machine::Machine;
use crate::rewrite::recognise;
use crate::sealed::{cut_out, put_back};

/// What differentiation adds to the name of an op to name those of its gradient.
const GRADIENT: &str = ".grad";

pub(crate) struct Contractions {
    /// With its constants folded and its attention recognised, but no contraction lowered or merged.
    pub graph: Graph,
    pub all: Vec<Contraction>,
}

pub(crate) struct Contraction {
    pub value: Value,
    /// Its node's, with `#2` and so on if an earlier contraction has that too.
    pub name: String,
    pub kind: OpKind,
    /// The policy that is set for it or its kind, if any is.
    pub pinned: Option<Precision>,
    default: Precision,
}

impl Contraction {
    pub fn precision(&self) -> Precision {
        self.pinned.unwrap_or(self.default)
    }
}

impl Contractions {
    /// `None` if neither the graph nor the plan says anything but fp32, which spares the search.
    pub fn unless_plain(graph: &Graph, plan: &PrecisionPlan) -> Result<Option<Self>, Error> {
        let is_plain = *plan == PrecisionPlan::default()
            && graph.values().all(|value| graph.node(value).precision.is_none());
        (!is_plain).then(|| Self::of(graph, plan)).transpose()
    }

    /// `source` has no gradient marks.
    pub fn of(source: &Graph, plan: &PrecisionPlan) -> Result<Self, Error> {
        let (open, sealed) = cut_out(source, |node| is_sealed(source, node));
        // One target's costs, so that every target rounds the same graph.
        let recognised = recognise(&fold(&open)?, &Machine::of(Target::X86_64V4).costs)?;
        let graph = put_back(source, &fold(&recognised)?, &sealed);

        let (live, mut counts) = (graph.liveness(), FxHashMap::default());
        let found = graph
            .values()
            .filter(|&value| live[value.index()] && is_rounded(&graph, graph.node(value)));
        let kinds = forward_kinds(&graph);
        let contraction = |value| {
            let node = graph.node(value);
            let name = match counts.entry(&node.name).and_modify(|count| *count += 1).or_insert(1) {
                1 => node.name.to_string(),
                count => format!("{}#{count}", node.name),
            };
            let forward = node.name.split_once(GRADIENT).map(|(forward, _)| forward);
            let kind = forward
                .and_then(|forward| kinds.get(forward).copied())
                .unwrap_or(kind_of(&node.op));
            let named = plan.ops.get(&name).or_else(|| plan.ops.get(forward?));
            let pinned = named.copied().or(node.precision).or(plan.kinds.get(&kind).copied());
            Contraction { value, name, kind, pinned, default: plan.default }
        };
        let all = found.map(contraction).collect_vec();
        check_names(plan, &all)?;
        Ok(Self { graph, all })
    }
}

/// Ops that the passes would expand, or would take for equal although their policies differ.
fn is_sealed(graph: &Graph, node: &Node) -> bool {
    let is_column = |shape: &[_]| !matches!(shape, [.., _, columns] if *columns != 1);
    node.op.is_compound()
        || node.precision.is_some()
        || node.op == Op::Matmul && is_column(&graph.ty(node.args[1]).shape)
}

/// Policies leave f64 and integers alone, and products of constants, which are folded.
fn is_rounded(graph: &Graph, node: &Node) -> bool {
    node.op.is_contraction()
        && node.ty.dtype.widened() == DType::F32
        && !node.args.iter().all(|&arg| matches!(graph.node(arg).op, Op::Constant(_)))
}

fn kind_of(op: &Op) -> OpKind {
    match op {
        Op::Conv { .. } => OpKind::Convolution,
        Op::Attention { .. } => OpKind::Attention,
        _ => OpKind::Matmul,
    }
}

/// The kind of each name that a convolution or attention has. Where several nodes share a name, the
/// text form numbers all but the last, so each also answers to its name without a number.
fn forward_kinds(graph: &Graph) -> FxHashMap<&str, OpKind> {
    let nodes =
        || graph.values().map(|value| graph.node(value)).filter(|node| node.op.is_contraction());
    let stems = nodes().filter_map(|node| {
        let (stem, _) =
            node.name.rsplit_once('.').filter(|(_, number)| number.parse::<u32>().is_ok())?;
        Some((stem, kind_of(&node.op)))
    });
    stems.chain(nodes().map(|node| (&*node.name, kind_of(&node.op)))).collect()
}

fn check_names(plan: &PrecisionPlan, all: &[Contraction]) -> Result<(), PrecisionError> {
    const SHOWN: usize = 8;
    let names = all.iter().map(|contraction| contraction.name.as_str());
    let Some(name) = plan.ops.keys().find(|name| !names.clone().contains(name.as_str())) else {
        return Ok(());
    };
    let more = if all.len() > SHOWN { ", ..." } else { "" };
    let advice = format!(
        "it has [{}{more}]{}",
        names.clone().take(SHOWN).join(", "),
        suggestion(name, names)
    );
    Err(PrecisionError::UnknownOp { name: name.clone(), advice })
}
