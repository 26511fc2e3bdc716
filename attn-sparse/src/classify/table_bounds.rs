//! The least and greatest entry of any range of a table, in logarithmic time.

use std::ops::Range;

use attn_api::ir::{TableData, Type};

use super::interval::Interval;

/// Entries summarised together. Tile edges are multiples of it, so most queries scan nothing.
const BLOCK: usize = 32;

/// The least and greatest [`ordered`] entry.
type Bounds = (i32, i32);

const NO_ENTRIES: Bounds = (i32::MAX, i32::MIN);

pub(super) struct TableBounds<'p> {
    table: &'p TableData,
    /// Level `n` holds the bounds of each whole, aligned run of `2^n` blocks.
    levels: Vec<Vec<Bounds>>,
}

impl<'p> TableBounds<'p> {
    pub(super) fn new(table: &'p TableData) -> Self {
        let blocks = table.words().chunks_exact(BLOCK).map(|block| scan(table.ty(), block));
        let mut levels = vec![blocks.collect::<Vec<_>>()];
        while let Some(below) = levels.last().filter(|below| below.len() > 1) {
            levels.push(below.chunks_exact(2).map(|pair| join(pair[0], pair[1])).collect());
        }
        Self { table, levels }
    }

    /// Bounds on the entries at these indices, clamped into the table.
    pub(super) fn over(&self, indices: Interval) -> Interval {
        let (ty, words) = (self.table.ty(), self.table.words());
        let Interval::Ints(first, last) = indices else { return Interval::anything(ty) };
        let clamp = |index: i64| index.clamp(0, words.len() as i64 - 1) as usize;
        let (start, end) = (clamp(first), clamp(last) + 1);

        let blocks = start.div_ceil(BLOCK)..end / BLOCK;
        let (low, high) = if blocks.is_empty() {
            scan(ty, &words[start..end])
        } else {
            let before = scan(ty, &words[start..blocks.start * BLOCK]);
            let after = scan(ty, &words[blocks.end * BLOCK..end]);
            join(join(before, after), self.over_blocks(blocks))
        };
        let float = |key: i32| f32::from_bits(ordered(ty, key.cast_unsigned()).cast_unsigned());
        match ty {
            Type::F32 => Interval::floats(float(low), float(high)),
            Type::I32 | Type::Bool => Interval::Ints(low.into(), high.into()),
        }
    }

    fn over_blocks(&self, mut runs: Range<usize>) -> Bounds {
        let mut bounds = NO_ENTRIES;
        for level in &self.levels {
            if runs.is_empty() {
                break;
            }
            bounds = join(bounds, join(level[runs.start], level[runs.end - 1]));
            runs = runs.start.div_ceil(2)..runs.end / 2;
        }
        bounds
    }
}

/// An integer that sorts as the entry does, with NaNs at both ends. It is its own inverse.
fn ordered(ty: Type, word: u32) -> i32 {
    let bits = word.cast_signed();
    if ty == Type::F32 && bits < 0 { bits ^ i32::MAX } else { bits }
}

fn scan(ty: Type, words: &[u32]) -> Bounds {
    words.iter().map(|&word| ordered(ty, word)).fold(NO_ENTRIES, |all, key| join(all, (key, key)))
}

fn join(a: Bounds, b: Bounds) -> Bounds {
    (a.0.min(b.0), a.1.max(b.1))
}
