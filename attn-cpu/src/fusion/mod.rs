//! Kernels for fused jobs: an interpreter that takes one step at a time over tiles that stay in the
//! cache, and a matrix product that hands it each finished tile.

mod arithmetic;
mod functions;
mod machine;
mod memory;
mod product;
mod schedule;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use attn_api::backend::fusion::{FusedCall, FusionBackend, Job, Kind, PreparedJob, Signature};
use attn_api::{Error, Result};

use crate::simd::{self, Simd};
use crate::{CpuBackend, scratch, threads};
use machine::{MAX_ROWS, Machine, TILE_POINTS, Tile};
use memory::Tensors;
use schedule::Schedule;

const CACHED_SCHEDULES: usize = 4096;
/// The least work that is worth waking another thread for.
const POINTS_PER_ITEM: usize = 32 << 10;

impl FusionBackend for CpuBackend {
    fn plan(&self, job: &Job) -> Result<PreparedJob> {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = simd::Avx512::detect() {
            return prepare(simd, job);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = simd::Avx2::detect() {
            return prepare(simd, job);
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        if let Some(simd) = simd::Neon::detect() {
            return prepare(simd, job);
        }
        prepare(simd::Portable::<4, 16>, job)
    }
}

fn prepare<S: Simd>(simd: S, job: &Job) -> Result<PreparedJob> {
    let schedule = schedule_of(job)?;
    Ok(PreparedJob::new(job, schedule.listing.clone(), move |mut call: FusedCall<'_, '_>| {
        let elsewhere = || Error::WrongDevice { tensor: "fused job", backend: "cpu".into() };
        let (job, tensors) = (call.job(), Tensors::of(&mut call).ok_or_else(elsewhere)?);
        match job.kind() {
            Kind::Product => product::run(simd, job, &schedule, &tensors),
            _ => run_tiles(simd, job, &schedule, &tensors),
        }
        Ok(())
    }))
}

fn schedule_of(job: &Job) -> Result<Arc<Schedule>> {
    static KNOWN: LazyLock<Mutex<HashMap<Signature, Arc<Schedule>>>> =
        LazyLock::new(Mutex::default);
    let (signature, mut known) =
        (job.signature(), KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(schedule) = known.get(&signature) {
        return Ok(schedule.clone());
    }
    if known.len() == CACHED_SCHEDULES {
        known.clear();
    }
    let schedule = Arc::new(Schedule::new(job)?);
    known.insert(signature, schedule.clone());
    Ok(schedule)
}

fn run_tiles<S: Simd>(simd: S, job: &Job, schedule: &Schedule, tensors: &Tensors) {
    let columns = job.columns();
    let is_whole = job.kind() == Kind::Rows || columns <= TILE_POINTS;
    let width = if is_whole {
        columns
    } else {
        columns.div_ceil(columns.div_ceil(TILE_POINTS)).next_multiple_of(64)
    };
    // A tile's rows are neighbours along the last axis before the columns.
    let run = job.shape()[job.shape().len() - job.column_axes() - 1];
    let height = (TILE_POINTS / width).clamp(1, MAX_ROWS.min(run));
    let (across, down) = (columns.div_ceil(width), run.div_ceil(height));
    let tiles = job.rows() / run * down * across;
    let per_item = POINTS_PER_ITEM.div_ceil(width * height);
    let items = tiles.div_ceil(per_item);
    threads::share(items, items, &|queue| {
        scratch::with_buffers([schedule.words()], |[words]| {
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
