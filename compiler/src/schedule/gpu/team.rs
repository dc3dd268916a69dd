//! Threads of a block that share a reduction.

use opweld_ir::kernel::{Val, WARP};
use opweld_ir::{DType, Size};

use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;

/// The least power of two that is not below `wanted`, which is at most `most`.
pub(super) fn power_of_two(wanted: &Size, most: i64) -> Size {
    let steps = (0..most.ilog2()).map(|power| wanted.exceeds(1 << power) * (1 << power));
    steps.fold(1.into(), |sum, step| sum + step)
}

/// The threads whose numbers differ only in the bits from `low` up to `high`.
#[derive(Clone, Copy)]
pub(super) struct Team<'b> {
    pub low: Val<'b>,
    pub high: Val<'b>,
}

impl<'b> Emitter<'b> {
    /// The exponent of [`power_of_two`].
    pub(super) fn exponent(&self, wanted: &Size, most: i64) -> Val<'b> {
        let wanted = self.size(wanted);
        let steps = (0..most.ilog2()).map(|power| wanted.gt(1 << power).select(self.b.index(1), 0));
        steps.fold(self.b.index(0), |sum, step| sum + step)
    }

    pub(super) fn two_to(&self, exponent: Val<'b>) -> Val<'b> {
        exponent
            .as_integer()
            .map_or_else(|| self.b.index(1) << exponent, |known| self.b.index(1 << known))
    }
}

impl<'b> Team<'b> {
    /// This thread's team of `2^bits` among `threads`, and the threads that have its place in each
    /// team. The members are neighbours, unless the teams are interleaved.
    pub fn of(cx: &Emitter<'b>, threads: i64, bits: Val<'b>, is_interleaved: bool) -> (Self, Self) {
        let all = cx.b.index(threads.ilog2().into());
        let border = if is_interleaved { all - bits } else { bits };
        let near = Self { low: cx.b.index(0), high: border };
        let far = Self { low: border, high: all };
        if is_interleaved { (far, near) } else { (near, far) }
    }

    pub fn size(self, cx: &Emitter<'b>) -> Val<'b> {
        cx.two_to(self.high - self.low)
    }

    /// This thread's number in its team.
    pub fn member(self, cx: &Emitter<'b>) -> Val<'b> {
        (cx.b.thread() >> self.low) & (self.size(cx) - 1)
    }

    /// Combines the members' values in a fixed order, and gives the result to each. All the block's
    /// `threads` must come here.
    pub fn combine(
        self,
        cx: &Emitter<'b>,
        threads: i64,
        (own, dtype): (Val<'b>, DType),
        combine: impl Fn(Val<'b>, Val<'b>) -> Val<'b>,
    ) -> Val<'b> {
        let in_warp = self.combine_in_warp(own, &combine);
        let warps = Self { low: self.low.max(i64::from(WARP.ilog2())), ..self };
        let total = cx.b.variable(in_warp);
        cx.b.when(warps.low.lt(warps.high), || {
            let lanes = own.lanes() as i64;
            let stored = scalar::stored_as(dtype);
            let shared = cx.reused_scratch(stored, threads * lanes);
            let of = |thread: Val<'b>| {
                scalar::decode(shared.at(thread * lanes).load(own.lanes()), dtype)
            };
            cx.b.barrier();
            shared.at(cx.b.thread() * lanes).store(scalar::encode(in_warp, dtype));
            cx.b.barrier();
            let stride = cx.two_to(warps.low);
            let first = cx.b.thread() - warps.member(cx) * stride;
            total.set(of(first));
            let take =
                |member: Val<'b>| total.set(combine(total.get(), of(first + member * stride)));
            match warps.size(cx).as_integer() {
                Some(count) => (1..count).for_each(|member| take(cx.b.index(member))),
                None => cx.b.repeat(1, warps.size(cx), 1, take),
            }
        });
        total.get()
    }

    /// The same for the members that are in this thread's warp.
    pub fn combine_in_warp(
        self,
        own: Val<'b>,
        combine: impl Fn(Val<'b>, Val<'b>) -> Val<'b>,
    ) -> Val<'b> {
        (0..i64::from(WARP.ilog2())).fold(own, |own, bit| {
            let is_shared = self.low.le(bit) & self.high.gt(bit);
            match is_shared.as_integer() {
                Some(0) => own,
                _ => is_shared.select(combine(own, own.shuffle_xor(1 << bit)), own),
            }
        })
    }
}
