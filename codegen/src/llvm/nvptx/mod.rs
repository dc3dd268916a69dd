//! What is translated differently for NVIDIA's GPUs.
//!
//! LLVM does the arithmetic. Whatever touches memory or other threads is inline PTX, in the order
//! that the schedule gave, so to LLVM an address is only a number.

mod facts;
mod hopper;
mod memory;
mod ops;

use itertools::{Itertools, chain};
use opweld_ir::kernel::{
    Argument, Block, GpuEffect, Instruction, Reg, SWIZZLE_ALIGNMENT, Scalar, Statement, Ty,
};

pub(super) use facts::Facts;

use super::spelling::type_name;
use super::translate::Function;
use crate::Processor;

/// Vectors only say what is moved together. Each lane is a register.
pub(super) const PASSES: &str = "sroa,scalarizer,early-cse,simplifycfg,adce";

impl Function<'_> {
    /// The module, once the body has been translated.
    pub(super) fn gpu_module(&self, block: Block) -> String {
        let Block { threads, resident, sizes, cluster, .. } = block;
        let maps = (0..self.facts.maps).map(|number| {
            format!(r#"ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{number}"#)
        });
        let words = chain!(
            ["first".into(), "fault".into()],
            (0..sizes).map(|number| format!("size{number}")),
            (0..self.facts.buffers).map(|number| format!("buffer{number}")),
        );
        let parameters = maps.chain(words.map(|name| format!("i64 %{name}"))).join(", ");
        // Without a least number of blocks, ptxas spills to keep many of them resident.
        let mut bounds = format!(r#""nvvm.reqntid"="{threads}" "nvvm.minctasm"="{resident}""#);
        if cluster > 1 {
            bounds += &format!(r#" "nvvm.cluster_dim"="{cluster},1,1""#);
        }
        let alignment = match self.processor {
            Processor::Cuda { is_specific: true, .. } => SWIZZLE_ALIGNMENT,
            _ => 128,
        };
        format!(
            "@memory = external addrspace(3) global [0 x i8], align {alignment}\n\
             define ptx_kernel void @{}({parameters}) convergent nounwind \"no-jump-tables\"=\"true\" \
             {bounds} {{\n{}ret void\n}}\n\
             !0 = distinct !{{!0, !1}}\n!1 = !{{!\"llvm.loop.unroll.disable\"}}\n",
            self.kernel.name, self.text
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
            GpuEffect::Hopper(effect) => return self.hopper_effect(effect, operands),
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
        let ty = self.ty(reg);
        let vector = self.operands[reg.0].clone();
        format!("{} {}", type_name(Ty { lanes: 1, ..ty }), self.lane(ty, &vector, lane))
    }

    fn typed_lanes(&mut self, reg: Reg) -> Vec<String> {
        (0..self.ty(reg).lanes).map(|lane| self.typed_lane(reg, lane)).collect()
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
