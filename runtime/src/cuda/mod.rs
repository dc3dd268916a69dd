//! Runs a program on an NVIDIA GPU. The driver is loaded when it is first needed.

mod driver;

use std::ffi::CString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use itertools::{Itertools, chain};
use opweld_ir::RunError;

pub(crate) use driver::capability;
use driver::{Code, Context, Event, Function, MOST_BLOCKS, Memory, Stream};

use crate::plan::{Launch, Place, Program};
use crate::workspace::{GPU_ALIGNMENT, Workspace};
use crate::{Artifact, DeviceTensor, GpuError, LaunchProfile};

/// What kernels take a buffer to be aligned to.
const VECTOR_BYTES: u64 = 16;

/// A program with its code and weights on a GPU.
pub(crate) struct Gpu {
    program: Program,
    context: Arc<Context>,
    _code: Code,
    /// One for each launch.
    functions: Vec<Function>,
    weights: Memory,
    /// Where each blob that the program reads is among the weights.
    offsets: Vec<usize>,
    /// Calls take turns with it, in the order that they are queued.
    queue: Mutex<Queue>,
}

/// What calls share on the GPU.
struct Queue {
    /// The temporaries, the launches' fault words, and copies of tensors that are elsewhere.
    arena: Option<Memory>,
    /// The end of the last call that used the arena.
    finished: Event,
    /// Where the kernels find the inputs, and then the outputs.
    addresses: Vec<u64>,
    parameters: Vec<u64>,
    pointers: Vec<usize>,
}

impl Gpu {
    pub fn load(artifact: &Artifact, program: &Program, ordinal: usize) -> Result<Self, GpuError> {
        let context = Context::new(ordinal)?;
        let (stream, ptx) = (context.default_stream()?, artifact.blob(program.code));
        let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        let code = stream.compile(&text(ptx))?;
        let function = |launch: &Launch| {
            let name = ptx[launch.entry..].split(|&byte| byte == b'(').next().unwrap_or_default();
            let shared_bytes = launch.scratch.as_constant().unwrap_or(0) as u32;
            stream.function(&code, &text(name), launch.threads.unwrap_or(0), shared_bytes)
        };
        let functions = program.launches.iter().map(function).try_collect()?;

        let (weights, offsets) = upload_weights(&stream, artifact, program)?;

        let (arena, addresses, parameters, pointers) = Default::default();
        let queue = Queue { arena, finished: stream.event()?, addresses, parameters, pointers };
        let (context, queue) = (context.clone(), Mutex::new(queue));
        Ok(Self {
            program: program.clone(),
            context,
            _code: code,
            functions,
            weights,
            offsets,
            queue,
        })
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal
    }

    /// Copies the inputs there and the outputs back.
    ///
    /// # Safety
    /// `input` and `output` give the host's memory, of the sizes that `workspace` was prepared for.
    pub unsafe fn run(
        &self,
        workspace: &Workspace,
        input: impl Fn(usize) -> *const u8,
        mut output: impl FnMut(usize) -> *mut u8,
        profile: Option<&mut Vec<LaunchProfile>>,
    ) -> Result<(), RunError> {
        let (stream, mut queue) = (self.context.default_stream()?, self.lock());
        self.place(&stream, &mut queue, workspace, |_| None)?;
        stream.wait_for(&queue.finished)?;
        // SAFETY: the caller's, and each tensor was given room. No copy outlasts this function.
        let result = (|| unsafe {
            for (index, &len) in workspace.input_bytes.iter().enumerate() {
                stream.upload(queue.addresses[index], input(index), len)?;
            }
            self.launch_all(&stream, &mut queue, workspace, profile)?;
            let copies = &queue.addresses[workspace.input_bytes.len()..];
            for (index, &len) in workspace.output_bytes.iter().enumerate() {
                stream.download(output(index), copies[index], len)?;
            }
            Ok(())
        })();
        result.and(stream.synchronize().map_err(RunError::from))
    }

    /// # Safety
    /// That of [`crate::Module::enqueue`], and `workspace` was prepared for these tensors.
    pub unsafe fn enqueue(
        &self,
        workspace: &Workspace,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
        stream: usize,
    ) -> Result<(), RunError> {
        // SAFETY: the caller's.
        let (stream, mut queue) = (unsafe { self.context.enter(stream) }?, self.lock());
        let own = |index: usize| {
            inputs.get(index).unwrap_or_else(|| &outputs[index - inputs.len()]).address
        };
        let in_place = |index| Some(own(index)).filter(|address| address % VECTOR_BYTES == 0);
        let uses_arena = self.place(&stream, &mut queue, workspace, in_place)?;
        if uses_arena {
            stream.wait_for(&queue.finished)?;
        }
        // SAFETY: the caller vouches for the addresses, and the copies were given room.
        let result = (|| unsafe {
            for (index, &len) in workspace.input_bytes.iter().enumerate() {
                stream.copy(queue.addresses[index], own(index), len)?;
            }
            self.launch_all(&stream, &mut queue, workspace, None)?;
            for (index, &len) in (inputs.len()..).zip(&workspace.output_bytes) {
                stream.copy(own(index), queue.addresses[index], len)?;
            }
            Ok(())
        })();
        if uses_arena {
            stream.record(&queue.finished)?;
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Zero unless some launch can report a fault.
    fn fault_bytes(&self) -> usize {
        self.program.launches.iter().map(Launch::fault_words).sum::<usize>() * size_of::<u64>()
    }

    /// Finds room in the arena for each tensor that is not used in place. True if the call uses the arena.
    fn place(
        &self,
        stream: &Stream,
        queue: &mut Queue,
        workspace: &Workspace,
        in_place: impl Fn(usize) -> Option<u64>,
    ) -> Result<bool, GpuError> {
        let lengths = chain(&workspace.input_bytes, &workspace.output_bytes).enumerate();
        let tensors = lengths.map(|(index, &len)| (in_place(index), len));
        let room = |len: usize| len.next_multiple_of(GPU_ALIGNMENT);
        let start = workspace.arena_len.saturating_add(room(self.fault_bytes()));
        let copies = tensors.clone().filter(|(address, _)| address.is_none());
        let end = copies.fold(start, |end, (_, len)| end.saturating_add(room(len)));
        if queue.arena.as_ref().is_none_or(|arena| arena.len < end) {
            // Let go of the old memory first, so that the two are never held together.
            queue.arena = None;
            queue.arena = Some(stream.allocate(end)?);
        }
        let mut free = queue.arena() + start as u64;
        queue.addresses.clear();
        queue.addresses.extend(tensors.map(|(address, len)| {
            address.unwrap_or_else(|| {
                free += room(len) as u64;
                free - room(len) as u64
            })
        }));
        Ok(end > 0)
    }

    /// Waits for the GPU only if there are faults to read or times to take.
    ///
    /// # Safety
    /// The call has been laid out and placed, and the addresses hold its tensors.
    unsafe fn launch_all(
        &self,
        stream: &Stream,
        queue: &mut Queue,
        workspace: &Workspace,
        profile: Option<&mut Vec<LaunchProfile>>,
    ) -> Result<(), RunError> {
        let (launches, faults) =
            (&self.program.launches, queue.arena() + workspace.arena_len as u64);
        // SAFETY: the fault words were given room after the temporaries.
        unsafe { stream.clear(faults, self.fault_bytes()) }?;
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
        let mut fault = faults;
        for (index, launch) in launches.iter().enumerate() {
            // SAFETY: the caller's.
            unsafe { self.launch(stream, queue, workspace, index, fault) }?;
            fault += (launch.fault_words() * size_of::<u64>()) as u64;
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
        if self.fault_bytes() > 0 {
            let mut words = vec![0u8; self.fault_bytes()];
            // SAFETY: as for clearing them, and `words` lives until the stream is synchronised.
            unsafe { stream.download(words.as_mut_ptr(), faults, words.len()) }?;
            stream.synchronize()?;
            let mut words = words.as_chunks().0;
            for launch in launches {
                launch
                    .check(|position| u64::from_le_bytes(words[position]), &workspace.bindings)?;
                words = &words[launch.fault_words()..];
            }
        }
        Ok(())
    }

    /// # Safety
    /// That of [`Self::launch_all`].
    unsafe fn launch(
        &self,
        stream: &Stream,
        queue: &mut Queue,
        workspace: &Workspace,
        index: usize,
        fault: u64,
    ) -> Result<(), GpuError> {
        let (arena, inputs) = (queue.arena(), workspace.input_bytes.len());
        let Queue { addresses, parameters, pointers, .. } = queue;
        let tiles = workspace.steps[index].tiles;
        for first in (0..tiles).step_by(MOST_BLOCKS) {
            let buffers = self.program.launches[index].buffers.iter().map(|place| match *place {
                Place::Input(index) => addresses[index],
                Place::Output(index) => addresses[inputs + index],
                Place::Blob(index) => self.weights.address + self.offsets[index] as u64,
                Place::Temporary(index) => arena + workspace.offsets[index] as u64,
            });
            let sizes = workspace.sizes.iter().map(|&size| size as u64);
            parameters.clear();
            parameters.extend(chain!([first as u64, fault], sizes, buffers));
            pointers.clear();
            pointers.extend(
                parameters.iter().map(|value| std::ptr::from_ref(value).expose_provenance()),
            );
            let blocks = (tiles - first).min(MOST_BLOCKS) as u32;
            // SAFETY: these are the parameters that `Block` describes, and each buffer has the size
            // that the plan gives it.
            unsafe { stream.launch(&self.functions[index], blocks, pointers) }?;
        }
        Ok(())
    }
}

impl Queue {
    fn arena(&self) -> u64 {
        self.arena.as_ref().map_or(0, |arena| arena.address)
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
    let (mut offsets, mut len) = (vec![0; artifact.blobs().len()], 0);
    for &blob in &blobs {
        offsets[blob] = len;
        len += artifact.blob(blob).len().next_multiple_of(GPU_ALIGNMENT);
    }
    let weights = stream.allocate(len)?;
    for blob in blobs {
        let (to, bytes) = (weights.address + offsets[blob] as u64, artifact.blob(blob));
        // SAFETY: the allocation has room for each blob, and the artifact outlives the copy.
        unsafe { stream.upload(to, bytes.as_ptr(), bytes.len()) }?;
    }
    stream.synchronize()?;
    Ok((weights, offsets))
}
