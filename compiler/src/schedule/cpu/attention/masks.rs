//! Finds where the keys that a mask shows come to an end, so that the rest are never read.
//!
//! A float mask hides a key by `-inf` or by the lowest finite number. A query that is shown no key at all
//! follows the formula, and so reads them all.

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{DType, Size};

use super::Attention;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;

/// The keys that are searched at a time, from the last.
const SPAN: i64 = 64;

impl Attention<'_> {
    /// The end of the keys that any of these queries needs.
    pub(super) fn end_of_shown<'b>(
        &self,
        cx: &Emitter<'b>,
        head: &[Size],
        queries: Range<'b>,
    ) -> Val<'b> {
        let keys = cx.size(self.keys);
        self.greatest_end(cx, queries, keys, |query| {
            let end = self.last_shown(cx, head, query, (cx.b.index(0), keys));
            end.gt(0).select(end, keys)
        })
    }

    /// The same for all the queries within a part of the keys. It is zero if they need none of those.
    pub(super) fn end_in_part<'b>(
        &self,
        cx: &Emitter<'b>,
        head: &[Size],
        part: Range<'b>,
    ) -> Val<'b> {
        let zero = cx.b.index(0);
        self.greatest_end(cx, (zero, cx.size(self.queries)), part.1, |query| {
            let end = cx.b.variable(self.last_shown(cx, head, query, part));
            cx.b.when(end.get().eq(0) & cx.size(self.keys).gt(0), || {
                self.when_none_is_shown(cx, head, query, || end.set(part.1));
            });
            end.get()
        })
    }

    /// There must be a key.
    fn when_none_is_shown<'b>(
        &self,
        cx: &Emitter<'b>,
        head: &[Size],
        query: Val<'b>,
        then: impl FnOnce(),
    ) {
        let zero = cx.b.index(0);
        // The first key is nearly always shown, which spares the search.
        let shows_first = self.is_shown(cx, head, query, cx.uniform(zero, self.keys), None).lane(0);
        cx.b.when(!shows_first, || {
            let keys = cx.size(self.keys);
            let visible = if self.causal { keys.min(query + 1) } else { keys };
            cx.b.when(self.last_shown(cx, head, query, (zero, visible)).eq(0), then);
        });
    }

    /// Without a mask it is `all`.
    fn greatest_end<'b>(
        &self,
        cx: &Emitter<'b>,
        queries: Range<'b>,
        all: Val<'b>,
        end_for: impl FnOnce(Val<'b>) -> Val<'b>,
    ) -> Val<'b> {
        let Some(&mask) = self.args.get(3) else { return all };
        let is_shared =
            cx.body.ty(mask).shape.iter().nth_back(1).is_none_or(|rows| *rows == 1) && !self.causal;
        let count = if is_shared { (queries.1 - queries.0).min(1) } else { queries.1 - queries.0 };
        let end = cx.b.variable(cx.b.index(0));
        // The last query usually sees furthest.
        cx.b.repeat(0, count, 1, |back| {
            cx.b.when(end.get().lt(all), || end.set(end_for(queries.1 - 1 - back).max(end.get())));
        });
        end.get()
    }

    /// One past the last of these keys that the query is shown, or zero.
    fn last_shown<'b>(
        &self,
        cx: &Emitter<'b>,
        head: &[Size],
        query: Val<'b>,
        keys: Range<'b>,
    ) -> Val<'b> {
        let end = cx.b.variable(cx.b.index(0));
        cx.b.repeat(0, keys.1 - keys.0, SPAN, |back| {
            cx.b.when(end.get().eq(0), || {
                let stop = keys.1 - back;
                let start = (stop - SPAN).max(keys.0);
                let counts = cx.b.variable(cx.b.integer(Scalar::I32, 0).splat(cx.lanes));
                Sweep::ragged(self.keys).over(cx, start, stop, |step| {
                    let is_shown = self.is_shown(cx, head, query, step.index, step.tail);
                    let count = cx.b.lane_numbers(Scalar::I32, cx.lanes)
                        + (step.first - start + 1).to(Scalar::I32);
                    let is_shown = step.tail.map_or(is_shown, |tail| tail & is_shown);
                    counts.set(is_shown.select(count, counts.get()));
                });
                let count = counts.get().fold_lanes(Val::max).to(Scalar::I64);
                end.set(count.gt(0).select(start + count, 0));
            });
        });
        end.get()
    }

    fn is_shown<'b>(
        &self,
        cx: &Emitter<'b>,
        head: &[Size],
        query: Val<'b>,
        key: Size,
        tail: Option<Val<'b>>,
    ) -> Val<'b> {
        let mask = self.args[3];
        let entries = cx
            .point(tail)
            .broadcast_at(mask, &[head, &[cx.uniform(query, self.queries), key]].concat());
        match cx.body.ty(mask).dtype {
            DType::Bool => entries,
            dtype => !entries.le(lowest(dtype)),
        }
    }
}

/// The lowest finite number of a mask's dtype.
fn lowest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => -65504.0,
        DType::BF16 => f32::from_bits(0xff7f_0000).into(),
        DType::F32 => f32::MIN.into(),
        _ => f64::MIN,
    }
}
