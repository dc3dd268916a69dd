//! The part of the CUDA driver's interface that is emulated.
//!
//! Work runs as it is queued, but the host is not told so until it waits: till then events are not
//! ready, and mapped memory does not show what kernels wrote.

#![allow(non_snake_case)]

/// Defines exported functions, whose bodies return a [`Result`].
macro_rules! export {
    ($(fn $name:ident($($argument:tt: $ty:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            $crate::driver::error::report(|| $body)
        }
    )*};
}

mod capture;
mod context;
mod error;
mod event;
mod launch;
mod memory;
mod stream;
mod tensor_map;

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, mem};

use error::{Code, Error, Result};
use opweld_emulator::{Device, Kernel, Model, Module};

use crate::{Log, MODELS, Order, to_json};

/// A context, a module, a function, a stream or an event.
type Handle = usize;

/// A pointer to where a result goes.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(self, value: T) -> Result<()> {
        Code::InvalidValue.unless(!self.0.is_null())?;
        // SAFETY: only a caller of the driver makes one, and it must pass room for the result.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

/// A device and its primary context.
struct Gpu {
    device: Device,
    retains: usize,
    /// As on hardware, a kernel's fault fails all that follows.
    broken: Option<Error>,
    modules: HashMap<Handle, Module>,
    functions: HashMap<Handle, Function>,
    streams: HashMap<Handle, stream::Stream>,
    events: HashMap<Handle, event::Event>,
    graphs: HashMap<Handle, Vec<stream::Work>>,
    mapped: Vec<memory::Mapped>,
    log: Log,
}

struct Function {
    module: Handle,
    kernel: Arc<Kernel>,
    allowed_shared: Option<usize>,
}

impl Gpu {
    fn new(model: Model) -> Self {
        Self {
            device: Device::new(model),
            retains: 0,
            broken: None,
            modules: HashMap::new(),
            functions: HashMap::new(),
            streams: stream::defaults(),
            events: HashMap::new(),
            graphs: HashMap::new(),
            mapped: Vec::new(),
            log: Log::default(),
        }
    }

    fn plug(model: Model) -> &'static Mutex<Self> {
        Box::leak(Box::new(Mutex::new(Self::new(model))))
    }
}

static GPUS: LazyLock<Mutex<Vec<&Mutex<Gpu>>>> = LazyLock::new(|| {
    let models =
        env::var(MODELS).map(|models| serde_json::from_str(&models).expect("it lists models"));
    let models: Vec<Model> = models.unwrap_or_default();
    Mutex::new(models.into_iter().map(Gpu::plug).collect())
});

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn gpu(ordinal: impl TryInto<usize>) -> Result<MutexGuard<'static, Gpu>> {
    let found = ordinal.try_into().ok().and_then(|ordinal| lock(&GPUS).get(ordinal).copied());
    Ok(lock(found.ok_or(Code::InvalidDevice)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opweld_stand_in_obey(order: *const c_char) -> *mut c_char {
    // SAFETY: `send` passes a C string.
    let order = unsafe { CStr::from_ptr(order) };
    let reply = match serde_json::from_slice(order.to_bytes()).expect("it is an order") {
        Order::Plug(model) => {
            let mut gpus = lock(&GPUS);
            gpus.push(Gpu::plug(model));
            to_json(&(gpus.len() - 1))
        }
        Order::TakeLog(ordinal) => {
            let mut gpu = gpu(ordinal).expect("it was plugged in");
            let held = gpu.device.model.memory - gpu.device.free_bytes();
            to_json(&Log { held, ..mem::take(&mut gpu.log) })
        }
    };
    CString::new(reply).expect("JSON has no zero byte").into_raw()
}
