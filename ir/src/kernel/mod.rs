//! The kernel IR: typed SSA over explicit vectors, with structured loops and mutable variables.
//!
//! Schedules write it through [`Builder`], and back ends translate it instruction by instruction.
//! It knows nothing of tensors, and needs nothing from a C library.

mod builder;
mod gpu;
mod hopper;
mod math;
mod pointer;
mod power;
mod print;
mod remainder;
mod sine;
mod sink;
mod value;

pub use builder::{Builder, Variable};
pub use gpu::{Block, GpuEffect, GpuOp, MmaFormat, WARP};
pub use hopper::{
    BAND_BYTES, HopperEffect, HopperOp, LeftMatrix, PhaseBarrier, SWIZZLE_ALIGNMENT, Swizzled,
    WARPGROUP, WarpgroupProduct,
};
pub use pointer::Pointer;
pub use value::{Operand, Val};

/// A function that computes a range of tiles. Its C type is
/// `void (void **buffers, const i64 *sizes, void *scratch, i64 first, i64 end, i64 *fault)`.
#[derive(Debug, Clone, PartialEq)]
pub struct Kernel {
    pub name: String,
    pub registers: Vec<Ty>,
    /// For each register that is an integer or an address, how many low bits are sure to be zero.
    pub zeros: Vec<u32>,
    pub variables: Vec<Ty>,
    pub body: Vec<Statement>,
    /// Present if it is for a GPU, which calls it in its own way.
    pub block: Option<Block>,
}

impl Kernel {
    pub fn has_dot(&self, kind: Dot) -> bool {
        fn has(block: &[Statement], kind: Dot) -> bool {
            block.iter().any(|statement| match statement {
                Statement::Let(_, Instruction::Dot(own, ..)) => *own == kind,
                Statement::Loop { body, .. } => has(body, kind),
                Statement::If { then, otherwise, .. } => has(then, kind) || has(otherwise, kind),
                _ => false,
            })
        }
        has(&self.body, kind)
    }
}

/// Integers have no sign: the instructions say how to read them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scalar {
    Bool,
    I8,
    I16,
    I32,
    I64,
    /// Only for conversion to and from `F32`.
    F16,
    F32,
    F64,
    Address,
}

impl Scalar {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 => 1,
            Self::I16 | Self::F16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 | Self::Address => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    pub fn integer(bytes: usize) -> Self {
        match bytes {
            1 => Self::I8,
            2 => Self::I16,
            4 => Self::I32,
            _ => Self::I64,
        }
    }
}

/// A scalar if it has one lane, and otherwise a vector.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ty {
    pub scalar: Scalar,
    pub lanes: usize,
}

/// An SSA value: an index into [`Kernel::registers`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Reg(pub usize);

/// A mutable variable: an index into [`Kernel::variables`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Var(pub usize);

#[derive(Debug, Clone, PartialEq)]
pub enum Statement {
    Let(Reg, Instruction),
    Assign(Var, Reg),
    Store {
        address: Reg,
        value: Reg,
        mask: Option<Reg>,
    },
    /// A store that bypasses the caches. The address is aligned to the vector's size.
    Stream {
        address: Reg,
        value: Reg,
    },
    /// Makes streamed stores visible to other threads.
    Fence,
    /// Asks for a line in the second-level cache. Any address is allowed.
    Prefetch(Reg),
    /// Runs with `counter` at `start`, `start + step`, ... while it is below `end`.
    Loop {
        counter: Reg,
        start: Reg,
        end: Reg,
        step: Reg,
        body: Vec<Statement>,
    },
    If {
        condition: Reg,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    Gpu(GpuEffect, Vec<Reg>),
}

/// Operands have the same number of lanes as the result, unless the instruction is about lanes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Instruction {
    Argument(Argument),
    /// The same number in every lane: an integer, or the bits of an f64.
    Constant(u64),
    /// 0, 1, 2, ...
    Lanes,
    Splat(Reg),
    Extract(Reg, usize),
    /// Lanes picked from two vectors laid end to end.
    Shuffle(Reg, Reg, Vec<usize>),
    /// Whether any lane is true.
    Any(Reg),
    Unary(UnaryOp, Reg),
    Binary(BinaryOp, Reg, Reg),
    Compare(Comparison, Reg, Reg),
    /// `a * b + c`, rounded once. Back ends contract nothing else, so equal code gives equal bits.
    Fma(Reg, Reg, Reg),
    /// The third operand plus the products of the narrow numbers in each lane of the others. Only LLVM
    /// translates it, at the width of a register, for the processors that have it.
    Dot(Dot, Reg, Reg, Reg),
    Select(Reg, Reg, Reg),
    Convert(Conversion, Reg),
    /// The address of element `index` of an array. A vector of indices gives a vector of addresses.
    Element {
        base: Reg,
        index: Reg,
        of: Scalar,
    },
    /// Consecutive elements from one address, or a gather from a vector of them. Lanes that are
    /// masked off read nothing and give zero. No alignment is needed.
    Load {
        address: Reg,
        mask: Option<Reg>,
    },
    Read(Var),
    Gpu(GpuOp, Vec<Reg>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Argument {
    Buffer(usize),
    Size(usize),
    /// Memory that belongs to this thread, aligned to a cache line.
    Scratch,
    FirstTile,
    EndTile,
    /// Words that start at zero and only grow: the number of a check that failed, counted from one,
    /// and for each check the index that it found and its bound.
    Fault,
}

/// What the 32-bit lanes of a dot product's factors hold. Integer sums wrap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Dot {
    /// Two bf16. Subnormals count as zero.
    Pairs,
    /// Two i16.
    Words,
    /// Four u8 in the first factor, and four i8 in the second.
    Bytes,
    /// Four i8.
    SignedBytes,
    /// As `Bytes`, but each half of a lane has an i16 sum of its own, which must not overflow.
    BytesToWords,
    /// Across four lanes. Each factor is two rows of eight i8, and the sums are those of each row of
    /// the first with each row of the second.
    ByteMatrices,
}

/// Of floats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    Neg,
    Abs,
    Sqrt,
    Floor,
    Ceil,
    RoundEven,
}

/// Integer arithmetic wraps. Division by zero, and signed division that overflows, are undefined.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    DivUnsigned,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
}

/// A NaN makes each of these false but `Ne`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    LtUnsigned,
    LeUnsigned,
}

/// Floats round to nearest even. They become integers by truncating and saturating, NaN as zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Conversion {
    Signed,
    Unsigned,
    Bits,
}
