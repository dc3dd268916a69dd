//! `opweld check --against`: what precision policies do to a model's outputs.

use std::fmt;

use anyhow::Result;
use itertools::{Itertools, izip};
use opweld::{Graph, Precision, PrecisionPlan, Tensor};

use crate::args::Call;
use crate::compare::relative_error;
use crate::engine::Engine;
use crate::report::say;
use opweld_driver::policies::tally;

/// Gives the number of outputs that have NaNs or infinities of their own, or are outside the tolerance.
pub(super) fn against_fp32(
    graph: &Graph,
    plan: &PrecisionPlan,
    calls: &[Vec<&Tensor>],
    call: &Call,
) -> Result<usize> {
    // Policies round alike on every target, so this machine can stand in for any.
    let mut settings = call.build.settings(call.threads)?;
    settings.targets.clear();
    let options = |plan: &PrecisionPlan| settings.options().precision(plan.clone());
    let contractions = opweld::explain(graph, &options(plan))?.contractions;
    let policies = tally(contractions.iter().map(|contraction| contraction.precision));
    say(format!("against fp32; contractions: {policies}"))?;

    let plain = contractions
        .iter()
        .fold(PrecisionPlan::default(), |plain, own| plain.for_op(&own.name, Precision::Fp32));
    let engine = |plan| -> Result<_> {
        if call.build.is_interpreted() {
            Ok(Engine::Interpreted(opweld::rounded(graph, plan)?))
        } else {
            Ok(Engine::compile(graph, &options(plan))?.with_threads(call.threads))
        }
    };
    let rounded = engine(plan)?;
    let exact = engine(&plain)?;
    let mut failures = 0;
    for inputs in calls {
        for ((name, _), found, expected) in
            izip!(graph.outputs(), rounded.run(inputs)?, exact.run(inputs)?)
        {
            let drift = Drift::of(&found, &expected);
            let tolerance = call.build.policies.tolerance;
            let passed =
                drift.broken == 0 && tolerance.is_none_or(|tolerance| drift.relative <= tolerance);
            let verdict = if !passed {
                "FAIL"
            } else if tolerance.is_some() {
                "ok"
            } else {
                ""
            };
            say(format!("  {verdict:<4}  {name} {found:?}: {drift}"))?;
            failures += usize::from(!passed);
        }
    }
    Ok(failures)
}

/// How far an output is from fp32's. Rows lie along its last axis.
struct Drift {
    relative: f64,
    /// The elements that are finite in only one of the two.
    broken: usize,
    rows: Vec<Row>,
    /// For integers, the share that are equal.
    equal: Option<f64>,
}

struct Row {
    cosine: f64,
    has_same_top: bool,
    divergence: f64,
}

impl Drift {
    fn of(found: &Tensor, expected: &Tensor) -> Self {
        let is_float = found.dtype().is_float();
        let width = found.shape().last().copied().unwrap_or(1);
        let found = found.to_f64();
        let expected = expected.to_f64();
        let rows = izip!(found.chunks(width.max(1)), expected.chunks(width.max(1)))
            .filter(|_| is_float && width > 1);
        let equal = izip!(&found, &expected).filter(|(a, b)| a == b).count();
        Self {
            relative: relative_error(&found, &expected),
            broken: izip!(&found, &expected)
                .filter(|(a, b)| a.is_finite() != b.is_finite())
                .count(),
            rows: rows.filter_map(|(found, expected)| Row::of(found, expected)).collect(),
            equal: (!is_float && !found.is_empty()).then(|| equal as f64 / found.len() as f64),
        }
    }
}

impl Row {
    /// Entries that are not finite, as masked logits are, are left out.
    fn of(found: &[f64], expected: &[f64]) -> Option<Self> {
        let finite = izip!(found, expected).filter(|(a, b)| a.is_finite() && b.is_finite());
        let (found, expected): (Vec<f64>, Vec<f64>) = finite.unzip();
        let dot = |a: &[f64], b: &[f64]| izip!(a, b).map(|(a, b)| a * b).sum::<f64>();
        let norms = (dot(&found, &found) * dot(&expected, &expected)).sqrt();
        let top = |row: &[f64]| row.iter().position_max_by(|a, b| a.total_cmp(b));
        let terms =
            izip!(log_softmax(&expected), log_softmax(&found)).map(|(p, q)| p.exp() * (p - q));
        Some(Self {
            cosine: if norms > 0.0 {
                dot(&found, &expected) / norms
            } else {
                f64::from(found == expected)
            },
            has_same_top: top(&found)? == top(&expected)?,
            divergence: terms.sum::<f64>().max(0.0),
        })
    }
}

fn log_softmax(row: &[f64]) -> impl Iterator<Item = f64> {
    let peak = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total = row.iter().map(|x| (x - peak).exp()).sum::<f64>().ln();
    row.iter().map(move |x| x - peak - total)
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "relative error {:.1e}", self.relative)?;
        if self.broken > 0 {
            write!(f, "; NaNs or infinities differ in {} elements", self.broken)?;
        }
        if let Some(equal) = self.equal {
            write!(f, "; {:.1}% equal", 100.0 * equal)?;
        }
        if self.rows.is_empty() {
            return Ok(());
        }
        let mean = |figure: fn(&Row) -> f64| {
            self.rows.iter().map(figure).sum::<f64>() / self.rows.len() as f64
        };
        let worst = self.rows.iter().map(|row| row.cosine).fold(1.0, f64::min);
        write!(
            f,
            "\n        cosine of rows: mean {:.6}, worst {worst:.6}",
            mean(|row| row.cosine)
        )?;
        write!(
            f,
            "\n        as logits: top-1 agreement {:.1}%, mean KL divergence {:.1e}",
            100.0 * mean(|row| f64::from(row.has_same_top)),
            mean(|row| row.divergence)
        )
    }
}
