use std::ops::Range;

use attn_api::Hints;
use attn_api::backend::{Problem, Sequence};
use attn_api::ir::Coord;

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

    /// Folded tiles, unless the heads of a group differ in their masks or in being active, and one
    /// head's queries can fill a tile: a folded tile does the work that any of its heads needs.
    pub fn fitted(rows: usize, keys: usize, problem: &Problem, hints: &Hints) -> Self {
        let heads_differ = problem.mask_varies_with(Coord::Head) || problem.has_mixed_groups();
        let longest = hints.capacity_for(problem).queries();
        if heads_differ && (longest >= rows || hints.is_batch_invariant()) {
            Self::new(rows, keys)
        } else {
            Self::folded(rows, keys, problem)
        }
    }

    /// The pieces that a kernel cuts these tiles into. They may fold a part of a group.
    pub(crate) fn in_pieces(self, rows: usize, keys: usize) -> Self {
        let whole = self.folded_heads;
        let folded_heads = if whole.is_multiple_of(rows) { rows } else { whole };
        Self { folded_heads, ..Self::new(rows, keys) }
    }

    /// The first head of each tile's heads, where any of them is active.
    #[doc(hidden)]
    pub fn working_heads(self, problem: &Problem) -> impl Iterator<Item = usize> {
        let works = move |&first: &usize| {
            (first..first + self.folded_heads).any(|head| problem.is_active(head))
        };
        (0..problem.q_heads()).step_by(self.folded_heads).filter(works)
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
