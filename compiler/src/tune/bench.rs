//! Runs candidates through the runtime, as their users will, on whatever device their target has.

use std::num::NonZero;
use std::time::{Duration, Instant};

use itertools::Itertools;
use opweld_ir::{Bindings, DType, Graph, Op, Tensor, Type};
use opweld_runtime::plan::Manifest;
use opweld_runtime::{Artifact, Module};

use super::Tuning;
use super::drift::{Outputs, worst_error};
use super::ports::{binders, ports};
use crate::analysis::sizes::sizes_or_hints;
use crate::analysis::values::constant;
use crate::assemble::Blobs;
use crate::assemble::cache::Cache;
use crate::error::Error;
use crate::fuse::{Fused, Group};
use crate::schedule::{Choice, Scheduled};

/// Two programs take so many turns each, of at least this length.
const TURNS: usize = 9;
const TURN: Duration = Duration::from_millis(2);

/// A winner is this much faster in all turns but a few.
const LEAST_GAIN: f64 = 1.02;
const MOST_LOSSES: usize = 2;

pub(super) struct Bench<'a> {
    scheduled: &'a Scheduled,
    cache: Option<&'a Cache>,
    threads: usize,
    sizes: Bindings,
    inputs: Option<&'a [Tensor]>,
}

/// A program, ready to be timed.
pub(super) struct Runner {
    module: Module,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl<'a> Bench<'a> {
    pub fn new(
        scheduled: &'a Scheduled,
        tuning: &'a Tuning,
        cache: Option<&'a Cache>,
    ) -> Result<Self, Error> {
        let sizes = sizes_or_hints(&scheduled.fused.graph, tuning.inputs.as_deref())?;
        let threads = tuning
            .threads
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        Ok(Self { scheduled, cache, threads, sizes, inputs: tuning.inputs.as_deref() })
    }

    fn group(&self, schedule: usize) -> &'a Group {
        let first = self.scheduled.schedule_of_group.iter().position(|&own| own == schedule);
        &self.scheduled.fused.groups[first.expect("a schedule is some group's")]
    }

    /// All that the best choice for a schedule depends on.
    pub fn recipe(&self, schedule: usize) -> String {
        let Scheduled { fused, target, machine, schedules, knobs, .. } = self.scheduled;
        let sizes = fused.graph.symbols().map(|symbol| self.sizes.get(symbol)).collect_vec();
        let kernels = schedules[schedule].stages.iter().map(|stage| &stage.kernel).join("\n");
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus
            .lines()
            .filter(|line| line.starts_with("model") || line.starts_with("CPU part"))
            .unique()
            .join("\n");
        format!(
            "tuning {target} {} {} {sizes:?} {:?}\n{model}\n{kernels}",
            machine.backend, self.threads, knobs[schedule]
        )
    }

    fn runner(
        &self,
        scheduled: &Scheduled,
        ports: &Graph,
        inputs: Vec<Tensor>,
        cache: Option<&Cache>,
    ) -> Result<Runner, Error> {
        let mut blobs = Blobs::default();
        let programs = vec![scheduled.assemble(&mut blobs, cache)?];
        let manifest = Manifest::new("", ports.signature(), programs);
        let module = Module::new(Artifact::new(manifest, blobs))?.with_threads(self.threads);
        let outputs = module.run(&inputs.iter().collect_vec()).map_err(Error::Calibration)?;
        Ok(Runner { module, inputs, outputs })
    }

    fn samples(&self, graph: &Graph) -> Result<Vec<Tensor>, Error> {
        let mut rng = fastrand::Rng::with_seed(0);
        let signature = graph.signature();
        let sample = |(position, &input)| {
            let ty: &Type = graph.ty(input);
            let shape = self.sizes.shape(ty).map_err(Error::Calibration)?;
            // Zero is a valid index, and 127 an MX scale of one.
            let draw = |_| match ty.dtype {
                DType::Bool => 1.0,
                DType::U8 => 127.0,
                dtype if dtype.is_float() => rng.f64() * 2.0 - 1.0,
                _ if signature.is_divisor(position) => 1.0,
                _ => 0.0,
            };
            Ok(Tensor::from_f64(
                ty.dtype,
                &shape,
                &(0..shape.iter().product()).map(draw).collect_vec(),
            )?)
        };
        graph.inputs().iter().enumerate().map(sample).collect()
    }

    pub fn whole(&self, choices: &[Choice]) -> Result<Runner, Error> {
        let fused = &self.scheduled.fused;
        let inputs =
            self.inputs.map_or_else(|| self.samples(&fused.graph), |inputs| Ok(inputs.to_vec()))?;
        self.runner(&self.scheduled.again(fused, choices)?, &fused.graph, inputs, self.cache)
    }

    /// The seconds that the whole program spends in each schedule.
    pub fn time_by_schedule(&self, whole: &mut Runner) -> Result<Vec<f64>, Error> {
        let launches = whole
            .module
            .profile(&whole.inputs.iter().collect_vec(), &mut whole.outputs)
            .map_err(Error::Calibration)?;
        let groups = self.scheduled.fused.groups.iter().zip(&self.scheduled.schedule_of_group);
        let schedules =
            groups.map(|(group, &schedule)| (group.body.name(), schedule)).into_group_map();
        let mut times = vec![0.0; self.scheduled.schedules.len()];
        // Launches are known by name alone, which several groups may have.
        for launch in launches {
            let sharers = &schedules[&*launch.name];
            for &schedule in sharers.iter() {
                times[schedule] += launch.time.as_secs_f64() / sharers.len() as f64
            }
        }
        Ok(times)
    }

    /// A program of one group, and a graph with its signature.
    fn alone(&self, group: &Group) -> Result<(Fused, Graph), Error> {
        let source = &self.scheduled.fused.graph;
        let body = &group.body;
        let mut graph = binders(source);
        let mut passed = Vec::new();
        let mut values = Vec::new();
        for node in body.values().map(|value| body.node(value)) {
            let args = node.args.iter().map(|arg| values[arg.index()]).collect_vec();
            let weights = if let Op::Input(position) = node.op {
                constant(source, group.operands[position])
            } else {
                None
            };
            values.push(match weights {
                Some(weights) => graph.constant(weights.reshaped(&self.sizes.shape(&node.ty)?)?),
                None => graph.copy(node, &args),
            });
            if weights.is_none() && matches!(node.op, Op::Input(_)) {
                passed.push(&node.ty);
            }
        }
        for (name, result) in body.outputs() {
            graph.output(name, values[result.index()]);
        }
        let ports = ports(source, &self.sizes, passed, body)?;
        let operands = body.inputs().iter().map(|input| values[input.index()]).collect();
        let results = graph.outputs().iter().map(|(_, result)| *result).collect();
        Ok((Fused { graph, groups: vec![Group { operands, results, ..group.clone() }] }, ports))
    }

    /// What says whether one choice for a schedule beats another. One that cannot be run, or whose
    /// results are not the default's, beats none.
    pub fn judge(&self, schedule: usize) -> impl FnMut(&Choice, &Choice) -> bool {
        let setting = self
            .alone(self.group(schedule))
            .ok()
            .and_then(|(fused, ports)| Some((self.samples(&ports).ok()?, fused, ports)));
        let build = move |choice: &Choice, unlike: Option<&Scheduled>| {
            let (inputs, fused, ports) = setting.as_ref()?;
            let scheduled = self.scheduled.again(fused, std::slice::from_ref(choice)).ok()?;
            // At fixed sizes, many choices come to the same code.
            if unlike.is_some_and(|other| other.kernels() == scheduled.kernels()) {
                return None;
            }
            let runner = self.runner(&scheduled, ports, inputs.clone(), None).ok()?;
            Some((choice.clone(), scheduled, runner))
        };
        let mut holder = build(&Choice::new(), None);
        let expected = holder.as_ref().map(|(_, _, runner)| runner.results());
        move |challenger, incumbent| {
            if holder.as_ref().is_some_and(|(choice, ..)| choice != incumbent) {
                holder = build(incumbent, None);
            }
            let Some(((_, code, old), expected)) = holder.as_mut().zip(expected.as_ref()) else {
                return false;
            };
            let Some(mut new) = build(challenger, Some(code)) else { return false };
            let wins = worst_error(&new.2.results(), expected) <= old.tolerance()
                && wins_turns(&mut new.2, old, LEAST_GAIN, MOST_LOSSES);
            if wins {
                holder = Some(new);
            }
            wins
        }
    }
}

impl Runner {
    fn results(&self) -> Outputs {
        self.outputs.iter().map(Tensor::to_f64).collect()
    }

    /// What another order of summation can do to the narrowest result.
    fn tolerance(&self) -> f64 {
        if self.outputs.iter().any(|output| output.dtype().bytes() < 4) { 5e-3 } else { 1e-5 }
    }

    /// The seconds of the fastest call in a turn. Copies to a device do not count.
    fn turn(&mut self) -> f64 {
        let started = Instant::now();
        let inputs = self.inputs.iter().collect_vec();
        let mut fastest = f64::INFINITY;
        // The first call finds the caches as the other program left them.
        for call in 0.. {
            let Ok(launches) = self.module.profile(&inputs, &mut self.outputs) else { break };
            fastest = fastest.min(launches.iter().map(|launch| launch.time.as_secs_f64()).sum());
            if started.elapsed() > TURN * if call == 0 { 10 } else { 1 } {
                break;
            }
        }
        fastest
    }
}

/// Whether `new` is `gain` times as fast as `old` in all turns but `losses`.
fn wins_turns(new: &mut Runner, old: &mut Runner, gain: f64, losses: usize) -> bool {
    (0..TURNS).filter(|_| new.turn() * gain > old.turn()).nth(losses).is_none()
}

pub(super) fn is_no_slower(new: &mut Runner, old: &mut Runner) -> bool {
    wins_turns(new, old, 1.0, TURNS / 2)
}
