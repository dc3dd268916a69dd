//! Prints, as JSON, the median f32 FMA peak and read bandwidth.

use opweld_ceilings::Probe;

const SAMPLES: usize = 11;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut probe = Probe::new()?;
    let [flops, bytes] =
        [Probe::multiply_add, Probe::read].map(|rates| rates(&mut probe, SAMPLES)[SAMPLES / 2]);
    let name = probe.instructions();
    println!(r#"{{"instructions": "{name}", "gflop_per_s": {flops:.1}, "gb_per_s": {bytes:.1}}}"#);
    Ok(())
}
