//! For each rule, graphs where it must fire and near misses where it must not.

use opweld_ir::{Graph, Op, Tensor, interpret};
use opweld_runtime::Target;

use super::rewrite;
use crate::passes::fold::fold;
use crate::target::Machine;

/// The ops left after rewriting `body`, having checked that they compute the same.
fn ops(inputs: &str, outputs: &str, body: &str) -> Vec<String> {
    let source: Graph = format!("graph g({inputs}) -> ({outputs}) {{ {body} }}").parse().unwrap();
    let result = fold(
        rewrite(&fold(source.clone()).unwrap(), &Machine::of(Target::X86_64V3).rates).unwrap(),
    )
    .unwrap();
    let mut rng = fastrand::Rng::with_seed(3);
    let tensors = source.inputs().iter().map(|&input| source.ty(input)).map(|ty| {
        let shape = ty.static_shape().unwrap();
        let values: Vec<_> =
            (0..shape.iter().product()).map(|_| (rng.f64() * 3.0 - 1.0).max(0.0) * 2.0).collect();
        Tensor::from_f64(ty.dtype, &shape, &values).unwrap()
    });
    let tensors: Vec<_> = tensors.collect();
    let [before, after] = [&source, &result]
        .map(|graph| interpret(graph, &tensors.iter().collect::<Vec<_>>()).unwrap());
    for (a, b) in before.iter().flat_map(Tensor::to_f64).zip(after.iter().flat_map(Tensor::to_f64))
    {
        assert!(
            a == b || (a - b).abs() <= 1e-5 * (1.0 + a.abs()) || a.is_nan() && b.is_nan(),
            "{a} became {b} in {body}"
        );
    }
    let nodes = result
        .values()
        .map(|value| result.node(value))
        .filter(|node| !matches!(node.op, Op::Input(_) | Op::Constant(_)));
    let name = |op: &Op| {
        if matches!(op, Op::Attention { causal: true, .. }) { "causal" } else { op.name() }
    };
    nodes.map(|node| name(&node.op).to_owned()).collect()
}

/// `body` becomes `expected`. With any one of `misses` replaced, its last op does not appear.
fn fires(inputs: &str, body: &str, expected: &[&str], misses: &[(&str, &str)]) {
    assert_eq!(ops(inputs, "y", body), expected, "{body}");
    for (from, to) in misses {
        assert!(body.contains(from) || inputs.contains(from), "{from}");
        let found = ops(&inputs.replace(from, to), "y", &body.replace(from, to));
        assert!(
            !found.iter().any(|op| op == expected[expected.len() - 1]),
            "with `{to}` for `{from}`: {found:?}"
        );
    }
}

const ROWS: &str = "x: f32[4, 4], z: f32[4, 4], w: f32[4], b: f32[4]";
const HALF: (&str, &str) = ("f32", "bf16");

#[test]
fn rms_norm() {
    let misses = [
        HALF,
        ("axes=[1]", "axes=[0]"),
        ("keep=true", "keep=false"),
        ("pow(x, 2)", "pow(x, 4)"),
        ("pow(x,", "pow(z,"),
        ("reduce_mean", "reduce_sum"),
        ("1e-6", "w"),
    ];
    for scaled in ["div(x, sqrt(v))", "mul(div(1, sqrt(v)), x)", "mul(x, pow(v, -0.5))"] {
        let body = format!(
            "v = add(reduce_mean(pow(x, 2), axes=[1], keep=true), 1e-6)  y = mul(w, {scaled})"
        );
        fires(ROWS, &body, &["rms_norm"], &misses);
    }
    let widening = "y = div(x, sqrt(add(reduce_mean(mul(x, x), axes=[1], keep=true), constant(f32[1, 1], [0.1]))))";
    fires(ROWS, widening, &["rms_norm"], &[("f32[1, 1]", "f32[1, 1, 1]"), ("div(x", "div(z")]);
}

#[test]
fn layer_norm() {
    let body = "c = sub(x, reduce_mean(x, axes=[-1], keep=true))
        y = add(mul(div(c, sqrt(add(reduce_mean(mul(c, c), axes=[1], keep=true), 1e-5))), w), b)";
    fires(
        ROWS,
        body,
        &["layer_norm"],
        &[HALF, ("axes=[-1]", "axes=[0]"), ("sub(x", "sub(z"), ("reduce_mean(x", "reduce_max(x")],
    );
}

#[test]
fn norm_parameters() {
    assert_eq!(ops(ROWS, "y", "y = add(layer_norm(x, w), z)"), ["layer_norm", "add"]);
    assert_eq!(ops(ROWS, "y", "y = add(layer_norm(x), b)"), ["layer_norm", "add"]);
    assert_eq!(ops(ROWS, "y", "y = add(rms_norm(x, w), b)"), ["rms_norm", "add"]);
    assert_eq!(ops(ROWS, "y", "y = mul(layer_norm(x, w), b)"), ["layer_norm", "mul"]);
    assert_eq!(ops(ROWS, "y", "y = mul(rms_norm(x), z)"), ["rms_norm", "mul"]);
}

#[test]
fn softmax() {
    let body = "e = exp(sub(x, reduce_max(x, axes=[-1], keep=true)))  y = div(e, reduce_sum(e, axes=[1], keep=true))";
    let misses = [
        HALF,
        ("axes=[1]", "axes=[0]"),
        ("axes=[1]", "axes=[0, 1]"),
        ("reduce_max(x", "reduce_max(z"),
        ("reduce_sum(e", "reduce_sum(z"),
    ];
    fires(ROWS, body, &["softmax"], &misses);
}

#[test]
fn activations() {
    fires(ROWS, "y = mul(sigmoid(x), x)", &["silu"], &[HALF, ("sigmoid(x)", "sigmoid(z)")]);
    for product in ["mul(mul(x, g), 0.5)", "mul(mul(0.5, x), g)", "mul(x, mul(g, 0.5))"] {
        let exact = format!("g = add(erf(div(x, 1.4142135)), 1)  y = {product}");
        fires(
            ROWS,
            &exact,
            &["gelu"],
            &[
                HALF,
                ("1.4142135", "1.414"),
                ("0.5", "0.6"),
                (", 1)", ", 2)"),
                ("div(x", "div(z"),
                ("erf", "tanh"),
            ],
        );
        let cubic = format!(
            "g = add(1, tanh(mul(add(x, mul(pow(x, 3), 0.044715)), 0.79788456)))  y = {product}"
        );
        fires(
            ROWS,
            &cubic,
            &["gelu_tanh"],
            &[
                HALF,
                ("x, 3", "x, 2"),
                ("0.044715", "0.0447"),
                ("0.79788456", "0.8"),
                ("add(x", "add(z"),
            ],
        );
    }
}

const HEADS: &str =
    "q: f32[2, 3, 8], kt: f32[2, 8, 3], v: f32[2, 3, 8], m: f32[3, 3], shown: bool[3, 3]";

#[test]
fn attention() {
    let misses = [HALF, ("softmax(s)", "softmax(s, axis=1)"), ("2.5", "m")];
    for scores in ["div(p, 2.5)", "add(m, mul(p, 2.5))", "select(shown, mul(2.5, p), -inf)"] {
        let body = format!("p = matmul(q, kt)  s = {scores}  y = matmul(softmax(s), v)");
        fires(HEADS, &body, &["transpose", "attention"], &misses);
    }
    let widened = "y = matmul(softmax(add(matmul(q, kt), m)), v)";
    fires(HEADS, widened, &["transpose", "attention"], &[("q: f32[2, 3, 8]", "q: f32[2, 1, 8]")]);
    let guarded =
        "p = softmax(select(shown, -inf, matmul(q, kt)))  y = matmul(select(ne(p, p), 0, p), v)";
    fires(
        HEADS,
        guarded,
        &["transpose", "not", "attention"],
        &[("ne(p, p)", "ne(p, m)"), (", 0, p", ", 1, p"), ("-inf", "-1e4")],
    );
}

#[test]
fn attention_does_not_pay_if_its_weights_are_wanted_too() {
    assert_eq!(
        ops(HEADS, "y, p", "p = softmax(matmul(q, kt))  y = matmul(p, v)"),
        ["matmul", "softmax", "matmul"]
    );
}

#[test]
fn causal_masks() {
    let body = "y = attention(q, q, v, constant(f32[3, 3], [0, -inf, -inf, 0, 0, -3.4028235e38, 0, 0, 0]))";
    fires(
        HEADS,
        body,
        &["causal"],
        &[
            ("-3.4028235e38", "-1e4"),
            ("0, 0, 0]", "0, -inf, 0]"),
            ("0, 0, 0]", "0, 1, 0]"),
            ("[0, -inf", "[0, 0"),
        ],
    );
    assert_eq!(
        ops(HEADS, "y", "y = attention(q, q, v, constant(f32[1, 3], [0, -inf, -inf]))"),
        ["attention"]
    );
}

#[test]
fn products_of_a_shared_input() {
    let body = "a = matmul(x, constant(f32[4, 2], [1, 2, 3, 4, 5, 6, 7, 8]))
        y = concat(a, matmul(x, constant(f32[4, 2], [1, 0, 0, 1, 2, 0, 0, 2])), axis=1)";
    assert_eq!(ops(ROWS, "y", body), ["matmul", "slice", "slice", "concat"]);
    assert_eq!(
        ops(ROWS, "y", &body.replace("a = matmul(x", "a = matmul(z")),
        ["matmul", "matmul", "concat"]
    );
    assert_eq!(
        ops(ROWS, "y", &body.replace("concat(a", "mul(silu(a)").replace(", axis=1", "")),
        ["matmul", "silu", "matmul", "mul"]
    );
    assert_eq!(
        ops(ROWS, "y", "y = concat(matmul(x, x), matmul(x, z), axis=1)"),
        ["matmul", "matmul", "concat"]
    );
}
