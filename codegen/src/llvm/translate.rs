//! Kernel IR to the text of LLVM IR, one instruction at a time.

use itertools::Itertools;
use opweld_ir::kernel::{Argument, Conversion, Instruction, Kernel, Reg, Scalar, Statement, Ty};

use super::dot;
use super::nvptx::Facts;
use super::spelling::{
    binary, cast, comparison, constant, lane_list, scalar_name, type_name, unary_intrinsic,
};
use crate::Processor;

/// No calls to memset or memcpy, and vectors as wide as they are written.
const ATTRIBUTES: &str =
    r#"nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512""#;

/// A streaming store, and a loop that nearly always repeats.
const METADATA: &str = r#"!0 = !{i32 1}
!1 = !{!"branch_weights", i32 1000000, i32 1}
"#;

/// A loop that assigns this often is a register tile, and is marked as hot. LLVM would otherwise
/// guess heat from nesting, and spill the tile's sums to keep constants of some deeper loop.
const HOT_ASSIGNMENTS: usize = 24;

/// A GPU's loop with this many statements is not to be unrolled.
const LONG_GPU_LOOP: usize = 128;

/// Nor is one with this many stores, which its schedule has unrolled as far as the registers allow.
const UNROLLED_STORES: usize = 4;

pub(super) fn module(kernel: &Kernel, processor: Processor) -> String {
    let operands = (0..kernel.registers.len()).map(|reg| format!("%r{reg}")).collect();
    let facts = kernel.block.map_or_else(Facts::default, |_| Facts::of(kernel));
    let mut function =
        Function { kernel, processor, facts, operands, text: String::new(), names: 0 };
    for (var, &ty) in kernel.variables.iter().enumerate() {
        function.line(format!("%v{var} = alloca {}", type_name(ty)));
    }
    function.block(&kernel.body);
    if let Some(block) = kernel.block {
        return function.gpu_module(block);
    }
    let parameters = "ptr %buffers, ptr %sizes, ptr %scratch, i64 %first, i64 %end, ptr %fault";
    format!(
        "define void @{}({parameters}) {ATTRIBUTES}{} {{\n{}ret void\n}}\n{METADATA}",
        kernel.name,
        dot::features(kernel),
        function.text
    )
}

pub(super) struct Function<'k> {
    pub kernel: &'k Kernel,
    pub processor: Processor,
    /// Found only for a GPU.
    pub facts: Facts,
    /// How each register is written: a name or a constant.
    pub operands: Vec<String>,
    pub text: String,
    names: usize,
}

impl Function<'_> {
    pub fn line(&mut self, line: String) {
        self.text += &line;
        self.text.push('\n');
    }

    fn fresh(&mut self) -> usize {
        self.names += 1;
        self.names
    }

    /// Emits an instruction and gives the name of its result.
    pub fn value(&mut self, instruction: String) -> String {
        let name = format!("%t{}", self.fresh());
        self.line(format!("{name} = {instruction}"));
        name
    }

    pub fn ty(&self, reg: Reg) -> Ty {
        self.kernel.registers[reg.0]
    }

    pub fn typed(&self, reg: Reg) -> String {
        format!("{} {}", type_name(self.ty(reg)), self.operands[reg.0])
    }

    fn list(&self, regs: &[Reg]) -> String {
        regs.iter().map(|&reg| self.typed(reg)).join(", ")
    }

    fn block(&mut self, statements: &[Statement]) {
        for statement in statements {
            if self.kernel.block.is_none() || !self.gpu_statement(statement) {
                self.statement(statement);
            }
        }
    }

    fn statement(&mut self, statement: &Statement) {
        let line = match statement {
            Statement::Let(reg, instruction) => {
                self.operands[reg.0] = self.operand(instruction, self.ty(*reg));
                return;
            }
            Statement::Assign(var, value) => {
                format!("store {}, ptr %v{}", self.typed(*value), var.0)
            }
            &Statement::Store { address, value, mask: None } => {
                format!("store {}, align 1", self.list(&[value, address]))
            }
            &Statement::Store { address, value, mask: Some(mask) } => {
                let Ty { scalar, lanes } = self.ty(value);
                // LLVM 22 folds a truncation into the store, and then stores the wide element if it
                // finds that the mask has a single lane.
                let may_truncate = self.processor == Processor::X86_64V4
                    && lanes > 1
                    && matches!(scalar, Scalar::I8 | Scalar::I16 | Scalar::I32);
                let mask = if may_truncate {
                    self.opaque_mask(mask, Ty { scalar: Scalar::I32, lanes })
                } else {
                    self.typed(mask)
                };
                format!("call void @llvm.masked.store({}, {mask})", self.list(&[value, address]))
            }
            &Statement::Stream { address, value } => {
                let Ty { scalar, lanes } = self.ty(value);
                let bytes = scalar.bytes() * lanes;
                // LLVM would fold a truncation into the store, and forget to stream it.
                let words = self.opaque(&self.typed(value), bytes);
                format!("store {words}, {}, align {bytes}, !nontemporal !0", self.typed(address))
            }
            Statement::Gpu(..) => unreachable!("the kernel is not for a GPU"),
            Statement::Fence if self.processor == Processor::Aarch64 => "fence release".into(),
            Statement::Fence => "call void @llvm.x86.sse.sfence()".into(),
            Statement::Prefetch(address) => {
                format!("call void @llvm.prefetch({}, i32 0, i32 2, i32 1)", self.typed(*address))
            }
            Statement::Loop { counter, start, end, step, body } => {
                return self.repeat(*counter, [*start, *end, *step], body);
            }
            Statement::If { condition, then, otherwise } => {
                let id = self.fresh();
                self.line(format!(
                    "br {}, label %then{id}, label %else{id}\nthen{id}:",
                    self.typed(*condition)
                ));
                self.block(then);
                self.line(format!("br label %join{id}\nelse{id}:"));
                self.block(otherwise);
                format!("br label %join{id}\njoin{id}:")
            }
        };
        self.line(line);
    }

    /// Tested once before and then at the bottom, so that an iteration takes one branch.
    fn repeat(&mut self, counter: Reg, range: [Reg; 3], body: &[Statement]) {
        let [start, end, step] = range.map(|reg| self.operands[reg.0].clone());
        let id = self.fresh();
        let counter = self.operands[counter.0].clone();
        self.line(format!("br label %enter{id}\nenter{id}:"));
        let any = self.value(format!("icmp slt i64 {start}, {end}"));
        self.line(format!("br i1 {any}, label %loop{id}, label %exit{id}\nloop{id}:"));
        self.line(format!("{counter} = phi i64 [{start}, %enter{id}], [%next{id}, %latch{id}]"));
        self.block(body);
        self.line(format!(
            "br label %latch{id}\nlatch{id}:\n%next{id} = add nsw i64 {counter}, {step}"
        ));
        let more = self.value(format!("icmp slt i64 %next{id}, {end}"));
        let assignments =
            body.iter().filter(|statement| matches!(statement, Statement::Assign(..)));
        let stores = body.iter().filter(|statement| matches!(statement, Statement::Store { .. }));
        let is_unrolled = body.len() >= LONG_GPU_LOOP || stores.count() >= UNROLLED_STORES;
        let notes = match self.kernel.block {
            // ptxas would unroll by its own lights, and spill.
            Some(_) if is_unrolled => ", !llvm.loop !0",
            None if assignments.count() >= HOT_ASSIGNMENTS => ", !prof !1",
            _ => "",
        };
        self.line(format!("br i1 {more}, label %loop{id}, label %exit{id}{notes}\nexit{id}:"));
    }

    fn operand(&mut self, instruction: &Instruction, ty: Ty) -> String {
        if let Some(own) = self.kernel.block.and_then(|_| self.gpu_operand(instruction, ty)) {
            return own;
        }
        let result = type_name(ty);
        let text = match *instruction {
            Instruction::Argument(Argument::Scratch) => return "%scratch".into(),
            Instruction::Argument(Argument::FirstTile) => return "%first".into(),
            Instruction::Argument(Argument::EndTile) => return "%end".into(),
            Instruction::Argument(Argument::Fault) => return "%fault".into(),
            Instruction::Argument(Argument::Buffer(index)) => {
                self.table_entry("%buffers", &result, index)
            }
            Instruction::Argument(Argument::Size(index)) => {
                self.table_entry("%sizes", &result, index)
            }
            Instruction::Constant(bits) => return constant(bits, ty),
            Instruction::Lanes => return lane_list(ty.scalar, 0..ty.lanes),
            Instruction::Splat(x) => {
                let first =
                    self.value(format!("insertelement {result} poison, {}, i32 0", self.typed(x)));
                format!(
                    "shufflevector {result} {first}, {result} poison, <{} x i32> zeroinitializer",
                    ty.lanes
                )
            }
            Instruction::Extract(x, lane) => {
                format!("extractelement {}, i32 {lane}", self.typed(x))
            }
            Instruction::Shuffle(a, b, ref lanes) => {
                let picks = lane_list(Scalar::I32, lanes.iter().copied());
                format!("shufflevector {}, <{} x i32> {picks}", self.list(&[a, b]), ty.lanes)
            }
            Instruction::Any(x) => format!("call i1 @llvm.vector.reduce.or({})", self.typed(x)),
            Instruction::Unary(op, x) => match unary_intrinsic(op) {
                Some(intrinsic) => format!("call {result} @llvm.{intrinsic}({})", self.typed(x)),
                None => format!("fneg {}", self.typed(x)),
            },
            Instruction::Binary(op, a, b) => {
                format!("{} {}, {}", binary(op, ty.scalar), self.typed(a), self.operands[b.0])
            }
            Instruction::Compare(op, a, b) => {
                format!(
                    "{} {}, {}",
                    comparison(op, self.ty(a).scalar),
                    self.typed(a),
                    self.operands[b.0]
                )
            }
            Instruction::Fma(a, b, c) => {
                format!("call {result} @llvm.fma({})", self.list(&[a, b, c]))
            }
            Instruction::Dot(kind, a, b, sum) => return self.dot(kind, [a, b], sum),
            Instruction::Select(condition, a, b) => {
                format!("select {}", self.list(&[condition, a, b]))
            }
            Instruction::Convert(conversion, x) if self.is_clamped_by_hand(conversion, x, ty) => {
                self.clamped(conversion, x, ty)
            }
            Instruction::Convert(conversion, x) => {
                match cast(conversion, self.ty(x).scalar, ty.scalar) {
                    intrinsic if intrinsic.starts_with('@') => {
                        format!("call {result} {intrinsic}({})", self.typed(x))
                    }
                    opcode => format!("{opcode} {} to {result}", self.typed(x)),
                }
            }
            Instruction::Element { base, index, of } => {
                format!("getelementptr {}, {}", scalar_name(of), self.list(&[base, index]))
            }
            Instruction::Load { address, mask } => self.load(address, mask, ty),
            Instruction::Gpu(..) => unreachable!("the kernel is not for a GPU"),
            Instruction::Read(var) => format!("load {result}, ptr %v{}", var.0),
        };
        self.value(text)
    }

    /// On x86, LLVM makes a saturating conversion to narrow integers lane by lane.
    fn is_clamped_by_hand(&self, conversion: Conversion, x: Reg, to: Ty) -> bool {
        matches!(self.processor, Processor::X86_64V3 | Processor::X86_64V4)
            && conversion != Conversion::Bits
            && self.ty(x).scalar == Scalar::F32
            && matches!(to.scalar, Scalar::I8 | Scalar::I16)
    }

    fn clamped(&mut self, conversion: Conversion, x: Reg, to: Ty) -> String {
        let from = self.ty(x);
        let floats = type_name(from);
        let mask = type_name(Ty { scalar: Scalar::Bool, ..from });
        let count = f64::from(1 << (8 * to.scalar.bytes()));
        let least = if conversion == Conversion::Signed { -count / 2.0 } else { 0.0 };
        // Each step keeps the lanes that pass its test. NaN passes none.
        let nan_to_zero = (least != 0.0).then_some(("ord", 0.0));
        let mut value = self.operands[x.0].clone();
        for (test, bound) in
            nan_to_zero.into_iter().chain([("ogt", least), ("olt", least + count - 1.0)])
        {
            let bound = constant(f64::to_bits(bound), from);
            let passes = self.value(format!("fcmp {test} {floats} {value}, {bound}"));
            value =
                self.value(format!("select {mask} {passes}, {floats} {value}, {floats} {bound}"));
        }
        let wide = type_name(Ty { scalar: Scalar::I32, ..from });
        let whole = self.value(format!("fptosi {floats} {value} to {wide}"));
        format!("trunc {wide} {whole} to {}", type_name(to))
    }

    fn table_entry(&mut self, table: &str, ty: &str, index: usize) -> String {
        format!(
            "load {ty}, ptr {}",
            self.value(format!("getelementptr {ty}, ptr {table}, i64 {index}"))
        )
    }

    /// The same bits, as f32 lanes that LLVM knows nothing about.
    fn opaque(&mut self, typed: &str, bytes: usize) -> String {
        let words = type_name(Ty { scalar: Scalar::F32, lanes: bytes / 4 });
        let bits = self.value(format!("bitcast {typed} to {words}"));
        let fenced = self.value(format!("call {words} @llvm.arithmetic.fence({words} {bits})"));
        format!("{words} {fenced}")
    }

    /// It goes by way of lanes as wide as those of `ty`, which is how AVX2 holds a mask anyway.
    fn opaque_mask(&mut self, mask: Reg, Ty { scalar, lanes }: Ty) -> String {
        let wide = format!("<{lanes} x i{}>", 8 * scalar.bytes());
        let bits = self.value(format!("sext {} to {wide}", self.typed(mask)));
        let words = self.opaque(&format!("{wide} {bits}"), scalar.bytes() * lanes);
        let bits = self.value(format!("bitcast {words} to {wide}"));
        format!("<{lanes} x i1> {}", self.value(format!("icmp slt {wide} {bits}, zeroinitializer")))
    }

    fn load(&mut self, address: Reg, mask: Option<Reg>, ty: Ty) -> String {
        let result = type_name(ty);
        let is_gather = self.ty(address).lanes > 1;
        let is_split = self.processor == Processor::X86_64V3
            && ty.scalar.bytes() >= 4
            && ty.scalar.bytes() * ty.lanes > 32;
        let mask = match mask {
            None if is_gather => format!("<{} x i1> splat (i1 true)", ty.lanes),
            None => return format!("load {result}, {}, align 1", self.typed(address)),
            // LLVM 22 reads all of a half whose mask it finds, late, to be empty.
            Some(mask) if is_split && !is_gather => self.opaque_mask(mask, ty),
            Some(mask) => self.typed(mask),
        };
        let intrinsic = if is_gather { "gather" } else { "load" };
        let call = format!(
            "call {result} @llvm.masked.{intrinsic}({}, {mask}, {result} zeroinitializer)",
            self.typed(address)
        );
        let bytes = ty.scalar.bytes() * ty.lanes;
        if is_gather
            || self.processor != Processor::X86_64V4
            || bytes < 16
            || self.kernel.block.is_some()
        {
            return call;
        }
        // LLVM 22 folds such a load into a user that has the same mask, and may then read all its lanes.
        let loaded = self.value(call);
        let words = self.opaque(&format!("{result} {loaded}"), bytes);
        format!("bitcast {words} to {result}")
    }
}
