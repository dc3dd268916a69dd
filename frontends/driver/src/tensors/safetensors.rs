//! The safetensors format. Each tensor is read into memory of its own, and written from where it is.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Take, Write};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use opweld::{DType, Tensor};
use opweld_ir::read_bytes;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::Named;

/// The free text that a file may carry beside its tensors.
pub type Notes = HashMap<String, String>;

const DTYPES: [(DType, Dtype); 15] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E5M2, Dtype::F8_E5M2),
];

/// The file starts with the length of its header, in this many bytes.
const PREFIX: usize = size_of::<u64>();
/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

pub fn read(file: &File) -> Result<(Named, Notes)> {
    let len = file.metadata()?.len();
    let mut reader = BufReader::new(file).take(len);
    let header = read_header(&mut reader).map_err(|error| {
        anyhow!("expected a safetensors file, but found {len} bytes that are not one: {error}")
    })?;
    ensure!(
        header.data_len() as u64 == reader.limit(),
        "expected as much data as the safetensors header lists, but found a file of {len} bytes; \
         is it complete?"
    );
    // The header has been checked to list tensors that follow each other with no gaps.
    let in_order = header.tensors().into_iter().sorted_by_key(|(_, info)| info.data_offsets);
    let mut tensors = Named::new();
    for (name, info) in in_order {
        let dtype = dtype(info.dtype).with_context(|| format!("tensor `{name}`"))?;
        let (start, end) = info.data_offsets;
        let data = read_bytes(&mut reader, end - start)?;
        tensors.push((name, Tensor::from_bytes(dtype, &info.shape, data)?));
    }
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok((tensors, header.metadata().clone().unwrap_or_default()))
}

fn read_header(reader: &mut Take<impl Read>) -> Result<Metadata> {
    let mut prefix = [0; PREFIX];
    reader.read_exact(&mut prefix).context("it has no header")?;
    let len = u64::from_le_bytes(prefix);
    ensure!(len <= reader.limit().min(LONGEST_HEADER), "its header cannot have {len} bytes");
    Ok(serde_json::from_slice(&read_bytes(reader, len as usize)?)?)
}

fn dtype(stored: Dtype) -> Result<DType> {
    let (dtype, _) = DTYPES.iter().find(|(_, known)| *known == stored).with_context(|| {
        let known = DTYPES.iter().map(|(_, known)| known).join(", ");
        format!("expected one of {known}, but found {stored}")
    })?;
    Ok(*dtype)
}

pub fn write(to: &mut dyn Write, tensors: &Named, notes: Option<Notes>) -> io::Result<()> {
    // With the widest elements first, every tensor is aligned.
    let tensors =
        tensors.iter().sorted_by_key(|(_, tensor)| Reverse(tensor.dtype().bytes())).collect_vec();
    let mut end = 0;
    let entries = tensors.iter().map(|(name, tensor)| {
        let found = DTYPES.into_iter().find(|(dtype, _)| *dtype == tensor.dtype());
        let (_, dtype) = found.expect("safetensors has every dtype");
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        (name.clone(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets })
    });
    let header = Metadata::new(notes, entries.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(PREFIX), b' ');
    to.write_all(&(header.len() as u64).to_le_bytes())?;
    to.write_all(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| to.write_all(tensor.bytes()))
}
