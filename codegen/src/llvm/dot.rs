//! The dot products of narrow numbers.

use itertools::Itertools;
use opweld_ir::kernel::{Dot, Kernel, Reg, Scalar};

use super::spelling::{lane_list, type_name};
use super::translate::Function;
use crate::Processor;

/// An attribute, if the kernel needs more than its processor's level has.
pub(super) fn features(kernel: &Kernel) -> String {
    let all = [
        (Dot::Pairs, "+avx512bf16"),
        (Dot::Bytes, "+avx512vnni"),
        (Dot::SignedBytes, "+dotprod"),
        (Dot::ByteMatrices, "+i8mm"),
    ];
    let needed =
        all.iter().filter(|(kind, _)| kernel.has_dot(*kind)).map(|(_, name)| name).join(",");
    if needed.is_empty() { needed } else { format!(r#" "target-features"="{needed}""#) }
}

impl Function<'_> {
    pub(super) fn dot(&mut self, kind: Dot, factors: [Reg; 2], sum: Reg) -> String {
        let lanes = self.ty(sum).lanes;
        let result = type_name(self.ty(sum));
        let bits = 32 * lanes;
        let halves = format!("<{} x i16>", 2 * lanes);
        let narrow = match kind {
            Dot::Pairs => format!("<{} x bfloat>", 2 * lanes),
            Dot::Words => halves.clone(),
            _ => format!("<{} x i8>", 4 * lanes),
        };
        let [a, b] = factors.map(|x| self.bitcast(&self.typed(x), &narrow));
        let sum = self.typed(sum);
        let is_avx2 = self.processor == Processor::X86_64V3;
        let text = match kind {
            Dot::Pairs => {
                format!("call {result} @llvm.x86.avx512bf16.dpbf16ps.{bits}({sum}, {a}, {b})")
            }
            Dot::Bytes => {
                format!("call {result} @llvm.x86.avx512.vpdpbusd.{bits}({sum}, {a}, {b})")
            }
            Dot::SignedBytes => format!("call {result} @llvm.aarch64.neon.sdot({sum}, {a}, {b})"),
            Dot::ByteMatrices => format!("call {result} @llvm.aarch64.neon.smmla({sum}, {a}, {b})"),
            Dot::Words if self.processor == Processor::Aarch64 => {
                format!("add {sum}, {}", self.adjacent_products([a, b], lanes))
            }
            Dot::Words => {
                let name = if is_avx2 { "avx2.pmadd.wd" } else { "avx512.pmaddw.d.512" };
                format!(
                    "add {sum}, {}",
                    self.value(format!("call {result} @llvm.x86.{name}({a}, {b})"))
                )
            }
            Dot::BytesToWords => {
                let name = if is_avx2 { "avx2.pmadd.ub.sw" } else { "avx512.pmaddubs.w.512" };
                let products = self.value(format!("call {halves} @llvm.x86.{name}({a}, {b})"));
                let sums = self.bitcast(&sum, &halves);
                format!(
                    "bitcast {halves} {} to {result}",
                    self.value(format!("add {sums}, {products}"))
                )
            }
        };
        self.value(text)
    }

    /// Both the operand and the result have their types.
    fn bitcast(&mut self, typed: &str, to: &str) -> String {
        format!("{to} {}", self.value(format!("bitcast {typed} to {to}")))
    }

    /// Of vectors of i16, each two neighbouring products added up in i32.
    fn adjacent_products(&mut self, factors: [String; 2], lanes: usize) -> String {
        let wide = format!("<{} x i32>", 2 * lanes);
        let [a, b] = factors.map(|x| self.value(format!("sext {x} to {wide}")));
        let products = self.value(format!("mul {wide} {a}, {b}"));
        let [even, odd] = [0, 1].map(|first| {
            let picks = lane_list(Scalar::I32, (first..2 * lanes).step_by(2));
            self.value(format!(
                "shufflevector {wide} {products}, {wide} poison, <{lanes} x i32> {picks}"
            ))
        });
        self.value(format!("add <{lanes} x i32> {even}, {odd}"))
    }
}
