//! NumPy's formats: `.npy` for one array, and `.npz`, a zip archive of them.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use npyz::{Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};
use opweld::{DType, Graph, Op, Tensor, interpret};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Named;

/// NumPy's type strings, after the byte order.
const DTYPES: [(DType, &str); 12] = [
    (DType::Bool, "b1"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

pub fn read_archive(file: File) -> Result<Named> {
    let len = file.metadata()?.len();
    let mut archive = ZipArchive::new(BufReader::new(file)).with_context(|| {
        format!("expected a zip archive, but found {len} bytes that are not one")
    })?;
    let count = archive.len();
    let member = |index| {
        let member = archive.by_index(index)?;
        let name = member.name()?.to_string();
        let len = member.size();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        Ok((name.into(), read_array(member, len).with_context(|| format!("array `{name}`"))?))
    };
    (0..count).map(member).collect()
}

/// Reads an array that takes up `len` bytes with its header.
pub fn read_array(reader: impl Read, len: u64) -> Result<Tensor> {
    let mut reader = reader.take(len);
    let header = NpyHeader::from_reader(&mut reader).with_context(|| {
        format!("expected an .npy array, but found {len} bytes that are not one")
    })?;
    let (dtype, endianness) = element_type(&header.dtype())?;
    let mut shape = header.shape().iter().map(|&size| size as usize).collect_vec();
    let expected = header.len().saturating_mul(dtype.bytes() as u64);
    let found = reader.limit();
    ensure!(
        expected == found,
        "expected {expected} bytes of data for {dtype}{shape:?}, but found {found}"
    );

    // Fortran's order is C's with the axes reversed.
    let is_reversed = header.order() == Order::Fortran;
    if is_reversed {
        shape.reverse();
    }
    let mut outcome = Ok(());
    let tensor = Tensor::filled(dtype, &shape, |data| {
        outcome = reader.read_exact(data);
        if endianness == Endianness::Big {
            data.chunks_exact_mut(dtype.bytes()).for_each(<[u8]>::reverse);
        }
    })?;
    outcome?;
    // A member of an archive compares its checksum when it meets its end.
    io::copy(&mut reader.into_inner(), &mut io::sink())?;
    if is_reversed { with_axes_reversed(tensor) } else { Ok(tensor) }
}

fn element_type(stored: &npyz::DType) -> Result<(DType, Endianness)> {
    if let npyz::DType::Plain(ty) = stored
        && let Some((dtype, _)) = DTYPES.iter().find(|(_, code)| ty.to_string()[1..] == **code)
    {
        return Ok((*dtype, ty.endianness()));
    }
    bail!("expected bools, integers or floats of up to 64 bits, but found {}", stored.descr())
}

fn with_axes_reversed(tensor: Tensor) -> Result<Tensor> {
    let mut graph = Graph::new("reverse_axes");
    let perm = (0..tensor.shape().len()).rev().collect();
    let stored = graph.constant(tensor);
    let reversed = graph.add(Op::Transpose { perm }, &[stored])?;
    graph.output("reversed", reversed);
    Ok(interpret(&graph, &[])?.remove(0))
}

pub fn write_archive(to: &mut dyn Write, tensors: &Named) -> io::Result<()> {
    let mut archive = ZipWriter::new_stream(to);
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors {
        archive.start_file(format!("{name}.npy"), options)?;
        write_array(&mut archive, tensor)?;
    }
    archive.finish()?;
    Ok(())
}

pub fn write_array(to: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    let found = DTYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype());
    let (_, code) = found.ok_or_else(|| io::Error::other(format!("NumPy has no {tensor:?}")))?;
    let ty = format!("<{code}").parse().map_err(io::Error::other)?;
    let shape = tensor.shape().iter().map(|&size| size as u64).collect_vec();
    let header = WriteOptions::new_header_only().dtype(npyz::DType::Plain(ty)).shape(&shape);
    header.writer(to).write_header_only()?.write_all(tensor.bytes())
}
