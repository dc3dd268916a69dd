//! `opweld compile`

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use itertools::Itertools;
use opweld::{Graph, Stage};

use super::inspect::summary;
use crate::args::{Compile, Emit};
use crate::report::{self, counted, say};
use opweld_driver::Prepared;
use opweld_driver::files::{extension, is_device, write_with};

pub fn compile(args: &Compile) -> Result<()> {
    match (args.emit, &args.out) {
        (Some(stage), None) => say(emit(args, stage)?),
        (Some(stage), Some(path)) => {
            let text = emit(args, stage)?;
            write_with(path, |file| writeln!(file, "{}", text.trim_end()))
        }
        (None, path) => save(args, path.as_ref().expect("clap requires --out without --emit")),
    }
}

fn emit(args: &Compile, stage: Emit) -> Result<String> {
    let Prepared { graph, options, .. } = args.build.prepare(&args.graph)?;
    let stage = match stage {
        Emit::Ir => return Ok(graph.to_string()),
        Emit::Json => return Ok(graph.to_json()),
        Emit::Fused => Stage::Fused,
        Emit::Kernel => Stage::Kernel,
        Emit::Llvm => Stage::Llvm,
        Emit::Clif => Stage::Clif,
        Emit::Ptx => Stage::Ptx,
        Emit::Asm => Stage::Assembly,
    };
    Ok(opweld::emit(&graph, &options, stage)?)
}

fn save(args: &Compile, path: &Path) -> Result<()> {
    // The other commands know an artifact by its name. This also keeps a slip from replacing the graph.
    ensure!(
        is_device(path) || extension(path) == "owa",
        "expected an .owa file to write, but found {}; for text, pass --emit",
        path.display()
    );
    let started = Instant::now();
    let Prepared { graph, options, onnx_nodes, .. } = args.build.prepare(&args.graph)?;
    let size = source_size(&graph, onnx_nodes);
    let artifact = opweld::compile_owned(graph, &options)?;
    let time = started.elapsed();
    artifact.save(path)?;

    say(format!(
        "{size} -> {}, compiled in {}; wrote {} ({})",
        summary(&artifact),
        report::time(time),
        path.display(),
        report::bytes(path.metadata().map_or(0, |file| file.len())),
    ))
}

/// An ONNX model's constants and shape arithmetic are nodes too, though none of them is an op.
fn source_size(graph: &Graph, onnx_nodes: Option<usize>) -> String {
    let ops = counted(op_count(graph), "op", "ops");
    match onnx_nodes {
        Some(nodes) => format!("{} -> {ops}", counted(nodes, "ONNX node", "ONNX nodes")),
        None => ops,
    }
}

/// Nodes that came from one op of the source share its name, and count once.
fn op_count(graph: &Graph) -> usize {
    let nodes = graph.values().map(|value| graph.node(value));
    let computed = nodes.filter(|node| !node.op.is_given());
    computed.unique_by(|node| &node.name).count()
}
