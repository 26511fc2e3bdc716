//! Counts what a plan does, from its list of tiles.

use std::iter::Sum;
use std::ops::Add;
use std::time::Duration;

use attn_api::backend::Problem;
use attn_api::{Feature, Hints, Plan, Result};

use super::time::Time;
use crate::invalid;
use crate::schedule::{Schedule, Splitting, Tiling};

/// The work of a forward pass, or of several added up. Tiles that a tensor drops on the device
/// count as computed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    scores: f64,
    all_scores: f64,
    flops: f64,
    all_flops: f64,
    bytes: f64,
    time: Time,
}

impl Work {
    /// Lists the plan's tiles again, which takes about as long as planning did.
    pub fn of(plan: &Plan) -> Result<Self> {
        let (problem, choice) = (plan.problem(), plan.choice());
        if problem.needs().any(|feature| feature == Feature::Backward) {
            return invalid("plan", "work is counted for the forward pass");
        }
        let problem = &*problem.with_blocks_kept();
        let whole = (problem.longest_rows(), problem.longest_kv_len());
        let (rows, keys) = choice.tile().unwrap_or(whole);
        let tiling = Tiling::fitted(rows, keys, problem, &Hints::new());
        let schedule = Schedule::new(problem, tiling, Splitting::Always(1))?;

        let (heads, features) =
            (problem.q_heads() as f64, problem.head_size() + problem.value_size());
        let areas =
            problem.sequences().map(|sequence| sequence.q_len() as f64 * sequence.kv_len() as f64);
        let (scores, all_scores) = (schedule.scores(problem) as f64, areas.sum::<f64>() * heads);
        let flops_per_score = 2.0 * features as f64;
        Ok(Self {
            scores,
            all_scores,
            flops: scores * flops_per_score,
            all_flops: all_scores * flops_per_score,
            bytes: bytes(problem, &schedule),
            time: Time::of(problem, &schedule, choice.splits(), &choice.costs())?,
        })
    }

    /// The floating-point operations of both products, over the listed tiles.
    pub fn flops(&self) -> f64 {
        self.flops
    }

    /// What every head would add to [`flops`](Self::flops) with no mask at all, not even a causal one.
    pub fn flops_skipped(&self) -> f64 {
        self.all_flops - self.flops
    }

    /// The share of all scores that lies in no listed tile.
    pub fn sparsity(&self) -> f64 {
        saved(self.all_scores, self.scores)
    }

    /// The least memory traffic: each query and each listed key and value read once, and the output
    /// written.
    pub fn bytes(&self) -> f64 {
        self.bytes
    }
}

fn bytes(problem: &Problem, schedule: &Schedule) -> f64 {
    let own_values = if problem.values_in_keys() { 0 } else { problem.value_size() };
    let key_bytes = (problem.head_size() + own_values) * problem.k().dtype().size();
    let queries: usize = problem.sequences().map(|sequence| sequence.q_len()).sum();
    let query_bytes = problem.active_head_count() * problem.head_size() * problem.dtype().size();
    let out = problem.out().shape().iter().product::<usize>() * problem.out().dtype().size();
    schedule.keys_read(problem) as f64 * key_bytes as f64
        + queries as f64 * query_bytes as f64
        + out as f64
}

fn saved(before: f64, after: f64) -> f64 {
    if before > 0.0 { 1.0 - after / before } else { 0.0 }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            scores: self.scores + other.scores,
            all_scores: self.all_scores + other.all_scores,
            flops: self.flops + other.flops,
            all_flops: self.all_flops + other.all_flops,
            bytes: self.bytes + other.bytes,
            time: self.time + other.time,
        }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

/// An estimate of what sparse plans save over dense ones on the same backend. Nothing is run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Savings {
    dense: Work,
    sparse: Work,
}

impl Savings {
    /// Compares the work of the same calls without and with sparsity.
    pub fn new(dense: Work, sparse: Work) -> Self {
        Self { dense, sparse }
    }

    /// The share of the [FLOPs](Work::flops) saved.
    pub fn compute(&self) -> f64 {
        saved(self.dense.flops, self.sparse.flops)
    }

    /// The share of the [memory traffic](Work::bytes) saved.
    pub fn traffic(&self) -> f64 {
        saved(self.dense.bytes, self.sparse.bytes)
    }

    /// The share of the time saved, on the hardware that the backend's kernels were measured on. It
    /// is below 0 where masks cost more than they skip.
    ///
    /// Keys are taken to come from memory, as a model's do, and not from a cache. For a backend from
    /// outside attn-kit, time follows the area of the listed tiles.
    pub fn time(&self) -> f64 {
        saved(self.dense.time.total(), self.sparse.time.total())
    }

    /// The estimated time of the sparse calls, from the measured time of the dense ones. Unlike
    /// [`time`](Self::time), it allows for the speed of your own device.
    pub fn sparse_time(&self, dense: Duration) -> Duration {
        let seconds = dense.as_secs_f64();
        let share = self.sparse.time.share_of(self.dense.time, seconds);
        Duration::try_from_secs_f64(share * seconds).unwrap_or(Duration::MAX)
    }
}
