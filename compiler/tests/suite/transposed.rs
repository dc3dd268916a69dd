//! Transposed convolutions, and the direct method that they share with convolutions of few filters.

use itertools::{Itertools, iproduct};
use opweld::{Stage, Tensor, emit, interpret};

use crate::harness::{check, check_static, compare, every_cpu, frozen, modules, parse};

/// Whether, on every CPU, the op reaches a kernel whole and with its channels last.
fn stays_whole(text: &str, sizes: &[usize], op: &str) -> bool {
    let (graph, _) = frozen(text, sizes);
    every_cpu().all(|(_, options)| {
        let fused = emit(&graph, &options, Stage::Fused).unwrap();
        fused.lines().any(|line| line.contains(op) && line.contains("channels_last=true"))
    })
}

#[test]
fn each_entry_spreads_its_filter_over_the_result() {
    let graph = parse(
        "graph g(x: f32[1, 1, 3], w: f32[1, 1, 3]) -> (y) {
            y = conv_transpose(x, w, strides=[2], crops=[[1, -1]])
        }",
    );
    let x = Tensor::new(&[1, 1, 3], &[1f32, 2.0, 3.0]).unwrap();
    let w = Tensor::new(&[1, 1, 3], &[1f32, 10.0, 100.0]).unwrap();
    let y = interpret(&graph, &[&x, &w]).unwrap().remove(0);
    assert_eq!(y.to_vec::<f32>().unwrap(), [10.0, 102.0, 20.0, 203.0, 30.0, 300.0, 0.0]);
}

#[test]
fn any_taps_strides_dilations_and_crops() {
    // Phases with no tap, dilations that share a factor with the stride, and crops that add entries.
    let cases = [
        ("4, 4", "strides=[2, 2], crops=[[1, 1], [1, 1]]"),
        ("1, 2", "strides=[2, 3], crops=[[0, -1], [-2, 0]]"),
        ("3, 3", "strides=[3, 4], dilations=[2, 6], crops=[[2, 0], [3, -1]]"),
        ("2, 5", "strides=[1, 2], dilations=[3, 3]"),
    ];
    for (taps, steps) in cases {
        let text = format!(
            "graph g(x: f32[n, 18, h, v], w: f32[18, 30, {taps}], wb: f32[30]) -> (y) {{
                y = relu(conv_transpose(neg(x), w, wb, {steps}))
            }}"
        );
        assert!(stays_whole(&text, &[1, 20, 50], "conv_transpose("), "{text}");
        check(&text, &[[0, 1, 1], [1, 1, 1], [2, 3, 2], [1, 2, 300], [1, 20, 50]]);
    }
}

#[test]
fn lines_volumes_and_groups() {
    let line = "graph g(x: f32[n, 24, v], w: f32[24, 20, 16]) -> (y) {
        y = conv_transpose(x, w, strides=[8], groups=2, crops=[[4, 4]])
    }";
    assert!(stays_whole(line, &[1, 150], "conv_transpose("));
    check(line, &[[2, 1], [1, 3], [1, 150]]);
    let volume = "graph g(x: f32[1, 16, d, h, v], w: f32[16, 16, 3, 2, 3]) -> (y) {
        y = conv_transpose(x, w, strides=[2, 2, 2], crops=[[1, 0], [0, 0], [1, 1]])
    }";
    assert!(stays_whole(volume, &[3, 4, 30], "conv_transpose("));
    check(volume, &[[1, 1, 1], [3, 4, 30]]);
}

#[test]
fn the_odd_cases_add_up_their_windows() {
    let deep = ("1, 600, 2, 2", "600, 40, 4, 4", 1);
    let depthwise = ("2, 20, 5, 6", "20, 1, 3, 3", 20);
    for ((image, filters, groups), dtype) in
        iproduct!([deep, depthwise], ["f32", "f64", "bf16", "i8"])
    {
        let text = format!(
            "graph g(x: {dtype}[{image}], w: {dtype}[{filters}]) -> (y) {{
                y = conv_transpose(x, w, strides=[2, 2], groups={groups}, crops=[[1, 1], [1, 0]])
            }}"
        );
        check_static(&text, []);
    }
}

/// A zero between the entries, or around them, would make NaN of it.
#[test]
fn an_infinite_weight_meets_no_zero() {
    let graph = parse(
        "graph g(x: f32[1, 16, 6, 40], w: f32[16, 16, 4, 4]) -> (y) {
            y = conv_transpose(x, w, strides=[2, 2], crops=[[1, 1], [1, 1]])
        }",
    );
    let x = Tensor::new(&[1, 16, 6, 40], &vec![1f32; 16 * 6 * 40]).unwrap();
    let weights = (0..16 * 16 * 16).map(|entry| if entry % 16 == 0 { f32::INFINITY } else { 1.0 });
    let w = Tensor::new(&[16, 16, 4, 4], &weights.collect_vec()).unwrap();
    let y = interpret(&graph, &[&x, &w]).unwrap().remove(0).to_vec::<f32>().unwrap();
    assert!(y.iter().all(|y| !y.is_nan()) && y.iter().any(|y| y.is_finite()));
    compare(&graph, &modules(&graph), &[x, w]);
}

#[test]
fn convolutions_of_few_filters_read_their_image_in_either_layout() {
    let cases = [
        (3, "24, 3, 7, 7", "strides=[2, 2]"),
        (20, "47, 20, 4, 3", "strides=[2, 3], dilations=[1, 2]"),
        (32, "60, 16, 3, 3", "strides=[1, 2], groups=2"),
        (128, "46, 128, 2, 3", "strides=[2, 2]"),
    ];
    for ((channels, filters, steps), is_last) in iproduct!(cases, [false, true]) {
        let (ports, image) = if is_last {
            (format!("n, h, v, {channels}"), "transpose(x, perm=[0, 3, 1, 2])")
        } else {
            (format!("n, {channels}, h, v"), "x")
        };
        let text = format!(
            "graph g(x: f32[{ports}], w: f32[{filters}]) -> (y) {{
                padded = pad({image}, pads=[[0, 0], [0, 0], [3, 3], [3, 3]], mode=replicate)
                y = transpose(relu(conv(padded, w, {steps})), perm=[0, 2, 3, 1])
            }}"
        );
        assert!(stays_whole(&text, &[8, 23, 70], "conv("), "{text}");
        check(&text, &[[0, 1, 1], [2, 1, 1], [1, 1, 1100], [1, 23, 70]]);
    }
}
