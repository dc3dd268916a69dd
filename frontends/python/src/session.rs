//! A session, whose tensors are on the host wherever its state is.

use std::sync::Arc;

use itertools::Itertools;
use opweld::{DType, Device, Module, RunError};
use opweld_ir::byte_length;
use opweld_runtime::Input;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Array, Framework};
use crate::call::Addresses;
use crate::error;
use crate::interrupt::Signals;

#[pyclass(module = "opweld._native")]
pub(crate) struct Session(pub opweld::Session<Arc<Module>>);

#[pymethods]
impl Session {
    fn run<'py>(&mut self, objects: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let mut names = self.0.module().signature().inputs().iter().map(|port| port.name.as_str());
        let arrays: Vec<_> = objects
            .iter()
            .map(|object| Array::to_read(names.next().unwrap_or("extra"), &object))
            .try_collect()?;
        if let Some(array) = arrays.iter().find(|array| array.device != Device::Cpu) {
            return Err(error(format!(
                "a session takes tensors on the CPU, but found one on {}",
                array.device
            )));
        }
        let is_torch = arrays.iter().any(|array| array.framework == Framework::Torch);
        let framework = if is_torch { Framework::Torch } else { Framework::Numpy };
        let inputs = arrays.iter().map(|x| Input {
            dtype: x.dtype,
            shape: &x.shape,
            start: x.start.cast_const(),
        });
        let inputs = &Addresses(inputs.collect());

        let mut outputs = Vec::new();
        let allocate = |_, dtype: DType, shape: &[usize]| {
            let bytes = byte_length(dtype, shape)?;
            Python::attach(|py| {
                let made = framework.allocate(py, Device::Cpu, dtype, shape, bytes);
                let (object, start) =
                    made.map_err(|_| RunError::Memory(format!("{bytes} bytes")))?;
                outputs.push(object.unbind());
                Ok(start)
            })
        };
        let signals = Signals::default();
        // SAFETY: every array is dense and on the CPU, and each output is new.
        let result = objects.py().detach(|| unsafe {
            self.0.run_allocating(Some(&|| signals.have_raised()), &inputs.0, allocate)
        });
        signals.into_result()?;
        result.map_err(error)?;
        PyTuple::new(objects.py(), outputs)
    }

    fn memory_needed(&self, shapes: Vec<Vec<usize>>) -> PyResult<usize> {
        self.0.memory_needed(&shapes.iter().map(Vec::as_slice).collect_vec()).map_err(error)
    }

    fn length(&self) -> usize {
        self.0.len()
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn truncate(&mut self, length: i64) -> PyResult<()> {
        let length = length
            .try_into()
            .map_err(|_| error(format!("expected a length of at least 0, but found {length}")))?;
        self.0.truncate(length).map_err(error)
    }

    fn copy(&self) -> PyResult<Self> {
        self.0.try_clone().map(Self).map_err(error)
    }
}
