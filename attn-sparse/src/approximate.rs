//! Approximate attention: blocks of scores that seem to carry little weight are dropped.
//!
//! A [`Selector`] looks at the queries and keys on their device, and adds a
//! [block mask](Attention::block_mask) to the options. Nothing is read back. Over the kept blocks
//! attention is exact, with every other mask and score change.
//!
//! The estimate leaves out the blocks that the other masks hide from all the heads that choose
//! together, as far as a plan can tell. It does not see score changes, or masks that read tensors.

use std::fmt;
use std::sync::Arc;

use attn_api::backend::Problem;
use attn_api::backend::selection::{self, Candidates};
use attn_api::{Attention, AttentionBackend, DType, Readback, Result, Tensor, View, ViewMut};

use crate::schedule::{Schedule, Splitting, Tiling};

/// How blocks are chosen. Each row of blocks always keeps the first one that it can see, and those
/// [near](Self::nearby) its queries, which include the diagonal.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Selection {
    kind: Kind,
    nearby: Option<usize>,
    is_by_group: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Mass { share: f32, block: usize },
    Pages { pages: usize, page_size: usize },
}

impl Selection {
    /// For prefill. Each head keeps its heaviest `block` x `block` tiles until they reach `share`, from
    /// 0 to 1, of the weight that the tiles' mean queries and mean keys estimate. At 1 it is exact.
    ///
    /// Blocks of 128 suit every backend, and 64 a CPU.
    pub fn top_mass(share: f32, block: usize) -> Self {
        Self { kind: Kind::Mass { share, block }, nearby: None, is_by_group: false }
    }

    /// For decode. Each query and group of heads keeps `pages` pages in all, or more if those that are
    /// always kept are more. Each head takes a softmax of the highest scores that the pages' key
    /// bounds allow, and pages are ranked by its sum over the group. With every page it is exact.
    ///
    /// Paged keys must have this `page_size`, and other keys are cut into pages of it.
    pub fn top_pages(pages: usize, page_size: usize) -> Self {
        Self { kind: Kind::Pages { pages, page_size }, nearby: None, is_by_group: true }
    }

    /// Always keeps the keys within this distance of a query. The default is one block or page.
    pub fn nearby(self, keys: usize) -> Self {
        Self { nearby: Some(keys), ..self }
    }

    /// The query heads of one key and value head choose together, as they always do for pages.
    pub fn by_group(self) -> Self {
        Self { is_by_group: true, ..self }
    }

    fn rule(self) -> Result<selection::Rule> {
        let mut rule = match self.kind {
            Kind::Mass { share, block } => selection::Rule::by_share(share, [block; 2])?,
            Kind::Pages { pages, page_size } => selection::Rule::by_count(pages, page_size)?,
        };
        (rule.nearby, rule.is_by_group) = (self.nearby.unwrap_or(rule.block[1]), self.is_by_group);
        Ok(rule)
    }
}

/// Chooses blocks on one backend.
///
/// For [`top_mass`](Selection::top_mass), one selector serves every layer.
///
/// For [`top_pages`](Selection::top_pages) each layer needs its own, since it keeps the bounds of
/// that layer's keys. A call computes only those of pages that it has not seen so full, and of pages
/// that hold each sequence's last `q_len` keys or its queries' own positions. So show it every call
/// that writes keys, through [`select`](Self::select) or [`observe`](Self::observe). Where keys change
/// anywhere else, as in a rolling cache, call [`forget`](Self::forget) first.
pub struct Selector {
    backend: Arc<dyn AttentionBackend>,
    rule: selection::Rule,
    inner: selection::Selector,
    keep: Option<Tensor>,
    candidates: u64,
}

impl Selector {
    /// Checks the selection's values.
    pub fn new(backend: &Arc<dyn AttentionBackend>, selection: Selection) -> Result<Self> {
        let rule = selection.rule()?;
        let inner = selection::Selector::new(backend, rule)?;
        Ok(Self { backend: backend.clone(), rule, inner, keep: None, candidates: 0 })
    }

    /// Chooses blocks for this call, or on a GPU enqueues that, and gives the options with them as a
    /// block mask. Use the same options for the backward pass.
    pub fn select<'a>(
        &'a mut self,
        attention: &Attention<View<'a>>,
        q: View<'_>,
        k: View<'_>,
    ) -> Result<Attention<View<'a>>> {
        let shape = self.mask_shape(attention, q, k)?;
        let fitting = self.keep.take().filter(|keep| keep.layout().shape() == shape);
        let mut keep =
            fitting.map_or_else(|| Tensor::zeros(&self.backend, DType::Bool, &shape), Ok)?;
        self.select_into(attention, q, k, keep.view_mut())?;
        let block = self.block();
        Ok(attention.clone().block_mask(self.keep.insert(keep).view(), block))
    }

    /// Refuses paged keys as a call would, for a cache that can tell sooner.
    #[doc(hidden)]
    pub fn check_page_size(&self, stored: usize) -> Result<()> {
        self.inner.check_page_size(stored)
    }

    /// The shape of a call's [mask](Self::mask).
    #[doc(hidden)]
    pub fn mask_shape(
        &self,
        attention: &Attention<View<'_>>,
        q: View<'_>,
        k: View<'_>,
    ) -> Result<[usize; 4]> {
        self.inner.keep_shape(attention, [q, k])
    }

    /// [`select`](Self::select) into row-major booleans of your own, of the
    /// [mask's shape](Self::mask_shape).
    #[doc(hidden)]
    pub fn select_into(
        &mut self,
        attention: &Attention<View<'_>>,
        q: View<'_>,
        k: View<'_>,
        keep: ViewMut<'_>,
    ) -> Result<()> {
        let rule = self.rule;
        self.keep = None;
        self.candidates =
            self.inner.select(attention, [q, k], |problem| candidates(problem, rule), keep)?;
        Ok(())
    }

    /// The rows and keys of each block of its [mask](Self::mask), for [`Attention::block_mask`].
    pub fn block(&self) -> [usize; 2] {
        self.rule.block
    }

    /// Updates the key bounds for a call that stays exact, such as a prefill.
    pub fn observe(
        &mut self,
        attention: &Attention<View<'_>>,
        q: View<'_>,
        k: View<'_>,
    ) -> Result<()> {
        self.inner.observe(attention, [q, k])
    }

    /// Drops the key bounds, so that the next call computes them from all keys.
    pub fn forget(&mut self) {
        self.inner.forget();
    }

    /// The last [`select`](Self::select)'s mask: booleans `[sequences, heads or groups, row blocks,
    /// key blocks]`, whose last axis may be padded.
    pub fn mask(&self) -> Option<&Tensor> {
        self.keep.as_ref()
    }

    /// The share of its candidates that the last [`select`](Self::select) kept, or 1 if there were
    /// none. Unlike selecting, this waits for the device.
    pub fn density(&self) -> Readback<f64> {
        let (keep, candidates) =
            (self.keep.as_ref().filter(|_| self.candidates > 0), self.candidates);
        let Some(keep) = keep.map(Tensor::to_f32) else { return Readback::ready(Ok(1.0)) };
        Readback::new(async move {
            Ok(keep.await?.iter().filter(|&&kept| kept != 0.0).count() as f64 / candidates as f64)
        })
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

/// The blocks that the scheduler would list as tiles.
fn candidates(problem: &Problem, rule: selection::Rule) -> Result<Candidates> {
    let [rows, keys] = rule.block;
    let tiling = match rule.is_by_group {
        true => Tiling::folded(rows * problem.group_size(), keys, problem),
        false => Tiling::new(rows, keys),
    };
    let schedule = Schedule::new(problem, tiling, Splitting::Always(1))?;
    let rows = schedule.items().iter().map(|item| {
        let tile = item.row_tile();
        ([tile.sequence(), tile.head(), tile.index()], item.runs())
    });
    Ok(Candidates {
        rows: rows.collect(),
        runs: schedule.runs().iter().map(|run| run.tiles()).collect(),
    })
}
