//! Each family's tiles, in the order that measurements on an H100 put them, and what they cost in
//! registers and shared memory.

use attn_api::DType;

use super::{DECODE_ROWS, Family, Request, SHORT_ROWS, decode_shapes};

/// wgmma reads its operands from shared memory in rows of this size.
pub(crate) const SWIZZLED_ROW_BYTES: usize = 128;

/// The constants that size a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub(crate) rows: usize,
    pub(crate) keys: usize,
    pub(crate) warps: usize,
    /// Warps that share the same rows, each with part of the output's features.
    pub(crate) value_warps: usize,
    /// Blocks that share the same rows, each with part of the gradients' features.
    pub(crate) slices: usize,
    /// Buffers for keys and values.
    pub(crate) stages: usize,
    pub(crate) q_stages: usize,
    pub(crate) q_in_registers: bool,
    /// Whether a warpgroup runs a softmax under its own product, which takes more registers.
    pub(crate) overlaps: bool,
    /// Whether the running sums of fp8 products have room in shared memory.
    pub(crate) banks_in_shared: bool,
    pub(crate) shared_bytes: usize,
}

impl Shape {
    /// A main kernel's threads and dynamic shared memory.
    pub(crate) fn block(&self) -> (usize, usize) {
        (32 * self.warps, self.shared_bytes)
    }

    pub(super) fn simple(rows: usize, keys: usize, warps: usize) -> Self {
        Self {
            rows,
            keys,
            warps,
            value_warps: 1,
            slices: 1,
            overlaps: false,
            banks_in_shared: false,
            stages: 1,
            q_stages: 1,
            q_in_registers: false,
            shared_bytes: 0,
        }
    }
}

/// The hinted tile, or else the first of the family's that fits.
pub(super) fn choose(family: Family, request: &Request<'_>) -> Option<Shape> {
    let hinted = request.hints.tile();
    let tiles = if hinted.is_some() { hinted.as_slice() } else { tiles(family, request) };
    tiles.iter().find_map(|&(rows, keys)| match family {
        Family::Wgmma => wgmma(request, rows, keys),
        Family::Decode => decode_shapes::fit(request, rows, keys),
        Family::Mma | Family::Tf32 => mma(request, rows, keys),
        Family::Plain => plain(request, rows, keys),
    })
}

fn tiles(family: Family, request: &Request<'_>) -> &'static [(usize, usize)] {
    let width = request.problem.head_size().max(request.problem.value_size());
    match (family, request.group_rows()) {
        (Family::Wgmma, _) => wgmma_tiles(request, width),
        (Family::Decode, _) => decode_shapes::tiles(request),
        (Family::Plain, _) => &[(16, 32), (4, 32)],
        (_, ..=DECODE_ROWS) => &[(16, 32), (16, 16)],
        (Family::Mma, ..=SHORT_ROWS) => &[(64, 64), (64, 32), (32, 32), (32, 16), (16, 16)],
        (Family::Mma, _) if width <= 64 && request.is_plain() => {
            &[(128, 128), (128, 64), (64, 32), (16, 16)]
        }
        (Family::Mma, _) => {
            &[(128, 64), (128, 32), (64, 64), (64, 32), (32, 32), (32, 16), (16, 16)]
        }
        (Family::Tf32, 65..) if (65..=128).contains(&width) => {
            &[(128, 16), (64, 16), (32, 16), (16, 16)]
        }
        (Family::Tf32, _) => &[(64, 32), (64, 16), (32, 16), (16, 16)],
    }
}

/// Three warpgroups keep the tensor cores busier than two. But they leave no registers for
/// expressions, and straddle the blocks that masks are made of. Narrow tiles waste less at a band's
/// edges, and are whole pages more often.
fn wgmma_tiles(request: &Request<'_>, width: usize) -> &'static [(usize, usize)] {
    let has_edges = !request.problem.band().is_open() || request.problem.pages().is_some();
    match width {
        _ if !request.is_plain() => &[(128, 128), (128, 64)],
        _ if request.problem.dtype() == DType::F8E4M3 => &[(192, 128), (128, 128)],
        ..=64 => &[(192, 128), (128, 128), (128, 64)],
        65..=128 if has_edges => &[(192, 64), (128, 64)],
        65..=128 => &[(192, 80), (128, 64)],
        _ if has_edges => &[(128, 128), (128, 64)],
        _ => &[(128, 128), (128, 96), (128, 80), (128, 64)],
    }
}

fn wgmma(request: &Request<'_>, rows: usize, keys: usize) -> Option<Shape> {
    /// The items and the barriers.
    const BOOKKEEPING_BYTES: usize = 1024;
    let problem = request.problem;
    let (is_fp8, size) = (problem.dtype() == DType::F8E4M3, problem.dtype().size());
    let has_instruction =
        if is_fp8 { keys == SWIZZLED_ROW_BYTES } else { keys.is_multiple_of(16) && keys <= 256 };
    // Of the 240 or 160 that a thread has, less what the softmax and the loop need.
    let most_registers = match rows {
        128 if has_instruction => 208,
        192 if has_instruction => 128,
        _ => return None,
    };
    let (sums, weights) = (keys / 2 + problem.value_size() / 2, keys * size / 8);
    let overlaps = !is_fp8 && sums + weights <= most_registers;
    if sums > most_registers || (!overlaps && !is_fp8 && request.hints.tile().is_none()) {
        return None;
    }
    let q_registers = (problem.head_size() * size).div_ceil(32) * 4;
    let q_in_registers = request.is_plain() && sums + weights + q_registers <= most_registers - 16;

    let row_bytes = |features: usize| (features * size).next_multiple_of(SWIZZLED_ROW_BYTES);
    let values = problem.value_size();
    let value_bytes = if is_fp8 { values * SWIZZLED_ROW_BYTES } else { keys * row_bytes(values) };
    let q_bytes = rows * row_bytes(problem.head_size());
    let stage_bytes = keys * row_bytes(problem.head_size()) + value_bytes;
    // Queries that move to registers free their buffer at once. Others need a second one more than
    // the keys need a third, except beside fp8's short steps.
    let buffers: &[_] = if q_in_registers || is_fp8 {
        &[(4, 1), (3, 1), (2, 1)]
    } else {
        &[(4, 2), (3, 2), (2, 2), (2, 1)]
    };
    let fitting = |banks_in_shared: bool| {
        let bank_bytes = if banks_in_shared { 4 * rows * problem.value_size() } else { 0 };
        let mut shapes = buffers.iter().map(|&(stages, q_stages)| {
            let shared_bytes =
                q_stages * q_bytes + stages * stage_bytes + bank_bytes + BOOKKEEPING_BYTES;
            let shape = Shape::simple(rows, keys, 4 + rows / 16);
            Shape {
                stages,
                q_stages,
                q_in_registers,
                overlaps,
                banks_in_shared,
                shared_bytes,
                ..shape
            }
        });
        shapes.find(|shape| shape.shared_bytes <= request.shared_bytes)
    };
    fitting(is_fp8).or_else(|| fitting(false))
}

fn mma(request: &Request<'_>, rows: usize, keys: usize) -> Option<Shape> {
    let problem = request.problem;
    if ![16, 32, 64, 128].contains(&rows) || ![16, 32, 64, 128].contains(&keys) {
        return None;
    }
    let size = problem.out().dtype().size();
    let value_warps = problem.value_size().div_ceil(256);
    let warp_features = problem.value_size().div_ceil(value_warps).next_multiple_of(16);
    // tf32 keeps two sums for each score, and then each weight in two parts.
    let fragment_registers = warp_features / 2 + if size == 4 { keys } else { keys / 2 };
    // Two fragments a warp halve the reads of shared memory.
    let fragments = if rows == 128 && fragment_registers <= 96 { 2 } else { 1 };
    let warps = rows / 16 / fragments * value_warps;
    if fragment_registers > 192 || warps > 8 {
        return None;
    }

    let head_pitch = (problem.head_size() * size).next_multiple_of(32) + 16;
    let value_pitch = value_warps * warp_features * size + 16;
    let scale_bytes = if problem.kv_scales().is_some() { 8 } else { 0 };
    // A block of few rows only streams keys, and needs more of them in flight. A single buffer is
    // worse than any smaller tile.
    let most_stages = if rows <= 32 { 3 } else { 2 };
    let fewest_stages =
        if request.hints.tile().is_some() || (rows, keys) == (16, 16) { 1 } else { 2 };
    let mut shapes = (fewest_stages..=most_stages).rev().map(|stages| {
        let shared_bytes =
            rows * head_pitch + stages * keys * (head_pitch + value_pitch + scale_bytes);
        Shape { value_warps, stages, shared_bytes, ..Shape::simple(rows, keys, warps) }
    });
    shapes.find(|shape| shape.shared_bytes <= request.shared_bytes)
}

fn plain(request: &Request<'_>, rows: usize, keys: usize) -> Option<Shape> {
    if ![4, 16].contains(&rows) || keys != 32 {
        return None;
    }
    let shared_bytes = 4 * (rows * request.problem.head_size().next_multiple_of(32) + keys * 33);
    (shared_bytes <= request.shared_bytes)
        .then_some(Shape { shared_bytes, ..Shape::simple(rows, keys, 4) })
}
