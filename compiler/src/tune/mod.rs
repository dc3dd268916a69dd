//! Times other schedules for each kernel, and keeps those that are clearly faster.
//!
//! Only a choice of knobs is remembered. Its code is found by what it is generated from, like any
//! other, so there is no state in which the winner is known and its code cannot be had.

mod auto;
mod bench;
mod descent;
mod drift;
pub(crate) mod ports;

use std::time::Instant;

use itertools::Itertools;
use opweld_codegen::Store;

use crate::assemble::cache::Entries;
use crate::error::Error;
use crate::options::Options;
use crate::options::Tuning;
use crate::schedule::{Choice, Knob, Scheduled};
pub use auto::choose_precision;
use bench::Bench;

/// A kernel with less than this share of the time is not worth tuning.
const LEAST_SHARE: f64 = 0.005;

/// The same kernels with the best schedules that were found. A target that this machine cannot run is
/// left as it is, unless that is true of all.
pub(crate) fn tune(scheduled: Scheduled, options: &Options) -> Result<Scheduled, Error> {
    let Some(tuning) = &options.tuning else { return Ok(scheduled) };
    let choices = match tuning.blind_turn {
        Some(steps) => {
            let turned = |(name, knob): (&&str, &Knob)| {
                (name.to_string(), knob.values[steps % knob.values.len()])
            };
            scheduled.knobs.iter().map(|knobs| knobs.iter().map(turned).collect()).collect()
        }
        None if scheduled.target.runs_here() => search(&scheduled, tuning, options)?,
        None if options.targets().iter().any(|target| target.runs_here()) => return Ok(scheduled),
        None => return Err(Error::CannotTune(scheduled.target)),
    };
    Ok(scheduled.again(&scheduled.fused, &choices)?)
}

fn search(scheduled: &Scheduled, tuning: &Tuning, options: &Options) -> Result<Vec<Choice>, Error> {
    let started = Instant::now();
    let bench = Bench::new(scheduled, tuning, options.cache.as_ref())?;
    let entries = options.cache.as_ref().map(Entries);
    let count = scheduled.schedules.len();
    let recipes = (0..count).map(|number| bench.recipe(number)).collect_vec();
    let stored =
        |recipe: &String| serde_json::from_slice::<Choice>(&entries.as_ref()?.get(recipe)?).ok();
    let known = recipes.iter().map(stored).collect_vec();
    let before = known.iter().map(|choice| choice.clone().unwrap_or_default()).collect_vec();
    if known.iter().all(Option::is_some) {
        return Ok(before);
    }

    let mut whole = bench.whole(&before)?;
    let times = bench.time_by_schedule(&mut whole)?;
    let least = LEAST_SHARE * times.iter().sum::<f64>();
    let (open, negligible): (Vec<_>, Vec<_>) = (0..count)
        .filter(|&number| known[number].is_none())
        .sorted_by(|&a, &b| times[b].total_cmp(&times[a]))
        .partition(|&number| times[number] > least && !scheduled.knobs[number].is_empty());
    let mut choices = before.clone();
    let mut settled = negligible;
    let report = |done| tuning.progress.iter().for_each(|progress| progress(done, open.len()));
    for (done, &number) in open.iter().enumerate() {
        report(done);
        // Each kernel may take its share of the time that is left.
        let share = times[number] / open[done..].iter().map(|&later| times[later]).sum::<f64>();
        let allowed = tuning.budget.saturating_sub(started.elapsed()).mul_f64(share.min(0.999));
        let begun = Instant::now();
        let mut judge = bench.judge(number);
        let outcome =
            descent::descend(&scheduled.knobs[number], &mut judge, &|| begun.elapsed() < allowed);
        if outcome.is_thorough {
            settled.push(number);
        }
        choices[number] = outcome.best;
    }
    report(open.len());

    // Alone, a kernel finds its operands in the caches, which the whole program may not let it.
    if choices != before && !bench::is_no_slower(&mut bench.whole(&choices)?, &mut whole) {
        choices = before;
    }
    for (entries, &number) in entries.iter().cartesian_product(&settled) {
        entries.put(&recipes[number], serde_json::json!(choices[number]).to_string().as_bytes());
    }
    Ok(choices)
}
