//! Attention's loop over the keys on warpgroups. The softmax of one tile runs during the second product
//! of the tile before, and during both products of the other consumer.
//!
//! ```text
//! weights = softmax of q kᵀ, for the first tile
//! for each further tile:
//!     in turn with the other consumer: start q kᵀ; start sums += the last weights times the last v
//!     wait for the first; find the new weights
//!     wait for the second; let the sums decay
//! sums += the last weights times the last v
//! ```

use std::slice::from_ref;

use itertools::Itertools;

use super::chain::Chain;
use super::weights::Weights;
use super::{Attention, Job};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::product::hopper::{Ring, Roles, Turns};

/// Of keys, and of values. With heads of 128, a third would not fit.
const STAGES: i64 = 2;

impl Attention<'_> {
    pub(super) fn run_overlapped<'b>(&self, cx: &Emitter<'b>, roles: Roles, job: &Job<'b>) {
        let Self { sources: [ref q, ref k, ref v], tiling, depth, step, .. } = *self;
        let &Job { ref head, top, left, keys: (first, end), .. } = job;
        let b = cx.b;
        let zero = b.index(0);
        let queries = Ring::new(cx, roles, from_ref(q), |_| [tiling.rows, depth], 1);
        let keys = Ring::new(cx, roles, from_ref(k), |_| [step, depth], STAGES);
        let values = Ring::new(cx, roles, from_ref(v), |_| [tiling.columns, step], STAGES);
        let rings = [&queries, &keys, &values];

        let produce = || {
            queries.fill(head, |_| [top, zero], zero.eq(0));
            // A part with no keys still has a first tile, all of which is masked.
            b.repeat(first, end.max(first + 1), step, |key| {
                keys.fill(head, |_| [key, zero], key.lt(end));
                values.fill(head, |_| [left, key], key.lt(end));
            });
        };
        let consume = || {
            let [scorer, adder] = self.engines(cx, rings.map(|ring| ring.tiles[0]));
            let weights = Weights::new(&scorer, self.scores.softmax(cx));
            let chain = Chain::new(&scorer, self.rounding);
            let turns = Turns::new(b, roles);
            queries.acquire();
            let start_scores = || scorer.start(None, queries.tiles[0], keys.acquire()[0]);

            let products = start_scores().awaited(0);
            keys.release();
            let (own, _) = self.weigh(job, &weights, products, first);
            let last = chain.words(&own).into_iter().map(|words| b.variable(words)).collect_vec();
            let start_sums = |sums| {
                let words = last.iter().map(|words| words.get()).collect_vec();
                Chain::start(&adder, &sums, &words, values.acquire()[0])
            };

            let sums = adder.carry(adder.zeros(), (first + step, end, step), |sums, key| {
                let (products, sums) = turns.take(|| (start_scores(), start_sums(sums)));
                let products = products.awaited(last.len());
                keys.release();
                let (own, decay) = self.weigh(job, &weights, products, key);
                let sums = sums.awaited(0);
                values.release();
                for (last, words) in last.iter().zip(chain.words(&own)) {
                    last.set(words);
                }
                decay.of(sums)
            });
            let sums = start_sums(sums).awaited(0);
            turns.finish();
            self.finish(job, &weights, &adder, sums);
        };
        roles.split(cx, &rings, produce, consume);
    }
}
