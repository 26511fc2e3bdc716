//! The main loop: one thread's way through its work items.

use std::ops::Range;

use attn_api::backend::Sequence;
use attn_sparse::schedule::{RowTile, WorkItem};

use super::results::Totals;
use super::softmax::{self, Exponential};
use super::{FEW_ROWS, Job, Lanes, Lines, Query, dots, outer};
use crate::interpret::{Compiled, Interpreter};
use crate::scratch;
use crate::simd::{self, MAX_LANES, Simd, vectorized};
use crate::tensor::Rows;
use crate::threads::Queue;

const MAX_PANEL: usize = if outer::PANEL > dots::PANEL { outer::PANEL } else { dots::PANEL };

/// Runs items from the queue until there are none.
pub(super) fn work<S: Simd>(simd: S, job: &Job<'_>, queue: &Queue) {
    let (problem, plan) = (job.problem, job.plan);
    let features =
        [problem.head_size(), problem.value_size()].map(|n| n.next_multiple_of(MAX_LANES));
    let lines = plan.rows.div_ceil(S::LANES);
    let keys = plan.schedule.tiling().keys();
    // An odd number of cache lines, so that a column of a packed tile spreads over all cache sets.
    let packed = features.map(|features| (features | MAX_LANES) / S::LANES);
    let steps = (keys + outer::BLOCK).next_multiple_of(2);
    let registers =
        |program: &Option<Compiled>| program.as_ref().map_or(0, |p| p.vectors::<S>(keys));

    let lens = [
        lines * features[0],
        lines * features[1],
        lines.max(FEW_ROWS),
        lines.max(FEW_ROWS),
        features[0].max(features[1]),
        MAX_PANEL * steps,
        MAX_PANEL * steps,
        keys * packed[0],
        keys * packed[1],
        registers(&plan.score),
        registers(&plan.mask),
    ];
    scratch::with_buffers(lens, |buffers| {
        let [q, out, maxima, sums, staging, scores, kept, k, v, score, mask] = buffers;
        let interpreter = |compiled, program, registers| {
            Some(Interpreter::new(simd, compiled?, program?, problem, &job.tensors, registers))
        };
        let mut worker = Worker {
            simd,
            job,
            queries: Vec::with_capacity(plan.rows),
            packed: [
                Lines { vectors: k, stride: packed[0] },
                Lines { vectors: v, stride: packed[1] },
            ],
            staging,
            state: State {
                simd,
                lanes: Lanes::Rows,
                head_size: problem.head_size(),
                exponential: Exponential::new(softmax::score_unit(problem)),
                q: Lines { vectors: q, stride: 0 },
                out: Lines { vectors: out, stride: 0 },
                maxima,
                sums,
                scores: Lines { vectors: scores, stride: steps },
                kept: Lines { vectors: kept, stride: steps },
                score: interpreter(plan.score.as_ref(), problem.score(), score),
                mask: interpreter(plan.mask.as_ref(), problem.mask(), mask),
            },
        };
        while let Some(index) = queue.take() {
            worker.run(&plan.schedule.items()[index]);
        }
    });
}

struct Worker<'a, S: Simd> {
    simd: S,
    job: &'a Job<'a>,
    /// The rows of the current tile, padding included.
    queries: Vec<Query>,
    /// A tile of keys and a tile of values, as f32.
    packed: [Lines<'a, S::Vector>; 2],
    /// The rows of one line, on their way in or out.
    staging: &'a mut [S::Vector],
    state: State<'a, S>,
}

/// The online softmax of one tile of rows.
struct State<'a, S: Simd> {
    simd: S,
    lanes: Lanes,
    head_size: usize,
    exponential: Exponential,
    q: Lines<'a, S::Vector>,
    out: Lines<'a, S::Vector>,
    maxima: &'a mut [S::Vector],
    sums: &'a mut [S::Vector],
    /// One panel's scores, and then its weights.
    scores: Lines<'a, S::Vector>,
    /// What the mask program keeps of one panel.
    kept: Lines<'a, S::Vector>,
    score: Option<Interpreter<'a, S>>,
    mask: Option<Interpreter<'a, S>>,
}

/// A few lines of a tile of rows, against one tile of keys.
struct Panel<'a> {
    first_line: usize,
    queries: &'a [Query],
    keys: Range<usize>,
    is_masked: bool,
}

impl<S: Simd> Worker<'_, S> {
    fn run(&mut self, item: &WorkItem) {
        let sequence = self.job.problem.sequence(item.row_tile().sequence());
        let live = self.list_queries(&sequence, item.row_tile());
        if live > 0 {
            self.begin(&sequence, live);
            self.attend(&sequence, item, live);
        }
        self.finish(&sequence, item, live);
    }

    /// Lists the tile's rows, and counts those that are not padding, which come first.
    fn list_queries(&mut self, sequence: &Sequence, tile: RowTile) -> usize {
        let (tiling, band) = (self.job.plan.schedule.tiling(), self.job.problem.band());
        let (rows, heads) = (tiling.folded_rows(sequence, tile.index()), tiling.folded_heads());
        let (mut row, mut head) = (rows.start / heads, rows.start % heads);
        self.queries.clear();
        for _ in rows {
            self.queries.push(Query {
                head: tile.head() + head,
                row,
                keys: band.keys(sequence, row),
            });
            (row, head) = if head + 1 == heads { (row + 1, 0) } else { (row, head + 1) };
        }
        self.queries.partition_point(|query| query.row < sequence.q_len())
    }

    /// Packs the queries into lines, and starts their softmax.
    fn begin(&mut self, sequence: &Sequence, live: usize) {
        let Self { simd, job, ref queries, ref mut staging, ref mut state, .. } = *self;
        state.lanes = if live <= FEW_ROWS { Lanes::Keys } else { Lanes::Rows };
        let rows_per_line = state.lanes.rows_per_line::<S>();
        let stride =
            |features: usize| features.next_multiple_of(MAX_LANES) / S::LANES * rows_per_line;
        state.q.stride = stride(job.problem.head_size());
        state.out.stride = stride(job.problem.value_size());
        let vectors = job.problem.head_size().div_ceil(S::LANES);

        for (line, queries) in queries[..live].chunks(rows_per_line).enumerate() {
            for (query, staged) in queries.iter().zip(staging.chunks_exact_mut(vectors)) {
                let position = sequence.q_start() + query.row;
                let row = job.q.rows(sequence.q_batch(), query.head, position..position + 1);
                row.pack(simd, staged, vectors);
                if let Some([q_scales, k_scales, _]) = &job.input_scales {
                    let kv_head = query.head / job.problem.group_size();
                    let factor = q_scales.float([sequence.index(), query.head, 0, 0])
                        * k_scales.float([sequence.index(), kv_head, 0, 0]);
                    bytemuck::cast_slice_mut(staged)
                        .iter_mut()
                        .for_each(|q: &mut f32| *q *= factor);
                }
            }
            let (staged, state) = (&mut staging[..rows_per_line * vectors], &mut *state);
            vectorized!(simd, {
                staged[queries.len() * vectors..].fill(simd.zero());
                let q = state.q.line(line);
                match state.lanes {
                    Lanes::Keys => q[..vectors].copy_from_slice(staged),
                    Lanes::Rows => {
                        for index in 0..vectors {
                            simd.transpose(
                                &staged[index..],
                                vectors,
                                &mut q[index * S::LANES..],
                                1,
                            );
                        }
                    }
                }
                state.out.line(line).fill(simd.zero());
                state.maxima[line] = simd.splat(softmax::NO_MAXIMUM);
                state.sums[line] = simd.zero();
            });
        }
    }

    fn attend(&mut self, sequence: &Sequence, item: &WorkItem, live: usize) {
        let Self { simd, job, ref queries, ref mut packed, ref mut state, .. } = *self;
        let (schedule, queries, lanes) = (&job.plan.schedule, &queries[..live], state.lanes);
        let kv_head = queries[0].head / job.problem.group_size();
        let (tile_keys, seen) = (schedule.tiling().keys(), band_of(queries));
        let panel_lines = if lanes == Lanes::Rows { outer::PANEL } else { dots::PANEL };
        let panel_rows = panel_lines * lanes.rows_per_line::<S>();
        for program in [&mut state.score, &mut state.mask].into_iter().flatten() {
            program.begin_item(lanes, *sequence, kv_head);
        }

        for run in &schedule.runs()[item.runs()] {
            for tile in run.tiles() {
                let keys = seen.start.max(tile * tile_keys)..seen.end.min((tile + 1) * tile_keys);
                if keys.is_empty() {
                    continue;
                }
                let is_masked = run.is_masked();
                let mask = state.mask.as_mut().filter(|_| is_masked);
                for program in state.score.iter_mut().chain(mask) {
                    program.begin_tile(keys.clone());
                }
                let positions = sequence.kv_start() + keys.start..sequence.kv_start() + keys.end;
                let stored = [job.k, job.v]
                    .map(|all| all.rows(sequence.kv_batch(), kv_head, positions.clone()));

                // The tile is read only once some panel turns out to see it.
                let (mut buffers, mut loaded) = (Some(&mut *packed), stored);
                for (index, queries) in queries.chunks(panel_rows).enumerate() {
                    let first_line = index * panel_lines;
                    let panel = Panel { first_line, queries, keys: keys.clone(), is_masked };
                    let Some(steps) = state.visible_steps(&panel) else { continue };
                    if let Some([k, v]) = buffers.take() {
                        loaded = [load(simd, lanes, stored[0], k), load(simd, lanes, stored[1], v)];
                    }
                    state.attend(&panel, steps, loaded, stored);
                }
            }
        }
    }

    /// Writes the tile's rows, or keeps them as a part and merges if it was the last.
    fn finish(&mut self, sequence: &Sequence, item: &WorkItem, live: usize) {
        let Self { simd, job, ref queries, ref mut staging, ref mut state, .. } = *self;
        let (results, vectors) = (&job.results, job.problem.value_size().div_ceil(S::LANES));
        let write = |row: usize, totals, values: &mut [S::Vector]| {
            // SAFETY: each row belongs to one unsplit item or one merge, and one thread gets each.
            unsafe { results.write(simd, sequence, &queries[row], totals, values) }
        };

        let rows_per_line = state.lanes.rows_per_line::<S>();
        for (line, first) in (0..live).step_by(rows_per_line).enumerate() {
            state.unpack(line, vectors, staging);
            let rows = first..live.min(first + rows_per_line);
            for (row, values) in rows.zip(staging.chunks_exact_mut(vectors)) {
                let totals = state.totals(line, row - first);
                match item.partial() {
                    None => write(row, totals, values),
                    // SAFETY: this thread runs the item, and has not yet finished its part.
                    Some(slot) => unsafe {
                        results.keep(slot, row, totals, bytemuck::cast_slice(values));
                    },
                }
            }
        }

        let values = &mut staging[..vectors];
        if let Some(slot) = item.partial() {
            let Some(merge) = results.finish_part(slot) else { return };
            for row in 0..live {
                // SAFETY: `finish_part` gave this merge.
                let totals = unsafe { results.merge(merge, row, bytemuck::cast_slice_mut(values)) };
                write(row, totals, values);
            }
        }
        for padding in live..queries.len() {
            write(padding, Totals { maximum: softmax::NO_MAXIMUM, sum: 0.0 }, values);
        }
    }
}

/// The keys that any of these rows sees by the band, both of whose ends grow with the row.
fn band_of(queries: &[Query]) -> Range<usize> {
    queries[0].keys.start..queries[queries.len() - 1].keys.end
}

/// A stored tile of keys or values, in a form that the products read.
fn load<'a, S: Simd>(
    simd: S,
    lanes: Lanes,
    stored: Rows<'a>,
    buffer: &'a mut Lines<'_, S::Vector>,
) -> Rows<'a> {
    if lanes == Lanes::Keys && stored.is_vectors::<S>() {
        return stored;
    }
    stored.pack(simd, buffer.vectors, buffer.stride)
}

impl<S: Simd> State<'_, S> {
    /// The steps outside which the band and the mask hide the whole panel, unless they hide it all.
    fn visible_steps(&mut self, panel: &Panel<'_>) -> Option<Range<usize>> {
        let (lanes, keys, band) = (self.lanes, &panel.keys, band_of(panel.queries));
        let (start, end) = (band.start.max(keys.start), band.end.min(keys.end));
        if start >= end {
            return None;
        }
        let steps = lanes.steps_within::<S>(start - keys.start)
            ..lanes.steps_touching::<S>(end - keys.start);
        let Some(mask) = self.mask.as_mut().filter(|_| panel.is_masked) else { return Some(steps) };

        let lines = panel.queries.chunks(lanes.rows_per_line::<S>()).enumerate();
        let visible = lines.filter_map(|(line, queries)| {
            let kept = &mut self.kept.line(line)[steps.clone()];
            mask.run(queries, steps.start, kept);
            softmax::kept_steps(self.simd, kept)
        });
        let visible = visible.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        Some(steps.start + visible.start..steps.start + visible.end)
    }

    /// One step of the online softmax.
    fn attend(
        &mut self,
        panel: &Panel<'_>,
        steps: Range<usize>,
        loaded: [Rows<'_>; 2],
        stored: [Rows<'_>; 2],
    ) {
        let (simd, lanes, first) = (self.simd, self.lanes, panel.first_line);
        let lines = panel.queries.chunks(lanes.rows_per_line::<S>());
        let (count, per_step) = (lines.len(), lanes.keys_per_step::<S>());
        let visible = steps.start * per_step..panel.keys.len().min(steps.end * per_step);
        let [keys, values] = loaded.map(|rows| rows.slice(visible.clone()));

        // Queries times keys.
        let (q, scores) = (self.q.from(first, 0), self.scores.from(0, 0));
        match lanes {
            Lanes::Rows => outer::scores(simd, count, q, keys, self.head_size, scores),
            Lanes::Keys => dots::scores(simd, count, q, keys, scores, stored[1]),
        }

        // Change, hide and exponentiate the scores.
        let mut rescale = [bytemuck::Zeroable::zeroed(); MAX_PANEL];
        for (line, queries) in lines.enumerate() {
            let scores = &mut self.scores.line(line)[..steps.len()];
            if let Some(change) = &mut self.score {
                change.run(queries, steps.start, scores);
            }
            if panel.is_masked {
                softmax::hide_masked(simd, &self.kept.line(line)[steps.clone()], scores);
            }
            softmax::hide_outside_band(simd, lanes, queries, &panel.keys, &steps, scores);
            let totals = [&mut self.maxima[first + line], &mut self.sums[first + line]];
            softmax::update(simd, lanes, self.exponential, scores, totals, &mut rescale[line]);
        }

        // Weights times values.
        let (weights, out) = (self.scores.from(0, 0), self.out.from(first, 0));
        let rescale = &rescale[..count];
        match lanes {
            Lanes::Rows => outer::accumulate(simd, rescale, weights, values, out),
            Lanes::Keys => {
                dots::accumulate(simd, rescale, weights, values, out, stored[0].following())
            }
        }
    }

    /// Copies a line's weighted values into `rows`, as one row of `vectors` vectors after another.
    fn unpack(&mut self, line: usize, vectors: usize, rows: &mut [S::Vector]) {
        let (simd, out) = (self.simd, self.out.line(line));
        match self.lanes {
            Lanes::Keys => rows[..vectors].copy_from_slice(&out[..vectors]),
            Lanes::Rows => vectorized!(simd, {
                for index in 0..vectors {
                    simd.transpose(&out[index * S::LANES..], 1, &mut rows[index..], vectors);
                }
            }),
        }
    }

    fn totals(&self, line: usize, row: usize) -> Totals {
        let (maxima, sums) = (simd::lanes(&self.maxima[line]), simd::lanes(&self.sums[line]));
        let sum = if self.lanes == Lanes::Keys { sums.iter().sum() } else { sums[row] };
        Totals { maximum: maxima[row], sum }
    }
}
