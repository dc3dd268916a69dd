//! How a value of any kernel type is held in Cranelift's scalars and 128-bit vectors, and how its
//! lanes are moved.

use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::{Endianness, InstBuilder, MemFlagsData, Type, Value, types};
use cranelift_frontend::FunctionBuilder;
use itertools::Itertools;
use opweld_ir::kernel::{Scalar, Ty};
use smallvec::{SmallVec, smallvec};

/// The bytes in a vector register.
pub(super) const REGISTER: usize = 16;

/// One scalar, or as many registers as the lanes fill. Lanes past the last hold anything.
///
/// An f16 is held as its bits. A scalar truth value is an i8 of 0 or 1, and a vector of them is a
/// mask, with all of a lane's bits set or clear and lanes as wide as fill one register.
#[derive(Clone)]
pub(super) struct Parts {
    pub ty: Ty,
    pub values: SmallVec<[Value; 2]>,
}

/// Writes operations on [`Parts`].
pub(super) struct Writer<'f> {
    pub b: FunctionBuilder<'f>,
}

pub(super) fn lane_bytes(ty: Ty) -> usize {
    match ty.scalar {
        Scalar::Bool if ty.lanes > 1 => (REGISTER / ty.lanes.next_power_of_two()).max(1),
        scalar => scalar.bytes(),
    }
}

pub(super) fn lane_type(ty: Ty) -> Type {
    match (ty.scalar, lane_bytes(ty)) {
        (Scalar::F32, _) => types::F32,
        (Scalar::F64, _) => types::F64,
        (_, 1) => types::I8,
        (_, 2) => types::I16,
        (_, 4) => types::I32,
        _ => types::I64,
    }
}

pub(super) fn lanes_per_part(ty: Ty) -> usize {
    if ty.lanes == 1 { 1 } else { REGISTER / lane_bytes(ty) }
}

pub(super) fn part_type(ty: Ty) -> Type {
    lane_type(ty).by(lanes_per_part(ty) as u32).expect("every lane type has a 128-bit vector")
}

pub(super) fn part_count(ty: Ty) -> usize {
    ty.lanes.div_ceil(lanes_per_part(ty))
}

/// The integers that are held as `ty` is.
pub(super) fn as_integers(ty: Ty) -> Ty {
    Ty { scalar: Scalar::integer(lane_bytes(ty)), ..ty }
}

impl Parts {
    pub fn one(ty: Ty, value: Value) -> Self {
        Self { ty, values: smallvec![value] }
    }

    /// The same registers, as a type that is held in the same way.
    pub fn retyped(&self, ty: Ty) -> Self {
        Self { ty, values: self.values.clone() }
    }
}

impl Writer<'_> {
    /// Makes each part of a result from the same part of each operand.
    pub fn partwise<const N: usize>(
        &mut self,
        ty: Ty,
        operands: [&Parts; N],
        mut make: impl FnMut(&mut Self, [Value; N]) -> Value,
    ) -> Parts {
        let part = |part| make(self, operands.map(|operand| operand.values[part]));
        Parts { ty, values: (0..part_count(ty)).map(part).collect() }
    }

    /// Makes each lane of a result from scalars, for what vectors have no instruction.
    pub fn lanewise<const N: usize>(
        &mut self,
        ty: Ty,
        operands: [&Parts; N],
        mut make: impl FnMut(&mut Self, [Parts; N]) -> Parts,
    ) -> Parts {
        self.assemble(ty, |writer, lane| {
            let scalars = operands.map(|operand| writer.extract(operand, lane));
            make(writer, scalars).values[0]
        })
    }

    /// The value with `scalar(lane)` in each lane.
    pub fn assemble(&mut self, ty: Ty, mut scalar: impl FnMut(&mut Self, usize) -> Value) -> Parts {
        if ty.lanes == 1 {
            return Parts::one(ty, scalar(self, 0));
        }
        let mut values = SmallVec::<[Value; 2]>::new();
        for lane in 0..ty.lanes {
            let value = scalar(self, lane);
            let value = self.as_lane(value, ty);
            match (lane % lanes_per_part(ty), values.last_mut()) {
                (place @ 1.., Some(part)) => {
                    *part = self.b.ins().insertlane(*part, value, place as u8);
                }
                _ => values.push(self.b.ins().splat(part_type(ty), value)),
            }
        }
        Parts { ty, values }
    }

    fn as_lane(&mut self, scalar: Value, ty: Ty) -> Value {
        if ty.scalar == Scalar::Bool { self.b.ins().bmask(lane_type(ty), scalar) } else { scalar }
    }

    pub fn reinterpret(&mut self, value: Value, to: Type) -> Value {
        if self.b.func.dfg.value_type(value) == to {
            return value;
        }
        self.b.ins().bitcast(to, MemFlagsData::new().with_endianness(Endianness::Little), value)
    }

    /// `bits` are those of an integer, or of an f64.
    pub fn constant(&mut self, bits: u64, ty: Ty) -> Parts {
        let bits = match ty.scalar {
            Scalar::Bool if ty.lanes > 1 => u64::from(bits != 0).wrapping_neg(),
            Scalar::Bool => (bits != 0).into(),
            Scalar::F32 => (f64::from_bits(bits) as f32).to_bits().into(),
            _ => bits,
        };
        let value = match ty.scalar {
            _ if ty.lanes > 1 => self.vector_constant(ty, |_| bits),
            Scalar::F32 => self.b.ins().f32const(Ieee32::with_bits(bits as u32)),
            Scalar::F64 => self.b.ins().f64const(Ieee64::with_bits(bits)),
            scalar => {
                let kept = u64::MAX >> (64 - 8 * scalar.bytes());
                self.b.ins().iconst(lane_type(ty), (bits & kept) as i64)
            }
        };
        Parts { ty, values: smallvec![value; part_count(ty)] }
    }

    pub fn lane_numbers(&mut self, ty: Ty) -> Parts {
        if ty.lanes == 1 {
            return self.constant(0, ty);
        }
        let part = |first| self.vector_constant(ty, |lane| (first + lane) as u64);
        Parts { ty, values: (0..ty.lanes).step_by(lanes_per_part(ty)).map(part).collect() }
    }

    fn vector_constant(&mut self, ty: Ty, bits: impl Fn(usize) -> u64) -> Value {
        let width = lane_bytes(ty);
        let bytes: [u8; REGISTER] =
            std::array::from_fn(|byte| bits(byte / width).to_le_bytes()[byte % width]);
        let constant = self.b.func.dfg.constants.insert(bytes[..].into());
        self.b.ins().vconst(part_type(ty), constant)
    }

    /// A vector stays as it is.
    pub fn splat(&mut self, x: &Parts, lanes: usize) -> Parts {
        if x.ty.lanes == lanes {
            return x.clone();
        }
        let ty = Ty { lanes, ..x.ty };
        let lane = self.as_lane(x.values[0], ty);
        let value = self.b.ins().splat(part_type(ty), lane);
        Parts { ty, values: smallvec![value; part_count(ty)] }
    }

    /// A lane as it is held, which for a mask is any integer but zero where it is true.
    pub fn lane(&mut self, x: &Parts, lane: usize) -> Value {
        match lanes_per_part(x.ty) {
            1 => x.values[0],
            each => self.b.ins().extractlane(x.values[lane / each], (lane % each) as u8),
        }
    }

    pub fn extract(&mut self, x: &Parts, lane: usize) -> Parts {
        let mut value = self.lane(x, lane);
        if x.ty.scalar == Scalar::Bool && x.ty.lanes > 1 {
            value = self.truth_of(value);
        }
        Parts::one(Ty { lanes: 1, ..x.ty }, value)
    }

    fn truth_of(&mut self, mask_lane: Value) -> Value {
        let bit = self.b.ins().band_imm_u(mask_lane, 1);
        match self.b.func.dfg.value_type(bit) {
            types::I8 => bit,
            _ => self.b.ins().ireduce(types::I8, bit),
        }
    }

    pub fn any(&mut self, mask: &Parts) -> Value {
        self.across_lanes(mask, |b, part| b.ins().vany_true(part), |b, x, y| b.ins().bor(x, y))
    }

    pub fn all(&mut self, mask: &Parts) -> Value {
        self.across_lanes(mask, |b, part| b.ins().vall_true(part), |b, x, y| b.ins().band(x, y))
    }

    fn across_lanes(
        &mut self,
        mask: &Parts,
        of_part: fn(&mut FunctionBuilder, Value) -> Value,
        combine: fn(&mut FunctionBuilder, Value, Value) -> Value,
    ) -> Value {
        let is_full = mask.ty.lanes > 1 && mask.ty.lanes.is_multiple_of(lanes_per_part(mask.ty));
        let truths = if is_full {
            mask.values.iter().map(|&part| of_part(&mut self.b, part)).collect_vec()
        } else {
            (0..mask.ty.lanes).map(|lane| self.extract(mask, lane).values[0]).collect()
        };
        truths[1..].iter().fold(truths[0], |so_far, &truth| combine(&mut self.b, so_far, truth))
    }

    pub fn shuffle(&mut self, a: &Parts, b: &Parts, lanes: &[usize]) -> Parts {
        let source =
            |lane: usize| if lane < a.ty.lanes { (a, lane) } else { (b, lane - a.ty.lanes) };
        let ty = Ty { lanes: lanes.len(), ..a.ty };
        if ty.lanes == 1 || a.ty.lanes == 1 {
            return self.assemble(ty, |writer, lane| {
                let (from, lane) = source(lanes[lane]);
                writer.extract(from, lane).values[0]
            });
        }
        self.pick(ty, |lane| source(lanes[lane]))
    }

    /// A vector whose lanes are the low bytes of the lanes that `source` names. A source that is too
    /// narrow is repeated, which is right for a mask.
    pub fn pick<'p>(&mut self, ty: Ty, source: impl Fn(usize) -> (&'p Parts, usize)) -> Parts {
        let width = lane_bytes(ty);
        let part = |part: usize| {
            // Spare lanes repeat the others, which keeps the pattern one that has an instruction.
            let bytes = std::array::from_fn(|byte| {
                let (from, lane) = source((part * REGISTER + byte) / width % ty.lanes);
                let offset = lane * lane_bytes(from.ty) + byte % width % lane_bytes(from.ty);
                (from.values[offset / REGISTER], (offset % REGISTER) as u8)
            });
            let picked = self.pick_bytes(bytes);
            self.reinterpret(picked, part_type(ty))
        };
        Parts { ty, values: (0..part_count(ty)).map(part).collect() }
    }

    /// A shuffle takes two registers, so any more are merged in one at a time.
    fn pick_bytes(&mut self, mut bytes: [(Value, u8); REGISTER]) -> Value {
        loop {
            let first = bytes[0].0;
            let second = bytes.iter().map(|&(from, _)| from).find(|&from| from != first);
            if second.is_none() && bytes.iter().map(|&(_, byte)| byte).eq(0..REGISTER as u8) {
                return first;
            }
            let second = second.unwrap_or(first);
            let picks = bytes.map(|(from, byte)| byte + if from == first { 0 } else { 16 });
            let picks = self.b.func.dfg.immediates.push(picks[..].into());
            let [a, b] = [first, second].map(|part| self.reinterpret(part, types::I8X16));
            let merged = self.b.ins().shuffle(a, if first == second { a } else { b }, picks);
            for (place, byte) in (0..).zip(&mut bytes) {
                if byte.0 == first || byte.0 == second {
                    *byte = (merged, place);
                }
            }
        }
    }
}
