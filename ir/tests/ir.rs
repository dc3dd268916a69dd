//! Sizes, the stored forms, and the interpreter's corner cases.

use opweld_ir::{DType, Graph, GraphError, Size, Tensor, interpret};

fn size(text: &str) -> Size {
    text.parse().unwrap()
}

#[test]
fn equal_sizes_have_one_form() {
    let pairs = [
        ("(a + 1) * (a - 1)", "a * a - 1"),
        ("(4 * a * b + 6) / 2", "2 * b * a + 3"),
        ("(2 * a - 1) / 2", "a - 1"),
        ("(a - 1) / 2 + 1", "(a + 1) / 2"),
        ("(a + 7) / 3", "(a + 1) / 3 + 2"),
        ("min(a + 2, a)", "a"),
        ("max(min(a, 512), a)", "a"),
        ("max(b, a)", "max(a, b)"),
        ("-7 / 2", "-3"),
        ("a + -1", "a - 1"),
        ("a * -2", "-2 * a"),
        ("(0 - 7) / 2", "-4"),
    ];
    for (a, b) in pairs {
        assert_eq!(size(a), size(b), "{a}");
    }
}

#[test]
fn simplifying_and_printing_a_size_keep_its_value() {
    type Formula = fn(i64, i64) -> i64;
    let cases: [(&str, Formula); 5] = [
        ("(6 * a + 4 * b - 5) / 4", |a, b| (6 * a + 4 * b - 5).div_euclid(4)),
        ("a * b / b", |a, b| a * b / b.max(1)),
        ("0 - (a - b) / 3 * b", |a, b| -(a - b).div_euclid(3) * b),
        ("max(min(a, 3) - b, 0 - a)", |a, b| (a.min(3) - b).max(-a)),
        ("min(max(a, b) - a, 0, b - 2)", |a, b| (a.max(b) - a).min(0).min(b - 2)),
    ];
    for (text, formula) in cases {
        assert_eq!(size(&size(text).to_string()), size(text));
        for (a, b) in (0..7).flat_map(|a| (0..7).map(move |b| (a, b))) {
            assert_eq!(
                size(text).evaluate(&|name| Some(if name == "a" { a } else { b })),
                Some(formula(a, b)),
                "{text}"
            );
        }
    }
}

#[test]
fn a_reduction_may_repeat_its_kind() {
    let graph = |kind| format!("graph g(x: f32[n]) -> (y) {{ y = reduce_max(x{kind}) }}");
    let [plain, repeated] = ["", ", kind=max"].map(|kind| graph(kind).parse::<Graph>().unwrap());
    assert_eq!(plain.to_string(), repeated.to_string());
}

const EVERYTHING: &str = r#"
# Odd names, nested calls, and each kind of attribute and constant.
graph "a/b"(x: f32[..., n], "in put": bf16["2 n", n / 2 + 1]) -> (y, "y 2" = y, x, flags, big) {
  flags = constant(bool[2], [true, false])
  big = constant(u64[], 18446744073709551615)
  odd = constant(f32[4], [nan, -inf, -0.0, 1e-45])
  p = pad(x, 1.5, pads=[[0, 0], [min(n, 2), -1]])
  s = slice("in put", axis=0, start="2 n" - 1, len=1, step=-1)
  y = attention(p, p, rms_norm(p, eps=1e-12), causal=true, scale=2, nan_rows=zero_all)
}"#;

#[test]
fn text_and_json_round_trip() {
    let mut graph: Graph = EVERYTHING.parse().unwrap();
    graph.constant(Tensor::new(&[100], &[7i16; 100]).unwrap());
    let facts = |graph: &Graph| {
        let nodes = graph.values().map(|value| graph.node(value));
        (
            graph.signature().inputs().to_vec(),
            graph.outputs().to_vec(),
            nodes.map(|node| (node.op.clone(), node.args.clone())).collect::<Vec<_>>(),
        )
    };
    assert_eq!(facts(&graph.to_string().parse().unwrap()), facts(&graph));
    assert_eq!(facts(&Graph::from_json(&graph.to_json()).unwrap()), facts(&graph));
}

#[test]
fn the_json_form_is_stable() {
    let json = r#"{"version": 1, "name": "g",
        "inputs": [{"name": "x", "dtype": "f32", "shape": ["n", 2]}],
        "nodes": [{"name": "c", "op": "constant", "dtype": "f32", "shape": [], "data": "AAAAQA=="},
                  {"name": "s", "op": "reduce_sum", "args": ["x"], "axes": [-1]},
                  {"name": "p", "op": "mul", "args": ["s", "c"]}],
        "outputs": [{"name": "y", "value": "p"}]}"#;
    let outputs = interpret(
        &Graph::from_json(json).unwrap(),
        &[&Tensor::new(&[1, 2], &[1f32, 2.0]).unwrap()],
    )
    .unwrap();
    assert_eq!(outputs[0].to_f64(), [6.0]);
    let error = Graph::from_json(&json.replace("\"version\": 1", "\"version\": 2")).unwrap_err();
    assert!(error.to_string().contains("expected version 1, but found 2"), "{error}");
}

#[test]
fn errors_point_at_their_cause() {
    let cases = [
        ("y = sofmax(x)", "sofmax(x)", "unknown op `sofmax`; did you mean `softmax`?"),
        (
            "y = reduce_sum(x, kind=max)",
            "reduce_sum(x, kind=max)",
            "reduce_sum: unknown attribute `kind`",
        ),
        ("y = neg(wieght)", "wieght", "`wieght` is not defined; did you mean `weight`?"),
        (
            "y = add(x, i)",
            "add(x, i)",
            "add: expected operands of one dtype, but found f32[n, 4] and i32[3]; add a cast",
        ),
        ("y = matmul(x, weight)", "matmul(x, weight)", "the inner sizes 4 and 5 must be equal"),
        ("y = add(x, weight)", "add(x, weight)", "f32[n, 4] and f32[5, 2] do not broadcast"),
        ("y = add(i, 0.5)", "0.5", "`0.5` is not a value of i32"),
        (
            "y = softmax(x, axis=-3)",
            "softmax(x, axis=-3)",
            "axis -3 is out of range for an operand of rank 2",
        ),
        (
            "y = rms_norm(x, epsilon=1)",
            "rms_norm(x, epsilon=1)",
            "unknown attribute `epsilon`, expected `axis` or `eps`",
        ),
        (
            "y = reshape(weight, shape=[3, 3])",
            "reshape(weight, shape=[3, 3])",
            "the same number of elements",
        ),
        (
            "y = iota(len=m)",
            "iota(len=m)",
            "uses the size `m`, but no input has an axis of just that size",
        ),
        ("y = iota(len=4611686018427387904 * 4)", "iota(len=4611686018427387904 * 4)", "too large"),
        ("y = gather(any, i)", "gather(any, i)", "cannot index into the `...`"),
        ("y = constant(f32[2], [1])", "f32[2], [1]", "1 value(s) do not fill f32[2]"),
        ("x = neg(x)", "x", "`x` is already defined"),
        ("y = neg(x", "}", "expected `,` or `)`, but found `}`"),
        ("y = neg(x) §", "§", "unexpected character '§'"),
    ];
    for (line, culprit, expected) in cases {
        let text = format!(
            "graph g(x: f32[n, 4], weight: f32[5, 2], i: i32[3], any: f32[...]) -> (y) {{\n{line} }}"
        );
        let Err(GraphError::Text { message, span, line: 2, .. }) = text.parse::<Graph>() else {
            panic!("{line}")
        };
        assert_eq!(&text[span], culprit);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_compilers_symbols_are_reserved() {
    let error = "graph g(x: f32[opweld.threads]) -> (x) {}".parse::<Graph>().unwrap_err();
    assert!(error.to_string().contains("which is reserved"), "{error}");
}

#[test]
fn no_cut_or_nesting_makes_the_parser_panic() {
    for end in 0..EVERYTHING.len() {
        assert!(EVERYTHING[..end].parse::<Graph>().is_err());
    }
    let deep = format!("graph g(x: f32[]) -> (y) {{ y = {}", "neg(".repeat(100_000));
    assert!(deep.parse::<Graph>().unwrap_err().to_string().contains("nest more than 64 deep"));
}

/// The expected values are PyTorch's, or NumPy's where PyTorch lacks the case.
#[test]
fn corner_cases() {
    let nan = f64::NAN;
    let inf = f64::INFINITY;
    let cases: [(&str, &[f64], &[f64]); 12] = [
        ("pad(x, pads=[[-2, 3]], mode=reflect)", &[1.0, 2.0, 3.0, 4.0], &[3.0, 4.0, 3.0, 2.0, 1.0]),
        (
            "pad(x, pads=[[-1, 2]], mode=circular)",
            &[1.0, 2.0, 3.0, 4.0],
            &[2.0, 3.0, 4.0, 2.0, 3.0],
        ),
        ("pad(x, pads=[[3, 0]], mode=symmetric)", &[1.0, 2.0], &[2.0, 2.0, 1.0, 1.0, 2.0]),
        ("pad(x, pads=[[1, 1]], mode=reflect)", &[5.0], &[5.0, 5.0, 5.0]),
        ("relu(x)", &[nan, -1.0], &[nan, 0.0]),
        ("min(1, x)", &[nan, 3.0], &[nan, 1.0]),
        ("reduce_max(x)", &[1.0, nan, 2.0], &[nan]),
        ("reduce_sum(x)", &[], &[0.0]),
        ("softmax(x)", &[-inf, -inf], &[nan, nan]),
        ("round(x)", &[0.5, 1.5, -2.5], &[0.0, 2.0, -2.0]),
        ("cast(x, to=bf16)", &[1.00390625, 1.01171875], &[1.0, 1.015625]),
        ("div(cast(x, to=i32), 2)", &[-7.9, 7.9], &[-3.0, 3.0]),
    ];
    for (call, x, expected) in cases {
        let graph: Graph = format!("graph g(x: f32[n]) -> (y) {{ y = {call} }}").parse().unwrap();
        let found = interpret(&graph, &[&Tensor::from_f64(DType::F32, &[x.len()], x).unwrap()])
            .unwrap()[0]
            .to_f64();
        assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{call}");
    }
}
