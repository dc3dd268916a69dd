//! Ops with several results.

use opweld::{Graph, Tensor, interpret};

use crate::harness::{check, compare, kinds, modules, parse};

const BOTH: &str = "graph g(q: f32[b, s, 8], k: f32[b, t, 8], v: f32[b, t, 5]) -> (y, z) {
    attended, lse = attention(q, k, v, causal=true)
    y = relu(attended)
    z = neg(lse)
}";

#[test]
fn attention_gives_the_log_sum_exp_of_its_scores() {
    let graph = parse(
        "graph g(q: f32[2, 1], k: f32[2, 1], m: bool[2, 1]) -> (y, lse) { y, lse = attention(q, k, k, m, scale=1) }",
    );
    let inputs = [
        Tensor::new(&[2, 1], &[1f32, 1.0]).unwrap(),
        Tensor::new(&[2, 1], &[0f32, 3f32.ln()]).unwrap(),
        Tensor::new(&[2, 1], &[true, false]).unwrap(),
    ];
    let lse = interpret(&graph, &Vec::from_iter(&inputs)).unwrap().remove(1).to_f64();
    assert!((lse[0] - 4f64.ln()).abs() < 1e-6 && lse[1] == f64::NEG_INFINITY, "{lse:?}");
    compare(&graph, &modules(&graph), &inputs);
}

#[test]
fn one_kernel_gives_both() {
    assert_eq!(kinds(&parse(BOTH)), ["attention", "map"]);
    check(BOTH, &[[0, 1, 1], [1, 3, 0], [2, 1, 7], [2, 50, 400]]);
}

#[test]
fn the_first_may_be_computed_from_the_second() {
    let text = "graph g(q: f32[s, 8], k: f32[t, 8]) -> (y) {
        attended, lse = attention(q, k, k)
        y = mul(attended, reshape(sigmoid(lse), shape=[s, 1]))
    }";
    check(text, &[[1, 1], [20, 30]]);
}

#[test]
fn both_stored_forms_keep_them() {
    let text = parse(BOTH).to_string();
    assert!(text.contains("result=1"), "{text}");
    assert_eq!(Graph::from_json(&parse(&text).to_json()).unwrap().to_string(), text);
}

#[test]
fn a_result_that_an_op_lacks_is_refused() {
    let refusal = |statement: &str| {
        let text = format!("graph g(x: f32[2, 2]) -> (y) {{ {statement} }}");
        text.parse::<Graph>().unwrap_err().to_string()
    };
    assert!(refusal("y = attention(x, x, x, result=2)").contains("expected a `result` below 2"));
    assert!(refusal("y, z = matmul(x, x)").contains("each of 1 result(s), but found 2"));
    assert!(refusal("y = matmul(x, x, channels_last=true)").contains("takes no `channels_last`"));
}
