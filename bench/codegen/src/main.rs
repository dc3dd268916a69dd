//! `codegen-race MODEL.onnx [ROUNDS]` times the step from kernel IR to linked machine code.
//!
//! The back ends take turns, so that a noisy machine slows them alike.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use opweld::{Backend, Options, Target, code_generator};
use rustix::time::{ClockId, clock_gettime};

const USAGE: &str = "usage: codegen-race MODEL.onnx [ROUNDS]";

/// The milliseconds of each round.
#[derive(Default)]
struct Times {
    /// Of all threads together.
    cpu: Vec<f64>,
    wall: Vec<f64>,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let model = arguments.next().context(USAGE)?;
    let rounds: usize = arguments.next().map_or(Ok(21), |text| text.parse()).context(USAGE)?;
    ensure!(rounds > 0, USAGE);

    let graph = opweld_onnx::load(model, &opweld_onnx::Options::default())?;
    let mut contenders = Vec::new();
    for &backend in Backend::AVAILABLE {
        let generate = code_generator(&graph, &Options::default().backend(backend))?;
        // This also warms the back end up.
        let bytes = generate()?;
        contenders.push((backend, generate, bytes, Times::default()));
    }
    for _ in 0..rounds {
        for (_, generate, _, times) in &mut contenders {
            let cpu = cpu_ms();
            let wall = Instant::now();
            generate()?;
            times.cpu.push(cpu_ms() - cpu);
            times.wall.push(wall.elapsed().as_secs_f64() * 1e3);
        }
    }

    println!("{}, medians of {rounds} rounds", Target::host());
    println!("back end     CPU ms  wall ms  code bytes  speed, by CPU time");
    let baseline = median(&contenders[0].3.cpu);
    for (backend, _, bytes, times) in &contenders {
        let cpu = median(&times.cpu);
        let wall = median(&times.wall);
        println!("{backend:<10} {cpu:>8.1} {wall:>8.1} {bytes:>11}  {:.1}x", baseline / cpu);
    }
    Ok(())
}

fn cpu_ms() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}
