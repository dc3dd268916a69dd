//! The CPUs: their vectors, register tiles and caches.
//!
//! The rates are round figures between what `bench/ceilings` measures on AMD's and Intel's server
//! cores. `make estimates` shows how well they fit a machine.

use opweld_codegen::{Backend, Processor};
use opweld_ir::Precision;
use opweld_ir::kernel::Dot;
use opweld_runtime::Target;

use super::{CacheLevel, Hardware, Machine, Rates, Speedup};

/// A register tile, as rows by vectors.
pub(crate) type TileShape = (usize, usize);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Cpu {
    pub vector_bytes: usize,
    /// How many registers go through a formula together. A narrow one alone would wait at each
    /// step, and would fetch and stream parts of lines.
    pub interleave: i64,
    /// Tiles that keep the FMA units busy without spilling. The first is the best, padding aside.
    pub product_tiles: &'static [TileShape],
    /// For a product with no more columns than a vector has lanes.
    pub narrow_tile: TileShape,
    /// Few columns, since heads have few.
    pub attention_tile: TileShape,
    /// Further tiles that fit the registers, for the tuner to try.
    pub spare_tiles: &'static [TileShape],
    /// The second-level cache that most such CPUs have.
    pub usual_cache_bytes: i64,
    /// What a packed block of the left operand may take: a quarter of that.
    pub block_bytes: i64,
    /// How much of the inner axis such a block spans, which BLIS calls KC. A panel's part then
    /// fills most of the first-level cache.
    pub block_depth: i64,
    /// Results larger than this would only evict other data, and are written past the caches.
    pub streaming_bytes: i64,
    /// Whether one instruction adds two products of bf16 to each lane.
    pub dots_pairs: bool,
    /// What multiplies any bytes exactly.
    pub byte_dot: Dot,
    /// What multiplies bytes by codes of four bits, if that beats decoding them to f32.
    pub nibble_dot: Option<Dot>,
    /// If it has [`Dot::ByteMatrices`], a tile that leaves registers to interleave its factors in.
    pub matrix_tile: Option<TileShape>,
    /// Whether dot products are spelled in plain arithmetic, as when a schedule is another CPU's.
    pub emulates_dots: bool,
}

/// Most of a last-level cache of 32 MB.
const LAST_LEVEL_BYTES: i64 = 24 << 20;

const AVX2: Cpu = Cpu {
    vector_bytes: 32,
    interleave: 2,
    product_tiles: &[(6, 2)],
    narrow_tile: (12, 1),
    attention_tile: (6, 2),
    spare_tiles: &[(4, 3)],
    usual_cache_bytes: 512 << 10,
    block_bytes: 144 << 10,
    block_depth: 384,
    streaming_bytes: LAST_LEVEL_BYTES,
    dots_pairs: false,
    byte_dot: Dot::Words,
    nibble_dot: Some(Dot::BytesToWords),
    matrix_tile: None,
    emulates_dots: false,
};

const AVX512: Cpu = Cpu {
    vector_bytes: 64,
    interleave: 1,
    product_tiles: &[(8, 3), (12, 2)],
    attention_tile: (12, 2),
    spare_tiles: &[(6, 4)],
    usual_cache_bytes: 1 << 20,
    block_bytes: 256 << 10,
    block_depth: 512,
    ..AVX2
};

const VNNI: Cpu = Cpu { byte_dot: Dot::Bytes, nibble_dot: Some(Dot::Bytes), ..AVX512 };

/// It has 32 registers, but no FMA with an operand in memory.
const NEON: Cpu = Cpu {
    vector_bytes: 16,
    interleave: 1,
    product_tiles: &[(6, 4), (8, 2)],
    attention_tile: (6, 4),
    spare_tiles: &[(8, 3)],
    nibble_dot: None,
    ..AVX2
};

const DOTPROD: Cpu = Cpu { byte_dot: Dot::SignedBytes, nibble_dot: Some(Dot::SignedBytes), ..NEON };

/// FMAs of a whole register: two a cycle, at the clock of a busy server.
const FMAS_PER_NS: f64 = 4.7;

/// These were measured on Zen 4. Block scales take a fifth of the time of int8's products.
const BYTE_DOTS: Speedup = Speedup { precision: Precision::Int8, products: 3.0, attention: 1.0 };
const WORD_DOTS: Speedup = Speedup { products: 1.3, ..BYTE_DOTS };
/// MXFP8 takes the same instruction as bf16, once it is decoded.
const BF16_DOTS: &[Speedup] = &[
    Speedup { precision: Precision::Bf32, products: 1.8, attention: 1.0 },
    Speedup { precision: Precision::Mxfp8, products: 1.8, attention: 1.0 },
    BYTE_DOTS,
];

pub(super) fn machine(target: Target) -> Machine {
    let (processor, cpu) = match target {
        Target::X86_64V4 => (Processor::X86_64V4, AVX512),
        Target::X86_64V4Bf16 => (Processor::X86_64V4, Cpu { dots_pairs: true, ..VNNI }),
        Target::X86_64V4Vnni => (Processor::X86_64V4, VNNI),
        Target::Aarch64I8mm => (Processor::Aarch64, Cpu { matrix_tile: Some((8, 2)), ..DOTPROD }),
        Target::Aarch64Dotprod => (Processor::Aarch64, DOTPROD),
        Target::Aarch64 => (Processor::Aarch64, NEON),
        _ => (Processor::X86_64V3, AVX2),
    };
    let lanes = (cpu.vector_bytes / size_of::<f32>()) as f64;
    let rates = Rates {
        // Enough that a launch with too few tiles is seen to cost, and about as many as share one
        // last-level cache and its bandwidth.
        cores: 8.0,
        lanes,
        launch_ns: 250.0,
        wake_ns: 2000.0,
        flops_per_ns: FMAS_PER_NS * 2.0 * lanes,
        private_cache: Some(CacheLevel { bytes: (1 << 20) as f64, bytes_per_ns: 70.0 }),
        shared_cache: Some(CacheLevel { bytes: LAST_LEVEL_BYTES as f64, bytes_per_ns: 38.0 }),
        memory_bytes_per_ns: 18.0,
    };
    let speedups = match cpu.nibble_dot {
        _ if cpu.dots_pairs => BF16_DOTS,
        Some(Dot::BytesToWords) => &[WORD_DOTS],
        Some(_) => &[BYTE_DOTS],
        None => &[],
    };
    Machine { backend: Backend::Llvm, processor, hardware: Hardware::Cpu(cpu), rates, speedups }
}

/// Cranelift has 128-bit vectors. Small tiles leave its register allocator room, and are less code
/// to generate.
pub(super) fn through_cranelift(machine: Machine, cpu: Cpu) -> Machine {
    let cpu = Cpu {
        vector_bytes: 16,
        interleave: 1,
        product_tiles: &[(4, 2)],
        narrow_tile: (8, 1),
        attention_tile: (4, 2),
        spare_tiles: &[],
        dots_pairs: false,
        byte_dot: Dot::Words,
        nibble_dot: None,
        matrix_tile: None,
        emulates_dots: true,
        ..cpu
    };
    Machine { backend: Backend::Cranelift, hardware: Hardware::Cpu(cpu), speedups: &[], ..machine }
}
