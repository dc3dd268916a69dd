//! The driver's error codes, described in the emulator's own words.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};

use opweld_emulator::{Cause, Fault};

use super::Out;

pub type Result<T> = std::result::Result<T, Error>;

macro_rules! codes {
    ($($code:ident = $number:literal $name:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Code { $($code = $number),* }

        fn name(code: u32) -> Option<&'static CStr> {
            match code {
                0 => Some(c"CUDA_SUCCESS"),
                $($number => Some($name),)*
                _ => None,
            }
        }
    };
}

codes! {
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY",
    NotInitialized = 3 c"CUDA_ERROR_NOT_INITIALIZED",
    NoDevice = 100 c"CUDA_ERROR_NO_DEVICE",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT",
    NoBinaryForGpu = 209 c"CUDA_ERROR_NO_BINARY_FOR_GPU",
    InvalidPtx = 218 c"CUDA_ERROR_INVALID_PTX",
    UnsupportedPtxVersion = 222 c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    InvalidHandle = 400 c"CUDA_ERROR_INVALID_HANDLE",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE",
    NotFound = 500 c"CUDA_ERROR_NOT_FOUND",
    NotReady = 600 c"CUDA_ERROR_NOT_READY",
    IllegalAddress = 700 c"CUDA_ERROR_ILLEGAL_ADDRESS",
    LaunchTimeout = 702 c"CUDA_ERROR_LAUNCH_TIMEOUT",
    MisalignedAddress = 716 c"CUDA_ERROR_MISALIGNED_ADDRESS",
    LaunchFailed = 719 c"CUDA_ERROR_LAUNCH_FAILED",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED",
    CaptureUnsupported = 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    CaptureInvalidated = 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
    CaptureIsolation = 905 c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
    CaptureImplicit = 906 c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
    CapturedEvent = 907 c"CUDA_ERROR_CAPTURED_EVENT",
}

impl Code {
    pub fn unless(self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self.into()) }
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    code: Code,
    fault: Option<Fault>,
}

impl Error {
    pub fn without_details(self) -> Self {
        self.code.into()
    }
}

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        Self { code, fault: None }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let code = match fault.cause {
            Cause::Malformed | Cause::UnknownInstruction => Code::InvalidPtx,
            Cause::Version => Code::UnsupportedPtxVersion,
            Cause::Architecture => Code::NoBinaryForGpu,
            Cause::BadLaunch => Code::InvalidValue,
            Cause::OutOfMemory => Code::OutOfMemory,
            Cause::OutOfBounds => Code::IllegalAddress,
            Cause::Misaligned => Code::MisalignedAddress,
            Cause::Runaway | Cause::Deadlock => Code::LaunchTimeout,
            Cause::Uninitialised
            | Cause::Race
            | Cause::Divergence
            | Cause::Undefined
            | Cause::Trap => Code::LaunchFailed,
        };
        Self { code, fault: Some(fault) }
    }
}

thread_local! {
    /// The code of this thread's last fault, and its name followed by what the emulator said.
    static LAST: Cell<Option<(u32, &'static CStr)>> = const { Cell::new(None) };
}

pub fn report(call: impl FnOnce() -> Result<()>) -> u32 {
    let Err(Error { code, fault }) = call() else { return 0 };
    let code = code as u32;
    let described = fault
        .and_then(|fault| CString::new(format!("{}: {fault}", name(code)?.to_string_lossy())).ok());
    // The driver's strings live for ever.
    LAST.set(described.map(|text| (code, &*Box::leak(text.into_boxed_c_str()))));
    code
}

/// A name and a description are the same here, so that whichever a program prints says all.
fn describe(code: u32, text: Out<*const c_char>) -> Result<()> {
    let detailed = LAST.get().filter(|last| last.0 == code).map(|last| last.1);
    text.set(detailed.or(name(code)).ok_or(Code::InvalidValue)?.as_ptr())
}

export! {
    fn cuGetErrorName(code: u32, text: Out<*const c_char>) {
        describe(code, text)
    }

    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        describe(code, text)
    }
}
