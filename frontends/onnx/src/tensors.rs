//! Stored tensors: their element types, and their data wherever the model keeps it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path};

use bytes::Bytes;
use opweld_ir::{DType, Tensor, map_file, refuse_lfs_pointer};

use crate::proto;

type Result<T> = std::result::Result<T, String>;

pub(crate) fn dtype(code: i64) -> Result<DType> {
    let unsupported = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        13 => return Ok(DType::U64),
        16 => return Ok(DType::BF16),
        8 => "strings",
        14 | 15 => "complex numbers",
        17..=20 | 23 | 24 | 27 | 28 => "floats of 8 bits or fewer",
        21 | 22 | 25 | 26 => "integers of 4 bits or fewer",
        _ => "unknown elements",
    };
    Err(format!(
        "expected bools, integers of 8 to 64 bits or floats of 16 to 64 bits, but found {unsupported} (ONNX type {code})"
    ))
}

pub(crate) fn map(path: &Path) -> io::Result<Bytes> {
    // Opening a named pipe would block.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    // SAFETY: the mapping is read-only, and `load` asks that the file not change while it lives.
    let bytes = unsafe { map_file(&File::open(path)?) }?;
    refuse_lfs_pointer(&bytes).map(|()| bytes)
}

/// Reads tensors, and maps each file of external data once.
pub(crate) struct Storage<'a> {
    folder: Option<&'a Path>,
    files: RefCell<HashMap<String, Bytes>>,
}

impl<'a> Storage<'a> {
    pub fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, files: RefCell::default() }
    }

    pub fn read(&self, tensor: &proto::Tensor) -> Result<Tensor> {
        let dtype = dtype(tensor.data_type.into())?;
        let shape = tensor.dims.iter().map(|&size| usize::try_from(size).ok());
        let Some(shape) = shape.collect::<Option<Vec<_>>>() else {
            return Err(format!("expected sizes of at least 0, but found {:?}", tensor.dims));
        };
        let data = if tensor.is_external {
            let length = shape.iter().fold(dtype.bytes(), |bytes, &n| bytes.saturating_mul(n));
            self.external(&tensor.external_data, length)?
        } else if tensor.raw_data.is_empty() {
            typed_data(tensor, dtype).into()
        } else {
            tensor.raw_data.clone()
        };
        Tensor::from_bytes(dtype, &shape, data).map_err(|error| error.to_string())
    }

    fn external(&self, entries: &[proto::Entry], default_length: usize) -> Result<Bytes> {
        let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key, default| match entry(key) {
            None => Ok(default),
            Some(text) => text.parse::<usize>().map_err(|_| {
                format!("expected a number of bytes as the external {key}, but found `{text}`")
            }),
        };
        let location = entry("location").ok_or("its external data has no location")?;
        let (offset, length) = (number("offset", 0)?, number("length", default_length)?);
        let file = self.file(location)?;
        match offset.checked_add(length).filter(|&end| end <= file.len()) {
            Some(end) => Ok(file.slice(offset..end)),
            None => Err(format!(
                "expected {length} bytes at offset {offset} of `{location}`, but the file has {}; is it complete?",
                file.len()
            )),
        }
    }

    fn file(&self, location: &str) -> Result<Bytes> {
        if let Some(file) = self.files.borrow().get(location) {
            return Ok(file.clone());
        }
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(descends) {
            return Err(format!(
                "expected external data inside the model's folder, but found the path `{location}`"
            ));
        }
        let Some(folder) = self.folder else {
            return Err(format!("its data is in `{location}`; load the model from its path"));
        };
        let path = folder.join(location);
        let file = map(&path)
            .map_err(|error| format!("cannot read its data from {}: {error}", path.display()))?;
        self.files.borrow_mut().insert(location.into(), file.clone());
        Ok(file)
    }
}

/// Narrow elements, half floats among them, are stored in the low bytes of a wider integer.
fn typed_data(tensor: &proto::Tensor, dtype: DType) -> Vec<u8> {
    fn pack<T: Copy, const N: usize>(
        values: &[T],
        bytes: fn(T) -> [u8; N],
        keep: usize,
    ) -> Vec<u8> {
        values.iter().flat_map(|&value| bytes(value).into_iter().take(keep)).collect()
    }
    let width = dtype.bytes();
    match dtype {
        DType::F32 => pack(&tensor.float_data, f32::to_le_bytes, width),
        DType::F64 => pack(&tensor.double_data, f64::to_le_bytes, width),
        DType::I64 => pack(&tensor.int64_data, i64::to_le_bytes, width),
        DType::U32 | DType::U64 => pack(&tensor.uint64_data, u64::to_le_bytes, width),
        _ => pack(&tensor.int32_data, i32::to_le_bytes, width),
    }
}
