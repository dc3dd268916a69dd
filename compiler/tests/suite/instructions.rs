//! Each instruction of the kernel IR, at each type and several widths, against Rust's arithmetic.
//! Schedules use only some of these, so a back end's gaps would otherwise show only later.

use itertools::{Itertools, iproduct};
use memmap2::MmapMut;
use opweld::Backend;
use opweld_codegen::{Processor, compile};
use opweld_ir::kernel::BinaryOp::{self, *};
use opweld_ir::kernel::Comparison::{self, *};
use opweld_ir::kernel::Conversion::{self, Signed, Unsigned};
use opweld_ir::kernel::Scalar::{self, *};
use opweld_ir::kernel::UnaryOp::{self, *};
use opweld_ir::kernel::{Argument, Builder, Kernel, Val};

const NUMBERS: [Scalar; 6] = [I8, I16, I32, I64, F32, F64];
const WIDTHS: [usize; 4] = [1, 2, 4, 8];
/// Every pair of sixteen values.
const COUNT: usize = 256;

#[derive(Debug, Clone, Copy)]
enum Operation {
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// By the same amount in every lane.
    Shift(BinaryOp),
    /// The truth value, converted.
    Compare(Comparison, Conversion, Scalar),
    Convert(Conversion, Scalar),
    Fma,
    Lesser,
    AnyLess,
    /// Lanes from both operands, backwards.
    Shuffle,
    LastLane,
    MaskedLoad,
    MaskedStore,
    Gather,
}

/// An integer, sign-extended, or a float.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Number {
    Integer(i64),
    Float(f64),
}

use Number::{Float, Integer};

fn bits(scalar: Scalar) -> usize {
    8 * scalar.bytes()
}

fn wrapped(x: i128, scalar: Scalar) -> Number {
    Integer((x << (128 - bits(scalar)) >> (128 - bits(scalar))) as i64)
}

fn rounded(x: f64, scalar: Scalar) -> Number {
    Float(if scalar == F32 { f64::from(x as f32) } else { x })
}

fn unsigned(x: i64, scalar: Scalar) -> i128 {
    i128::from(x) & ((1 << bits(scalar)) - 1)
}

fn samples(scalar: Scalar) -> [Number; 16] {
    let least = 1i128 << (bits(scalar) - 1);
    let infinity = f64::INFINITY;
    let integers = [
        0,
        1,
        -1,
        2,
        7,
        -7,
        100,
        -129,
        255,
        70001,
        least,
        least - 1,
        least + 1,
        (1 << 60) + (1 << 36) + 1,
        -(1 << 33),
        (1 << 24) + 1,
    ];
    let floats = [
        0.0,
        -0.0,
        0.5,
        -1.5,
        2.5,
        1.0 / 3.0,
        200.7,
        -40000.2,
        3e9,
        -3e9,
        1e19,
        1e30,
        1e-40,
        infinity,
        -infinity,
        f64::NAN,
    ];
    if scalar.is_float() {
        floats.map(|x| rounded(x, scalar))
    } else {
        integers.map(|x| wrapped(x, scalar))
    }
}

fn operations(scalar: Scalar, lanes: usize) -> Vec<Operation> {
    use Operation::*;
    let mut all = vec![Lesser, AnyLess, LastLane];
    all.extend([Add, Sub, Mul, Div].map(Binary));
    all.extend([Eq, Ne, Lt, Le].map(|op| Compare(op, Unsigned, I8)));
    for (conversion, to) in iproduct!([Signed, Unsigned], NUMBERS) {
        all.push(Compare(Lt, conversion, to));
        if to != scalar {
            all.push(Convert(conversion, to));
        }
    }
    if scalar.is_float() {
        all.extend([Neg, Abs, Sqrt, Floor, Ceil, RoundEven].map(Unary));
        all.push(Fma);
    } else {
        let shifts = [ShiftLeft, ShiftRight, ShiftRightUnsigned];
        all.extend([DivUnsigned, And, Or, Xor].into_iter().chain(shifts).map(Binary));
        all.extend(shifts.map(Shift));
        all.extend([LtUnsigned, LeUnsigned].map(|op| Compare(op, Unsigned, I8)));
    }
    if lanes > 1 {
        all.extend([Shuffle, MaskedLoad, MaskedStore, Gather]);
    }
    all
}

impl Operation {
    fn result(self, operands: Scalar) -> Scalar {
        match self {
            Self::Compare(.., to) | Self::Convert(_, to) => to,
            Self::AnyLess => I8,
            _ => operands,
        }
    }

    /// Stores the results for the lanes from `at`. Buffers 0 and 1 are the operands.
    fn emit<'b>(self, k: &'b Builder, scalar: Scalar, lanes: usize, at: Val<'b>, output: usize) {
        let [left, right] = [0, 1].map(|index| k.memory(Argument::Buffer(index), scalar).at(at));
        let [a, b] = [left, right].map(|operand| operand.load(lanes));
        let value = match self {
            Self::Unary(op) => a.unary(op),
            Self::Binary(op @ (Div | DivUnsigned)) if !scalar.is_float() => a.binary(op, b.max(1)),
            Self::Binary(op @ (ShiftLeft | ShiftRight | ShiftRightUnsigned)) => a.binary(op, b & 7),
            Self::Binary(op) => a.binary(op, b),
            Self::Shift(op) => a.binary(op, b.lane(0) & 7),
            Self::Compare(op, conversion, to) => a.compare(op, b).convert(conversion, to),
            Self::Convert(conversion, to) => a.convert(conversion, to),
            Self::Fma => a.mul_add(b, -(a * b)),
            Self::Lesser => a.lt(b).select(a, b),
            Self::AnyLess => a.lt(b).any().convert(Unsigned, I8).splat(lanes),
            Self::Shuffle => a.shuffle(b, (0..lanes).map(|lane| 2 * (lanes - lane) - 1)),
            Self::LastLane => b.lane(lanes - 1).splat(lanes),
            Self::MaskedLoad => right.load_masked(lanes, Some(a.lt(b))),
            Self::MaskedStore => b,
            Self::Gather => {
                right.at(k.lane_numbers(I64, lanes) ^ 1).load_masked(lanes, Some(a.lt(b)))
            }
        };
        let mask = if matches!(self, Self::MaskedStore) { Some(a.lt(b)) } else { None };
        k.memory(Argument::Buffer(output), value.scalar()).at(at).store_masked(value, mask);
    }

    /// `left` and `right` are the lanes of the operands.
    fn expected(self, scalar: Scalar, left: &[Number], right: &[Number], lane: usize) -> Number {
        let a = left[lane];
        let b = right[lane];
        let zero = samples(scalar)[0];
        match (self, a, b) {
            (Self::Unary(op), Float(x), _) => rounded(unary(op, x), scalar),
            (Self::Binary(op), ..) => binary(op, a, b, scalar),
            (Self::Shift(op), ..) => binary(op, a, right[0], scalar),
            (Self::Compare(op, conversion, to), ..) => {
                let truth = if conversion == Signed { -1 } else { 1 };
                convert(Signed, Integer(truth * i64::from(holds(op, a, b))), I64, to)
            }
            (Self::Convert(conversion, to), ..) => convert(conversion, a, scalar, to),
            (Self::Fma, Float(x), Float(y)) if scalar == F32 => {
                Float((x as f32).mul_add(y as f32, -(x as f32 * y as f32)).into())
            }
            (Self::Fma, Float(x), Float(y)) => Float(x.mul_add(y, -(x * y))),
            (Self::Lesser, ..) => [b, a][usize::from(a < b)],
            (Self::AnyLess, ..) => Integer(left.iter().zip(right).any(|(a, b)| a < b).into()),
            (Self::Shuffle, ..) => [left, right].concat()[2 * (left.len() - lane) - 1],
            (Self::LastLane, ..) => right[right.len() - 1],
            (Self::MaskedLoad | Self::MaskedStore, ..) => [zero, b][usize::from(a < b)],
            (Self::Gather, ..) => [zero, right[lane ^ 1]][usize::from(a < b)],
            _ => unreachable!("{self:?} of {scalar:?}"),
        }
    }
}

fn unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        Neg => -x,
        Abs => x.abs(),
        Sqrt => x.sqrt(),
        Floor => x.floor(),
        Ceil => x.ceil(),
        RoundEven => x.round_ties_even(),
    }
}

fn binary(op: BinaryOp, a: Number, b: Number, scalar: Scalar) -> Number {
    let (a, b) = match (a, b) {
        (Integer(a), Integer(b)) => (a, i128::from(b)),
        (Float(a), Float(b)) => {
            let results = [(Add, a + b), (Sub, a - b), (Mul, a * b), (Div, a / b)];
            return rounded(results.iter().find(|result| result.0 == op).unwrap().1, scalar);
        }
        _ => unreachable!("operands have one type"),
    };
    let natural = unsigned(a, scalar);
    let a = i128::from(a);
    let exact = match op {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b.max(1),
        DivUnsigned => natural / b.max(1),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        ShiftLeft => a << (b & 7),
        ShiftRight => a >> (b & 7),
        ShiftRightUnsigned => natural >> (b & 7),
    };
    wrapped(exact, scalar)
}

fn holds(op: Comparison, a: Number, b: Number) -> bool {
    match (op, a, b) {
        (LtUnsigned, Integer(a), Integer(b)) => (a as u64) < b as u64,
        (LeUnsigned, Integer(a), Integer(b)) => a as u64 <= b as u64,
        (Eq, ..) => a == b,
        (Ne, ..) => a != b,
        (Lt, ..) => a < b,
        _ => a <= b,
    }
}

fn convert(conversion: Conversion, x: Number, from: Scalar, to: Scalar) -> Number {
    let least = if conversion == Signed { -1i128 << (bits(to) - 1) } else { 0 };
    let whole = match x {
        Float(x) if to.is_float() => return rounded(x, to),
        Float(x) => (x as i128).clamp(least, least + (1 << bits(to)) - 1),
        Integer(x) if conversion == Signed => x.into(),
        Integer(x) => unsigned(x, from),
    };
    match to {
        F32 => Float((whole as f32).into()),
        F64 => Float(whole as f64),
        _ => wrapped(whole, to),
    }
}

fn encode(numbers: &[Number], scalar: Scalar) -> Vec<u8> {
    let word = |number| match number {
        Integer(x) => x as u64,
        Float(x) if scalar == F32 => (x as f32).to_bits().into(),
        Float(x) => x.to_bits(),
    };
    numbers.iter().flat_map(|&x| word(x).to_le_bytes().into_iter().take(scalar.bytes())).collect()
}

fn decode(bytes: &[u8], scalar: Scalar) -> Number {
    let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    match scalar {
        F32 => Float(f32::from_bits(word as u32).into()),
        F64 => Float(f64::from_bits(word)),
        _ => wrapped(word.into(), scalar),
    }
}

/// Compiles for both architectures, and runs the code for this one.
fn run(kernel: &Kernel, backend: Backend, buffers: &mut [Vec<u8>]) {
    let [x86, arm] = [Processor::X86_64V3, Processor::Aarch64]
        .map(|processor| compile(&[kernel], backend, processor, None).unwrap());
    let image = if cfg!(target_arch = "aarch64") { arm } else { x86 };
    let mut code = MmapMut::map_anon(image.bytes.len()).unwrap();
    code.copy_from_slice(&image.bytes);
    let code = code.make_exec().unwrap();
    let addresses = buffers.iter_mut().map(|buffer| buffer.as_mut_ptr()).collect_vec();
    // SAFETY: the entry is a kernel that reads only its first argument, and stays within the buffers.
    unsafe {
        let entry = code[image.entries[0]..].as_ptr();
        std::mem::transmute::<*const u8, extern "C" fn(*const *mut u8)>(entry)(addresses.as_ptr());
    }
}

#[test]
fn every_instruction_at_every_type() {
    for (&backend, scalar, lanes) in iproduct!(Backend::AVAILABLE, NUMBERS, WIDTHS) {
        let operations = operations(scalar, lanes);
        let k = Builder::default();
        k.repeat(0, COUNT as i64, lanes as i64, |at| {
            for (output, op) in (2..).zip(&operations) {
                op.emit(&k, scalar, lanes, at, output);
            }
        });
        let (left, right): (Vec<_>, Vec<_>) = iproduct!(samples(scalar), samples(scalar)).unzip();
        let mut buffers = vec![encode(&left, scalar), encode(&right, scalar)];
        buffers.extend(operations.iter().map(|op| vec![0; COUNT * op.result(scalar).bytes()]));
        run(&k.finish("all"), backend, &mut buffers);

        for (op, output) in operations.iter().zip(&buffers[2..]) {
            for (index, bytes) in output.chunks(op.result(scalar).bytes()).enumerate() {
                let [a, b] = [&left, &right].map(|all| &all[index / lanes * lanes..][..lanes]);
                let found = decode(bytes, op.result(scalar));
                let expected = op.expected(scalar, a, b, index % lanes);
                // As text, NaNs are equal and the two zeros are not.
                assert_eq!(
                    format!("{found:?}"),
                    format!("{expected:?}"),
                    "{backend}: {op:?} of {scalar:?} {a:?} and {b:?}"
                );
            }
        }
    }
}

/// Each f16, and the f32s on and beside each tie between two of them.
#[test]
fn halves_convert_exactly() {
    let halves = (0..=u16::MAX).map(half::f16::from_bits).collect_vec();
    let near = |x: f32| [0, 0xfff, 0x1000, 0x1001].map(|more| f32::from_bits(x.to_bits() | more));
    let tiny = (0..2048).map(|n| (n as f32 + 0.5) / (1 << 24) as f32);
    let singles = (halves.iter().flat_map(|half| near(half.to_f32())))
        .chain(tiny.flat_map(|tie| [tie.next_down(), tie, tie.next_up(), tie * 1e12]))
        .collect_vec();
    for (&backend, lanes) in iproduct!(Backend::AVAILABLE, [1, 4]) {
        let k = Builder::default();
        let at = |buffer, scalar, index| k.memory(Argument::Buffer(buffer), scalar).at(index);
        k.repeat(0, halves.len() as i64, lanes as i64, |i| {
            at(2, F32, i).store(at(0, I16, i).load(lanes).bits(F16).to(F32));
        });
        k.repeat(0, singles.len() as i64, lanes as i64, |i| {
            at(3, I16, i).store(at(1, F32, i).load(lanes).to(F16).bits(I16));
        });
        let mut buffers = [
            halves.iter().flat_map(|x| x.to_le_bytes()).collect(),
            singles.iter().flat_map(|x| x.to_le_bytes()).collect(),
            vec![0; 4 * halves.len()],
            vec![0; 2 * singles.len()],
        ];
        run(&k.finish("halves"), backend, &mut buffers);

        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for (half, &found) in halves.iter().zip(buffers[2].as_chunks().0) {
            assert!(same(f32::from_le_bytes(found), half.to_f32()), "{backend} widens {half}");
        }
        for (&single, &found) in singles.iter().zip(buffers[3].as_chunks().0) {
            let [found, expected] = [half::f16::from_le_bytes(found), half::f16::from_f32(single)];
            assert!(same(found.to_f32(), expected.to_f32()), "{backend} rounds {single:e}");
        }
    }
}
