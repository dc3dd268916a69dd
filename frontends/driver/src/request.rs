//! A request, and its two steps: settling what is to be compiled, and compiling it.

use itertools::Itertools;
use opweld::{Artifact, Explanation, Graph, Options, PrecisionPlan, Size, Tensor};

use crate::error::Error;
use crate::inputs::Inputs;
use crate::policies;
use crate::settings::Settings;
use crate::source::{Fixed, Origin, Source};
use crate::tensors::{Named, borrowed};

#[non_exhaustive]
pub struct Request<'a> {
    pub origin: Origin<'a>,
    pub settings: Settings,
    /// Inputs that become constants, by name.
    pub weights: Vec<(String, Tensor)>,
    /// Those whose values decide an ONNX model's shapes are bound. If the others are all the graph's
    /// inputs, their sizes are hints, and `auto` and the tuner measure on them.
    pub inputs: Vec<(String, Tensor)>,
}

/// A graph with everything settled that it is to be compiled with.
#[derive(Clone)]
#[non_exhaustive]
pub struct Prepared {
    pub graph: Graph,
    pub plan: PrecisionPlan,
    /// They have the plan, the hints and the tuning.
    pub options: Options,
    pub samples: Option<Inputs>,
    /// How many nodes the model had, if it was ONNX.
    pub onnx_nodes: Option<usize>,
    is_interpreted: bool,
}

pub enum Built {
    Compiled(Artifact),
    /// The graph for the interpreter, with its policies spelled as ops.
    Interpreted(Graph),
}

impl<'a> Request<'a> {
    pub fn new(origin: Origin<'a>, settings: Settings) -> Self {
        Self { origin, settings, weights: Vec::new(), inputs: Vec::new() }
    }

    /// Reads the graph, binds its sizes and weights, and chooses its precision.
    pub fn prepare(self) -> Result<Prepared, Error> {
        let is_measured = self.settings.tune || self.settings.is_auto();
        self.prepare_with(|graph, inputs| match graph.signature().arrange(&borrowed(&inputs)) {
            Ok(tensors) => {
                Ok(Some(Inputs { tensors: tensors.into_iter().cloned().collect(), notice: None }))
            }
            Err(error) if is_measured && !inputs.is_empty() => Err(error.into()),
            // They may be only those that override initializers.
            Err(_) => Ok(None),
        })
    }

    /// The same, with the samples that `choose` makes of the inputs that have not been bound.
    pub fn prepare_with(
        self,
        choose: impl FnOnce(&Graph, Named) -> anyhow::Result<Option<Inputs>>,
    ) -> Result<Prepared, Error> {
        let Self { origin, settings, weights, mut inputs } = self;
        if let Some(conflict) = settings.conflict() {
            return Err(Error::Settings(conflict));
        }
        let fixed = Fixed {
            sizes: settings.sizes.clone(),
            weights,
            wrt: Vec::new(),
            kept: settings.kept.clone(),
        };
        let Source { mut graph, onnx_nodes, .. } =
            Source::read(&origin, fixed, &mut inputs).map_err(Error::of_source)?;
        for output in settings.last_position.iter().unique() {
            graph = opweld::last_position(&graph, output).map_err(opweld::Error::from)?;
        }
        let samples = choose(&graph, inputs).map_err(Error::of_preparing)?;
        let options =
            hinted(settings.options(), &graph, samples.as_ref()).map_err(Error::of_preparing)?;
        let plan = policies::plan(&settings, &graph, &options, samples.as_ref())
            .map_err(Error::of_preparing)?;
        let options =
            settings.tuned(settings.with_state(options.precision(plan.clone())), samples.as_ref());
        Ok(Prepared {
            graph,
            plan,
            options,
            samples,
            onnx_nodes,
            is_interpreted: settings.is_interpreted(),
        })
    }
}

/// With the sizes of real samples as hints, after any that were given.
fn hinted(
    mut options: Options,
    graph: &Graph,
    samples: Option<&Inputs>,
) -> anyhow::Result<Options> {
    let Some(samples) = samples.filter(|samples| samples.notice.is_none()) else {
        return Ok(options);
    };
    let sizes = graph.signature().bind(&samples.refs())?;
    for symbol in graph.symbols() {
        options = options.hint(symbol, sizes.len(&Size::symbol(symbol))?);
    }
    Ok(options)
}

impl Prepared {
    pub fn build(self) -> Result<Built, Error> {
        if self.is_interpreted {
            return Ok(Built::Interpreted(opweld::rounded(&self.graph, &self.plan)?));
        }
        Ok(Built::Compiled(opweld::compile_owned(self.graph, &self.options)?))
    }

    /// What [`Self::build`] would fuse, with estimates for the samples' sizes.
    pub fn explain(&self) -> Result<Explanation, Error> {
        let samples = self.samples.as_ref().map(|samples| &samples.tensors[..]);
        Ok(opweld::explain_call(&self.graph, &self.options, samples)?)
    }
}
