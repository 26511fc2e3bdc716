//! Skips the tiles that a block mask drops.

use std::ops::Range;

use attn_api::Coverage;
use attn_api::backend::{BlockMask, Problem};
use attn_sparse::schedule::{RowTile, Schedule};

use crate::tensor::Input;

/// Below this many rows or keys, a tile's own overhead costs more than masking a larger one.
const SMALLEST_SIDE: usize = 16;

/// The `usual` tile, changed where that keeps it from straddling blocks.
pub(crate) fn tile(problem: &Problem, usual: (usize, usize)) -> (usize, usize) {
    let Some(blocks) = problem.block_mask() else { return usual };
    let fitted = |block: usize, usual: usize| {
        (SMALLEST_SIDE..=usual).rev().find(|&side| block.is_multiple_of(side)).unwrap_or(usual)
    };
    let [rows, keys] = blocks.size();
    (fitted(rows.saturating_mul(blocks.heads_per_entry()), usual.0), fitted(keys, usual.1))
}

/// The block mask, if there is one, over a tile of rows.
pub(crate) struct Lookup<'a> {
    mask: Option<(BlockMask, Input<'a>)>,
    sequence: usize,
    heads: Range<usize>,
    rows: Range<usize>,
}

impl<'a> Lookup<'a> {
    pub(crate) fn new(
        problem: &Problem,
        tensors: &[Input<'a>],
        schedule: &Schedule,
        tile: RowTile,
    ) -> Self {
        let (tiling, sequence) = (schedule.tiling(), tile.sequence());
        Self {
            mask: problem.block_mask().map(|blocks| (blocks, tensors[blocks.tensor()])),
            sequence,
            heads: tile.head()..tile.head() + tiling.folded_heads(),
            rows: tiling.queries(&problem.sequence(sequence), tile.index()),
        }
    }

    /// Whether it hides some scores of these keys, or `None` if it hides all of them.
    #[inline]
    pub(crate) fn cuts(&self, keys: &Range<usize>) -> Option<bool> {
        let Some((blocks, keep)) = self.mask.filter(|_| !keys.is_empty()) else {
            return Some(false);
        };
        let scores = [self.heads.clone(), self.rows.clone(), keys.clone()];
        match blocks.coverage(self.sequence, scores, |index| keep.get::<u8>(index) != 0) {
            Coverage::Empty => None,
            coverage => Some(coverage == Coverage::Partial),
        }
    }
}
