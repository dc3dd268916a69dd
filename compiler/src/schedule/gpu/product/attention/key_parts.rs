//! Attention whose keys are shared out among blocks, because its queries would not fill a GPU.
//!
//! Each block leaves the state of its online softmax: its sums, and each query's peak and total. A
//! second launch goes on with that softmax, over the parts in place of the keys.

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Graph, Op, Size, Value};

use super::weights::Softmax;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::map::elementwise;
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing};
use crate::schedule::gpu::{THREADS, WANTED_BLOCKS};
use crate::schedule::{Skeleton, Stage, Task};

/// The fewest queries that a block takes.
const QUERIES: i64 = 64;

/// Four tiles of keys, which pay for a block's start and for the second launch.
const SHORTEST_PART: i64 = 256;

/// One thread goes over them all, so many at a time.
const MOST_PARTS: i64 = 128;
const TOGETHER: i64 = 8;

pub(super) struct KeyParts {
    value: Value,
    pub count: Size,
    /// Those of all the heads.
    queries: Size,
    keys: Size,
    width: Size,
}

impl KeyParts {
    pub fn of(body: &Graph, value: Value) -> Self {
        let node = body.node(value);
        let matrices = |value| body.ty(value).shape.split_last_chunk().expect("they are matrices");
        let (batch_shape, [queries, width]) = matrices(value);
        let (_, [keys, _]) = matrices(node.args[1]);
        let heads = Size::product(batch_shape);
        let to_fill = Size::from(WANTED_BLOCKS).floor_div(&heads * queries.ceil_div(QUERIES));
        let count = match node.op {
            // No query sees more keys than there are queries.
            Op::Attention { causal: true, .. } => 1.into(),
            _ => to_fill.minimum(keys.floor_div(SHORTEST_PART)).minimum(MOST_PARTS).maximum(1),
        };
        Self { value, count, queries: heads * queries, keys: keys.clone(), width: width.clone() }
    }

    pub fn is_cut(&self) -> Size {
        self.count.exceeds(1)
    }

    pub fn bytes(&self) -> Size {
        self.is_cut() * &self.count * &self.queries * (&self.width + 2) * size_of::<f32>() as i64
    }

    /// The keys of a part, which has whole tiles of `step`.
    pub fn range<'b>(&self, cx: &Emitter<'b>, part: Val<'b>, step: i64) -> (Val<'b>, Val<'b>) {
        if self.count == 1 {
            return (cx.b.index(0), cx.size(&self.keys));
        }
        let span = cx.size(&(self.keys.ceil_div(step).ceil_div(&self.count) * step));
        (part * span, ((part + 1) * span).min(cx.size(&self.keys)))
    }

    /// A part's sums, laid out as the result is.
    pub fn sums<'b>(&self, cx: &Emitter<'b>, part: Val<'b>) -> Pointer<'b> {
        cx.panels(Scalar::F32).at(part * cx.size(&(&self.queries * &self.width)))
    }

    /// A query's peak in a part, and after it the total.
    pub fn state<'b>(&self, cx: &Emitter<'b>, part: Val<'b>, query: Val<'b>) -> Pointer<'b> {
        let states = self.sums(cx, cx.size(&self.count));
        states.at((part * cx.size(&self.queries) + query) * 2)
    }

    pub fn merge(
        &self,
        task: Task,
        softmax: impl for<'b> Fn(&Emitter<'b>) -> Softmax<'b>,
    ) -> Stage {
        let count = &self.queries * &self.width;
        let lanes = lanes_dividing(&self.width, full_lanes(task.body, &count));
        let stage = task.gpu_stage(Skeleton::Merge, THREADS, lanes, |cx| {
            elementwise(cx, &count, 1, |point, offset, is_wanted| {
                let result = self.merged(cx, softmax(cx), cx.first_of(offset), is_wanted);
                point.give(self.value, scalar::round(result, cx.body.ty(self.value).dtype));
            })
        });
        stage.only_if(&self.is_cut())
    }

    fn merged<'b>(
        &self,
        cx: &Emitter<'b>,
        softmax: Softmax<'b>,
        offset: Val<'b>,
        is_wanted: Val<'b>,
    ) -> Val<'b> {
        let float = |number| cx.b.float(Scalar::F32, number);
        let query = offset.unsigned_div(cx.size(&self.width));
        let peak = cx.b.variable(float(f64::NEG_INFINITY));
        let total = cx.b.variable(float(0.0));
        let sums = cx.b.variable(float(0.0).splat(cx.lanes));
        cx.b.repeat(0, cx.size(&self.count), TOGETHER, |first| {
            let load = |step: i64| {
                let part = first + step;
                let exists = is_wanted & part.lt(cx.size(&self.count));
                let state = self.state(cx, part, query).load_masked(2, Some(exists));
                let sums = self.sums(cx, part).at(offset).load_masked(cx.lanes, Some(exists));
                (exists.select(state.lane(0), f64::NEG_INFINITY), state.lane(1), sums)
            };
            let parts = (0..TOGETHER).map(load).collect_vec();
            let old = peak.get();
            let new = parts.iter().map(|part| part.0).fold(old, Val::greatest_number);
            peak.set(new);
            total.set(total.get() * softmax.decay(old, new));
            sums.set(sums.get() * softmax.decay(old, new));
            for (own_peak, own_total, own_sums) in parts {
                let decay = softmax.decay(own_peak, new);
                total.set(total.get() + own_total * decay);
                sums.set(sums.get() + own_sums * decay);
            }
        });
        sums.get() * softmax.normaliser(total.get(), cx.size(&self.keys))
    }
}
