//! Running on the CPU with shared plans, for the adapters.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use attn_api::{AttentionBackend, Element, Error, Layout, PlanCache, Result, ViewMut};
use attn_cpu::CpuBackend;

/// Enough for the kinds of layer in one model: local, global, cross-attention and so on.
pub(crate) const CACHED_PLANS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

pub(crate) static BACKEND: LazyLock<Arc<dyn AttentionBackend>> =
    LazyLock::new(|| Arc::new(CpuBackend::new()));

thread_local! {
    static PLANS: Cell<Option<PlanCache>> = const { Cell::new(None) };
}

pub(crate) fn with_plans<T>(run: impl FnOnce(&mut PlanCache) -> Result<T>) -> Result<T> {
    // Taken, not borrowed: a rayon worker that waits for this call may start another one.
    let mut plans = PLANS.take().unwrap_or_else(|| PlanCache::for_layers(CACHED_PLANS));
    let result = run(&mut plans);
    PLANS.set(Some(plans));
    result
}

/// Lends an empty vector's capacity as an output, with a layout that has no gaps or offset.
pub(crate) fn reserve<T: Element>(values: &mut Vec<T>, layout: Layout) -> Result<ViewMut<'_>> {
    let bytes = layout.byte_len();
    assert!(layout.dtype() == T::DTYPE && bytes == layout.len() * size_of::<T>());
    values
        .try_reserve_exact(layout.len())
        .map_err(|_| Error::OutOfMemory { bytes, is_on_device: false })?;
    // SAFETY: the layout fits the reserved capacity, which stays borrowed. A kernel writes each
    // output before it reads it.
    unsafe { ViewMut::from_raw(values.as_mut_ptr().cast(), layout) }
}
