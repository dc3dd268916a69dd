//! Attention's loop over the keys, with every thread both fetching and multiplying.
//!
//! The values arrive while the scores are made, and the next keys while the values are weighed. Keys
//! that are deeper than a tile take several turns.

use super::chain::Chain;
use super::weights::Weights;
use super::{Attention, Job};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::product::staging::Source;

impl Attention<'_> {
    pub(super) fn run_in_lockstep<'b>(&self, cx: &Emitter<'b>, job: &Job<'b>) {
        let Self { sources: [ref q, ref k, ref v], tiling, depth, step, .. } = *self;
        let &Job { ref head, top, left, keys: (first, end), .. } = job;
        let b = cx.b;
        let zero = b.index(0);
        let whole_depth = if self.is_deep { cx.size(self.scores.depth) } else { b.index(depth) };
        let always = zero.eq(0);
        let has_depth = cx.size(self.scores.depth).gt(0);

        let queries = q.tile(cx, [tiling.rows, depth], 1);
        let keys = k.tile(cx, [step, depth], 1);
        let values = v.tile(cx, [tiling.columns, step], 1);
        let [scorer, adder] = self.engines(cx, [queries, keys, values]);
        let weights = Weights::new(&scorer, self.scores.softmax(cx));
        let chain = Chain::new(&scorer, self.rounding);
        let fetch = |source: &Source, tile, corner, is_wanted| {
            let pending = source.fetch(cx, tiling.threads, tile, head, corner, is_wanted);
            b.commit_copies();
            pending
        };
        let arrive = || {
            b.await_copies(0);
            b.barrier();
        };
        let multiply = |products| scorer.multiply(products, &[queries, keys], &|| ());

        fetch(q, queries, [top, zero], has_depth).store();
        fetch(k, keys, [first, zero], first.lt(end) & has_depth).store();
        let sums = adder.carry(adder.zeros(), (first, end, step), |sums, key| {
            arrive();
            let pending = fetch(v, values, [left, key], always);
            let products = multiply(scorer.zeros());
            pending.store();
            let rest = (b.index(depth), whole_depth, depth);
            let products = scorer.carry(products, rest, |products, start| {
                b.barrier();
                fetch(q, queries, [top, start], always).store();
                fetch(k, keys, [key, start], always).store();
                arrive();
                multiply(products)
            });
            arrive();
            let has_more = (key + step).lt(end) & has_depth;
            b.when(whole_depth.gt(depth), || fetch(q, queries, [top, zero], has_more).store());
            let pending = fetch(k, keys, [key + step, zero], has_more);
            let (own, decay) = self.weigh(job, &weights, products, key);
            let sums = chain.add_product(&adder, decay.of(sums), own, values);
            pending.store();
            sums
        });
        self.finish(job, &weights, &adder, sums);
    }
}
