//! Runs artifacts in the real runtime on CPUs that qemu emulates.

pub mod dots;
pub mod loading;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use opweld::{Artifact, DType, Target, Tensor};

const TRIPLE: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const QEMU: &str = "qemu-aarch64";
/// Plain Armv8.0, so that any later instruction would show.
const PLAIN_CPU: &str = "cortex-a53";
const CPU_WITH_DOTS: &str = "neoverse-n1";
const CPU_WITH_MATRICES: &str = "max";

/// Why `program` cannot be used, if it cannot.
fn absent(program: &str) -> Option<String> {
    let output = Command::new(program).arg("--version").output();
    if output.is_err() {
        Some(format!("{program} is missing; run scripts/install-emulation"))
    } else {
        None
    }
}

/// Why AArch64 code cannot be emulated here, if it cannot.
pub fn aarch64_obstacle() -> Option<&'static str> {
    static OBSTACLE: OnceLock<Option<String>> = OnceLock::new();
    let no_library = || {
        let query = ["--print", "target-libdir", "--target", TRIPLE];
        let folder = Command::new("rustc").args(query).output().map(|output| output.stdout);
        let exists = |folder: Vec<u8>| Path::new(String::from_utf8_lossy(&folder).trim()).exists();
        if !folder.is_ok_and(exists) {
            Some(format!("Rust has no library for {TRIPLE}; run scripts/install-emulation"))
        } else {
            None
        }
    };
    OBSTACLE.get_or_init(|| absent(QEMU).or_else(|| absent(LINKER)).or_else(no_library)).as_deref()
}

/// Makes one call on an emulated AArch64.
pub fn run_on_aarch64(artifact: &Artifact, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    static RUNNER: OnceLock<Result<PathBuf>> = OnceLock::new();
    let runner = RUNNER.get_or_init(build_runner).as_ref().map_err(|error| anyhow!("{error:#}"))?;

    let folder = tempfile::tempdir()?;
    let [path, call] = ["artifact.owa", "inputs.json"].map(|name| folder.path().join(name));
    artifact.save(&path)?;
    let inputs = inputs.iter().map(|tensor| (tensor.dtype(), tensor.shape(), tensor.bytes()));
    fs::write(&call, serde_json::to_vec(&inputs.collect_vec())?)?;
    let cpu = match artifact.targets().collect_vec()[..] {
        [Target::Aarch64I8mm] => CPU_WITH_MATRICES,
        [Target::Aarch64Dotprod] => CPU_WITH_DOTS,
        _ => PLAIN_CPU,
    };
    let mut qemu = Command::new(QEMU);
    let reply = stdout_of(qemu.args(["-cpu", cpu]).arg(runner).arg(path).stdin(File::open(call)?))?;

    type Encoded = (DType, Vec<usize>, Vec<u8>);
    let outputs: Vec<Encoded> = serde_json::from_str(&reply)?;
    let decode = |(dtype, shape, bytes): Encoded| Tensor::from_bytes(dtype, &shape, bytes);
    Ok(outputs.into_iter().map(decode).try_collect()?)
}

/// It is linked statically, so that qemu needs no libraries.
fn build_runner() -> Result<PathBuf> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulation");
    let messages = stdout_of(
        Command::new(env!("CARGO"))
            .args(["build", "--locked", "--package", "opweld-test-runner", "--test", "runner"])
            .args(["--target", TRIPLE, "--message-format", "json"])
            .arg("--target-dir")
            .arg(&folder)
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER)
            .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static"),
    )?;
    let messages: Vec<serde_json::Value> =
        messages.lines().map(serde_json::from_str).try_collect()?;
    let executable = messages.iter().find_map(|message| message["executable"].as_str());
    executable.map(PathBuf::from).ok_or_else(|| anyhow!("cargo built no runner"))
}

/// A failure's message has the exit status and stderr.
fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
