//! How the rows are shared out among threads.

use itertools::chain;
use opweld_ir::kernel::WARP;
use opweld_ir::{Graph, Size, Value};

use super::quantize::Quantizer;
use super::ragged::SECTOR_BYTES;
use super::stash::{reduced_operands, stash_bytes};
use super::sums::most_shared_turns;
use crate::analysis::rows::Rows;
use crate::fuse::{Frame, Role};
use crate::schedule::emit::passes::{is_reduction, reduction_passes};
use crate::schedule::emit::scalar;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::team::power_of_two;
use crate::schedule::gpu::variants::at_most;
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing, streams};
use crate::schedule::{Skeleton, Task};

/// So many vectors for each thread keep the memory bus busy.
pub(super) const IN_FLIGHT: i64 = 4;

/// So many neighbouring threads take a whole line of the cache with their vectors.
pub(super) const NEIGHBOURS: i64 = 8;

/// The registers that a thread can spare for its part of a row, and the most vectors in that.
const HELD_REGISTERS: i64 = 128;
const MOST_HELD: i64 = 16;

/// The same for a [lean](Shape::is_lean) kernel, and for its sums. A thread then has 128 registers in
/// all, and these are the most that ptxas fits in them with no spills.
const LEAN_HELD_REGISTERS: i64 = 80;
const LEAN_SUM_REGISTERS: i64 = 64;

/// A row of fixed width that is too long for those takes one block with the threads of two.
const DOUBLE_BLOCK: i64 = 2 * THREADS;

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
    /// How many of the others it loads together.
    pub in_flight: i64,
    /// The blocks that are to fit in a multiprocessor's registers.
    pub resident_blocks: usize,
}

impl Plan {
    /// With one team of all its `threads` for each row.
    fn for_whole_block(self, threads: i64) -> Self {
        let resident_blocks = if threads == DOUBLE_BLOCK { 1 } else { self.resident_blocks };
        Self { threads, members: threads.into(), most_members: threads, resident_blocks, ..self }
    }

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
    /// Whether two blocks are to fit in a multiprocessor. A norm's gradient waits at its barriers for
    /// each row, so it needs that. With more streams, or for other GPUs than sm_90, ptxas would spill.
    is_lean: bool,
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
        let Load { operands, sums, .. } = Load::of(body, frame);
        let is_like_gradient = operands + sums > 1 && operands.max(sums) <= 2;
        Self {
            is_lean: is_like_gradient && task.machine.gpu().capability == 90,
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
            is_across || rows.run != 1 && rows.are_columns() && rows.run.expected() <= lanes as f64;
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
        let load = Load::of(body, frame);
        let plan = Plan {
            threads,
            lanes,
            is_across,
            is_interleaved,
            members,
            most_members,
            sector,
            turns: None,
            held: 0,
            stashed: 0,
            in_flight: (IN_FLIGHT / (load.operands + load.sums)).max(1),
            resident_blocks: if self.is_lean { 2 } else { 1 },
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
        let load = Load::of(body, frame);
        let (usual, _) = self.plan(body, frame, IN_FLIGHT);
        let has_shared_sums = usual.sector.is_some() && load.sums > 0;
        // Each operand and each sum is live throughout, and so is about one value between them. Sums
        // in shared memory take as many registers as two, for their places.
        let live = load.operands + if has_shared_sums { 2 } else { load.sums } + 1;
        let registers = if self.is_lean { LEAN_HELD_REGISTERS } else { HELD_REGISTERS };
        let fitting = |live: i64, plan: &Plan| {
            let room =
                if has_shared_sums { most_shared_turns(body, frame, plan)? } else { MOST_HELD };
            Some((registers / (live * load.words * plan.lanes)).clamp(1, room.min(MOST_HELD)))
        };
        let holding = |each, plan| Plan { turns: Some(each), held: each, ..plan };

        let most = fitting(live, &usual)?;
        let (plan, vectors) = self.plan(body, frame, IN_FLIGHT.min(most));
        let members = power_of_two(&plan.members, plan.most_members);
        match vectors.ceil_div(members).as_constant() {
            Some(each) if each <= most => Some((holding(each, plan), 1.into())),
            // No other plan keeps the sums of ragged rows on chip.
            Some(_) if has_shared_sums && self.is_lean => {
                let plan = plan.for_whole_block(DOUBLE_BLOCK);
                let each = vectors.ceil_div(DOUBLE_BLOCK).as_constant()?;
                (each <= fitting(live, &plan)?).then(|| (holding(each, plan), 1.into()))
            }
            Some(_) => None,
            None if plan.is_interleaved => None,
            None => {
                // Short rows pay for all the vectors too, so there are fewer, and fewer still for
                // the rarer rows that are unaligned. A loop over rows also keeps the place of each.
                let most = fitting(live + load.sums.min(1), &usual)?;
                let is_aligned = plan.sector.is_none() && plan.lanes == self.full_lanes;
                let affordable = if is_aligned { 2 * MOST_HELD / plan.lanes } else { IN_FLIGHT };
                let each = 1 << most.min(affordable).ilog2();
                let (plan, vectors) = self.plan(body, frame, each);
                let fits = at_most(&vectors, each * plan.most_members);
                Some((holding(each, plan), fits))
            }
        }
    }

    /// Plans for rows that are too long for that: a block takes each, and [stashes](super::stash) it.
    fn long(&self, body: &Graph, frame: &Frame) -> Vec<(Plan, Size)> {
        let load = Load::of(body, frame);
        let (plan, vectors) = self.plan(body, frame, IN_FLIGHT);
        let kept = reduced_operands(body, &frame.rows).into_iter();
        let bytes: usize =
            kept.map(|position| body.ty(body.inputs()[position]).dtype.bytes()).sum();
        // With as many vectors in shared memory as it has room for.
        let stashing = |threads| {
            let room = stash_bytes(threads).checked_div(bytes as i64 * plan.lanes * threads);
            Plan { stashed: room.unwrap_or(0), ..plan.clone().for_whole_block(threads) }
        };
        let usual = stashing(THREADS);
        let passes = reduction_passes(body, |value| {
            Rows::of(body, body.node(value)).as_ref() == Some(&frame.rows)
        });
        if plan.is_interleaved || passes.is_empty() || usual.stashed == 0 {
            return Vec::new();
        }
        let vector_registers = load.words * plan.lanes;
        // The most vectors for each thread whose sums stay in registers. So does the place of each.
        let (registers, most_turns, blocks): (_, _, &[i64]) = if self.is_lean {
            (LEAN_SUM_REGISTERS, MOST_HELD / 2, &[THREADS, DOUBLE_BLOCK])
        } else {
            (HELD_REGISTERS, MOST_HELD, &[THREADS])
        };
        let most_summed = registers.checked_div(load.sums * vector_registers).unwrap_or(0);
        let most_summed = most_summed.min(most_turns);
        let summing = |turns: i64, plan: Plan| Plan {
            turns: Some(turns),
            stashed: turns.min(plan.stashed),
            ..plan
        };

        let Some(len) = vectors.as_constant() else {
            // Whether each vector exists takes registers too.
            let affordable =
                HELD_REGISTERS / ((load.sums + load.operands.max(2)) * vector_registers);
            let turns = most_summed.min(affordable).min(usual.stashed);
            let short = (summing(turns, usual.clone()), at_most(&vectors, turns * THREADS));
            return chain!((turns > 0).then_some(short), [(usual, 1.into())]).collect();
        };
        let turns_of = |threads: i64| (len + threads - 1) / threads;
        if let Some(&threads) = blocks.iter().find(|&&own| turns_of(own) <= most_summed) {
            return vec![(summing(turns_of(threads), stashing(threads)), 1.into())];
        }
        // Registers and shared memory keep other blocks out, so they are taken only for a good gain.
        let turns = turns_of(THREADS);
        let rest = (turns - usual.stashed).max(0);
        let is_worthwhile = turns <= 4 * usual.stashed;
        let plan = Plan { stashed: turns - rest, ..usual };
        if load.sums == 0 && rest * load.operands * vector_registers <= HELD_REGISTERS {
            let resident_blocks = if rest > 0 { 1 } else { plan.resident_blocks };
            return vec![(Plan { held: rest, resident_blocks, ..plan }, 1.into())];
        }
        Vec::from_iter(is_worthwhile.then(|| (plan, 1.into())))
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
            |&&input: &&Value| 2.0 * body.ty(input).count().expected() >= elements.expected();
        Self {
            operands: body.inputs().iter().filter(is_large).count().max(1) as i64,
            sums: frame.results(body, Role::Blocks).count() as i64,
            words: streams(body, &elements).max().unwrap_or(0).max(4) / 4,
        }
    }
}
