//! Brings tiles of an operand into shared memory, running its prologue on the way.

use opweld_ir::kernel::{Comparison, Pointer, Scalar, Val};
use opweld_ir::{Size, Value};

use super::format::{Format, Stored};
use super::hopper::Boxes;
use super::shared::{Position, SharedTile};
use crate::schedule::Task;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Spread;
use crate::schedule::gpu::vectors::{MOST_LANES, VECTOR_BYTES, lanes_dividing};

/// The most vectors that a thread keeps in registers while the engine works on an earlier tile.
const MOST_PENDING: i64 = 4;

/// A value of the body, seen as matrices with one axis that is summed over.
#[derive(Clone)]
pub(super) struct Operand {
    pub value: Value,
    pub format: Format,
    /// The axes that the matrices are numbered by, and those that make up the outer axis of each.
    pub batch_shape: Vec<Size>,
    pub outer_shape: Vec<Size>,
    pub depth: Size,
    /// Whether the value has the summed axis last, and otherwise last but one.
    pub is_depth_last: bool,
}

/// An operand with the best way to read it.
pub(super) struct Source {
    pub operand: Operand,
    pub is_along_depth: bool,
    pub lanes: i64,
    /// Whether it goes straight from one memory to the other, while the threads carry on.
    pub is_copied: bool,
    /// Whether it is copied from evenly spaced lines, whose addresses take no registers.
    pub is_regular: bool,
    pub is_unrounded: bool,
    /// Present if the GPU has TMA, and that can copy it.
    pub boxes: Option<Boxes>,
}

/// What has been loaded, and where it is to go.
#[must_use]
pub(super) struct Pending<'b>(Vec<(Pointer<'b>, Val<'b>, Val<'b>)>);

impl FromIterator<Self> for Pending<'_> {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().flat_map(|part| part.0).collect())
    }
}

impl Pending<'_> {
    pub fn store(self) {
        for (place, vector, is_own) in self.0 {
            place.store_masked(vector, is_own.as_integer().is_none().then_some(is_own));
        }
    }
}

impl Operand {
    pub fn outer(&self) -> Size {
        Size::product(&self.outer_shape)
    }

    pub fn index(&self, cx: &Emitter, matrix: &Size, outer: &Size, depth: &Size) -> Vec<Size> {
        let outer = cx.unflatten(outer, &self.outer_shape);
        let depth = vec![depth.clone()];
        let [first, second] = if self.is_depth_last { [outer, depth] } else { [depth, outer] };
        [cx.unflatten(matrix, &self.batch_shape), first, second].concat()
    }

    /// Whether neighbours in memory are neighbours along the summed axis.
    pub fn lies_along_depth(&self, task: Task) -> bool {
        let scattering = |is_along_depth: bool| {
            task.scattering(|cx| {
                let matrix = cx.any_run(&Size::product(&self.batch_shape), false);
                let outer = cx.any_run(&self.outer(), !is_along_depth);
                let depth = cx.any_run(&self.depth, is_along_depth);
                cx.point(None).broadcast_at(self.value, &self.index(cx, &matrix, &outer, &depth));
            })
        };
        let usual = self.is_depth_last;
        // Windows take divisions either way, but their channels may still be whole vectors.
        let is_copied = || self.clone().source_along(task, usual).is_copied;
        if scattering(!usual) < scattering(usual) && !is_copied() { !usual } else { usual }
    }

    /// The axis that it is best read along, and what that had better be a multiple of.
    pub fn alignment(&self, task: Task) -> (Size, i64) {
        let axis = if self.lies_along_depth(task) { self.depth.clone() } else { self.outer() };
        (axis, VECTOR_BYTES / self.format.bytes())
    }

    pub fn source(self, task: Task) -> Source {
        let is_along_depth = self.lies_along_depth(task);
        self.source_along(task, is_along_depth)
    }

    pub fn source_along(self, task: Task, is_along_depth: bool) -> Source {
        let axis = if is_along_depth { self.depth.clone() } else { self.outer() };
        let whole = VECTOR_BYTES / self.format.bytes();
        let source =
            Source { lanes: lanes_dividing(&axis, whole), ..self.scalar_source(is_along_depth) };
        let find = |cx: &Emitter| {
            let matrix = cx.any_run(&Size::product(&source.operand.batch_shape), false);
            source
                .locate(cx, &matrix, [cx.tile(); 2])
                .map(|(stored, stride)| (stride.is_some(), stored.is_unrounded))
        };
        let found = if source.lanes == whole { task.trial(whole, find) } else { None };
        match found {
            Some((is_regular, is_unrounded)) => {
                let boxes =
                    if task.machine.has_warpgroups() { Boxes::of(task, &source) } else { None };
                Source { is_copied: true, is_regular, is_unrounded, boxes, ..source }
            }
            None => {
                let source = Source { lanes: source.lanes.min(MOST_LANES), ..source };
                let penalty = task.trial(source.lanes, |cx| {
                    source.probe(cx);
                    cx.penalty.get()
                });
                // Neighbouring threads gather better than the lanes of one do.
                if penalty > 0 { Source { lanes: 1, ..source } } else { source }
            }
        }
    }

    /// One element at a time.
    pub fn scalar_source(self, is_along_depth: bool) -> Source {
        Source {
            operand: self,
            is_along_depth,
            lanes: 1,
            is_copied: false,
            is_regular: false,
            is_unrounded: false,
            boxes: None,
        }
    }
}

impl Source {
    pub fn bytes(&self, [outer, depth]: [i64; 2]) -> i64 {
        outer * depth * self.operand.format.bytes()
    }

    pub fn tile<'b>(&self, cx: &Emitter<'b>, extent: [i64; 2], stages: i64) -> SharedTile<'b> {
        let mut tile =
            SharedTile::new(cx, self.operand.format.stored(), extent, self.is_along_depth, stages);
        tile.is_unrounded = self.is_unrounded;
        tile
    }

    /// The index of the vector that starts here, and the symbol for its line.
    fn vector<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &Size,
        [outer, depth]: [Val<'b>; 2],
    ) -> (Vec<Size>, Size) {
        let name = |first: Val<'b>, len, is_vector| {
            if is_vector {
                cx.vector(first.floor_div(self.lanes), len)
            } else {
                cx.uniform(first, len)
            }
        };
        let outer_len = self.operand.outer();
        let outer = name(outer, &outer_len, !self.is_along_depth);
        let depth = name(depth, &self.operand.depth, self.is_along_depth);
        (
            self.operand.index(cx, matrix, &outer, &depth),
            if self.is_along_depth { outer } else { depth },
        )
    }

    /// Computes any one vector, for a trial.
    fn probe(&self, cx: &Emitter) {
        let matrix = cx.any_run(&Size::product(&self.operand.batch_shape), false);
        let (index, _) = self.vector(cx, &matrix, [cx.tile(), cx.b.thread()]);
        cx.point_if(cx.tile().eq(0)).broadcast_at(self.operand.value, &index);
    }

    /// Where a vector is, if it is one aligned piece of an input, and how far apart the lines are
    /// there, if they are evenly spaced.
    fn locate<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &Size,
        first: [Val<'b>; 2],
    ) -> Option<(Stored, Option<Size>)> {
        let (index, line) = self.vector(cx, matrix, first);
        let stored = self.operand.format.locate(cx, self.operand.value, &index)?;
        let next =
            stored.offset.substitute(&|name| (line.as_symbol() == Some(name)).then(|| &line + 1));
        let stride = Some(next - &stored.offset).filter(|stride| {
            stored.bounds.is_empty() && !stride.symbols().into_iter().any(Size::is_reserved)
        });
        let is_whole = matches!(cx.spread(&stored.offset), Spread::Consecutive(_))
            && cx.is_aligned(&stored.offset);
        is_whole.then_some((stored, stride))
    }

    /// So many `threads` start to fill `tile` from `corner` on, with zeros past the edges of the matrix,
    /// and with nothing else unless it `is_wanted`.
    pub fn fetch<'b>(
        &self,
        cx: &Emitter<'b>,
        threads: i64,
        tile: SharedTile<'b>,
        matrix: &Size,
        corner: [Val<'b>; 2],
        is_wanted: Val<'b>,
    ) -> Pending<'b> {
        let cx = &cx.with_lanes(self.lanes as usize);
        let always = cx.b.index(0).eq(0);
        let [lines, len] = tile.ordered([tile.outer, tile.depth]);
        let [top, left] = tile.ordered(corner);
        let [height, width] = tile.ordered([self.operand.outer(), self.operand.depth.clone()]);
        let across = len / self.lanes;
        let thread = cx.b.thread() & (threads - 1);
        let step = threads / across;
        let own_line = thread.floor_div(across);
        let place = (thread & (across - 1)) * self.lanes;
        let is_own = if step > lines { own_line.lt(lines) } else { always };
        let is_within =
            |size: &Size, extent: i64, start: Val<'b>, further: i64| match size.exact_div(extent) {
                Some(_) => always,
                None => (cx.size(size) - start).min(extent).to(Scalar::I32).gt(further),
            };
        let first = |line: Val<'b>| tile.ordered([top + line, left + place]);

        let fetch = |line: Position<'b>, nearest: &Option<(Stored, Option<Size>)>| {
            let [outer, depth] = tile.ordered([line, (place, 0)]);
            let to = tile.at(outer, depth);
            let is_inside = is_wanted
                & is_within(&width, len, left + place, 0)
                & is_within(&height, lines, top + line.0, line.1);
            let start = |stored: &Stored| cx.operand(stored.input).at(cx.first_of(&stored.offset));
            let from = match nearest {
                Some((stored, Some(stride))) => {
                    Some((start(stored).at(cx.size(&(stride * line.1))), is_inside))
                }
                Some(_) => self.locate(cx, matrix, first(line.0 + line.1)).map(|(stored, _)| {
                    let below = |(position, size): &(Size, Size)| {
                        cx.size(position).compare(Comparison::LtUnsigned, cx.size(size))
                    };
                    (
                        start(&stored),
                        stored.bounds.iter().map(below).fold(is_inside, |all, one| all & one),
                    )
                }),
                None => None,
            };
            if let Some((from, exists)) = from {
                cx.b.when(is_own, || to.copy_async(from, exists));
                return None;
            }
            let (index, _) = self.vector(cx, matrix, first(line.0 + line.1));
            let held = cx.point_if(is_inside & is_own).broadcast_at(self.operand.value, &index);
            Some((
                to,
                self.operand.format.encode(is_inside.select(held, 0)).splat(cx.lanes),
                is_own,
            ))
        };
        let batch = |line: Val<'b>, count: i64| {
            let nearest = if self.is_copied { self.locate(cx, matrix, first(line)) } else { None };
            Pending((0..count).filter_map(|slot| fetch((line, slot * step), &nearest)).collect())
        };
        let count = (lines / step).max(1);
        // Decoding FP8 with plain arithmetic takes registers too.
        let is_crowded = cx.task.decodes() && !cx.task.machine.gpu().has_fp8();
        let most = if is_crowded { MOST_PENDING / 2 } else { MOST_PENDING };
        let most = cx.task.unrolling(self.lanes, most, |cx| self.probe(cx));
        if self.is_copied || count <= most {
            return batch(own_line, count);
        }
        cx.b.repeat(0, lines, most * step, |skipped| batch(own_line + skipped, most).store());
        Pending(Vec::new())
    }
}
