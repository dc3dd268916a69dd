//! The gradients of convolutions as ops of their own, and filters that change from call to call.

use itertools::iproduct;
use opweld::{Graph, Stage, differentiate, emit};

use crate::harness::{check, compare, every_cpu, inputs, kinds, modules, parse};

fn fused(graph: &Graph) -> Vec<String> {
    every_cpu().map(|(_, options)| emit(graph, &options, Stage::Fused).unwrap()).collect()
}

/// A padded convolution of an image that lies with its channels last, with both its gradients.
fn backward(image: &str, filters: &str, settings: &str) -> Graph {
    let forward = parse(&format!(
        "graph g(x: f32[{image}], w: f32[{filters}]) -> (y) {{
            padded = pad(transpose(x, perm=[0, 3, 1, 2]), pads=[[0, 0], [0, 0], [1, 1], [1, 1]])
            y = transpose(conv(padded, w{settings}), perm=[0, 2, 3, 1])
        }}"
    ));
    differentiate(&forward, &["x", "w"]).unwrap()
}

#[test]
fn dense_and_depthwise_gradients_stay_whole() {
    let cases = [
        ("4, 14, 13, 40", "48, 40, 3, 3", ""),
        ("2, 20, 21, 32", "50, 32, 3, 2", ", strides=[2, 3], dilations=[1, 2]"),
        ("3, 9, 11, 37", "37, 1, 3, 3", ", groups=37"),
        ("2, 12, 30, 32", "32, 1, 2, 11", ", groups=32, strides=[2, 2]"),
    ];
    for (image, filters, settings) in cases {
        let graph = backward(image, filters, settings);
        for text in fused(&graph) {
            assert!(text.contains("conv_filter_gradient("), "{text}");
        }
        compare(&graph, &modules(&graph), &inputs(&graph, &[]));
    }
}

#[test]
fn filter_gradients_of_any_size_in_either_layout() {
    for (is_last, (channels, groups)) in iproduct!([false, true], [(20, 1), (20, 20), (6, 2)]) {
        let (x, dy) = if is_last {
            (format!("n, 2 * v + 17, {channels}"), format!("n, v, {channels}"))
        } else {
            (format!("n, {channels}, 2 * v + 17"), format!("n, {channels}, v"))
        };
        let text = format!(
            "graph g(dy: f32[{dy}], x: f32[{x}]) -> (dw) {{
                dw = neg(conv_filter_gradient(x, dy, window=[10], strides=[2], dilations=[2], groups={groups}, channels_last={is_last}))
            }}"
        );
        check(&text, &[[0, 3], [1, 1], [3, 21], [1, 700]]);
    }
}

#[test]
fn the_gradient_of_few_filters_is_summed_in_parts_with_no_windows_copied() {
    for (image, filters, settings) in [
        ("3, 50, 61, 3", "40, 3, 5, 7", ", strides=[2, 2]"),
        ("5, 23, 24, 10", "16, 10, 3, 3", ", dilations=[2, 3]"),
        ("1, 3, 2100, 12", "32, 6, 3, 2", ", groups=2"),
    ] {
        let graph = backward(image, filters, settings);
        for (target, options) in every_cpu() {
            let launches = opweld::explain(&graph, &options).unwrap().launches;
            assert!(launches.iter().any(|launch| launch.kind == "merge"), "{image} on {target}");
        }
        compare(&graph, &modules(&graph), &inputs(&graph, &[]));
    }
}

#[test]
fn small_images_share_one_product() {
    let forward = parse(
        "graph g(x: f32[4, 64, 2, 4], w: f32[2000, 64, 3, 3]) -> (y) {
            y = relu(conv(pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), w))
        }",
    );
    let graph = differentiate(&forward, &["x", "w"]).unwrap();
    for text in fused(&graph) {
        assert!(text.contains("f32[2000, 32]") && text.contains("f32[576, 32]"), "{text}");
    }
    compare(&graph, &modules(&graph), &inputs(&graph, &[]));
}

#[test]
fn a_strided_depthwise_convolution_goes_back_in_one_stencil() {
    let text = "graph g(x: f32[n, h, 5, 21], w: f32[3, 4, 21, 1]) -> (y) {
        y = relu(conv_transpose(x, w, strides=[2, 3], dilations=[1, 2], groups=21, crops=[[1, 0], [2, -1]], channels_last=true))
    }";
    assert_eq!(kinds(&parse(text)), ["stencil"]);
    check(text, &[[0, 2], [1, 1], [3, 7]]);
}

#[test]
fn the_border_of_a_padded_image_gets_no_gradient_made() {
    for text in fused(&backward("8, 4, 4, 64", "64, 64, 3, 3", "")) {
        let results = text.lines().filter(|line| line.contains("= conv("));
        let types: Vec<_> = results.map(|line| line.split("# ").last().unwrap()).collect();
        assert!(types.len() == 2 && types.iter().all(|ty| ty.contains("4, 4")), "{text}");
    }
}

#[test]
fn filters_that_are_inputs_take_winograds_forms_and_their_guard() {
    let graph = parse(
        "graph g(x: f32[8, 30, 30, 35], w: f32[3, 3, 35, 50]) -> (y) { y = conv(x, w, channels_last=true) }",
    );
    for (target, options) in every_cpu() {
        let launches = opweld::explain(&graph, &options).unwrap().launches;
        let kinds: Vec<_> = launches.iter().map(|launch| &launch.kind).collect();
        assert_eq!(kinds, ["pack", "pack", "transform", "contraction", "transform"], "{target}");
    }
    let compiled = modules(&graph);
    let plain = inputs(&graph, &[]);
    compare(&graph, &compiled, &plain);
    for (operand, special) in [(0, f64::NAN), (0, -3e30), (1, f64::INFINITY)] {
        let mut inputs = plain.clone();
        let mut values = inputs[operand].to_f64();
        values[5000] = special;
        inputs[operand] =
            opweld::Tensor::from_f64(opweld::DType::F32, plain[operand].shape(), &values).unwrap();
        compare(&graph, &compiled, &inputs);
    }
}
