//! The arguments that only the backward pass has.

use attn_api::backend::Operand;
use bytemuck::{Pod, Zeroable};

use crate::launch::arguments::{Tensor, type_code};

/// `Summing` in `sums.cuh`.
pub(super) const AS_FLOATS: u32 = 0;
pub(super) const FIND_LARGEST: u32 = 1;
pub(super) const AS_INTEGERS: u32 = 2;

/// Mirrors `sides.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Gradients {
    pub(super) d_out: Tensor,
    pub(super) d_lse: Tensor,
    pub(super) d_inputs: [Tensor; 3],
    pub(super) terms: Tensor,
    /// For each element of the tensors' gradients: its sum, and the size of its largest term.
    pub(super) sums: u64,
    pub(super) largest: u64,
    pub(super) has_large_lse: u64,
    pub(super) summing: u32,
    pub(super) has_gaps: u32,
}

/// A gradient that is written from sums. Mirrors `sums.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Summed {
    target: Tensor,
    shape: [u64; 4],
    first_element: u64,
    type_code: u32,
    padding: u32,
}

impl Summed {
    pub(super) fn new(
        address: u64,
        operand: &Operand,
        shape: [usize; 4],
        first_element: usize,
    ) -> Self {
        Self {
            target: Tensor::new(address, operand),
            shape: shape.map(|size| size as u64),
            first_element: first_element as u64,
            type_code: type_code(operand.dtype()),
            padding: 0,
        }
    }
}

/// A row-major tensor of this shape.
pub(super) fn packed(address: u64, [_, b, c, d]: [usize; 4]) -> Tensor {
    Tensor { address, strides: [b * c * d, c * d, d, 1].map(|stride| stride as i64) }
}
