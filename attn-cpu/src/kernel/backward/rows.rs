//! What is done once for each row: its statistics before the rounds, and its `dq` after them.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::plan::RowBlock;
use super::worker::Worker;
use super::{Job, lines};
use crate::kernel::forward::list_queries;
use crate::kernel::softmax::{self, Exponential};
use crate::kernel::{Lanes, Query};
use crate::simd::{self, Simd, vectorized};

pub(super) const STATISTICS: usize = 4;

/// `[-lse, maximum, factor, delta]` for a line of rows. A weight is
/// `exp((score - lse) - maximum) * factor`, and those two are 0 and 1 unless the LSE is large.
pub(super) type Statistics<V> = [V; STATISTICS];

/// Of a row that has no weights: every score less this LSE is `-inf`.
const EMPTY: Statistics<f32> = [f32::NEG_INFINITY, 0.0, 0.0, 0.0];

pub(super) fn get<S: Simd>(lines: &[Statistics<S::Vector>], row: usize) -> Statistics<f32> {
    lines[row / S::LANES].each_ref().map(|vector| simd::lanes(vector)[row % S::LANES])
}

fn set<S: Simd>(lines: &mut [Statistics<S::Vector>], row: usize, values: Statistics<f32>) {
    for (vector, value) in lines[row / S::LANES].iter_mut().zip(values) {
        simd::lanes_mut(vector)[row % S::LANES] = value;
    }
}

pub(super) fn is_empty([minus_lse, ..]: Statistics<f32>) -> bool {
    minus_lse == f32::NEG_INFINITY
}

fn is_large(job: &Job<'_>, [minus_lse, ..]: Statistics<f32>) -> bool {
    minus_lse.is_finite() && minus_lse.abs() >= job.problem.large_lse()
}

fn sink(job: &Job<'_>, query: &Query) -> f32 {
    job.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks.float([0, query.head, 0, 0]))
}

/// Computes a block's statistics, and clears its `dq`.
///
/// # Safety
///
/// No other thread may touch the block's part of the workspace.
pub(super) unsafe fn prepare<S: Simd>(worker: &mut Worker<'_, S>, block: &RowBlock) {
    let (simd, job) = (worker.panels.state.simd, worker.job);
    // SAFETY: the caller has the block to itself.
    let (statistics, dq) = unsafe {
        (job.workspace.write(block.statistics.all()), job.workspace.write(block.dq.all()))
    };
    dq.fill(0.0_f32);
    let (sequence, live) = worker.list(block);
    (live..statistics.len() * S::LANES).for_each(|lane| set::<S>(statistics, lane, EMPTY));

    let vectors = job.problem.value_size().div_ceil(S::LANES);
    let (out, d_out) = worker.panels.by_rows[1].vectors.split_at_mut(vectors);
    for (row, query) in worker.queries[..live].iter().enumerate() {
        let (batch, position) = (sequence.q_batch(), sequence.q_start() + query.row);
        let at = [batch, query.out_head, position, 0];
        let lse = job.lse.float(at);
        if lse == f32::NEG_INFINITY {
            set::<S>(statistics, row, EMPTY);
            continue;
        }
        job.out.rows(batch, query.out_head, position..position + 1).pack(simd, out, vectors);
        job.d_out.rows(batch, query.out_head, position..position + 1).pack(simd, d_out, vectors);
        let delta = dot(simd, out, d_out) - job.d_lse.map_or(0.0, |d_lse| d_lse.float(at));
        set::<S>(statistics, row, [-lse, 0.0, 1.0, delta]);
    }
    if (0..live).any(|row| is_large(job, get::<S>(statistics, row))) {
        renormalise(worker, block, statistics);
    }
}

fn dot<S: Simd>(simd: S, a: &[S::Vector], b: &[S::Vector]) -> f32 {
    vectorized!(simd, {
        let mut sum = simd.zero();
        for (&a, &b) in a.iter().zip(b) {
            sum = simd.mul_add(a, b, sum);
        }
        simd.sum_each([sum; 4])[0]
    })
}

/// Recomputes the softmax's denominator for the rows whose LSE is too large to hold it.
fn renormalise<S: Simd>(
    worker: &mut Worker<'_, S>,
    block: &RowBlock,
    statistics: &mut [Statistics<S::Vector>],
) {
    let (job, state) = (worker.job, &mut worker.panels.state);
    let (simd, unit) = (state.simd, softmax::score_unit(job.problem));
    fill(state.maxima, softmax::NO_MAXIMUM);
    fill(state.sums, 0.0);
    worker.walk(block, 0..usize::MAX, statistics, &mut |panels, visit| {
        panels.multiply_keys(visit);
        let state = &mut panels.state;
        for (line, queries) in visit.panel.queries.chunks(S::LANES).enumerate() {
            state.change_and_hide(&visit.panel, line, queries, &visit.steps);
            let scores = &mut state.scores.line(line)[..visit.steps.len()];
            lines::shift(simd, unit, &visit.statistics[line][0], scores);
            let line = visit.panel.first_line + line;
            let totals = [&mut state.maxima[line], &mut state.sums[line]];
            let unused = &mut bytemuck::Zeroable::zeroed();
            softmax::update(simd, Lanes::Rows, Exponential::new(1.0), scores, totals, unused);
        }
    });

    let (_, live) = worker.list(block);
    for (row, query) in worker.queries[..live].iter().enumerate() {
        let old @ [minus_lse, .., delta] = get::<S>(statistics, row);
        if is_large(job, old) {
            let keys = worker.panels.state.totals(row / S::LANES, row % S::LANES);
            let sink = sink(job, query) + minus_lse;
            let maximum = keys.maximum.max(sink);
            let sum = keys.sum * (keys.maximum - maximum).exp() + (sink - maximum).exp();
            let factor = if sum == 0.0 { 0.0 } else { sum.recip() };
            set::<S>(statistics, row, [minus_lse, maximum, factor, delta]);
        }
    }
}

pub(super) fn fill<V: Pod>(vectors: &mut [V], value: f32) {
    cast_slice_mut(vectors).fill(value);
}

/// Writes a block's `dq`, padding included.
///
/// # Safety
///
/// No other thread may touch the block's part of the workspace, or its rows of `dq`.
pub(super) unsafe fn write<S: Simd>(worker: &mut Worker<'_, S>, block: &RowBlock) {
    let (simd, job) = (worker.panels.state.simd, worker.job);
    let (sequence, live) = worker.list(block);
    let (line_len, vectors) = (job.plan.widths[0] * S::LANES, job.plan.widths[0] / S::LANES);
    let (queries, staging) = (&worker.queries, &mut *worker.panels.by_rows[0].vectors);
    vectorized!(simd, {
        for (line, queries) in queries.chunks(S::LANES).enumerate() {
            let in_use = live.saturating_sub(line * S::LANES).min(S::LANES);
            if in_use > 0 {
                let part = line * line_len..(line + 1) * line_len;
                // SAFETY: the caller has the block to itself.
                let total = unsafe { block.dq.total(&job.workspace, part, job.problem.scale()) };
                let columns: &[S::Vector] = cast_slice(total);
                for index in 0..vectors {
                    simd.transpose(&columns[index * S::LANES..], 1, &mut staging[index..], vectors);
                }
            }
            fill(&mut staging[in_use * vectors..S::LANES * vectors], 0.0);
            for (query, row) in queries.iter().zip(staging.chunks_exact(vectors)) {
                let at = [sequence.q_batch(), query.head, sequence.q_start() + query.row];
                // SAFETY: as above.
                unsafe { job.dq.write(simd, at, row) };
            }
        }
    });
}

/// # Safety
///
/// No other thread may write the workspace or the sinks' gradient.
pub(super) unsafe fn write_sinks<S: Simd>(job: &Job<'_>) {
    let Some(d_sinks) = &job.d_sinks else { return };
    let (mut sums, mut queries) = (vec![0.0_f64; job.problem.q_heads()], Vec::new());
    for block in &job.plan.blocks {
        queries.clear();
        let live =
            list_queries(job.problem, job.plan.tiling(), block.item.row_tile(), &mut queries);
        // SAFETY: the caller rules out writers.
        let statistics = unsafe { job.workspace.read(block.statistics.all()) };
        for (row, query) in queries[..live].iter().enumerate() {
            let [minus_lse, maximum, factor, delta] = get::<S>(statistics, row);
            let weight = (sink(job, query) + minus_lse - maximum).exp() * factor;
            sums[query.head] -= f64::from(weight) * f64::from(delta);
        }
    }
    for (head, sum) in sums.into_iter().enumerate() {
        // SAFETY: the caller has this output to itself.
        unsafe { d_sinks.write_floats([0, head, 0], &[sum as f32]) };
    }
}
