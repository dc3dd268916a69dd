//! Running sums, with a prologue and an epilogue. Floats are summed in f64.
//!
//! ```text
//! along the last axis, for each row:
//!     for each vector: prefix sums by shuffles, plus the total so far
//! along any other, for each tile (a matrix, a strip of its columns):
//!     for each line, and each vector of columns: add it to the running sums, and store those
//! ```

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{Size, Value};

use super::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::{Skeleton, Stage, Task};

/// The columns in a tile. Their sums take 2 KB, and each line gives 16 cache lines in a row.
const STRIP: i64 = 256;

/// The operand as matrices of `len` by `width`, summed down their columns.
struct Scan {
    value: Value,
    outer: Size,
    len: Size,
    width: Size,
    reverse: bool,
    wide: Scalar,
}

pub(super) fn schedule(task: Task, value: Value, axis: usize, reverse: bool) -> Stage {
    let ty = task.body.ty(value);
    let outer = Size::product(&ty.shape[..axis]);
    let width = Size::product(&ty.shape[axis + 1..]);
    let wide = if ty.dtype.is_float() { Scalar::F64 } else { scalar::held_as(ty.dtype) };
    let scan = Scan { value, outer, len: ty.shape[axis].clone(), width, reverse, wide };
    task.stage(Skeleton::Scan, task.lanes(Scalar::F32), |cx| {
        if scan.width == 1 { scan.along_lanes(cx) } else { scan.down_columns(cx) }
    })
}

impl Scan {
    /// Stores the results at `offset`, from the sums that `accumulate` makes of the terms there.
    fn step<'b>(
        &self,
        cx: &Emitter<'b>,
        offset: &Size,
        tail: Option<Val<'b>>,
        accumulate: impl FnOnce(Val<'b>) -> Val<'b>,
    ) {
        let node = cx.body.node(self.value);
        let mut point = cx.point(tail);
        let terms = point.at_offset(node.args[0], offset).to(self.wide).splat(cx.lanes);
        point.give(self.value, scalar::round(accumulate(terms), node.ty.dtype));
        point.store_all(offset);
    }

    /// Within a vector, each round adds the lanes twice as far back as the last did.
    fn along_lanes(&self, cx: &Emitter) -> Size {
        let (first, end) = cx.tiles();
        let len = cx.size(&self.len);
        let lanes = cx.lanes;
        let zero = cx.b.integer(self.wide, 0).splat(lanes);
        let vectors = len.ceil_div(lanes as i64);
        cx.b.repeat(first, end, 1, |row| {
            let origin = cx.uniform(row, &self.outer) * &self.len;
            let carried = cx.b.variable(zero);
            cx.b.repeat(0, vectors, 1, |number| {
                let start = if self.reverse { vectors - 1 - number } else { number } * lanes as i64;
                let tail = cx.first_lanes(len - start);
                let column = cx.consecutive(start, &self.len);
                self.step(cx, &(&origin + column), Some(tail), |terms| {
                    let sums = (0..lanes.ilog2()).map(|round| 1 << round).fold(
                        tail.select(terms, zero),
                        |sums, back| {
                            if self.reverse {
                                sums + sums.shuffle(zero, back..lanes + back)
                            } else {
                                sums + zero.shuffle(sums, lanes - back..2 * lanes - back)
                            }
                        },
                    );
                    let before = carried.get();
                    carried.set(before + sums.lane(if self.reverse { 0 } else { lanes - 1 }));
                    before + sums
                });
            });
        });
        self.outer.clone()
    }

    fn down_columns(&self, cx: &Emitter) -> Size {
        let (first, end) = cx.tiles();
        let len = cx.size(&self.len);
        let strips = self.width.ceil_div(STRIP);
        let sums = cx.scratch(self.wide, STRIP);
        cx.b.repeat(first, end, 1, |tile| {
            let outer = cx.uniform(tile.floor_div(cx.size(&strips)), &self.outer);
            let start = tile.floor_mod(cx.size(&strips)) * STRIP;
            let end = (start + STRIP).min(cx.size(&self.width));
            cx.clear(sums, end - start, self.wide);
            cx.b.repeat(0, len, 1, |number| {
                let line =
                    cx.uniform(if self.reverse { len - 1 - number } else { number }, &self.len);
                let origin = (&outer * &self.len + line) * &self.width;
                Sweep::plain(&self.width).over(cx, start, end, |step| {
                    self.step(cx, &(&origin + &step.index), step.tail, |terms| {
                        let place = sums.at(step.first - start);
                        let sum = place.load(cx.lanes) + terms;
                        place.store(sum);
                        sum
                    });
                });
            });
        });
        &self.outer * strips
    }
}
