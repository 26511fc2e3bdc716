//! Cuts the backward pass into rounds of tasks. Nothing here looks at the thread count.
//!
//! A tile adds to its rows' `dq` and to its keys' `dk` and `dv`, so two tiles can run together only
//! if they share neither. The scores of a key and value head are cut into `n` groups of rows by `n`
//! ranges of keys, and round `r` pairs group `i` with range `(i + r) % n`. Where one side is too
//! short for that, its sums get several copies, each with a square of its own.

use std::cmp::Reverse;
use std::ops::Range;

use attn_api::backend::{BackwardProblem, Sequence};
use attn_api::internal::{try_reserve, try_with_capacity};
use attn_api::{Hints, Result};
use attn_sparse::schedule::{Tiling, WorkItem};

use super::rows::STATISTICS;
use super::tensors::TensorPass;
use super::workspace::{Copies, Workspace};
use crate::interpret::Compiled;
use crate::plan::{Plan, WORK_PER_THREAD};
use crate::simd::MAX_LANES;

/// Tasks in a round, enough to keep a large machine busy.
pub(super) const TASKS: usize = 128;
/// The fewest key tiles that repay loading a tile of rows once more.
const MIN_KEY_TILES: usize = 4;
/// Keys that one thread clears, or writes out, at a time.
const CHUNK: usize = 512;

/// All that is decided before a run, whatever the instruction set.
pub(crate) struct BackwardPlan {
    /// The unsplit schedule, and the programs that both passes run.
    pub(super) forward: Plan,
    pub(super) slope: Option<Compiled>,
    /// `D` and `Dv`, as the workspace pads them.
    pub(super) widths: [usize; 2],
    pub(super) heads: Vec<KeyHead>,
    pub(super) blocks: Vec<RowBlock>,
    pub(super) chunks: Vec<KeyChunk>,
    pub(super) rounds: Vec<Vec<Task>>,
    pub(super) tensors: Vec<TensorPass>,
    pub(super) threads: usize,
    /// The length of the workspace.
    pub(super) floats: usize,
}

/// One key and value head of one sequence.
pub(super) struct KeyHead {
    pub(super) sequence: Sequence,
    pub(super) index: usize,
    /// The blocks of all its query heads.
    pub(super) blocks: Range<usize>,
    /// `dk` and `dv`, a key after another.
    pub(super) sums: [Copies; 2],
}

/// A tile of rows.
pub(super) struct RowBlock {
    pub(super) item: WorkItem,
    pub(super) statistics: Copies,
    /// In lines, as the queries are.
    pub(super) dq: Copies,
}

/// Some keys of one of the plan's heads.
pub(super) struct KeyChunk {
    pub(super) head: usize,
    pub(super) keys: Range<usize>,
}

/// Every `step`-th of some blocks of one head, against a range of key tiles. No other task of its
/// round has these blocks with this copy of `dq`, or these keys with this copy of `dk` and `dv`.
pub(super) struct Task {
    pub(super) head: usize,
    pub(super) blocks: Range<usize>,
    pub(super) step: usize,
    pub(super) key_tiles: Range<usize>,
    pub(super) row_copy: usize,
    pub(super) key_copy: usize,
}

/// How one head is cut: `side` rounds, and at most one of the counts of copies above 1.
#[derive(Clone, Copy)]
struct Grid {
    side: usize,
    row_copies: usize,
    key_copies: usize,
}

impl Grid {
    /// Copies never take more memory than the longer side's sums do.
    fn new(tasks: usize, [blocks, key_tiles]: [usize; 2], [rows, keys]: [usize; 2]) -> Self {
        let ranges = key_tiles / MIN_KEY_TILES;
        let side = tasks.min(blocks).min(ranges).max(1);
        let copies = |pieces: usize, ratio: usize| (tasks.min(pieces) / side).min(ratio).max(1);
        let row_copies = copies(ranges, keys / rows.max(1));
        Self { side, row_copies, key_copies: copies(blocks, rows / keys.max(1)) }
    }
}

impl BackwardPlan {
    pub(crate) fn new(problem: &BackwardProblem, hints: &Hints) -> Result<Self> {
        let sizes = [problem.head_size(), problem.value_size()];
        let (rows, keys) = hints.tile().unwrap_or_else(|| cache_sized_tile(sizes));
        let forward = Plan::new(problem, &Hints::new().with_tile(rows, keys).with_splits(1))?;
        let tiles = forward.schedule.tiles();
        // Five products, to the forward pass's two.
        let threads = (forward.work / 2).saturating_mul(5) / WORK_PER_THREAD;

        let mut items = try_with_capacity(forward.schedule.items().len())?;
        items.extend_from_slice(forward.schedule.items());
        items.sort_unstable_by_key(|item| {
            let tile = item.row_tile();
            (tile.sequence(), tile.head(), tile.index())
        });
        let sequences = problem.sequences().filter(|s| s.rows() > 0 || s.kv_len() > 0);
        let chunks = sequences.clone().map(|sequence| sequence.kv_len().div_ceil(CHUNK));
        let [heads, chunks] = [sequences.clone().count(), chunks.fold(0, usize::saturating_add)]
            .map(|for_each_head| for_each_head.saturating_mul(problem.kv_heads()));
        let mut plan = Self {
            forward,
            slope: problem.slope().map(Compiled::new).transpose()?,
            widths: sizes.map(|size| size.next_multiple_of(MAX_LANES)),
            heads: try_with_capacity(heads)?,
            blocks: try_with_capacity(items.len())?,
            chunks: try_with_capacity(chunks)?,
            rounds: Vec::new(),
            tensors: Vec::new(),
            threads: threads.clamp(1, 1 << 16) as usize,
            floats: 0,
        };

        let mut rest = &items[..];
        for sequence in sequences {
            let group = problem.group_size();
            for index in (0..problem.kv_heads()).filter(|&index| problem.is_kv_active(index)) {
                let count = rest.partition_point(|item| {
                    let tile = item.row_tile();
                    (tile.sequence(), tile.head() / group) <= (sequence.index(), index)
                });
                let items = rest.split_off(..count).expect("that many were found");
                let own: u64 = items.iter().map(|item| item.tiles() as u64).sum();
                let tasks = (own * TASKS as u64).div_ceil(tiles.max(1)) as usize;
                let lens = [sequence.q_len() * group, sequence.kv_len()];
                let grid = match hints.splits() {
                    Some(splits) => Grid { side: 1, row_copies: splits, key_copies: 1 },
                    None => Grid::new(tasks, [count, lens[1].div_ceil(keys)], lens),
                };
                plan.add_head(sequence, index, items, grid)?;
            }
        }
        plan.order_rounds()?;

        let sums_end = plan.floats;
        for output in 0..problem.d_tensors().len() {
            // The passes run one after another, so they share their memory.
            let mut end = sums_end;
            plan.tensors.push(TensorPass::new(problem, plan.tiling(), output, &mut end)?);
            plan.floats = plan.floats.max(end);
        }
        Ok(plan)
    }

    fn add_head(
        &mut self,
        sequence: Sequence,
        index: usize,
        items: &[WorkItem],
        grid: Grid,
    ) -> Result<()> {
        let (tiling, head, first) = (self.tiling(), self.heads.len(), self.blocks.len());
        let (Grid { side, row_copies, key_copies }, keys) = (grid, sequence.kv_len());
        for item in items {
            let rows = tiling.folded_rows(&sequence, item.row_tile().index());
            let live = rows.start..rows.end.min(sequence.q_len() * tiling.folded_heads());
            let lanes = live.len().next_multiple_of(MAX_LANES);
            let statistics = Copies::take(&mut self.floats, lanes * STATISTICS, 1);
            let dq = Copies::take(&mut self.floats, lanes * self.widths[0], row_copies);
            self.blocks.push(RowBlock { item: item.clone(), statistics, dq });
        }
        let end = self.blocks.len();
        let sums =
            self.widths.map(|width| Copies::take(&mut self.floats, keys * width, key_copies));
        self.heads.push(KeyHead { sequence, index, blocks: first..end, sums });
        let chunks = (0..keys).step_by(CHUNK).map(|start| start..keys.min(start + CHUNK));
        self.chunks.extend(chunks.map(|keys| KeyChunk { head, keys }));

        self.rounds.resize_with(self.rounds.len().max(side), Vec::new);
        let key_tiles = keys.div_ceil(tiling.keys());
        for (round, tasks) in self.rounds[..side].iter_mut().enumerate() {
            let places = side * row_copies * key_copies;
            try_reserve(tasks, places)?;
            for place in 0..places {
                let (copy, group) = (place / side, place % side);
                let (row_copy, key_copy) = (copy % row_copies, copy % key_copies);
                let range = row_copy * side + (group + round) % side;
                tasks.push(Task {
                    head,
                    // Groups interleave, so that a causal mask gives them equal work.
                    blocks: first + key_copy * side + group..end,
                    step: side * key_copies,
                    key_tiles: piece(key_tiles, range, side * row_copies),
                    row_copy,
                    key_copy,
                });
            }
        }
        Ok(())
    }

    /// Drops the tasks that see nothing, and puts the longest first so that threads end together.
    fn order_rounds(&mut self) -> Result<()> {
        for mut round in std::mem::take(&mut self.rounds) {
            let tiles = |task: &Task| -> usize {
                let blocks = self.blocks_of(task);
                let runs = blocks.flat_map(|block| self.runs(block, task.key_tiles.clone()));
                runs.map(|(tiles, _)| tiles.len()).sum()
            };
            let mut tasks = try_with_capacity(round.len())?;
            tasks.extend(round.drain(..).map(|task| (tiles(&task), task)));
            tasks.retain(|&(tiles, _)| tiles > 0);
            tasks.sort_unstable_by_key(|&(tiles, _)| Reverse(tiles));
            if !tasks.is_empty() {
                round.extend(tasks.into_iter().map(|(_, task)| task));
                self.rounds.push(round);
            }
        }
        Ok(())
    }

    pub(super) fn blocks_of(&self, task: &Task) -> impl Iterator<Item = &RowBlock> {
        task.blocks.clone().step_by(task.step).map(|block| &self.blocks[block])
    }

    /// The runs of key tiles that a block sees inside `within`, and whether each is masked.
    pub(super) fn runs(
        &self,
        block: &RowBlock,
        within: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, bool)> + use<'_> {
        let (runs, Range { start, end }) =
            (&self.forward.schedule.runs()[block.item.runs()], within);
        let runs = runs[runs.partition_point(|run| run.tiles().end <= start)..].iter();
        runs.map(move |run| {
            (run.tiles().start.max(start)..run.tiles().end.min(end), run.is_masked())
        })
        .take_while(|(tiles, _)| !tiles.is_empty())
    }

    pub(crate) fn tiling(&self) -> Tiling {
        self.forward.schedule.tiling()
    }

    /// The most copies of any row's `dq`.
    pub(crate) fn most_splits(&self) -> usize {
        self.blocks.iter().map(|block| block.dq.count).max().unwrap_or(1)
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        Workspace::bytes(self.floats)
    }
}

/// One of `count` nearly equal pieces of `0..len`.
pub(super) fn piece(len: usize, index: usize, count: usize) -> Range<usize> {
    let edge = |index: usize| (len as u64 * index as u64 / count as u64) as usize;
    edge(index)..edge(index + 1)
}

/// Rows and keys whose five arrays of rows and four of keys fit in 512 KiB of level-2 cache.
fn cache_sized_tile([head_size, value_size]: [usize; 2]) -> (usize, usize) {
    match head_size + value_size {
        ..=128 => (192, 128),
        129..=160 => (96, 128),
        161..=320 => (96, 64),
        _ => (48, 32),
    }
}
