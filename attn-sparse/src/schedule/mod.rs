//! Turns a problem and a tile shape into work items. Every backend schedules through here.

mod by_keys;
mod tile_map;
mod tiling;

use std::cmp::Reverse;
use std::ops::Range;

use attn_api::backend::Problem;
use attn_api::{Error, Result};

use crate::invalid;
pub use by_keys::{KeyItem, KeySchedule};
use tile_map::TileMap;
pub use tiling::{Splitting, Tiling};

/// Neighbouring key tiles that a row tile sees, or in a [`KeySchedule`] the reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileRun {
    start: u32,
    end: u32,
    is_masked: bool,
}

impl TileRun {
    fn new(tiles: Range<usize>, is_masked: bool) -> Self {
        Self { start: tiles.start as u32, end: tiles.end as u32, is_masked }
    }

    /// The tiles. There is at least one.
    pub fn tiles(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// Whether the mask program has to be evaluated. Where it does not, it keeps everything; the
    /// band and the sequence's length still apply.
    pub fn is_masked(&self) -> bool {
        self.is_masked
    }
}

/// One tile of output rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowTile {
    sequence: u32,
    head: u32,
    index: u32,
}

impl RowTile {
    /// The sequence's index.
    pub fn sequence(&self) -> usize {
        self.sequence as usize
    }

    /// The first of its query heads.
    pub fn head(&self) -> usize {
        self.head as usize
    }

    /// Its place among the sequence's row tiles, for [`Tiling::folded_rows`].
    pub fn index(&self) -> usize {
        self.index as usize
    }
}

/// A row tile, and all or part of its keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkItem {
    row_tile: RowTile,
    runs: Range<usize>,
    tiles: u32,
    partial: Option<u32>,
}

impl WorkItem {
    /// The output rows.
    pub fn row_tile(&self) -> RowTile {
        self.row_tile
    }

    /// Its part of [`Schedule::runs`], in rising order of keys. An item with none still has to
    /// write its rows.
    pub fn runs(&self) -> Range<usize> {
        self.runs.clone()
    }

    /// The number of key tiles in its runs.
    pub fn tiles(&self) -> usize {
        self.tiles as usize
    }

    /// The slot that its partial result goes to, or `None` if it writes the output itself.
    pub fn partial(&self) -> Option<usize> {
        self.partial.map(|slot| slot as usize)
    }
}

/// A row tile whose keys were split, and which is written once all its parts are done.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merge {
    row_tile: RowTile,
    partials: Range<usize>,
}

impl Merge {
    /// The output rows.
    pub fn row_tile(&self) -> RowTile {
        self.row_tile
    }

    /// The slots of its partial results, in rising order of keys.
    pub fn partials(&self) -> Range<usize> {
        self.partials.clone()
    }
}

/// The work of one problem. Each output row belongs to exactly one unsplit item or one merge.
#[derive(Clone, Debug)]
pub struct Schedule {
    tiling: Tiling,
    runs: Vec<TileRun>,
    items: Vec<WorkItem>,
    merges: Vec<Merge>,
}

impl Schedule {
    /// Lists the items by sequence, then head, then row tile.
    pub fn new(problem: &Problem, tiling: Tiling, splitting: Splitting) -> Result<Self> {
        check_folding(problem, tiling)?;
        let folded = tiling.folded_heads();
        if problem.q().shape().contains(&0) {
            return Ok(Self { tiling, runs: Vec::new(), items: Vec::new(), merges: Vec::new() });
        }
        let mut map = TileMap::new(problem, tiling)?;
        let mut schedule =
            Self { tiling, runs: map.take_runs(), items: Vec::new(), merges: Vec::new() };
        let mut tiles_before = vec![0];
        for run in &schedule.runs {
            let sum = tiles_before[tiles_before.len() - 1] + run.tiles().len() as u64;
            try_push(&mut tiles_before, sum)?;
        }

        let row_tiles: usize =
            problem.sequences().map(|sequence| tiling.row_tiles(&sequence)).sum();
        try_reserve(&mut schedule.items, row_tiles * (problem.q_heads() / folded))?;
        for sequence in problem.sequences().filter(|sequence| sequence.rows() > 0) {
            for head in (0..problem.q_heads()).step_by(tiling.folded_heads()) {
                for index in 0..tiling.row_tiles(&sequence) {
                    let runs = map.list(tiling, &sequence, head, index);
                    let tiles = (tiles_before[runs.end] - tiles_before[runs.start]) as u32;
                    let [sequence, head, index] = [sequence.index(), head, index].map(|n| n as u32);
                    let row_tile = RowTile { sequence, head, index };
                    schedule.items.push(WorkItem { row_tile, runs, tiles, partial: None });
                }
            }
        }

        let total = schedule.tiles();
        let parts = |item: &WorkItem| splitting.parts(item.tiles(), total);
        if schedule.items.iter().any(|item| parts(item) > 1) {
            for item in std::mem::take(&mut schedule.items) {
                match parts(&item) {
                    1 => try_push(&mut schedule.items, item)?,
                    parts => schedule.push_split(&item, parts)?,
                }
            }
        }
        Ok(schedule)
    }

    fn push_split(&mut self, whole: &WorkItem, parts: usize) -> Result<()> {
        let first_slot = self.partials();
        let (mut next_run, mut rest) = (whole.runs.start, TileRun::new(0..0, false));
        for part in 0..parts {
            let edge = |part: usize| (u64::from(whole.tiles) * part as u64 / parts as u64) as u32;
            let tiles = edge(part + 1) - edge(part);
            let (first_run, mut wanted) = (self.runs.len(), tiles);
            while wanted > 0 {
                if rest.start == rest.end {
                    rest = self.runs[next_run];
                    next_run += 1;
                }
                let taken = wanted.min(rest.end - rest.start);
                try_push(&mut self.runs, TileRun { end: rest.start + taken, ..rest })?;
                rest.start += taken;
                wanted -= taken;
            }
            let (runs, partial) = (first_run..self.runs.len(), Some((first_slot + part) as u32));
            try_push(&mut self.items, WorkItem { row_tile: whole.row_tile, runs, tiles, partial })?;
        }
        let partials = first_slot..first_slot + parts;
        try_push(&mut self.merges, Merge { row_tile: whole.row_tile, partials })
    }

    /// Orders the items so that workers who take them in turn finish together: longest first,
    /// inside groups of heads whose keys and values fit in `cache_bytes`.
    pub fn balance(&mut self, problem: &Problem, cache_bytes: usize) {
        let key_bytes = problem
            .head_size()
            .saturating_add(problem.value_size())
            .saturating_mul(problem.dtype().size());
        let kv_head = |item: &WorkItem| {
            (item.row_tile.sequence(), item.row_tile.head() / problem.group_size())
        };
        let mut groups: Vec<Range<usize>> = Vec::new();
        let (mut room, mut end) = (0_usize, 0);
        for items in self.items.chunk_by(|a, b| kv_head(a) == kv_head(b)) {
            let bytes =
                problem.sequence(items[0].row_tile.sequence()).kv_len().saturating_mul(key_bytes);
            end += items.len();
            match groups.last_mut() {
                Some(group) if bytes <= room => group.end = end,
                _ => {
                    groups.push(end - items.len()..end);
                    room = cache_bytes;
                }
            }
            room = room.saturating_sub(bytes);
        }
        for group in &groups {
            self.items[group.clone()].sort_by_key(|item| Reverse(item.tiles));
        }
        // The last group's short items fill the gaps, so among equals the largest group goes last.
        groups.sort_by_key(|group| (Reverse(self.items[group.start].tiles), group.len()));
        if !groups.is_sorted_by_key(|group| group.start) {
            self.items =
                groups.into_iter().map(|group| &self.items[group]).collect::<Vec<_>>().concat();
        }
    }

    /// Reorders the end of the list, longest first, from the first item that this many workers
    /// would still be busy with when the others run out.
    pub fn finish_together(&mut self, workers: usize) {
        let mut left = self.tiles();
        let late = self.items.iter().position(|item| {
            left -= u64::from(item.tiles);
            u64::from(item.tiles).saturating_mul(workers as u64) > left
        });
        self.items[late.unwrap_or(0)..].sort_by_key(|item| Reverse(item.tiles));
    }

    /// The tile shape.
    pub fn tiling(&self) -> Tiling {
        self.tiling
    }

    /// The work, which may run in any order and all at once.
    pub fn items(&self) -> &[WorkItem] {
        &self.items
    }

    /// The runs that the items index, and share.
    pub fn runs(&self) -> &[TileRun] {
        &self.runs
    }

    /// The row tiles that were split.
    pub fn merges(&self) -> &[Merge] {
        &self.merges
    }

    /// The number of slots for partial results.
    pub fn partials(&self) -> usize {
        self.merges.last().map_or(0, |merge| merge.partials.end)
    }

    /// The most parts that any row tile was cut into.
    pub fn most_parts(&self) -> usize {
        self.merges.iter().map(|merge| merge.partials.len()).max().unwrap_or(1)
    }

    /// The tiles that are computed, over all items.
    pub fn tiles(&self) -> u64 {
        self.items.iter().map(|item| u64::from(item.tiles)).sum()
    }
}

fn check_folding(problem: &Problem, tiling: Tiling) -> Result<()> {
    let (folded, group) = (tiling.folded_heads(), problem.group_size());
    if folded != 1 && folded != group {
        let reason = format!("it folds {folded} heads, but the problem's groups have {group}");
        return invalid("tiling", reason);
    }
    Ok(())
}

fn try_reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = list.len().saturating_add(more).saturating_mul(size_of::<T>());
    list.try_reserve(more).map_err(|_| Error::OutOfMemory { bytes })
}

fn try_push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    try_reserve(list, 1).map(|()| list.push(item))
}
