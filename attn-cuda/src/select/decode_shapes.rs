//! The `decode` family's tiles. See `decode_loads.cuh` for its teams and rings.

use super::{DECODE_ROWS, Request, Shape};

/// Two blocks of four warps to an SM hide each other's starts and ends. The others are for teams that
/// are larger, and for rings that do not fit.
const WARPS: [usize; 4] = [4, 8, 2, 1];
/// What one block keeps in flight. More gains nothing on an H100.
const RING_BYTES: usize = 72 << 10;
const MOST_STAGES: usize = 6;
/// The output features that one warp sums.
const WARP_FEATURES: usize = 128;

pub(super) fn tiles(request: &Request<'_>) -> &'static [(usize, usize)] {
    match request.group_rows() {
        ..=DECODE_ROWS if request.problem.head_size() > 64 => &[(16, 16), (16, 32)],
        ..=DECODE_ROWS => &[(16, 32), (16, 16)],
        _ => &[(64, 32), (32, 32), (32, 16), (16, 32), (16, 16)],
    }
}

pub(super) fn fit(request: &Request<'_>, rows: usize, keys: usize) -> Option<Shape> {
    // Wide rows are slow to merge, so they get fewer and larger blocks.
    let is_wide = request.problem.value_size() > 2 * WARP_FEATURES;
    let mut warps = is_wide.then_some(8).into_iter().chain(WARPS);
    warps.find_map(|warps| shape(request, rows, keys, warps))
}

fn shape(request: &Request<'_>, rows: usize, keys: usize, warps: usize) -> Option<Shape> {
    let problem = request.problem;
    let is_quantised = problem.kv_scales().is_some();
    if ![16, 32, 64].contains(&rows) || !(keys == 32 || keys == 16 && !is_quantised) {
        return None;
    }
    let width = problem.head_size().max(problem.value_size());
    let value_warps = width.div_ceil(WARP_FEATURES).next_power_of_two().min(4);
    let teams = Some(warps / (rows / 16 * value_warps)).filter(|&teams| teams > 0)?;

    let pitch = |features: usize| {
        (features.next_multiple_of(16 * value_warps) * problem.k().dtype().size())
            .next_multiple_of(128)
    };
    let value_pitch = if problem.values_in_keys() { 0 } else { pitch(problem.value_size()) };
    let key_bytes = pitch(problem.head_size()) + value_pitch + if is_quantised { 8 } else { 0 };
    let slice_bytes = if value_warps > 1 { warps * 16 * keys * 4 } else { 0 };
    let result_bytes = teams * rows * (problem.value_size() + 4) * 4;
    let most_stages =
        (RING_BYTES * warps.div_ceil(4) / (teams * keys * key_bytes)).clamp(2, MOST_STAGES);
    let mut shapes = (2..=most_stages).rev().map(|stages| {
        let shared_bytes = (teams * stages * keys * key_bytes + slice_bytes).max(result_bytes);
        Shape { value_warps, stages, shared_bytes, ..Shape::simple(rows, keys, warps) }
    });
    shapes.find(|shape| shape.shared_bytes <= request.shared_bytes)
}
