//! Options that exclude each other, would have no effect, or would cost the graph's own file.

use std::path::Path;

use itertools::Itertools;

use crate::args::{Backend, Bench, Build, Call, Check, Command, Compile, Emit, Explain, Run};
use crate::files::is_same;

impl Command {
    /// Says what is wrong with the options as a whole.
    pub fn conflict(&self) -> Option<String> {
        let (graph, build, own) = match self {
            Self::Compile(args) => (&args.graph, &args.build, args.conflict()),
            Self::Check(args) => (&args.graph, &args.call.build, args.conflict()),
            Self::Explain(Explain { graph, build, .. }) => {
                (graph, build, build.needs_code().or(build.needs_one_target()))
            }
            Self::Run(Run { graph, call, .. }) | Self::Bench(Bench { graph, call, .. }) => {
                (graph, &call.build, call.needless_for_interpreter())
            }
            Self::Grad(args) => (&args.graph, &args.build(), None),
            Self::Inspect(_) | Self::Cache { .. } => return None,
        };
        let is_compared = matches!(self, Self::Check(Check { against: Some(_), .. }));
        let repeated = build.sizes.iter().map(|(name, _)| name).duplicates().next();
        own.or(build.policies.conflict(is_compared))
            .or(repeated.map(|name| format!("--dim gives `{name}` twice")))
            .or(replaces(graph, build.policies.save_plan.as_deref(), "the plan"))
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
        let policy = build.policies.option().filter(|_| self.bless && !build.policies.is_plain());
        self.call.needless_for_interpreter().or(policy.map(|option| {
            format!(
                "a golden is of the graph as it is written; leave out {option}, or give its ops a \
                 `precision`"
            )
        }))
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
