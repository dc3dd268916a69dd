//! Describing a tensor to the copies of compute capability 9.0.

use std::slice;

use opweld_emulator::{Axis, Swizzle, TensorMap};

use super::Out;
use super::context::current;
use super::error::{Code, Result};

/// `CU_TENSOR_MAP_DATA_TYPE_TFLOAT32`.
const TF32: u32 = 11;
const MOST_AXES: u32 = 5;
/// Of `CUtensorMapL2promotion`.
const LAST_PROMOTION: u32 = 3;

/// The bytes of an element of a `CUtensorMapDataType`.
fn element_size(data_type: u32) -> Result<u64> {
    match data_type {
        0 => Ok(1),
        1 | 6 | 9 => Ok(2),
        2 | 3 | 7 | TF32 => Ok(4),
        4 | 5 | 8 => Ok(8),
        // Those that flush subnormals, and those of less than a byte.
        10 | 12..=15 => Err(Code::NotSupported.into()),
        _ => Err(Code::InvalidValue.into()),
    }
}

fn swizzle_of(mode: u32) -> Result<Swizzle> {
    let modes = [Swizzle::None, Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128];
    Ok(*modes.get(mode as usize).ok_or(Code::InvalidValue)?)
}

export! {
    fn cuTensorMapEncodeTiled(
        map: Out<[u8; TensorMap::SIZE]>,
        data_type: u32,
        rank: u32,
        address: u64,
        extents: *const u64,
        strides: *const u64,
        sides: *const u32,
        steps: *const u32,
        interleave: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) {
        Code::NotSupported.unless(current()?.device.model.capability >= 90)?;
        Code::InvalidValue.unless((map.0.addr() as u64).is_multiple_of(TensorMap::ALIGNMENT))?;
        Code::InvalidValue.unless((1..=MOST_AXES).contains(&rank) && promotion <= LAST_PROMOTION)?;
        Code::InvalidValue.unless(interleave <= 2 && fill <= 1)?;
        // Interleaved layouts, and NaN for what is out of bounds, are not emulated.
        Code::NotSupported.unless(interleave == 0 && fill == 0)?;
        let are_given = !(extents.is_null() || strides.is_null() || sides.is_null() || steps.is_null());
        Code::InvalidValue.unless(are_given)?;

        let rank = rank as usize;
        let element = element_size(data_type)?;
        // SAFETY: the caller has a value for each axis, except that the innermost has no stride.
        let axes = unsafe {
            let strides = [&[element], slice::from_raw_parts(strides, rank - 1)].concat();
            let axis = |index| Axis {
                extent: *extents.add(index),
                stride: strides[index],
                side: (*sides.add(index)).into(),
                step: (*steps.add(index)).into(),
            };
            (0..rank).map(axis).collect()
        };
        let rounds = data_type == TF32;
        map.set(TensorMap { address, element, rounds, swizzle: swizzle_of(swizzle)?, axes }.encode()?)
    }
}
