//! What decides how an access is written on a GPU: where its address points, and who writes there.

use opweld_ir::kernel::{Argument, GpuEffect, HopperEffect, Instruction, Kernel, Reg, Statement};

#[derive(Clone, Copy, Default)]
struct Fact {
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
    /// The same for tensor maps.
    pub maps: usize,
}

impl Facts {
    pub fn of(kernel: &Kernel) -> Self {
        let registers = vec![Fact::default(); kernel.registers.len()];
        let mut facts = Self { registers, ..Self::default() };
        facts.learn(kernel, &kernel.body);
        facts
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

    fn learn(&mut self, kernel: &Kernel, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Let(reg, instruction) => {
                    let is_splat =
                        matches!(instruction, Instruction::Splat(_) | Instruction::Constant(_));
                    let is_uniform = is_splat || kernel.registers[reg.0].lanes == 1;
                    self.registers[reg.0] =
                        Fact { origin: self.origin_of(instruction), is_uniform };
                    if let Instruction::Argument(Argument::Buffer(number)) = instruction {
                        self.buffers = self.buffers.max(number + 1);
                    }
                }
                Statement::Store { address, .. } => self.written.push(self.origin(*address)),
                Statement::Gpu(GpuEffect::Hopper(HopperEffect::CopyBox { map, .. }), _) => {
                    self.maps = self.maps.max(map + 1);
                }
                Statement::Loop { body, .. } => self.learn(kernel, body),
                Statement::If { then, otherwise, .. } => {
                    self.learn(kernel, then);
                    self.learn(kernel, otherwise);
                }
                _ => {}
            }
        }
    }

    fn origin_of(&self, instruction: &Instruction) -> Option<Argument> {
        match *instruction {
            Instruction::Argument(
                memory @ (Argument::Buffer(_) | Argument::Scratch | Argument::Fault),
            ) => Some(memory),
            Instruction::Element { base, .. } | Instruction::Select(_, base, _) => {
                self.origin(base)
            }
            _ => None,
        }
    }
}
