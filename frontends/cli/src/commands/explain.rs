//! `opweld explain`

use anyhow::{Result, ensure};
use opweld::Explanation;

use super::load_uncalled;
use crate::args::Explain;
use crate::files::{extension, write_with};
use crate::page;
use crate::report::{self, say};
use crate::source::Source;

pub fn explain(args: &Explain) -> Result<()> {
    let (Source { graph, .. }, options, inputs) = load_uncalled(&args.graph, &args.build)?;
    let print = |explanation: &Explanation| match args.json {
        true => say(serde_json::to_string_pretty(explanation)?),
        false => say(explanation),
    };
    let inputs = inputs.as_ref().map(|inputs| &inputs.tensors[..]);
    let Some(path) = &args.html else {
        return print(&opweld::explain_call(&graph, &options, inputs)?);
    };

    // In `explain --html a.ow b.ow`, the slip would cost a graph.
    ensure!(
        !["ow", "json", "onnx", "owa"].contains(&&*extension(path)),
        "expected a page to write, such as report.html, but found {}",
        path.display()
    );
    let anatomy = opweld::anatomy(&graph, &options, inputs)?;
    let html = page::render(&anatomy);
    write_with(path, |file| file.write_all(html.as_bytes()))?;
    match args.json {
        true => print(&anatomy.explanation),
        false => say(format!("wrote {} ({})", path.display(), report::bytes(html.len() as u64))),
    }
}
