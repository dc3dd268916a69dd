//! Symbolic sizes, and inputs whose values decide shapes.

use itertools::{Itertools, iproduct};
use opweld_ir::{Graph, Op, interpret};
use opweld_onnx::Options;

use crate::notation::{assert_gives, counting, graph, import, tensor};

fn output_type(graph: &Graph) -> String {
    graph.ty(graph.outputs()[0].1).to_string()
}

fn op_names(graph: &Graph) -> String {
    graph.values().map(|value| graph.node(value).op.name()).join(" ")
}

#[test]
fn shape_arithmetic_leaves_only_its_result() {
    let cases = [
        (
            "n = Gather s 1; u = Unsqueeze n [0]; t = Concat [0] u [-1,2] axis=0; y = Reshape x t",
            "f32[b, n, 3, 2]",
            "reshape",
        ),
        (
            "h = Slice s [0] [2]; p = ReduceProd h; t = Concat p [6] axis=0; y = Reshape x t",
            "f32[b*n, 6]",
            "reshape",
        ),
        (
            "i = Cast s to=6; j = Cast i to=7; t = Div j [1,1,2]; u = Mul t [2,1,1]; y = Reshape x u",
            "f32[2*b, n, 3]",
            "reshape",
        ),
        (
            "t = Concat [2] s axis=0; e = Equal t -1; w = Where e 1 t; y = Expand x w",
            "f32[2, b, n, 6]",
            "broadcast",
        ),
        (
            "r = Sqrt [4.,9.]; c = Cast r to=7; t = Concat [-1] c axis=0; y = Reshape x t",
            "f32[b*n, 2, 3]",
            "reshape",
        ),
        (
            "y = Slice x [0,1] [9223372036854775807,2147483647] [0,1]",
            "f32[b, max(0, n - 1), 6]",
            "slice",
        ),
        ("y = Slice x [-1] [-9223372036854775808] [1] [-1]", "f32[b, n, 6]", "slice"),
        ("n = Gather s 1; y = Range 0 n 1", "i64[n]", "iota"),
        ("n = Gather s 1; y = Mul n 3", "i64[]", "size"),
        ("y = Gather s [2]", "i64[1]", "constant"),
    ];
    for (program, ty, op) in cases {
        let graph = graph(18, &format!("x: f32[b,n,6]; s = Shape x; {program}"));
        assert_eq!(output_type(&graph), ty, "{program}");
        assert_eq!(op_names(&graph), format!("input {op}"), "{program}");
    }
}

#[test]
fn size_expressions_agree_with_integer_arithmetic() {
    type Case = (&'static str, fn(i64) -> i64);
    let cases: [Case; 9] = [
        ("d = Sub n 4; y = Div d 3", |n| (n - 4) / 3),
        ("y = Div n -2", |n| n / -2),
        ("d = Sub n 4; y = Mod d 3", |n| (n - 4).rem_euclid(3)),
        ("d = Sub n 4; y = Mod d 3 fmod=1", |n| (n - 4) % 3),
        ("r = Mod n 4; d = Sub 4 r; y = Mod d 4", |n| (4 - n % 4) % 4),
        ("m = Neg n; a = Max m -5; y = Min a -2", |n| (-n).clamp(-5, -2)),
        ("e = Equal n 1; y = Where e 7 n", |n| if n == 1 { 7 } else { n }),
        ("a = Greater n 2; b = LessOrEqual n 5; c = And a b; y = Cast c to=7", |n| {
            (3..=5).contains(&n).into()
        }),
        ("d = Sub n 3; y = Abs d", |n| (n - 3).abs()),
    ];
    for (program, expected) in cases {
        let graph = graph(18, &format!("x: f32[n]; n = Size x; {program}"));
        assert_eq!(op_names(&graph), "input size", "{program}");
        for n in 0..10 {
            assert_gives(
                &graph,
                &[&counting(&[n])],
                &format!("i64[] {}", expected(n as i64)),
                program,
            );
        }
    }
}

#[test]
fn slices_clamp_as_the_specification_says() {
    let bounds = [
        "[0]",
        "[2]",
        "[-1]",
        "[-3]",
        "[9223372036854775807]",
        "[-9223372036854775808]",
        "k",
        "back",
    ];
    for (start, end, step) in iproduct!(bounds, bounds, [1i64, 2, -1, -3]) {
        let program = format!(
            "x: f32[n]; z: f32[k]; k = Shape z; back = Neg k; y = Slice x {start} {end} [0] [{step}]"
        );
        let graph = graph(18, &program);
        for (n, k) in iproduct!([1, 2, 5], [0, 1, 3, 7]) {
            let position = |bound: &str| {
                let bound = match bound {
                    "k" => k,
                    "back" => -k,
                    literal => literal.trim_matches(['[', ']']).parse::<i64>().unwrap(),
                };
                if bound < 0 { bound + n } else { bound }
            };
            let start = position(start);
            let end = position(end);
            let stride = step.unsigned_abs() as usize;
            let picked = if step > 0 {
                (start.clamp(0, n)..end.clamp(0, n)).step_by(stride).collect_vec()
            } else {
                (end.clamp(-1, n - 1) + 1..=start.clamp(0, n - 1)).rev().step_by(stride).collect()
            };
            let expected = format!("f32[{}] {}", picked.len(), picked.iter().join(" "));
            assert_gives(
                &graph,
                &[&counting(&[n as usize]), &counting(&[k as usize])],
                &expected,
                &program,
            );
        }
    }
}

#[test]
fn sizes_spelled_differently_are_compared_at_the_call() {
    let positions = graph(18, "x: f32[n]; s = Shape x; p = Slice [10.,20.,30.] [0] s; y = Add p x");
    assert_eq!(output_type(&positions), "f32[n]");
    assert_gives(&positions, &[&counting(&[2])], "f32[2] 10 21", "within the table");
    let error = interpret(&positions, &[&counting(&[4])]).unwrap_err().to_string();
    assert!(error.starts_with("`Add_y` needs") && error.ends_with("n = 4"), "{error}");

    let sum = graph(18, "x: f32[?,?]; z: f32[?,?]; y = Add x z");
    assert_gives(&sum, &[&counting(&[1, 2]), &counting(&[1, 2])], "f32[1,2] 0 2", "equal shapes");
    assert!(interpret(&sum, &[&counting(&[2, 3]), &counting(&[3, 2])]).is_err());
}

#[test]
fn the_last_entry_of_a_symbolic_axis_broadcasts() {
    let graph = graph(18, "x: f32[n]; last = Slice x [-1] [9223372036854775807]; y = Sub x last");
    assert_gives(&graph, &[&counting(&[3])], "f32[3] -2 -1 0", "x - x[-1:]");
}

#[test]
fn every_dimension_name_is_a_symbol_of_its_own() {
    let graph = graph(18, "x: f32[?,x_0,past+1,...,-1]; y = Relu x");
    assert_eq!(graph.symbols().collect_vec(), ["x_0_", "x_0", "past+1", "x_3", "x_4"]);
}

/// The expected shapes are ONNX Runtime's, and `None` is an error.
#[test]
fn a_size_in_reshape_may_be_0_or_minus_1_only_at_the_call() {
    type Case = (&'static str, [Option<&'static str>; 5]);
    let cases: [Case; 4] = [
        (
            "t = Concat d [3] axis=0; y = Reshape x t",
            [None, Some("2,3"), Some("2,3"), None, Some("2,3")],
        ),
        (
            "t = Concat d [-1] axis=0; y = Reshape x t",
            [None, None, Some("2,3"), Some("1,6"), Some("2,3")],
        ),
        (
            "t = Concat [1] d [2] axis=0; y = Reshape x t",
            [None, Some("1,3,2"), Some("1,3,2"), None, None],
        ),
        (
            "t = Concat d [3] axis=0; y = Reshape x t allowzero=1",
            [None, Some("2,3"), None, None, Some("2,3")],
        ),
    ];
    for (program, shapes) in cases {
        let text = format!("x: f32[n,3]; z: f32[k]; k = Shape z; d = Sub k [2]; {program}");
        let graph = graph(18, &text);
        for (k, shape) in shapes.into_iter().enumerate() {
            let inputs = [&counting(&[2, 3]), &counting(&[k])];
            match shape {
                Some(shape) => {
                    assert_gives(&graph, &inputs, &format!("f32[{shape}] 0 1 2 3 4 5"), program)
                }
                None => assert!(interpret(&graph, &inputs).is_err(), "{program} with k = {k}"),
            }
        }
    }
}

#[test]
fn sizes_that_reshape_takes_from_its_operand_stay_plain() {
    let cases = [
        ("f = Reshape x [-1,6]; y = Reshape f s", "f32[b, n, 6]"),
        ("t = Gather s [1,0,2]; y = Reshape x t", "f32[n, b, 6]"),
        ("h = Div s [1,7,1]; t = Concat h [7] axis=0; y = Reshape x t", "f32[b, (n / 7), 6, 7]"),
    ];
    for (program, ty) in cases {
        assert_eq!(output_type(&graph(18, &format!("x: f32[b,n,6]; s = Shape x; {program}"))), ty);
    }
}

#[test]
fn a_fixed_size_settles_what_symbols_cannot() {
    let program = "x: f32[b,4]; y = Squeeze x";
    let squeezed = |b| import(18, program, &Options::default().size("b", b)).unwrap();
    assert_eq!([1, 2].map(|b| output_type(&squeezed(b))), ["f32[4]", "f32[2, 4]"]);
    assert_eq!(
        import(18, program, &Options::default().size("batch", 1)).unwrap_err().to_string(),
        "there is no size `batch`; the model's sizes are [b]"
    );
}

#[test]
fn an_offered_value_is_used_only_if_it_decides_a_shape() {
    let program = "x: f32[6]; shape: i64[r]; pads: i64[4]; m = Reshape x shape; y = Pad m pads";
    let options = Options::default()
        .value("x", counting(&[6]))
        .value("pads", tensor("i64[4] 0 1 0 -1"))
        .value("stranger", counting(&[]));
    let graph =
        import(18, program, &options.clone().value("shape", tensor("i64[2] 2 -1"))).unwrap();
    assert_gives(&graph, &[&tensor("f32[6] 1 2 3 4 5 6")], "f32[2,3] 0 1 2 0 4 5", program);
    assert_eq!(
        import(18, program, &options.value("shape", counting(&[2]))).unwrap_err().to_string(),
        "tensor `shape`: expected i64[2], but was given f32[2]"
    );
}

#[test]
fn translations_are_plain() {
    let cases = [
        (11, "x: f32[n,3,4]; y = Softmax x axis=2", "input softmax"),
        (
            13,
            "x: f32[n,3]; w: f32[4,3]; c: f32[4]; y = Gemm x w c transB=1",
            "input input input transpose matmul add",
        ),
        (13, "x: f32[n]; y = Pow x 2.", "input constant pow"),
        (13, "x: f32[n]; y = Reciprocal x", "input constant div"),
        (17, "x: f32[n,3]; w: f32[3]; y = LayerNormalization x w w", "input input layer_norm"),
        (23, "x: bf16[n,3]; w: bf16[3]; y = RMSNormalization x w", "input input rms_norm mul"),
        (23, "x: f32[b,2,n,8]; y = Attention x x x is_causal=1", "input attention"),
    ];
    for (opset, program, ops) in cases {
        assert_eq!(op_names(&graph(opset, program)), ops, "{program}");
    }
}

#[test]
fn nodes_carry_the_name_of_their_source() {
    let graph = graph(18, "x: f32[n]; y = Softsign x");
    let mut nodes = graph.values().map(|value| graph.node(value));
    assert!(nodes.all(|node| matches!(node.op, Op::Input(_)) || &*node.name == "Softsign_y"));
}
