//! One thread's way through the panels of a block of rows.

use std::ops::Range;

use attn_api::backend::{Dropout, Sequence};

use super::plan::{RowBlock, Task, piece};
use super::rows::{self, Statistics};
use super::tensors::Load;
use super::{Job, lines};
use crate::interpret::{Compiled, Interpreter};
use crate::kernel::ahead::Ahead;
use crate::kernel::forward::list_queries;
use crate::kernel::outer::{self, PANEL};
use crate::kernel::softmax::{self, Exponential};
use crate::kernel::state::{Panel, State, band_of};
use crate::kernel::{Lanes, Lines, Query};
use crate::scratch;
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::tensor::{Input, Rows};

/// The most panels that are added to the keys' sums at once.
const HELD: usize = 4;

pub(super) struct Worker<'a, S: Simd> {
    pub(super) job: &'a Job<'a>,
    /// The rows of the current block, padding included.
    pub(super) queries: Vec<Query>,
    /// A tile of keys and a tile of values, as f32.
    packed: [Lines<'a, S::Vector>; 2],
    /// Where the next tile's keys and values are stored.
    next_starts: [Vec<*const u8>; 2],
    pub(super) panels: Panels<'a, S>,
}

/// The current block's rows, and the buffers that one panel goes through.
pub(super) struct Panels<'a, S: Simd> {
    /// Its `out` holds the lines of `d_out`.
    pub(super) state: State<'a, S>,
    /// The queries and `d_out` once more, a row after another.
    pub(super) by_rows: [Lines<'a, S::Vector>; 2],
    /// The gradients of the weights, and then of the scores.
    pub(super) gradients: Lines<'a, S::Vector>,
    /// The dot products, kept for the derivatives if there is a score program.
    pub(super) products: Lines<'a, S::Vector>,
    /// Lines for the results of the loads' programs.
    pub(super) results: Lines<'a, S::Vector>,
    slope: Option<Interpreter<'a, S>>,
    /// The programs of the current loads, in order.
    pub(super) loads: Vec<Interpreter<'a, S>>,
    held: Held<'a, S::Vector>,
    unit: f32,
}

/// Neighbouring panels that saw the same keys, and are not yet in those keys' sums. One panel alone
/// has too few rows to repay loading and storing them.
struct Held<'a, V> {
    /// The scores' gradients and the weights of each.
    panels: [[Lines<'a, V>; 2]; HELD],
    rows: Range<usize>,
    keys: Range<usize>,
}

/// `dk` and `dv`, from one key on.
struct KeySums<'a, V> {
    first_key: usize,
    sums: [Lines<'a, V>; 2],
}

/// A panel, and the keys of one tile that it sees.
pub(super) struct Visit<'a, V> {
    pub(super) panel: Panel<'a>,
    pub(super) steps: Range<usize>,
    /// Of the panel's lines.
    pub(super) statistics: &'a [Statistics<V>],
    keys: Rows<'a>,
    values: Rows<'a>,
    /// This panel's share of the next keys and values.
    ahead: [Ahead<'a>; 2],
}

type Visitor<'v, 'a, S> = &'v mut dyn FnMut(&mut Panels<'a, S>, &Visit<'_, <S as Simd>::Vector>);

/// Lends `work` a worker in this thread's scratch memory, ready to run the programs of `loads`.
pub(super) fn with_worker<S: Simd>(
    simd: S,
    job: &Job<'_>,
    loads: &[Load],
    work: &mut dyn FnMut(&mut Worker<'_, S>),
) {
    let (problem, plan, widths) = (job.problem, &job.plan.forward, job.plan.widths);
    let (lines, keys) = (plan.rows.div_ceil(S::LANES).max(1), job.plan.tiling().keys());
    // An odd number of cache lines, so that a column spreads over all cache sets.
    let strides = widths.map(|width| (width | MAX_LANES) / S::LANES);
    let steps = keys + outer::BLOCK;
    let programs = [
        plan.score.as_ref().zip(problem.score()),
        plan.mask.as_ref().zip(problem.mask()),
        plan.dropout.as_ref().zip(problem.dropout().map(Dropout::keep)),
        job.plan.slope.as_ref().zip(problem.slope()),
    ];
    let of_loads = || loads.iter().flat_map(|load| load.programs(problem));
    let all = programs.into_iter().flatten().chain(of_loads());
    let lens = [
        lines * widths[0],
        lines * widths[1],
        lines * S::LANES * strides[0],
        lines * S::LANES * strides[1],
        keys * strides[0],
        keys * strides[1],
        2 * lines,
        ((4 + 2 * HELD) * PANEL + Load::RESULTS) * steps,
        all.map(|(compiled, _)| compiled.vectors::<S>(keys)).sum(),
    ];
    scratch::with_buffers(
        lens,
        |[q, d_out, q_rows, d_out_rows, k, v, totals, mut rest, mut registers]| {
            let lines_of = |vectors, stride| Lines { vectors, stride };
            let mut panel =
                || lines_of(rest.split_off_mut(..PANEL * steps).expect("it was counted"), steps);
            let [scores, kept, gradients, products] = [(); 4].map(|()| panel());
            let held = [(); HELD].map(|()| [panel(), panel()]);
            let mut interpreter = |(compiled, program)| {
                let memory = registers.split_off_mut(..Compiled::vectors::<S>(compiled, keys));
                let memory = memory.expect("it was counted");
                Interpreter::new(simd, compiled, program, problem, &job.tensors, memory)
            };
            let [score, mask, dropout, slope] =
                programs.map(|program| program.map(&mut interpreter));
            let (maxima, sums) = totals.split_at_mut(lines);
            let state = State {
                simd,
                lanes: Lanes::Rows,
                sizes: [problem.head_size(), problem.value_size()],
                exponential: Exponential::new(1.0),
                q: lines_of(q, widths[0]),
                out: lines_of(d_out, widths[1]),
                maxima,
                sums,
                scores,
                kept,
                score,
                mask,
                dropout,
                dropout_factor: problem.dropout().map_or(1.0, Dropout::factor),
            };
            let panels = Panels {
                state,
                by_rows: [lines_of(q_rows, strides[0]), lines_of(d_out_rows, strides[1])],
                gradients,
                products,
                results: lines_of(rest, steps),
                slope,
                loads: of_loads().map(interpreter).collect(),
                held: Held { panels: held, rows: 0..0, keys: 0..0 },
                unit: softmax::score_unit(problem),
            };
            let packed = [lines_of(k, strides[0]), lines_of(v, strides[1])];
            let (queries, next_starts) = (Vec::with_capacity(plan.rows), Default::default());
            work(&mut Worker { job, queries, packed, next_starts, panels });
        },
    );
}

impl<'a, S: Simd> Worker<'a, S> {
    /// Lists a block's rows, and gives its sequence and the number of rows that are not padding.
    pub(super) fn list(&mut self, block: &RowBlock) -> (Sequence, usize) {
        let (problem, tile) = (self.job.problem, block.item.row_tile());
        self.queries.clear();
        let live = list_queries(problem, self.job.plan.tiling(), tile, &mut self.queries);
        (problem.sequence(tile.sequence()), live)
    }

    /// Visits every panel of a block that sees any of these key tiles.
    pub(super) fn walk(
        &mut self,
        block: &RowBlock,
        key_tiles: Range<usize>,
        statistics: &[Statistics<S::Vector>],
        visit: Visitor<'_, 'a, S>,
    ) {
        let mut runs = self.job.plan.runs(block, key_tiles).peekable();
        if runs.peek().is_none() {
            return;
        }
        let (sequence, live) = self.list(block);
        if live == 0 {
            return;
        }
        let Self { job, ref queries, ref mut packed, ref mut next_starts, ref mut panels } = *self;
        let (simd, queries, size) = (panels.state.simd, &queries[..live], job.plan.tiling().keys());
        let (kv_head, band) = (queries[0].head / job.problem.group_size(), band_of(queries));
        panels.load(job, &sequence, queries, statistics);
        panels
            .programs(true)
            .for_each(|program| program.begin_item(Lanes::Rows, sequence, kv_head));

        let tiles = runs.flat_map(|(tiles, is_masked)| tiles.map(move |tile| (tile, is_masked)));
        let tiles = tiles.filter_map(|(tile, is_masked)| {
            let keys = band.start.max(tile * size)..band.end.min((tile + 1) * size);
            let positions = || sequence.kv_start() + keys.start..sequence.kv_start() + keys.end;
            let rows = |all: Input<'a>| all.rows(sequence.kv_batch(), kv_head, positions());
            let stored = (!keys.is_empty()).then(|| [job.k, job.v].map(rows))?;
            Some((keys, is_masked, stored))
        });
        let mut tiles = tiles.peekable();
        while let Some((keys, is_masked, stored)) = tiles.next() {
            panels.programs(is_masked).for_each(|program| program.begin_tile(keys.clone()));
            let [k_starts, v_starts] = next_starts;
            let next = tiles.peek().map(|(.., [k, v])| [k.listed(k_starts), v.listed(v_starts)]);
            let count = queries.len().div_ceil(PANEL * S::LANES);

            // The tile is read only once some panel turns out to see it.
            let (mut buffers, mut loaded) = (Some(&mut *packed), stored);
            for (index, queries) in queries.chunks(PANEL * S::LANES).enumerate() {
                let first_line = index * PANEL;
                let panel = Panel { first_line, queries, keys: keys.clone(), is_masked };
                let Some(steps) = panels.state.visible_steps(&panel) else { continue };
                if let Some([k, v]) = buffers.take() {
                    loaded = [
                        stored[0].pack(simd, k.vectors, k.stride),
                        stored[1].pack(simd, v.vectors, v.stride),
                    ];
                }
                let [keys, values] = loaded.map(|rows| rows.slice(steps.clone()));
                let statistics = &statistics[first_line..];
                let share = |rows: Rows<'_>| piece(rows.count(), index, count);
                let ahead = next.filter(|[keys, _]| !share(*keys).is_empty());
                let ahead = ahead.map(|all| all.map(|rows| Ahead::new(rows.slice(share(rows)))));
                let ahead = ahead.unwrap_or_default();
                visit(panels, &Visit { panel, steps, statistics, keys, values, ahead });
            }
        }
    }

    /// Adds a task's tiles to the sums of `dq`, `dk` and `dv`.
    ///
    /// # Safety
    ///
    /// Only other tasks of the same round may run meanwhile.
    pub(super) unsafe fn accumulate(&mut self, task: &Task) {
        let (plan, workspace) = (self.job.plan, &self.job.workspace);
        let tile = plan.tiling().keys();
        let first_key = task.key_tiles.start * tile;
        let end_key = plan.heads[task.head].sequence.kv_len().min(task.key_tiles.end * tile);
        let sums = [0, 1].map(|tensor| {
            let (sums, width) = (plan.heads[task.head].sums[tensor], plan.widths[tensor]);
            let part = sums.part(task.key_copy, first_key * width..end_key * width);
            // SAFETY: no other task of the round has these keys of this copy.
            Lines { vectors: unsafe { workspace.write(part) }, stride: width / S::LANES }
        });
        let mut keys = KeySums { first_key, sums };
        for block in plan.blocks_of(task) {
            // SAFETY: no round writes statistics, and no other task of this one has this `dq`.
            let (statistics, dq) = unsafe {
                (
                    workspace.read(block.statistics.all()),
                    workspace.write(block.dq.copy(task.row_copy)),
                )
            };
            let mut dq = Lines { vectors: dq, stride: plan.widths[0] };
            self.walk(block, task.key_tiles.clone(), statistics, &mut |panels, visit| {
                panels.differentiate(visit);
                panels.add_to_rows(visit, dq.from(visit.panel.first_line, 0));
                panels.hold(visit, &mut keys);
            });
            self.panels.add_to_keys(&mut keys);
        }
    }
}

impl<'a, S: Simd> Panels<'a, S> {
    fn programs(&mut self, is_masked: bool) -> impl Iterator<Item = &mut Interpreter<'a, S>> {
        let State { score, mask, dropout, .. } = &mut self.state;
        let mask = mask.as_mut().filter(|_| is_masked);
        [score, dropout, &mut self.slope].into_iter().flatten().chain(mask).chain(&mut self.loads)
    }

    /// Loads the queries and `d_out`, both by rows and as lines.
    fn load(
        &mut self,
        job: &Job<'_>,
        sequence: &Sequence,
        queries: &[Query],
        statistics: &[Statistics<S::Vector>],
    ) {
        let State { simd, sizes, ref mut q, ref mut out, .. } = self.state;
        for (tensor, (input, lines)) in [(job.q, q), (job.d_out, out)].into_iter().enumerate() {
            let (by_rows, vectors) = (&mut self.by_rows[tensor], sizes[tensor].div_ceil(S::LANES));
            for row in 0..queries.len().next_multiple_of(S::LANES) {
                let is_idle = tensor == 1 && rows::is_empty(rows::get::<S>(statistics, row));
                let Some(query) = queries.get(row).filter(|_| !is_idle) else {
                    rows::fill(by_rows.line(row), 0.0);
                    continue;
                };
                let position = sequence.q_start() + query.row;
                let head = [query.head, query.out_head][tensor];
                let stored = input.rows(sequence.q_batch(), head, position..position + 1);
                stored.pack(simd, by_rows.line(row), vectors);
            }
            vectorized!(simd, {
                for line in 0..queries.len().div_ceil(S::LANES) {
                    let (from, to) = (by_rows.from(line * S::LANES, 0), lines.line(line));
                    for index in 0..vectors {
                        simd.transpose(
                            &from.vectors[index..],
                            from.stride,
                            &mut to[index * S::LANES..],
                            1,
                        );
                    }
                }
            });
        }
    }

    /// Queries times keys.
    pub(super) fn multiply_keys(&mut self, visit: &Visit<'_, S::Vector>) {
        let State { simd, sizes, ref mut q, ref mut scores, .. } = self.state;
        let count = visit.panel.queries.len().div_ceil(S::LANES);
        let (q, scores) = (q.from(visit.panel.first_line, 0), scores.from(0, 0));
        outer::scores(simd, count, q, visit.keys, sizes[0], scores, &mut { visit.ahead[0] });
    }

    /// Leaves the weights, after dropout, in the state's scores, and the changed scores' gradients
    /// in `gradients`.
    pub(super) fn differentiate(&mut self, visit: &Visit<'_, S::Vector>) {
        self.multiply_keys(visit);
        let (Visit { panel, steps, .. }, state) = (visit, &mut self.state);
        let (simd, len, lines) = (state.simd, steps.len(), panel.queries.chunks(S::LANES));
        let (d_out, gradients) = (state.out.from(panel.first_line, 0), self.gradients.from(0, 0));
        let ahead = &mut { visit.ahead[1] };
        outer::scores(simd, lines.len(), d_out, visit.values, state.sizes[1], gradients, ahead);

        for (line, queries) in lines.enumerate() {
            if self.slope.is_some() || !self.loads.is_empty() {
                self.products.line(line)[..len].copy_from_slice(&state.scores.line(line)[..len]);
            }
            state.change_and_hide(panel, line, queries, steps);
            let (scores, kept) =
                (&mut state.scores.line(line)[..len], &mut state.kept.line(line)[..len]);
            let gradients = &mut self.gradients.line(line)[..len];
            if let Some(dropout) = &mut state.dropout {
                dropout.run(queries, steps.start, kept);
                softmax::drop_out(simd, kept, state.dropout_factor, gradients);
            }
            lines::differentiate(simd, self.unit, &visit.statistics[line], scores, gradients);
            if state.dropout.is_some() {
                softmax::drop_out(simd, kept, state.dropout_factor, scores);
            }
        }
    }

    /// Adds a [differentiated](Self::differentiate) panel to its rows' sums.
    fn add_to_rows(
        &mut self,
        Visit { panel, steps, keys, .. }: &Visit<'_, S::Vector>,
        dq: Lines<'_, S::Vector>,
    ) {
        let (simd, lines) = (self.state.simd, panel.queries.chunks(S::LANES));
        if let Some(slope) = &mut self.slope {
            for (line, queries) in lines.clone().enumerate() {
                let slopes = &mut self.products.line(line)[..steps.len()];
                slope.run(queries, steps.start, slopes);
                lines::chain(simd, slopes, &mut self.gradients.line(line)[..steps.len()]);
            }
        }
        let mut ones = [bytemuck::Zeroable::zeroed(); PANEL];
        rows::fill(&mut ones, 1.0);
        let (ones, gradients) = (&ones[..lines.len()], self.gradients.from(0, 0));
        outer::accumulate(simd, ones, gradients, *keys, dq, &mut Ahead::default());
    }

    /// Sets that panel aside for its keys' sums, after adding those that it cannot join.
    fn hold(
        &mut self,
        Visit { panel, steps, .. }: &Visit<'_, S::Vector>,
        sums: &mut KeySums<'_, S::Vector>,
    ) {
        let (first_row, panel_rows) = (panel.first_line * S::LANES, PANEL * S::LANES);
        let keys = panel.keys.start + steps.start..panel.keys.start + steps.end;
        let Held { rows, keys: held_keys, .. } = &self.held;
        if *held_keys != keys || rows.end != first_row || rows.len() == HELD * panel_rows {
            self.add_to_keys(sums);
            (self.held.rows, self.held.keys) = (first_row..first_row, keys);
        }
        let [gradients, weights] = &mut self.held.panels[self.held.rows.len() / panel_rows];
        std::mem::swap(gradients, &mut self.gradients);
        std::mem::swap(weights, &mut self.state.scores);
        self.held.rows.end += panel.queries.len();
    }

    /// Adds the [held](Self::hold) panels to their keys' sums.
    fn add_to_keys(&mut self, KeySums { first_key, sums }: &mut KeySums<'_, S::Vector>) {
        let [rows, keys] = [&mut self.held.rows, &mut self.held.keys].map(std::mem::take);
        for (tensor, Lines { vectors, stride }) in
            sums.iter_mut().enumerate().filter(|_| !rows.is_empty())
        {
            let factors: [_; HELD * PANEL] = std::array::from_fn(|line| {
                let panel = &self.held.panels[line / PANEL][tensor];
                &panel.vectors[line % PANEL * panel.stride..][..keys.len()]
            });
            let own = &mut vectors[(keys.start - *first_key) * *stride..][..keys.len() * *stride];
            let sums = Lines { vectors: own, stride: *stride };
            let sizes = [rows.len(), self.state.sizes[tensor].div_ceil(S::LANES)];
            let by_rows = self.by_rows[tensor].from(rows.start, 0);
            lines::add_to_keys(self.state.simd, sizes, &factors, by_rows, sums);
        }
    }
}
