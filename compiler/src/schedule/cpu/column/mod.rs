//! The column skeleton: reductions whose results, not whose terms, lie side by side in memory.
//!
//! Each lane has a reduction of its own. A tile is a strip of columns, whose running values stay in
//! the first-level cache while the lines stream past in the order that they are stored. Where a row
//! is a short run of columns, as a channel group is, those are combined after each pass.
//!
//! ```text
//! for each tile (a matrix, a strip of its columns):
//!     for each pass of reductions:
//!         for each chunk of lines, and each vector of columns: combine the chunk into the running values
//!     store the results that have one element for each column
//!     for each line, and each vector of columns: compute and store the others
//! ```

mod strip;

use itertools::Itertools;
use num_integer::gcd;
use opweld_ir::kernel::Scalar;
use opweld_ir::{Size, Value};
use opweld_runtime::plan::THREADS;

use super::sweep::Sweep;
use super::writer::Writer;
use crate::analysis::rows::Rows;
use crate::fuse::{Frame, Role};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::passes::{Ahead, factors, reduction_passes};
use crate::schedule::emit::scalar;
use crate::schedule::{Skeleton, Stage, Task};
use strip::Strip;

/// The most columns in a strip, unless a row has more: half a page of f32 from each line, and 4 KB for
/// each reduction in f64.
const STRIP: i64 = 512;

/// The rows as `outer` matrices of `lines` by `inner * group` columns.
struct Layout {
    outer: Size,
    lines: Size,
    inner: Size,
    group: Size,
    /// Whether a column, not a line, is contiguous in the tensor, which is then itself a view.
    is_transposed: bool,
}

/// `None` if going along the rows is better.
pub(super) fn schedule(task: Task, frame: &Frame) -> Option<Stage> {
    let body = task.body;
    let rows = &frame.rows;
    let is_summary = frame.roles.iter().all(|&role| role == Role::Statistic);
    let layout = &Layout::of(rows).filter(|layout| is_summary || !layout.is_transposed)?;
    let passes = reduction_passes(body, |_| true);
    let full = frame.results(body, Role::Elements).collect_vec();
    let terms = passes.iter().flatten().map(|&reduction| body.node(reduction).args[0]);
    let roots = terms.chain(full.iter().map(|(_, value)| *value)).collect_vec();

    let mut pays = true;
    let stage = task.stage(Skeleton::Column, task.lanes(Scalar::F32), |cx| {
        let (sweep, cost) = layout.sweep(cx, &roots, false);
        pays = !is_summary || layout.group != 1 || cost < layout.sweep(cx, &roots, true).1;
        if !pays {
            return 0.into();
        }
        let capacity = &layout.rows_in_strip(cx);
        let strips = layout.inner.ceil_div(capacity);
        let ahead = &Ahead::of(cx, roots.iter().copied().filter(|_| !layout.is_transposed));
        let writer = Writer::new(cx, full.iter().map(|(position, _)| *position));
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |tile| {
            let [strips, height, inner, group] =
                [&strips, capacity, &layout.inner, &layout.group].map(|size| cx.size(size));
            let outer = cx.uniform(tile.floor_div(strips), &layout.outer);
            let start = tile.floor_mod(strips) * height;
            let rows = (start, (start + height).min(inner));
            let columns = (rows.0 * group, rows.1 * group);
            let mut strip = Strip {
                cx,
                layout,
                sweep: &sweep,
                ahead,
                capacity,
                outer,
                rows,
                columns,
                reduced: Vec::new(),
            };

            for (number, pass) in passes.iter().enumerate() {
                strip.reduce(frame, pass, full.is_empty() && number + 1 == passes.len());
            }
            strip.store_statistics(frame);
            if !full.is_empty() {
                strip.store(&writer, &full.iter().map(|(_, value)| *value).collect_vec());
            }
        });
        writer.finish();
        &layout.outer * strips
    });
    pays.then_some(stage)
}

impl Layout {
    fn of(rows: &Rows) -> Option<Self> {
        let Rows { outer, runs, inner, run } = rows.clone();
        if rows.are_contiguous() {
            Some(Self {
                outer: 1.into(),
                lines: run,
                inner: outer,
                group: 1.into(),
                is_transposed: true,
            })
        } else {
            rows.are_columns().then_some(Self {
                outer,
                lines: runs,
                inner,
                group: run,
                is_transposed: false,
            })
        }
    }

    fn width(&self) -> Size {
        &self.inner * &self.group
    }

    /// Empty lines may be any number.
    fn lines_to_visit(&self) -> Size {
        &self.lines * self.group.minimum(1)
    }

    fn offset(&self, outer: &Size, line: &Size, column: &Size) -> Size {
        if self.is_transposed {
            column * &self.lines + line
        } else {
            (outer * &self.lines + line) * self.width() + column
        }
    }

    /// The best way along a line, or else down a column, and its cost.
    fn sweep(&self, cx: &Emitter, roots: &[Value], is_down: bool) -> (Sweep, f64) {
        let (len, other) = if is_down {
            (self.lines.clone(), self.width())
        } else {
            (self.width(), self.lines.clone())
        };
        Sweep::fitted(cx, &len, |cx, position| {
            let mut point = cx.point(None);
            let [outer, other] = [&self.outer, &other].map(|bound| cx.uniform(cx.tiles().0, bound));
            let offset = if is_down {
                self.offset(&outer, position, &other)
            } else {
                self.offset(&outer, &other, position)
            };
            for value in factors(cx.body, roots) {
                point.give(value, cx.b.integer(scalar::held_as(cx.body.ty(value).dtype), 0));
            }
            for &root in roots.iter() {
                point.at_offset(root, &offset);
            }
        })
    }

    /// Whole vectors of columns, and few enough that every thread gets a strip.
    fn rows_in_strip(&self, cx: &Emitter) -> Size {
        let lanes = cx.lanes as i64;
        let unit = lanes / self.group.as_constant().map_or(1, |group| gcd(group, lanes));
        let for_threads = Size::symbol(THREADS).ceil_div(self.outer.maximum(1));
        let strips = self.width().ceil_div(STRIP).maximum(for_threads);
        self.inner.ceil_div(strips).ceil_div(unit).maximum(1) * unit
    }
}
