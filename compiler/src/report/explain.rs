//! What was fused, what was not, and why, in the names of the source graph.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use opweld_ir::{Binary, Bindings, Graph, Node, Precision, Value};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::estimate::Estimate;
use super::ptxas::{self, Resources};
use crate::analysis::values::are_constant;
use crate::analysis::values::base;
use crate::error::Error;
use crate::fuse::{Fused, Group};
use crate::passes::precision::{OpKind, Policies, PrecisionPlan};
use crate::schedule::{Scheduled, Stage};
use opweld_ir::Op;
use rustc_hash::FxHashSet;

/// Prints as a report, and serialises as the object that `opweld explain --json` gives.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    pub graph: String,
    pub target: String,
    /// How many ops the source graph has, inputs and constants aside.
    pub ops: usize,
    /// How many different kernels the launches run.
    pub kernels: usize,
    pub launches: Vec<LaunchReport>,
    pub contractions: Vec<ContractionReport>,
    /// What the search for the precision plan measured for the whole program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured_error: Option<f64>,
}

/// An op that precision policies apply to.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ContractionReport {
    /// What a precision plan calls it.
    pub name: String,
    pub kind: OpKind,
    pub precision: Precision,
    /// The outputs' error with this op alone under a policy, for each that was measured.
    pub errors: BTreeMap<Precision, f64>,
}

/// One launch of a call.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct LaunchReport {
    /// `map`, `row`, `column`, `stencil`, `scan`, `scatter`, `argsort`, `contraction`, or `attention`; or
    /// for a launch that serves one of those, `pack`, `merge`, `partial`, `sort` or `copy`.
    pub kind: String,
    /// The branches and loops that it is in, outermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub within: Vec<String>,
    /// The values that it stores.
    pub results: Vec<String>,
    /// The names of the source graph's nodes that it stands for.
    pub ops: Vec<String>,
    /// What it computes once those are rewritten, views aside.
    pub computes: Vec<String>,
    /// The policy of its contraction, or else `fp32`.
    pub precision: String,
    /// The cost model's figure.
    pub estimated_ms: f64,
    /// The pieces that threads can share.
    pub tiles: usize,
    pub unfused: Vec<Boundary>,
    /// On a GPU, the kernels that the sizes of a call choose from.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu_kernels: Vec<GpuKernel>,
}

/// What a kernel asks of a GPU.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct GpuKernel {
    /// Its name in the PTX.
    pub name: String,
    /// For each block.
    pub threads: usize,
    pub shared_bytes: i64,
    /// Absent if ptxas is.
    #[serde(flatten)]
    pub resources: Option<Resources>,
}

/// A value that a launch reads from memory although an earlier launch computed it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Boundary {
    pub value: String,
    pub reason: String,
}

fn computed(graph: &Graph) -> impl DoubleEndedIterator<Item = &Node> {
    graph.values().map(|value| graph.node(value)).filter(|node| !node.op.is_given())
}

impl Explanation {
    pub(crate) fn of(
        source: &Graph,
        scheduled: &Scheduled,
        policies: Policies,
        plan: &PrecisionPlan,
        sizes: &Bindings,
    ) -> Result<Self, Error> {
        let effects = |name: &str| plan.measured.as_ref()?.effects.get(name).cloned();
        let contractions =
            policies.into_contractions(source)?.into_iter().map(|own| ContractionReport {
                name: own.name.clone(),
                kind: own.kind,
                precision: own.precision(),
                errors: effects(&own.name).unwrap_or_default(),
            });
        let contractions = contractions.collect_vec();
        let resources = ptxas::resources(scheduled)?;
        let gpu_kernel = |Stage { kernel, scratch, .. }: &Stage| {
            Some(GpuKernel {
                name: kernel.name.clone(),
                threads: kernel.block?.threads,
                shared_bytes: scratch.as_constant()?,
                resources: resources.get(&kernel.name).copied(),
            })
        };
        let policies = contractions.iter().rev().map(|own| (&*own.name, own.precision)).collect();
        let sources = sources(source, scheduled);
        let fused = &scheduled.fused;
        let name = |&value: &Value| fused.graph.node(value).name.to_string();
        let launch = |(number, variants): (usize, &[Stage])| {
            let group = &fused.groups[number];
            let skeleton = variants[0].skeleton;
            let estimate = Estimate::of(group, variants, sizes, &scheduled.machine);
            let mut report = LaunchReport {
                kind: skeleton.name().into(),
                within: Vec::new(),
                results: group.results.iter().map(name).collect(),
                ops: Vec::new(),
                computes: Vec::new(),
                precision: precision_of(&group.body, &policies).to_string(),
                estimated_ms: estimate.nanoseconds / 1e6,
                tiles: estimate.tiles,
                unfused: Vec::new(),
                gpu_kernels: variants.iter().filter_map(gpu_kernel).collect(),
            };
            if !skeleton.is_auxiliary() {
                let ops = computed(&group.body).map(|node| &node.op);
                let ops = ops.filter(|op| !op.is_view() && op.position() == 0);
                let boundary = |(value, reason): &(Value, String)| Boundary {
                    value: name(value),
                    reason: reason.clone(),
                };
                report.ops = sources[number].clone();
                report.computes = ops.map(|op| op.name().into()).collect();
                report.unfused = group.refusals.iter().map(boundary).collect();
            }
            report
        };
        let launches = scheduled.launches().map(launch).collect();
        let ops = computed(source).map(|node| &node.name).unique().count();
        Ok(Self {
            graph: source.name().into(),
            target: scheduled.target.to_string(),
            ops,
            kernels: scheduled.kernels().len(),
            launches,
            contractions,
            measured_error: plan.measured_error(),
        })
    }

    /// That of a graph's parts up to this one.
    pub(super) fn after(self, earlier: Option<Self>) -> Self {
        let Some(mut whole) = earlier else { return self };
        whole.ops += self.ops;
        whole.kernels += self.kernels;
        whole.launches.extend(self.launches);
        whole.contractions.extend(self.contractions);
        whole
    }
}

/// The policy of the kernel's contraction, which may have become a sum of products.
fn precision_of(body: &Graph, policies: &FxHashMap<&str, Precision>) -> Precision {
    let own = computed(body).find(|node| node.op.is_contraction());
    let terms = computed(body).filter(|node| own.is_none() && node.op == Binary::Mul.into());
    let policy = |node: &Node| policies.get(&*node.name).copied();
    own.into_iter().chain(terms).find_map(policy).unwrap_or(Precision::Fp32)
}

/// For each group, the names of the source's nodes that it stands for, in their order.
fn sources(source: &Graph, scheduled: &Scheduled) -> Vec<Vec<String>> {
    let owners = owners(source, scheduled);
    let groups = &scheduled.fused.groups;
    let mut sources = vec![Vec::new(); groups.len()];
    for name in computed(source).map(|node| &*node.name).unique() {
        for &number in owners.get(name).into_iter().flatten().dedup() {
            sources[number].push(name.to_owned());
        }
    }
    sources
}

/// For each name in the source, the groups that compute it. A node that a rewrite absorbed goes
/// with its first user.
fn owners<'a>(source: &'a Graph, scheduled: &'a Scheduled) -> FxHashMap<&'a str, Vec<usize>> {
    let mut owners = FxHashMap::<&str, Vec<usize>>::default();
    for (number, (group, _)) in scheduled.groups().enumerate() {
        for node in computed(&group.body) {
            owners.entry(&node.name).or_default().push(number);
        }
    }
    credit_merged_products(source, &scheduled.fused, &mut owners);
    let is_constant = are_constant(source);
    let mut inherited: Vec<Vec<usize>> = vec![Vec::new(); is_constant.len()];
    for value in source.values().rev().filter(|value| !is_constant[value.index()]) {
        let node = source.node(value);
        let groups = owners.entry(&node.name).or_insert_with(|| inherited[value.index()].clone());
        for arg in node.args.iter().filter(|_| !groups.is_empty()) {
            inherited[arg.index()] = groups[..1].to_vec();
        }
    }
    owners
}

/// A product that was merged with others has become a slice of their result. It goes with the group
/// that makes that, and not with those that read the slice.
fn credit_merged_products<'a>(
    source: &'a Graph,
    fused: &'a Fused,
    owners: &mut FxHashMap<&'a str, Vec<usize>>,
) {
    let products: FxHashSet<_> =
        computed(source).filter(|node| node.op == Op::Matmul).map(|node| &*node.name).collect();
    let graph = &fused.graph;
    for slice in computed(graph).filter(|node| matches!(node.op, Op::Slice { .. })) {
        let merged = graph.node(base(graph, slice.args[0]));
        if merged.op != Op::Matmul || !products.contains(&*slice.name) {
            continue;
        }
        let makes_it = |group: &Group| {
            computed(&group.body).any(|node| node.op == Op::Matmul && node.name == merged.name)
        };
        owners.insert(&slice.name, fused.groups.iter().positions(makes_it).collect());
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { graph, target, ops, kernels, launches, contractions, measured_error } = self;
        let counted = |count: usize, noun, plural| {
            format!("{count} {noun}{}", if count == 1 { "" } else { plural })
        };
        let ops = counted(*ops, "op", "s");
        let kernels = counted(*kernels, "kernel", "s");
        writeln!(
            f,
            "{graph}: {ops} in {} of {kernels}, for {target}",
            counted(launches.len(), "launch", "es")
        )?;
        for (number, launch) in launches.iter().enumerate() {
            write!(f, "\n{number:>3}  ")?;
            launch.write(f)?;
        }
        let is_plain =
            |own: &ContractionReport| own.precision == Precision::Fp32 && own.errors.is_empty();
        if measured_error.is_none() && contractions.iter().all(is_plain) {
            return Ok(());
        }
        writeln!(f, "\nprecision")?;
        let width = contractions.iter().map(|own| own.name.len()).max().unwrap_or(0);
        for ContractionReport { name, kind, precision, errors } in contractions {
            let errors = errors
                .iter()
                .map(|(precision, error)| format!("{error:.1e} in {precision}"))
                .join(", ");
            let errors = if errors.is_empty() { errors } else { format!("error alone: {errors}") };
            let line = format!("     {name:width$}  {kind:11}  {precision:6}  {errors}");
            writeln!(f, "{}", line.trim_end())?;
        }
        measured_error
            .iter()
            .try_for_each(|error| writeln!(f, "     error of the whole program: {error:.1e}"))
    }
}

impl LaunchReport {
    fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, within, results, ops, computes, precision, unfused, gpu_kernels, .. } =
            self;
        let policy = if precision == "fp32" { String::new() } else { format!(" ({precision})") };
        writeln!(f, "{kind}{policy} -> {}", results.join(", "))?;
        for (label, items) in [("within", within), ("computes", computes), ("fuses", ops)] {
            if !items.is_empty() {
                writeln!(f, "     {label}: {}", items.join(", "))?;
            }
        }
        for GpuKernel { name, threads, shared_bytes, resources } in gpu_kernels {
            write!(f, "     {name}: {threads} threads, {shared_bytes} bytes shared")?;
            if let Some(Resources { registers, spilled_bytes }) = resources {
                write!(f, ", {registers} registers, {spilled_bytes} bytes spilled")?;
            }
            writeln!(f)?;
        }
        for Boundary { value, reason } in unfused {
            writeln!(f, "     not fused with {value}: {reason}")?;
        }
        Ok(())
    }
}
