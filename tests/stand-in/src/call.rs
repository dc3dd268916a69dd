//! A call in which the emulator can check each tensor by itself.

use std::error::Error;

use cudarc::driver::{CudaContext, CudaSlice, DevicePtr};
use opweld_runtime::{Device, DeviceTensor, Module, RunError, Tensor};

/// As [`Module::run`], but each input and output has an allocation of its own, and exactly its size.
/// In `run`'s arena, the emulator could see neither an access past a tensor's end nor a result that
/// only an earlier call wrote.
pub fn call(
    module: &Module,
    inputs: &[&Tensor],
) -> Result<Vec<Tensor>, Box<dyn Error + Send + Sync>> {
    let device @ Device::Cuda(ordinal) = module.device() else {
        return Err("the module is not on a GPU".into());
    };
    let stream = CudaContext::new(ordinal)?.default_stream();
    let address = |memory: &Option<CudaSlice<u8>>| {
        memory.as_ref().map_or(0, |bytes| bytes.device_ptr(&stream).0)
    };

    let mut copies = Vec::new();
    let mut sources = Vec::new();
    for input in inputs {
        let bytes = Some(input.bytes()).filter(|bytes| !bytes.is_empty());
        let copy = bytes.map(|bytes| stream.clone_htod(bytes)).transpose()?;
        let (dtype, shape) = (input.dtype(), input.shape());
        sources.push(DeviceTensor { device, address: address(&copy), dtype, shape });
        copies.push(copy);
    }

    let mut results = Vec::new();
    let allocate = |position: usize, shape: &[usize]| {
        let blank = Tensor::zeros(module.signature().outputs()[position].ty.dtype, shape)?;
        let len = Some(blank.bytes().len()).filter(|&len| len > 0);
        // SAFETY: the emulator refuses to read what has not been written.
        let memory = len.map(|len| unsafe { stream.alloc::<u8>(len) }).transpose();
        let memory = memory.map_err(|error| RunError::Device(error.to_string()))?;
        let start = address(&memory);
        results.push((blank, memory));
        Ok(start)
    };
    // SAFETY: each tensor has its memory until the end of this function.
    unsafe { module.enqueue_allocating(&sources, 0, allocate) }?;
    module.synchronize()?;

    let outputs = results.iter().map(|(blank, memory)| {
        let bytes = memory.as_ref().map(|bytes| stream.clone_dtoh(bytes)).transpose()?;
        Ok(Tensor::from_bytes(blank.dtype(), blank.shape(), bytes.unwrap_or_default())?)
    });
    outputs.collect()
}
