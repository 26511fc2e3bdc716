//! The argument of `refine_blocks`.

use attn_api::Result;
use attn_api::backend::Call;
use bytemuck::{Pod, Zeroable};

use super::arguments::Tensor;
use super::queue::Queue;

/// One warp, with no shared memory.
pub(super) const REFINE_BLOCK: (usize, usize) = (32, 0);

/// Mirrors `refine_blocks.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BlockMask {
    keep: Tensor,
    sizes: [u32; 4],
}

impl BlockMask {
    pub(super) fn of(queue: &Queue, call: &Call<'_>) -> Result<Option<Self>> {
        let problem = call.problem();
        let Some(blocks) = problem.block_mask() else { return Ok(None) };
        let (index, [rows, keys]) = (blocks.tensor(), blocks.size());
        let keep = queue.tensor(call.tensors()[index], &problem.tensors()[index])?;
        Ok(Some(Self { keep, sizes: [rows, keys, blocks.heads_per_entry(), 0].map(|n| n as u32) }))
    }
}
