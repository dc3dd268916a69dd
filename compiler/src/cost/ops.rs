//! The arithmetic of single ops.

use opweld_ir::{Binary, Op, Size, Type, Unary};

pub(crate) fn bytes(ty: &Type) -> Size {
    ty.count() * ty.dtype.bytes() as i64
}

/// Roughly the vector instructions that one element takes, counted in the kernel IR of its formula.
pub(crate) fn instructions(op: &Op) -> f64 {
    match op {
        Op::Binary(Binary::Pow) => 120.0,
        Op::Elementary(_) => 80.0,
        Op::Unary(Unary::Sin | Unary::Cos) => 40.0,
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
        Op::Concat { .. } => 2.0,
        Op::Gather { .. } => 1.0,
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
    // A filter's entries but for the axis that the windows are counted by.
    let filter = |axis: usize| {
        let others = args[1].shape.iter().enumerate().filter(|(own, _)| *own != axis);
        Size::product(others.map(|(_, size)| size))
    };
    match op {
        Op::Matmul => result.count() * from_end(args[0], 1) * 2,
        Op::Attention { causal, .. } => {
            let scores = Size::product(&result.shape[..result.rank() - 1]) * from_end(args[1], 2);
            scores * (from_end(args[0], 1) + from_end(args[2], 1)) * if *causal { 1 } else { 2 }
        }
        // Three products are along the depth of the keys, and two along that of the values.
        Op::AttentionGradient { causal, .. } => {
            let scores = Size::product(&result.shape[..result.rank() - 1]) * from_end(args[2], 2);
            scores
                * (from_end(args[2], 1) * 3 + from_end(args[3], 1) * 2)
                * if *causal { 1 } else { 2 }
        }
        Op::Conv { .. } => result.count() * filter(0) * 2,
        Op::ConvTranspose { .. } => args[0].count() * filter(0) * 2,
        _ if op.is_filter_gradient() => args[1].count() * Size::product(&result.shape[1..]) * 2,
        Op::ChannelsLast(conv) => match **conv {
            Op::Conv { .. } => result.count() * filter(args[1].rank() - 1) * 2,
            _ => args[0].count() * filter(args[1].rank() - 2) * 2,
        },
        Op::MaxPool { window, .. } | Op::AvgPool { window, .. } => {
            result.count() * Size::product(window)
        }
        Op::Resize { .. } => result.count() * &args[1].shape[0] * 2,
        Op::Reduce { .. } | Op::Unwindow { .. } => args[0].count(),
        // Each entry passes through a dozen merges, at several scalar instructions each.
        Op::Argsort { .. } => args[0].count() * 1000,
        Op::Scatter { .. } => args[2].count(),
        _ => 0.into(),
    }
}

/// All of an op's arithmetic. An instruction takes the place of an FMA, which is two flops.
pub(crate) fn flops(op: &Op, args: &[&Type], result: &Type) -> f64 {
    summing_flops(op, args, result).expected() + 2.0 * instructions(op) * result.count().expected()
}
