//! The ops that only GPUs have.

use itertools::Itertools;
use opweld_ir::kernel::{GpuOp, MmaFormat, Reg, Scalar, Ty};

use crate::llvm::spelling::type_name;
use crate::llvm::translate::Function;

/// The name of a format in PTX, and how many of it make 32 bytes.
pub(super) fn spelled(format: MmaFormat) -> (&'static str, usize) {
    match format {
        MmaFormat::Tf32 => ("tf32", 8),
        MmaFormat::F16 => ("f16", 16),
        MmaFormat::Bf16 => ("bf16", 16),
        MmaFormat::E4M3 => ("e4m3", 32),
        MmaFormat::E5M2 => ("e5m2", 32),
        MmaFormat::S8 => ("s8", 32),
    }
}

impl Function<'_> {
    pub(super) fn gpu_op(&mut self, op: GpuOp, operands: &[Reg], ty: Ty) -> String {
        let lanes = operands.iter().flat_map(|&reg| self.typed_lanes(reg)).collect_vec();
        let results = match op {
            GpuOp::Hopper(op) => return self.hopper_op(op, operands, ty),
            GpuOp::Thread => return self.special("tid.x"),
            GpuOp::Opaque => self.ordered_assembly(("i64", 1), "mov.b64 $0, $1;", "=l,l", &lanes),
            GpuOp::ShuffleXor => return self.exchange("bfly", &lanes, ty.scalar),
            GpuOp::ShuffleFrom => return self.exchange("idx", &lanes, ty.scalar),
            GpuOp::GreatestNumber => {
                vec![self.value(format!("call float @llvm.maximumnum({})", lanes.join(", ")))]
            }
            GpuOp::PickBytes(picks) => {
                let selector = picks.iter().rev().join("");
                vec![self.assembly(
                    "i32",
                    &format!("prmt.b32 $0, $1, $2, 0x{selector};"),
                    "=r,r,r",
                    &lanes,
                )]
            }
            GpuOp::ToBf16 => self.narrow_pairs("cvt.rn.bf16x2.f32", &lanes, ty.scalar),
            GpuOp::ToFp8(format) => self.narrow_pairs(
                &format!("cvt.rn.satfinite.{}x2.f32", spelled(format).0),
                &lanes,
                ty.scalar,
            ),
            GpuOp::FromE4M3 => {
                lanes.chunks(2).flat_map(|pair| self.widen_pair(pair)).take(ty.lanes).collect()
            }
            GpuOp::ToTf32 => {
                let one = |lane| {
                    let word = self.assembly("i32", "cvt.rna.tf32.f32 $0, $1;", "=r,f", lane);
                    self.value(format!("bitcast i32 {word} to float"))
                };
                lanes.chunks(1).map(one).collect()
            }
            GpuOp::Exp2 => lanes
                .chunks(1)
                .map(|lane| self.assembly("float", "ex2.approx.ftz.f32 $0, $1;", "=f,f", lane))
                .collect(),
            GpuOp::LoadMatrices { transposed } => {
                let order = if transposed { ".trans" } else { "" };
                let text = format!(
                    "ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
                );
                self.ordered_assembly(("i32", 4), &text, "=r,=r,=r,=r,l", &lanes)
            }
            GpuOp::Mma(format) => self.mma(format, false, &lanes),
            GpuOp::ScaledMma(format) => self.mma(format, true, &lanes),
        };
        self.vector(ty.scalar, &results)
    }

    fn mma(&mut self, format: MmaFormat, is_scaled: bool, operands: &[String]) -> Vec<String> {
        let (name, depth) = spelled(format);
        let [kind, scale, scales, more] = if is_scaled {
            [
                ".kind::mxf8f6f4.block_scale.scale_vec::1X",
                ".ue8m0",
                ", $14, {0, 0}, $15, {0, 0}",
                ",r,r",
            ]
        } else {
            [""; 4]
        };
        let [sum, ty, register] =
            if format == MmaFormat::S8 { ["s32", "i32", "r"] } else { ["f32", "float", "f"] };
        let results = format!("={register},").repeat(4);
        let addends = format!(",{register}").repeat(4);
        let text = format!(
            "mma.sync.aligned.m16n8k{depth}.row.col{kind}.{sum}.{name}.{name}.{sum}{scale} \
             {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}}{scales};"
        );
        self.ordered_assembly(
            (ty, 4),
            &text,
            &format!("{results}r,r,r,r,r,r{addends}{more}"),
            operands,
        )
    }

    /// Converting two floats at once is several times faster than converting one.
    fn narrow_pairs(&mut self, opcode: &str, lanes: &[String], to: Scalar) -> Vec<String> {
        let bits = 8 * to.bytes();
        let (both, constraints) = if bits == 16 { ("i32", "=r,f,f") } else { ("i16", "=h,f,f") };
        let pair = |pair: &[String]| {
            let high_first = [pair[pair.len() - 1].clone(), pair[0].clone()];
            let word =
                self.assembly(both, &format!("{opcode} $0, $1, $2;"), constraints, &high_first);
            let high = self.value(format!("lshr {both} {word}, {bits}"));
            [word, high].map(|half| self.value(format!("trunc {both} {half} to i{bits}")))
        };
        lanes.chunks(2).flat_map(pair).take(lanes.len()).collect()
    }

    fn widen_pair(&mut self, pair: &[String]) -> [String; 2] {
        let [low, high] =
            [0, pair.len() - 1].map(|lane| self.value(format!("zext {} to i16", pair[lane])));
        let high = self.value(format!("shl i16 {high}, 8"));
        let both = format!("i16 {}", self.value(format!("or i16 {low}, {high}")));
        let word = self.assembly("i32", "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", &[both]);
        let halves = self.value(format!("bitcast i32 {word} to <2 x half>"));
        [0, 1].map(|lane| self.lane(Ty { scalar: Scalar::F16, lanes: 2 }, &halves, lane))
    }

    /// PTX whose one result depends on its operands alone.
    fn assembly(&mut self, ty: &str, text: &str, constraints: &str, operands: &[String]) -> String {
        let operands = operands.join(", ");
        self.value(format!(r#"call {ty} asm "{text}", "{constraints}"({operands}) nounwind willreturn memory(none)"#))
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
}
