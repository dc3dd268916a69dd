//! Attention of a few queries over a long cache, and outputs cut to their last position.

use itertools::Itertools;
use opweld::{Graph, Options, Tensor, explain_call, interpret, last_position};

use crate::harness::{assert_close, check, compare, inputs, module, modules, parse, variants};

#[test]
fn a_few_queries_at_edge_lengths() {
    let text = "graph g(q: f32[2, s, 24], k: f32[2, t, 24], v: f32[2, t, 40], mask: bool[s, t]) -> (y, lse) {
        y, lse = attention(q, k, v, mask)
    }";
    check(text, &[[1, 0], [1, 1], [8, 127], [9, 129], [3, 128], [1, 389]]);
    let halves = "graph g(q: f32[1, 64], k: bf16[t, 64], v: f16[t, 64]) -> (y) {
        y = attention(q, cast(k, to=f32), cast(v, to=f32))
    }";
    check(halves, &[[5], [300]]);
}

#[test]
fn heads_share_their_keys() {
    let text = "graph g(q: f32[b, 6, s, 16], k: f32[b, 2, t, 16], v: f32[b, 2, t, 16], mask: f32[b, 1, s, t]) -> (y) {
        keys = reshape(broadcast(reshape(k, shape=[b, 2, 1, t, 16]), shape=[b, 2, 3, t, 16]), shape=[b, 6, t, 16])
        values = reshape(broadcast(reshape(v, shape=[b, 2, 1, t, 16]), shape=[b, 2, 3, t, 16]), shape=[b, 6, t, 16])
        y = attention(q, keys, values, mask)
    }";
    check(text, &[[2, 2, 9], [1, 20, 33], [2, 1, 200]]);
}

const MASKED: &str = "graph g(q: f32[s, 16], k: f32[t, 16], v: f32[t, 16], used: i64[]) -> (y) {
    y = attention(q, k, v, lt(iota(len=t), used))
}";

#[test]
fn slots_past_the_last_shown_key_are_not_read() {
    // Only a CPU promises it.
    if crate::harness::is_emulated() {
        return;
    }
    let graph = parse(MASKED);
    for (variant, options) in variants() {
        let module = module(&graph, options);
        for (queries, used) in [(1, 1), (1, 131), (4, 256), (40, 77)] {
            let mut clean = inputs(&graph, &[queries, 400]);
            clean[3] = Tensor::new(&[], &[used as i64]).unwrap();
            let spoilt = |cache: &Tensor| {
                let mut values = cache.to_vec::<f32>().unwrap();
                values[used * 16..].fill(f32::NAN);
                Tensor::new(cache.shape(), &values).unwrap()
            };
            let found = module
                .run(&[&clean[0], &spoilt(&clean[1]), &spoilt(&clean[2]), &clean[3]])
                .unwrap();
            let expected = interpret(&graph, &clean.iter().collect_vec()).unwrap();
            assert_close(&found[0], &expected[0], &|| format!("{queries} of {used} on {variant}"));
        }
    }
}

#[test]
fn a_long_cache_has_work_for_many_threads_and_one_result() {
    let graph = parse(MASKED);
    let mut inputs = inputs(&graph, &[1, 8192]);
    inputs[3] = Tensor::new(&[], &[8000_i64]).unwrap();
    let report = explain_call(&graph, &Options::default(), Some(&inputs)).unwrap();
    assert!(report.launches.iter().any(|launch| launch.tiles >= 64));
    let inputs = inputs.iter().collect_vec();
    let run =
        |threads| module(&graph, Options::default()).with_threads(threads).run(&inputs).unwrap();
    assert_eq!(run(1), run(5));
}

fn with_last_positions(graph: &Graph, sizes: &[usize]) {
    let last = last_position(graph, "y").unwrap();
    let inputs = inputs(graph, sizes);
    let whole = interpret(graph, &inputs.iter().collect_vec()).unwrap();
    let found = interpret(&last, &inputs.iter().collect_vec()).unwrap();
    let [batch, len, width] = whole[0].shape().try_into().unwrap();
    let values = whole[0].to_vec::<f32>().unwrap();
    let rows = values.chunks(width).skip(len - 1).step_by(len).flatten().copied().collect_vec();
    assert_eq!(found[0], Tensor::new(&[batch, 1, width], &rows).unwrap());
    assert_eq!(found[1..], whole[1..]);
    compare(&last, &modules(&last), &inputs);
}

#[test]
fn only_the_last_position_is_computed() {
    let graph = parse(
        "graph g(x: f32[b, s, 8], w: f32[8, 8], head: f32[8, 50]) -> (y, h) {
           h = matmul(x, w)
           mixed = add(attention(x, h, h, causal=true), x)
           y = reshape(matmul(reshape(rms_norm(mixed), shape=[b * s, 8]), head), shape=[b, s, 50])
         }",
    );
    with_last_positions(&graph, &[3, 5]);
    with_last_positions(&graph, &[1, 1]);
    let last = last_position(&graph, "y").unwrap();
    let logits =
        last.values().map(|value| last.ty(value)).filter(|ty| ty.shape.last() == Some(&50.into()));
    assert!(logits.into_iter().all(|ty| !ty.count().symbols().contains(&"s")));

    let running =
        parse("graph g(x: f32[b, s, 4]) -> (y) { y = exp(softmax(cumsum(x, axis=1), axis=1)) }");
    with_last_positions(&running, &[2, 6]);
}

#[test]
fn a_last_position_needs_an_output_with_positions() {
    let graph = parse("graph g(x: f32[n]) -> (y) { y = neg(x) }");
    assert!(last_position(&graph, "z").unwrap_err().to_string().contains("the outputs are [y]"));
    assert!(last_position(&graph, "y").unwrap_err().to_string().contains("axis of positions"));
}
