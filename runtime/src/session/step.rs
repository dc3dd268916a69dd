//! One call of a session: its state joins the caller's inputs, and is taken from among the outputs.

use std::ptr::with_exposed_provenance_mut;

use itertools::{Itertools, izip};
use opweld_ir::{Bindings, DType, Signature, byte_length};

use super::kept::Kept;
use super::{Input, Memory, Result, first_shape, learn_sizes};
use crate::executable::Watch;
use crate::memory::{Held, Side, Store};
use crate::plan::{Keeping, Slot};
use crate::{Destination, Device, DeviceTensor, Interrupt, LaunchProfile, Module};

/// Gives the host's memory for one of the caller's outputs.
type Allocate<'a> = &'a mut dyn FnMut(usize, DType, &[usize]) -> Result<*mut u8>;

pub(super) struct Step<'a, 's> {
    pub module: &'a Module,
    pub slots: &'a [Slot],
    pub memory: &'a mut Memory,
    pub side: &'a mut Side<'s>,
    pub is_interrupted: Option<Interrupt<'a>>,
    pub profile: Option<&'a mut Vec<LaunchProfile>>,
}

/// What a step has been given for its outputs so far.
#[derive(Default)]
struct Results {
    /// For each of the caller's: the host's memory, where the step writes it, and its bytes.
    own: Vec<(*mut u8, u64, usize)>,
    /// The slots that are replaced, with their new shapes.
    replaced: Vec<(usize, Vec<usize>)>,
}

impl Step<'_, '_> {
    /// # Safety
    /// That of [`Session::run_allocating`](super::Session::run_allocating).
    pub unsafe fn run(
        &mut self,
        signature: &Signature,
        inputs: &[Input],
        allocate: Allocate,
    ) -> Result {
        let mut sizes =
            signature.bind_types(inputs.iter().map(|input| (input.dtype, input.shape)))?;
        let is_first = self.memory.kept.is_empty();
        if is_first {
            self.start(&sizes)?;
        }
        let mut lengths = Vec::new();
        let result = self.make_room(&mut sizes, &mut lengths).and_then(|()| {
            // SAFETY: the caller's.
            unsafe { self.call(inputs, allocate) }
        });
        if result.is_err() && is_first {
            self.memory.kept.drain(..).for_each(|kept| kept.release(self.side));
        }
        for (slot, kept, len) in izip!(self.slots, &mut self.memory.kept, lengths) {
            match slot.growth() {
                Some(growth) if result.is_err() => {
                    kept.cut(self.side, growth.axis, kept.len, len)?
                }
                _ => kept.len = len,
            }
        }
        result
    }

    fn start(&mut self, sizes: &Bindings) -> Result {
        let zeros = |slot: &Slot| {
            let port = &self.module.signature().inputs()[slot.input];
            Kept::zeros(self.side, port.ty.dtype, first_shape(port, sizes))
        };
        self.memory.kept = self.slots.iter().map(zeros).try_collect()?;
        Ok(())
    }

    /// Adds to `lengths` what each slot will have in use, once it has the capacity for that.
    fn make_room(&mut self, sizes: &mut Bindings, lengths: &mut Vec<usize>) -> Result {
        let ports = self.module.signature().inputs();
        for (slot, kept) in self.slots.iter().zip(&self.memory.kept) {
            learn_sizes(sizes, ports, slot, &kept.shape, kept.len);
        }
        for (slot, kept) in self.slots.iter().zip(&mut self.memory.kept) {
            let mut len = 0;
            if let Some(growth) = slot.growth() {
                len = sizes.len(&growth.after)?;
                kept.reserve(self.side, growth.axis, len)?;
            }
            lengths.push(len);
        }
        Ok(())
    }

    /// # Safety
    /// That of [`Self::run`].
    unsafe fn call(&mut self, inputs: &[Input], allocate: Allocate) -> Result {
        // SAFETY: the caller's.
        let inputs = unsafe { self.inputs(inputs) }?;
        let mut results = Results::default();
        // SAFETY: every input is on the module's device, and each output gets memory of its size there.
        unsafe {
            match self.module.device() {
                Device::Cpu => self.call_on_cpu(&inputs, allocate, &mut results),
                gpu => self.call_on_gpu(gpu, &inputs, allocate, &mut results),
            }
        }?;
        for (slot, shape) in results.replaced {
            // A merged decoder says with an empty batch that its encoder's keys and values stay.
            let kept = &mut self.memory.kept[slot];
            if shape.first() != Some(&0) || kept.shape.contains(&0) {
                kept.replace(&shape);
            }
        }
        Ok(())
    }

    /// All those of the step, on its device.
    ///
    /// # Safety
    /// That of [`Self::run`].
    unsafe fn inputs(&mut self, given: &[Input]) -> Result<Vec<Held>> {
        let ports = self.module.signature().inputs();
        let mut all = vec![None; ports.len()];
        for (slot, kept) in self.slots.iter().zip(&self.memory.kept) {
            let dtype = ports[slot.input].ty.dtype;
            all[slot.input] =
                Some(Held { address: kept.address, dtype, shape: kept.shape.clone() });
            if let Some(growth) = slot.growth() {
                all[growth.length_input] =
                    Some(Held { address: 0, dtype: DType::U8, shape: vec![kept.len, 0] });
            }
        }
        self.memory.inputs.resize_with(given.len(), Store::default);
        let open = all.iter_mut().filter(|place| place.is_none());
        for (place, input, store) in izip!(open, given, &mut self.memory.inputs) {
            let mut held = Held {
                address: input.start.expose_provenance() as u64,
                dtype: input.dtype,
                shape: input.shape.to_vec(),
            };
            if self.side.stream.is_some() {
                held.address = self.side.reserve(store, held.bytes()?)?;
                // SAFETY: the caller's, and the store has room.
                unsafe { self.side.write(held.address, input.start, held.bytes()?) }?;
            }
            *place = Some(held);
        }
        Ok(all.into_iter().flatten().collect())
    }

    /// Where the step is to write an output, and whether that is also where it reads an input.
    fn place(
        &mut self,
        output: usize,
        shape: &[usize],
        allocate: Allocate,
        results: &mut Results,
    ) -> Result<(u64, bool)> {
        if let Some(slot) = self.slots.iter().position(|slot| slot.output == output) {
            let kept = &mut self.memory.kept[slot];
            if !matches!(self.slots[slot].keeping, Keeping::Replaced) {
                return Ok((kept.address, true));
            }
            results.replaced.push((slot, shape.to_vec()));
            return Ok((kept.next(self.side, shape)?, false));
        }
        let dtype = self.module.signature().outputs()[output].ty.dtype;
        let bytes = byte_length(dtype, shape)?;
        let position = results.own.len();
        let start = allocate(position, dtype, shape)?;
        let mut address = start.expose_provenance() as u64;
        if self.side.stream.is_some() {
            self.memory
                .outputs
                .resize_with(self.memory.outputs.len().max(position + 1), Store::default);
            address = self.side.reserve(&mut self.memory.outputs[position], bytes)?;
        }
        results.own.push((start, address, bytes));
        Ok((address, false))
    }

    /// # Safety
    /// The inputs are the host's memory.
    unsafe fn call_on_cpu(
        &mut self,
        inputs: &[Held],
        allocate: Allocate,
        results: &mut Results,
    ) -> Result {
        let pointer = |address: u64| with_exposed_provenance_mut::<u8>(address as usize);
        let mut call =
            self.module.prepare(inputs.iter().map(|input| (input.dtype, &input.shape[..])))?;
        let sources = inputs.iter().map(|input| pointer(input.address).cast_const()).collect_vec();
        let is_interrupted = self.is_interrupted;
        let mut profile = self.profile.take();
        if call.lacks_shapes() {
            // SAFETY: the caller's.
            unsafe {
                call.walk_from_host(
                    Watch { is_interrupted, profile: profile.take(), part_inputs: None },
                    &sources,
                )
            }?;
        }
        let mut destinations = Vec::new();
        for (output, shape) in call.output_shapes().iter().enumerate() {
            let (address, is_in_place) = self.place(output, shape, allocate, results)?;
            destinations.push(Destination { start: pointer(address), is_fresh: !is_in_place });
        }
        // SAFETY: the caller's, and each output has memory of its own.
        unsafe {
            call.run_watched(
                Watch { is_interrupted, profile, part_inputs: None },
                &sources,
                &destinations,
            )
        }
    }

    /// # Safety
    /// The inputs are on that device.
    unsafe fn call_on_gpu(
        &mut self,
        device: Device,
        inputs: &[Held],
        allocate: Allocate,
        results: &mut Results,
    ) -> Result {
        let module = self.module;
        let inputs = inputs.iter().map(|x| DeviceTensor {
            device,
            address: x.address,
            dtype: x.dtype,
            shape: &x.shape,
        });
        let place = |output, shape: &[usize]| Ok(self.place(output, shape, allocate, results)?.0);
        // SAFETY: the caller's, and the session holds all that memory until the wait below.
        unsafe { module.enqueue_allocating(&inputs.collect_vec(), 0, place) }
            .and(module.synchronize())?;
        for &(to, from, bytes) in &results.own {
            // SAFETY: both have that many bytes.
            unsafe { self.side.read(to, from, bytes) }?;
        }
        Ok(())
    }
}
