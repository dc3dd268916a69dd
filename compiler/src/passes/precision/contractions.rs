//! Finds a graph's contractions, and the policy of each. This is the one place that resolves them.

use std::convert::Infallible;

use itertools::Itertools;
use opweld_ir::{DType, Graph, Node, Op, Precision, Value, suggestion, unique_names};
use opweld_runtime::Target;
use rustc_hash::{FxHashMap, FxHashSet};

use super::quantize::quantize_weights;
use super::{OpKind, PrecisionPlan, prepared};
use crate::analysis::values::{further_results, is_tiled};
use crate::error::Error;
use crate::error::PrecisionError;
use crate::passes::control::Part;
use crate::passes::fold::fold;
use crate::passes::rewrite::recognise;
use crate::passes::sealed::{cut_out, put_back};
use crate::target::Machine;

/// What differentiation adds to the name of an op to name those of its gradient.
const GRADIENT: &str = ".grad";

pub(crate) struct Contractions {
    /// With its constants folded and its attention recognised, but no contraction lowered or merged.
    pub graph: Graph,
    pub all: Vec<Contraction>,
}

#[derive(Clone)]
pub(crate) struct Contraction {
    pub value: Value,
    /// The one that the text form gives it, and so its alone.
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

    pub fn rounds(&self) -> bool {
        self.precision() != Precision::Fp32
    }
}

impl Contractions {
    /// `source` has been [`prepared`].
    pub fn of(source: &Graph, plan: &PrecisionPlan) -> Result<Self, Error> {
        let source = &named_apart(&source.without_filter_gradients()?);
        let nodes = source.values().map(|value| source.node(value));
        let copies =
            nodes.filter(|node| node.op.is_contraction()).counts_by(|node| (&node.op, &node.args));
        let is_repeated =
            |node: &Node| copies.get(&(&node.op, &node.args)).is_some_and(|&count| count > 1);
        let (open, sealed) = cut_out(source, |node| is_sealed(source, node) || is_repeated(node));
        // One target's costs, so that every target rounds the same graph.
        let recognised = recognise(&fold(open)?, &Machine::of(Target::X86_64V4).rates)?;
        let graph = quantize_weights(put_back(source, &fold(recognised)?, &sealed), plan)?;

        let live = graph.liveness();
        // They have the policy of their op's first result.
        let further: FxHashSet<_> = further_results(&graph).into_iter().flatten().collect();
        let found = graph
            .values()
            .filter(|value| !further.contains(value))
            .filter(|&value| live[value.index()] && is_rounded(&graph, graph.node(value)))
            .collect_vec();
        let kinds: FxHashMap<_, _> = found
            .iter()
            .map(|&value| graph.node(value))
            .map(|node| (&*node.name, kind_of(&node.op)))
            .collect();
        let named =
            named_policies(plan, found.iter().map(|&value| &*graph.node(value).name).collect())?;
        let contraction = |&value: &Value| {
            let node = graph.node(value);
            let lineage = || std::iter::successors(Some(&*node.name), |name| differentiated(name));
            let kind = lineage()
                .filter_map(|name| kinds.get(name).copied())
                .last()
                .unwrap_or(OpKind::Matmul);
            let pinned = lineage()
                .find_map(|name| named.get(name).copied())
                .or(node.precision)
                .or(plan.kinds.get(&kind).copied());
            Contraction { value, name: node.name.to_string(), kind, pinned, default: plan.default }
        };
        let all = found.iter().map(contraction).collect();
        Ok(Self { graph, all })
    }
}

/// `plan` for each of a graph's parts, with only the names that it has.
pub(crate) fn plans_of_parts(
    parts: &[Part],
    plan: &PrecisionPlan,
) -> Result<Vec<PrecisionPlan>, Error> {
    if plan.ops.is_empty() {
        return Ok(vec![plan.clone(); parts.len()]);
    }
    let mut names = Vec::new();
    for part in parts {
        let found = Contractions::of(&prepared(&part.graph, plan)?, &Default::default())?;
        names.push(found.all.into_iter().map(|own| own.name).collect_vec());
    }
    let named = named_policies(plan, names.iter().flatten().map(String::as_str).collect())?;
    let of_part = |names: &Vec<String>| {
        let ops = names.iter().filter_map(|name| Some((name.clone(), *named.get(&**name)?)));
        let mut own = plan.clone();
        own.ops = ops.collect();
        own
    };
    Ok(names.iter().map(of_part).collect())
}

/// With each contraction under the name that the text form gives it, which storing the graph keeps.
fn named_apart(source: &Graph) -> Graph {
    let names = unique_names(source);
    let Ok::<_, Infallible>(graph) = source.rebuild(|graph, value, args| {
        let mut node = source.node(value).clone();
        if node.op.is_contraction() {
            node.name = names[value.index()].as_str().into();
        }
        Ok(graph.copy(&node, args))
    });
    graph
}

/// A name without the number that tells it from others of its statement.
pub(super) fn unnumbered(name: &str) -> &str {
    name.rsplit_once('.')
        .filter(|(_, number)| number.parse::<u32>().is_ok())
        .map_or(name, |(stem, _)| stem)
}

/// The op whose gradient the op of this name is a part of.
fn differentiated(name: &str) -> Option<&str> {
    unnumbered(name).strip_suffix(GRADIENT)
}

/// Ops that the passes would expand, or would take for equal although their policies differ.
fn is_sealed(graph: &Graph, node: &Node) -> bool {
    node.op.is_compound()
        || node.op.is_convolution()
        || node.precision.is_some()
        || node.op == Op::Matmul && !is_tiled(graph, node)
}

/// Policies leave f64 and integers alone, and products of constants, which are folded.
fn is_rounded(graph: &Graph, node: &Node) -> bool {
    node.op.is_contraction()
        && node.ty.dtype.widened() == DType::F32
        && !node.args.iter().all(|&arg| matches!(graph.node(arg).op, Op::Constant(_)))
}

fn kind_of(op: &Op) -> OpKind {
    match op.plain() {
        Op::Conv { .. } | Op::ConvTranspose { .. } => OpKind::Convolution,
        Op::Attention { .. } | Op::AttentionGradient { .. } => OpKind::Attention,
        _ => OpKind::Matmul,
    }
}

/// The policies that the plan gives to contractions among `names`. An entry that is no contraction's
/// very name stands for those of its statement.
fn named_policies<'n>(
    plan: &PrecisionPlan,
    names: Vec<&'n str>,
) -> Result<FxHashMap<&'n str, Precision>, PrecisionError> {
    /// The most names that an error lists.
    const SHOWN: usize = 8;
    let (exact, stems): (FxHashSet<_>, FxHashSet<_>) =
        names.iter().map(|&name| (name, unnumbered(name))).unzip();
    if let Some(name) = plan
        .ops
        .keys()
        .find(|name| !exact.contains(name.as_str()) && !stems.contains(name.as_str()))
    {
        let more = if names.len() > SHOWN { ", ..." } else { "" };
        let shown = names.iter().take(SHOWN).join(", ");
        let hint = suggestion(name, names.iter().copied());
        return Err(PrecisionError::UnknownOp {
            name: name.clone(),
            advice: format!("it has [{shown}{more}]{hint}"),
        });
    }
    let policy = |name: &'n str| {
        let of_statement =
            || plan.ops.get(unnumbered(name)).filter(|_| !exact.contains(unnumbered(name)));
        Some((name, *plan.ops.get(name).or_else(of_statement)?))
    };
    Ok(names.iter().copied().filter_map(policy).collect())
}
