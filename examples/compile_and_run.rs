//! Compiles a graph once, and calls it at two sizes. Given a path, it saves the artifact there.
//!
//! `cargo run --example compile_and_run -- classifier.owa`

use opweld::{Graph, Module, Options, Tensor};

const CLASSIFIER: &str = "
graph classifier(x: f32[rows, 4], w: f32[4, 2]) -> (odds) {
  odds = softmax(matmul(rms_norm(x), w))
}";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let w = Tensor::new(&[4, 2], &[1f32, 0.0, 0.5, 0.0, 0.0, 0.5, 0.0, 1.0])?;
    let graph = CLASSIFIER.parse::<Graph>()?.with_constants(&[("w", &w)])?;
    let module = Module::new(opweld::compile(&graph, &Options::default())?)?;

    for rows in [1, 3] {
        let values: Vec<f32> = (0..4 * rows).map(|i| i as f32).collect();
        let outputs = module.run(&[&Tensor::new(&[rows, 4], &values)?])?;
        println!("{:?} = {:.3?}", outputs[0], outputs[0].to_f64());
    }
    if let Some(path) = std::env::args_os().nth(1) {
        module.artifact().save(path)?;
    }
    Ok(())
}
