//! What both launches of attention's gradient do: meet a tile of one side with each of the other.

use itertools::Itertools;
use opweld_ir::kernel::Val;
use opweld_ir::{NanRows, Size};

use super::Gradient;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::gpu::product::attention::scores::Place;
use crate::schedule::gpu::product::engine::{Engine, Sums, Tiling};
use crate::schedule::gpu::product::epilogue::{self, Finished, Vectors};
use crate::schedule::gpu::product::hopper::Ring;
use crate::schedule::gpu::product::shared::SharedTile;
use crate::schedule::gpu::product::staging::Source;

/// What a block owns a tile of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Queries,
    Keys,
}

/// Of the tiles that a block meets, where a producer fetches them.
const STAGES: i64 = 3;

pub(super) struct Block<'a, 'b> {
    cx: &'a Emitter<'b>,
    gradient: &'a Gradient<'a>,
    side: Side,
    /// How many blocks the launch has.
    pub count: Size,
    /// The number of its head, and that head's index in the batch.
    head: Size,
    index: Vec<Size>,
    /// Its first query or key, and how many a head has.
    pub top: Val<'b>,
    len: &'a Size,
    /// Its own rows of q and dy, or of k and v; and those of the other pair that it meets.
    own: [SharedTile<'b>; 2],
    met: [SharedTile<'b>; 2],
    own_sources: &'a [Source; 2],
    met_sources: &'a [Source; 2],
    /// On warpgroups, those two pairs are the first stages of these.
    rings: Option<[Ring<'a, 'b>; 2]>,
    /// They multiply its own tiles by those that it meets, and what comes of that by the latter again.
    pub scorer: Engine<'a, 'b>,
    pub adder: Engine<'a, 'b>,
}

/// One query and one key.
pub(super) struct Entry<'a, 'b> {
    pub place: Place<'a, 'b>,
    pub score: Val<'b>,
    pub d_weight: Val<'b>,
    /// Both are false past the last query or key, and above a causal mask's diagonal.
    is_kept: Val<'b>,
    has_gradient: Val<'b>,
}

/// What a query's weights and their gradients are measured against.
#[derive(Clone, Copy)]
pub(super) struct Statistics<'b> {
    pub peak: Val<'b>,
    /// One over the total of its weights.
    pub factor: Val<'b>,
    /// Σ P dP
    pub mean: Val<'b>,
}

impl<'a, 'b> Block<'a, 'b> {
    pub fn new(cx: &'a Emitter<'b>, gradient: &'a Gradient, side: Side) -> Self {
        let Gradient { scores, tiling, step, by_query, by_key, .. } = gradient;
        let (len, own_sources, met_sources) = match side {
            Side::Queries => (scores.queries, by_query, by_key),
            Side::Keys => (scores.keys, by_key, by_query),
        };
        let heads = Size::product(scores.batch_shape);
        let blocks = len.ceil_div(tiling.rows);
        let (head, mut number) = cx.split(cx.tile(), &heads, &blocks);
        // Under a causal mask the last queries have the most to do, so they start first.
        if side == Side::Queries {
            number = cx.size(&blocks) - 1 - number;
        }
        let head = cx.uniform(head, &heads);
        let pairs = [(own_sources, tiling.rows, 1), (met_sources, *step, STAGES)];
        let rings = gradient.roles.map(|roles| {
            pairs.map(|(pair, rows, stages)| {
                Ring::new(cx, roles, pair, |_| [rows, tiling.columns], stages)
            })
        });
        let [own, met] = match &rings {
            Some(rings) => rings.each_ref().map(|ring| [ring.tiles[0], ring.tiles[1]]),
            None => pairs.map(|(pair, rows, _)| {
                pair.each_ref().map(|source| source.tile(cx, [rows, tiling.columns], 1))
            }),
        };
        let format = gradient.rounding.format;
        Self {
            cx,
            gradient,
            side,
            count: heads * blocks,
            index: cx.unflatten(&head, scores.batch_shape),
            head,
            top: number * tiling.rows,
            len,
            own,
            met,
            own_sources,
            met_sources,
            rings,
            scorer: Engine::new(cx, format, Tiling { columns: *step, ..*tiling }, [own[0], met[0]]),
            adder: Engine::new(cx, format, *tiling, [own[0], met[0].transposed()]),
        }
    }

    /// Fetches its own tiles for `work`, which goes over `range` of the other side so many `times`.
    pub fn run(&self, (first, end): Range<'b>, times: i64, work: impl FnOnce()) {
        let (Some(roles), Some([own, met])) = (self.gradient.roles, &self.rings) else {
            self.fetch(self.own_sources, self.own, self.top);
            return work();
        };
        let b = self.cx.b;
        let zero = b.index(0);
        let fill = |ring: &Ring<'_, 'b>, top| ring.fill(&self.head, |_| [top, zero], zero.eq(0));
        let produce = || {
            fill(own, self.top);
            b.repeat(0, times, 1, |_| {
                b.repeat(first, end, self.gradient.step, |top| fill(met, top))
            });
        };
        roles.split(self.cx, &[own, met], produce, || {
            own.acquire();
            work();
        });
    }

    fn fetch(&self, sources: &[Source; 2], tiles: [SharedTile<'b>; 2], top: Val<'b>) {
        let cx = self.cx;
        let zero = cx.b.index(0);
        for (source, tile) in sources.iter().zip(tiles) {
            let threads = self.gradient.tiling.threads;
            source.fetch(cx, threads, tile, &self.head, [top, zero], zero.eq(0)).store();
        }
        cx.b.commit_copies();
    }

    /// Counted through all the heads.
    pub fn query_number(&self, query: Val<'b>) -> Val<'b> {
        self.cx.size(&(&self.head * self.gradient.scores.queries)) + query
    }

    /// Goes over this range of the other side. `add` gets the sums so far, a thread's entries, with a row
    /// for each of its own queries or keys, and the tiles that were met, turned for its products.
    pub fn each_tile(
        &self,
        sums: Sums<'b>,
        (first, end): Range<'b>,
        add: impl FnOnce(Sums<'b>, Vec<Vec<Entry<'_, 'b>>>, [SharedTile<'b>; 2]) -> Sums<'b>,
    ) -> Sums<'b> {
        self.adder.carry(sums, (first, end, self.gradient.step), |sums, start| {
            self.cx.b.afresh(|| {
                let (met, [products, d_weights]) = self.meet(start);
                let rows = products.into_iter().zip(d_weights);
                let pairs = rows.map(|(a, b)| a.into_iter().zip(b).collect_vec()).collect();
                let entry = |place, (product, d_weight)| self.entry(place, product, d_weight);
                let entries = self.scorer.map_sums(pairs, [self.top, start], entry);
                let sums = add(sums, entries, met.map(SharedTile::transposed));
                if let Some([_, met]) = &self.rings {
                    met.release();
                }
                sums
            })
        })
    }

    /// The other side's tiles from `start` on, and their products with its own.
    fn meet(&self, start: Val<'b>) -> ([SharedTile<'b>; 2], [Sums<'b>; 2]) {
        let Self { cx, scorer, own, .. } = self;
        if let Some([_, ring]) = &self.rings {
            let met = ring.acquire();
            let products = [0, 1].map(|number| scorer.start(None, own[number], met[number]));
            return ([met[0], met[1]], products.map(|products| products.awaited(0)));
        }
        cx.b.barrier();
        self.fetch(self.met_sources, self.met, start);
        cx.b.await_copies(0);
        cx.b.barrier();
        let product = |number: usize| {
            scorer.multiply(scorer.zeros(), &[own[number], self.met[number]], &|| ())
        };
        (self.met, [0, 1].map(product))
    }

    fn entry(
        &self,
        [own, met]: [Val<'b>; 2],
        product: Val<'b>,
        d_weight: Val<'b>,
    ) -> Entry<'_, 'b> {
        let cx = self.cx;
        let scores = &self.gradient.scores;
        let (query, key) = if self.side == Side::Queries { (own, met) } else { (met, own) };
        let place = Place { head: &self.index, query, key };
        let mut is_seen = scores.exists(cx, place);
        if scores.causal {
            is_seen = is_seen & key.le(query);
        }
        let is_kept =
            scores.keep.map_or(is_seen, |keep| is_seen & scores.entry_of(cx, keep, place));
        let (score, is_shown) = scores.masked(cx, place, product);
        // A hidden score's zero weight sees to its gradient, unless the row is NaN.
        let is_shown = is_shown.filter(|_| scores.nan_rows == NanRows::Keep);
        Entry {
            place,
            score: is_seen.select(score, f64::NEG_INFINITY),
            d_weight: is_kept.select(d_weight, 0),
            is_kept,
            has_gradient: is_shown.map_or(is_seen, |is_shown| is_seen & is_shown),
        }
    }

    /// An entry's weight after dropout, and the gradient of its score.
    pub fn weigh(&self, entry: Entry<'_, 'b>, statistics: Statistics<'b>) -> (Val<'b>, Val<'b>) {
        let softmax = self.gradient.scores.softmax(self.cx);
        let weight = softmax.weight(entry.score, statistics.peak) * statistics.factor;
        let slope = weight * (entry.d_weight - statistics.mean);
        (entry.is_kept.select(weight, 0), entry.has_gradient.select(slope, 0))
    }

    /// Gives `store` the sums of a gradient with so many `columns`, in the order of the result.
    pub fn finish(&self, sums: Sums<'b>, columns: &Size, store: impl FnOnce(Vectors<'b>)) {
        let corner = [self.top, self.cx.b.index(0)];
        let tile = Finished { matrix: &self.head, m: self.len, n: columns, corner };
        epilogue::finish(&self.adder, sums, &tile, store);
    }
}
