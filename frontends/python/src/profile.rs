//! Calls whose launches are timed: for `Module.profile`, and for `torch.profiler`.

use itertools::Itertools;
use opweld::{Device, LaunchProfile, Module, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::array::{Array, Framework};
use crate::call::{Call, Objects};
use crate::error;

/// Whether `torch.profiler` is to see this call's launches. It sees those on a GPU by itself.
///
/// Every call asks, so this only reads the flag that PyTorch keeps for such fast paths.
pub(crate) fn is_pytorch_recording(call: &Call) -> PyResult<bool> {
    static PROFILER: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    if call.framework != Framework::Torch || call.device != Device::Cpu {
        return Ok(false);
    }
    let py = call.py;
    let import = || py.import("torch.autograd.profiler").map(Bound::unbind);
    let profiler = PROFILER.get_or_try_init(py, import)?.bind(py);
    profiler.getattr(intern!(py, "_is_profiler_enabled"))?.is_truthy()
}

/// Makes the call, and reports its launches to `torch.profiler`.
pub(crate) fn run_recorded<'py>(call: &Call<'_, 'py>, module: &Module) -> PyResult<Objects<'py>> {
    let profiler = call.py.import("opweld._profiler")?;
    let (results, launches) = timed_call(call, module)?;
    let events = launches.iter().map(|own| (&own.kind, &own.name, own.time.as_nanos()));
    profiler.call_method1("report", (events.collect_vec(),))?;
    call.deliver(&results)
}

/// Makes the call, and describes each launch in the words of `opweld bench --json`.
pub(crate) fn launches<'py>(
    call: &Call<'_, 'py>,
    module: &Module,
) -> PyResult<Vec<Bound<'py, PyDict>>> {
    let describe = |launch: &LaunchProfile| {
        let estimated_ms = opweld::estimated_ms(module.target(), module.threads(), launch);
        let row = PyDict::new(call.py);
        row.set_item("name", &launch.name)?;
        row.set_item("kind", &launch.kind)?;
        row.set_item("median_ms", 1e3 * launch.time.as_secs_f64())?;
        row.set_item("estimated_ms", estimated_ms)?;
        row.set_item("tiles", launch.tiles)?;
        row.set_item("flops", launch.flops)?;
        row.set_item("bytes", launch.bytes)?;
        Ok(row)
    };
    let (_, launches) = timed_call(call, module)?;
    launches.iter().map(describe).collect()
}

fn timed_call(call: &Call, module: &Module) -> PyResult<(Vec<Tensor>, Vec<LaunchProfile>)> {
    // SAFETY: they are dropped here, before the call is. A module's results share no input's data.
    let inputs: Vec<_> = call.inputs.iter().map(|array| unsafe { lent(array) }).try_collect()?;
    let mut results = Vec::new();
    let launches = call.py.detach(|| module.profile(&inputs.iter().collect_vec(), &mut results));
    Ok((results, launches.map_err(error)?))
}

/// A tensor on the array's own memory. Under `torch.compile` the inputs are all of a model's
/// weights, which would take longer to copy than to use.
///
/// # Safety
///
/// It must not outlive the array.
unsafe fn lent(array: &Array) -> PyResult<Tensor> {
    let len = opweld_ir::byte_length(array.dtype, &array.shape).map_err(error)?;
    if len == 0 || array.device != Device::Cpu {
        return array.to_tensor();
    }
    // SAFETY: an input is dense, so it has that many bytes, and the caller keeps it alive.
    let bytes: &'static [u8] = unsafe { std::slice::from_raw_parts(array.start, len) };
    Tensor::from_bytes(array.dtype, &array.shape, bytes).map_err(error)
}
