//! A stand-in for the CUDA driver, whose GPUs are [emulated](opweld_emulator).
//!
//! This crate is built twice. As a shared library it exports the driver's functions. As a Rust library
//! it is how a test loads that one, plugs GPUs into it, and reads what they did.

mod call;
mod driver;

use std::env;
use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

pub use call::call;
use libloading::Library;
pub use opweld_emulator::{BufferTraffic, Counts, LineTraffic, Model, Traffic};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The variable from which the driver takes the GPUs that it starts with, as JSON.
const MODELS: &str = "OPWELD_STAND_IN_GPUS";

/// What a GPU has been asked to do.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Log {
    pub launches: Vec<Traffic>,
    /// The stream of each of those.
    pub streams: Vec<usize>,
    pub allocations: usize,
    /// How often the host has waited for it.
    pub waits: usize,
    /// Bytes that were copied within it, other than by kernels.
    pub copied: usize,
    /// Bytes from the host.
    pub uploaded: usize,
    pub downloaded: usize,
    /// Those of its allocations' bytes that have not been freed.
    pub held: usize,
}

/// From a test to the shared library, whose copy of this crate has the GPUs.
#[derive(Serialize, Deserialize)]
enum Order {
    Plug(Model),
    TakeLog(usize),
}

/// An emulated GPU. Each test makes its own, so that tests share no memory, faults or counts.
pub struct Gpu {
    ordinal: usize,
}

impl Gpu {
    /// With a compute capability such as 90. The first must be made before the driver is looked for.
    pub fn new(capability: u32) -> Self {
        Self::with(Model::new(capability))
    }

    pub fn with(model: Model) -> Self {
        Self { ordinal: send(&Order::Plug(model)) }
    }

    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// All that it has done since this was last called.
    pub fn take_log(&self) -> Log {
        send(&Order::TakeLog(self.ordinal))
    }
}

/// Gives a child process the stand-in for a driver, with these GPUs.
pub fn equip<'a>(command: &'a mut Command, models: &[Model]) -> &'a mut Command {
    command.env("LD_PRELOAD", library()).env(MODELS, to_json(&models))
}

/// The shared library, which Cargo builds beside each test that depends on this crate.
fn library() -> PathBuf {
    env::current_exe().expect("a test has a path").with_file_name("libopweld_stand_in.so")
}

fn send<T: DeserializeOwned>(order: &Order) -> T {
    // SAFETY: the library is this crate, which runs no code when it is loaded.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new(library()) }.expect("the stand-in is built"));
    let order = CString::new(to_json(order)).expect("JSON has no zero byte");
    // SAFETY: this is the function's type, and the string that it returns is ours: both copies of
    // the crate use the system's allocator.
    let reply = unsafe {
        let obey = LIBRARY
            .get::<unsafe extern "C" fn(*const c_char) -> *mut c_char>("opweld_stand_in_obey");
        CString::from_raw(obey.expect("the stand-in exports it")(order.as_ptr()))
    };
    serde_json::from_slice(reply.as_bytes()).expect("the reply is to this order")
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it is plain data")
}
