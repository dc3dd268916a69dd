//! Compares every norm and pad, forward and backward, with the machine's memory bandwidth.

mod cases;

use std::error::Error;
use std::time::Instant;

use clap::Parser;
use opweld::{Graph, Module, Options, Tensor, Type};
use opweld_ceilings::Probe;

use cases::Case;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A round takes the best of so many, of a case and of the limit alike.
const SAMPLES: usize = 2;

#[derive(Parser)]
struct Args {
    /// Only the cases whose names contain one of these
    names: Vec<String>,
    /// Each round times every direction of a case, and the machine's own limit
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// `cargo bench` passes it.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

/// One direction of a case, ready to run.
struct Contender {
    module: Module,
    inputs: Vec<Tensor>,
    /// The bytes of the inputs that some output depends on.
    read: usize,
    outputs: Vec<Tensor>,
    /// Of the limit, in each round.
    shares: Vec<f64>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut probe = Probe::new()?;
    println!("| Case | Limit, GB/s | Forward | Backward | Both |\n|---|--:|--:|--:|--:|");
    let is_wanted = |case: &Case| {
        args.names.is_empty() || args.names.iter().any(|name| case.name.contains(name))
    };
    for case in cases::all().into_iter().filter(is_wanted) {
        let forward: Graph = case.text.parse()?;
        let both =
            opweld::differentiate(&forward, &["x", "w", "b"][..forward.inputs().len().min(3)])?;
        let mut contenders =
            [Contender::new(&forward)?, Contender::new(&without_y(&both))?, Contender::new(&both)?];
        let mut limits = Vec::new();
        for _ in 0..args.rounds {
            // Other tenants move the limit from moment to moment, so it is taken next to each time.
            for contender in &mut contenders {
                let rate = contender.gb_per_s(&case)?;
                let limit = probe.read(SAMPLES)[SAMPLES - 1].max(probe.copy(SAMPLES)[SAMPLES - 1]);
                limits.push(limit);
                contender.shares.push(rate / limit);
            }
        }
        let shares =
            contenders.map(|contender| format!("{:.0}%", 100.0 * median(contender.shares)));
        println!("| {} | {:.0} | {} |", case.name, median(limits), shares.join(" | "));
    }
    Ok(())
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The gradients alone.
fn without_y(both: &Graph) -> Graph {
    let mut all = Graph::new(both.name());
    for node in both.values().map(|value| both.node(value)) {
        all.copy(node, &node.args);
    }
    for (name, value) in both.outputs().iter().skip(1) {
        all.output(name, *value);
    }
    all
}

impl Contender {
    fn new(graph: &Graph) -> Result<Self> {
        let inputs = graph
            .inputs()
            .iter()
            .map(|&input| random(graph.ty(input)))
            .collect::<Result<Vec<_>>>()?;
        let live = graph.liveness();
        let used = graph.inputs().iter().zip(&inputs).filter(|(input, _)| live[input.index()]);
        let read = used.map(|(_, tensor)| tensor.bytes().len()).sum();
        let module = Module::new(opweld::compile(graph, &Options::default())?)?;
        Ok(Self { module, inputs, read, outputs: Vec::new(), shares: Vec::new() })
    }

    fn gb_per_s(&mut self, case: &Case) -> Result<f64> {
        let inputs = self.inputs.iter().collect::<Vec<_>>();
        let mut best = 0f64;
        for _ in 0..SAMPLES {
            let started = Instant::now();
            self.module.run_into(&inputs, &mut self.outputs)?;
            let time = started.elapsed();
            let written: usize = self.outputs.iter().map(|tensor| tensor.bytes().len()).sum();
            let moved = self.read * (1 + usize::from(case.reads_twice)) + written;
            best = best.max(moved as f64 / time.as_nanos() as f64);
        }
        Ok(best)
    }
}

/// A stretch of random numbers, repeated.
fn random(ty: &Type) -> Result<Tensor> {
    const PERIOD: usize = 10_007;
    let mut rng = fastrand::Rng::with_seed(1);
    let values: Vec<_> = (0..PERIOD).map(|_| rng.f64() * 4.0 - 2.0).collect();
    let stretch = Tensor::from_f64(ty.dtype, &[PERIOD], &values)?;
    let shape = ty.static_shape().ok_or("a case has fixed sizes")?;
    Ok(Tensor::filled(ty.dtype, &shape, |bytes| {
        for part in bytes.chunks_mut(stretch.bytes().len()) {
            part.copy_from_slice(&stretch.bytes()[..part.len()]);
        }
    })?)
}
