//! A mask with one boolean on the device for each block of scores.

use std::borrow::{Borrow, Cow};
use std::ops::Range;

use super::Problem;
use super::validate::{Source, expect};
use crate::expr::{Bool, Coords, Slot, SlotId};
use crate::ir::{Op, Scalar};
use crate::{Attention, Coverage, DType, Error, Result, View, limits};

impl<T: Clone> Attention<T> {
    /// Keeps the blocks of `[rows, keys]` scores where `keep`, a boolean tensor
    /// `[B, heads, row blocks, key blocks]`, is true. Rows and keys count from 0 in each sequence.
    ///
    /// `B` may be 1, `heads` is 1, `Hkv` or `Hq`, and the last two axes cover at least the longest
    /// sequence. The contents may change between runs of one plan, and the forward pass still skips
    /// a dropped tile for the price of one lookup. Each block size compiles its own kernel.
    pub fn block_mask(mut self, keep: impl Borrow<T>, block: [usize; 2]) -> Self {
        self.options.block_size = Some(block);
        self.with(SlotId::BlockMask, keep)
    }
}

/// The [block mask](Attention::block_mask) of a problem.
///
/// It is also part of [`Problem::mask`], so a backend that ignores this is right, only slower. One
/// that does not schedules [`Problem::with_blocks_kept`], and looks up each listed tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockMask {
    tensor: usize,
    size: [usize; 2],
    heads_per_entry: usize,
}

impl BlockMask {
    pub(super) fn new(attention: &Attention<View<'_>>, problem: &Problem) -> Result<Option<Self>> {
        let keep = attention.bound(SlotId::BlockMask);
        let Some((size, keep)) = attention.options.block_size.zip(keep) else { return Ok(None) };
        check_block_size(size)?;
        let (name, layout) = (SlotId::BlockMask.name(), keep.layout());
        expect(name, &layout, &[DType::Bool], layout.shape())?;

        let [rows, keys] = blocks_needed(problem, size);
        let (sequences, heads) = (problem.sequences().len(), problem.q_heads());
        match *layout.shape() {
            [b, h, r, k]
                if [1, sequences].contains(&b)
                    && [1, problem.kv_heads(), heads].contains(&h)
                    && r >= rows
                    && k >= keys =>
            {
                let heads_per_entry = if h == heads { 1 } else { problem.group_size() };
                Ok(Some(Self { tensor: 0, size, heads_per_entry }))
            }
            _ => {
                let (shape, kv_heads) = (layout.shape(), problem.kv_heads());
                let reason = format!(
                    "its shape is {shape:?}, but blocks of {size:?} need [1 or {sequences}, 1 or \
                     {kv_heads} or {heads}, at least {rows}, at least {keys}]"
                );
                Err(Error::tensor(name, reason))
            }
        }
    }

    pub(super) fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        // Naming the query head would stop backends from folding a group into one tile.
        let head = if self.heads_per_entry == 1 { at.head() } else { at.kv_head() };
        let [rows, keys] = self.size.map(|size| at.constant(size as i32));
        let index = [at.batch(), head, at.row() / rows, at.kv() / keys];
        Slot::<bool>::with_id(SlotId::BlockMask).at(index)
    }

    /// An empty tensor is not among those that the programs read, and then there are no scores.
    pub(super) fn among(self, mut sources: impl Iterator<Item = Source>) -> Option<Self> {
        let tensor = sources.position(|(id, _)| id == SlotId::BlockMask)?;
        Some(Self { tensor, ..self })
    }

    /// Its place in [`Problem::tensors`]. An axis of size 1 broadcasts.
    pub fn tensor(&self) -> usize {
        self.tensor
    }

    /// The rows and keys of a block.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// What a query head is divided by to index the tensor: 1, or the group size.
    pub fn heads_per_entry(&self) -> usize {
        self.heads_per_entry
    }

    /// How much of these query heads, rows and keys of a sequence it keeps. No range is empty, and
    /// `read` gives an element of the tensor.
    pub fn coverage(
        &self,
        sequence: usize,
        [heads, rows, keys]: [Range<usize>; 3],
        read: impl Fn([usize; 4]) -> bool,
    ) -> Coverage {
        let blocks = |all: &Range<usize>, size: usize| all.start / size..all.end.div_ceil(size);
        let (mut any, mut all) = (false, true);
        for head in blocks(&heads, self.heads_per_entry) {
            for row in blocks(&rows, self.size[0]) {
                for key in blocks(&keys, self.size[1]) {
                    let is_kept = read([sequence, head, row, key]);
                    (any, all) = (any | is_kept, all & is_kept);
                }
            }
        }
        match (any, all) {
            (false, _) => Coverage::Empty,
            (true, false) => Coverage::Partial,
            (true, true) => Coverage::Full,
        }
    }
}

pub(super) fn check_block_size(size: [usize; 2]) -> Result<()> {
    if size.contains(&0) {
        return Err(Error::option("block size", format!("{size:?} has a side of 0")));
    }
    limits::check("the side of a block", size[0].max(size[1]), limits::MAX_LENGTH)
}

/// The blocks that cover the queries in use, and the keys, of the longest sequence.
pub(super) fn blocks_needed(problem: &Problem, size: [usize; 2]) -> [usize; 2] {
    let longest = [problem.longest_q_len(), problem.longest_kv_len()];
    [0, 1].map(|axis| longest[axis].div_ceil(size[axis]))
}

impl Problem {
    /// The block mask, which [`mask`](Self::mask) includes.
    pub fn block_mask(&self) -> Option<BlockMask> {
        self.block_mask
    }

    /// The problem as if its block mask kept everything. In its schedule, a tile is masked only
    /// where some other mask needs it. A backward problem stays as it is, since the kernels of that
    /// pass evaluate the block mask as they do any other.
    pub fn with_blocks_kept(&self) -> Cow<'_, Self> {
        let Some(blocks) = self.block_mask.filter(|_| self.backward.is_none()) else {
            return Cow::Borrowed(self);
        };
        let mut problem = Self { block_mask: None, ..self.clone() };
        for node in problem.mask.iter_mut().flat_map(|mask| &mut mask.nodes) {
            if matches!(node.op, Op::Load { tensor, .. } if tensor == blocks.tensor) {
                node.op = Op::Constant(Scalar::Bool(true));
            }
        }
        Cow::Owned(problem)
    }
}
