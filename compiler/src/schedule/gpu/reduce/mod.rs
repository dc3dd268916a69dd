//! The row and column skeletons: a team of threads takes each row through its reductions.
//!
//! A row that fits is read once and held in the team's registers. Any other is read again for each
//! pass. For rows, the members of a team are neighbours. For columns, the teams are.

mod plan;
mod row;
mod sums;

use itertools::Itertools;
use opweld_ir::Size;

use super::team::{Team, power_of_two};
use super::variants::{Aligned, Variants, at_most};
use crate::fuse::{Frame, Role};
use crate::rows::Rows;
use crate::schedule::emitter::Emitter;
use crate::schedule::{PanelSource, Schedule, Skeleton, Stage, Task};
use plan::{Plan, Shape};
use row::Row;
use sums::{LONGEST_HELD_SUM, Sums};

pub(super) fn schedule(task: Task, frame: &Frame) -> Schedule {
    let shape = Shape::of(task, frame);
    let aligned = Aligned::of(task.body, &[(shape.axis(&frame.rows), shape.full_lanes)]);
    let Rows { outer, runs, inner, run } = &frame.rows;
    let [outer, runs, inner, run] = [outer, runs, inner, run].map(|size| aligned.size(size));
    let aligned_frame = Frame { rows: Rows { outer, runs, inner, run }, ..frame.clone() };
    let sums = frame.block_sums(task.body).collect_vec();

    let (mut variants, mut is_streamed) = (Variants::new(), Size::default());
    // Sums over blocks are known by how their sizes are spelled, which must have survived.
    if aligned_frame.block_sums(aligned.task(task).body).count() == sums.len() {
        let (task, frame) = (aligned.task(task), &aligned_frame);
        if let Some((plan, fits)) = shape.held(task.body, frame) {
            let is_short =
                sums.first().map_or(1.into(), |(_, sum)| at_most(&sum.height, LONGEST_HELD_SUM));
            variants.add(aligned.condition.minimum(fits).minimum(is_short), || {
                stage(task, frame, &plan)
            });
        }
        is_streamed =
            variants.add(aligned.condition.clone(), || stage(task, frame, &shape.streamed(frame)));
    }
    is_streamed =
        is_streamed + variants.add(1.into(), || stage(task, frame, &shape.streamed(frame)));

    let totals = sums.first().filter(|_| is_streamed != 0).map(|(_, sum)| {
        PanelSource::Temporary(
            is_streamed * &sum.blocks * &frame.rows.run * (sums.len() * size_of::<f64>()) as i64,
        )
    });
    Schedule { panels: totals, ..variants.into() }
}

fn stage(task: Task, frame: &Frame, plan: &Plan) -> Stage {
    let skeleton = if plan.is_interleaved { Skeleton::Column } else { Skeleton::Row };
    task.gpu_stage(skeleton, plan.threads, plan.lanes, |cx| {
        let (team, teams) = teams(cx, plan);
        let rows =
            if plan.is_across { cx.vectors(&frame.rows.count()) } else { frame.rows.count() };
        let row = |number, end| Row::new(cx, frame, plan, team, number, number.lt(end));
        if !frame.roles.contains(&Role::Blocks) {
            row(cx.tile() * teams.size(cx) + teams.member(cx), cx.size(&rows)).compute(None);
            return (rows * power_of_two(&plan.members, plan.most_members)).ceil_div(plan.threads);
        }
        let sums = Sums::new(cx, frame, plan, team);
        let (first, end) = sums.rows;
        cx.b.repeat(first, end, teams.size(cx), |start| {
            row(start + teams.member(cx), end).compute(Some((&sums, start)))
        });
        sums.finish(teams)
    })
}

/// This thread's team, and the threads that have its place in each team.
fn teams<'b>(cx: &Emitter<'b>, plan: &Plan) -> (Team<'b>, Team<'b>) {
    let (bits, all) =
        (cx.exponent(&plan.members, plan.most_members), cx.b.index(plan.threads.ilog2().into()));
    let cut = |bit| (Team { low: cx.b.index(0), high: bit }, Team { low: bit, high: all });
    match plan.is_interleaved {
        true => (cut(all - bits).1, cut(all - bits).0),
        false => cut(bits),
    }
}
