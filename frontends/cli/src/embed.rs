//! Compiling as the command does, with its options and its messages, for the Python package.

use anyhow::{Result, anyhow, bail};
use clap::Parser;
use opweld::{Artifact, Graph, Op, Options, PrecisionPlan};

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

fn parse(flags: &[String]) -> Result<Call> {
    let Flags { call } = Flags::try_parse_from(flags).map_err(|error| {
        let text = error.to_string();
        anyhow!("{}", text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
    })?;
    Ok(call)
}

pub enum Built {
    Compiled(Artifact),
    Interpreted(Graph),
}

impl Built {
    fn new(graph: Graph, plan: &PrecisionPlan, options: &Options, call: &Call) -> Result<Self> {
        if call.build.is_interpreted() {
            return Ok(Self::Interpreted(opweld::rounded(&graph, plan)?));
        }
        Ok(Self::Compiled(opweld::compile_owned(graph, options)?))
    }
}

/// What was compiled, kept so that its gradients can be compiled in the same way.
#[derive(Clone)]
pub struct Primal {
    pub graph: Graph,
    pub plan: PrecisionPlan,
    pub flags: Vec<String>,
}

impl Primal {
    /// The graph that takes the inputs and then a gradient for each float output, and whose last
    /// outputs are the gradients of the inputs `wrt`. Only the `used` outputs count.
    pub fn gradient(&self, wrt: &[&str], used: &[&str]) -> Result<Self> {
        // The slope of an unused output may be infinite, and zero times that would be NaN.
        let mut forward = without_outputs(&self.graph);
        for (name, value) in self.graph.outputs() {
            if used.contains(&&**name) || !forward.ty(*value).dtype.is_float() {
                forward.output(name, *value);
            } else {
                let stopped = forward.add(Op::StopGradient, &[*value])?;
                forward.output(name, stopped);
            }
        }
        let both = opweld::differentiate(&forward, wrt)?;

        // A plan finds the products of a gradient by the forward ones, so those have to stay.
        let is_planned = self.plan != PrecisionPlan::default();
        let skipped = if is_planned { 0 } else { forward.outputs().len() };
        let mut graph = without_outputs(&both);
        for (name, value) in &both.outputs()[skipped..] {
            graph.output(name, *value);
        }
        Ok(Self { graph, plan: self.plan.clone(), flags: self.flags.clone() })
    }

    pub fn build(&self) -> Result<Built> {
        let call = parse(&self.flags)?;
        let options = call.build.options().precision(self.plan.clone());
        Built::new(self.graph.clone(), &self.plan, &options, &call)
    }
}

fn without_outputs(source: &Graph) -> Graph {
    let mut graph = Graph::new(source.name());
    for node in source.values().map(|value| source.node(value)) {
        graph.copy(node, &node.args);
    }
    graph
}

/// `weights` and `inputs` stand for the files of `--weights` and `--inputs`. Those of `inputs` whose
/// values decide shapes are taken out of it. `plan` is the text that `--plan` names, if it has been
/// read already. The graph is given back if `keeps` wants it.
pub fn build(
    origin: &Origin,
    flags: &[String],
    plan: Option<String>,
    weights: Named,
    inputs: &mut Named,
    keeps: impl FnOnce(&Graph) -> bool,
) -> Result<(Built, Option<Primal>)> {
    let mut call = parse(flags)?;
    if let Some(conflict) = call.needless_for_interpreter().or(call.build.policies.conflict(false))
    {
        bail!(conflict);
    }
    call.build.policies.plan_text = plan;
    let fixed = Fixed { sizes: call.build.sizes.clone(), weights, wrt: Vec::new() };
    let Source { graph, .. } = Source::read(origin, fixed, inputs)?;
    let is_measured = call.build.tune || call.build.policies.is_auto();
    let samples = match graph.signature().arrange(&borrowed(inputs)) {
        Ok(tensors) => {
            Some(Inputs { tensors: tensors.into_iter().cloned().collect(), notice: None })
        }
        Err(error) if is_measured && !inputs.is_empty() => return Err(error.into()),
        // They may be only those that decide shapes, or that override initializers.
        Err(_) => None,
    };
    let (plan, options) = call.build.settled(&graph, samples.as_ref(), call.threads)?;
    let mut primal = None;
    if keeps(&graph) {
        primal = Some(Primal { graph: graph.clone(), plan: plan.clone(), flags: flags.to_vec() });
    }
    Ok((Built::new(graph, &plan, &options, &call)?, primal))
}
