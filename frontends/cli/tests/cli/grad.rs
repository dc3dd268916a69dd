//! `opweld grad`, and `check --wrt`.

use opweld::Tensor;

use crate::onnx::reshape_model;
use crate::sandbox::{Sandbox, every_cpu, floats, owned};

#[test]
fn the_written_graph_runs_in_either_form() {
    let sandbox = Sandbox::new();
    let inputs = [
        ("x", floats(&[1, 2], &[1.0, 2.0])),
        ("w", floats(&[2, 2], &[1.0, -1.0, 3.0, -2.0])),
        ("grad_y", floats(&[1, 2], &[10.0, 10.0])),
        ("grad_h", floats(&[1, 2], &[1.0, 1.0])),
    ];
    sandbox.save("in.npz", &inputs);
    for file in ["back.ow", "back.json"] {
        let added = "inputs [grad_y, grad_h] and outputs [grad_w, grad_x]";
        sandbox.succeeds(&format!("grad linear.ow --wrt w,x -o {file}"), &[file, added]);
        sandbox.succeeds(&format!("run {file} --inputs in.npz --out out.npz"), &[]);
        let expected = [
            ("y", floats(&[1, 2], &[7.0, 0.0])),
            ("h", floats(&[1, 2], &[7.0, -5.0])),
            ("grad_w", floats(&[2, 2], &[11.0, 1.0, 22.0, 2.0])),
            ("grad_x", floats(&[1, 2], &[10.0, 31.0])),
        ];
        let found = sandbox.load("out.npz");
        assert!(found.len() == 4 && owned(&expected).iter().all(|output| found.contains(output)));
    }
}

#[test]
fn an_onnx_model_is_differentiated() {
    let sandbox = Sandbox::new();
    sandbox.write("model.onnx", reshape_model());
    sandbox.save("shape.npz", &[("shape", Tensor::new(&[2], &[-1i64, 2]).unwrap())]);
    sandbox.succeeds("grad model.onnx --wrt x --inputs shape.npz --dim n=6 -o back.ow", &[]);
    sandbox.succeeds("run back.ow", &["grad_x", "f32[6]", "f32[3, 2]"]);
}

#[test]
fn a_bad_request_writes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.fails(1, "grad linear.ow --wrt z -o back.ow", &["no input `z`", "[x, w]"]);
    sandbox.fails(1, "grad linear.ow --wrt x -o back.owa", &["expected an .ow or .json file"]);
    sandbox.fails(1, "grad linear.ow --wrt x -o ./linear.ow", &["is the graph itself"]);
    sandbox.fails(2, "grad linear.ow -o back.ow", &["--wrt"]);
    sandbox.fails(2, "grad linear.ow --wrt x --dim m=1 --dim m=2 -o back.ow", &["`m` twice"]);
}

#[test]
fn a_golden_with_gradients_notices_a_changed_gradient() {
    let sandbox = Sandbox::new();
    let graph = |slope: u8| {
        format!(
            "function f(x) -> (y) {{ y = round(x) }} gradient {{ grad_x = mul(grad_y, {slope}) }}
             graph g(x: f32[n]) -> (y) {{ y = f(x) }}"
        )
    };
    sandbox.write("own.ow", graph(2));
    sandbox.succeeds("check own.ow --wrt x --bless", &["grad_x"]);
    sandbox.succeeds("check own.ow", &["own.golden.safetensors", "grad_x"]);
    sandbox.write("own.ow", graph(3));
    sandbox.fails(1, "check own.ow", &["1 check failed"]);
}

#[test]
fn a_chain_of_pads_does_not_compound_its_code() {
    let sandbox = Sandbox::new();
    let padded = |x: &str| format!("pad({x}, pads=[[1, 1], [1, 1], [1, 1]], mode=reflect)");
    let y = padded(&padded(&padded("x")));
    sandbox.write("pads.ow", format!("graph g(x: f32[a, b, c]) -> (y) {{ y = {y} }}"));
    sandbox.succeeds("grad pads.ow --wrt x -o back.ow", &[]);
    for target in every_cpu() {
        let command = format!("compile back.ow -o back.owa --backend cranelift {target}");
        sandbox.succeeds(&command, &["4 launches"]);
    }
    sandbox.succeeds("check back.ow", &[]);
}
