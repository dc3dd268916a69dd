//! The row and column skeletons: a team of threads takes each row through its reductions.
//!
//! A row is read once, and held in the team's registers and then in shared memory. What fits in
//! neither is read again for each pass. For rows, the members of a team are neighbours. For columns,
//! the teams are. A few long rows are cut into [`parts`].
//!
//! ```text
//! for each row and member of its team, in parallel:
//!     for each pass of reductions:
//!         for each of the member's vectors: accumulate
//!         combine across the team, by shuffles and then shared memory
//!     for each of the member's vectors: compute and store the results
//! ```
//!
//! With sums across the rows, a block loops over its rows, and stores the [`sums`] at the end.

mod parts;
mod passes;
mod plan;
mod quantize;
mod ragged;
mod row;
mod stash;
mod storage;
mod sums;

use itertools::Itertools;
use opweld_ir::Size;

use super::THREADS;
use super::team::{Team, power_of_two};
use super::variants::{Aligned, Variants};
use super::vectors::lanes_dividing;
use crate::fuse::{Frame, Role};
use crate::passes::split::LONGEST_HELD_SUM;
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task};
use parts::Parts;
use plan::{Plan, Shape};
use quantize::{Quantizer, handed_bytes};
use row::Row;
use storage::Guarded;
use sums::Sums;

pub(super) fn schedule(task: Task, frame: &Frame) -> Schedule {
    let shape = Shape::of(task, frame);
    let aligned = Aligned::of(task.body, &[(shape.axis(&frame.rows), shape.full_lanes)]);
    let bands =
        Quantizer::all(task.body, frame).into_iter().filter(|own| own.band.is_some()).count();
    if bands == 0 {
        return along_rows(task, frame, &shape, &aligned);
    }
    let handed = handed_bytes(task.body, frame);
    let is_all = frame.bands(task.body).count() == frame.roles.len();
    let mut stages = if is_all && handed == 0 {
        Vec::new()
    } else {
        along_rows(task, frame, &shape, &aligned).stages
    };
    for number in 0..bands {
        let mut variants = Variants::new();
        variants.add(aligned.condition.clone(), || {
            across_band(aligned.task(task), &aligned.frame(frame), &shape, number)
        });
        variants.add(1.into(), || across_band(task, frame, &shape, number));
        stages.extend(Schedule::from(variants).stages);
    }
    Schedule { stages, panels: Some(PanelSource::Temporary(handed)) }
}

/// The launch for one of the tensors that are quantised across the rows.
fn across_band(task: Task, frame: &Frame, shape: &Shape, number: usize) -> Stage {
    let all = Quantizer::all(task.body, frame);
    let (quantizer, band) = all
        .iter()
        .filter_map(|own| Some((own, own.band.as_ref()?)))
        .nth(number)
        .expect("they were counted");
    let lanes = lanes_dividing(&frame.rows.run, shape.full_lanes.min(4));
    task.gpu_stage(Skeleton::Column, THREADS, lanes, |cx| quantizer.across(cx, band, frame))
}

fn along_rows(task: Task, frame: &Frame, shape: &Shape, aligned: &Aligned) -> Schedule {
    let aligned_frame = aligned.frame(frame);
    let sums = frame.block_sums(task.body).collect_vec();

    let mut variants = Variants::new();
    let parts = Parts::of(task, frame, shape);
    if let Some(parts) = &parts {
        variants.add(parts.condition.clone(), || parts.last_stage(task));
    }
    let mut is_streamed = Size::default();
    let is_short = sums.first().map_or(1.into(), |(_, sum)| sum.height.at_most(LONGEST_HELD_SUM));
    let mut add = |task: Task, frame: &Frame, condition: &Size, plans: Vec<Guarded>| {
        for (plan, fits) in plans {
            let fits = condition.minimum(fits);
            let build = || stage(task, frame, &plan);
            match plan.turns {
                Some(_) => _ = variants.add(fits.minimum(&is_short), build),
                None => is_streamed = &is_streamed + variants.add(fits, build),
            }
        }
    };
    // Sums over blocks are known by how their sizes are spelled, which must have survived.
    if aligned_frame.block_sums(aligned.task(task).body).count() == sums.len() {
        let task = aligned.task(task);
        let frame = &aligned_frame;
        add(task, frame, &aligned.condition, shape.plans(task.body, frame));
    }
    add(task, frame, &1.into(), shape.unaligned_plans(task.body, frame));

    if let Some(parts) = parts {
        let mut stages = parts.partial_stages(task);
        stages.extend(Schedule::from(variants).stages);
        let panels = Some(PanelSource::Temporary(parts.bytes()));
        return Schedule { stages, panels };
    }
    let totals = sums.first().filter(|_| is_streamed != 0).map(|(_, sum)| {
        PanelSource::Temporary(
            is_streamed * &sum.blocks * &frame.rows.run * (sums.len() * size_of::<f64>()) as i64,
        )
    });
    Schedule { panels: totals, ..variants.into() }
}

fn stage(task: Task, frame: &Frame, plan: &Plan) -> Stage {
    let mut stage = task.gpu_stage(plan.skeleton(), plan.threads, plan.lanes, |cx| {
        let bits = cx.exponent(&plan.members, plan.most_members);
        let (team, teams) = Team::of(cx, plan.threads, bits, plan.is_interleaved);
        let rows =
            if plan.is_across { cx.vectors(&frame.rows.count()) } else { frame.rows.count() };
        let single = &cx.with_lanes(1);
        let row = |number, end| {
            Row::new([cx, single], plan, team, frame.rows.clone(), (number, number.lt(end)))
        };
        if !frame.roles.contains(&Role::Blocks) {
            row(cx.tile() * teams.size(cx) + teams.member(cx), cx.size(&rows)).compute(frame, None);
            return (rows * power_of_two(&plan.members, plan.most_members)).ceil_div(plan.threads);
        }
        let sums = Sums::new(cx, frame, plan, [team, teams]);
        let (first, end) = sums.rows;
        cx.b.repeat(first, end, teams.size(cx), |start| {
            row(start + teams.member(cx), end).compute(frame, Some((&sums, start)))
        });
        sums.finish()
    });
    if let Some(block) = &mut stage.kernel.block {
        block.resident = plan.resident_blocks;
    }
    stage
}
