//! Runs each golden in the repository's `tests/golden` on the interpreter and on every target, fused
//! and unfused, and compares its fusion. With `OPWELD_BLESS` set, the fusion is written instead.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Result, bail, ensure};
use itertools::iproduct;
use libtest_mimic::{Arguments, Completion, Trial};
use opweld::{Graph, Options, Target};
use opweld_cli::engine::Engine;
use opweld_cli::golden::{Fusion, Golden};
use opweld_cli::source::Source;

#[derive(Clone, Copy)]
enum Variant {
    Interpreted,
    Compiled { target: Target, fuse: bool },
    Fusion,
}

fn main() -> Result<ExitCode> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/golden").canonicalize()?;
    let mut graphs = Vec::new();
    for entry in fs::read_dir(folder)? {
        graphs.extend(Some(entry?.path()).filter(|path| path.extension() == Some("ow".as_ref())));
    }
    graphs.sort();

    let compiled = iproduct!(Target::ALL, [true, false]);
    let compiled = compiled.map(|(&target, fuse)| Variant::Compiled { target, fuse });
    let variants = [Variant::Interpreted, Variant::Fusion].into_iter().chain(compiled);
    let trials = iproduct!(graphs, variants).map(|(path, variant)| trial(path, variant));
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code())
}

fn trial(path: PathBuf, variant: Variant) -> Trial {
    let graph = path.file_stem().unwrap_or_default().display();
    let name = match variant {
        Variant::Interpreted => format!("{graph}::interp"),
        Variant::Compiled { target, fuse: true } => format!("{graph}::{target}::fused"),
        Variant::Compiled { target, fuse: false } => format!("{graph}::{target}::unfused"),
        Variant::Fusion => format!("{graph}::fusion"),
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
        Variant::Interpreted => check_values(&golden, &Engine::Interpreted(graph))?,
        Variant::Compiled { target, fuse } => {
            let options = Options::default().target(target).fuse(fuse);
            if !target.runs_here() {
                opweld::compile(&graph, &options)?;
                return Ok(Completion::ignored_with("compiled, but this CPU cannot run it"));
            }
            check_values(&golden, &Engine::compile(&graph, &options)?)?;
        }
        Variant::Fusion => check_fusion(path, &graph)?,
    }
    Ok(Completion::Completed)
}

fn check_values(golden: &Golden, engine: &Engine) -> Result<()> {
    let mut failures = Vec::new();
    for (number, case) in golden.cases.iter().enumerate() {
        let failed = case.judge(engine)?.into_iter().filter(|verdict| !verdict.passed);
        failures.extend(failed.map(|verdict| format!("case {number}: {verdict}")));
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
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
