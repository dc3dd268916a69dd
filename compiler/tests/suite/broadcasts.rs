//! A symbolic size that is 1 in a call broadcasts, and costs the calls in which it is not nothing.

use itertools::{Itertools, iproduct};
use opweld::{
    Graph, Options, RunError, Stage, Target, Tensor, compile, differentiate, emit, interpret,
};

use crate::harness::{assert_close, compare, inputs, modules, parse};

/// With its sizes fixed, a graph has only literal ones to stretch. That gives the expected values.
fn check(text: &str, sizes: &[&[usize]]) {
    let graph = parse(text);
    let compiled = modules(&graph);
    assert_eq!(parse(&graph.to_string()).to_string(), graph.to_string());
    assert_eq!(Graph::from_json(&graph.to_json()).unwrap().to_string(), graph.to_string());
    for sizes in sizes {
        let mut fixed = text.to_owned();
        for (symbol, size) in graph.symbols().zip(*sizes) {
            fixed = fixed.replace(symbol, &size.to_string());
        }
        let inputs = inputs(&graph, sizes);
        let given = inputs.iter().collect_vec();
        let expected = interpret(&parse(&fixed), &given).unwrap();
        assert_close(&interpret(&graph, &given).unwrap()[0], &expected[0], &|| fixed.clone());
        compare(&graph, &compiled, &inputs);
    }
}

const PAIRS: &[&[usize]] = &[&[5, 5], &[1, 37], &[37, 1], &[1, 1], &[0, 1], &[1, 0], &[0, 0]];

#[test]
fn either_size_stretches() {
    check("graph g(a: f32[N], b: f32[M]) -> (y) { y = sub(a, b) }", PAIRS);
    check("graph g(a: f16[N, 3], b: f16[M, 3]) -> (y) { y = softmax(mul(a, b), axis=0) }", PAIRS);
    check("graph g(a: bool[N], b: i8[2, M]) -> (y) { y = select(a, b, 7) }", PAIRS);
    check("graph g(a: f32[N, 2, 3], b: f32[M, 3, 4]) -> (y) { y = matmul(a, b) }", PAIRS);
    check("graph g(q: f32[N, 2, 4], k: f32[M, 3, 4]) -> (y) { y = attention(q, k, k) }", PAIRS);
}

#[test]
fn three_sizes_stretch() {
    let sizes = iproduct!([1, 4], [1, 4], [1, 4]).map(<[usize; 3]>::from).collect_vec();
    check(
        "graph g(a: f32[N], b: f32[M], c: f32[K]) -> (y) { y = mul(add(a, b), sub(c, a)) }",
        &sizes.iter().map(|sizes| &sizes[..]).collect_vec(),
    );
}

#[test]
fn an_operand_stretches_to_the_shape_that_its_op_has() {
    let sizes: &[&[usize]] = &[&[6, 6], &[6, 1]];
    for formula in [
        "layer_norm(x, w, w)",
        "batch_norm(x, w)",
        "add(x, broadcast(w, shape=[3, N]))",
        "scatter(x, constant(i64[1], [2]), w)",
        "attention(transpose(x, perm=[1, 0]), transpose(x, perm=[1, 0]), transpose(x, perm=[1, 0]), w)",
    ] {
        check(&format!("graph g(x: f32[3, N], w: f32[M]) -> (y) {{ y = {formula} }}"), sizes);
    }
}

#[test]
fn a_derived_size_stretches() {
    let pooled =
        "graph g(x: f32[2, N]) -> (y) { y = mul(x, avg_pool(x, window=[4], strides=[4])) }";
    check(pooled, &[&[4], &[7]]);
    check("graph g(a: f32[N], b: f32[3]) -> (y) { y = add(a, b) }", &[&[1], &[3]]);
    check("graph g(a: f32[N], b: f32[N + 1]) -> (y) { y = add(a, b) }", &[&[0], &[1]]);
    let last =
        "graph g(a: f32[N], b: f32[M]) -> (y) { y = add(slice(a, axis=0, len=min(N, 1)), b) }";
    check(last, &[&[4, 5], &[0, 1], &[1, 0]]);
}

#[test]
fn sizes_that_differ_are_refused_by_name() {
    let graph = parse("graph g(a: f32[n], b: f32[m]) -> (y) { y = add(a, b) }");
    let inputs = [2, 3].map(|len| Tensor::new(&[len], &vec![0f32; len]).unwrap());
    let error = modules(&graph)[0].1.run(&[&inputs[0], &inputs[1]]).unwrap_err();
    assert!(matches!(error, RunError::Sizes { .. }));
    assert_eq!(
        error.to_string(),
        "`y` needs n to be 1 or broadcast(m, n), for axis 0 of f32[n] to broadcast, but the inputs give n = 2, m = 3"
    );
}

#[test]
fn a_gradient_is_summed_over_what_was_stretched() {
    let graph = parse("graph g(a: f32[n], b: f32[m]) -> (y) { y = mul(a, b) }");
    let graph = differentiate(&graph, &["a", "b"]).unwrap();
    let floats = |values: &[f32]| Tensor::new(&[values.len()], values).unwrap();
    let b = floats(&[3.0, 5.0]);
    let grad_y = floats(&[1.0, 10.0]);
    let cases: [(&[f32], [&[f32]; 2]); 2] =
        [(&[2.0], [&[53.0], &[2.0, 20.0]]), (&[2.0, 4.0], [&[3.0, 50.0], &[2.0, 40.0]])];
    for ((variant, module), (a, expected)) in iproduct!(&modules(&graph), cases) {
        let found = module.run(&[&floats(a), &b, &grad_y]).unwrap();
        assert_eq!(found[1..], expected.map(floats), "{variant}");
    }
}

#[test]
fn the_usual_call_runs_the_kernels_of_equal_sizes() {
    let text = "graph g(q: f32[b, s, 16], k: f32[b, s, 16], mask: f32[B, 1, S]) -> (y) {
        y = matmul(softmax(add(matmul(q, transpose(k, perm=[0, 2, 1])), mask)), k)
    }";
    for &target in Target::ALL {
        let options = Options::default().target(target);
        let explained = opweld::explain(&parse(text), &options).unwrap();
        assert_eq!(
            explained.launches.iter().map(|launch| &*launch.kind).collect_vec(),
            ["attention"]
        );
        assert!(!emit(&parse(text), &options, Stage::Fused).unwrap().contains("gather"));
    }
}

#[test]
fn sizes_that_cannot_stretch_need_no_second_program() {
    let has_fallback = |b: &str| {
        let graph = parse(&format!("graph g(a: f32[n], b: f32[{b}]) -> (y) {{ y = add(a, b) }}"));
        compile(&graph, &Options::default()).unwrap().programs()[0].fallback.is_some()
    };
    assert!(has_fallback("m") && has_fallback("n / 2 * 2"));
    assert!(!has_fallback("n") && !has_fallback("min(n, 512)"));
}

#[test]
#[cfg_attr(not(all(feature = "llvm", feature = "cuda")), ignore = "this build serves no GPU")]
fn a_gpu_takes_either_program() {
    let graph = parse("graph g(a: f32[n, 4], b: f32[m, 4]) -> (y) { y = add(a, b) }");
    let module = crate::harness::module(&graph, Options::default().target(Target::Sm90));
    let modules = [("a GPU".into(), module)];
    for sizes in PAIRS {
        compare(&graph, &modules, &inputs(&graph, sizes));
    }
}
