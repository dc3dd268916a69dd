//! What ops meant in older opsets. ONNX Runtime runs few of them, so the expected values follow from
//! the text of each version's specification.

use opweld_onnx::{Options, from_bytes};
use prost::Message;

use crate::notation::{assert_gives, graph, model, tensor};

/// Runs each `(opset, program, outputs)` on an `x` whose axes are all as long, so that the wrong
/// axis would fit too. The sizes are static, and then symbolic.
fn check(cases: &[(i64, &str, &str)]) {
    let x = tensor("f32[2,2,2] -1 -2 -3 -4 5 6 -7 8");
    for (opset, program, expected) in cases {
        for ty in ["f32[2,2,2]", "f32[a,b,c]"] {
            let text = format!("x: {ty}; {program}");
            assert_gives(&graph(*opset, &text), &[&x], expected, &text);
        }
    }
}

#[test]
fn a_vector_of_slopes_is_by_channel_before_opset_7() {
    check(&[
        (1, "y = PRelu x [1.,3.] consumed_inputs=[0,0]", "f32[2,2,2] -1 -2 -9 -12 5 6 -21 8"),
        (6, "y = PRelu x [1.,3.]", "f32[2,2,2] -1 -2 -9 -12 5 6 -21 8"),
        (6, "y = PRelu x [2.]", "f32[2,2,2] -2 -4 -6 -8 5 6 -14 8"),
        (7, "y = PRelu x [1.,3.]", "f32[2,2,2] -1 -6 -3 -12 5 6 -7 8"),
    ]);
}

#[test]
fn the_second_operand_broadcasts_from_its_axis_before_opset_7() {
    check(&[
        (6, "y = Add x [10.,20.] broadcast=1 axis=0", "f32[2,2,2] 9 8 7 6 25 26 13 28"),
        (6, "y = Sub x [10.,20.] broadcast=1 axis=1", "f32[2,2,2] -11 -12 -23 -24 -5 -4 -27 -12"),
        (6, "y = Mul x [1.,2.] broadcast=1", "f32[2,2,2] -1 -4 -3 -8 5 12 -7 16"),
        (6, "y = Div x [1.,2.] broadcast=1 axis=0", "f32[2,2,2] -1 -2 -3 -4 2.5 3 -3.5 4"),
        (6, "y = Pow x [2.,1.] broadcast=1 axis=0", "f32[2,2,2] 1 4 9 16 5 6 -7 8"),
        (6, "y = Less x [0.,6.] broadcast=1 axis=0", "bool[2,2,2] 1 1 1 1 1 0 1 0"),
        (1, "y = Add x x broadcast=0 consumed_inputs=[0]", "f32[2,2,2] -2 -4 -6 -8 10 12 -14 16"),
        (
            6,
            "m = Reshape x [2,4]; y = Gemm m m [0.,1.] transB=1 broadcast=1",
            "f32[2,2] 30 -27 -28 175",
        ),
    ]);
}

#[test]
fn defaults_and_spellings_are_those_of_the_opset() {
    check(&[
        (3, "c = Concat x x; y = Shape c", "i64[3] 2 4 2"),
        (5, "y = Cast x to='INT32'", "i32[2,2,2] -1 -2 -3 -4 5 6 -7 8"),
        (5, "y = Cast x to=6", "i32[2,2,2] -1 -2 -3 -4 5 6 -7 8"),
        (4, "y = Reshape x shape=[0,-1]", "f32[2,4] -1 -2 -3 -4 5 6 -7 8"),
        (1, "p = Pad x paddings=[0,1,0,0,0,2]; y = Shape p", "i64[3] 2 3 4"),
        (1, "y = Tile x 2. 2.", "f32[2,2,4] -1 -2 -1 -2 -3 -4 -3 -4 5 6 5 6 -7 8 -7 8"),
        (1, "y z = Split x [1.,1.] axis=1", "f32[2,1,2] -1 -2 5 6 | f32[2,1,2] -3 -4 -7 8"),
        (9, "y = Slice x starts=[1] ends=[2] axes=[2]", "f32[2,2,1] -2 -4 6 8"),
        (9, "y = Scatter [1.,2.,3.] [2] [9.]", "f32[3] 1 2 9"),
        (5, "i = Div [1.] [0.]; y = Clip i min=0.", "f32[1] inf"),
        (6, "i = Div [1.] [0.]; y = Clip i min=0.", "f32[1] 3.4028e38"),
        (5, "s = Selu [-99.]; y = Add s [1.758]", "f32[1] -0.000031114"),
        (6, "y = Dropout x is_test=1 ratio=0.5", "f32[2,2,2] -1 -2 -3 -4 5 6 -7 8"),
    ]);
}

#[test]
fn softmax_joins_the_axes_from_its_own_before_opset_13() {
    check(&[
        (12, "z = Sub x x; y = Softmax z", "f32[2,2,2] .25 .25 .25 .25 .25 .25 .25 .25"),
        (13, "z = Sub x x; y = Softmax z", "f32[2,2,2] .5 .5 .5 .5 .5 .5 .5 .5"),
    ]);
}

#[test]
fn batch_norm_has_an_entry_per_channel_before_opset_7() {
    let norm = "BatchNormalization x [1.,2.] [0.,0.] [0.,1.] [1.,1.] epsilon=0.";
    let expected = "f32[2,2,2] -1 -2 -8 -10 5 6 -16 14";
    check(&[
        (1, &format!("y = {norm} is_test=1 consumed_inputs=[0,0,0,1,1]"), expected),
        (6, &format!("y = {norm} is_test=1 spatial=0"), expected),
        (9, &format!("y = {norm}"), expected),
        (9, "y = BatchNormalization [0.,1.] [2.] [2.] [2.] [2.]", "f32[2] -0.82842 0.58579"),
    ]);
}

#[test]
fn the_first_versions_of_the_format_name_no_opset_and_no_attribute_types() {
    let mut model = model(1, "x: f32[2]; y = LeakyRelu x alpha=0.5");
    model.ir_version = 2;
    model.opset_import.clear();
    model.graph.as_mut().unwrap().node[0].attribute[0].kind = 0;
    let graph = from_bytes(model.encode_to_vec(), &Options::default()).unwrap();
    assert_gives(&graph, &[&tensor("f32[2] -2 2")], "f32[2] -1 2", "version 2");
}
