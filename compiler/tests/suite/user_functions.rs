//! Functions in the text form, with and without gradients of their own, and `stop_gradient`.

use opweld::{Graph, GraphError, Stage, Tensor, differentiate, emit, interpret};

use crate::harness::{on_every_cpu, parse};

/// The outputs for vector inputs, which the graph must also give after a trip through each stored form.
fn outputs(graph: &Graph, wrt: &[&str], inputs: &[&[f32]]) -> Vec<Vec<f64>> {
    let inputs: Vec<_> = inputs.iter().map(|x| Tensor::new(&[x.len()], x).unwrap()).collect();
    let forms =
        [graph.clone(), parse(&graph.to_string()), Graph::from_json(&graph.to_json()).unwrap()];
    let [direct, text, json] = forms.map(|graph| {
        let graph = if wrt.is_empty() { graph } else { differentiate(&graph, wrt).unwrap() };
        interpret(&parse(&graph.to_string()), &inputs.iter().collect::<Vec<_>>()).unwrap()
    });
    assert_eq!((&text, &json), (&direct, &direct));
    direct.iter().map(Tensor::to_f64).collect()
}

#[test]
fn a_call_is_typed_by_its_operands() {
    let called = parse(
        "function halves(x, axis=-1, half=size(x, axis) / 2) -> (low, high) {
           low = slice(x, axis=axis, len=half)
           high = slice(x, axis=axis, start=half, len=half)
         }
         function glu(x, bias, scale=1.5, axis=rank(x) - 1) -> (y) {
           a, b = halves(cast(x, to=wide_dtype(x)), axis=axis)
           y = cast(mul(add(a, bias), broadcast(mul(b, scale), shape=shape(a))), to=dtype(x))
         }
         graph g(x: bf16[n, 6], z: f64[m], w: f64[]) -> (p, q) {
           p = glu(x, 1)
           q = glu(z, w, scale=-2, axis=0)
         }",
    );
    let written = parse(
        "graph g(x: bf16[n, 6], z: f64[m], w: f64[]) -> (p, q) {
           p.x = cast(x, to=f32)
           p.a = slice(p.x, axis=1, len=3)
           p.b = slice(p.x, axis=1, start=3, len=3)
           p = cast(mul(add(p.a, 1), broadcast(mul(p.b, 1.5), shape=[n, 3])), to=bf16)
           q.x = cast(z, to=f64)
           q.a = slice(q.x, axis=0, len=m / 2)
           q.b = slice(q.x, axis=0, start=m / 2, len=m / 2)
           q = cast(mul(add(q.a, w), broadcast(mul(q.b, -2), shape=[m / 2])), to=f64)
         }",
    );
    let nodes = |graph: &Graph| -> Vec<_> {
        graph
            .values()
            .map(|value| (graph.node(value).op.clone(), graph.node(value).args.clone()))
            .collect()
    };
    assert_eq!((nodes(&called), called.outputs()), (nodes(&written), written.outputs()));
}

#[test]
fn no_name_is_reserved() {
    let graph = parse(
        "function relu(x) -> (y) { y = min(relu(x), 6) }
         graph function(gradient: f32[size], upstream: f32[size]) -> (function) {
           stop_gradient = relu(gradient)
           function = add(stop_gradient, upstream)
         }",
    );
    assert_eq!(outputs(&graph, &[], &[&[-1.0, 9.0], &[0.5, 0.5]]), [[0.5, 6.5]]);
}

#[test]
fn no_gradient_passes_a_stop() {
    let graph = parse("graph g(x: f32[n]) -> (y) { y = mul(x, stop_gradient(x)) }");
    assert_eq!(outputs(&graph, &["x"], &[&[3.0], &[2.0]]), [[9.0], [6.0]]);
}

const QUANTISE: &str = "
    function quantise(x, step, limit=1) -> (y) {
      y = mul(round(div(x, step)), step)
    } gradient {
      grad_x = max(min(grad_y, limit), neg(limit))
      grad_step = mul(grad_y, y)
    }";

#[test]
fn a_functions_own_gradient_gets_the_whole_of_the_results() {
    let graph = parse(&format!(
        "{QUANTISE} graph g(x: f32[n], step: f32[1]) -> (y) {{
           h = quantise(x, step, limit=3)
           y = add(h, h)
         }}"
    ));
    // The gradient of `h` is [2, 4]: it is clipped after its parts are added, and summed for `step`.
    let found = outputs(&graph, &["x", "step"], &[&[1.2, 2.9], &[0.5], &[1.0, 2.0]]);
    assert_eq!(found, [&[2.0, 6.0][..], &[2.0, 3.0], &[14.0]]);
}

#[test]
fn a_gradient_takes_those_of_several_results_at_once() {
    let graph = parse(
        "function split(x, w) -> (a, b, sign) {
           a = mul(x, w)
           b = neg(x)
           sign = gt(x, 0)
         } gradient {
           grad_x = add(mul(grad_a, grad_b), grad_b)
           grad_w = 0
         }
         graph g(x: f32[n], z: f32[n], w: f32[n]) -> (a, b, d) {
           a, b, s = split(x, w)
           c, d, t = split(z, 2)
         }",
    );
    let found =
        outputs(&graph, &["x", "z", "w"], &[&[1.0], &[1.0], &[1.0], &[3.0], &[5.0], &[7.0]]);
    assert_eq!(found[3..], [[20.0], [7.0], [0.0]]);
}

#[test]
fn own_gradients_nest_and_are_differentiated_in_turn() {
    let graph = parse(
        "function tenfold(x) -> (y = x) {} gradient { grad_x = mul(grad_y, 10) }
         function cube(x) -> (y) { y = mul(x, mul(x, x)) } gradient {
           grad_x = tenfold(mul(grad_y, mul(x, x)))
         }
         graph g(x: f32[n]) -> (y) { y = cube(x) }",
    );
    assert_eq!(outputs(&graph, &["x"], &[&[3.0], &[2.0]]), [[27.0], [18.0]]);
    // 100 x² from the cube's own gradient, and 10 times the slope of 2 x².
    let once = differentiate(&graph, &["x"]).unwrap();
    assert_eq!(outputs(&once, &["x"], &[&[3.0], &[2.0], &[100.0], &[1.0]])[2], [900.0 + 120.0]);
}

#[test]
fn marks_never_reach_the_kernels() {
    let fused = |head: &str, y: &str| {
        let graph = parse(&format!("{head} graph g(x: f32[m, n]) -> (y) {{ y = softmax({y}) }}"));
        on_every_cpu(|options| emit(&graph, &options, Stage::Fused).unwrap())
    };
    assert_eq!(
        fused(QUANTISE, "stop_gradient(quantise(x, 0.5))"),
        fused("", "mul(round(div(x, 0.5)), 0.5)")
    );
}

#[test]
fn errors_point_at_their_cause() {
    let f = "function shift(x, by=1) -> (y) { y = add(x, by) }";
    let pair = "function f(x) -> (a, b) { a = neg(x) b = abs(x) }";
    let cases = [
        (f, "y = shfit(x)", "shfit(x)", "unknown op `shfit`; did you mean `shift`?"),
        (f, "y = shift(x, x)", "shift(x, x)", "expected the operands (x), but found 2"),
        (f, "y = shift(x, byy=2)", "byy", "unknown attribute `byy`, expected one of [by]"),
        (
            f,
            "y = shift(x, by=n)",
            "by",
            "for a size, write `size(of=by)` (in the call of `shift` on line 2)",
        ),
        (f, "y = shift(gt(x, 0))", "add(x, by)", "expected floats or integers, but found bool[n]"),
        (pair, "y = f(x)", "y", "expected a name for each of 2 result(s), but found 1"),
        (pair, "y = neg(f(x))", "f(x)", "`f` has several results"),
        (
            "function f(x) -> (y) { y = f(x) }",
            "",
            "f(x)",
            "only be called after its definition ends",
        ),
        ("function f(x) -> (y) { y = neg(z) }", "", "z", "`z` is not defined"),
        ("function f(x, x) -> (x) {}", "", "x", "`x` is already defined"),
        ("function f(x) -> () {}", "", "f", "has no results"),
        ("function f(x) -> (x) {} function f(z) -> (z) {}", "", "f", "two functions are named `f`"),
        (
            "function f(w) -> (y = w) {} gradient {}",
            "y = f(x)",
            "w",
            "for none, write `grad_w = 0`",
        ),
        (
            "function f(w) -> (y = w) {} gradient { grad_w = concat(w, w, axis=0) }",
            "y = f(x)",
            "grad_w",
            "expected a gradient that broadcasts with f32[n], but found f32[2*n]",
        ),
        ("", "y = iota(len=size(x, 1))", "size(x, 1)", "axis 1 is out of range for f32[n]"),
        ("", "y = iota(len=size(x))", "size(x)", "expected `size(VALUE, AXIS)`"),
        ("", "y = cast(x, to=dtyp(x))", "dtyp(x)", "did you mean `dtype`?"),
    ];
    for (functions, body, culprit, expected) in cases {
        let text = format!("{functions}\ngraph g(x: f32[n]) -> (y) {{ {body} }}");
        let Err(GraphError::Text { message, span, .. }) = text.parse::<Graph>() else {
            panic!("{text}")
        };
        assert!(message.contains(expected), "{message}");
        assert_eq!(&text[span], culprit, "{message}");
    }
}

#[test]
fn calls_cannot_grow_without_bound() {
    let tower = |levels: usize, body: &str| {
        let level = |n: usize| {
            let body = body.replace("below", &format!("f{}", n - 1));
            format!("function f{n}(x, k=1) -> (y) {{ y = {body} }}\n")
        };
        let functions: String = (1..=levels).map(level).collect();
        let text = format!(
            "function f0(x, k=1) -> (x) {{}} {functions} graph g(x: f32[]) -> (y) {{ y = f{levels}(x) }}"
        );
        text.parse::<Graph>().unwrap_err().to_string()
    };
    assert!(tower(50, "below(below(x))").contains("expand to more than"));
    assert!(tower(50, "below(x, k=[k, k])").contains("`k` takes more than 1024 characters"));
    assert!(tower(5000, "below(x)").contains("calls nest more than 128 deep"));
}
