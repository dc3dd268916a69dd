//! `runner ARTIFACT` makes one call. It reads the inputs from stdin as a JSON list of
//! `[dtype, shape, bytes]`, and writes the outputs to stdout likewise.

use std::error::Error;
use std::io;
use std::process::ExitCode;

use opweld_runtime::{DType, Module, Tensor};

fn main() -> ExitCode {
    call()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn call() -> Result<(), Box<dyn Error>> {
    let artifact = std::env::args_os().nth(1).ok_or("usage: runner ARTIFACT")?;
    let module = Module::load(artifact)?;
    let inputs: Vec<(DType, Vec<usize>, Vec<u8>)> =
        serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let inputs = inputs
        .into_iter()
        .map(|(dtype, shape, bytes)| Tensor::from_bytes(dtype, &shape, bytes))
        .collect::<Result<Vec<_>, _>>()?;
    let outputs = module.run(&inputs.iter().collect::<Vec<_>>())?;
    let outputs: Vec<_> =
        outputs.iter().map(|tensor| (tensor.dtype(), tensor.shape(), tensor.bytes())).collect();
    println!("{}", serde_json::to_string(&outputs)?);
    Ok(())
}
