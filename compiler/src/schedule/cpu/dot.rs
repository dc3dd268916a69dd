//! Dot products, which take several narrow terms of a sum from each 32-bit lane.

use opweld_ir::kernel::{Dot, Scalar, Val};
use opweld_ir::{DType, Graph, Value};

use crate::analysis::exact::fits_bf16;
use crate::analysis::values::widened_from;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::target::Cpu;

/// What stands for two i8 of a constant panel, which [`Dot::Words`] takes widened.
pub(super) const TWO_BYTES: DType = DType::I16;

/// The one that can multiply these operands, going by how they are made.
pub(super) fn for_operands(cpu: &Cpu, body: &Graph, operands: [Value; 2]) -> Option<Dot> {
    if operands.iter().all(|&operand| fits_bf16(body, operand)) {
        return cpu.dots_pairs.then_some(Dot::Pairs);
    }
    match (widened_from(body, operands[0])?, widened_from(body, operands[1])?, cpu.byte_dot) {
        (DType::U8, DType::I8, Dot::Bytes) | (DType::I8, DType::I8, Dot::SignedBytes) => {
            Some(cpu.byte_dot)
        }
        (DType::U8 | DType::I8, DType::I8, _) => Some(Dot::Words),
        _ => None,
    }
}

/// How many terms a lane has.
pub(super) fn terms(dot: Option<Dot>) -> i64 {
    match dot {
        None => 1,
        Some(Dot::Pairs | Dot::Words) => 2,
        Some(_) => 4,
    }
}

/// A vector of a panel, as a register tile takes it.
pub(super) fn unpacked(stored: Val, dtype: DType) -> Val {
    if dtype != TWO_BYTES {
        return scalar::decode(stored, dtype);
    }
    let both = stored.to(Scalar::I32);
    joined(&[field(both, 0, 8), both >> 8])
}

/// Narrow numbers side by side in each lane, the first lowest. Floats are two that bf16 holds exactly.
pub(super) fn joined<'b>(parts: &[Val<'b>]) -> Val<'b> {
    if parts[0].scalar().is_float() {
        let [first, second] = [parts[0], parts[1]].map(|value| value.bits(Scalar::I32));
        return (first.shift_right_unsigned(16) | (second & !0xffff)).bits(Scalar::F32);
    }
    let bits = 32 / parts.len() as i64;
    let mask = (1 << bits) - 1;
    (1..).zip(&parts[1..]).fold(parts[0] & mask, |lane, (place, &part): (i64, _)| {
        lane | (part & mask) << (place * bits)
    })
}

/// The two values of a pair of bf16, the second first.
pub(super) fn halves(pair: Val) -> [Val; 2] {
    let bits = pair.bits(Scalar::I32);
    [bits & !0xffff, bits << 16].map(|half| half.bits(Scalar::F32))
}

/// The signed number of so many bits at `place` in each lane.
fn field(lane: Val, place: i64, bits: i64) -> Val {
    lane << (32 - (place + 1) * bits) >> (32 - bits)
}

impl<'b> Emitter<'b> {
    pub fn add_product(&self, sum: Val<'b>, [a, b]: [Val<'b>; 2], dot: Option<Dot>) -> Val<'b> {
        match dot {
            None => a.mul_add(b, sum),
            Some(kind) if self.task.machine.cpu().emulates_dots => emulated(kind, [a, b], sum),
            Some(kind) => a.dot(kind, b, sum),
        }
    }
}

fn emulated<'b>(kind: Dot, [a, b]: [Val<'b>; 2], sum: Val<'b>) -> Val<'b> {
    let signed = |place, bits| field(a, place, bits) * field(b, place, bits);
    let mixed = |place| (field(a, place, 8) & 0xff) * field(b, place, 8);
    match kind {
        Dot::Pairs => {
            halves(a).into_iter().zip(halves(b)).fold(sum, |sum, (a, b)| a.mul_add(b, sum))
        }
        Dot::Words => sum + signed(0, 16) + signed(1, 16),
        Dot::Bytes => (0..4).fold(sum, |sum, place| sum + mixed(place)),
        Dot::SignedBytes => (0..4).fold(sum, |sum, place| sum + signed(place, 8)),
        Dot::ByteMatrices => (0..2).fold(sum, |sum, half| {
            let rows = a.shuffle(a, [0, 0, 2, 2].map(|lane| lane + half));
            let columns = b.shuffle(b, [0, 2, 0, 2].map(|lane| lane + half));
            emulated(Dot::SignedBytes, [rows, columns], sum)
        }),
        Dot::BytesToWords => {
            joined(&[0, 1].map(|half| field(sum, half, 16) + mixed(2 * half) + mixed(2 * half + 1)))
        }
    }
}
