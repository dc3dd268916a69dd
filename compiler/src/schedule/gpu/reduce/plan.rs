//! How the rows are shared out among threads.

use opweld_ir::kernel::WARP;
use opweld_ir::{Graph, Size, Value};

use super::quantize::Quantizer;
use super::ragged::SECTOR_BYTES;
use crate::analysis::rows::Rows;
use crate::fuse::{Frame, Role};
use crate::schedule::emit::passes::is_reduction;
use crate::schedule::emit::scalar;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::team::power_of_two;
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing, streams};
use crate::schedule::{Skeleton, Task};

/// So many vectors for each thread keep the memory bus busy.
pub(super) const IN_FLIGHT: i64 = 4;

/// So many neighbouring threads take a whole line of the cache with their vectors.
pub(super) const NEIGHBOURS: i64 = 8;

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
    pub fn skeleton(&self) -> Skeleton {
        if self.is_interleaved { Skeleton::Column } else { Skeleton::Row }
    }
}

/// What all the variants of a launch have in common.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub full_lanes: i64,
    pub is_across: bool,
    pub shifts_rows: bool,
    /// Whether two blocks are to fit in a multiprocessor. A norm's gradient waits at its barriers for
    /// each row, so it needs that. With more streams, or for other GPUs than sm_90, ptxas would spill.
    pub is_lean: bool,
}

impl Shape {
    pub fn of(task: Task, frame: &Frame) -> Self {
        let body = task.body;
        let rows = &frame.rows;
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
        let Pressure { operands, sums, .. } = Pressure::of(body, frame);
        let is_like_gradient = operands + sums > 1 && operands.max(sums) <= 2;
        Self {
            is_lean: is_like_gradient && task.machine.gpu().capability == 90,
            full_lanes: full_lanes(body, &rows.elements()),
            is_across: is_column != is_turned,
            shifts_rows: task.fast_math.shifts_rows,
        }
    }

    /// The axis that the lanes lie along.
    pub fn axis<'r>(&self, rows: &'r Rows) -> &'r Size {
        if !self.is_across {
            &rows.run
        } else if rows.inner == 1 {
            &rows.outer
        } else {
            &rows.inner
        }
    }

    /// The elements in a sector, if the rows are better taken as ragged than with fewer lanes.
    pub fn sector(&self, body: &Graph, frame: &Frame) -> Option<i64> {
        let rows = &frame.rows;
        let sector = (SECTOR_BYTES / streams(body, &rows.elements()).min()?).min(WARP / 2);
        // A block of codes has to stay with one thread.
        let can_shift = self.shifts_rows && !frame.roles.contains(&Role::Quantized);
        let pays = lanes_dividing(&rows.run, self.full_lanes) < self.full_lanes
            && rows.run.as_constant().is_none_or(|len| len >= 4 * sector);
        (rows.are_contiguous() && !self.is_across && can_shift && pays).then_some(sector)
    }

    /// Interleaved teams fill a line of the cache between them, if there are rows enough.
    fn teams_side_by_side(&self, rows: &Rows, lanes: i64) -> i64 {
        let Some(count) = rows.count().as_constant() else { return NEIGHBOURS };
        let teams = if self.is_across { count / lanes } else { count };
        power_of_two(&teams.into(), NEIGHBOURS).as_constant().unwrap_or(NEIGHBOURS)
    }

    /// A plan with about so many vectors for each thread, and the vectors in a row.
    pub fn plan(&self, body: &Graph, frame: &Frame, each: i64) -> (Plan, Size) {
        let rows = &frame.rows;
        let sector = self.sector(body, frame);
        let is_across = self.is_across;
        let lanes = match sector {
            Some(_) => self.full_lanes,
            None => lanes_dividing(self.axis(rows), self.full_lanes),
        };
        let vectors = if is_across { rows.len() } else { rows.len().floor_div(lanes) };
        let is_interleaved =
            is_across || rows.run != 1 && rows.are_columns() && rows.run.expected() <= lanes as f64;
        let mut members =
            vectors.ceil_div(each).maximum(fewest_members(body, frame, lanes, sector));
        let mut most_members = THREADS;
        if is_interleaved {
            most_members /= self.teams_side_by_side(rows, lanes);
        } else {
            members = members.maximum(vectors.minimum(NEIGHBOURS));
        }
        // Smaller blocks wait less at their barriers.
        let is_small = !is_interleaved && members.at_most(THREADS / 2) == 1;
        let threads = if is_small { THREADS / 2 } else { THREADS };
        let most_members = most_members.min(threads);
        let pressure = Pressure::of(body, frame);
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
            in_flight: (IN_FLIGHT / (pressure.operands + pressure.sums)).max(1),
            resident_blocks: if self.is_lean { 2 } else { 1 },
        };
        (plan, vectors)
    }
}

/// The smallest team that a row can have, however short it is.
fn fewest_members(body: &Graph, frame: &Frame, lanes: i64, sector: Option<i64>) -> i64 {
    let mut fewest = match sector {
        // One for each element at either edge of a ragged row.
        Some(sector) => 2 * sector,
        // Sums are stored in pairs.
        None if frame.roles.contains(&Role::Blocks) => 2,
        None => 0,
    };
    // A block of codes along the row stays within one team.
    for quantizer in Quantizer::all(body, frame).into_iter().filter(|own| own.band.is_none()) {
        let own_lanes = if quantizer.spans(&frame.rows.run) {
            lanes
        } else {
            lanes_dividing(&quantizer.len, lanes)
        };
        fewest = fewest.max(quantizer.blocks.len / own_lanes);
    }
    fewest
}

/// What takes registers for each element of a row: large operands and sums, of so many words each.
pub(super) struct Pressure {
    pub operands: i64,
    pub sums: i64,
    pub words: i64,
}

impl Pressure {
    pub fn of(body: &Graph, frame: &Frame) -> Self {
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
