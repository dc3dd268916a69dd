//! From a file to a graph, with its sizes fixed and its weights bound.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::iter;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use miette::{Diagnostic, LabeledSpan, NamedSource, SourceCode};
use opweld::{Graph, GraphError};
use opweld_onnx::Model;

use crate::files::{extension, read_text};
use crate::tensors::{Named, borrowed};

/// What is settled about a graph before it is compiled.
#[derive(Debug, Clone, Default)]
pub struct Fixed {
    pub sizes: Vec<(String, usize)>,
    /// Inputs that become constants.
    pub weights: Named,
    /// Inputs whose gradients are added to the graph.
    pub wrt: Vec<String>,
    /// Intermediates that become outputs too.
    pub kept: Vec<String>,
}

/// Where a graph comes from.
#[derive(Clone)]
#[non_exhaustive]
pub enum Origin<'a> {
    File(&'a Path),
    /// The text form or the JSON form.
    Text(&'a str),
    /// With what messages call it.
    Onnx(&'a Model, &'a str),
    Built(&'a Graph),
}

impl Origin<'_> {
    fn name(&self) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Text(_) => "<text>".into(),
            Self::Onnx(_, name) => name.to_string(),
            Self::Built(graph) => graph.name().into(),
        }
    }
}

pub struct Source {
    pub graph: Graph,
    pub fixed: Fixed,
    /// How many nodes the model had, if it was ONNX.
    pub onnx_nodes: Option<usize>,
}

impl Source {
    /// Those of `inputs` whose values decide an ONNX model's shapes move to the weights. An
    /// input that has an initializer stays a constant unless `inputs` or the weights name it.
    pub fn load(path: &Path, fixed: Fixed, inputs: &mut Named) -> Result<Self> {
        Self::read(&Origin::File(path), fixed, inputs)
    }

    /// Likewise, from anywhere.
    pub(crate) fn read(origin: &Origin, mut fixed: Fixed, inputs: &mut Named) -> Result<Self> {
        let _stage = tracing::info_span!("stage", name = "read").entered();
        let name = || origin.name();
        let sizes = fixed.sizes.iter().map(|(name, n)| (name.as_str(), *n)).collect_vec();
        let sized = |graph: &Graph| {
            anyhow::Ok((graph.with_sizes(&sizes).with_context(name)?, Named::new()))
        };
        let json = |text: &str| sized(&Graph::from_json(text).with_context(name)?);
        let offers = [&mut fixed.weights, inputs];
        let mut onnx_nodes = None;
        let (graph, bound) = match origin {
            Origin::File(path) => match extension(path).as_str() {
                "ow" => sized(&parse(read_text(path)?, name())?)?,
                "json" => json(&read_text(path)?)?,
                "onnx" => {
                    let model = load_model(path)?;
                    onnx_nodes = Some(model.node_count());
                    import(&model, &sizes, &fixed.kept, offers).with_context(name)?
                }
                "owa" => {
                    bail!("expected a graph (.ow, .json or .onnx), but {} is an artifact", name())
                }
                "pt2" => bail!(
                    "{} is a PyTorch program, which only PyTorch can read; run this command as \
                     `python -m opweld`, with opweld's Python package and torch installed",
                    name()
                ),
                _ => bail!("expected a graph (.ow, .json or .onnx), but found {}", name()),
            },
            Origin::Text(text)
                if text.trim_start_matches('\u{feff}').trim_start().starts_with('{') =>
            {
                json(text)?
            }
            Origin::Text(text) => sized(&parse(text.to_string(), name())?)?,
            Origin::Onnx(model, _) => {
                onnx_nodes = Some(model.node_count());
                import(model, &sizes, &fixed.kept, offers).with_context(name)?
            }
            Origin::Built(graph) => sized(graph)?,
        };
        let graph = with_outputs(graph, &fixed.kept)
            .with_context(name)?
            .with_constants(&borrowed(&fixed.weights))
            .with_context(|| format!("cannot bind the weights of {}", name()))?;
        fixed.weights.extend(bound);
        let wrt = std::mem::take(&mut fixed.wrt);
        Self { graph, fixed, onnx_nodes }.differentiated(&wrt).with_context(name)
    }

    /// As it is, if `wrt` is empty.
    pub fn differentiated(mut self, wrt: &[String]) -> Result<Self> {
        if !wrt.is_empty() {
            let names = wrt.iter().map(String::as_str).collect_vec();
            self.graph = opweld::differentiate(&self.graph, &names)?;
            self.fixed.wrt = wrt.to_vec();
        }
        Ok(self)
    }
}

/// Makes outputs of the values that have these names, unless they are already.
fn with_outputs(mut graph: Graph, names: &[String]) -> Result<Graph> {
    for name in names {
        if graph.outputs().iter().any(|(own, _)| own == name) {
            continue;
        }
        let Some(value) = graph.values().rev().find(|&value| *graph.node(value).name == **name)
        else {
            let hint =
                opweld_ir::suggestion(name, graph.values().map(|value| &*graph.node(value).name));
            bail!("there is no value `{name}` to keep (`compile --emit ir` shows them){hint}");
        };
        graph.output(name, value);
    }
    Ok(graph)
}

/// An error that is shown with the lines of text that it is about.
#[derive(Debug)]
pub struct SourceError {
    pub message: String,
    pub text: NamedSource<String>,
    pub span: Range<usize>,
}

impl Display for SourceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for SourceError {}

impl Diagnostic for SourceError {
    fn source_code(&self) -> Option<&dyn SourceCode> {
        Some(&self.text)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        Some(Box::new(iter::once(LabeledSpan::underline(self.span.clone()))))
    }
}

fn parse(text: String, name: String) -> Result<Graph> {
    text.parse().map_err(|error| match error {
        GraphError::Text { message, span, line, column, .. } => anyhow!(SourceError {
            message: format!("{name}:{line}:{column}: {message}"),
            text: NamedSource::new(&name, text.clone()),
            span,
        }),
        other => anyhow!(other).context(name),
    })
}

pub fn load_model(path: &Path) -> Result<Model> {
    Model::load(path).map_err(|error| match error {
        opweld_onnx::Error::Read { .. } => anyhow!(error),
        _ => anyhow!(error).context(path.display().to_string()),
    })
}

/// Offers the importer all the values. Those that it has made constants are taken from `offers`, and returned.
fn import(
    model: &Model,
    sizes: &[(&str, usize)],
    kept: &[String],
    offers: [&mut Named; 2],
) -> Result<(Graph, Named)> {
    let mut options =
        kept.iter().fold(opweld_onnx::Options::default(), |options, name| options.output(name));
    for &(name, size) in sizes {
        options = options.size(name, size);
    }
    // Of two for one name, the first stands.
    for (name, tensor) in offers.iter().rev().flat_map(|tensors| tensors.iter()) {
        options = options.value(name, tensor.clone());
    }
    let graph = model.import(&options)?;
    let mut bound: HashSet<_> = model.inputs().into_iter().chain(model.optional_inputs()).collect();
    for &input in graph.inputs() {
        bound.remove(&*graph.node(input).name);
    }
    let taken = offers.into_iter().flat_map(|tensors| {
        tensors.extract_if(.., |(name, _)| bound.remove(name.as_str())).collect_vec()
    });
    Ok((graph, taken.collect()))
}
