//! Minifloats to and from f32, by a GPU's own instructions or with plain arithmetic.

use opweld_ir::Minifloat;
use opweld_ir::kernel::{GpuOp, MmaFormat, Scalar, Val};

const INFINITY: i64 = 0x7f80_0000;

/// What [`shrunk_value`] is too small by.
pub fn shrinkage(kind: Minifloat) -> f64 {
    2f64.powi(14 + kind.least_exponent() as i32)
}

/// The low bits of `code`, an i8, read as the fields of an f16, which takes care of subnormals.
/// E4M3's NaN is not recognised.
pub fn shrunk_value(code: Val<'_>, kind: Minifloat) -> Val<'_> {
    let code = code.to(Scalar::I16);
    let half = match kind {
        Minifloat::E4M3 => (code << 7) & 0xbf80,
        Minifloat::E5M2 => code << 8,
        Minifloat::E2M1 => ((code << 12) >> 3) & 0x8e00,
    };
    half.bits(Scalar::F16).to(Scalar::F32)
}

pub fn value(code: Val<'_>, kind: Minifloat) -> Val<'_> {
    if kind == Minifloat::E4M3 && code.has_fp8() {
        return code.on_gpu(GpuOp::FromE4M3, Scalar::F16).to(Scalar::F32);
    }
    let value = shrunk_value(code, kind) * shrinkage(kind);
    match kind {
        Minifloat::E4M3 => value.abs().le(f64::from(kind.largest())).select(value, f64::NAN),
        _ => value,
    }
}

/// The nearest code, as an i8. What is too large becomes NaN, infinity or 6.
pub fn code(x: Val<'_>, kind: Minifloat) -> Val<'_> {
    if kind == Minifloat::E4M3 && x.has_fp8() {
        // The tie between the largest number and the next goes to the largest.
        let code = saturated_code(x, kind);
        return x.abs().gt(464.0).select(code | 0x7f, code);
    }
    code_up_to(
        x,
        kind,
        match kind {
            Minifloat::E4M3 => 480.0,
            Minifloat::E5M2 => 65536.0,
            Minifloat::E2M1 => 6.0,
        },
    )
}

/// What is too large becomes the largest number.
pub fn saturated_code(x: Val<'_>, kind: Minifloat) -> Val<'_> {
    match kind {
        Minifloat::E4M3 if x.has_fp8() => x.on_gpu(GpuOp::ToFp8(MmaFormat::E4M3), Scalar::I8),
        Minifloat::E5M2 if x.has_fp8() => x.on_gpu(GpuOp::ToFp8(MmaFormat::E5M2), Scalar::I8),
        _ => code_up_to(x, kind, kind.largest()),
    }
}

fn code_up_to(x: Val<'_>, kind: Minifloat, limit: f32) -> Val<'_> {
    let bits = x.bits(Scalar::I32);
    let sign_bit = 1 << (kind.bits() - 1);
    let dropped = 23 - kind.mantissa_bits();
    let least = (127 + kind.least_exponent()) << 23;
    let magnitude = (bits & 0x7fff_ffff).min(i64::from(limit.to_bits()));
    let binade = (magnitude & INFINITY).max(least);
    // Beside this number, the addition rounds to the format's spacing, and leaves the count of
    // steps in the last byte. What is put there beforehand takes away the exponent's bias.
    let rounder = binade + ((dropped << 23) + (-(least >> dropped) & 0xff));
    let steps = (magnitude.bits(Scalar::F32) + rounder.bits(Scalar::F32)).bits(Scalar::I32);
    let mut code = steps + (binade >> dropped);
    if kind.bits() < 8 {
        code = code & (sign_bit - 1);
    }
    let signed = code | (bits.shift_right_unsigned(32 - kind.bits()) & sign_bit);
    x.eq(x).select(signed, sign_bit - 1).to(Scalar::I8)
}
