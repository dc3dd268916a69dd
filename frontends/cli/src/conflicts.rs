//! Options that exclude each other, would have no effect, or would cost the graph's own file.

use std::path::Path;

use itertools::Itertools;

use crate::args::{Backend, Bench, Build, Check, Command, Compile, Emit, Explain, Policies, Run};
use opweld::Precision;
use opweld_driver::Policy;
use opweld_driver::files::is_same;

impl Command {
    /// Says what is wrong with the options as a whole.
    pub fn conflict(&self) -> Option<String> {
        let (graph, build, threads, own) = match self {
            Self::Compile(args) => (&args.graph, &args.build, None, args.conflict()),
            Self::Check(args) => {
                (&args.graph, &args.call.build, args.call.threads, args.conflict())
            }
            Self::Explain(Explain { graph, build, .. }) => {
                (graph, build, None, build.needs_code().or(build.needs_one_target()))
            }
            Self::Run(Run { graph, call, .. }) | Self::Bench(Bench { graph, call, .. }) => {
                (graph, &call.build, call.threads, None)
            }
            Self::Grad(args) => (&args.graph, &args.build(), None, None),
            Self::Inspect(_) | Self::Cache { .. } | Self::Completions { .. } => return None,
        };
        let mut settings = build.plain_settings(threads);
        let has_own_tolerance = matches!(self, Self::Check(args) if args.against.is_some() || args.expected().is_some());
        if has_own_tolerance && !settings.is_auto() {
            settings.tolerance = None;
        }
        own.or(settings.conflict()).or(replaces(
            graph,
            build.policies.save_plan.as_deref(),
            "the plan",
        ))
    }
}

fn replaces(graph: &Path, out: Option<&Path>, what: &str) -> Option<String> {
    let out = out.filter(|out| is_same(graph, out))?;
    Some(format!("{} is the graph itself; write {what} to another file", out.display()))
}

impl Compile {
    fn conflict(&self) -> Option<String> {
        let build = &self.build;
        match self.emit {
            None => build.needs_code(),
            Some(Emit::Ir | Emit::Json) => {
                let stage = "--emit ir and --emit json print the graph before it is compiled";
                build.code_option().map(|option| format!("{stage}; leave out {option}"))
            }
            Some(stage) => build
                .needs_code()
                .or(build.needs_backend_of(stage))
                .or(build.needs_one_target())
                .or(replaces(&self.graph, self.out.as_deref(), "the stage")),
        }
    }
}

impl Check {
    fn conflict(&self) -> Option<String> {
        let build = &self.call.build;
        if self.kernels && build.is_interpreted() {
            return Some("--backend interp has no kernels; leave out --kernels".into());
        }
        if let Some(option) = build.signature_option().filter(|_| self.expected().is_none()) {
            return Some(format!(
                "check compares the graph's own inputs and outputs; leave out {option}"
            ));
        }
        let policy = build.policies.option().filter(|_| self.bless && !build.policies.is_plain());
        policy.map(|option| {
            format!(
                "a golden is of the graph as it is written; leave out {option}, or give its ops a \
                 `precision`"
            )
        })
    }
}

impl Policies {
    /// Whether they say nothing but fp32.
    pub fn is_plain(&self) -> bool {
        self.plan.is_none()
            && self.quantize.is_none()
            && self.precision.iter().all(|policy| *policy == Policy::All(Precision::Fp32))
    }

    /// The first of these options that is given.
    fn option(&self) -> Option<&'static str> {
        first_given([
            ("--precision", !self.precision.is_empty()),
            ("--quantize", self.quantize.is_some()),
            ("--plan", self.plan.is_some()),
            ("--save-plan", self.save_plan.is_some()),
        ])
    }
}

impl Build {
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
            ("--hint", !self.hints.is_empty()),
            ("--no-fuse", self.no_fuse),
            ("--tune", self.tune),
        ])
        .or(self.policies.option())
        .or(self.signature_option())
    }

    /// The first option that changes what a call takes or gives.
    fn signature_option(&self) -> Option<&'static str> {
        first_given([
            ("--state", !self.state.is_empty()),
            ("--state-dtype", self.state_dtype.is_some()),
            ("--last-position", !self.last_position.is_empty()),
            ("--keep", !self.keep.is_empty()),
        ])
    }

    fn needs_code(&self) -> Option<String> {
        let message = "--backend interp generates no code; it serves run, bench and check";
        if self.is_interpreted() { Some(message.into()) } else { None }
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
        if count > 1 {
            Some(format!("expected one --target to show, but found {count}"))
        } else {
            None
        }
    }
}

fn first_given<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find(|&(_, is_given)| is_given).map(|(option, _)| option)
}
