//! Attention's backward pass as one kernel.

use opweld::{Graph, Tensor, differentiate};

use crate::harness::{check, compare, inputs, kinds, modules, parse};

fn graph(ports: &str, dy: &str, operands: &str) -> String {
    format!(
        "graph g({ports}, dy: {dy}) -> (dq, dk, dv) {{ dq, dk, dv = attention_gradient(dy, {operands}) }}"
    )
}

#[test]
fn any_lengths_and_depths() {
    for settings in ["", ", causal=true, scale=0.2"] {
        let ports = "q: f32[b, s, d], k: f32[b, t, d], v: f32[b, t, e]";
        let text = graph(ports, "f32[b, s, e]", &format!("q, k, v{settings}"));
        // One head of 400 queries is cut into parts.
        check(
            &text,
            &[
                [0, 1, 1, 1, 1],
                [2, 0, 3, 5, 2],
                [2, 3, 2, 0, 4],
                [1, 2, 0, 3, 0],
                [1, 1, 1, 1, 1],
                [9, 49, 32, 64, 16],
                [1, 400, 17, 131, 35],
            ],
        );
    }
}

#[test]
fn masks_and_keys_that_heads_share() {
    let ports = "q: f32[2, 3, s, 8], k: f32[2, 1, t, 8], v: f32[2, 1, t, 8]";
    for (mask, nan_rows) in
        [("bool[2, 1, 1, t]", "zero_masked"), ("f32[s, t]", "zero_all"), ("bool[s, t]", "keep")]
    {
        let operands = format!("q, k, v, m, nan_rows={nan_rows}");
        check(
            &graph(&format!("{ports}, m: {mask}"), "f32[2, 3, s, 8]", &operands),
            &[[5, 1], [3, 2], [100, 70]],
        );
    }
}

#[test]
fn other_dtypes_and_operands_that_lie_across() {
    for dtype in ["f64", "bf16"] {
        let ports = format!("q: {dtype}[20, s], k: {dtype}[20, t], v: {dtype}[t, 3]");
        let operands = "transpose(q, perm=[1, 0]), transpose(k, perm=[1, 0]), v, causal=true";
        check(&graph(&ports, &format!("{dtype}[s, 3]"), operands), &[[208, 64], [7, 90]]);
    }
}

/// A log-sum-exp that was kept from the forward pass would have lost the total to such a peak.
#[test]
fn a_row_that_a_finite_mask_hides_has_even_weights() {
    let graph = parse(&graph(
        "q: f32[1, 1], k: f32[4, 1], v: f32[4, 1], m: f32[]",
        "f32[1, 1]",
        "q, k, v, m",
    ));
    let mut inputs = inputs(&graph, &[]);
    inputs[3] = Tensor::new(&[], &[f32::MIN]).unwrap();
    inputs[4] = Tensor::new(&[1, 1], &[2f32]).unwrap();
    let compiled = modules(&graph);
    compare(&graph, &compiled, &inputs);
    assert_eq!(compiled[0].1.run(&Vec::from_iter(&inputs)).unwrap()[2].to_f64(), [0.5; 4]);
}

#[test]
fn differentiating_attention_stores_no_scores() {
    let forward: Graph = parse(
        "graph g(q: bf16[8, 999, 64], k: bf16[8, 999, 64], v: bf16[8, 999, 64]) -> (y) { y = attention(q, k, v, causal=true) }",
    );
    let both = differentiate(&forward, &["q", "k", "v"]).unwrap();
    let kinds = kinds(&both);
    assert_eq!(
        kinds.iter().filter(|kind| *kind != "map").collect::<Vec<_>>(),
        ["attention", "attention"]
    );
}
