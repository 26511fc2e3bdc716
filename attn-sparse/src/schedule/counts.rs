//! How much work a schedule holds, and how much it can come to hold.

use std::collections::BTreeMap;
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
        let groups = self.items_by(problem.group_size());
        groups.values().map(|items| self.keys_of_any(problem, items)).sum()
    }

    /// Of a decode step with an item for each active head, whose kernel takes every `folded` heads
    /// in panels of `rows` active ones: the keys that the panels compute, and their scores.
    pub(crate) fn panel_work(&self, problem: &Problem, folded: usize, rows: usize) -> [u64; 2] {
        let tiles = self.items_by(folded);
        tiles.values().flat_map(|heads| heads.chunks(rows)).fold([0; 2], |[keys, scores], panel| {
            let own = self.keys_of_any(problem, panel);
            [keys + own, scores + own * panel.len() as u64]
        })
    }

    /// The items of each sequence and each run of `heads` heads.
    fn items_by(&self, heads: usize) -> BTreeMap<(usize, usize), Vec<&WorkItem>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for item in &self.items {
            let group = (item.row_tile.sequence(), item.row_tile.head() / heads);
            groups.entry(group).or_default().push(item);
        }
        groups
    }

    /// The number of keys that at least one of these items lists.
    fn keys_of_any(&self, problem: &Problem, items: &[&WorkItem]) -> u64 {
        let mut spans = Vec::from_iter(items.iter().flat_map(|item| self.keys(problem, item)));
        spans.sort_unstable_by_key(|keys| keys.start);
        let (mut count, mut reached) = (0, 0);
        for keys in spans {
            count += keys.end.saturating_sub(keys.start.max(reached)) as u64;
            reached = reached.max(keys.end);
        }
        count
    }

    fn keys(&self, problem: &Problem, item: &WorkItem) -> impl Iterator<Item = Range<usize>> {
        let (size, len) = (self.tiling.keys(), problem.sequence(item.row_tile.sequence()).kv_len());
        let edge = move |tile: u32| (tile as usize).saturating_mul(size).min(len);
        self.runs[item.runs()].iter().map(move |run| edge(run.start)..edge(run.end))
    }
}
