//! The passes over one strip of columns.

use itertools::Itertools;
use opweld_ir::kernel::Val;
use opweld_ir::{DType, Size, Value};

use super::Layout;
use crate::analysis::rows::Rows;
use crate::fuse::{Frame, Role};
use crate::schedule::cpu::sweep::{Step, Sweep};
use crate::schedule::cpu::writer::{Destination, Writer};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::passes::{Ahead, Array, factors};
use crate::schedule::emit::point::Point;
use crate::schedule::emit::reduction::Reducer;
use crate::schedule::emit::scalar;

/// So many lines are combined in a register, and such chunks in memory: in f64 if there are many.
const CHUNK: i64 = 8;
/// Up to so many lines, sums in f32 lose no more than a few bits.
const FEW_LINES: i64 = 64;

/// One strip being computed.
pub(super) struct Strip<'e, 'b> {
    pub cx: &'e Emitter<'b>,
    pub layout: &'e Layout,
    pub sweep: &'e Sweep,
    pub ahead: &'e Ahead<'e, 'b>,
    /// The most rows that a strip has.
    pub capacity: &'e Size,
    pub outer: Size,
    pub rows: Range<'b>,
    pub columns: Range<'b>,
    /// The reductions that are done, by row.
    pub reduced: Vec<(Value, Array<'b>)>,
}

impl<'e, 'b> Strip<'e, 'b> {
    fn by_row(&self, dtype: DType) -> Array<'b> {
        Array::new(self.cx, dtype, self.capacity, self.rows.0)
    }

    fn by_column(&self, dtype: DType) -> Array<'b> {
        let room = self.capacity * &self.layout.group + self.cx.lanes as i64;
        Array::new(self.cx, dtype, &room, self.columns.0)
    }

    fn each_column(&self, visit: impl FnMut(Step<'b>)) {
        self.sweep.over(self.cx, self.columns.0, self.columns.1, visit);
    }

    /// Visits vectors of rows with the reductions so far, and their numbers among all rows.
    fn each_row(&self, mut visit: impl FnMut(&Step<'b>, Point<'e, 'b>, &Size)) {
        let sweep = if self.layout.group == 1 {
            self.sweep.clone()
        } else {
            Sweep::ragged(&self.layout.inner)
        };
        sweep.over(self.cx, self.rows.0, self.rows.1, |step| {
            visit(
                &step,
                self.point(&step, &self.reduced),
                &(&self.outer * &self.layout.inner + &step.index),
            )
        });
    }

    /// Visits single rows, with their columns.
    fn each_group(&self, visit: impl FnOnce(Val<'b>, Range<'b>)) {
        let group = self.cx.size(&self.layout.group);
        self.cx.b.repeat(self.rows.0, self.rows.1, 1, |row| {
            visit(row, (row * group, row * group + group))
        });
    }

    fn point(&self, step: &Step<'b>, given: &[(Value, Array<'b>)]) -> Point<'e, 'b> {
        let mut point = self.cx.point(step.tail);
        for &(value, array) in given.iter() {
            point.give(value, array.load(step.first, self.cx.lanes, step.tail))
        }
        point
    }

    /// Computes the [`factors`] of `roots` once for each row, and lays them out by column.
    fn prepare(&self, roots: &[Value]) -> Vec<(Value, Array<'b>)> {
        let cx = self.cx;
        let arrays = factors(cx.body, roots)
            .into_iter()
            .map(|value| (value, self.by_row(cx.body.ty(value).dtype)))
            .collect_vec();
        if !arrays.is_empty() {
            self.each_row(|step, mut point, number| {
                for &(value, array) in &arrays {
                    array.store(
                        step.first,
                        point.at_offset(value, number).splat(cx.lanes),
                        step.tail,
                    );
                }
            });
        }
        let spread = |(value, by_row): (Value, Array<'b>)| {
            let by_column = self.by_column(by_row.dtype);
            self.each_group(|row, (first, end)| {
                let own = by_row.load(row, 1, None);
                cx.b.repeat(first, end, 1, |column| by_column.store(column, own, None));
            });
            (value, by_column)
        };
        if self.layout.group == 1 { arrays } else { arrays.into_iter().map(spread).collect() }
    }

    /// The last pass asks for the next strip, or for the next chunk if it is the only pass.
    fn fetch_ahead(&self, line: Val<'b>, step: &Step<'b>) {
        let cx = self.cx;
        let layout = self.layout;
        let (first, end) = self.columns;
        let [outer, lines, width] =
            [&self.outer, &layout.lines, &layout.width()].map(|size| cx.size(size));
        let distance = if self.reduced.is_empty() {
            width * CHUNK
        } else {
            end.eq(width).select(lines * width - first, end - first)
        };
        self.ahead.fetch((outer * lines + line) * width + distance + step.first);
    }

    pub fn reduce(&mut self, frame: &Frame, reductions: &[Value], is_last: bool) {
        let cx = self.cx;
        let layout = self.layout;
        let lines = self.cx.size(&self.layout.lines_to_visit());
        let terms = reductions.iter().map(|&value| cx.body.node(value).args[0]).collect_vec();
        let given = self.prepare(&terms);
        let reducers = reductions.iter().map(|&value| Reducer::of(cx, value)).collect_vec();
        let totals = reducers
            .iter()
            .map(|reducer| {
                self.by_column(if reducer.is_sum_beyond(FEW_LINES) {
                    DType::F64
                } else {
                    reducer.dtype
                })
            })
            .collect_vec();
        let widened = |value: Val<'b>, total: &Array| value.to(scalar::held_as(total.dtype));
        self.each_column(|step| {
            for (total, reducer) in totals.iter().zip(&reducers) {
                total.store(step.first, widened(reducer.identity, total).splat(cx.lanes), None);
            }
        });

        let chunk = layout
            .lines
            .as_constant()
            .filter(|&lines| layout.is_transposed && (1..=FEW_LINES).contains(&lines))
            .unwrap_or(CHUNK);
        cx.b.repeat(0, lines, chunk, |start| {
            self.each_column(|step| {
                let point = self.point(&step, &given);
                let partials = reducers
                    .iter()
                    .map(|reducer| cx.b.variable(reducer.identity.splat(cx.lanes)))
                    .collect_vec();
                cx.b.repeat(start, (start + chunk).min(lines), 1, |line| {
                    if is_last {
                        self.fetch_ahead(line, &step);
                    }
                    let mut point = point.clone();
                    let line = cx.uniform(line, &layout.lines);
                    let offset = layout.offset(&self.outer, &line, &step.index);
                    for ((partial, reducer), &terms) in partials.iter().zip(&reducers).zip(&terms) {
                        partial
                            .set(reducer.combine(partial.get(), point.at_offset(terms, &offset)));
                    }
                });
                for ((partial, reducer), total) in partials.iter().zip(&reducers).zip(&totals) {
                    // A load would wait for a masked store, so lanes past the end take in nothing instead.
                    let partial = step
                        .tail
                        .map_or(partial.get(), |tail| tail.select(partial.get(), reducer.identity));
                    let sum = reducer
                        .combine(total.load(step.first, cx.lanes, None), widened(partial, total));
                    total.store(step.first, sum, None);
                }
            });
        });
        for ((&value, reducer), totals) in reductions.iter().zip(&reducers).zip(totals) {
            if Rows::of(cx.body, cx.body.node(value)).as_ref() == Some(&frame.rows) {
                self.reduced.push((value, self.finish_rows(reducer, totals)))
            } else {
                self.store_columns(value, reducer, totals)
            }
        }
    }

    fn finish_rows(&self, reducer: &Reducer<'b>, totals: Array<'b>) -> Array<'b> {
        let cx = self.cx;
        let results = self.by_row(reducer.dtype);
        if self.layout.group == 1 {
            self.each_column(|step| {
                results.store(
                    step.first,
                    reducer.finish(totals.load(step.first, cx.lanes, step.tail)),
                    step.tail,
                )
            });
            return results;
        }
        self.each_group(|row, (first, end)| {
            let total = cx.b.variable(reducer.identity.to(scalar::held_as(totals.dtype)));
            cx.b.repeat(first, end, 1, |column| {
                total.set(reducer.combine(total.get(), totals.load(column, 1, None)))
            });
            results.store(row, reducer.finish(total.get()), None);
        });
        results
    }

    /// Stores a reduction that has a result for each column.
    fn store_columns(&self, value: Value, reducer: &Reducer<'b>, totals: Array<'b>) {
        let cx = self.cx;
        self.each_column(|step| {
            let mut point = cx.point(step.tail);
            point.give(value, reducer.finish(totals.load(step.first, cx.lanes, step.tail)));
            for position in cx.body.outputs().iter().positions(|(_, result)| *result == value) {
                point.store(position, &(&self.outer * self.layout.width() + &step.index));
            }
        });
    }

    pub fn store_statistics(&self, frame: &Frame) {
        if frame.roles.contains(&Role::Statistic) {
            self.each_row(|_, mut point, number| {
                for (position, _) in frame.results(self.cx.body, Role::Statistic) {
                    point.store(position, number);
                }
            });
        }
    }

    pub fn store(&self, writer: &Writer<'e, 'b>, roots: &[Value]) {
        let cx = self.cx;
        let layout = self.layout;
        let given = self.prepare(roots);
        let (first, end) = self.columns;
        let width = cx.size(&layout.width());
        let matrix = cx.size(&(&layout.lines * layout.width()));
        let is_whole = (end - first).eq(width);
        let start = cx.size(&self.outer) * matrix;

        cx.b.repeat(0, cx.size(&layout.lines_to_visit()), 1, |line| {
            let origin = layout.offset(&self.outer, &cx.uniform(line, &layout.lines), &0.into());
            let own = cx.size(&origin);
            let extent =
                (is_whole.select(start, own + first), is_whole.select(start + matrix, own + end));
            writer.write(self.sweep, self.columns, &Destination { origin, extent }, |step| {
                self.fetch_ahead(line, step);
                self.point(step, &given)
            });
        });
    }
}
