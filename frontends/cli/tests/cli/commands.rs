//! Each command doing its job.

use std::path::Path;
use std::{fs, io};

use crate::sandbox::{Sandbox, every_cpu, floats, owned};

#[test]
fn graphs_artifacts_and_the_interpreter_agree() {
    let sandbox = Sandbox::new();
    sandbox
        .succeeds("compile linear.ow -o linear.owa", &["2 ops -> ", "compiled in", "linear.owa"]);
    sandbox.succeeds("compile linear.ow --emit json -o linear.json", &[]);
    let expected =
        owned(&[("y", floats(&[1, 2], &[7.0, 0.0])), ("h", floats(&[1, 2], &[7.0, -5.0]))]);
    for what in [
        "linear.ow",
        "linear.json",
        "linear.owa --threads 3",
        "linear.ow --backend interp",
        "linear.ow --no-fuse --no-cache --precision FP32 --target cpu",
        "linear.ow --backend cranelift",
    ] {
        assert_eq!(
            sandbox.succeeds(&format!("run {what} --inputs linear.npz --out y.npz"), &[]),
            ""
        );
        assert_eq!(sandbox.load("y.npz"), expected, "{what}");
    }
}

#[test]
fn run_summarises_the_outputs() {
    let summary = Sandbox::new().succeeds("run scale.ow --inputs scale.npz", &["2, 4, 6, 8"]);
    assert!(!summary.contains("random"));
}

#[test]
fn random_inputs_are_announced_sized_and_repeatable() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("compile scale.ow -o scale.owa", &[]);
    sandbox.succeeds("run scale.ow", &["seeded random inputs with ... = 8, n = 8", "f32[8, 8]"]);
    sandbox.succeeds("run scale.owa --dim n=3 --out a.npy", &["random", "n = 3"]);
    sandbox.succeeds("run scale.ow --dim n=3 --out b.npy", &["random"]);
    assert_eq!(sandbox.load("a.npy")[0].1.shape(), [8, 3]);
    assert_eq!(sandbox.read("a.npy"), sandbox.read("b.npy"));

    sandbox.write("embed.ow", "graph f(t: f32[2, 4], i: i64[99]) -> (y) { y = gather(t, i) }");
    sandbox.succeeds("run embed.ow", &["f32[99, 4]"]);
}

#[test]
fn weights_become_constants() {
    let sandbox = Sandbox::new();
    sandbox.save("w.npy", &[("w", floats(&[2, 1], &[1.0, 10.0]))]);
    sandbox.save("row.npy", &[("row", floats(&[1, 2], &[3.0, 4.0]))]);
    sandbox.succeeds("compile linear.ow --weights w.npy -o linear.owa", &[]);
    let contents = sandbox.succeeds("inspect linear.owa", &["x: f32[m, 2]", "y: f32[m, 1]"]);
    assert!(!contents.contains("w: "));
    sandbox.succeeds("run linear.owa --inputs row.npy", &["43"]);
}

#[test]
fn one_artifact_serves_several_targets() {
    let sandbox = Sandbox::new();
    let targets = ["for cpu:x86-64-v3", "for cpu:x86-64-v4", "for cpu:aarch64"];
    let compile = "compile scale.ow --target cpu:x86-64-v3 --target cpu:x86-64-v4 \
                   --target cpu:aarch64 -o scale.owa";
    sandbox.succeeds(compile, &targets);
    sandbox.succeeds("inspect scale.owa", &targets);
    sandbox.succeeds("run scale.owa", &[]);
}

#[test]
fn every_stage_can_be_printed() {
    let sandbox = Sandbox::new();
    let mut stages = vec![
        ("ir".to_owned(), "graph linear("),
        ("json".to_owned(), "\"matmul\""),
        ("asm --target cpu:x86-64-v3".to_owned(), "vfmadd"),
        ("asm --target cpu:aarch64 --backend cranelift".to_owned(), "fmla"),
    ];
    for target in every_cpu() {
        stages.extend([
            (format!("fused {target}"), "matmul("),
            (format!("kernel {target}"), "fma"),
            #[cfg(feature = "llvm")]
            (format!("llvm {target}"), "define "),
            (format!("clif {target}"), "function %contraction_0("),
        ]);
    }
    for (stage, sign) in stages {
        let printed = sandbox.succeeds(&format!("compile linear.ow --emit {stage}"), &[sign]);
        sandbox.succeeds(&format!("compile linear.ow --emit {stage} -o stage.txt"), &[]);
        assert_eq!(sandbox.read("stage.txt"), printed.as_bytes());
    }
}

#[test]
fn explain_lists_the_launches() {
    let sandbox = Sandbox::new();
    sandbox.write("chain.ow", "graph f(x: f32[n]) -> (y) {\n h = exp(x)\n y = neg(h)\n}");
    for target in every_cpu() {
        sandbox.succeeds(&format!("explain chain.ow {target}"), &["exp, neg"]);
        let fused = sandbox.json(&format!("explain chain.ow --json {target}"));
        assert_eq!(fused["launches"][0]["ops"], serde_json::json!(["h", "y"]));
        let unfused = sandbox.json(&format!("explain chain.ow --json --no-fuse {target}"));
        assert_eq!(unfused["launches"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn bench_times_calls_and_launches() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("bench linear.ow --seconds 0", &["contraction", "GFLOP/s", "GB/s", "median"]);
    let report = sandbox.json("bench scale.ow --seconds 0.01 --threads 1 --json");
    assert!(report["median_ms"].as_f64().unwrap() > 0.0);
    assert_eq!((&report["threads"], &report["random_inputs"]), (&1.into(), &true.into()));
    assert_eq!(report["launches"][0]["bytes"], 512.0);
    assert_eq!(
        sandbox.json("bench scale.ow --seconds 0 --backend interp --json")["target"],
        "interp"
    );
}

#[test]
fn a_closed_pipe_is_no_error() {
    let sandbox = Sandbox::new();
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = sandbox.command("compile linear.ow --emit asm").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn the_examples_agree_with_their_goldens_or_the_interpreter() {
    let sandbox = Sandbox::new();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    let mut names = Vec::new();
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
    {
        names.push(path.file_name().unwrap().to_str().unwrap().to_owned());
        fs::copy(&path, sandbox.path(&names[names.len() - 1])).unwrap();
    }
    sandbox.succeeds("check scale_norm.ow --backend interp", &["from PyTorch", "grad_gain"]);
    for name in names.iter().filter(|name| name.ends_with(".ow")) {
        sandbox.succeeds(&format!("check {name}"), &["ok"]);
    }
}
