//! A paged cache of keys and values, for every layer of a model.

mod allocator;
mod config;
mod step;

use std::fmt;
use std::sync::Arc;

use crate::expr::SlotId;
use crate::{
    Attention, AttentionBackend, CopyPlan, DType, Error, Hints, Layout, PageCopy, PageTables, Pool,
    Result, Tensor, View,
};
use allocator::Allocator;
pub use allocator::SequenceId;
pub use config::CacheConfig;
pub use step::Step;

/// The keys and values of many sequences, in pages on one backend's device.
///
/// Sequences grow by a [`Step`] at a time, which every layer shares. A call that fails leaves every
/// sequence as it was.
pub struct KvCache {
    backend: Arc<dyn AttentionBackend>,
    config: CacheConfig,
    hints: Hints,
    allocator: Allocator,
    layers: Vec<Layer>,
}

struct Layer {
    keys: Stored,
    values: Option<Stored>,
}

struct Stored {
    rows: Tensor,
    scales: Option<Tensor>,
}

impl Stored {
    fn new(
        backend: &Arc<dyn AttentionBackend>,
        config: &CacheConfig,
        features: usize,
    ) -> Result<Self> {
        let pool = |dtype, features| {
            Tensor::zeros(
                backend,
                dtype,
                &[config.pages, config.kv_heads, config.page_size, features],
            )
        };
        let rows = pool(config.dtype, features)?;
        Ok(Self { rows, scales: config.is_quantised().then(|| pool(DType::F32, 1)).transpose()? })
    }

    fn pool(&mut self) -> Pool<'_> {
        match &mut self.scales {
            Some(scales) => Pool::quantised(self.rows.view_mut(), scales.view_mut()),
            None => Pool::new(self.rows.view_mut()),
        }
    }
}

impl Layer {
    fn pools(&mut self) -> (Pool<'_>, Option<Pool<'_>>) {
        (self.keys.pool(), self.values.as_mut().map(Stored::pool))
    }
}

impl KvCache {
    /// Allocates every page.
    pub fn new(backend: &Arc<dyn AttentionBackend>, config: &CacheConfig) -> Result<Self> {
        config.check(&**backend)?;
        let stored = |features| Stored::new(backend, config, features);
        let layer = |_| {
            let values = (!config.is_latent).then(|| stored(config.value_size));
            Ok(Layer { keys: stored(config.head_size)?, values: values.transpose()? })
        };
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            allocator: Allocator::new(config.pages, config.page_size)?,
            backend: backend.clone(),
            config: config.clone(),
            hints: Hints::new(),
        })
    }

    /// The hints that [`Step::attend`] follows from now on, such as batch invariance.
    pub fn set_hints(&mut self, hints: Hints) {
        self.hints = hints;
    }

    /// Starts an empty sequence, which holds no page.
    pub fn add(&mut self) -> SequenceId {
        self.allocator.add()
    }

    /// Starts a sequence with the tokens of another, in the same pages. A page is copied only when
    /// one of its holders appends to it.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.allocator.fork(sequence)
    }

    /// Keeps a sequence's first `len` tokens, as after rejecting speculative ones.
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        self.allocator.truncate(sequence, len)
    }

    /// Ends a sequence, and frees the pages that no other holds.
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        self.allocator.remove(sequence)
    }

    /// The tokens of a sequence.
    pub fn len(&self, sequence: SequenceId) -> Result<usize> {
        self.allocator.len(sequence)
    }

    /// The pages that no sequence holds.
    pub fn free_pages(&self) -> usize {
        self.allocator.free_pages()
    }

    /// The free pages that a [`step`](Self::step) with this batch would take, its copies included.
    pub fn pages_needed(&self, batch: &[(SequenceId, usize)]) -> Result<usize> {
        self.allocator.pages_needed(batch)
    }

    /// The device memory of all the pages and their scales.
    pub fn byte_len(&self) -> usize {
        let stored =
            self.layers.iter().flat_map(|layer| [&layer.keys].into_iter().chain(&layer.values));
        let tensors = stored.flat_map(|stored| [&stored.rows].into_iter().chain(&stored.scales));
        tensors.map(|tensor| tensor.layout().byte_len()).sum()
    }

    /// The layers that it holds.
    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    /// The features of a value, and so of attention's output.
    pub fn value_size(&self) -> usize {
        self.config.value_size
    }

    /// Whether keys and queries are rotated.
    #[doc(hidden)]
    pub fn has_rope(&self) -> bool {
        self.config.rope.is_some()
    }

    /// Starts to add this many tokens to each of these sequences. With too few free pages it gives
    /// [`Error::CacheFull`].
    pub fn step(&mut self, batch: &[(SequenceId, usize)]) -> Result<Step<'_>> {
        let growth = self.allocator.growth(batch)?;
        if !growth.copies.is_empty() {
            self.copy(&growth.copies)?;
        }
        Ok(Step::new(self, growth))
    }

    /// The page tables of these sequences as they stand, for attention that appends nothing.
    pub fn tables(&self, sequences: &[SequenceId]) -> Result<PageTables> {
        self.allocator.tables(sequences)
    }

    /// `attention` over one layer's pages, with their scales, and that layer's `k` and `v`. It is for
    /// callers who run or plan attention themselves.
    pub fn read<'a>(
        &'a self,
        layer: usize,
        tables: &PageTables,
        attention: &Attention<View<'a>>,
    ) -> Result<(Attention<View<'a>>, [View<'a>; 2])> {
        self.check_layer(layer)?;
        if attention.options.pages.is_some() || attention.bound(SlotId::KeyScales).is_some() {
            return Err(Error::option(
                "cache",
                "it gives the page tables and scales, so leave them out",
            ));
        }
        let Layer { keys, values } = &self.layers[layer];
        let mut attention = attention.clone().paged(tables);
        if values.is_none() {
            attention = attention.values_in_keys();
        }
        let values = values.as_ref().unwrap_or(keys);
        if let Some((of_keys, of_values)) = keys.scales.as_ref().zip(values.scales.as_ref()) {
            attention = attention.kv_scales(of_keys.view(), of_values.view());
        }
        Ok((
            attention,
            [keys.rows.view(), values.rows.view().narrow(3, 0, self.config.value_size)?],
        ))
    }

    fn check_layer(&self, layer: usize) -> Result<()> {
        if layer >= self.layers.len() {
            return Err(Error::option(
                "layer",
                format!("the cache has {} layers, and no layer {layer}", self.layers.len()),
            ));
        }
        Ok(())
    }

    fn copy(&mut self, copies: &[PageCopy]) -> Result<()> {
        let mut plans: Vec<(Layout, CopyPlan)> = Vec::new();
        let stored = self
            .layers
            .iter_mut()
            .flat_map(|layer| [&mut layer.keys].into_iter().chain(&mut layer.values));
        for pool in
            stored.flat_map(|stored| [&mut stored.rows].into_iter().chain(&mut stored.scales))
        {
            let index = plans
                .iter()
                .position(|(layout, _)| *layout == pool.layout())
                .unwrap_or(plans.len());
            if index == plans.len() {
                plans.push((pool.layout(), CopyPlan::new(&self.backend, copies, pool.view_mut())?));
            }
            plans[index].1.run(pool.view_mut())?;
        }
        Ok(())
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "KvCache({}: {} of {} pages free)",
            self.backend.name(),
            self.free_pages(),
            self.config.pages
        )
    }
}
