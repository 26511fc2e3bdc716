use std::fmt;
use std::num::NonZeroUsize;

use super::KvCache;
use super::allocator::Growth;
use crate::backend::validate::four_axes;
use crate::{
    Append, AppendPlan, AppendTensors, Attention, Error, PageTables, PlanCache, Pool, Result,
    Tensors, View, ViewMut,
};

/// Enough for the kinds of layer in one model.
const CACHED_PLANS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

/// One pass of a model over new tokens, which may mix prompts, single tokens and speculative runs.
///
/// Each layer calls [`append`](Self::append) and then [`attend`](Self::attend), and they share their
/// plans. The sequences grow only at [`commit`](Self::commit), so dropping a step undoes it.
///
/// Tensors are `[1, heads, tokens, features]`, with the sequences' new tokens end to end. Where all
/// sequences have `L` new tokens, they may be `[sequences, heads, L, features]` too.
#[must_use = "the sequences grow only when the step is committed"]
pub struct Step<'c> {
    cache: &'c mut KvCache,
    growth: Growth,
    is_written: Vec<bool>,
    append: Option<AppendPlan>,
    plans: PlanCache,
}

impl<'c> Step<'c> {
    pub(super) fn new(cache: &'c mut KvCache, growth: Growth) -> Self {
        let is_written = vec![false; cache.layers.len()];
        Self { cache, growth, is_written, append: None, plans: PlanCache::new(CACHED_PLANS) }
    }

    /// Rotates each new token to this position instead of to its index in its sequence. Masks still
    /// go by the index.
    pub fn with_positions(mut self, positions: &[usize]) -> Result<Self> {
        let tokens = self.growth.slots.len();
        let reason = if self.cache.config.rope.is_none() {
            "the cache has no RoPE".into()
        } else if self.is_written.contains(&true) {
            "a layer has been appended to already".into()
        } else if positions.len() != tokens {
            format!("{} values for {tokens} tokens", positions.len())
        } else {
            (self.growth.positions, self.append) = (positions.to_vec(), None);
            return Ok(self);
        };
        Err(Error::option("positions", reason))
    }

    /// Stores one layer's new keys and, unless the cache is latent, values. `queries` are the same
    /// tokens' queries and a place for them once rotated. A cache with RoPE rotates its keys even
    /// without them, and you must then rotate the queries yourself before [`attend`](Self::attend).
    pub fn append(
        &mut self,
        layer: usize,
        k: View<'_>,
        v: Option<View<'_>>,
        mut queries: Option<(View<'_>, ViewMut<'_>)>,
    ) -> Result<()> {
        self.cache.check_layer(layer)?;
        self.is_packed("k", &k)?;
        let KvCache { backend, config, layers, .. } = &mut *self.cache;
        if v.is_some() == config.is_latent {
            let reason =
                if v.is_some() { "a latent cache stores only keys" } else { "it is missing" };
            return Err(Error::tensor("v", reason));
        }
        for (name, view, features) in
            [("k", Some(k), config.head_size), ("v", v, config.value_size)]
        {
            let Some(view) = view else { continue };
            let [_, heads, _, size] = four_axes(name, &view.layout())?;
            if [heads, size] != [config.kv_heads, features] {
                let reason = format!(
                    "it has {heads} heads of {size}, but the cache has {} of {features}",
                    config.kv_heads
                );
                return Err(Error::tensor(name, reason));
            }
        }

        let layer_pools = &mut layers[layer];
        match self
            .append
            .as_mut()
            .map(|plan| plan.run(tensors(layer_pools.pools(), k, v, &mut queries)))
        {
            None | Some(Err(Error::PlanMismatch { .. })) => {
                let append = Append::new(&self.growth.slots);
                let append = config
                    .rope
                    .iter()
                    .fold(append, |append, rope| append.rope(rope, &self.growth.positions));
                let plan =
                    append.plan(backend, tensors(layer_pools.pools(), k, v, &mut queries))?;
                self.append.insert(plan).run(tensors(layer_pools.pools(), k, v, &mut queries))?;
            }
            Some(outcome) => outcome?,
        }
        self.is_written[layer] = true;
        Ok(())
    }

    /// Runs `attention` for the new tokens' queries over one layer's keys, the new ones included.
    /// It is not causal unless the options say so.
    pub fn attend(
        &mut self,
        layer: usize,
        attention: &Attention<View<'_>>,
        q: View<'_>,
        out: ViewMut<'_>,
        lse: Option<ViewMut<'_>>,
    ) -> Result<()> {
        let (attention, [k, v]) = self.cache.read(layer, &self.growth.tables, attention)?;
        let attention = self.for_queries(layer, attention, q)?;
        if self.cache.hints.borrows_workspace {
            return Err(Error::option("hints", "a step has no workspace to lend"));
        }
        let tensors = lse.into_iter().fold(Tensors::new(q, k, v, out), Tensors::lse);
        self.plans.run_with(&self.cache.backend, &attention, tensors, &self.cache.hints)
    }

    /// The options and the `k` and `v` that [`attend`](Self::attend) would use, for a caller who
    /// selects pages or runs attention itself.
    pub fn read<'a>(
        &'a self,
        layer: usize,
        attention: &Attention<View<'a>>,
        q: View<'_>,
    ) -> Result<(Attention<View<'a>>, [View<'a>; 2])> {
        let (attention, keys) = self.cache.read(layer, &self.growth.tables, attention)?;
        Ok((self.for_queries(layer, attention, q)?, keys))
    }

    /// Makes the new tokens part of their sequences. Every layer must have been appended to.
    pub fn commit(self) -> Result<()> {
        (0..self.is_written.len()).try_for_each(|layer| self.check_written(layer))?;
        self.commit_external();
        Ok(())
    }

    /// [`commit`](Self::commit), for a caller whose own plans or graph wrote the [pools](Self::pools).
    /// A slot that was left out holds whatever it held before.
    pub fn commit_external(self) {
        self.cache.allocator.grow(&self.growth);
    }

    /// The cache, whose sequences have not grown yet.
    pub fn cache(&self) -> &KvCache {
        self.cache
    }

    /// The page tables, with the new tokens.
    pub fn tables(&self) -> &PageTables {
        &self.growth.tables
    }

    /// Each sequence's part of the new tokens, for [`Attention::ragged_queries`].
    pub fn query_bounds(&self) -> &[usize] {
        &self.growth.bounds
    }

    /// Each new token's slot, for [`Append::new`].
    pub fn slots(&self) -> &[u32] {
        &self.growth.slots
    }

    /// Each new token's position, for [`Append::rope`].
    pub fn positions(&self) -> &[usize] {
        &self.growth.positions
    }

    /// One layer's pool of keys, and of values unless the cache is latent, for a caller's own
    /// [`AppendPlan`]. Their addresses never change.
    pub fn pools(&mut self, layer: usize) -> Result<(Pool<'_>, Option<Pool<'_>>)> {
        self.cache.check_layer(layer)?;
        Ok(self.cache.layers[layer].pools())
    }

    /// Checks that the queries can attend to the layer, and says how they are packed.
    fn for_queries<'a>(
        &self,
        layer: usize,
        attention: Attention<View<'a>>,
        q: View<'_>,
    ) -> Result<Attention<View<'a>>> {
        self.check_written(layer)?;
        let (config, dtype) = (&self.cache.config, q.layout().dtype());
        if !config.is_quantised() && config.dtype != dtype {
            let reason = format!("it is {dtype}, but the cache is {}", config.dtype);
            return Err(Error::tensor("q", reason));
        }
        if attention.options.q_bounds.as_ref().is_some_and(|own| **own != *self.growth.bounds) {
            let reason = "they are not the step's, which it gives itself, so leave them out";
            return Err(Error::option("ragged_queries", reason));
        }
        let is_packed = self.is_packed("q", &q)?;
        Ok(if is_packed { attention.ragged_queries(&self.growth.bounds) } else { attention })
    }

    fn check_written(&self, layer: usize) -> Result<()> {
        if !self.is_written[layer] && !self.growth.slots.is_empty() {
            return Err(Error::option(
                "layer",
                format!("nothing has been appended to layer {layer} in this step"),
            ));
        }
        Ok(())
    }

    /// Whether a tensor has the sequences end to end, and not along its batch axis.
    fn is_packed(&self, name: &'static str, view: &View<'_>) -> Result<bool> {
        let ([batch, _, len, _], bounds) = (four_axes(name, &view.layout())?, &self.growth.bounds);
        let (sequences, tokens) = (bounds.len() - 1, self.growth.slots.len());
        if batch == sequences && bounds.windows(2).all(|pair| pair[1] - pair[0] == len) {
            return Ok(false);
        }
        if [batch, len] == [1, tokens] {
            return Ok(true);
        }
        let reason = format!(
            "it has {batch} x {len} tokens, but the step has {tokens} in {sequences} sequences"
        );
        Err(Error::tensor(name, reason))
    }
}

fn tensors<'a>(
    (keys, values): (Pool<'a>, Option<Pool<'a>>),
    k: View<'a>,
    v: Option<View<'a>>,
    queries: &'a mut Option<(View<'_>, ViewMut<'_>)>,
) -> AppendTensors<'a> {
    let mut tensors = AppendTensors::new(k, keys);
    if let Some((v, pool)) = v.zip(values) {
        tensors = tensors.values(v, pool);
    }
    match queries {
        Some((q, rotated)) => tensors.queries(*q, rotated.reborrow()),
        None => tensors,
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step({} tokens in {} sequences)", self.growth.slots.len(), self.growth.ids.len())
    }
}
