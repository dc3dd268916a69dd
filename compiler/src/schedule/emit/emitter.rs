//! The state of one kernel being written.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use itertools::Itertools;
use opweld_ir::kernel::{Argument, Builder, Pointer, Scalar, Val};
use opweld_ir::{Buffer, Graph, Size, Value};
use opweld_runtime::plan::TensorMap;

use super::index::Variable;
use super::scalar;
use crate::schedule::{Skeleton, Stage, Task};

#[derive(Clone)]
pub(crate) struct Emitter<'b> {
    pub b: &'b Builder,
    pub task: Task<'b>,
    pub body: &'b Graph,
    pub lanes: usize,
    pub variables: Rc<RefCell<Vec<Variable<'b>>>>,
    /// A measure of the accesses so far that are not plain vector loads.
    pub penalty: Rc<Cell<u32>>,
    scratch: Rc<RefCell<Size>>,
    /// Whether the kernel can fail the call.
    pub has_checks: Rc<Cell<bool>>,
    tensor_maps: Rc<RefCell<Vec<TensorMap>>>,
}

impl Task<'_> {
    /// How many of `scalar` a register holds.
    pub(crate) fn lanes(&self, scalar: Scalar) -> usize {
        self.machine.cpu().vector_bytes / scalar.bytes()
    }

    /// Builds a kernel. `emit` gives its number of tiles.
    pub(crate) fn stage(
        self,
        skeleton: Skeleton,
        lanes: usize,
        emit: impl FnOnce(&Emitter) -> Size,
    ) -> Stage {
        self.stage_with(Builder::default(), skeleton, lanes, emit)
    }

    pub(crate) fn stage_with(
        self,
        builder: Builder,
        skeleton: Skeleton,
        lanes: usize,
        emit: impl FnOnce(&Emitter) -> Size,
    ) -> Stage {
        let emitter = Emitter::new(&builder, self, lanes);
        let tiles = emit(&emitter);
        let scratch = emitter.scratch.take();
        let has_checks = emitter.has_checks.get();
        let tensor_maps = emitter.tensor_maps.take();
        Stage {
            skeleton,
            kernel: builder.finish(skeleton.name()),
            tiles,
            scratch,
            phase: 0,
            shared_bytes: 0.into(),
            speedup: 1.0,
            has_checks,
            is_variant: false,
            overwritable: Vec::new(),
            is_persistent: false,
            tensor_maps,
        }
    }
}

impl<'b> Emitter<'b> {
    fn new(b: &'b Builder, task: Task<'b>, lanes: usize) -> Self {
        let (variables, penalty, scratch, has_checks, tensor_maps) = Default::default();
        Self {
            b,
            task,
            body: task.body,
            lanes,
            variables,
            penalty,
            scratch,
            has_checks,
            tensor_maps,
        }
    }

    /// The same kernel, for a part whose vectors have another length.
    pub fn with_lanes(&self, lanes: usize) -> Self {
        Self { lanes, ..self.clone() }
    }

    /// The same kernel with several registers to a vector, where the machine gains by that and
    /// `len` elements are whole such vectors, or many.
    pub fn interleaved(&self, len: &Size) -> Self {
        let count = self.task.knobs.get("interleave", self.task.machine.cpu().interleave, [1]);
        let lanes = self.lanes as i64 * count;
        let body = self.body;
        let is_narrow = body.outputs().iter().all(|(_, value)| body.ty(*value).dtype.bytes() <= 4);
        let fits = len.exact_div(lanes).is_some() || len.expected() >= 4.0 * lanes as f64;
        self.with_lanes(if is_narrow && fits { lanes as usize } else { self.lanes })
    }

    /// The penalty of what `emit` writes, which is then thrown away.
    pub fn rehearse(&self, emit: impl FnOnce(&Emitter)) -> u32 {
        let builder = Builder::default();
        let emitter = Emitter::new(&builder, self.task, self.lanes);
        // Indices made so far stay meaningful, though not their values.
        let stand_in = builder.argument(Argument::FirstTile);
        emitter.variables.replace(
            self.variables.borrow().iter().map(|variable| variable.with_value(stand_in)).collect(),
        );
        emit(&emitter);
        emitter.penalty.get()
    }

    /// The range of tiles that this call is to compute.
    pub fn tiles(&self) -> (Val<'b>, Val<'b>) {
        (self.b.argument(Argument::FirstTile), self.b.argument(Argument::EndTile))
    }

    pub fn operand(&self, position: usize) -> Pointer<'b> {
        self.buffer(position, self.body.inputs()[position])
    }

    pub fn result(&self, position: usize) -> Pointer<'b> {
        self.buffer(self.body.inputs().len() + position, self.body.outputs()[position].1)
    }

    /// The positions of the results that an epilogue computes, which is all but an op's further ones.
    pub fn epilogue_results(&self) -> Vec<usize> {
        let ops = self.body.outputs().iter().map(|(_, value)| &self.body.node(*value).op);
        ops.positions(|op| op.position() == 0).collect()
    }

    /// Where the skeleton is to store that further result of its op, if it is wanted.
    pub fn further_result(&self, number: usize) -> Option<Pointer<'b>> {
        let mut ops = self.body.outputs().iter().map(|(_, value)| &self.body.node(*value).op);
        ops.position(|op| op.position() == number).map(|position| self.result(position))
    }

    pub fn panels(&self, of: Scalar) -> Pointer<'b> {
        self.b.memory(Argument::Buffer(self.body.inputs().len() + self.body.outputs().len()), of)
    }

    /// See [`Stage::shared_bytes`]. It comes after the panels.
    pub fn shared(&self, of: Scalar) -> Pointer<'b> {
        self.b
            .memory(Argument::Buffer(self.body.inputs().len() + self.body.outputs().len() + 1), of)
    }

    fn buffer(&self, index: usize, value: Value) -> Pointer<'b> {
        self.b.memory(Argument::Buffer(index), scalar::stored_as(self.body.ty(value).dtype))
    }

    /// An array that belongs to the thread, or on a GPU to its block, and starts on a cache line.
    pub fn scratch(&self, of: Scalar, len: impl Into<Size>) -> Pointer<'b> {
        let line = Buffer::ALIGNMENT as i64;
        let start = self
            .scratch
            .replace_with(|used| &*used + (len.into() * of.bytes() as i64).ceil_div(line) * line);
        self.b.memory(Argument::Scratch, Scalar::I8).at(self.size(&start)).cast(of)
    }

    /// The same, from a multiple of `alignment` bytes on.
    pub fn aligned_scratch(&self, of: Scalar, len: i64, alignment: i64) -> Pointer<'b> {
        self.scratch.replace_with(|used| used.ceil_div(alignment) * alignment);
        self.scratch(of, len)
    }

    /// Its number among the kernel's.
    pub fn tensor_map(&self, map: TensorMap) -> usize {
        let mut maps = self.tensor_maps.borrow_mut();
        maps.iter().position(|known| *known == map).unwrap_or_else(|| {
            maps.push(map);
            maps.len() - 1
        })
    }

    /// An array that lies over all the others.
    pub fn reused_scratch(&self, of: Scalar, len: i64) -> Pointer<'b> {
        self.scratch.replace_with(|used| used.maximum(len * of.bytes() as i64));
        self.b.memory(Argument::Scratch, of)
    }
}
