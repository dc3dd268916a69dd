//! Builds kernels, so that a schedule reads like the loop nest that it emits.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::gpu::BUFFER_ALIGNMENT;
use super::{
    Argument, BinaryOp, GpuOp, Instruction, Kernel, Operand, Pointer, Reg, Scalar, Statement, Ty,
    Val, Var,
};
use crate::checkpoint;

/// Each pure instruction is emitted once, in the outermost block that has its operands, so no back
/// end needs to find common subexpressions or loop invariants. It follows that a pure instruction
/// must be safe outside the condition that it was written under: divisors are kept from zero.
pub struct Builder(RefCell<State>);

struct State {
    registers: Vec<Register>,
    variables: Vec<Ty>,
    /// The blocks that are open, outermost first.
    blocks: Vec<Block>,
    gpu: Option<super::Block>,
    /// The outermost block that instructions may be hoisted to.
    floor: usize,
}

struct Register {
    ty: Ty,
    depth: usize,
    constant: Option<u64>,
    /// How many of the lowest bits of an index or an address are sure to be zero.
    zeros: u32,
}

#[derive(Default)]
struct Block {
    statements: Vec<Statement>,
    known: FxHashMap<(Instruction, Ty), Reg>,
}

/// A value that loops and branches can change.
#[derive(Clone, Copy)]
pub struct Variable<'b> {
    builder: &'b Builder,
    var: Var,
    ty: Ty,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new(None)
    }
}

impl Builder {
    /// For a GPU, if a block is given.
    pub fn new(gpu: Option<super::Block>) -> Self {
        Self(RefCell::new(State {
            gpu,
            floor: 0,
            registers: Vec::new(),
            variables: Vec::new(),
            blocks: vec![Block::default()],
        }))
    }

    /// How many values have been made so far.
    pub fn values(&self) -> usize {
        self.0.borrow().registers.len()
    }

    pub fn is_for_gpu(&self) -> bool {
        self.gpu_block().is_some()
    }

    pub(super) fn gpu_block(&self) -> Option<super::Block> {
        self.0.borrow().gpu
    }

    pub fn finish(self, name: &str) -> Kernel {
        let State { registers, variables, mut blocks, gpu, .. } = self.0.into_inner();
        let (registers, zeros) = registers.into_iter().map(|own| (own.ty, own.zeros)).unzip();
        let mut body = blocks.remove(0).statements;
        super::sink::sink(&mut body);
        Kernel { name: name.into(), registers, zeros, variables, body, block: gpu }
    }

    /// A size, or an end of the range of tiles.
    pub fn argument(&self, argument: Argument) -> Val<'_> {
        let ty = Ty { scalar: Scalar::I64, lanes: 1 };
        self.fresh(self.pure(Instruction::Argument(argument), ty, &[]))
    }

    /// What `fill` computes from sizes and the thread's number stays in this block, and is computed
    /// each time. A GPU's long loop has more time for that than it has registers.
    pub fn afresh<T>(&self, fill: impl FnOnce() -> T) -> T {
        let depth = self.depth();
        let outer = std::mem::replace(&mut self.0.borrow_mut().floor, depth);
        let result = fill();
        self.0.borrow_mut().floor = outer;
        result
    }

    /// Within [`Self::afresh`], a copy that no back end sees through.
    pub(super) fn fresh<'b>(&'b self, value: Val<'b>) -> Val<'b> {
        let floor = self.0.borrow().floor;
        if floor == 0 {
            return value;
        }
        self.pure_at(floor, Instruction::Gpu(GpuOp::Opaque, vec![value.reg]), value.ty)
    }

    /// A buffer, the scratch memory or the fault word.
    pub fn memory(&self, argument: Argument, of: Scalar) -> Pointer<'_> {
        let address = self.pure(
            Instruction::Argument(argument),
            Ty { scalar: Scalar::Address, lanes: 1 },
            &[],
        );
        Pointer { address, of }
    }

    pub fn index(&self, value: i64) -> Val<'_> {
        self.integer(Scalar::I64, value)
    }

    /// `value` as any type but an address.
    pub fn integer(&self, scalar: Scalar, value: i64) -> Val<'_> {
        if scalar.is_float() {
            self.float(scalar, value as f64)
        } else {
            self.pure(Instruction::Constant(value as u64), Ty { scalar, lanes: 1 }, &[])
        }
    }

    pub fn float(&self, scalar: Scalar, value: f64) -> Val<'_> {
        self.pure(Instruction::Constant(value.to_bits()), Ty { scalar, lanes: 1 }, &[])
    }

    /// The vector 0, 1, 2, ...
    pub fn lane_numbers(&self, scalar: Scalar, lanes: usize) -> Val<'_> {
        self.pure(Instruction::Lanes, Ty { scalar, lanes }, &[])
    }

    pub fn variable<'b>(&'b self, initial: Val<'b>) -> Variable<'b> {
        let var = Var(self.0.borrow().variables.len());
        self.0.borrow_mut().variables.push(initial.ty);
        let variable = Variable { builder: self, var, ty: initial.ty };
        variable.set(initial);
        variable
    }

    /// `for counter in (start..end).step_by(step) { body(counter) }`
    pub fn repeat<'b>(
        &'b self,
        start: impl Operand<'b>,
        end: impl Operand<'b>,
        step: impl Operand<'b>,
        body: impl FnOnce(Val<'b>),
    ) {
        let zero = self.index(0);
        let start = start.like(zero);
        let end = end.like(zero);
        let step = step.like(zero);
        if let (Some(first), Some(end), Some(step)) =
            (start.as_integer(), end.as_integer(), step.as_integer())
        {
            if first >= end {
                return;
            } else if first.saturating_add(step) >= end {
                return body(start);
            }
        }
        let counter = self.register(zero.ty, self.depth() + 1, None);
        self.0.borrow_mut().registers[counter.reg.0].zeros =
            self.zeros(start.reg).min(self.zeros(step.reg));
        let body = self.block(|| body(counter));
        self.push(Statement::Loop {
            counter: counter.reg,
            start: start.reg,
            end: end.reg,
            step: step.reg,
            body,
        });
    }

    pub fn branch(&self, condition: Val<'_>, then: impl FnOnce(), otherwise: impl FnOnce()) {
        match condition.as_integer() {
            Some(0) => otherwise(),
            Some(_) => then(),
            None => {
                let then = self.block(then);
                let otherwise = self.block(otherwise);
                self.push(Statement::If { condition: condition.reg, then, otherwise });
            }
        }
    }

    pub fn when(&self, condition: Val<'_>, then: impl FnOnce()) {
        self.branch(condition, then, || ());
    }

    pub fn fence(&self) {
        self.push(Statement::Fence);
    }

    fn block(&self, fill: impl FnOnce()) -> Vec<Statement> {
        self.0.borrow_mut().blocks.push(Block::default());
        fill();
        self.0.borrow_mut().blocks.pop().map_or(Vec::new(), |block| block.statements)
    }

    fn register(&self, ty: Ty, depth: usize, constant: Option<u64>) -> Val<'_> {
        checkpoint();
        let registers = &mut self.0.borrow_mut().registers;
        registers.push(Register { ty, depth, constant, zeros: 0 });
        Val { builder: self, reg: Reg(registers.len() - 1), ty }
    }

    fn depth(&self) -> usize {
        self.0.borrow().blocks.len() - 1
    }

    pub(super) fn push(&self, statement: Statement) {
        let depth = self.depth();
        self.0.borrow_mut().blocks[depth].statements.push(statement);
    }

    pub(super) fn pure(&self, instruction: Instruction, ty: Ty, operands: &[Val<'_>]) -> Val<'_> {
        let depths = operands.iter().map(|operand| self.0.borrow().registers[operand.reg.0].depth);
        let depth = depths.max().unwrap_or(0);
        self.pure_at(depth, instruction, ty)
    }

    fn pure_at(&self, depth: usize, instruction: Instruction, ty: Ty) -> Val<'_> {
        let key = (instruction, ty);
        if let Some(&reg) = self.0.borrow().blocks[depth].known.get(&key) {
            return Val { builder: self, reg, ty };
        }
        let constant = if let Instruction::Constant(bits) = key.0 { Some(bits) } else { None };
        let value = self.register(ty, depth, constant);
        self.0.borrow_mut().registers[value.reg.0].zeros = self.zeros_of(&key.0);
        let block = &mut self.0.borrow_mut().blocks[depth];
        block.statements.push(Statement::Let(value.reg, key.0.clone()));
        block.known.insert(key, value.reg);
        value
    }

    /// An instruction whose result depends on when it runs.
    pub(super) fn ordered(&self, instruction: Instruction, ty: Ty) -> Val<'_> {
        let value = self.register(ty, self.depth(), None);
        self.push(Statement::Let(value.reg, instruction));
        value
    }

    pub(super) fn zeros(&self, reg: Reg) -> u32 {
        self.0.borrow().registers[reg.0].zeros
    }

    fn zeros_of(&self, instruction: &Instruction) -> u32 {
        use BinaryOp::{Add, And, Mul, Or, Sub, Xor};
        match *instruction {
            Instruction::Argument(Argument::Buffer(_) | Argument::Scratch) if self.is_for_gpu() => {
                BUFFER_ALIGNMENT.ilog2()
            }
            Instruction::Constant(bits) => bits.trailing_zeros(),
            Instruction::Binary(Mul, a, b) => (self.zeros(a) + self.zeros(b)).min(64),
            Instruction::Binary(And, a, b) => self.zeros(a).max(self.zeros(b)),
            Instruction::Binary(Add | Sub | Or | Xor, a, b) | Instruction::Select(_, a, b) => {
                self.zeros(a).min(self.zeros(b))
            }
            Instruction::Element { base, index, of } => {
                self.zeros(base).min(self.zeros(index) + of.bytes().ilog2())
            }
            _ => 0,
        }
    }

    pub(super) fn constant_bits(&self, reg: Reg) -> Option<u64> {
        self.0.borrow().registers[reg.0].constant
    }
}

impl<'b> Variable<'b> {
    pub fn get(self) -> Val<'b> {
        self.builder.ordered(Instruction::Read(self.var), self.ty)
    }

    pub fn set(self, value: Val<'b>) {
        debug_assert_eq!(value.ty.scalar, self.ty.scalar);
        self.builder.push(Statement::Assign(self.var, value.splat(self.ty.lanes).reg));
    }
}
