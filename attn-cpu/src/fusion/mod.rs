//! Kernels for fused jobs: an interpreter that takes tiles which stay in the cache through chains
//! of operations in registers, and a matrix product that hands it each finished tile.

mod accumulator;
mod chain;
mod functions;
mod halves;
mod listing;
mod machine;
mod memory;
mod order;
mod product;
mod schedule;
mod strip;
#[cfg(test)]
mod tests;
mod tiles;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use attn_api::backend::fusion::{
    FusedCall, FusionBackend, Job, Kind, Level, PreparedJob, Signature,
};
use attn_api::{Error, Result};

use crate::CpuBackend;
use crate::simd::{self, Simd};
use accumulator::Threaded;
use memory::Tensors;
use schedule::Schedule;

const CACHED_SCHEDULES: usize = 4096;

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
            _ => tiles::run(simd, job, &schedule, &tensors),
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
        && even.strides() == odd.strides()
        && levels[evens] == Level::Point
}
