//! What GPUs may still be doing: the tensors that queued calls use, and the faults that they may have.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use opweld::{Mark, Module};
use pyo3::prelude::*;

use crate::array::Lease;
use crate::error;

/// PyTorch frees a tensor in its stream's order. Other libraries promise nothing of the kind, so their
/// tensors are held here until the GPU has passed the call.
static LEASES: Mutex<Vec<(Mark, Vec<Lease>)>> = Mutex::new(Vec::new());

static MODULES: Mutex<Vec<Weak<Module>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn register(module: &Arc<Module>) {
    let mut modules = lock(&MODULES);
    modules.retain(|module| module.strong_count() > 0);
    modules.push(Arc::downgrade(module));
}

pub(crate) fn hold(until: Mark, leases: Vec<Lease>) {
    lock(&LEASES).push((until, leases));
}

/// Giving a tensor back may run Python, so this needs the GIL and does it without the lock.
pub(crate) fn release_finished(_: Python) {
    let finished: Vec<_> = lock(&LEASES).extract_if(.., |(until, _)| until.has_passed()).collect();
    drop(finished);
}

/// Waits for every GPU that a module is on, and raises the error of any call that failed there.
#[pyfunction]
pub(crate) fn synchronize(py: Python<'_>) -> PyResult<()> {
    let modules: Vec<_> = lock(&MODULES).iter().filter_map(Weak::upgrade).collect();
    let result = py.detach(|| modules.iter().try_for_each(|module| module.synchronize()));
    release_finished(py);
    result.map_err(error)
}
