//! A kernel, decoded and ready to run.

use std::sync::OnceLock;
use std::{fmt, slice};

use petgraph::algo::dominators;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::cluster::unravel;
use crate::decoder::Decoder;
use crate::device::Model;
use crate::fault::{Result, ensure};
use crate::flights::Uses;
use crate::instructions;
use crate::memory::{RANK_SHIFT, Space};
use crate::names::{Labels, Layout, Names, Placed};
use crate::syntax::{self, Bounds, Entry, Source, Statement, Target};
use crate::warp::{Condition, LANES, Slot, Step, WARPGROUP};

pub struct Kernel {
    pub(crate) name: String,
    pub(crate) bounds: Bounds,
    pub(crate) layout: Layout,
    pub(crate) code: Vec<Instruction>,
    depths: OnceLock<Vec<u32>>,
}

pub struct Instruction {
    pub line: u32,
    pub text: String,
    pub guard: Option<Condition>,
    pub op: Op,
    pub uses: Uses,
}

pub type Action = Box<dyn Fn(&mut Step) -> Result<()> + Send + Sync>;

pub enum Op {
    /// Run by whichever lanes reach it.
    Plain(Action),
    /// Run once all its members have reached it.
    Collective(Members, Action),
    /// Arrives at a named barrier, which is for so many threads or else for the whole block.
    Barrier {
        name: Slot,
        threads: Option<Slot>,
        waits: bool,
    },
    ClusterArrive {
        releases: bool,
    },
    ClusterWait,
    SetRegisters {
        count: u32,
        grows: bool,
    },
    Branch {
        target: usize,
        uniform: bool,
    },
    Exit,
    Trap,
}

#[derive(Clone, Copy)]
pub enum Members {
    /// All 32 lanes, none of which may have exited.
    Warp,
    /// The same of four warps.
    Warpgroup,
    /// The lanes that have not exited.
    Live,
    /// The lanes that this mask names and that have not exited.
    Mask(Slot),
}

impl Op {
    pub fn members(&self) -> Option<Members> {
        match *self {
            Self::Collective(members, _) => Some(members),
            Self::Barrier { .. } | Self::ClusterArrive { .. } | Self::ClusterWait => {
                Some(Members::Live)
            }
            Self::SetRegisters { .. } => Some(Members::Warpgroup),
            Self::Plain(_) | Self::Branch { .. } | Self::Exit | Self::Trap => None,
        }
    }

    pub fn plain(action: impl Fn(&mut Step) -> Result<()> + Send + Sync + 'static) -> Self {
        Self::Plain(Box::new(action))
    }

    pub fn collective(
        members: Members,
        action: impl Fn(&mut Step) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::Collective(members, Box::new(action))
    }

    pub fn map<const N: usize>(
        result: Slot,
        sources: [Slot; N],
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Self {
        Self::plain(move |step| {
            let (values, defined) = step.compute(sources, &f);
            step.write(result, &values, defined);
            Ok(())
        })
    }
}

impl Kernel {
    pub(crate) fn decode<'a>(
        source: &Source<'a>,
        entry: &Entry<'a>,
        globals: &[Placed],
    ) -> Result<Self> {
        let has_clusters = source.target.capability >= 90;
        let wants_clusters = entry.bounds.cluster.is_some() || entry.bounds.needs_cluster;
        ensure!(has_clusters || !wants_clusters, Architecture, "clusters need sm_90");
        let mut labels = labels_by_scope(&entry.body)?.into_iter();
        let mut names = Names::new(globals);
        names.layout.needs_views = wants_clusters;
        names.open(labels.next().unwrap_or_default());
        let shared = source.variables.iter().filter(|variable| variable.space == Space::Shared);
        for variable in shared {
            names.declare(variable);
        }
        for parameter in &entry.parameters {
            names.declare(parameter);
            names.place(parameter.name)?;
        }

        let mut code = Vec::new();
        for statement in &entry.body {
            match statement {
                Statement::Open => names.open(labels.next().unwrap_or_default()),
                Statement::Close => names.close(),
                &Statement::Registers { name, bits, count } => {
                    names.declare_registers(name, bits, count)
                }
                Statement::Variable(variable) => names.declare(variable),
                Statement::Label(_) => {}
                Statement::Instruction(written @ syntax::Instruction { line, text, .. }) => {
                    let decoded = Instruction::decode(written, &mut names, source.target);
                    code.push(decoded.map_err(|fault| fault.at(format!("line {line}: {text}")))?);
                }
            }
        }
        let is_too_high = |variable: &Placed| {
            variable.space == Space::Shared && variable.address >> RANK_SHIFT != 0
        };
        ensure!(
            !wants_clusters || !names.layout.variables.iter().any(is_too_high),
            UnknownInstruction,
            "a cluster with so many variables in shared memory is not emulated"
        );
        let uses = Uses::default();
        code.push(Instruction { line: 0, text: "exit".into(), guard: None, op: Op::Exit, uses });
        Ok(Self {
            name: entry.name.into(),
            bounds: entry.bounds,
            layout: names.layout,
            code,
            depths: OnceLock::new(),
        })
    }

    pub(crate) fn variables(&self, space: Space) -> impl Iterator<Item = &Placed> {
        self.layout.variables.iter().filter(move |variable| variable.space == space)
    }

    /// In bytes.
    pub fn parameter_sizes(&self) -> impl Iterator<Item = usize> {
        self.variables(Space::Parameter).filter_map(|parameter| parameter.size)
    }

    /// The bytes of shared memory that it declares, to which a launch may add.
    pub fn static_shared(&self) -> usize {
        self.variables(Space::Shared).filter_map(|variable| variable.size).sum()
    }

    /// The most threads that a block may have.
    pub(crate) fn thread_limit(&self) -> u32 {
        let bound = self.bounds.required_threads.or(self.bounds.most_threads);
        bound.map_or(1024, |extent| extent.iter().product::<u32>().min(1024))
    }

    /// What each thread starts with. Unless the directives settle it, ptxas ignores `setmaxnreg`.
    pub(crate) fn registers(&self) -> Option<u32> {
        let Bounds { required_threads, most_threads, most_registers, least_blocks, .. } =
            self.bounds;
        if let Some(count) = most_registers {
            return Some(count.next_multiple_of(8));
        }
        let threads = required_threads.or(most_threads)?.iter().product::<u32>() * least_blocks?;
        // Each quarter of a multiprocessor has its own registers, for one warp in four.
        let charged = threads.next_multiple_of((WARPGROUP * LANES) as u32);
        Some((Model::REGISTERS.checked_div(charged)? / 8 * 8).min(256))
    }

    pub(crate) fn sets_registers(&self) -> bool {
        self.code.iter().any(|instruction| matches!(instruction.op, Op::SetRegisters { .. }))
    }

    pub(crate) fn cluster_shape(&self) -> [u32; 3] {
        self.bounds.cluster.unwrap_or([1; 3])
    }

    pub(crate) fn cluster_size(&self) -> usize {
        self.cluster_shape().iter().map(|&size| size as usize).product()
    }

    /// The place in the grid of one of a cluster's blocks.
    pub(crate) fn block_at(&self, cluster: [u32; 3], rank: usize) -> [u32; 3] {
        let shape = self.cluster_shape();
        let within = unravel(rank, shape);
        [0, 1, 2].map(|axis| cluster[axis] * shape[axis] + within[axis])
    }

    /// How many instructions every way out from each must pass. Lanes that have diverged meet again
    /// as early as they can if the deepest always runs first, however the code is laid out.
    pub(crate) fn depths(&self) -> &[u32] {
        self.depths.get_or_init(|| {
            let end = self.code.len();
            let backwards = self.code.iter().enumerate().flat_map(|(at, instruction)| {
                let (jump, goes_on) = match instruction.op {
                    Op::Branch { target, .. } => (Some(target), false),
                    Op::Exit => (Some(end), false),
                    Op::Trap => (None, false),
                    _ => (None, true),
                };
                let next = (goes_on || instruction.guard.is_some()).then_some(at + 1);
                jump.into_iter().chain(next).map(move |successor| (successor as u32, at as u32))
            });
            let graph = DiGraph::<(), ()>::from_edges(backwards);
            let tree = dominators::simple_fast(&graph, NodeIndex::new(end));
            let mut children = vec![Vec::new(); end + 1];
            for at in 0..end {
                if let Some(parent) = tree.immediate_dominator(NodeIndex::new(at)) {
                    children[parent.index()].push(at);
                }
            }
            let mut depths = vec![u32::MAX; end + 1];
            let mut pending = vec![(end, 0)];
            while let Some((at, depth)) = pending.pop() {
                depths[at] = depth;
                pending.extend(children[at].iter().map(|&child| (child, depth + 1)));
            }
            depths
        })
    }
}

/// In the order in which the scopes open. A branch may come before its label.
fn labels_by_scope<'a>(body: &[Statement<'a>]) -> Result<Vec<Labels<'a>>> {
    let mut scopes = vec![Labels::default()];
    let mut open = vec![0];
    let mut position = 0;
    for statement in body {
        match *statement {
            Statement::Open => {
                open.push(scopes.len());
                scopes.push(Labels::default());
            }
            Statement::Close => _ = open.pop(),
            Statement::Label(name) => {
                let is_new = scopes[open[open.len() - 1]].insert(name, position).is_none();
                ensure!(is_new, Malformed, "`{name}` labels two places");
            }
            Statement::Instruction(_) => position += 1,
            Statement::Registers { .. } | Statement::Variable(_) => {}
        }
    }
    Ok(scopes)
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.text)
    }
}

impl Instruction {
    fn decode<'a>(
        written: &syntax::Instruction<'a>,
        names: &mut Names<'a>,
        target: Target,
    ) -> Result<Self> {
        let guard = written.guard.as_ref();
        let guard = guard.map(|guard| {
            Decoder::new(names, target, Vec::new(), slice::from_ref(guard)).condition()
        });
        let mut parts = written.opcode.split('.');
        let name = parts.next().unwrap_or_default();
        let mut decoder = Decoder::new(names, target, parts.collect(), &written.operands);
        let op = instructions::decode(name, &mut decoder)?;
        let uses = decoder.finish()?;
        let text = written.text.split_ascii_whitespace().collect::<Vec<_>>().join(" ");
        Ok(Self { line: written.line, text, guard: guard.transpose()?, op, uses })
    }

    pub fn opcode(&self) -> &str {
        self.text.split(' ').find(|word| !word.starts_with('@')).unwrap_or_default()
    }
}
