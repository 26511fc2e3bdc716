//! Picks tiles and splits. Nothing here looks at the thread count, so results cannot depend on it.

use std::cmp::Reverse;

use attn_api::backend::Problem;
use attn_api::internal::try_push;
use attn_api::{Error, Hints, Result};
use attn_sparse::schedule::{Schedule, Splitting, Tiling, WorkItem};

use crate::backend::unusable_hint;
use crate::block_mask;
use crate::interpret::Compiled;
use crate::kernel::{self, FEW_ROWS};
use crate::threads::Queue;

/// The most rows, and the most keys, in a tile that a hint asks for.
const MAX_TILE: usize = 1024;
/// Work items enough to keep a large machine busy.
const ITEMS: usize = 128;
/// The keys and values of heads that run side by side should fit in the last-level cache.
const SHARED_CACHE_BYTES: usize = 8 << 20;
/// The memory whose pages a processor remembers, as 2,048 small ones.
const TRANSLATED_BYTES: u64 = 8 << 20;
/// Multiplications that take about as long as waking a thread does.
pub(crate) const WORK_PER_THREAD: u64 = 1 << 20;

/// The most items that one thread runs in turns.
const TOGETHER: usize = 8;
/// A task takes one share of the neighbours that are left, of this many for each thread.
const SHARES_PER_THREAD: usize = 2;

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
    /// About how many multiplications a run takes.
    pub(crate) work: u64,
    /// The most threads that the work can repay.
    pub(crate) threads: usize,
    /// Whether there are too many keys and values for their pages to stay translated.
    pub(crate) wakes_pages: bool,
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
        let work = schedule.tiles().saturating_mul(tile_work as u64);
        let threads = (work / WORK_PER_THREAD).min(schedule.items().len() as u64).max(1) as usize;
        let tile_bytes = tiling.keys().min(keys) * problem.key_bytes();
        let wakes_pages = schedule.tiles().saturating_mul(tile_bytes as u64) > TRANSLATED_BYTES;

        let (mut partial_rows, mut end) = (vec![0], 0);
        for merge in schedule.merges() {
            let tile = merge.row_tile();
            let own = tiling.folded_rows(&problem.sequence(tile.sequence()), tile.index()).len();
            for _ in merge.partials() {
                end += own.min(rows);
                try_push(&mut partial_rows, end)?;
            }
        }
        let workspace_bytes = end.checked_mul(kernel::partial_len(problem) * size_of::<f32>());
        let workspace_bytes =
            workspace_bytes.ok_or(Error::OutOfMemory { bytes: usize::MAX, is_on_device: false })?;
        let [neighbours, alone] = find_neighbours(problem, &schedule)?;
        Ok(Self {
            schedule,
            score,
            mask,
            dropout,
            rows,
            work,
            threads,
            wakes_pages,
            partial_rows,
            alone,
            neighbours,
            zeroed_heads: problem.zeroed_heads().collect(),
            workspace_bytes,
        })
    }

    /// The length of the queue that [`take`](Self::take) needs.
    pub(crate) fn queue_len(&self) -> usize {
        self.alone.len() + self.neighbours.len() + self.zeroed_heads.len()
    }

    /// The most items in one task.
    pub(crate) fn together(&self) -> usize {
        self.neighbours.len().clamp(1, TOGETHER)
    }

    /// The next task. Those of neighbours get shorter towards the end, so that a thread that woke
    /// late does not finish late. No bit depends on their lengths.
    pub(crate) fn take(&self, queue: &Queue) -> Option<Task<'_>> {
        let (start, end) = (self.alone.len(), self.alone.len() + self.neighbours.len());
        let shares = if queue.threads() > 1 { queue.threads() * SHARES_PER_THREAD } else { 1 };
        let taken = queue.take_some(|first| match (start..end).contains(&first) {
            true => ((end - first) / shares).clamp(1, TOGETHER),
            false => 1,
        })?;
        Some(match taken.start {
            first if first < start => Task::Items(&self.alone[taken]),
            first if first < end => Task::Items(&self.neighbours[first - start..taken.end - start]),
            first => Task::Zero(self.zeroed_heads[first - end]),
        })
    }
}

/// The items with few rows whose heads lie side by side in memory, and the others.
///
/// One head's part of a page is too short a run for the processor's own prefetching. So the items
/// that have the same keys of different heads are listed together, for one thread to read in turns.
fn find_neighbours(problem: &Problem, schedule: &Schedule) -> Result<[Vec<WorkItem>; 2]> {
    let [_, head_stride, key_stride, _] = problem.k().strides().map(isize::unsigned_abs);
    let lie_together =
        problem.kv_heads() > 1 && (problem.pages().is_some() || head_stride < key_stride);
    let has_few_rows = |item: &WorkItem| {
        let sequence = problem.sequence(item.row_tile().sequence());
        sequence.q_len() * schedule.tiling().folded_heads() <= FEW_ROWS
    };
    let (mut neighbours, mut alone) = (Vec::new(), Vec::new());
    for item in schedule.items() {
        let list = if lie_together && has_few_rows(item) { &mut neighbours } else { &mut alone };
        try_push(list, item.clone())?;
    }
    neighbours.sort_unstable_by_key(|item| {
        let first = schedule.runs()[item.runs()].first().map(|run| run.tiles().start);
        (Reverse(item.tiles()), item.row_tile().sequence(), first, item.row_tile().head())
    });
    Ok([neighbours, alone])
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
