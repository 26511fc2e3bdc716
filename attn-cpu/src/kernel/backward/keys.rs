//! Clears the sums of keys and values, and writes them out.

use super::Job;
use super::plan::KeyChunk;
use crate::simd::{Simd, vectorized};

/// # Safety
///
/// No other thread may touch the chunk's sums.
pub(super) unsafe fn clear(job: &Job<'_>, KeyChunk { head, keys }: &KeyChunk) {
    for (sums, width) in job.plan.heads[*head].sums.iter().zip(job.plan.widths) {
        for copy in 0..sums.count {
            let part = sums.part(copy, keys.start * width..keys.end * width);
            // SAFETY: the caller has the chunk to itself.
            unsafe { job.workspace.write(part) }.fill(0.0_f32);
        }
    }
}

/// # Safety
///
/// No other thread may touch the chunk's sums, or its part of the outputs.
pub(super) unsafe fn write<S: Simd>(simd: S, job: &Job<'_>, KeyChunk { head, keys }: &KeyChunk) {
    let head = &job.plan.heads[*head];
    let outputs = [(&job.dk, job.problem.scale()), (&job.dv, 1.0)];
    vectorized!(simd, {
        for (tensor, (output, scale)) in outputs.into_iter().enumerate() {
            let width = job.plan.widths[tensor];
            for key in keys.clone() {
                let at = [head.sequence.kv_batch(), head.index, head.sequence.kv_start() + key];
                let part = key * width..(key + 1) * width;
                // SAFETY: the caller has the chunk to itself.
                unsafe {
                    let total = head.sums[tensor].total(&job.workspace, part, scale);
                    output.write(simd, at, bytemuck::cast_slice(total));
                }
            }
        }
    });
}

/// # Safety
///
/// No other thread may write `dk` or `dv`.
pub(super) unsafe fn zero_unused(job: &Job<'_>) {
    let zeros = vec![0.0; job.plan.widths[0].max(job.plan.widths[1])];
    for (batch, positions) in job.problem.unused_keys() {
        for head in 0..job.problem.kv_heads() {
            for position in positions.clone() {
                for output in [&job.dk, &job.dv] {
                    // SAFETY: the caller has both outputs to itself.
                    unsafe { output.write_floats([batch, head, position], &zeros) };
                }
            }
        }
    }
}
