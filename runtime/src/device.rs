//! Where a module runs, and calls on tensors that are already on a GPU.

use std::fmt;

use itertools::Itertools;
use opweld_ir::{DType, Port, RunError};

use crate::cuda::{Event, Gpu};
use crate::workspace::OnDevice;
use crate::{Call, Module};

/// What kernels take a buffer to be aligned to.
const VECTOR_BYTES: u64 = 16;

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

/// Memory on a GPU that a call may use as it likes.
#[derive(Debug, Clone, Copy)]
pub struct DeviceMemory {
    /// A multiple of 16.
    pub address: u64,
    pub len: usize,
}

/// A point in a stream's work.
pub struct Mark(Event);

impl Mark {
    /// Whether the GPU is done with all that was queued before it. It does not wait.
    pub fn has_passed(&self) -> bool {
        self.0.has_passed()
    }
}

impl Module {
    /// The shapes of the outputs for inputs like these, whose addresses play no part.
    pub fn output_shapes(&self, inputs: &[DeviceTensor]) -> Result<Vec<Vec<usize>>, RunError> {
        let call = self.prepare(inputs.iter().map(|tensor| (tensor.dtype, tensor.shape)))?;
        call.check_shapes()?;
        Ok(call.output_shapes().to_vec())
    }

    /// Queues a call on a `CUstream` of the module's GPU, or on the default stream for zero. It
    /// waits for the GPU only if the module's arena has to grow, and may be captured in a CUDA graph.
    ///
    /// A bad index or divisor is reported later, by a call or by [`Module::synchronize`]. An output
    /// may overlap inputs, with the results of the pure graph. A graph with control flow, or with
    /// sizes that depend on data, does wait, and cannot be captured.
    ///
    /// # Safety
    /// The stream belongs to the GPU's primary context. Each tensor's memory is as large as its
    /// type says, and lives until the stream has done the work. The module outlives any CUDA graph
    /// that the call is captured in.
    pub unsafe fn enqueue(
        &self,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
        stream: usize,
    ) -> Result<(), RunError> {
        let (mut call, len) = self.stage(inputs, outputs)?;
        // SAFETY: the caller's, and the types have been checked.
        unsafe { call.enqueue(inputs, outputs, None, len, stream) }
    }

    /// Like [`Module::enqueue`], for outputs whose shapes may depend on data. `allocate` gives the
    /// address of each output in turn, for its position and its shape.
    ///
    /// # Safety
    /// That of [`Module::enqueue`], and `allocate` gives new memory of that size.
    pub unsafe fn enqueue_allocating(
        &self,
        inputs: &[DeviceTensor],
        stream: usize,
        mut allocate: impl FnMut(usize, &[usize]) -> Result<u64, RunError>,
    ) -> Result<(), RunError> {
        self.check_devices(inputs, &[])?;
        let mut call = self.prepare(inputs.iter().map(|tensor| (tensor.dtype, tensor.shape)))?;
        let is_late = call.lacks_shapes();
        if is_late {
            // SAFETY: the caller's.
            unsafe { call.walk_on_gpu(inputs, stream) }?;
        }
        let shapes = call.output_shapes().to_vec();
        let mut outputs = Vec::new();
        for (index, (port, shape)) in self.signature().outputs().iter().zip(&shapes).enumerate() {
            let address = allocate(index, shape)?;
            outputs.push(DeviceTensor {
                device: self.device(),
                address,
                dtype: port.ty.dtype,
                shape,
            });
        }
        // SAFETY: the caller's.
        unsafe {
            if is_late {
                call.deliver_on_gpu(&outputs, stream)
            } else {
                self.enqueue(inputs, &outputs, stream)
            }
        }
    }

    /// The memory that [`Module::enqueue_in`] needs for a call on these very tensors.
    pub fn workspace_bytes(
        &self,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
    ) -> Result<usize, RunError> {
        self.stage(inputs, outputs).map(|(_, len)| len)
    }

    /// Like [`Module::enqueue`], with the caller's memory for all intermediates. It allocates nothing
    /// and never waits, so calls on different streams can overlap.
    ///
    /// # Safety
    /// That of [`Module::enqueue`]. Nothing else uses `workspace` until the stream has done the work.
    pub unsafe fn enqueue_in(
        &self,
        workspace: DeviceMemory,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
        stream: usize,
    ) -> Result<(), RunError> {
        let (mut call, needed) = self.stage(inputs, outputs)?;
        let DeviceMemory { address, len } = workspace;
        if len < needed || !address.is_multiple_of(VECTOR_BYTES) {
            return Err(RunError::Device(format!(
                "expected a workspace of {needed} bytes at a multiple of {VECTOR_BYTES}, but found \
                 {len} at {address:#x}"
            )));
        }
        // SAFETY: the caller's, and the types have been checked.
        unsafe { call.enqueue(inputs, outputs, Some(address), needed, stream) }
    }

    /// Waits for the module's GPU, if it has one, and gives the error of any call that failed there.
    pub fn synchronize(&self) -> Result<(), RunError> {
        self.gpus().into_iter().try_for_each(Gpu::synchronize)
    }

    /// Marks the end of what has been queued on a stream, to learn when its tensors may be freed.
    /// There is no mark on a CPU, or while the stream is being captured.
    ///
    /// # Safety
    /// The stream belongs to the GPU's primary context.
    pub unsafe fn mark(&self, stream: usize) -> Result<Option<Mark>, RunError> {
        let Some(gpu) = self.first_gpu() else { return Ok(None) };
        // SAFETY: the caller's.
        Ok(unsafe { gpu.mark(stream) }?.map(Mark))
    }

    /// Checks a call's tensors, and finds which need copies. It gives the bytes of its workspace.
    fn stage(
        &self,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
    ) -> Result<(Call<'_>, usize), RunError> {
        self.check_devices(inputs, outputs)?;
        let mut call = self.prepare(inputs.iter().map(|tensor| (tensor.dtype, tensor.shape)))?;
        call.check_shapes()?;
        check_outputs(self.signature().outputs(), call.output_shapes(), outputs)?;
        let len = call.place_on_gpu(inputs, outputs)?;
        Ok((call, len))
    }

    fn check_devices(
        &self,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
    ) -> Result<(), RunError> {
        let signature = self.signature();
        let device = self.device();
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
        Ok(())
    }
}

impl Call<'_> {
    /// Finds which tensors need copies, and gives the bytes of the workspace.
    pub(crate) fn place_on_gpu(
        &mut self,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
    ) -> Result<usize, RunError> {
        let on_device = |&DeviceTensor { address, .. }: &DeviceTensor, is_safe: bool| {
            let is_direct = is_safe && address.is_multiple_of(VECTOR_BYTES);
            OnDevice { address, is_direct, copy: None }
        };
        self.workspace.device_tensors.clear();
        self.workspace.device_tensors.extend(inputs.iter().map(|input| on_device(input, true)));
        for (index, output) in outputs.iter().enumerate() {
            self.check_apart(index, |other| outputs[other].address as usize)?;
            let input_start = |input: usize| inputs[input].address as usize;
            let is_safe = self.spares_inputs(index, output.address as usize, input_start);
            self.workspace.device_tensors.push(on_device(output, is_safe));
        }
        Ok(self.workspace.stage_on_device())
    }

    /// # Safety
    /// That of [`Module::enqueue_in`], and the tensors have been placed.
    unsafe fn enqueue(
        &mut self,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
        memory: Option<u64>,
        len: usize,
        stream: usize,
    ) -> Result<(), RunError> {
        let Some(executable) = self.module.executable(&self.workspace) else {
            // SAFETY: the caller's.
            return unsafe {
                self.walk_on_gpu(inputs, stream).and_then(|()| self.deliver_on_gpu(outputs, stream))
            };
        };
        self.workspace.call_number = self.module.count_call();
        let gpu = executable.gpu.as_ref().ok_or_else(on_cpu)?;
        // SAFETY: the caller's.
        unsafe { gpu.enqueue(&mut self.workspace, memory, len, stream, None) }
    }
}

fn on_cpu() -> RunError {
    RunError::Device("the module runs on cpu, which has no streams; load it on a GPU".into())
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
