//! Conversion between f16 and f32, for which Cranelift has no instruction.

use opweld_ir::kernel::BinaryOp::{Add, And, Or, ShiftLeft, ShiftRightUnsigned, Sub};
use opweld_ir::kernel::Comparison::{Le, Lt};
use opweld_ir::kernel::Conversion::{Bits, Unsigned};
use opweld_ir::kernel::Scalar::{F16, F32, I16, I32};
use opweld_ir::kernel::{BinaryOp, Ty};

use super::parts::{Parts, Writer};

/// How many more bits of mantissa an f32 has.
const EXTRA: i64 = 13;
/// The difference of the exponents' biases, at the place of an f32's exponent.
const REBIAS: i64 = (127 - 15) << 23;

const HALF_SIGN: i64 = 0x8000;
const HALF_INFINITY: i64 = 0x7c00;
const HALF_NAN: i64 = 0x7e00;
const HALF_LEAST_NORMAL: i64 = 0x0400;

/// The bits of the f32 that equals a normal f16.
const fn single(half: i64) -> i64 {
    (half << EXTRA) + REBIAS
}

impl Writer<'_> {
    pub fn widen_half(&mut self, x: &Parts) -> Parts {
        let bits = self.convert(Unsigned, &x.retyped(Ty { scalar: I16, ..x.ty }), I32);
        let magnitude = self.binary_with(And, &bits, HALF_SIGN - 1);
        let normal = self.chain(&magnitude, &[(ShiftLeft, EXTRA), (Add, REBIAS)]);
        let not_finite = self.binary_with(Add, &normal, REBIAS);
        // A subnormal is given the leading one of the least normal number, which is then taken away.
        let raised = self.binary_with(Add, &normal, HALF_LEAST_NORMAL << EXTRA);
        let subnormal = self.as_floats(Sub, &raised, single(HALF_LEAST_NORMAL));

        let is_finite = self.compare_with(Lt, &magnitude, HALF_INFINITY);
        let result = self.select(&is_finite, &normal, &not_finite);
        let is_subnormal = self.compare_with(Lt, &magnitude, HALF_LEAST_NORMAL);
        let result = self.select(&is_subnormal, &subnormal, &result);
        let sign = self.chain(&bits, &[(And, HALF_SIGN), (ShiftLeft, 16)]);
        let result = self.binary(Or, &result, &sign);
        self.convert(Bits, &result, F32)
    }

    pub fn round_to_half(&mut self, x: &Parts) -> Parts {
        let bits = self.convert(Bits, x, I32);
        let magnitude = self.binary_with(And, &bits, i32::MAX.into());
        let odd = self.chain(&magnitude, &[(ShiftRightUnsigned, EXTRA), (And, 1)]);
        let tie_broken = self.binary(Add, &magnitude, &odd);
        let under_half = (1 << (EXTRA - 1)) - 1;
        let normal =
            self.chain(&tie_broken, &[(Add, under_half - REBIAS), (ShiftRightUnsigned, EXTRA)]);
        // The last place of 0.5 is the least subnormal, so adding it does the rounding.
        let rounder = i64::from(0.5f32.to_bits());
        let rounded = self.as_floats(Add, &magnitude, rounder);
        let subnormal = self.binary_with(Sub, &rounded, rounder);

        let [infinity, nan] = [HALF_INFINITY, HALF_NAN].map(|x| self.constant(x as u64, bits.ty));
        let is_number = self.compare_with(Le, &magnitude, f32::INFINITY.to_bits().into());
        let result = self.select(&is_number, &infinity, &nan);
        let fits = self.compare_with(Lt, &magnitude, single(HALF_INFINITY));
        let result = self.select(&fits, &normal, &result);
        let is_subnormal = self.compare_with(Lt, &magnitude, single(HALF_LEAST_NORMAL));
        let result = self.select(&is_subnormal, &subnormal, &result);
        let sign = self.chain(&bits, &[(ShiftRightUnsigned, 16), (And, HALF_SIGN)]);
        let result = self.binary(Or, &result, &sign);
        self.convert(Unsigned, &result, I16).retyped(Ty { scalar: F16, ..x.ty })
    }

    fn chain(&mut self, x: &Parts, steps: &[(BinaryOp, i64)]) -> Parts {
        steps.iter().fold(x.clone(), |x, &(op, constant)| self.binary_with(op, &x, constant))
    }

    /// Arithmetic on f32s that are given, and returned, as their bits.
    fn as_floats(&mut self, op: BinaryOp, x: &Parts, constant: i64) -> Parts {
        let x = self.convert(Bits, x, F32);
        let constant = self.constant(f64::from(f32::from_bits(constant as u32)).to_bits(), x.ty);
        let result = self.binary(op, &x, &constant);
        self.convert(Bits, &result, I32)
    }
}
