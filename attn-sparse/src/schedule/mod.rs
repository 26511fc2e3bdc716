//! Turns a problem and a tile shape into work items. Every backend schedules through here.

mod by_keys;
pub(crate) mod classes;
mod counts;
pub(crate) mod runs;
mod splitting;
mod tile_map;
mod tiling;

use std::cmp::Reverse;
use std::ops::Range;

use attn_api::Result;
use attn_api::backend::{Problem, Sequence};
use attn_api::internal::{check_room, try_push, try_reserve};

use crate::invalid;
pub use by_keys::{KeyItem, KeySchedule};
pub use counts::Sizes;
pub use runs::TileRun;
pub use splitting::Splitting;
use tile_map::TileMap;
pub use tiling::Tiling;

/// The most that planning takes for each work item, beside the item.
const BYTES_PER_ITEM: usize = 256;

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

/// The work of one problem. Each output row of an active head belongs to exactly one unsplit item
/// or one merge. Those of inactive heads are left to the backend.
#[derive(Clone, Debug)]
pub struct Schedule {
    tiling: Tiling,
    runs: Vec<TileRun>,
    items: Vec<WorkItem>,
    merges: Vec<Merge>,
    /// Whether the splitting has already put the items in their best order.
    is_ordered: bool,
}

impl Schedule {
    /// Lists the items by sequence, then head, then row tile, unless the splitting is
    /// [`Even`](Splitting::Even).
    pub fn new(problem: &Problem, tiling: Tiling, splitting: Splitting) -> Result<Self> {
        Self::of_sequences(problem, tiling, splitting, |_| true)
    }

    /// [`new`](Self::new) for some of the sequences, so that another kernel can take the rest.
    pub fn of_sequences(
        problem: &Problem,
        tiling: Tiling,
        splitting: Splitting,
        wanted: impl Fn(&Sequence) -> bool,
    ) -> Result<Self> {
        check_folding(problem, tiling)?;
        Self::listing(problem, tiling, splitting, wanted)
    }

    /// For counting alone, since no kernel takes [pieces](Tiling::in_pieces) as items.
    pub(crate) fn of_pieces(problem: &Problem, pieces: Tiling) -> Result<Self> {
        Self::listing(problem, pieces, Splitting::Always(1), |_| true)
    }

    fn listing(
        problem: &Problem,
        tiling: Tiling,
        splitting: Splitting,
        wanted: impl Fn(&Sequence) -> bool,
    ) -> Result<Self> {
        let (runs, items, merges) = (Vec::new(), Vec::new(), Vec::new());
        let mut schedule = Self { tiling, runs, items, merges, is_ordered: false };
        if problem.q().shape().contains(&0) {
            return Ok(schedule);
        }
        let mut map = TileMap::new(problem, tiling, &wanted)?;
        schedule.runs = map.take_runs();
        let mut tiles_before = vec![0];
        for run in &schedule.runs {
            let sum = tiles_before[tiles_before.len() - 1] + run.tiles().len() as u64;
            try_push(&mut tiles_before, sum)?;
        }

        let heads: Vec<usize> = tiling.working_heads(problem).collect();
        let sequences =
            problem.sequences().filter(|sequence| sequence.rows() > 0 && wanted(sequence));
        let row_tiles: usize = sequences.clone().map(|sequence| tiling.row_tiles(&sequence)).sum();
        try_reserve(&mut schedule.items, row_tiles * heads.len())?;
        for sequence in sequences {
            for &head in &heads {
                for index in 0..tiling.row_tiles(&sequence) {
                    let runs = map.list(tiling, &sequence, head, index);
                    let tiles = (tiles_before[runs.end] - tiles_before[runs.start]) as u32;
                    let [sequence, head, index] = [sequence.index(), head, index].map(|n| n as u32);
                    let row_tile = RowTile { sequence, head, index };
                    schedule.items.push(WorkItem { row_tile, runs, tiles, partial: None });
                }
            }
        }

        schedule.split(splitting)?;
        check_room_to_use(schedule.items.len(), schedule.runs.len())?;
        Ok(schedule)
    }

    /// Orders the items so that workers who take them in turn finish together: longest first,
    /// inside groups of heads whose keys and values fit in `cache_bytes`. With more than one of
    /// `workers`, the end of the list leaves its groups where that keeps them all busy.
    ///
    /// It keeps an order that [`Splitting::Even`] made.
    pub fn balance(&mut self, problem: &Problem, cache_bytes: usize, workers: usize) {
        if self.is_ordered {
            return;
        }
        self.group_by_keys(problem, cache_bytes);
        if workers > 1 {
            finish_together(&mut self.items, workers, |item| item.tiles.into());
        }
    }

    fn group_by_keys(&mut self, problem: &Problem, cache_bytes: usize) {
        let key_bytes = problem.key_bytes();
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

    /// The merge that takes an item's partial result, if it has one.
    pub fn merge_of(&self, item: &WorkItem) -> Option<&Merge> {
        let slot = item.partial()?;
        self.merges.get(self.merges.partition_point(|merge| merge.partials.end <= slot))
    }

    /// The number of slots for partial results.
    pub fn partials(&self) -> usize {
        self.merges.last().map_or(0, |merge| merge.partials.end)
    }

    /// The most parts that any row tile was cut into.
    pub fn most_splits(&self) -> usize {
        self.merges.iter().map(|merge| merge.partials.len()).max().unwrap_or(1)
    }

    /// The tiles that are computed, over all items.
    pub fn tiles(&self) -> u64 {
        self.items.iter().map(|item| u64::from(item.tiles)).sum()
    }
}

/// Reorders the end of a list, longest first, from the first item that this many workers would
/// still be busy with when the others run out.
fn finish_together<T>(items: &mut [T], workers: usize, tiles: impl Fn(&T) -> u64) {
    let mut left: u64 = items.iter().map(&tiles).sum();
    let late = items.iter().position(|item| {
        left -= tiles(item);
        tiles(item).saturating_mul(workers as u64) > left
    });
    items[late.unwrap_or(0)..].sort_by_key(|item| Reverse(tiles(item)));
}

/// For sorting a schedule, and for the lists that a backend makes of it.
fn check_room_to_use(items: usize, runs: usize) -> Result<()> {
    check_room(items.saturating_add(runs / 8), BYTES_PER_ITEM)
}

fn check_folding(problem: &Problem, tiling: Tiling) -> Result<()> {
    let (folded, group) = (tiling.folded_heads(), problem.group_size());
    if folded != 1 && folded != group {
        let reason = format!("it folds {folded} heads, but the problem's groups have {group}");
        return invalid("tiling", reason);
    }
    Ok(())
}
