//! Running on the CPU with shared plans, for the adapters.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use attn_api::{
    Attention, AttentionBackend, Element, Error, Gradients, Hints, Layout, PlanCache, Result,
    Tensors, View, ViewMut,
};
use attn_cpu::CpuBackend;

/// Enough for the kinds of layer in one model: local, global, cross-attention and so on.
pub(crate) const CACHED_PLANS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

static BACKEND: LazyLock<Arc<dyn AttentionBackend>> = LazyLock::new(|| Arc::new(CpuBackend::new()));

thread_local! {
    static PLANS: Cell<Option<PlanCache>> = const { Cell::new(None) };
}

pub(crate) fn run(attention: &Attention<View<'_>>, tensors: Tensors<'_>) -> Result<()> {
    with_plans(|plans| plans.run(&BACKEND, attention, tensors))
}

pub(crate) fn run_backward(
    attention: &Attention<View<'_>>,
    gradients: Gradients<'_>,
    hints: &Hints,
) -> Result<()> {
    with_plans(|plans| plans.run_backward(&BACKEND, attention, gradients, hints))
}

fn with_plans(run: impl FnOnce(&mut PlanCache) -> Result<()>) -> Result<()> {
    // Taken, not borrowed: a rayon worker that waits for this call may start another one.
    let mut plans = PLANS.take().unwrap_or_else(|| PlanCache::new(CACHED_PLANS));
    let result = run(&mut plans);
    PLANS.set(Some(plans));
    result
}

/// Runs into new vectors, which are never zeroed first. The layouts have no gaps or offset.
pub(crate) fn run_into_new<T: Element>(
    attention: &Attention<View<'_>>,
    [q, k, v]: [View<'_>; 3],
    out_layout: Layout,
    lse_layout: Option<Layout>,
) -> Result<(Vec<T>, Vec<f32>)> {
    let (mut out, mut lse) = (Vec::new(), Vec::new());
    let mut tensors = Tensors::new(q, k, v, reserve(&mut out, out_layout)?);
    if let Some(layout) = lse_layout {
        tensors = tensors.lse(reserve(&mut lse, layout)?);
    }
    run(attention, tensors)?;
    // SAFETY: a run that succeeds writes every element of its outputs, and `reserve` checked that
    // those elements are exactly the first `len` of each vector.
    unsafe {
        out.set_len(out_layout.len());
        lse.set_len(lse_layout.map_or(0, |layout| layout.len()));
    }
    Ok((out, lse))
}

/// Lends an empty vector's capacity as an output, with a layout that has no gaps or offset.
pub(crate) fn reserve<T: Element>(values: &mut Vec<T>, layout: Layout) -> Result<ViewMut<'_>> {
    let bytes = layout.byte_len();
    assert!(layout.dtype() == T::DTYPE && bytes == layout.len() * size_of::<T>());
    values.try_reserve_exact(layout.len()).map_err(|_| Error::OutOfMemory { bytes })?;
    // SAFETY: the layout fits the reserved capacity, which stays borrowed. A kernel writes each
    // output before it reads it.
    unsafe { ViewMut::from_raw(values.as_mut_ptr().cast(), layout) }
}
