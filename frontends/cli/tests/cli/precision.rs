//! Policies, plans, and the comparison with fp32.

use crate::sandbox::{Sandbox, assert_has, every_cpu, floats};

/// In bf16, 257 is 256.
fn tipping() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("pick.ow", "graph pick(x: f32[m, 2], w: f32[2, 2]) -> (y) { y = matmul(x, w) }");
    let x = floats(&[2, 2], &[257.0, 256.0, 1.0, 2.0]);
    let w = floats(&[2, 2], &[1.0, 0.0, 0.0, 1.0]);
    sandbox.save("pick.npz", &[("x", x), ("w", w)]);
    sandbox
}

#[test]
fn every_way_to_set_a_policy_reaches_every_back_end() {
    let sandbox = tipping();
    sandbox.write("plan.json", "\u{feff}{\r\n\"version\": 1, \"ops\": {\"y\": \"bf32\"}}");
    let cases = [
        ("--precision BF32", 256.0),
        ("--precision matmul=bf32 --backend interp", 256.0),
        ("--precision fp8 --precision op:y=bf32 --backend cranelift", 256.0),
        ("--plan plan.json --no-fuse", 256.0),
        ("--plan plan.json --precision op:y=tf32", 257.0),
        ("--precision attention=bf32", 257.0),
    ];
    for (options, first) in cases {
        sandbox.succeeds(&format!("run pick.ow --inputs pick.npz -o y.npy {options}"), &[]);
        assert_eq!(
            sandbox.load("y.npy")[0].1,
            floats(&[2, 2], &[first, 256.0, 1.0, 2.0]),
            "{options}"
        );
    }
    for target in every_cpu() {
        let report = sandbox.json(&format!("explain pick.ow --json --precision mxfp8 {target}"));
        assert_eq!(report["contractions"][0]["precision"], "mxfp8");
    }
    sandbox.fails(
        1,
        "run pick.ow --precision op:z=fp8 --save-plan new.json",
        &["named `z`", "[y]"],
    );
    sandbox.fails(1, "run pick.ow --plan pick.ow", &["pick.ow", "not a precision plan"]);
}

#[test]
fn the_comparison_with_fp32_gives_each_measure() {
    let sandbox = tipping();
    let command = "check pick.ow --inputs pick.npz --precision bf32 --against fp32";
    // 1 / |(257, 256, 1, 2)|, and half of the divergence of (1/2, 1/2) from softmax(1, 0).
    sandbox.succeeds(
        command,
        &[
            "1 in bf32",
            "relative error 2.8e-3",
            "worst 0.999998",
            "agreement 50.0%",
            "divergence 5.5e-2",
        ],
    );
    sandbox.succeeds(&format!("{command} --tolerance 3e-3"), &["ok"]);
    assert_has(
        &sandbox.fails(1, &format!("{command} --tolerance 2e-3"), &["1 check failed"]),
        &["FAIL"],
    );
    sandbox.succeeds(
        "check pick.ow --precision mxfp8 --dim m=40",
        &["against the interpreter", "from the unrounded result"],
    );
}

#[test]
fn a_golden_keeps_an_ops_own_policy_and_its_codes() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "layer.ow",
        "graph layer(x: f32[m, 70], w: f32[70, 9]) -> (q, s, y) {
           h = rms_norm(x)
           q, s = quantize(h, format=mxfp8)
           y = matmul(h, w, precision=mxfp8)
         }",
    );
    sandbox.succeeds("check layer.ow --bless", &["wrote"]);
    sandbox.succeeds("check layer.ow --backend cranelift", &["layer.golden.safetensors"]);
    sandbox.fails(1, "run layer.ow -o out.npz", &["f8e4m3", ".safetensors"]);
}

#[test]
fn a_plan_that_is_found_is_saved_explained_and_reused() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "layer.ow",
        "graph layer(x: f32[1, 2560], w: f32[2560, 2560]) -> (y) { y = matmul(x, w) }",
    );
    let noise =
        |count: usize| (0..count).map(|place| ((place * place) as f32).sin()).collect::<Vec<_>>();
    sandbox.save("w.npz", &[("w", floats(&[2560, 2560], &noise(2560 * 2560)))]);
    sandbox.save("x.npz", &[("x", floats(&[1, 2560], &noise(2560)))]);
    sandbox.save("nan.npz", &[("x", floats(&[1, 2560], &[f32::NAN; 2560]))]);
    let auto = "compile layer.ow --weights w.npz --precision auto --tolerance 1e-2";
    let (_, stderr) =
        sandbox.exits(0, &format!("{auto} --inputs x.npz -o found.owa --save-plan plan.json"));
    assert_has(&stderr, &["choosing precision: run 1 of", "1 in bf32"]);
    sandbox.succeeds("compile layer.ow --weights w.npz --plan plan.json -o reused.owa", &[]);
    assert!(sandbox.read("found.owa") == sandbox.read("reused.owa"));
    sandbox.succeeds(
        "explain layer.ow --weights w.npz --plan plan.json",
        &["contraction (bf32)", "error alone", "whole program"],
    );
    sandbox.fails(
        1,
        &format!("{auto} --inputs nan.npz -o no.owa"),
        &["has a NaN", "calibrate on inputs that give none"],
    );
}
