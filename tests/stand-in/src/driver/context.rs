//! Devices, and their primary contexts. A context's handle is one more than its device's ordinal.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, slice};

use opweld_emulator::Model;

use super::error::{Code, Result};
use super::{GPUS, Gpu, Handle, Out, gpu, lock};

static INITIALISED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The current context is the last.
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

fn initialised() -> Result<()> {
    Code::NotInitialized.unless(INITIALISED.load(Ordering::Relaxed))
}

pub fn current_context() -> Result<Handle> {
    initialised()?;
    Ok(STACK.with_borrow(|stack| stack.last().copied()).ok_or(Code::InvalidContext)?)
}

/// The current context's GPU, even if a kernel has broken it.
pub fn current_in_any_state() -> Result<MutexGuard<'static, Gpu>> {
    let gpu = gpu(current_context()? - 1)?;
    Code::InvalidContext.unless(gpu.retains > 0)?;
    Ok(gpu)
}

pub fn current() -> Result<MutexGuard<'static, Gpu>> {
    let gpu = current_in_any_state()?;
    gpu.broken.clone().map_or(Ok(gpu), Err)
}

fn attribute(model: &Model, attribute: c_int) -> Option<usize> {
    let capability = model.capability as usize;
    Some(match attribute {
        1 => 1024,                                                    // threads in a block
        2..=4 => Model::BLOCK_LIMIT[attribute as usize - 2] as usize, // the block's extent
        5..=7 => Model::GRID_LIMIT[attribute as usize - 5] as usize,  // the grid's
        8 => Model::DEFAULT_SHARED,                                   // shared memory in a block
        10 => 32,                                                     // the warp's size
        16 => model.multiprocessors as usize,                         // multiprocessors
        75 => capability / 10,                                        // the capability's major
        76 => capability % 10,                                        // and its minor
        97 => model.shared_limit(),                                   // shared memory, opted in
        115 => 0,                                                     // memory pools
        _ => return None,
    })
}

export! {
    fn cuInit(_flags: u32) {
        Code::NoDevice.unless(!lock(&GPUS).is_empty())?;
        INITIALISED.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<c_int>) {
        version.set(13000)
    }

    fn cuDeviceGetCount(count: Out<c_int>) {
        initialised()?;
        count.set(lock(&GPUS).len() as c_int)
    }

    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        initialised()?;
        drop(gpu(ordinal)?);
        device.set(ordinal)
    }

    fn cuDeviceGetAttribute(value: Out<c_int>, which: c_int, device: c_int) {
        value.set(attribute(&gpu(device)?.device.model, which).ok_or(Code::NotSupported)? as c_int)
    }

    fn cuDeviceGetName(name: *mut c_char, room: c_int, device: c_int) {
        let text = format!("emulated sm_{}\0", gpu(device)?.device.model.capability);
        Code::InvalidValue.unless(text.len() as c_int <= room)?;
        // SAFETY: the caller has that much room.
        unsafe { slice::from_raw_parts_mut(name.cast(), text.len()) }.copy_from_slice(text.as_bytes());
        Ok(())
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: c_int) {
        bytes.set(gpu(device)?.device.model.memory)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) {
        initialised()?;
        gpu(device)?.retains += 1;
        context.set(device as Handle + 1)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        let mut gpu = gpu(device)?;
        gpu.retains = gpu.retains.checked_sub(1).ok_or(Code::InvalidContext)?;
        if gpu.retains == 0 {
            *gpu = Gpu { log: mem::take(&mut gpu.log), ..Gpu::new(gpu.device.model) };
        }
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        context.set(current_context().unwrap_or(0))
    }

    fn cuCtxGetDevice(device: Out<c_int>) {
        device.set(current_context()? as c_int - 1)
    }

    fn cuCtxSetCurrent(context: Handle) {
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            if context != 0 { stack.push(context); }
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        Code::InvalidContext.unless(context != 0 && gpu(context - 1)?.retains > 0)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) {
        let popped = STACK.with_borrow_mut(Vec::pop).ok_or(Code::InvalidContext)?;
        if context.0.is_null() { Ok(()) } else { context.set(popped) }
    }

    fn cuCtxSynchronize() {
        current()?.wait_for_all()
    }
}
