//! `opweld grad`

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use opweld::Port;

use super::load_uncalled;
use crate::args::Grad;
use crate::report::say;
use crate::tensors::{extension, write_with};

pub fn grad(args: &Grad) -> Result<()> {
    let path = &args.out;
    let is_device = path.metadata().is_ok_and(|found| !found.is_file());
    ensure!(
        is_device || ["ow", "json"].contains(&&*extension(path)),
        "expected an .ow or .json file to write, but found {}",
        path.display()
    );
    ensure!(
        path.canonicalize().map_or(true, |out| args.graph.canonicalize().ok() != Some(out)),
        "{} is the graph itself; write its gradient to another file",
        path.display()
    );
    let (forward, ..) = load_uncalled(&args.graph, &args.build())?;
    let graph = opweld::differentiate(&forward, &args.wrt.iter().map(String::as_str).collect_vec())
        .with_context(|| format!("cannot differentiate {}", args.graph.display()))?;
    let text = if extension(path) == "json" { graph.to_json() } else { graph.to_string() };
    write_with(path, |file| writeln!(file, "{}", text.trim_end()))?;
    if is_device {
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
