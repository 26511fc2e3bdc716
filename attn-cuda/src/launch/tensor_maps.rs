//! Describes tensors to Hopper's copy engine.

use std::ffi::c_void;

use attn_api::Result;
use attn_api::backend::{Operand, Problem};
use attn_sparse::schedule::Tiling;
use cudarc::driver::sys::{self, CUtensorMap, CUtensorMapDataType as ElementType};

use super::arguments::Params;
use crate::errors::DriverResult;
use crate::select::SWIZZLED_ROW_BYTES;

pub(super) fn encode(
    problem: &Problem,
    params: &Params,
    tiling: Tiling,
) -> Result<[CUtensorMap; 3]> {
    let fold = tiling.folded_heads();
    Ok([
        encode_one(problem.q(), params.q.address, fold, tiling.rows() / fold)?,
        encode_one(problem.k(), params.k.address, 1, params.box_keys as usize)?,
        encode_one(problem.v(), params.v.address, 1, params.box_keys as usize)?,
    ])
}

/// The axes are feature, head, position and batch, so that a box's rows are folded rows.
pub(super) fn encode_one(
    operand: &Operand,
    address: u64,
    heads: usize,
    positions: usize,
) -> Result<CUtensorMap> {
    let size = operand.dtype().size();
    let element = match size {
        1 => ElementType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        _ => ElementType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
    };
    let shape = [3, 1, 2, 0].map(|axis| operand.shape()[axis] as u64);
    // An axis of size 1 has stride 0, and is never stepped along.
    let strides = [1, 2, 0].map(|axis| (operand.strides()[axis] as u64 * size as u64).max(16));
    let box_shape = [SWIZZLED_ROW_BYTES / size, heads, positions, 1].map(|n| n as u32);
    let mut map = CUtensorMap { opaque: [0; 16] };
    // SAFETY: each array has the length that a rank of 4 calls for, and the driver only records
    // the device address.
    let encoded = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            element,
            4,
            address as *mut c_void,
            shape.as_ptr(),
            strides.as_ptr(),
            box_shape.as_ptr(),
            [1; 4].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    encoded.result().while_doing("describing a tensor to the copy engine").map(|()| map)
}
