//! Brings tiles of an operand into shared memory, running its prologue on the way.

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Val};
use opweld_ir::{Size, Value};

use super::format::Format;
use super::shared::{Position, SharedTile};
use crate::schedule::Task;
use crate::schedule::emitter::Emitter;
use crate::schedule::gpu::vectors::{MOST_LANES, VECTOR_BYTES, lanes_dividing};
use crate::schedule::index::Spread;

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
    operand: Operand,
    pub is_along_depth: bool,
    lanes: i64,
    /// Whether it goes straight from one memory to the other, while the threads carry on.
    pub is_copied: bool,
}

/// What has been loaded, and where it is to go.
#[must_use]
pub(super) struct Pending<'b>(Vec<(Pointer<'b>, Val<'b>, Val<'b>)>);

impl Pending<'_> {
    pub fn store(self) {
        for (place, vector, is_own) in self.0 {
            place.store_masked(vector, is_own.as_integer().is_none().then_some(is_own));
        }
    }
}

impl Operand {
    fn outer(&self) -> Size {
        Size::product(&self.outer_shape)
    }

    fn index(&self, cx: &Emitter, matrix: &Size, outer: &Size, depth: &Size) -> Vec<Size> {
        let (outer, depth) = (cx.unflatten(outer, &self.outer_shape), vec![depth.clone()]);
        let [first, second] = if self.is_depth_last { [outer, depth] } else { [depth, outer] };
        [cx.unflatten(matrix, &self.batch_shape), first, second].concat()
    }

    /// Whether neighbours in memory are neighbours along the summed axis.
    fn lies_along_depth(&self, task: Task) -> bool {
        let scattering = |is_along_depth: bool| {
            task.scattering(|cx| {
                let matrix = cx.any_run(&Size::product(&self.batch_shape), false);
                let (outer, depth) = (
                    cx.any_run(&self.outer(), !is_along_depth),
                    cx.any_run(&self.depth, is_along_depth),
                );
                cx.point(None).broadcast_at(self.value, &self.index(cx, &matrix, &outer, &depth));
            })
        };
        let usual = self.is_depth_last;
        if scattering(!usual) < scattering(usual) { !usual } else { usual }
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
        let (axis, whole) = (
            if is_along_depth { self.depth.clone() } else { self.outer() },
            VECTOR_BYTES / self.format.bytes(),
        );
        let mut source = Source {
            lanes: lanes_dividing(&axis, whole),
            operand: self,
            is_along_depth,
            is_copied: false,
        };
        source.is_copied = source.lanes == whole
            && task.trial(whole, |cx| {
                let matrix = cx.any_run(&Size::product(&source.operand.batch_shape), false);
                let (index, _) = source.vector(cx, &matrix, [cx.tile(); 2]);
                source.address(cx, &index).is_some()
            });
        if !source.is_copied {
            source.lanes = source.lanes.min(MOST_LANES);
        }
        source
    }
}

impl Source {
    pub fn tile<'b>(&self, cx: &Emitter<'b>, extent: [i64; 2], stages: i64) -> SharedTile<'b> {
        SharedTile::new(cx, self.operand.format.stored(), extent, self.is_along_depth, stages)
    }

    /// The index of the vector that starts here, and whether that is in the matrix.
    fn vector<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &Size,
        [outer, depth]: [Val<'b>; 2],
    ) -> (Vec<Size>, Val<'b>) {
        let (outer_len, depth_len) = (&self.operand.outer(), &self.operand.depth);
        let name = |first: Val<'b>, len, is_vector| match is_vector {
            true => cx.vector(first.floor_div(self.lanes), len),
            false => cx.uniform(first, len),
        };
        let index = self.operand.index(
            cx,
            matrix,
            &name(outer, outer_len, !self.is_along_depth),
            &name(depth, depth_len, self.is_along_depth),
        );
        (index, outer.lt(cx.size(outer_len)) & depth.lt(cx.size(depth_len)))
    }

    /// Where the vector is, if it is one aligned piece of an input.
    fn address<'b>(&self, cx: &Emitter<'b>, index: &[Size]) -> Option<Pointer<'b>> {
        let (position, offset) = self.operand.format.locate(cx, self.operand.value, index)?;
        let Spread::Consecutive(first) = cx.spread(&offset) else { return None };
        offset.div_rem(&self.lanes.into()).1.as_symbol().map(|_| cx.operand(position).at(first))
    }

    /// Starts to fill `tile` from `corner` on, with zeros past the edges of the matrix.
    pub fn fetch<'b>(
        &self,
        cx: &Emitter<'b>,
        threads: i64,
        tile: SharedTile<'b>,
        matrix: &Size,
        corner: [Val<'b>; 2],
    ) -> Pending<'b> {
        let cx = &cx.with_lanes(self.lanes as usize);
        let [lines, len] = tile.ordered([tile.outer, tile.depth]);
        let across = len / self.lanes;
        let (step, thread) = (threads / across, cx.b.thread());
        let (own_line, place) = (thread.floor_div(across), (thread & (across - 1)) * self.lanes);
        let is_own = if step > lines { own_line.lt(lines) } else { cx.b.index(0).eq(0) };

        let fetch = |line: Position<'b>| {
            let [outer, depth] = tile.ordered([line, (place, 0)]);
            let first = [corner[0] + outer.0 + outer.1, corner[1] + depth.0 + depth.1];
            let (to, (index, is_inside)) = (tile.at(outer, depth), self.vector(cx, matrix, first));
            if let Some(from) = self.address(cx, &index).filter(|_| self.is_copied) {
                cx.b.when(is_own, || to.copy_async(from, is_inside));
                return None;
            }
            let held = cx.point_if(is_inside & is_own).broadcast_at(self.operand.value, &index);
            Some((
                to,
                self.operand.format.encode(is_inside.select(held, 0)).splat(cx.lanes),
                is_own,
            ))
        };
        let batch = |first: Val<'b>, count: i64| {
            Pending((0..count).filter_map(|slot| fetch((first, slot * step))).collect_vec())
        };
        let count = (lines / step).max(1);
        if self.is_copied || count <= MOST_PENDING {
            return batch(own_line, count);
        }
        cx.b.repeat(0, lines, MOST_PENDING * step, |skipped| {
            batch(own_line + skipped, MOST_PENDING).store()
        });
        Pending(Vec::new())
    }
}
