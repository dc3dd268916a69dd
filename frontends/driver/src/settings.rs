//! How a graph is to be compiled. `docs/cli.md` describes each setting, under its option's name.

use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use opweld::{Cache, DType, Options, PrecisionPlan, State, Target, Tuning, WeightFormat};

use crate::inputs::Inputs;
use crate::observer::{Observer, Silent};
use crate::policies::Policy;

/// By default, fused f32 code for this machine, with nothing read or written besides the source.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// Symbols that are fixed, and the sizes to expect of others.
    pub sizes: Vec<(String, usize)>,
    pub hints: Vec<(String, usize)>,
    pub targets: Vec<Target>,
    pub backend: Option<Backend>,
    /// These are applied to `plan`, in order.
    pub precision: Vec<Policy>,
    pub plan: PrecisionPlan,
    /// The relative L2 error that [`Policy::Auto`] allows each output.
    pub tolerance: Option<f64>,
    pub save_plan: Option<PathBuf>,
    pub quantize: Option<WeightFormat>,
    pub state: Vec<State>,
    pub state_dtype: Option<DType>,
    /// The outputs of which only the last position is wanted.
    pub last_position: Vec<String>,
    /// Intermediates that become outputs too, by their names in the graph or in an ONNX model.
    pub kept: Vec<String>,
    pub fuse: bool,
    pub tune: bool,
    pub tune_budget: Option<Duration>,
    /// The threads that the tuner tunes for.
    pub threads: Option<NonZero<usize>>,
    pub cache: Option<Cache>,
    pub observer: Arc<dyn Observer>,
}

/// What runs a graph.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Backend {
    Llvm,
    Cranelift,
    Interpreter,
}

impl FromStr for Backend {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "llvm" => Ok(Self::Llvm),
            "cranelift" => Ok(Self::Cranelift),
            "interp" => Ok(Self::Interpreter),
            _ => Err("expected llvm, cranelift or interp"),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sizes: Vec::new(),
            hints: Vec::new(),
            targets: Vec::new(),
            backend: None,
            precision: Vec::new(),
            plan: PrecisionPlan::default(),
            tolerance: None,
            save_plan: None,
            quantize: None,
            state: Vec::new(),
            state_dtype: None,
            last_position: Vec::new(),
            kept: Vec::new(),
            fuse: true,
            tune: false,
            tune_budget: None,
            threads: None,
            cache: None,
            observer: Arc::new(Silent),
        }
    }
}

impl Settings {
    pub fn is_interpreted(&self) -> bool {
        self.backend == Some(Backend::Interpreter)
    }

    pub fn is_auto(&self) -> bool {
        self.precision.contains(&Policy::Auto)
    }

    /// Says what is wrong with them as a whole, in the words of the command's options.
    pub fn conflict(&self) -> Option<String> {
        for (option, sizes) in [("--dim", &self.sizes), ("--hint", &self.hints)] {
            if let Some(name) = sizes.iter().map(|(name, _)| name).duplicates().next() {
                return Some(format!("{option} gives `{name}` twice"));
            }
        }
        if let Some(option) = self.needless_for_interpreter() {
            return Some(format!(
                "--backend interp generates no code and has one thread; leave out {option}"
            ));
        }
        let for_all =
            self.precision.iter().filter(|policy| matches!(policy, Policy::Auto | Policy::All(_)));
        let message = match self.tolerance {
            _ if for_all.count() > 1 => "--precision gives the whole graph two policies; keep one",
            _ if self.state_dtype.is_some() && self.state.is_empty() => {
                "--state-dtype needs --state"
            }
            _ if self.tune_budget.is_some() && !self.tune => "--tune-seconds needs --tune",
            None if self.is_auto() => {
                "--precision auto needs --tolerance, such as --tolerance 1e-2"
            }
            Some(_) if !self.is_auto() => {
                "--tolerance serves --precision auto, check --against and check --expect"
            }
            Some(tolerance) if !(tolerance > 0.0 && tolerance.is_finite()) => {
                "expected a positive number for --tolerance, such as 1e-2"
            }
            _ => return None,
        };
        Some(message.into())
    }

    fn needless_for_interpreter(&self) -> Option<&'static str> {
        match self.threads {
            _ if !self.is_interpreted() => None,
            _ if !self.targets.is_empty() => Some("--target"),
            Some(threads) if threads.get() > 1 => Some("--threads"),
            _ if self.tune => Some("--tune"),
            _ if !self.state.is_empty() => Some("--state"),
            _ => None,
        }
    }

    /// The compiler's options, but for the precision and the tuning, which depend on a graph.
    pub fn options(&self) -> Options {
        if let Some(notice) = self.cache.as_ref().and_then(unused_cache_notice) {
            self.observer.unused_cache(&notice);
        }
        let backend = match self.backend {
            Some(Backend::Llvm) => opweld::Backend::Llvm,
            Some(Backend::Cranelift) => opweld::Backend::Cranelift,
            Some(Backend::Interpreter) | None => opweld::Backend::default(),
        };
        let mut options =
            Options::default().cache(self.cache.clone()).fuse(self.fuse).backend(backend);
        for &target in &self.targets {
            options = options.target(target);
        }
        for (symbol, size) in &self.hints {
            options = options.hint(symbol, *size);
        }
        options
    }

    /// `options`, with the state. Whatever measures the graph as a pure function has come before.
    pub fn with_state(&self, options: Options) -> Options {
        let options = self.state.iter().cloned().fold(options, Options::state);
        self.state_dtype.into_iter().fold(options, Options::state_dtype)
    }

    /// `options`, tuned for these inputs if that is asked for.
    pub fn tuned(&self, options: Options, inputs: Option<&Inputs>) -> Options {
        if !self.tune {
            return options;
        }
        let mut tuning = Tuning::default().progress(self.observer.progress("tuning: kernel"));
        if let Some(budget) = self.tune_budget {
            tuning = tuning.within(budget);
        }
        if let Some(threads) = self.threads {
            tuning = tuning.threads(threads.get());
        }
        if let Some(inputs) = inputs {
            tuning = tuning.on(inputs.tensors.clone());
        }
        options.tune(tuning)
    }
}

/// Why a cache is not trusted, and what to do about it.
pub fn unused_cache_notice(cache: &Cache) -> Option<String> {
    Some(format!(
        "the cache in {} is not used, because it holds code and {}; set OPWELD_CACHE_DIR to a \
         folder of your own, with mode 700",
        cache.folder().display(),
        cache.distrust()?
    ))
}
