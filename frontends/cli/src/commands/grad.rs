//! `opweld grad`

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use opweld::Port;

use crate::args::Grad;
use crate::report::say;
use opweld_driver::files::{extension, is_device, is_same, write_with};

pub fn grad(args: &Grad) -> Result<()> {
    let path = &args.out;
    ensure!(
        is_device(path) || ["ow", "json"].contains(&&*extension(path)),
        "expected an .ow or .json file to write, but found {}",
        path.display()
    );
    ensure!(
        !is_same(path, &args.graph),
        "{} is the graph itself; write its gradient to another file",
        path.display()
    );
    let forward = args.build().prepare(&args.graph)?.graph;
    let graph = opweld::differentiate(&forward, &args.wrt.iter().map(String::as_str).collect_vec())
        .with_context(|| format!("cannot differentiate {}", args.graph.display()))?;
    let text = if extension(path) == "json" { graph.to_json() } else { graph.to_string() };
    write_with(path, |file| writeln!(file, "{}", text.trim_end()))?;
    if is_device(path) {
        return Ok(());
    }

    let signature = graph.signature();
    let names = |ports: &[Port]| ports.iter().map(|port| &port.name).join(", ");
    say(format!(
        "wrote {}, with the new inputs [{}] and outputs [{}]",
        path.display(),
        names(&signature.inputs()[forward.inputs().len()..]),
        names(&signature.outputs()[forward.outputs().len()..]),
    ))
}
