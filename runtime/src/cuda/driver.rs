//! The few things that are asked of NVIDIA's driver, with their errors put in the user's terms.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult, CUstreamCaptureMode};

use crate::GpuError;

type Result<T = ()> = std::result::Result<T, GpuError>;

/// The most blocks in a grid.
pub(super) const MOST_BLOCKS: usize = i32::MAX as usize;

/// Room for what the driver's compiler says of a module that it refuses.
const LOG_BYTES: usize = 8 << 10;

pub(super) fn check(status: CUresult) -> Result {
    use CUresult::*;
    status.result().map_err(|error| match status {
        CUDA_ERROR_STUB_LIBRARY => GpuError::NoDriver,
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION => GpuError::OldDriver,
        _ => {
            let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
            GpuError::Driver(format!("{text} ({status:?})"))
        }
    })
}

/// What a call of the driver writes over `empty`.
fn output<T>(mut empty: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    check(call(&mut empty)).map(|()| empty)
}

fn device(ordinal: usize) -> Result<sys::CUdevice> {
    // SAFETY: loading the driver runs nothing but its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(GpuError::NoDriver);
    }
    // SAFETY: the driver is there, and writes only to the places that it is given.
    unsafe {
        let count = match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => 0,
            status => check(status).and_then(|()| output(0, |to| sys::cuDeviceGetCount(to)))?,
        };
        if ordinal >= count as usize {
            return Err(GpuError::NoDevice { ordinal, count: count as usize });
        }
        output(0, |to| sys::cuDeviceGet(to, ordinal as i32))
    }
}

fn attribute(device: sys::CUdevice, attribute: CUdevice_attribute) -> Result<u32> {
    // SAFETY: the driver checks the device, and writes one number.
    Ok(output(0, |to| unsafe { sys::cuDeviceGetAttribute(to, attribute, device) })? as u32)
}

/// A GPU's compute capability, times ten.
pub(crate) fn capability(ordinal: usize) -> Result<u32> {
    use CUdevice_attribute::*;
    let device = device(ordinal)?;
    let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}

/// A driver's object. It may be used from any thread.
struct Handle<T>(*mut T);

// SAFETY: the driver locks what its handles refer to.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// A GPU's primary context, which PyTorch and the CUDA runtime use too.
pub(super) struct Context {
    pub ordinal: usize,
    device: sys::CUdevice,
    handle: Handle<sys::CUctx_st>,
}

impl Context {
    pub fn new(ordinal: usize) -> Result<Arc<Self>> {
        let device = device(ordinal)?;
        // SAFETY: the driver gave this device.
        let handle = output(null_mut(), |to| unsafe { sys::cuDevicePrimaryCtxRetain(to, device) })?;
        Ok(Arc::new(Self { ordinal, device, handle: Handle(handle) }))
    }

    /// Makes this the thread's context, until the stream is dropped and the caller's own comes back.
    ///
    /// # Safety
    /// `stream` is zero, for the default, or a live stream of this context.
    pub unsafe fn enter(self: &Arc<Self>, stream: usize) -> Result<Stream<'_>> {
        // SAFETY: the context is retained.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.handle.0) })?;
        let mut entered = Stream {
            context: self,
            handle: stream as sys::CUstream,
            is_own: false,
            // Otherwise allocating, or asking after an event, would spoil any capture in the process.
            capture_mode: CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        entered.exchange_capture_mode();
        Ok(entered)
    }

    pub fn default_stream(self: &Arc<Self>) -> Result<Stream<'_>> {
        // SAFETY: every context has this stream.
        unsafe { self.enter(0) }
    }

    /// A stream that no other waits for, and so one that may be used during a capture.
    pub fn new_stream(self: &Arc<Self>) -> Result<Stream<'_>> {
        let mut stream = self.default_stream()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current.
        stream.handle = output(null_mut(), |to| unsafe { sys::cuStreamCreate(to, flags) })?;
        stream.is_own = true;
        Ok(stream)
    }

    pub fn multiprocessors(&self) -> Result<u32> {
        attribute(self.device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// Waits for all its streams.
    pub fn synchronize(self: &Arc<Self>) -> Result {
        let _current = self.default_stream()?;
        // SAFETY: the context is current.
        check(unsafe { sys::cuCtxSynchronize() })
    }

    /// Frees something once the GPU is done with it. Nothing can be done about a failure.
    fn release(self: &Arc<Self>, free: impl FnOnce() -> CUresult) {
        if let Ok(_current) = self.default_stream() {
            // SAFETY: the context is current.
            unsafe { sys::cuCtxSynchronize() };
            free();
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and all that was made in it held it until now.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

pub(crate) struct Memory {
    context: Arc<Context>,
    pub address: u64,
    pub len: usize,
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the allocation is this value's own.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Words of the host's memory that kernels can write to.
pub(super) struct HostWords {
    context: Arc<Context>,
    start: Handle<AtomicU64>,
    len: usize,
    /// Where kernels find them.
    pub address: u64,
}

impl HostWords {
    pub fn get(&self) -> &[AtomicU64] {
        // SAFETY: the allocation is this value's own, and was filled when it was made.
        unsafe { std::slice::from_raw_parts(self.start.0, self.len) }
    }
}

impl Drop for HostWords {
    fn drop(&mut self) {
        // SAFETY: the allocation is this value's own.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.0.cast()) });
    }
}

/// A PTX module, compiled by the driver.
pub(super) struct Code {
    context: Arc<Context>,
    handle: Handle<sys::CUmod_st>,
}

/// It lives as long as its [`Code`].
pub(super) struct Function {
    handle: Handle<sys::CUfunc_st>,
    threads: u32,
    shared_bytes: u32,
}

impl Drop for Code {
    fn drop(&mut self) {
        // SAFETY: the module is this value's own.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle.0) });
    }
}

pub(crate) struct Event {
    context: Arc<Context>,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    /// Whether the GPU will do no more of the work before it, which is so after a failure too.
    pub fn has_passed(&self) -> bool {
        let Ok(_current) = self.context.default_stream() else { return true };
        // SAFETY: the event is alive.
        unsafe { sys::cuEventQuery(self.handle.0) != CUresult::CUDA_ERROR_NOT_READY }
    }

    /// Both must have happened.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let start = earlier.handle.0;
        let end = self.handle.0;
        // SAFETY: both events are alive.
        let milliseconds = output(0.0, |to| unsafe { sys::cuEventElapsedTime(to, start, end) })?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.default_stream() {
            // SAFETY: the event is this value's own. The driver keeps it while a stream needs it.
            unsafe { sys::cuEventDestroy_v2(self.handle.0) };
        }
    }
}

/// A queue of work, whose context is current on this thread while it lives.
pub(crate) struct Stream<'c> {
    context: &'c Arc<Context>,
    handle: sys::CUstream,
    is_own: bool,
    /// The one that the thread does not have now.
    capture_mode: CUstreamCaptureMode,
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        if self.is_own {
            // SAFETY: nothing else has the handle.
            unsafe { sys::cuStreamDestroy_v2(self.handle) };
        }
        self.exchange_capture_mode();
        // SAFETY: making the stream pushed a context.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Stream<'_> {
    fn exchange_capture_mode(&mut self) {
        // SAFETY: it reads and writes one mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode) };
    }

    /// Whether what is queued goes into a CUDA graph.
    pub fn is_capturing(&self) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive.
        Ok(output(none, |to| unsafe { sys::cuStreamIsCapturing(self.handle, to) })? != none)
    }

    pub fn allocate(&self, len: usize) -> Result<Memory> {
        // SAFETY: the context is current.
        let address = self.allocation(len, |to| unsafe { sys::cuMemAlloc_v2(to, len.max(1)) })?;
        Ok(Memory { context: self.context.clone(), address, len })
    }

    /// Memory for what is queued until [`Self::free_in_order`]. A captured graph owns it.
    pub fn allocate_in_order(&self, len: usize) -> Result<u64> {
        // SAFETY: the stream is alive.
        self.allocation(len, |to| unsafe { sys::cuMemAllocAsync(to, len, self.handle) })
    }

    /// # Safety
    /// The address is from [`Self::allocate_in_order`], and nothing that is queued later uses it.
    pub unsafe fn free_in_order(&self, address: u64) -> Result {
        // SAFETY: the caller's.
        check(unsafe { sys::cuMemFreeAsync(address, self.handle) })
    }

    fn allocation(&self, bytes: usize, call: impl FnOnce(*mut u64) -> CUresult) -> Result<u64> {
        let mut address = 0;
        match call(&mut address) {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(GpuError::OutOfMemory { ordinal: self.context.ordinal, bytes })
            }
            status => check(status).map(|()| address),
        }
    }

    /// So many zeros, and at least one.
    pub(super) fn host_words(&self, len: usize) -> Result<HostWords> {
        let bytes = len * size_of::<u64>();
        // SAFETY: the context is current, and the allocation has so many bytes.
        unsafe {
            let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
            let start = output(null_mut(), |to| sys::cuMemHostAlloc(to, bytes, flags))?;
            start.cast::<u8>().write_bytes(0, bytes);
            let context = self.context.clone();
            let mut words = HostWords { context, start: Handle(start.cast()), len, address: 0 };
            words.address = output(0, |to| sys::cuMemHostGetDevicePointer_v2(to, start, 0))?;
            Ok(words)
        }
    }

    pub(super) fn compile(&self, ptx: &CStr) -> Result<Code> {
        use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
        let mut log = vec![0_u8; LOG_BYTES];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(LOG_BYTES)];
        // SAFETY: the context is current, the text ends with a zero, and the log has that much room.
        let loaded = output(null_mut(), |to| unsafe {
            let image = ptx.as_ptr().cast();
            sys::cuModuleLoadDataEx(to, image, 2, options.as_mut_ptr(), values.as_mut_ptr())
        });
        match loaded {
            Ok(handle) => Ok(Code { context: self.context.clone(), handle: Handle(handle) }),
            Err(GpuError::Driver(cause)) => {
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
                Err(GpuError::Compile { cause, log: log.to_string_lossy().trim_end().into() })
            }
            Err(other) => Err(other),
        }
    }

    pub(super) fn function(
        &self,
        code: &Code,
        name: &CStr,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<Function> {
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the function is one of its own.
        unsafe {
            let handle = output(null_mut(), |to| {
                sys::cuModuleGetFunction(to, code.handle.0, name.as_ptr())
            })?;
            check(sys::cuFuncSetAttribute(handle, limit, shared_bytes as i32))?;
            Ok(Function { handle: Handle(handle), threads, shared_bytes })
        }
    }

    pub fn event(&self) -> Result<Event> {
        // SAFETY: the context is current.
        let handle = output(null_mut(), |to| unsafe { sys::cuEventCreate(to, 0) })?;
        Ok(Event { context: self.context.clone(), handle: Handle(handle) })
    }

    pub fn record(&self, event: &Event) -> Result {
        // SAFETY: the event and the stream are alive.
        check(unsafe { sys::cuEventRecord(event.handle.0, self.handle) })
    }

    pub fn wait_for(&self, event: &Event) -> Result {
        // SAFETY: the event and the stream are alive.
        check(unsafe { sys::cuStreamWaitEvent(self.handle, event.handle.0, 0) })
    }

    pub fn synchronize(&self) -> Result {
        // SAFETY: the stream is alive.
        check(unsafe { sys::cuStreamSynchronize(self.handle) })
    }

    /// # Safety
    /// Both addresses have `len` bytes until the stream is synchronised.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result {
        // SAFETY: the caller's.
        unless_empty(len, || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.handle)
        })
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result {
        // SAFETY: the caller's.
        unless_empty(len, || unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.handle)
        })
    }

    /// # Safety
    /// As for [`Self::upload`], and they are the same or do not overlap.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result {
        let len = if to == from { 0 } else { len };
        // SAFETY: the caller's.
        unless_empty(len, || unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, len, self.handle) })
    }

    /// # Safety
    /// Each of `parameters` points to a value that the kernel can run with.
    pub(super) unsafe fn launch(
        &self,
        function: &Function,
        blocks: u32,
        parameters: &mut [usize],
    ) -> Result {
        let Function { ref handle, threads, shared_bytes } = *function;
        let parameters = parameters.as_mut_ptr().cast::<*mut c_void>();
        // SAFETY: the caller's. The driver copies the parameters before it returns.
        check(unsafe {
            let function = handle.0;
            let stream = self.handle;
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                parameters,
                null_mut(),
            )
        })
    }
}

fn unless_empty(len: usize, call: impl FnOnce() -> CUresult) -> Result {
    if len == 0 { Ok(()) } else { check(call()) }
}
