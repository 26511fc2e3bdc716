//! The masks that `bench --mask` names.

use std::sync::Arc;

use anyhow::Result;
use attn_conformance::{Case, HostTensor, Position};
use attn_kit::ir::{Point, Scalar};
use attn_kit::masks::*;
use attn_kit::{Attention, DType, SparseMask};
use clap::ValueEnum;

use super::problem;

/// Eight documents of very different lengths, which fill 16,384 tokens.
const DOCUMENT_LENGTHS: [usize; 8] = [4000, 300, 2500, 1200, 5000, 84, 2300, 1000];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum MaskName {
    /// The library's causal mask
    Causal,
    /// Causal, written as a user's own expression
    CausalExpr,
    /// The last 1,024 keys
    SlidingWindow,
    /// The last 128, 256, 512 or 1,024 keys, by head
    HeadWindows,
    /// Causal, in 8 chunks
    Chunked,
    /// Causal, with the first quarter of the keys seen by all
    PrefixLm,
    /// Causal, in 8 packed documents of uneven lengths
    Documents,
    /// `documents`, as a boolean tensor on the device
    Dense,
    /// `documents`, tabulated from a Rust closure
    FromFn,
    /// 256 keys on each side, and every 2,048th token global
    Longformer,
    /// Blocks of 64: 2 global, 3 local and 3 random; needs Lq = Lk
    BigBird,
    /// The first 4 keys and the last 1,024
    Streaming,
    /// Every 4th of the last 4,096 keys
    Dilated,
    /// 13 x 13 cells of the squarest grid
    #[value(name = "neighbourhood-2d")]
    Neighbourhood2d,
    /// 7 x 7 x 7 cells of the most even grid
    #[value(name = "neighbourhood-3d")]
    Neighbourhood3d,
    /// The queries as a binary tree of draft tokens
    Tree,
    /// A tenth of the 128 x 128 blocks in each row, and at least one
    RandomBlocks,
    /// The first three quarters of the keys, known on the host
    KeyRange,
    /// `key-range`, as a tensor on the device
    KeyPadding,
}

impl MaskName {
    pub fn name(self) -> String {
        self.to_possible_value().expect("every mask has a name").get_name().into()
    }

    /// The mask for `[heads, queries, keys]`. A mask tensor is given as the expression it holds.
    pub fn build(self, [heads, rows, keys]: [usize; 3]) -> Arc<dyn SparseMask> {
        match self {
            Self::Causal => Arc::new(Causal),
            Self::CausalExpr => Arc::new(from_expr(|at| (at.q() - at.kv()).ge(0))),
            Self::SlidingWindow => Arc::new(SlidingWindow::causal(1023)),
            Self::HeadWindows => {
                let lefts = (0..heads).map(|head| (128 << (head % 4)) - 1);
                Arc::new(SlidingWindow::causal(Per::head(lefts)))
            }
            Self::Chunked => Arc::new(Causal.and(Chunked::new(keys.div_ceil(8)))),
            Self::PrefixLm => Arc::new(PrefixLm::new(keys / 4)),
            Self::Documents | Self::Dense => {
                let lengths =
                    document_starts(keys).windows(2).map(|s| s[1] - s[0]).collect::<Vec<_>>();
                Arc::new(Causal.and(Documents::from_lengths(&lengths)))
            }
            Self::FromFn => Arc::new(from_fn([rows, keys], causal_documents(rows, keys))),
            Self::Longformer => Arc::new(longformer(256, &Vec::from_iter((0..keys).step_by(2048)))),
            Self::BigBird => Arc::new(big_bird(keys, 64, 2, 1, 3, 0)),
            Self::Streaming => Arc::new(Streaming::new(4, 1023)),
            Self::Dilated => Arc::new(Dilated::new(4).and(SlidingWindow::causal(4095))),
            Self::Neighbourhood2d => Arc::new(Neighbourhood::new(grid(keys), [13; 2])),
            Self::Neighbourhood3d => Arc::new(Neighbourhood::new(grid(keys), [7; 3])),
            Self::Tree => {
                let parents = (0..rows).map(|node| Some(node.checked_sub(1)? / 2));
                Arc::new(Tree::new(&parents.collect::<Vec<_>>()))
            }
            Self::RandomBlocks => Arc::new(BlockList::random([rows, keys], [128, 128], 0.1, 0)),
            Self::KeyRange | Self::KeyPadding => Arc::new(KeyRange::new(0, unpadded(keys))),
        }
    }

    /// Gives a case of `[heads, queries, keys]` the mask that [`build`](Self::build) made for it.
    pub fn apply(self, mask: &Arc<dyn SparseMask>, case: Case, sizes: [usize; 3]) -> Result<Case> {
        let ([_, rows, keys], keeps) = (sizes, evaluator(mask, sizes)?);
        Ok(match self {
            Self::Dense => case.mask_tensor(flags([rows, keys], causal_documents(rows, keys))?),
            Self::KeyPadding => case.key_padding(flags([1, keys], |_, key| key < unpadded(keys))?),
            _ => case.mask(mask.clone(), keeps),
        })
    }
}

/// The mask for the reference: the scalar evaluator, with no classifier or tiles.
fn evaluator(
    mask: &Arc<dyn SparseMask>,
    [heads, rows, keys]: [usize; 3],
) -> Result<impl Fn(Position) -> bool + use<>> {
    let problem = problem(&Attention::new().mask(mask.clone()), [1, heads, heads, rows, keys, 1])?;
    Ok(move |at: Position| {
        let (sequence, row, key) = (problem.sequence(0), at.row as usize, at.kv as usize);
        let point = Point::new(&problem, sequence, at.head as usize, row, key);
        problem.band().keys(&sequence, row).contains(&key)
            && problem
                .mask()
                .is_none_or(|mask| mask.evaluate(0.0, &point, &[]) == Scalar::Bool(true))
    })
}

fn flags(
    shape @ [_, keys]: [usize; 2],
    keeps: impl Fn(usize, usize) -> bool,
) -> Result<HostTensor> {
    let mut values = attn_api::internal::try_with_capacity(shape[0] * keys)?;
    for row in 0..shape[0] {
        values.extend((0..keys).map(|key| f32::from(keeps(row, key))));
    }
    Ok(HostTensor::from_f32(DType::Bool, &values, &shape)?)
}

/// Where each document starts once they are scaled to fill `keys`, and then `keys` itself.
fn document_starts(keys: usize) -> [usize; 9] {
    let before = |count: usize| DOCUMENT_LENGTHS[..count].iter().sum::<usize>();
    std::array::from_fn(|count| before(count) * keys / before(DOCUMENT_LENGTHS.len()))
}

fn causal_documents(rows: usize, keys: usize) -> impl Fn(usize, usize) -> bool {
    let starts = document_starts(keys);
    move |row, key| {
        let Some(position) = (row + keys).checked_sub(rows) else { return false };
        key <= position && !starts.iter().any(|&start| key < start && start <= position)
    }
}

fn unpadded(keys: usize) -> usize {
    keys - keys / 4
}

/// `cells` as a product of `N` sizes that are as near each other as its divisors allow.
fn grid<const N: usize>(mut cells: usize) -> [usize; N] {
    std::array::from_fn(|axis| {
        let even = (cells as f64).powf(1.0 / (N - axis) as f64).round() as usize;
        let size = (1..=even).rfind(|&size| cells.is_multiple_of(size)).unwrap_or(1);
        cells /= size;
        size
    })
}
