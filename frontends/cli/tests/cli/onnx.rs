//! How the options reach the ONNX importer.

use opweld::Tensor;

use crate::sandbox::{Sandbox, floats};

/// A protobuf field of fewer than 128 bytes.
fn field(tag: u8, contents: &[u8]) -> Vec<u8> {
    assert!(contents.len() < 128);
    [&[tag << 3 | 2, contents.len() as u8], contents].concat()
}

/// A protobuf field that holds a number below 128.
fn number(tag: u8, value: u8) -> Vec<u8> {
    vec![tag << 3, value]
}

const FLOAT: u8 = 1;
const INT64: u8 = 7;

/// An input of rank 1.
fn vector(name: &[u8], element: u8, size: Vec<u8>) -> Vec<u8> {
    let tensor_type = [number(1, element), field(2, &field(1, &size))].concat();
    field(11, &[field(1, name), field(2, &field(1, &tensor_type))].concat())
}

/// `y = op(x: f32[n], second)`, where `rest` declares `second`.
fn binary_model(op: &[u8], second: &[u8], rest: Vec<u8>) -> Vec<u8> {
    let node = [field(1, b"x"), field(1, second), field(2, b"y"), field(4, op)];
    let x = vector(b"x", FLOAT, field(2, b"n"));
    let graph = [field(1, &node.concat()), x, rest, field(12, &field(1, b"y"))];
    [field(8, &number(2, 17)), field(7, &graph.concat())].concat()
}

/// `y = Reshape(x: f32[n], shape: i64[2])`
pub fn reshape_model() -> Vec<u8> {
    binary_model(b"Reshape", b"shape", vector(b"shape", INT64, number(1, 2)))
}

/// `y = Add(x: f32[n], w: f32[1] = [100])`
fn model_with_default() -> Vec<u8> {
    let w = [number(1, 1), number(2, FLOAT), field(8, b"w"), field(9, &100f32.to_le_bytes())];
    binary_model(b"Add", b"w", [vector(b"w", FLOAT, number(1, 1)), field(5, &w.concat())].concat())
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.onnx", reshape_model());
    let x = floats(&[6], &[1.0; 6]);
    let shape = Tensor::new(&[2], &[-1i64, 2]).unwrap();
    sandbox.save("shape.npz", &[("shape", shape.clone())]);
    sandbox.save("both.npz", &[("x", x.clone()), ("shape", shape.clone())]);
    sandbox.save("more.npz", &[("x", x.clone()), ("shape", shape), ("z", x)]);
    sandbox
}

#[test]
fn an_input_that_decides_a_shape_is_bound() {
    let sandbox = sandbox();
    sandbox.succeeds("compile model.onnx -o open.owa", &[]);
    sandbox.succeeds("run open.owa --inputs both.npz", &["f32[3, 2]"]);
    sandbox.succeeds("run model.onnx --inputs both.npz", &["f32[3, 2]"]);
    sandbox.succeeds("compile model.onnx --inputs shape.npz -o model.owa", &[]);
    sandbox.succeeds("run model.owa", &["f32[4, 2]"]);
    sandbox.fails(1, "run model.onnx --inputs more.npz", &["no input `z`"]);
}

#[test]
fn sizes_are_fixed_at_import() {
    let sandbox = sandbox();
    sandbox.succeeds("run model.onnx --weights shape.npz --dim n=10", &["f32[5, 2]"]);
    sandbox.fails(1, "run model.onnx --dim m=10", &["no size `m`", "[n]"]);
}

#[test]
fn a_golden_keeps_what_was_bound() {
    let sandbox = sandbox();
    sandbox.succeeds("check model.onnx --inputs both.npz --dim n=6 --bless", &[]);
    sandbox.succeeds("check model.onnx", &["model.golden.safetensors", "ok"]);
}

#[test]
fn an_initializer_is_overridden_by_a_file_that_names_it() {
    let sandbox = Sandbox::new();
    sandbox.write("add.onnx", model_with_default());
    let x = floats(&[1], &[1.0]);
    let w = floats(&[1], &[5.0]);
    sandbox.save("x.npz", &[("x", x.clone())]);
    sandbox.save("w.npz", &[("w", w.clone())]);
    sandbox.save("both.npz", &[("x", x), ("w", w)]);
    sandbox.succeeds("compile add.onnx -o folded.owa", &[]);
    sandbox.succeeds("compile add.onnx --inputs both.npz -o kept.owa", &[]);
    for (arguments, sum) in [
        ("add.onnx --inputs x.npz", 101.0),
        ("add.onnx --inputs both.npz", 6.0),
        ("add.onnx --inputs x.npz --weights w.npz", 6.0),
        ("kept.owa --inputs both.npz", 6.0),
    ] {
        sandbox.succeeds(&format!("run {arguments} -o y.npy"), &[]);
        assert_eq!(sandbox.load("y.npy")[0].1, floats(&[1], &[sum]), "{arguments}");
    }
    sandbox.fails(1, "run folded.owa --inputs both.npz", &["no input `w`", "ONNX initializer"]);

    for options in ["--inputs both.npz", "--weights w.npz"] {
        sandbox.succeeds(&format!("check add.onnx {options} --bless"), &[]);
        sandbox.succeeds("check add.onnx", &["add.golden.safetensors", "ok"]);
    }
}
