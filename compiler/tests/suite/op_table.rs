//! A small graph for every op, which the tests of gradients and of sizes both go through.

use std::collections::BTreeSet;

use opweld::{DType, Graph, Op, Tensor, differentiate};

use crate::harness::{parse, random};

/// The size of each symbol, when it is not the one being varied.
const USUAL_SIZES: [(&str, usize); 5] = [("a", 2), ("b", 3), ("c", 4), ("k", 2), ("n", 5)];

pub struct Case {
    /// Those whose names start with `p` are positive, and `i` holds indices into `n` entries.
    inputs: &'static str,
    pub formula: &'static str,
    /// Whether the op takes this size of this symbol, the others being as usual.
    pub takes: fn(&str, usize) -> bool,
}

const fn case(inputs: &'static str, formula: &'static str) -> Case {
    Case { inputs, formula, takes: |_, _| true }
}

const ONE: &str = "x: f32[a, n]";
const POSITIVE: &str = "p: f32[a, n]";
const TWO: &str = "x: f32[a, n], z: f32[n]";
const THREE_AXES: &str = "x: f32[a, n, b]";
const CHANNELS: &str = "x: f32[a, c, n], w: f32[c], bias: f32[c]";
const CHANNELS_LAST: &str = "x: f32[a, n, b, c], w: f32[c], bias: f32[c]";
const SCATTERED: &str = "x: f32[a, n], i: i64[c], u: f32[a, c]";

const STEEP_ROUND: &str =
    "function steep_round(x) -> (y) { y = round(x) } gradient { grad_x = mul(grad_y, 2) }";

fn n_at_least<const LEAST: usize>(symbol: &str, size: usize) -> bool {
    symbol != "n" || size >= LEAST
}

fn a_stretches_to_two(symbol: &str, size: usize) -> bool {
    symbol != "a" || size == 1 || size == 2
}

impl Case {
    const fn taking(self, takes: fn(&str, usize) -> bool) -> Self {
        Self { takes, ..self }
    }

    /// The graph, with `dtype` for f32.
    pub fn graph(&self, dtype: DType) -> Graph {
        let Self { inputs, formula, .. } = self;
        let text = format!("{STEEP_ROUND} graph case({inputs}) -> (y) {{ y = {formula} }}");
        parse(&text.replace("f32", &dtype.to_string()))
    }
}

#[rustfmt::skip]
pub const ELEMENTWISE: &[Case] = &[
    case(ONE, "add(neg(x), abs(x))"),
    case(ONE, "mul(x, add(add(floor(x), ceil(x)), round(x)))"),
    case(POSITIVE, "add(sqrt(p), mul(log(p), log1p(p)))"),
    case(ONE, "add(exp(x), mul(sin(x), cos(mul(x, 0.5))))"),
    case(ONE, "add(tanh(x), mul(erf(x), erfc(x)))"),
    case(TWO, "mul(add(x, z), sub(x, mul(z, 3)))"),
    case("x: f32[a, 1], p: f32[n]", "div(x, p)"),
    case("p: f32[a, n], p2: f32[n]", "rem(add(p, 22), add(p2, 8))"),
    case("p: f32[a, n], z: f32[n]", "add(pow(p, z), pow(z, 2))"),
    case(TWO, "add(min(x, z), mul(max(x, z), 2))"),
    case(TWO, "select(and(or(lt(x, z), eq(x, z)), not(xor(gt(x, 1), le(z, 0)))), x, z)"),
    case(TWO, "select(xor(ne(x, z), ge(x, z)), mul(x, x), 1)"),
    case(ONE, "mul(cast(cast(x, to=f64), to=f32), cast(cast(x, to=i32), to=f32))"),
    case(ONE, "mul(x, cast(sub(iota(len=n), size(of=a)), to=f32))"),
    case(ONE, "mul(x, cast(and(random_bits(cast(iota(len=n), to=u64), 7), 3), to=f32))"),
    case(ONE, "mul(x, cast(bitcast(cast(iota(len=n), to=i32), to=u32), to=f32))"),
    case(ONE, "add(expm1(x), add(sinh(x), cosh(x)))"),
    case(POSITIVE, "add(tan(mul(p, 0.5)), add(asin(sub(p, 1)), mul(acos(sub(p, 1)), 3)))"),
    case(POSITIVE, "add(asinh(p), add(acosh(add(p, 1)), atanh(sub(p, 1))))"),
    case("x: f32[a, n], p: f32[n]", "add(atan(x), atan2(x, p))"),
    case(ONE, "relu(x)"),
    case(ONE, "sigmoid(x)"),
    case(ONE, "silu(x)"),
    case(ONE, "softplus(x)"),
    case(ONE, "gelu(x)"),
    case(ONE, "gelu_tanh(x)"),
];

#[rustfmt::skip]
pub const REDUCTIONS: &[Case] = &[
    case(THREE_AXES, "reduce_sum(x, axes=[0, 2])"),
    case(ONE, "reduce_mean(x, axes=[1], keep=true)"),
    case(ONE, "reduce_mean(x, axes=[0])"),
    case(POSITIVE, "reduce_prod(p, axes=[1])"),
    case(ONE, "reduce_min(x, axes=[0])"),
    case(ONE, "reduce_max(x)"),
    case(ONE, "argmax(x)").taking(n_at_least::<1>),
    case("x: f32[n, a]", "argmin(x, axis=0, last=true)").taking(n_at_least::<1>),
    case(POSITIVE, "cumsum(p)"),
    case("p: f32[n, b]", "cumsum(p, axis=0, reverse=true)"),
    case("x: f32[n]", "gather(x, argsort(x, axis=0, descending=true))"),
    case(ONE, "softmax(x)"),
    case(THREE_AXES, "softmax(x, axis=1)"),
];

#[rustfmt::skip]
pub const MOVEMENTS: &[Case] = &[
    case(THREE_AXES, "reshape(transpose(x, perm=[2, 0, 1]), shape=[b * a, n])"),
    case("x: f32[n, 1], z: f32[b]", "broadcast(x, shape=[2, n, b])"),
    case(ONE, "stretch(x, axis=0, size=2)").taking(a_stretches_to_two),
    case("x: f32[2, n], z: f32[a]", "unstretch(x, axis=0, size=a)").taking(a_stretches_to_two),
    case(ONE, "slice(x, axis=1, start=1, len=n - 2)").taking(n_at_least::<2>),
    case(ONE, "slice(x, axis=1, start=1, len=n / 2, step=2)"),
    case("x: f32[n, a]", "slice(x, axis=0, start=n - 1, len=(n + 2) / 3, step=-3)"),
    case("x: f32[a, n], z: f32[a, b]", "concat(x, z, x, axis=1)"),
    case(ONE, "pad(x, 1.5, pads=[[1, 0], [-1, 3]])"),
    case("x: f32[n], fill: f32[]", "pad(x, fill, pads=[[-1, 3]])"),
    case(ONE, "pad(x, pads=[[0, 0], [7, -1]], mode=reflect)").taking(n_at_least::<1>),
    case(ONE, "pad(x, pads=[[1, 2], [2, 1]], mode=replicate)").taking(|_, size| size > 0),
    case(ONE, "pad(x, pads=[[0, 0], [-1, 6]], mode=circular)").taking(n_at_least::<2>),
    case("x: f32[n, a]", "pad(x, pads=[[2, 11], [0, 0]], mode=symmetric)").taking(n_at_least::<1>),
    case(ONE, "unpad(x, pads=[[0, 0], [2, 1]], mode=reflect)").taking(n_at_least::<4>),
    case(ONE, "unpad(x, pads=[[0, 0], [2, -1]])").taking(n_at_least::<1>),
    case(ONE, "window(x, axis=1, len=2, stride=2, dilation=2)").taking(n_at_least::<3>),
    case("x: f32[a, n, 3]", "unwindow(x, axis=1, size=2 * n + 1, stride=2)").taking(n_at_least::<1>),
    case("x: f32[n, b], i: i32[a, c]", "gather(x, i)").taking(n_at_least::<1>),
    case("x: f32[a, n, b], u: f32[a, 2, b]", "splice(x, u, min(iota(len=a), 1), axis=1)").taking(n_at_least::<3>),
    case(SCATTERED, "scatter(x, i, u, axis=1)").taking(n_at_least::<1>),
    case("x: f32[n, a], i: i64[c], u: f32[a]", "scatter(x, i, u, update=add)").taking(n_at_least::<1>),
    case("x: f32[a, n], i: i64[c], p: f32[a, c]", "scatter(x, i, p, axis=1, update=mul)").taking(n_at_least::<1>),
    case(SCATTERED, "scatter(x, i, u, axis=1, update=min)").taking(n_at_least::<1>),
    case(SCATTERED, "scatter(x, i, u, axis=1, update=max)").taking(n_at_least::<1>),
];

/// The large eps keeps a statistic of two close numbers well conditioned.
#[rustfmt::skip]
pub const NORMS: &[Case] = &[
    case("x: f32[a, n], w: f32[n], bias: f32[n]", "layer_norm(x, w, bias, eps=0.1)"),
    case("x: f32[a, n, b], bias: f32[n, b]", "layer_norm(x, 1, bias, axis=1, eps=0.1)"),
    case(TWO, "rms_norm(x, z, eps=0.1)"),
    case(CHANNELS, "group_norm(x, w, bias, groups=2, eps=0.1)").taking(|symbol, size| symbol != "c" || size % 2 == 0),
    case(CHANNELS_LAST, "group_norm(x, w, groups=1, axis=-1, eps=0.1)"),
    case(CHANNELS, "instance_norm(x, w, bias, eps=0.1)"),
    case(CHANNELS, "batch_norm(x, w, bias, eps=0.1)"),
    case(CHANNELS_LAST, "batch_norm(x, w, bias, axis=-1, eps=0.1)"),
    case("x: f32[n, c], w: f32[]", "batch_norm(x, w, eps=0.1)"),
    case("x: f32[a, c, n], m: f32[c], p: f32[c], w: f32[c], bias: f32[c]", "frozen_batch_norm(x, m, p, w, bias)"),
    case(CHANNELS, "running_mean(x, w)"),
    case(CHANNELS, "running_variance(x, w, momentum=0.3)"),
    case("x: f32[n, c], w: f32[]", "running_variance(x, w, biased=true)"),
];

#[rustfmt::skip]
pub const PRODUCTS: &[Case] = &[
    case("x: f32[a, b, n], w: f32[n, c]", "matmul(x, w)"),
    case("x: f32[a, 1, 2, n], w: f32[b, n, 3]", "matmul(x, w)"),
    case("x: f32[n], w: f32[a, n, c], z: f32[c]", "matmul(matmul(x, w), z)"),
    case(TWO, "matmul(z, z)"),
    case("q: f32[a, b, c], k: f32[a, n, c], v: f32[a, n, k], m: f32[b, n]", "attention(q, k, v, m)"),
    case("q: f32[a, 2, b, 4], k: f32[a, 1, n, 4], v: f32[a, 1, n, 3]", "attention(q, k, v, causal=true, scale=0.3)"),
    case("q: f32[b, 4], k: f32[n, 4], v: f32[a, n, 3], m: bool[b, 1]", "attention(q, k, v, m)"),
    case("q: f32[a, b, c], k: f32[a, n, c], v: f32[a, n, k], m: f32[b, n]",
        "add(attention(q, k, v, m), reshape(cast(exp(attention(q, k, v, m, result=1)), to=f32), shape=[a, b, 1]))"),
    case("q: f32[b, 4], k: f32[n, 4], v: f32[a, n, 3]", "exp(attention(q, k, v, causal=true, result=1))"),
    case("q: f32[a, b, 4], k: f32[n, 4], v: f32[n, 3], m: f32[b, n], r: bool[a, b, n]", "attention(q, k, v, m, r)"),
    case("d: f32[a, b, 3], q: f32[b, 4], k: f32[n, 4], v: f32[a, n, 3]", "attention_gradient(d, q, k, v, causal=true, result=1)"),
];

#[rustfmt::skip]
pub const WINDOWS: &[Case] = &[
    case("x: f32[a, b, 5], d: f32[a, c, 2]", "conv_filter_gradient(x, d, window=[3], strides=[2])"),
    case("x: f32[a, b, n], w: f32[c, b, k], bias: f32[c]", "conv(x, w, bias)")
        .taking(|symbol, size| match symbol { "k" => (1..=5).contains(&size), _ => n_at_least::<2>(symbol, size) }),
    case("x: f32[a, 4, n, 4], w: f32[6, 2, 2, 3]", "conv(x, w, strides=[3, 2], dilations=[2, 1], groups=2)").taking(n_at_least::<3>),
    case("x: f32[a, 1, 3, 2, n], w: f32[2, 1, 2, 1, 2]", "conv(x, w, strides=[1, 1, 2])").taking(n_at_least::<2>),
    case("x: f32[a, n, 3, b], w: f32[2, 2, b, c], bias: f32[c]", "conv(x, w, bias, strides=[2, 1], channels_last=true)").taking(n_at_least::<2>),
    case("x: f32[a, b, n], w: f32[b, c, k], bias: f32[c]", "conv_transpose(x, w, bias, strides=[2], crops=[[1, -1]])")
        .taking(|symbol, size| size > 0 || !["n", "k"].contains(&symbol)),
    case("x: f32[a, 4, n, 2], w: f32[4, 3, 2, 3]", "conv_transpose(x, w, strides=[3, 2], dilations=[2, 2], groups=2)").taking(n_at_least::<1>),
    case("x: f32[a, n, 4], w: f32[3, 4, 3]", "conv_transpose(x, w, strides=[2], groups=2, channels_last=true)").taking(n_at_least::<1>),
    case("x: f32[a, n, b], i: i64[k, c], w: f32[k, c]", "resize(x, i, w, axis=1)").taking(n_at_least::<1>),
    case("x: f32[a, n], i: i32[3, b, c], w: f32[3, b, c]", "resize(x, i, w)").taking(n_at_least::<1>),
    case("x: f32[a, n, 4]", "max_pool(x, window=[3, 2], strides=[1, 2])").taking(n_at_least::<3>),
    case(ONE, "avg_pool(x, window=[2], strides=[2], dilations=[2])").taking(n_at_least::<3>),
];

/// Their gradients are by design not those that finite differences find.
#[rustfmt::skip]
pub const MARKS: &[Case] = &[
    case(ONE, "mul(x, stop_gradient(x))"),
    case(ONE, "steep_round(x)"),
    case(ONE, "round_tf32(cast(x, to=f32))"),
    case(ONE, "mul(x, stop_gradient(dequantize(quantize(x, format=mxfp8, part=codes), quantize(x, format=mxfp8, part=scales), format=mxfp8)))"),
];

pub fn true_to_their_values() -> impl Iterator<Item = &'static Case> {
    [ELEMENTWISE, REDUCTIONS, MOVEMENTS, NORMS, PRODUCTS, WINDOWS].into_iter().flatten()
}

pub fn float_inputs(graph: &Graph) -> Vec<&str> {
    let nodes = graph.inputs().iter().map(|&input| graph.node(input));
    nodes.filter(|node| node.ty.dtype.is_float()).map(|node| &*node.name).collect()
}

/// The graph with the gradient of every float input.
pub fn with_gradients(graph: &Graph) -> Graph {
    differentiate(graph, &float_inputs(graph)).unwrap_or_else(|error| panic!("{error} in\n{graph}"))
}

/// Random inputs at the usual sizes, but for those in `changed`.
pub fn inputs_at(graph: &Graph, changed: &[(&str, usize)]) -> Vec<Tensor> {
    let size_of = |symbol: &str| {
        changed
            .iter()
            .chain(&USUAL_SIZES)
            .find(|(name, _)| *name == symbol)
            .map(|&(_, size)| size as i64)
    };
    let mut rng = fastrand::Rng::with_seed(11);
    let draw = |&input| {
        let name = &graph.node(input).name;
        let ty = graph.ty(input);
        let sizes = ty.shape.iter().map(|size| size.evaluate(&size_of).unwrap().max(0) as usize);
        let shape: Vec<_> = sizes.collect();
        let n = size_of("n").unwrap().max(1);
        let value: fn(&mut fastrand::Rng, i64) -> f64 = match name.chars().next() {
            Some('p') => |rng, _| 0.75 + rng.f64() / 2.0,
            Some('i') => |rng, n| rng.i64(-n..n) as f64,
            _ => return random(&mut rng, ty.dtype, &shape),
        };
        let values: Vec<_> = (0..shape.iter().product()).map(|_| value(&mut rng, n)).collect();
        Tensor::from_f64(ty.dtype, &shape, &values).unwrap()
    };
    graph.inputs().iter().map(draw).collect()
}

#[test]
fn the_table_has_every_op() {
    let mut missing: BTreeSet<_> = Op::names().collect();
    // These have no gradients, and `control.rs` tests them.
    for name in ["bind_size", "call", "call_number", "if", "loop", "result_of"] {
        missing.remove(name);
    }
    for case in true_to_their_values().chain(MARKS) {
        let graph = case.graph(DType::F32);
        let live = graph.liveness();
        for value in graph.values().filter(|value| live[value.index()]) {
            missing.remove(graph.node(value).op.name());
        }
    }
    assert!(missing.is_empty(), "add cases for {missing:?}");
}
