//! Choosing blocks of scores by their contents, for a [block mask](crate::Attention::block_mask).
//!
//! A [`Selector`] turns a problem into a table of words, so a backend's
//! [`select_blocks`](crate::AttentionBackend::select_blocks) knows nothing of sequences, pages or
//! masks. It runs three steps in order, all in f32.
//!
//! 1. **Summarise** the queries and the keys. Each [`POOL`] record lists [`SPAN`]s of rows. For each
//!    active head, it writes their mean, or their minimum and then their maximum, to
//!    `summaries[slot][head][plane][..pitch]`, with zeros after the features.
//! 2. **Weigh.** For each member and key block of each [`PANEL`], it writes
//!    `sum(max(scale * q * first plane, scale * q * last plane))` to
//!    `logits[query slot][head][block]`. The scale may be negative.
//! 3. **Pick.** For each [`ROW`], a candidate's weight is the sum, over the row's active heads, of the
//!    softmax of their logits over the candidates. Each exponential has `1e-25 / (1 + gap)` added,
//!    where `gap` is its logit's distance below the highest, so that those which underflow keep their
//!    order. The first candidate and the near ones are kept.
//!    The others join them, heaviest and then latest first, until the kept weights reach `target`
//!    times the active heads, or with `counts_blocks` until `target` blocks are kept. If any weight
//!    is not finite, all candidates are kept. It writes the whole row of `keep`.

mod lists;
mod selector;

pub use selector::{Candidates, Rule, Selector};

use super::Operand;
use crate::{View, ViewMut};

/// The words of a pool: its slot, the words at which its spans start and end, and its rows.
pub const POOL: usize = 4;
/// The words of a span: its batch index, first position, length, and batch index in the scales.
pub const SPAN: usize = 4;
/// The words of a panel: its key and value head, first member, members, first block, end block,
/// and the word at which its sequence's key slots, one for each block, start.
///
/// Member `m` is query slot `m / group`, in head `m % group` of the group.
pub const PANEL: usize = 6;
/// The words of a row of `keep`: its query slot, first head, first candidate, the end of its
/// candidates, the word of the first candidate's bit, and the start and end of the near blocks.
///
/// Block `b` is a candidate if bit `b - first` is set, counting from bit 0 of that word.
pub const ROW: usize = 7;
/// The most members in a panel.
pub const PANEL_MEMBERS: usize = 8;
/// The most key blocks in a panel.
pub const PANEL_BLOCKS: usize = 128;

/// The numbers that weighing and picking need.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Sizes {
    /// Query heads.
    pub heads: usize,
    /// Query heads for each key and value head.
    pub group: usize,
    /// Query heads for each row of `keep`: 1, or the group.
    pub row_heads: usize,
    /// The floats in one plane of a summary, a multiple of 4.
    pub pitch: usize,
    /// The planes of a key summary: 1 or 2.
    pub planes: usize,
    /// The blocks in a row of `logits` and of `keep`, a multiple of 4.
    pub width: usize,
    /// The word at which the panels start, and their number.
    pub panels: [usize; 2],
    /// The same for the rows.
    pub rows: [usize; 2],
    /// The word at which the query heads' flags start. An active head's is not 0.
    pub active: usize,
    /// Whether `target` is a number of blocks, and not a share of the weight.
    pub counts_blocks: bool,
    /// When to stop keeping blocks.
    pub target: f32,
    /// The factor on each dot product.
    pub scale: f32,
}

impl Sizes {
    /// The fields in their order as words for a kernel, with the floats as bits, and then zeros.
    pub fn words(&self) -> [u32; 16] {
        let Self { heads, group, row_heads, pitch, planes, width, panels, rows, active, .. } =
            *self;
        let counts = [heads, group, row_heads, pitch, planes, width];
        let all = counts.into_iter().chain(panels).chain(rows).chain([active]).map(|n| n as u32);
        let mut all =
            all.chain([self.counts_blocks.into(), self.target.to_bits(), self.scale.to_bits()]);
        std::array::from_fn(|_| all.next().unwrap_or(0))
    }
}

/// The queries or the keys, as the first step reads them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Side<'a> {
    /// The tensor, of a float type or i8.
    pub rows: (View<'a>, Operand),
    /// The f32 factor of each row, indexed by a span's last word, the head and the position.
    pub scales: Option<(View<'a>, Operand)>,
    /// The word at which the pools start, and their number.
    pub pools: [usize; 2],
    /// The word at which its heads' flags start.
    pub active: usize,
    /// 1 for means, or 2 for bounds.
    pub planes: usize,
}

/// One checked selection. Every index that its table gives lies inside the tensor that it is for.
#[derive(Debug)]
pub struct SelectionCall<'a> {
    sizes: Sizes,
    sides: [Side<'a>; 2],
    words: &'a [u32],
    table: View<'a>,
    buffers: [ViewMut<'a>; 4],
}

impl<'a> SelectionCall<'a> {
    /// The sizes.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// The queries and the keys.
    pub fn sides(&self) -> [Side<'a>; 2] {
        self.sides
    }

    /// The table, on the host.
    pub fn words(&self) -> &'a [u32] {
        self.words
    }

    /// The same table, in memory from the backend's own `upload`.
    pub fn table(&self) -> View<'a> {
        self.table
    }

    /// The queries' summaries, the keys' summaries, the logits, and `keep`, whose elements are bytes.
    /// Each is row-major, and on a device aligned to at least 4 bytes; the floats to 16. The keys' summaries that no pool names are those of
    /// earlier calls. Picking may overwrite the logits.
    pub fn buffers(&mut self) -> [ViewMut<'_>; 4] {
        self.buffers.each_mut().map(ViewMut::reborrow)
    }
}
