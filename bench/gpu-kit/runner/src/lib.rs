//! Runs one artifact at a time on the first GPU, in the same process and on the same stream as
//! PyTorch, so that both are timed alike. Each function replies in JSON, with `Ok` or `Err`.

use std::cell::RefCell;
use std::error::Error;
use std::ffi::{CStr, CString, c_char};
use std::slice;

use opweld_runtime::{Artifact, DType, Device, DeviceTensor, Module, Port, Tensor};
use serde_json::{Value, json};

const GPU: Device = Device::Cuda(0);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Loaded {
    module: Module,
    /// Of the inputs and then the outputs.
    types: Vec<(DType, Vec<usize>)>,
}

thread_local! {
    static LOADED: RefCell<Option<Loaded>> = const { RefCell::new(None) };
    static REPLY: RefCell<CString> = RefCell::default();
}

/// The reply lasts until the next.
fn reply(result: Result<Value>) -> *const c_char {
    let text = json!(result.map_err(|error| error.to_string())).to_string();
    REPLY.set(CString::new(text).unwrap_or_default());
    REPLY.with_borrow(|reply| reply.as_ptr())
}

fn with_loaded(call: impl FnOnce(&mut Loaded) -> Result<Value>) -> *const c_char {
    reply(LOADED.with_borrow_mut(|loaded| call(loaded.as_mut().ok_or("no artifact is loaded")?)))
}

/// Takes the place of the last artifact, and replies with the target and the ports.
#[unsafe(no_mangle)]
unsafe extern "C" fn kit_load(bytes: *const u8, len: usize) -> *const c_char {
    // SAFETY: the caller passes that many bytes.
    let bytes = unsafe { slice::from_raw_parts(bytes, len) };
    kit_unload();
    let loaded = || {
        let module = Module::on(Artifact::from_bytes(bytes.to_vec())?, GPU)?;
        let ports = |ports: &[Port]| {
            Vec::from_iter(ports.iter().map(|port| json!([port.name, port.ty.dtype])))
        };
        let (inputs, outputs) =
            (ports(module.signature().inputs()), ports(module.signature().outputs()));
        let description = json!({"target": module.target(), "inputs": inputs, "outputs": outputs});
        LOADED.set(Some(Loaded { module, types: Vec::new() }));
        Ok(description)
    };
    reply(loaded())
}

#[unsafe(no_mangle)]
extern "C" fn kit_unload() {
    LOADED.set(None);
}

/// Takes the inputs' dtypes and shapes, and replies with the outputs' shapes.
#[unsafe(no_mangle)]
unsafe extern "C" fn kit_prepare(inputs: *const c_char) -> *const c_char {
    // SAFETY: the caller passes a C string.
    let inputs = unsafe { CStr::from_ptr(inputs) };
    with_loaded(|Loaded { module, types }| {
        *types = serde_json::from_slice(inputs.to_bytes())?;
        let shapes = module.output_shapes(&at(types, &vec![0; types.len()]))?;
        types.extend(
            module.signature().outputs().iter().map(|port| port.ty.dtype).zip(shapes.clone()),
        );
        Ok(json!(shapes))
    })
}

fn at<'a>(types: &'a [(DType, Vec<usize>)], addresses: &[u64]) -> Vec<DeviceTensor<'a>> {
    let tensors = types.iter().zip(addresses);
    tensors
        .map(|((dtype, shape), &address)| DeviceTensor {
            device: GPU,
            address,
            dtype: *dtype,
            shape,
        })
        .collect()
}

/// Queues a call on the GPU's memory, at the addresses of the inputs and then the outputs.
#[unsafe(no_mangle)]
unsafe extern "C" fn kit_enqueue(addresses: *const u64, stream: usize) -> *const c_char {
    with_loaded(|Loaded { module, types }| {
        // SAFETY: the caller passes a tensor of each prepared type, and a stream of the GPU.
        unsafe {
            let tensors = at(types, slice::from_raw_parts(addresses, types.len()));
            let (inputs, outputs) = tensors.split_at(module.signature().inputs().len());
            module.enqueue(inputs, outputs, stream)?;
        }
        Ok(Value::Null)
    })
}

/// Makes a call on the host's memory, likewise.
#[unsafe(no_mangle)]
unsafe extern "C" fn kit_run(addresses: *const *mut u8) -> *const c_char {
    with_loaded(|Loaded { module, types }| {
        // SAFETY: the caller passes a tensor of each prepared type.
        unsafe {
            let addresses = slice::from_raw_parts(addresses, types.len());
            let (inputs, outputs) = addresses.split_at(module.signature().inputs().len());
            let copies = inputs.iter().zip(types).map(|(&from, (dtype, shape))| {
                Tensor::filled(*dtype, shape, |to| from.copy_to(to.as_mut_ptr(), to.len()))
            });
            let copies = copies.collect::<std::result::Result<Vec<_>, _>>()?;
            for (result, to) in module.run(&Vec::from_iter(&copies))?.iter().zip(outputs) {
                to.copy_from(result.bytes().as_ptr(), result.bytes().len());
            }
        }
        Ok(Value::Null)
    })
}
