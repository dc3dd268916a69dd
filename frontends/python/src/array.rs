//! The memory of NumPy's arrays and of DLPack's tensors, borrowed for a call.

use std::ptr::null_mut;

use dlpark::DlpackFlags;
use dlpark::ffi::DLDeviceType;
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportRequest, ImportedDlpack};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use opweld::{DType, Device, Tensor};
use opweld_ir::Buffer;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use crate::{dtype, error};

/// Whose tensors a call gives back.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Framework {
    Numpy,
    Torch,
}

pub(crate) struct Array<'py> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub start: *mut u8,
    pub framework: Framework,
    pub device: Device,
    /// On a GPU, the stream that the data is ready on.
    pub stream: usize,
    is_dense: bool,
    is_writable: bool,
    object: Bound<'py, PyAny>,
    /// Keeps the memory alive, whatever happens to the object.
    lease: Option<ImportedDlpack>,
}

/// Another library's tensor, which it does not free while this lives.
pub(crate) struct Lease {
    _tensor: ImportedDlpack,
}

// SAFETY: DLPack lets any thread give a tensor back.
unsafe impl Send for Lease {}

impl<'py> Array<'py> {
    /// What keeps its memory alive, unless that is freed in the order of a stream, as PyTorch's is.
    pub fn into_lease(self) -> Option<Lease> {
        let tensor = self.lease.filter(|_| self.framework != Framework::Torch)?;
        Some(Lease { _tensor: tensor })
    }

    /// Dense, row-major memory with the values of `object`: its own if that is such, or else a copy.
    pub fn to_read(name: &str, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let what = || format!("input `{name}`");
        let array = Self::borrow(object, &what)?;
        let copy = match array.framework {
            _ if array.is_dense => return Ok(array),
            Framework::Torch => object.call_method0("resolve_neg")?.call_method0("contiguous")?,
            Framework::Numpy if array.lease.is_none() => array.object.call_method0("copy")?,
            Framework::Numpy if array.device != Device::Cpu => {
                return Err(error(format!("{}: expected a contiguous tensor on a GPU", what())));
            }
            Framework::Numpy => {
                py.import("numpy")?.call_method1("from_dlpack", (object,))?.call_method0("copy")?
            }
        };
        Self::borrow(&copy, &what)
    }

    /// The memory of `object`, which must be dense, row-major and of this type.
    pub fn to_write(
        name: &str,
        object: &Bound<'py, PyAny>,
        device: Device,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Self> {
        let array = Self::borrow(object, &|| format!("output `{name}`"))?;
        let found = match array {
            _ if (array.dtype, &*array.shape) != (dtype, shape) => {
                format!("{}{:?}", array.dtype, array.shape)
            }
            _ if array.device != device => format!("one on {}", array.device),
            _ if !array.is_writable || !array.object.is(object) => "one that is read-only".into(),
            _ if !array.is_dense => "one that is strided".into(),
            _ => return Ok(array),
        };
        let expected = format!("a writable, contiguous {dtype}{shape:?} on {device}");
        Err(error(opweld::RunError::output(name, expected, found)))
    }

    fn borrow(object: &Bound<'py, PyAny>, what: &dyn Fn() -> String) -> PyResult<Self> {
        let py = object.py();
        let array = match object.cast::<PyUntypedArray>() {
            Ok(array) => Self::of_numpy(array),
            Err(_) if object.hasattr(intern!(py, "__dlpack__"))? => Self::of_dlpack(object),
            Err(_) => {
                let array = py.import("numpy")?.call_method1("asarray", (object,))?;
                Self::of_numpy(array.cast()?)
            }
        };
        array.map_err(|problem| error(format!("{}: {problem}", what())))
    }

    fn of_numpy(array: &Bound<'py, PyUntypedArray>) -> anyhow::Result<Self> {
        let Some(dtype) = dtype::of_numpy(&array.dtype()) else {
            anyhow::bail!("expected a dtype that opweld has, but found {}", array.dtype());
        };
        // SAFETY: the pointer is that of a live array.
        let (start, flags) =
            unsafe { ((*array.as_array_ptr()).fields.data, (*array.as_array_ptr()).fields.flags) };
        Ok(Self {
            dtype,
            shape: array.shape().to_vec(),
            start: start.cast(),
            framework: Framework::Numpy,
            device: Device::Cpu,
            stream: 0,
            is_dense: array.is_c_contiguous(),
            is_writable: flags & NPY_ARRAY_WRITEABLE != 0,
            object: array.clone().into_any(),
            lease: None,
        })
    }

    fn of_dlpack(object: &Bound<'py, PyAny>) -> anyhow::Result<Self> {
        let py = object.py();
        let (lease, stream) = lease(object)?;
        let tensor = lease.validate()?;
        let device = match tensor.device().device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => Device::Cpu,
            DLDeviceType::CUDA => Device::Cuda(tensor.device().device_id as usize),
            DLDeviceType(other) => anyhow::bail!(
                "expected a tensor on the CPU or a CUDA GPU, but found one on DLPack's device {other}"
            ),
        };
        let Some(dtype) = dtype::of_dlpack(tensor.dtype()) else {
            anyhow::bail!(
                "expected a dtype that opweld has, but found {}",
                object.getattr("dtype")?
            );
        };
        anyhow::ensure!(
            tensor.num_elements() == 0 || !tensor.data_ptr().is_null(),
            "expected a tensor with memory of its own, but found none"
        );
        // PyTorch can negate a view by a flag, which DLPack does not carry.
        let is_negated = object.getattr_opt(intern!(py, "is_neg"))?;
        let is_plain = match &is_negated {
            Some(is_negated) => !is_negated.call0()?.is_truthy()?,
            None => true,
        };
        Ok(Self {
            dtype,
            shape: tensor.shape().iter().map(|&size| size as usize).collect(),
            start: tensor
                .data_ptr()
                .cast::<u8>()
                .wrapping_add(tensor.byte_offset() as usize)
                .cast_mut(),
            framework: if is_negated.is_some() { Framework::Torch } else { Framework::Numpy },
            device,
            stream,
            is_dense: is_plain && tensor.is_compact()?,
            is_writable: !lease.flags().contains(DlpackFlags::READ_ONLY),
            object: object.clone(),
            lease: Some(lease),
        })
    }

    pub fn to_tensor(&self) -> PyResult<Tensor> {
        if self.device != Device::Cpu {
            return Err(error(format!(
                "expected a tensor on cpu, but found one on {}",
                self.device
            )));
        }
        Tensor::filled(self.dtype, &self.shape, |to| {
            if !to.is_empty() {
                // SAFETY: the array is dense, so it has as many bytes as the tensor.
                to.copy_from_slice(unsafe { std::slice::from_raw_parts(self.start, to.len()) });
            }
        })
        .map_err(error)
    }
}

/// With the producer's current stream, if it has one to tell. Others make the data ready on stream 0.
fn lease(object: &Bound<'_, PyAny>) -> PyResult<(ImportedDlpack, usize)> {
    let request = ImportRequest::new(object.as_borrowed())?;
    if request.device().is_ok_and(|device| device.device_type == DLDeviceType::CUDA)
        && let Some(exchange) = ExchangeApi::from_object(object.as_borrowed())?
    {
        let (tensor, stream) = exchange.import_managed_no_sync(object.as_borrowed())?.into_parts();
        return Ok((ImportedDlpack::Versioned(tensor), stream.addr()));
    }
    Ok((request.import(None, None)?, 0))
}

impl Framework {
    /// A new tensor of `bytes` that starts on a cache line, and its address.
    pub fn allocate<'py>(
        self,
        py: Python<'py>,
        device: Device,
        dtype: DType,
        shape: &[usize],
        bytes: usize,
    ) -> PyResult<(Bound<'py, PyAny>, *mut u8)> {
        if self == Self::Numpy {
            return match device {
                Device::Cpu => aligned_array(py, dtype, shape, bytes),
                _ => Err(error(format!(
                    "only PyTorch's tensors can be made on {device}; give run_into every output"
                ))),
            };
        }
        static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let keywords = PyDict::new(py);
        keywords.set_item(intern!(py, "dtype"), dtype::to_torch(py, dtype)?)?;
        keywords.set_item(intern!(py, "device"), device.to_string())?;
        let empty = EMPTY.import(py, "torch", "empty")?;
        let tensor = empty.call((PyTuple::new(py, shape)?,), Some(&keywords))?;
        match tensor.call_method0(intern!(py, "data_ptr"))?.extract::<usize>()? {
            0 if bytes > 0 => {
                Err(error("PyTorch is making fake tensors, which cannot hold results"))
            }
            address => {
                let start = std::ptr::with_exposed_provenance_mut(address);
                if device == Device::Cpu {
                    ask_for_huge_pages(start, bytes);
                }
                Ok((tensor, start))
            }
        }
    }
}

/// A large tensor is often memory that has just been mapped, and faulting that in by small pages
/// takes longer than most kernels do. NumPy gives the same advice for its arrays.
fn ask_for_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: the pages are within the tensor, and the advice does not change what they hold.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start.add(skipped).cast(), whole, libc::MADV_HUGEPAGE)
        };
    }
}

/// NumPy aligns to 16 bytes only, so the array is a view into one that is a little longer.
fn aligned_array<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    bytes: usize,
) -> PyResult<(Bound<'py, PyAny>, *mut u8)> {
    // SAFETY: NumPy takes the references to the dtypes and to the base, and only reads the shapes,
    // whose sizes are below 2^60. The view ends within the base.
    unsafe {
        let new = |dtype, shape: &[usize], start: *mut u8| {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                npyffi::get_type_object(py, NpyTypes::PyArray_Type),
                dtype::to_numpy(py, dtype)?.into_dtype_ptr(),
                shape.len() as _,
                shape.as_ptr().cast_mut().cast(),
                null_mut(),
                start.cast(),
                if start.is_null() { 0 } else { NPY_ARRAY_WRITEABLE },
                null_mut(),
            );
            PyResult::Ok(
                Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked::<PyUntypedArray>(),
            )
        };
        // Large arrays start 16 bytes into a page. A result that is streamed just ahead of that, page
        // for page, stalls each load of its operands: six times slower on AMD's Zen 3.
        let alignment = if bytes < 1 << 20 { Buffer::ALIGNMENT } else { 4096 };
        let base = new(DType::U8, &[bytes + alignment], null_mut())?;
        let start = (*base.as_array_ptr()).fields.data.cast::<u8>();
        let start = start.add(start.align_offset(alignment));
        let view = new(dtype, shape, start)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, view.as_array_ptr(), base.into_ptr()) {
            0 => Ok((view.into_any(), start)),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
