//! What is translated differently for NVIDIA's GPUs.
//!
//! LLVM does the arithmetic. Whatever touches memory or other threads is inline PTX, in the order
//! that the schedule gave, so to LLVM an address is only a number.

mod facts;
mod memory;

use itertools::{Itertools, chain};
use opweld_ir::kernel::{
    Argument, Block, GpuEffect, GpuOp, Instruction, MmaFormat, Reg, Scalar, Statement, Ty,
};

pub(super) use facts::Facts;

use super::translate::{Function, type_name};

/// Vectors only say what is moved together. Each lane is a register.
pub(super) const PASSES: &str = "sroa,scalarizer,early-cse,simplifycfg,adce";

impl Function<'_> {
    /// The module, once the body has been translated.
    pub(super) fn gpu_module(&self, Block { threads, sizes }: Block) -> String {
        let parameters = chain!(
            ["first".into(), "fault".into()],
            (0..sizes).map(|number| format!("size{number}")),
            (0..self.facts.buffers).map(|number| format!("buffer{number}")),
        );
        // Without a least number of blocks, ptxas spills to keep many of them resident.
        format!(
            "@memory = external addrspace(3) global [0 x i8], align 128\n\
             define ptx_kernel void @{}({}) convergent nounwind \
             \"nvvm.reqntid\"=\"{threads}\" \"nvvm.minctasm\"=\"1\" {{\n{}ret void\n}}\n",
            self.kernel.name,
            parameters.map(|name| format!("i64 %{name}")).join(", "),
            self.text
        )
    }

    /// False if it is translated as on any target.
    pub(super) fn gpu_statement(&mut self, statement: &Statement) -> bool {
        match *statement {
            Statement::Store { address, value, mask } => self.gpu_store(address, value, mask),
            Statement::Gpu(effect, ref operands) => self.effect(effect, operands),
            _ => return false,
        }
        true
    }

    pub(super) fn gpu_operand(&mut self, instruction: &Instruction, ty: Ty) -> Option<String> {
        Some(match *instruction {
            Instruction::Argument(argument) => self.parameter(argument),
            Instruction::Load { address, mask } => self.gpu_load(address, mask, ty),
            Instruction::Any(x) => (0..self.ty(x).lanes).fold("false".into(), |any, lane| {
                let lane = self.typed_lane(x, lane);
                self.value(format!("or {lane}, {any}"))
            }),
            Instruction::Gpu(op, ref operands) => self.gpu_op(op, operands, ty),
            _ => return None,
        })
    }

    fn parameter(&mut self, argument: Argument) -> String {
        let address = match argument {
            Argument::Size(number) => return format!("%size{number}"),
            Argument::FirstTile | Argument::EndTile => {
                let block = self.special("ctaid.x");
                let tile = self.value(format!("add i64 %first, {block}"));
                return self
                    .value(format!("add i64 {tile}, {}", u8::from(argument == Argument::EndTile)));
            }
            Argument::Buffer(number) => format!("%buffer{number}"),
            Argument::Fault => "%fault".into(),
            Argument::Scratch => self.value("ptrtoint ptr addrspace(3) @memory to i64".into()),
        };
        self.value(format!("inttoptr i64 {address} to ptr"))
    }

    fn special(&mut self, register: &str) -> String {
        let word = self.value(format!("call i32 @llvm.nvvm.read.ptx.sreg.{register}()"));
        self.value(format!("zext i32 {word} to i64"))
    }

    fn effect(&mut self, effect: GpuEffect, operands: &[Reg]) {
        let mut typed = operands.iter().map(|&reg| self.typed(reg)).collect_vec();
        let (text, constraints) = match effect {
            GpuEffect::Barrier => ("bar.sync 0;".into(), ""),
            GpuEffect::CopyAsync => {
                typed[2] =
                    format!("i32 {}", self.value(format!("select {}, i32 16, i32 0", typed[2])));
                ("cp.async.cg.shared.global [$0], [$1], 16, $2;".into(), "l,l,r")
            }
            GpuEffect::CommitCopies => ("cp.async.commit_group;".into(), ""),
            GpuEffect::AwaitCopies(groups) => (format!("cp.async.wait_group {groups};"), ""),
        };
        self.ordered_assembly(("", 0), &text, constraints, &typed);
    }

    fn gpu_op(&mut self, op: GpuOp, operands: &[Reg], ty: Ty) -> String {
        let lanes =
            operands.iter().flat_map(|&reg| (0..self.ty(reg).lanes).map(move |lane| (reg, lane)));
        let lanes = lanes
            .collect_vec()
            .into_iter()
            .map(|(reg, lane)| self.typed_lane(reg, lane))
            .collect_vec();
        let results = match op {
            GpuOp::Thread => return self.special("tid.x"),
            GpuOp::GreatestNumber => {
                let [a, b] = [0, 1].map(|side| self.typed(operands[side]));
                return self.value(format!("call {} @llvm.maximumnum({a}, {b})", type_name(ty)));
            }
            GpuOp::ShuffleXor => return self.exchange("bfly", &lanes, ty.scalar),
            GpuOp::ShuffleFrom => return self.exchange("idx", &lanes, ty.scalar),
            // Converting two at once is several times faster than converting one.
            GpuOp::ToBf16 => {
                let pair = |pair: &[String]| {
                    let operands = format!("{}, {}", pair[pair.len() - 1], pair[0]);
                    let word = self.value(format!(
                        r#"call i32 asm "cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f"({operands})"#
                    ));
                    let high = self.value(format!("lshr i32 {word}, 16"));
                    [word, high].map(|half| self.value(format!("trunc i32 {half} to i16")))
                };
                lanes.chunks(2).flat_map(pair).take(ty.lanes).collect()
            }
            GpuOp::ToTf32 => {
                let one = |lane| {
                    let word = self.value(format!(
                        r#"call i32 asm "cvt.rna.tf32.f32 $0, $1;", "=r,f"({lane})"#
                    ));
                    self.value(format!("bitcast i32 {word} to float"))
                };
                lanes.iter().map(one).collect()
            }
            GpuOp::Exp2 => {
                let one = |lane| {
                    self.value(format!(
                        r#"call float asm "ex2.approx.ftz.f32 $0, $1;", "=f,f"({lane})"#
                    ))
                };
                lanes.iter().map(one).collect()
            }
            GpuOp::LoadMatrices { transposed } => {
                let order = if transposed { ".trans" } else { "" };
                let text = format!(
                    "ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
                );
                self.ordered_assembly(("i32", 4), &text, "=r,=r,=r,=r,l", &lanes)
            }
            GpuOp::Mma(format) => {
                let (depth, name) = match format {
                    MmaFormat::Tf32 => (8, "tf32"),
                    MmaFormat::F16 => (16, "f16"),
                    MmaFormat::Bf16 => (16, "bf16"),
                    MmaFormat::E4M3 => (32, "e4m3"),
                };
                let text = format!(
                    "mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32 \
                     {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"
                );
                self.ordered_assembly(
                    ("float", 4),
                    &text,
                    "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
                    &lanes,
                )
            }
        };
        self.vector(ty.scalar, &results)
    }

    /// A shuffle moves 32 bits, so a scalar is widened to those, or cut in two.
    fn exchange(&mut self, mode: &str, operands: &[String], scalar: Scalar) -> String {
        let own = type_name(Ty { scalar, lanes: 1 });
        let words = Ty { scalar: Scalar::I32, lanes: scalar.bytes().div_ceil(4) };
        let (there, back) =
            if scalar.bytes() < 4 { ("zext", "trunc") } else { ("bitcast", "bitcast") };
        let sent = self.value(format!("{there} {} to {}", operands[0], type_name(words)));
        let with = format!("i32 {}", self.value(format!("trunc {} to i32", operands[1])));
        let text = format!("shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;");
        let exchange = |word| {
            let operands = [format!("i32 {}", self.lane(words, &sent, word)), with.clone()];
            self.ordered_assembly(("i32", 1), &text, "=r,r,r", &operands)
        };
        let received = (0..words.lanes).flat_map(exchange).collect_vec();
        let received = self.vector(Scalar::I32, &received);
        self.value(format!("{back} {} {received} to {own}", type_name(words)))
    }

    /// PTX that keeps its place among the rest, with `count` results of type `ty`.
    fn ordered_assembly(
        &mut self,
        (ty, count): (&str, usize),
        text: &str,
        constraints: &str,
        operands: &[String],
    ) -> Vec<String> {
        let call = format!(
            r#"asm sideeffect "{text}", "{constraints}"({}) convergent"#,
            operands.join(", ")
        );
        match count {
            0 => {
                self.line(format!("call void {call}"));
                Vec::new()
            }
            1 => vec![self.value(format!("call {ty} {call}"))],
            _ => {
                let tuple = format!("{{{}}}", vec![ty; count].join(", "));
                let all = self.value(format!("call {tuple} {call}"));
                (0..count)
                    .map(|field| self.value(format!("extractvalue {tuple} {all}, {field}")))
                    .collect()
            }
        }
    }

    /// A scalar is in every lane.
    fn lane(&mut self, ty: Ty, vector: &str, lane: usize) -> String {
        match ty.lanes {
            1 => vector.into(),
            _ => self.value(format!("extractelement {} {vector}, i32 {lane}", type_name(ty))),
        }
    }

    fn typed_lane(&mut self, reg: Reg, lane: usize) -> String {
        let (ty, vector) = (self.ty(reg), self.operands[reg.0].clone());
        format!("{} {}", type_name(Ty { lanes: 1, ..ty }), self.lane(ty, &vector, lane))
    }

    fn vector(&mut self, scalar: Scalar, lanes: &[String]) -> String {
        let [whole, one] = [lanes.len(), 1].map(|lanes| type_name(Ty { scalar, lanes }));
        match lanes {
            [only] => only.clone(),
            _ => lanes.iter().enumerate().fold("poison".into(), |vector, (number, lane)| {
                self.value(format!("insertelement {whole} {vector}, {one} {lane}, i32 {number}"))
            }),
        }
    }
}
