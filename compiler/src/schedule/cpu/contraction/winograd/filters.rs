//! Transforms filters that change from call to call, as they do in training.
//!
//! The result is laid out as constant filters are when compiling, and has each output's sum of squares
//! after the [gains](crate::analysis::winograd::gains).
//!
//! ```text
//! a launch, for each panel, channel and vector of outputs: transform the taps; add up their squares
//! another, for each channel: its gain, from its taps and those sums
//! ```

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Scalar, UnaryOp, Val};
use opweld_ir::{Size, Value};

use super::{Winograd, weighted_sum};
use crate::analysis::winograd::{GAIN_SCALE, LEAST_GAIN, TAPS};
use crate::schedule::emit::emitter::Emitter;

impl Winograd {
    fn padded_outputs(&self) -> Size {
        &self.blocking.panels * self.blocking.tile.columns()
    }

    /// Where the sums of squares start, in f32 elements.
    fn totals_offset(&self) -> Size {
        let channels = &self.extent.channels;
        self.padded_outputs() * channels * self.form.matrices() + channels.ceil_div(2) * 2
    }

    fn totals<'b>(&self, cx: &Emitter<'b>) -> Pointer<'b> {
        cx.panels(Scalar::F32).at(cx.size(&self.totals_offset())).cast(Scalar::F64)
    }

    pub(super) fn transformed_bytes(&self) -> Size {
        self.totals_offset() * size_of::<f32>() as i64
            + self.padded_outputs() * size_of::<f64>() as i64
    }

    /// Gives the number of tiles.
    pub(super) fn transform_filters(&self, cx: &Emitter, filters: Value) -> Size {
        let columns = self.blocking.tile.columns();
        let Winograd { extent, form, .. } = self;
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |panel| {
            let totals = self.totals(cx).at(panel * columns);
            cx.clear(totals, cx.b.index(columns), Scalar::F64);
            cx.b.repeat(0, cx.size(&extent.channels), 1, |channel| {
                cx.b.repeat(0, columns, cx.lanes as i64, |column| {
                    let taps = self.taps(cx, filters, channel, panel * columns + column);
                    let store = |matrix: i64, vector| {
                        self.packed(cx, cx.b.index(matrix), panel, channel).at(column).store(vector)
                    };
                    let holders = form.matrices_of_taps();
                    for (matrix, vector) in (0..).zip(self.at_all_points(&taps)) {
                        if !holders.contains(&matrix) {
                            store(matrix, vector);
                        }
                    }
                    for (matrix, &tap) in holders.into_iter().zip(&taps) {
                        store(matrix, tap);
                    }
                    let total = totals.at(column);
                    total.store(total.load(cx.lanes) + sum_of_squares(taps));
                });
            });
        });
        self.blocking.panels.clone()
    }

    /// A vector of outputs for each tap, with zeros past the last.
    fn taps<'b>(
        &self,
        cx: &Emitter<'b>,
        filters: Value,
        channel: Val<'b>,
        output: Val<'b>,
    ) -> Vec<Val<'b>> {
        let outputs = &self.extent.outputs;
        let is_wanted = cx.first_lanes(cx.size(outputs) - output);
        let mut point = cx.point(None).only_where(is_wanted);
        let channel = cx.uniform(channel, &self.extent.channels);
        let output = cx.consecutive(output, outputs);
        let tap = |(y, x): (i64, i64)| {
            let index = vec![y.into(), x.into(), channel.clone(), output.clone()];
            is_wanted.select(point.at(filters, index), 0.0)
        };
        (0..TAPS).cartesian_product(0..TAPS).map(tap).collect()
    }

    /// Down the filter, and then across it.
    fn at_all_points<'b>(&self, taps: &[Val<'b>]) -> Vec<Val<'b>> {
        let weights = self.form.filter_weights();
        let dot = |weights: &[f64; 3], line: [Val<'b>; 3]| {
            weighted_sum(weights.iter().copied().zip(line))
        };
        let mut points = Vec::new();
        for down in &weights {
            let line = [0, 1, 2].map(|x| dot(down, [0, 3, 6].map(|y| taps[y + x])));
            points.extend(weights.iter().map(|across| dot(across, line)));
        }
        points
    }

    /// Gives the number of tiles.
    pub(super) fn find_gains(&self, cx: &Emitter) -> Size {
        let columns = self.blocking.tile.columns();
        let lanes = cx.lanes as i64;
        let outputs = cx.size(&self.padded_outputs());
        let zero = cx.b.float(Scalar::F64, 0.0).splat(cx.lanes);
        let totals = self.totals(cx);
        let peaks = cx.b.variable(zero);
        cx.b.repeat(0, outputs, lanes, |output| {
            peaks.set(peaks.get().max(totals.at(output).load(cx.lanes)))
        });
        let largest = peaks.get().fold_lanes(Val::max);
        let factors = cx.scratch(Scalar::F64, self.padded_outputs());
        cx.b.repeat(0, outputs, lanes, |output| {
            let total = totals.at(output).load(cx.lanes);
            factors.at(output).store(total.eq(0.0).select(zero, largest / total));
        });

        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |channel| {
            let sum = cx.b.variable(zero);
            cx.b.repeat(0, outputs, lanes, |output| {
                let tap = |matrix| {
                    let row =
                        self.packed(cx, cx.b.index(matrix), output.floor_div(columns), channel);
                    row.at(output.floor_mod(columns)).load(cx.lanes)
                };
                let squares = sum_of_squares(self.form.matrices_of_taps().map(tap));
                sum.set(squares.mul_add(factors.at(output).load(cx.lanes), sum.get()));
            });
            let norm = sum.get().fold_lanes(|a, b| a + b).unary(UnaryOp::Sqrt);
            self.gains(cx).at(channel).store((norm * GAIN_SCALE + LEAST_GAIN).to(Scalar::F32));
        });
        self.extent.channels.clone()
    }
}

/// In f64, where no square of an f32 overflows or vanishes.
fn sum_of_squares<'b>(taps: impl IntoIterator<Item = Val<'b>>) -> Val<'b> {
    let squares = taps.into_iter().map(|tap| tap.to(Scalar::F64)).map(|tap| tap * tap);
    squares.tree_reduce(|a, b| a + b).expect("a filter has taps")
}
