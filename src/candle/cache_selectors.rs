//! Keeps a selector for each layer of a cache in step with its keys.

use std::sync::Arc;

use attn_api::{Attention, AttentionBackend, DType, Error, Result, Step, Tensor, View};
use attn_sparse::approximate::{Selection, Selector};

/// Empty until a selection is set.
#[derive(Default)]
pub(super) struct Selectors(Vec<Layer>);

struct Layer {
    selector: Selector,
    backend: Arc<dyn AttentionBackend>,
    /// Whether keys were stored that the selector has not seen.
    is_behind: bool,
}

impl Selectors {
    pub(super) fn new(
        backend: &Arc<dyn AttentionBackend>,
        selection: Selection,
        layers: usize,
    ) -> Result<Self> {
        let layer = |_| {
            let selector = Selector::new(backend, selection)?;
            Ok(Layer { selector, backend: backend.clone(), is_behind: false })
        };
        (0..layers).map(layer).collect::<Result<_>>().map(Self)
    }

    /// A selector catches up on the latest keys alone, so one that missed earlier ones starts again.
    pub(super) fn before_append(&mut self, layer: usize) {
        let Some(own) = self.0.get_mut(layer) else { return };
        if std::mem::replace(&mut own.is_behind, true) {
            own.selector.forget();
        }
    }

    /// Shows the layer's new keys to its selector, if it has one.
    pub(super) fn observe(&mut self, step: &Step<'_>, layer: usize, q: View<'_>) -> Result<()> {
        let Some(own) = self.0.get_mut(layer).filter(|own| own.is_behind) else { return Ok(()) };
        let (attention, [k, _]) = step.read(layer, &Attention::new(), q)?;
        own.selector.observe(&attention, q, k)?;
        own.is_behind = false;
        Ok(())
    }

    /// The chosen blocks and their size, for [`Attention::block_mask`].
    pub(super) fn select(
        &mut self,
        step: &Step<'_>,
        layer: usize,
        attention: &Attention<View<'_>>,
        q: View<'_>,
    ) -> Result<(Tensor, [usize; 2])> {
        let (attention, [k, _]) = step.read(layer, attention, q)?;
        let own = self.0.get_mut(layer).ok_or_else(|| Error::InvalidOption {
            option: "selection",
            reason: "the cache has none; call `set_selection` first".into(),
        })?;
        let shape = own.selector.mask_shape(&attention, q, k)?;
        let mut keep = Tensor::zeros(&own.backend, DType::Bool, &shape)?;
        let block = own.selector.select_into(&attention, q, k, keep.view_mut())?;
        own.is_behind = false;
        Ok((keep, block))
    }
}
