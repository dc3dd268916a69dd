//! Resizing, at a point: a weighted sum of the taps that the tables name.

use opweld_ir::kernel::{Comparison, Val};
use opweld_ir::{DType, Node, Size};

use super::index::Spread;
use super::point::Point;
use super::scalar;

/// Up to so many taps are unrolled, as bicubic's four are. An antialiasing filter may have hundreds.
const MOST_UNROLLED: i64 = 8;

impl<'b> Point<'_, 'b> {
    pub(super) fn resize(&mut self, node: &Node, axis: usize, mut index: Vec<Size>) -> Val<'b> {
        let cx = self.cx;
        let [image, indices, weights] = [0, 1, 2].map(|position| node.args[position]);
        let (taps, places) = cx.body.ty(indices).shape.split_first().expect("tables have taps");
        let place: Vec<_> = index.splice(axis..axis + places.len(), [0.into()]).collect();
        let len = &cx.body.ty(image).shape[axis];
        let wide = node.ty.dtype.widened();

        let add_tap = |mut point: Self, tap: Size, sum: Val<'b>| {
            let entry = [&[tap], &place[..]].concat();
            let source = scalar::cast(
                point.at(indices, entry.clone()),
                cx.body.ty(indices).dtype,
                DType::I64,
            );
            let weight = scalar::cast(point.at(weights, entry), cx.body.ty(weights).dtype, wide);
            let is_inside = source.compare(Comparison::LtUnsigned, cx.size(len));
            let mut index = index.clone();
            index[axis] = cx.name(Spread::of(source), len);
            is_inside.select(weight.mul_add(point.only_where(is_inside).at(image, index), sum), sum)
        };
        let mut sum = self.zero(wide);
        if let Some(taps) = taps.as_constant().filter(|&taps| taps <= MOST_UNROLLED) {
            for tap in 0..taps {
                sum = add_tap(self.clone(), tap.into(), sum);
            }
        } else {
            let total = cx.b.variable(sum.splat(cx.lanes));
            cx.b.repeat(0, cx.size(taps), 1, |tap| {
                total.set(add_tap(self.clone(), cx.uniform(tap, taps), total.get()))
            });
            sum = total.get();
        }
        scalar::round(sum, node.ty.dtype)
    }
}
