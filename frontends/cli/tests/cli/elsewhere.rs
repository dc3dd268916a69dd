//! Outputs that were made elsewhere, intermediates, and what the command says of its own work.

use std::fs;

use crate::sandbox::{Sandbox, assert_has, floats};

#[test]
fn graphs_and_artifacts_are_checked_against_a_file() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("compile linear.ow -o linear.owa", &[]);
    sandbox.save("right.npz", &[("h", floats(&[1, 2], &[7.0, -5.0]))]);
    sandbox.save("near.npz", &[("y", floats(&[1, 2], &[7.01, 0.0]))]);
    sandbox.save("other.npz", &[("z", floats(&[1], &[0.0]))]);
    for file in ["linear.ow", "linear.owa"] {
        let check = format!("check {file} --inputs linear.npz --expect");
        sandbox.succeeds(&format!("{check} right.npz"), &["ok    h", "y is not in the file"]);
        assert_has(
            &sandbox.fails(1, &format!("{check} near.npz"), &["1 check failed"]),
            &["FAIL  y"],
        );
        sandbox.succeeds(&format!("{check} near.npz --tolerance 1e-2"), &["ok    y"]);
        sandbox.fails(1, &format!("{check} other.npz"), &["has `z`", "[y, h]"]);
    }
    sandbox.fails(1, "check linear.owa", &["--expect"]);
    sandbox.fails(2, "check linear.owa --expect right.npz", &["--inputs"]);
}

/// A `TensorProto` of f32, with no name: its `dims`, `data_type` and `raw_data`.
fn tensor_proto(shape: [u8; 2], values: &[f32]) -> Vec<u8> {
    let header = [8, shape[0], 8, shape[1], 16, 1, 74, 4 * values.len() as u8];
    header.into_iter().chain(values.iter().flat_map(|value| value.to_le_bytes())).collect()
}

#[test]
fn test_data_goes_by_position() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("set")).unwrap();
    sandbox.write("set/input_0.pb", tensor_proto([1, 2], &[1.0, 2.0]));
    sandbox.write("set/input_1.pb", tensor_proto([2, 1], &[3.0, -4.0]));
    sandbox.write("set/output_0.pb", tensor_proto([1, 1], &[0.0]));
    sandbox.write("set/output_1.pb", tensor_proto([1, 1], &[-5.0]));
    sandbox.succeeds("check linear.ow --inputs set/", &["ok    y", "ok    h"]);
    sandbox.succeeds("run linear.ow --inputs set", &["-5"]);
    sandbox.write("set/output_1.pb", tensor_proto([1, 1], &[5.0]));
    sandbox.fails(1, "check linear.ow --inputs set", &["1 check failed"]);
    sandbox.write("set/input_1.pb", [10]);
    sandbox.fails(1, "check linear.ow --inputs set", &["input_1.pb"]);
}

#[test]
fn an_intermediate_is_kept_by_name() {
    let sandbox = Sandbox::new();
    sandbox.write("g.ow", "graph g(x: f32[2, 2]) -> (y) { inner = add(x, 1) y = neg(inner) }");
    sandbox.succeeds("run g.ow --inputs scale.npz --keep inner --keep y --out all.npz", &[]);
    assert_eq!(
        sandbox.load("all.npz")[1],
        ("inner".into(), floats(&[2, 2], &[2.0, 3.0, 4.0, 5.0]))
    );
    sandbox.fails(1, "run g.ow --keep iner", &["did you mean `inner`"]);
}

#[test]
fn bench_finds_sizes_that_fit_and_adds_up_by_kind() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "decoder.ow",
        "graph g(x: f32[new, 16], past: f32[old, depth], attention_mask: bool[total]) -> (y, present) {
           present = concat(reshape(past, shape=[old, 16]), x, axis=0)
           y = attention(x, present, present, attention_mask)
         }",
    );
    sandbox.succeeds("bench decoder.ow --seconds 0.01", &["depth = 16, total = 16", "launches"]);
    let report = sandbox.json("bench decoder.ow --seconds 0.01 --json");
    let kinds = report["kinds"].as_array().unwrap().iter();
    let counted: u64 = kinds.map(|kind| kind["launches"].as_u64().unwrap()).sum();
    assert_eq!(counted as usize, report["launches"].as_array().unwrap().len());
}

#[test]
fn the_command_helps() {
    let sandbox = Sandbox::new();
    assert_has(
        &sandbox.exits(0, "compile linear.ow -o a.owa -v").1,
        &["read", "fuse", "generate code"],
    );
    sandbox.succeeds("completions bash", &["--precision", "complete -F"]);
    for policy in ["bf16", "matmul=BF16"] {
        sandbox.fails(2, &format!("run linear.ow --precision {policy}"), &["spelt `bf32`"]);
    }
}
