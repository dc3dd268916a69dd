//! Conversions between types.

use cranelift_codegen::ir::{InstBuilder, types};
use opweld_ir::kernel::Conversion::{self, Bits, Signed, Unsigned};
use opweld_ir::kernel::Scalar::{self, Bool, F16, F32, F64, I32};
use opweld_ir::kernel::{BinaryOp, Comparison, Ty};

use super::parts::{Parts, Writer, as_integers, lane_bytes, lane_type, part_count, part_type};

impl Writer<'_> {
    pub fn convert(&mut self, conversion: Conversion, x: &Parts, to: Scalar) -> Parts {
        let from = x.ty.scalar;
        let ty = Ty { scalar: to, ..x.ty };
        match (from, to) {
            _ if from == to => x.clone(),
            _ if conversion == Bits => {
                self.partwise(ty, [x], |writer, [x]| writer.reinterpret(x, part_type(ty)))
            }
            (F16, F32) => self.widen_half(x),
            (F32, F16) => self.round_to_half(x),
            (F16, _) | (_, F16) => self.through(F32, conversion, x, to),
            (F32, F64) => self.promote(x, ty),
            (F64, F32) => self.demote(x, ty),
            (F32 | F64, _) => self.float_to_integer(conversion, x, ty),
            (_, F32 | F64) => self.integer_to_float(conversion, x, ty),
            (Bool, _) => self.truth_to_integer(conversion, x, ty),
            (_, Bool) => {
                let low_bit = self.binary_with(BinaryOp::And, x, 1);
                self.compare_with(Comparison::Ne, &low_bit, 0)
            }
            _ => self.resize(x, ty, conversion),
        }
    }

    fn through(&mut self, between: Scalar, conversion: Conversion, x: &Parts, to: Scalar) -> Parts {
        let x = self.convert(conversion, x, between);
        self.convert(conversion, &x, to)
    }

    /// Extends or truncates integers.
    pub fn resize(&mut self, x: &Parts, ty: Ty, conversion: Conversion) -> Parts {
        let from = lane_bytes(x.ty);
        let to = lane_bytes(ty);
        if from == to {
            x.retyped(ty)
        } else if ty.lanes == 1 {
            self.partwise(ty, [x], |writer, [x]| match conversion {
                _ if to < from => writer.b.ins().ireduce(lane_type(ty), x),
                Signed => writer.b.ins().sextend(lane_type(ty), x),
                _ => writer.b.ins().uextend(lane_type(ty), x),
            })
        } else if to < from {
            self.pick(ty, |lane| (x, lane))
        } else {
            let doubled = Ty { scalar: Scalar::integer(2 * from), ..ty };
            let half = |part: usize| match (conversion, part % 2) {
                (Signed, 0) => self.b.ins().swiden_low(x.values[part / 2]),
                (Signed, _) => self.b.ins().swiden_high(x.values[part / 2]),
                (_, 0) => self.b.ins().uwiden_low(x.values[part / 2]),
                _ => self.b.ins().uwiden_high(x.values[part / 2]),
            };
            let values = (0..part_count(doubled)).map(half).collect();
            self.resize(&Parts { ty: doubled, values }, ty, conversion)
        }
    }

    /// As an integer of one bit, true is -1 if signed, and otherwise 1.
    fn truth_to_integer(&mut self, conversion: Conversion, x: &Parts, ty: Ty) -> Parts {
        let is_mask = ty.lanes > 1;
        let held = self.resize(&x.retyped(as_integers(x.ty)), ty, Signed);
        if is_mask == (conversion == Signed) {
            held
        } else {
            self.partwise(ty, [&held], |writer, [x]| writer.b.ins().ineg(x))
        }
    }

    fn promote(&mut self, x: &Parts, ty: Ty) -> Parts {
        if ty.lanes == 1 {
            return self.partwise(ty, [x], |writer, [x]| writer.b.ins().fpromote(types::F64, x));
        }
        let pair = |part: usize| {
            let low = match part % 2 {
                0 => x.values[part / 2],
                _ => self.pick(Ty { lanes: 2, ..x.ty }, |lane| (x, 2 * part + lane)).values[0],
            };
            self.b.ins().fvpromote_low(low)
        };
        Parts { ty, values: (0..part_count(ty)).map(pair).collect() }
    }

    fn demote(&mut self, x: &Parts, ty: Ty) -> Parts {
        if ty.lanes == 1 {
            return self.partwise(ty, [x], |writer, [x]| writer.b.ins().fdemote(types::F32, x));
        }
        let pair = |&part| Parts::one(Ty { lanes: 2, ..ty }, self.b.ins().fvdemote(part));
        let pairs: Vec<_> = x.values.iter().map(pair).collect();
        self.pick(ty, |lane| (&pairs[lane / 2], lane % 2))
    }

    fn integer_to_float(&mut self, conversion: Conversion, x: &Parts, ty: Ty) -> Parts {
        let as_wide = as_integers(ty).scalar;
        if x.ty.scalar.bytes() < as_wide.bytes() {
            // Even an unsigned integer now fits the signed type, whose conversion is the quicker.
            let x = self.convert(conversion, x, as_wide);
            self.integer_to_float(Signed, &x, ty)
        } else if ty.lanes > 1 && x.ty.scalar != as_wide {
            self.lanewise(ty, [x], |writer, [x]| writer.convert(conversion, &x, ty.scalar))
        } else {
            self.partwise(ty, [x], |writer, [x]| match conversion {
                Signed => writer.b.ins().fcvt_from_sint(part_type(ty), x),
                _ => writer.b.ins().fcvt_from_uint(part_type(ty), x),
            })
        }
    }

    fn float_to_integer(&mut self, conversion: Conversion, x: &Parts, ty: Ty) -> Parts {
        if ty.scalar.bytes() < I32.bytes() {
            let wide = self.convert(Signed, x, I32);
            let bits = if ty.scalar == Bool { 1 } else { 8 * ty.scalar.bytes() };
            let least = if conversion == Signed { -1i64 << (bits - 1) } else { 0 };
            let [least, most] =
                [least, least + (1 << bits) - 1].map(|bound| self.constant(bound as u64, wide.ty));
            let clamped =
                self.partwise(wide.ty, [&wide, &least, &most], |writer, [x, least, most]| {
                    let x = writer.b.ins().smax(x, least);
                    writer.b.ins().smin(x, most)
                });
            self.convert(Unsigned, &clamped, ty.scalar)
        } else if ty.lanes > 1 && (x.ty.scalar, ty.scalar) != (F32, I32) {
            self.lanewise(ty, [x], |writer, [x]| writer.convert(conversion, &x, ty.scalar))
        } else {
            self.partwise(ty, [x], |writer, [x]| match conversion {
                Signed => writer.b.ins().fcvt_to_sint_sat(part_type(ty), x),
                _ => writer.b.ins().fcvt_to_uint_sat(part_type(ty), x),
            })
        }
    }
}
