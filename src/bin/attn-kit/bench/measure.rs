//! Checks one random problem, then times it with its data on the device.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use attn_api::internal::check_room;
use attn_conformance::{Accuracy, Case, Resident};
use attn_kit::backend::Problem;
use attn_kit::expr::{Bool, Coords};
use attn_kit::masks::{Causal, KeyRange, SlidingWindow};
use attn_kit::{Attention, Choice, DType, Feature, Hints, Pattern, SparseMask, View};

use super::{Job, problem};
use crate::Backend;

const CHECKED_ROWS: usize = 64;
const LARGE_PAGE: usize = 4096;
const WARM_UP: Duration = Duration::from_millis(5);
/// Short, because a GPU slows down as it stays busy.
const TIMED_ON_A_GPU: Duration = Duration::from_millis(40);
const TIMED_ON_THE_HOST: Duration = Duration::from_secs(1);
const FEWEST_CALLS: usize = 3;
const MOST_CALLS: usize = 10_000;

pub struct Measurement {
    pub dtype: DType,
    pub median_ms: f64,
    pub min_ms: f64,
    pub calls: usize,
    pub kept_fraction: f64,
    /// Counting only the kept scores.
    pub flops: f64,
    /// `None` for the backward pass, and under a mask expression, which may leave any key unread.
    pub kv_bytes_per_second: Option<f64>,
    pub accuracy: Accuracy,
    /// With any compilation.
    pub first_plan_ms: f64,
    pub plan_ms: f64,
    pub workspace_bytes: usize,
    pub choice: Choice,
}

pub fn measure(backend: &Backend, job: &Job) -> Result<Measurement> {
    let is_on_host = backend.reaches(&View::from_slice(&[0_f32], &[1])?);
    // Before gigabytes are filled for a shape that will be refused.
    let plain = problem(&Attention::new(), job.shape())?;
    let (size, limit) = (plain.head_size(), backend.features().max_head_size());
    ensure!(size <= limit, "a head size of {size} is past {}'s limit of {limit}", backend.name());
    let (heads, active) = (plain.q_heads(), job.active_heads());
    ensure!(active <= heads, "--active-heads is {active}, but there are {heads} query heads");
    // Every sequence gets a whole page, however few keys it has.
    let (page_size, most) =
        (job.page_size.map_or(1, NonZeroUsize::get), plain.longest_kv_len().max(LARGE_PAGE));
    ensure!(
        page_size <= most,
        "--page-size is {page_size}, past the limit of {most} for this shape"
    );
    let needs = [
        (job.backward, Feature::Backward),
        (job.page_size.is_some(), Feature::Paged),
        (job.kv_dtype.is_some(), Feature::QuantisedKeys),
        (active < heads, Feature::InactiveHeads),
    ];
    for (is_needed, feature) in needs {
        let is_listed = !is_needed || backend.features().has(feature);
        ensure!(is_listed, "{} does not support {feature}", backend.name());
    }
    let (case, kept_fraction) = case(job, is_on_host)?;
    let mut resident = case.upload(backend)?;
    let hints = if job.deterministic { Hints::new().with_determinism() } else { Hints::new() };
    let plan_pass = if job.backward { Resident::plan_backward } else { Resident::plan };
    let run_pass = if job.backward { Resident::run_backward } else { Resident::run };
    let mut timed_plan = || {
        let start = Instant::now();
        plan_pass(&mut resident, &hints).map(|plan| (plan, milliseconds(start.elapsed())))
    };
    let (_, first_plan_ms) = timed_plan()?;
    let (mut plan, plan_ms) = timed_plan()?;

    if job.backward {
        let mut forward = resident.plan(&Hints::new())?;
        resident.run(&mut forward)?;
    }
    run_pass(&mut resident, &mut plan)?;
    let accuracy = case.judge_sample(&resident.outputs()?, CHECKED_ROWS);
    let accuracy = accuracy.with_context(|| format!("{} gave a wrong result", backend.name()))?;

    let mut time = |calls| backend.time(calls, &mut || run_pass(&mut resident, &mut plan));
    let estimate = time(1)?[0].max(Duration::from_micros(1));
    let calls_in = |span: Duration| (span.div_duration_f64(estimate) as usize).min(MOST_CALLS);
    if calls_in(WARM_UP) > 0 {
        time(calls_in(WARM_UP))?;
    }
    let span = if is_on_host { TIMED_ON_THE_HOST } else { TIMED_ON_A_GPU };
    let mut times = time(calls_in(span).max(FEWEST_CALLS))?;
    times.sort_unstable();

    let (problem, median) = (plan.problem(), times[times.len() / 2]);
    let [batch, heads, _, rows, keys, size] = job.shape().map(|size| size as f64);
    // Two products forward, and five backward.
    let per_score = 2.0 * size * if job.backward { 5.0 } else { 2.0 };
    let kv_bytes = kv_bytes(problem).filter(|_| !job.backward);
    Ok(Measurement {
        dtype: problem.dtype(),
        median_ms: milliseconds(median),
        min_ms: milliseconds(times[0]),
        calls: times.len(),
        kept_fraction,
        flops: per_score * batch * heads * rows * keys * kept_fraction / median.as_secs_f64(),
        kv_bytes_per_second: kv_bytes.map(|bytes| bytes as f64 / median.as_secs_f64()),
        accuracy,
        first_plan_ms,
        plan_ms,
        workspace_bytes: plan.workspace_bytes(),
        choice: plan.choice().clone(),
    })
}

/// The case, and the share of its scores that is kept.
fn case(job: &Job, is_on_host: bool) -> Result<(Case, f64)> {
    let [_, heads, _, rows, keys, _] = job.shape();
    // A mask past its limit is refused before any tensor is filled.
    check_room(rows, 64)?;
    let mask = job.mask.map(|name| (name, name.build([heads, rows, keys])));
    if let Some((_, mask)) = &mask {
        problem(&Attention::new().mask(mask.clone()), job.shape())?;
    }
    let mut case = Case::random(job.shape(), job.dtype(is_on_host), 0)?.without_lse();
    // The same options as one mask, which can be counted.
    let mut kept: Arc<dyn SparseMask> = Arc::new(KeyRange::new(0, keys));
    if !is_on_host {
        case = case.position_major();
    }
    if job.causal {
        (case, kept) = (case.causal(), Arc::new(kept.and(Causal)));
    }
    if let Some([left, right]) = job.window {
        let window = SlidingWindow::new(left as usize, right as usize);
        (case, kept) = (case.window(left, right), Arc::new(kept.and(window)));
    }
    if let Some(cap) = job.softcap {
        case = case.softcap(cap);
    }
    if let Some(rate) = job.dropout {
        case = case.dropout(rate, 0);
    }
    if let Some(size) = job.page_size {
        case = case.paged(size.get());
    }
    if let Some(dtype) = job.kv_dtype() {
        case = case.quantised(dtype)?;
    }
    let active = job.active_heads();
    if active < heads {
        case = case.active_heads(&(0..heads).map(|head| head < active).collect::<Vec<_>>());
        kept = Arc::new(kept.and(FirstHeads(active as i32)));
    }
    if job.backward {
        case = case.random_d_out(0)?;
    }
    if let Some((name, mask)) = mask {
        (case, kept) = (name.apply(&mask, case, [heads, rows, keys])?, Arc::new(kept.and(mask)));
    }
    Ok((case, Pattern::of(kept, [1, heads, rows, keys])?.density()))
}

struct FirstHeads(i32);

impl SparseMask for FirstHeads {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.head().lt(self.0)
    }
}

/// The bytes of the keys and values that some query sees, with their scales.
fn kv_bytes(problem: &Problem) -> Option<usize> {
    let band = problem.band();
    let keys = problem.sequences().map(|sequence| {
        band.keys(&sequence, sequence.q_len() - 1).end - band.keys(&sequence, 0).start
    });
    let key_bytes = (problem.head_size() + problem.value_size()) * problem.k().dtype().size();
    let key_bytes =
        key_bytes + problem.kv_scales().map_or(0, |scales| scales.len() * size_of::<f32>());
    let kv_heads = (0..problem.kv_heads()).filter(|&head| problem.is_kv_active(head)).count();
    problem.mask().is_none().then(|| keys.sum::<usize>() * kv_heads * key_bytes)
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
