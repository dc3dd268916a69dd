//! `opweld check`, and a user's goldens.

use opweld::{DType, Tensor};
use opweld_cli::compare::Expected;
use opweld_cli::golden::Golden;

use crate::sandbox::{Sandbox, assert_has, floats};

#[test]
fn without_a_golden_the_interpreter_is_the_reference() {
    let sandbox = Sandbox::new();
    sandbox
        .succeeds("check linear.ow", &["random", "against the interpreter", "ok    y", "ok    h"]);
    let target = if cfg!(target_arch = "aarch64") { "cpu:aarch64" } else { "cpu:x86-64-v3" };
    sandbox.succeeds(&format!("check linear.ow --target {target} --backend cranelift"), &[target]);
    sandbox.fails(1, "check linear.ow --backend interp", &["with itself"]);
}

#[test]
fn a_graph_that_rounds_is_measured_from_the_unrounded_result() {
    let sandbox = Sandbox::new();
    let graph = "graph f(x: bf16[9, 64], w: bf16[64, 64]) -> (y) { y = matmul(matmul(x, w), w) }";
    sandbox.write("deep.ow", graph);
    sandbox.succeeds("check deep.ow", &["from the unrounded result"]);
    sandbox.succeeds("check deep.ow --bless", &["ok"]);
}

#[test]
fn a_golden_notices_other_values_until_it_is_blessed_again() {
    let sandbox = Sandbox::new();
    sandbox
        .succeeds("check scale.ow --inputs scale.npz --bless", &["wrote scale.golden.safetensors"]);
    assert_eq!(sandbox.read("scale.fusion"), b"map: mul\n");
    let blessed = sandbox.read("scale.golden.safetensors");
    sandbox.succeeds("check scale.ow --bless", &[]);
    assert_eq!(sandbox.read("scale.golden.safetensors"), blessed);

    sandbox.write("scale.ow", "graph scale(x: f32[..., n]) -> (y) { y = mul(x, 3) }");
    for options in ["", " --backend interp", " --no-fuse"] {
        let report = sandbox.fails(1, &format!("check scale.ow{options}"), &["1 check failed"]);
        assert_has(&report, &["FAIL  y", "5.0e-1", "at [1, 1]: expected 8.0, but found 12.0"]);
    }
    sandbox.succeeds("check scale.ow --bless", &["f32[2, 2]"]);
    sandbox.succeeds("check scale.ow", &["from the opweld interpreter"]);

    sandbox.write("scale.ow", "graph scale(x: f32[..., n]) -> (z) { z = mul(x, 3) }");
    sandbox.fails(1, "check scale.ow", &["expected the outputs [y], but found [z]"]);
}

#[test]
fn no_option_passes_over_a_golden() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("check linear.ow --bless", &[]);
    sandbox.save("w.npy", &[("w", floats(&[2, 1], &[1.0, 10.0]))]);
    let commands = [
        "--dim m=8",
        "--dim m=3",
        "--inputs linear.npz",
        "--weights w.npy",
        "--wrt x",
        "--precision bf32",
        "--precision bf32 --against fp32",
    ]
    .map(|options| format!("check linear.ow {options}"));
    for command in &commands {
        let second = if command.ends_with("fp32") { "cosine" } else { "against the interpreter" };
        sandbox.succeeds(command, &["against linear.golden.safetensors", second]);
    }
    let graph = String::from_utf8(sandbox.read("linear.ow")).unwrap();
    sandbox.write("linear.ow", graph.replace("relu", "neg"));
    for command in &commands {
        assert_has(&sandbox.fails(1, command, &["failed"]), &["FAIL  y"]);
    }
}

#[test]
fn blessing_keeps_values_from_another_source() {
    let sandbox = Sandbox::new();
    let name = "scale.golden.safetensors";
    sandbox.succeeds("check scale.ow --bless", &[]);
    let path = sandbox.path("scale.ow");
    Golden { origin: "PyTorch".into(), ..Golden::read(&path).unwrap() }.write(&path).unwrap();
    let foreign = sandbox.read(name);

    sandbox.write("scale.fusion", "row: softmax\n");
    sandbox.succeeds("check scale.ow --bless", &["kept the values from PyTorch"]);
    assert_eq!(sandbox.read("scale.fusion"), b"map: mul\n");
    sandbox.write("scale.ow", "graph scale(x: f32[..., n]) -> (y) { y = mul(x, 3) }");
    sandbox.fails(1, "check scale.ow --bless", &["1 check failed"]);
    sandbox.fails(1, "check scale.ow --bless --dim n=3", &["from PyTorch", "--replace-values"]);
    sandbox.fails(2, "check scale.ow --replace-values", &["--bless"]);
    assert_eq!(sandbox.read(name), foreign);
    sandbox.succeeds("check scale.ow --bless --replace-values", &["from the opweld interpreter"]);

    sandbox.write(name, "unreadable");
    sandbox.fails(1, "check scale.ow --bless --dim n=3", &["what --bless would replace"]);
    assert_eq!(sandbox.read(name), b"unreadable");
}

#[test]
fn a_golden_notices_another_fusion() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("check scale.ow --bless", &[]);
    sandbox.write("scale.fusion", "row: softmax\n");
    let report = sandbox.fails(1, "check scale.ow", &["1 check failed"]);
    assert_has(&report, &["-row: softmax", "+map: mul"]);
}

#[test]
fn a_golden_of_another_release_only_notes_another_fusion() {
    let sandbox = Sandbox::new();
    let name = "scale.golden.safetensors";
    sandbox.succeeds("check scale.ow --bless", &[]);
    let mut golden = sandbox.read(name);
    let key = br#"fusion_revision\":"#;
    let at = golden.windows(key.len()).position(|bytes| bytes == key).unwrap();
    golden[at + key.len()] = b'1';
    sandbox.write(name, golden);
    sandbox.write("scale.fusion", "row: softmax\n");
    sandbox.succeeds("check scale.ow", &["another release", "--bless", "+map: mul"]);
}

#[test]
fn a_result_that_only_rounding_keeps_from_zero_passes() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "zero.ow",
        "graph f(x: f32[3]) -> (y) { y = sub(cast(cast(x, to=bf16), to=f32), x) }",
    );
    sandbox.succeeds("check zero.ow", &["ok    y"]);
}

#[test]
fn a_golden_keeps_its_weights_and_sizes() {
    let sandbox = Sandbox::new();
    sandbox.save("w.npy", &[("w", floats(&[2, 1], &[1.0, 10.0]))]);
    sandbox.succeeds("check linear.ow --weights w.npy --dim m=5 --bless", &[]);
    sandbox.succeeds("check linear.ow", &["linear.golden.safetensors", "y f32[5, 1]"]);
}

#[test]
fn a_golden_that_cannot_be_read_is_named() {
    let sandbox = Sandbox::new();
    let name = "scale.golden.safetensors";
    sandbox.succeeds("check scale.ow --bless", &[]);
    let mut golden = sandbox.read(name);
    let version = br#"version\":"#;
    let at = golden.windows(version.len()).position(|bytes| bytes == version).unwrap();
    golden[at + version.len()] = b'9';
    sandbox.write(name, golden);
    sandbox.fails(1, "check scale.ow", &[name, "version 1, but found 9"]);

    sandbox.save(name, &[("x", floats(&[], &[0.0]))]);
    sandbox.fails(1, "check scale.ow", &[name, "`opweld.golden`"]);
}

#[test]
fn results_are_judged_by_their_dtype() {
    let nan = f64::NAN;
    let inf = f64::INFINITY;
    let doubles = |values: &[f64]| Tensor::new(&[values.len()], values).unwrap();
    let integer = |value: i64| Tensor::new(&[], &[value]).unwrap();
    for (tensor, found, passes) in [
        (doubles(&[nan, -inf, 1.0]), doubles(&[nan, -inf, 1.000001]), true),
        (doubles(&[nan, 1.0]), doubles(&[nan, 1.001]), false),
        (doubles(&[nan, 1.0]), doubles(&[0.0, 1.0]), false),
        (doubles(&[0.0, 1.0]), doubles(&[nan, 1.0]), false),
        (doubles(&[inf]), doubles(&[-inf]), false),
        (doubles(&[0.0]), doubles(&[-0.0]), true),
        (doubles(&[0.0]), doubles(&[1e-30]), false),
        (doubles(&[1e300]), doubles(&[2e300]), false),
        (doubles(&[1e-300]), doubles(&[2e-300]), false),
        (doubles(&[]), doubles(&[]), true),
        (doubles(&[0.0]), doubles(&[0.0, 0.0]), false),
        (doubles(&[0.0]), Tensor::zeros(DType::F32, &[1]).unwrap(), false),
        (integer(i64::MAX), integer(i64::MAX), true),
        (integer(i64::MAX), integer(i64::MAX - 1), false),
    ] {
        let verdict =
            Expected { name: "y".into(), tensor, tolerance: 1e-5, unrounded: None }.judge(&found);
        assert_eq!(verdict.passed, passes, "{verdict}");
    }
}

#[test]
fn a_failure_names_the_first_kernel_that_departs() {
    let sandbox = Sandbox::new();
    // The interpreter adds in f64, where these partial sums do not overflow.
    sandbox.write(
        "huge.ow",
        "graph f(x: f32[2, 3], w: f32[3, 2]) -> (y) {
            ones = mul(softmax(x), 3)
            sums = matmul(ones, w)
            y = reduce_max(sums, axes=[1])
        }",
    );
    let w = floats(&[3, 2], &[3e38, 1.0, 3e38, 1.0, -3e38, 1.0]);
    sandbox.save("huge.npz", &[("x", floats(&[2, 3], &[0.0; 6])), ("w", w)]);
    let report = sandbox.fails(1, "check huge.ow --inputs huge.npz", &["1 check failed"]);
    let departure =
        ["(contraction_1) is the first to depart", "fuses: ones, sums", "but found inf"];
    assert_has(&report, &departure);
}

#[test]
fn kernels_are_checked_alone_if_the_graph_rounds_or_that_is_asked() {
    let sandbox = Sandbox::new();
    let line = "each alone on the interpreter's values";
    assert!(!sandbox.succeeds("check linear.ow", &[]).contains(line));
    for options in ["--kernels", "--precision bf32", "--precision mxfp8 --no-fuse"] {
        sandbox.succeeds(&format!("check linear.ow {options}"), &[line]);
    }
    sandbox.fails(2, "check linear.ow --kernels --backend interp", &["leave out --kernels"]);

    sandbox.succeeds("check scale.ow --bless", &[]);
    sandbox.write("scale.ow", "graph scale(x: f32[..., n]) -> (y) { y = mul(x, 3) }");
    assert_has(&sandbox.fails(1, "check scale.ow", &[]), &[line, "the reference is out of date"]);
}
