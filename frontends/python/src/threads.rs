//! PyTorch's threads, lent to the graphs that its back end compiles.
//!
//! They spin for milliseconds after each of PyTorch's own ops, so threads of opweld's would have to
//! fight them for the cores.

use std::cell::Cell;
use std::ffi::c_void;
use std::num::NonZero;
use std::sync::OnceLock;

use opweld_runtime::ThreadProvider;
use pyo3::prelude::*;

type Callback = unsafe extern "C" fn(begin: i64, end: i64, context: *const c_void);
/// `torch_parallel_for`, of PyTorch's stable C interface.
type ParallelFor = unsafe extern "C" fn(i64, i64, i64, Callback, *const c_void) -> i32;

/// With the process that it was found in: OpenMP's threads do not survive `fork`.
static PARALLEL_FOR: OnceLock<(ParallelFor, u32)> = OnceLock::new();

#[pyfunction]
pub(crate) fn borrow_threads(parallel_for: NonZero<usize>) {
    let address = std::ptr::with_exposed_provenance::<()>(parallel_for.get());
    // SAFETY: the package passes the address of that function, whose library is never unloaded.
    let function = unsafe { std::mem::transmute::<*const (), ParallelFor>(address) };
    PARALLEL_FOR.get_or_init(|| (function, std::process::id()));
}

pub(crate) fn of_pytorch() -> Option<ThreadProvider> {
    PARALLEL_FOR.get().filter(|(_, process)| *process == std::process::id()).and(Some(lend))
}

struct Tasks<'t> {
    call: Cell<Option<&'t mut dyn FnMut()>>,
    help: &'t (dyn Fn(usize) + Sync),
}

/// PyTorch cuts the loop into a range for each thread that it can spare, and keeps the first.
unsafe extern "C" fn start(first: i64, _: i64, tasks: *const c_void) {
    // SAFETY: they outlive the loop, and only the thread that made them touches `call`.
    let tasks = unsafe { &*tasks.cast::<Tasks>() };
    if first > 0 {
        (tasks.help)(first as usize);
    } else if let Some(call) = tasks.call.take() {
        call();
    }
}

fn lend(threads: usize, call: &mut dyn FnMut(), help: &(dyn Fn(usize) + Sync)) {
    let tasks = Tasks { call: Cell::new(Some(call)), help };
    if let Some((parallel_for, _)) = PARALLEL_FOR.get() {
        // SAFETY: the callback takes this context, and the function returns after every callback.
        unsafe { parallel_for(0, threads as i64, 1, start, std::ptr::from_ref(&tasks).cast()) };
    }
    // If PyTorch could not start the loop, this thread does without help.
    if let Some(call) = tasks.call.take() {
        call();
    }
}
