//! What a page about a compilation shows besides its [`Explanation`]: how data flows between the
//! launches, how much work each is, and the code.

use itertools::Itertools;
use opweld_ir::{Bindings, Graph, Tensor};
use rustc_hash::FxHashMap;

use super::Lowered;
use super::estimate::Estimate;
use crate::analysis::values::base;
use crate::error::Error;
use crate::options::Options;
use crate::pipeline::{Piece, pieces};
use crate::report::explain::Explanation;
use crate::schedule::Scheduled;

pub struct Anatomy {
    pub explanation: Explanation,
    /// One for each of the explanation's launches.
    pub launches: Vec<LaunchWork>,
    pub kernels: Vec<KernelText>,
    /// What the symbols are taken to be.
    pub sizes: Vec<(String, i64)>,
    /// The roofs of the cost model.
    pub flops_per_ns: f64,
    pub bytes_per_ns: f64,
}

pub struct LaunchWork {
    /// The positions of the kernels that it may run.
    pub kernels: Vec<usize>,
    /// The earlier launches whose results it reads.
    pub follows: Vec<usize>,
    /// The ops of its kernel, in the text form.
    pub body: String,
    pub flops: f64,
    pub bytes: f64,
    /// By the cost model.
    pub nanoseconds: f64,
}

pub struct KernelText {
    pub name: String,
    pub kernel_ir: String,
    /// Or PTX.
    pub assembly: String,
}

/// For the first target. The work is that of a call on `inputs`, or else what the cost model assumes.
pub fn anatomy(
    graph: &Graph,
    options: &Options,
    inputs: Option<&[Tensor]>,
) -> Result<Anatomy, Error> {
    options.check(graph)?;
    let mut whole: Option<Anatomy> = None;
    for piece in pieces(graph, options, inputs)?.1 {
        whole = Some(Anatomy::of(&piece)?.after(whole));
    }
    Ok(whole.expect("a graph has a part"))
}

impl Anatomy {
    fn of(piece: &Piece) -> Result<Self, Error> {
        let lowered = Lowered::of(piece)?;
        let Lowered { graph, sizes, scheduled, .. } = &lowered;
        let machine = &scheduled.machine;
        let kernels = scheduled.kernels().into_iter().map(|kernel| {
            let assembly = opweld_codegen::assembly(kernel, machine.backend, machine.processor)?;
            Ok(KernelText { name: kernel.name.clone(), kernel_ir: kernel.to_string(), assembly })
        });
        let size = |symbol: &str| Some((symbol.into(), sizes.get(symbol)?));
        Ok(Self {
            explanation: lowered.explain(piece)?,
            kernels: kernels.try_collect().map_err(Error::codegen)?,
            sizes: graph.symbols().filter_map(size).collect(),
            launches: launches(scheduled, sizes),
            flops_per_ns: machine.rates.flops_per_ns * machine.rates.cores,
            bytes_per_ns: machine.rates.memory_bytes_per_ns * machine.rates.cores,
        })
    }

    /// That of a graph's parts up to this one.
    fn after(self, earlier: Option<Self>) -> Self {
        let Some(mut whole) = earlier else { return self };
        let first = whole.launches.len();
        for mut launch in self.launches {
            launch.kernels.iter_mut().for_each(|kernel| *kernel += whole.kernels.len());
            launch.follows.iter_mut().for_each(|earlier| *earlier += first);
            whole.launches.push(launch);
        }
        whole.kernels.extend(self.kernels);
        whole.sizes =
            whole.sizes.into_iter().chain(self.sizes).unique_by(|size| size.0.clone()).collect();
        Self { explanation: self.explanation.after(Some(whole.explanation)), ..whole }
    }
}

fn launches(scheduled: &Scheduled, sizes: &Bindings) -> Vec<LaunchWork> {
    let fused = &scheduled.fused;
    let kernels = scheduled.kernels();
    let positions: FxHashMap<_, _> = kernels.iter().map(|kernel| &kernel.name).zip(0..).collect();
    let mut launches = Vec::new();
    let mut writers = FxHashMap::default();
    for (number, variants) in scheduled.launches() {
        let group = &fused.groups[number];
        let Estimate { flops, bytes, nanoseconds, .. } =
            Estimate::of(group, variants, sizes, &scheduled.machine);
        // A group's later launches follow its earlier ones, which count as writing its results.
        let touched = group.operands.iter().chain(&group.results);
        let follows = touched.filter_map(|&value| writers.get(&base(&fused.graph, value)));
        launches.push(LaunchWork {
            kernels: variants.iter().map(|stage| positions[&stage.kernel.name]).collect(),
            follows: follows.copied().sorted().dedup().collect(),
            body: format!("{:#}", group.body),
            flops,
            bytes,
            nanoseconds,
        });
        writers.extend(group.results.iter().map(|&result| (result, launches.len() - 1)));
    }
    launches
}
