//! The map skeleton for results whose operands lie along another axis than their last.
//!
//! A square of elements is computed along that axis, and turned in registers to be stored.
//!
//! ```text
//! for each tile (a matrix, SIDE lines, SIDE columns), and each square of lanes by lanes in it:
//!     for each column: compute a vector of lines
//!     transpose those vectors, and store a vector of columns to each line
//! ```

use itertools::Itertools;
use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Val};

use super::sweep::{Step, Sweep};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::emit::transpose::Turned;

/// The most lines and columns in a tile, whose f32 operand and result then fill a first-level cache.
const SIDE: i64 = 64;

/// What turning a vector costs, in loads.
const TURN: f64 = 1.0;

impl Turned {
    /// The best way to turn the results, if that costs less than `plain` for each vector.
    pub fn cheaper_than(cx: &Emitter, plain: f64) -> Option<Self> {
        let shape = &cx.body.ty(cx.body.outputs()[0].1).shape;
        let ways =
            Self::all(shape).take_while(|_| plain > 1.0 + TURN).map(|way| (way.cost(cx), way));
        ways.filter(|(cost, _)| *cost < plain)
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, way)| way)
    }

    fn cost(&self, cx: &Emitter) -> f64 {
        let penalty = cx.rehearse(|cx| {
            let any = cx.tiles().0;
            let mut point = cx.point(None);
            let line = cx.consecutive(any, &self.lines);
            let offset =
                self.offset(&cx.uniform(any, &self.outer), &line, &cx.uniform(any, &self.width));
            for position in 0..cx.body.outputs().len() {
                point.encoded(position, &offset);
            }
        });
        f64::from(1 + penalty) * Sweep::idleness(cx, &self.lines)
            + TURN * Sweep::idleness(cx, &self.width)
    }

    /// Gives the number of tiles.
    pub fn emit(&self, cx: &Emitter) -> Size {
        let lanes = cx.lanes as i64;
        let (first, end) = cx.tiles();
        let [lines, width] = [&self.lines, &self.width].map(|size| cx.size(size));
        let down = self.lines.ceil_div(SIDE);
        let across = self.width.ceil_div(SIDE);
        let square = |(_, value): &(String, _)| {
            let of = scalar::stored_as(cx.body.ty(*value).dtype);
            cx.scratch(of, lanes * lanes)
        };
        let squares = cx.body.outputs().iter().map(square).collect_vec();
        cx.b.repeat(first, end, 1, |tile| {
            let band = tile.floor_div(cx.size(&across));
            let left = tile.floor_mod(cx.size(&across)) * SIDE;
            let outer = cx.uniform(band.floor_div(cx.size(&down)), &self.outer);
            let top = band.floor_mod(cx.size(&down)) * SIDE;
            Sweep::plain(&self.lines).over(cx, top, (top + SIDE).min(lines), |step| {
                cx.b.repeat(left, (left + SIDE).min(width), lanes, |left| {
                    self.square(cx, &squares, &outer, &step, left)
                });
            });
        });
        &self.outer * down * across
    }

    /// The vector of lines at `step`, by as many columns from `left` on. Each result has a square.
    fn square<'b>(
        &self,
        cx: &Emitter<'b>,
        squares: &[Pointer<'b>],
        outer: &Size,
        step: &Step<'b>,
        left: Val<'b>,
    ) {
        let lanes = cx.lanes as i64;
        let lines = cx.size(&self.lines);
        let width = cx.size(&self.width);
        cx.b.repeat(0, (width - left).min(lanes), 1, |column| {
            let mut point = cx.point(step.tail);
            let offset = self.offset(outer, &step.index, &cx.uniform(left + column, &self.width));
            for (position, square) in squares.iter().enumerate() {
                square.at(column * lanes).store(point.encoded(position, &offset).splat(cx.lanes));
            }
        });
        let corner = (cx.size(outer) * lines + step.first) * width + left;
        let tail = if self.width.exact_div(lanes).is_none() {
            Some(cx.first_lanes(width - left))
        } else {
            None
        };
        for (position, square) in squares.iter().enumerate() {
            let columns = (0..lanes).map(|line| square.at(line * lanes).load(cx.lanes));
            for (line, vector) in (0..lanes).zip(Val::transpose(columns.collect())) {
                square.at(line * lanes).store(vector);
            }
            cx.b.repeat(0, (lines - step.first).min(lanes), 1, |line| {
                let to = cx.result(position).at(corner + line * width);
                to.store_masked(square.at(line * lanes).load(cx.lanes), tail)
            });
        }
    }
}
