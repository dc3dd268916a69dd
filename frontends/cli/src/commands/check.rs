//! `opweld check`

use std::mem;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use opweld::{Audit, Departure, Graph, Options, PrecisionPlan, Target, Tensor};

use super::against::against_fp32;
use super::expect::against_outputs;
use super::say_if_random;
use crate::args::{Build, Call, Check};
use crate::compare::is_narrow;
use crate::engine::Engine;
use crate::golden::{Case, Fusion, Golden};
use crate::report::{counted, say};
use opweld_driver::files::extension;
use opweld_driver::inputs::Inputs;
use opweld_driver::source::Source;
use opweld_driver::tensors::{borrowed, named};

/// A golden that exists is always checked. Options that it does not cover, such as other sizes or
/// policies, add a check against the interpreter.
pub fn check(args: &Check) -> Result<()> {
    let path = &args.graph;
    let build = &args.call.build;
    if let Some(expected) = args.expected() {
        return conclude(path, against_outputs(path, expected, &args.call)?);
    }
    ensure!(
        extension(path) != "owa",
        "expected a graph to interpret, but {} is an artifact; check it with --inputs and --expect",
        path.display()
    );
    if args.bless {
        return conclude(path, bless(args)?.against_golden(args)?);
    }
    let stored = if Golden::exists(path) { Some(Subject::stored(path)?) } else { None };
    let own;
    let subject = match &stored {
        Some(stored) if !has_own_values(args) => stored,
        _ => {
            own = Subject::from_args(args)?;
            &own
        }
    };
    let calibration = subject.largest_inputs()?;
    let plan = plan(build, &subject.graph, &calibration)?;
    let is_covered = stored.is_some() && !has_own_values(args) && plan == PrecisionPlan::default();
    ensure!(
        is_covered || args.against.is_some() || !build.is_interpreted(),
        "--backend interp would compare the interpreter with itself; it needs a golden, {}, and \
         that golden's inputs",
        Golden::path(path).display()
    );

    let mut failures = 0;
    if let Some(stored) = &stored {
        failures += stored.against_golden(args)?;
    }
    if args.against.is_some() {
        failures += against_fp32(&subject.graph, &plan, &subject.calls()?, &args.call)?;
    } else if !is_covered {
        failures += subject.against_interpreter(&plan, args)?;
    }
    conclude(path, failures)
}

/// A golden's outputs belong to its own inputs, weights, sizes and gradients.
fn has_own_values(args: &Check) -> bool {
    let Build { inputs, weights, sizes, .. } = &args.call.build;
    inputs.is_some() || weights.is_some() || !sizes.is_empty() || !args.wrt.is_empty()
}

fn conclude(path: &Path, failures: usize) -> Result<()> {
    ensure!(failures == 0, "{}: {} failed", path.display(), counted(failures, "check", "checks"));
    Ok(())
}

/// Writes the golden and reads it back, so that this check is the one that later runs will make.
fn bless(args: &Check) -> Result<Subject> {
    let path = &args.graph;
    let golden_path = Golden::path(path);
    let fusion_path = Fusion::path(path);
    let origin = if args.replace_values { None } else { foreign_origin(path)? };
    if let Some(origin) = &origin
        && has_own_values(args)
    {
        bail!(
            "{} holds values from {origin}, which would be lost; to replace them with the \
             interpreter's, add --replace-values",
            golden_path.display()
        );
    }
    let keeps_inputs = Golden::exists(path) && !has_own_values(args);
    let subject = if keeps_inputs { Subject::stored(path)? } else { Subject::from_args(args)? };
    // Blessing allows no policy but fp32, so this only serves `--save-plan`.
    let build = &args.call.build;
    let calibration = subject.largest_inputs()?;
    let plan = plan(build, &subject.graph, &calibration)?;
    let fusion = Fusion::of(&subject.graph)?;
    if let Some(origin) = origin {
        fusion.write(path)?;
        say(format!(
            "wrote {}, and kept the values from {origin}; --replace-values would replace them",
            fusion_path.display()
        ))?;
        return Ok(subject);
    }
    subject.interpreted(&plan)?.write(path)?;
    fusion.write(path)?;
    say(format!("wrote {} and {}", golden_path.display(), fusion_path.display()))?;
    Ok(Subject { graph: subject.graph, golden: Golden::read(path)? })
}

/// Where the stored golden's values came from, if the interpreter cannot make them again.
fn foreign_origin(path: &Path) -> Result<Option<String>> {
    if !Golden::exists(path) {
        return Ok(None);
    }
    let golden = Golden::read(path).context("cannot tell what --bless would replace; delete it")?;
    Ok(if golden.is_interpreted() { None } else { Some(golden.origin) })
}

/// A graph, and the calls to check it on.
struct Subject {
    graph: Graph,
    /// Its cases have no outputs unless it was stored.
    golden: Golden,
}

impl Subject {
    fn stored(path: &Path) -> Result<Self> {
        let golden = Golden::read(path)?;
        let graph = golden.graph(path)?;
        Ok(Self { graph, golden })
    }

    fn from_args(Check { graph: path, wrt, call, .. }: &Check) -> Result<Self> {
        let (source, tensors) = call.build.source(path)?;
        let Source { graph, fixed, .. } = source.differentiated(wrt)?;
        let signature = graph.signature();
        let inputs = Inputs::new(&signature, call.build.inputs.as_deref().zip(tensors), &[])?;
        say_if_random(&inputs)?;
        let case = Case { inputs: named(signature.inputs(), inputs.tensors), outputs: Vec::new() };
        Ok(Self { graph, golden: Golden::interpreted(fixed, vec![case]) })
    }

    /// The inputs of each case, in the graph's order.
    fn calls(&self) -> Result<Vec<Vec<&Tensor>>> {
        let signature = self.graph.signature();
        let arranged = self.golden.cases.iter().map(|case| {
            let inputs = signature.arrange(&borrowed(&case.inputs))?;
            signature.bind(&inputs).map(|_| inputs)
        });
        let calls: Result<_, _> = arranged.collect();
        calls.context("the golden's inputs do not fit (delete it, or pass --inputs and --bless)")
    }

    /// What policies are calibrated on, and kernels tuned on.
    fn largest_inputs(&self) -> Result<Inputs> {
        let count = |inputs: &Vec<&Tensor>| inputs.iter().map(|input| input.count()).sum::<usize>();
        let largest = self.calls()?.into_iter().max_by_key(count).unwrap_or_default();
        Ok(Inputs { tensors: largest.into_iter().cloned().collect(), notice: None })
    }

    /// The same inputs, with what the interpreter makes of them.
    fn interpreted(&self, plan: &PrecisionPlan) -> Result<Golden> {
        let interpret = |case: &Case| Case::interpreted(&self.graph, plan, case.inputs.clone());
        let cases = self.golden.cases.iter().map(interpret).try_collect()?;
        Ok(Golden::interpreted(self.golden.fixed.clone(), cases))
    }

    /// Like the other checks, it gives the number of failures.
    fn against_golden(&self, args: &Check) -> Result<usize> {
        let Self { graph, golden } = self;
        let path = &args.graph;
        let build = &args.call.build;
        say(format!("against {}, from {}", Golden::path(path).display(), golden.origin))?;
        if build.is_interpreted() {
            return check_values(&Engine::Interpreted(graph.clone()), golden, None);
        }
        let plan = PrecisionPlan::default();
        let mut failures = self.check_targets(golden, &plan, args.kernels, &args.call)?;
        if !build.no_fuse && Fusion::path(path).symlink_metadata().is_ok() {
            failures += check_fusion(path, graph, golden)?;
        }
        Ok(failures)
    }

    fn against_interpreter(&self, plan: &PrecisionPlan, args: &Check) -> Result<usize> {
        let expected = self.interpreted(plan)?;
        say("against the interpreter")?;
        // Against the interpreter, a graph that rounds has only a loose bound as a whole.
        let checks_kernels = args.kernels || is_narrow(&opweld::rounded(&self.graph, plan)?);
        self.check_targets(&expected, plan, checks_kernels, &args.call)
    }

    fn check_targets(
        &self,
        expected: &Golden,
        plan: &PrecisionPlan,
        checks_kernels: bool,
        call: &Call,
    ) -> Result<usize> {
        let graph = &self.graph;
        let mut failures = 0;
        for options in options_by_target(plan, &self.largest_inputs()?, call)? {
            let engine = Engine::compile(graph, &options)?.with_threads(call.threads);
            let kernels = Kernels { graph, options: &options, is_always: checks_kernels };
            failures += check_values(&engine, expected, Some(kernels))?;
        }
        Ok(failures)
    }
}

/// One for each target, since an artifact for several would run only the fastest.
fn options_by_target(
    plan: &PrecisionPlan,
    inputs: &Inputs,
    Call { threads, build }: &Call,
) -> Result<Vec<Options>> {
    let mut settings = build.settings(*threads)?;
    let mut targets = mem::take(&mut settings.targets);
    if targets.is_empty() {
        targets.push(Target::host());
    }
    let options = |target| {
        let options = settings.options().target(target).precision(plan.clone());
        settings.tuned(options, Some(inputs))
    };
    Ok(targets.into_iter().unique().map(options).collect())
}

fn check_values(engine: &Engine, golden: &Golden, kernels: Option<Kernels>) -> Result<usize> {
    let mut failures = 0;
    for (number, case) in golden.cases.iter().enumerate() {
        let title = match golden.cases.len() {
            1 => engine.to_string(),
            _ => format!("{engine}, case {number}"),
        };
        let context = || format!("the check on {title}");
        let verdicts = case.judge(engine).with_context(context)?;
        say(format!("{title}\n  {}", verdicts.iter().format("\n  ")))?;
        let failed = verdicts.iter().filter(|verdict| !verdict.passed).count();
        failures += match kernels.filter(|kernels| kernels.is_always || failed > 0) {
            Some(kernels) => failed.max(kernels.check(case, failed > 0).with_context(context)?),
            None => failed,
        };
    }
    Ok(failures)
}

/// The check of each kernel by itself.
#[derive(Clone, Copy)]
struct Kernels<'a> {
    graph: &'a Graph,
    options: &'a Options,
    /// Whether it is made even if the outputs are right.
    is_always: bool,
}

impl Kernels<'_> {
    /// Gives the number of failures.
    fn check(self, case: &Case, are_outputs_wrong: bool) -> Result<usize> {
        let inputs = self.graph.signature().arrange(&borrowed(&case.inputs))?;
        let departure = match opweld::audit(self.graph, self.options, &inputs)? {
            Audit::Departs(departure) => *departure,
            Audit::Agrees(count) => {
                let kernels = counted(count, "kernel", "kernels");
                say(format!("  ok    {kernels}, each alone on the interpreter's values"))?;
                if are_outputs_wrong {
                    say("        so the reference is out of date, the graph magnifies rounding \
                         errors, or a rewrite is at fault (try --no-fuse)")?;
                }
                return Ok(0);
            }
        };
        let Departure { number, launch, kernel, difference } = departure;
        say(format!(
            "  FAIL  launch {number} ({kernel}) is the first to depart from the interpreter\n        \
             computes: {}\n        fuses: {}\n        {difference}",
            launch.computes.join(", "),
            launch.ops.join(", "),
        ))?;
        Ok(1)
    }
}

fn check_fusion(path: &Path, graph: &Graph, golden: &Golden) -> Result<usize> {
    let file = Fusion::path(path);
    match Fusion::read(path)?.difference(&Fusion::of(graph)?) {
        None => say(format!("fusion\n  ok    as in {}", file.display())).map(|()| 0),
        Some(diff) if golden.is_fusion_outdated => {
            let advice = "another release of opweld blessed it; pass --bless to renew it";
            say(format!("fusion\n  note  not as in {}: {advice}\n{diff}", file.display()))
                .map(|()| 0)
        }
        Some(diff) => {
            say(format!("fusion\n  FAIL  not as in {}\n{diff}", file.display())).map(|()| 1)
        }
    }
}

fn plan(build: &Build, graph: &Graph, calibration: &Inputs) -> Result<PrecisionPlan> {
    let settings = build.settings(None)?;
    opweld_driver::policies::plan(&settings, graph, &settings.options(), Some(calibration))
}
