//! Keeps a selector for each layer of a cache in step with its keys.

use std::sync::Arc;

use attn_api::{Attention, AttentionBackend, Error, KvCache, Result, Step, View};
use attn_sparse::approximate::{Selection, Selector};

/// Empty until a selection is set.
#[derive(Default)]
pub(super) struct Selectors(Vec<Layer>);

struct Layer {
    selector: Selector,
    /// Whether keys were stored that the selector has not seen.
    is_behind: bool,
}

impl Selectors {
    pub(super) fn new(
        backend: &Arc<dyn AttentionBackend>,
        selection: Selection,
        cache: &KvCache,
    ) -> Result<Self> {
        let page_size = cache.tables(&[])?.page_size();
        let layer = |_| {
            let selector = Selector::new(backend, selection)?;
            selector.check_page_size(page_size)?;
            Ok(Layer { selector, is_behind: false })
        };
        (0..cache.layers()).map(layer).collect::<Result<_>>().map(Self)
    }

    /// A selector catches up on the latest keys alone, so one that missed earlier ones starts again.
    pub(super) fn before_append(&mut self, layer: usize) {
        let Some(own) = self.0.get_mut(layer) else { return };
        if std::mem::replace(&mut own.is_behind, true) {
            own.selector.forget();
        }
    }

    /// Shows the layer's new keys to its selector, if it has one.
    pub(super) fn observe(
        &mut self,
        step: &Step<'_>,
        layer: usize,
        attention: &Attention<View<'_>>,
        q: View<'_>,
    ) -> Result<()> {
        let Some(own) = self.0.get_mut(layer).filter(|own| own.is_behind) else { return Ok(()) };
        // With other active heads than a selection's, the selector would compute every bound again.
        let (attention, [k, _]) = step.read(layer, &attention.heads_alone(), q)?;
        own.selector.observe(&attention, q, k)?;
        own.is_behind = false;
        Ok(())
    }

    /// The options with the chosen blocks as their mask.
    pub(super) fn select<'a>(
        &'a mut self,
        step: &Step<'_>,
        layer: usize,
        attention: &Attention<View<'a>>,
        q: View<'_>,
    ) -> Result<Attention<View<'a>>> {
        // A selector takes as many keys to be new as there are queries, and these may be fewer.
        if attention.has_q_lens() {
            self.observe(step, layer, attention, q)?;
        }
        let (paged, [k, _]) = step.read(layer, attention, q)?;
        let own = self.0.get_mut(layer).ok_or_else(|| Error::InvalidOption {
            option: "selection",
            reason: "the cache has none; call `set_selection` first".into(),
        })?;
        // Its result holds the step's pages, which the step adds itself.
        drop(own.selector.select(&paged, q, k)?);
        own.is_behind = false;
        let keep = own.selector.mask().expect("it has just selected");
        Ok(attention.clone().block_mask(keep.view(), own.selector.block()))
    }
}
