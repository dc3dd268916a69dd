//! Tensor files of every kind, and files that are wrong.

use std::fs;
use std::io::{Cursor, Write};

use opweld::{DType, Tensor};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::sandbox::{Sandbox, floats};

/// An array as NumPy lays it out.
fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let fields =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{fields:<117}\n").as_bytes(), data].concat()
}

#[test]
fn every_dtype_and_rank_passes_through_every_format() {
    use DType::*;
    let sandbox = Sandbox::new();
    for dtype in [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64] {
        sandbox.write("copy.ow", format!("graph copy(x: {dtype}[...]) -> (y = x) {{}}"));
        let formats =
            if dtype == BF16 { &["safetensors"][..] } else { &["safetensors", "npz", "npy"] };
        for (format, shape) in itertools::iproduct!(formats, [&[][..], &[2, 0], &[3, 1]]) {
            let values = &[1.0, 0.0, 100.0][..shape.iter().product()];
            let x = Tensor::from_f64(dtype, shape, values).unwrap();
            sandbox.save(&format!("x.{format}"), &[("x", x.clone())]);
            let run = format!("run copy.ow --backend interp --inputs x.{format} --out y.{format}");
            sandbox.succeeds(&run, &[]);
            assert_eq!(sandbox.load(&format!("y.{format}")), [("y".into(), x)]);
        }
    }
}

#[test]
fn arrays_may_be_compressed_big_endian_and_in_fortran_order() {
    let sandbox = Sandbox::new();
    let columns = [1f32, 4.0, 2.0, 5.0, 3.0, 6.0].map(f32::to_be_bytes).concat();
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let deflated = SimpleFileOptions::default().compression_method(CompressionMethod::Deflated);
    archive.start_file("x.npy", deflated).unwrap();
    archive.write_all(&npy(">f4", "True", "(2, 3)", &columns)).unwrap();
    sandbox.write("x.npz", archive.finish().unwrap().into_inner());
    sandbox.succeeds("run scale.ow --inputs x.npz --out y.npy", &[]);
    assert_eq!(sandbox.load("y.npy")[0].1, floats(&[2, 3], &[2.0, 4.0, 6.0, 8.0, 10.0, 12.0]));
}

#[test]
fn outputs_may_replace_the_inputs() {
    let sandbox = Sandbox::new();
    sandbox.save("t.safetensors", &[("x", floats(&[1], &[4.0]))]);
    sandbox.succeeds("run scale.ow --inputs t.safetensors --out t.safetensors", &[]);
    assert_eq!(sandbox.load("t.safetensors"), [("y".into(), floats(&[1], &[8.0]))]);
}

#[test]
fn inputs_that_do_not_fit_are_named() {
    let sandbox = Sandbox::new();
    let x = ("x", floats(&[1, 2], &[0.0; 2]));
    let w = ("w", floats(&[2, 1], &[0.0; 2]));
    let zeros = |name, dtype, shape: &[usize]| (name, Tensor::zeros(dtype, shape).unwrap());
    for (tensors, expected) in [
        (vec![zeros("x", DType::F64, &[1, 2]), w.clone()], ["`x`", "f32[m, 2]", "f64[1, 2]"]),
        (vec![zeros("x", DType::F32, &[1, 3]), w.clone()], ["`x`", "f32[m, 2]", "f32[1, 3]"]),
        (vec![zeros("x", DType::F32, &[2]), w.clone()], ["`x`", "f32[m, 2]", "f32[2]"]),
        (vec![zeros("z", DType::F32, &[1, 2]), w], ["no input `z`", "[x, w]", "bad.npz"]),
        (vec![x.clone()], ["`w` is missing", "[x, w]", "bad.npz"]),
    ] {
        sandbox.save("bad.npz", &tensors);
        sandbox.fails(1, "run linear.ow --inputs bad.npz --out y.npz", &expected);
    }
    sandbox.save("x.npy", &[x]);
    sandbox.fails(1, "run linear.ow --inputs x.npy", &["[x, w]", "one array"]);
}

#[test]
fn a_call_that_fails_writes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("pick.ow", "graph f(t: f32[2], i: i64[]) -> (y) { y = gather(t, i) }");
    let index = Tensor::new(&[], &[2i64]).unwrap();
    sandbox.save("pick.npz", &[("t", floats(&[2], &[0.0; 2])), ("i", index)]);
    sandbox.fails(1, "run pick.ow --inputs pick.npz --out y.npz", &["`y`", "out of range"]);
}

#[test]
fn malformed_files_of_every_kind_are_named() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("compile scale.ow -o scale.owa", &[]);
    sandbox.succeeds("compile scale.ow --emit json -o scale.json", &[]);
    sandbox.write("scale.onnx", crate::onnx::reshape_model());
    for format in ["npy", "safetensors"] {
        sandbox.save(&format!("scale.{format}"), &[("x", floats(&[64], &[1.0; 64]))]);
    }
    for (command, formats) in [
        ("run", &["ow", "json", "onnx", "owa"][..]),
        ("inspect", &["owa"]),
        ("run scale.ow --out y.npz --inputs", &["npy", "npz", "safetensors"]),
    ] {
        for format in formats {
            let whole = sandbox.read(&format!("scale.{format}"));
            let name = format!("bad.{format}");
            let fails = || sandbox.fails(1, &format!("{command} {name}"), &[&name]);
            fails();
            let cut = [0, 7, whole.len() / 2, whole.len() - 3].map(|len| &whole[..len]);
            for contents in cut.into_iter().chain([&[0xff; 99][..]]) {
                sandbox.write(&name, contents);
                fails();
            }
            fs::remove_file(sandbox.path(&name)).unwrap();
            fs::create_dir(sandbox.path(&name)).unwrap();
            fails();
            fs::remove_dir(sandbox.path(&name)).unwrap();
        }
    }
    sandbox.fails(1, "run scale.txt", &["expected a graph", "scale.txt"]);
    sandbox.fails(1, "run scale.ow --inputs x.csv", &[".safetensors", "x.csv"]);
}

#[test]
fn arrays_that_cannot_be_read_say_why() {
    let sandbox = Sandbox::new();
    for (array, expected) in [
        (npy("<c8", "False", "(1,)", &[0; 8]), "found '<c8'"),
        (npy("<f4", "False", "(3,)", &[0; 8]), "expected 12 bytes of data for f32[3], but found 8"),
        (npy("<f4", "False", "(1099511627776,)", &[0; 8]), "but found 8"),
    ] {
        sandbox.write("x.npy", array);
        sandbox.fails(1, "run scale.ow --inputs x.npy", &["x.npy", expected]);
    }

    let mut archive = sandbox.read("scale.npz");
    let last = archive.windows(4).position(|bytes| bytes == 4f32.to_le_bytes()).unwrap();
    archive[last] ^= 1;
    sandbox.write("scale.npz", archive);
    sandbox.fails(1, "run scale.ow --inputs scale.npz", &["array `x`", "checksum"]);
}

#[test]
fn an_error_in_the_text_shows_its_line() {
    let sandbox = Sandbox::new();
    sandbox.write("typo.ow", "graph f(x: f32[n]) -> (y) {\n  y = sofmax(x)\n}");
    sandbox.fails(1, "run typo.ow", &["typo.ow:2:7", "did you mean `softmax`", "y = sofmax(x)"]);
}

#[test]
fn outputs_that_cannot_be_written_are_named() {
    let sandbox = Sandbox::new();
    sandbox.write("brain.ow", "graph f(x: f32[n]) -> (y) { y = cast(x, to=bf16) }");
    for (arguments, expected) in [
        ("run scale.ow --out nowhere/y.npz", "cannot write nowhere/y.npz"),
        ("compile scale.ow -o nowhere/a.owa", "cannot write nowhere/a.owa"),
        ("compile scale.ow --emit ir -o nowhere/a.ow", "cannot write nowhere/a.ow"),
        ("compile scale.ow -o scale.ow", "expected an .owa file"),
        ("run scale.ow --out y.csv", "found y.csv"),
        ("run linear.ow --out y.npy", "found [y, h]"),
        ("run brain.ow --out y.npz", "found bf16"),
    ] {
        sandbox.fails(1, arguments, &[expected]);
    }
}

#[test]
fn a_file_that_is_written_over_keeps_its_mode() {
    let sandbox = Sandbox::new();
    for (name, command) in [
        ("out.owa", "compile scale.ow -o out.owa"),
        ("out.json", "compile scale.ow --emit json -o out.json"),
        ("out.npz", "run scale.ow -o out.npz"),
        ("out.html", "explain scale.ow --html out.html"),
        ("out.ow", "grad scale.ow --wrt x -o out.ow"),
        ("plan.json", "run scale.ow --save-plan plan.json"),
        ("scale.golden.safetensors", "check scale.ow --bless"),
    ] {
        sandbox.succeeds(command, &[]);
        assert_eq!(sandbox.mode(name), sandbox.mode("scale.ow"), "a new {name}");
        for mode in [0o600, 0o664] {
            sandbox.set_mode(name, mode);
            sandbox.succeeds(command, &[]);
            assert_eq!(sandbox.mode(name), mode, "{name}");
        }
    }
}

#[test]
fn tensors_outlive_their_file() {
    let sandbox = Sandbox::new();
    let x = floats(&[2], &[1.0, 2.0]);
    sandbox.save("x.safetensors", &[("x", x.clone())]);
    let loaded = sandbox.load("x.safetensors");
    sandbox.write("x.safetensors", []);
    assert_eq!(loaded, [("x".into(), x)]);
}
