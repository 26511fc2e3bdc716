//! Attention on [candle](candle_core) tensors. The backend follows the tensors' device.
//!
//! ```
//! use attn_kit::candle::{Attention, Forward};
//! use candle_core::{Device, Tensor};
//!
//! // [batch, head, position, feature], with 8 query heads over 2 key and value heads
//! let q = Tensor::randn(0_f32, 1.0, (1, 8, 100, 64), &Device::Cpu)?;
//! let k = Tensor::randn(0_f32, 1.0, (1, 2, 100, 64), &Device::Cpu)?;
//! let v = Tensor::randn(0_f32, 1.0, (1, 2, 100, 64), &Device::Cpu)?;
//! let y = Attention::new().causal().forward(&q, &k, &v)?;
//! assert_eq!(y.dims(), [1, 8, 100, 64]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod cache;
mod cache_selectors;
mod composed;
#[cfg(not(target_arch = "wasm32"))]
mod copied;
mod cpu;
#[cfg(feature = "candle-cuda")]
mod cuda;
mod error;
#[cfg(feature = "fusion")]
mod fusion;
mod gradient;
mod handover;
mod layouts;
mod lender;
mod merge;
mod route;
mod selector;

use attn_api::{Error, Hints};
use candle_core::{Device, Result, Tensor};

pub use cache::{KvCache, Step};
pub use error::{cause, wrap};
#[cfg(feature = "fusion")]
pub(crate) use fusion::FusionDevice;
pub use gradient::set_deterministic;

pub use merge::merge;
use route::Route;
pub use route::Routed;
pub use selector::Selector;

/// The options of a problem over candle tensors. Run it with [`Forward`].
///
/// Masks are u8, u32, i32 or i64, and anything but 0 keeps the key. A u8 tensor counts as
/// booleans, which a [`Slot<i32>`](crate::expr::Slot) refuses: bind numbers in a wider type. candle
/// has no i8, so u8 keys and values count as int8 with the same bits.
pub type Attention = attn_api::Attention<Tensor>;

/// Runs an [`Attention`]. `q` is `[B, Hq, Lq, D]`, `k` is `[B, Hkv, Lk, D]`, `v` is
/// `[B, Hkv, Lk, Dv]`, and the output is `[B, Hq, Lq, Dv]`, of the inputs' type, or bf16 for fp8.
///
/// Every tensor is on one device, with any strides. Gradients flow from the fused output and LSE
/// to `q`, `k`, `v`, the bias, the sinks and the float tensors bound to slots. One that cannot be
/// computed is an error from `backward`. [`cause`] gives a refusal its type back.
pub trait Forward: sealed::Sealed {
    /// The output of the fused kernel, on the CPU, or on the device's stream for CUDA. Nothing is
    /// copied, and each thread keeps its recent plans so that layers share them.
    ///
    /// Where `q` is a transposed `[B, L, H, D]` tensor the output is too, so that
    /// `y.transpose(1, 2)?.reshape(..)` is free. Otherwise it is contiguous.
    fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor>;

    /// [`forward`](Self::forward), and each row's natural log of the softmax denominator as f32
    /// `[B, Hq, Lq]`.
    fn forward_with_lse(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)>;

    /// Follows `hints`, such as batch invariance or shared prefixes. Of them, the backward pass
    /// follows determinism alone.
    fn hinted(&self, hints: &Hints) -> Routed<'_>;

    /// Runs on any backend, such as `wgpu` or one of your own, which candle has no device for.
    ///
    /// **Every call copies** each input to that backend through host memory, waits, and copies the
    /// results back to the device of `q`. That pays for long prompts, and not for decoding. The
    /// backward pass copies too.
    #[cfg(not(target_arch = "wasm32"))]
    fn copied_to(&self, backend: &std::sync::Arc<dyn attn_api::AttentionBackend>) -> Routed<'_>;

    /// Runs as candle's own operations, for devices with no fused kernel such as Metal.
    ///
    /// **Its memory is quadratic:** it holds several f32 tensors of `Hq * Lq * Lk` elements, and it
    /// computes hidden scores too. It refuses expressions that apply integer division, bit
    /// operations or `to_i32` to a score or to a value read from a tensor. It has no dropout, and a
    /// gradient through it is an error.
    fn composed(&self) -> Routed<'_>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Attention {}
}

impl Forward for Attention {
    fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.hinted(&Hints::new()).forward(q, k, v)
    }

    fn forward_with_lse(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.hinted(&Hints::new()).forward_with_lse(q, k, v)
    }

    fn hinted(&self, hints: &Hints) -> Routed<'_> {
        Routed { attention: self, route: Some(Route { hints: hints.clone(), copied_to: None }) }
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn copied_to(&self, backend: &std::sync::Arc<dyn attn_api::AttentionBackend>) -> Routed<'_> {
        let route = Route { hints: Hints::new(), copied_to: Some(backend.clone()) };
        Routed { attention: self, route: Some(route) }
    }

    fn composed(&self) -> Routed<'_> {
        Routed { attention: self, route: None }
    }
}

/// Every tensor of a call, with its role.
fn inputs<'a>(
    attention: &'a Attention,
    [q, k, v]: [&'a Tensor; 3],
) -> impl Iterator<Item = (&'static str, &'a Tensor)> {
    [("q", q), ("k", k), ("v", v)].into_iter().chain(attention.tensors())
}

fn check_devices(attention: &Attention, qkv: [&Tensor; 3]) -> Result<()> {
    check_device(qkv[0].device(), "q", inputs(attention, qkv))
}

/// Refuses any tensor that is not on the device of `owner`.
fn check_device<'a>(
    device: &Device,
    owner: &str,
    mut tensors: impl Iterator<Item = (&'static str, &'a Tensor)>,
) -> Result<()> {
    match tensors.find(|(_, tensor)| !tensor.device().same_device(device)) {
        None => Ok(()),
        Some((name, tensor)) => {
            let reason = format!("it is on {:?}, but {owner} is on {device:?}", tensor.device());
            Err(wrap(Error::InvalidTensor { tensor: name, reason }))
        }
    }
}
