//! A few long rows, each cut into parts for blocks of their own.
//!
//! Blocks cannot wait for each other, so every pass over the rows is a launch:
//!
//! ```text
//! for each pass of reductions, a launch:
//!     for each part of each row, in parallel:
//!         merge what the earlier launches left of the row; reduce the part; leave that
//! a last launch:
//!     for each part of each row, in parallel:
//!         merge what all of them left of the row; store the part's results
//! ```

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Scalar, Val};
use opweld_ir::{Size, Value};

use super::plan::{IN_FLIGHT, Plan, Shape};
use super::row::{Row, store};
use crate::fuse::{Frame, Role};
use crate::schedule::emit::passes::reduction_passes;
use crate::schedule::emit::reduction::Reducer;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::WANTED_BLOCKS;
use crate::schedule::gpu::team::Team;
use crate::schedule::{Skeleton, Stage, Task};

/// A block is through so many elements in about the time of the further launches. It is also the
/// longest row that a block can hold, and so read only once.
const MOST_FOR_ONE_BLOCK: i64 = 1 << 16;

/// With more blocks than this, over half of an H100's multiprocessors are busy as it is.
const FEW_BLOCKS: i64 = WANTED_BLOCKS / 4;

/// Every block merges all the parts of its rows, so they must stay few.
const MOST_PARTS: i64 = 512;

pub(super) struct Parts<'a> {
    frame: &'a Frame,
    plan: Plan,
    passes: Vec<Vec<Value>>,
    /// The teams that the rows need, the blocks that those make, and the vectors in a row.
    teams: Size,
    blocks: Size,
    vectors: Size,
    /// Of each row.
    count: Size,
    /// That the rows are few and long.
    pub condition: Size,
}

impl<'a> Parts<'a> {
    /// `None` if no call can need them, or if the kernel does more than reduce rows and store them.
    pub fn of(task: Task, frame: &'a Frame, shape: &Shape) -> Option<Self> {
        let is_plain = |role: &Role| matches!(role, Role::Elements | Role::Statistic);
        let passes = reduction_passes(task.body, |_| true);
        if passes.is_empty() || !frame.roles.iter().all(is_plain) {
            return None;
        }
        let plan = shape.for_parts(task.body, frame);
        let (rows_in_team, vectors) = if plan.is_across {
            (plan.lanes, frame.rows.len())
        } else {
            (1, frame.rows.len().floor_div(plan.lanes))
        };
        let teams_in_block = plan.threads / plan.most_members;
        let teams = frame.rows.count().floor_div(rows_in_team);
        let blocks = teams.ceil_div(teams_in_block);
        let is_long =
            frame.rows.len().exceeds(MOST_FOR_ONE_BLOCK / (teams_in_block * rows_in_team));
        let condition = is_long.minimum(blocks.at_most(FEW_BLOCKS));
        if is_long == 0 || condition == 0 {
            return None;
        }
        // With several blocks on each multiprocessor, even scalar loads fill the memory bus.
        let to_fill = Size::from(4 * WANTED_BLOCKS).floor_div(&blocks);
        let most = vectors.floor_div(2 * IN_FLIGHT * plan.most_members).minimum(MOST_PARTS);
        let count = to_fill.minimum(most).maximum(1);
        Some(Self { frame, plan, passes, teams, blocks, vectors, count, condition })
    }

    /// Each reduction has a word for each part of each row.
    pub fn bytes(&self) -> Size {
        let reductions = self.passes.iter().flatten().count() as i64;
        &self.condition * self.words() * reductions * size_of::<u64>() as i64
    }

    fn words(&self) -> Size {
        &self.count * self.frame.rows.count()
    }

    pub fn partial_stages(&self, task: Task) -> Vec<Stage> {
        let stage = |(pass, reductions): (usize, &Vec<Value>)| {
            self.stage(task, Skeleton::Partial, &self.count, pass, |mut row, part| {
                let is_leader = row.exists & row.team.member(row.cx).eq(0);
                for (&value, total) in reductions.iter().zip(row.totals(reductions)) {
                    let stored = scalar::encode(total, row.cx.body.ty(value).dtype.widened());
                    self.place(&row, value, part).store_masked(stored, Some(is_leader));
                }
            })
        };
        self.passes.iter().enumerate().map(stage).map(|own| own.only_if(&self.condition)).collect()
    }

    pub fn last_stage(&self, task: Task) -> Stage {
        let results = |role| self.frame.results(task.body, role).map(|(position, _)| position);
        let elements = results(Role::Elements).collect_vec();
        let parts = if elements.is_empty() { &1.into() } else { &self.count };
        self.stage(task, self.plan.skeleton(), parts, self.passes.len(), |mut row, part| {
            if !elements.is_empty() {
                row.sweep(|slots| store(slots, &elements));
            }
            row.exists = row.exists & part.eq(0);
            row.store_statistics(results(Role::Statistic));
        })
    }

    /// `work` gets one of so many `parts` of a row, which knows the results of the `earlier` passes.
    fn stage(
        &self,
        task: Task,
        skeleton: Skeleton,
        parts: &Size,
        earlier: usize,
        work: impl for<'e, 'b> FnOnce(Row<'e, 'b>, Val<'b>),
    ) -> Stage {
        let plan = &self.plan;
        task.gpu_stage(skeleton, plan.threads, plan.lanes, |cx| {
            let bits = cx.b.index(plan.most_members.ilog2().into());
            let (team, teams) = Team::of(cx, plan.threads, bits, plan.is_interleaved);
            let (block, part) = cx.split(cx.tile(), &self.blocks, parts);
            let number = block * teams.size(cx) + teams.member(cx);
            let exists = number.lt(cx.size(&self.teams));
            let single = &cx.with_lanes(1);
            let mut row =
                Row::new([cx, single], plan, team, self.frame.rows.clone(), (number, exists));

            // In whole turns of the team, so that its accesses stay aligned.
            let span = self.vectors.ceil_div(parts).ceil_div(plan.most_members) * plan.most_members;
            let start = part * cx.size(&span);
            row.part = Some((start, (start + cx.size(&span)).min(cx.size(&self.vectors))));
            for &value in self.passes[..earlier].iter().flatten() {
                let result = self.merged(&row, value);
                row.give(value, result);
            }
            work(row, part);
            &self.blocks * parts
        })
    }

    fn merged<'b>(&self, row: &Row<'_, 'b>, reduction: Value) -> Val<'b> {
        let Row { cx, team, exists, .. } = *row;
        let reducer = Reducer::of(cx, reduction);
        let dtype = reducer.dtype.widened();
        let lanes = if self.plan.is_across { cx.lanes } else { 1 };
        let total = cx.b.variable(reducer.identity.splat(lanes));
        cx.b.repeat(team.member(cx), cx.size(&self.count), team.size(cx), |part| {
            let stored = self.place(row, reduction, part).load_masked(lanes, Some(exists));
            total.set(reducer.combine(total.get(), scalar::decode(stored, dtype)));
        });
        let combine = |a, b| reducer.combine(a, b);
        reducer.finish(team.combine(cx, self.plan.threads, (total.get(), dtype), combine))
    }

    /// Where a reduction of a part of this row is left.
    fn place<'b>(&self, row: &Row<'_, 'b>, reduction: Value, part: Val<'b>) -> Pointer<'b> {
        let cx = row.cx;
        let before = self.passes.iter().flatten().take_while(|&&other| other != reduction).count();
        let own = cx.panels(Scalar::I64).at(cx.size(&self.words()) * before as i64);
        let stored = scalar::stored_as(cx.body.ty(reduction).dtype.widened());
        own.cast(stored).at(part * cx.size(&row.rows.count()) + cx.first_of(&row.number()))
    }
}
