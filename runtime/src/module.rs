//! An artifact made ready to run on this machine.

use std::path::Path;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use itertools::Itertools;
use opweld_ir::{Cancellation, DType, RunError, Signature, Tensor};

use crate::call::Call;
use crate::executable::{Executable, Watch};
use crate::plan::{PRIVATE_CACHE, THREADS};
use crate::pool::{Pool, ThreadProvider};
use crate::workspace::Workspace;
use crate::{Artifact, ArtifactError, Device, GpuError, Session, Target, cores, cuda};

/// A compiled graph that can be called, from any number of threads at once.
pub struct Module {
    artifact: Artifact,
    pub(crate) code: Code,
    calls: AtomicI64,
    threads: usize,
    /// The threads that work is cut for, if those are not the ones that run it.
    split: Option<usize>,
    /// The most bytes for one call.
    pub(crate) limit: AtomicUsize,
    /// One for each call that has ever run at the same time as another.
    idle: Mutex<Vec<(Workspace, Option<Arc<Pool>>)>>,
}

pub(crate) enum Code {
    Launches {
        usual: Box<Executable>,
        /// It is loaded by the first call that needs it.
        fallback: OnceLock<Box<Executable>>,
    },
    /// A module for each part of the artifact's flow.
    Parts(Vec<Module>),
    /// The step that the sessions of an artifact with state run.
    Step(Box<Module>),
}

/// What one launch of a call did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LaunchProfile {
    /// The launch's name and skeleton, as `opweld explain` gives them.
    pub name: String,
    pub kind: String,
    pub time: Duration,
    pub flops: f64,
    /// The flops that would take as long as all its arithmetic, by the compiler's cost model.
    pub cost: f64,
    /// The pieces that threads can share.
    pub tiles: usize,
    /// The size of the operands and results, each counted once.
    pub bytes: f64,
}

impl Module {
    /// More threads than this could only slow a call down.
    const MOST_THREADS: usize = 1024;

    /// [`Artifact::load`], and then [`Module::new`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ArtifactError> {
        Self::new(Artifact::load(path)?)
    }

    /// Takes the fastest of the artifact's targets that this machine has: its first GPU, or else
    /// all the cores that the process's affinity and cgroup allow.
    pub fn new(artifact: Artifact) -> Result<Self, ArtifactError> {
        let has = |is_gpu| artifact.targets().any(|target| target.capability().is_some() == is_gpu);
        let is_gpu = has(true) && (!has(false) || gpu_program(&artifact, 0).is_ok());
        Self::on(artifact, if is_gpu { Device::Cuda(0) } else { Device::Cpu })
    }

    /// Takes the fastest of the artifact's targets that `device` has. A GPU gets the weights now.
    pub fn on(artifact: Artifact, device: Device) -> Result<Self, ArtifactError> {
        let (program, threads) = match device {
            Device::Cpu => (cpu_program(&artifact)?, cores::count()),
            Device::Cuda(ordinal) => (gpu_program(&artifact, ordinal)?, 1),
        };
        let code = if artifact.state().is_some() {
            Code::Step(Self::on(artifact.clone().with_state(None), device)?.into())
        } else if artifact.flow().is_some() {
            Code::Parts(artifact.parts().map(|part| Self::on(part, device)).try_collect()?)
        } else {
            let usual = Executable::load(&artifact, &artifact.programs()[program], device)?;
            Code::Launches { usual: usual.into(), fallback: OnceLock::new() }
        };
        Ok(Self {
            artifact,
            code,
            calls: 0.into(),
            threads,
            split: None,
            limit: usize::MAX.into(),
            idle: Mutex::default(),
        })
    }

    pub fn device(&self) -> Device {
        self.first_gpu().map_or(Device::Cpu, |gpu| Device::Cuda(gpu.ordinal()))
    }

    /// Uses this many threads, the caller's included. The results are the same for any number.
    pub fn with_threads(mut self, threads: usize) -> Self {
        self.configure(&|module| module.threads = threads.clamp(1, Self::MOST_THREADS));
        self
    }

    /// Cuts the work as for so many threads, and runs it on its own. That shows on a small machine
    /// what the cuts for a large one cost.
    pub fn split_for(mut self, threads: usize) -> Self {
        self.configure(&|module| module.split = Some(threads.clamp(1, Self::MOST_THREADS)));
        self
    }

    fn configure(&mut self, change: &dyn Fn(&mut Self)) {
        change(self);
        self.idle = Mutex::default();
        match &mut self.code {
            Code::Launches { .. } => {}
            Code::Parts(parts) => parts.iter_mut().for_each(|part| part.configure(change)),
            Code::Step(step) => step.configure(change),
        }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Which of the artifact's targets was taken.
    pub fn target(&self) -> Target {
        match &self.code {
            Code::Launches { usual, .. } => usual.program.target,
            Code::Step(step) => step.target(),
            Code::Parts(parts) => {
                // A part that has no use for an extension has the plain target.
                parts.iter().map(Self::target).fold(parts[0].target(), Target::at_least)
            }
        }
    }

    pub fn artifact(&self) -> &Artifact {
        &self.artifact
    }

    pub fn signature(&self) -> &Signature {
        self.artifact.signature()
    }

    /// Inputs and outputs are in the signature's order; see [`Signature::arrange`] for names. If the
    /// module has state, this is the first call of a session that is then dropped.
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>, RunError> {
        let mut outputs = Vec::new();
        self.run_into(inputs, &mut outputs).map(|()| outputs)
    }

    /// A sequence of calls that keeps the module's state, which starts empty.
    pub fn session(&self) -> Result<Session<&Self>, RunError> {
        Session::new(self)
    }

    /// Like [`Module::run`], but writes over those of `outputs` that have the right type and share
    /// their data with no other tensor. Repeating a call allocates nothing. An error empties `outputs`.
    pub fn run_into(&self, inputs: &[&Tensor], outputs: &mut Vec<Tensor>) -> Result<(), RunError> {
        self.call(inputs, outputs, Watch::default())
    }

    /// Like [`Module::run_into`]. On a CPU it gives [`RunError::Interrupted`] soon after another thread
    /// has cancelled it.
    pub fn run_until(
        &self,
        cancellation: &Cancellation,
        inputs: &[&Tensor],
        outputs: &mut Vec<Tensor>,
    ) -> Result<(), RunError> {
        let is_interrupted = &|| cancellation.is_cancelled();
        self.call(
            inputs,
            outputs,
            Watch { is_interrupted: Some(is_interrupted), ..Watch::default() },
        )
    }

    /// Like [`Module::run_into`], and times each launch. One that a loop repeats is given once, with its totals.
    pub fn profile(
        &self,
        inputs: &[&Tensor],
        outputs: &mut Vec<Tensor>,
    ) -> Result<Vec<LaunchProfile>, RunError> {
        let mut profile = Vec::new();
        let watch = Watch { profile: Some(&mut profile), ..Watch::default() };
        self.call(inputs, outputs, watch).map(|()| profile)
    }

    /// For each of the artifact's [parts](Artifact::parts), the inputs that a call first gives it, if any.
    pub fn inputs_of_parts(
        &self,
        inputs: &[&Tensor],
    ) -> Result<Vec<Option<Vec<Tensor>>>, RunError> {
        let mut call =
            self.prepare(inputs.iter().map(|tensor| (tensor.dtype(), tensor.shape())))?;
        let mut record = vec![None; self.parts().len()];
        if !record.is_empty() {
            let watch = Watch { part_inputs: Some(&mut record), ..Watch::default() };
            // SAFETY: the tensors have the prepared types.
            unsafe { call.walk_from_host(watch, &addresses(inputs)) }?;
        }
        Ok(record)
    }

    pub(crate) fn parts(&self) -> &[Module] {
        if let Code::Parts(parts) = &self.code { parts } else { &[] }
    }

    /// The number of the call that is about to run.
    pub(crate) fn count_call(&self) -> i64 {
        self.calls.fetch_add(1, Ordering::Relaxed)
    }

    /// The program that `workspace` has been prepared for. A module of parts has none.
    pub(crate) fn executable(&self, workspace: &Workspace) -> Option<&Executable> {
        let Code::Launches { usual, fallback } = &self.code else { return None };
        Some(fallback.get().filter(|_| workspace.falls_back).unwrap_or(usual))
    }

    pub(crate) fn first_gpu(&self) -> Option<&cuda::Gpu> {
        match &self.code {
            Code::Launches { usual, .. } => usual.gpu.as_ref(),
            Code::Parts(parts) => parts[0].first_gpu(),
            Code::Step(step) => step.first_gpu(),
        }
    }

    /// Its programs that have been loaded on a GPU.
    pub(crate) fn gpus(&self) -> Vec<&cuda::Gpu> {
        self.own_gpus().into_iter().chain(self.inner().iter().flat_map(Self::gpus)).collect()
    }

    pub(crate) fn own_gpus(&self) -> Vec<&cuda::Gpu> {
        let Code::Launches { usual, fallback } = &self.code else { return Vec::new() };
        std::iter::once(usual).chain(fallback.get()).flat_map(|own| &own.gpu).collect()
    }

    /// The modules that do its work, if it has no launches of its own.
    pub(crate) fn inner(&self) -> &[Module] {
        match &self.code {
            Code::Launches { .. } => &[],
            Code::Parts(parts) => parts,
            Code::Step(step) => std::slice::from_ref(step),
        }
    }

    fn call(
        &self,
        inputs: &[&Tensor],
        outputs: &mut Vec<Tensor>,
        watch: Watch,
    ) -> Result<(), RunError> {
        if self.artifact.state().is_some() {
            return self.session()?.run_watched(watch, inputs, outputs);
        }
        let types = inputs.iter().map(|tensor| (tensor.dtype(), tensor.shape()));
        let result = self.prepare(types).and_then(|mut call| {
            let Some(executable) = self.executable(&call.workspace) else {
                // SAFETY: the tensors have the prepared types.
                unsafe { call.walk_from_host(watch, &addresses(inputs)) }?;
                self.provide_outputs(&call.workspace, outputs)?;
                // SAFETY: the outputs have the shapes that the walk has found.
                return unsafe { call.deliver_to_host(|index| start_of(&mut outputs[index])) };
            };
            self.provide_outputs(&call.workspace, outputs)?;
            let output = |index: usize| start_of(&mut outputs[index]);
            let input = |index: usize| inputs[index].bytes().as_ptr();
            let pool = call.pool.as_deref();
            call.workspace.call_number = self.count_call();
            // SAFETY: the tensors have the prepared types, and each output is a buffer of its own.
            unsafe { executable.run(&mut call.workspace, pool, input, output, watch) }
        });
        result.inspect_err(|_| outputs.clear())
    }

    /// Readies a call on inputs of these dtypes and shapes, whose memory the caller owns.
    pub fn prepare<'s>(
        &self,
        inputs: impl ExactSizeIterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<Call<'_>, RunError> {
        self.prepare_with(None, inputs)
    }

    /// Like [`Module::prepare`]. With a thread provider, the call runs on its threads.
    pub fn prepare_with<'s>(
        &self,
        provider: Option<ThreadProvider>,
        inputs: impl ExactSizeIterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<Call<'_>, RunError> {
        if self.artifact.state().is_some() {
            return Err(RunError::State(
                "this module has state, so call it through a session".into(),
            ));
        }
        let (workspace, pool) = self.idle().pop().unwrap_or_default();
        let mut call = Call { module: self, workspace, pool, provider };
        call.workspace.flow.results = None;
        if !call.workspace.is_prepared_for(inputs.clone()) {
            self.lay_out(&mut call.workspace, inputs)?;
        }
        if let limit @ Some(_) = self.memory_limit() {
            RunError::check_limit(call.workspace.needed(self.threads), limit)?;
        }
        let is_parallel =
            self.threads > 1 && self.device() == Device::Cpu && call.workspace.is_parallel();
        if is_parallel && !call.pool.as_ref().is_some_and(|pool| pool.serves(provider)) {
            call.pool = Some(Pool::shared(self.threads, provider));
        }
        Ok(call)
    }

    /// Checks the inputs, and prepares `workspace` for the program that serves their sizes.
    fn lay_out<'s>(
        &self,
        workspace: &mut Workspace,
        inputs: impl ExactSizeIterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<(), RunError> {
        self.measure(workspace, inputs.clone())?;
        let Some(executable) = self.executable(workspace) else {
            return workspace.prepare_ports(self.signature(), inputs);
        };
        RunError::check_limit(workspace.needed(self.threads), self.memory_limit())?;
        workspace.prepare(&self.artifact, &executable.program, self.threads, inputs)
    }

    /// The part of that which allocates nothing.
    pub(crate) fn measure<'s>(
        &self,
        workspace: &mut Workspace,
        inputs: impl ExactSizeIterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<(), RunError> {
        workspace.expire();
        workspace.bindings = self.signature().bind_types(inputs.clone())?;
        let Code::Launches { usual, fallback: loaded } = &self.code else { return Ok(()) };
        let fallback = usual.program.fallback.as_deref();
        let fallback = fallback.filter(|own| !workspace.bindings.are_zero(&own.unless_zero));
        if let Some(fallback) = fallback
            && loaded.get().is_none()
        {
            let executable = Executable::load(&self.artifact, &fallback.program, self.device());
            let executable = executable.map_err(|error| RunError::Device(error.to_string()))?;
            loaded.get_or_init(|| executable.into());
        }
        workspace.falls_back = fallback.is_some();
        let executable = loaded.get().filter(|_| workspace.falls_back).unwrap_or(usual);
        workspace.bindings.insert(THREADS, self.split.unwrap_or(self.threads) as i64);
        workspace.bindings.insert(PRIVATE_CACHE, crate::cores::private_cache_bytes());
        workspace.measure(self.signature(), executable, inputs)
    }

    pub(crate) fn idle(&self) -> MutexGuard<'_, Vec<(Workspace, Option<Arc<Pool>>)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn provide_outputs(
        &self,
        workspace: &Workspace,
        outputs: &mut Vec<Tensor>,
    ) -> Result<(), RunError> {
        outputs.truncate(workspace.output_shapes.len());
        for (index, (port, shape)) in
            self.signature().outputs().iter().zip(&workspace.output_shapes).enumerate()
        {
            provide(outputs, index, port.ty.dtype, shape)?;
        }
        Ok(())
    }
}

/// Makes the next of `outputs` one of this type that shares its data with no other, and gives its memory.
pub(crate) fn provide(
    outputs: &mut Vec<Tensor>,
    index: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<*mut u8, RunError> {
    match outputs.get_mut(index) {
        None => outputs.push(Tensor::zeros(dtype, shape)?),
        Some(old) => {
            if old.dtype() != dtype || old.shape() != shape || old.bytes_mut().is_none() {
                *old = Tensor::zeros(dtype, shape)?;
            }
        }
    }
    Ok(start_of(&mut outputs[index]))
}

fn addresses(tensors: &[&Tensor]) -> Vec<*const u8> {
    tensors.iter().map(|tensor| tensor.bytes().as_ptr()).collect()
}

fn start_of(output: &mut Tensor) -> *mut u8 {
    output.bytes_mut().expect("outputs were made unique").as_mut_ptr()
}

fn cpu_program(artifact: &Artifact) -> Result<usize, ArtifactError> {
    let mut runnable = Target::ALL.iter().filter(|target| target.runs_here());
    let best = runnable.find_map(|&best| artifact.targets().position(|target| target == best));
    best.ok_or_else(|| {
        let targets = artifact.targets().join(" and ");
        let closest = artifact
            .targets()
            .filter(|target| target.capability().is_none())
            .min_by_key(|target| (!target.is_native(), target.missing_features().len()));
        match closest {
            Some(target) => ArtifactError::Unsupported {
                targets,
                missing: target.missing_features().join(", "),
            },
            None => ArtifactError::OtherDevice { targets, device: Device::Cpu },
        }
    })
}

fn gpu_program(artifact: &Artifact, ordinal: usize) -> Result<usize, ArtifactError> {
    let Some(needed) = artifact.targets().filter_map(Target::capability).min() else {
        let targets = artifact.targets().join(" and ");
        return Err(ArtifactError::OtherDevice { targets, device: Device::Cuda(ordinal) });
    };
    let found = cuda::capability(ordinal).map_err(ArtifactError::Gpu)?;
    let mut runnable = Target::CUDA.iter().filter(|target| target.runs_on(found));
    let best = runnable.find_map(|&best| artifact.targets().position(|target| target == best));
    best.ok_or(ArtifactError::Gpu(if found < needed {
        GpuError::OldDevice { ordinal, found, needed }
    } else {
        GpuError::NotHopper { ordinal, found }
    }))
}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Module({} for {})", self.artifact.name(), self.target())
    }
}
