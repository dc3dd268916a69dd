//! Asks NVIDIA's assembler what each kernel takes. Nothing that is compiled depends on it.

use std::process::Command;
use std::{env, fs};

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::error::Error;
use crate::schedule::Scheduled;

/// What one thread of a GPU kernel takes, as ptxas reports it.
#[derive(Debug, Clone, Copy, Default, Serialize)]
#[non_exhaustive]
pub struct Resources {
    pub registers: u32,
    /// The bytes that it stores to memory for want of registers.
    pub spilled_bytes: u32,
}

/// By the kernels' names. It is empty without a ptxas that knows the target: `$OPWELD_PTXAS`, or
/// else the one on the path.
pub(crate) fn resources(scheduled: &Scheduled) -> Result<FxHashMap<String, Resources>, Error> {
    let ptxas = || Command::new(env::var_os("OPWELD_PTXAS").unwrap_or("ptxas".into()));
    if !scheduled.machine.is_gpu() || ptxas().arg("--version").output().is_err() {
        return Ok(FxHashMap::default());
    }
    let ptx = scheduled.ptx()?;
    let report = || {
        let architecture = ptx.lines().find_map(|line| line.strip_prefix(".target "))?;
        let folder = tempfile::tempdir().ok()?;
        let [source, object] =
            ["kernels.ptx", "kernels.cubin"].map(|name| folder.path().join(name));
        fs::write(&source, &ptx).ok()?;
        let output = ptxas()
            .args(["-v", "-arch", architecture, "-o"])
            .args([object, source])
            .output()
            .ok()?;
        Some(parse(&String::from_utf8_lossy(&output.stderr)))
    };
    Ok(report().unwrap_or_default())
}

fn parse(report: &str) -> FxHashMap<String, Resources> {
    let kernel = |section: &str| {
        let before =
            |words: &str| section.split_once(words)?.0.split_whitespace().last()?.parse().ok();
        let resources = Resources {
            registers: before(" registers")?,
            spilled_bytes: before(" bytes spill stores")?,
        };
        Some((section.split_once('\'')?.0.into(), resources))
    };
    report.split("Compiling entry function '").skip(1).filter_map(kernel).collect()
}
