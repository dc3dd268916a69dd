//! Attention's backward pass as one kernel.

use itertools::{Itertools, iproduct};
use opweld::{Graph, Options, Precision, Target, Tensor, differentiate, explain};

use crate::harness::{check, compare, inputs, modules, parse};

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
fn dropout_and_the_gradient_of_a_mask() {
    for (dtype, settings) in [("f32", ""), ("f64", ", causal=true"), ("bf16", ", causal=true")] {
        let text = format!(
            "graph g(q: {dtype}[2, s, 8], k: {dtype}[2, t, 8], v: {dtype}[2, t, 4], m: {dtype}[s, t],
                     keep: bool[2, s, t], dy: {dtype}[2, s, 4]) -> (y, dq, dk, dv, ds) {{
                y = attention(q, k, v, m, keep{settings})
                dq, dk, dv, ds = attention_gradient(dy, q, k, v, m, keep{settings})
            }}"
        );
        check(&text, &[[1, 5], [3, 0], [210, 70]]);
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

/// The kinds of launch that compute `op`, on each kind of machine and under each kind of policy.
fn kinds_with(graph: &Graph, op: &str) -> Vec<String> {
    let targets = [Target::X86_64V3, Target::X86_64V4, Target::Sm90];
    let launches =
        iproduct!(targets, [Precision::Fp32, Precision::Bf32]).flat_map(|(target, policy)| {
            explain(graph, &Options::default().target(target).precision(policy)).unwrap().launches
        });
    let computing = launches.filter(|launch| launch.computes.iter().any(|own| own == op));
    computing.map(|launch| launch.kind).unique().collect()
}

#[test]
fn differentiating_attention_stores_no_scores() {
    let forward = parse(
        "graph g(q: bf16[8, 999, 64], k: bf16[8, 999, 64], v: bf16[8, 999, 64]) -> (y) { y = attention(q, k, v, causal=true) }",
    );
    let both = differentiate(&forward, &["q", "k", "v"]).unwrap();
    assert_eq!(kinds_with(&both, "attention_gradient"), ["attention"]);
    assert_eq!(kinds_with(&both, "matmul"), [""; 0]);
}

#[test]
fn the_weights_to_drop_are_drawn_where_they_are_used() {
    let graph = parse(
        "graph g(x: f32[8, 999, 64], dy: f32[8, 999, 64], seed: u64[]) -> (dq, dk, dv) {
            bits = random_bits(seed, cast(iota(len=7984008), to=u64))
            keep = reshape(gt(bits, seed), shape=[8, 999, 999])
            dq, dk, dv = attention_gradient(dy, x, x, x, constant(bool[], [true]), keep)
        }",
    );
    assert_eq!(kinds_with(&graph, "random_bits"), ["attention"]);
}
