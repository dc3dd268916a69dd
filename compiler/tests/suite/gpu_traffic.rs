//! What the GPU kernels ask of memory, as the emulator counts it. `--nocapture` shows the figures.

use itertools::{Itertools, chain, iproduct};
use opweld::{Graph, Target, differentiate};
use opweld_stand_in::{Counts, LineTraffic, Traffic};

use crate::gpu_tiles::{POLICIES, Subject, main_launch};
use crate::harness::{inputs, parse};

/// The launches of one call, and the bytes of its inputs and outputs.
fn traffic(subject: &Subject, sizes: &[usize]) -> (Vec<Traffic>, u64) {
    let inputs = inputs(&subject.graph, sizes);
    let outputs = subject.module.run(&inputs.iter().collect_vec()).unwrap();
    let bytes = chain(inputs, outputs).map(|tensor| tensor.bytes().len() as u64).sum();
    (subject.gpu.take_log().launches, bytes)
}

/// No cache is assumed, except for a few bytes that one load reads over and over, such as weights.
fn is_cached(line: &LineTraffic) -> bool {
    let is_reread = line.counts.loaded > 0 && line.counts.moved() >= 4 * line.footprint;
    is_reread && line.footprint <= 64 << 10
}

/// The lines with the most of something, for a failure's message.
fn worst(lines: &[LineTraffic], measure: impl Fn(&Counts) -> u64) -> String {
    let lines = lines.iter().k_largest_by_key(6, |line| measure(&line.counts));
    lines.map(|line| format!("\n{line:?}")).collect()
}

/// Holds a call to `bound` times its tensors' bytes and `rereads` more. It gives the uncached lines.
fn assert_within(bound: f64, graph: Graph, sizes: &[usize], rereads: u64) -> Vec<LineTraffic> {
    let case = format!("{sizes:?} of {}", graph.to_string().split_whitespace().join(" "));
    let (launches, bytes) = traffic(&Subject::new(graph, Target::Sm90), sizes);
    let lines = launches.into_iter().flat_map(|launch| launch.lines);
    let (cached, streamed): (Vec<_>, Vec<_>) = lines.partition(is_cached);
    let moved = chain(
        cached.iter().map(|line| line.footprint),
        streamed.iter().map(|line| line.counts.moved()),
    );
    let ratio = moved.sum::<u64>() as f64 / (bytes + rereads) as f64;
    println!("{ratio:.3} times the least bytes: {case:.110}");
    assert!(
        (0.99..=bound).contains(&ratio),
        "{ratio} for {case}{}",
        worst(&streamed, Counts::moved)
    );
    streamed
}

fn assert_frugal(graph: Graph, sizes: &[usize], rereads: u64) -> Vec<LineTraffic> {
    assert_within(1.1, graph, sizes, rereads)
}

fn assert_coalesced(lines: &[LineTraffic]) {
    let waste = |counts: &Counts| counts.sectors - counts.least_sectors;
    assert!(lines.iter().all(|line| waste(&line.counts) == 0), "{}", worst(lines, waste));
}

fn norm(x: &str, width: usize, op: &str) -> Graph {
    parse(&format!("graph g(x: {x}, w: f32[{width}], b: f32[{width}]) -> (y) {{ y = {op} }}"))
}

#[test]
fn row_norms_move_each_byte_once() {
    for (dtype, width, op) in [
        ("f32", 64, "layer_norm(x, w, b)"),
        ("f32", 768, "layer_norm(x, w, b)"),
        ("f16", 1024, "layer_norm(x, w, b)"),
        ("bf16", 4096, "rms_norm(x, w)"),
        ("f32", 8192, "rms_norm(x, w)"),
        ("f32", 2048, "softmax(x)"),
    ] {
        let graph = norm(&format!("{dtype}[m, {width}]"), width, op);
        assert_coalesced(&assert_frugal(graph, &[(1 << 19) / width], 0));
    }
}

#[test]
fn so_do_rows_whose_width_is_known_only_at_the_call() {
    let graph =
        parse("graph g(x: bf16[m, n], r: bf16[m, n]) -> (y, h) { h = add(x, r)  y = rms_norm(h) }");
    for width in [128, 1280, 8192] {
        assert_coalesced(&assert_frugal(graph.clone(), &[(1 << 18) / width, width], 0));
    }
}

#[test]
fn so_do_rows_that_are_ragged_or_long() {
    for (dtype, width, op, is_fixed) in [
        ("f32", 49, "softmax(x)", false),
        ("f16", 1023, "layer_norm(x, w)", false),
        ("f32", 1023, "layer_norm(x, w)", true),
        ("bf16", 5001, "rms_norm(x, w)", true),
        ("f32", 24576, "layer_norm(x)", false),
        ("bf16", 32768, "rms_norm(x)", false),
        ("bf16", 50257, "softmax(x)", false),
        ("f32", 50257, "softmax(x)", true),
        ("f16", 65536, "layer_norm(x)", true),
    ] {
        let (weights, rows) = if op.contains('w') {
            (format!(", w: {dtype}[n]"), 256)
        } else {
            (String::new(), (1 << 18) / width)
        };
        let graph = parse(&format!("graph g(x: {dtype}[m, n]{weights}) -> (y) {{ y = {op} }}"));
        let mut lines = if is_fixed {
            assert_frugal(graph.with_sizes(&[("n", width)]).unwrap(), &[rows], 0)
        } else {
            assert_frugal(graph, &[rows, width], 0)
        };
        // Only the sectors at a row's two ends are not its own.
        lines.retain(|line| line.text.contains(".v4."));
        assert!(!lines.is_empty());
        assert_coalesced(&lines);
    }
}

/// The bounds are what the manual admits to.
#[test]
fn some_rows_move_more() {
    let softmax = parse("graph g(x: f32[m, n]) -> (y) { y = softmax(x) }");
    assert_within(1.55, softmax.clone(), &[4, 50257], 0);
    assert_within(2.05, softmax.clone(), &[2, 131072], 0);
    assert_within(1.25, softmax, &[1024, 13], 0);
    let graph = norm("bf16[m, 1024]", 1024, "layer_norm(x, w, b)");
    assert_within(1.15, differentiate(&graph, &["x", "w", "b"]).unwrap(), &[1024], 0);
}

#[test]
fn so_does_a_norm_with_its_quantisation() {
    let graph = parse(
        "graph g(x: bf16[m, 4096], w: bf16[4096]) -> (q, s) { q, s = quantize(rms_norm(x, w), format=mxfp8) }",
    );
    assert_coalesced(&assert_frugal(graph, &[256], 0));
}

#[test]
fn channel_norms_move_each_byte_once_or_twice() {
    let first = "f32[n, 64, 32, 32]";
    let last = "f32[n, 32, 32, 64]";
    for op in [
        "group_norm(x, w, b, groups=16)",
        "instance_norm(x, w, b)",
        "batch_norm(x, w, b)",
        "frozen_batch_norm(x, w, mul(b, b), w, b)",
    ] {
        assert_coalesced(&assert_frugal(norm(first, 64, op), &[8], 0));
    }
    // No result is known until all of `x` has been read, and no block can hold a column.
    let graph = norm(last, 64, "batch_norm(x, w, b, axis=-1)");
    assert_coalesced(&assert_frugal(graph, &[8], 8 * 32 * 32 * 64 * 4));
}

#[test]
fn a_norm_and_all_its_gradients_move_each_byte_once() {
    for (dtype, [rows, width], op, wrt) in [
        ("f32", [4096, 128], "layer_norm(x, w, b)", &["x", "w", "b"][..]),
        ("f32", [512, 1024], "layer_norm(x, w, b)", &["x", "w", "b"]),
        ("bf16", [512, 1024], "rms_norm(x, w)", &["x", "w"]),
        ("bf16", [8192, 128], "layer_norm(x, w, b)", &["x", "w", "b"]),
        ("f32", [256, 8192], "layer_norm(x, w, b)", &["x", "w", "b"]),
    ] {
        let graph = differentiate(&norm(&format!("{dtype}[m, {width}]"), width, op), wrt).unwrap();
        assert_coalesced(&assert_frugal(graph, &[rows], 0));
    }
}

#[test]
fn so_do_gradients_of_rows_that_are_ragged_or_of_any_width() {
    for (dtype, width, is_fixed) in
        [("f32", 1023, true), ("f32", 1023, false), ("bf16", 5001, true), ("f32", 8192, false)]
    {
        let graph = parse(&format!(
            "graph g(x: {dtype}[m, n], w: {dtype}[n]) -> (y) {{ y = layer_norm(x, w) }}"
        ));
        let graph = differentiate(&graph, &["x", "w"]).unwrap();
        if is_fixed {
            assert_frugal(graph.with_sizes(&[("n", width)]).unwrap(), &[256], 0)
        } else {
            assert_frugal(graph, &[256, width], 0)
        };
    }
    let graph = norm("f32[m, 1023]", 1023, "layer_norm(x, w, b)");
    assert_frugal(differentiate(&graph, &["x", "w", "b"]).unwrap(), &[1024], 0);
}

#[test]
fn gradients_of_weights_fill_the_gpu_when_rows_far_outnumber_columns() {
    let graph = differentiate(&norm("f32[m, 32]", 32, "layer_norm(x, w, b)"), &["w", "b"]).unwrap();
    let (launches, _) = traffic(&Subject::new(graph, Target::Sm90), &[1056 * 32]);
    // Eight blocks for each multiprocessor of an H100.
    assert_eq!(launches[0].grid[0], 1056);
}

/// The main loop is the lines that run more often when its sum is longer.
fn assert_loop_has_no_conflicts(subject: &Subject, sizes: [&[usize]; 2]) -> Traffic {
    let [short, mut long] = sizes.map(|sizes| main_launch(traffic(subject, sizes).0));
    assert_eq!((&short.kernel, short.grid), (&long.kernel, long.grid));
    let runs = |line: &LineTraffic| (line.line, line.counts.executions);
    long.lines.retain(|line| !short.lines.iter().map(runs).contains(&runs(line)));
    let Counts { shared_phases, bank_conflicts, .. } = long.total();
    assert!(shared_phases > 0);
    let lines = worst(&long.lines, |counts| counts.bank_conflicts);
    assert_eq!(bank_conflicts, 0, "at {sizes:?} of {:#}{lines}", subject.graph);
    long
}

#[test]
fn main_loops_of_products_have_no_bank_conflicts() {
    let products = [
        "(x: T[m, k], w: T[k, n]) -> (y) { y = matmul(x, w) }",
        "(x: T[m, k], w: T[n, k]) -> (y) { y = matmul(x, transpose(w, perm=[1, 0])) }",
        "(like: T[m], x: T[k, m], w: T[k, n]) -> (y) { y = matmul(transpose(x, perm=[1, 0]), w) }",
        "(x: T[m, k], w: T[k, n]) -> (y) { y = matmul(relu(x), w) }",
    ];
    for ((dtype, step), product) in iproduct!([("bf16", 64), ("f32", 32)], products) {
        let subject =
            Subject::new(parse(&format!("graph g{}", product.replace('T', dtype))), Target::Sm80);
        // One for each size of tile.
        for [m, n] in [[8, 128], [64, 64], [1024, 1024]] {
            let launch = assert_loop_has_no_conflicts(&subject, [&[m, step, n], &[m, 2 * step, n]]);
            assert_eq!(launch.executions("mma") > 0, dtype != "f32");
        }
    }
}

#[test]
fn nor_have_they_under_a_policy() {
    for ((policy, target), right) in iproduct!(POLICIES, ["w", "transpose(turned, perm=[1, 0])"]) {
        let graph = parse(&format!(
            "graph g(x: f32[m, k], w: f32[k, n], turned: f32[n, k]) -> (y) {{ y = matmul(x, {right}, precision={policy}) }}"
        ));
        assert_loop_has_no_conflicts(
            &Subject::new(graph, target),
            [&[64, 128, 64], &[64, 256, 64]],
        );
    }
}

#[test]
fn nor_has_that_of_attention() {
    for (dtype, depth, policy) in [
        ("bf16", 64, "fp32"),
        ("f16", 128, "fp32"),
        ("bf16", 256, "fp32"),
        ("f32", 32, "fp32"),
        ("f32", 64, "fp32"),
        ("f32", 128, "fp32"),
        ("f32", 64, "tf32"),
    ] {
        let graph = parse(&format!(
            "graph g(q: {dtype}[128, {depth}], k: {dtype}[t, {depth}], v: {dtype}[t, {depth}]) -> (y) {{
                y = attention(q, k, v, precision={policy}) }}"
        ));
        assert_loop_has_no_conflicts(&Subject::new(graph, Target::Sm80), [&[128], &[256]]);
    }
}
