//! What the rewrite rules match, what they nearly match, and ops that the plain steps leave out.

use fastrand::Rng;
use itertools::Itertools;
use opweld_ir::{Graph, Type};

/// `{a|b}` is either. The operands are `x` and `z` of one shape, `w` along its rows, `r` with one
/// entry for each row, the matrices `u` and `v`, and `m` for each pair of rows.
const PATTERNS: &[&str] = &[
    "p = add(reduce_mean({mul(x, x)|pow(x, 2)}, axes=[-1], keep=true), 1e-3)
     n = {div(x, sqrt(p))|mul(x, pow(p, -0.5))|mul(div(1, sqrt(p)), x)}
     y = {mul(n, w)|mul(w, n)|add(n, z)}",
    "c = sub(x, reduce_mean(x, axes=[-1], keep=true))
     n = div(c, sqrt(add(reduce_mean({mul(c, c)|pow(c, 2)}, axes=[-1], keep=true), 1e-3)))
     y = {add(mul(n, w), w)|mul(n, w)|add(n, w)}",
    "y = {add|mul}({layer_norm|rms_norm}({x|add(x, z)}{|, w}), w)",
    "e = exp(sub(x, reduce_max(x, axes=[-1], keep=true)))
     y = div(e, reduce_sum(e, axes=[-1], keep=true))",
    "y = {mul(x, sigmoid(x))|mul(sigmoid(x), x)}",
    "g = add(erf({div(x, 1.4142135)|mul(x, 0.70710677)}), 1)
     y = {mul(mul(x, g), 0.5)|mul(mul(0.5, x), g)|mul(x, mul(g, 0.5))}",
    "g = add(1, tanh(mul(add(x, mul({pow(x, 3)|mul(x, mul(x, x))}, 0.044715)), 0.79788456)))
     y = {mul(mul(x, g), 0.5)|mul(mul(0.5, x), g)}",
    "s = {mul|div}(matmul(x, transpose(z, perm=TURN)), 0.5)
     p = softmax({s|add(s, m)|select(gt(m, 0), s, -inf)|select(gt(m, 0), -inf, s)})
     y = matmul({p|select(ne(p, p), 0, p)}, {x|z})",
    "i = iota(len=size(x, -2))
     shown = ge(reshape(i, shape=[size(x, -2), 1]), i)
     s = matmul(x, transpose(z, perm=TURN))
     y = matmul(softmax({select(shown, s, -inf)|add(s, cast(select(shown, 0, -inf), to=dtype(x)))}), z)",
    "y = {concat(matmul(x, u), matmul(x, v), axis=-1)|mul(silu(matmul(x, u)), matmul(x, v))}",
    "y = matmul(x, {u|transpose(z, perm=TURN)}, precision={tf32|bf32|fp8|mxfp8})",
    "y = cast(cast(x, to={bf16|f16|f32|f8e5m2}), to=dtype(x))",
    "y = {mul(x, 0)|sub(x, x)|div(x, x)|log(exp(x))|add(x, 0)|mul(x, 1)|neg(neg(x))|sqrt(mul(x, x))}",
    "y = {floor|ceil|round|abs|sqrt|log|log1p|sin|cos|erfc|softplus|gelu|gelu_tanh}(x)",
    "y = {div|sub|min|max}({x|r|w}, {x|z})",
    "y = select({lt|ge|eq|ne}(x, {z|r|0}), x, w)",
    "y = cast({div|mul|xor|min}(cast(mul(x, 99), to=i32), cast(mul(w, 3), to=i32)), to=dtype(x))",
    "y = add(x, cast({argmax|argmin}(x, axis={-1|0}, keep=true, last={true|false}), to=dtype(x)))",
    "y = sub(x, reduce_{min|max|sum}(x, axes={[0]|[-1]|[0, -1]}, keep=true))",
    "y = scatter(x, constant(i64[3], [0, -1, 0]), 0.5, axis={0|-1}, update={set|add|mul|max})",
    "y = {max|avg}_pool(x, window=[2], strides=[{1|2}])",
    "y = conv(x, broadcast(reshape(slice(w, axis=0, len=1), shape=[1, 1, 1]), shape=[3, size(x, 1), 2]))",
];

/// Each makes some rule wrong to apply.
const MISSES: &[(&str, &str)] = &[
    ("axes=[-1]", "axes=[0]"),
    ("axes=[-1]", "axes=[-2, -1]"),
    (", keep=true", ""),
    ("reduce_mean", "reduce_sum"),
    ("reduce_max", "reduce_min"),
    ("reduce_sum", "reduce_mean"),
    ("(x", "(z"),
    ("x)", "z)"),
    (", w)", ", z)"),
    (", w)", ", r)"),
    ("1e-3", "abs(w)"),
    ("0.5", "0.6"),
    ("0.5", "constant(DTYPE[1, 1, 1, 1], [0.5])"),
    (", 1)", ", 2)"),
    (", 2)", ", 4)"),
    ("1.4142135", "1.414"),
    ("0.044715", "0.0447"),
    ("-inf", "-1e4"),
    ("-inf", "-5"),
    ("ge(", "gt("),
    ("ge(", "le("),
    ("), 0, p", "), 1, p"),
    ("sub(", "add("),
    ("div(", "mul("),
];

/// The operands that are to be constants, as merging products asks.
pub const WEIGHTS: [&str; 2] = ["u", "v"];

/// A graph whose inputs are the operands, or `None` if the pattern does not fit `x`.
pub fn draw(rng: &mut Rng, x: &Type) -> Option<Graph> {
    // The rules' own patterns come first, and are drawn twice as often.
    let number = rng.usize(..PATTERNS.len() + 10) % PATTERNS.len();
    let mut body = chosen(PATTERNS[number], rng);
    if rng.bool() {
        body = missed(&body, rng);
    }
    let dtype = x.dtype;
    let rank = x.rank();
    let [rows, len] = x.shape.last_chunk()?;
    let turn = (0..rank - 2).chain([rank - 1, rank - 2]).collect_vec();
    let body = body.replace("TURN", &format!("{turn:?}")).replace("DTYPE", &dtype.to_string());
    let outer = x.shape[..rank - 1].iter().join(", ");
    let text = format!(
            "graph p(sizes: u8[a, b], x: {x}, z: {x}, w: {dtype}[{len}], r: {dtype}[{outer}, 1],
                u: {dtype}[{len}, 7], v: {dtype}[{len}, 7], m: {dtype}[{rows}, {rows}]) -> (y) {{ {body} }}"
        );
    text.parse().ok()
}

fn chosen(pattern: &str, rng: &mut Rng) -> String {
    let choose = |part: &str| rng.choice(part.split('|').collect_vec()).unwrap().to_owned();
    pattern.split(['{', '}']).map(choose).collect()
}

fn missed(body: &str, rng: &mut Rng) -> String {
    let places = MISSES.iter().flat_map(|&(from, to)| {
        body.match_indices(from).map(move |(at, _)| [&body[..at], to, &body[at + from.len()..]])
    });
    rng.choice(places.collect_vec()).map_or(body.into(), |parts| parts.concat())
}

#[test]
fn every_pattern_is_a_graph() {
    let ty = Type::new(opweld_ir::DType::F32, [2, 5, 8].map(Into::into));
    let mut rng = Rng::with_seed(0);
    let drawn = (0..2000).filter_map(|_| draw(&mut rng, &ty)).collect_vec();
    let ops = |graph: &Graph| graph.values().map(|own| graph.node(own).op.name()).collect_vec();
    let seen = drawn.iter().flat_map(ops).counts();
    for op in "pow erf tanh softmax iota concat xor argmin scatter max_pool conv".split(' ') {
        assert!(seen.contains_key(op), "{op}");
    }
    assert!(drawn.len() > 1800, "{}", drawn.len());
}
