//! The places where a model keeps its tensors.

use std::fs;

use bytes::Bytes;
use opweld_ir::{Graph, Op};
use opweld_onnx::{Options, from_bytes, load};
use prost::Message;

use crate::notation::{assert_gives, model};
use crate::proto::{Entry, Tensor};

/// A model that returns `weight`, which it also lists as an input.
fn returning(weight: Tensor) -> Vec<u8> {
    let mut model = model(18, "w: f32[2]; y = Identity w");
    let weight = Tensor { name: "w".into(), dims: vec![2], ..weight };
    model.graph.as_mut().unwrap().initializer.push(weight);
    model.encode_to_vec()
}

fn of_type(data_type: i32) -> Tensor {
    Tensor { data_type, ..Default::default() }
}

#[test]
fn every_data_field_is_read() {
    let cases = [
        (Tensor { float_data: vec![1.5, -2.0], ..of_type(1) }, "f32[2] 1.5 -2"),
        (Tensor { double_data: vec![1.5, -2.0], ..of_type(11) }, "f64[2] 1.5 -2"),
        (Tensor { int32_data: vec![-128, 7], ..of_type(3) }, "i8[2] -128 7"),
        (Tensor { int32_data: vec![65535, 7], ..of_type(4) }, "u16[2] 65535 7"),
        (Tensor { int32_data: vec![1, 0], ..of_type(9) }, "bool[2] 1 0"),
        (Tensor { int32_data: vec![0x3e00, 0xc000], ..of_type(10) }, "f16[2] 1.5 -2"),
        (Tensor { int32_data: vec![0x3fc0, 0xc000], ..of_type(16) }, "bf16[2] 1.5 -2"),
        (Tensor { int64_data: vec![-5, 7], ..of_type(7) }, "i64[2] -5 7"),
        (Tensor { uint64_data: vec![4_000_000_000, 7], ..of_type(12) }, "u32[2] 4e9 7"),
        (Tensor { uint64_data: vec![8_000_000_000, 7], ..of_type(13) }, "u64[2] 8e9 7"),
        (Tensor { raw_data: vec![1, 1, 255, 255].into(), ..of_type(5) }, "i16[2] 257 -1"),
    ];
    for (weight, expected) in cases {
        assert_gives(
            &from_bytes(returning(weight), &Options::default()).unwrap(),
            &[],
            expected,
            expected,
        );
    }
    let short = returning(Tensor { float_data: vec![1.0], ..of_type(1) });
    assert_eq!(
        from_bytes(short, &Options::default()).unwrap_err().to_string(),
        "tensor `w`: a tensor of type f32[2] takes 8 bytes, but found 4"
    );
}

#[test]
fn raw_data_is_not_copied() {
    let bytes = Bytes::from(returning(Tensor { raw_data: vec![1; 8].into(), ..of_type(1) }));
    let graph = from_bytes(bytes.clone(), &Options::default()).unwrap();
    let Op::Constant(weight) = &graph.node(graph.outputs()[0].1).op else { panic!("{graph:?}") };
    assert!(bytes.as_ptr_range().contains(&weight.bytes().as_ptr()));
}

/// `entries` are like `location=a offset=1`.
fn external(entries: &str) -> Vec<u8> {
    let entries = entries.split(' ').filter_map(|entry| entry.split_once('='));
    let external_data = entries.map(|(key, value)| Entry { key: key.into(), value: value.into() });
    returning(Tensor { external_data: external_data.collect(), is_external: true, ..of_type(2) })
}

fn load_beside_data(entries: &str) -> Result<Graph, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("data"), [10, 11, 12, 13]).unwrap();
    fs::write(folder.path().join("model.onnx"), external(entries)).unwrap();
    load(folder.path().join("model.onnx"), &Options::default()).map_err(|error| error.to_string())
}

#[test]
fn external_data_is_found_beside_the_model() {
    let cases = [
        ("location=data", "u8[2] 10 11"),
        ("location=./data offset=2", "u8[2] 12 13"),
        ("location=data offset=1 length=2", "u8[2] 11 12"),
    ];
    for (entries, expected) in cases {
        assert_gives(&load_beside_data(entries).unwrap(), &[], expected, entries);
    }
}

#[test]
fn external_data_must_lie_within_its_folder_and_its_file() {
    let cases = [
        ("location=../data", "inside the model's folder, but found the path `../data`"),
        ("location=/data", "inside the model's folder, but found the path `/data`"),
        ("location=absent", "cannot read its data from"),
        ("location=.", "not a regular file"),
        ("offset=0", "has no location"),
        ("location=data offset=3", "expected 2 bytes at offset 3 of `data`, but the file has 4"),
        ("location=data offset=18446744073709551615", "but the file has 4"),
        ("location=data offset=-1", "as the external offset, but found `-1`"),
        ("location=data length=3", "takes 2 bytes, but found 3"),
    ];
    for (entries, message) in cases {
        let error = load_beside_data(entries).unwrap_err();
        assert!(error.starts_with("tensor `w`: ") && error.contains(message), "{error}");
    }
    assert_eq!(
        from_bytes(external("location=data"), &Options::default()).unwrap_err().to_string(),
        "tensor `w`: its data is in `data`; load the model from its path"
    );
}

#[test]
fn a_model_in_a_hub_cache_opens_through_its_links() {
    let cache = tempfile::tempdir().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshots/0a1b/onnx"].map(|name| cache.path().join(name));
    [&blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    for (name, blob, bytes) in [
        ("model.onnx", "c2d3", external("location=model.data")),
        ("model.data", "e4f5", vec![7, 8]),
    ] {
        fs::write(blobs.join(blob), bytes).unwrap();
        std::os::unix::fs::symlink(format!("../../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    let open = || load(snapshot.join("model.onnx"), &Options::default());
    assert_gives(&open().unwrap(), &[], "u8[2] 7 8", "links");

    // It is long enough to pass for the data.
    fs::write(blobs.join("e4f5"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    let error = open().unwrap_err().to_string();
    assert!(error.contains("model.data") && error.contains("Git LFS pointer"), "{error}");
}
