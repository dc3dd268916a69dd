//! The places where a model keeps its tensors.

use std::fs;
use std::os::unix::fs::symlink;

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
    for folder in [&blobs, &snapshot] {
        fs::create_dir_all(folder).unwrap();
    }
    for (name, blob, bytes) in [
        ("model.onnx", "c2d3", external("location=model.data")),
        ("model.data", "e4f5", vec![7, 8]),
    ] {
        fs::write(blobs.join(blob), bytes).unwrap();
        symlink(format!("../../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    let open = || load(snapshot.join("model.onnx"), &Options::default());
    assert_gives(&open().unwrap(), &[], "u8[2] 7 8", "links");

    // It is long enough to pass for the data.
    fs::write(blobs.join("e4f5"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    let error = open().unwrap_err().to_string();
    assert!(error.contains("model.data") && error.contains("Git LFS pointer"), "{error}");
}

#[test]
fn a_model_opens_from_the_store_that_a_hub_cache_shares_between_repositories() {
    let cache = tempfile::tempdir().unwrap();
    let path = |name: &str| cache.path().join(name);
    for folder in ["blobs/aa", "blobs/bb", "models--a--b/blobs", "models--a--b/snapshots/0a"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    fs::write(path("blobs/aa/aa01"), external("location=data")).unwrap();
    fs::write(path("blobs/bb/bb02"), [7, 8]).unwrap();
    symlink("../../blobs/aa/aa01", path("models--a--b/blobs/c2")).unwrap();
    symlink("../../blobs/bb/bb02", path("models--a--b/blobs/e4")).unwrap();
    symlink("../../blobs/c2", path("models--a--b/snapshots/0a/model.onnx")).unwrap();
    symlink("../../blobs/e4", path("models--a--b/snapshots/0a/data")).unwrap();
    let open = || load(path("models--a--b/snapshots/0a/model.onnx"), &Options::default());
    assert_gives(&open().unwrap(), &[], "u8[2] 7 8", "shared");

    fs::write(path("notes"), [1, 2]).unwrap();
    fs::remove_file(path("models--a--b/blobs/e4")).unwrap();
    symlink("../../notes", path("models--a--b/blobs/e4")).unwrap();
    assert!(open().unwrap_err().to_string().contains("a symbolic link leads `data` to"));
}

#[test]
fn a_link_may_not_lead_out_of_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    fs::create_dir(path("model")).unwrap();
    fs::create_dir(path("model-notes")).unwrap();
    fs::write(path("model/data"), [7, 8]).unwrap();
    fs::write(path("model-notes/data"), [1, 2]).unwrap();
    symlink("data", path("model/inside")).unwrap();
    symlink("../model-notes/data", path("model/outside")).unwrap();
    symlink("../model-notes", path("model/folder")).unwrap();
    symlink("model", path("alias")).unwrap();
    let open = |location: &str| {
        fs::write(path("model/m.onnx"), external(&format!("location={location}"))).unwrap();
        load(path("alias/m.onnx"), &Options::default())
    };
    assert_gives(&open("inside").unwrap(), &[], "u8[2] 7 8", "inside");
    for location in ["outside", "folder/data"] {
        let error = open(location).unwrap_err().to_string();
        assert!(error.contains(&format!("a symbolic link leads `{location}` to")), "{error}");
    }
}

#[test]
fn a_graph_outlives_its_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let inline = returning(Tensor { raw_data: vec![7, 8].into(), ..of_type(2) });
    fs::write(path("inline.onnx"), inline).unwrap();
    fs::write(path("external.onnx"), external("location=data")).unwrap();
    fs::write(path("data"), [7, 8]).unwrap();
    let graphs =
        ["inline.onnx", "external.onnx"].map(|name| load(path(name), &Options::default()).unwrap());
    for name in ["inline.onnx", "external.onnx", "data"] {
        fs::write(path(name), []).unwrap();
    }
    for graph in graphs {
        assert_gives(&graph, &[], "u8[2] 7 8", "emptied");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let whole = returning(Tensor { raw_data: vec![7, 8].into(), ..of_type(2) });
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        assert!(load(&path, &Options::default()).is_err(), "a cut at {len}");
    }
}
