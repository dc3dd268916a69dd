//! `dequantize` at a point.

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{Blocks, DType, Format, Node, Op, Part, Size, Value};

use super::{block, minifloat};
use crate::schedule::emit::index::Spread;
use crate::schedule::emit::point::Point;
use crate::schedule::emit::scalar;

impl<'b> Point<'_, 'b> {
    pub(in crate::schedule) fn dequantize(&mut self, node: &Node, index: Vec<Size>) -> Val<'b> {
        let Op::Dequantize { format, axis, to, .. } = node.op else {
            unreachable!("{} is not quantised", node.op.name())
        };
        let operand = |part| Some(node.args[format.parts().iter().position(|own| *own == part)?]);
        let tensor_scale = operand(Part::TensorScale).map(|scale| self.at(scale, Vec::new()));
        let (multiplier, bias) = match Blocks::of(&node.op) {
            None => (block::multiplier(format, None, tensor_scale), None),
            Some(Blocks { len, .. }) => {
                let multiplier = |scale| block::multiplier(format, Some(scale), tensor_scale);
                let biases = operand(Part::Biases)
                    .map(|biases| self.shared(biases, (axis, len), &index, |bias| bias));
                (self.shared(node.args[1], (axis, len), &index, multiplier), biases)
            }
        };
        block::decoded(self.number(node.args[0], format, axis, index), multiplier, bias, to)
    }

    /// The number that a code stands for.
    fn number(&mut self, codes: Value, format: Format, axis: usize, index: Vec<Size>) -> Val<'b> {
        let cx = self.cx;
        let per_word = format.codes_per_word();
        let bits = format.bits();
        if per_word == 1 {
            return self.at(codes, index).to(Scalar::F32);
        }
        let word = self.shared(codes, (axis, per_word), &index, |word| {
            scalar::cast(word, format.word(), DType::U32)
        });
        let place = match cx.spread(&index[axis]) {
            Spread::Consecutive(first) if first.alignment(per_word) == per_word => {
                cx.b.lane_numbers(Scalar::I32, cx.lanes)
            }
            Spread::Consecutive(first) => {
                first.to(Scalar::I32) + cx.b.lane_numbers(Scalar::I32, cx.lanes)
            }
            other => cx.lanes_of(other).to(Scalar::I32),
        };
        // Not every back end shifts each lane by an amount of its own, but all multiply.
        let exponent = (place & (per_word - 1)) * -bits + (127 + 32 - bits);
        let power = (exponent << 23).bits(Scalar::F32).to(Scalar::I32);
        if format.is_symmetric() {
            return ((word * power) >> (32 - bits)).to(Scalar::F32);
        }
        let code = (word * power).shift_right_unsigned(32 - bits);
        format.minifloat().map_or_else(|| code.to(Scalar::F32), |kind| minifloat::value(code, kind))
    }

    /// What `convert` makes of the element of `value` that each `share` entries along `axis` have
    /// between them. The few that a vector of entries spans are read one at a time.
    fn shared(
        &mut self,
        value: Value,
        (axis, share): (usize, i64),
        index: &[Size],
        convert: impl Fn(Val<'b>) -> Val<'b>,
    ) -> Val<'b> {
        let cx = self.cx;
        let len = &self.cx.body.ty(value).shape[axis];
        let is_masked = self.is_masked();
        let mut element = |position: Size| {
            let mut index = index.to_vec();
            index[axis] = position;
            convert(self.at(value, index))
        };
        let Spread::Consecutive(first) = cx.spread(&index[axis]) else {
            return element(cx.divide(&index[axis], &share.into()));
        };
        // The furthest that the first lane can be into its share.
        let lead = share - first.alignment(share);
        let within = if lead == 0 { cx.b.index(0) } else { first.floor_mod(share) };
        let entries = within.to(Scalar::I32) + cx.b.lane_numbers(Scalar::I32, cx.lanes);
        let position = |step: i64| {
            let position = first.floor_div(share) + step;
            let is_reached = !is_masked && step * share < cx.lanes as i64;
            cx.uniform(
                if is_reached { position } else { position.min(cx.size(len) - 1).max(0) },
                len,
            )
        };
        let earliest = element(position(0));
        (1..=(lead + cx.lanes as i64 - 1) / share).fold(earliest, |earlier, step| {
            entries.ge(step * share).select(element(position(step)), earlier)
        })
    }
}
