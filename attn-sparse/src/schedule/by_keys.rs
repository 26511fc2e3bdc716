//! The schedule seen from the keys, for the backward pass.

use std::collections::HashMap;
use std::ops::Range;

use attn_api::Result;
use attn_api::backend::{Problem, Sequence};
use attn_api::internal::check_room;

use super::{TileMap, TileRun, Tiling, check_folding, finish_together, try_push, try_reserve};

/// One tile of keys of one key and value head, with all the rows that see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyItem {
    sequence: u32,
    kv_head: u32,
    index: u32,
    tiles: u64,
    /// The list of its group's first head, and the step to each next head's.
    first_list: usize,
    list_step: u32,
}

impl KeyItem {
    /// The sequence's index.
    pub fn sequence(&self) -> usize {
        self.sequence as usize
    }

    /// The key and value head.
    pub fn kv_head(&self) -> usize {
        self.kv_head as usize
    }

    /// Its place among the sequence's key tiles.
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// The row tiles in its runs, over all its query heads.
    pub fn tiles(&self) -> u64 {
        self.tiles
    }
}

/// The transpose of a [`Schedule`](super::Schedule): the same tiles, masked alike, listed for each
/// key tile as runs of row tiles.
///
/// Time and memory follow the number of runs, not of tiles, so they are linear for a band.
#[derive(Clone, Debug)]
pub struct KeySchedule {
    tiling: Tiling,
    parts: usize,
    runs: Vec<TileRun>,
    /// List `n` is `runs[list_ends[n]..list_ends[n + 1]]`.
    list_ends: Vec<usize>,
    list_tiles: Vec<u32>,
    items: Vec<KeyItem>,
    /// Whether each query head, or each group if they are folded, has work.
    is_working: Vec<bool>,
}

impl KeySchedule {
    /// Lists the items by sequence, then key and value head, then key tile. Every key in use is in
    /// one item, even if no row sees it, unless its whole group of heads is inactive.
    pub fn new(problem: &Problem, tiling: Tiling) -> Result<Self> {
        check_folding(problem, tiling)?;
        let (folded, group) = (tiling.folded_heads(), problem.group_size());
        let mut schedule = Self {
            tiling,
            parts: group / folded,
            runs: Vec::new(),
            list_ends: vec![0],
            list_tiles: Vec::new(),
            items: Vec::new(),
            is_working: vec![false; problem.q_heads() / folded],
        };
        tiling.working_heads(problem).for_each(|head| schedule.is_working[head / folded] = true);
        if problem.k().shape().contains(&0) {
            return Ok(schedule);
        }
        let key_tiles = |sequence: &Sequence| sequence.kv_len().div_ceil(tiling.keys());
        let count: usize = problem.sequences().map(|sequence| key_tiles(&sequence)).sum();
        try_reserve(&mut schedule.items, count.saturating_mul(problem.kv_heads()))?;

        let mut map = TileMap::new(problem, tiling, &|_| true)?;
        let by_rows = map.take_runs();
        let distinct_heads = if map.varies_by_head() { problem.q_heads() } else { 1 };
        check_room(problem.sequences().filter(|s| map.owner(s) > 0).count(), 64)?;
        let mut transposed = HashMap::new();
        for sequence in problem.sequences() {
            let (key_tiles, owner) = (key_tiles(&sequence), map.owner(&sequence));
            let next_list = schedule.list_tiles.len();
            let first = *transposed.entry(owner).or_insert(next_list);
            for head in (0..distinct_heads).step_by(folded).filter(|_| first == next_list) {
                let row_tiles = 0..tiling.row_tiles(&sequence);
                let lists = row_tiles.map(|tile| &by_rows[map.list(tiling, &sequence, head, tile)]);
                schedule.push_transposed(lists, key_tiles)?;
            }
            let list_step = if distinct_heads > 1 { key_tiles } else { 0 };
            for kv_head in (0..problem.kv_heads()).filter(|&head| problem.is_kv_active(head)) {
                for index in 0..key_tiles {
                    let first_list = first + kv_head * schedule.parts * list_step + index;
                    let lists =
                        schedule.working_parts(kv_head).map(|part| first_list + part * list_step);
                    let tiles = lists.map(|list| u64::from(schedule.list_tiles[list])).sum();
                    let [sequence, kv_head, index, list_step] =
                        [sequence.index(), kv_head, index, list_step].map(|n| n as u32);
                    let item = KeyItem { sequence, kv_head, index, tiles, first_list, list_step };
                    schedule.items.push(item);
                }
            }
        }
        super::check_room_to_use(schedule.items.len(), schedule.runs.len())?;
        Ok(schedule)
    }

    /// Adds one list for each key tile. It walks down the row tiles, and touches only the key tiles
    /// in which one differs from the one above.
    fn push_transposed<'r>(
        &mut self,
        by_rows: impl Iterator<Item = &'r [TileRun]>,
        key_tiles: usize,
    ) -> Result<()> {
        let (mut opened_at, mut closed) = (Vec::new(), Vec::new());
        try_reserve(&mut opened_at, key_tiles)?;
        opened_at.resize(key_tiles, 0);
        let mut above: &[TileRun] = &[];
        for (row_tile, list) in by_rows.chain([&[][..]]).enumerate() {
            let (mut old, mut new, mut start) = (above, list, 0);
            while start < key_tiles {
                let (was, old_end) = state_at(&mut old, start);
                let (is, new_end) = state_at(&mut new, start);
                let end = old_end.min(new_end).min(key_tiles);
                for tile in if was == is { 0..0 } else { start..end } {
                    let since = std::mem::replace(&mut opened_at[tile], row_tile);
                    if let Some(is_masked) = was {
                        try_push(&mut closed, (tile, TileRun::new(since..row_tile, is_masked)))?;
                    }
                }
                start = end;
            }
            above = list;
        }

        closed.sort_unstable_by_key(|&(tile, run)| (tile, run.start));
        let mut closed = closed.into_iter().peekable();
        for tile in 0..key_tiles {
            let mut tiles = 0;
            while let Some((_, run)) = closed.next_if(|&(of, _)| of == tile) {
                tiles += run.end - run.start;
                try_push(&mut self.runs, run)?;
            }
            try_push(&mut self.list_ends, self.runs.len())?;
            try_push(&mut self.list_tiles, tiles)?;
        }
        Ok(())
    }

    /// Orders the items so that `workers` who take them in turn finish together. Until the end of the
    /// list, one head's items stay side by side, so that its rows stay in the cache.
    pub fn balance(&mut self, workers: usize) {
        finish_together(&mut self.items, workers, KeyItem::tiles);
    }

    /// The tile shape.
    pub fn tiling(&self) -> Tiling {
        self.tiling
    }

    /// The work.
    pub fn items(&self) -> &[KeyItem] {
        &self.items
    }

    /// The runs of row tiles that the items index, and share.
    pub fn runs(&self) -> &[TileRun] {
        &self.runs
    }

    /// Each active query head of an item's group, with its part of [`runs`](Self::runs) in rising order of
    /// rows. A folded tiling has one entry, under the group's first head.
    pub fn heads(&self, item: &KeyItem) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (item, folded) = (*item, self.tiling.folded_heads());
        self.working_parts(item.kv_head()).map(move |part| {
            let list = item.first_list + part * item.list_step as usize;
            let head = (item.kv_head() * self.parts + part) * folded;
            (head, self.list_ends[list]..self.list_ends[list + 1])
        })
    }

    fn working_parts(&self, kv_head: usize) -> impl Iterator<Item = usize> {
        (0..self.parts).filter(move |part| self.is_working[kv_head * self.parts + part])
    }

    /// The tiles that are computed, over all items.
    pub fn tiles(&self) -> u64 {
        self.items.iter().map(KeyItem::tiles).sum()
    }
}

/// Whether `tile` is in a run and that run is masked, and the first tile at which this may change.
/// It drops the runs before `tile`.
fn state_at(runs: &mut &[TileRun], tile: usize) -> (Option<bool>, usize) {
    while runs.first().is_some_and(|run| run.tiles().end <= tile) {
        *runs = &runs[1..];
    }
    match runs.first() {
        Some(run) if run.tiles().start <= tile => (Some(run.is_masked), run.tiles().end),
        Some(run) => (None, run.tiles().start),
        None => (None, usize::MAX),
    }
}
