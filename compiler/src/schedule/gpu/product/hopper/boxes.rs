//! Operands that TMA can copy: those whose lines are whole in an input, and evenly spaced there.

use opweld_ir::kernel::{BAND_BYTES, PhaseBarrier, Val};
use opweld_ir::{Atom, Size};
use opweld_runtime::plan::TensorMap;

use crate::schedule::Task;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::product::format::Stored;
use crate::schedule::gpu::product::shared::SharedTile;
use crate::schedule::gpu::product::staging::Source;
use crate::schedule::gpu::vectors::VECTOR_BYTES;

/// A coordinate is an i32, and a box may start a cluster's tile past the end.
const LONGEST_AXIS: i64 = i32::MAX as i64 - 1024;

/// One in the calls for which a tensor map can have these axes, and reach all of any input.
pub(in crate::schedule::gpu::product) fn fit_tensor_maps(task: Task, axes: &[&Size]) -> Size {
    if !task.machine.has_warpgroups() {
        return 1.into();
    }
    let axes = axes.iter().map(|axis| axis.exceeds(0).minimum(axis.at_most(LONGEST_AXIS)));
    let types = task.body.inputs().iter().map(|&input| task.body.ty(input));
    let inputs =
        types.map(|ty| ty.count().at_most(LONGEST_AXIS * VECTOR_BYTES / ty.dtype.bytes() as i64));
    axes.chain(inputs).fold(1.into(), |all: Size, one| all.minimum(one))
}

#[derive(Clone)]
pub(in crate::schedule::gpu::product) struct Boxes {
    /// The elements from one line to the next.
    stride: Size,
}

impl Boxes {
    pub fn of(task: Task, source: &Source) -> Option<Self> {
        let lanes = VECTOR_BYTES / source.operand.format.bytes();
        let [lines, len] = source.lines();
        task.trial(1, |cx| {
            let matrix = cx.any_run(&Size::product(&source.operand.batch_shape), false);
            let line = cx.any_run(&lines, false);
            let place = cx.any_run(&len, false);
            let stored = source.element(cx, &matrix, [&line, &place])?;
            let stride = if lines == 1 { len.clone() } else { growth(&stored.offset, &line) };
            let start = source.element(cx, &matrix, [&0.into(); 2])?.offset;
            let is_served = stored.bounds.is_empty()
                && growth(&stored.offset, &place) == 1
                && is_steady(&stride)
                && [&start, &stride].iter().all(|offset| offset.exact_div(lanes).is_some());
            is_served.then_some(Self { stride })
        })
    }

    /// Starts to fill `tile` from `corner` on, with zeros past the edges of the matrix. If the tile is
    /// the same in so many `blocks` of a cluster, each copies a share of the lines to all.
    pub fn copy<'b>(
        &self,
        cx: &Emitter<'b>,
        source: &Source,
        tile: SharedTile<'b>,
        (matrix, corner): (&Size, [Val<'b>; 2]),
        full: PhaseBarrier<'b>,
        blocks: i64,
    ) {
        let bytes = source.operand.format.bytes();
        let [lines, len] = source.lines();
        let Stored { input, offset, .. } =
            source.element(cx, matrix, [&0.into(); 2]).expect("it was found before");
        // Matrices that do not follow each other, as heads in a row do not, may start at any vector.
        let whole = &lines * &self.stride;
        let unit =
            if offset.exact_div(&whole).is_some() { whole } else { (VECTOR_BYTES / bytes).into() };
        let number = offset.exact_div(&unit).expect("it starts on a vector");
        let count = cx.body.ty(cx.body.inputs()[input]).count();

        let [tile_lines, tile_len] = tile.ordered([tile.outer, tile.depth]);
        let share = tile_lines / blocks;
        let map = cx.tensor_map(TensorMap {
            buffer: input,
            element_bytes: bytes as u32,
            extents: [len, lines, count.ceil_div(&unit)],
            strides: [&self.stride * bytes, unit * bytes],
            box_lines: share as u32,
        });
        let [top, left] = tile.ordered(corner);
        let line = (cx.tile() & (blocks - 1)) * share;
        for place in (0..tile_len).step_by((BAND_BYTES / bytes) as usize) {
            let [outer, depth] = tile.ordered([(line, 0), (cx.b.index(0), place)]);
            let corner = [left + place, top + line, cx.size(&number)];
            tile.at(outer, depth).copy_box(map, corner, full, blocks);
        }
    }
}

/// What `offset` grows by when `variable` does by one.
fn growth(offset: &Size, variable: &Size) -> Size {
    offset.substitute(&|name| (variable.as_symbol() == Some(name)).then(|| variable + 1)) - offset
}

/// Whether a stride is the same for every line, and neither runs backwards nor broadcasts.
fn is_steady(stride: &Size) -> bool {
    let mut factors = stride.terms().iter().flat_map(|term| &term.factors);
    *stride != 0
        && stride.is_never_negative()
        && !stride.symbols().into_iter().any(Size::is_reserved)
        && factors.all(|atom| matches!(atom, Atom::Symbol(_) | Atom::Div(..)))
}

impl Source {
    /// How many lines a matrix has, and how long they are.
    fn lines(&self) -> [Size; 2] {
        let outer = self.operand.outer();
        let depth = self.operand.depth.clone();
        if self.is_along_depth { [outer, depth] } else { [depth, outer] }
    }

    fn element(&self, cx: &Emitter, matrix: &Size, [line, place]: [&Size; 2]) -> Option<Stored> {
        let [outer, depth] = if self.is_along_depth { [line, place] } else { [place, line] };
        let index = self.operand.index(cx, matrix, outer, depth);
        self.operand.format.locate(cx, self.operand.value, &index)
    }
}
