//! How the rows are shared out among threads.

use opweld_ir::{Graph, Size, Value};

use super::quantize::Quantizer;
use crate::cost::estimate;
use crate::fuse::{Frame, Role};
use crate::rows::Rows;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::team::power_of_two;
use crate::schedule::gpu::variants::at_most;
use crate::schedule::gpu::vectors::{full_lanes, lanes_dividing, streams};
use crate::schedule::passes::{is_reduction, reduction_passes};
use crate::schedule::{Task, scalar};

/// So many vectors for each thread keep the memory bus busy.
pub(super) const IN_FLIGHT: i64 = 4;

/// So many neighbouring threads take a whole line of the cache with their vectors.
pub(super) const NEIGHBOURS: i64 = 8;

/// The registers that a thread can spare for its part of a row, and the most vectors in that.
const HELD_REGISTERS: i64 = 128;
const MOST_HELD: i64 = 16;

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
    /// How many vectors each member holds, if the row is held.
    pub held: Option<i64>,
}

/// What all the variants of a launch have in common.
pub(super) struct Shape {
    pub full_lanes: i64,
    is_across: bool,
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
        Self { full_lanes: full_lanes(body, &rows.elements()), is_across: is_column != is_turned }
    }

    /// The axis that the lanes lie along.
    pub fn axis<'r>(&self, rows: &'r Rows) -> &'r Size {
        match self.is_across {
            true if rows.inner == 1 => &rows.outer,
            true => &rows.inner,
            false => &rows.run,
        }
    }

    /// A plan with about so many vectors for each thread, and the vectors in a row.
    fn plan(&self, body: &Graph, frame: &Frame, each: i64) -> (Plan, Size) {
        let rows = &frame.rows;
        let (lanes, is_across) = (lanes_dividing(self.axis(rows), self.full_lanes), self.is_across);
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
        // A team has room for a whole block of whatever is quantised.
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
        (
            Plan { threads, lanes, is_across, is_interleaved, members, most_members, held: None },
            vectors,
        )
    }

    pub fn streamed(&self, body: &Graph, frame: &Frame) -> Plan {
        let (plan, _) = self.plan(body, frame, IN_FLIGHT);
        // Sums in memory must have one owner.
        let members =
            if frame.roles.contains(&Role::Blocks) { plan.threads.into() } else { plan.members };
        Plan { members, ..plan }
    }

    /// A plan that holds the rows, if that can pay, and the condition that they fit.
    pub fn held(&self, body: &Graph, frame: &Frame) -> Option<(Plan, Size)> {
        let rows = &frame.rows;
        let sums = frame.results(body, Role::Blocks).count() as i64;
        let stored = frame.results(body, Role::Elements).count() as i64;
        let writes = stored > 0 || frame.roles.contains(&Role::Quantized);
        if sums == 0 && reduction_passes(body, |_| true).len() + usize::from(writes) <= 1 {
            return None;
        }
        // Each operand and each sum is live throughout, and so is about one value between them.
        let words = streams(body, &rows.elements()).max().unwrap_or(0).max(4) / 4;
        let is_large = |&&input: &&Value| {
            2.0 * estimate(&body.ty(input).count()) >= estimate(&rows.elements())
        };
        let live = body.inputs().iter().filter(is_large).count().max(1) as i64 + sums + 1;
        let lanes = lanes_dividing(self.axis(rows), self.full_lanes);
        let most = (HELD_REGISTERS / (live * words * lanes)).clamp(1, MOST_HELD);

        let (plan, vectors) = self.plan(body, frame, IN_FLIGHT.min(most));
        let members = power_of_two(&plan.members, plan.most_members);
        match vectors.ceil_div(members).as_constant() {
            Some(each) => (each <= most).then(|| (Plan { held: Some(each), ..plan }, 1.into())),
            None if plan.is_interleaved => None,
            None => {
                // Short rows pay for all the vectors too, so there are fewer. A loop over rows also
                // keeps the place of each.
                let most = (HELD_REGISTERS / ((live + sums.min(1)) * words * lanes)).clamp(1, most);
                let each = 1 << (most.min(2 * MOST_HELD / lanes)).ilog2();
                let (plan, vectors) = self.plan(body, frame, each);
                let fits = at_most(&vectors, each * plan.most_members);
                Some((Plan { held: Some(each), ..plan }, fits))
            }
        }
    }
}
