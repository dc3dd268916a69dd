//! What the kernel IR has for sm_90a alone: barriers with phases, copies by the tensor memory
//! accelerator (TMA), and products that a warpgroup starts and waits for later.

use super::{Builder, GpuEffect, GpuOp, MmaFormat, Pointer, Scalar, Statement, Ty, Val};

/// The threads that make a product together.
pub const WARPGROUP: i64 = 128;

/// A swizzled matrix is cut into bands of so many bytes of each line. The 16-byte pieces of a line
/// are permuted by its number, modulo eight.
pub const BAND_BYTES: i64 = 128;

/// Such a matrix starts where that pattern does.
pub const SWIZZLE_ALIGNMENT: i64 = 8 * BAND_BYTES;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum HopperOp {
    /// How many blocks the launch has.
    Blocks,
    /// Starts a product of 64 rows, as a group of its own. The operands are the left matrix, the right
    /// one, and the sums to add to, if any. The result may only be awaited, or added to in this way.
    Multiply(WarpgroupProduct),
    /// Waits until at most so many products are unfinished, and gives the sums of one that is not.
    AwaitSums(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WarpgroupProduct {
    pub format: MmaFormat,
    /// Each goes 32 bytes along the depth.
    pub steps: usize,
    /// Absent if it is in registers: four words for each step, laid out as for `mma.sync`.
    pub left: Option<Swizzled>,
    pub right: Swizzled,
}

/// How a matrix lies in shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Swizzled {
    /// Whether its lines go across the depth, which only 16-bit formats allow.
    pub is_transposed: bool,
    /// From one band to the next.
    pub band_stride: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HopperEffect {
    /// Each phase of the barrier is to end after so many arrivals.
    InitBarrier(i64),
    /// Waits for the phase of this parity to end.
    AwaitPhase,
    /// Arrives, if the second operand holds. A third names another block of the cluster.
    Arrive,
    /// Arrives, and makes the phase wait for so many bytes too.
    ArriveExpecting(i64),
    /// Makes the phase wait for the copies that this thread has started, too.
    ExpectCopies,
    /// Starts to copy a box of this tensor map, to each of so many blocks of the cluster. The operands
    /// are the place, the barrier that counts the bytes, and the box's corner.
    CopyBox {
        map: usize,
        blocks: i64,
    },
    /// Shows TMA and warpgroup products what threads have written to shared memory.
    FenceAsync,
    /// Waits until at most so many products are unfinished.
    AwaitProducts(usize),
    /// Gives each thread of the warpgroup so many registers, from those that others have given up.
    TakeRegisters(i64),
    GiveUpRegisters(i64),
    /// As `Barrier`, for the threads of a warp, and for those of the cluster.
    WarpBarrier,
    ClusterBarrier,
    /// Arrives at the numbered barrier of so many threads, and may wait for the others.
    NamedBarrier {
        threads: i64,
        waits: bool,
    },
}

/// An `mbarrier`: a word of shared memory that counts arrivals and bytes, phase after phase.
#[derive(Clone, Copy)]
pub struct PhaseBarrier<'b>(pub Pointer<'b>);

/// The left operand of a warpgroup's product.
#[derive(Clone, Copy)]
pub enum LeftMatrix<'b> {
    Shared(Pointer<'b>, Swizzled),
    Registers(Val<'b>),
}

impl Builder {
    pub fn blocks(&self) -> Val<'_> {
        self.gpu(GpuOp::Hopper(HopperOp::Blocks), Ty { scalar: Scalar::I64, lanes: 1 }, &[])
    }

    pub fn hopper(&self, effect: HopperEffect, operands: &[Val<'_>]) {
        let operands = operands.iter().map(|value| value.reg).collect();
        self.push(Statement::Gpu(GpuEffect::Hopper(effect), operands));
    }

    /// See [`HopperOp::Multiply`]. Each thread has half as many sums as the product has columns.
    pub fn start_product<'b>(
        &'b self,
        format: MmaFormat,
        [columns, steps]: [usize; 2],
        left: LeftMatrix<'b>,
        right: (Pointer<'b>, Swizzled),
        earlier: Option<Val<'b>>,
    ) -> Val<'b> {
        let (first, left) = match left {
            LeftMatrix::Shared(start, layout) => (start.address, Some(layout)),
            LeftMatrix::Registers(words) => (words, None),
        };
        let product = WarpgroupProduct { format, steps, left, right: right.1 };
        let scalar = if format == MmaFormat::S8 { Scalar::I32 } else { Scalar::F32 };
        let operands = Vec::from_iter([first, right.0.address].into_iter().chain(earlier));
        let sums = Ty { scalar, lanes: columns / 2 };
        self.gpu(GpuOp::Hopper(HopperOp::Multiply(product)), sums, &operands)
    }
}

impl Val<'_> {
    pub fn awaited(self, unfinished: usize) -> Self {
        self.builder.gpu(GpuOp::Hopper(HopperOp::AwaitSums(unfinished)), self.ty, &[self])
    }
}

impl<'b> PhaseBarrier<'b> {
    fn apply(self, effect: HopperEffect, others: &[Val<'b>]) {
        let address = self.0.address;
        address.builder.hopper(effect, &[&[address], others].concat());
    }

    pub fn init(self, arrivals: i64) {
        self.apply(HopperEffect::InitBarrier(arrivals), &[]);
    }

    pub fn await_phase(self, parity: Val<'b>) {
        self.apply(HopperEffect::AwaitPhase, &[parity]);
    }

    pub fn arrive_if(self, condition: Val<'b>) {
        self.apply(HopperEffect::Arrive, &[condition]);
    }

    /// At its twin in that block of the cluster.
    pub fn arrive_in_block_if(self, block: Val<'b>, condition: Val<'b>) {
        self.apply(HopperEffect::Arrive, &[condition, block]);
    }

    pub fn arrive_expecting(self, bytes: i64) {
        self.apply(HopperEffect::ArriveExpecting(bytes), &[]);
    }

    pub fn expect_copies(self) {
        self.apply(HopperEffect::ExpectCopies, &[]);
    }
}

impl<'b> Pointer<'b> {
    /// See [`HopperEffect::CopyBox`].
    pub fn copy_box(self, map: usize, corner: [Val<'b>; 3], full: PhaseBarrier<'b>, blocks: i64) {
        let operands = [&[self.address, full.0.address][..], &corner].concat();
        self.address.builder.hopper(HopperEffect::CopyBox { map, blocks }, &operands);
    }
}
