//! What one call needs besides its tensors, kept for the next call with the same shapes.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use itertools::Itertools;
use opweld_ir::{Bindings, Buffer, DType, RunError, Signature, Size, byte_length};

use crate::executable::Executable;
use crate::flow::FlowMemory;
use crate::plan::{CALL_NUMBER, Launch, PHASE, Place, Program, UNALIGNED};
use crate::{Artifact, LaunchProfile};

/// The work that pays for a thread: either takes about 2 µs, as joining a launch does.
const THREAD_FLOPS: i64 = 200_000;
const THREAD_BYTES: i64 = 80_000;

/// The most flops or bytes in a piece of a launch: a millisecond of a product, and under a second of
/// the slowest elementary function.
const PIECE_WORK: i64 = 1 << 26;

/// Where buffers start in a GPU's memory, so that a warp's accesses take whole lines.
pub(crate) const GPU_ALIGNMENT: usize = 256;

#[derive(Default)]
pub(crate) struct Workspace {
    /// The inputs' types, if the rest has been prepared for them.
    prepared_for: Option<Vec<(DType, Vec<usize>)>>,
    pub bindings: Bindings,
    /// Whether they break what the usual program assumes.
    pub falls_back: bool,
    pub sizes: Vec<i64>,
    pub call_number: i64,
    /// The positions among `sizes` of those that may change at every call.
    pub numbered_at: Option<usize>,
    pub unaligned_at: Option<usize>,
    pub phase_at: Option<usize>,
    pub output_shapes: Vec<Vec<usize>>,
    /// The size of each input and each output.
    pub input_bytes: Vec<usize>,
    pub output_bytes: Vec<usize>,
    pub steps: Vec<Step>,
    /// Where each temporary starts in the arena, and its size.
    pub offsets: Vec<usize>,
    lengths: Vec<usize>,
    pub arena_len: usize,
    pub arena: Buffer,
    pub flow: FlowMemory,
    scratch: Buffer,
    /// The most that a launch needs for each thread.
    scratch_len: usize,
    /// On a CPU, the memory of each blob, of each temporary, and of each thread's scratch.
    pub blobs: Vec<Region>,
    pub temporaries: Vec<Region>,
    pub scratches: Vec<Region>,
    /// The buffers of the launch that is running.
    pub addresses: Vec<Address>,
    pub faults: Faults,
    /// On a GPU, the inputs and then the outputs.
    pub device_tensors: Vec<OnDevice>,
}

/// Where a tensor is for a GPU's kernels.
#[derive(Clone, Copy, Default)]
pub(crate) struct OnDevice {
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub address: u64,
    /// Whether they can use it there.
    pub is_direct: bool,
    /// If not, where its copy lies in the call's memory.
    pub copy: Option<usize>,
}

/// Each thread's fault words, which are zero unless the launch that is running has failed.
#[derive(Default)]
pub(crate) struct Faults {
    words: Vec<AtomicU64>,
    per_thread: usize,
}

impl Faults {
    fn new(program: &Program, threads: usize) -> Self {
        let per_thread = program.launches.iter().map(Launch::fault_words).fold(1, usize::max);
        Self { words: (0..threads * per_thread).map(|_| AtomicU64::new(0)).collect(), per_thread }
    }

    pub fn of_thread(&self, thread: usize) -> *mut u64 {
        self.words[thread * self.per_thread..].as_ptr().cast_mut().cast()
    }

    /// The word at `position`, as if all threads had shared it.
    pub fn word(&self, position: usize) -> u64 {
        let copies = self.words[position..].iter().step_by(self.per_thread);
        copies.map(|word| word.load(Ordering::Relaxed)).fold(0, u64::max)
    }

    pub fn clear(&self) {
        for word in self.words.iter() {
            word.store(0, Ordering::Relaxed);
        }
    }
}

/// A launch at the sizes of this call.
#[derive(Clone)]
pub(crate) struct Step {
    pub tiles: usize,
    /// The bytes that each thread needs.
    scratch: usize,
    /// The most that it has work for.
    pub threads: usize,
    /// The most tiles that run without a chance to interrupt them.
    pub longest_piece: usize,
}

/// A buffer that the threads of a launch share.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Address(pub *mut u8);

// SAFETY: only kernels use the address, and different tiles write different elements.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// Memory that kernels may use.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub start: Address,
    pub len: usize,
}

impl Region {
    pub fn new(start: *const u8, len: usize) -> Self {
        Self { start: Address(start.cast_mut()), len }
    }

    /// What a kernel is given. It may read the first element of an empty operand, and discard it.
    pub fn address(self) -> Address {
        static NOTHING: [u8; Buffer::ALIGNMENT] = [0; Buffer::ALIGNMENT];
        if self.len == 0 { Address(NOTHING.as_ptr().cast_mut()) } else { self.start }
    }

    fn within(buffer: &mut Buffer, places: impl Iterator<Item = (usize, usize)>) -> Vec<Self> {
        let start = buffer.as_mut_ptr();
        places.map(|(offset, len)| Self::new(start.wrapping_add(offset), len)).collect()
    }
}

impl Workspace {
    pub fn is_prepared_for<'s>(
        &self,
        inputs: impl ExactSizeIterator<Item = (DType, &'s [usize])>,
    ) -> bool {
        self.prepared_for.as_ref().is_some_and(|last| {
            last.len() == inputs.len() && last.iter().zip(inputs).all(|(a, b)| (a.0, &a.1[..]) == b)
        })
    }

    /// Lays memory out for inputs that have given it its bindings, and allocates none.
    pub fn measure<'s>(
        &mut self,
        signature: &Signature,
        Executable { program, repeats, .. }: &Executable,
        inputs: impl Iterator<Item = (DType, &'s [usize])>,
    ) -> Result<(), RunError> {
        for (name, size) in &program.definitions {
            // One that overflows stays unknown, and fails only what needs it.
            if let Ok(value) = self.bindings.value(size) {
                self.bindings.insert(name, value);
            }
        }
        self.size_inputs(inputs)?;
        self.size_outputs(signature)?;
        let bindings = &self.bindings;
        self.sizes =
            program.symbols.iter().map(|symbol| bindings.get(symbol).unwrap_or(0)).collect();
        self.numbered_at = program.symbols.iter().position(|symbol| symbol == CALL_NUMBER);
        self.unaligned_at = program.symbols.iter().position(|symbol| symbol == UNALIGNED);
        self.phase_at = program.symbols.iter().position(|symbol| symbol == PHASE);

        let is_gpu = program.target.capability().is_some();
        let unit = if is_gpu { GPU_ALIGNMENT } else { 1 };
        let length = |bytes: &Size| bindings.len(bytes).map(|len| len.next_multiple_of(unit));
        self.lengths = once_each(&program.temporaries, &repeats.temporaries, length)?;
        (self.offsets, self.arena_len) = pack(&self.lengths, &repeats.lifetimes);
        self.steps =
            once_each(&program.launches, &repeats.launches, |launch| step(launch, bindings))?;
        let scratch = self.steps.iter().map(|step| step.scratch).fold(0, usize::max);
        self.scratch_len = if is_gpu { 0 } else { scratch };
        Ok(())
    }

    /// The bytes of a call that has been measured: its intermediates, its threads' scratch and its outputs.
    pub fn needed(&self, threads: usize) -> usize {
        let scratch = self.scratch_stride().saturating_mul(threads);
        let parts = self.output_bytes.iter().copied().chain([self.arena_len, scratch]);
        parts.fold(0, usize::saturating_add)
    }

    /// The bytes that it keeps for the next call.
    pub fn held(&self) -> usize {
        self.arena.len() + self.scratch.len() + self.flow.total
    }

    fn scratch_stride(&self) -> usize {
        self.scratch_len.next_multiple_of(Buffer::ALIGNMENT)
    }

    /// Takes the memory that has been measured.
    pub fn prepare<'s>(
        &mut self,
        artifact: &Artifact,
        program: &Program,
        threads: usize,
        inputs: impl Iterator<Item = (DType, &'s [usize])>,
    ) -> Result<(), RunError> {
        if program.target.capability().is_none() {
            self.blobs =
                artifact.blobs().map(|blob| Region::new(blob.as_ptr(), blob.len())).collect();
            self.allocate(program, threads)?;
        }
        self.prepared_for = Some(inputs.map(|(dtype, shape)| (dtype, shape.to_vec())).collect());
        Ok(())
    }

    /// The same for a flow, whose parts have workspaces of their own.
    pub fn prepare_ports<'s>(
        &mut self,
        signature: &Signature,
        inputs: impl Iterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<(), RunError> {
        self.size_inputs(inputs.clone())?;
        if signature.late_output().is_none() {
            self.size_outputs(signature)?;
            self.prepared_for =
                Some(inputs.map(|(dtype, shape)| (dtype, shape.to_vec())).collect());
        } else {
            self.output_shapes.clear();
            self.output_bytes.clear();
        }
        Ok(())
    }

    fn size_inputs<'s>(
        &mut self,
        inputs: impl Iterator<Item = (DType, &'s [usize])>,
    ) -> Result<(), RunError> {
        self.input_bytes = inputs.map(|(dtype, shape)| byte_length(dtype, shape)).try_collect()?;
        Ok(())
    }

    pub fn size_outputs(&mut self, signature: &Signature) -> Result<(), RunError> {
        let ports = signature.outputs().iter();
        self.output_shapes =
            ports.clone().map(|port| self.bindings.outer_shape(&port.ty)).try_collect()?;
        let outputs = ports.zip(&self.output_shapes);
        self.output_bytes =
            outputs.map(|(port, shape)| byte_length(port.ty.dtype, shape)).try_collect()?;
        Ok(())
    }

    /// Passes the call's number to the kernels, if they want it.
    pub fn number_call(&mut self) {
        if let Some(position) = self.numbered_at {
            self.sizes[position] = self.call_number;
        }
    }

    fn allocate(&mut self, program: &Program, threads: usize) -> Result<(), RunError> {
        let stride = self.scratch_stride();
        reserve(&mut self.arena, self.arena_len)?;
        reserve(&mut self.scratch, stride.saturating_mul(threads))?;
        let places = self.offsets.iter().copied().zip(self.lengths.iter().copied());
        self.temporaries = Region::within(&mut self.arena, places);
        let places = (0..threads).map(|thread| (thread * stride, self.scratch_len));
        self.scratches = Region::within(&mut self.scratch, places);
        self.faults = Faults::new(program, threads);
        Ok(())
    }

    /// Takes `arena`, grown as need be, and leaves its own there.
    pub fn swap_arena(&mut self, arena: &mut Buffer) -> Result<(), RunError> {
        reserve(arena, self.arena_len)?;
        std::mem::swap(arena, &mut self.arena);
        let start = self.arena.as_mut_ptr();
        for (region, &offset) in self.temporaries.iter_mut().zip(&self.offsets) {
            region.start = Address(start.wrapping_add(offset));
        }
        Ok(())
    }

    /// Finds room after the temporaries for the tensors that a GPU's kernels cannot use where they
    /// are. It gives the bytes of all that.
    pub fn stage_on_device(&mut self) -> usize {
        let mut end = self.arena_len;
        let lengths = self.input_bytes.iter().chain(&self.output_bytes);
        for (tensor, len) in self.device_tensors.iter_mut().zip(lengths) {
            if !tensor.is_direct {
                tensor.copy = Some(end);
                end = end.saturating_add(len.next_multiple_of(GPU_ALIGNMENT));
            }
        }
        end
    }

    /// The next call prepares it anew, whatever its shapes.
    pub fn expire(&mut self) {
        self.prepared_for = None;
    }

    /// Whether any launch is worth sharing among threads.
    pub fn is_parallel(&self) -> bool {
        self.steps.iter().any(|step| step.threads > 1)
    }

    /// Of a launch's variants, a profile has the one that did the work.
    pub fn record(&self, profile: &mut Vec<LaunchProfile>, launch: &Launch, time: Duration) {
        let own = self.profile(launch, time);
        match profile.last_mut().filter(|_| launch.is_variant) {
            None => profile.push(own),
            Some(earlier) if earlier.tiles == 0 => *earlier = own,
            Some(earlier) => earlier.time += own.time,
        }
    }

    pub fn profile(&self, launch: &Launch, time: Duration) -> LaunchProfile {
        let amount = |work| self.bindings.value(work).map_or(f64::NAN, |work| work as f64);
        LaunchProfile {
            name: launch.name.clone(),
            kind: launch.kind.clone(),
            time,
            flops: amount(&launch.flops),
            cost: amount(launch.cost.as_ref().unwrap_or(&launch.flops)),
            tiles: self.bindings.len(&launch.tiles).unwrap_or(0),
            bytes: amount(&launch.traffic),
        }
    }
}

/// What is worked out once for a program. A decoder has new sizes at every token, but its layers are alike.
pub(crate) struct Repeats {
    /// For each, the position of the first that has the same sizes.
    launches: Vec<usize>,
    temporaries: Vec<usize>,
    lifetimes: Vec<Range<usize>>,
}

impl Repeats {
    pub fn of(program: &Program) -> Self {
        let launches =
            program.launches.iter().map(|own| [&own.tiles, &own.scratch, &own.flops, &own.traffic]);
        Self {
            launches: firsts(launches),
            temporaries: firsts(&program.temporaries),
            lifetimes: lifetimes(program),
        }
    }
}

fn firsts<T: Hash + Eq>(items: impl IntoIterator<Item = T>) -> Vec<usize> {
    let mut seen = HashMap::new();
    items
        .into_iter()
        .enumerate()
        .map(|(position, item)| *seen.entry(item).or_insert(position))
        .collect()
}

/// What `evaluate` gives for each item, or else gave for the first like it.
fn once_each<I, T: Clone>(
    items: &[I],
    firsts: &[usize],
    evaluate: impl Fn(&I) -> Result<T, RunError>,
) -> Result<Vec<T>, RunError> {
    let mut results: Vec<T> = Vec::with_capacity(items.len());
    for (item, &first) in items.iter().zip(firsts) {
        results.push(results.get(first).cloned().map_or_else(|| evaluate(item), Ok)?);
    }
    Ok(results)
}

fn step(launch: &Launch, bindings: &Bindings) -> Result<Step, RunError> {
    let tiles = bindings.len(&launch.tiles)?;
    let flops = bindings.value(&launch.flops).unwrap_or(i64::MAX);
    let bytes = bindings.value(&launch.traffic).unwrap_or(i64::MAX);
    let paid_for = (flops / THREAD_FLOPS).max(bytes / THREAD_BYTES).max(1);
    let pieces = flops.max(bytes).max(0) / PIECE_WORK + 1;
    let longest_piece = tiles.div_ceil(pieces as usize).max(1);
    let scratch = if tiles > 0 { bindings.len(&launch.scratch)? } else { 0 };
    Ok(Step { tiles, scratch, threads: tiles.min(paid_for as usize), longest_piece })
}

fn reserve(buffer: &mut Buffer, len: usize) -> Result<(), RunError> {
    if buffer.len() < len {
        // Let go of the old memory first, so that the two are never held together.
        *buffer = Buffer::default();
        *buffer = Buffer::zeroed(len)?;
    }
    Ok(())
}

/// The launches during which each temporary holds its value.
fn lifetimes(program: &Program) -> Vec<Range<usize>> {
    let mut lifetimes = vec![0..0; program.temporaries.len()];
    for (time, launch) in program.launches.iter().enumerate() {
        for place in &launch.buffers {
            if let Place::Temporary(index) = *place {
                let lifetime = &mut lifetimes[index];
                *lifetime = if lifetime.end == 0 { time } else { lifetime.start }..time + 1;
            }
        }
    }
    lifetimes
}

/// Gives each temporary, in order of birth, the lowest offset that is free for it. Low offsets are
/// reused at once, while they are still in the cache.
fn pack(lengths: &[usize], lifetimes: &[Range<usize>]) -> (Vec<usize>, usize) {
    let mut order: Vec<_> = (0..lengths.len()).collect();
    order.sort_by_key(|&index| lifetimes[index].start);
    let mut offsets = vec![0; lengths.len()];
    let mut total = 0;
    // The bytes in use, in order, each with the time of its death.
    let mut taken: Vec<(Range<usize>, usize)> = Vec::new();
    for index in order {
        taken.retain(|&(_, death)| death > lifetimes[index].start);
        let len = lengths[index].next_multiple_of(Buffer::ALIGNMENT);
        let mut start = 0usize;
        let mut position = 0;
        while let Some((bytes, _)) =
            taken.get(position).filter(|(bytes, _)| bytes.start < start.saturating_add(len))
        {
            (start, position) = (bytes.end, position + 1);
        }
        let end = start.saturating_add(len);
        taken.insert(position, (start..end, lifetimes[index].end));
        (offsets[index], total) = (start, end.max(total));
    }
    (offsets, total)
}

#[cfg(test)]
mod tests {
    use super::pack;

    #[test]
    fn memory_is_reused_only_after_its_last_reader() {
        let (offsets, total) = pack(&[100, 64, 128, 200], &[0..2, 1..4, 2..3, 3..4]);
        assert_eq!((offsets, total), (vec![0, 128, 0, 192], 448));
    }
}
