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

mod composed;
mod cpu;
#[cfg(feature = "candle-cuda")]
mod cuda;
mod error;
mod gradient;
mod handover;
mod layouts;
#[cfg(feature = "wgpu")]
mod wgpu;

use attn_api::Error;
use candle_core::op::BackpropOp;
use candle_core::{Device, Result, Storage, Tensor};

pub use error::cause;
use error::refusal;
pub use gradient::set_deterministic;
use layouts::Outputs;
#[cfg(feature = "wgpu")]
pub use wgpu::ForwardCopied;

/// The options of a problem over candle tensors. Run it with [`Forward`].
///
/// Masks are u8, u32, i32 or i64, and anything but 0 keeps the key. A u8 tensor counts as
/// booleans, which a [`Slot<i32>`](crate::expr::Slot) refuses: bind numbers in a wider type.
pub type Attention = attn_api::Attention<Tensor>;

/// Runs an [`Attention`]. `q` is `[B, Hq, Lq, D]`, `k` is `[B, Hkv, Lk, D]`, `v` is
/// `[B, Hkv, Lk, Dv]`, and the output is `[B, Hq, Lq, Dv]`, of the inputs' type, or bf16 for fp8.
///
/// Every tensor is on one device, with any strides. Gradients flow from the fused output and LSE
/// to `q`, `k`, `v`, the bias, the sinks and the float tensors bound to slots. One that cannot be
/// computed is an error from `backward`. [`cause`] gives a refusal its type back.
pub trait Forward: sealed::Sealed {
    /// The output of the fused kernel, on the CPU, or on the device's stream for CUDA. Nothing is
    /// copied, and each thread keeps its last few plans so that layers share them.
    ///
    /// Where `q` is a transposed `[B, L, H, D]` tensor the output is too, so that
    /// `y.transpose(1, 2)?.reshape(..)` is free. Otherwise it is contiguous.
    fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor>;

    /// [`forward`](Self::forward), and each row's natural log of the softmax denominator as f32
    /// `[B, Hq, Lq]`.
    fn forward_with_lse(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)>;

    /// The output, from candle's own operations, for devices with no fused kernel such as Metal.
    ///
    /// **Its memory is quadratic:** it holds several f32 tensors of `Hq * Lq * Lk` elements, and it
    /// computes hidden scores too. It refuses expressions that apply integer division, bit
    /// operations or `to_i32` to a score or to a value read from a tensor. It has no dropout, and a
    /// gradient through it is an error.
    fn forward_composed(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor>;

    /// [`forward_composed`](Self::forward_composed), and the LSE.
    fn forward_composed_with_lse(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<(Tensor, Tensor)>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Attention {}
}

impl Forward for Attention {
    fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        Ok(fused(self, [q, k, v], false)?.0)
    }

    fn forward_with_lse(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let (out, lse) = fused(self, [q, k, v], true)?;
        Ok((out, lse.expect("it was asked for")))
    }

    fn forward_composed(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        Ok(self.forward_composed_with_lse(q, k, v)?.0)
    }

    fn forward_composed_with_lse(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        check_devices(self, [q, k, v])?;
        let (out, lse) = composed::run(self, [q, k, v])?;
        let inputs = inputs(self, [q, k, v]).map(|(_, tensor)| tensor);
        Ok(handover::without_gradients(inputs, [out, lse])?.into())
    }
}

/// The new memory that a device's run filled: the output, and the LSE if it was asked for.
type Filled = (Storage, Option<Storage>);

fn fused(
    attention: &Attention,
    qkv: [&Tensor; 3],
    with_lse: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    check_devices(attention, qkv)?;
    let is_tracked = gradient::is_tracked(attention, qkv);
    let outputs = Outputs::new(qkv, with_lse || is_tracked).map_err(refusal)?;
    let (out, lse) = match qkv[0].device() {
        Device::Cpu => cpu::run(attention, qkv, &outputs),
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(device) => cuda::run(device, attention, qkv, &outputs),
        #[cfg(not(feature = "candle-cuda"))]
        Device::Cuda(_) => Err(unavailable("cuda", "turn on attn-kit's feature `candle-cuda`")),
        Device::Metal(_) => Err(unavailable(
            "metal",
            "Metal tensors have no fused kernel; `forward_composed` runs them, in quadratic memory",
        )),
    }
    .map_err(refusal)?;

    let constant =
        |storage, shape: &[usize]| Tensor::from_storage(storage, shape, BackpropOp::none(), false);
    let (out, lse) = match lse {
        Some(lse) if is_tracked => gradient::track(attention, qkv, &outputs, (out, lse), with_lse)?,
        _ => (
            constant(out, &outputs.stored_shape()),
            lse.map(|lse| constant(lse, &outputs.shape[..3])),
        ),
    };
    Ok((if outputs.is_transposed { out.transpose(1, 2)? } else { out }, lse))
}

fn unavailable(backend: &str, reason: &str) -> Error {
    Error::Unavailable { backend: backend.into(), reason: reason.into() }
}

/// Every tensor of a call, with its role.
fn inputs<'a>(
    attention: &'a Attention,
    [q, k, v]: [&'a Tensor; 3],
) -> impl Iterator<Item = (&'static str, &'a Tensor)> {
    [("q", q), ("k", k), ("v", v)].into_iter().chain(attention.tensors())
}

fn check_devices(attention: &Attention, qkv: [&Tensor; 3]) -> Result<()> {
    let device = qkv[0].device();
    match inputs(attention, qkv).find(|(_, tensor)| !tensor.device().same_device(device)) {
        None => Ok(()),
        Some((name, tensor)) => {
            let reason = format!("it is on {:?}, but q is on {device:?}", tensor.device());
            Err(refusal(Error::InvalidTensor { tensor: name, reason }))
        }
    }
}
