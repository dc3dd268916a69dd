use std::process::ExitCode;

fn main() -> ExitCode {
    opweld_cli::main()
}
