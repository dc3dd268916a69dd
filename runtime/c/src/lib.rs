//! The runtime's C API. `include/opweld.h` is generated from this, and `docs/c.md` is its manual.

#![expect(clippy::missing_safety_doc, reason = "docs/c.md says once what the pointers must be")]

mod serving;
mod session;
mod types;

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use opweld_runtime::{Artifact, Call, Destination, Module, Port, RunError, Tensor};
pub use types::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A loaded artifact, which any number of threads may run at once.
pub struct OpweldModule {
    module: Module,
    /// The name and type of each input, and then of each output.
    texts: Vec<[CString; 2]>,
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Every function that can fail runs in this, so that no panic reaches C.
fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    let result =
        outcome.unwrap_or_else(|_| Err("the call failed, which is a fault in opweld".into()));
    let note = |error: &dyn ToString| LAST_ERROR.try_with(|last| last.replace(c_string(error)));
    result.inspect_err(|error| _ = note(error)).ok()
}

fn c_string(text: &dyn ToString) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

fn given<T>(pointer: Option<T>, what: &str) -> Result<T> {
    pointer.ok_or_else(|| format!("expected {what}, but found NULL").into())
}

/// A pointer that is not null, even if the array is empty and C gave null for it.
fn array<T>(start: *const T, count: usize, what: &str) -> Result<*mut [T]> {
    let start = if count == 0 { std::ptr::dangling() } else { start };
    given(
        (!start.is_null()).then(|| std::ptr::slice_from_raw_parts_mut(start.cast_mut(), count)),
        what,
    )
}

/// `path` is null or a C string.
unsafe fn path_at<'a>(path: *const c_char) -> Result<&'a OsStr> {
    if path.is_null() {
        return given(None, "a path");
    }
    // SAFETY: the caller's.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()))
}

fn loaded(artifact: impl FnOnce() -> Result<Artifact>) -> *mut OpweldModule {
    let load = || {
        let module = Module::new(artifact()?)?;
        let ports = module.signature().inputs().iter().chain(module.signature().outputs());
        let texts = ports.map(|port| [c_string(&port.name), c_string(&port.ty)]).collect();
        Ok(Box::into_raw(Box::new(OpweldModule { module, texts })))
    };
    guarded(load).unwrap_or(null_mut())
}

impl OpweldModule {
    fn port(&self, ports: &[Port], first: usize, index: usize) -> Result<OpweldPort> {
        let count = ports.len();
        let port = ports
            .get(index)
            .ok_or(format!("expected an index below {count}, but found {index}"))?;
        let [name, type_text] = &self.texts[first + index];
        OpweldPort::new(port, name, type_text)
    }

    fn prepare(&self, inputs: &[OpweldTensor], output_count: usize) -> Result<Call<'_>> {
        check_output_count(self.module.signature(), output_count)?;
        let types = inputs.iter().map(OpweldTensor::ty).collect::<Result<Vec<_>>>()?;
        Ok(self.module.prepare(types.into_iter())?)
    }

    fn sources(&self, inputs: &[OpweldTensor]) -> Result<Vec<*const u8>> {
        let ports = inputs.iter().zip(self.module.signature().inputs());
        ports.map(|(tensor, port)| Ok(tensor.start(&port.name)?.cast_const())).collect()
    }
}

fn check_output_count(signature: &opweld_runtime::Signature, count: usize) -> Result<()> {
    let expected = signature.outputs().len();
    if count != expected {
        return Err(format!("expected {expected} output(s), but found {count}").into());
    }
    Ok(())
}

fn check_shapes(call: &Call) -> Result<()> {
    Ok(call.check_shapes().map_err(|error| format!("{error}, which is opweld_run_allocating"))?)
}

/// The library's `OPWELD_ABI_VERSION`, which should be the header's.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_abi_version() -> u32 {
    OPWELD_ABI_VERSION
}

/// Why this thread's last failed call failed. The text lives until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The bytes of one element, or 0 for a number that is no dtype.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_dtype_bytes(dtype: u32) -> usize {
    guarded(|| dtype_of(dtype)).map_or(0, |dtype| dtype.bytes())
}

/// Reads an artifact, or gives NULL. It holds native code, so load only those that you trust.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_load(path: *const c_char) -> *mut OpweldModule {
    // SAFETY: the caller gives a C string.
    loaded(|| Ok(Artifact::load(unsafe { path_at(path) }?)?))
}

/// Likewise, but maps the file, so that processes share its weights. Nothing may write to the file
/// until the module is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_load_mapped(path: *const c_char) -> *mut OpweldModule {
    // SAFETY: the caller gives a C string, and leaves the file as it is.
    loaded(|| Ok(unsafe { Artifact::map(path_at(path)?) }?))
}

/// Like `opweld_load`, from a copy of an artifact's bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_load_bytes(bytes: *const c_void, len: usize) -> *mut OpweldModule {
    loaded(|| {
        // SAFETY: the caller gives that many bytes.
        let bytes = unsafe { &*array(bytes.cast::<u8>(), len, "an artifact's bytes")? };
        Ok(Artifact::from_bytes(Tensor::new(&[len], bytes)?)?)
    })
}

/// NULL is allowed. No other thread may be using the module.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_free(module: Option<Box<OpweldModule>>) {
    guarded(|| {
        drop(module);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn opweld_input_count(module: Option<&OpweldModule>) -> usize {
    module.map_or(0, |loaded| loaded.module.signature().inputs().len())
}

#[unsafe(no_mangle)]
pub extern "C" fn opweld_output_count(module: Option<&OpweldModule>) -> usize {
    module.map_or(0, |loaded| loaded.module.signature().outputs().len())
}

/// Describes an input. Like every function that gives a bool, it gives false if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_input(
    module: Option<&OpweldModule>,
    index: usize,
    port: Option<&mut MaybeUninit<OpweldPort>>,
) -> bool {
    let describe = || {
        let loaded = given(module, "a module")?;
        given(port, "a port")?.write(loaded.port(loaded.module.signature().inputs(), 0, index)?);
        Ok(())
    };
    guarded(describe).is_some()
}

#[unsafe(no_mangle)]
pub extern "C" fn opweld_output(
    module: Option<&OpweldModule>,
    index: usize,
    port: Option<&mut MaybeUninit<OpweldPort>>,
) -> bool {
    let describe = || {
        let loaded = given(module, "a module")?;
        let first = opweld_input_count(module);
        let outputs = loaded.module.signature().outputs();
        given(port, "a port")?.write(loaded.port(outputs, first, index)?);
        Ok(())
    };
    guarded(describe).is_some()
}

/// How many threads a call uses, its own included. At first there is one for each core.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_threads(module: Option<&OpweldModule>) -> usize {
    module.map_or(0, |loaded| loaded.module.threads())
}

/// The results are the same for any number. No other thread may be using the module.
#[unsafe(no_mangle)]
pub extern "C" fn opweld_set_threads(module: Option<&mut OpweldModule>, threads: usize) -> bool {
    let set = || {
        let module = &mut given(module, "a module")?.module;
        if threads == 0 {
            return Err("expected at least 1 thread, but found 0".into());
        }
        let limit = module.memory_limit();
        *module = Module::new(module.artifact().clone())?.with_threads(threads);
        module.set_memory_limit(limit);
        Ok(())
    };
    guarded(set).is_some()
}

/// Sets each output's dtype, rank and shape to what these inputs give. No `data` is used or changed,
/// so it fails if a shape depends on data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_output_shapes(
    module: Option<&OpweldModule>,
    inputs: *const OpweldTensor,
    input_count: usize,
    outputs: *mut OpweldTensor,
    output_count: usize,
) -> bool {
    let describe = || {
        let loaded = given(module, "a module")?;
        // SAFETY: the caller gives arrays of these lengths.
        let call =
            loaded.prepare(unsafe { &*array(inputs, input_count, "inputs")? }, output_count)?;
        check_shapes(&call)?;
        // SAFETY: as above, and the inputs, which may be in the same array, are no longer borrowed.
        let outputs = unsafe { &mut *array(outputs, output_count, "outputs")? };
        let types = loaded.module.signature().outputs().iter().zip(call.output_shapes());
        outputs
            .iter_mut()
            .zip(types)
            .try_for_each(|(to, (port, shape))| to.set_type(port.ty.dtype, shape))
    };
    guarded(describe).is_some()
}

/// Computes the outputs into their `data`. They must have the types that `opweld_output_shapes` gives.
/// An output may have an input's memory, which is then updated in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_run(
    module: Option<&OpweldModule>,
    inputs: *const OpweldTensor,
    input_count: usize,
    outputs: *const OpweldTensor,
    output_count: usize,
) -> bool {
    let run = || {
        let loaded = given(module, "a module")?;
        // SAFETY: the caller gives arrays of these lengths.
        let (inputs, outputs) = unsafe {
            (&*array(inputs, input_count, "inputs")?, &*array(outputs, output_count, "outputs")?)
        };
        let mut call = loaded.prepare(inputs, output_count)?;
        let signature = loaded.module.signature();
        let sources = loaded.sources(inputs)?;
        // SAFETY: the types are those that were prepared, and the caller gives memory of those types.
        unsafe { call.find_shapes(Some(&serving::is_cancelled), &sources) }?;
        let mut destinations = Vec::with_capacity(output_count);
        for ((tensor, port), shape) in
            outputs.iter().zip(signature.outputs()).zip(call.output_shapes())
        {
            let expected = (port.ty.dtype, &shape[..]);
            let found = tensor.ty()?;
            if found != expected {
                let [expected, found] =
                    [expected, found].map(|(dtype, shape)| format!("{dtype}{shape:?}"));
                return Err(RunError::output(&port.name, expected, found).into());
            }
            destinations.push(Destination { start: tensor.start(&port.name)?, is_fresh: false });
        }
        // SAFETY: the types are those that were prepared, and the caller gives memory of those types.
        Ok(unsafe { call.run_until(Some(&serving::is_cancelled), &sources, &destinations) }?)
    };
    guarded(run).is_some()
}

/// Like `opweld_run`, for outputs whose shapes may depend on data. It sets each output's type, and
/// its `data` to what `allocate` gives for `context` and a number of bytes, which is never zero. That
/// memory is the caller's, even if the call then fails. Where there is none, `data` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweld_run_allocating(
    module: Option<&OpweldModule>,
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
        let loaded = given(module, "a module")?;
        let allocate = given(allocate, "a function that allocates")?;
        let mut call = loaded.prepare(inputs, output_count)?;
        let sources = loaded.sources(inputs)?;
        // SAFETY: the types are those that were prepared, and the caller gives memory of those types.
        unsafe { call.find_shapes(Some(&serving::is_cancelled), &sources) }?;

        let mut destinations = Vec::new();
        for (index, (output, port)) in
            outputs.iter_mut().zip(loaded.module.signature().outputs()).enumerate()
        {
            output.set_type(port.ty.dtype, &call.output_shapes()[index])?;
            if let bytes @ 1.. = call.output_bytes()[index] {
                // SAFETY: the caller gives a function that takes its context.
                output.data = unsafe { allocate(context, bytes) };
            }
            destinations.push(Destination { start: output.start(&port.name)?, is_fresh: false });
        }
        // SAFETY: as above, and each output has memory of its size.
        Ok(unsafe { call.run_until(Some(&serving::is_cancelled), &sources, &destinations) }?)
    };
    guarded(run).is_some()
}
