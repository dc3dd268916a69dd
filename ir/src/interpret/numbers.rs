//! Elements in types wide enough for every dtype, and the rounding that narrows them again.

use half::{bf16, f16};

use crate::{DType, Element, Minifloat, RunError, Tensor};

/// Evaluates `$body` with `$T` as the Rust type of an integer dtype.
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_integer!($dtype, $T, $body, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64)
    };
    ($dtype:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(DType::$variant => { type $T = $rust; $body })*
            other => unreachable!("{other} is not an integer type"),
        }
    };
}

impl Tensor {
    /// The elements as f64, which rounds only integers beyond 2^53.
    pub fn to_f64(&self) -> Vec<f64> {
        match self.dtype() {
            DType::F16 => self.elements().map(f16::to_f64).collect(),
            DType::BF16 => self.elements().map(bf16::to_f64).collect(),
            DType::F32 => self.elements::<f32>().map(f64::from).collect(),
            DType::F64 => self.elements().collect(),
            dtype if let Some(kind) = Minifloat::of(dtype) => {
                self.bytes().iter().map(|&code| kind.value(code).into()).collect()
            }
            _ => self.to_i128().into_iter().map(|x| x as f64).collect(),
        }
    }

    /// Casts `values` to `dtype`, as the `cast` op does.
    pub fn from_f64(dtype: DType, shape: &[usize], values: &[f64]) -> Result<Self, RunError> {
        match dtype {
            DType::F16 => narrowed(shape, values, |x| f16::from_f32(x as f32)),
            DType::BF16 => narrowed(shape, values, |x| bf16::from_f32(x as f32)),
            DType::F32 => narrowed(shape, values, |x| x as f32),
            DType::F64 => Tensor::new(shape, values),
            dtype if let Some(kind) = Minifloat::of(dtype) => Tensor::from_bytes(
                dtype,
                shape,
                values.iter().map(|&x| kind.code(x as f32)).collect::<Vec<_>>(),
            ),
            DType::Bool => narrowed(shape, values, |x| x != 0.0),
            _ => with_integer!(dtype, T => narrowed(shape, values, |x| x as T)),
        }
    }

    pub fn scalar(dtype: DType, value: f64) -> Self {
        Self::from_f64(dtype, &[], &[value]).expect("one value fills a scalar")
    }

    /// The elements as integers, floats rounded toward zero.
    pub fn to_i128(&self) -> Vec<i128> {
        match self.dtype() {
            DType::Bool => self.elements::<bool>().map(i128::from).collect(),
            dtype if dtype.is_float() => self.to_f64().into_iter().map(|x| x as i128).collect(),
            dtype => with_integer!(dtype, T => self.elements::<T>().map(i128::from).collect()),
        }
    }

    /// Casts `values` to `dtype`, as the `cast` op does.
    pub fn from_i128(dtype: DType, shape: &[usize], values: &[i128]) -> Result<Self, RunError> {
        match dtype {
            DType::F16 => narrowed(shape, values, |x| f16::from_f32(x as f32)),
            DType::BF16 => narrowed(shape, values, |x| bf16::from_f32(x as f32)),
            DType::F32 => narrowed(shape, values, |x| x as f32),
            DType::F64 => narrowed(shape, values, |x| x as f64),
            DType::F8E4M3 | DType::F8E5M2 => {
                Self::from_f64(dtype, shape, &values.iter().map(|&x| x as f64).collect::<Vec<_>>())
            }
            DType::Bool => narrowed(shape, values, |x| x != 0),
            _ => with_integer!(dtype, T => narrowed(shape, values, |x| x as T)),
        }
    }
}

fn narrowed<W: Copy, T: Element>(
    shape: &[usize],
    values: &[W],
    narrow: impl Fn(W) -> T,
) -> Result<Tensor, RunError> {
    Tensor::new(shape, &values.iter().map(|&value| narrow(value)).collect::<Vec<_>>())
}
