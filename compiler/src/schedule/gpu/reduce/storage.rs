//! Where a row is kept from one pass to the next. A launch takes the first plan that its rows fit.
//!
//! | Plan | The row is kept in | Its limit |
//! |---|---|---|
//! | held | its team's registers | the registers that operands and sums take for each vector |
//! | long | a whole block's shared memory, and what is left over in registers | the stash's size |
//! | streamed | memory: each pass reads it again | none |

use itertools::chain;
use opweld_ir::{Graph, Size};

use super::plan::{IN_FLIGHT, Plan, Pressure, Shape};
use super::stash::{reduced_operands, stash_bytes};
use super::sums::most_shared_turns;
use crate::analysis::rows::Rows;
use crate::fuse::{Frame, Role};
use crate::schedule::emit::passes::reduction_passes;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::team::power_of_two;

/// The registers that a thread can spare for its part of a row, and the most vectors in that.
const HELD_REGISTERS: i64 = 128;
const MOST_HELD: i64 = 16;

/// The same for a [lean](Shape::is_lean) kernel, and for its sums. A thread then has 128 registers in
/// all, and these are the most that ptxas fits in them with no spills.
const LEAN_HELD_REGISTERS: i64 = 80;
const LEAN_SUM_REGISTERS: i64 = 64;

/// A row of fixed width that is too long for those takes one block with the threads of two.
const DOUBLE_BLOCK: i64 = 2 * THREADS;

/// A plan, and a size that is 1 in the calls whose rows fit it, and otherwise 0.
pub(super) type Guarded = (Plan, Size);

impl Plan {
    /// With one team of all its `threads` for each row.
    fn for_whole_block(self, threads: i64) -> Self {
        let resident_blocks = if threads == DOUBLE_BLOCK { 1 } else { self.resident_blocks };
        Self { threads, members: threads.into(), most_members: threads, resident_blocks, ..self }
    }
}

impl Shape {
    /// The best first. The last serves any.
    pub fn plans(&self, body: &Graph, frame: &Frame) -> Vec<Guarded> {
        let writes =
            frame.roles.iter().any(|role| matches!(role, Role::Elements | Role::Quantized));
        let passes = reduction_passes(body, |_| true).len() + usize::from(writes);
        let keeps = passes > 1 || frame.roles.contains(&Role::Blocks);
        let beyond = self.for_long_rows(frame);
        let (held, long) = if keeps {
            (self.held(body, frame), beyond.long(body, frame))
        } else {
            (None, Vec::new())
        };
        chain!(held, long, [(beyond.streamed(body, frame), 1.into())]).collect()
    }

    /// Those that are worth their code for the sizes that the aligned variants leave.
    pub fn unaligned_plans(&self, body: &Graph, frame: &Frame) -> Vec<Guarded> {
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

    /// A plan that holds the rows in registers.
    fn held(&self, body: &Graph, frame: &Frame) -> Option<Guarded> {
        let pressure = Pressure::of(body, frame);
        let (usual, _) = self.plan(body, frame, IN_FLIGHT);
        let has_shared_sums = usual.sector.is_some() && pressure.sums > 0;
        // Each operand and each sum is live throughout, and so is about one value between them. Sums
        // in shared memory take as many registers as two, for their places.
        let live = pressure.operands + if has_shared_sums { 2 } else { pressure.sums } + 1;
        let registers = if self.is_lean { LEAN_HELD_REGISTERS } else { HELD_REGISTERS };
        let fitting = |live: i64, plan: &Plan| {
            let room =
                if has_shared_sums { most_shared_turns(body, frame, plan)? } else { MOST_HELD };
            Some((registers / (live * pressure.words * plan.lanes)).clamp(1, room.min(MOST_HELD)))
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
                if each <= fitting(live, &plan)? {
                    Some((holding(each, plan), 1.into()))
                } else {
                    None
                }
            }
            Some(_) => None,
            None if plan.is_interleaved => None,
            None => {
                // Short rows pay for all the vectors too, so there are fewer, and fewer still for
                // the rarer rows that are unaligned. A loop over rows also keeps the place of each.
                let most = fitting(live + pressure.sums.min(1), &usual)?;
                let is_aligned = plan.sector.is_none() && plan.lanes == self.full_lanes;
                let affordable = if is_aligned { 2 * MOST_HELD / plan.lanes } else { IN_FLIGHT };
                let each = 1 << most.min(affordable).ilog2();
                let (plan, vectors) = self.plan(body, frame, each);
                let fits = vectors.at_most(each * plan.most_members);
                Some((holding(each, plan), fits))
            }
        }
    }

    /// Plans for rows that are too long for that: a block takes each, and [stashes](super::stash) it.
    fn long(&self, body: &Graph, frame: &Frame) -> Vec<Guarded> {
        let pressure = Pressure::of(body, frame);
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
        let vector_registers = pressure.words * plan.lanes;
        // The most vectors for each thread whose sums stay in registers. So does the place of each.
        let (registers, most_turns, blocks): (_, _, &[i64]) = if self.is_lean {
            (LEAN_SUM_REGISTERS, MOST_HELD / 2, &[THREADS, DOUBLE_BLOCK])
        } else {
            (HELD_REGISTERS, MOST_HELD, &[THREADS])
        };
        let most_summed = registers.checked_div(pressure.sums * vector_registers).unwrap_or(0);
        let most_summed = most_summed.min(most_turns);
        let summing = |turns: i64, plan: Plan| Plan {
            turns: Some(turns),
            stashed: turns.min(plan.stashed),
            ..plan
        };

        let Some(len) = vectors.as_constant() else {
            // Whether each vector exists takes registers too.
            let affordable =
                HELD_REGISTERS / ((pressure.sums + pressure.operands.max(2)) * vector_registers);
            let turns = most_summed.min(affordable).min(usual.stashed);
            let short = (summing(turns, usual.clone()), vectors.at_most(turns * THREADS));
            let any = (usual, 1.into());
            return if turns > 0 { vec![short, any] } else { vec![any] };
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
        if pressure.sums == 0 && rest * pressure.operands * vector_registers <= HELD_REGISTERS {
            let resident_blocks = if rest > 0 { 1 } else { plan.resident_blocks };
            return vec![(Plan { held: rest, resident_blocks, ..plan }, 1.into())];
        }
        if is_worthwhile { vec![(plan, 1.into())] } else { Vec::new() }
    }
}
