//! One module for each subcommand.

mod against;
mod bench;
mod cache;
mod check;
mod compile;
mod explain;
mod grad;
mod inspect;
mod run;

use anyhow::Result;

pub use bench::bench;
pub use cache::cache;
pub use check::check;
pub use compile::compile;
pub use explain::explain;
pub use grad::grad;
pub use inspect::inspect;
pub use run::run;

use crate::report::say;
use opweld_driver::inputs::Inputs;

fn say_if_random(inputs: &Inputs) -> Result<()> {
    inputs.notice.iter().try_for_each(|notice| say(format!("using {notice}")))
}
