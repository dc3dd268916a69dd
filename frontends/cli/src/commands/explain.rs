//! `opweld explain`

use anyhow::{Result, ensure};
use opweld::Explanation;

use crate::args::Explain;
use crate::page;
use crate::report::{self, say};
use opweld_driver::files::{extension, write_with};

pub fn explain(args: &Explain) -> Result<()> {
    let prepared = args.build.prepare(&args.graph)?;
    let print = |explanation: &Explanation| {
        if args.json { say(serde_json::to_string_pretty(explanation)?) } else { say(explanation) }
    };
    let Some(path) = &args.html else {
        return print(&prepared.explain()?);
    };

    // In `explain --html a.ow b.ow`, the slip would cost a graph.
    ensure!(
        !["ow", "json", "onnx", "owa"].contains(&&*extension(path)),
        "expected a page to write, such as report.html, but found {}",
        path.display()
    );
    let samples = prepared.samples.as_ref().map(|samples| &samples.tensors[..]);
    let anatomy = opweld::anatomy(&prepared.graph, &prepared.options, samples)?;
    let html = page::render(&anatomy);
    write_with(path, |file| file.write_all(html.as_bytes()))?;
    if args.json {
        print(&anatomy.explanation)
    } else {
        say(format!("wrote {} ({})", path.display(), report::bytes(html.len() as u64)))
    }
}
