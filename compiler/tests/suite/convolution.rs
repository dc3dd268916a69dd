//! Convolutions in both layouts: their values, and what they store.

use itertools::{Itertools, iproduct};
use opweld::{Graph, LaunchReport, Options, Stage, emit, explain};

use crate::harness::{self, check, check_static, every_cpu, kinds, on_every_cpu, parse};

const MODES: [&str; 5] = ["constant", "reflect", "replicate", "circular", "symmetric"];

/// A residual block with a projection, then a pool and a classifier.
const BLOCK: &str = "graph g(x: f32[n, 3, h, v], w1: f32[32, 3, 3, 3], w2: f32[32, 32, 3, 3],
        w3: f32[32, 32, 1, 1], wb: f32[32], wm: f32[32], wv: f32[32], w4: f32[32, 10]) -> (y) {
    stem = relu(conv(pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), w1, wb, strides=[2, 2]))
    pooled = max_pool(pad(stem, -inf, pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), window=[3, 3], strides=[2, 2])
    inner = conv(pad(pooled, pads=[[0, 0], [0, 0], [1, 1], [1, 1]], mode=replicate), w2)
    normed = silu(frozen_batch_norm(inner, wm, abs(wv), wb, wb))
    joined = relu(add(conv(normed, w3, wb), pooled))
    y = matmul(reduce_mean(joined, axes=[2, 3]), w4)
}";

fn frozen(text: &str, sizes: &[usize]) -> Graph {
    harness::frozen(text, sizes).0
}

/// With the phases of Winograd's forms as one.
fn launches(graph: &Graph, options: &Options) -> Vec<LaunchReport> {
    let mut launches = explain(graph, options).unwrap().launches;
    launches.retain(|launch| launch.kind != "transform");
    launches
}

/// The ops of each kernel, as text.
fn kernels(graph: &Graph, options: &Options) -> Vec<String> {
    let fused = emit(graph, options, Stage::Fused).unwrap();
    fused.split("graph ").skip(1).map(String::from).collect()
}

fn has_channels_last(graph: &Graph) -> bool {
    on_every_cpu(|options| kernels(graph, &options).concat().contains("channels_last=true"))
}

#[test]
fn every_pad_mode_in_a_single_convolution() {
    for (mode, stride) in MODES.into_iter().zip([1, 2].into_iter().cycle()) {
        let text = format!(
            "graph g(x: f32[n, c, h, v], w: f32[o, c, 3, 2], wb: f32[o]) -> (y) {{
                padded = pad(x, pads=[[0, 0], [0, 0], [1, 2], [3, 1]], mode={mode})
                y = relu(conv(padded, w, wb, strides=[2, {stride}], dilations=[1, 2]))
            }}"
        );
        let sizes = [
            [0, 2, 2, 2, 3],
            [1, 0, 3, 3, 2],
            [2, 3, 1, 1, 0],
            [1, 1, 1, 1, 1],
            [2, 17, 4, 33, 15],
        ];
        check(&text, &sizes);
    }
}

#[test]
fn every_pad_mode_between_convolutions() {
    for mode in MODES {
        let text = format!(
            "graph g(x: f32[n, 5, h, v], w1: f32[33, 5, 1, 3], w2: f32[64, 33, 3, 3]) -> (y) {{
                first = conv(pad(x, pads=[[0, 0], [0, 0], [0, 0], [1, 1]], mode={mode}), w1, strides=[1, 2])
                padded = pad(relu(first), pads=[[0, 0], [0, 0], [2, 3], [1, 1]], mode={mode})
                y = reduce_max(conv(padded, w2, strides=[1, 2], dilations=[2, 1]), axes=[2])
            }}"
        );
        assert!(has_channels_last(&parse(&text)) && has_channels_last(&frozen(&text, &[2, 5, 31])));
        check(&text, &[[0, 1, 1], [1, 1, 1], [1, 2, 3], [3, 16, 17], [2, 5, 31]]);
    }
}

#[test]
fn one_and_three_dimensions() {
    let line = "graph g(x: f32[n, c, v], w1: f32[o, c, 4], w2: f32[32, o, 2]) -> (y) {
        y = conv(gelu(conv(x, w1, strides=[3])), w2, strides=[2], dilations=[2])
    }";
    check_static(line, [1, 129, 31, 64]);
    // Turning the filters pays only for a batch.
    let line = parse(line).with_hints(&[("n", 64)]);
    assert!(has_channels_last(&line));
    let modules = harness::modules(&line);
    for sizes in [[0, 1, 10, 1], [1, 0, 10, 2], [1, 2, 11, 0], [2, 15, 64, 17], [1, 129, 31, 64]] {
        harness::compare(&line, &modules, &harness::inputs(&line, &sizes));
    }
    let volume =
        "graph g(x: f32[n, 2, d, h, v], w1: f32[31, 2, 2, 3, 3], w2: f32[32, 31, 3, 1, 2]) -> (y) {
        first = conv(x, w1, strides=[1, 2, 2])
        padded = pad(first, pads=[[0, 0], [0, 0], [1, 1], [0, 0], [1, 0]], mode=circular)
        y = avg_pool(conv(padded, w2, strides=[1, 1, 2]), window=[1, 1, 1])
    }";
    assert!(has_channels_last(&parse(volume)));
    check(volume, &[[0, 2, 3, 3], [1, 2, 3, 3], [2, 5, 8, 17]]);
}

#[test]
fn groups() {
    for (groups, channels, outputs) in
        [(2, 17, 64), (3, 16, 99), (33, 1, 33), (8, 1, 16), (4, 2, 4)]
    {
        let all = groups * channels;
        let text = format!(
            "graph g(x: f32[n, 4, h, v], w1: f32[{all}, 4, 2, 2], w2: f32[{outputs}, {channels}, 3, 3],
                    wb: f32[{outputs}], w3: f32[32, {outputs}, 1, 1], shift: f32[n, 1, 1, 1]) -> (y) {{
                padded = pad(conv(x, w1, strides=[1, 2]), pads=[[0, 0], [0, 0], [1, 1], [1, 1]])
                grouped = conv(padded, w2, wb, strides=[1, 2], groups={groups})
                y = conv(mul(relu(add(grouped, shift)), grouped), w3, strides=[2, 2])
            }}"
        );
        check(&text, &[[0, 2, 2], [1, 2, 2], [2, 8, 31]]);
    }
    let symbolic = "graph g(w: f32[o, c, 3], x: f32[1, 2 * c, v], wb: f32[o]) -> (y) {
        y = reduce_sum(relu(conv(x, w, wb, strides=[2], groups=2)), axes=[2])
    }";
    check(symbolic, &[[2, 1, 3], [66, 17, 40]]);
}

#[test]
fn depthwise_filters_and_pools_of_any_size() {
    for len in [25, 26] {
        let text = format!(
            "graph g(x: f32[1, 3, v], w1: f32[33, 3, 2], w2: f32[33, 1, k]) -> (y) {{
                filtered = conv(conv(x, w1, strides=[2]), w2, strides=[2], dilations=[2], groups=33)
                y = reduce_sum(max_pool(filtered, window=[{len}], strides=[2]), axes=[2])
            }}"
        );
        assert!(has_channels_last(&frozen(&text, &[400, len])));
        check(&text, &[[104, 1], [200, 3], [400, len]]);
    }
}

#[test]
fn other_dtypes() {
    for dtype in ["f16", "bf16", "f64", "i32", "i8"] {
        let text = format!(
            "graph g(x: {dtype}[1, 3, v], w1: {dtype}[32, 3, 3], w2: {dtype}[32, 32, 2], wb: {dtype}[32]) -> (y) {{
                pooled = max_pool(relu(conv(x, w1, wb, strides=[2])), window=[2])
                y = transpose(conv(pooled, w2, wb, strides=[2]), perm=[0, 2, 1])
            }}"
        );
        assert!(has_channels_last(&frozen(&text, &[67])));
        check_static(&text, [67]);
    }
}

#[test]
fn ops_that_carry_the_layout_and_ops_that_leave_it() {
    let middles = [
        "add(a, side)",
        "mul(a, reduce_mean(a, axes=[2, 3], keep=true))",
        "add(a, reduce_sum(a, axes=[0, 1]))",
        "concat(slice(a, axis=1, start=1, len=16, step=2), slice(side, axis=1, len=16), axis=1)",
        "softmax(a, axis=1)",
        "instance_norm(a, wb, wb)",
        "group_norm(a, wb, groups=4)",
        "batch_norm(a, wb, running_variance(a, running_mean(a, wb)))",
        "pad(avg_pool(a, window=[3, 2, 2]), pads=[[0, 0], [1, 1], [0, 0], [0, 0]])",
        "layer_norm(a)",
        "reduce_sum(add(a, reshape(wb, shape=[32, 1, 1, 1, 1])), axes=[0])",
    ];
    for middle in middles {
        let text = format!(
            "graph g(x: f32[2, 3, 12, 18], side: f32[2, 32, 5, 8], w1: f32[32, 3, 3, 3],
                    w2: f32[64, 32, 3, 3], wb: f32[32]) -> (y) {{
                a = conv(x, w1, strides=[2, 2])
                y = conv({middle}, w2, strides=[1, 2])
            }}"
        );
        assert!(has_channels_last(&frozen(&text, &[])), "{middle}");
        check_static(&text, []);
    }
}

#[test]
fn a_residual_network() {
    check(BLOCK, &[[0, 1, 1], [1, 1, 1], [3, 7, 9], [1, 63, 65]]);
}

#[test]
fn a_residual_network_stores_only_what_each_layer_gives() {
    let graph = frozen(BLOCK, &[1, 224, 224]);
    for (target, options) in every_cpu() {
        let launches = launches(&graph, &options);
        let (layers, head) = launches.split_at(4);
        let results = layers.iter().flat_map(|launch| &launch.results).collect_vec();
        assert_eq!(results, ["stem", "pooled", "normed", "joined"], "{target}: {launches:#?}");
        assert_eq!(layers[2].computes, ["pad", "conv", "sub", "mul", "mul", "add", "silu"]);
        let kinds = layers.iter().map(|launch| &launch.kind).collect_vec();
        assert_eq!(kinds, ["contraction", "stencil", "contraction", "contraction"], "{target}");
        assert!(head.iter().all(|launch| launch.kind != "map"), "{target}: {launches:#?}");
    }
    assert!(has_channels_last(&graph));
}

#[test]
fn neither_pads_nor_windows_are_stored() {
    let filters =
        [(64, "64, 3, 2", 1), (400, "64, 3, 2", 1), (64, "32, 3, 3", 2), (64, "1, 3, 3", 64)];
    for (mode, (outputs, filter, groups)) in MODES.into_iter().cartesian_product(filters) {
        let text = format!(
            "graph g(x: f32[1, 64, h, v], w: f32[{outputs}, {filter}], wb: f32[{outputs}]) -> (y) {{
                padded = pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]], mode={mode})
                y = relu(conv(padded, w, wb, groups={groups}))
            }}"
        );
        let graphs = [parse(&text), frozen(&text, &[64, 64])];
        for ((target, options), graph) in every_cpu().cartesian_product(&graphs) {
            let launches = launches(graph, &options);
            // Whatever else runs is a transpose at an edge, which may take in the pad or the epilogue.
            for kernel in kernels(graph, &options) {
                let is_transpose = kernel.contains("transpose(");
                assert!(kernel.contains("conv(") || is_transpose, "{target}: {text}: {kernel}");
                assert!(!kernel.contains("window("), "{target}: {text}: {kernel}");
            }
            let packs = launches.iter().any(|launch| launch.kind == "pack");
            assert!(!packs, "{target}: {text}: {launches:#?}");
        }
    }
}

/// Winograd's forms want the channels last, and the transposes at the edges take in what they can.
#[test]
fn a_lone_3x3_convolution_stores_only_its_image_and_its_result_turned() {
    for mode in MODES {
        let text = format!(
            "graph g(x: f32[1, 64, h, v], w: f32[64, 64, 3, 3], wb: f32[64]) -> (y) {{
                y = relu(conv(pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]], mode={mode}), w, wb))
            }}"
        );
        let graph = frozen(&text, &[64, 64]);
        for (target, options) in every_cpu() {
            let launches = launches(&graph, &options);
            let computes = launches.iter().map(|launch| launch.computes.join(" ")).collect_vec();
            // The pad goes with the transpose or with the product.
            let is_padded =
                matches!([&*computes[0], &*computes[1]], ["pad", "conv"] | ["", "pad conv"]);
            assert!(is_padded && computes[2..] == ["add relu"], "{target}: {launches:#?}");
        }
    }
}

#[test]
fn a_graph_that_has_its_channels_last_needs_no_transposes() {
    let text = |mode: &str, groups: usize| {
        format!(
            "graph g(x: f32[1, h, v, 32], w: f32[32, {}, 3, 3]) -> (y) {{
                padded = pad(transpose(x, perm=[0, 3, 1, 2]), pads=[[0, 0], [0, 0], [1, 1], [1, 1]], mode={mode})
                y = transpose(relu(conv(padded, w, groups={groups})), perm=[0, 2, 3, 1])
            }}",
            32 / groups
        )
    };
    for (mode, (groups, kind)) in iproduct!(MODES, [(1, "contraction"), (32, "stencil")]) {
        let graph = frozen(&text(mode, groups), &[32, 32]);
        let mut kinds = kinds(&graph);
        kinds.retain(|kind| kind != "transform");
        assert_eq!(kinds, [kind], "{mode}");
        assert!(has_channels_last(&graph));
    }
    check(&text("constant", 1), &[[1, 1], [7, 17]]);
}
