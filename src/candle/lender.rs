//! Lends candle's tensors to the backend of their device, and gives candle the memory that it fills.

use std::sync::Arc;

use attn_api::{AttentionBackend, Error, Layout, PlanCache, Result, View, ViewMut};
use candle_core::{Device, Storage, Tensor};

use super::layouts::Input;
use super::{Attention, cpu};
use crate::host;

pub(super) enum Lender {
    Cpu,
    #[cfg(feature = "candle-cuda")]
    Cuda(super::cuda::Stream),
}

impl Lender {
    /// On CUDA its backend is a new one, which reaches only its own memory and what is lent to it.
    pub(super) fn new(device: &Device) -> Result<Self> {
        let unavailable = |backend: &str, reason: &str| {
            Err(Error::Unavailable { backend: backend.into(), reason: reason.into() })
        };
        match device {
            Device::Cpu => Ok(Self::Cpu),
            #[cfg(feature = "candle-cuda")]
            Device::Cuda(device) => super::cuda::Stream::new(device).map(Self::Cuda),
            #[cfg(not(feature = "candle-cuda"))]
            Device::Cuda(_) => unavailable("cuda", "turn on attn-kit's feature `candle-cuda`"),
            Device::Metal(_) => unavailable(
                "metal",
                "Metal tensors have no fused kernel; `composed` runs them, in quadratic memory",
            ),
        }
    }

    /// Calls `run` with this thread's lender for the device, and its last few plans.
    pub(super) fn shared<T>(
        device: &Device,
        run: impl FnOnce(&Self, &mut PlanCache) -> Result<T>,
    ) -> Result<T> {
        #[cfg(feature = "candle-cuda")]
        if let Device::Cuda(device) = device {
            return super::cuda::with_queue(device, run);
        }
        let lender = Self::new(device)?;
        host::with_plans(|plans| run(&lender, plans))
    }

    pub(super) fn backend(&self) -> Arc<dyn AttentionBackend> {
        match self {
            Self::Cpu => host::BACKEND.clone(),
            #[cfg(feature = "candle-cuda")]
            Self::Cuda(stream) => stream.backend(),
        }
    }

    /// Orders what this thread enqueues next after what other threads did through this lender.
    pub(super) fn enter(&self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            #[cfg(feature = "candle-cuda")]
            Self::Cuda(stream) => stream.enter(),
        }
    }

    /// Calls `run` with a view of each input, which is on this device, and with new memory for each
    /// of `layouts`: f32, f16, bf16 or bool with no gaps. That memory is not zeroed, so `run` passes it to
    /// a kernel, which on success has written all of it.
    pub(super) fn fill(
        &self,
        inputs: &[Input<'_>],
        layouts: &[Layout],
        run: impl for<'v> FnOnce(&[View<'v>], Vec<ViewMut<'v>>) -> Result<()>,
    ) -> Result<Vec<Storage>> {
        match self {
            Self::Cpu => cpu::fill(inputs, layouts, run),
            #[cfg(feature = "candle-cuda")]
            Self::Cuda(stream) => stream.fill(inputs, layouts, run),
        }
    }

    /// [`fill`](Self::fill), with the options over views too.
    pub(super) fn fill_with<'t>(
        &self,
        attention: &'t Attention,
        mut inputs: Vec<Input<'t>>,
        layouts: &[Layout],
        run: impl for<'v> FnOnce(
            &attn_api::Attention<View<'v>>,
            &[View<'v>],
            Vec<ViewMut<'v>>,
        ) -> Result<()>,
    ) -> Result<Vec<Storage>> {
        let own = inputs.len();
        for (name, tensor) in attention.tensors() {
            inputs.push(Input::new(name, tensor)?);
        }
        self.fill(&inputs, layouts, |views, outputs| {
            let mut options = views[own..].iter();
            let next =
                |_, _: &Tensor| Ok::<_, Error>(*options.next().expect("one for each tensor"));
            run(&attention.try_map(next)?, &views[..own], outputs)
        })
    }
}
