//! Stored tensors: their element types, and their data wherever the model keeps it.

use std::mem::take;

use opweld_ir::{DType, Tensor};

use crate::external::ExternalData;
use crate::narrow::Narrow;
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
        17 => return Ok(DType::F8E4M3),
        19 => return Ok(DType::F8E5M2),
        8 => "strings",
        14 | 15 => "complex numbers",
        18 | 20 | 23 | 24 | 27 | 28 => "floats of 8 bits or fewer, other than E4M3FN and E5M2",
        21 | 22 | 25 | 26 => "integers of 4 bits or fewer",
        _ => "unknown elements",
    };
    Err(format!(
        "expected bools, integers of 8 to 64 bits or floats of 8 to 64 bits, but found {unsupported} (ONNX type {code})"
    ))
}

/// The type that ONNX has under this name, which is how Cast chose one before opset 6.
pub(crate) fn dtype_named(name: &str) -> Result<DType> {
    // Each is at the position of its code.
    const NAMES: &str = "UNDEFINED FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64";
    match NAMES.split(' ').position(|known| known.eq_ignore_ascii_case(name)) {
        Some(code) => dtype(code as i64),
        None => Err(format!("expected the name of a type, such as FLOAT, but found `{name}`")),
    }
}

/// A tensor that shares the `raw_data` which [`make_raw`] has left.
pub(crate) fn read(tensor: &proto::Tensor) -> Result<Tensor> {
    if let Some(narrow) = Narrow::of(tensor.data_type.into()) {
        return narrow.unpacked(&tensor.raw_data, &shape(tensor)?);
    }
    let dtype = dtype(tensor.data_type.into())?;
    let data = tensor.raw_data.clone();
    Tensor::from_bytes(dtype, &shape(tensor)?, data).map_err(|error| error.to_string())
}

/// Moves the elements to `raw_data`, from a file or from the field for their type.
pub(crate) fn make_raw(tensor: &mut proto::Tensor, external: &mut ExternalData) -> Result<()> {
    let narrow = Narrow::of(tensor.data_type.into());
    let dtype = if narrow.is_some() { DType::U8 } else { dtype(tensor.data_type.into())? };
    if tensor.is_external {
        let bits = narrow.map_or(8 * dtype.bytes(), Narrow::bits);
        let length = shape(tensor)?.into_iter().fold(bits, usize::saturating_mul).div_ceil(8);
        tensor.raw_data = external.read(&take(&mut tensor.external_data), length)?;
        tensor.is_external = false;
    } else if tensor.raw_data.is_empty() {
        tensor.raw_data = take_typed_data(tensor, dtype).into();
    }
    Ok(())
}

fn shape(tensor: &proto::Tensor) -> Result<Vec<usize>> {
    let sizes: Option<_> = tensor.dims.iter().map(|&size| usize::try_from(size).ok()).collect();
    sizes.ok_or_else(|| format!("expected sizes of at least 0, but found {:?}", tensor.dims))
}

/// Narrow elements, half floats among them, are stored in the low bytes of a wider integer.
fn take_typed_data(tensor: &mut proto::Tensor, dtype: DType) -> Vec<u8> {
    fn pack<T, const N: usize>(
        values: &mut Vec<T>,
        bytes: fn(T) -> [u8; N],
        keep: usize,
    ) -> Vec<u8> {
        take(values).into_iter().flat_map(|value| bytes(value).into_iter().take(keep)).collect()
    }
    let width = dtype.bytes();
    match dtype {
        DType::F32 => pack(&mut tensor.float_data, f32::to_le_bytes, width),
        DType::F64 => pack(&mut tensor.double_data, f64::to_le_bytes, width),
        DType::I64 => pack(&mut tensor.int64_data, i64::to_le_bytes, width),
        DType::U32 | DType::U64 => pack(&mut tensor.uint64_data, u64::to_le_bytes, width),
        _ => pack(&mut tensor.int32_data, i32::to_le_bytes, width),
    }
}
