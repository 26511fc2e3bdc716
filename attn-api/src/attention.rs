use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use crate::backend::coordinates::{Counts, Shard};
use crate::expr::{Coords, F32, Handle, Slot, SlotId, Table, Trace};
use crate::ir::Program;
use crate::{PageTables, SparseMask};

/// The options of an attention problem. `T` is the tensor type: [`View`](crate::View), or an
/// adapter's own.
///
/// Query row `i` of sequence `b` sits at position `p = i + q_offset[b]`, and key `j` at `j`. Query
/// head `h` reads key and value head `h / (Hq / Hkv)`. Each score goes through the scale, the
/// softcap, bias and ALiBi, the score changes, the masks, the softmax and dropout, in that order,
/// whatever the order of the calls here. A row that sees no key gives zeros.
///
/// Calls of [`mask`](Self::mask) and [`score`](Self::score) add up. Any other option replaces its own
/// earlier value, and so does a second [`bias`](Self::bias), [`mask_tensor`](Self::mask_tensor),
/// [`key_padding`](Self::key_padding) or [`block_mask`](Self::block_mask). Values are checked when the
/// problem is planned.
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention<T> {
    pub(crate) options: Options,
    pub(crate) tensors: Vec<(SlotId, T)>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) scale: Option<f32>,
    pub(crate) softcap: Option<f32>,
    pub(crate) alibi: Option<Table<f32>>,
    pub(crate) scores: Vec<Arc<Program>>,
    pub(crate) causal: bool,
    pub(crate) window_left: Option<i64>,
    pub(crate) window_right: Option<i64>,
    pub(crate) masks: Vec<Arc<dyn SparseMask>>,
    pub(crate) block_size: Option<[usize; 2]>,
    pub(crate) dropout: Option<(f32, u64)>,
    pub(crate) q_lens: Option<Arc<[usize]>>,
    pub(crate) kv_lens: Option<Arc<[usize]>>,
    pub(crate) q_offsets: Option<Offsets>,
    pub(crate) q_bounds: Option<Arc<[usize]>>,
    pub(crate) kv_bounds: Option<Arc<[usize]>>,
    pub(crate) pages: Option<PageTables>,
    pub(crate) shard: Option<Shard>,
    pub(crate) values_in_keys: bool,
    pub(crate) active_heads: Option<Arc<[bool]>>,
    pub(crate) is_compact: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Offsets {
    Same(i64),
    Each(Arc<[i64]>),
}

impl fmt::Debug for dyn SparseMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SparseMask")
    }
}

impl<T> Default for Attention<T> {
    fn default() -> Self {
        Self { options: Options::default(), tensors: Vec::new() }
    }
}

impl<T> Attention<T> {
    /// Plain attention: every query sees every key of its sequence.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies each dot product by a finite `scale`, instead of by `1 / sqrt(D)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Replaces each score `s` by `cap * tanh(s / cap)`, for a finite `cap` above 0.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.options.softcap = Some(cap);
        self
    }

    /// Adds `-slopes[h] * |p - j|`, with one slope for each query head.
    pub fn alibi(mut self, slopes: &[f32]) -> Self {
        self.options.alibi = Some(Table::new(slopes.iter().copied()));
        self
    }

    /// Changes each score by an [expression](crate::expr). The closure is traced here, once. A
    /// result of `-inf` hides the key.
    pub fn score(mut self, change: impl for<'t> FnOnce(F32<'t>, Coords<'t>) -> F32<'t>) -> Self {
        self.options.scores.push(Arc::new(Trace::record(|at| change(at.score(), at).id())));
        self
    }

    /// Keeps the keys with `j <= p`.
    pub fn causal(mut self) -> Self {
        self.options.causal = true;
        self
    }

    /// Keeps the keys with `p - left <= j <= p + right`. Both bounds are 0 or more.
    pub fn window(self, left: i64, right: i64) -> Self {
        self.window_left(left).window_right(right)
    }

    /// Keeps the keys with `p - left <= j`.
    pub fn window_left(mut self, left: i64) -> Self {
        self.options.window_left = Some(left);
        self
    }

    /// Keeps the keys with `j <= p + right`.
    pub fn window_right(mut self, right: i64) -> Self {
        self.options.window_right = Some(right);
        self
    }

    /// Keeps only the keys that `mask` keeps.
    pub fn mask(mut self, mask: impl SparseMask) -> Self {
        self.options.masks.push(Arc::new(mask));
        self
    }

    /// Zeroes each weight with probability `rate`, from 0 to below 1, and multiplies the others by
    /// `1 / (1 - rate)`. A seed gives [one pattern](crate::backend::Dropout) on every backend and
    /// in both passes, so use a new one for each layer and step. A rate of 0 is no dropout.
    pub fn dropout(mut self, rate: f32, seed: u64) -> Self {
        self.options.dropout = Some((rate, seed));
        self
    }

    /// The queries in use in each sequence. Later rows give zeros, and an LSE of `-inf`.
    pub fn q_lens(mut self, lens: &[usize]) -> Self {
        self.options.q_lens = Some(lens.into());
        self
    }

    /// The keys in use in each sequence. Later slots may hold anything, NaN included.
    pub fn kv_lens(mut self, lens: &[usize]) -> Self {
        self.options.kv_lens = Some(lens.into());
        self
    }

    /// The position of every sequence's first query. The default, `kv_len - q_len`, puts the last
    /// query at the last key; 0 is PyTorch's `is_causal`.
    pub fn q_offset(mut self, offset: i64) -> Self {
        self.options.q_offsets = Some(Offsets::Same(offset));
        self
    }

    /// A [`q_offset`](Self::q_offset) for each sequence.
    pub fn q_offsets(mut self, offsets: &[i64]) -> Self {
        self.options.q_offsets = Some(Offsets::Each(offsets.into()));
        self
    }

    /// Packs the queries: `q` is `[1, Hq, total, D]`, and sequence `b` has the positions
    /// `bounds[b]..bounds[b + 1]`, from 0 to `total`. The results are packed alike.
    pub fn ragged_queries(mut self, bounds: &[usize]) -> Self {
        self.options.q_bounds = Some(bounds.into());
        self
    }

    /// Packs the keys and values: they are `[1, Hkv, total, _]`, and sequence `b` has the positions
    /// `bounds[b]..bounds[b + 1]`.
    pub fn ragged_keys(mut self, bounds: &[usize]) -> Self {
        self.options.kv_bounds = Some(bounds.into());
        self
    }

    /// Reads the keys and values from pools of pages, `[pages, Hkv, page size, _]`. The tables give
    /// each sequence's length too.
    pub fn paged(mut self, tables: &PageTables) -> Self {
        self.options.pages = Some(tables.clone());
        self
    }

    /// Says that `k` and `v` hold only the keys from `start` on, of sequences that have `total`.
    /// Every other option is written as for the whole sequences, and the shards' results
    /// [merge](crate::merge) to the whole result. Give the sinks to one shard only.
    pub fn key_shard(mut self, start: usize, total: usize) -> Self {
        self.options.shard =
            Some(Shard { starts: Counts::Same(start), totals: Counts::Same(total) });
        self
    }

    /// A [`key_shard`](Self::key_shard) for each sequence. It does not go with dropout.
    pub fn key_shards(mut self, starts: &[usize], totals: &[usize]) -> Self {
        let [starts, totals] = [starts, totals].map(|counts| Counts::Each(counts.into()));
        self.options.shard = Some(Shard { starts, totals });
        self
    }

    /// Promises that `v` is the first `Dv` features of `k`, in the same memory, as in multi-head
    /// latent attention. A kernel may then read that memory once. Every run checks the promise.
    pub fn values_in_keys(mut self) -> Self {
        self.options.values_in_keys = true;
        self
    }

    /// Switches off the query heads whose entry is false. They cost no work, and give zeros, an LSE
    /// of `-inf` even with a sink, and gradients of 0.
    pub fn active_heads(mut self, active: &[bool]) -> Self {
        self.options.active_heads = Some(active.into());
        self
    }

    /// Whether [`q_lens`](Self::q_lens) is set.
    #[doc(hidden)]
    pub fn has_q_lens(&self) -> bool {
        self.options.q_lens.is_some()
    }

    /// These options' [active heads](Self::active_heads), and no other option.
    #[doc(hidden)]
    pub fn heads_alone<U>(&self) -> Attention<U> {
        let mut alone = Attention::new();
        alone.options.active_heads.clone_from(&self.options.active_heads);
        alone
    }

    /// Leaves the [inactive heads](Self::active_heads) out of the output, the LSE and the gradients
    /// that arrive at them.
    pub fn compact_output(mut self) -> Self {
        self.options.is_compact = true;
        self
    }

    /// The heads of the output for queries with `q_heads`. Adapters allocate by it.
    #[doc(hidden)]
    pub fn output_heads(&self, q_heads: usize) -> usize {
        match &self.options.active_heads {
            Some(active) if self.options.is_compact => {
                active.iter().filter(|&&is_on| is_on).count()
            }
            _ => q_heads,
        }
    }

    /// The tensors that the options hold, each with its role's name.
    #[doc(hidden)]
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &T)> {
        self.tensors.iter().map(|(id, tensor)| (id.name(), tensor))
    }

    /// The same options over another tensor type. Adapters lower their tensors to views with it.
    #[doc(hidden)]
    pub fn try_map<'s, U, E>(
        &'s self,
        mut convert: impl FnMut(&'static str, &'s T) -> Result<U, E>,
    ) -> Result<Attention<U>, E> {
        let tensors =
            self.tensors.iter().map(|(id, tensor)| Ok((*id, convert(id.name(), tensor)?)));
        Ok(Attention { options: self.options.clone(), tensors: tensors.collect::<Result<_, E>>()? })
    }

    pub(crate) fn bound(&self, id: SlotId) -> Option<&T> {
        self.tensors.iter().find(|(bound, _)| *bound == id).map(|(_, tensor)| tensor)
    }
}

impl<T: Clone> Attention<T> {
    /// Adds a float tensor that broadcasts to `[B, Hq, Lq, Lk]`. `-inf` hides the key; any finite
    /// value is just a number. In a ragged batch, `Lq` and `Lk` cover the longest sequence.
    pub fn bias(self, bias: impl Borrow<T>) -> Self {
        self.with(SlotId::Bias, bias)
    }

    /// Keeps the keys where a boolean or integer tensor, which broadcasts as a
    /// [`bias`](Self::bias) does, is not 0.
    pub fn mask_tensor(self, keep: impl Borrow<T>) -> Self {
        self.with(SlotId::Mask, keep)
    }

    /// Keeps the keys where a boolean or integer `[B, Lk]` tensor is not 0.
    pub fn key_padding(self, keep: impl Borrow<T>) -> Self {
        self.with(SlotId::KeyPadding, keep)
    }

    /// Adds one unscaled logit for each query head, `[Hq]`, to the softmax's denominator only.
    pub fn sinks(self, logits: impl Borrow<T>) -> Self {
        self.with(SlotId::Sinks, logits)
    }

    /// The factors that turn fp8 inputs back into their real values: f32 tensors that broadcast to
    /// `[B, Hq]` for `q`, and to `[B, Hkv]` for `k` and `v`. Each factor is finite, and 0 or more.
    pub fn input_scales(self, q: impl Borrow<T>, k: impl Borrow<T>, v: impl Borrow<T>) -> Self {
        self.with(SlotId::QScale, q).with(SlotId::KScale, k).with(SlotId::VScale, v)
    }

    /// The factors that turn fp8 or int8 keys and values, under wider queries, back into their real
    /// values: f32 tensors that broadcast to the shape of `k` with one feature. The full shape has
    /// one for each token and head, and `[Hkv, 1, 1]` one for each head.
    pub fn kv_scales(self, k: impl Borrow<T>, v: impl Borrow<T>) -> Self {
        self.with(SlotId::KeyScales, k).with(SlotId::ValueScales, v)
    }

    /// Supplies the tensor that a mask or score change reads through `slot`.
    pub fn bind<K>(self, slot: &Slot<K>, tensor: impl Borrow<T>) -> Self {
        self.with(slot.id, tensor)
    }

    pub(crate) fn with(mut self, id: SlotId, tensor: impl Borrow<T>) -> Self {
        self.tensors.retain(|(bound, _)| *bound != id);
        self.tensors.push((id, tensor.borrow().clone()));
        self
    }
}
