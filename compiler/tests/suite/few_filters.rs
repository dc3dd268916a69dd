//! Convolutions with so few filters that each of their lines is made a filter of its own.

use opweld::{Graph, Options, Stage, Target, emit};

use crate::harness::{check, check_static, frozen, parse};

fn is_split(graph: &Graph) -> bool {
    let options = Options::default().target(Target::X86_64V4);
    emit(graph, &options, Stage::Fused).unwrap().contains("slice(")
}

#[test]
fn only_filters_that_leave_lanes_idle_are_split() {
    for (filters, expected) in [(1, true), (3, true), (15, false), (64, false)] {
        let text = format!(
            "graph g(x: f32[1, 32, 200, 200], w: f32[{filters}, 32, 3, 3]) -> (y) {{ y = conv(x, w) }}"
        );
        assert_eq!(is_split(&frozen(&text, &[]).0), expected, "with {filters}");
    }
}

#[test]
fn the_lines_are_added_up_with_any_steps_and_a_bias() {
    let cases = [
        ("n, 32, h, w", "3, 32, 5, 3", "strides=[1, 2], dilations=[2, 1]"),
        ("n, 32, h, w", "3, 32, 7, 7", "strides=[2, 1], dilations=[1, 2]"),
        ("n, 24, h, w, 9", "3, 24, 3, 2, 3", "strides=[1, 1, 1]"),
    ];
    for (image, filters, steps) in cases {
        let text = format!(
            "graph g(x: f32[{image}], f: f32[{filters}], b: f32[3]) -> (y) {{
                y = tanh(conv(x, f, b, {steps}))
            }}"
        );
        assert!(is_split(&parse(&text)), "{text}");
        check(&text, &[[1, 9, 13], [2, 20, 37], [0, 9, 13]]);
    }
    let signal = "graph g(x: f32[2, 32, t], w: f32[1, 32, 7], wb: f32[1]) -> (y) {
        y = conv(pad(x, pads=[[0, 0], [0, 0], [3, 3]]), w, wb)
    }";
    check_static(signal, [5001]);
}
