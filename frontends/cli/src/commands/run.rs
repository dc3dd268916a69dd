//! `opweld run`

use std::time::Instant;

use anyhow::{Context, Result};
use itertools::Itertools;
use opweld::Tensor;

use super::say_if_random;
use crate::args::Run;
use crate::engine::Engine;
use crate::report::Column::{Left, Right};
use crate::report::{self, say, table};
use opweld_driver::tensors::{self, Format};

pub fn run(args: &Run) -> Result<()> {
    let (engine, inputs) = Engine::from_args(&args.graph, &args.call)?;
    let signature = engine.signature();
    if let Some(path) = &args.out {
        let admitted = Format::of(path)?.admits(signature.outputs());
        admitted.with_context(|| format!("cannot write {}", path.display()))?;
    }
    say_if_random(&inputs)?;

    let started = Instant::now();
    let outputs = tensors::named(signature.outputs(), engine.run(&inputs.refs())?);
    let time = report::time(started.elapsed());
    if let Some(path) = &args.out {
        return tensors::write(path, &outputs);
    }
    let columns = [
        Left("output"),
        Left("type"),
        Right("min"),
        Right("mean"),
        Right("max"),
        Right("NaNs"),
        Left("values"),
    ];
    say(table(columns, outputs.iter().map(|(name, tensor)| summary(name, tensor))))?;
    say(format!("ran once in {time} on {engine}"))
}

fn summary(name: &str, tensor: &Tensor) -> [String; 7] {
    const SHOWN: usize = 4;
    let mut least = f64::NAN;
    let mut most = f64::NAN;
    let mut sum = 0.0;
    let mut nans = 0;
    for value in values(tensor) {
        (least, most) = (least.min(value), most.max(value));
        if value.is_nan() { nans += 1 } else { sum += value }
    }
    let has_numbers = tensor.count() > nans;
    let mean = sum / (tensor.count() - nans) as f64;
    let [least, mean, most] =
        [least, mean, most].map(|value| if has_numbers { number(value) } else { "-".into() });
    let more = if tensor.count() > SHOWN { Some("...".into()) } else { None };
    let first = values(tensor).take(SHOWN).map(number).chain(more).join(", ");
    [name.into(), format!("{tensor:?}"), least, mean, most, nans.to_string(), first]
}

/// Widens a piece at a time, so that summarising a tensor takes no memory to speak of.
fn values(tensor: &Tensor) -> impl Iterator<Item = f64> {
    let dtype = tensor.dtype();
    tensor.bytes().chunks(4096 * dtype.bytes()).flat_map(move |piece| {
        let piece = Tensor::from_bytes(dtype, &[piece.len() / dtype.bytes()], piece.to_vec());
        piece.expect("a piece holds whole elements").to_f64()
    })
}

fn number(value: f64) -> String {
    match value.abs() {
        ..1e9 if value.fract() == 0.0 => format!("{value}"),
        1e-2..1e4 => format!("{value:.4}"),
        _ => format!("{value:.3e}"),
    }
}
