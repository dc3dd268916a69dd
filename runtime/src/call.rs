//! A call on memory that the caller owns, as the C API and the Python package make.
//!
//! An output may be given any memory, an input's included, and the results are always those of the
//! pure graph. Where the kernels cannot write to it directly, it is filled after they have all run.

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use opweld_ir::{Buffer, RunError, Signature};

use crate::Module;
use crate::executable::{Executable, Interrupt, Watch};
use crate::plan::{Place, Program};
use crate::pool::{Pool, ThreadProvider};
use crate::workspace::{Region, Workspace};

/// A module, ready for inputs of certain dtypes and shapes.
pub struct Call<'m> {
    pub(crate) module: &'m Module,
    pub(crate) workspace: Workspace,
    /// The last that the workspace used. Unless this call is parallel, it may be one that no longer
    /// serves, as after a fork.
    pub(crate) pool: Option<Arc<Pool>>,
    pub(crate) provider: Option<ThreadProvider>,
}

/// Where an output goes.
#[derive(Debug, Clone, Copy)]
pub struct Destination {
    pub start: *mut u8,
    /// Whether the memory was allocated for this output, so that it can overlap nothing.
    pub is_fresh: bool,
}

/// How a program uses its inputs and outputs. Times are the positions of launches.
pub(crate) struct Uses {
    last_read: Vec<Option<usize>>,
    first_write: Vec<Option<usize>>,
}

impl Uses {
    pub fn of(signature: &Signature, program: &Program) -> Self {
        let mut last_read = vec![None; signature.inputs().len()];
        let mut first_write = vec![None; signature.outputs().len()];
        for (time, launch) in program.launches.iter().enumerate() {
            for place in &launch.buffers {
                match *place {
                    Place::Input(index) => last_read[index] = Some(time),
                    Place::Output(index) => _ = first_write[index].get_or_insert(time),
                    Place::Blob(_) | Place::Temporary(_) => {}
                }
            }
        }
        Self { last_read, first_write }
    }
}

fn span(start: usize, len: usize) -> Range<usize> {
    start..start.saturating_add(len)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl Call<'_> {
    /// If any [depends on data](Signature::late_output), there are none before [`Call::find_shapes`].
    pub fn output_shapes(&self) -> &[Vec<usize>] {
        &self.workspace.output_shapes
    }

    /// The size of each output, in bytes.
    pub fn output_bytes(&self) -> &[usize] {
        &self.workspace.output_bytes
    }

    /// If an output's shape depends on data, this does the call's work, and [`Call::run`] then only
    /// copies the results. Otherwise it does nothing.
    ///
    /// # Safety
    ///
    /// That of [`Call::run`].
    pub unsafe fn find_shapes(
        &mut self,
        is_interrupted: Option<Interrupt>,
        inputs: &[*const u8],
    ) -> Result<(), RunError> {
        if !self.lacks_shapes() {
            return Ok(());
        }
        // SAFETY: the caller's.
        unsafe { self.walk_from_host(Watch { is_interrupted, ..Watch::default() }, inputs) }
    }

    /// Whether [`Call::find_shapes`] has anything to do.
    pub fn lacks_shapes(&self) -> bool {
        self.workspace.output_shapes.is_empty()
    }

    /// An error if it has.
    pub fn check_shapes(&self) -> Result<(), RunError> {
        if !self.lacks_shapes() {
            return Ok(());
        }
        let late = self.module.signature().late_output();
        late.map_or(Ok(()), |port| Err(RunError::late_shape(&port.name)))
    }

    /// After an error, the outputs' memory may hold anything.
    ///
    /// # Safety
    ///
    /// Each input and output must be dense, row-major memory of its prepared type, which no other
    /// thread writes to. An empty one may have any address.
    pub unsafe fn run(
        &mut self,
        inputs: &[*const u8],
        outputs: &[Destination],
    ) -> Result<(), RunError> {
        // SAFETY: the caller's.
        unsafe { self.run_until(None, inputs, outputs) }
    }

    /// Like [`Call::run`], but on a CPU it stops with an error once `is_interrupted` says so.
    ///
    /// # Safety
    ///
    /// That of [`Call::run`].
    pub unsafe fn run_until(
        &mut self,
        is_interrupted: Option<Interrupt>,
        inputs: &[*const u8],
        outputs: &[Destination],
    ) -> Result<(), RunError> {
        self.check_shapes()?;
        for index in (0..outputs.len()).filter(|&index| !outputs[index].is_fresh) {
            self.check_apart(index, |other| outputs[other].start.addr())?;
        }
        // SAFETY: the caller's, and the outputs lie apart.
        unsafe { self.run_watched(Watch { is_interrupted, ..Watch::default() }, inputs, outputs) }
    }

    /// # Safety
    ///
    /// That of [`Call::run`], and the outputs lie apart.
    pub(crate) unsafe fn run_watched(
        &mut self,
        watch: Watch,
        inputs: &[*const u8],
        outputs: &[Destination],
    ) -> Result<(), RunError> {
        if let Some(executable) = self.module.executable(&self.workspace) {
            self.workspace.call_number = self.module.count_call();
            // SAFETY: the caller's.
            return unsafe { self.launch(executable, watch, inputs, outputs) };
        }
        // SAFETY: the caller's.
        unsafe {
            if self.workspace.flow.results.is_none() {
                self.walk_from_host(watch, inputs)?;
            }
            self.deliver_to_host(|index| outputs[index].start)
        }
    }

    /// # Safety
    ///
    /// That of [`Call::run`], and the outputs lie apart.
    pub(crate) unsafe fn launch(
        &mut self,
        executable: &Executable,
        watch: Watch,
        inputs: &[*const u8],
        outputs: &[Destination],
    ) -> Result<(), RunError> {
        let mut staged = Vec::new();
        for index in 0..outputs.len() {
            if !self.is_direct(index, outputs[index], inputs) {
                staged.resize_with(outputs.len(), || None);
                staged[index] = Some(Buffer::zeroed(self.output_bytes()[index])?);
            }
        }
        let mut output = |index: usize| match staged.get_mut(index) {
            Some(Some(buffer)) => buffer.as_mut_ptr(),
            _ => outputs[index].start,
        };
        let Self { workspace, pool, .. } = self;
        let pool = pool.as_deref().filter(|_| workspace.is_parallel());
        let mut result = Ok(());
        let mut watch = Some(watch);
        let mut launch = || {
            let watch = watch.take().unwrap_or_default();
            // SAFETY: the caller vouches for the sizes, and `is_direct` for alignment and overlap.
            result = unsafe { executable.run(workspace, pool, |i| inputs[i], &mut output, watch) };
        };
        match pool {
            Some(pool) => pool.host(&mut launch),
            None => launch(),
        }
        result?;
        for (buffer, output) in staged.iter().zip(outputs) {
            if let Some(buffer) = buffer {
                // SAFETY: the output is as long as the buffer, which is new memory.
                unsafe { output.start.copy_from_nonoverlapping(buffer.as_ptr(), buffer.len()) };
            }
        }
        Ok(())
    }

    /// Exchanges the memory of the intermediates for `arena`, which is grown as need be. Modules that
    /// run one after another can so share one, by swapping it in before each call and out after it.
    pub fn swap_arena(&mut self, arena: &mut Buffer) -> Result<(), RunError> {
        self.workspace.swap_arena(arena)
    }

    /// Moves each blob, temporary and thread's scratch for this call, so that a test can fence them.
    /// `place` is given a length, and the contents if they matter.
    ///
    /// # Safety
    ///
    /// `place` must give new memory of that length and with those contents, which is aligned as a
    /// [`Buffer`] is and lives until the call has run.
    pub unsafe fn relocate(&mut self, mut place: impl FnMut(usize, Option<&[u8]>) -> *mut u8) {
        let mut place = |len, contents| Region::new(place(len, contents), len);
        let Self { module, workspace, .. } = self;
        workspace.expire();
        for (region, blob) in workspace.blobs.iter_mut().zip(module.artifact().blobs()) {
            *region = place(region.len, Some(blob));
        }
        for region in workspace.temporaries.iter_mut().chain(&mut workspace.scratches) {
            *region = place(region.len, None);
        }
    }

    /// Refuses an output that overlaps an earlier one. `start` gives the address of each.
    pub(crate) fn check_apart(
        &self,
        index: usize,
        start: impl Fn(usize) -> usize,
    ) -> Result<(), RunError> {
        let span = |index: usize| span(start(index), self.output_bytes()[index]);
        let ports = self.module.signature().outputs();
        match (0..index).find(|&other| overlap(&span(other), &span(index))) {
            Some(other) => Err(RunError::output(
                &ports[index].name,
                "memory apart from that of the other outputs",
                format!("that of `{}`", ports[other].name),
            )),
            None => Ok(()),
        }
    }

    /// Whether the kernels can write an output straight to its destination.
    pub fn is_direct(&self, index: usize, to: Destination, inputs: &[*const u8]) -> bool {
        to.is_fresh || self.spares_inputs(index, to.start.addr(), |input| inputs[input].addr())
    }

    /// Whether writing an output at `start` spoils no input that is still to be read.
    pub(crate) fn spares_inputs(
        &self,
        index: usize,
        start: usize,
        input_start: impl Fn(usize) -> usize,
    ) -> bool {
        // A flow's results are copied out when all its parts have run.
        let Some(Executable { program, uses, .. }) = self.module.executable(&self.workspace) else {
            return true;
        };
        let Some(written) = uses.first_write[index] else { return true };
        let own = span(start, self.output_bytes()[index]);
        let input_span = |input: usize| span(input_start(input), self.workspace.input_bytes[input]);
        let rivals = (0..uses.last_read.len()).filter(|&input| {
            uses.last_read[input] >= Some(written) && overlap(&input_span(input), &own)
        });
        let launch = &program.launches[written];
        let input = match rivals.at_most_one() {
            Ok(None) => return true,
            Ok(Some(input)) if input_span(input) == own => input,
            _ => return false,
        };
        let mut positions = launch.buffers.iter().positions(|&place| place == Place::Input(input));
        let Some([operand, result]) = launch.in_place else {
            return uses.last_read[input] == Some(written)
                && positions.all(|position| launch.overwritable.contains(&position));
        };
        // An update may take several launches, which then have the same buffers.
        let later = program.launches[written..].iter();
        let stages = later.take_while(|later| later.buffers == launch.buffers).count();
        uses.last_read[input] < Some(written + stages)
            && launch.buffers.get(result) == Some(&Place::Output(index))
            && positions.eq([operand])
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.module.idle().push((std::mem::take(&mut self.workspace), self.pool.take()));
    }
}
