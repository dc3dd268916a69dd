//! The options that choose precision policies, and the plan that they come to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use itertools::Itertools;
use opweld::{Graph, OpKind, Options, Precision, PrecisionPlan};

use crate::files::{read_text, write_with};
use crate::inputs::Inputs;
use crate::progress::Progress;

#[derive(Args, Default)]
pub struct Policies {
    /// How the operands of contractions are rounded: fp32, tf32, bf32, fp8, mxfp8 or auto. Repeat it
    /// with KIND=POLICY for matmul, convolution or attention, and op:NAME=POLICY for one op
    /// [default: fp32]
    #[arg(long = "precision", value_name = "POLICY", value_parser = setting)]
    settings: Vec<Setting>,
    /// The relative L2 error from fp32 that each output may have, for auto and --against
    #[arg(long, value_name = "E", value_parser = tolerance, allow_hyphen_values = true)]
    pub tolerance: Option<f64>,
    /// Start from the policies in this precision plan
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// What that file held, if it was read earlier.
    #[arg(skip)]
    pub plan_text: Option<String>,
    /// Write the policies as a precision plan (JSON)
    #[arg(long, value_name = "FILE")]
    pub save_plan: Option<PathBuf>,
}

#[derive(Clone, PartialEq)]
enum Setting {
    Auto,
    All(Precision),
    Kind(OpKind, Precision),
    Op(String, Precision),
}

fn setting(text: &str) -> Result<Setting, String> {
    let Some((scope, policy)) = text.rsplit_once('=') else {
        return match text.eq_ignore_ascii_case("auto") {
            true => Ok(Setting::Auto),
            false => text.parse().map(Setting::All).map_err(|_| {
                format!("expected one of {}, or auto", Precision::ALL.iter().join(", "))
            }),
        };
    };
    let policy = policy.parse::<Precision>().map_err(|error| error.to_string())?;
    match (scope.strip_prefix("op:"), scope.parse()) {
        (Some(name), _) => Ok(Setting::Op(name.into(), policy)),
        (_, Ok(kind)) => Ok(Setting::Kind(kind, policy)),
        _ => Err(format!(
            "expected matmul, convolution, attention or op:NAME before `=`, but found `{scope}`"
        )),
    }
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|&number: &f64| number > 0.0 && number.is_finite());
    number.ok_or("expected a positive number, such as 1e-2")
}

impl Policies {
    pub fn is_auto(&self) -> bool {
        self.settings.contains(&Setting::Auto)
    }

    /// Whether they say nothing but fp32.
    pub fn is_plain(&self) -> bool {
        self.plan.is_none()
            && self.settings.iter().all(|setting| *setting == Setting::All(Precision::Fp32))
    }

    /// The first of these options that is given.
    pub fn option(&self) -> Option<&'static str> {
        let precision = (!self.settings.is_empty()).then_some("--precision");
        precision
            .or(self.plan.as_ref().map(|_| "--plan"))
            .or(self.save_plan.as_ref().map(|_| "--save-plan"))
    }

    /// `is_compared` if the command has a use of its own for a tolerance.
    pub fn conflict(&self, is_compared: bool) -> Option<String> {
        let for_all = self
            .settings
            .iter()
            .filter(|setting| matches!(setting, Setting::Auto | Setting::All(_)));
        let message = match (self.is_auto(), self.tolerance) {
            _ if for_all.count() > 1 => "--precision gives the whole graph two policies; keep one",
            (true, None) => "--precision auto needs --tolerance, such as --tolerance 1e-2",
            (false, Some(_)) if !is_compared => {
                "--tolerance serves --precision auto and check --against"
            }
            _ => return None,
        };
        Some(message.into())
    }

    /// Without `inputs`, a search measures on random ones.
    pub fn plan(
        &self,
        graph: &Graph,
        options: &Options,
        inputs: Option<&Inputs>,
    ) -> Result<PrecisionPlan> {
        let read = |path: &Path| {
            let text = self.plan_text.clone().map_or_else(|| read_text(path), Ok)?;
            PrecisionPlan::from_json(&text)
                .with_context(|| format!("cannot read {}", path.display()))
        };
        let start = self.plan.as_deref().map(read).transpose()?.unwrap_or_default();
        let is_broad = |setting: &Setting| !matches!(setting, Setting::Op(..));
        if start.ops().next().is_some() && self.settings.iter().any(is_broad) {
            eprintln!(
                "warning: the ops that the plan names keep their policies; change one with --precision op:NAME=POLICY"
            );
        }
        let mut plan = self.settings.iter().fold(start, |plan, setting| match setting {
            Setting::Auto => plan,
            Setting::All(precision) => plan.for_all(*precision),
            Setting::Kind(kind, precision) => plan.for_kind(*kind, *precision),
            Setting::Op(name, precision) => plan.for_op(name, *precision),
        });
        if let Some(tolerance) = self.tolerance.filter(|_| self.is_auto()) {
            let random = || Inputs::new(&graph.signature(), None, &[]);
            let inputs = inputs.cloned().map_or_else(random, Ok)?;
            plan = search(graph, &options.clone().precision(plan), &inputs, tolerance)?;
        } else if self.save_plan.is_some() && plan.ops().next().is_some() {
            // A plan that names an op which the graph lacks is not to be left behind.
            opweld::rounded(graph, &plan)?;
        }
        if let Some(path) = &self.save_plan {
            write_with(path, |file| writeln!(file, "{}", plan.to_json()))?;
        }
        Ok(plan)
    }
}

fn search(
    graph: &Graph,
    options: &Options,
    inputs: &Inputs,
    tolerance: f64,
) -> Result<PrecisionPlan> {
    if let Some(notice) = &inputs.notice {
        eprintln!("warning: calibrating on {notice}; pass real ones with --inputs");
    }
    let bar = Progress::new("choosing precision: run");
    let mut progress = |done, needed| bar.show(done, needed);
    let plan = opweld::choose_precision(graph, options, &inputs.refs(), tolerance, &mut progress);
    let plan = plan.context("cannot choose the precision")?;
    let chosen = tally(plan.ops().map(|(_, precision)| precision));
    let error = plan.measured_error().unwrap_or_default();
    eprintln!("contractions: {chosen}; error {error:.1e}, within {tolerance:.1e}");
    Ok(plan)
}

/// How many contractions are under each policy, as in "3 in fp32, 9 in bf32".
pub fn tally(policies: impl Iterator<Item = Precision>) -> String {
    let counts = policies.counts().into_iter().sorted();
    let text = counts.map(|(precision, count)| format!("{count} in {precision}")).join(", ");
    if text.is_empty() { "none".into() } else { text }
}
