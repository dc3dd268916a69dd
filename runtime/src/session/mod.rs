//! Calls that keep state between them, as a decoder keeps its KV cache.

mod kept;
mod step;

use std::ops::Deref;

use itertools::Itertools;
use opweld_ir::{Bindings, Cancellation, DType, Port, RunError, Tensor};

use crate::executable::Watch;
use crate::flow::side;
use crate::memory::{Side, Store};
use crate::module::{Code, provide};
use crate::plan::{Keeping, Slot};
use crate::{Interrupt, LaunchProfile, Module};
use kept::{Kept, capacity_for};
use step::Step;

type Result<T = ()> = std::result::Result<T, RunError>;

/// A dense, row-major tensor in the host's memory.
#[derive(Debug, Clone, Copy)]
pub struct Input<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub start: *const u8,
}

/// The state of one sequence of calls, on the module's device. Any number of sessions share a module and its
/// weights, through a reference or an `Arc`.
///
/// A call that fails adds nothing to a cache that grows.
pub struct Session<M> {
    module: M,
    memory: Memory,
}

#[derive(Default)]
struct Memory {
    /// One for each slot, once a call has told their sizes.
    kept: Vec<Kept>,
    /// On a GPU, the caller's inputs and outputs.
    inputs: Vec<Store>,
    outputs: Vec<Store>,
    total: usize,
}

impl<M: Deref<Target = Module>> Session<M> {
    /// Its state starts empty: a size that no input gives is 0, and any elements are zeros.
    pub fn new(module: M) -> Result<Self> {
        if module.artifact().state().is_none() {
            return Err(RunError::State(
                "this module has no state to keep; compile it with `--state`, or call it as it is"
                    .into(),
            ));
        }
        Ok(Self { module, memory: Memory::default() })
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The inputs and outputs are those of the module's signature, which has no state.
    pub fn run(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        self.run_into(inputs, &mut outputs).map(|()| outputs)
    }

    /// Like [`Module::run_into`].
    pub fn run_into(&mut self, inputs: &[&Tensor], outputs: &mut Vec<Tensor>) -> Result {
        self.run_watched(Watch::default(), inputs, outputs)
    }

    /// Like [`Module::run_until`].
    pub fn run_until(
        &mut self,
        cancellation: &Cancellation,
        inputs: &[&Tensor],
        outputs: &mut Vec<Tensor>,
    ) -> Result {
        let is_interrupted = &|| cancellation.is_cancelled();
        self.run_watched(
            Watch { is_interrupted: Some(is_interrupted), ..Watch::default() },
            inputs,
            outputs,
        )
    }

    /// Like [`Module::profile`].
    pub fn profile(
        &mut self,
        inputs: &[&Tensor],
        outputs: &mut Vec<Tensor>,
    ) -> Result<Vec<LaunchProfile>> {
        let mut profile = Vec::new();
        let watch = Watch { profile: Some(&mut profile), ..Watch::default() };
        self.run_watched(watch, inputs, outputs).map(|()| profile)
    }

    pub(crate) fn run_watched(
        &mut self,
        watch: Watch,
        inputs: &[&Tensor],
        outputs: &mut Vec<Tensor>,
    ) -> Result {
        let inputs = inputs.iter().map(|x| Input {
            dtype: x.dtype(),
            shape: x.shape(),
            start: x.bytes().as_ptr(),
        });
        outputs.truncate(self.module.signature().outputs().len());
        // SAFETY: the tensors are of their types, and each output is a buffer of its own.
        let result = unsafe {
            self.step(watch, &inputs.collect_vec(), |index, dtype, shape| {
                provide(outputs, index, dtype, shape)
            })
        };
        result.inspect_err(|_| outputs.clear())
    }

    /// A call on the caller's memory. `allocate` gives that of each output in turn, for its position and its type.
    ///
    /// # Safety
    /// All that memory is as large as its type says, and no output overlaps anything.
    pub unsafe fn run_allocating(
        &mut self,
        is_interrupted: Option<Interrupt>,
        inputs: &[Input],
        allocate: impl FnMut(usize, DType, &[usize]) -> Result<*mut u8>,
    ) -> Result {
        // SAFETY: the caller's.
        unsafe { self.step(Watch { is_interrupted, ..Watch::default() }, inputs, allocate) }
    }

    /// # Safety
    /// That of [`Self::run_allocating`].
    unsafe fn step(
        &mut self,
        Watch { is_interrupted, profile, .. }: Watch,
        inputs: &[Input],
        mut allocate: impl FnMut(usize, DType, &[usize]) -> Result<*mut u8>,
    ) -> Result {
        with_side(&self.module, &mut self.memory, |module, memory, side| {
            let mut step = Step {
                module: step_of(module),
                slots: slots(module),
                memory,
                side,
                is_interrupted,
                profile,
            };
            // SAFETY: the caller's.
            unsafe { step.run(module.signature(), inputs, &mut allocate) }
        })
    }

    /// Like [`Module::memory_needed`], for its next call. That counts all its state, with room to grow.
    pub fn memory_needed(&self, shapes: &[&[usize]]) -> Result<usize> {
        let step = step_of(&self.module);
        let ports = step.signature().inputs();
        let slots = slots(&self.module);
        let mut sizes = self.module.signature().bind_types(self.module.types_of(shapes))?;
        let mut state =
            self.memory.kept.iter().map(|kept| (kept.shape.clone(), kept.len)).collect_vec();
        if state.is_empty() {
            state.extend(slots.iter().map(|slot| (first_shape(&ports[slot.input], &sizes), 0)));
        }
        for (slot, (shape, len)) in slots.iter().zip(&state) {
            learn_sizes(&mut sizes, ports, slot, shape, *len);
        }

        let mut all = vec![None; ports.len()];
        for (slot, (mut shape, len)) in slots.iter().zip(state) {
            if let Some(growth) = slot.growth() {
                shape[growth.axis] = capacity_for(sizes.len(&growth.after)?, shape[growth.axis]);
                all[growth.length_input] = Some(vec![len, 0]);
            }
            all[slot.input] = Some(shape);
        }
        let mut given = shapes.iter().copied();
        let all = all.iter().flat_map(|shape| shape.as_deref().or_else(|| given.next()));
        step.memory_needed(&all.collect_vec())
    }

    /// How many entries its caches have along the axis that grows: for a decoder, the tokens so far.
    pub fn len(&self) -> usize {
        self.memory.kept.iter().map(|kept| kept.len).max().unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Forgets all its state, and frees it. The next call may have other sizes, such as another batch.
    pub fn reset(&mut self) {
        self.memory = Memory::default();
    }

    /// Cuts its caches back to their first `len` entries.
    pub fn truncate(&mut self, len: usize) -> Result {
        let slots = slots(&self.module);
        if slots.iter().any(|slot| matches!(slot.keeping, Keeping::Replaced)) {
            return Err(RunError::State("each call makes some of this state anew, so it cannot be cut back; copy the session beforehand instead".into()));
        } else if len > self.len() {
            return Err(RunError::State(format!(
                "expected a length of at most {}, but found {len}",
                self.len()
            )));
        }
        with_side(&self.module, &mut self.memory, |_, memory, side| {
            let growing = memory
                .kept
                .iter_mut()
                .zip(slots)
                .filter_map(|(kept, slot)| Some((kept, slot.growth()?)));
            growing.into_iter().try_for_each(|(kept, growth)| {
                kept.cut(side, growth.axis, len.min(kept.len), kept.len)
            })
        })
    }

    /// A session that goes on from here by itself.
    pub fn try_clone(&self) -> Result<Self>
    where
        M: Clone,
    {
        let mut memory = Memory::default();
        with_side(&self.module, &mut memory, |_, memory, side| {
            memory.kept = self.memory.kept.iter().map(|kept| kept.copy(side)).try_collect()?;
            side.wait()
        })?;
        Ok(Self { module: self.module.clone(), memory })
    }
}

fn step_of(module: &Module) -> &Module {
    let Code::Step(step) = &module.code else { unreachable!("a session's module has state") };
    step
}

/// That of empty state. A size that no input gives is 0.
fn first_shape(port: &Port, sizes: &Bindings) -> Vec<usize> {
    port.ty.shape.iter().map(|size| sizes.len(size).unwrap_or(0)).collect()
}

/// Those of a slot that has this shape, with `len` entries in use.
fn learn_sizes(sizes: &mut Bindings, ports: &[Port], slot: &Slot, shape: &[usize], len: usize) {
    sizes.learn(&ports[slot.input].ty, shape);
    if let Some(growth) = slot.growth() {
        sizes.learn(&ports[growth.length_input].ty, &[len, 0]);
    }
}

fn slots(module: &Module) -> &[Slot] {
    module.artifact().state().map_or(&[], |state| &state.slots)
}

/// Runs `work` where the module runs, and keeps count of the memory that it takes.
fn with_side(
    module: &Module,
    memory: &mut Memory,
    work: impl FnOnce(&Module, &mut Memory, &mut Side) -> Result,
) -> Result {
    // SAFETY: every GPU has the default stream.
    let mut side = unsafe { side(module, 0, memory.total) }?;
    let result = work(module, memory, &mut side);
    memory.total = side.total;
    result
}
