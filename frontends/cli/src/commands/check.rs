//! `opweld check`

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use opweld::{Audit, Departure, Graph, Options, PrecisionPlan, Target};

use super::against::against_fp32;
use super::say_if_random;
use crate::args::{Build, Call, Check};
use crate::compare::is_narrow;
use crate::engine::Engine;
use crate::golden::{Case, Fusion, Golden};
use crate::inputs::Inputs;
use crate::report::{counted, say};
use crate::source::Source;
use crate::tensors::{Named, borrowed, named};

pub fn check(Check { graph: path, bless, against, kernels, wrt, call }: &Check) -> Result<()> {
    let build = &call.build;
    // A golden's outputs belong to its own inputs, weights, sizes and gradients.
    let has_own_values = build.inputs.is_some()
        || build.weights.is_some()
        || !build.sizes.is_empty()
        || !wrt.is_empty();
    let is_stored = Golden::path(path).exists() && !has_own_values;
    let (graph, mut golden) = if is_stored { stored(path)? } else { uncomputed(path, build, wrt)? };
    let signature = graph.signature();
    let arranged = golden.cases.iter().map(|case| {
        let inputs = signature.arrange(&borrowed(&case.inputs))?;
        signature.bind(&inputs).map(|_| inputs)
    });
    let calls: Vec<_> = arranged
        .try_collect()
        .context("cannot keep the golden's inputs (delete it, or pass --inputs)")?;
    let largest =
        calls.iter().max_by_key(|inputs| inputs.iter().map(|input| input.count()).sum::<usize>());
    let calibration =
        Inputs { tensors: largest.into_iter().flatten().copied().cloned().collect(), notice: None };
    let plan = build.policies.plan(&graph, &build.options(), Some(&calibration))?;
    if against.is_some() {
        return conclude(path, against_fp32(&graph, &plan, &calls, call)?);
    }

    // Under other policies, a golden has only its inputs to give.
    let is_golden = (is_stored || *bless) && plan == PrecisionPlan::default();
    ensure!(
        is_golden || !build.is_interpreted(),
        "--backend interp would compare the interpreter with itself; it needs a golden, {}, and \
         that golden's inputs",
        Golden::path(path).display()
    );
    if *bless || !is_golden {
        golden = interpreted(&graph, &plan, golden)?;
    }
    if *bless {
        golden = blessed(path, &graph, &golden)?;
    }
    match is_golden {
        true => say(format!("against {}, from {}", Golden::path(path).display(), golden.origin))?,
        false => say("against the interpreter")?,
    }

    let mut failures = 0;
    if build.is_interpreted() {
        failures += check_values(&Engine::Interpreted(graph.clone()), &golden, None)?;
    } else {
        // Against the interpreter, a graph that rounds has only a loose bound as a whole.
        let is_always = *kernels || !is_golden && is_narrow(&opweld::rounded(&graph, &plan)?);
        for options in options_by_target(&plan, &calibration, call) {
            let engine = Engine::compile(&graph, &options)?.with_threads(call.threads);
            let kernels = Kernels { graph: &graph, options: &options, is_always };
            failures += check_values(&engine, &golden, Some(kernels))?;
        }
    }
    if is_golden && !build.no_fuse && !build.is_interpreted() && Fusion::path(path).exists() {
        failures += check_fusion(path, &graph, &golden)?;
    }
    conclude(path, failures)
}

fn conclude(path: &Path, failures: usize) -> Result<()> {
    ensure!(failures == 0, "{}: {} failed", path.display(), counted(failures, "check", "checks"));
    Ok(())
}

fn stored(path: &Path) -> Result<(Graph, Golden)> {
    let golden = Golden::read(path)?;
    Ok((Source::load(path, golden.fixed.clone(), &mut Named::new())?.graph, golden))
}

/// A golden of one case, which has no outputs yet.
fn uncomputed(path: &Path, build: &Build, wrt: &[String]) -> Result<(Graph, Golden)> {
    let (source, tensors) = Source::from_args(path, build)?;
    let Source { graph, fixed } = source.differentiated(wrt)?;
    let signature = graph.signature();
    let inputs = Inputs::new(&signature, build.inputs.as_deref().zip(tensors), &[])?;
    say_if_random(&inputs)?;
    let case = Case { inputs: named(signature.inputs(), inputs.tensors), outputs: Vec::new() };
    Ok((graph, Golden::interpreted(fixed, vec![case])))
}

/// The golden's inputs, with what the graph now makes of them.
fn interpreted(
    graph: &Graph,
    plan: &PrecisionPlan,
    Golden { fixed, cases, .. }: Golden,
) -> Result<Golden> {
    let cases = cases.into_iter().map(|case| Case::interpreted(graph, plan, case.inputs));
    Ok(Golden::interpreted(fixed, cases.try_collect()?))
}

/// Writes the golden and reads it back, so that this check is the one that later runs will make.
fn blessed(path: &Path, graph: &Graph, golden: &Golden) -> Result<Golden> {
    let fusion = Fusion::of(graph)?;
    golden.write(path)?;
    fusion.write(path)?;
    say(format!("wrote {} and {}", Golden::path(path).display(), Fusion::path(path).display()))?;
    Golden::read(path)
}

/// One for each target, since an artifact for several would run only the fastest.
fn options_by_target(
    plan: &PrecisionPlan,
    inputs: &Inputs,
    Call { threads, build }: &Call,
) -> Vec<Options> {
    let host = build.targets.is_empty().then(Target::host);
    let options = |target| {
        let options = build.options_but_targets().target(target).precision(plan.clone());
        build.tuned(options, Some(inputs), *threads)
    };
    build.targets.iter().copied().unique().chain(host).map(options).collect()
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
