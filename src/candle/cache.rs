//! The paged cache over candle tensors.

use std::marker::PhantomData;

use attn_api::{CacheConfig, Hints, SequenceId};
use attn_sparse::approximate::Selection;
use candle_core::{DType, Device, Result, Tensor, Var};

use super::cache_selectors::Selectors;
use super::handover::without_gradients;
use super::layouts::{self, Input, Outputs};
use super::lender::Lender;
use super::{Attention, check_device, wrap};

/// A [`KvCache`](crate::KvCache) on a candle device: the CPU, or CUDA in the order of the device's
/// stream.
pub struct KvCache {
    cache: attn_api::KvCache,
    selectors: Selectors,
    // After those, whose memory is freed on the lender's stream.
    lender: Lender,
    device: Device,
    /// Stands for every tracked key and value that was stored, without keeping their graphs alive.
    tracked: Option<Tensor>,
}

impl KvCache {
    /// Allocates every page.
    pub fn new(device: &Device, config: &CacheConfig) -> Result<Self> {
        let lender = Lender::new(device).map_err(wrap)?;
        let cache = attn_api::KvCache::new(&lender.backend(), config).map_err(wrap)?;
        Ok(Self {
            cache,
            selectors: Selectors::default(),
            lender,
            device: device.clone(),
            tracked: None,
        })
    }

    /// See [`attn_api::KvCache::set_hints`].
    pub fn set_hints(&mut self, hints: Hints) {
        self.cache.set_hints(hints);
    }

    /// Sets how [`Step::attend_approximately`] chooses keys. The cache then keeps each layer's page
    /// bounds up to date, through exact steps too, until it is given `None`.
    pub fn set_selection(&mut self, selection: impl Into<Option<Selection>>) -> Result<()> {
        self.lender.enter().map_err(wrap)?;
        let backend = self.lender.backend();
        let selectors = selection.into().map(|one| Selectors::new(&backend, one, &self.cache));
        self.selectors = selectors.transpose().map_err(wrap)?.unwrap_or_default();
        Ok(())
    }

    /// See [`attn_api::KvCache::add`].
    pub fn add(&mut self) -> SequenceId {
        self.cache.add()
    }

    /// See [`attn_api::KvCache::fork`].
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.cache.fork(sequence).map_err(wrap)
    }

    /// See [`attn_api::KvCache::truncate`].
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        self.cache.truncate(sequence, len).map_err(wrap)
    }

    /// See [`attn_api::KvCache::free`].
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        self.cache.free(sequence).map_err(wrap)
    }

    /// See [`attn_api::KvCache::len`].
    pub fn len(&self, sequence: SequenceId) -> Result<usize> {
        self.cache.len(sequence).map_err(wrap)
    }

    /// See [`attn_api::KvCache::free_pages`].
    pub fn free_pages(&self) -> usize {
        self.cache.free_pages()
    }

    /// See [`attn_api::KvCache::pages_needed`].
    pub fn pages_needed(&self, batch: &[(SequenceId, usize)]) -> Result<usize> {
        self.cache.pages_needed(batch).map_err(wrap)
    }

    /// See [`attn_api::KvCache::byte_len`].
    pub fn byte_len(&self) -> usize {
        self.cache.byte_len()
    }

    /// See [`attn_api::KvCache::step`].
    pub fn step(&mut self, batch: &[(SequenceId, usize)]) -> Result<Step<'_>> {
        let step = self.lender.enter().and_then(|()| self.cache.step(batch)).map_err(wrap)?;
        Ok(Step {
            step,
            selectors: &mut self.selectors,
            lender: &self.lender,
            device: &self.device,
            tracked: &mut self.tracked,
            on_one_thread: PhantomData,
        })
    }
}

impl Drop for KvCache {
    fn drop(&mut self) {
        // A device that fails here runs nothing more that could use the pages.
        let _ = self.lender.enter();
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.cache.fmt(f)
    }
}

/// A [`Step`](crate::Step) over candle tensors. A gradient through its results is an error.
#[must_use = "the sequences grow only when the step is committed"]
pub struct Step<'c> {
    step: attn_api::Step<'c>,
    selectors: &'c mut Selectors,
    lender: &'c Lender,
    device: &'c Device,
    tracked: &'c mut Option<Tensor>,
    /// candle's default CUDA stream is a different one on each thread.
    on_one_thread: PhantomData<*const ()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Keys {
    All,
    Selected,
}

impl Step<'_> {
    /// See [`attn_api::Step::with_positions`].
    pub fn with_positions(self, positions: &[usize]) -> Result<Self> {
        Ok(Self { step: self.step.with_positions(positions).map_err(wrap)?, ..self })
    }

    /// Stores one layer's new keys and, unless the cache is latent, values. It gives back the
    /// queries, rotated if the cache has RoPE.
    pub fn append(
        &mut self,
        layer: usize,
        q: &Tensor,
        k: &Tensor,
        v: Option<&Tensor>,
    ) -> Result<Tensor> {
        let named = [("q", q), ("k", k)].into_iter().chain(v.map(|v| ("v", v)));
        check_device(self.device, "the cache", named.clone())?;
        if self.tracked.is_none() && [k].into_iter().chain(v).any(Tensor::track_op) {
            *self.tracked = Some(Var::zeros((), DType::F32, self.device)?.into_inner());
        }
        self.selectors.before_append(layer);
        let mut run = || -> attn_api::Result<_> {
            let [_, heads, _, features] = layouts::four_axes("q", q)?;
            let rotated =
                self.step.cache().has_rope().then(|| Outputs::like("q", q, heads, features, false));
            let rotated = rotated.transpose()?;
            let inputs = named.clone().map(|(name, tensor)| Input::new(name, tensor));
            let inputs = inputs.collect::<attn_api::Result<Vec<_>>>()?;
            let layouts: Vec<_> = rotated.iter().map(|rotated| rotated.out).collect();
            let filled = self.lender.fill(&inputs, &layouts, |views, mut outputs| {
                let queries = outputs.pop().map(|rotated| (views[0], rotated));
                self.step.append(layer, views[1], views.get(2).copied(), queries)
            })?;
            Ok(rotated.map(|rotated| (rotated, filled)))
        };
        let rotated = match run().map_err(wrap)? {
            Some((rotated, filled)) => rotated.tensors(filled)?.0,
            None => q.detach(),
        };
        let [rotated] = without_gradients([q].into_iter(), [rotated])?;
        Ok(rotated)
    }

    /// The output of `attention` for the new tokens' queries over one layer's keys, the new ones
    /// included. It is stored as [`Forward::forward`](super::Forward::forward)'s is.
    pub fn attend(&mut self, layer: usize, attention: &Attention, q: &Tensor) -> Result<Tensor> {
        self.output(layer, attention, q, Keys::All)
    }

    /// [`attend`](Self::attend) over only the keys that the cache's
    /// [selection](KvCache::set_selection) keeps.
    pub fn attend_approximately(
        &mut self,
        layer: usize,
        attention: &Attention,
        q: &Tensor,
    ) -> Result<Tensor> {
        self.output(layer, attention, q, Keys::Selected)
    }

    /// [`attend`](Self::attend), and the LSE.
    pub fn attend_with_lse(
        &mut self,
        layer: usize,
        attention: &Attention,
        q: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let (out, lse) = self.run(layer, attention, q, Keys::All, true)?;
        Ok(without_gradients(self.sources(attention, q), [out, lse.expect("it was asked for")])?
            .into())
    }

    /// See [`attn_api::Step::commit`].
    pub fn commit(self) -> Result<()> {
        self.step.commit().map_err(wrap)
    }

    fn output(
        &mut self,
        layer: usize,
        attention: &Attention,
        q: &Tensor,
        keys: Keys,
    ) -> Result<Tensor> {
        let (out, _) = self.run(layer, attention, q, keys, false)?;
        let [out] = without_gradients(self.sources(attention, q), [out])?;
        Ok(out)
    }

    /// The tensors that a result depends on.
    fn sources<'a>(
        &'a self,
        attention: &'a Attention,
        q: &'a Tensor,
    ) -> impl Iterator<Item = &'a Tensor> {
        let options = attention.tensors().map(|(_, tensor)| tensor);
        [q].into_iter().chain(options).chain(self.tracked.as_ref())
    }

    fn run(
        &mut self,
        layer: usize,
        attention: &Attention,
        q: &Tensor,
        keys: Keys,
        with_lse: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        check_device(self.device, "the cache", [("q", q)].into_iter().chain(attention.tensors()))?;
        let heads = attention.output_heads(layouts::four_axes("q", q).map_err(wrap)?[1]);
        let outputs =
            Outputs::like("q", q, heads, self.step.cache().value_size(), with_lse).map_err(wrap)?;
        let inputs = vec![Input::new("q", q).map_err(wrap)?];
        let filled = self.lender.fill_with(
            attention,
            inputs,
            &outputs.layouts(),
            |attention, views, mut results| {
                let (q, out, lse) = (views[0], results.remove(0), results.pop());
                if keys == Keys::All {
                    self.selectors.observe(&self.step, layer, attention, q)?;
                    return self.step.attend(layer, attention, q, out, lse);
                }
                let sparse = self.selectors.select(&self.step, layer, attention, q)?;
                self.step.attend(layer, &sparse, q, out, lse)
            },
        );
        outputs.tensors(filled.map_err(wrap)?)
    }
}

impl std::fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.step.fmt(f)
    }
}
