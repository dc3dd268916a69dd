//! One module for each subcommand.

mod against;
mod bench;
mod cache;
mod check;
mod compile;
mod expect;
mod explain;
mod grad;
mod inspect;
mod run;

use anyhow::Result;
use clap::CommandFactory;

pub use bench::bench;
pub use cache::cache;
pub use check::check;
pub use compile::compile;
pub use explain::explain;
pub use grad::grad;
pub use inspect::inspect;
pub use run::run;

use crate::args::Cli;
use crate::report::say;
use opweld_driver::inputs::Inputs;

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "opweld", &mut script);
    say(String::from_utf8(script)?)
}

fn say_if_random(inputs: &Inputs) -> Result<()> {
    inputs.notice.iter().try_for_each(|notice| say(format!("using {notice}")))
}
