//! One call's way through the steps of a flow.
//!
//! Every function here that takes values needs them to be alive on the walk's side, and as large as
//! their shapes say. What it gives lies in the flow's memory until the same routine runs again.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use itertools::{Itertools, izip};
use opweld_ir::{Bindings, Buffer, DType, RunError, Signature};

use super::{FlowMemory, Result};
use crate::executable::Watch;
use crate::memory::{Held, Side, Store};
use crate::plan::{Action, Routine, Step};
use crate::{Call, Destination, DeviceTensor, LaunchProfile, Module, ThreadProvider};

pub(super) struct Walk<'a, 'w> {
    module: &'a Module,
    pub side: Side<'a>,
    pub watch: Watch<'w>,
    provider: Option<ThreadProvider>,
    pub memory: &'a mut FlowMemory,
    /// The parts take turns with it, for their intermediates.
    arena: &'a mut Buffer,
    call_number: i64,
    /// Those of all the loops so far.
    pub trips: usize,
    /// For each part, its launches so far, if they are timed.
    profiles: Vec<Vec<LaunchProfile>>,
}

impl<'a, 'w> Walk<'a, 'w> {
    pub fn new(
        module: &'a Module,
        side: Side<'a>,
        watch: Watch<'w>,
        provider: Option<ThreadProvider>,
        memory: &'a mut FlowMemory,
        arena: &'a mut Buffer,
    ) -> Self {
        let parts = module.parts().len();
        memory.parts.resize_with(parts, Vec::new);
        let profiles = vec![Vec::new(); if watch.profile.is_some() { parts } else { 0 }];
        let call_number = module.count_call();
        Self { module, side, watch, provider, memory, arena, call_number, trips: 0, profiles }
    }

    /// Gives the outputs, and all the sizes. `bindings` has those of the inputs.
    pub unsafe fn main(
        &mut self,
        routine: &Routine,
        inputs: &[Held],
        mut bindings: Bindings,
    ) -> Result<(Vec<Held>, Bindings)> {
        // SAFETY: the caller's.
        let results = unsafe {
            match routine {
                Routine::Part(number) => self.part(*number, inputs),
                Routine::Steps { signature, steps, outputs } => {
                    self.steps(signature, steps, outputs, inputs, &mut bindings)
                }
            }
        };
        Ok((results?, bindings))
    }

    /// On a GPU, a kernel's fault comes before any error that its results have led to.
    pub fn finish<T>(self, walked: Result<T>) -> Result<T> {
        self.memory.total = self.side.total;
        if let Some(profile) = self.watch.profile {
            profile.extend(self.profiles.into_iter().flatten());
        }
        let faults = self.module.gpus().into_iter().map(|gpu| gpu.synchronize());
        faults.fold(Ok(()), Result::and)?;
        walked.map_err(|error| if let RunError::Earlier(fault) = error { *fault } else { error })
    }

    pub fn signature<'r>(&self, routine: &'r Routine) -> &'r Signature
    where
        'a: 'r,
    {
        match routine {
            Routine::Part(number) => self.module.parts()[*number].signature(),
            Routine::Steps { signature, .. } => signature,
        }
    }

    pub unsafe fn run(&mut self, routine: &Routine, inputs: &[Held]) -> Result<Vec<Held>> {
        let mut bindings = Bindings::default();
        if let Routine::Steps { signature, .. } = routine {
            bindings = signature.bind_types(types(inputs))?;
        }
        // SAFETY: the caller's.
        Ok(unsafe { self.main(routine, inputs, bindings) }?.0)
    }

    unsafe fn steps(
        &mut self,
        signature: &Signature,
        steps: &[Step],
        outputs: &[usize],
        inputs: &[Held],
        bindings: &mut Bindings,
    ) -> Result<Vec<Held>> {
        let mut values = inputs.to_vec();
        let mut results = Vec::new();
        for step in steps {
            let operands =
                step.operands.iter().map(|&operand| values[operand].clone()).collect_vec();
            // SAFETY: the operands are inputs, or results of routines that have not run again since.
            values.push(unsafe { self.step(step, &operands, &mut results, bindings) }?);
        }
        signature.check_sizes(bindings)?;
        Ok(outputs.iter().map(|&output| values[output].clone()).collect())
    }

    /// `results` are those of the last routine.
    unsafe fn step(
        &mut self,
        Step { name, action, sizes, .. }: &Step,
        operands: &[Held],
        results: &mut Vec<Held>,
        bindings: &mut Bindings,
    ) -> Result<Held> {
        let empty = |dtype, shape| Ok(Held { address: 0, dtype, shape });
        let mut position = 0;
        // SAFETY: the caller's.
        unsafe {
            match action {
                Action::Empty(dtype) => {
                    return empty(
                        *dtype,
                        sizes.iter().map(|size| bindings.len(size)).try_collect()?,
                    );
                }
                Action::DefineSize(size) => {
                    bindings.declare_size(name, &sizes[0], bindings.value(size)?)?;
                    return empty(DType::I64, vec![0]);
                }
                Action::BindSize => {
                    bindings.declare_size(name, &sizes[0], self.side.scalar(&operands[0])?)?;
                    return Ok(operands[0].clone());
                }
                Action::Call(body) => *results = self.run(body, operands)?,
                Action::If(then, otherwise) => {
                    let (first, second) =
                        operands[1..].split_at(self.signature(then).inputs().len());
                    let holds = self.side.scalar(&operands[0])? != 0;
                    *results =
                        if holds { self.run(then, first) } else { self.run(otherwise, second) }?;
                }
                Action::Loop(plan) => *results = self.repeat(name, plan, operands, bindings)?,
                Action::ResultOf(further) => position = *further,
            }
        }
        let mut value = results[position].clone();
        bindings.declare_result(name, sizes, &mut value.shape)?;
        Ok(value)
    }

    unsafe fn part(&mut self, number: usize, inputs: &[Held]) -> Result<Vec<Held>> {
        if let Some(record) = &mut self.watch.part_inputs
            && record[number].is_none()
        {
            // SAFETY: the caller's.
            record[number] =
                Some(inputs.iter().map(|input| unsafe { self.side.tensor(input) }).try_collect()?);
        }
        let part = &self.module.parts()[number];
        let mut call = part.prepare_with(self.provider, types(inputs))?;
        call.workspace.call_number = self.call_number;

        let stores = &mut self.memory.parts[number];
        stores.resize_with(call.output_bytes().len(), Store::default);
        let mut outputs = Vec::with_capacity(stores.len());
        for (port, store, shape, &len) in
            izip!(part.signature().outputs(), stores, call.output_shapes(), call.output_bytes())
        {
            let address = self.side.reserve(store, len)?;
            outputs.push(Held { address, dtype: port.ty.dtype, shape: shape.clone() });
        }
        self.side.check_room(call.workspace.arena_len)?;

        let mut launches = Vec::new();
        let profile = self.watch.profile.as_ref().map(|_| &mut launches);
        // SAFETY: the caller's, and the outputs have memory of their own.
        unsafe {
            match self.side.stream {
                Some((_, stream)) => enqueue(&mut call, inputs, &outputs, stream, profile)?,
                None => self.launch(&mut call, inputs, &outputs, profile)?,
            }
        }
        if let Some(totals) = self.profiles.get_mut(number) {
            add_up(totals, launches);
        }
        Ok(outputs)
    }

    unsafe fn launch(
        &mut self,
        call: &mut Call,
        inputs: &[Held],
        outputs: &[Held],
        profile: Option<&mut Vec<LaunchProfile>>,
    ) -> Result {
        let executable = call.module.executable(&call.workspace).expect("a part has launches");
        let from = inputs.iter().map(|input| with_exposed_provenance(input.address as usize));
        let to = outputs.iter().map(|output| Destination {
            start: with_exposed_provenance_mut(output.address as usize),
            is_fresh: true,
        });
        let watch = Watch { profile, is_interrupted: self.watch.is_interrupted, part_inputs: None };
        call.swap_arena(self.arena)?;
        // SAFETY: the caller's.
        let launched =
            unsafe { call.launch(executable, watch, &from.collect_vec(), &to.collect_vec()) };
        call.swap_arena(self.arena).and(launched)
    }
}

fn types(values: &[Held]) -> impl ExactSizeIterator<Item = (DType, &[usize])> + Clone {
    values.iter().map(|value| (value.dtype, &value.shape[..]))
}

unsafe fn enqueue(
    call: &mut Call,
    inputs: &[Held],
    outputs: &[Held],
    stream: usize,
    profile: Option<&mut Vec<LaunchProfile>>,
) -> Result {
    let device = call.module.device();
    let [inputs, outputs] = [inputs, outputs].map(|values| {
        let tensors = values.iter().map(|Held { address, dtype, shape }| DeviceTensor {
            device,
            address: *address,
            dtype: *dtype,
            shape,
        });
        tensors.collect_vec()
    });
    let len = call.place_on_gpu(&inputs, &outputs)?;
    let executable = call.module.executable(&call.workspace);
    let gpu = executable.and_then(|own| own.gpu.as_ref()).expect("all parts are on one device");
    // SAFETY: the caller's.
    unsafe { gpu.enqueue(&mut call.workspace, None, len, stream, profile) }
}

fn add_up(totals: &mut Vec<LaunchProfile>, launches: Vec<LaunchProfile>) {
    for (position, launch) in launches.into_iter().enumerate() {
        let Some(total) = totals.get_mut(position) else {
            totals.push(launch);
            continue;
        };
        total.time += launch.time;
        total.flops += launch.flops;
        total.cost += launch.cost;
        total.bytes += launch.bytes;
    }
}
