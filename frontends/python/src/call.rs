//! One call: its inputs borrowed, memory found for its outputs, and the GIL let go meanwhile.

use itertools::{Itertools, izip};
use opweld::{Device, DeviceTensor, Graph, Module, Port, Signature, Tensor};
use opweld_ir::byte_length;
use opweld_runtime::{Destination, Lender};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Array, Framework};
use crate::interrupt::{Signals, cancellable};
use crate::{error, threads};

type Objects<'py> = Vec<Bound<'py, PyAny>>;

pub(crate) struct Call<'a, 'py> {
    py: Python<'py>,
    outputs: &'a [Port],
    inputs: Vec<Array<'py>>,
    into: &'a [Option<Bound<'py, PyAny>>],
    framework: Framework,
    lender: Option<Lender>,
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
struct Addresses<T>(Vec<T>);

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
        let (outputs, lender) = (signature.outputs(), as_torch.then(threads::of_pytorch).flatten());
        Ok(Self { py: objects.py(), outputs, inputs, into, framework, lender, device })
    }

    pub fn run(&self, module: &Module) -> PyResult<Objects<'py>> {
        if self.device != Device::Cpu {
            return self.enqueue(module);
        }
        let types = self.inputs.iter().map(|array| (array.dtype, &array.shape[..]));
        let mut call = module.prepare_with(self.lender, types).map_err(error)?;
        let outputs = self.provide(call.output_shapes().iter().map(Vec::as_slice))?;
        let to =
            |output: &Output| Destination { start: output.start, is_fresh: output.given.is_none() };
        let from = &Addresses(self.inputs.iter().map(|array| array.start.cast_const()).collect());
        let to = &Addresses(outputs.iter().map(to).collect());
        let signals = Signals::default();
        let is_interrupted = &|| signals.have_raised();
        // SAFETY: every array is dense, on the CPU, and of the type that the call was prepared for.
        let run = move || unsafe { call.run_until(Some(is_interrupted), &from.0, &to.0) };
        let result = self.py.detach(run);
        signals.into_result()?;
        result.map_err(error)?;
        Ok(outputs.into_iter().map(|output| output.object).collect())
    }

    pub fn interpret(&self, graph: &Graph) -> PyResult<Objects<'py>> {
        if self.device != Device::Cpu {
            return Err(error(format!("the interpreter cannot run on {}", self.device)));
        }
        let tensors: Vec<_> = self.inputs.iter().map(Array::to_tensor).try_collect()?;
        let results =
            cancellable(self.py, || opweld::interpret(graph, &tensors.iter().collect_vec()))?;
        let results = results.map_err(error)?;
        let outputs = self.provide(results.iter().map(Tensor::shape))?;
        for (bytes, output) in results.iter().map(Tensor::bytes).zip(&outputs) {
            // SAFETY: the output is on the CPU and has the result's type, and that is new memory.
            unsafe { output.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        Ok(outputs.into_iter().map(|output| output.object).collect())
    }

    fn enqueue(&self, module: &Module) -> PyResult<Objects<'py>> {
        let inputs = self.inputs.iter().map(|array| DeviceTensor {
            device: array.device,
            address: array.start.addr() as u64,
            dtype: array.dtype,
            shape: &array.shape,
        });
        let inputs = inputs.collect_vec();
        let shapes = module.output_shapes(&inputs).map_err(error)?;
        let outputs = self.provide(shapes.iter().map(Vec::as_slice))?;

        // A GPU's kernels never write in place, so such an output is made aside and copied.
        let given = || outputs.iter().flat_map(|output| &output.given);
        let is_shared = |own: &Array| {
            self.inputs
                .iter()
                .chain(given())
                .any(|other| !std::ptr::eq(own, other) && own.overlaps(other))
        };
        let aside = |(output, port, shape): (&Output, &Port, &Vec<usize>)| {
            output
                .given
                .as_ref()
                .is_some_and(is_shared)
                .then(|| self.allocate(port, shape))
                .transpose()
        };
        let asides: Vec<_> = izip!(&outputs, self.outputs, &shapes).map(aside).try_collect()?;
        let results =
            izip!(&outputs, &asides, self.outputs, &shapes).map(|(own, aside, port, shape)| {
                let address = aside.as_ref().unwrap_or(own).start.addr() as u64;
                DeviceTensor { device: self.device, address, dtype: port.ty.dtype, shape }
            });
        let (results, stream) = (results.collect_vec(), self.stream(&outputs)?);
        // SAFETY: the memory is of these types and apart. Its owner frees it in the stream's order.
        self.py.detach(|| unsafe { module.enqueue(&inputs, &results, stream) }).map_err(error)?;
        for (output, aside) in outputs.iter().zip(asides) {
            aside.map(|aside| output.object.call_method1("copy_", (aside.object,))).transpose()?;
        }
        Ok(outputs.into_iter().map(|output| output.object).collect())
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
        let output = |(index, (port, shape)): (usize, (&Port, _))| match self.into.get(index) {
            Some(Some(object)) => {
                let array = Array::to_write(&port.name, object, self.device, port.ty.dtype, shape)?;
                Ok(Output { object: object.clone(), start: array.start, given: Some(array) })
            }
            _ => self.allocate(port, shape),
        };
        self.outputs.iter().zip(shapes).enumerate().map(output).collect()
    }

    fn allocate(&self, port: &Port, shape: &[usize]) -> PyResult<Output<'py>> {
        let (dtype, device) = (port.ty.dtype, self.device);
        let bytes = byte_length(dtype, shape).map_err(error)?;
        let (object, start) = self.framework.allocate(self.py, device, dtype, shape, bytes)?;
        Ok(Output { object, start, given: None })
    }
}
