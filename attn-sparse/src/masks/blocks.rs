//! Masks that hold one bit for each block of scores.

use std::ops::Range;

use attn_api::backend::Problem;
use attn_api::expr::{Bool, Coords, Table};
use attn_api::limits::{MAX_LENGTH, MAX_TABLE_LENGTH};
use attn_api::{Coverage, Error, Region, Result, SparseMask};

use super::per::{Numbers, Per};
use super::{coverage, joined};
use crate::random::{SplitMix, scramble};
use crate::{check_limit, invalid};

/// Keeps chosen blocks of scores, for sequences of exactly the lengths that it was built for.
///
/// `lengths` is `[queries, keys]`, and `block` is a block's size in the same order. Blocks count
/// from query row 0 and key 0, whatever the query offset, and the last ones may be cut short. The
/// mask takes one bit for each block. A tile that lies inside kept blocks runs no mask code, and
/// any other tile that is not empty reads that table for each score.
#[derive(Clone, Debug)]
pub struct BlockList(Result<Bitmap>);

#[derive(Clone, Debug)]
struct Bitmap {
    lengths: [usize; 2],
    block: [usize; 2],
    words_per_row: usize,
    first_words: Numbers,
    words: Table<i32>,
}

impl BlockList {
    /// For each row of blocks, the key blocks that it keeps, in any order.
    pub fn new(lengths: [usize; 2], block: [usize; 2], rows: &[impl AsRef<[usize]>]) -> Self {
        Self::each(lengths, block, Per::<&[_]>::from(rows))
    }

    /// Other rows for each head or sequence.
    pub fn each<Row: AsRef<[usize]>>(
        lengths: [usize; 2],
        block: [usize; 2],
        rows: Per<impl AsRef<[Row]>>,
    ) -> Self {
        let wanted = lengths[0].div_ceil(block[0].max(1));
        let mut counts = rows.values().iter().map(|rows| rows.as_ref().len());
        if let Some(given) = counts.find(|&given| given != wanted && block[0] > 0) {
            return Self(invalid(
                "BlockList",
                format!("{given} lists for {wanted} rows of blocks"),
            ));
        }
        Self(Bitmap::new(lengths, block, &rows, |rows, mut row| {
            for &key_block in rows.as_ref()[row.index].as_ref() {
                if key_block >= row.blocks {
                    let (index, blocks) = (row.index, row.blocks);
                    return invalid(
                        "BlockList",
                        format!("row {index} lists block {key_block} of {blocks}"),
                    );
                }
                row.keep(key_block);
            }
            Ok(())
        }))
    }

    /// Each row keeps the share `density` of its blocks, rounded to the nearest count, and one
    /// at least unless the share is 0. A seed gives the same blocks on every platform and in every
    /// release.
    pub fn random(
        lengths: [usize; 2],
        block: [usize; 2],
        density: f64,
        seed: impl Into<Per<u64>>,
    ) -> Self {
        if !(0.0..=1.0).contains(&density) {
            return Self(invalid(
                "BlockList",
                format!("a density of {density} is not from 0 to 1"),
            ));
        }
        Self(Bitmap::new(lengths, block, &seed.into(), |&seed, mut row| {
            let share = density * row.blocks as f64;
            row.keep_random(share.round().max(share.min(1.0).ceil()) as usize, seed);
            Ok(())
        }))
    }
}

/// BigBird's mask for `len` tokens, in square blocks.
///
/// The first `global` blocks see, and are seen by, everything. Each other row of blocks also keeps
/// its own block, `window` on each side of it, and `random` more.
pub fn big_bird(
    len: usize,
    block: usize,
    global: usize,
    window: usize,
    random: usize,
    seed: impl Into<Per<u64>>,
) -> BlockList {
    BlockList(Bitmap::new([len; 2], [block; 2], &seed.into(), |&seed, mut row| {
        let (index, blocks) = (row.index, row.blocks);
        let seen = if index < global { blocks } else { global };
        let near = index.saturating_sub(window)..=index.saturating_add(window).min(blocks - 1);
        (0..seen).chain(near).for_each(|key_block| row.keep(key_block));
        row.keep_random(random, seed);
        Ok(())
    }))
}

/// Keeps the scores where `keep(row, key)` holds, for any Rust closure and `[queries, keys]`.
///
/// The cost is quadratic: the closure is called here for every score, and the mask holds a bit for
/// each. [`from_expr`](super::from_expr) has neither cost.
pub fn from_fn(lengths: [usize; 2], mut keep: impl FnMut(usize, usize) -> bool) -> BlockList {
    tabulate(lengths, &Per::from(()), |(), row, key| keep(row, key))
}

/// [`from_fn`] for `[sequences, heads, queries, keys]`, with `keep(sequence, head, row, key)`.
pub fn from_fn_each(
    shape: [usize; 4],
    mut keep: impl FnMut(usize, usize, usize, usize) -> bool,
) -> BlockList {
    let [sequences, heads, queries, keys] = shape;
    let entries = sequences.saturating_mul(heads);
    let rows = entries.saturating_mul(queries.max(1));
    if let Err(refusal) = check_words(rows.saturating_mul(keys.div_ceil(32).max(1))) {
        return BlockList(Err(refusal));
    }
    let entries = Per::sequence_and_head(heads, 0..entries);
    tabulate([queries, keys], &entries, |entry, row, key| {
        keep(entry / heads, entry % heads, row, key)
    })
}

fn tabulate<T>(
    lengths: [usize; 2],
    entries: &Per<T>,
    mut keep: impl FnMut(&T, usize, usize) -> bool,
) -> BlockList {
    BlockList(Bitmap::new(lengths, [1, 1], entries, |entry, mut row| {
        let (index, keys) = (row.index, 0..row.blocks);
        keys.filter(|&key| keep(entry, index, key)).for_each(|key| row.keep(key));
        Ok(())
    }))
}

fn check_words(words: usize) -> Result<()> {
    check_limit("the number of 32-bit words in a mask's table", words, MAX_TABLE_LENGTH)
}

impl Bitmap {
    fn new<T>(
        lengths: [usize; 2],
        block: [usize; 2],
        entries: &Per<T>,
        mut fill: impl FnMut(&T, BlockRow<'_>) -> Result<()>,
    ) -> Result<Self> {
        if block.contains(&0) {
            return invalid("BlockList", format!("a block of {block:?} holds no scores"));
        }
        check_limit("the number of positions", lengths[0].max(lengths[1]), MAX_LENGTH)?;
        let block = block.map(|size| size.min(MAX_LENGTH));
        let [rows, blocks] = [0, 1].map(|axis| lengths[axis].div_ceil(block[axis]));
        let words_per_row = blocks.div_ceil(32).max(1);
        let total = rows.saturating_mul(words_per_row).saturating_mul(entries.values().len());
        check_words(total)?;

        let mut words = Vec::new();
        words
            .try_reserve_exact(total)
            .map_err(|_| Error::OutOfMemory { bytes: 4 * total, is_on_device: false })?;
        words.resize(total, 0);
        for (number, words) in words.chunks_exact_mut(words_per_row).enumerate() {
            fill(
                &entries.values()[number / rows],
                BlockRow { index: number % rows, blocks, words },
            )?;
        }
        let mut entry = 0;
        let first_words = Numbers::new(entries.map(|_| {
            entry += 1;
            (entry - 1) * rows * words_per_row
        }));
        Ok(Self { lengths, block, words_per_row, first_words, words: Table::new(words) })
    }

    fn blocks(&self, axis: usize, range: Range<usize>) -> Range<usize> {
        range.start / self.block[axis]..range.end.div_ceil(self.block[axis])
    }
}

impl SparseMask for BlockList {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let Ok(map) = &self.0 else { return at.constant(false) };
        let (row, key) = (at.row() / map.block[0] as i32, at.kv() / map.block[1] as i32);
        let first_word = map.first_words.at(at) + row * map.words_per_row as i32;
        let word = map.words.at(first_word + (key >> at.constant(5)));
        (word & (at.constant(1) << key)).ne(at.constant(0))
    }

    fn classify(&self, region: &Region) -> Option<Coverage> {
        let map = self.0.as_ref().ok()?;
        let (rows, keys) = (map.blocks(0, region.rows()), &map.blocks(1, region.keys()));
        let rows = map
            .first_words
            .over(region)
            .flat_map(|first| rows.clone().map(move |row| first + row * map.words_per_row));
        joined(rows.flat_map(|first| {
            (keys.start / 32..keys.end.div_ceil(32)).map(move |word| {
                let before = keys.start.saturating_sub(32 * word);
                let after = (32 * word + 32).saturating_sub(keys.end);
                let wanted = (u32::MAX << before) & (u32::MAX >> after);
                map.words.values().get(first + word).map_or(Coverage::Partial, |bits| {
                    let kept = bits.cast_unsigned() & wanted;
                    coverage(kept != 0, kept == wanted)
                })
            })
        }))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        let map = self.0.as_ref().map_err(Clone::clone)?;
        map.first_words.check_each("BlockList", problem, |sequence, _| {
            let (found, built) = ([sequence.q_len(), sequence.kv_len()], map.lengths);
            (found != built)
                .then(|| format!("the lengths are {found:?}, but the mask was built for {built:?}"))
        })
    }
}

/// One row of blocks, being filled.
struct BlockRow<'a> {
    index: usize,
    blocks: usize,
    words: &'a mut [i32],
}

impl BlockRow<'_> {
    fn keep(&mut self, block: usize) {
        self.words[block / 32] |= 1 << (block % 32);
    }

    /// Keeps `count` more blocks, or all that are left.
    fn keep_random(&mut self, count: usize, seed: u64) {
        let kept: usize = self.words.iter().map(|word| word.count_ones() as usize).sum();
        let mut wanted = count.min(self.blocks - kept);
        let mut random = SplitMix(scramble(scramble(seed) ^ self.index as u64));
        while wanted > 0 {
            let block = random.below(self.blocks);
            wanted -= usize::from(self.words[block / 32] >> (block % 32) & 1 == 0);
            self.keep(block);
        }
    }
}
