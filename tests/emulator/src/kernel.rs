//! A kernel, decoded and ready to run.

use std::slice;
use std::sync::OnceLock;

use petgraph::algo::dominators;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::decoder::Decoder;
use crate::fault::{Result, ensure};
use crate::instructions;
use crate::memory::Space;
use crate::names::{Layout, Names, Placed};
use crate::syntax::{self, Entry, Source, Statement, Target};
use crate::warp::{Condition, Slot, Step};

pub struct Kernel {
    pub(crate) name: String,
    pub(crate) required_threads: Option<[u32; 3]>,
    pub(crate) most_threads: Option<[u32; 3]>,
    pub(crate) layout: Layout,
    pub(crate) code: Vec<Instruction>,
    depths: OnceLock<Vec<u32>>,
}

pub struct Instruction {
    pub line: u32,
    pub text: String,
    pub guard: Option<Condition>,
    pub op: Op,
}

pub type Action = Box<dyn Fn(&mut Step) -> Result<()> + Send + Sync>;

pub enum Op {
    /// Run by whichever lanes reach it.
    Plain(Action),
    /// Run once all its members have reached it.
    Collective(Members, Action),
    /// Waits for the block, at the barrier of this number.
    Barrier(u64),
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
    /// The lanes that this mask names and that have not exited.
    Mask(Slot),
}

impl Op {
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
        let mut names = Names::new(globals);
        let shared = source.variables.iter().filter(|variable| variable.space == Space::Shared);
        for variable in shared {
            names.declare(variable);
        }
        for parameter in &entry.parameters {
            names.declare(parameter);
            names.place(parameter.name)?;
        }
        let mut position = 0;
        for statement in &entry.body {
            if let Statement::Label(name) = statement {
                let is_new = names.labels.insert(name, position).is_none();
                ensure!(is_new, Malformed, "`{name}` labels two places");
            }
            position += usize::from(matches!(statement, Statement::Instruction(_)));
        }

        let mut code = Vec::new();
        for statement in &entry.body {
            match statement {
                Statement::Open => names.open(),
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
        code.push(Instruction { line: 0, text: "exit".into(), guard: None, op: Op::Exit });
        Ok(Self {
            name: entry.name.into(),
            required_threads: entry.required_threads,
            most_threads: entry.most_threads,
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
        let bound = self.required_threads.or(self.most_threads);
        bound.map_or(1024, |extent| extent.iter().product::<u32>().min(1024))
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
        decoder.finish()?;
        let text = written.text.split_ascii_whitespace().collect::<Vec<_>>().join(" ");
        Ok(Self { line: written.line, text, guard: guard.transpose()?, op })
    }

    pub fn opcode(&self) -> &str {
        self.text.split(' ').find(|word| !word.starts_with('@')).unwrap_or_default()
    }
}
