//! What LLVM IR calls the types, constants and operators of the kernel IR.

use itertools::Itertools;
use opweld_ir::kernel::{BinaryOp, Comparison, Conversion, Scalar, Ty, UnaryOp};

pub(super) fn scalar_name(scalar: Scalar) -> &'static str {
    match scalar {
        Scalar::Bool => "i1",
        Scalar::I8 => "i8",
        Scalar::I16 => "i16",
        Scalar::I32 => "i32",
        Scalar::I64 => "i64",
        Scalar::F16 => "half",
        Scalar::F32 => "float",
        Scalar::F64 => "double",
        Scalar::Address => "ptr",
    }
}

pub(super) fn type_name(Ty { scalar, lanes }: Ty) -> String {
    if lanes == 1 {
        scalar_name(scalar).into()
    } else {
        format!("<{lanes} x {}>", scalar_name(scalar))
    }
}

pub(super) fn constant(bits: u64, Ty { scalar, lanes }: Ty) -> String {
    let number = match scalar {
        Scalar::Bool => (bits != 0).to_string(),
        // LLVM spells a float as the double of the same value.
        Scalar::F32 => format!("0x{:016X}", f64::from(f64::from_bits(bits) as f32).to_bits()),
        Scalar::F64 => format!("0x{bits:016X}"),
        _ => {
            let unused = 64 - 8 * scalar.bytes();
            ((bits as i64) << unused >> unused).to_string()
        }
    };
    if lanes == 1 { number } else { format!("splat ({} {number})", scalar_name(scalar)) }
}

pub(super) fn lane_list(scalar: Scalar, lanes: impl Iterator<Item = usize>) -> String {
    format!("<{}>", lanes.map(|lane| format!("{} {lane}", scalar_name(scalar))).join(", "))
}

pub(super) fn unary_intrinsic(op: UnaryOp) -> Option<&'static str> {
    match op {
        UnaryOp::Neg => None,
        UnaryOp::Abs => Some("fabs"),
        UnaryOp::Sqrt => Some("sqrt"),
        UnaryOp::Floor => Some("floor"),
        UnaryOp::Ceil => Some("ceil"),
        UnaryOp::RoundEven => Some("roundeven"),
    }
}

pub(super) fn binary(op: BinaryOp, scalar: Scalar) -> &'static str {
    match (op, scalar.is_float()) {
        (BinaryOp::Add, true) => "fadd",
        (BinaryOp::Sub, true) => "fsub",
        (BinaryOp::Mul, true) => "fmul",
        (BinaryOp::Div, true) => "fdiv",
        (BinaryOp::Add, _) => "add",
        (BinaryOp::Sub, _) => "sub",
        (BinaryOp::Mul, _) => "mul",
        (BinaryOp::Div, _) => "sdiv",
        (BinaryOp::DivUnsigned, _) => "udiv",
        (BinaryOp::And, _) => "and",
        (BinaryOp::Or, _) => "or",
        (BinaryOp::Xor, _) => "xor",
        (BinaryOp::ShiftLeft, _) => "shl",
        (BinaryOp::ShiftRight, _) => "ashr",
        (BinaryOp::ShiftRightUnsigned, _) => "lshr",
    }
}

pub(super) fn comparison(op: Comparison, scalar: Scalar) -> &'static str {
    match (op, scalar.is_float()) {
        (Comparison::Eq, true) => "fcmp oeq",
        (Comparison::Ne, true) => "fcmp une",
        (Comparison::Lt, true) => "fcmp olt",
        (Comparison::Le, true) => "fcmp ole",
        (Comparison::Eq, _) => "icmp eq",
        (Comparison::Ne, _) => "icmp ne",
        (Comparison::Lt, _) => "icmp slt",
        (Comparison::Le, _) => "icmp sle",
        (Comparison::LtUnsigned, _) => "icmp ult",
        (Comparison::LeUnsigned, _) => "icmp ule",
    }
}

/// An opcode, or the name of an intrinsic.
pub(super) fn cast(conversion: Conversion, from: Scalar, to: Scalar) -> &'static str {
    let signed = conversion == Conversion::Signed;
    let narrows = to.bytes() < from.bytes();
    match (from.is_float(), to.is_float()) {
        _ if conversion == Conversion::Bits => "bitcast",
        (true, true) if narrows => "fptrunc",
        (true, true) => "fpext",
        (true, false) if signed => "@llvm.fptosi.sat",
        (true, false) => "@llvm.fptoui.sat",
        (false, true) if signed => "sitofp",
        (false, true) => "uitofp",
        (false, false) if narrows => "trunc",
        (false, false) if signed => "sext",
        (false, false) => "zext",
    }
}
