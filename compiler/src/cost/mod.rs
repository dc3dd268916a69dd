//! The one cost model. Every pass that chooses asks it, and reports show its figures.
//!
//! A kernel takes a launch, and the longer of its traffic and its arithmetic, at the machine's
//! [`Rates`]. This file says what each op adds to those. The others price what needs more than one op
//! to be seen: a [`convolution`] in each layout, [`winograd`]'s forms, and precision [`policies`].

pub(crate) mod convolution;
pub(crate) mod policies;
pub(crate) mod winograd;

use opweld_ir::{Binary, Graph, Op, Size, Type, Unary, Value};
use opweld_runtime::{LaunchProfile, Target};

use crate::analysis::windows::TransposedWindows;
use crate::target::{Machine, Rates};

/// What reading an element across a transposed last axis costs.
const GATHER_FLOPS: f64 = 32.0;

impl Rates {
    /// The time of one kernel. The shorter of its two limits counts a little, since they never
    /// overlap fully, and so that waste which hides under the other still loses a tie.
    pub fn kernel_ns(&self, bytes: f64, flops: f64) -> f64 {
        let (memory, arithmetic) = (bytes / self.bytes_per_ns, flops / self.flops_per_ns);
        self.launch_ns + memory.max(arithmetic) + memory.min(arithmetic) / 8.0
    }

    /// The same for a launch of so many tiles. Cores idle while the last of them are worked on.
    pub fn tiled_ns(&self, bytes: f64, flops: f64, tiles: f64) -> f64 {
        if tiles == 0.0 {
            return 0.0;
        }
        let slowdown = (tiles / self.cores).ceil() * self.cores / tiles;
        self.kernel_ns(bytes * slowdown, flops * slowdown)
    }

    /// Fetching an f32 weight from memory takes as long as using it so many times.
    pub fn uses_per_fetch(&self) -> f64 {
        let fetching_ns = size_of::<f32>() as f64 / self.bytes_per_ns;
        let multiply_add_ns = 2.0 / self.flops_per_ns;
        fetching_ns / multiply_add_ns
    }
}

/// How long the cost model takes a launch to be, in milliseconds, on the machine that `target` stands
/// for. A real one is faster or slower by about the same factor for all launches.
pub fn estimated_ms(target: Target, launch: &LaunchProfile) -> f64 {
    Machine::of(target).rates.tiled_ns(launch.bytes, launch.cost, launch.tiles as f64) / 1e6
}

pub(crate) fn bytes(ty: &Type) -> Size {
    ty.count() * ty.dtype.bytes() as i64
}

/// Roughly the vector instructions that one element takes.
pub(crate) fn instructions(op: &Op) -> f64 {
    match op {
        Op::Unary(Unary::Sin | Unary::Cos) | Op::Binary(Binary::Pow) => 120.0,
        Op::Unary(Unary::Erf | Unary::Erfc | Unary::Log | Unary::Log1p)
        | Op::Gelu
        | Op::GeluTanh
        | Op::RandomBits
        | Op::Softplus => 40.0,
        Op::Unary(Unary::Exp | Unary::Tanh) | Op::Sigmoid | Op::Silu | Op::Softmax { .. } => 25.0,
        Op::Binary(Binary::Rem) => 25.0,
        Op::Unary(Unary::Sqrt)
        | Op::Binary(Binary::Div)
        | Op::LayerNorm { .. }
        | Op::RmsNorm { .. } => 8.0,
        Op::Gather { .. } | Op::Concat { .. } => 2.0,
        Op::Unary(Unary::RoundTf32) => 4.0,
        // `Dequantize` is left at nothing, so that what is held as codes is never stored decoded.
        Op::Unpad { .. } | Op::Unwindow { .. } | Op::Cumsum { .. } => 4.0,
        op if op.is_elementwise() => 1.0,
        _ => 0.0,
    }
}

/// The sums of products or of elements in an op, in flops.
pub(crate) fn summing_flops(op: &Op, args: &[&Type], result: &Type) -> Size {
    let from_end = |ty: &Type, back: usize| ty.shape[ty.rank() - back].clone();
    match op {
        Op::Matmul => result.count() * from_end(args[0], 1) * 2,
        Op::Attention { causal, .. } => {
            let scores = Size::product(&result.shape[..result.rank() - 1]) * from_end(args[1], 2);
            scores * (from_end(args[0], 1) + from_end(args[2], 1)) * if *causal { 1 } else { 2 }
        }
        Op::Reduce { .. } | Op::Unwindow { .. } => args[0].count(),
        Op::Scatter { .. } => args[2].count(),
        _ => 0.into(),
    }
}

/// All of an op's arithmetic. An instruction takes the place of an FMA, which is two flops.
pub(crate) fn flops(op: &Op, args: &[&Type], result: &Type) -> f64 {
    summing_flops(op, args, result).expected() + 2.0 * instructions(op) * result.count().expected()
}

/// The arithmetic for each element of a value, sums aside.
pub(crate) fn element_flops(graph: &Graph, value: Value) -> f64 {
    let reading = if gathers(graph, value) { GATHER_FLOPS } else { 0.0 };
    2.0 * instructions(&graph.node(value).op) + reading
}

/// Whether `value` moves the last axis of its operand. That of windows is not the last in memory.
fn gathers(graph: &Graph, value: Value) -> bool {
    let Op::Transpose { perm } = &graph.node(value).op else { return false };
    perm.last().is_some_and(|last| last + 1 != perm.len())
        && TransposedWindows::of(graph, value).is_none()
}
