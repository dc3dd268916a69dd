//! Has the driver encode a tensor map. A launch copies it with its other parameters, and so does a
//! captured graph.

use cudarc::driver::sys::{
    self, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use opweld_ir::kernel::BAND_BYTES;
use opweld_ir::{Bindings, Size};

use super::driver::check;
use crate::GpuError;
use crate::plan::TensorMap;

pub(super) type Encoded = sys::CUtensorMap;

/// The GPU's context must be current.
pub(super) fn encode(map: &TensorMap, address: u64, sizes: &Bindings) -> Result<Encoded, GpuError> {
    // The driver refuses what is out of range, and the compiler gives such calls another kernel.
    let value = |size: &Size| sizes.len(size).map_or(u64::MAX, |len| len as u64);
    let extents = map.extents.each_ref().map(value);
    let strides = map.strides.each_ref().map(value);
    // Elements are only copied, so their width is all that counts.
    let (dtype, bytes) = match map.element_bytes {
        1 => (CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8, 1),
        2 => (CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16, 2),
        _ => (CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32, 4),
    };
    let sides = [BAND_BYTES as u32 / bytes, map.box_lines, 1];
    let steps = [1; 3];
    let mut encoded = Encoded { opaque: [0; 16] };
    // SAFETY: each array has the length that the rank implies, and the address is not followed.
    check(unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            dtype,
            extents.len() as u32,
            std::ptr::without_provenance_mut(address as usize),
            extents.as_ptr(),
            strides.as_ptr(),
            sides.as_ptr(),
            steps.as_ptr(),
            CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    })?;
    Ok(encoded)
}
