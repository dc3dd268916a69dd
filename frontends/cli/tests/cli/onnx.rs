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

/// `y = Reshape(x: f32[n], shape: i64[2])`
pub fn reshape_model() -> Vec<u8> {
    const FLOAT: u8 = 1;
    const INT64: u8 = 7;
    let vector = |name: &[u8], element, size: Vec<u8>| {
        let tensor_type = [number(1, element), field(2, &field(1, &size))].concat();
        field(11, &[field(1, name), field(2, &field(1, &tensor_type))].concat())
    };
    let node = [field(1, b"x"), field(1, b"shape"), field(2, b"y"), field(4, b"Reshape")];
    let graph = [
        field(1, &node.concat()),
        vector(b"x", FLOAT, field(2, b"n")),
        vector(b"shape", INT64, number(1, 2)),
        field(12, &field(1, b"y")),
    ];
    [field(8, &number(2, 17)), field(7, &graph.concat())].concat()
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.onnx", reshape_model());
    let (x, shape) = (floats(&[6], &[1.0; 6]), Tensor::new(&[2], &[-1i64, 2]).unwrap());
    sandbox.save("shape.npz", &[("shape", shape.clone())]);
    sandbox.save("both.npz", &[("x", x.clone()), ("shape", shape.clone())]);
    sandbox.save("more.npz", &[("x", x.clone()), ("shape", shape), ("z", x)]);
    sandbox
}

#[test]
fn an_input_that_decides_a_shape_is_bound() {
    let sandbox = sandbox();
    sandbox.fails(1, "run model.onnx", &["model.onnx", "pass `shape` with --inputs"]);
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
