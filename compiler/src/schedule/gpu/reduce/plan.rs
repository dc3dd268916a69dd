//! How the rows are shared out among threads.

use itertools::chain;
use opweld_ir::kernel::WARP;
use opweld_ir::{Graph, Size, Value};

use super::quantize::Quantizer;
use super::ragged::SECTOR_BYTES;
use super::stash::{STASH_BYTES, reduced_operands};
use super::sums::most_shared_turns;
use crate::cost::estimate;
use crate::fuse::{Frame, Role};
use crate::rows::Rows;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::team::power_of_two;
use crate::schedule::gpu::variants::at_most;
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing, streams};
use crate::schedule::passes::{is_reduction, reduction_passes};
use crate::schedule::{Skeleton, Task, scalar};

/// So many vectors for each thread keep the memory bus busy.
pub(super) const IN_FLIGHT: i64 = 4;

/// So many neighbouring threads take a whole line of the cache with their vectors.
pub(super) const NEIGHBOURS: i64 = 8;

/// The registers that a thread can spare for its part of a row, and the most vectors in that.
const HELD_REGISTERS: i64 = 128;
const MOST_HELD: i64 = 16;

#[derive(Clone)]
pub(super) struct Plan {
    pub threads: i64,
    pub lanes: i64,
    /// Whether each lane has a row of its own.
    pub is_across: bool,
    /// Whether neighbouring threads have different rows.
    pub is_interleaved: bool,
    /// A team has this many threads, rounded up to a power of two, or else the most.
    pub members: Size,
    pub most_members: i64,
    /// The elements in a sector, if the rows are [ragged](super::ragged).
    pub sector: Option<i64>,
    /// How many vectors each member has, if there is room on chip for each: for itself, or its sums.
    pub turns: Option<i64>,
    /// How many vectors each member keeps in registers, and how many more in shared memory.
    pub held: i64,
    pub stashed: i64,
}

impl Plan {
    pub fn skeleton(&self) -> Skeleton {
        if self.is_interleaved { Skeleton::Column } else { Skeleton::Row }
    }
}

/// What all the variants of a launch have in common.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub full_lanes: i64,
    is_across: bool,
    shifts_rows: bool,
}

impl Shape {
    pub fn of(task: Task, frame: &Frame) -> Self {
        let (body, rows) = (task.body, &frame.rows);
        let is_column = rows.run == 1 && !rows.are_contiguous();
        // Through a view, the rows may lie the other way in memory.
        let scattering = |is_across: bool| {
            task.scattering(|cx| {
                let row = [
                    cx.any_run(&rows.outer, is_across && rows.inner == 1),
                    cx.any_run(&rows.inner, is_across),
                ];
                let place = [
                    cx.any_run(&rows.runs, !is_across && rows.run == 1),
                    cx.any_run(&rows.run, !is_across),
                ];
                let mut point = cx.point(None);
                for reduction in body.values().filter(|&value| is_reduction(body, value)) {
                    point.at_offset(
                        body.node(reduction).args[0],
                        &super::row::offset(rows, &row, &place),
                    );
                    point.give(
                        reduction,
                        cx.b.integer(scalar::held_as(body.ty(reduction).dtype), 0),
                    );
                }
            })
        };
        let is_summary = frame.roles.iter().all(|&role| role == Role::Statistic);
        let may_turn = is_summary && (is_column || rows.are_contiguous());
        let is_turned = may_turn && scattering(!is_column) < scattering(is_column);
        Self {
            full_lanes: full_lanes(body, &rows.elements()),
            is_across: is_column != is_turned,
            shifts_rows: task.leeway.shifts_rows,
        }
    }

    /// The axis that the lanes lie along.
    pub fn axis<'r>(&self, rows: &'r Rows) -> &'r Size {
        match self.is_across {
            true if rows.inner == 1 => &rows.outer,
            true => &rows.inner,
            false => &rows.run,
        }
    }

    /// The elements in a sector, if the rows are better taken as ragged than with fewer lanes.
    fn sector(&self, body: &Graph, frame: &Frame) -> Option<i64> {
        let rows = &frame.rows;
        let sector = (SECTOR_BYTES / streams(body, &rows.elements()).min()?).min(WARP / 2);
        // A block of codes has to stay with one thread.
        let can_shift = self.shifts_rows && !frame.roles.contains(&Role::Quantized);
        let pays = lanes_dividing(&rows.run, self.full_lanes) < self.full_lanes
            && rows.run.as_constant().is_none_or(|len| len >= 4 * sector);
        (rows.are_contiguous() && !self.is_across && can_shift && pays).then_some(sector)
    }

    /// A plan with about so many vectors for each thread, and the vectors in a row.
    fn plan(&self, body: &Graph, frame: &Frame, each: i64) -> (Plan, Size) {
        let rows = &frame.rows;
        let (sector, is_across) = (self.sector(body, frame), self.is_across);
        let lanes = match sector {
            Some(_) => self.full_lanes,
            None => lanes_dividing(self.axis(rows), self.full_lanes),
        };
        let vectors = if is_across { rows.len() } else { rows.len().floor_div(lanes) };
        let is_interleaved =
            is_across || rows.run != 1 && rows.are_columns() && estimate(&rows.run) <= lanes as f64;
        let (members, most_members) = match is_interleaved {
            true => {
                let side_by_side = rows
                    .count()
                    .as_constant()
                    .map(|count| count / if is_across { lanes } else { 1 });
                let neighbours =
                    power_of_two(&side_by_side.unwrap_or(NEIGHBOURS).into(), NEIGHBOURS);
                (vectors.ceil_div(each), THREADS / neighbours.as_constant().unwrap_or(NEIGHBOURS))
            }
            false => (vectors.ceil_div(each).maximum(vectors.minimum(NEIGHBOURS)), THREADS),
        };
        // A team has members for both edges of a ragged row, and stores its sums in pairs.
        let has_sums = frame.roles.contains(&Role::Blocks);
        let members = members.maximum(sector.map_or(2 * i64::from(has_sums), |sector| 2 * sector));
        // It has room for a whole block of whatever is quantised.
        let along = Quantizer::all(body, frame).into_iter().filter(|own| own.band.is_none());
        let members = along.fold(members, |members, own| {
            members.maximum(
                own.blocks.len
                    / if own.spans(&rows.run) { lanes } else { lanes_dividing(&own.len, lanes) },
            )
        });
        // Smaller blocks wait less at their barriers.
        let is_small = !is_interleaved && at_most(&members, THREADS / 2) == 1;
        let threads = if is_small { THREADS / 2 } else { THREADS };
        let most_members = most_members.min(threads);
        let (turns, held, stashed) = (None, 0, 0);
        let plan = Plan {
            threads,
            lanes,
            is_across,
            is_interleaved,
            members,
            most_members,
            sector,
            turns,
            held,
            stashed,
        };
        (plan, vectors)
    }

    /// Each with the condition that the rows fit it, the best first. The last serves any.
    pub fn plans(&self, body: &Graph, frame: &Frame) -> Vec<(Plan, Size)> {
        let writes =
            frame.roles.iter().any(|role| matches!(role, Role::Elements | Role::Quantized));
        let passes = reduction_passes(body, |_| true).len() + usize::from(writes);
        let keeps = passes > 1 || frame.roles.contains(&Role::Blocks);
        let beyond = self.for_long_rows(frame);
        let (held, long) = match keeps {
            true => (self.held(body, frame), beyond.long(body, frame)),
            false => (None, Vec::new()),
        };
        chain!(held, long, [(beyond.streamed(body, frame), 1.into())]).collect()
    }

    /// Those that are worth their code for the sizes that the aligned variants leave.
    pub fn unaligned_plans(&self, body: &Graph, frame: &Frame) -> Vec<(Plan, Size)> {
        let beyond = self.for_long_rows(frame);
        if beyond.sector(body, frame).is_some() {
            return self.plans(body, frame);
        }
        // With sums in memory, a whole block would take each row, however short.
        let held = self.held(body, frame).filter(|_| frame.roles.contains(&Role::Blocks));
        chain!(held, [(beyond.streamed(body, frame), 1.into())]).collect()
    }

    /// For the [parts](super::parts) of a few long rows, whose teams have the most members.
    pub fn for_parts(self, body: &Graph, frame: &Frame) -> Plan {
        Self { shifts_rows: false, ..self }.streamed(body, frame)
    }

    /// Shared memory has no room for their sums, so each column must stay with one thread.
    fn for_long_rows(self, frame: &Frame) -> Self {
        Self { shifts_rows: self.shifts_rows && !frame.roles.contains(&Role::Blocks), ..self }
    }

    fn streamed(&self, body: &Graph, frame: &Frame) -> Plan {
        let (plan, _) = self.plan(body, frame, IN_FLIGHT);
        // Sums in memory must have one owner.
        let members =
            if frame.roles.contains(&Role::Blocks) { plan.threads.into() } else { plan.members };
        Plan { members, ..plan }
    }

    /// A plan that holds the rows in registers, and the condition that they fit.
    fn held(&self, body: &Graph, frame: &Frame) -> Option<(Plan, Size)> {
        let (Load { operands, sums, words }, (Plan { lanes, sector, .. }, _)) =
            (Load::of(body, frame), self.plan(body, frame, IN_FLIGHT));
        // The sums of ragged rows are in shared memory, and their places take the registers of one.
        let (sums, room) = match sector {
            Some(_) if sums > 0 => (1, most_shared_turns(body, frame, lanes)?),
            _ => (sums, MOST_HELD),
        };
        // Each operand and each sum is live throughout, and so is about one value between them.
        let live = operands + sums + 1;
        let most = (HELD_REGISTERS / (live * words * lanes)).clamp(1, room.min(MOST_HELD));
        let holding = |each, plan| Plan { turns: Some(each), held: each, ..plan };

        let (plan, vectors) = self.plan(body, frame, IN_FLIGHT.min(most));
        let members = power_of_two(&plan.members, plan.most_members);
        match vectors.ceil_div(members).as_constant() {
            Some(each) => (each <= most).then(|| (holding(each, plan), 1.into())),
            None if plan.is_interleaved => None,
            None => {
                // Short rows pay for all the vectors too, so there are fewer, and fewer still for
                // the rarer rows that are unaligned. A loop over rows also keeps the place of each.
                let most = (HELD_REGISTERS / ((live + sums.min(1)) * words * lanes)).clamp(1, most);
                let affordable = if sector.is_none() && lanes == self.full_lanes {
                    2 * MOST_HELD / lanes
                } else {
                    IN_FLIGHT
                };
                let each = 1 << most.min(affordable).ilog2();
                let (plan, vectors) = self.plan(body, frame, each);
                let fits = at_most(&vectors, each * plan.most_members);
                Some((holding(each, plan), fits))
            }
        }
    }

    /// Plans for rows that are too long for that: a block takes each, and [stashes](super::stash) it.
    fn long(&self, body: &Graph, frame: &Frame) -> Vec<(Plan, Size)> {
        let (Load { operands, sums, words }, (plan, vectors)) =
            (Load::of(body, frame), self.plan(body, frame, IN_FLIGHT));
        let kept = reduced_operands(body, &frame.rows).into_iter();
        let bytes: usize =
            kept.map(|position| body.ty(body.inputs()[position]).dtype.bytes()).sum();
        let room = STASH_BYTES.checked_div(bytes as i64 * plan.lanes * THREADS).unwrap_or(0);
        let passes = reduction_passes(body, |value| {
            Rows::of(body, body.node(value)).as_ref() == Some(&frame.rows)
        });
        if plan.is_interleaved || passes.is_empty() || room == 0 {
            return Vec::new();
        }
        let (threads, members, most_members) = (THREADS, THREADS.into(), THREADS);
        let plan = Plan { threads, members, most_members, stashed: room, ..plan };
        let spare = HELD_REGISTERS / (words * plan.lanes);
        let Some(turns) = vectors.ceil_div(THREADS).as_constant() else {
            // A vector's place in each operand takes about as many registers as a sum.
            let turns = if sums > 0 { (spare / (sums + operands.max(2))).min(room) } else { 0 };
            let summing = Plan { turns: Some(turns), stashed: turns, ..plan.clone() };
            let summing = (turns > 0).then(|| (summing, at_most(&vectors, turns * THREADS)));
            return chain!(summing, [(plan, 1.into())]).collect();
        };

        let rest = (turns - room).max(0);
        let plan = Plan { stashed: turns - rest, ..plan };
        // Registers and shared memory keep other blocks out, so they are taken only for a good gain.
        let plan = if sums > 0 && turns * sums <= spare {
            Some(Plan { turns: Some(turns), ..plan })
        } else if sums == 0 && rest * operands <= spare {
            Some(Plan { held: rest, ..plan })
        } else {
            (turns <= 4 * room).then_some(plan)
        };
        Vec::from_iter(plan.map(|plan| (plan, 1.into())))
    }
}

/// What takes registers for each element of a row: large operands and sums, of so many words each.
struct Load {
    operands: i64,
    sums: i64,
    words: i64,
}

impl Load {
    fn of(body: &Graph, frame: &Frame) -> Self {
        let elements = frame.rows.elements();
        let is_large =
            |&&input: &&Value| 2.0 * estimate(&body.ty(input).count()) >= estimate(&elements);
        Self {
            operands: body.inputs().iter().filter(is_large).count().max(1) as i64,
            sums: frame.results(body, Role::Blocks).count() as i64,
            words: streams(body, &elements).max().unwrap_or(0).max(4) / 4,
        }
    }
}
