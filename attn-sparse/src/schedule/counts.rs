//! How much work a schedule holds, and how much it can come to hold.

use std::ops::Range;

use attn_api::Capacity;
use attn_api::backend::Problem;

use super::{Schedule, Splitting, Tiling, WorkItem};

/// Sizes that no schedule of an updated plan exceeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    items: usize,
    merges: usize,
    partials: usize,
    most_splits: usize,
}

impl Sizes {
    /// The most [items](Schedule::items).
    pub fn items(&self) -> usize {
        self.items
    }

    /// The most [merges](Schedule::merges).
    pub fn merges(&self) -> usize {
        self.merges
    }

    /// The most slots for [partial results](Schedule::partials).
    pub fn partials(&self) -> usize {
        self.partials
    }

    /// The most parts of one row tile.
    pub fn most_splits(&self) -> usize {
        self.most_splits
    }
}

impl Schedule {
    /// Bounds the schedules of every problem that this one can be updated to within `capacity`.
    pub fn sizes_within(
        problem: &Problem,
        tiling: Tiling,
        splitting: Splitting,
        capacity: Capacity,
    ) -> Sizes {
        let [batch, _, positions, _] = problem.q().shape();
        let tiles_for =
            |rows: usize| rows.saturating_mul(tiling.folded_heads()).div_ceil(tiling.rows());
        let sequences = capacity.sequences().min(batch * positions);
        let if_all_are_longest = sequences.saturating_mul(tiles_for(capacity.queries()));
        let for_each_head = if_all_are_longest.min(tiles_for(batch * positions) + sequences);
        let row_tiles = for_each_head.saturating_mul(tiling.working_heads(problem).count());

        let key_tiles = capacity.keys().div_ceil(tiling.keys());
        let most_splits = splitting.parts(key_tiles, key_tiles as u64);
        let all_parts = row_tiles.saturating_mul(most_splits);
        let partials = all_parts.min(match splitting {
            _ if most_splits == 1 => 0,
            Splitting::Always(_) => all_parts,
            Splitting::Balanced { items, .. } => items,
            Splitting::PerSequence { items, .. } => items.saturating_mul(sequences),
            Splitting::Even { workers, .. } => workers.saturating_mul(2),
        });
        let added = match splitting {
            Splitting::Even { workers, .. } => partials.min(workers),
            _ => partials,
        };
        let items = all_parts.min(row_tiles.saturating_add(added));
        Sizes { items, merges: row_tiles.min(partials / 2), partials, most_splits }
    }

    /// The pairs of a query and a key in the listed tiles, over the active heads.
    #[doc(hidden)]
    pub fn scores(&self, problem: &Problem) -> u64 {
        let folded = self.tiling.folded_heads();
        let scores = |item: &WorkItem| {
            let (tile, sequence) = (item.row_tile, problem.sequence(item.row_tile.sequence()));
            let rows = self.tiling.folded_rows(&sequence, tile.index());
            let queries_before =
                |row: usize, head: usize| -> usize { (row + folded - 1 - head) / folded };
            let in_use = |head: usize| {
                let end = queries_before(rows.end, head).min(sequence.q_len());
                end.saturating_sub(queries_before(rows.start, head))
            };
            let active = (0..folded).filter(|head| problem.is_active(tile.head() + head));
            let keys: usize = self.keys(problem, item).map(|keys| keys.len()).sum();
            active.map(in_use).sum::<usize>() as u64 * keys as u64
        };
        self.items.iter().map(scores).sum()
    }

    /// The keys in the listed tiles, each counted once for its sequence and its key and value head.
    #[doc(hidden)]
    pub fn keys_read(&self, problem: &Problem) -> u64 {
        let spans = self.items.iter().flat_map(|item| {
            let head = (item.row_tile.sequence, item.row_tile.head() / problem.group_size());
            self.keys(problem, item).map(move |keys| (head, keys.start, keys.end))
        });
        let mut spans: Vec<_> = spans.collect();
        spans.sort_unstable();
        let mut count = 0;
        for own in spans.chunk_by(|a, b| a.0 == b.0) {
            let mut reached = 0;
            for &(_, start, end) in own {
                count += end.saturating_sub(start.max(reached)) as u64;
                reached = reached.max(end);
            }
        }
        count
    }

    fn keys(&self, problem: &Problem, item: &WorkItem) -> impl Iterator<Item = Range<usize>> {
        let (size, len) = (self.tiling.keys(), problem.sequence(item.row_tile.sequence()).kv_len());
        let edge = move |tile: u32| (tile as usize).saturating_mul(size).min(len);
        self.runs[item.runs()].iter().map(move |run| edge(run.start)..edge(run.end))
    }
}
