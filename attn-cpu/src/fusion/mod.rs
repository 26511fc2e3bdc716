//! Kernels for fused jobs: an interpreter that takes tiles which stay in the cache through chains
//! of operations in registers, and a matrix product that hands it each finished tile.

mod accumulator;
mod chain;
mod functions;
mod listing;
mod machine;
mod memory;
mod order;
mod product;
mod schedule;
mod strip;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use attn_api::backend::fusion::{
    FusedCall, FusionBackend, Job, Kind, Level, PreparedJob, Signature,
};
use attn_api::{Error, Result};

use crate::simd::{self, Simd};
use crate::{CpuBackend, scratch, threads};
use accumulator::Threaded;
use machine::{MAX_ROWS, Machine, Tile};
use memory::Tensors;
use schedule::Schedule;

const CACHED_SCHEDULES: usize = 4096;
/// The least work that is worth waking another thread for.
const POINTS_PER_ITEM: usize = 32 << 10;
/// Enough for threads of unlike speeds to end together.
const ITEMS_PER_THREAD: usize = 32;

impl FusionBackend for CpuBackend {
    fn plan(&self, job: &Job) -> Result<PreparedJob> {
        prepare_best(job)
    }
}

fn prepare_best(job: &Job) -> Result<PreparedJob> {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = simd::Avx2::detect() {
        // Only products have the arithmetic to use wider vectors.
        return match simd::Avx512::detect() {
            Some(wide) => prepare(simd, wide, job),
            None => prepare(simd, simd, job),
        };
    }
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    if let Some(simd) = simd::Neon::detect() {
        return prepare(simd, simd, job);
    }
    prepare(simd::Portable::<4, 16>, simd::Portable::<4, 16>, job)
}

fn prepare(simd: impl Threaded, wide: impl Simd, job: &Job) -> Result<PreparedJob> {
    let schedule = schedule_of(job)?;
    Ok(PreparedJob::new(job, schedule.listing.clone(), move |mut call: FusedCall<'_, '_>| {
        let elsewhere = || Error::WrongDevice { tensor: "fused job", backend: "cpu".into() };
        let (job, tensors) = (call.job(), Tensors::of(&mut call).ok_or_else(elsewhere)?);
        match job.kind() {
            Kind::Product => product::run(wide, simd, job, &schedule, &tensors),
            _ => run_tiles(simd, job, &schedule, &tensors),
        }
        Ok(())
    }))
}

fn schedule_of(job: &Job) -> Result<Arc<Schedule>> {
    type Known = HashMap<(Signature, bool), Arc<Schedule>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let (key, mut known) = (
        (job.signature(), writes_pairs(job)),
        KNOWN.lock().unwrap_or_else(PoisonError::into_inner),
    );
    if let Some(schedule) = known.get(&key) {
        return Ok(schedule.clone());
    }
    if known.len() == CACHED_SCHEDULES {
        known.clear();
    }
    let schedule = Arc::new(Schedule::new(job, key.1)?);
    known.insert(key, schedule.clone());
    Ok(schedule)
}

/// Whether a job writes the even and the odd elements of the same rows, as RoPE on neighbours does.
fn writes_pairs(job: &Job) -> bool {
    let ([even, odd], Kind::Elementwise) = (job.writes(), job.kind()) else { return false };
    // The accumulator takes the even elements from memory, one for each point.
    let (evens, levels) = (job.program().results()[0].index(), job.levels());
    (even.tensor(), even.offset() + 1) == (odd.tensor(), odd.offset())
        && even.strides().last() == Some(&2)
        && levels[evens] == Level::Point
}

fn run_tiles(simd: impl Threaded, job: &Job, schedule: &Schedule, tensors: &Tensors) {
    let (columns, points) = (job.columns(), machine::tile_points(schedule));
    let is_whole = job.kind() == Kind::Rows || columns <= points;
    let width = if is_whole {
        columns
    } else {
        columns.div_ceil(columns.div_ceil(points)).next_multiple_of(64)
    };
    // A tile's rows are neighbours along the last axis before the columns.
    let run = job.shape()[job.shape().len() - job.column_axes() - 1];
    let height = (points / width).clamp(1, MAX_ROWS.min(run));
    let (across, down) = (columns.div_ceil(width), run.div_ceil(height));
    let tiles = job.rows() / run * down * across;
    // An item's first tile is not prefetched, so a large job has long items.
    let per_item = POINTS_PER_ITEM.div_ceil(width * height);
    let per_item = per_item.max(tiles / (ITEMS_PER_THREAD * threads::available()));
    let items = tiles.div_ceil(per_item);
    threads::share(items, items, &|queue| {
        scratch::with_buffers([machine::words(schedule)], |[words]| {
            let mut machine = Machine::new(simd, job, schedule, tensors, words);
            while let Some(item) = queue.take() {
                for tile in item * per_item..tiles.min((item + 1) * per_item) {
                    let (band, column) = (tile / across, tile % across * width);
                    let (outer, row) = (band / down, band % down * height);
                    let (rows, columns) = (height.min(run - row), width.min(columns - column));
                    // SAFETY: the tile is inside the job, within one run, and no other has its
                    // points. It has whole rows in a row job, and one row if it is long.
                    unsafe {
                        machine.run(Tile { row: outer * run + row, rows, column, columns }, None)
                    };
                }
            }
        });
    });
}
