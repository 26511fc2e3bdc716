//! Picks tiles and splits. Nothing here looks at the thread count, so results cannot depend on it.

use std::cmp::Reverse;

use attn_api::backend::Problem;
use attn_api::{Error, Hints, Result};
use attn_sparse::schedule::{Schedule, Splitting, Tiling, WorkItem};

use crate::backend::unusable_hint;
use crate::block_mask;
use crate::interpret::Compiled;
use crate::kernel::{self, FEW_ROWS};

/// The most rows, and the most keys, in a tile that a hint asks for.
const MAX_TILE: usize = 1024;
/// Work items enough to keep a large machine busy.
const ITEMS: usize = 128;
/// The keys and values of heads that run side by side should fit in the last-level cache.
const SHARED_CACHE_BYTES: usize = 8 << 20;
/// Multiplications that take about as long as waking a thread does.
pub(crate) const WORK_PER_THREAD: u64 = 1 << 20;

/// The most items that one thread runs in turns.
const TOGETHER: u64 = 8;
/// Tasks for each thread, enough that all finish at about the same time.
const TASKS_PER_THREAD: usize = 2;

/// What a thread takes from the queue.
pub(crate) enum Task<'a> {
    /// One item, or several with few rows.
    Items(&'a [WorkItem]),
    /// A head that is off.
    Zero(usize),
}

/// All that is decided before a run, whatever the instruction set.
pub(crate) struct Plan {
    pub(crate) schedule: Schedule,
    pub(crate) score: Option<Compiled>,
    pub(crate) mask: Option<Compiled>,
    pub(crate) dropout: Option<Compiled>,
    /// The most rows that any tile has in use.
    pub(crate) rows: usize,
    /// The most threads that the work can repay.
    pub(crate) threads: usize,
    /// Each partial result's first row in the workspace, and at last the end of them all.
    pub(crate) partial_rows: Vec<usize>,
    /// The items that run by themselves, and those that are better run in turns.
    alone: Vec<WorkItem>,
    neighbours: Vec<WorkItem>,
    zeroed_heads: Vec<usize>,
    pub(crate) workspace_bytes: usize,
}

impl Plan {
    pub(crate) fn new(problem: &Problem, hints: &Hints) -> Result<Self> {
        let score = problem.score().map(Compiled::new).transpose()?;
        let mask = problem.mask().map(Compiled::new).transpose()?;
        let dropout = problem.dropout().map(|dropout| Compiled::new(dropout.keep())).transpose()?;

        let (queries, keys) = (problem.longest_q_len(), problem.longest_kv_len());
        let tiling = tiling(problem, hints, keys)?;
        let rows = tiling.rows().min(queries.saturating_mul(tiling.folded_heads()));

        // A few rows are bound by memory, which fewer cores fill, and are quick to merge.
        // Batch invariance cannot ask the longest sequence, and is mostly wanted for decoding.
        let has_few_rows = rows <= FEW_ROWS || hints.is_batch_invariant();
        let (items, min_keys) = if has_few_rows { (ITEMS / 2, 512) } else { (ITEMS, 1024) };
        let balanced = Splitting::Balanced { items, min_tiles: min_keys / tiling.keys() };
        let splitting = balanced.following(hints);
        let mut schedule = Schedule::new(&problem.with_blocks_kept(), tiling, splitting)?;
        schedule.balance(problem, SHARED_CACHE_BYTES, 1);

        // Reading a key costs about as much as multiplying it by eight rows.
        let features = problem.head_size() + problem.value_size();
        let tile_work = (rows + 8) * tiling.keys().min(keys) * features;
        let threads = schedule.tiles().saturating_mul(tile_work as u64) / WORK_PER_THREAD;
        let threads = threads.min(schedule.items().len() as u64).max(1) as usize;

        let (mut partial_rows, mut end) = (vec![0], 0);
        for merge in schedule.merges() {
            let tile = merge.row_tile();
            let own = tiling.folded_rows(&problem.sequence(tile.sequence()), tile.index()).len();
            for _ in merge.partials() {
                end += own.min(rows);
                partial_rows.push(end);
            }
        }
        let workspace_bytes = end.checked_mul(kernel::partial_len(problem) * size_of::<f32>());
        let workspace_bytes = workspace_bytes.ok_or(Error::OutOfMemory { bytes: usize::MAX })?;
        let (neighbours, alone) = find_neighbours(problem, &schedule);
        Ok(Self {
            schedule,
            score,
            mask,
            dropout,
            rows,
            threads,
            partial_rows,
            alone,
            neighbours,
            zeroed_heads: problem.zeroed_heads().collect(),
            workspace_bytes,
        })
    }

    /// How many items a thread of the current pool should run in turns. No bit depends on it.
    pub(crate) fn together(&self) -> usize {
        let tasks = match self.threads {
            1 => 1,
            most => most.min(rayon::current_num_threads()) * TASKS_PER_THREAD,
        };
        let Some(longest) = self.neighbours.first() else { return 1 };
        let share = self.schedule.tiles() / (tasks * longest.tiles().max(1)) as u64;
        share.clamp(1, TOGETHER) as usize
    }

    pub(crate) fn tasks(&self, together: usize) -> usize {
        self.alone.len() + self.neighbours.len().div_ceil(together) + self.zeroed_heads.len()
    }

    pub(crate) fn task(&self, index: usize, together: usize) -> Task<'_> {
        let Some(index) = index.checked_sub(self.alone.len()) else {
            return Task::Items(&self.alone[index..=index]);
        };
        let mut chunks = self.neighbours.chunks(together);
        let count = chunks.len();
        chunks.nth(index).map_or_else(|| Task::Zero(self.zeroed_heads[index - count]), Task::Items)
    }
}

/// The items with few rows whose heads lie side by side in memory, and the others.
///
/// One head's part of a page is too short a run for the processor's own prefetching. So the items
/// that have the same keys of different heads are listed together, for one thread to read in turns.
fn find_neighbours(problem: &Problem, schedule: &Schedule) -> (Vec<WorkItem>, Vec<WorkItem>) {
    let [_, head_stride, key_stride, _] = problem.k().strides().map(isize::unsigned_abs);
    let lie_together =
        problem.kv_heads() > 1 && (problem.pages().is_some() || head_stride < key_stride);
    let has_few_rows = |item: &WorkItem| {
        let sequence = problem.sequence(item.row_tile().sequence());
        sequence.q_len() * schedule.tiling().folded_heads() <= FEW_ROWS
    };
    let (mut neighbours, alone): (Vec<_>, _) =
        schedule.items().iter().cloned().partition(|item| lie_together && has_few_rows(item));
    neighbours.sort_by_cached_key(|item| {
        let first = schedule.runs()[item.runs()].first().map(|run| run.tiles().start);
        (Reverse(item.tiles()), item.row_tile().sequence(), first, item.row_tile().head())
    });
    (neighbours, alone)
}

fn tiling(problem: &Problem, hints: &Hints, keys: usize) -> Result<Tiling> {
    let (tile_rows, tile_keys) = match hints.tile() {
        Some((rows, keys)) if rows.max(keys) > MAX_TILE => {
            let reason = format!("a tile of {rows} x {keys} is past {MAX_TILE} x {MAX_TILE}");
            return Err(unusable_hint(reason));
        }
        Some(tile) => tile,
        None => {
            let (tile_rows, tile_keys) = block_mask::tile(problem, cache_sized_tile(problem));
            // Splits are whole tiles, so there must be enough of them.
            let splits = hints.splits().filter(|&splits| splits > 1 && !hints.is_batch_invariant());
            let most_keys = splits.map(|splits| keys / splits);
            (tile_rows, most_keys.map_or(tile_keys, |most| most.clamp(1, tile_keys)))
        }
    };
    Ok(Tiling::fitted(tile_rows, tile_keys, problem, hints))
}

/// Rows and keys whose queries, outputs, keys and values fit in 512 KiB of level-2 cache. The rows
/// are whole panels for every vector width.
fn cache_sized_tile(problem: &Problem) -> (usize, usize) {
    match problem.head_size() + problem.value_size() {
        ..=256 => (192, 128),
        257..=512 => (96, 64),
        _ => (48, 64),
    }
}
