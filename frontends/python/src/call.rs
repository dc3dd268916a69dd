//! One call: its inputs borrowed, memory found for its outputs, and the GIL let go meanwhile.

use std::cell::Cell;

use itertools::{Itertools, izip};
use opweld::{
    DType, Device, DeviceMemory, DeviceTensor, Graph, Module, Port, RunError, Signature, Tensor,
};
use opweld_ir::{Buffer, byte_length};
use opweld_runtime::{Destination, Interrupt, ThreadProvider};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Array, Framework};
use crate::interrupt::{Signals, cancellable};
use crate::{error, in_flight, threads};

pub(crate) type Objects<'py> = Vec<Bound<'py, PyAny>>;

thread_local! {
    /// A model under `torch.compile` is many modules, whose arenas together could be larger than all
    /// that eager holds. They share this one.
    static TORCH_ARENA: Cell<Buffer> = Cell::default();
}

pub(crate) struct Call<'a, 'py> {
    pub py: Python<'py>,
    outputs: &'a [Port],
    pub inputs: Vec<Array<'py>>,
    into: &'a [Option<Bound<'py, PyAny>>],
    pub framework: Framework,
    provider: Option<ThreadProvider>,
    shares_arena: bool,
    /// Where the tensors are.
    pub device: Device,
}

struct Output<'py> {
    object: Bound<'py, PyAny>,
    start: *mut u8,
    /// Present if the memory is the caller's.
    given: Option<Array<'py>>,
}

/// Lets addresses pass to the code that runs while other Python threads do.
pub(crate) struct Addresses<T>(pub Vec<T>);

// SAFETY: the arrays that they point into outlive the call.
unsafe impl<T> Sync for Addresses<T> {}

impl<'a, 'py> Call<'a, 'py> {
    pub fn new(
        signature: &'a Signature,
        objects: &Bound<'py, PyTuple>,
        into: &'a [Option<Bound<'py, PyAny>>],
        as_torch: bool,
        gpu: Option<usize>,
    ) -> PyResult<Self> {
        let mut names = signature.inputs().iter().map(|port| port.name.as_str());
        let read = |object| Array::to_read(names.next().unwrap_or("extra"), &object);
        let inputs: Vec<_> = objects.iter().map(read).try_collect()?;
        let is_torch = as_torch || inputs.iter().any(|array| array.framework == Framework::Torch);
        let framework = if is_torch { Framework::Torch } else { Framework::Numpy };
        // If the inputs are on several devices, the runtime says so.
        let found = inputs.iter().map(|array| array.device).find(|&device| device != Device::Cpu);
        let device = found.or(gpu.map(Device::Cuda)).unwrap_or(Device::Cpu);
        let outputs = signature.outputs();
        let provider = if as_torch { threads::of_pytorch() } else { None };
        Ok(Self {
            py: objects.py(),
            outputs,
            inputs,
            into,
            framework,
            provider,
            shares_arena: as_torch,
            device,
        })
    }

    pub fn run(self, module: &Module) -> PyResult<Objects<'py>> {
        if self.device != Device::Cpu {
            return self.enqueue(module);
        }
        let types = self.inputs.iter().map(|array| (array.dtype, &array.shape[..]));
        let mut call = module.prepare_with(self.provider, types).map_err(error)?;
        let from = &Addresses(self.inputs.iter().map(|array| array.start.cast_const()).collect());
        if call.lacks_shapes() {
            // SAFETY: every array is dense, on the CPU, and of the type that the call was prepared for.
            self.watched(&mut call, |call, stops| unsafe {
                call.find_shapes(Some(stops), &from.0)
            })?;
        }
        let outputs = self.provide(call.output_shapes().iter().map(Vec::as_slice))?;
        let to =
            |output: &Output| Destination { start: output.start, is_fresh: output.given.is_none() };
        let to = &Addresses(outputs.iter().map(to).collect());
        // SAFETY: as above.
        self.watched(&mut call, |call, stops| unsafe {
            call.run_until(Some(stops), &from.0, &to.0)
        })?;
        Ok(outputs.into_iter().map(|output| output.object).collect())
    }

    /// Runs `work` without the GIL, and tells it when a signal is to stop it.
    fn watched(
        &self,
        call: &mut opweld_runtime::Call,
        work: impl FnOnce(&mut opweld_runtime::Call, Interrupt) -> Result<(), RunError> + Send,
    ) -> PyResult<()> {
        let signals = Signals::default();
        let mut arena = if self.shares_arena { Some(TORCH_ARENA.take()) } else { None };
        if let Some(arena) = &mut arena {
            call.swap_arena(arena).map_err(error)?;
        }
        let result = self.py.detach(|| work(call, &|| signals.have_raised()));
        if let Some(mut arena) = arena {
            call.swap_arena(&mut arena).map_err(error)?;
            TORCH_ARENA.set(arena);
        }
        signals.into_result()?;
        result.map_err(error)
    }

    pub fn interpret(&self, graph: &Graph) -> PyResult<Objects<'py>> {
        if self.device != Device::Cpu {
            return Err(error(format!("the interpreter cannot run on {}", self.device)));
        }
        let tensors: Vec<_> = self.inputs.iter().map(Array::to_tensor).try_collect()?;
        let results =
            cancellable(self.py, || opweld::interpret(graph, &tensors.iter().collect_vec()))?;
        self.deliver(&results.map_err(error)?)
    }

    /// Copies results to the outputs of a call on the CPU.
    pub fn deliver(&self, results: &[Tensor]) -> PyResult<Objects<'py>> {
        let outputs = self.provide(results.iter().map(Tensor::shape))?;
        for (bytes, output) in results.iter().map(Tensor::bytes).zip(&outputs) {
            // SAFETY: the output is on the CPU and has the result's type, and that is new memory.
            unsafe { output.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        Ok(outputs.into_iter().map(|output| output.object).collect())
    }

    fn enqueue(self, module: &Module) -> PyResult<Objects<'py>> {
        in_flight::release_finished(self.py);
        let inputs = self.inputs.iter().map(|array| DeviceTensor {
            device: array.device,
            address: array.start.addr() as u64,
            dtype: array.dtype,
            shape: &array.shape,
        });
        let inputs = inputs.collect_vec();
        // New sizes may have the driver compile another program.
        let shapes = match self.py.detach(|| module.output_shapes(&inputs)) {
            Err(RunError::LateShape { .. }) => return self.enqueue_allocating(module, &inputs),
            shapes => shapes.map_err(error)?,
        };
        let outputs = self.provide(shapes.iter().map(Vec::as_slice))?;
        let results = izip!(&outputs, self.outputs, &shapes).map(|(output, port, shape)| {
            let address = output.start.addr() as u64;
            DeviceTensor { device: self.device, address, dtype: port.ty.dtype, shape }
        });
        let results = results.collect_vec();
        let stream = self.stream(&outputs)?;

        let queued = if self.framework == Framework::Torch {
            let len = module.workspace_bytes(&inputs, &results).map_err(error)?;
            let (_tensor, workspace) = self.workspace(len)?;
            // SAFETY: the memory is of these types, and PyTorch frees it in the stream's order.
            self.py.detach(|| unsafe { module.enqueue_in(workspace, &inputs, &results, stream) })
        } else {
            // SAFETY: the memory is of these types, and is held below until the work is done.
            self.py.detach(|| unsafe { module.enqueue(&inputs, &results, stream) })
        };

        let (objects, given): (Vec<_>, Vec<_>) =
            outputs.into_iter().map(|output| (output.object, output.given)).unzip();
        let arrays = self.inputs.into_iter().chain(given.into_iter().flatten());
        let leases = arrays.filter_map(Array::into_lease).collect_vec();
        if !leases.is_empty() {
            // SAFETY: it is the stream that the tensors were lent on.
            if let Some(mark) = unsafe { module.mark(stream) }.map_err(error)? {
                in_flight::hold(mark, leases);
            }
        }
        queued.map_err(error)?;
        Ok(objects)
    }

    /// Such a call waits for the GPU, so nothing has to be kept alive after it.
    fn enqueue_allocating(
        &self,
        module: &Module,
        inputs: &[DeviceTensor],
    ) -> PyResult<Objects<'py>> {
        let stream = self.inputs.first().map_or(0, |array| array.stream);
        let mut objects = Vec::new();
        let allocate = |index: usize, shape: &[usize]| {
            let output = self
                .provide_one(index, shape)
                .map_err(|cause| RunError::Device(cause.to_string()))?;
            objects.push(output.object);
            Ok(output.start.addr() as u64)
        };
        // SAFETY: the memory is of these types, and is held until the call is over.
        unsafe { module.enqueue_allocating(inputs, stream, allocate) }.map_err(error)?;
        Ok(objects)
    }

    /// So many bytes from PyTorch's allocator, with the tensor that owns them.
    fn workspace(&self, len: usize) -> PyResult<(Option<Bound<'py, PyAny>>, DeviceMemory)> {
        if len == 0 {
            return Ok((None, DeviceMemory { address: 0, len }));
        }
        let (tensor, start) =
            Framework::Torch.allocate(self.py, self.device, DType::U8, &[len], len)?;
        Ok((Some(tensor), DeviceMemory { address: start.addr() as u64, len }))
    }

    fn stream(&self, outputs: &[Output]) -> PyResult<usize> {
        let arrays = self.inputs.iter().chain(outputs.iter().flat_map(|output| &output.given));
        let on_device = arrays.filter(|array| array.device == self.device);
        match on_device.map(|array| array.stream).all_equal_value() {
            Ok(stream) => Ok(stream),
            Err(None) => Ok(Array::to_read("new", &outputs[0].object)?.stream),
            Err(Some(_)) => {
                Err(error("expected tensors that are ready on one stream, but found several"))
            }
        }
    }

    /// Memory for each output: the caller's where there is some, and otherwise new.
    fn provide<'s>(&self, shapes: impl Iterator<Item = &'s [usize]>) -> PyResult<Vec<Output<'py>>> {
        shapes.enumerate().map(|(index, shape)| self.provide_one(index, shape)).collect()
    }

    fn provide_one(&self, index: usize, shape: &[usize]) -> PyResult<Output<'py>> {
        let port = &self.outputs[index];
        let Some(Some(object)) = self.into.get(index) else { return self.allocate(port, shape) };
        let array = Array::to_write(&port.name, object, self.device, port.ty.dtype, shape)?;
        Ok(Output { object: object.clone(), start: array.start, given: Some(array) })
    }

    fn allocate(&self, port: &Port, shape: &[usize]) -> PyResult<Output<'py>> {
        let dtype = port.ty.dtype;
        let device = self.device;
        let bytes = byte_length(dtype, shape).map_err(error)?;
        let (object, start) = self.framework.allocate(self.py, device, dtype, shape, bytes)?;
        Ok(Output { object, start, given: None })
    }
}
