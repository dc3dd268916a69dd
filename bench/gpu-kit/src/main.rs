//! `gpu-kit RUNNER FOLDER` packs the kit. `docs/gpu-proof.md` says how it is used.

use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use opweld::{Graph, Options, Target};
use opweld_cli::golden::Golden;
use opweld_cli::source::{Fixed, Source};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

const MOST_BYTES: usize = 50_000_000;

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(Into::into).collect();
    let [runner, folder] = &arguments[..] else { bail!("usage: gpu-kit RUNNER FOLDER") };
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let runner = fs::read(runner).with_context(|| format!("cannot read {}", runner.display()))?;

    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let mut add = |name: String, bytes: Vec<u8>| -> Result<()> {
        archive.start_file(name, SimpleFileOptions::default())?;
        Ok(archive.write_all(&bytes)?)
    };
    for (name, path) in graphs(&here.join("../../tests/golden"))? {
        add(format!("goldens/{name}.owa"), artifact(&load(&path, Golden::read(&path)?.fixed)?)?)?;
        add(format!("goldens/{name}.safetensors"), fs::read(Golden::path(&path))?)?;
    }
    for (name, path) in graphs(&here.join("workloads"))? {
        let mut graph = load(&path, Fixed::default())?;
        if name.starts_with("grad_") {
            let wrt = graph.signature().inputs().iter().map(|port| port.name.clone()).collect();
            graph = load(&path, Fixed { wrt, ..Fixed::default() })?;
        }
        add(format!("workloads/{name}.owa"), artifact(&graph)?)?;
    }

    let files = [
        ("cases.zip", archive.finish()?.into_inner()),
        ("runner.so", runner),
        ("check.py", fs::read(here.join("check.py"))?),
    ];
    let size: usize = files.iter().map(|(_, bytes)| bytes.len()).sum();
    ensure!(size < MOST_BYTES, "expected a kit of under {MOST_BYTES} bytes, but it has {size}");
    fs::create_dir_all(folder)?;
    files.iter().try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes))?;
    println!("{}: {:.1} MB; run `python check.py` there", folder.display(), size as f64 / 1e6);
    Ok(())
}

/// Each graph's name and path, in order.
fn graphs(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut graphs = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        graphs.extend(
            name.to_string_lossy().strip_suffix(".ow").map(|name| (name.into(), entry.path())),
        );
    }
    graphs.sort();
    Ok(graphs)
}

fn load(path: &Path, fixed: Fixed) -> Result<Graph> {
    Ok(Source::load(path, fixed, &mut Vec::new())?.graph)
}

/// For every GPU.
fn artifact(graph: &Graph) -> Result<Vec<u8>> {
    let options = Target::CUDA.iter().copied().fold(Options::default(), Options::target);
    let artifact = opweld::compile(graph, &options).with_context(|| graph.name().to_owned())?;
    let mut bytes = Vec::new();
    artifact.write(&mut bytes)?;
    Ok(bytes)
}
