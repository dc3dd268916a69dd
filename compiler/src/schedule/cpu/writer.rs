//! Stores results along a sweep, past the caches if they are too large to stay there.
//!
//! Such stores must be whole, aligned vectors. So the vectors of a sweep are aligned to the result,
//! not to their run, and one that straddles two runs is put together in a register.

use itertools::{Itertools, chain};
use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Val, Variable};
use opweld_runtime::plan::UNALIGNED;

use super::sweep::{Step, Sweep};
use crate::cost;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;

/// An extent that is shorter than this has too many ordinary stores at its ends to be streamed.
const SHORTEST_EXTENT: i64 = 256;

pub(super) struct Writer<'e, 'b> {
    cx: &'e Emitter<'b>,
    /// The position of each result, and the vector of it that is being put together.
    results: Vec<(usize, Variable<'b>)>,
    may_stream: Val<'b>,
}

/// Where a sweep's elements go.
pub(super) struct Destination<'b> {
    /// The offset of the element at index 0.
    pub origin: Size,
    /// The offsets that this sweep and its neighbours write in order, with no gap.
    pub extent: Range<'b>,
}

impl<'e, 'b> Writer<'e, 'b> {
    pub fn new(cx: &'e Emitter<'b>, results: impl IntoIterator<Item = usize>) -> Self {
        let types = cx.body.outputs().iter().map(|(_, value)| cx.body.ty(*value)).collect_vec();
        // What is read in step competes with the results for the cache, though it may be there already.
        let operands = cx.body.inputs().iter().map(|&input| cx.body.ty(input));
        let rivals =
            operands.filter(|operand| types.iter().any(|ty| ty.count() == operand.count()));
        let shares = chain(
            types.iter().map(|ty| cost::bytes(ty)),
            rivals.map(|ty| cost::bytes(ty).floor_div(2)),
        );
        let bytes = shares.fold(Size::default(), |bytes, share| bytes + share);
        let pending = |position: usize| {
            let zero = cx.b.integer(scalar::stored_as(types[position].dtype), 0);
            (position, cx.b.variable(zero.splat(cx.lanes)))
        };
        let may_stream = cx.size(&bytes).ge(cx.task.knobs.get(
            "streaming_bytes",
            cx.task.machine.cpu().streaming_bytes,
            [1 << 20, i64::MAX],
        ));
        let may_stream = match may_stream.as_integer() {
            Some(0) => may_stream,
            _ => may_stream & cx.size(&Size::symbol(UNALIGNED)).eq(0),
        };
        Self { cx, results: results.into_iter().map(pending).collect(), may_stream }
    }

    /// Whether the results may be large enough for that in any call.
    pub fn may_stream(&self) -> bool {
        self.may_stream.as_integer() != Some(0)
    }

    /// `point` gives the place to compute each step at.
    pub fn write(
        &self,
        sweep: &Sweep,
        range: Range<'b>,
        to: &Destination<'b>,
        mut point: impl FnMut(&Step<'b>) -> Point<'e, 'b>,
    ) {
        let cx = self.cx;
        let lanes = self.cx.lanes as i64;
        let origin = self.cx.size(&to.origin);
        // Ordinary stores need no alignment.
        let is_aligned =
            !self.may_stream() || sweep.is_whole(cx) && to.origin.exact_div(lanes).is_some();
        let streaming = if is_aligned {
            self.may_stream
        } else {
            let (start, end) = to.extent;
            self.may_stream
                & ((end - start).ge(SHORTEST_EXTENT) | ((start | end) & (lanes - 1)).eq(0))
        };
        let mut store = |step: Step<'b>, is_complete: Val<'b>| {
            let mut point = point(&step);
            let offset = &to.origin + &step.index;
            let first = origin + step.first;
            let stores = self.results.iter().map(|&(position, pending)| {
                (
                    cx.result(position).at(first),
                    point.encoded(position, &offset).splat(cx.lanes),
                    pending,
                )
            });
            let stores = stores.collect_vec();
            let ordinary =
                || stores.iter().for_each(|(to, vector, _)| to.store_masked(*vector, step.tail));
            let Some(mask) = step.tail else {
                return cx.b.branch(
                    streaming,
                    || stores.iter().for_each(|&(to, vector, _)| stream(to, vector)),
                    ordinary,
                );
            };
            let assemble = || {
                for &(_, vector, pending) in stores.iter() {
                    pending.set(mask.select(vector, pending.get()))
                }
                cx.b.when(is_complete, || {
                    for &(to, _, pending) in stores.iter() {
                        stream(to, pending.get());
                    }
                });
            };
            cx.b.branch(
                streaming & first.ge(to.extent.0) & (first + lanes).le(to.extent.1),
                assemble,
                ordinary,
            );
        };
        if is_aligned {
            sweep.over(cx, range.0, range.1, |step| store(step, streaming))
        } else {
            sweep.over_shifted(
                cx,
                range,
                |first| streaming.select((origin + first) & (lanes - 1), 0),
                store,
            )
        }
    }

    pub fn finish(self) {
        self.cx.b.when(self.may_stream, || self.cx.b.fence());
    }
}

fn stream<'b>(to: Pointer<'b>, vector: Val<'b>) {
    // No instruction streams less, and no buffer is aligned to more.
    match vector.scalar().bytes() * vector.lanes() {
        16..=64 => to.stream(vector),
        _ => to.store(vector),
    }
}
