//! Depthwise convolutions and pools with their channels last, which have a skeleton of their own.

use crate::harness::{check, every_cpu, parse};

/// A graph that holds its images with the channels last, and gives `body` them first as `a`.
fn graph(ports: &str, rank: usize, body: &str) -> String {
    let (first, last) =
        if rank == 4 { ("0, 3, 1, 2", "0, 2, 3, 1") } else { ("0, 2, 1", "0, 2, 1") };
    let text = format!(
        "graph g({ports}) -> (y) {{
        a = transpose(x, perm=[{first}])
        y = transpose({body}, perm=[{last}])
    }}"
    );
    for (target, options) in every_cpu() {
        let launches = opweld::explain(&parse(&text), &options).unwrap().launches;
        let has_stencil = launches.iter().any(|launch| launch.kind == "stencil");
        assert!(has_stencil, "{target}: {text}: {launches:#?}");
    }
    text
}

#[test]
fn depthwise_filters_of_any_shape_and_step() {
    let cases = [
        (37, "3, 3", "constant", ""),
        (8, "7, 7", "replicate", ", strides=[2, 1]"),
        (531, "2, 5", "circular", ", strides=[3, 2], dilations=[1, 2]"),
        (15, "3, 1", "symmetric", ", dilations=[2, 1]"),
    ];
    for (channels, taps, mode, steps) in cases {
        let ports = format!(
            "x: f32[n, h, v, {channels}], w: f32[{channels}, 1, {taps}], wb: f32[{channels}]"
        );
        let padded = format!("pad(a, pads=[[0, 0], [0, 0], [3, 3], [5, 4]], mode={mode})");
        let text =
            graph(&ports, 4, &format!("relu(conv({padded}, w, wb, groups={channels}{steps}))"));
        check(&text, &[[0, 1, 1], [1, 1, 1], [1, 2, 270], [2, 31, 6]]);
    }
}

#[test]
fn a_line_of_half_floats() {
    let body = "conv(pad(a, pads=[[0, 0], [0, 0], [30, 0]]), w, groups=20)";
    check(&graph("x: f16[n, v, 20], w: f16[20, 1, 31]", 3, body), &[[1, 1], [3, 300]]);
}

#[test]
fn pools_of_any_channels() {
    for pool in ["max_pool", "avg_pool"] {
        let padded = "pad(conv(a, w), -1.5, pads=[[0, 0], [0, 0], [1, 1], [1, 1]])";
        let body = format!("{pool}({padded}, window=[3, 4], strides=[2, 1])");
        let text = graph("x: f32[n, h, v, 3], w: f32[c, 3, 1, 1]", 4, &body);
        check(&text, &[[1, 1, 2, 0], [1, 1, 2, 1], [1, 3, 400, 9], [2, 30, 7, 70]]);
    }
}
