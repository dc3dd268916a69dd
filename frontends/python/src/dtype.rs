//! What NumPy, PyTorch and DLPack call each dtype.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use opweld::DType;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error;

/// NumPy, with `ml_dtypes`, and PyTorch agree on the names.
const DTYPES: &[(DType, &str, Code)] = &[
    (DType::F32, "float32", Code::FLOAT),
    (DType::I64, "int64", Code::INT),
    (DType::Bool, "bool", Code::BOOL),
    (DType::U8, "uint8", Code::UINT),
    (DType::U16, "uint16", Code::UINT),
    (DType::U32, "uint32", Code::UINT),
    (DType::U64, "uint64", Code::UINT),
    (DType::I8, "int8", Code::INT),
    (DType::I16, "int16", Code::INT),
    (DType::I32, "int32", Code::INT),
    (DType::F16, "float16", Code::FLOAT),
    (DType::F64, "float64", Code::FLOAT),
    (DType::BF16, "bfloat16", Code::BFLOAT),
    (DType::F8E4M3, "float8_e4m3fn", Code::FLOAT8_E4M3FN),
    (DType::F8E5M2, "float8_e5m2", Code::FLOAT8_E5M2),
];

/// One object for each dtype, made when it is first wanted.
struct Objects<T>([PyOnceLock<Py<T>>; DTYPES.len()]);

impl<T> Objects<T> {
    const fn new() -> Self {
        Self([const { PyOnceLock::new() }; DTYPES.len()])
    }

    fn get<'py>(
        &self,
        py: Python<'py>,
        dtype: DType,
        make: impl FnOnce(&str, Code) -> PyResult<Bound<'py, T>>,
    ) -> PyResult<Bound<'py, T>> {
        let Some(row) = DTYPES.iter().position(|&(known, ..)| known == dtype) else {
            return Err(error(format!("Python has no dtype for {dtype}; cast it in the graph")));
        };
        let (_, name, code) = DTYPES[row];
        let object = self.0[row].get_or_try_init(py, || make(name, code).map(Bound::unbind))?;
        Ok(object.bind(py).clone())
    }
}

pub(crate) fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static KNOWN: Objects<PyArrayDescr> = Objects::new();
    KNOWN.get(py, dtype, |name, code| match code {
        Code::BOOL | Code::INT | Code::UINT | Code::FLOAT => PyArrayDescr::new(py, name),
        _ => PyArrayDescr::new(py, py.import("ml_dtypes")?.getattr(name)?),
    })
}

pub(crate) fn to_torch(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    static KNOWN: Objects<PyAny> = Objects::new();
    KNOWN.get(py, dtype, |name, _| py.import("torch")?.getattr(name))
}

pub(crate) fn of_numpy(found: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    let bytes = found.itemsize();
    let is_found =
        |&dtype: &DType| to_numpy(found.py(), dtype).is_ok_and(|known| known.is_equiv_to(found));
    DTYPES.iter().map(|&(dtype, ..)| dtype).filter(|dtype| dtype.bytes() == bytes).find(is_found)
}

pub(crate) fn of_dlpack(DLDataType { code, bits, lanes }: DLDataType) -> Option<DType> {
    let fits = |(dtype, _, known): &&(DType, _, Code)| {
        (*known, 8 * dtype.bytes(), 1) == (code, bits.into(), lanes)
    };
    DTYPES.iter().find(fits).map(|&(dtype, ..)| dtype)
}
