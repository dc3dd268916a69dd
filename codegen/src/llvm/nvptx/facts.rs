//! What decides how an access is written on a GPU: where its address points, and how it is aligned.

use opweld_ir::kernel::{Argument, BinaryOp, Instruction, Kernel, Reg, Statement};

/// The known zeros of zero itself.
const ALL: u32 = 64;

#[derive(Clone, Copy, Default)]
struct Fact {
    /// How many of its low bits are sure to be zero.
    zeros: u32,
    /// For an address, the memory that it is in.
    origin: Option<Argument>,
    /// Whether all its lanes are sure to be equal.
    is_uniform: bool,
}

#[derive(Default)]
pub(in crate::llvm) struct Facts {
    registers: Vec<Fact>,
    written: Vec<Option<Argument>>,
    /// One more than the greatest number of a buffer that the kernel uses.
    pub buffers: usize,
}

impl Facts {
    pub fn of(kernel: &Kernel) -> Self {
        let registers = vec![Fact::default(); kernel.registers.len()];
        let mut facts = Self { registers, ..Self::default() };
        facts.learn(kernel, &kernel.body);
        facts
    }

    /// In bytes, and no more than an instruction can use.
    pub fn alignment(&self, address: Reg) -> usize {
        1 << self.zeros(address).min(4)
    }

    pub fn origin(&self, address: Reg) -> Option<Argument> {
        self.registers[address.0].origin
    }

    pub fn is_read_only(&self, address: Reg) -> bool {
        !self.written.contains(&self.origin(address))
    }

    pub fn is_uniform(&self, reg: Reg) -> bool {
        self.registers[reg.0].is_uniform
    }

    fn zeros(&self, reg: Reg) -> u32 {
        self.registers[reg.0].zeros
    }

    fn learn(&mut self, kernel: &Kernel, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Let(reg, instruction) => {
                    let is_splat =
                        matches!(instruction, Instruction::Splat(_) | Instruction::Constant(_));
                    let is_uniform = is_splat || kernel.registers[reg.0].lanes == 1;
                    self.registers[reg.0] = Fact { is_uniform, ..self.result(instruction) };
                    if let Instruction::Argument(Argument::Buffer(number)) = instruction {
                        self.buffers = self.buffers.max(number + 1);
                    }
                }
                Statement::Store { address, .. } => self.written.push(self.origin(*address)),
                Statement::Loop { counter, start, step, body, .. } => {
                    self.registers[counter.0].zeros = self.zeros(*start).min(self.zeros(*step));
                    self.learn(kernel, body);
                }
                Statement::If { then, otherwise, .. } => {
                    self.learn(kernel, then);
                    self.learn(kernel, otherwise);
                }
                _ => {}
            }
        }
    }

    fn result(&self, instruction: &Instruction) -> Fact {
        use BinaryOp::{Add, And, Mul, Or, Sub, Xor};
        let (zeros, origin) = match *instruction {
            Instruction::Argument(memory @ (Argument::Buffer(_) | Argument::Scratch)) => {
                (4, Some(memory))
            }
            Instruction::Argument(Argument::Fault) => (3, Some(Argument::Fault)),
            Instruction::Constant(bits) => (bits.trailing_zeros(), None),
            Instruction::Binary(Add | Sub | Or | Xor, a, b) | Instruction::Select(_, a, b) => {
                (self.zeros(a).min(self.zeros(b)), self.origin(a))
            }
            Instruction::Binary(And, a, b) => (self.zeros(a).max(self.zeros(b)), None),
            Instruction::Binary(Mul, a, b) => ((self.zeros(a) + self.zeros(b)).min(ALL), None),
            Instruction::Element { base, index, of } => {
                (self.zeros(base).min(self.zeros(index) + of.bytes().ilog2()), self.origin(base))
            }
            _ => (0, None),
        };
        Fact { zeros, origin, is_uniform: false }
    }
}
