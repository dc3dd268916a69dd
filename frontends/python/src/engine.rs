//! Compiling and loading, and what those give.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use itertools::Itertools;
use opweld::{Artifact, ArtifactError, DType, Device, Module, RunError, Signature, Tensor};
use opweld_driver::tensors::Named;
use opweld_driver::{Built, Origin, Request};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};

use crate::array::Array;
use crate::call::Call;
use crate::graph::{Graph, TypedPorts, typed_ports};
use crate::interrupt::cancellable;
use crate::primal::Primal;
use crate::session::Session;
use crate::settings;
use crate::source::{Onnx, Weight};
use crate::{NeedsValue, error, in_flight, profile};

static COMPILES: AtomicU64 = AtomicU64::new(0);
static NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// How many graphs this process has compiled, and in how many seconds.
#[pyfunction]
pub(crate) fn totals() -> (u64, f64) {
    (COMPILES.load(Relaxed), NANOSECONDS.load(Relaxed) as f64 / 1e9)
}

/// The first half of a compilation. `source` is a path, a text, an ONNX model or a built graph.
#[pyfunction]
pub(crate) fn prepare(
    source: &Bound<'_, PyAny>,
    settings: &Bound<'_, PyAny>,
    weights: &Bound<'_, PyDict>,
    inputs: &Bound<'_, PyDict>,
) -> PyResult<Prepared> {
    let (text, path, graph);
    let origin = if source.is_instance_of::<PyString>() {
        text = source.extract::<String>()?;
        Origin::Text(&text)
    } else if let Ok(onnx) = source.cast::<Onnx>() {
        Origin::Onnx(&onnx.get().model, &onnx.get().name)
    } else if let Ok(built) = source.cast::<Graph>() {
        graph = built.borrow().0.clone();
        Origin::Built(&graph)
    } else {
        path = source.extract::<PathBuf>()?;
        Origin::File(&path)
    };
    let mut request = Request::new(origin, settings::settings(settings)?);
    request.weights = named(weights)?;
    request.inputs = named(inputs)?;
    let threads = request.settings.threads;
    let prepared = timed(source.py(), || Ok(request.prepare()?))?;
    Ok(Prepared { prepared: Some(prepared), threads, settings: settings.clone().unbind() })
}

/// It no longer needs its source. If that is dropped first, each weight is freed as it is packed.
#[pyclass(module = "opweld._native")]
pub(crate) struct Prepared {
    prepared: Option<opweld_driver::Prepared>,
    threads: Option<NonZero<usize>>,
    settings: Py<PyAny>,
}

#[pymethods]
impl Prepared {
    fn primal(&self, py: Python<'_>) -> PyResult<Primal> {
        let prepared = self.prepared.as_ref().ok_or_else(|| error("it has been built already"))?;
        Primal::of(prepared, self.settings.clone_ref(py))
    }

    fn build(&mut self, py: Python<'_>) -> PyResult<Engine> {
        let prepared = self.prepared.take().ok_or_else(|| error("it has been built already"))?;
        let built = counted(py, || Ok(prepared.build()?))?;
        Ok(Engine::of(built, self.threads))
    }
}

/// Runs a compilation, and adds it to the [`totals`].
pub(crate) fn counted<T: Send>(
    py: Python<'_>,
    build: impl FnOnce() -> anyhow::Result<T> + Send,
) -> PyResult<T> {
    let built = timed(py, build)?;
    COMPILES.fetch_add(1, Relaxed);
    Ok(built)
}

/// Runs a part of one, and adds its time.
pub(crate) fn timed<T: Send>(
    py: Python<'_>,
    build: impl FnOnce() -> anyhow::Result<T> + Send,
) -> PyResult<T> {
    let started = Instant::now();
    let built = cancellable(py, build)?.map_err(|cause| match cause.downcast_ref() {
        Some(opweld_driver::Error::NeedsValue { message, .. }) => {
            NeedsValue::new_err(message.clone())
        }
        _ => error(cause),
    })?;
    NANOSECONDS.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
    Ok(built)
}

fn named(tensors: &Bound<'_, PyDict>) -> PyResult<Named> {
    let copy = |(name, object): (Bound<PyAny>, Bound<PyAny>)| {
        let name = name.extract::<String>()?;
        if let Ok(weight) = object.cast::<Weight>() {
            return Ok((name, weight.get().0.clone()));
        }
        Array::to_read(&name, &object)?.to_tensor().map(|tensor| (name, tensor))
    };
    tensors.iter().map(copy).collect()
}

/// `source` is an artifact's path or its bytes.
#[pyfunction]
pub(crate) fn load(source: &Bound<'_, PyAny>, threads: Option<NonZero<usize>>) -> PyResult<Engine> {
    let artifact = match source.cast::<PyBytes>() {
        Ok(bytes) => {
            // A tensor's memory is aligned, as the weights must be to be read fastest.
            let copy = Tensor::new(&[bytes.as_bytes().len()], bytes.as_bytes()).map_err(error)?;
            Artifact::from_bytes(copy).map_err(error)?
        }
        Err(_) => {
            let path = source.extract::<PathBuf>()?;
            source.py().detach(|| opweld_driver::files::load_artifact(&path)).map_err(error)?
        }
    };
    Ok(Engine::new(artifact, threads))
}

/// Like `load`, but the weights stay in the file's own pages.
#[pyfunction]
pub(crate) fn map(
    py: Python<'_>,
    path: PathBuf,
    threads: Option<NonZero<usize>>,
) -> PyResult<Engine> {
    // SAFETY: `opweld.load` asks whoever passes `mmap` to leave the file as it is.
    let artifact = py.detach(|| unsafe { Artifact::map(&path) });
    let artifact = artifact.map_err(|cause| error(opweld_driver::files::naming(&path, cause)))?;
    Ok(Engine::new(artifact, threads))
}

#[pyclass(frozen, module = "opweld._native")]
pub(crate) struct Engine {
    signature: Signature,
    code: Code,
}

enum Code {
    Compiled(Box<Compiled>),
    /// With the number of calls so far.
    Interpreted(opweld::Graph, AtomicU64),
}

/// Each module is made at the first call that needs it, so any artifact can be saved.
struct Compiled {
    artifact: Artifact,
    threads: Option<NonZero<usize>>,
    limit: Mutex<Option<usize>>,
    /// By the device that a call's tensors are on.
    modules: Mutex<Vec<(Device, Arc<Module>)>>,
}

impl Engine {
    pub fn of(built: Built, threads: Option<NonZero<usize>>) -> Self {
        match built {
            Built::Compiled(artifact) => Self::new(artifact, threads),
            Built::Interpreted(graph) => {
                Self { signature: graph.signature(), code: Code::Interpreted(graph, 0.into()) }
            }
        }
    }

    fn new(artifact: Artifact, threads: Option<NonZero<usize>>) -> Self {
        let signature = artifact.signature().clone();
        let code = Code::Compiled(Box::new(Compiled {
            artifact,
            threads,
            limit: Mutex::default(),
            modules: Mutex::default(),
        }));
        Self { signature, code }
    }

    fn with_memory(&self) -> PyResult<&Compiled> {
        match &self.code {
            Code::Compiled(compiled) => Ok(compiled),
            Code::Interpreted(..) => {
                Err(error("the interpreter plans no memory; choose another backend"))
            }
        }
    }

    fn artifact(&self) -> PyResult<&Artifact> {
        match &self.code {
            Code::Compiled(compiled) => Ok(&compiled.artifact),
            Code::Interpreted(..) => {
                Err(error("the interpreter has no code to save; choose another backend"))
            }
        }
    }
}

impl Compiled {
    fn module_on(&self, py: Python<'_>, device: Device) -> PyResult<Arc<Module>> {
        let modules = || self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        let found = || modules().iter().find(|(own, _)| *own == device).map(|own| own.1.clone());
        if let Some(module) = found() {
            return Ok(module);
        }
        // A GPU's driver may compile for seconds, so neither the GIL nor the lock is held for it.
        let module = Arc::new(py.detach(|| self.load(device)).map_err(error)?);
        if module.device() != Device::Cpu {
            in_flight::register(&module);
        }
        modules().push((device, module.clone()));
        Ok(module)
    }

    /// Tensors on the CPU go wherever the artifact runs best, which may be a GPU.
    fn load(&self, device: Device) -> Result<Module, ArtifactError> {
        let module = match device {
            Device::Cpu => Module::new(self.artifact.clone())?,
            gpu => Module::on(self.artifact.clone(), gpu)?,
        };
        let threads = self.threads.map_or(module.threads(), NonZero::get);
        module.set_memory_limit(*self.limit.lock().unwrap_or_else(PoisonError::into_inner));
        Ok(module.with_threads(threads))
    }

    fn loaded(&self) -> Vec<Arc<Module>> {
        let modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        modules.iter().map(|(_, module)| module.clone()).collect()
    }
}

#[pymethods]
impl Engine {
    /// An output goes to its entry of `into`, if there is one. `as_torch` makes the others PyTorch's
    /// and runs on its threads. `gpu` is where they go if there is no input to tell.
    #[pyo3(signature = (inputs, into = Vec::new(), as_torch = false, gpu = None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyTuple>,
        into: Vec<Option<Bound<'py, PyAny>>>,
        as_torch: bool,
        gpu: Option<usize>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let call = Call::new(&self.signature, inputs, &into, as_torch, gpu)?;
        let results = match &self.code {
            Code::Interpreted(graph, calls) => {
                call.interpret(&graph.for_call(calls.fetch_add(1, Relaxed) as i64).map_err(error)?)
            }
            Code::Compiled(compiled) => {
                let module = compiled.module_on(inputs.py(), call.device)?;
                if profile::is_pytorch_recording(&call)? {
                    profile::run_recorded(&call, &module)
                } else {
                    call.run(&module)
                }
            }
        };
        PyTuple::new(inputs.py(), results?)
    }

    /// Makes one call on tensors of the host's, and times each launch.
    fn profile<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let Code::Compiled(compiled) = &self.code else {
            return Err(error("the interpreter has no launches to time; choose another backend"));
        };
        let call = Call::new(&self.signature, inputs, &[], false, None)?;
        profile::launches(&call, &*compiled.module_on(inputs.py(), Device::Cpu)?)
    }

    fn memory_needed(&self, py: Python<'_>, shapes: Vec<Vec<usize>>) -> PyResult<usize> {
        let module = self.with_memory()?.module_on(py, Device::Cpu)?;
        module.memory_needed(&shapes.iter().map(Vec::as_slice).collect_vec()).map_err(error)
    }

    fn set_memory_limit(&self, limit: Option<usize>) -> PyResult<()> {
        let compiled = self.with_memory()?;
        *compiled.limit.lock().unwrap_or_else(PoisonError::into_inner) = limit;
        compiled.loaded().iter().for_each(|module| module.set_memory_limit(limit));
        Ok(())
    }

    fn memory_held(&self) -> PyResult<usize> {
        Ok(self.with_memory()?.loaded().iter().map(|module| module.memory_held()).sum())
    }

    fn release_memory(&self) -> PyResult<()> {
        self.with_memory()?.loaded().iter().for_each(|module| module.release_memory());
        Ok(())
    }

    fn has_state(&self) -> bool {
        self.artifact().is_ok_and(|artifact| artifact.state().is_some())
    }

    fn session(&self, py: Python<'_>) -> PyResult<Session> {
        let Code::Compiled(compiled) = &self.code else {
            return Err(error("the interpreter has no sessions; choose another backend"));
        };
        opweld::Session::new(compiled.module_on(py, Device::Cpu)?).map(Session).map_err(error)
    }

    /// Raises the error of a call whose inputs have these names, unless they are the right ones.
    fn check_names(&self, names: Vec<String>) -> PyResult<()> {
        let check = || -> Result<(), RunError> {
            let stand_in = Tensor::zeros(DType::U8, &[])?;
            let named = names.iter().map(|name| (name.as_str(), &stand_in)).collect_vec();
            self.signature.arrange(&named).map(drop)
        };
        check().map_err(error)
    }

    /// The name and type of each input, and of each output.
    fn ports(&self) -> [Vec<(String, String)>; 2] {
        [self.signature.inputs(), self.signature.outputs()].map(|ports| {
            ports.iter().map(|port| (port.name.clone(), port.ty.to_string())).collect()
        })
    }

    fn typed_ports(&self) -> TypedPorts {
        typed_ports(&self.signature)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let artifact = self.artifact()?;
        py.detach(|| artifact.save(path)).map_err(error)
    }

    fn to_bytes(&self) -> PyResult<Vec<u8>> {
        let mut bytes = Vec::new();
        self.artifact()?.write(&mut bytes)?;
        Ok(bytes)
    }
}
