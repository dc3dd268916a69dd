//! Whatever can run a graph: compiled code or the interpreter.

use std::fmt;
use std::num::NonZero;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use opweld::{Graph, Module, Options, Signature, Tensor, interpret};

use crate::args::Call;
use opweld_driver::Built;
use opweld_driver::files::extension;
use opweld_driver::files::load_artifact;
use opweld_driver::inputs::Inputs;
use opweld_driver::tensors;

pub enum Engine {
    Compiled(Box<Module>),
    Interpreted(Graph),
}

impl Engine {
    pub fn compile(graph: &Graph, options: &Options) -> Result<Self> {
        Ok(Self::Compiled(Module::new(opweld::compile(graph, options)?)?.into()))
    }

    /// Readies a graph or an artifact, and its inputs, as the options ask.
    pub(crate) fn from_args(path: &Path, Call { threads, build }: &Call) -> Result<(Self, Inputs)> {
        let file = build.inputs.as_deref();
        if extension(path) != "owa" && !build.state.is_empty() {
            let Built::Compiled(artifact) = build.prepare(path)?.build()? else {
                unreachable!("the interpreter takes no --state")
            };
            let tensors = file.map(tensors::read).transpose()?;
            let inputs = Inputs::new(artifact.signature(), file.zip(tensors), &[])?;
            return Ok((
                Self::Compiled(Module::new(artifact)?.into()).with_threads(*threads),
                inputs,
            ));
        } else if extension(path) != "owa" {
            let mut prepared = build.prepare_call(path, *threads)?;
            let inputs = prepared.samples.take().expect("a call has inputs");
            let engine = match prepared.build()? {
                Built::Interpreted(graph) => Self::Interpreted(graph),
                Built::Compiled(artifact) => Self::Compiled(Module::new(artifact)?.into()),
            };
            return Ok((engine.with_threads(*threads), inputs));
        }

        let name = path.display();
        if let Some(option) = build.compile_option() {
            bail!("{option} expects a graph, but {name} is an artifact, which is already compiled");
        }
        ensure!(
            file.is_none() || build.sizes.is_empty(),
            "--dim sizes the random inputs of an artifact such as {name}, but --inputs is given"
        );
        let module = Module::new(load_artifact(path)?).with_context(|| name.to_string())?;
        let tensors = file.map(tensors::read).transpose()?;
        let ports = module.signature().inputs();
        let is_input = |name: &String| ports.iter().any(|port| port.name == *name);
        let is_named = file.is_some_and(|file| extension(file) != "npy");
        let has_stranger = is_named && tensors.iter().flatten().any(|(name, _)| !is_input(name));
        let inputs = match Inputs::new(module.signature(), file.zip(tensors), &build.sizes) {
            Err(error) if has_stranger => bail!(
                "{error:#}; an artifact's inputs are fixed, so to override an ONNX initializer, \
                 compile the model with --inputs that name it"
            ),
            inputs => inputs?,
        };
        Ok((Self::Compiled(module.into()).with_threads(*threads), inputs))
    }

    pub(crate) fn with_threads(self, threads: Option<NonZero<usize>>) -> Self {
        match (self, threads) {
            (Self::Compiled(module), Some(n)) => {
                Self::Compiled(module.with_threads(n.get()).into())
            }
            (engine, _) => engine,
        }
    }

    pub fn threads(&self) -> usize {
        match self {
            Self::Compiled(module) => module.threads(),
            Self::Interpreted(_) => 1,
        }
    }

    pub fn signature(&self) -> Signature {
        match self {
            Self::Compiled(module) => module.signature().clone(),
            Self::Interpreted(graph) => graph.signature(),
        }
    }

    pub fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        self.run_into(inputs, &mut outputs).map(|()| outputs)
    }

    pub fn run_into(&self, inputs: &[&Tensor], outputs: &mut Vec<Tensor>) -> Result<()> {
        match self {
            Self::Compiled(module) => module.run_into(inputs, outputs)?,
            Self::Interpreted(graph) => *outputs = interpret(graph, inputs)?,
        }
        Ok(())
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Compiled(module) => module.target().fmt(f),
            Self::Interpreted(_) => f.pad("interp"),
        }
    }
}
