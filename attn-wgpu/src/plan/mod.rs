//! Schedules a problem for a shape, within the device's limits.

mod dispatches;
mod launch;
mod windows;

use attn_api::backend::{Prepared, Problem};
use attn_api::limits::MAX_SPLITS;
use attn_api::{Choice, Error, Hints, Result};
use attn_sparse::schedule::{Schedule, Splitting, Tiling};

use crate::capabilities::Capabilities;
use crate::context::saturate;
use crate::shape::{Loop, Shape};
use crate::source::FIXED_BINDINGS;
use crate::{WgpuBackend, unsupported, unusable_hint};
use dispatches::{Bounds, Dispatch, Record};
use launch::Launch;
use windows::Addressed;

/// The cache that the keys and values of the heads running together should fit.
const CACHE_BYTES: usize = 16 << 20;
/// The fewest keys that repay a part's start and its merge.
const MIN_PART_KEYS: usize = 256;
/// Partial results past this many bytes are merged in batches, even where a buffer holds more.
const WORKSPACE_BYTES: u64 = 256 << 20;

// Places among the bound tensors, which follow the order of the bindings.
const KEYS: usize = 1;
const VALUES: usize = 2;
const OUT: usize = 3;
const PARTIALS: usize = 5;

/// A schedule that the device can bind and dispatch.
struct Fitted {
    schedule: Schedule,
    /// Q, K, V, the output, the LSE, the partial results, and the expressions' bound tensors.
    tensors: Vec<Option<Addressed>>,
    records: Vec<Record>,
    dispatches: Vec<Dispatch>,
}

pub(crate) fn prepare(
    backend: &WgpuBackend,
    problem: &Problem,
    shape: &Shape,
    hints: &Hints,
) -> Result<Prepared> {
    let is_bound = bound_tensors(&backend.context.capabilities, problem);
    let fitted = fit(backend, problem, shape, hints, &is_bound)?;
    let workspace = fitted.tensors[PARTIALS].as_ref().map_or(0, |slots| slots.whole().bytes());
    let tiling = fitted.schedule.tiling();
    let choice = Choice::new(shape.family, shape.reason())
        .with_tile(tiling.rows(), tiling.keys())
        .with_splits(hints.splits().unwrap_or(fitted.schedule.most_parts()))
        .with_shared_memory(shape.shared_memory);
    let launch = Launch::new(&backend.context, problem, shape, fitted, is_bound)?;
    Ok(Prepared::new(problem, choice, launch).with_workspace(saturate(workspace)))
}

/// Which of the expressions' tensors get one of the bindings that are left: the largest. Each run
/// copies the others into the table, on the device.
fn bound_tensors(device: &Capabilities, problem: &Problem) -> Vec<bool> {
    let spare = device.limits.max_storage_buffers_per_shader_stage - (FIXED_BINDINGS - 1);
    let sizes = problem.tensors().iter().map(|tensor| Addressed::lookup(tensor).whole().bytes());
    let ranked: Vec<(u64, usize)> = sizes.zip(0..).collect();
    let larger = |own| ranked.iter().filter(|&other| other > own).count();
    ranked.iter().map(|own| larger(own) < spare as usize).collect()
}

/// Starts from the fastest schedule. While some item spans more of a tensor than a binding holds,
/// it splits the keys further, unfolds the heads, and at last leaves part of each tile unused.
fn fit(
    backend: &WgpuBackend,
    problem: &Problem,
    shape: &Shape,
    hints: &Hints,
    is_bound: &[bool],
) -> Result<Fitted> {
    let device = &backend.context.capabilities;
    let bounds = bounds(backend, problem, shape);
    // No schedule helps these, and the last ones that would be tried have millions of items.
    let is_too_wide = |tensor: &Addressed| tensor.widest_load() > bounds.window_bytes;
    if let Some(tensor) = loaded(problem, is_bound).find(is_too_wide)
        && !problem.q().shape().contains(&0)
    {
        return Err(unbindable(tensor.name, device));
    }
    let (mut rows, mut keys) = (shape.rows, shape.keys);
    let mut folds = Tiling::fitted(rows, keys, problem, hints).folded_heads() > 1;
    let mut splitting = balanced(device, shape).following(hints);
    loop {
        let tiling =
            if folds { Tiling::folded(rows, keys, problem) } else { Tiling::new(rows, keys) };
        let mut schedule = Schedule::new(&problem.with_blocks_kept(), tiling, splitting)?;
        let tensors = addressed(problem, &schedule, is_bound, bounds);
        let is_large = |tensor: &Addressed| tensor.whole().bytes() > bounds.window_bytes;
        // Sorting by length would scatter neighbouring items over a large tensor's windows.
        if !tensors.iter().flatten().any(is_large) {
            schedule.balance(problem, CACHE_BYTES, 1);
        }
        let slots = tensors[PARTIALS].as_ref().map_or(0, |slots| slots.shape[0]);
        let by_part = tensors[KEYS..=VALUES].iter().flatten().any(is_large);
        let records = dispatches::records(&schedule, slots, by_part)?;
        let index = match dispatches::cut(problem, &schedule, &records, &tensors, bounds) {
            Ok(dispatches) => return Ok(Fitted { schedule, tensors, records, dispatches }),
            Err(index) => index,
        };

        let name = tensors[index].as_ref().map_or("", |tensor| tensor.name);
        let limit = device.binding_bytes();
        let (by_keys, by_rows) = (matches!(index, KEYS | VALUES), !matches!(index, KEYS | VALUES));
        let parts = schedule.most_parts();
        let can_split = parts < MAX_SPLITS && schedule.items().iter().any(|item| item.tiles() > 1);
        if by_rows && folds && problem.group_size() > 1 {
            folds = false;
        } else if by_rows && rows > 1 {
            rows /= 2;
        } else if (by_keys || index > PARTIALS) && can_split && hints.splits().is_none() {
            splitting = Splitting::Always(2 * parts);
        } else if (by_keys || index > PARTIALS) && can_split {
            let reason = format!(
                "with {parts} splits, a part of `{name}` is over the {limit} bytes of a binding"
            );
            return Err(unusable_hint(reason));
        } else if by_keys && keys > 1 {
            keys /= 2;
        } else {
            return Err(unbindable(name, device));
        }
    }
}

fn unbindable(name: &str, device: &Capabilities) -> Error {
    let limit = device.binding_bytes();
    unsupported(format!(
        "a tensor `{name}` whose every tile spans over the {limit} bytes of a binding"
    ))
}

fn balanced(device: &Capabilities, shape: &Shape) -> Splitting {
    // A core holds only one or two workgroups that take this much of its memory.
    let crowding = if shape.shared_memory > 32 << 10 { 4 } else { 1 };
    Splitting::Balanced {
        items: device.busy_workgroups() / crowding,
        min_tiles: MIN_PART_KEYS.div_ceil(shape.keys),
    }
}

fn bounds(backend: &WgpuBackend, problem: &Problem, shape: &Shape) -> Bounds {
    let device = &backend.context.capabilities;
    let slices = problem.value_size().div_ceil(shape.slice);
    // Streaming is bound by memory, which costs about as much as this many rows would.
    let rows = if shape.main_loop == Loop::Decode { 32 } else { shape.rows };
    let operations: usize = crate::source::programs(problem).map(|(_, p)| p.nodes().len()).sum();
    let score_flops = slices * 2 * (problem.head_size() + shape.slice + operations);
    let speed = if shape.main_loop == (Loop::Cooperative { is_half: true }) { 4 } else { 1 };
    let alignment = device.limits.min_storage_buffer_offset_alignment;
    Bounds {
        // Room to align both ends.
        window_bytes: device.binding_bytes().saturating_sub(u64::from(alignment) + 32),
        buffer_bytes: device.buffer_bytes(),
        workgroups: device.limits.max_compute_workgroups_per_dimension as usize,
        submit_tiles: backend.submit_flops.saturating_mul(speed)
            / (rows * shape.keys * score_flops) as u64,
    }
}

fn addressed(
    problem: &Problem,
    schedule: &Schedule,
    is_bound: &[bool],
    bounds: Bounds,
) -> Vec<Option<Addressed>> {
    let tiling = schedule.tiling();
    let rows = tiling.rows().min(problem.longest_query() * tiling.folded_heads());
    let partials = |slots| Addressed::partials(slots, rows, problem.value_size());
    let room = WORKSPACE_BYTES.min(bounds.window_bytes).min(bounds.buffer_bytes);
    let batch = saturate(room / partials(1).whole().bytes().max(1));
    // A merge needs all its parts at once.
    let slots = schedule.partials().min(batch.max(schedule.most_parts()));
    let mut tensors = vec![
        Some(Addressed::queries(problem.q())),
        Some(Addressed::keys(problem.k())),
        Some(Addressed::keys(problem.v())),
        Some(Addressed::results(problem.out())),
        problem.lse().map(Addressed::results),
        (slots > 0).then(|| partials(slots)),
    ];
    tensors.extend(loaded(problem, is_bound).map(Some));
    tensors
}

/// The expressions' bound tensors.
fn loaded(problem: &Problem, is_bound: &[bool]) -> impl Iterator<Item = Addressed> {
    let bound = (0..is_bound.len()).filter(|&index| is_bound[index]);
    bound.map(|index| Addressed::loaded(problem, index))
}
