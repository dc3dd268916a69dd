//! Arithmetic, comparison and selection.

use cranelift_codegen::ir::InstBuilder;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use opweld_ir::kernel::{BinaryOp, Comparison, Conversion, Scalar, Ty, UnaryOp};

use super::parts::{Parts, Writer, as_integers, part_type};

pub(super) fn is_shift(op: BinaryOp) -> bool {
    matches!(op, BinaryOp::ShiftLeft | BinaryOp::ShiftRight | BinaryOp::ShiftRightUnsigned)
}

impl Writer<'_> {
    pub fn unary(&mut self, op: UnaryOp, x: &Parts) -> Parts {
        self.partwise(x.ty, [x], |writer, [x]| {
            let ins = writer.b.ins();
            match op {
                UnaryOp::Neg => ins.fneg(x),
                UnaryOp::Abs => ins.fabs(x),
                UnaryOp::Sqrt => ins.sqrt(x),
                UnaryOp::Floor => ins.floor(x),
                UnaryOp::Ceil => ins.ceil(x),
                UnaryOp::RoundEven => ins.nearest(x),
            }
        })
    }

    /// A shift may be given one amount for all lanes.
    pub fn binary(&mut self, op: BinaryOp, a: &Parts, b: &Parts) -> Parts {
        use BinaryOp::{Add, And, Div, DivUnsigned, Mul, Or, Sub, Xor};
        let is_float = a.ty.scalar.is_float();
        if a.ty.scalar == Scalar::Bool && !matches!(op, And | Or | Xor) {
            let [a, b] = [a, b].map(|x| self.convert(Conversion::Unsigned, x, Scalar::I8));
            let result = self.binary(op, &a, &b);
            return self.convert(Conversion::Unsigned, &result, Scalar::Bool);
        }
        if b.ty.lanes > 1 && (is_shift(op) || !is_float && matches!(op, Div | DivUnsigned)) {
            return self.lanewise(a.ty, [a, b], |writer, [a, b]| writer.binary(op, &a, &b));
        }
        // x86 cannot multiply vectors of bytes.
        if op == Mul && a.ty.scalar == Scalar::I8 && a.ty.lanes > 1 {
            let [a, b] = [a, b].map(|x| self.convert(Conversion::Unsigned, x, Scalar::I16));
            let product = self.binary(op, &a, &b);
            return self.convert(Conversion::Unsigned, &product, Scalar::I8);
        }
        let amount = b.values[0];
        let b = if is_shift(op) { a } else { b };
        self.partwise(a.ty, [a, b], |writer, [a, b]| {
            let ins = writer.b.ins();
            match op {
                Add if is_float => ins.fadd(a, b),
                Sub if is_float => ins.fsub(a, b),
                Mul if is_float => ins.fmul(a, b),
                Div if is_float => ins.fdiv(a, b),
                Add => ins.iadd(a, b),
                Sub => ins.isub(a, b),
                Mul => ins.imul(a, b),
                Div => ins.sdiv(a, b),
                DivUnsigned => ins.udiv(a, b),
                And => ins.band(a, b),
                Or => ins.bor(a, b),
                Xor => ins.bxor(a, b),
                BinaryOp::ShiftLeft => ins.ishl(a, amount),
                BinaryOp::ShiftRight => ins.sshr(a, amount),
                BinaryOp::ShiftRightUnsigned => ins.ushr(a, amount),
            }
        })
    }

    /// `x op constant`, for integers.
    pub fn binary_with(&mut self, op: BinaryOp, x: &Parts, constant: i64) -> Parts {
        let lanes = if is_shift(op) { 1 } else { x.ty.lanes };
        let constant = self.constant(constant as u64, Ty { lanes, ..x.ty });
        self.binary(op, x, &constant)
    }

    pub fn fma(&mut self, operands: [&Parts; 3]) -> Parts {
        self.partwise(operands[0].ty, operands, |writer, [a, b, c]| writer.b.ins().fma(a, b, c))
    }

    pub fn compare(&mut self, op: Comparison, a: &Parts, b: &Parts) -> Parts {
        if a.ty.scalar == Scalar::Bool {
            let [a, b] = [a, b].map(|x| self.convert(Conversion::Signed, x, Scalar::I8));
            return self.compare(op, &a, &b);
        }
        let (of_floats, of_integers) = match op {
            Comparison::Eq => (FloatCC::Equal, IntCC::Equal),
            Comparison::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            Comparison::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            Comparison::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            Comparison::LtUnsigned => (FloatCC::LessThan, IntCC::UnsignedLessThan),
            Comparison::LeUnsigned => (FloatCC::LessThanOrEqual, IntCC::UnsignedLessThanOrEqual),
        };
        let is_float = a.ty.scalar.is_float();
        let ty = Ty { scalar: Scalar::Bool, ..a.ty };
        let holds = self.partwise(as_integers(a.ty), [a, b], |writer, [a, b]| {
            if is_float {
                writer.b.ins().fcmp(of_floats, a, b)
            } else {
                writer.b.ins().icmp(of_integers, a, b)
            }
        });
        match ty.lanes {
            1 => holds.retyped(ty),
            _ => self.resize(&holds, as_integers(ty), Conversion::Signed).retyped(ty),
        }
    }

    /// `x op constant`, for integers.
    pub fn compare_with(&mut self, op: Comparison, x: &Parts, constant: i64) -> Parts {
        let constant = self.constant(constant as u64, x.ty);
        self.compare(op, x, &constant)
    }

    pub fn select(&mut self, condition: &Parts, yes: &Parts, no: &Parts) -> Parts {
        let ty = yes.ty;
        if ty.lanes == 1 {
            return self.partwise(ty, [condition, yes, no], |writer, [condition, yes, no]| {
                writer.b.ins().select(condition, yes, no)
            });
        }
        let mask = self.convert(Conversion::Signed, condition, as_integers(ty).scalar);
        self.partwise(ty, [&mask, yes, no], |writer, [mask, yes, no]| {
            let mask = writer.reinterpret(mask, part_type(ty));
            writer.b.ins().bitselect(mask, yes, no)
        })
    }
}
