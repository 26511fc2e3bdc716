//! Approximate attention on candle tensors.

use std::fmt;

use attn_api::{DType, Layout, View, ViewMut};
use attn_sparse::approximate::{self, Selection};
use candle_core::op::BackpropOp;
use candle_core::{Device, Result, Tensor};

use super::layouts::Input;
use super::lender::Lender;
use super::{Attention, check_device, wrap};

/// [`approximate::Selector`] for the tensors of one device.
pub struct Selector {
    inner: approximate::Selector,
    device: Device,
    // Last, so that a stream is dropped after the memory that is on it.
    lender: Lender,
}

impl Selector {
    /// Checks the selection's values.
    pub fn new(device: &Device, selection: Selection) -> Result<Self> {
        let lender = Lender::new(device).map_err(wrap)?;
        let inner = approximate::Selector::new(&lender.backend(), selection).map_err(wrap)?;
        Ok(Self { inner, device: device.clone(), lender })
    }

    /// Chooses blocks for this call, and gives the options with them as a block mask. Gradients flow
    /// through the kept blocks, and not through the choice.
    pub fn select(&mut self, attention: &Attention, q: &Tensor, k: &Tensor) -> Result<Attention> {
        let (shape, _) = self.lend(attention, [q, k], &[], |inner, options, [q, k], _| {
            inner.mask_shape(options, q, k)
        })?;
        let layout = Layout::new(DType::Bool, &shape).map_err(wrap)?;
        let ((), mut filled) =
            self.lend(attention, [q, k], &[layout], |inner, options, [q, k], mut outputs| {
                inner.select_into(options, q, k, outputs.remove(0))
            })?;
        let keep = Tensor::from_storage(filled.remove(0), &shape[..], BackpropOp::none(), false);
        Ok(attention.clone().block_mask(keep, self.inner.block()))
    }

    /// See [`approximate::Selector::observe`].
    pub fn observe(&mut self, attention: &Attention, q: &Tensor, k: &Tensor) -> Result<()> {
        self.lend(attention, [q, k], &[], |inner, options, [q, k], _| inner.observe(options, q, k))
            .map(drop)
    }

    /// See [`approximate::Selector::forget`].
    pub fn forget(&mut self) {
        self.inner.forget();
    }

    fn lend<T>(
        &mut self,
        attention: &Attention,
        [q, k]: [&Tensor; 2],
        layouts: &[Layout],
        run: impl for<'v> FnOnce(
            &mut approximate::Selector,
            &attn_api::Attention<View<'v>>,
            [View<'v>; 2],
            Vec<ViewMut<'v>>,
        ) -> attn_api::Result<T>,
    ) -> Result<(T, Vec<candle_core::Storage>)> {
        check_device(
            &self.device,
            "the selector",
            [("q", q), ("k", k)].into_iter().chain(attention.tensors()),
        )?;
        self.lender.enter().map_err(wrap)?;
        let inputs = vec![Input::new("q", q).map_err(wrap)?, Input::new("k", k).map_err(wrap)?];
        let mut value = None;
        let filled =
            self.lender.fill_with(attention, inputs, layouts, |options, views, outputs| {
                value = Some(run(&mut self.inner, options, [views[0], views[1]], outputs)?);
                Ok(())
            });
        let filled = filled.map_err(wrap)?;
        Ok((value.expect("the run succeeded"), filled))
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
