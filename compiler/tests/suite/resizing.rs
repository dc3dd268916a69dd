//! `resize`, and the loads whose lanes are a few elements apart.

use opweld::{Tensor, interpret};

use crate::harness::{check, compare, kinds, modules, parse};

#[test]
fn a_tap_outside_the_axis_is_skipped() {
    let graph =
        parse("graph g(x: f32[3], i: i64[2, 3], w: f32[2, 3]) -> (y) { y = resize(x, i, w) }");
    let inputs = [
        Tensor::new(&[3], &[f32::NAN, 10.0, 100.0]).unwrap(),
        Tensor::new(&[2, 3], &[1i64, -1, 2, 2, 1, 3]).unwrap(),
        Tensor::new(&[2, 3], &[0.5f32, f32::INFINITY, 2.0, 0.25, 3.0, 7.0]).unwrap(),
    ];
    let y = interpret(&graph, &Vec::from_iter(&inputs)).unwrap().remove(0);
    assert_eq!(y.to_vec::<f32>().unwrap(), [30.0, 30.0, 200.0]);
    compare(&graph, &modules(&graph), &inputs);
}

fn bicubic(dtype: &str, taps: usize) -> String {
    format!(
        "function taps(len) -> (i) {{
            i = add(reshape(iota(len={taps}), shape=[{taps}, 1]), sub(div(iota(len=size(len, 1)), 2), 1))
        }}
        graph g(x: {dtype}[n, 3, h, v], w1: f32[{taps}, 40], w2: f32[{taps}, 37]) -> (y) {{
            y = relu(resize(resize(neg(x), taps(w1), w1, axis=3), taps(w2), w2, axis=2))
        }}"
    )
}

#[test]
fn one_axis_after_another_with_any_number_of_taps() {
    for (dtype, taps) in [("f32", 4), ("f64", 2), ("f16", 1), ("f32", 11)] {
        check(&bicubic(dtype, taps), &[[0, 1, 1], [1, 1, 1], [2, 19, 21]]);
    }
}

#[test]
fn the_first_axis_is_stored_and_not_gathered_again_for_each_tap_of_the_second() {
    let (graph, _) = crate::harness::frozen(&bicubic("f32", 4), &[8, 19, 21]);
    assert_eq!(kinds(&graph), ["map", "map"]);
}

#[test]
fn every_small_stride_under_a_pad_and_at_a_ragged_end() {
    for (dtype, step) in [("f32", 2), ("u8", 3), ("f64", 4), ("bf16", 2)] {
        let text = format!(
            "graph g(x: {dtype}[m, n]) -> (y, z) {{
                padded = pad(x, pads=[[0, 0], [3, 2]])
                y = slice(padded, axis=1, start=1, len=(n + 3) / {step} + 1, step={step})
                z = slice(padded, axis=1, start=n + 3, len=n + 4, step=-1)
            }}"
        );
        check(&text, &[[1, 0], [2, 1], [3, 61], [2, 130], [3, 200]]);
    }
}

#[test]
fn short_lines_with_borders_are_unrolled() {
    for formula in [
        "pad(x, pads=[[1, 1], [2, 3]], mode=reflect)",
        "relu(pad(x, 1.5, pads=[[0, 0], [-1, 20]]))",
        "concat(x, neg(x), slice(x, axis=1, len=1), axis=1)",
    ] {
        check(&format!("graph g(x: f32[m, 37]) -> (y) {{ y = {formula} }}"), &[[2], [75]]);
    }
}
