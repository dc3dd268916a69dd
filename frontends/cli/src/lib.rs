//! The `opweld` command. `docs/cli.md` is its manual.
//!
//! This is a library only so that the tests and the Python package can share its code. Nothing in it is a stable API.

mod args;
mod commands;
pub mod compare;
mod conflicts;
pub mod engine;
pub mod golden;
mod page;
mod report;
mod request;
mod stages;

use std::ffi::OsString;
use std::process::ExitCode;

use args::{Cli, Command};
use stages::Stages;

/// Exits with 0 on success, 1 for bad input or a failed check, and 2 for bad usage.
pub fn main() -> ExitCode {
    if run(std::env::args_os()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Whether the command with these arguments, the program's name first, succeeds.
pub fn run(arguments: impl Iterator<Item = OsString>) -> bool {
    let Cli { verbose, command } = Cli::or_exit(arguments);
    let stages = Stages::watch(!command.searches());
    let result = match command {
        Command::Compile(args) => commands::compile(&args),
        Command::Run(args) => commands::run(&args),
        Command::Bench(args) => commands::bench(&args),
        Command::Check(args) => commands::check(&args),
        Command::Explain(args) => commands::explain(&args),
        Command::Grad(args) => commands::grad(&args),
        Command::Inspect(args) => commands::inspect(&args),
        Command::Cache { action } => commands::cache(action),
        Command::Completions { shell } => commands::completions(shell),
    };
    if verbose {
        eprintln!("{}", stages.table());
    }
    result.inspect_err(report::error).is_ok()
}
