//! `opweld bench`

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use opweld::{LaunchProfile, Module, Tensor};
use serde_json::json;

use super::say_if_random;
use crate::args::Bench;
use crate::engine::Engine;
use crate::report::Column::{Left, Right};
use crate::report::{self, counted, milliseconds, say, table};

pub fn bench(args: &Bench) -> Result<()> {
    let (engine, mut inputs) = Engine::from_args(&args.graph, &args.call)?;
    let engine = match (engine, args.split_for) {
        (Engine::Compiled(module), Some(threads)) => {
            Engine::Compiled(module.split_for(threads.get()).into())
        }
        (engine, _) => engine,
    };
    for tensor in &mut inputs.tensors {
        *tensor = aligned(tensor)?;
    }
    let tensors = inputs.refs();
    let mut outputs = Vec::new();
    let mut call = || {
        let started = Instant::now();
        engine.run_into(&tensors, &mut outputs).map(|()| started.elapsed())
    };
    // The warm-up and the profile each take a quarter of the time that whole calls do.
    repeat(args.seconds / 4, &mut call)?;
    let mut times = repeat(args.seconds, &mut call)?;
    let median = median(&mut times);
    let launches = match &engine {
        Engine::Compiled(module) => profile(module, &tensors, &mut outputs, args.seconds / 4)?,
        Engine::Interpreted(_) => Vec::new(),
    };

    if args.json {
        return say(format_args!(
            "{:#}",
            json!({
                "median_ms": milliseconds(median),
                "min_ms": milliseconds(times[0]),
                "calls": times.len(),
                "target": engine.to_string(),
                "threads": engine.threads(),
                "random_inputs": inputs.notice.is_some(),
                "launches": launches.iter().map(launch_object).collect_vec(),
                "kinds": totals(&launches).iter().map(total_object).collect_vec(),
            })
        ));
    }
    say_if_random(&inputs)?;
    if !launches.is_empty() {
        say(launch_table(&launches))?;
        say(format!("\n{}", total_table(&totals(&launches))))?;
    }
    say(format!(
        "median {} a call (fastest {}) over {} calls, {} on {engine}",
        report::time(median),
        report::time(times[0]),
        times.len(),
        counted(engine.threads(), "thread", "threads"),
    ))
}

/// A copy that starts on a cache line, as a framework's tensor would and one in a file may not.
fn aligned(tensor: &Tensor) -> Result<Tensor> {
    Ok(Tensor::filled(tensor.dtype(), tensor.shape(), |data| data.copy_from_slice(tensor.bytes()))?)
}

fn repeat<T>(duration: Duration, mut measure: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    const FEWEST: usize = 3;
    const MOST: usize = 1_000_000;
    let started = Instant::now();
    let mut samples = Vec::new();
    while samples.len() < FEWEST || (started.elapsed() < duration && samples.len() < MOST) {
        samples.push(measure()?);
    }
    Ok(samples)
}

/// Leaves `times` sorted.
fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

/// What a launch took, and what the cost model expected.
struct Timed {
    launch: LaunchProfile,
    estimated_ms: f64,
}

/// The launches of a call, each with its median time.
fn profile(
    module: &Module,
    inputs: &[&Tensor],
    outputs: &mut Vec<Tensor>,
    duration: Duration,
) -> Result<Vec<Timed>> {
    let mut launches = Vec::new();
    let calls = repeat(duration, || {
        launches = module.profile(inputs, outputs)?;
        Ok(launches.iter().map(|launch| launch.time).collect_vec())
    })?;
    for (index, launch) in launches.iter_mut().enumerate() {
        launch.time = median(&mut calls.iter().map(|times| times[index]).collect_vec());
    }
    let timed = |launch| Timed {
        estimated_ms: opweld::estimated_ms(module.target(), module.threads(), &launch),
        launch,
    };
    Ok(launches.into_iter().map(timed).collect())
}

/// GFLOP/s and GB/s.
fn rates(launch: &LaunchProfile) -> [f64; 2] {
    [launch.flops, launch.bytes].map(|work| work / launch.time.as_nanos().max(1) as f64)
}

fn launch_object(Timed { launch, estimated_ms }: &Timed) -> serde_json::Value {
    let [arithmetic, traffic] = rates(launch);
    json!({
        "name": launch.name,
        "kind": launch.kind,
        "median_ms": milliseconds(launch.time),
        "estimated_ms": estimated_ms,
        "tiles": launch.tiles,
        "flops": launch.flops,
        "bytes": launch.bytes,
        "gflop_per_s": arithmetic,
        "gb_per_s": traffic,
    })
}

fn launch_table(launches: &[Timed]) -> String {
    let total: Duration = launches.iter().map(|timed| timed.launch.time).sum();
    let rows = launches.iter().enumerate().map(|(number, Timed { launch, estimated_ms })| {
        let [arithmetic, traffic] = rates(launch).map(|rate| format!("{rate:.1}"));
        let share = format!("{:.1}%", 100.0 * launch.time.div_duration_f64(total));
        let time = report::time(launch.time);
        [
            number.to_string(),
            launch.kind.clone(),
            time,
            report::time(Duration::try_from_secs_f64(estimated_ms / 1e3).unwrap_or_default()),
            launch.tiles.to_string(),
            share,
            arithmetic,
            traffic,
            launch.name.clone(),
        ]
    });
    let columns = [
        Right("launch"),
        Left("kind"),
        Right("time"),
        Right("estimate"),
        Right("tiles"),
        Right("share"),
        Right("GFLOP/s"),
        Right("GB/s"),
        Left("name"),
    ];
    table(columns, rows)
}

/// All the launches of one kind.
struct Total {
    count: usize,
    sum: LaunchProfile,
}

/// The longest first.
fn totals(launches: &[Timed]) -> Vec<Total> {
    let mut totals: Vec<Total> = Vec::new();
    for Timed { launch, .. } in launches {
        let Some(Total { count, sum }) = totals.iter_mut().find(|own| own.sum.kind == launch.kind)
        else {
            totals.push(Total { count: 1, sum: launch.clone() });
            continue;
        };
        *count += 1;
        sum.time += launch.time;
        sum.flops += launch.flops;
        sum.bytes += launch.bytes;
    }
    totals.sort_by_key(|total| Reverse(total.sum.time));
    totals
}

fn total_object(Total { count, sum }: &Total) -> serde_json::Value {
    json!({ "kind": sum.kind, "launches": count, "median_ms": milliseconds(sum.time) })
}

fn total_table(totals: &[Total]) -> String {
    let whole: Duration = totals.iter().map(|total| total.sum.time).sum();
    let rows = totals.iter().map(|Total { count, sum }| {
        let [arithmetic, traffic] = rates(sum).map(|rate| format!("{rate:.1}"));
        let share = format!("{:.1}%", 100.0 * sum.time.div_duration_f64(whole));
        [sum.kind.clone(), count.to_string(), report::time(sum.time), share, arithmetic, traffic]
    });
    table(
        [
            Left("kind"),
            Right("launches"),
            Right("time"),
            Right("share"),
            Right("GFLOP/s"),
            Right("GB/s"),
        ],
        rows,
    )
}
