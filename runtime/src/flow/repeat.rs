//! A flow's loops.

use itertools::{Itertools, chain, izip};
use opweld_ir::{Bindings, DType, MOST_TRIPS, RunError};

use super::Result;
use super::walk::Walk;
use crate::memory::{Held, Store};
use crate::plan::{Loop, Routine};

/// The numbers of so many trips are written at a time, since on a GPU each writing waits.
const NUMBERS: usize = 256;
/// The i64 words from one number to the next, which keeps each where a GPU's kernels can read it.
const NUMBER_STRIDE: usize = 2;

impl Walk<'_, '_> {
    /// The last carried values, and then the stacked ones.
    pub(super) unsafe fn repeat(
        &mut self,
        name: &str,
        plan: &Loop,
        operands: &[Held],
        bindings: &Bindings,
    ) -> Result<Vec<Held>> {
        let most = plan.trips.as_ref().map_or(Ok(usize::MAX), |trips| bindings.len(trips))?;
        if !plan.conditional && most > MOST_TRIPS {
            return Err(RunError::trips(name));
        }
        let loops = &mut self.memory.loops;
        loops.resize_with(loops.len().max(plan.number + 1), Vec::new);
        let mut stores = std::mem::take(&mut loops[plan.number]);
        stores.resize_with(1 + self.signature(&plan.body).outputs().len(), Store::default);
        // SAFETY: the caller's.
        let results = unsafe { self.make_trips(name, plan, most, operands, &mut stores) };
        self.memory.loops[plan.number] = stores;
        results
    }

    /// `stores` has one for the trips' numbers, and one for each result.
    unsafe fn make_trips(
        &mut self,
        name: &str,
        plan: &Loop,
        most: usize,
        operands: &[Held],
        stores: &mut [Store],
    ) -> Result<Vec<Held>> {
        let (numbers, stores) = stores.split_first_mut().expect("there is one for the numbers");
        let (state, stack_stores) = stores.split_at_mut(plan.carried);
        let ports = &self.signature(&plan.body).outputs()[plan.carried..];
        let empty = ports.iter().map(|port| Held {
            address: 0,
            dtype: port.ty.dtype,
            shape: vec![0; 1 + port.ty.rank()],
        });
        let mut stacks = empty.collect_vec();
        let number = Held { address: 0, dtype: DType::I64, shape: Vec::new() };
        let mut inputs = chain([number], operands.iter().cloned()).collect_vec();

        // SAFETY: the caller's, and each store is given room before it is written.
        unsafe {
            for (value, store) in inputs[1..].iter_mut().zip(&mut *state) {
                self.move_into(store, value)?;
            }
            for trip in 0..most {
                if plan.conditional && self.side.scalar(&inputs[1])? == 0 {
                    break;
                }
                self.count_trip(name)?;
                inputs[0].address = self.number(numbers, trip, most)?;
                let mut results = self.run(&plan.body, &inputs)?.into_iter();
                for (position, mut value) in results.by_ref().take(plan.carried).enumerate() {
                    match plan.body {
                        // The part's next trip writes to what was this one's input.
                        Routine::Part(part) => std::mem::swap(
                            &mut self.memory.parts[part][position],
                            &mut state[position],
                        ),
                        Routine::Steps { .. } => {
                            self.move_into(&mut state[position], &mut value)?
                        }
                    }
                    inputs[1 + position] = value;
                }
                let room = if plan.conditional { 2 * trip + 1 } else { most };
                for (row, stack, store) in izip!(results, &mut stacks, &mut *stack_stores) {
                    self.push(name, &row, stack, store, room)?;
                }
            }
        }
        Ok(inputs.drain(1..=plan.carried).chain(stacks).collect())
    }

    fn count_trip(&mut self, name: &str) -> Result {
        self.trips += 1;
        if self.trips > MOST_TRIPS {
            return Err(RunError::trips(name));
        }
        if self.watch.is_interrupted.is_some_and(|ask| ask()) {
            return Err(RunError::Interrupted);
        }
        Ok(())
    }

    /// Where the number of a trip is.
    fn number(&mut self, store: &mut Store, trip: usize, most: usize) -> Result<u64> {
        let stride = NUMBER_STRIDE * size_of::<i64>();
        let start = self.side.reserve(store, NUMBERS * stride)?;
        if trip.is_multiple_of(NUMBERS) {
            let numbers = (trip..most.min(trip + NUMBERS)).map(|trip| [trip as i64; NUMBER_STRIDE]);
            let numbers = numbers.collect_vec();
            // SAFETY: the store has room for them.
            unsafe { self.side.write(start, numbers.as_ptr().cast(), numbers.len() * stride) }?;
        }
        Ok(start + (trip % NUMBERS * stride) as u64)
    }

    unsafe fn move_into(&mut self, store: &mut Store, value: &mut Held) -> Result {
        let len = value.bytes()?;
        let address = self.side.reserve(store, len)?;
        // SAFETY: the caller's, and no routine gives a value that lies in the store of a loop around it.
        unsafe { self.side.copy(address, value.address, len) }?;
        value.address = address;
        Ok(())
    }

    /// Adds a row to `stack`. If its store has to grow, it gets room for `rows`.
    unsafe fn push(
        &mut self,
        name: &str,
        row: &Held,
        stack: &mut Held,
        store: &mut Store,
        rows: usize,
    ) -> Result {
        let count = stack.shape[0];
        if count == 0 {
            stack.shape[1..].copy_from_slice(&row.shape);
        } else if stack.shape[1..] != row.shape {
            return Err(RunError::ragged(name, &stack.shape[1..], &row.shape));
        }
        let len = row.bytes()?;
        let used = count * len;
        // SAFETY: the caller's, and the store holds `count` rows and has room for another.
        unsafe {
            if store.len() < used + len {
                let mut larger = Store::default();
                let address = self.side.reserve(&mut larger, rows.saturating_mul(len))?;
                let mut old = std::mem::replace(store, larger);
                let copied = self.side.copy(address, old.address(), used);
                self.side.release(old);
                copied?;
            }
            stack.address = store.address();
            stack.shape[0] += 1;
            self.side.copy(stack.address + used as u64, row.address, len)
        }
    }
}
