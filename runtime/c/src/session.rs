//! Sessions.

use std::ffi::c_void;
use std::ptr::null_mut;

use opweld_runtime::{DType, Input, Module, RunError, Session};

use crate::{OpweldModule, OpweldTensor, Result, array, given, guarded};

/// The state of one sequence of calls. One thread may use it at a time.
pub struct OpweldSession(pub(crate) Session<&'static Module>);

fn boxed(make: impl FnOnce() -> Result<Session<&'static Module>>) -> *mut OpweldSession {
    guarded(make).map_or(null_mut(), |session| Box::into_raw(Box::new(OpweldSession(session))))
}

/// A session with empty state, or NULL. Until it is freed, its module may neither be freed nor have its
/// threads set.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_session_new(module: Option<&'static OpweldModule>) -> *mut OpweldSession {
    boxed(|| Ok(given(module, "a module")?.module.session()?))
}

/// A session that goes on from here by itself, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_session_copy(session: Option<&OpweldSession>) -> *mut OpweldSession {
    boxed(|| Ok(given(session, "a session")?.0.try_clone()?))
}

/// NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_session_free(session: Option<Box<OpweldSession>>) {
    drop(session);
}

/// How many entries its caches have: for a decoder, the tokens so far.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_session_length(session: Option<&OpweldSession>) -> usize {
    session.map_or(0, |session| session.0.len())
}

/// Forgets all its state.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_session_reset(session: Option<&mut OpweldSession>) -> bool {
    guarded(|| given(session, "a session").map(|session| session.0.reset())).is_some()
}

/// Cuts its caches back to their first `length` entries.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_session_truncate(
    session: Option<&mut OpweldSession>,
    length: usize,
) -> bool {
    guarded(|| Ok(given(session, "a session")?.0.truncate(length)?)).is_some()
}

/// Like `opweld_run_allocating`, with the session's state, which is neither passed nor returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_session_run(
    session: Option<&mut OpweldSession>,
    inputs: *const OpweldTensor,
    input_count: usize,
    outputs: *mut OpweldTensor,
    output_count: usize,
    allocate: Option<unsafe extern "C" fn(context: *mut c_void, bytes: usize) -> *mut c_void>,
    context: *mut c_void,
) -> bool {
    let run = || {
        // SAFETY: the caller gives separate arrays of these lengths.
        let outputs = unsafe { &mut *array(outputs, output_count, "outputs")? };
        outputs.iter_mut().for_each(|output| output.data = null_mut());
        // SAFETY: as above.
        let inputs = unsafe { &*array(inputs, input_count, "inputs")? };
        let session = &mut given(session, "a session")?.0;
        let allocate = given(allocate, "a function that allocates")?;
        let signature = session.module().signature();
        crate::check_output_count(signature, output_count)?;
        let mut names = signature.inputs().iter().map(|port| port.name.as_str());
        let mut sources = Vec::new();
        for input in inputs {
            let (dtype, shape) = input.ty()?;
            sources.push(Input {
                dtype,
                shape,
                start: input.start(names.next().unwrap_or("extra"))?,
            });
        }

        let provide = |index: usize, dtype: DType, shape: &[usize]| {
            let output = &mut outputs[index];
            output.set_type(dtype, shape).map_err(|error| RunError::State(error.to_string()))?;
            let bytes = shape.iter().product::<usize>() * dtype.bytes();
            if bytes > 0 {
                // SAFETY: the caller gives a function that takes its context.
                output.data = unsafe { allocate(context, bytes) };
            }
            output.start("an output").map_err(|_| RunError::Memory(format!("{bytes} bytes")))
        };
        // SAFETY: the caller gives memory of those types.
        Ok(unsafe {
            session.run_allocating(Some(&crate::serving::is_cancelled), &sources, provide)
        }?)
    };
    guarded(run).is_some()
}
