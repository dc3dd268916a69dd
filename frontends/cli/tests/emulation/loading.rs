//! Which of an artifact's targets each kind of CPU takes, and how it refuses the others and a GPU's.

use std::process::Command;

use anyhow::{Result, bail, ensure};
use libtest_mimic::{Completion, Trial};
use opweld::Target::{self, Aarch64, X86_64V3, X86_64V4};
use opweld::{Artifact, Graph, Options, Tensor};
use opweld_driver::tensors;

use super::{aarch64_obstacle, absent, run_on_aarch64, stdout_of};

const QEMU_X86: &str = "qemu-x86_64";

/// Enough rows for several threads to share.
const SHAPE: [usize; 2] = [300, 101];

#[derive(Debug, Clone, Copy)]
enum Cpu {
    Arm,
    /// AVX2, but no AVX-512.
    Haswell,
    /// No AVX.
    Nehalem,
}

/// What the error must say, or nothing if the artifact must run.
type Refusal = Option<&'static str>;

const CASES: [(Cpu, &[Target], Refusal); 6] = [
    (Cpu::Arm, Target::ALL, None),
    (Cpu::Arm, &[X86_64V3, X86_64V4], Some("cpu:x86-64-v4, and this CPU lacks the x86-64")),
    (Cpu::Haswell, Target::ALL, None),
    (Cpu::Haswell, &[X86_64V4], Some("cpu:x86-64-v4, and this CPU lacks avx512f")),
    (Cpu::Haswell, &[Aarch64], Some("cpu:aarch64, and this CPU lacks the AArch64")),
    (Cpu::Nehalem, &[Aarch64, X86_64V3], Some("cpu:x86-64-v3, and this CPU lacks avx2")),
];

pub fn trials() -> impl Iterator<Item = Trial> {
    let no_driver = Trial::ignorable_test("loading::no_driver", || {
        Ok(check_without_a_driver().map_err(|error| format!("{error:#}"))?)
    });
    let cpus = CASES.into_iter().map(|(cpu, targets, refusal)| {
        let verb = if refusal.is_some() { "refuses" } else { "runs" };
        Trial::ignorable_test(format!("loading::{cpu:?}::{verb}::{targets:?}"), move || {
            if let Some(reason) = cpu.obstacle() {
                return Ok(Completion::ignored_with(reason));
            }
            check(cpu, targets, refusal).map_err(|error| format!("{error:#}"))?;
            Ok(Completion::Completed)
        })
    });
    cpus.chain([no_driver])
}

fn check_without_a_driver() -> Result<Completion> {
    if !crate::HAS_GPUS {
        return Ok(Completion::ignored_with("this build serves no GPU"));
    }
    // SAFETY: this only looks for the driver.
    if unsafe { libloading::Library::new("libcuda.so.1") }.is_ok() {
        return Ok(Completion::ignored_with("this machine has a driver"));
    }
    let graph: Graph = "graph g(x: f32[n]) -> (y) { y = neg(x) }".parse()?;
    let artifact = opweld::compile(&graph, &Options::default().target(Target::Sm80))?;
    let folder = tempfile::tempdir()?;
    artifact.save(folder.path().join("g.owa"))?;
    // This process has the stand-in for a driver, so the command is asked.
    let mut command = Command::new(env!("CARGO_BIN_EXE_opweld"));
    let Err(error) = stdout_of(command.args(["run", "g.owa"]).current_dir(&folder)) else {
        bail!("it was not refused");
    };
    let message = error.to_string();
    ensure!(message.contains("libcuda") && message.contains("CPU target"), message);
    Ok(Completion::Completed)
}

fn check(cpu: Cpu, targets: &[Target], refusal: Refusal) -> Result<()> {
    let graph: Graph = "graph g(x: f32[m, n]) -> (y) { y = mul(x, 2) }".parse()?;
    let options = targets.iter().copied().fold(Options::default(), Options::target);
    let counting = |step: f32| {
        let values: Vec<_> = (0..SHAPE[0] * SHAPE[1]).map(|index| index as f32 * step).collect();
        Tensor::new(&SHAPE, &values)
    };
    match (cpu.run(&opweld::compile(&graph, &options)?, counting(1.0)?), refusal) {
        (result, None) => ensure!(result? == counting(2.0)?, "the result is wrong"),
        (Ok(_), Some(_)) => bail!("it was not refused"),
        (Err(error), Some(expected)) => {
            // The command wraps its messages, and a signal would have no exit status.
            let words: Vec<_> =
                error.to_string().replace('│', "").split_whitespace().map(String::from).collect();
            let message = words.join(" ");
            ensure!(message.starts_with("exit status: 1:") && message.contains(expected), message);
        }
    }
    Ok(())
}

impl Cpu {
    fn obstacle(self) -> Option<String> {
        match self {
            Self::Arm => aarch64_obstacle().map(String::from),
            _ if cfg!(target_arch = "x86_64") => absent(QEMU_X86),
            _ => Some("opweld was not built for x86-64".into()),
        }
    }

    fn run(self, artifact: &Artifact, x: Tensor) -> Result<Tensor> {
        if let Self::Arm = self {
            return Ok(run_on_aarch64(artifact, &[&x])?.remove(0));
        }
        let folder = tempfile::tempdir()?;
        artifact.save(folder.path().join("g.owa"))?;
        tensors::write(&folder.path().join("x.npy"), &vec![("x".into(), x)])?;
        stdout_of(
            Command::new(QEMU_X86)
                .args(["-cpu", &format!("{self:?}"), env!("CARGO_BIN_EXE_opweld")])
                .args(["run", "g.owa", "--inputs", "x.npy", "--out", "y.npy"])
                .current_dir(&folder)
                .env("NO_COLOR", "1"),
        )?;
        Ok(tensors::read(&folder.path().join("y.npy"))?.remove(0).1)
    }
}
