//! The instructions that only sm_90a has.

use itertools::Itertools;
use opweld_ir::kernel::{
    BAND_BYTES, HopperEffect, HopperOp, MmaFormat, Reg, SWIZZLE_ALIGNMENT, Scalar, Swizzled, Ty,
    WarpgroupProduct,
};

use super::ops::spelled;
use crate::llvm::translate::Function;

/// What one `wgmma` takes of the depth.
const STEP_BYTES: i64 = 32;

/// A matrix descriptor counts addresses and strides in these.
const UNIT_BYTES: i64 = 16;

/// All of a matrix descriptor but the address, which is its lowest 14 bits.
fn descriptor_fields(matrix: Swizzled) -> i64 {
    // Along the depth, no instruction goes past a band, and this field is not read.
    let next_band = if matrix.is_transposed { matrix.band_stride / UNIT_BYTES } else { 1 };
    let next_eight_lines = SWIZZLE_ALIGNMENT / UNIT_BYTES;
    let swizzle_of_128_bytes = 1;
    next_band << 16 | next_eight_lines << 32 | swizzle_of_128_bytes << 62
}

/// What a descriptor grows by from the first step to this one.
fn step_offset(matrix: Swizzled, step: usize) -> i64 {
    let depth = step as i64 * STEP_BYTES;
    let bytes = if matrix.is_transposed {
        // Each element of two bytes is a line further on.
        depth / 2 * BAND_BYTES
    } else {
        depth / BAND_BYTES * matrix.band_stride + depth % BAND_BYTES
    };
    bytes / UNIT_BYTES
}

/// The operands of the assembly with these numbers, as one of an instruction's.
fn list(numbers: std::ops::Range<usize>) -> String {
    format!("{{{}}}", numbers.map(|number| format!("${number}")).join(", "))
}

/// One step's instruction. `a` and `b` hold the descriptors.
fn wgmma(product: WarpgroupProduct, sums: usize, left: &str, accumulates: bool) -> String {
    let (name, depth) = spelled(product.format);
    let flag = |matrix: Swizzled| format!(", {}", u8::from(matrix.is_transposed));
    let (sum, modifiers) = match product.format {
        MmaFormat::S8 => ("s32", String::new()),
        MmaFormat::F16 | MmaFormat::Bf16 => {
            let transposed = product.left.into_iter().chain([product.right]).map(flag).join("");
            ("f32", format!(", 1, 1{transposed}"))
        }
        _ => ("f32", ", 1, 1".into()),
    };
    format!(
        "wgmma.mma_async.sync.aligned.m64n{}k{depth}.{sum}.{name}.{name} {}, {left}, b, {}{modifiers};",
        2 * sums,
        list(0..sums),
        u8::from(accumulates)
    )
}

impl Function<'_> {
    pub(super) fn hopper_op(&mut self, op: HopperOp, operands: &[Reg], ty: Ty) -> String {
        match op {
            HopperOp::Blocks => self.special("nctaid.x"),
            HopperOp::Multiply(product) => self.warpgroup_product(product, operands, ty),
            // The sums pass through the wait, so that LLVM moves no use of them before it.
            HopperOp::AwaitSums(unfinished) => {
                let text = format!("wgmma.wait_group.sync.aligned {unfinished};");
                self.with_sums(ty, &text, Vec::new(), operands.first().copied())
            }
        }
    }

    /// The fence, the steps and the commit are one piece of assembly, so nothing comes between them.
    fn warpgroup_product(&mut self, product: WarpgroupProduct, operands: &[Reg], ty: Ty) -> String {
        let earlier = operands.get(2).copied();
        let mut inputs = vec![(self.descriptor(operands[1], product.right), "l")];
        match product.left {
            Some(matrix) => inputs.push((self.descriptor(operands[0], matrix), "l")),
            None => {
                inputs.extend(self.typed_lanes(operands[0]).into_iter().map(|word| (word, "r")))
            }
        }

        // Inputs are numbered after the results.
        let right = ty.lanes;
        let left = right + 1;
        let mut lines = vec!["{ .reg .b64 a, b;".into(), "wgmma.fence.sync.aligned;".into()];
        for step in 0..product.steps {
            lines.push(format!("add.s64 b, ${right}, {};", step_offset(product.right, step)));
            let left = match product.left {
                Some(matrix) => {
                    lines.push(format!("add.s64 a, ${left}, {};", step_offset(matrix, step)));
                    "a".into()
                }
                None => list(left + 4 * step..left + 4 * (step + 1)),
            };
            lines.push(wgmma(product, ty.lanes, &left, step > 0 || earlier.is_some()));
        }
        lines.push("wgmma.commit_group.sync.aligned; }".into());
        self.with_sums(ty, &lines.join(r"\0A\09"), inputs, earlier)
    }

    /// Assembly whose results are sums, in the registers of the `earlier` ones.
    fn with_sums(
        &mut self,
        ty: Ty,
        text: &str,
        inputs: Vec<(String, &str)>,
        earlier: Option<Reg>,
    ) -> String {
        let (name, result) = if ty.scalar == Scalar::I32 { ("i32", "=r") } else { ("float", "=f") };
        let mut constraints = vec![result.to_owned(); ty.lanes];
        constraints.extend(inputs.iter().map(|&(_, constraint)| constraint.into()));
        let mut operands = inputs.into_iter().map(|(operand, _)| operand).collect_vec();
        if let Some(earlier) = earlier {
            constraints.extend((0..ty.lanes).map(|lane| lane.to_string()));
            operands.extend(self.typed_lanes(earlier));
        }
        let sums = self.ordered_assembly((name, ty.lanes), text, &constraints.join(","), &operands);
        self.vector(ty.scalar, &sums)
    }

    fn descriptor(&mut self, start: Reg, matrix: Swizzled) -> String {
        let address = self.value(format!("ptrtoint {} to i64", self.typed(start)));
        let units = self.value(format!("lshr i64 {address}, {}", UNIT_BYTES.ilog2()));
        let field = self.value(format!("and i64 {units}, {}", (1 << 14) - 1));
        format!("i64 {}", self.value(format!("or i64 {field}, {}", descriptor_fields(matrix))))
    }

    pub(super) fn hopper_effect(&mut self, effect: HopperEffect, operands: &[Reg]) {
        let mut inputs = operands.iter().map(|&reg| self.narrow_operand(reg)).collect_vec();
        let text = match effect {
            HopperEffect::InitBarrier(count) => {
                format!("mbarrier.init.shared::cta.b64 [$0], {count};")
            }
            HopperEffect::AwaitPhase => "{ .reg .pred ended; again: \
                mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; @!ended bra again; }"
                .into(),
            HopperEffect::Arrive if operands.len() == 2 => {
                "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];".into()
            }
            HopperEffect::Arrive => "{ .reg .b32 twin; @$1 mapa.shared::cluster.u32 twin, $0, $2; \
                @$1 mbarrier.arrive.release.cluster.shared::cluster.b64 _, [twin]; }"
                .into(),
            HopperEffect::ArriveExpecting(bytes) => {
                format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};")
            }
            HopperEffect::ExpectCopies => "cp.async.mbarrier.arrive.shared::cta.b64 [$0];".into(),
            HopperEffect::CopyBox { map, blocks } => {
                inputs.push((format!("ptr %map{map}"), "l"));
                let mut opcode =
                    "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                        .to_owned();
                let mut receivers = "";
                if blocks > 1 {
                    inputs.push((format!("i16 {}", (1 << blocks) - 1), "h"));
                    opcode += ".multicast::cluster";
                    receivers = ", $6";
                }
                format!("{opcode} [$0], [$5, {{$2, $3, $4}}], [$1]{receivers};")
            }
            HopperEffect::FenceAsync => "fence.proxy.async.shared::cta;".into(),
            HopperEffect::AwaitProducts(unfinished) => {
                format!("wgmma.wait_group.sync.aligned {unfinished};")
            }
            HopperEffect::TakeRegisters(count) => {
                format!("setmaxnreg.inc.sync.aligned.u32 {count};")
            }
            HopperEffect::GiveUpRegisters(count) => {
                format!("setmaxnreg.dec.sync.aligned.u32 {count};")
            }
            HopperEffect::WarpBarrier => "bar.warp.sync -1;".into(),
            HopperEffect::ClusterBarrier => "fence.mbarrier_init.release.cluster; \
                barrier.cluster.arrive; barrier.cluster.wait;"
                .into(),
            HopperEffect::NamedBarrier { threads, waits } => {
                format!("bar.{} $0, {threads};", if waits { "sync" } else { "arrive" })
            }
        };
        let (operands, constraints): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
        self.ordered_assembly(("", 0), &text, &constraints.join(","), &operands);
    }

    /// With its constraint. Addresses in shared memory, and coordinates, have 32 bits.
    fn narrow_operand(&mut self, reg: Reg) -> (String, &'static str) {
        let conversion = match self.ty(reg).scalar {
            Scalar::Bool => return (self.typed(reg), "b"),
            Scalar::I32 => return (self.typed(reg), "r"),
            Scalar::Address => "ptrtoint",
            _ => "trunc",
        };
        (format!("i32 {}", self.value(format!("{conversion} {} to i32", self.typed(reg)))), "r")
    }
}
