//! Where a module runs, and calls on tensors that are already on a GPU.

use std::fmt;

use itertools::Itertools;
use opweld_ir::{DType, Port, RunError};

use crate::Module;

/// Where a module runs, or where a tensor's memory is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    Cpu,
    /// An NVIDIA GPU, numbered as its driver and PyTorch number them.
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

/// A dense, row-major array in memory that the caller owns.
#[derive(Debug, Clone, Copy)]
pub struct DeviceTensor<'a> {
    pub device: Device,
    /// It is used in place if it is a multiple of 16, and otherwise through a copy.
    pub address: u64,
    pub dtype: DType,
    pub shape: &'a [usize],
}

impl Module {
    /// The shapes of the outputs for inputs like these, whose addresses play no part.
    pub fn output_shapes(&self, inputs: &[DeviceTensor]) -> Result<Vec<Vec<usize>>, RunError> {
        let call = self.prepare(inputs.iter().map(|tensor| (tensor.dtype, tensor.shape)))?;
        Ok(call.output_shapes().to_vec())
    }

    /// Queues a call on a `CUstream` of the module's GPU, or on the default stream for zero. It
    /// waits for the GPU only if the graph has indices to check, or needs a larger arena.
    ///
    /// # Safety
    /// The stream belongs to the GPU's primary context. Each tensor's memory is as large as its
    /// type says, and lives until the stream has done the work. No output overlaps another tensor.
    pub unsafe fn enqueue(
        &self,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
        stream: usize,
    ) -> Result<(), RunError> {
        let (signature, device) = (self.signature(), self.device());
        let on_cpu = || {
            RunError::Device(
                "the module runs on cpu, which has no streams; load it on a GPU".into(),
            )
        };
        if device == Device::Cpu {
            return Err(on_cpu());
        }
        let named =
            signature.inputs().iter().zip(inputs).chain(signature.outputs().iter().zip(outputs));
        if named.clone().any(|(_, tensor)| tensor.device != device) {
            let found =
                named.map(|(port, tensor)| format!("`{}` is on {}", port.name, tensor.device));
            return Err(RunError::Device(format!(
                "expected every tensor on {device}, where the module is, but {}",
                found.format(", ")
            )));
        }
        let call = self.prepare(inputs.iter().map(|tensor| (tensor.dtype, tensor.shape)))?;
        check_outputs(signature.outputs(), call.output_shapes(), outputs)?;
        let gpu = self.executable(&call.workspace).gpu.as_ref().ok_or_else(on_cpu)?;
        // SAFETY: the caller's, and the types have been checked.
        unsafe { gpu.enqueue(&call.workspace, inputs, outputs, stream) }
    }
}

fn check_outputs(
    ports: &[Port],
    shapes: &[Vec<usize>],
    found: &[DeviceTensor],
) -> Result<(), RunError> {
    if let Some(last) = ports.last().filter(|_| found.len() > ports.len()) {
        return Err(RunError::output(
            &last.name,
            "it to be the last",
            format!("{} outputs", found.len()),
        ));
    }
    for (index, (Port { name, ty, .. }, shape)) in ports.iter().zip(shapes).enumerate() {
        let found = found.get(index).map(|tensor| (tensor.dtype, tensor.shape));
        if found != Some((ty.dtype, shape)) {
            let found = found.map_or("none".into(), |(dtype, shape)| format!("{dtype}{shape:?}"));
            return Err(RunError::output(name, format!("{}{shape:?}", ty.dtype), found));
        }
    }
    Ok(())
}
