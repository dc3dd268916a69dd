//! A call in which the emulator can check each tensor by itself.

use std::error::Error;

use cudarc::driver::{CudaContext, DevicePtr};
use opweld_runtime::{Device, DeviceTensor, Module, Tensor};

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
    let at = |tensor, address| {
        let tensor: &Tensor = tensor;
        DeviceTensor { device, address, dtype: tensor.dtype(), shape: tensor.shape() }
    };
    let shapes = module.output_shapes(&Vec::from_iter(inputs.iter().map(|input| at(input, 0))))?;
    let ports = module.signature().outputs().iter().zip(shapes);
    let blanks: Vec<_> = ports
        .map(|(port, shape)| Tensor::zeros(port.ty.dtype, &shape))
        .collect::<Result<_, _>>()?;

    let mut memory = Vec::new();
    let mut tensors = Vec::new();
    for (index, tensor) in inputs.iter().copied().chain(&blanks).enumerate() {
        let allocation = match tensor.bytes() {
            [] => None,
            bytes if index < inputs.len() => Some(stream.clone_htod(bytes)?),
            // SAFETY: the emulator refuses to read what has not been written.
            bytes => Some(unsafe { stream.alloc::<u8>(bytes.len()) }?),
        };
        tensors
            .push(at(tensor, allocation.as_ref().map_or(0, |bytes| bytes.device_ptr(&stream).0)));
        memory.push(allocation);
    }
    let (sources, results) = tensors.split_at(inputs.len());
    // SAFETY: each tensor has its memory until the end of this function.
    unsafe { module.enqueue(sources, results, 0) }?;
    module.synchronize()?;

    let outputs = blanks.iter().zip(&memory[inputs.len()..]).map(|(blank, allocation)| {
        let bytes = allocation.as_ref().map(|bytes| stream.clone_dtoh(bytes)).transpose()?;
        Ok(Tensor::from_bytes(blank.dtype(), blank.shape(), bytes.unwrap_or_default())?)
    });
    outputs.collect()
}
