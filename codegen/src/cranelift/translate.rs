//! Kernel IR to CLIF: the function, its control flow, and which value each register stands for.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{
    AbiParam, Block, Function, InstBuilder, Signature, UserFuncName, Value, types,
};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use opweld_ir::kernel::{Argument, Instruction, Kernel, Reg, Statement, Ty};

use super::arithmetic::is_shift;
use super::memory::{Decoys, Location, Mask, UNALIGNED};
use super::parts::{Parts, Writer, part_count, part_type};

/// A displacement that leaves room in 32 bits for a lane's offset.
const MOST_DISPLACEMENT: u64 = 1 << 30;

pub(super) fn function(kernel: &Kernel, isa: &dyn TargetIsa) -> Function {
    let mut signature = Signature::new(isa.default_call_conv());
    signature.params.extend([AbiParam::new(types::I64); 6]);
    let mut function =
        Function::with_name_signature(UserFuncName::testcase(&kernel.name), signature);
    let mut context = FunctionBuilderContext::new();
    let mut w = Writer { b: FunctionBuilder::new(&mut function, &mut context) };

    let entry = w.b.create_block();
    w.b.append_block_params_for_function_params(entry);
    w.enter(entry);
    let declare = |&ty: &Ty| (0..part_count(ty)).map(|_| w.b.declare_var(part_type(ty))).collect();
    let mut translator = Translator {
        kernel,
        variables: kernel.variables.iter().map(declare).collect(),
        registers: vec![Meaning::Constant(0); kernel.registers.len()],
        parameters: std::array::from_fn(|index| w.b.block_params(entry)[index]),
        decoys: w.decoys(),
        w,
    };
    translator.block(&kernel.body);
    translator.w.b.ins().return_(&[]);
    translator.w.b.finalize(isa.frontend_config());
    function
}

struct Translator<'k, 'f> {
    kernel: &'k Kernel,
    w: Writer<'f>,
    /// One for each part of each variable.
    variables: Vec<Vec<Variable>>,
    registers: Vec<Meaning>,
    parameters: [Value; 6],
    decoys: Decoys,
}

/// What is cheaper to make again than to keep in a register is made at each use. The builder hoists
/// it out of every loop, and the register allocator would spill it.
#[derive(Clone)]
enum Meaning {
    Constant(u64),
    /// An address plus a constant.
    Displaced(Value, i32),
    /// A scalar, and the vector that has it in each lane.
    Splat(Reg, Parts),
    Computed(Parts),
}

impl Writer<'_> {
    /// Goes on in a block that all its predecessors already lead to.
    pub fn enter(&mut self, block: Block) {
        self.b.switch_to_block(block);
        self.b.seal_block(block);
    }
}

impl Translator<'_, '_> {
    fn ty(&self, reg: Reg) -> Ty {
        self.kernel.registers[reg.0]
    }

    fn get(&mut self, reg: Reg) -> Parts {
        let ty = self.ty(reg);
        match self.registers[reg.0] {
            Meaning::Constant(bits) => self.w.constant(bits, ty),
            Meaning::Displaced(address, offset) => {
                Parts::one(ty, self.w.b.ins().iadd_imm_s(address, i64::from(offset)))
            }
            Meaning::Splat(_, ref parts) | Meaning::Computed(ref parts) => parts.clone(),
        }
    }

    fn scalar(&mut self, reg: Reg) -> Value {
        self.get(reg).values[0]
    }

    /// One scalar if the lanes are known to be equal, and otherwise the vector.
    fn uniform(&mut self, reg: Reg) -> Parts {
        match self.registers[reg.0] {
            Meaning::Constant(bits) => self.w.constant(bits, Ty { lanes: 1, ..self.ty(reg) }),
            Meaning::Splat(scalar, _) => self.get(scalar),
            _ => self.get(reg),
        }
    }

    fn location(&mut self, address: Reg) -> Location {
        match self.registers[address.0] {
            Meaning::Displaced(address, offset) => Location::Consecutive(address, offset),
            _ if self.ty(address).lanes == 1 => Location::Consecutive(self.scalar(address), 0),
            _ => Location::Scattered(self.get(address)),
        }
    }

    fn mask(&mut self, mask: Option<Reg>) -> Option<Mask> {
        mask.map(|mask| Mask { lanes: self.get(mask), decoys: self.decoys })
    }

    fn block(&mut self, statements: &[Statement]) {
        for statement in statements {
            self.statement(statement);
        }
    }

    fn statement(&mut self, statement: &Statement) {
        match *statement {
            Statement::Let(reg, ref instruction) => {
                self.registers[reg.0] = self.meaning(instruction, self.ty(reg));
            }
            Statement::Assign(var, value) => {
                let value = self.get(value);
                for (&variable, part) in self.variables[var.0].iter().zip(value.values) {
                    self.w.b.def_var(variable, part);
                }
            }
            Statement::Store { address, value, mask } => self.store(address, value, mask),
            // Cranelift has no cache hints. An ordinary store means the same, and needs no fence.
            Statement::Stream { address, value } => self.store(address, value, None),
            Statement::Fence | Statement::Prefetch(_) => {}
            Statement::Gpu(..) => unreachable!("only LLVM serves GPUs"),
            Statement::Loop { counter, start, end, step, ref body } => {
                self.repeat(counter, [start, end, step], body);
            }
            Statement::If { condition, ref then, ref otherwise } => {
                self.branch(condition, then, otherwise);
            }
        }
    }

    fn store(&mut self, address: Reg, value: Reg, mask: Option<Reg>) {
        let value = self.get(value);
        let at = self.location(address);
        let mask = self.mask(mask);
        self.w.store(&value, &at, mask.as_ref());
    }

    /// Tested once before and then at the bottom, so that an iteration takes one branch.
    fn repeat(&mut self, counter: Reg, [start, end, step]: [Reg; 3], body: &[Statement]) {
        let [top, exit] = [(); 2].map(|()| self.w.b.create_block());
        let current = self.w.b.append_block_param(top, types::I64);
        self.registers[counter.0] = Meaning::Computed(Parts::one(self.ty(counter), current));
        let go_on_with = |this: &mut Self, next: Value| {
            let end = this.scalar(end);
            let is_inside = this.w.b.ins().icmp(IntCC::SignedLessThan, next, end);
            this.w.b.ins().brif(is_inside, top, &[next.into()], exit, &[]);
        };

        let start = self.scalar(start);
        go_on_with(self, start);
        self.w.b.switch_to_block(top);
        self.block(body);
        let step = self.scalar(step);
        let next = self.w.b.ins().iadd(current, step);
        go_on_with(self, next);
        self.w.b.seal_block(top);
        self.w.enter(exit);
    }

    fn branch(&mut self, condition: Reg, then: &[Statement], otherwise: &[Statement]) {
        let [yes, no, join] = [(); 3].map(|()| self.w.b.create_block());
        let condition = self.scalar(condition);
        self.w.b.ins().brif(condition, yes, &[], no, &[]);
        for (block, statements) in [(yes, then), (no, otherwise)] {
            self.w.enter(block);
            self.block(statements);
            self.w.b.ins().jump(join, &[]);
        }
        self.w.enter(join);
    }

    fn meaning(&mut self, instruction: &Instruction, ty: Ty) -> Meaning {
        Meaning::Computed(match *instruction {
            Instruction::Argument(argument) => Parts::one(ty, self.argument(argument)),
            Instruction::Constant(bits) => return Meaning::Constant(bits),
            Instruction::Lanes => self.w.lane_numbers(ty),
            Instruction::Splat(x) => {
                let scalar = self.get(x);
                return Meaning::Splat(x, self.w.splat(&scalar, ty.lanes));
            }
            Instruction::Extract(x, lane) => {
                let x = self.get(x);
                self.w.extract(&x, lane)
            }
            Instruction::Shuffle(a, b, ref lanes) => {
                let [a, b] = [a, b].map(|x| self.get(x));
                self.w.shuffle(&a, &b, lanes)
            }
            Instruction::Any(x) => {
                let x = self.get(x);
                Parts::one(ty, self.w.any(&x))
            }
            Instruction::Unary(op, x) => {
                let x = self.get(x);
                self.w.unary(op, &x)
            }
            Instruction::Binary(op, a, b) => {
                let a = self.get(a);
                let b = if is_shift(op) { self.uniform(b) } else { self.get(b) };
                self.w.binary(op, &a, &b)
            }
            Instruction::Compare(op, a, b) => {
                let [a, b] = [a, b].map(|x| self.get(x));
                self.w.compare(op, &a, &b)
            }
            Instruction::Fma(a, b, c) => {
                let operands = [a, b, c].map(|x| self.get(x));
                self.w.fma(operands.each_ref())
            }
            Instruction::Dot(..) => {
                unreachable!("a schedule for Cranelift spells its dot products out")
            }
            Instruction::Select(condition, yes, no) => {
                let [condition, yes, no] = [condition, yes, no].map(|x| self.get(x));
                self.w.select(&condition, &yes, &no)
            }
            Instruction::Convert(conversion, x) => {
                let x = self.get(x);
                self.w.convert(conversion, &x, ty.scalar)
            }
            Instruction::Element { base, index, of } => {
                if let Some(displaced) = self.displaced(base, index, of.bytes()) {
                    return displaced;
                }
                let [base, index] = [base, index].map(|x| self.get(x));
                self.w.element(&base, &index, of)
            }
            Instruction::Load { address, mask } => {
                let at = self.location(address);
                let mask = self.mask(mask);
                self.w.load(ty, &at, mask.as_ref())
            }
            Instruction::Gpu(..) => unreachable!("only LLVM serves GPUs"),
            Instruction::Read(var) => {
                let parts = self.variables[var.0].iter().map(|&part| self.w.b.use_var(part));
                Parts { ty, values: parts.collect() }
            }
        })
    }

    fn argument(&mut self, argument: Argument) -> Value {
        let [buffers, sizes, scratch, first, end, fault] = self.parameters;
        let (table, index) = match argument {
            Argument::Buffer(index) => (buffers, index),
            Argument::Size(index) => (sizes, index),
            Argument::Scratch => return scratch,
            Argument::FirstTile => return first,
            Argument::EndTile => return end,
            Argument::Fault => return fault,
        };
        self.w.b.ins().load(types::I64, UNALIGNED, table, 8 * index as i32)
    }

    /// An element at a small constant index.
    fn displaced(&mut self, base: Reg, index: Reg, size: usize) -> Option<Meaning> {
        let Meaning::Constant(bits) = self.registers[index.0] else { return None };
        let Location::Consecutive(address, offset) = self.location(base) else { return None };
        let Ty { scalar, lanes: 1 } = self.ty(index) else { return None };
        let unused = 64 - 8 * scalar.bytes();
        let bytes = ((bits as i64) << unused >> unused).checked_mul(size as i64)?;
        let offset = bytes.checked_add(offset.into())?;
        (offset.unsigned_abs() < MOST_DISPLACEMENT)
            .then_some(Meaning::Displaced(address, offset as i32))
    }
}
