//! Modules, their functions, and launches.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;

use opweld_emulator::{Cause, Launch};

use super::context::{current, current_in_any_state};
use super::error::{Code, Error};
use super::stream::{new_handle, on};
use super::{Function, Gpu, Handle, Out};

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const MOST_DYNAMIC_SHARED: c_int = 8;

export! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) {
        // SAFETY: an image of PTX is a C string.
        let text = unsafe { CStr::from_ptr(image) }.to_str().or(Err(Code::InvalidPtx))?;
        let mut gpu = current()?;
        let (handle, loaded) = (new_handle(), gpu.device.load(text)?);
        gpu.modules.insert(handle, loaded);
        module.set(handle)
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
        let (handle, kernel) = (new_handle(), kernel.ok_or(Code::NotFound)?.clone());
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
        let Gpu { device, functions, broken, log, .. } = &mut *on(stream)?;
        let Function { kernel, allowed_shared, .. } = functions.get(&function).ok_or(Code::InvalidHandle)?;
        Code::InvalidValue.unless(!arguments.is_null() || kernel.parameter_sizes().count() == 0)?;
        // SAFETY: the caller has a pointer to a value for each of the kernel's parameters.
        let argument = |(index, size)| unsafe { slice::from_raw_parts(*arguments.add(index), size) };
        let launch = Launch {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared: dynamic_shared as usize,
            allowed_shared: *allowed_shared,
            arguments: &kernel.parameter_sizes().enumerate().map(argument).collect::<Vec<_>>(),
        };
        let traffic = device.launch(kernel, &launch).inspect_err(|fault| {
            *broken = (fault.cause != Cause::BadLaunch).then(|| Error::from(fault.clone()));
        })?;
        log.launches.push(traffic);
        log.streams.push(stream);
        Ok(())
    }
}
