//! Runs each golden in the repository's `tests/golden` on the interpreter and on every target and back
//! end, fused and unfused, and compares its fusion. With `OPWELD_BLESS` set, the fusion is written
//! instead. One that has a contraction also runs under every precision policy.

mod emulation;
mod ptxas;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Error, Result, bail, ensure};
use itertools::{Itertools, iproduct};
use libtest_mimic::{Arguments, Completion, Trial};
use opweld::{Artifact, Backend, Device, Graph, Module, Options, Precision, Target, Tensor};
use opweld_cli::compare::{Expected, Verdict};
use opweld_cli::engine::Engine;
use opweld_cli::golden::{Case, Fusion, Golden};
use opweld_driver::source::Source;
use opweld_stand_in::Gpu;

const HAS_GPUS: bool = cfg!(all(feature = "llvm", feature = "cuda"));

#[derive(Clone, Copy)]
enum Variant {
    Interpreted,
    Compiled { backend: Backend, target: Target, fuse: bool },
    Assembled(Target),
    Fusion,
    Rounded(Precision),
}

fn main() -> Result<ExitCode> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/golden").canonicalize()?;
    let mut graphs = Vec::new();
    for entry in fs::read_dir(folder)? {
        graphs.extend(Some(entry?.path()).filter(|path| path.extension() == Some("ow".as_ref())));
    }
    graphs.sort();

    let on_gpus = [(&Backend::Llvm, &Target::Sm90, true), (&Backend::Llvm, &Target::Sm80, false)];
    // Dot products change only products of bytes and bf16, which the trials of policies have.
    let cpus = Target::ALL.iter().filter(|target| target.plain() == **target);
    let compiled = iproduct!(Backend::AVAILABLE, cpus, [true, false])
        .chain(on_gpus.into_iter().filter(|_| HAS_GPUS));
    let compiled =
        compiled.map(|(&backend, &target, fuse)| Variant::Compiled { backend, target, fuse });
    let variants = [Variant::Interpreted, Variant::Fusion].into_iter().chain(compiled);
    let assembled = Target::CUDA.iter().filter(|_| cfg!(feature = "llvm"));
    let variants = variants.chain(assembled.copied().map(Variant::Assembled));
    let contracting =
        graphs.iter().filter(|path| mentions(path, &["matmul(", "conv(", "attention("])).cloned();
    // Only products differ there.
    let on_hopper = Variant::Compiled { backend: Backend::Llvm, target: Target::Sm90a, fuse: true };
    let on_hopper = iproduct!(contracting.clone().filter(|_| HAS_GPUS), [on_hopper]).collect_vec();
    let rounded = iproduct!(contracting, Precision::ALL[1..].iter().copied().map(Variant::Rounded))
        .collect_vec();
    // GPU targets differ only in what they have for FP8.
    let narrow =
        graphs.iter().filter(|path| HAS_GPUS && mentions(path, &["quantize(", "fp8", "f8e"]));
    let others = [Target::Sm80, Target::Sm89, Target::Sm100, Target::Sm120]
        .map(|target| Variant::Compiled { backend: Backend::Llvm, target, fuse: true });
    let narrow = iproduct!(narrow.cloned(), others).collect_vec();
    let trials = iproduct!(graphs, variants)
        .chain(rounded)
        .chain(narrow)
        .chain(on_hopper)
        .map(|(path, variant)| trial(path, variant));
    let trials = trials
        .chain(emulation::loading::trials())
        .chain(emulation::dots::trials())
        .chain(ptxas::trials());
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code())
}

fn mentions(path: &Path, words: &[&str]) -> bool {
    let text = fs::read_to_string(path).unwrap_or_default();
    words.iter().any(|word| text.contains(word))
}

fn trial(path: PathBuf, variant: Variant) -> Trial {
    let graph = path.file_stem().unwrap_or_default().display();
    let name = match variant {
        Variant::Interpreted => format!("{graph}::interp"),
        Variant::Compiled { backend, target, fuse } => {
            format!("{graph}::{backend}::{target}::{}", if fuse { "fused" } else { "unfused" })
        }
        Variant::Assembled(target) => format!("{graph}::ptxas::{target}"),
        Variant::Fusion => format!("{graph}::fusion"),
        Variant::Rounded(precision) => format!("{graph}::policy::{precision}"),
    };
    Trial::ignorable_test(name, move || {
        Ok(run(&path, variant).map_err(|error| format!("{error:#}"))?)
    })
}

fn run(path: &Path, variant: Variant) -> Result<Completion> {
    let golden = Golden::read(path)?;
    ensure!(
        golden.origin != Golden::INTERPRETER,
        "these goldens test the interpreter, so their values cannot come from it; run `make bless`"
    );
    let graph = Source::load(path, golden.fixed.clone(), &mut Vec::new())?.graph;
    match variant {
        Variant::Interpreted => {
            let engine = Engine::Interpreted(graph);
            check_values(&golden, |case| case.judge(&engine))
        }
        Variant::Compiled { backend, target, fuse } => {
            let options = Options::default().backend(backend).target(target).fuse(fuse);
            if let Some(capability) = target.capability() {
                return check_emulated(&golden, opweld::compile(&graph, &options)?, capability);
            }
            if !target.runs_here() {
                return check_foreign(&golden, &opweld::compile(&graph, &options)?, target);
            }
            let engine = Engine::compile(&graph, &options)?;
            check_values(&golden, |case| case.judge(&engine))
        }
        Variant::Assembled(target) => ptxas::check(&graph, target),
        Variant::Rounded(precision) => check_policy(&graph, golden, precision),
        Variant::Fusion => check_fusion(path, &graph).map(|()| Completion::Completed),
    }
}

/// On the golden's inputs, against the interpreter under the same policy.
fn check_policy(graph: &Graph, golden: Golden, precision: Precision) -> Result<Completion> {
    let cases = golden
        .cases
        .into_iter()
        .map(|case| Case::interpreted(graph, &precision.into(), case.inputs));
    let golden = Golden::interpreted(golden.fixed, cases.try_collect()?);
    let mut variants =
        vec![Options::default(), Options::default().backend(Backend::Cranelift).fuse(false)];
    if matches!(precision, Precision::Bf32 | Precision::Mxfp8) && Target::host() == Target::X86_64V3
    {
        variants.push(Options::default().schedules_of(Target::X86_64V4Bf16));
    }
    // The main policies each go to the first GPU that has an instruction for them.
    let gpu = match precision {
        Precision::Tf32 | Precision::Bf32 => Some(Target::Sm80),
        Precision::Fp8 => Some(Target::Sm89),
        Precision::Mxfp8 => Some(Target::Sm120),
        _ => None,
    };
    if let Some((gpu, capability)) = gpu.zip(gpu.and_then(Target::capability)).filter(|_| HAS_GPUS)
    {
        let options = Options::default().target(gpu).precision(precision);
        check_emulated(&golden, opweld::compile(graph, &options)?, capability).context(gpu)?;
    }
    if precision == Precision::Int8 && !Target::Aarch64Dotprod.runs_here() {
        let options = Options::default().target(Target::Aarch64Dotprod).precision(precision);
        check_foreign(&golden, &opweld::compile(graph, &options)?, Target::Aarch64Dotprod)?;
    }
    for options in variants {
        let engine = Engine::compile(graph, &options.precision(precision))?;
        check_values(&golden, |case| case.judge(&engine))?;
        check_values(&golden, |case| tightened(case).judge(&engine))?;
    }
    Ok(Completion::Completed)
}

/// Code that skipped a rounding would be as near to the unrounded result as any. These graphs are
/// shallow, so few roundings flip, and right code is much nearer to the interpreter than that is.
fn tightened(case: &Case) -> Case {
    let tighten = |output: &Expected| match output.unrounded {
        Some(_) => Expected {
            tolerance: (output.tolerance / 4.0).max(1e-5),
            unrounded: None,
            ..output.clone()
        },
        None => output.clone(),
    };
    Case { inputs: case.inputs.clone(), outputs: case.outputs.iter().map(tighten).collect() }
}

/// On an emulated GPU of its own.
fn check_emulated(golden: &Golden, artifact: Artifact, capability: u32) -> Result<Completion> {
    let module = Module::on(artifact, Device::Cuda(Gpu::new(capability).ordinal()))?;
    let call =
        |inputs: &[&Tensor]| opweld_stand_in::call(&module, inputs).map_err(Error::from_boxed);
    check_values(golden, |case| case.judge_call(module.signature(), call))
}

/// For a target that this CPU cannot run.
fn check_foreign(golden: &Golden, artifact: &Artifact, target: Target) -> Result<Completion> {
    let obstacle = match target.plain() {
        Target::Aarch64 => emulation::aarch64_obstacle(),
        _ => Some("this CPU cannot run it"),
    };
    if let Some(obstacle) = obstacle {
        return Ok(Completion::ignored_with(format!("compiled, but {obstacle}")));
    }
    let call = |inputs: &[&Tensor]| emulation::run_on_aarch64(artifact, inputs);
    check_values(golden, |case| case.judge_call(artifact.signature(), call))
}

fn check_values(
    golden: &Golden,
    judge: impl Fn(&Case) -> Result<Vec<Verdict>>,
) -> Result<Completion> {
    let mut failures = Vec::new();
    for (number, case) in golden.cases.iter().enumerate() {
        let failed = judge(case)?.into_iter().filter(|verdict| !verdict.passed);
        failures.extend(failed.map(|verdict| format!("case {number}: {verdict}")));
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(Completion::Completed)
}

fn check_fusion(path: &Path, graph: &Graph) -> Result<()> {
    let found = Fusion::of(graph)?;
    if env::var_os("OPWELD_BLESS").is_some() {
        return found.write(path);
    }
    match Fusion::read(path)?.difference(&found) {
        Some(diff) => bail!("{diff}If this is meant, run the tests with OPWELD_BLESS=1."),
        None => Ok(()),
    }
}
