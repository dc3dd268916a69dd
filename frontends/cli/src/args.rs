//! What the command line can say, and which options exclude each other.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, ValueEnum};
use itertools::Itertools;
use opweld::{Cache, Options, Target};

use crate::policies::Policies;

/// Compiles tensor op graphs to fused native kernels, once for all shapes.
#[derive(Parser)]
#[command(name = "opweld", version)]
pub enum Command {
    /// Compile a graph to an artifact, or print a stage of its compilation
    Compile(Compile),
    /// Run a graph or an artifact once
    Run(Run),
    /// Time a graph or an artifact, as a whole and launch by launch
    Bench(Bench),
    /// Compare compiled code with the graph's golden, or with the interpreter
    Check(Check),
    /// Show what was fused, what was not, and why
    Explain(Explain),
    /// Write a graph with its backward pass
    Grad(Grad),
    /// Show what an artifact holds
    Inspect(Inspect),
    /// Show or empty the cache of generated code and tuning results
    Cache { action: CacheAction },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CacheAction {
    /// Show its folder, its size and its limit
    Info,
    /// Remove its entries
    Clear,
}

#[derive(Args)]
pub struct Compile {
    /// An .ow, .json or .onnx file
    pub graph: PathBuf,
    /// Where to write the artifact (.owa), or the text of --emit
    #[arg(short, long, value_name = "FILE", required_unless_present = "emit")]
    pub out: Option<PathBuf>,
    /// Write this stage as text instead of an artifact
    #[arg(long, value_name = "STAGE")]
    pub emit: Option<Emit>,
    #[command(flatten)]
    pub build: Build,
}

#[derive(Args)]
pub struct Run {
    /// An .ow, .json, .onnx or .owa file
    pub graph: PathBuf,
    /// Save the outputs (.safetensors, .npz or .npy) instead of summarising them
    #[arg(short, long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub call: Call,
}

#[derive(Args)]
pub struct Bench {
    /// An .ow, .json, .onnx or .owa file
    pub graph: PathBuf,
    /// Print a JSON object instead of a table
    #[arg(long)]
    pub json: bool,
    /// How long to time whole calls for
    #[arg(long, value_name = "S", default_value = "1", value_parser = seconds)]
    pub seconds: Duration,
    #[command(flatten)]
    pub call: Call,
}

#[derive(Args)]
pub struct Check {
    /// An .ow, .json or .onnx file
    pub graph: PathBuf,
    /// First write the graph's golden, with values from the interpreter
    #[arg(long)]
    pub bless: bool,
    /// Instead, show what the precision policies do to each output
    #[arg(long, value_name = "BASELINE", ignore_case = true, conflicts_with = "bless")]
    pub against: Option<Baseline>,
    /// Check each kernel by itself too, as is done after a failure and for graphs that round below f32
    #[arg(long, conflicts_with = "against")]
    pub kernels: bool,
    /// Check the gradients of these inputs too
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub wrt: Vec<String>,
    #[command(flatten)]
    pub call: Call,
}

#[derive(Args)]
pub struct Explain {
    /// An .ow, .json or .onnx file
    pub graph: PathBuf,
    /// Print a JSON object instead of a report
    #[arg(long)]
    pub json: bool,
    /// Write a web page instead of a report, with each kernel's code and place on the roofline
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub build: Build,
}

#[derive(Args)]
pub struct Grad {
    /// An .ow, .json or .onnx file
    pub graph: PathBuf,
    /// The inputs whose gradients are wanted
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', required = true)]
    pub wrt: Vec<String>,
    /// Where to write the new graph (.ow or .json)
    #[arg(short, long, value_name = "FILE")]
    pub out: PathBuf,
    /// Inputs by name, for an ONNX model whose shapes depend on their values
    #[arg(long, value_name = "FILE")]
    pub inputs: Option<PathBuf>,
    /// Turn the inputs that this file names into constants
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// Fix a symbolic size
    #[arg(long = "dim", value_name = "NAME=N", value_parser = size)]
    pub sizes: Vec<(String, usize)>,
}

#[derive(Args)]
pub struct Inspect {
    /// An .owa file
    pub artifact: PathBuf,
}

/// The options of every command that calls a graph.
#[derive(Args)]
pub struct Call {
    /// How many threads to use [default: all the cores that the process may use]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZero<usize>>,
    #[command(flatten)]
    pub build: Build,
}

/// The options of every command that compiles a graph.
#[derive(Args, Default)]
pub struct Build {
    /// The inputs, by name (.safetensors or .npz; .npy for a single one) [default: random]
    #[arg(long, value_name = "FILE")]
    pub inputs: Option<PathBuf>,
    /// Turn the inputs that this file names into constants, which are folded and packed
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// Fix a symbolic size; for an artifact, choose that size of the random inputs
    #[arg(long = "dim", value_name = "NAME=N", value_parser = size)]
    pub sizes: Vec<(String, usize)>,
    /// cpu (this machine), cpu:x86-64-v3, cpu:x86-64-v4, cpu:x86-64-v4-bf16, cpu:aarch64, or
    /// cuda:sm_80, sm_89, sm_90, sm_100 or sm_120; repeat it for several [default: cpu]
    #[arg(long = "target", value_name = "TARGET")]
    pub targets: Vec<Target>,
    /// What runs the graph [default: llvm, or cranelift in a build without it]
    #[arg(long)]
    pub backend: Option<Backend>,
    #[command(flatten)]
    pub policies: Policies,
    /// Rewrite and fuse nothing: launch a kernel for each op
    #[arg(long)]
    pub no_fuse: bool,
    /// Time other schedules for each kernel, at the sizes of --inputs, and keep the fastest
    #[arg(long)]
    pub tune: bool,
    /// How long --tune may take [default: 30]
    #[arg(long, value_name = "S", value_parser = seconds, requires = "tune")]
    pub tune_seconds: Option<Duration>,
    /// Neither read nor write the cache of generated code and tuning results
    #[arg(long)]
    pub no_cache: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Emit {
    /// The source graph in the text form
    Ir,
    /// The source graph in the JSON form
    Json,
    /// One graph for each launch
    Fused,
    /// The kernel IR
    Kernel,
    /// LLVM IR
    Llvm,
    /// Assembly
    Asm,
    /// Cranelift IR
    Clif,
    /// One PTX module, for a CUDA target
    Ptx,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Backend {
    /// The fastest native code
    Llvm,
    /// Native code, generated sooner
    Cranelift,
    /// The reference interpreter
    Interp,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Baseline {
    /// The same graph with no policy
    Fp32,
}

impl Command {
    /// Parses a process's arguments, and exits if they are bad.
    pub fn or_exit(arguments: impl Iterator<Item = OsString>) -> Self {
        let command = Self::parse_from(arguments);
        if let Some(conflict) = command.conflict() {
            Self::command().error(ErrorKind::ArgumentConflict, conflict).exit();
        }
        command
    }

    /// Says which option would have no effect beside the others.
    fn conflict(&self) -> Option<String> {
        let (build, conflict) = match self {
            Self::Compile(Compile { emit: Some(Emit::Ir | Emit::Json), build, .. }) => {
                let stage = "--emit ir and --emit json print the graph before it is compiled";
                (build, build.code_option().map(|option| format!("{stage}; leave out {option}")))
            }
            Self::Compile(Compile { emit: Some(stage), build, .. }) => {
                let conflict = build.needs_code().or(build.needs_backend_of(*stage));
                (build, conflict.or(build.needs_one_target()))
            }
            Self::Explain(Explain { build, .. }) => {
                (build, build.needs_code().or(build.needs_one_target()))
            }
            Self::Compile(Compile { build, .. }) => (build, build.needs_code()),
            Self::Check(Check { kernels: true, call, .. }) if call.build.is_interpreted() => {
                (&call.build, Some("--backend interp has no kernels; leave out --kernels".into()))
            }
            Self::Run(Run { call, .. })
            | Self::Bench(Bench { call, .. })
            | Self::Check(Check { call, .. }) => (&call.build, call.needless_for_interpreter()),
            Self::Grad(grad) => (&grad.build(), None),
            Self::Inspect(_) | Self::Cache { .. } => return None,
        };
        let repeated = build.sizes.iter().map(|(name, _)| name).duplicates().next();
        let policies =
            build.policies.conflict(matches!(self, Self::Check(Check { against: Some(_), .. })));
        let blessed = match self {
            Self::Check(Check { bless: true, .. }) => {
                build.policies.option().filter(|_| !build.policies.is_plain())
            }
            _ => None,
        };
        let blessed = blessed.map(|option| format!("a golden is of the graph as it is written; leave out {option}, or give its ops a `precision`"));
        conflict
            .or(policies)
            .or(blessed)
            .or(repeated.map(|name| format!("--dim gives `{name}` twice")))
    }
}

impl Grad {
    /// The options that say how the graph is loaded.
    pub fn build(&self) -> Build {
        let (inputs, weights) = (self.inputs.clone(), self.weights.clone());
        Build { inputs, weights, sizes: self.sizes.clone(), ..Build::default() }
    }
}

impl Call {
    pub fn needless_for_interpreter(&self) -> Option<String> {
        let is_threaded = self.threads.is_some_and(|threads| threads.get() > 1);
        let option = first_given([
            ("--target", !self.build.targets.is_empty()),
            ("--threads", is_threaded),
            ("--tune", self.build.tune),
        ]);
        let option = option.filter(|_| self.build.is_interpreted())?;
        Some(format!("--backend interp generates no code and has one thread; leave out {option}"))
    }
}

impl Build {
    pub fn is_interpreted(&self) -> bool {
        self.backend == Some(Backend::Interp)
    }

    pub fn options(&self) -> Options {
        self.targets.iter().copied().fold(self.options_but_targets(), Options::target)
    }

    pub fn options_but_targets(&self) -> Options {
        Options::default()
            .cache(Cache::of_user().filter(|_| !self.no_cache))
            .fuse(!self.no_fuse)
            .backend(match self.backend {
                Some(Backend::Llvm) => opweld::Backend::Llvm,
                Some(Backend::Cranelift) => opweld::Backend::Cranelift,
                Some(Backend::Interp) | None => opweld::Backend::default(),
            })
    }

    /// The first option that means nothing to a graph that is already compiled.
    pub fn compile_option(&self) -> Option<&'static str> {
        self.code_option()
            .or(first_given([("--weights", self.weights.is_some()), ("--no-cache", self.no_cache)]))
    }

    /// The first option that chooses what code is generated.
    fn code_option(&self) -> Option<&'static str> {
        first_given([
            ("--target", !self.targets.is_empty()),
            ("--backend", self.backend.is_some()),
            ("--no-fuse", self.no_fuse),
            ("--tune", self.tune),
        ])
        .or(self.policies.option())
    }

    fn needs_code(&self) -> Option<String> {
        let message = "--backend interp generates no code; it serves run, bench and check";
        self.is_interpreted().then(|| message.into())
    }

    fn needs_backend_of(&self, stage: Emit) -> Option<String> {
        let (stage, backend) = match (stage, self.backend?) {
            (Emit::Llvm, Backend::Cranelift) => ("llvm", "llvm"),
            (Emit::Clif, Backend::Llvm) => ("clif", "cranelift"),
            _ => return None,
        };
        Some(format!("--emit {stage} is a stage of --backend {backend}; leave out --backend"))
    }

    fn needs_one_target(&self) -> Option<String> {
        let count = self.targets.iter().unique().count();
        (count > 1).then(|| format!("expected one --target to show, but found {count}"))
    }
}

fn first_given<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find(|&(_, is_given)| is_given).map(|(option, _)| option)
}

fn size(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, n)| Some((name.into(), n.parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, such as batch=8")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    parsed.ok_or("expected a number of seconds, such as 0.5")
}
