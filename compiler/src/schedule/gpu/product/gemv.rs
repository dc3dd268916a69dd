//! One row times a matrix that has to be decoded. Each element is used once, so it goes from memory
//! to the sum with no tile between.
//!
//! ```text
//! for each matrix, part of the sum, and few columns, a warp's worth of threads:
//!     for each of the thread's rounds along the inner axis: decode, and add the products
//!     combine across those threads; run the epilogue, or store the part's sums
//! ```

use itertools::Itertools;
use opweld_ir::DType;
use opweld_ir::kernel::{Scalar, WARP};

use super::contraction::Product;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::team::Team;
use crate::schedule::gpu::vectors::{MOST_LANES, lanes_dividing};
use crate::schedule::{Skeleton, Stage, Task};

/// The vectors of the matrix that a thread reads at a time: of so many columns, or so many rows.
const TOGETHER: i64 = 4;

/// A warp's worth of threads shares each sum. They are neighbours if the matrix lies along the depth.
pub(super) fn stage(task: Task, product: &Product) -> Stage {
    let Product { left, right, batch, k, n, parts, .. } = product;
    let is_along_depth = right.lies_along_depth(task);
    let lanes = lanes_dividing(if is_along_depth { k } else { n }, MOST_LANES);
    // The columns of a thread, and its entries of the depth in each round.
    let (width, depth) = if is_along_depth { (TOGETHER, lanes) } else { (lanes, TOGETHER) };
    let blocks = n.ceil_div(width * THREADS / WARP);

    task.gpu_stage(Skeleton::Contraction, THREADS, lanes, |cx| {
        let (team, teams) = Team::of(cx, THREADS, cx.b.index(WARP.ilog2().into()), !is_along_depth);
        let (layer, block) = cx.split(cx.tile(), &(batch * parts), &blocks);
        let (matrix, part) = cx.split(layer, batch, parts);
        let matrix = &cx.uniform(matrix, batch);
        let own = block * (THREADS / WARP) + teams.member(cx);
        let column = |number: i64| {
            if is_along_depth {
                (cx.uniform(own * width + number, n), (own * width + number).lt(cx.size(n)))
            } else {
                (cx.vector(own, n), (own * width).lt(cx.size(n)))
            }
        };
        let columns = (0..if is_along_depth { TOGETHER } else { 1 }).map(column).collect_vec();
        let sums = columns
            .iter()
            .map(|_| cx.b.variable(cx.b.float(Scalar::F32, 0.0).splat(cx.lanes)))
            .collect_vec();

        let span = cx.size(&k.ceil_div(depth).ceil_div(parts));
        let end = ((part + 1) * span).min(cx.size(&k.ceil_div(depth)));
        cx.b.repeat(part * span + team.member(cx), end, WARP, |round| {
            let entry = |number: i64| {
                if is_along_depth {
                    (cx.vector(round, k), cx.b.index(0).eq(0))
                } else {
                    (cx.uniform(round * depth + number, k), (round * depth + number).lt(cx.size(k)))
                }
            };
            for (entry, exists) in (0..if is_along_depth { 1 } else { TOGETHER }).map(entry) {
                let factor = cx
                    .point_if(exists)
                    .broadcast_at(left.value, &left.index(cx, matrix, &0.into(), &entry));
                for ((column, is_wanted), sum) in columns.iter().zip(&sums) {
                    let other = cx
                        .point_if(exists & *is_wanted)
                        .broadcast_at(right.value, &right.index(cx, matrix, column, &entry));
                    let before = sum.get();
                    sum.set(exists.select(factor.mul_add(other, before), before));
                }
            }
        });
        let finished = columns.iter().zip(&sums).map(|((column, is_wanted), sum)| {
            let own = if is_along_depth { sum.get().fold_lanes(|a, b| a + b) } else { sum.get() };
            let total = team.combine(cx, THREADS, (own, DType::F32), |a, b| a + b);
            (total, matrix * n + column, *is_wanted & team.member(cx).eq(0))
        });
        product.finish(cx, part, finished.collect());
        batch * parts * blocks
    })
}
