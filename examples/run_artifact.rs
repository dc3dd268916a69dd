//! Runs the artifact that `compile_and_run` saves. It uses only `opweld-runtime`: no compiler, no
//! LLVM.
//!
//! `cargo run --example run_artifact -- classifier.owa`

use opweld_runtime::{Module, Tensor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: run_artifact classifier.owa")?;
    let module = Module::load(path)?.with_threads(2);

    // The second call writes over the first one's outputs, and so allocates nothing.
    let mut outputs = Vec::new();
    for row in [[4f32, 3.0, 2.0, 1.0], [1.0, 2.0, 3.0, 4.0]] {
        module.run_into(&[&Tensor::new(&[1, 4], &row)?], &mut outputs)?;
        println!("{row:?} -> {:.3?}", outputs[0].to_f64());
    }
    Ok(())
}
