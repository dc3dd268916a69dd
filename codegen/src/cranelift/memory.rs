//! Loads and stores, which touch exactly the bytes of the lanes that are wanted.

use cranelift_codegen::ir::{
    BlockArg, InstBuilder, MemFlagsData, StackSlot, StackSlotData, StackSlotKind, Type, Value,
    types,
};
use itertools::Itertools;
use opweld_ir::kernel::{BinaryOp, Conversion, Scalar, Ty};

use super::parts::{Parts, REGISTER, Writer, lane_type, lanes_per_part, part_count, part_type};

pub(super) const UNALIGNED: MemFlagsData = MemFlagsData::new().with_notrap();

/// Where the lanes of an access are.
pub(super) enum Location {
    /// Side by side, from a displaced address.
    Consecutive(Value, i32),
    Scattered(Parts),
}

/// The lanes that are wanted, and where the others are sent instead, so that no lane needs a branch.
pub(super) struct Mask {
    pub lanes: Parts,
    pub decoys: Decoys,
}

/// A word that stays zero, and after it one that is never read.
#[derive(Clone, Copy)]
pub(super) struct Decoys(StackSlot);

const ZERO: i32 = 0;
const SINK: i32 = 8;

impl Writer<'_> {
    pub fn decoys(&mut self) -> Decoys {
        let slot =
            self.b.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, 16, 3));
        let zero = self.b.ins().iconst(types::I64, 0);
        self.b.ins().stack_store(types::I64, zero, slot, ZERO);
        Decoys(slot)
    }

    pub fn element(&mut self, base: &Parts, index: &Parts, of: Scalar) -> Parts {
        let lanes = base.ty.lanes.max(index.ty.lanes);
        let mut offset = self.convert(Conversion::Signed, index, Scalar::I64);
        if of.bytes() > 1 {
            offset = self.binary_with(BinaryOp::ShiftLeft, &offset, of.bytes().ilog2().into());
        }
        let [base, offset] = [base, &offset].map(|x| self.splat(x, lanes));
        self.binary(BinaryOp::Add, &base, &offset)
    }

    pub fn load(&mut self, ty: Ty, at: &Location, mask: Option<&Mask>) -> Parts {
        let by_lane = |writer: &mut Self| {
            writer.assemble(ty, |writer, lane| {
                let (address, offset) = writer.lane_address(ty, at, lane, mask, ZERO);
                writer.b.ins().load(lane_type(ty), UNALIGNED, address, offset)
            })
        };
        let (&Location::Consecutive(address, offset), Some(pieces)) = (at, pieces(ty)) else {
            return by_lane(self);
        };
        let whole = |writer: &mut Self| {
            let load = |(piece, start): (Type, i32)| {
                let value = writer.b.ins().load(piece, UNALIGNED, address, offset + start);
                match in_register(piece) {
                    Some(register) => {
                        let value = writer.b.ins().scalar_to_vector(register, value);
                        writer.reinterpret(value, part_type(ty))
                    }
                    None => value,
                }
            };
            pieces.into_iter().map(load).collect()
        };
        let values = self.whole_if_unmasked(mask, whole, |writer| by_lane(writer).values.to_vec());
        Parts { ty, values: values.into() }
    }

    pub fn store(&mut self, x: &Parts, at: &Location, mask: Option<&Mask>) {
        let by_lane = |writer: &mut Self| {
            for lane in 0..x.ty.lanes {
                let (address, offset) = writer.lane_address(x.ty, at, lane, mask, SINK);
                let value = writer.lane(x, lane);
                writer.b.ins().store(UNALIGNED, value, address, offset);
            }
            Vec::new()
        };
        let (&Location::Consecutive(address, offset), Some(pieces)) = (at, pieces(x.ty)) else {
            by_lane(self);
            return;
        };
        let whole = |writer: &mut Self| {
            for ((piece, start), mut value) in pieces.into_iter().zip(x.values.iter().copied()) {
                if let Some(register) = in_register(piece) {
                    value = writer.reinterpret(value, register);
                    value = writer.b.ins().extractlane(value, 0);
                }
                writer.b.ins().store(UNALIGNED, value, address, offset + start);
            }
            Vec::new()
        };
        self.whole_if_unmasked(mask, whole, by_lane);
    }

    fn lane_address(
        &mut self,
        ty: Ty,
        at: &Location,
        lane: usize,
        mask: Option<&Mask>,
        decoy: i32,
    ) -> (Value, i32) {
        let (address, offset) = match at {
            &Location::Consecutive(start, offset) => {
                (start, offset + (lane * ty.scalar.bytes()) as i32)
            }
            Location::Scattered(addresses) => (self.lane(addresses, lane), 0),
        };
        let Some(Mask { lanes, decoys: Decoys(slot) }) = mask else { return (address, offset) };
        let address =
            if offset == 0 { address } else { self.b.ins().iadd_imm_s(address, offset as i64) };
        let is_wanted = self.lane(lanes, lane);
        let decoy = self.b.ins().stack_addr(types::I64, *slot, decoy);
        (self.b.ins().select(is_wanted, address, decoy), 0)
    }

    /// Most masks turn out to hide nothing, and then the access can take whole registers.
    fn whole_if_unmasked(
        &mut self,
        mask: Option<&Mask>,
        whole: impl FnOnce(&mut Self) -> Vec<Value>,
        by_lane: impl FnOnce(&mut Self) -> Vec<Value>,
    ) -> Vec<Value> {
        let Some(mask) = mask else { return whole(self) };
        let [full, partial, join] = [(); 3].map(|()| self.b.create_block());
        let is_full = self.all(&mask.lanes);
        self.b.ins().brif(is_full, full, &[], partial, &[]);
        self.b.set_cold_block(partial);
        let arguments =
            |values: &[Value]| values.iter().copied().map(BlockArg::Value).collect_vec();

        self.enter(full);
        let values = whole(self);
        self.b.ins().jump(join, &arguments(&values));
        self.enter(partial);
        let values = by_lane(self);
        self.b.ins().jump(join, &arguments(&values));

        let parameter = |value| {
            let ty = self.b.func.dfg.value_type(value);
            self.b.append_block_param(join, ty)
        };
        let joined = values.into_iter().map(parameter).collect();
        self.enter(join);
        joined
    }
}

/// For each part of a vector, the type that moves just its lanes, and its offset in memory.
fn pieces(ty: Ty) -> Option<Vec<(Type, i32)>> {
    let piece = |part: usize| {
        let lanes = (ty.lanes - part * lanes_per_part(ty)).min(lanes_per_part(ty));
        let piece = match lanes * ty.scalar.bytes() {
            _ if ty.lanes == 1 => return None,
            REGISTER => part_type(ty),
            8 => types::I64,
            4 => types::I32,
            _ => return None,
        };
        Some((piece, (part * REGISTER) as i32))
    };
    (0..part_count(ty)).map(piece).collect()
}

/// The vector whose first lane is a piece that does not fill a register.
fn in_register(piece: Type) -> Option<Type> {
    piece.by(REGISTER as u32 / piece.bytes()).filter(|_| !piece.is_vector())
}
