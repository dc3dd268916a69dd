//! The structs and constants of the header.

use std::ffi::{CStr, c_char, c_void};

use opweld_runtime::{DType, Port, Size};

use crate::Result;

/// It changes only when a program built for an earlier header would break.
pub const OPWELD_ABI_VERSION: u32 = 1;
pub const OPWELD_MAX_RANK: usize = 16;
/// Large outputs are written faster if all start at a multiple of this.
pub const OPWELD_ALIGNMENT: usize = 64;

/// One byte each: zero is false and anything else is true.
pub const OPWELD_BOOL: u32 = 1;
pub const OPWELD_U8: u32 = 2;
pub const OPWELD_U16: u32 = 3;
pub const OPWELD_U32: u32 = 4;
pub const OPWELD_U64: u32 = 5;
pub const OPWELD_I8: u32 = 6;
pub const OPWELD_I16: u32 = 7;
pub const OPWELD_I32: u32 = 8;
pub const OPWELD_I64: u32 = 9;
pub const OPWELD_F16: u32 = 10;
pub const OPWELD_BF16: u32 = 11;
pub const OPWELD_F32: u32 = 12;
pub const OPWELD_F64: u32 = 13;
pub const OPWELD_F8E4M3: u32 = 14;
pub const OPWELD_F8E5M2: u32 = 15;

const DTYPES: &[(u32, DType)] = &[
    (OPWELD_BOOL, DType::Bool),
    (OPWELD_U8, DType::U8),
    (OPWELD_U16, DType::U16),
    (OPWELD_U32, DType::U32),
    (OPWELD_U64, DType::U64),
    (OPWELD_I8, DType::I8),
    (OPWELD_I16, DType::I16),
    (OPWELD_I32, DType::I32),
    (OPWELD_I64, DType::I64),
    (OPWELD_F16, DType::F16),
    (OPWELD_BF16, DType::BF16),
    (OPWELD_F32, DType::F32),
    (OPWELD_F64, DType::F64),
    (OPWELD_F8E4M3, DType::F8E4M3),
    (OPWELD_F8E5M2, DType::F8E5M2),
];

/// In a port's shape, a size that the inputs of each call decide.
pub const OPWELD_SYMBOLIC: i64 = -1;
/// In a port's shape, `...`: any number of axes.
pub const OPWELD_LEADING: i64 = -2;

/// A dense, row-major array in the caller's memory. Only the first `rank` sizes count.
#[repr(C)]
pub struct OpweldTensor {
    pub data: *mut c_void,
    pub dtype: u32,
    pub rank: u32,
    pub shape: [usize; OPWELD_MAX_RANK],
}

/// An input or an output. The strings live as long as the module.
#[repr(C)]
pub struct OpweldPort {
    pub name: *const c_char,
    /// Such as `f32[batch, 384]`.
    pub type_text: *const c_char,
    pub dtype: u32,
    pub rank: u32,
    pub shape: [i64; OPWELD_MAX_RANK],
}

pub(crate) fn dtype_of(code: u32) -> Result<DType> {
    let known = DTYPES.iter().find(|(known, _)| *known == code);
    Ok(known.ok_or_else(|| format!("expected a dtype such as OPWELD_F32, but found {code}"))?.1)
}

fn code_of(dtype: DType) -> Result<u32> {
    let known = DTYPES.iter().find(|(_, known)| *known == dtype);
    Ok(known.ok_or_else(|| format!("C has no dtype for {dtype}; cast it in the graph"))?.0)
}

fn checked_rank(rank: usize) -> Result<u32> {
    match rank {
        ..=OPWELD_MAX_RANK => Ok(rank as u32),
        _ => Err(format!("expected at most {OPWELD_MAX_RANK} axes, but found {rank}").into()),
    }
}

impl OpweldTensor {
    pub(crate) fn ty(&self) -> Result<(DType, &[usize])> {
        Ok((dtype_of(self.dtype)?, &self.shape[..checked_rank(self.rank as usize)? as usize]))
    }

    pub(crate) fn set_type(&mut self, dtype: DType, shape: &[usize]) -> Result<()> {
        (self.dtype, self.rank) = (code_of(dtype)?, checked_rank(shape.len())?);
        self.shape[..shape.len()].copy_from_slice(shape);
        Ok(())
    }

    pub(crate) fn start(&self, name: &str) -> Result<*mut u8> {
        if self.data.is_null() && !self.ty()?.1.contains(&0) {
            Err(format!("expected the data of `{name}`, but found NULL").into())
        } else {
            Ok(self.data.cast())
        }
    }
}

impl OpweldPort {
    pub(crate) fn new(Port { ty, .. }: &Port, name: &CStr, type_text: &CStr) -> Result<Self> {
        let size = |size: &Size| match size.as_symbol() {
            Some(Size::ELLIPSIS) => OPWELD_LEADING,
            _ => size.as_constant().unwrap_or(OPWELD_SYMBOLIC),
        };
        Ok(Self {
            name: name.as_ptr(),
            type_text: type_text.as_ptr(),
            dtype: code_of(ty.dtype)?,
            rank: checked_rank(ty.rank())?,
            shape: std::array::from_fn(|axis| ty.shape.get(axis).map_or(0, size)),
        })
    }
}
