//! What each fuzz target does with its bytes. Any error is fine; a panic, a hang or a runaway
//! allocation is a fault.

use std::hint::black_box;

use opweld_ir::Graph;
use opweld_runtime::{Artifact, Device, Module};

/// The text form and the JSON form.
pub fn text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    [text.parse(), Graph::from_json(&text)].iter().flatten().for_each(print);
}

pub fn onnx(bytes: &[u8]) {
    opweld_onnx::from_bytes(bytes.to_vec(), &Default::default()).iter().for_each(print);
}

/// The bytes as a file, and as the contents of one whose header is right, which no mutation would
/// leave it. The code is loaded, but never run.
pub fn artifact(bytes: &[u8]) {
    const HEADER: usize = 32;
    const BLOBS: usize = 1 << 16;
    let lengths = [bytes.len(), HEADER + bytes.len() + BLOBS].map(|len| (len as u64).to_le_bytes());
    let summed = [lengths.as_flattened(), bytes, &[0; BLOBS]].concat();
    let checksum = crc32fast::hash(&summed).to_le_bytes();
    let sealed = [&b"OPWELD\r\n\x01\0\0\0"[..], &checksum, &summed].concat();
    for artifact in [bytes.to_vec(), sealed].into_iter().flat_map(Artifact::from_bytes) {
        artifact.write(std::io::sink()).expect("a sink takes anything");
        black_box(Module::on(artifact, Device::Cpu).ok());
    }
}

fn print(graph: &Graph) {
    black_box((graph.signature(), format!("{graph:#}")));
}
