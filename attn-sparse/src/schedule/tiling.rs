use std::ops::Range;

use attn_api::backend::{Problem, Sequence};
use attn_api::limits::MAX_SPLITS;

/// The shape of a backend's tiles.
///
/// A tile's rows may fold together the query heads of one group, so that their keys are read once.
/// Folded row `r` is then query `r / folded_heads` of the `r % folded_heads`-th of those heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    rows: usize,
    keys: usize,
    folded_heads: usize,
}

impl Tiling {
    /// Tiles of one head. A size of 0 counts as 1.
    pub fn new(rows: usize, keys: usize) -> Self {
        Self { rows: rows.max(1), keys: keys.max(1), folded_heads: 1 }
    }

    /// Tiles whose rows run over all the query heads of a group.
    pub fn folded(rows: usize, keys: usize, problem: &Problem) -> Self {
        Self { folded_heads: problem.group_size(), ..Self::new(rows, keys) }
    }

    /// Folded rows in a tile.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Keys in a tile. Key tile `t` starts at the sequence's key `t * keys`.
    pub fn keys(&self) -> usize {
        self.keys
    }

    /// The query heads that share a tile: 1, or the group size.
    pub fn folded_heads(&self) -> usize {
        self.folded_heads
    }

    /// The row tiles that cover a sequence's outputs, padding included.
    pub fn row_tiles(&self, sequence: &Sequence) -> usize {
        (sequence.rows() * self.folded_heads).div_ceil(self.rows)
    }

    /// The folded rows of one row tile, padding included.
    pub fn folded_rows(&self, sequence: &Sequence, row_tile: usize) -> Range<usize> {
        let start = row_tile * self.rows;
        start..start.saturating_add(self.rows).min(sequence.rows() * self.folded_heads)
    }

    /// The queries in use that one row tile touches. It is empty for a tile of padding.
    pub fn queries(&self, sequence: &Sequence, row_tile: usize) -> Range<usize> {
        let rows = self.folded_rows(sequence, row_tile);
        let end = rows.end.div_ceil(self.folded_heads).min(sequence.q_len());
        (rows.start / self.folded_heads).min(end)..end
    }

    /// The key tiles that the problem's band leaves to one row tile.
    pub fn band_tiles(
        &self,
        problem: &Problem,
        sequence: &Sequence,
        row_tile: usize,
    ) -> Range<usize> {
        let (band, queries) = (problem.band(), self.queries(sequence, row_tile));
        if queries.is_empty() || band.lower() > band.upper() {
            return 0..0;
        }
        let keys =
            band.keys(sequence, queries.start).start..band.keys(sequence, queries.end - 1).end;
        if keys.is_empty() { 0..0 } else { keys.start / self.keys..keys.end.div_ceil(self.keys) }
    }
}

/// When a row tile's keys are cut into parts that run apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Splitting {
    /// Into this many parts, or one for each key tile if those are fewer.
    Always(usize),
    /// Only row tiles that hold more than their share of the work.
    Balanced {
        /// The number of equal items that would keep the device busy.
        items: usize,
        /// The fewest key tiles worth an item of their own.
        min_tiles: usize,
    },
}

impl Splitting {
    /// The parts for a row tile with `tiles` key tiles, in a problem with `total` of them.
    pub fn parts(&self, tiles: usize, total: u64) -> usize {
        let parts = match *self {
            Self::Always(parts) => parts.min(tiles),
            Self::Balanced { items, min_tiles } => {
                let share = tiles as u128 * items as u128 / u128::from(total.max(1));
                share.min((tiles / min_tiles.max(1)) as u128) as usize
            }
        };
        parts.clamp(1, MAX_SPLITS)
    }
}
