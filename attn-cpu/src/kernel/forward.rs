//! The main loop: one thread's way through its work items.

use std::ops::Range;

use attn_api::backend::{Dropout, Problem, Sequence};
use attn_sparse::schedule::{RowTile, Tiling, WorkItem};

use super::cache::{Buffers, Stored};
use super::results::Totals;
use super::softmax::{self, Exponential};
use super::state::{MAX_PANEL, Panel, State, band_of};
use super::{FEW_ROWS, Job, Lanes, Lines, Query, outer};
use crate::block_mask;
use crate::interpret::{Compiled, Interpreter};
use crate::plan::Task;
use crate::scratch;
use crate::simd::{MAX_LANES, Simd};
use crate::threads::Queue;

/// Runs items from the queue until there are none.
pub(super) fn work<S: Simd>(simd: S, job: &Job<'_>, queue: &Queue) {
    let (problem, plan) = (job.problem, job.plan);
    let sizes = [problem.head_size(), problem.value_size()];
    let features = sizes.map(|size| size.next_multiple_of(MAX_LANES));
    let few_rows = plan.together() * plan.rows.min(FEW_ROWS);
    let lines = plan.rows.max(few_rows).div_ceil(S::LANES);
    let keys = plan.schedule.tiling().keys();
    // An odd number of cache lines, so that a column of a packed tile spreads over all cache sets.
    let packed = features.map(|features| (features | MAX_LANES) / S::LANES);
    let steps = keys + outer::BLOCK;
    let registers = |program: &Option<Compiled>| program.as_ref().map(|p| p.vectors::<S>(keys));

    let lens = [
        lines * features[0],
        lines * features[1],
        lines.max(few_rows),
        lines.max(few_rows),
        features[0].max(features[1]),
        MAX_PANEL * steps,
        MAX_PANEL * steps,
        keys * packed[0],
        keys * packed[1],
        keys.div_ceil(S::LANES),
        keys.div_ceil(S::LANES),
        registers(&plan.score).unwrap_or(0),
        registers(&plan.mask).unwrap_or(0),
        registers(&plan.dropout).unwrap_or(0),
    ];
    scratch::with_buffers(
        lens,
        |[
            q,
            out,
            maxima,
            sums,
            staging,
            scores,
            kept,
            k,
            v,
            k_scales,
            v_scales,
            score,
            mask,
            dropout,
        ]| {
            let lines = |vectors, stride| Lines { vectors, stride };
            let interpreter = |compiled, program, registers| {
                Some(Interpreter::new(simd, compiled?, program?, problem, &job.tensors, registers))
            };
            let state = State {
                simd,
                lanes: Lanes::Rows,
                sizes,
                exponential: Exponential::new(softmax::score_unit(problem)),
                q: lines(q, 0),
                out: lines(out, 0),
                maxima,
                sums,
                scores: lines(scores, steps),
                kept: lines(kept, steps),
                score: interpreter(plan.score.as_ref(), problem.score(), score),
                mask: interpreter(plan.mask.as_ref(), problem.mask(), mask),
                dropout: interpreter(
                    plan.dropout.as_ref(),
                    problem.dropout().map(Dropout::keep),
                    dropout,
                ),
                dropout_factor: problem.dropout().map_or(1.0, Dropout::factor),
            };
            let buffers = Buffers {
                packed: [lines(k, packed[0]), lines(v, packed[1])],
                packed_starts: Default::default(),
                scales: [k_scales, v_scales],
            };
            let (running, queries) = (Vec::new(), Vec::with_capacity(plan.rows.max(few_rows)));
            let stored = [job; 2].map(Stored::new);
            let mut worker =
                Worker { simd, job, running, queries, stored, buffers, staging, state };
            while let Some(task) = plan.take(queue) {
                match task {
                    Task::Items(items) => worker.run(items),
                    // SAFETY: no item has this head, and the queue gives it to one thread.
                    Task::Zero(head) => unsafe { job.results.zero(head) },
                }
            }
        },
    );
}

struct Worker<'a, S: Simd> {
    simd: S,
    job: &'a Job<'a>,
    /// The items that are running, and their rows one after another, padding included.
    running: Vec<Running<'a>>,
    queries: Vec<Query>,
    /// The current tile of keys, and the next.
    stored: [Stored<'a>; 2],
    buffers: Buffers<'a, S::Vector>,
    /// The rows of one line, on their way in or out.
    staging: &'a mut [S::Vector],
    state: State<'a, S>,
}

struct Running<'a> {
    item: &'a WorkItem,
    sequence: Sequence,
    kv_head: usize,
    /// Its part of the worker's queries, and the end of those that are not padding.
    live: Range<usize>,
    end: usize,
    /// Where its lines start in the state.
    first_line: usize,
}

/// The keys that the band leaves of one tile.
struct KeyTile<'a> {
    owner: &'a Running<'a>,
    keys: Range<usize>,
    is_masked: bool,
}

impl<'a, S: Simd> Worker<'a, S> {
    /// Runs one item, or in turns several that have few rows.
    fn run(&mut self, items: &'a [WorkItem]) {
        let (problem, tiling) = (self.job.problem, self.job.plan.schedule.tiling());
        self.running.clear();
        self.queries.clear();
        let mut first_line = 0;
        for item in items {
            let (tile, start) = (item.row_tile(), self.queries.len());
            let live = list_queries(problem, tiling, tile, &mut self.queries);
            self.running.push(Running {
                item,
                sequence: problem.sequence(tile.sequence()),
                kv_head: tile.head() / problem.group_size(),
                live: start..start + live,
                end: self.queries.len(),
                first_line,
            });
            first_line += live;
        }
        let has_few_rows = self.running[0].live.len() <= FEW_ROWS;
        self.state.begin(if has_few_rows { Lanes::Keys } else { Lanes::Rows });
        (0..items.len()).for_each(|index| self.load_queries(index));
        self.attend();
        (0..items.len()).for_each(|index| self.finish(index));
    }

    fn load_queries(&mut self, index: usize) {
        let Self { simd, job, ref queries, ref mut staging, ref mut state, .. } = *self;
        let Running { sequence, kv_head, ref live, first_line, .. } = self.running[index];
        let vectors = job.problem.head_size().div_ceil(S::LANES);
        let lines = queries[live.clone()].chunks(state.lanes.rows_per_line::<S>());
        for (line, queries) in (first_line..).zip(lines) {
            for (query, staged) in queries.iter().zip(staging.chunks_exact_mut(vectors)) {
                let position = sequence.q_start() + query.row;
                let row = job.q.rows(sequence.q_batch(), query.head, position..position + 1);
                row.pack(simd, staged, vectors);
                if let Some([q_scales, k_scales, _]) = &job.input_scales {
                    let factor = q_scales.float([sequence.index(), query.head, 0, 0])
                        * k_scales.float([sequence.index(), kv_head, 0, 0]);
                    bytemuck::cast_slice_mut(staged)
                        .iter_mut()
                        .for_each(|q: &mut f32| *q *= factor);
                }
            }
            state.begin_line(line, queries.len(), staging);
        }
    }

    fn attend(&mut self) {
        let Self { simd, job, ref queries, ref mut buffers, ref mut state, .. } = *self;
        let (lanes, panel_lines) = (state.lanes, state.panel_lines());
        let with_rows = self.running.iter().filter(|running| !running.live.is_empty());
        let of_each = with_rows.map(|own| key_tiles(job, own, band_of(&queries[own.live.clone()])));
        let mut tiles = in_turns(of_each.collect()).peekable();
        let locate = |stored: &mut Stored<'_>, tile: Option<&KeyTile<'_>>| match tile {
            Some(KeyTile { owner, keys, .. }) => {
                stored.locate(&owner.sequence, owner.kv_head, keys)
            }
            None => stored.clear(),
        };

        let ([mut current, mut next], mut begun) = (self.stored.each_mut(), None);
        locate(next, tiles.peek());
        while let Some(KeyTile { owner, keys, is_masked }) = tiles.next() {
            (current, next) = (next, current);
            locate(next, tiles.peek());
            let mut ahead = current.ahead(lanes, next);
            if lanes == Lanes::Keys && job.plan.wakes_pages {
                ahead.iter().for_each(|ahead| ahead.wake_pages(simd));
            }
            if begun.replace(owner.first_line) != Some(owner.first_line) {
                let programs = [&mut state.score, &mut state.mask, &mut state.dropout];
                for program in programs.into_iter().flatten() {
                    program.begin_item(lanes, owner.sequence, owner.kv_head);
                }
            }
            let mask = state.mask.as_mut().filter(|_| is_masked);
            for program in state.score.iter_mut().chain(mask).chain(&mut state.dropout) {
                program.begin_tile(keys.clone());
            }

            // The tile is read only once some panel turns out to see it.
            let (mut buffers, mut loaded) = (Some(&mut *buffers), None);
            let panels =
                queries[owner.live.clone()].chunks(panel_lines * lanes.rows_per_line::<S>());
            for (index, queries) in panels.enumerate() {
                let first_line = owner.first_line + index * panel_lines;
                let panel = Panel { first_line, queries, keys: keys.clone(), is_masked };
                let Some(steps) = state.visible_steps(&panel) else { continue };
                if let Some(buffers) = buffers.take() {
                    loaded = Some(current.load(simd, lanes, buffers));
                }
                state.attend(&panel, steps, loaded.as_ref().expect("it was loaded"), &mut ahead);
            }
        }
    }

    /// Writes an item's rows, or keeps them as a part and merges if it was the last.
    fn finish(&mut self, index: usize) {
        let Self { simd, job, ref queries, ref mut staging, ref mut state, .. } = *self;
        let Running { item, ref sequence, ref live, end, first_line, .. } = self.running[index];
        let (queries, live) = (&queries[live.start..end], live.len());
        let (results, vectors) = (&job.results, job.problem.value_size().div_ceil(S::LANES));
        let write = |row: usize, totals, values: &mut [S::Vector]| {
            // SAFETY: each row belongs to one unsplit item or one merge, and one thread gets each.
            unsafe { results.write(simd, sequence, &queries[row], totals, values) }
        };

        let rows_per_line = state.lanes.rows_per_line::<S>();
        for (line, first) in (first_line..).zip((0..live).step_by(rows_per_line)) {
            state.end_line(line, staging);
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

/// One element of each list in turn, until all have run out.
fn in_turns<I: Iterator>(mut lists: Vec<I>) -> impl Iterator<Item = I::Item> {
    let mut turn = 0;
    std::iter::from_fn(move || {
        (0..lists.len()).find_map(|_| {
            let own = turn;
            turn = if turn + 1 == lists.len() { 0 } else { turn + 1 };
            lists[own].next()
        })
    })
}

/// Appends a tile's rows in active heads, and counts those that are not padding, which come first.
pub(super) fn list_queries(
    problem: &Problem,
    tiling: Tiling,
    tile: RowTile,
    queries: &mut Vec<Query>,
) -> usize {
    let (sequence, band) = (problem.sequence(tile.sequence()), problem.band());
    let (rows, heads) = (tiling.folded_rows(&sequence, tile.index()), tiling.folded_heads());
    let (mut row, mut head) = (rows.start / heads, rows.start % heads);
    let start = queries.len();
    for _ in rows {
        if let Some(out_head) = problem.out_head(tile.head() + head) {
            let keys = band.keys(&sequence, row);
            queries.push(Query { head: tile.head() + head, out_head, row, keys });
        }
        (row, head) = if head + 1 == heads { (row + 1, 0) } else { (row, head + 1) };
    }
    queries[start..].partition_point(|query| query.row < sequence.q_len())
}

fn key_tiles<'a>(
    job: &'a Job<'_>,
    owner: &'a Running<'a>,
    band: Range<usize>,
) -> impl Iterator<Item = KeyTile<'a>> + use<'a> {
    let item = owner.item;
    let (schedule, size) = (&job.plan.schedule, job.plan.schedule.tiling().keys());
    let runs = schedule.runs()[item.runs()].iter();
    let tiles = runs.flat_map(|run| run.tiles().map(|tile| (tile, run.is_masked())));
    let blocks = block_mask::Lookup::new(job.problem, &job.tensors, schedule, item.row_tile());
    tiles.filter_map(move |(tile, is_masked)| {
        let keys = band.start.max(tile * size)..band.end.min((tile + 1) * size);
        let is_masked = blocks.cuts(&keys)? || is_masked;
        (!keys.is_empty()).then_some(KeyTile { owner, keys, is_masked })
    })
}
