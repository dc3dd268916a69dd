//! What the command line can say.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use opweld::{DType, State, Target, WeightFormat};

use opweld_driver::Policy;

/// Compiles tensor op graphs to fused native kernels, once for all shapes.
#[derive(Parser)]
#[command(name = "opweld", version)]
pub struct Cli {
    /// Print the time of each of the compiler's passes
    #[arg(short, long, global = true)]
    pub verbose: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compile a graph to an artifact, or print a stage of its compilation
    Compile(Compile),
    /// Run a graph or an artifact once
    Run(Run),
    /// Time a graph or an artifact, as a whole and launch by launch
    Bench(Bench),
    /// Compare compiled code with the graph's golden, the interpreter, or outputs made elsewhere
    Check(Check),
    /// Show what was fused, what was not, and why
    Explain(Explain),
    /// Write a graph with its backward pass
    Grad(Grad),
    /// Show what an artifact holds
    Inspect(Inspect),
    /// Show or empty the cache of generated code and tuning results
    Cache { action: CacheAction },
    /// Print a script that completes this command's words in a shell
    Completions { shell: clap_complete::Shell },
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
    /// Cut the work as for N threads, and run it on those of --threads
    #[arg(long, value_name = "N")]
    pub split_for: Option<NonZero<usize>>,
    #[command(flatten)]
    pub call: Call,
}

#[derive(Args)]
pub struct Check {
    /// An .ow, .json, .onnx or .owa file
    pub graph: PathBuf,
    /// Compare with these outputs, made elsewhere for --inputs. A folder of ONNX test data has its own
    #[arg(long, value_name = "FILE", requires = "inputs", conflicts_with_all = ["bless", "against", "kernels", "wrt"])]
    pub expect: Option<PathBuf>,
    /// First write the graph's golden, with values from the interpreter. Values that came from
    /// elsewhere are kept, and only the fusion is written
    #[arg(long)]
    pub bless: bool,
    /// Let --bless replace values that did not come from the interpreter
    #[arg(long, requires = "bless")]
    pub replace_values: bool,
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
#[derive(Args, Clone)]
pub struct Call {
    /// How many threads to use [default: all the cores that the process may use]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZero<usize>>,
    #[command(flatten)]
    pub build: Build,
}

/// The options of every command that compiles a graph.
#[derive(Args, Clone, Default)]
pub struct Build {
    /// The inputs, by name (.safetensors or .npz; .npy for a single one; a folder of ONNX test data) [default: random]
    #[arg(long, value_name = "FILE")]
    pub inputs: Option<PathBuf>,
    /// Turn the inputs that this file names into constants, which are folded and packed
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// Fix a symbolic size; for an artifact, choose that size of the random inputs
    #[arg(long = "dim", value_name = "NAME=N", value_parser = size)]
    pub sizes: Vec<(String, usize)>,
    /// The size to expect of a symbol; the code still serves every size [default: that of --inputs]
    #[arg(long = "hint", value_name = "NAME=N", value_parser = size)]
    pub hints: Vec<(String, usize)>,
    /// cpu (this machine), cpu:x86-64-v3, cpu:x86-64-v4, cpu:x86-64-v4-vnni, cpu:x86-64-v4-bf16,
    /// cpu:aarch64, cpu:aarch64-dotprod, cpu:aarch64-i8mm, or cuda:sm_80, sm_89, sm_90, sm_90a, sm_100
    /// or sm_120; repeat it for several [default: cpu]
    #[arg(long = "target", value_name = "TARGET")]
    pub targets: Vec<Target>,
    /// What runs the graph [default: llvm, or cranelift in a build without it]
    #[arg(long)]
    pub backend: Option<Backend>,
    #[command(flatten)]
    pub policies: Policies,
    /// Make output OUT the next call's input IN, which a session keeps; repeat it for several. `auto`
    /// pairs past_key_values.* with present.*, and the like
    #[arg(long, value_name = "IN=OUT")]
    pub state: Vec<State>,
    /// Hold the caches that grow in 16 bits
    #[arg(long, value_name = "DTYPE", value_parser = PossibleValuesParser::new(["f16", "bf16"]).try_map(|name| name.parse::<DType>()))]
    pub state_dtype: Option<DType>,
    /// Compute only the last position of this output, on its second to last axis
    #[arg(long, value_name = "OUTPUT")]
    pub last_position: Vec<String>,
    /// Make this intermediate an output too, by its name in the graph or the ONNX model; repeat it for several
    #[arg(long, value_name = "NAME")]
    pub keep: Vec<String>,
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

/// The options that choose precision policies.
#[derive(Args, Clone, Default)]
pub struct Policies {
    /// How the operands of contractions are rounded: fp32, tf32, bf32, fp8, mxfp8, int8 or auto. Repeat it
    /// with KIND=POLICY for matmul, convolution or attention, and op:NAME=POLICY for one op
    /// [default: fp32]
    #[arg(long, value_name = "POLICY")]
    pub precision: Vec<Policy>,
    /// Store the constant weights of contractions and gathers in this format; activations stay
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = PossibleValuesParser::new(WeightFormat::NAMES).try_map(|name| name.parse::<WeightFormat>()))]
    pub quantize: Option<WeightFormat>,
    /// The relative L2 error that each output may have, for auto, --against and --expect
    #[arg(long, value_name = "E", value_parser = tolerance, allow_hyphen_values = true)]
    pub tolerance: Option<f64>,
    /// Start from the policies in this precision plan
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Write the policies as a precision plan (JSON)
    #[arg(long, value_name = "FILE")]
    pub save_plan: Option<PathBuf>,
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

impl Cli {
    /// Parses a process's arguments, and exits if they are bad.
    pub fn or_exit(arguments: impl Iterator<Item = OsString>) -> Self {
        let cli = Self::parse_from(arguments);
        if let Some(conflict) = cli.command.conflict() {
            Self::command().error(ErrorKind::ArgumentConflict, conflict).exit();
        }
        cli
    }
}

impl Check {
    /// Where the outputs that were made elsewhere are, if the check is to be against those.
    pub fn expected(&self) -> Option<&Path> {
        let is_plain =
            !self.bless && self.against.is_none() && !self.kernels && self.wrt.is_empty();
        let folder = self
            .call
            .build
            .inputs
            .as_deref()
            .filter(|path| is_plain && path.join("output_0.pb").exists());
        self.expect.as_deref().or(folder)
    }
}

impl Command {
    /// Whether it shows how far a search has come.
    pub fn searches(&self) -> bool {
        let build = match self {
            Self::Compile(Compile { build, .. }) | Self::Explain(Explain { build, .. }) => build,
            Self::Run(Run { call, .. })
            | Self::Bench(Bench { call, .. })
            | Self::Check(Check { call, .. }) => &call.build,
            _ => return false,
        };
        build.tune || build.policies.is_auto()
    }
}

impl Policies {
    pub fn is_auto(&self) -> bool {
        self.precision.contains(&Policy::Auto)
    }
}

impl Grad {
    /// The options that say how the graph is loaded.
    pub fn build(&self) -> Build {
        let inputs = self.inputs.clone();
        let weights = self.weights.clone();
        Build { inputs, weights, sizes: self.sizes.clone(), ..Build::default() }
    }
}

impl Build {
    pub fn is_interpreted(&self) -> bool {
        self.backend == Some(Backend::Interp)
    }
}

fn size(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, n)| Some((name.into(), n.parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, such as batch=8")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    parsed.ok_or("expected a number of seconds, such as 0.5")
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|&number: &f64| number > 0.0 && number.is_finite());
    number.ok_or("expected a positive number, such as 1e-2")
}
