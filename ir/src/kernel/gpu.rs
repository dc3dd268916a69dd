//! What the kernel IR has for GPUs alone.
//!
//! A GPU kernel is the program of one thread, and a block of threads computes one tile:
//! `FirstTile` is its number, and `Scratch` is the block's shared memory. Buffers are aligned to 16
//! bytes, and a vector is moved in the widest pieces that its address is provably aligned to.

use super::{
    Builder, Conversion, HopperEffect, HopperOp, Instruction, Operand, Pointer, Scalar, Statement,
    Ty, Val,
};

/// The threads that run in step.
pub const WARP: i64 = 32;

pub(super) const BUFFER_ALIGNMENT: usize = 16;

/// How a GPU kernel is launched. Its parameters are its tensor maps, if it has any, and then 64 bits
/// each: the tile of the first block, the address of the fault word, the sizes, and the buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    /// The compute capability that it may count on, times ten.
    pub capability: u32,
    pub threads: usize,
    /// How many blocks must fit in a multiprocessor's registers at once.
    pub resident: usize,
    pub sizes: usize,
    /// So many successive blocks run together, and can reach each other's shared memory.
    pub cluster: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum GpuOp {
    /// The thread's number in its block.
    Thread,
    /// The same index, but LLVM moves nothing that depends on it out of a loop.
    Opaque,
    /// The bits of the nearest bf16.
    ToBf16,
    /// The nearest tf32, ties away from zero.
    ToTf32,
    /// The bits of the nearest FP8, or of the largest for what is too large. It needs sm_89.
    ToFp8(MmaFormat),
    /// The bits of an E4M3 as an f16. It needs sm_89.
    FromE4M3,
    /// Four of the eight bytes of two words.
    PickBytes([u8; 4]),
    /// Two to this power, within two units in the last place, and with subnormals as zero.
    Exp2,
    /// The greater of two f32s, or the one that is not NaN.
    GreatestNumber,
    /// A scalar from the thread of the warp whose number differs in the bits of the second operand.
    ShuffleXor,
    /// A scalar from the thread of the warp with this number.
    ShuffleFrom,
    /// Four matrices of eight rows of 16 bytes, each thread giving the address of one row.
    LoadMatrices {
        transposed: bool,
    },
    /// The third operand plus the product of 16 rows by 8 columns, each of 32 bytes.
    Mma(MmaFormat),
    /// The same, with two more operands: the scale of an MX block of each. It needs sm_120a.
    ScaledMma(MmaFormat),
    Hopper(HopperOp),
}

impl GpuOp {
    /// Whether all the threads of a warp must come to it together.
    pub(super) fn is_collective(self) -> bool {
        matches!(
            self,
            Self::ShuffleXor
                | Self::ShuffleFrom
                | Self::LoadMatrices { .. }
                | Self::Mma(_)
                | Self::ScaledMma(_)
                | Self::Hopper(HopperOp::Multiply(_) | HopperOp::AwaitSums(_))
        )
    }
}

/// The operands of a tensor core. Their products are summed in f32, or those of integers in i32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MmaFormat {
    Tf32,
    F16,
    Bf16,
    E4M3,
    E5M2,
    S8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GpuEffect {
    /// Waits for the whole block, and shows each thread what the others wrote to shared memory.
    Barrier,
    /// Starts to fill 16 bytes of shared memory: from a buffer, or with zeros unless the third
    /// operand holds.
    CopyAsync,
    /// Makes a group of the copies that were started since the last.
    CommitCopies,
    /// Waits until at most so many groups are unfinished.
    AwaitCopies(usize),
    Hopper(HopperEffect),
}

impl Builder {
    pub fn thread(&self) -> Val<'_> {
        self.fresh(self.gpu(GpuOp::Thread, Ty { scalar: Scalar::I64, lanes: 1 }, &[]))
    }

    pub fn barrier(&self) {
        self.push(Statement::Gpu(GpuEffect::Barrier, Vec::new()));
    }

    pub fn commit_copies(&self) {
        self.push(Statement::Gpu(GpuEffect::CommitCopies, Vec::new()));
    }

    pub fn await_copies(&self, unfinished: usize) {
        self.push(Statement::Gpu(GpuEffect::AwaitCopies(unfinished), Vec::new()));
    }

    pub(super) fn gpu(&self, op: GpuOp, ty: Ty, operands: &[Val<'_>]) -> Val<'_> {
        let instruction = Instruction::Gpu(op, operands.iter().map(|value| value.reg).collect());
        if op.is_collective() {
            self.ordered(instruction, ty)
        } else {
            self.pure(instruction, ty, operands)
        }
    }
}

impl<'b> Val<'b> {
    /// An op on each lane by itself.
    pub fn on_gpu(self, op: GpuOp, result: Scalar) -> Self {
        self.builder.gpu(op, Ty { scalar: result, ..self.ty }, &[self])
    }

    pub fn greatest_number(self, other: Self) -> Self {
        self.builder.gpu(GpuOp::GreatestNumber, self.ty, &[self, other])
    }

    /// The same bits, with several lanes in each of a wider type.
    pub fn packed(self, scalar: Scalar) -> Self {
        let ty = Ty { scalar, lanes: self.lanes() * self.scalar().bytes() / scalar.bytes() };
        self.builder.pure(Instruction::Convert(Conversion::Bits, self.reg), ty, &[self])
    }

    pub fn shuffle_xor(self, bits: i64) -> Self {
        self.exchanged(GpuOp::ShuffleXor, self.builder.index(bits))
    }

    pub fn shuffle_from(self, thread: impl Operand<'b>) -> Self {
        self.exchanged(GpuOp::ShuffleFrom, thread.like(self.builder.index(0)))
    }

    fn exchanged(self, op: GpuOp, with: Self) -> Self {
        let one = |lane| self.builder.gpu(op, Ty { lanes: 1, ..self.ty }, &[self.lane(lane), with]);
        Self::vector(&(0..self.lanes()).map(one).collect::<Vec<_>>())
    }

    /// `self` is four sums, `left` four words and `right` two, laid out as `mma.sync` has them.
    pub fn plus_product(self, format: MmaFormat, left: Self, right: Self) -> Self {
        self.builder.gpu(GpuOp::Mma(format), self.ty, &[left, right, self])
    }

    pub fn plus_scaled_product(
        self,
        format: MmaFormat,
        [left, right]: [Self; 2],
        scales: [Self; 2],
    ) -> Self {
        let [a, b] = scales.map(|byte| byte.convert(Conversion::Unsigned, Scalar::I32));
        self.builder.gpu(GpuOp::ScaledMma(format), self.ty, &[left, right, self, a, b])
    }

    pub fn pick_bytes(self, other: Self, picks: [u8; 4]) -> Self {
        self.builder.gpu(GpuOp::PickBytes(picks), self.ty, &[self, other])
    }

    /// Whether its kernel has instructions for FP8.
    pub fn has_fp8(self) -> bool {
        self.builder.gpu_block().is_some_and(|block| block.capability >= 89)
    }

    /// Scalars or equal vectors end to end. There is a power of two of them.
    pub fn vector(parts: &[Self]) -> Self {
        match parts {
            [only] => *only,
            [a, b] if a.lanes() == 1 => a.splat(2).shuffle(b.splat(2), [0, 2]),
            _ => {
                let (front, back) = parts.split_at(parts.len() / 2);
                let front = Self::vector(front);
                let back = Self::vector(back);
                front.shuffle(back, 0..2 * front.lanes())
            }
        }
    }
}

impl<'b> Pointer<'b> {
    pub fn load_matrices(self, transposed: bool) -> Val<'b> {
        let words = Ty { scalar: Scalar::I32, lanes: 4 };
        self.address.builder.gpu(GpuOp::LoadMatrices { transposed }, words, &[self.address])
    }

    pub fn copy_async(self, from: Self, is_wanted: Val<'b>) {
        let operands = vec![self.address.reg, from.address.reg, is_wanted.reg];
        self.address.builder.push(Statement::Gpu(GpuEffect::CopyAsync, operands));
    }
}
