//! What a server needs: bounds on memory, and a way to stop a call.

use std::cell::RefCell;

use opweld_runtime::{Cancellation, RunError};

use crate::session::OpweldSession;
use crate::{OpweldModule, OpweldTensor, Result, array, given, guarded};

/// A request to stop, which any thread may make.
pub struct OpweldCancellation(Cancellation);

thread_local!(static WATCHED: RefCell<Option<Cancellation>> = const { RefCell::new(None) });

pub(crate) fn is_cancelled() -> bool {
    let ask = |watched: &RefCell<Option<Cancellation>>| {
        watched.borrow().iter().any(Cancellation::is_cancelled)
    };
    WATCHED.try_with(ask).unwrap_or(false)
}

#[unsafe(no_mangle)]
pub extern "C" fn opweld_cancellation_new() -> Box<OpweldCancellation> {
    Box::new(OpweldCancellation(Cancellation::default()))
}

/// NULL is allowed. A thread that watches it may go on doing so.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_cancellation_free(cancellation: Option<Box<OpweldCancellation>>) {
    drop(cancellation);
}

/// Makes this thread's calls fail once it has been cancelled. NULL ends that.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_watch(cancellation: Option<&OpweldCancellation>) {
    _ = WATCHED.try_with(|watched| watched.replace(cancellation.map(|own| own.0.clone())));
}

/// Any thread may call this, and so may a signal's handler.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_cancel(cancellation: Option<&OpweldCancellation>) {
    if let Some(OpweldCancellation(cancellation)) = cancellation {
        cancellation.cancel();
    }
}

/// `inputs` is an array of that length.
unsafe fn answer(
    inputs: *const OpweldTensor,
    input_count: usize,
    bytes: Option<&mut usize>,
    needed: impl FnOnce(&[&[usize]]) -> std::result::Result<usize, RunError>,
) -> Result<()> {
    // SAFETY: the caller's.
    let inputs = unsafe { &*array(inputs, input_count, "inputs")? };
    let shapes = inputs.iter().map(|input| Ok(input.ty()?.1)).collect::<Result<Vec<_>>>()?;
    *given(bytes, "a place for the bytes")? = needed(&shapes)?;
    Ok(())
}

/// The bytes of the intermediates and outputs of a call on inputs of these shapes. No `data` is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_memory_needed(
    module: Option<&OpweldModule>,
    inputs: *const OpweldTensor,
    input_count: usize,
    bytes: Option<&mut usize>,
) -> bool {
    let ask = || {
        let module = &given(module, "a module")?.module;
        // SAFETY: the caller gives an array of that length.
        unsafe { answer(inputs, input_count, bytes, |shapes| module.memory_needed(shapes)) }
    };
    guarded(ask).is_some()
}

/// The same for a session's next call, with all its state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_session_memory_needed(
    session: Option<&OpweldSession>,
    inputs: *const OpweldTensor,
    input_count: usize,
    bytes: Option<&mut usize>,
) -> bool {
    let ask = || {
        let session = &given(session, "a session")?.0;
        // SAFETY: the caller gives an array of that length.
        unsafe { answer(inputs, input_count, bytes, |shapes| session.memory_needed(shapes)) }
    };
    guarded(ask).is_some()
}

/// Makes a call fail if it needs more bytes than this. SIZE_MAX is no limit.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_set_memory_limit(module: Option<&OpweldModule>, bytes: usize) -> bool {
    guarded(|| given(module, "a module").map(|own| own.module.set_memory_limit(Some(bytes))))
        .is_some()
}

/// The bytes that finished calls have left for the next ones.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_memory_held(module: Option<&OpweldModule>) -> usize {
    module.map_or(0, |loaded| loaded.module.memory_held())
}

/// Gives those back. Other threads may be running the module.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_release_memory(module: Option<&OpweldModule>) -> bool {
    guarded(|| given(module, "a module").map(|own| own.module.release_memory())).is_some()
}
