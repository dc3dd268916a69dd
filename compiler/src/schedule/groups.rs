//! Schedules all the groups of a fused graph, once for each set that differ only in their data.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use itertools::Itertools;
use opweld_ir::kernel::{Dot, Kernel};
use opweld_ir::{Graph, GraphError, Node, Op, Type, Value};
use opweld_runtime::Target;
use opweld_runtime::plan::{CALL_NUMBER, PHASE, PRIVATE_CACHE, THREADS, UNALIGNED};
use rustc_hash::FxBuildHasher;

use super::cpu::is_packable;
use super::{Choice, FastMath, Knob, Knobs, Schedule, Skeleton, Stage, Task, schedule};
use crate::analysis::exact::Exact;
use crate::analysis::values::constant;
use crate::fuse::{Frame, Fused, Group};
use crate::target::Machine;

/// A fused graph with its kernels written.
pub(crate) struct Scheduled {
    pub fused: Fused,
    pub target: Target,
    pub machine: Machine,
    pub fast_math: FastMath,
    /// The sizes that kernels are passed.
    pub symbols: Vec<String>,
    /// One for each set of groups that differ only in their data, as the layers of a model do.
    pub schedules: Vec<Schedule>,
    pub schedule_of_group: Vec<usize>,
    /// What each schedule asked for.
    pub knobs: Vec<BTreeMap<&'static str, Knob>>,
}

/// All that a group's schedule depends on.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    nodes: Vec<(Op, Vec<Value>, Type)>,
    outputs: Vec<Value>,
    constants: Vec<bool>,
    exact: Vec<Exact>,
    frame: Option<Frame>,
}

impl Likeness {
    fn of(graph: &Graph, Group { body, operands, frame, .. }: &Group, machine: &Machine) -> Self {
        let nodes = || body.values().map(|value| body.node(value));
        let unnamed = |Node { op, args, ty, .. }: &Node| (op.clone(), args.clone(), ty.clone());
        let is_constant = |(position, &operand): (usize, &Value)| {
            constant(graph, operand).is_some_and(|tensor| is_packable(body, position, tensor))
        };
        let needs_formats = nodes().any(|node| node.op.is_contraction())
            && (machine.is_gpu() || nodes().any(|node| node.op.is_convolution()));
        let judged = operands.iter().filter(|_| needs_formats);
        Self {
            nodes: nodes().map(unnamed).collect(),
            outputs: body.outputs().iter().map(|(_, value)| *value).collect(),
            constants: operands.iter().enumerate().map(is_constant).collect(),
            exact: judged.map(|&operand| Exact::of(graph, operand)).collect(),
            frame: frame.clone(),
        }
    }
}

impl Scheduled {
    /// `choices` are for the schedules in order, as far as they go.
    pub fn new(
        fused: Fused,
        target: Target,
        machine: Machine,
        fast_math: FastMath,
        choices: &[Choice],
    ) -> Result<Self, GraphError> {
        let of_cpus = [UNALIGNED, PRIVATE_CACHE, PHASE].into_iter().filter(|_| !machine.is_gpu());
        let own = [THREADS].into_iter().chain(of_cpus);
        let own = own.chain(fused.graph.has_op(&|op| *op == Op::CallNumber).then_some(CALL_NUMBER));
        let symbols = fused.graph.symbols().chain(own).map(String::from).collect_vec();
        let mut likenesses = IndexSet::<_, FxBuildHasher>::default();
        let mut schedules = Vec::new();
        let mut schedule_of_group = Vec::new();
        let mut knobs = Vec::new();
        for group in &fused.groups {
            let (index, is_new) =
                likenesses.insert_full(Likeness::of(&fused.graph, group, &machine));
            schedule_of_group.push(index);
            if is_new {
                let Likeness { constants, exact, frame, .. } = &likenesses[index];
                let own = Knobs::new(choices.get(index).cloned().unwrap_or_default());
                let body = &group.body;
                let machine = &machine;
                let symbols = &symbols;
                let task =
                    Task { body, constants, exact, machine, fast_math, symbols, knobs: &own };
                schedules.push(named(schedule(task, frame.as_ref())?, index));
                knobs.push(own.into_asked());
            }
        }
        let target = least_for(&schedules, target);
        Ok(Self { fused, target, machine, fast_math, symbols, schedules, schedule_of_group, knobs })
    }

    /// Other groups, or the same with other choices, scheduled on the same terms.
    pub fn again(&self, fused: &Fused, choices: &[Choice]) -> Result<Self, GraphError> {
        Self::new(fused.clone(), self.target, self.machine, self.fast_math, choices)
    }

    pub fn kernels(&self) -> Vec<&Kernel> {
        self.schedules
            .iter()
            .flat_map(|schedule| &schedule.stages)
            .filter(|stage| stage.phase == 0)
            .map(|stage| &stage.kernel)
            .collect()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Group, &Schedule)> {
        self.fused
            .groups
            .iter()
            .zip(self.schedule_of_group.iter().map(|&index| &self.schedules[index]))
    }

    /// For each launch of a call: the number of its group, and the stages that sizes choose from.
    pub fn launches(&self) -> impl Iterator<Item = (usize, &[Stage])> {
        self.groups().enumerate().flat_map(|(number, (_, schedule))| {
            let launches = schedule.stages.chunk_by(|_, next| next.is_variant);
            launches.map(move |variants| (number, variants))
        })
    }
}

/// With each kernel named by its skeleton and the schedule's `index`, and apart from its variants.
fn named(mut schedule: Schedule, index: usize) -> Schedule {
    let mut kinds = Vec::new();
    for (number, Stage { skeleton, kernel, phase, .. }) in schedule.stages.iter_mut().enumerate() {
        if *phase != 0 {
            kernel.name = format!("{}_{index}", Skeleton::Contraction.name());
            continue;
        }
        let suffix = if kinds.contains(skeleton) { format!("_{number}") } else { String::new() };
        kernel.name = format!("{}_{index}{suffix}", skeleton.name());
        kinds.push(*skeleton);
    }
    schedule
}

/// Code that has no use for an extension is not to be refused for want of it.
fn least_for(schedules: &[Schedule], target: Target) -> Target {
    let stages = || schedules.iter().flat_map(|schedule| &schedule.stages);
    let has = |kind| stages().any(|stage| stage.kernel.has_dot(kind));
    match target {
        _ if target == target.plain() => target,
        Target::X86_64V4Bf16 if has(Dot::Pairs) => target,
        _ if has(Dot::ByteMatrices) => Target::Aarch64I8mm,
        _ if has(Dot::SignedBytes) => Target::Aarch64Dotprod,
        _ if has(Dot::Bytes) => Target::X86_64V4Vnni,
        _ => target.plain(),
    }
}
