//! The text of a module, parsed but not yet understood.

mod parse;
mod tokens;

pub use parse::parse;

use crate::memory::Space;

pub struct Source<'a> {
    /// 87 for PTX 8.7.
    pub version: u32,
    pub target: Target,
    pub variables: Vec<Variable<'a>>,
    pub entries: Vec<Entry<'a>>,
}

/// Such as `sm_120a`.
#[derive(Clone, Copy)]
pub struct Target {
    pub capability: u32,
    pub reach: Reach,
}

/// Which GPUs can run a target's code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Later,
    Family,
    Exact,
}

impl Target {
    pub fn runs_on(self, capability: u32) -> bool {
        match self.reach {
            Reach::Later => capability >= self.capability,
            Reach::Family => {
                capability >= self.capability && capability / 10 == self.capability / 10
            }
            Reach::Exact => capability == self.capability,
        }
    }
}

#[derive(Clone)]
pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub alignment: u64,
    /// In bytes. Dynamic shared memory has none.
    pub size: Option<usize>,
    pub initial: Vec<u8>,
}

pub struct Entry<'a> {
    pub name: &'a str,
    pub parameters: Vec<Variable<'a>>,
    pub bounds: Bounds,
    pub body: Vec<Statement<'a>>,
}

/// What an entry's directives ask of a launch.
#[derive(Clone, Copy, Default)]
pub struct Bounds {
    pub required_threads: Option<[u32; 3]>,
    pub most_threads: Option<[u32; 3]>,
    /// For each thread.
    pub most_registers: Option<u32>,
    /// On a multiprocessor.
    pub least_blocks: Option<u32>,
    pub cluster: Option<[u32; 3]>,
    pub needs_cluster: bool,
}

pub enum Statement<'a> {
    Open,
    Close,
    /// With a count, the registers are `name0`, `name1` and so on.
    Registers {
        name: &'a str,
        bits: u32,
        count: Option<u32>,
    },
    Variable(Variable<'a>),
    Label(&'a str),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub line: u32,
    pub text: &'a str,
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    Not(&'a str),
    Integer(u64),
    /// `0f` and the bits of an f32.
    Single(u32),
    Double(f64),
    Vector(Vec<Operand<'a>>),
    /// `a|b`.
    Pair(Box<[Operand<'a>; 2]>),
    Address(Box<Operand<'a>>, u64),
    /// The address of a tensor map, and coordinates.
    Tensor(Box<Operand<'a>>, Vec<Operand<'a>>),
}
