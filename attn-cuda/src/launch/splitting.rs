//! When a class's keys are cut into parts that run apart.

use attn_api::Hints;
use attn_api::backend::Problem;
use attn_sparse::schedule::Splitting;

use crate::select::{Family, Share};

/// The fewest keys worth a split of their own: when that may fill the card, and when every sequence
/// is split as if it were alone.
const FEWEST_KEYS: usize = 128;
const FEWEST_INVARIANT_KEYS: usize = 1024;

/// `resident` is the number of the kernel's blocks that the GPU runs at once.
pub(super) fn choose(
    problem: &Problem,
    hints: &Hints,
    share: &Share,
    resident: usize,
    multiprocessors: usize,
) -> Splitting {
    let (variant, tiling) = (&share.selection.variant, share.selection.tiling);
    let fewest = if hints.is_batch_invariant() { FEWEST_INVARIANT_KEYS } else { FEWEST_KEYS };
    let min_tiles = fewest.max(4 * tiling.rows()).div_ceil(tiling.keys());
    let balanced = |items| Splitting::Balanced { items, min_tiles };
    if variant.family != Family::Decode || hints.is_batch_invariant() {
        return balanced(resident).following(hints);
    }

    // Equal parts need the fewest merges, and are the quickest wherever their waves are nearly full.
    let row_tiles = level_row_tiles(problem, hints, share);
    let fills_waves = |&workers: &usize| {
        let blocks = row_tiles.map(|count| count * (workers / count).max(1));
        blocks.is_some_and(|blocks| 10 * blocks >= 9 * blocks.next_multiple_of(workers))
    };
    let mut choices = variant.is_light().then_some(multiprocessors).into_iter().chain([resident]);
    let uneven = Splitting::Even { workers: resident, min_tiles };
    choices.find(fills_waves).map_or(uneven, balanced).following(hints)
}

/// The class's row tiles, if it has some and they will always have about the same number of keys.
fn level_row_tiles(problem: &Problem, hints: &Hints, share: &Share) -> Option<usize> {
    if hints.capacity().is_some_and(|most| most.sequences() > 1) {
        return None;
    }
    let tiling = share.selection.tiling;
    let (mut count, mut shortest, mut longest) = (0, usize::MAX, 0);
    for sequence in share.class.members(problem) {
        count += tiling.row_tiles(&sequence);
        (shortest, longest) = (shortest.min(sequence.kv_len()), longest.max(sequence.kv_len()));
    }
    let heads = tiling.working_heads(problem).count();
    Some(count * heads).filter(|&count| count > 0 && shortest >= longest - longest / 16)
}
