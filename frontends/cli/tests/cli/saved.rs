//! Files as people save, clone and mistype them.

use std::fs;
use std::os::unix::fs::symlink;

use opweld::{DType, Tensor};

use crate::sandbox::{Sandbox, assert_has, floats};

#[test]
fn text_may_be_saved_in_any_usual_way() {
    let sandbox = Sandbox::new();
    let text =
        "# Größe\ngraph 倍(größe: f32[लंबाई]) -> (résultat) {\n  résultat = mul(größe, 2)\n}\n";
    sandbox.write("clean.ow", text);
    sandbox.save("in.npz", &[("größe", floats(&[2], &[1.0, 3.0]))]);
    let json = sandbox.succeeds("compile clean.ow --emit json", &[]);
    for (extension, text) in [("ow", text), ("json", &json)] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n").replace("  ", "\t"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.into(), windows.into_bytes(), utf16] {
            let name = format!("my graph.{extension}");
            let out = "my outputs.npz";
            sandbox.write(&name, bytes);
            let mut run = sandbox.command("run --inputs in.npz --out");
            assert!(run.args([out, &name]).output().unwrap().status.success(), "{name}");
            assert_eq!(sandbox.load(out), [("résultat".into(), floats(&[2], &[2.0, 6.0]))]);
            fs::remove_file(sandbox.path(out)).unwrap();
        }
    }
    sandbox.write("latin.ow", b"graph f(gr\xf6\xdfe: f32[]) -> (y = gr\xf6\xdfe) {}");
    sandbox.fails(1, "run latin.ow", &["latin.ow", "save it as UTF-8"]);
}

#[test]
fn a_slip_in_an_edited_plan_is_named_with_its_line() {
    let sandbox = Sandbox::new();
    for (entries, expected) in [
        (r#""ops": {"h": "fp32", "h": "fp8"}"#, "`h` is listed twice"),
        (r#""kinds": {"matmul": "fp8", "matmul": "fp32"}"#, "`matmul` is listed twice"),
        (r#""ops": {"h": "fp8"}, "ops": {}"#, "duplicate field `ops`"),
        (r#""default": null"#, "expected a string"),
    ] {
        sandbox.write("plan.json", format!("{{\n\"version\": 1,\n{entries}}}"));
        sandbox.fails(1, "run linear.ow --plan plan.json", &[expected, "at line 3"]);
    }
    sandbox.write("plan.json", r#"{"version": 1, "kinds": {"matmul": "fp8", "matmul": "fp8"}}"#);
    sandbox.succeeds("explain linear.ow --plan plan.json", &["fp8"]);
    sandbox.write("plan.json", r#"{"version": "1"}"#);
    sandbox.fails(1, "run linear.ow --plan plan.json", &[r#""version": 1, but found "1""#]);
}

#[test]
fn a_newer_file_is_refused_by_its_version_whatever_else_it_holds() {
    let sandbox = Sandbox::new();
    sandbox.write("new.json", r#"{"version": 2, "regions": []}"#);
    for command in ["run new.json", "run linear.ow --plan new.json"] {
        sandbox.fails(1, command, &["expected version 1, but found 2"]);
    }
}

#[test]
fn a_git_lfs_pointer_is_named_as_one() {
    let sandbox = Sandbox::new();
    let pointer =
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 9\n", 1);
    for (command, formats) in [
        ("run", &["onnx", "owa", "json"][..]),
        ("run scale.ow --weights", &["safetensors", "npz", "npy"]),
    ] {
        for name in formats.iter().map(|format| format!("large.{format}")) {
            sandbox.write(&name, &pointer);
            sandbox.fails(1, &format!("{command} {name}"), &[&name, "Git LFS pointer", "lfs pull"]);
        }
    }
}

#[test]
fn a_link_is_known_by_its_own_name() {
    let sandbox = Sandbox::new();
    sandbox.write("0123abcd", crate::onnx::reshape_model());
    symlink("0123abcd", sandbox.path("model.onnx")).unwrap();
    sandbox.save("shape.npz", &[("shape", Tensor::new(&[2], &[-1i64, 2]).unwrap())]);
    sandbox.succeeds("run model.onnx --weights shape.npz", &["f32[4, 2]"]);
}

#[test]
fn data_of_another_width_is_told_how_to_convert() {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", &[("x", Tensor::zeros(DType::F64, &[1, 2]).unwrap())]);
    for command in ["run scale.ow --inputs x.npy", "run linear.ow --weights x.npy"] {
        sandbox.fails(1, command, &["found f64[1, 2]", "`.astype(np.float32)`"]);
    }
}

#[test]
fn a_misspelling_gets_a_suggestion() {
    let sandbox = Sandbox::new();
    let text = "graph f(tokens: f32[n]) -> (y) { y = softmax(pad(tokens, pads=[[1, 1]], mode=reflect), axis=0) }";
    sandbox.write("f.ow", text);
    let json = sandbox.succeeds("compile f.ow --emit json", &[]);
    for (right, wrong) in [
        ("softmax", "sofmax"),
        ("softmax", "SOFTMAX"),
        ("axis", "axes"),
        ("reflect", "reflected"),
        ("tokens", "token"),
    ] {
        for (name, text) in [("typo.ow", text), ("typo.json", &json)] {
            let (before, after) = text.rsplit_once(right).unwrap();
            sandbox.write(name, [before, wrong, after].concat());
            sandbox.fails(1, &format!("run {name}"), &[&format!("did you mean `{right}`")]);
        }
    }
    sandbox.save("in.npz", &[("token", floats(&[1], &[0.0]))]);
    sandbox.fails(1, "run f.ow --inputs in.npz", &["did you mean `tokens`"]);
}

#[test]
fn a_name_stays_text() {
    const NAME: &str = "../<script>'\"; } */ .entry Zq\n%d {x}";
    let sandbox = Sandbox::new();
    let name = serde_json::json!(NAME);
    let output = serde_json::json!(format!("{NAME}2"));
    let graph =
        format!("graph {name}({name}: f32[{name}]) -> ({output}) {{ {output} = softmax({name}) }}");
    sandbox.write("odd.ow", graph);
    sandbox.save("in.npz", &[(NAME, floats(&[2], &[1.0, 1.0]))]);
    sandbox.succeeds("compile odd.ow -o odd.owa", &[]);
    for out in ["out.npz", "out.safetensors"] {
        sandbox.succeeds(&format!("run odd.owa --inputs in.npz --out {out}"), &[]);
        assert_eq!(sandbox.load(out), [(format!("{NAME}2"), floats(&[2], &[0.5, 0.5]))]);
    }

    // Kernels are named by their kind and number, so no name reaches the code or the cache.
    let with_llvm =
        ["llvm", "ptx --target cuda:sm_80"].into_iter().filter(|_| cfg!(feature = "llvm"));
    for stage in with_llvm.chain(["asm", "clif"]) {
        let code = sandbox.succeeds(&format!("compile odd.ow --emit {stage}"), &[]);
        assert!(!code.contains("Zq"), "{stage}");
    }
    sandbox.succeeds("explain odd.ow --html odd.html", &[]);
    let page = String::from_utf8(sandbox.read("odd.html")).unwrap();
    assert_has(&page, &["../&lt;script&gt;'&quot;;"]);
    assert!(!page.contains("<script"));
}

#[test]
fn a_golden_of_version_1_still_checks() {
    let sandbox = Sandbox::new();
    for name in ["version_1.ow", "version_1.golden.safetensors", "version_1.fusion"] {
        let stored = format!("{}/../../compiler/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        sandbox.write(name, std::fs::read(stored).unwrap());
    }
    sandbox.succeeds("check version_1.ow", &["against version_1.golden.safetensors", "ok    y"]);
}
