//! Compiling as the command does, with its options and its messages, for the Python package.

use anyhow::{Result, anyhow, bail};
use clap::Parser;
use opweld::{Artifact, Graph};

use crate::args::Call;
pub use crate::files::read_text;
use crate::inputs::Inputs;
use crate::source::{Fixed, Origin, Source};
use crate::tensors::{Named, borrowed};

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Flags {
    #[command(flatten)]
    call: Call,
}

pub enum Built {
    Compiled(Artifact),
    Interpreted(Graph),
}

/// `weights` and `inputs` stand for the files of `--weights` and `--inputs`. Those of `inputs` whose
/// values decide shapes are taken out of it. `plan` is the text that `--plan` names, if it has been
/// read already.
pub fn build(
    origin: &Origin,
    flags: &[String],
    plan: Option<String>,
    weights: Named,
    inputs: &mut Named,
) -> Result<Built> {
    let Flags { mut call } = Flags::try_parse_from(flags).map_err(|error| {
        let text = error.to_string();
        anyhow!("{}", text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
    })?;
    if let Some(conflict) = call.needless_for_interpreter().or(call.build.policies.conflict(false))
    {
        bail!(conflict);
    }
    call.build.policies.plan_text = plan;
    let fixed = Fixed { sizes: call.build.sizes.clone(), weights, wrt: Vec::new() };
    let Source { graph, .. } = Source::read(origin, fixed, inputs)?;
    let is_measured = call.build.tune || call.build.policies.is_auto();
    let samples = (is_measured && !inputs.is_empty()).then(|| {
        let tensors = graph.signature().arrange(&borrowed(inputs))?.into_iter().cloned().collect();
        anyhow::Ok(Inputs { tensors, notice: None })
    });
    let (plan, options) =
        call.build.settled(&graph, samples.transpose()?.as_ref(), call.threads)?;
    Ok(match call.build.is_interpreted() {
        true => Built::Interpreted(opweld::rounded(&graph, &plan)?),
        false => Built::Compiled(opweld::compile_owned(graph, &options)?),
    })
}
