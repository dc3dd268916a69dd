//! The cost model, which rewriting and fusion minimise.

use opweld_ir::{Binary, Bindings, Graph, Op, Size, Tensor, Type, Unary};

use crate::Error;

/// What a symbol is taken to be. It changes costs, never what is legal.
pub(crate) const SIZE_HINT: i64 = 64;

#[derive(Debug, Clone, Copy)]
pub(crate) struct CostModel {
    pub launch_ns: f64,
    pub bytes_per_ns: f64,
    pub flops_per_ns: f64,
}

impl CostModel {
    /// The time of one kernel. The shorter of its two limits counts a little, since they never
    /// overlap fully, and so that waste which hides under the other still loses a tie.
    pub fn kernel_ns(&self, bytes: f64, flops: f64) -> f64 {
        let (memory, arithmetic) = (bytes / self.bytes_per_ns, flops / self.flops_per_ns);
        self.launch_ns + memory.max(arithmetic) + memory.min(arithmetic) / 8.0
    }

    /// Fetching an f32 weight from memory takes as long as using it so many times.
    pub fn uses_per_fetch(&self) -> f64 {
        let fetching_ns = size_of::<f32>() as f64 / self.bytes_per_ns;
        let multiply_add_ns = 2.0 / self.flops_per_ns;
        fetching_ns / multiply_add_ns
    }
}

pub(crate) fn estimate(size: &Size) -> f64 {
    size.evaluate(&|_| Some(SIZE_HINT)).unwrap_or(i64::MAX).max(0) as f64
}

/// The sizes of a call on `inputs`, or without any, those that costs assume.
pub(crate) fn sizes_or_hints(graph: &Graph, inputs: Option<&[Tensor]>) -> Result<Bindings, Error> {
    if let Some(inputs) = inputs {
        return graph.signature().bind(&Vec::from_iter(inputs)).map_err(Error::Calibration);
    }
    let mut sizes = Bindings::default();
    graph.symbols().for_each(|symbol| sizes.insert(symbol, SIZE_HINT));
    Ok(sizes)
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
    estimate(&summing_flops(op, args, result)) + 2.0 * instructions(op) * estimate(&result.count())
}
