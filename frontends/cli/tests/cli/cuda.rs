//! The command with a CUDA target, on the stand-in driver and without one.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use opweld::Target;
use opweld_stand_in::{Model, equip};

use crate::sandbox::{Sandbox, assert_has, floats, owned};

/// The exit status, and all that it printed.
fn on_gpus(sandbox: &Sandbox, models: &[Model], arguments: &str) -> (Option<i32>, String) {
    let output = equip(&mut sandbox.command(arguments), models).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn an_artifact_runs_on_a_later_gpu() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("compile linear.ow --target cuda:sm_80 -o linear.owa", &["for cuda:sm_80"]);
    let (status, text) =
        on_gpus(&sandbox, &[Model::new(90)], "run linear.owa --inputs linear.npz --out y.npz");
    assert_eq!(status, Some(0), "{text}");
    let expected = [("y", floats(&[1, 2], &[7.0, 0.0])), ("h", floats(&[1, 2], &[7.0, -5.0]))];
    let found = sandbox.load("y.npz");
    assert!(owned(&expected).iter().all(|output| found.contains(output)), "{found:?}");
}

#[test]
fn an_artifact_for_several_targets_takes_the_best_that_is_there() {
    let sandbox = Sandbox::new();
    sandbox.succeeds(
        "compile scale.ow --target cuda:sm_89 --target cpu --target cuda:sm_100 -o scale.owa",
        &[],
    );
    for (capability, target) in [(120, "cuda:sm_100"), (90, "cuda:sm_89"), (80, "cpu:")] {
        let (status, text) =
            on_gpus(&sandbox, &[Model::new(capability)], "bench scale.owa --seconds 0.01 --json");
        assert_eq!(status, Some(0), "{text}");
        assert_has(&text, &[target, "\"kind\": \"map\""]);
    }
}

#[test]
fn a_gpu_that_cannot_serve_says_what_to_do() {
    let sandbox = Sandbox::new();
    for (models, expected) in [
        (vec![], ["no GPU cuda:0", "CUDA_VISIBLE_DEVICES"]),
        (vec![Model::new(80)], ["is sm_80, but the artifact needs sm_90", "an earlier target"]),
        (vec![Model::new(75)], ["is sm_75", "a CPU target"]),
        (vec![Model { ptx_version: 78, ..Model::new(90) }], ["too old", "CUDA 12.8"]),
        (vec![Model { memory: 4096, ..Model::new(90) }], ["bytes on cuda:0", "smaller inputs"]),
    ] {
        let (status, text) =
            on_gpus(&sandbox, &models, "run scale.ow --target cuda:sm_90 --dim n=4096");
        assert_eq!(status, Some(1), "{text}");
        assert_has(&text, &expected);
    }
}

#[test]
fn ptx_is_one_module_for_a_cuda_target() {
    let sandbox = Sandbox::new();
    for target in Target::CUDA {
        let ptx = sandbox.succeeds(&format!("compile scale.ow --target {target} --emit ptx"), &[]);
        let count = |text: &str| ptx.matches(text).count();
        assert_eq!(count(&format!(".target {}\n", &target.to_string()["cuda:".len()..])), 1);
        assert_eq!([".version", ".entry", ".reqntid"].map(count), [1, 2, 2]);
    }
    sandbox.fails(1, "compile scale.ow --emit ptx", &["expected a CUDA target", "cuda:sm_90"]);
    sandbox.fails(
        1,
        "compile scale.ow --target cuda:sm_90 --backend cranelift -o scale.owa",
        &["only LLVM"],
    );
}

#[test]
fn explain_reads_the_report_of_ptxas() {
    let sandbox = Sandbox::new();
    let explain = |ptxas: &str| {
        let mut command = sandbox.command("explain scale.ow --target cuda:sm_90 --json");
        let output = command.env("OPWELD_PTXAS", sandbox.path(ptxas)).output().unwrap();
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["launches"][0]["gpu_kernels"][0].clone()
    };
    let plain = serde_json::json!({"name": "map_0", "threads": 256, "shared_bytes": 0});
    assert_eq!(explain("missing"), plain);

    sandbox.write(
        "ptxas",
        "#!/bin/sh\ncat >&2 <<END\nptxas info : Compiling entry function 'map_0' for 'sm_90'\n\
         16 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads\n\
         ptxas info : Used 37 registers, used 0 barriers\nEND\n",
    );
    fs::set_permissions(sandbox.path("ptxas"), fs::Permissions::from_mode(0o755)).unwrap();
    let kernel = explain("ptxas");
    assert_eq!((&kernel["registers"], &kernel["spilled_bytes"]), (&37.into(), &12.into()));
}

#[test]
fn kernels_are_tuned_on_the_gpu() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "layer.ow",
        "graph layer(x: f32[20, 70], w: f32[70, 24]) -> (y) { y = matmul(x, w) }",
    );
    let tuned = "check layer.ow --target cuda:sm_90 --tune --tune-seconds 1000";
    let (status, text) = on_gpus(&sandbox, &[Model::new(90)], tuned);
    assert_eq!(status, Some(0), "{text}");
    assert_has(&text, &["tuning: kernel 0 of 1"]);
}
