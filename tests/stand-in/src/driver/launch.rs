//! Modules, their functions, and launches.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;

use opweld_emulator::{Cause, Launch};

use super::context::{current, current_in_any_state};
use super::error::{Code, Error, Result};
use super::stream::{Work, new_handle, on};
use super::{Function, Gpu, Handle, Out};

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const MOST_DYNAMIC_SHARED: c_int = 8;

/// `CU_JIT_ERROR_LOG_BUFFER`, and the option for its size.
const ERROR_LOG: u32 = 5;
const ERROR_LOG_BYTES: u32 = 6;

/// A launch, with copies of its arguments.
#[derive(Clone)]
pub struct KernelCall {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared: usize,
    arguments: Vec<Vec<u8>>,
}

impl Gpu {
    pub fn launch(&mut self, call: &KernelCall, stream: Handle) -> Result<()> {
        self.update_mapped()?;
        let Function { kernel, allowed_shared, .. } =
            self.functions.get(&call.function).ok_or(Code::InvalidHandle)?;
        let launch = Launch {
            grid: call.grid,
            block: call.block,
            dynamic_shared: call.dynamic_shared,
            allowed_shared: *allowed_shared,
            arguments: &call.arguments.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        };
        let traffic = self.device.launch(kernel, &launch).inspect_err(|fault| {
            self.broken = (fault.cause != Cause::BadLaunch).then(|| Error::from(fault.clone()));
        })?;
        self.log.launches.push(traffic);
        self.log.streams.push(stream);
        Ok(())
    }
}

/// As the real driver does, it says why it refuses a module only in the `log`.
///
/// # Safety
/// `image` is a C string.
unsafe fn load(module: Out<Handle>, image: *const c_char, log: Option<&mut [u8]>) -> Result<()> {
    // SAFETY: the caller's.
    let text = unsafe { CStr::from_ptr(image) }.to_str().or(Err(Code::InvalidPtx))?;
    let mut gpu = current()?;
    let loaded = gpu.device.load(text).map_err(|fault| match log {
        Some(log) if !log.is_empty() => {
            let mut text = fault.to_string().into_bytes();
            text.truncate(log.len() - 1);
            text.push(0);
            log[..text.len()].copy_from_slice(&text);
            Error::from(fault).without_details()
        }
        _ => Error::from(fault),
    })?;
    let handle = new_handle();
    gpu.modules.insert(handle, loaded);
    module.set(handle)
}

export! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) {
        // SAFETY: an image of PTX is a C string.
        unsafe { load(module, image, None) }
    }

    fn cuModuleLoadDataEx(
        module: Out<Handle>,
        image: *const c_char,
        count: u32,
        options: *const u32,
        values: *const *mut u8,
    ) {
        // SAFETY: the caller has so many options and values, and a log of the size that it gives.
        unsafe {
            let value = |option| {
                let position = (0..count as usize).find(|&own| *options.add(own) == option)?;
                Some(*values.add(position))
            };
            let log = value(ERROR_LOG).zip(value(ERROR_LOG_BYTES));
            load(module, image, log.map(|(start, len)| slice::from_raw_parts_mut(start, len.addr())))
        }
    }

    fn cuModuleUnload(module: Handle) {
        let mut gpu = current_in_any_state()?;
        gpu.functions.retain(|_, function| function.module != module);
        Code::InvalidHandle.unless(gpu.modules.remove(&module).is_some())
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: a name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let mut gpu = current()?;
        let kernel = gpu.modules.get(&module).ok_or(Code::InvalidHandle)?.kernel(&name);
        let handle = new_handle();
        let kernel = kernel.ok_or(Code::NotFound)?.clone();
        gpu.functions.insert(handle, Function { module, kernel, allowed_shared: None });
        function.set(handle)
    }

    fn cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int) {
        Code::NotSupported.unless(attribute == MOST_DYNAMIC_SHARED)?;
        let Gpu { device, functions, .. } = &mut *current()?;
        let function = functions.get_mut(&function).ok_or(Code::InvalidHandle)?;
        let room = device.model.shared_limit() - function.kernel.static_shared();
        let bytes = usize::try_from(value).ok().filter(|&bytes| bytes <= room);
        function.allowed_shared = Some(bytes.ok_or(Code::InvalidValue)?);
        Ok(())
    }

    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared: u32,
        stream: Handle,
        arguments: *const *const u8,
        extra: *const c_void,
    ) {
        Code::NotSupported.unless(extra.is_null())?;
        let mut gpu = on(stream)?;
        let kernel = &gpu.functions.get(&function).ok_or(Code::InvalidHandle)?.kernel;
        Code::InvalidValue.unless(!arguments.is_null() || kernel.parameter_sizes().count() == 0)?;
        // SAFETY: the caller has a pointer to a value for each of the kernel's parameters.
        let argument = |(index, size)| unsafe { slice::from_raw_parts(*arguments.add(index), size).to_vec() };
        let call = KernelCall {
            function,
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared: dynamic_shared as usize,
            arguments: kernel.parameter_sizes().enumerate().map(argument).collect(),
        };
        gpu.queue(stream, Work::Launch(call))
    }
}
