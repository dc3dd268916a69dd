//! The algebra: directed rules, each guarded by all that it assumes.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use opweld_ir::Binary::{Add, Div, Mul, Ne, Pow, Sub};
use opweld_ir::Unary::{Erf, Exp, Not, Sqrt, Tanh};
use opweld_ir::{DType, NanRows, Op, Reduction, Size};

use super::language::{Class, Expr, Term, Types};
use crate::search::Rule;

macro_rules! rules {
    ($($rule:ident),*) => {
        &[$((stringify!($rule), |egraph, id| {
            Some(Class::new(egraph, id)).filter(|class| class.is_full_float()).and_then($rule).into_iter().collect()
        })),*]
    };
}

pub(super) const RECOGNITION: &[Rule<Term, Types, Expr>] = rules![
    rms_norm,
    layer_norm,
    norm_weight,
    norm_bias,
    softmax,
    silu,
    gelu,
    gelu_tanh,
    attention,
    causal_mask
];

pub(super) const MERGING: &[Rule<Term, Types, Expr>] = rules![shared_input];

/// x / sqrt(mean(x²) + eps), the division spelled in any of three ways.
fn rms_norm(y: Class) -> Option<Expr> {
    let divided = y.of(Div).and_then(|[x, root]| Some((x, root.of::<1>(Sqrt)?[0])));
    let (x, guarded) =
        divided.or_else(|| y.either(Mul, |x, scale| Some((x, inverse_root_of(scale)?))))?;
    guarded.either(Add, |power, eps| {
        let (square, axis) = trailing(power, Reduction::Mean)?;
        is_power(square, x, 2)
            .then_some(Expr::apply(Op::RmsNorm { axis, eps: eps.number()?.into() }, [x]))
    })
}

/// rms_norm(x - mean(x)), with or without a weight.
fn layer_norm(y: Class) -> Option<Expr> {
    y.forms().find_map(|(op, mut args)| {
        let &Op::RmsNorm { axis, eps } = op else { return None };
        let [x, mean] = args[0].of(Sub)?;
        args[0] = x;
        if trailing(mean, Reduction::Mean)? == (x, axis) {
            Some(Expr::apply(Op::LayerNorm { axis, eps }, args))
        } else {
            None
        }
    })
}

/// norm(x) * weight
fn norm_weight(y: Class) -> Option<Expr> {
    y.either(Mul, |norm, weight| with_parameter(norm, 1, weight))
}

/// layer_norm(x, weight) + bias
fn norm_bias(y: Class) -> Option<Expr> {
    y.either(Add, |norm, bias| with_parameter(norm, 2, bias))
}

/// exp(x - max(x)) / sum(exp(x - max(x)))
fn softmax(y: Class) -> Option<Expr> {
    let [weights, total] = y.of(Div)?;
    let [x, peak] = weights.of::<1>(Exp)?[0].of(Sub)?;
    let axis = x.ty().rank().checked_sub(1)?;
    if trailing(peak, Reduction::Max)? == (x, axis)
        && trailing(total, Reduction::Sum)? == (weights, axis)
    {
        Some(Expr::apply(Op::Softmax { axis }, [x]))
    } else {
        None
    }
}

/// x * sigmoid(x)
fn silu(y: Class) -> Option<Expr> {
    let x = y.either(Mul, |x, gate| (gate.of(Op::Sigmoid)? == [x]).then_some(x))?;
    Some(Expr::apply(Op::Silu, [x]))
}

/// x (1 + erf(x / sqrt 2)) / 2
fn gelu(y: Class) -> Option<Expr> {
    half_gated(y, Op::Gelu, |x, curve| {
        let [scaled] = curve.of(Erf)?;
        let divided =
            scaled.of(Div).is_some_and(|[top, bottom]| top == x && bottom.is_about(SQRT_2));
        Some(divided || times(scaled, FRAC_1_SQRT_2)? == x)
    })
}

/// x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x³))) / 2
fn gelu_tanh(y: Class) -> Option<Expr> {
    half_gated(y, Op::GeluTanh, |x, curve| {
        let cubic = times(curve.of::<1>(Tanh)?[0], FRAC_2_PI.sqrt())?;
        cubic.either(Add, |linear, rest| {
            (linear == x && is_power(times(rest, 0.044715)?, x, 3)).then_some(true)
        })
    })
}

/// softmax(q kᵀ * scale + mask) v, with or without the scale, the mask and a guard against NaN.
fn attention(y: Class) -> Option<Expr> {
    let [weights, v] = y.of(Op::Matmul)?;
    let guarded =
        weights.of(Op::Select).filter(|&[nan, zero, p]| nan.of(Ne) == Some([p, p]) && zero.is(0.0));
    let (weights, nan_rows) =
        guarded.map_or((weights, NanRows::Keep), |[_, _, p]| (p, NanRows::ZeroAll));
    let [scores] = weights.of(Op::Softmax { axis: weights.ty().rank() - 1 })?;

    let added =
        || scores.either(Add, |product, mask| Some((scaled_product(product)?, Some(mask.into()))));
    let selected = || match scores.of(Op::Select)? {
        [shown, product, fill] if fill.is(f64::NEG_INFINITY) => {
            Some((scaled_product(product)?, Some(shown.into())))
        }
        [hidden, fill, product] if fill.is(f64::NEG_INFINITY) => {
            Some((scaled_product(product)?, Some(Expr::apply(Not, [hidden]))))
        }
        _ => None,
    };
    let (([q, keys], scale), mask) =
        scaled_product(scores).map(|product| (product, None)).or_else(added).or_else(selected)?;

    let rank = keys.ty().rank();
    let k = Expr::apply(
        Op::Transpose { perm: (0..rank - 2).chain([rank - 1, rank - 2]).collect() },
        [keys],
    );
    let op = Op::Attention { scale: Some(scale.into()), causal: false, nan_rows };
    Some(Expr::apply(op, [q.into(), k, v.into()].into_iter().chain(mask)))
}

/// A constant mask that hides just what lies above the diagonal.
fn causal_mask(y: Class) -> Option<Expr> {
    y.forms().find_map(|(op, args)| {
        let (&Op::Attention { scale, nan_rows, .. }, &[q, k, v, mask]) = (op, &args[..]) else {
            return None;
        };
        let mask = mask.constant()?;
        let count = |x: Class| x.ty().shape[x.ty().rank() - 2].as_constant();
        let &[.., rows, columns] = mask.shape() else { return None };
        let lowest = if mask.dtype() == DType::F64 { f64::MIN } else { f32::MIN.into() };
        let fits = |(position, entry): (usize, f64)| match (
            position % columns <= position / columns % rows,
            mask.dtype(),
        ) {
            (shown, DType::Bool) => shown == (entry != 0.0),
            (true, _) => entry == 0.0,
            (false, _) => entry <= lowest,
        };
        if (count(q)?, count(k)?) == (rows as i64, columns as i64)
            && mask.to_f64().into_iter().enumerate().all(fits)
        {
            Some(Expr::apply(Op::Attention { scale, causal: true, nan_rows }, [q, k, v]))
        } else {
            None
        }
    })
}

/// Products of one input with several constant matrices, as slices of one wider product.
///
/// Products that meet elementwise, as a gate and what it gates do, are left apart: the later one's
/// epilogue takes in the earlier, whereas slices would need a kernel to join them.
fn shared_input<'e>(y: Class<'e>) -> Option<Expr> {
    let [x, own] = y.of(Op::Matmul)?;
    let weight_of = |product: Class<'e>| {
        let [left, weight] = product.of(Op::Matmul)?;
        (left == x && weight.constant().is_some() && weight.ty().rank() == 2).then_some(weight)
    };
    let products: Vec<_> =
        x.users().into_iter().filter_map(|y| Some((weight_of(y)?, epilogue(y)))).collect();
    let is_apart = |(weight, own): &&(Class, Vec<Class>)| {
        products.iter().all(|(other, theirs)| {
            other == weight || !own.iter().any(|class| theirs.contains(class))
        })
    };
    let weights: Vec<_> = products.iter().filter(is_apart).map(|(weight, _)| *weight).collect();
    let position =
        weights.iter().position(|&weight| weight == own).filter(|_| weights.len() > 1)?;

    let start = weights[..position]
        .iter()
        .fold(Size::default(), |start, weight| start + &weight.ty().shape[1]);
    let wide = Expr::apply(Op::Matmul, [x.into(), Expr::apply(Op::Concat { axis: 1 }, weights)]);
    Some(Expr::apply(
        Op::Slice { axis: y.ty().rank() - 1, start, len: own.ty().shape[1].clone(), step: 1 },
        [wide],
    ))
}

/// `y` and the nearest of what is computed from it elementwise.
fn epilogue(y: Class<'_>) -> Vec<Class<'_>> {
    const MOST: usize = 16;
    let mut found = vec![y];
    let mut next = 0;
    while next < found.len().min(MOST) {
        for user in found[next].users() {
            if !found.contains(&user) && user.forms().any(|(op, _)| op.is_elementwise()) {
                found.push(user);
            }
        }
        next += 1;
    }
    found
}

/// The operand and first axis of a reduction that keeps its axes, which are the last ones.
fn trailing(y: Class<'_>, wanted: Reduction) -> Option<(Class<'_>, usize)> {
    y.forms().find_map(|(op, args)| match op {
        Op::Reduce { kind, axes, keep: true } if *kind == wanted => {
            let first = y.ty().rank() - axes.len();
            (*axes.first()? == first).then_some((args[0], first))
        }
        _ => None,
    })
}

fn inverse_root_of(y: Class<'_>) -> Option<Class<'_>> {
    let power = y.of(Pow).filter(|[_, exponent]| exponent.is(-0.5)).map(|[x, _]| x);
    power.or_else(|| Some(y.of::<2>(Div).filter(|[one, _]| one.is(1.0))?[1].of::<1>(Sqrt)?[0]))
}

fn is_power(y: Class, x: Class, n: u8) -> bool {
    let repeated = || {
        y.either(Mul, |factor, rest| (factor == x && is_power(rest, x, n - 1)).then_some(()))
            .is_some()
    };
    if n == 1 {
        y == x
    } else {
        y.of(Pow).is_some_and(|[base, exponent]| base == x && exponent.is(n.into())) || repeated()
    }
}

/// What `y` is `factor` times.
fn times(y: Class<'_>, factor: f64) -> Option<Class<'_>> {
    y.either(Mul, |x, number| number.is_about(factor).then_some(x))
}

/// A norm that has `count` operands, with one more that spans only the normalised axes.
fn with_parameter(norm: Class, count: usize, parameter: Class) -> Option<Expr> {
    norm.forms().find_map(|(op, args)| {
        let (Op::LayerNorm { axis, .. } | Op::RmsNorm { axis, .. }) = op else { return None };
        let has_room = count == 1 || matches!(op, Op::LayerNorm { .. });
        if has_room && args.len() == count && axis + parameter.ty().rank() <= norm.ty().rank() {
            Some(Expr::apply(op.clone(), args.into_iter().chain([parameter])))
        } else {
            None
        }
    })
}

/// `op(x)` for x * 0.5 * (1 + curve), multiplied in any order, if `is_curve(x, curve)`.
fn half_gated(y: Class, op: Op, is_curve: impl Fn(Class, Class) -> Option<bool>) -> Option<Expr> {
    y.either(Mul, |a, product| {
        product.either(Mul, |b, c| {
            [[a, b, c], [b, a, c], [b, c, a]].into_iter().find_map(|[half, x, gate]| {
                let fits = |one: Class, curve| (one.is(1.0) && is_curve(x, curve)?).then_some(());
                if half.is(0.5) && gate.either(Add, fits).is_some() {
                    Some(Expr::apply(op.clone(), [x]))
                } else {
                    None
                }
            })
        })
    })
}

/// The operands of a matmul, and the number that its result is multiplied by.
fn scaled_product(y: Class<'_>) -> Option<([Class<'_>; 2], f64)> {
    let multiplied =
        || y.either(Mul, |product, scale| Some((product.of(Op::Matmul)?, scale.number()?)));
    let divided = || {
        y.of(Div)
            .and_then(|[product, divisor]| Some((product.of(Op::Matmul)?, 1.0 / divisor.number()?)))
    };
    let plain = y.of(Op::Matmul).map(|operands| (operands, 1.0));
    plain.or_else(multiplied).or_else(divided).filter(|(_, scale)| (*scale as f32).is_normal())
}
