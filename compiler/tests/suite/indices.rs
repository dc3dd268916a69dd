//! Indices into tensors of symbolic size: their divisions cancel, as they do where sizes are fixed.

use opweld::{Stage, emit};

use crate::harness::{check, every_cpu, parse};

/// A division in each lane, and the gather that follows it, make a kernel about ten times slower.
#[track_caller]
fn check_without_divisions<const N: usize>(text: &str, sizes: &[[usize; N]]) {
    for (target, options) in every_cpu() {
        let kernels = emit(&parse(text), &options, Stage::Kernel).unwrap();
        let divides = |line: &&str| line.contains(": i64x") && line.contains("= div");
        assert_eq!(kernels.lines().find(divides), None, "for {target}");
    }
    check(text, sizes);
}

#[test]
fn a_value_for_each_row_is_broadcast_along_it() {
    let text = "graph g(x: f32[m, n], b: f32[m, 1]) -> (y) { y = add(x, b) }";
    check_without_divisions(text, &[[3, 1], [2, 17], [40, 64]]);
}

#[test]
fn a_bias_follows_a_strided_convolution_with_or_without_a_pad() {
    for pad in [0, 1] {
        let text = format!(
            "graph g(x: f32[n, 3, h, w], f: f32[8, 3, 3, 3], b: f32[8, 1, 1]) -> (y) {{
                padded = pad(x, pads=[[0, 0], [0, 0], [{pad}, {pad}], [{pad}, {pad}]])
                y = relu(add(conv(padded, f, strides=[2, 2]), b))
            }}"
        );
        check_without_divisions(&text, &[[1, 3, 3], [2, 4, 39], [1, 18, 5]]);
    }
}

#[test]
fn a_crop_is_scaled_by_channel() {
    let text = "graph g(x: f32[n, 4, h, w], s: f32[n, 4, 1, 1]) -> (y) {
        y = mul(slice(slice(x, axis=2, start=1, len=h - 2), axis=3, start=1, len=w - 2), s)
    }";
    check_without_divisions(text, &[[1, 3, 3], [2, 5, 35], [2, 2, 7]]);
}

#[test]
fn feature_maps_are_flattened_and_joined() {
    let text = "graph g(a: f32[n, h, w, 20], b: f32[n, p, q, 20]) -> (y) {
        fine = reshape(transpose(a, perm=[0, 3, 1, 2]), shape=[n, 20, h * w])
        coarse = reshape(transpose(b, perm=[0, 3, 1, 2]), shape=[n, 20, p * q])
        y = sigmoid(concat(fine, coarse, axis=2))
    }";
    check_without_divisions(text, &[[1, 1, 1, 1, 1], [2, 6, 7, 3, 4], [2, 0, 5, 9, 9]]);
}

#[test]
fn a_cache_is_lengthened_and_then_written_to() {
    let text = "graph g(past: f32[n, 3, t, 16], new: f32[n, 3, 1, 16]) -> (y) {
        longer = pad(past, pads=[[0, 0], [0, 0], [0, 1], [0, 0]])
        lines = reshape(longer, shape=[3 * n * (t + 1), 16])
        y = scatter(lines, iota(len=3 * n), reshape(new, shape=[3 * n, 16]))
    }";
    check_without_divisions(text, &[[1, 0], [2, 5], [1, 40]]);
}
