//! What is refused, and in which words.

use opweld_ir::{RunError, interpret};
use opweld_onnx::{Options, from_bytes};
use prost::Message;

use crate::notation::{counting, graph, import, model, tensor};

#[test]
fn messages_name_the_node_and_the_problem() {
    let cases = [
        (
            18,
            "a = Shuffle x x; b = Shuffle a x; y = com.acme::Relu b",
            "the model uses ops that opweld cannot import: Shuffle (node `Shuffle_a`), com.acme::Relu (node `Relu_y`); export it without them",
        ),
        (
            18,
            "y = ai.onnx.ml::TreeEnsemble x",
            "the model uses ops that opweld cannot import: ai.onnx.ml::TreeEnsemble (node `TreeEnsemble_y`); opweld compiles networks, and not trees, support vector machines or ops on strings, so run those in ONNX Runtime",
        ),
        (
            99,
            "y = Relu x",
            "expected opset 29 or older, but found 99; export the model with an older opset",
        ),
        (
            18,
            "a: i64[1]; y = Unsqueeze x a",
            "Unsqueeze node `Unsqueeze_y`: the value of input `a` decides an axis or a rank; pass `a` with --inputs",
        ),
        (
            18,
            "y = Squeeze x",
            "Squeeze node `Squeeze_y`: a shape cannot be worked out from symbolic sizes; fix them with --dim n=N",
        ),
        (
            18,
            "y = Add x [1.,2.]",
            "Add node `Add_y`: f32[n, 3] and f32[2] do not broadcast; counted from the last, sizes must be equal or 1",
        ),
        (18, "y = Softmax x axis=2", "Softmax node `Softmax_y`: axis 2 is out of range for rank 2"),
        (
            18,
            "y = Softmax x axis=1.",
            "Softmax node `Softmax_y`: expected `axis` to be of type Int, but found Float",
        ),
        (
            7,
            "y = Add x x broadcast=1",
            "Add node `Add_y`: the attribute `broadcast` is not supported",
        ),
        (18, "y = Relu x x", "Relu node `Relu_y`: expected at most 1 input(s), but found 2"),
        (18, "y = Add x _", "Add node `Add_y`: input 1 is missing"),
        (18, "y = Relu z", "Relu node `Relu_y`: no input, initializer or node defines `z`"),
        (
            18,
            "y z = Relu x",
            "tensor `z`: `z` is an output of Relu node `Relu_y` that opweld does not compute",
        ),
        (18, "x = Relu x", "not a valid ONNX model: `x` is defined twice"),
        (
            20,
            "y = Gelu x approximate='fast'",
            "Gelu node `Gelu_y`: expected `approximate` to be one of none, tanh, but found `fast`",
        ),
        (
            18,
            "y = Reshape x [-1,-1]",
            "Reshape node `Reshape_y`: the size that -1 stands for in [-1, -1] is ambiguous",
        ),
        (
            18,
            "y z = Split x [1,1] axis=1",
            "Split node `Split_y`: expected size 2 on axis 1, but found f32[n, 3]",
        ),
        (
            18,
            "i: i64[2,3]; u: f32[2,2]; y = ScatterElements x i u",
            "ScatterElements node `ScatterElements_y`: expected size 3 on axis 1, but found f32[2, 2]",
        ),
        (
            18,
            "s: string[1]; y = Relu x",
            "tensor `s`: expected bools, integers of 8 to 64 bits or floats of 8 to 64 bits, but found strings (ONNX type 8)",
        ),
    ];
    for (opset, program, message) in cases {
        let error = import(opset, &format!("x: f32[n,3]; {program}"), &Options::default());
        assert_eq!(error.unwrap_err().to_string(), message);
    }
}

#[test]
fn an_index_out_of_range_does_not_reach_a_neighbouring_row() {
    let scatters = ["ScatterND x i [1.,2.]", "ScatterElements x i u axis=1"];
    for op in ["GatherND x i", "GatherElements x i axis=1"].into_iter().chain(scatters) {
        let graph = graph(18, &format!("x: f32[2,3]; i: i64[2,2]; u = Cast i to=1; y = {op}"));
        for indices in ["i64[2,2] 0 3 1 0", "i64[2,2] 0 0 1 -4"] {
            let error = interpret(&graph, &[&counting(&[2, 3]), &tensor(indices)]).unwrap_err();
            assert!(matches!(error, RunError::Index { len: 3, .. }), "{op}: {error}");
        }
    }
}

#[test]
fn damaged_files_never_panic() {
    let program = "x: f32[n,4]; s = Shape x; t = Slice s [-1] [-9] [0] [-1]; r = Reshape x t; p = Pad r [0,1,0,-1] mode='reflect'; y z = Split p num_outputs=2";
    let bytes = model(18, program).encode_to_vec();
    from_bytes(bytes.clone(), &Options::default()).unwrap();
    for position in 0..bytes.len() {
        assert!(from_bytes(bytes[..position].to_vec(), &Options::default()).is_err());
        for bit in 0..8 {
            let mut damaged = bytes.clone();
            damaged[position] ^= 1 << bit;
            drop(from_bytes(damaged, &Options::default()));
        }
    }
}
