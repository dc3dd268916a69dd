//! Runs a program on an NVIDIA GPU. The driver is loaded when it is first needed.

mod arena;
mod driver;
mod faults;
mod tensor_map;

use std::ffi::CString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use itertools::{Itertools, chain};
use opweld_ir::{Bindings, RunError};

use arena::Arena;
use driver::{Code, Context, Function, MOST_BLOCKS};
pub(crate) use driver::{Event, Memory, Stream, capability};
use faults::Faults;

use crate::plan::{Check, Launch, Place, Program};
use crate::workspace::{GPU_ALIGNMENT, Workspace};
use crate::{Artifact, GpuError, LaunchProfile};

/// A program with its code and weights on a GPU.
pub(crate) struct Gpu {
    program: Program,
    context: Arc<Context>,
    multiprocessors: u32,
    _code: Code,
    /// One for each launch.
    functions: Vec<Function>,
    weights: Memory,
    /// Where each blob that the program reads is among the weights.
    offsets: Vec<usize>,
    faults: Option<Faults>,
    /// Calls take turns with it, in the order that they are queued.
    queue: Mutex<Queue>,
}

struct Queue {
    arena: Arena,
    /// The last call's sizes, kept only for the kernels of version 1, which report no bounds.
    bindings: Option<Bindings>,
    /// Those of the launch that is being queued.
    maps: Vec<tensor_map::Encoded>,
    parameters: Vec<u64>,
    pointers: Vec<usize>,
}

/// A call whose memory has been found.
#[derive(Clone, Copy)]
struct Placed<'a> {
    stream: &'a Stream<'a>,
    workspace: &'a Workspace,
    /// Where its temporaries and copies start.
    start: u64,
}

impl Placed<'_> {
    /// Where the kernels find a tensor. The outputs are numbered after the inputs.
    fn address(self, tensor: usize) -> u64 {
        let tensor = &self.workspace.device_tensors[tensor];
        tensor.copy.map_or(tensor.address, |offset| self.start + offset as u64)
    }

    fn buffer(self, place: Place, gpu: &Gpu) -> u64 {
        match place {
            Place::Input(index) => self.address(index),
            Place::Output(index) => self.address(self.workspace.input_bytes.len() + index),
            Place::Blob(index) => gpu.weights.address + gpu.offsets[index] as u64,
            Place::Temporary(index) => self.start + self.workspace.offsets[index] as u64,
        }
    }
}

impl Gpu {
    pub fn load(artifact: &Artifact, program: &Program, ordinal: usize) -> Result<Self, GpuError> {
        let context = Context::new(ordinal)?;
        let stream = context.new_stream()?;
        let ptx = artifact.blob(program.code);
        let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        let code = stream.compile(&text(ptx))?;
        let function = |launch: &Launch| {
            let name = ptx[launch.entry..].split(|&byte| byte == b'(').next().unwrap_or_default();
            let shared_bytes = launch.scratch.as_constant().unwrap_or(0) as u32;
            stream.function(&code, &text(name), launch.threads.unwrap_or(0), shared_bytes)
        };
        let functions = program.launches.iter().map(function).try_collect()?;
        let (weights, offsets) = upload_weights(&stream, artifact, program)?;

        let mut checks = program.launches.iter().flat_map(|launch| &launch.checks);
        let needs_bindings = checks.any(|check| matches!(check, Check::UnreportedIndex(..)));
        let queue = Queue {
            arena: Arena::new(&stream)?,
            bindings: needs_bindings.then(Bindings::default),
            maps: Vec::new(),
            parameters: Vec::new(),
            pointers: Vec::new(),
        };
        Ok(Self {
            program: program.clone(),
            context: context.clone(),
            multiprocessors: context.multiprocessors()?,
            _code: code,
            functions,
            weights,
            offsets,
            faults: Faults::new(&stream, &program.launches)?,
            queue: Mutex::new(queue),
        })
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal
    }

    /// # Safety
    /// The stream is zero, or a live one of this GPU's primary context.
    pub unsafe fn enter(&self, stream: usize) -> Result<Stream<'_>, GpuError> {
        // SAFETY: the caller's.
        unsafe { self.context.enter(stream) }
    }

    /// Copies the inputs there and the outputs back.
    ///
    /// # Safety
    /// `input` and `output` give the host's memory, of the sizes that `workspace` was prepared for.
    pub unsafe fn run(
        &self,
        workspace: &mut Workspace,
        input: impl Fn(usize) -> *const u8,
        mut output: impl FnMut(usize) -> *mut u8,
        profile: Option<&mut Vec<LaunchProfile>>,
    ) -> Result<(), RunError> {
        let tensors = workspace.input_bytes.len() + workspace.output_bytes.len();
        workspace.device_tensors.clear();
        workspace.device_tensors.resize(tensors, Default::default());
        let len = workspace.stage_on_device();

        let stream = &self.context.default_stream()?;
        let queue = &mut *self.lock();
        self.check_earlier_calls(queue)?;
        let call = Placed { stream, workspace, start: queue.arena.acquire(stream, len)? };
        // SAFETY: the caller's, and each tensor was given room. No copy outlasts this function.
        let queued = (|| unsafe {
            for (index, &len) in workspace.input_bytes.iter().enumerate() {
                stream.upload(call.address(index), input(index), len)?;
            }
            self.launch_all(call, queue, profile)?;
            for (index, &len) in workspace.output_bytes.iter().enumerate() {
                stream.download(output(index), call.buffer(Place::Output(index), self), len)?;
            }
            Ok(())
        })();
        queued.and(stream.synchronize())?;
        self.take_fault(queue)
    }

    /// `memory` is where the caller has room for the temporaries and copies, which take `len` bytes.
    ///
    /// # Safety
    /// That of [`crate::Module::enqueue`], and `workspace` has been staged for the call's tensors.
    pub unsafe fn enqueue(
        &self,
        workspace: &mut Workspace,
        memory: Option<u64>,
        len: usize,
        stream: usize,
        profile: Option<&mut Vec<LaunchProfile>>,
    ) -> Result<(), RunError> {
        // SAFETY: the caller's.
        let stream = &unsafe { self.context.enter(stream) }?;
        let queue = &mut *self.lock();
        let is_capturing = stream.is_capturing()?;
        if !is_capturing {
            self.check_earlier_calls(queue)?;
        } else if workspace.numbered_at.is_some() {
            return Err(RunError::Device(
                "a CUDA graph would repeat this module's random numbers; call it outside the capture".into(),
            ));
        }
        workspace.number_call();
        // SAFETY: the caller vouches for the tensors, and each branch below finds `len` bytes.
        let work = |queue: &mut Queue, start| unsafe {
            self.copy_and_launch(Placed { stream, workspace, start }, queue, profile)
        };
        let result = match memory {
            Some(start) => work(queue, start),
            None if len == 0 => work(queue, 0),
            // A graph is replayed at any time, so it cannot take turns with the arena.
            None if is_capturing => {
                let start = stream.allocate_in_order(len)?;
                // SAFETY: the work that uses it is queued first.
                work(queue, start).and(unsafe { stream.free_in_order(start) })
            }
            None => {
                let start = queue.arena.acquire(stream, len)?;
                work(queue, start).and(queue.arena.release(stream))
            }
        };
        Ok(result?)
    }

    /// Waits for the GPU, and gives the fault of any call that has had one.
    pub fn synchronize(&self) -> Result<(), RunError> {
        self.context.synchronize()?;
        self.take_fault(&self.lock())
    }

    /// An event after all that has been queued, unless that is being captured.
    ///
    /// # Safety
    /// The stream is zero, or a live one of this GPU's primary context.
    pub unsafe fn mark(&self, stream: usize) -> Result<Option<Event>, GpuError> {
        // SAFETY: the caller's.
        let stream = unsafe { self.context.enter(stream) }?;
        if stream.is_capturing()? {
            return Ok(None);
        }
        let event = stream.event()?;
        stream.record(&event)?;
        Ok(Some(event))
    }

    pub fn arena_bytes(&self) -> usize {
        self.lock().arena.bytes()
    }

    pub fn free_arena(&self) {
        self.lock().arena.free();
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_earlier_calls(&self, queue: &Queue) -> Result<(), RunError> {
        self.take_fault(queue).map_err(|fault| RunError::Earlier(fault.into()))
    }

    /// Waits for the GPU only if there is a fault, whose report may not be whole yet.
    fn take_fault(&self, queue: &Queue) -> Result<(), RunError> {
        let Some(faults) = self.faults.as_ref().filter(|faults| faults.any()) else {
            return Ok(());
        };
        self.context.synchronize()?;
        faults.take(&self.program.launches, &queue.bindings.clone().unwrap_or_default())
    }

    /// # Safety
    /// The call's tensors and its own memory are as large as its workspace says.
    unsafe fn copy_and_launch(
        &self,
        call: Placed,
        queue: &mut Queue,
        profile: Option<&mut Vec<LaunchProfile>>,
    ) -> Result<(), GpuError> {
        let Workspace { device_tensors, input_bytes, output_bytes, .. } = call.workspace;
        // SAFETY: the caller's.
        unsafe {
            for (index, &len) in input_bytes.iter().enumerate() {
                call.stream.copy(call.address(index), device_tensors[index].address, len)?;
            }
            self.launch_all(call, queue, profile)?;
            for (index, &len) in (input_bytes.len()..).zip(output_bytes) {
                call.stream.copy(device_tensors[index].address, call.address(index), len)?;
            }
        }
        Ok(())
    }

    /// Waits for the GPU only if there are times to take.
    ///
    /// # Safety
    /// That of [`Self::copy_and_launch`], and the inputs are where the kernels find them.
    unsafe fn launch_all(
        &self,
        call: Placed,
        queue: &mut Queue,
        profile: Option<&mut Vec<LaunchProfile>>,
    ) -> Result<(), GpuError> {
        let Placed { stream, workspace, .. } = call;
        let launches = &self.program.launches;
        if let Some(bindings) = &mut queue.bindings {
            bindings.clone_from(&workspace.bindings);
        }
        let mut marks = Vec::new();
        let mut mark = || {
            if profile.is_some() {
                let event = stream.event()?;
                stream.record(&event)?;
                marks.push(event);
            }
            Ok::<_, GpuError>(())
        };
        mark()?;
        for index in 0..launches.len() {
            // SAFETY: the caller's.
            unsafe { self.launch(call, queue, index) }?;
            mark()?;
        }
        if let Some(profile) = profile {
            stream.synchronize()?;
            for (index, (start, end)) in marks.iter().tuple_windows().enumerate() {
                if workspace.steps[index].tiles > 0 {
                    profile.push(workspace.profile(&launches[index], end.since(start)?));
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// That of [`Self::launch_all`].
    unsafe fn launch(&self, call: Placed, queue: &mut Queue, index: usize) -> Result<(), GpuError> {
        let Queue { maps, parameters, pointers, .. } = queue;
        let launch = &self.program.launches[index];
        let buffer = |&place: &Place| call.buffer(place, self);
        if let Some([operand, result]) = launch.in_place
            && launch.only_copies
            && launch.buffers.get(operand).map(buffer) == launch.buffers.get(result).map(buffer)
        {
            return Ok(());
        }
        let fault = self.faults.as_ref().map_or(0, |faults| faults.address(index));
        let mut blocks = call.workspace.steps[index].tiles;
        if let Some(cluster) = launch.persistent_cluster {
            let clusters = (self.multiprocessors / cluster.max(1)).max(1);
            blocks = blocks.min((clusters * cluster) as usize);
        }
        maps.clear();
        for map in launch.tensor_maps.iter().filter(|_| blocks > 0) {
            let address = buffer(&launch.buffers[map.buffer]);
            maps.push(tensor_map::encode(map, address, &call.workspace.bindings)?);
        }
        for first in (0..blocks).step_by(MOST_BLOCKS) {
            let sizes = call.workspace.sizes.iter().map(|&size| size as u64);
            let buffers = launch.buffers.iter().map(buffer);
            parameters.clear();
            parameters.extend(chain!([first as u64, fault], sizes, buffers));
            pointers.clear();
            pointers.extend(maps.iter().map(|map| std::ptr::from_ref(map).expose_provenance()));
            pointers.extend(
                parameters.iter().map(|value| std::ptr::from_ref(value).expose_provenance()),
            );
            let grid = (blocks - first).min(MOST_BLOCKS) as u32;
            // SAFETY: these are the parameters that `Block` describes, and each buffer has the size
            // that the plan gives it.
            unsafe { call.stream.launch(&self.functions[index], grid, pointers) }?;
        }
        Ok(())
    }
}

/// Copies the blobs that the program reads to one allocation, and gives the offset of each in it.
fn upload_weights(
    stream: &Stream,
    artifact: &Artifact,
    program: &Program,
) -> Result<(Memory, Vec<usize>), GpuError> {
    let places = program.launches.iter().flat_map(|launch| &launch.buffers);
    let blobs = places.filter_map(|place| match *place {
        Place::Blob(index) => Some(index),
        _ => None,
    });
    let blobs = blobs.unique().collect_vec();
    let mut offsets = vec![0; artifact.blobs().len()];
    let mut len = 0;
    for &blob in &blobs {
        offsets[blob] = len;
        len += artifact.blob(blob).len().next_multiple_of(GPU_ALIGNMENT);
    }
    let weights = stream.allocate(len)?;
    for blob in blobs {
        let to = weights.address + offsets[blob] as u64;
        let bytes = artifact.blob(blob);
        // SAFETY: the allocation has room for each blob, and the artifact outlives the copy.
        unsafe { stream.upload(to, bytes.as_ptr(), bytes.len()) }?;
    }
    stream.synchronize()?;
    Ok((weights, offsets))
}
