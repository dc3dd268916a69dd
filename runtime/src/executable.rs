//! One program of an artifact, loaded on a device, and the loop over its launches.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use memmap2::Mmap;
use opweld_ir::{Buffer, RunError, Tensor};

use crate::call::Uses;
use crate::cuda::Gpu;
use crate::plan::{Place, Program};
use crate::pool::{Pool, in_pieces};
use crate::workspace::{Address, Region, Repeats, Workspace};
use crate::{Artifact, ArtifactError, Device, LaunchProfile, code};

/// See [`opweld_ir::kernel::Kernel`].
type Kernel = unsafe extern "C" fn(*const Address, *const i64, *mut u8, i64, i64, *mut u64);

/// Says whether a call is to stop. The calling thread asks it before each piece of a launch.
pub type Interrupt<'a> = &'a (dyn Fn() -> bool + Sync);

pub(crate) struct Executable {
    pub program: Program,
    /// Empty if it runs on a GPU.
    code: Mmap,
    pub gpu: Option<Gpu>,
    pub uses: Uses,
    pub repeats: Repeats,
}

/// What the caller wants to know of a call, or to say to it, while it runs.
#[derive(Default)]
pub(crate) struct Watch<'a> {
    /// For each part of a flow, the first inputs that it gets.
    pub part_inputs: Option<&'a mut Vec<Option<Vec<Tensor>>>>,
    pub profile: Option<&'a mut Vec<LaunchProfile>>,
    pub is_interrupted: Option<Interrupt<'a>>,
}

impl Executable {
    pub fn load(
        artifact: &Artifact,
        program: &Program,
        device: Device,
    ) -> Result<Self, ArtifactError> {
        let (image, gpu) = match device {
            Device::Cpu => (artifact.blob(program.code), None),
            Device::Cuda(ordinal) => {
                (&[][..], Some(Gpu::load(artifact, program, ordinal).map_err(ArtifactError::Gpu)?))
            }
        };
        let code = code::executable(image).map_err(ArtifactError::Executable)?;
        let uses = Uses::of(artifact.signature(), program);
        Ok(Self { program: program.clone(), code, gpu, uses, repeats: Repeats::of(program) })
    }

    /// # Safety
    ///
    /// `input` and `output` must give memory of the sizes that `workspace` was prepared for, with
    /// this program. An output must overlap nothing, except as
    /// [`crate::Call::run`] finds that the plan allows.
    pub unsafe fn run(
        &self,
        workspace: &mut Workspace,
        pool: Option<&Pool>,
        input: impl Fn(usize) -> *const u8,
        mut output: impl FnMut(usize) -> *mut u8,
        Watch { mut profile, is_interrupted, .. }: Watch,
    ) -> Result<(), RunError> {
        workspace.number_call();
        if let Some(gpu) = &self.gpu {
            // SAFETY: the caller's.
            return unsafe { gpu.run(workspace, input, output, profile) };
        }
        if let Some(position) = workspace.unaligned_at {
            let mut starts = (0..workspace.output_bytes.len()).map(&mut output);
            let is_unaligned = starts.any(|start| !start.addr().is_multiple_of(Buffer::ALIGNMENT));
            workspace.sizes[position] = is_unaligned.into();
        }
        for (index, launch) in self.program.launches.iter().enumerate() {
            let started = profile.is_some().then(Instant::now);
            if let Some(position) = workspace.phase_at {
                workspace.sizes[position] = launch.phase.unwrap_or(0);
            }
            let region = |place: &Place| match *place {
                Place::Input(index) => Region::new(input(index), workspace.input_bytes[index]),
                Place::Output(index) => Region::new(output(index), workspace.output_bytes[index]),
                Place::Blob(index) => workspace.blobs[index],
                Place::Temporary(index) => workspace.temporaries[index],
            };
            workspace.addresses.clear();
            workspace.addresses.extend(launch.buffers.iter().map(region).map(Region::address));
            // SAFETY: the caller vouches for the tensors, and the rest was laid out for them.
            let result = unsafe { self.launch(index, workspace, pool, is_interrupted) };
            result.inspect_err(|_| workspace.faults.clear())?;
            if let (Some(profile), Some(started)) = (&mut profile, started) {
                workspace.record(profile, launch, started.elapsed());
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The workspace must be prepared, and hold the addresses of this launch's buffers.
    unsafe fn launch(
        &self,
        index: usize,
        workspace: &Workspace,
        pool: Option<&Pool>,
        is_interrupted: Option<Interrupt>,
    ) -> Result<(), RunError> {
        let launch = &self.program.launches[index];
        let Workspace { addresses, sizes, steps, scratches, faults, bindings, .. } = workspace;
        // SAFETY: the compiler put a kernel at this entry, and loading checked that it is in the code.
        let kernel =
            unsafe { std::mem::transmute::<*const u8, Kernel>(self.code[launch.entry..].as_ptr()) };
        let is_stopped = AtomicBool::new(false);
        let run = |thread: usize, tiles: Range<usize>| {
            if is_stopped.load(Ordering::Relaxed) {
                return;
            }
            if thread == 0 && is_interrupted.is_some_and(|ask| ask()) {
                return is_stopped.store(true, Ordering::Relaxed);
            }
            let scratch = scratches[thread].start.0;
            let fault = faults.of_thread(thread);
            let first = tiles.start as i64;
            let end = tiles.end as i64;
            code::refetch();
            // SAFETY: the signature was checked, every buffer has the size that the plan gives it at
            // these sizes, and no other thread has this part of the scratch memory or these tiles.
            unsafe { kernel(addresses.as_ptr(), sizes.as_ptr(), scratch, first, end, fault) };
        };
        let step = &steps[index];
        match pool {
            Some(pool) if step.threads > 1 => {
                pool.run(step.tiles, step.longest_piece, step.threads, &run)
            }
            _ => in_pieces(step.tiles, step.longest_piece, &run),
        }
        if is_stopped.into_inner() {
            return Err(RunError::Interrupted);
        }
        launch.check(|position| faults.word(position), bindings)
    }
}
