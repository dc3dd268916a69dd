//! `opweld explain`

use anyhow::Result;

use super::load_uncalled;
use crate::args::Explain;
use crate::report::say;

pub fn explain(args: &Explain) -> Result<()> {
    let (graph, options) = load_uncalled(&args.graph, &args.build)?;
    let explanation = opweld::explain(&graph, &options)?;
    if args.json { say(serde_json::to_string_pretty(&explanation)?) } else { say(explanation) }
}
