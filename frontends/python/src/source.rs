//! Private copies of what a module is compiled from, for modules that may compile again later. By
//! then the caller's files and arrays may have changed.

use std::path::PathBuf;

use opweld::Tensor;
use opweld_onnx::Model;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};

use crate::array::Array;
use crate::engine::timed;
use crate::error;

/// An ONNX model with all its weights.
#[pyclass(frozen, module = "opweld._native")]
pub(crate) struct Onnx {
    pub model: Model,
    /// What messages call it.
    pub name: String,
}

#[pymethods]
impl Onnx {
    /// `source` is a path or a serialised model.
    #[new]
    fn new(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = source.cast::<PyBytes>() {
            let model = Model::from_bytes(bytes.as_bytes().to_vec()).map_err(error)?;
            return Ok(Self { model, name: "<onnx>".into() });
        }
        let path = source.extract::<PathBuf>()?;
        let model = timed(source.py(), || opweld_driver::source::load_model(&path))?;
        Ok(Self { model, name: path.display().to_string() })
    }

    fn inputs(&self) -> Vec<&str> {
        self.model.inputs()
    }

    fn optional_inputs(&self) -> Vec<&str> {
        self.model.optional_inputs()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u8>,)) {
        (py.get_type::<Self>(), (self.model.to_bytes(),))
    }
}

/// A copy of a tensor, which `compile` takes without copying it again.
#[pyclass(frozen, module = "opweld._native")]
pub(crate) struct Weight(pub Tensor);

type Parts = (String, Vec<usize>, Vec<u8>);

#[pymethods]
impl Weight {
    #[staticmethod]
    fn of(name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        Array::to_read(name, tensor)?.to_tensor().map(Self)
    }

    #[new]
    fn new(dtype: &str, shape: Vec<usize>, bytes: &[u8]) -> PyResult<Self> {
        let dtype = dtype.parse().map_err(error)?;
        Tensor::from_bytes(dtype, &shape, bytes.to_vec()).map(Self).map_err(error)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, Parts) {
        let Self(tensor) = self;
        let parts = (tensor.dtype().to_string(), tensor.shape().to_vec(), tensor.bytes().to_vec());
        (py.get_type::<Self>(), parts)
    }
}
