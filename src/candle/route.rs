//! The ways of running options on candle tensors, and the one path that the fused ones share.

use std::sync::Arc;

use attn_api::{AttentionBackend, Hints, Layout, PlanCache, Tensors, View, ViewMut};
use candle_core::{Result, Storage, Tensor};

use super::layouts::{Input, Outputs};
use super::lender::Lender;
use super::{Attention, check_devices, composed, gradient, handover, inputs, wrap};

/// An [`Attention`] with a way of running it, from [`Forward`](super::Forward)'s
/// [`hinted`](super::Forward::hinted), [`copied_to`](super::Forward::copied_to) or
/// [`composed`](super::Forward::composed).
#[derive(Debug)]
#[must_use]
pub struct Routed<'a> {
    pub(super) attention: &'a Attention,
    /// `None` for candle's own operations.
    pub(super) route: Option<Route>,
}

impl Routed<'_> {
    /// As [`Forward::forward`](super::Forward::forward).
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        Ok(self.run([q, k, v], false)?.0)
    }

    /// As [`Forward::forward_with_lse`](super::Forward::forward_with_lse).
    pub fn forward_with_lse(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let (out, lse) = self.run([q, k, v], true)?;
        Ok((out, lse.expect("it was asked for")))
    }

    fn run(&self, qkv: [&Tensor; 3], with_lse: bool) -> Result<(Tensor, Option<Tensor>)> {
        let attention = self.attention;
        check_devices(attention, qkv)?;
        let Some(route) = &self.route else {
            let sources = inputs(attention, qkv).map(|(_, tensor)| tensor);
            let [out, lse] =
                handover::without_gradients(sources, composed::run(attention, qkv)?.into())?;
            return Ok((out, Some(lse)));
        };
        let is_tracked = gradient::is_tracked(attention, qkv);
        let outputs = Outputs::new(attention, qkv, with_lse || is_tracked).map_err(wrap)?;
        let named = [("q", qkv[0]), ("k", qkv[1]), ("v", qkv[2])];
        let mut filled = route.fill(attention, &named, &outputs.layouts(), |mut run| {
            let tensors =
                Tensors::new(run.inputs[0], run.inputs[1], run.inputs[2], run.outputs.remove(0));
            let tensors = run.outputs.into_iter().fold(tensors, Tensors::lse);
            run.plans.run_with(run.backend, run.attention, tensors, &route.hints)
        })?;
        if !is_tracked {
            return outputs.tensors(filled);
        }
        let results = (filled.remove(0), filled.remove(0));
        let (out, lse) = gradient::track(attention, qkv, &outputs, results, with_lse, route)?;
        Ok((outputs.logical(out)?, lse))
    }
}

/// Where a fused kernel runs, and under which hints.
#[derive(Clone, Debug)]
pub(super) struct Route {
    pub(super) hints: Hints,
    /// Without one, the backend is that of the tensors' device.
    pub(super) copied_to: Option<Arc<dyn AttentionBackend>>,
}

/// All that one run of a kernel needs.
pub(super) struct Run<'a, 'v> {
    pub(super) backend: &'a Arc<dyn AttentionBackend>,
    pub(super) plans: &'a mut PlanCache,
    pub(super) attention: &'a attn_api::Attention<View<'v>>,
    pub(super) inputs: &'a [View<'v>],
    pub(super) outputs: Vec<ViewMut<'v>>,
}

impl Route {
    /// Calls `work` with a view of each input and an output for each layout, which it must write
    /// whole. It gives those on the device of the first input.
    pub(super) fn fill(
        &self,
        attention: &Attention,
        inputs: &[(&'static str, &Tensor)],
        layouts: &[Layout],
        work: impl FnOnce(Run<'_, '_>) -> attn_api::Result<()>,
    ) -> Result<Vec<Storage>> {
        #[cfg(not(target_arch = "wasm32"))]
        if let Some(backend) = &self.copied_to {
            return super::copied::fill(backend, attention, inputs, layouts, work);
        }
        let filled = Lender::shared(inputs[0].1.device(), |lender, plans| {
            let inputs = inputs.iter().map(|&(name, tensor)| Input::new(name, tensor));
            let inputs = inputs.collect::<attn_api::Result<_>>()?;
            lender.fill_with(attention, inputs, layouts, |attention, inputs, outputs| {
                work(Run { backend: &lender.backend(), plans, attention, inputs, outputs })
            })
        });
        filled.map_err(wrap)
    }
}
