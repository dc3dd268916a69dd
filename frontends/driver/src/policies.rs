//! From the precision settings to a plan.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result};
use itertools::Itertools;
use opweld::{Graph, OpKind, Options, Precision, PrecisionPlan};

use crate::files::{read_text, write_with};
use crate::inputs::Inputs;
use crate::settings::Settings;

/// A precision policy, and the contractions that it is for.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Policy {
    /// Whatever is fastest within the tolerance, for those that no other policy names.
    Auto,
    All(Precision),
    Kind(OpKind, Precision),
    Op(String, Precision),
}

/// `auto`, `POLICY`, `KIND=POLICY` or `op:NAME=POLICY`.
impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let Some((scope, precision)) = text.rsplit_once('=') else {
            let expected = |error: opweld::UnknownPrecision| {
                format!(
                    "expected one of {}, or auto{}",
                    Precision::ALL.iter().join(", "),
                    error.hint()
                )
            };
            return text.parse().map(Self::All).map_err(expected);
        };
        let precision = precision.parse::<Precision>().map_err(|error| error.to_string())?;
        match (scope.strip_prefix("op:"), scope.parse()) {
            (Some(name), _) => Ok(Self::Op(name.into(), precision)),
            (_, Ok(kind)) => Ok(Self::Kind(kind, precision)),
            _ => Err(format!(
                "expected matmul, convolution, attention or op:NAME before `=`, but found `{scope}`"
            )),
        }
    }
}

pub fn read_plan(path: &Path) -> Result<PrecisionPlan> {
    PrecisionPlan::from_json(&read_text(path)?)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// The plan that the settings come to, which is saved if they ask for that. Without `inputs`, a search
/// measures on random ones.
pub fn plan(
    settings: &Settings,
    graph: &Graph,
    options: &Options,
    inputs: Option<&Inputs>,
) -> Result<PrecisionPlan> {
    let is_broad = |policy: &Policy| !matches!(policy, Policy::Op(..));
    if settings.plan.ops().next().is_some() && settings.precision.iter().any(is_broad) {
        settings.observer.notice(
            "warning: the ops that the plan names keep their policies; change one with --precision op:NAME=POLICY",
        );
    }
    let mut plan =
        settings.quantize.into_iter().fold(settings.plan.clone(), PrecisionPlan::quantize);
    for policy in &settings.precision {
        plan = match policy {
            Policy::Auto => plan,
            Policy::All(precision) => plan.for_all(*precision),
            Policy::Kind(kind, precision) => plan.for_kind(*kind, *precision),
            Policy::Op(name, precision) => plan.for_op(name, *precision),
        };
    }
    if let Some(tolerance) = settings.tolerance.filter(|_| settings.is_auto()) {
        let inputs = match inputs {
            Some(inputs) => inputs.clone(),
            None => Inputs::new(&graph.signature(), None, &[])?,
        };
        plan = search(settings, graph, &options.clone().precision(plan), &inputs, tolerance)?;
    } else if settings.save_plan.is_some() && plan.ops().next().is_some() {
        // A plan that names an op which the graph lacks is not to be left behind.
        opweld::rounded(graph, &plan)?;
    }
    if let Some(path) = &settings.save_plan {
        write_with(path, |file| writeln!(file, "{}", plan.to_json()))?;
    }
    Ok(plan)
}

fn search(
    settings: &Settings,
    graph: &Graph,
    options: &Options,
    inputs: &Inputs,
    tolerance: f64,
) -> Result<PrecisionPlan> {
    let observer = &settings.observer;
    if let Some(notice) = &inputs.notice {
        observer.notice(&format!("warning: calibrating on {notice}; pass real ones with --inputs"));
    }
    let mut progress = observer.progress("choosing precision: run");
    let plan = opweld::choose_precision(graph, options, &inputs.refs(), tolerance, &mut progress);
    let plan = plan.context("cannot choose the precision")?;
    let chosen = tally(plan.ops().map(|(_, precision)| precision));
    let error = plan.measured_error().unwrap_or_default();
    observer.notice(&format!("contractions: {chosen}; error {error:.1e}, within {tolerance:.1e}"));
    Ok(plan)
}

/// How many contractions are under each policy, as in "3 in fp32, 9 in bf32".
pub fn tally(policies: impl Iterator<Item = Precision>) -> String {
    let counts = policies.counts().into_iter().sorted();
    let text = counts.map(|(precision, count)| format!("{count} in {precision}")).join(", ");
    if text.is_empty() { "none".into() } else { text }
}
